"""SVI with the structured guide, in which each user's weights are summed out."""
