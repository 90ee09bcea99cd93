"""Weighted fits that return each row's influence, so that one sandwich gives every standard error.

The libraries' own covariances take frequencies, survey weights or clusters, but not all three at once.
"""

from __future__ import annotations

import itertools
import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import interpolate, linalg, special

from pyrobound.data import Floats, quantiles
from pyrobound.estimators.records import Inapplicable, Records, require_share
from pyrobound.fitting.bases import COLLINEAR, added_basis, span
from pyrobound.solution import Interval

# A flexible regression gets at most one term for this many rows, and this many terms in all.
ROWS_PER_TERM, MOST_TERMS = 10, 400


@dataclass(frozen=True)
class Estimate:
    """A point estimate. `freedom` is that of the t distribution that its intervals use.

    >>> print(Estimate(1.0, 0.5).confidence())
    [0.02002, 1.98]
    """

    value: float
    standard_error: float
    freedom: float = math.inf

    def confidence(self, level: float = 0.95) -> Interval:
        """The estimate, give or take its sampling error. It holds the truth only if the method's assumptions do."""
        require_share("level", level)
        reach = float(special.stdtrit(self.freedom, (1 + level) / 2)) * self.standard_error
        return Interval(self.value - reach, self.value + reach)


@dataclass(frozen=True, eq=False)
class RegressionFit:
    """Coefficients, whose error is about the weighted mean of the rows of `influence`."""

    coefficients: Floats
    influence: Floats


def freedom(records: Records, terms: int) -> float:
    """The degrees of freedom that are left after fitting this many terms."""
    rows = float(records.count.sum())
    if rows <= terms or records.units < 2:
        raise Inapplicable(f"{records.units:,.0f} independent units are too few for {terms} terms. Use fewer columns.")
    return rows - terms if records.cluster is None else records.units - 1


def sandwich(records: Records, influence: Floats, terms: int) -> Floats:
    """The covariance, with the usual small-sample factor: HC1, or CR1 for clusters."""
    rows, left = records.count.sum(), freedom(records, terms)
    return (
        records.covariance(influence)
        * records.units
        / left
        * (1 if records.cluster is None else (rows - 1) / (rows - terms))
    )


def estimate(records: Records, value: float, influence: Floats, terms: int) -> Estimate:
    variance = sandwich(records, influence[:, None], terms).item()
    return Estimate(float(value), math.sqrt(variance), freedom(records, terms))


def basis(terms: Floats, weight: Floats) -> Floats:
    """A constant and these terms, as columns that are orthonormal under the weights. Collinear ones fall away."""
    return span([terms], weight) / np.sqrt(weight)[:, None]


def residual(values: Floats, orthonormal: Floats, weight: Floats) -> Floats:
    """What a regression on an orthonormal basis leaves of `values`."""
    return values - orthonormal @ ((orthonormal.T * weight) @ values)


def beyond(terms: Floats, orthonormal: Floats, weight: Floats) -> Floats:
    """An orthonormal basis of what unit-free terms add to another."""
    root = np.sqrt(weight)[:, None]
    return added_basis(root * terms, root * orthonormal) / root


def least_squares(outcome: Floats, terms: Floats, weight: Floats, instruments: Floats | None = None) -> RegressionFit:
    """Least squares, in two stages if there is an orthonormal basis of instruments."""
    fitted = terms if instruments is None else terms - residual(terms, instruments, weight)
    solver = linalg.pinv(np.sqrt(weight)[:, None] * fitted, rtol=COLLINEAR).T / np.sqrt(weight)[:, None]
    coefficients = (weight * outcome) @ solver
    return RegressionFit(coefficients, solver * (outcome - terms @ coefficients)[:, None])


def logistic(event: Floats, terms: Floats, weight: Floats) -> RegressionFit:
    """Logistic regression. Where some rows are predicted perfectly, their fitted probabilities are all but 0 or 1."""
    # Imported here because it takes longer than the fit.
    from statsmodels.genmod import families
    from statsmodels.genmod.generalized_linear_model import GLM

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model = GLM(event.astype(float), terms, families.Binomial(), var_weights=weight * len(weight))
        coefficients = model.fit(tol=1e-10).params
    probability = special.expit(terms @ coefficients)
    curvature = (terms.T * (weight * probability * (1 - probability))) @ terms
    return RegressionFit(coefficients, (terms * (event - probability)[:, None]) @ linalg.pinvh(curvature))


def spline(values: Floats, weight: Floats, pieces: int) -> interpolate.BSpline:
    """The cubic B-splines on this many stretches of about equal weight, as one function with a column for each."""
    knots = np.unique([values.min(), *quantiles(values, weight, np.arange(1, pieces) / pieces), values.max()])
    return interpolate.BSpline(np.pad(knots, 3, "edge"), np.eye(len(knots) + 2), 3)


def shapes(records: Records, name: str, pieces: int) -> Floats:
    """Terms for any function of a discrete column, or a smooth function of another."""
    column, values = records.column(name), records.values(name)
    if column.discrete or np.ptp(values) == 0:
        return column.terms(values, by_level=column.discrete)
    return spline(values, records.weight, pieces)(values)[:, 1:]


def products(first: Floats, second: Floats) -> Floats:
    """Each column of one times each column of the other."""
    return (first[:, :, None] * second[:, None, :]).reshape(len(first), -1)


def flexible_terms(records: Records, names: Sequence[str]) -> Floats:
    """A curve in each column, finer with more rows, and interactions of pairs as rich as there is room for."""
    rows = records.count.sum()
    room = min(MOST_TERMS, rows / ROWS_PER_TERM)
    pieces = max(1, int(min(rows**0.4, room / 8, room / 2 / max(len(names), 1) - 2)))
    main = [np.zeros((len(records.count), 0)), *(shapes(records, name, pieces) for name in names)]
    for coarse in ([shapes(records, name, 1) for name in names], [records.terms([name]) for name in names]):
        pairs = list(itertools.combinations(coarse, 2))
        if sum(block.shape[1] for block in main) + sum(one.shape[1] * other.shape[1] for one, other in pairs) <= room:
            return np.hstack([*main, *itertools.starmap(products, pairs)])
    if sum(block.shape[1] for block in main) > min(2 * MOST_TERMS, rows / 2):
        raise Inapplicable(f"There are too few rows, or too many levels, to adjust for {', '.join(names)}.")
    return np.hstack(main)
