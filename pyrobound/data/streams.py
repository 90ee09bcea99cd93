"""Random numbers that follow from the user's seed."""

from __future__ import annotations

import numpy as np


def stream(seed: int, purpose: str) -> np.random.Generator:
    """Each purpose has its own numbers. Shared ones would, for one, tie a row's shuffled value to its half."""
    if not isinstance(seed, int | np.integer) or seed < 0:
        raise ValueError(f"seed={seed!r} is not a valid seed. Give a whole number, zero or more.")
    return np.random.default_rng([seed, *purpose.encode()])
