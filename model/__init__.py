"""The generative model, and the parts that a system is built from. Tensors only."""
