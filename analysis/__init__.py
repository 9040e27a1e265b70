"""Posterior tables, ArviZ data, metrics, figures and the report."""
