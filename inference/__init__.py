"""Guides, SVI and Gibbs sampling. Tensors only."""
