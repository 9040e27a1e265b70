"""How a score becomes a response. `likelihood.py` has the contract."""
