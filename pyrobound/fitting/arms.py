"""Each row's distribution of an outcome under each of two doses, learnt from other rows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import special

from pyrobound.data import Data, Floats, quantiles
from pyrobound.fitting.regressions import Levels, MeanAndResidual

# A continuous distribution is held at these ranks. They reach far into the tails, where rows that the fit missed will
# lie.
EDGES = np.concatenate([[0], special.ndtr(np.linspace(-3, 3, 47)), [1]])
# In normal scores, over the fifth root of the rows.
BANDWIDTH = 2.5


@dataclass(frozen=True, eq=False)
class Arms:
    """By dose, row and point: the outcome's values in rising order, and their probabilities."""

    points: Floats
    shares: Floats


def fit_arms(distribution: Levels | MeanAndResidual, treatment: str, doses: Sequence[float]) -> Arms:
    data, column = distribution.data, distribution.column
    under = [{treatment: dose} for dose in doses]
    if isinstance(distribution, Levels):
        shares = np.array([distribution.held_out_shares(each) for each in under])
        return Arms(np.broadcast_to(column.points, shares.shape), shares)
    had, outcome = np.array([data.values[treatment] == dose for dose in doses]), data.values[column.name]
    means = np.array([distribution.regression.held_out(each) for each in under])
    sizes = np.abs(outcome - means)
    usual = ((had * sizes) @ data.weight / (had @ data.weight))[:, None] + 1e-9 * column.spread
    fitted = np.array([distribution.held_out_size(each) for each in under]) * (
        data.weight @ np.abs(distribution.residuals())
    )
    spreads = np.maximum(_mix(data, had, sizes, usual + 0 * sizes, fitted), usual / 5)
    middles, standard = (EDGES[1:] + EDGES[:-1]) / 2, (outcome - means) / spreads
    shapes = np.array(
        [quantiles(each[rows], data.weight[rows], middles) for each, rows in zip(standard, had, strict=True)]
    )
    shapes = np.sort([_smoothed(special.ndtri(middles), each, data.size) for each in shapes])
    points = means[..., None] + spreads[..., None] * shapes[:, None]
    points = (points.round() if column.kind == "count" else points).clip(column.low, column.high)
    return Arms(points, np.broadcast_to(np.diff(EDGES), points.shape))


def _smoothed(scores: Floats, values: Floats, rows: float) -> Floats:
    """Local lines through a quantile plot. They keep a normal distribution, and take the noise out of any other."""
    nearness = np.exp(-np.square((scores - scores[:, None]) * rows**0.2 / BANDWIDTH) / 4 - scores**2 / 4)
    return np.array([np.polyfit(scores - at, values, 1, w=each)[1] for at, each in zip(scores, nearness, strict=True)])


def _mix(data: Data, had: Floats, wanted: Floats, first: Floats, second: Floats) -> Floats:
    """The mix of two held-out predictions that errs least."""
    gap = had * data.weight * (second - first)
    return first + np.clip((gap * (wanted - first)).sum() / ((gap * (second - first)).sum() or 1), 0, 1) * (
        second - first
    )
