"""Gibbs sampling on the CPU: kernels, the chain that runs them, and what it collects."""
