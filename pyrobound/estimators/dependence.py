"""The independences that `check` tests: in the rows as they are, or reweighted to mimic an intervention."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from pyrobound.data import Floats, Ints
from pyrobound.estimators.regression import multinomial
from pyrobound.fitting.covariance_measure import Conditioning, Finding, scaled
from pyrobound.fitting.flexible import basis, beyond, flexible_terms, spline
from pyrobound.fitting.partition import indicators
from pyrobound.fitting.records import Inapplicable, Records

# A p-value below this gets a second opinion from a forest, of this many trees, rows to a leaf and rows to a tree.
SUSPECT = 0.1
TREES, LEAF_ROWS, FOREST_ROWS = 40, 3, 10_000
# With so many rows that few trees draw any one, this many come first. The rest are not grown if those leave this share
# of the dependence, and a p-value below the last figure, since more trees could not then change the verdict.
MANY_ROWS, FIRST_TREES, UNEXPLAINED, BEYOND_DOUBT = 50_000, 12, 0.95, 1e-12
# Its predictions enter the regression through curves of this many pieces.
FOREST_PIECES = 3
# If more than this share of the rows is in strata that never show some level, reweighting cannot stand for fixing it.
MOST_UNSUPPORTED = 0.01
# A fitted chance below this says that the level does not occur there.
LEAST_PROBABILITY = 1e-4
# A fitted propensity balances each unit-free term to within this, which is far below sampling noise.
IMBALANCE = 1e-6


def _forest_terms(records: Records, names: Sequence[str], given: Sequence[str]) -> Iterator[Floats]:
    """A growing random forest's predictions of these columns, each row's from the trees that did not see it."""
    # Imported here because most checks never need it.
    from sklearn.ensemble import RandomForestRegressor

    targets = np.hstack([scaled(records, name) for name in records.data.ordered(names)])
    rows, inputs = min(len(targets), FOREST_ROWS), records.terms(records.data.ordered(given))
    forest = RandomForestRegressor(
        min_samples_leaf=LEAF_ROWS, max_samples=rows, oob_score=True, warm_start=True, random_state=0, n_jobs=-1
    )
    for trees in (FIRST_TREES, TREES) if len(targets) >= MANY_ROWS else (TREES,):
        yield forest.set_params(n_estimators=trees).fit(inputs, targets).oob_prediction_


def independence(records: Records, first: str, second: str, given: Sequence[str]) -> Finding:
    """The size is the largest canonical correlation of the residuals."""
    regression = Conditioning.on(records, given)
    found = regression.test(first, second)
    if records.data.discrete(given):
        return found
    if found.p_value < SUSPECT and len(records.count) >= 10 * LEAF_ROWS:
        # A sharp pattern that splines miss would show in both residuals, so a forest gets its chance to explain it.
        for predictions in _forest_terms(records, [first, second], given):
            curves = np.hstack([spline(each, records, FOREST_PIECES) for each in predictions.T])
            again = replace(regression, added=beyond(curves, regression.basis, records.weight)).test(first, second)
            if again.size > UNEXPLAINED * found.size and again.p_value < BEYOND_DOUBT:
                break
        found = max(found, again, key=lambda each: each.p_value)
    return replace(found, note="rests on a regression")


def randomised(records: Records, name: str, levels: Ints, given: Sequence[str]) -> Records:
    """The rows, reweighted so that the `levels` of the column `name` are independent of `given`."""
    weight, marks = records.weight, indicators(levels).toarray()
    marks = marks[:, weight @ marks > 0]
    if records.data.discrete(given):
        cell = records.cells(given)
        table = indicators(cell).T @ (weight[:, None] * marks)
        probabilities = (table / table.sum(1, keepdims=True))[cell]
    else:
        probabilities = multinomial(marks, basis(flexible_terms(records, given), weight), weight, IMBALANCE)[1]
    if weight @ (probabilities.min(1) < LEAST_PROBABILITY) > MOST_UNSUPPORTED:
        raise Inapplicable(f"Some values of {name!r} never occur at some values of {', '.join(given)}.")
    return records.taken(np.arange(len(weight)), weight * (marks @ (weight @ marks)) / (marks * probabilities).sum(1))
