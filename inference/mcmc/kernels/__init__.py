"""Each kernel moves some sites of a state, and leaves the posterior as it is."""
