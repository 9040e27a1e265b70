"""The kernels for choices among what was offered, under the attendance slab."""
