"""A posterior as labelled tables: selections, explanations and ArviZ's groups."""
