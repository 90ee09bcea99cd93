"""Random numbers that follow from the user's seed."""

from __future__ import annotations

import numpy as np


def stream(seed: int, purpose: str) -> np.random.Generator:
    """Each purpose has its own numbers. Shared ones would, for one, tie a row's shuffled value to its half."""
    return np.random.default_rng([seed, *purpose.encode()])
