"""From a `Fit` to answers, in the user's own ids and units."""
