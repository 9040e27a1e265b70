"""What is fitted outside the generative story: point estimates, with no prior in the model."""
