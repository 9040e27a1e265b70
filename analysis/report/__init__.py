"""One HTML file in which to explore a fit."""
