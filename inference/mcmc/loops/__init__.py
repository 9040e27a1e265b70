"""What the kernels' compiled loops share: their views of tensors, and small dense algebra."""
