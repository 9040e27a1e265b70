"""Bayesian personalized feature interaction selection."""
