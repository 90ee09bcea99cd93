"""Regression on the propensity score, or for a continuous treatment the generalised one (Hirano and Imbens, 2004).

    E Y(a) = E m(a, r(a, C)),    where m(a, s) = E[Y | A = a, r(A, C) = s]

Here r(a, C) is the probability or density of the treatment level a given the covariates, and m is a quadratic.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from scipy import optimize, special

from pyrobound.data import Floats
from pyrobound.estimators.regression import Estimate, RegressionFit, estimate, least_squares, logistic
from pyrobound.fitting.records import Inapplicable, Records

# The step of a numerical derivative, in coefficients of unit-free terms.
STEP = 1e-6
# Where more than this share of the rows has under this probability of a level, its mean is all extrapolation.
MOST_UNSUPPORTED, LEAST_PROBABILITY = 0.05, 1e-6

# From the score's coefficients to the outcome's terms: in the data, and at the levels that are asked about.
Design = Callable[[Floats], tuple[Floats, Floats]]


def _averaged(outcomes: Floats, weight: Floats, score: RegressionFit, design: Design) -> tuple[float, Floats]:
    """The mean prediction, and each row's influence on it: through the score, the regression and the mean itself."""

    def predicted(coefficients: Floats) -> tuple[Floats, Floats]:
        terms, asked = design(coefficients)
        fit = least_squares(outcomes, terms, weight)
        return asked @ fit.coefficients, fit.influence @ (weight @ asked)

    each, through_fit = predicted(score.coefficients)
    slopes = optimize.approx_fprime(score.coefficients, lambda at: weight @ predicted(at)[0], STEP)
    return float(weight @ each), each - weight @ each + through_fit + score.influence @ slopes


def for_levels(records: Records, treatment: str, outcomes: Floats, given: Floats, *levels: float) -> Estimate:
    """Among those at each level, regress on a quadratic in the probability of that level. Then average over all."""
    weight, parts = records.weight, []
    for level in levels:
        took = records.values(treatment) == level
        score = logistic(took, given, weight)
        if (
            weight @ (special.expit(given @ score.coefficients) < LEAST_PROBABILITY) > MOST_UNSUPPORTED
            or not took.any()
        ):
            raise Inapplicable(
                f"Positivity fails: some rows have a propensity near zero for one of these levels of {treatment!r}."
            )

        def design(coefficients: Floats, took: Floats = took) -> tuple[Floats, Floats]:
            terms = np.vander(special.expit(given @ coefficients), 3)
            return terms * took[:, None], terms

        parts.append(_averaged(outcomes - weight @ outcomes, weight, score, design))
    return estimate(records, parts[0][0] - parts[1][0], parts[0][1] - parts[1][1], given.shape[1] + 1)


def for_doses(records: Records, treatment: str, outcomes: Floats, given: Floats, *levels: float) -> Estimate:
    """Hirano and Imbens: the score is the dose's normal density, and the outcome is quadratic in the dose and it."""
    weight, column = records.weight, records.column(treatment)
    doses, (treated, control) = records.terms([treatment])[:, 0], column.terms(np.array(levels))[:, 0]
    mean = least_squares(doses, given, weight)
    squares = np.square(doses - given @ mean.coefficients)
    variance = weight @ squares
    score = RegressionFit(
        np.append(mean.coefficients, np.log(variance)), np.column_stack([mean.influence, squares / variance - 1])
    )

    def design(coefficients: Floats) -> tuple[Floats, Floats]:
        centre = given @ coefficients[:-1]

        def terms(dose: Floats | float) -> Floats:
            # The density's constant factor would only rescale the regression's coefficients.
            density = np.exp(-0.5 * np.square(dose - centre) / np.exp(coefficients[-1]))
            # With no covariates the density is only another function of the dose.
            scored = [density, density**2, dose * density] if given.shape[1] > 1 else []
            return np.column_stack(np.broadcast_arrays(np.ones(len(centre)), dose, dose**2, *scored))

        return terms(doses), terms(treated) - terms(control)

    return estimate(records, *_averaged(outcomes - weight @ outcomes, weight, score, design), given.shape[1] + 1)
