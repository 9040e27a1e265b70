"""A study of one data set: its split, its fits, the checks of their claims, and its files."""
