"""Priors, the generative story, interactions and likelihoods. Tensors only."""
