"""Whether a misfit is more than sampling noise explains."""

from __future__ import annotations

import math

import numpy as np
from scipy import special

from pyrobound.data import Floats, stream
from pyrobound.exact.polynomial import Fit
from pyrobound.fitting.critic import FALSE_ALARMS

# A sum of absolute errors exceeds its mean by this many standard deviations less often than a test may err.
DEVIATIONS = 4.5


def redrawn_errors(fit: Fit, seed: int) -> Floats:
    """How far each target might lie from the population's, one draw to a row."""
    drawn = {each: each.errors(stream(seed, f"noise {each.origin}")) for each in fit.constraint_sets if each.errors}
    draws = min(map(len, drawn.values()), default=1)
    return np.hstack([drawn.get(each, np.zeros((draws, len(each.target))))[:draws] for each in fit.constraint_sets])


def contradicts(misfit: float, duals: Floats, errors: Floats, tests: int) -> bool:
    """Scheffé's test of the inequality that the data break most. It allows for that one having been picked from all."""
    spread = math.sqrt(np.square(errors @ duals).mean())
    return misfit > spread * math.sqrt(special.chdtri(max(errors.any(0).sum(), 1), FALSE_ALARMS / tests))


def within_noise(misfit: float, fit: Fit, errors: Floats) -> bool:
    """Whether the population itself could be this far from the data."""
    distances = np.abs(errors) @ fit.weight
    return misfit <= distances.mean() + DEVIATIONS * distances.std()
