"""Whether a misfit is more than sampling noise explains."""

from __future__ import annotations

import math

import numpy as np
from scipy import special

from pyrobound.data import Floats, stream
from pyrobound.exact.polynomial import Fit, observed_matches
from pyrobound.exact.reduction import District, Reduction
from pyrobound.exact.tables import MOST_ENTRIES, Array
from pyrobound.fitting.critic import FALSE_ALARMS

# Redrawn tables, from which only a mean and a standard deviation are taken.
DRAWS = 400
# A sum of absolute errors exceeds its mean by this many standard deviations less often than a test may err.
DEVIATIONS = 4.5


def redrawn_errors(reduction: Reduction, district: District, seed: int) -> Floats:
    """How far each of a district's targets might lie from the population's, one draw to a row.

    Half a row is added to each cell, so that a cell that is empty by chance is not taken as certain.
    """
    tables = reduction.tables
    shares = tables.shares(district | tables.graph.parents(*district))
    draws = int(np.clip(MOST_ENTRIES // shares.values.size, 20, DRAWS))
    counts = stream(seed, "noise").gamma(shares.values * tables.data.size + 0.5, size=(draws, *shares.values.shape))
    (redrawn,) = observed_matches(reduction, district, Array((None, *shares.axes), counts))
    errors = []
    for match in observed_matches(reduction, district):
        axes = (None, *match.target.axes)
        error = redrawn.target.margin([*axes, *(set(redrawn.target.axes) - district)])
        # A first member's law does not depend on the inputs of later ones, so any level of those will do.
        error = Array(
            tuple(axis for axis in error.axes if axis in axes),
            error.values[tuple(slice(None) if axis in axes else 0 for axis in error.axes)],
        )
        errors.append((error.along(axes) - match.target.values)[:, ~np.isnan(match.target.values)])
    return np.hstack(errors)


def contradicts(misfit: float, prices: Floats, errors: Floats, tests: int) -> bool:
    """Scheffé's test of the inequality that the data break most. It allows for that one having been picked from all."""
    spread = math.sqrt(np.square(errors @ prices).mean())
    return misfit > spread * math.sqrt(special.chdtri(errors.shape[1], FALSE_ALARMS / tests))


def within_noise(misfit: float, fit: Fit, errors: Floats) -> bool:
    """Whether the population itself could be this far from the data."""
    distances = np.abs(errors) @ fit.weight
    return misfit <= distances.mean() + DEVIATIONS * distances.std()
