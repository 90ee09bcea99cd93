"""Critics with a closed-form best response, which audit a fit by functions that it was not trained against."""

from __future__ import annotations

import numpy as np
from scipy import special

from pyrobound.data import Data, Floats, Values, stream

# Enough random waves to see a smooth misfit in a few variables, and few enough to cost milliseconds.
WAVES = 64
# A critic looks at no more rows than this. Its noise is then far below any misfit that matters.
MOST_ROWS = 20_000
# How often a test may raise a false alarm. Analyses run many such tests, so it is small.
FALSE_ALARMS = 1e-3
# A fit fails if a critic finds an error of this many standard deviations, beyond noise.
MOST_MISFIT = 0.15
# The units of a witness that a critic compares with the data.
FIT_UNITS = 2**14


def _waves(features: Floats, seed: int) -> Floats:
    """The features, and random waves that each run across about three of them."""
    rng, count = stream(seed, "waves"), features.shape[1]
    directions = rng.normal(size=(count, WAVES)) * (rng.random((count, WAVES)) < 3 / count)
    angles = features @ (0.7 * directions).astype(np.float32) + rng.uniform(0, 2 * np.pi, WAVES).astype(np.float32)
    return np.hstack([features, np.cos(angles)], dtype=float)


def unexplained(features: Floats, residuals: Floats, weight: Floats, rows: float, seed: int) -> float:
    """The root mean square of the part of held-out residuals that a critic predicts, beyond what noise would give."""
    kept = stream(seed, "audit").permutation(len(weight))[:MOST_ROWS]
    root = np.sqrt(weight[kept] / weight[kept].sum())[:, None]
    basis, errors = root * _waves(features[kept], seed), root * residuals[kept]
    spreads, directions = np.linalg.eigh(basis.T @ basis)
    # Directions that few rows carry would let single outliers speak.
    strong = spreads > 1e-3 * spreads.mean()
    found = np.square(directions[:, strong].T @ (basis.T @ errors)).T @ (1 / spreads[strong])
    noise = np.square(errors).sum(0) * special.chdtri(strong.sum(), FALSE_ALARMS) / (rows * len(kept) / len(weight))
    return float(np.sqrt(np.maximum(found - noise, 0).max()))


def distance(data: Data, drawn: Values, seed: int) -> float:
    """The largest gap between the means of a test function on the data and on `drawn`, in its standard deviations.

    What sampling noise explains is taken off. Columns with missing values are left out.
    """
    names = [name for name in data.ordered(drawn) if not np.isnan(data.values[name]).any()]
    if not names:
        return 0.0
    kept = stream(seed, "audit").permutation(len(data))[:MOST_ROWS]
    real = _waves(data.features(names, {name: data.values[name][kept] for name in names}), seed)
    fake, share = _waves(data.features(names, drawn), seed), data.weight[kept] / data.weight[kept].sum()
    mean = share @ real
    spread = np.sqrt((share @ np.square(real - mean) + fake.var(0)) / 2 + 1e-6)
    noise = -special.ndtri(FALSE_ALARMS / len(mean)) * np.sqrt(len(data) / len(kept) / data.size + 1 / len(fake))
    return float(max((np.abs(fake.mean(0) - mean) / spread).max() - noise, 0))
