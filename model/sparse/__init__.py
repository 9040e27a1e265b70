"""Rows, and the cells that they touch, as sparse matrices."""
