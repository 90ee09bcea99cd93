"""A conditional mean or probability, as a cross-fitted stack of learners (van der Laan, Polley and Hubbard, 2007).

The stack is the mix of its members whose held-out predictions err least.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
from scipy import optimize

from pyrobound.data import Data, Floats, Ints, Values, stream
from pyrobound.nuisance.features import FeatureEncoder, Features
from pyrobound.nuisance.folds import CrossFitting, deal, splits_clusters
from pyrobound.nuisance.lines import Training
from pyrobound.nuisance.members import Constant, Member, Splits, default_members, user_member

# Learners are trained on no more rows than these. The product of two fits' errors is by then far below the noise.
MOST_ROWS = 2**17
# With fewer units than this to learn from, nothing is learnt but the mean.
FEWEST_UNITS = 4
# With fewer units than this, and as few distinct inputs, trees find nothing that chosen terms do not.
FEWEST_FOR_TREES = 50
# Rows are predicted in blocks that fit the processor's cache.
BLOCK = 2**14
# Rounds of reweighted least squares that mix probabilities by their log loss, and the weight that makes them sum to 1.
MIXING_ROUNDS, SUMMING = 4, 1e3


class Stack:
    """The mean of `target` given `inputs`, of which an intervention can change those in `assigned`.

    Each `repeat` deals other folds. A target of NaN is predicted, and not learnt from.
    """

    def __init__(
        self,
        data: Data,
        target: Floats,
        inputs: Sequence[str],
        settings: CrossFitting,
        assigned: Sequence[str] = (),
        repeat: int = 0,
        within: Sequence[str] = (),
    ) -> None:
        self._data, self._encode = data, FeatureEncoder(data, inputs, assigned, target)
        self._shares = deal(data, settings, repeat, splits_clusters(data, inputs, [*assigned, *within]))
        fold, row = np.nonzero(self._shares * ~np.isnan(target))
        kept = np.sort(stream(settings.seed, "training rows").permutation(len(row))[:MOST_ROWS])
        fold, row = fold[kept], row[kept]
        weight, values = data.weight[row] * self._shares[fold, row], target[row]
        self._limits = low, high = float(np.nanmin(target)), float(np.nanmax(target))
        binary = bool(low < high and np.isin(values, self._limits).all())
        self._centre = float(np.average(values, weights=weight))
        self._spread = float(np.average((values - self._centre) ** 2, weights=weight)) ** 0.5 or 1.0
        if binary:
            # The first row's value is the zero, so that nothing depends on how the two are labelled.
            self._centre, self._spread = (low, high - low) if values[0] == low else (high, low - high)
        # Rounding keeps a change of units from tipping a learner's choice.
        standard = ((values - self._centre) / self._spread).astype(np.float32).astype(float)
        features = self._encode({name: data.values[name][row] for name in inputs}, len(row))
        whole = Training(features, standard, (weight * data.rows).astype(np.float32).astype(float), binary)
        splits: Splits = [(np.flatnonzero(fold != at), np.flatnonzero(fold == at)) for at in range(len(self._shares))]
        self._members: list[Member] = [Constant(whole, splits)]
        if inputs and low < high and min(whole.weight[taught].sum() for taught, _ in splits) >= FEWEST_UNITS:
            if settings.learners:
                self._members = [
                    user_member(whole, values, splits, settings, self._encode, (self._centre, self._spread))
                ]
            else:
                few = data.size < FEWEST_FOR_TREES and len(features.distinct()[0]) < FEWEST_FOR_TREES
                self._members += default_members(whole, splits, self._encode.assigned, settings.seed, trees=not few)
        own = np.zeros((len(self._members), len(row)))
        for place, (_, held) in enumerate(splits):
            own[:, held] = self._each(place, features[held], range(len(own))) if len(held) else 0
        self._weights, self._intercept = _mix(whole, own)

    def held_out(self, settings: Mapping[str, float] | None = None) -> Floats:
        """For each of the data's rows, with some inputs set otherwise, from models that were not trained on it."""
        data, used = self._data, np.flatnonzero(self._weights)
        given = {**data.values, **{name: np.full(len(data), at) for name, at in (settings or {}).items()}}
        features, each = self._encode(given, len(data)), np.zeros((len(used), len(data)))
        for place, shares in enumerate(self._shares):
            rows = np.flatnonzero(shares)
            each[:, rows] += shares[rows] * self._each(place, features[rows], used)
        return self._mixed(each, used)

    def _mixed(self, each: Floats, members: Ints) -> Floats:
        return (self._centre + self._spread * (self._intercept + self._weights[members] @ each)).clip(*self._limits)

    def __call__(self, given: Values, n: int, folds: slice = slice(None)) -> Floats:
        """For any units, averaged over the models of these folds."""
        features, used = self._encode(given, n), np.flatnonzero(self._weights)
        first, again = features.distinct()
        features = features[first]
        each = np.mean([self._each(place, features, used) for place in range(len(self._shares))[folds]], axis=0)
        return self._mixed(each, used)[again]

    def _each(self, fold: int, features: Features, members: Sequence[int] | Ints) -> Floats:
        found = np.zeros((len(members), len(features)))
        for start in range(0, len(features), BLOCK):
            block = features[start : start + BLOCK]
            for place, member in enumerate(members):
                found[place, start : start + BLOCK] = self._members[member](fold, block)
        return found


def _mix(whole: Training, each: Floats) -> tuple[Floats, float]:
    """Weights that are not negative, and an intercept. Means need not be averaged, so shrinkage can be undone."""
    share = whole.weight / whole.weight.sum()
    if len(each) == 1:
        return np.ones(1), 0.0
    if not whole.binary:
        centres = each @ share
        weights = np.append(
            0, optimize.nnls((each[1:].T - centres[1:]) * share[:, None] ** 0.5, whole.target * share**0.5)[0]
        )
        return weights, float(share @ whole.target - weights @ centres)
    weights = np.full(len(each), 1 / len(each))
    for turn in range(MIXING_ROUNDS):
        mean = (weights @ each).clip(1e-3, 1 - 1e-3)
        root = np.sqrt(share / (mean * (1 - mean)))
        terms = np.vstack([(each * root).T, np.full(len(each), SUMMING)])
        found = optimize.nnls(terms, np.append(whole.target * root, SUMMING))[0]
        weights = found if turn == MIXING_ROUNDS - 1 else (weights + 3 * found) / 4
    return weights / weights.sum(), 0.0
