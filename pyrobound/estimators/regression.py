"""Weighted fits that return each row's influence, so that one sandwich gives every standard error.

The libraries' own covariances take frequencies, survey weights or clusters, but not all three at once.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import scipy
from scipy import linalg, special

from pyrobound.data import Floats
from pyrobound.estimators.arguments import require_share
from pyrobound.fitting.bases import COLLINEAR
from pyrobound.fitting.records import Inapplicable, Records
from pyrobound.solution import Interval

# A logistic fit stops when no unit-free term has a larger covariance with the residual than this,
BALANCED = 1e-10
# or after this many steps, which only rows that can be predicted perfectly use up.
MOST_STEPS = 300


@dataclass(frozen=True)
class Estimate:
    """A point estimate. `freedom` is the degrees of freedom of its t intervals.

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


def least_squares(outcome: Floats, terms: Floats, weight: Floats) -> RegressionFit:
    solver = linalg.pinv(np.sqrt(weight)[:, None] * terms, rtol=COLLINEAR).T / np.sqrt(weight)[:, None]
    coefficients = (weight * outcome) @ solver
    return RegressionFit(coefficients, solver * (outcome - terms @ coefficients)[:, None])


def multinomial(marks: Floats, terms: Floats, weight: Floats, tolerance: float = BALANCED) -> tuple[Floats, Floats]:
    """Multinomial logistic regression: the log odds' coefficients against the first level, and the probabilities.

    `marks` has an indicator column for each level. The terms should be nearly orthonormal. Then a quasi-Newton method
    needs few steps, and each takes two passes over the terms and no copy of them.
    """
    shape, weighted = (marks.shape[1] - 1, terms.shape[1]), np.ascontiguousarray(marks.T * weight)

    def log_probabilities(coefficients: Floats) -> Floats:
        return special.log_softmax(np.pad(coefficients.reshape(shape) @ terms.T, ((1, 0), (0, 0))), axis=0)

    def loss(coefficients: Floats) -> tuple[float, Floats]:
        logs = log_probabilities(coefficients)
        return -np.vdot(weighted, logs), ((weight * np.exp(logs[1:]) - weighted[1:]) @ terms).ravel()

    options = {"gtol": tolerance, "ftol": 0, "maxiter": MOST_STEPS}
    found = scipy.optimize.minimize(loss, np.zeros(math.prod(shape)), jac=True, method="L-BFGS-B", options=options).x
    return found.reshape(shape), np.exp(log_probabilities(found)).T


def logistic(event: Floats, terms: Floats, weight: Floats) -> RegressionFit:
    """Logistic regression. Where some rows are predicted perfectly, their fitted probabilities are all but 0 or 1."""
    (coefficients,), probabilities = multinomial(np.column_stack([~event, event]), terms, weight)
    curvature = (terms.T * (weight * probabilities.prod(1))) @ terms
    errors = event - probabilities[:, 1]
    return RegressionFit(coefficients, (terms * errors[:, None]) @ linalg.pinvh(curvature))
