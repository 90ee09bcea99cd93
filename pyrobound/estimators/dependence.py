"""A test of conditional independence for columns of any kind, with counts, weights and clusters.

It asks whether features of the two columns still go together once what is given has been regressed out of both.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import linalg, special

from pyrobound.data import Floats, Ints
from pyrobound.estimators.records import Inapplicable, Records
from pyrobound.estimators.regression import basis, beyond, flexible_terms, logistic, products, residual, spline
from pyrobound.fitting.partition import bins, indicators, renumber

# A column with more levels than this is cut into as many groups, since each further one costs power.
MOST_GROUPS = 6
# A number enters through polynomials of its rank up to this degree, which see a trend, a U and an S.
DEGREE = 3
# A stratum is also tested alone if it has this many units for each product of features. At most so many strata are.
UNITS_PER_MOMENT, MOST_STRATA = 20, 32
# A p-value below this gets a second opinion from a forest, of this many trees, rows to a leaf and rows to a tree.
SUSPECT = 0.1
TREES, LEAF_ROWS, FOREST_ROWS = 40, 3, 10_000
# If more than this share of the rows is in strata that never show some level, reweighting cannot stand for fixing it.
MOST_UNSUPPORTED = 0.01
# A fitted chance below this says that the level does not occur there.
LEAST_PROBABILITY = 1e-4


@dataclass(frozen=True)
class Finding:
    """What a test found. `size` is how far the data are from the constraint, whether or not by chance."""

    p_value: float
    size: float
    note: str = ""


def groups(records: Records, name: str, most: int = MOST_GROUPS) -> Ints:
    """A column's levels; or bins of a number; or the commonest labels and the rest."""
    column, values = records.column(name), records.values(name)
    if column.discrete and (len(column.levels) <= most or not column.ordered):
        return renumber(np.minimum(column.rank[column.index(values)], most - 1))
    return bins(values, records.weight, most)


def _scaled(records: Records, name: str) -> Floats:
    """A column as unit-free terms with no heavy tails."""
    column, values = records.column(name), records.values(name)
    if not column.ordered or 0 < len(column.levels) <= MOST_GROUPS:
        return indicators(groups(records, name)).toarray()[:, 1:]
    return ((values - column.centre) / column.spread if column.discrete else column.squash(values))[:, None]


def _features(records: Records, name: str, adjusted: Floats) -> Floats:
    """What a regression on this orthonormal basis leaves of a column's features."""
    column, left = records.column(name), residual(_scaled(records, name), adjusted, records.weight)
    if not column.ordered or 0 < len(column.levels) <= MOST_GROUPS:
        return left
    # Ranks of the residual depend far less on what is given than ranks of the column, so less is asked of the fit.
    place = np.unique(left[:, 0].round(9), return_inverse=True)[1]
    mass = np.bincount(place, records.weight)
    ranks = 2 * (np.cumsum(mass) - mass / 2)[place] - 1
    return residual(np.polynomial.legendre.legvander(ranks, DEGREE)[:, 1:], adjusted, records.weight)


def _forest_terms(records: Records, names: Sequence[str], given: Sequence[str]) -> Floats:
    """A random forest's predictions of these columns, each row's from the trees that did not see it."""
    # Imported here because most checks never need it.
    from sklearn.ensemble import RandomForestRegressor

    targets = np.hstack([_scaled(records, name) for name in records.data.ordered(names)])
    rows = min(len(targets), FOREST_ROWS)
    forest = RandomForestRegressor(TREES, min_samples_leaf=LEAF_ROWS, max_samples=rows, oob_score=True, random_state=0)
    return forest.fit(records.terms(records.data.ordered(given)), targets).oob_prediction_


def association(records: Records, first: Floats, second: Floats, leverage: Floats | float = 0.0) -> tuple[float, int]:
    """A chi-squared statistic for the mean products of two sets of residuals, and its degrees of freedom.

    The sandwich overstates the evidence when a rare cell happens to be empty, and the variance under independence does
    when one happens to be filled. So the smaller statistic stands.
    """
    nothing = np.zeros((len(first), 0))
    scores = products(beyond(first, nothing, records.weight), beyond(second, nothing, records.weight))
    if not scores.size:
        return 0.0, 0
    mean = records.weight @ scores
    noise = records.covariance(scores / np.sqrt(np.maximum(1 - np.reshape(leverage, (-1, 1)), 1e-6)))
    inverse, rank = linalg.pinvh(noise, rtol=1e-10, return_rank=True)
    return float(min(mean @ inverse @ mean, records.count.sum() * mean @ mean)), rank


def p_value(statistic: float, freedom: int) -> float:
    return float(special.chdtrc(freedom, statistic)) if freedom else 1.0


def independence(records: Records, first: str, second: str, given: Sequence[str]) -> Finding:
    """The size is the largest canonical correlation of the residuals."""
    if records.data.discrete(given):
        cell = records.cells(given)
        return _test(records, first, second, indicators(cell) / np.sqrt(np.bincount(cell, records.weight)), cell)
    terms = flexible_terms(records, given)
    found = [_test(records, first, second, basis(terms, records.weight))]
    if found[0].p_value < SUSPECT and len(terms) >= 10 * LEAF_ROWS:
        # A sharp pattern that splines miss would show in both residuals, so a forest gets its chance to explain it.
        predicted = _forest_terms(records, [first, second], given)
        bent = [spline(each, records.weight, DEGREE)(each) for each in predicted.T if np.ptp(each)]
        found.append(_test(records, first, second, basis(np.hstack([terms, *bent]), records.weight)))
    return replace(max(found, key=lambda each: each.p_value), note="rests on a regression")


def _test(records: Records, first: str, second: str, adjusted: Floats, cell: Ints | None = None) -> Finding:
    weight = records.weight
    leverage = weight / records.count * (adjusted**2).sum(1)
    left = [_features(records, name, adjusted) for name in (first, second)]
    statistic, freedom = association(records, left[0], left[1], leverage)
    if not freedom:
        raise Inapplicable(f"{first!r} and {second!r} never both vary among rows that are alike in what is given.")
    if records.units < 2 * freedom + 2:
        raise Inapplicable(f"{records.units:,.0f} independent units are too few.")
    one, other = (beyond(part, np.zeros((len(weight), 0)), weight) for part in left)
    probability, size = p_value(statistic, freedom), float(linalg.svdvals((one.T * weight) @ other)[0])
    if cell is None or not cell.any():
        return Finding(probability, size)

    # Dependence of opposite signs in two strata cancels in the mean, so the large strata are also tested one by one.
    sizes = np.bincount(cell, records.count)
    large = [each for each in np.argsort(-sizes)[:MOST_STRATA] if sizes[each] >= UNITS_PER_MOMENT * freedom]
    strata = [np.flatnonzero(cell == each) for each in large]
    found = [association(records.taken(at), left[0][at], left[1][at], leverage[at]) for at in strata]
    if not found:
        return Finding(probability, size)
    # Strata that share clusters are not independent, so their statistics cannot be added.
    apart = (
        p_value(sum(each for each, _ in found), sum(each for _, each in found))
        if records.cluster is None
        else len(found) * min(p_value(*each) for each in found)
    )
    return Finding(min(2 * probability, 2 * apart, 1), size)


def randomised(records: Records, name: str, levels: Ints, given: Sequence[str]) -> Records:
    """The rows, reweighted so that the `levels` of the column `name` are independent of `given`."""
    weight, marks = records.weight, indicators(levels).toarray()
    marks = marks[:, weight @ marks > 0]
    if records.data.discrete(given):
        cell = records.cells(given)
        table = indicators(cell).T @ (weight[:, None] * marks)
        probabilities = (table / table.sum(1, keepdims=True))[cell]
    else:
        terms = basis(flexible_terms(records, given), weight)
        probabilities = np.column_stack(
            [special.expit(terms @ logistic(k, terms, weight).coefficients) for k in marks.T]
        )
        probabilities /= probabilities.sum(1, keepdims=True)
    if weight @ (probabilities.min(1) < LEAST_PROBABILITY) > MOST_UNSUPPORTED:
        raise Inapplicable(f"Some values of {name!r} never occur at some values of {', '.join(given)}.")
    return records.taken(np.arange(len(weight)), weight * (marks @ (weight @ marks)) / (marks * probabilities).sum(1))
