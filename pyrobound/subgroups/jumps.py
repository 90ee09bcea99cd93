"""Where a regression on one covariate jumps, by least squares (Hansen, 2000).

With terms b, residuals r and weights w, let u(c) be the part of the step 1{v > c} that b leaves unexplained. Adding
that step lowers the squared error by

    gain(c) = (sum of w u(c) r)² / (sum of w u(c)²).

The jump is at the greatest gain, and may be wherever moving it adds no more to the squared error than noise could.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from pyrobound.data import Data, Floats
from pyrobound.inference.errors import InfluenceFunction

# Hansen's critical value for the place of a jump, at 99%.
PLACE_CRITICAL = 10.6
# A jump has at least this many rows on either side.
FEWEST_ROWS = 30


@dataclass(frozen=True)
class Jump:
    name: str  # of the covariate
    places: tuple[float, float, float]  # the least, the likeliest and the greatest value that it is just above
    gain: float
    noise: float  # the gain's mean at one place, if there were no jump


def likeliest_jump(data: Data, name: str, terms: Floats, inverse: Floats, residuals: Floats) -> Jump | None:
    """`inverse` is that of the terms' weighted Gram matrix."""
    (order, new), weight, values = data.sorted_by(name), data.weight, data.values[name]
    ends = np.flatnonzero(new[1:])
    below, pull, moments = (
        (each[order].T * weight[order]).cumsum(-1)[..., ends].T for each in (np.ones(len(data)), residuals, terms)
    )
    unexplained = below - ((moments @ inverse) * moments).sum(1)
    allowed = (np.minimum(below, 1 - below) * data.rows >= FEWEST_ROWS) & (unexplained * data.rows > 1e-3)
    if not allowed.any():
        return None
    gains = allowed * pull**2 / np.where(allowed, unexplained, 1)
    best, places = gains.argmax(), values[order[ends]]
    step = (values <= places[best]) - terms @ (inverse @ moments[best])
    size = pull[best] / unexplained[best]
    left = residuals - size * step
    noise = InfluenceFunction.of(data, weight * step * left).spread ** 2 / unexplained[best]
    sums = (weight * left)[order].cumsum()[ends]
    losses = size**2 * np.abs(below - below[best]) - 2 * size * (sums - sums[best])
    near = np.flatnonzero(losses <= PLACE_CRITICAL * noise)
    # It could be anywhere short of the next row.
    last = np.nextafter(values[order[ends[near[-1]] + 1]], -np.inf)
    return Jump(name=name, places=(places[near[0]], places[best], last), gain=gains[best], noise=noise)
