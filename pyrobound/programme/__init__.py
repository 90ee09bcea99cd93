"""One linear programme over response types, given covariates. `master.py` states it."""
