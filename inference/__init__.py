"""Fitting the model, and answering from its posterior. Tensors only."""
