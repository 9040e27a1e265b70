"""Stochastic variational inference with a mean-field guide."""
