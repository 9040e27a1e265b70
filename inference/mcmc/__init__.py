"""Gibbs sampling: small kernels, and the samplers that are lists of them."""
