"""The priors that decide what "on" means under the personal slab, unless settings change them."""

# The Beta priors of each feature's rate, and of how often each pair or triple is used where it is
# allowed. Each has a pole at 0, so that a useless one goes quiet.
GATE_PRIOR, USED_PRIOR = (0.1, 2.0), (0.1, 10.0)
# The least scales of users' own weights, in `Likelihood.floor_unit`.
FLOOR, PAIR_FLOOR = 0.2, 0.5
