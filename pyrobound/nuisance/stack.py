"""A conditional mean or probability, as a cross-fitted stack of learners (van der Laan, Polley and Hubbard, 2007).

The stack is the mix of its members whose held-out predictions err least.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import optimize

from pyrobound.data import Data, Floats, Values, distinct, stream
from pyrobound.deadline import check_deadline
from pyrobound.nuisance.features import FeatureEncoder, Features
from pyrobound.nuisance.folds import CrossFitting, deal, splits_clusters
from pyrobound.nuisance.lines import TrainingSet
from pyrobound.nuisance.members import Constant, Member, Splits, default_members, user_member
from pyrobound.workers import Task

# With fewer units than this to learn from, nothing is learnt but the mean.
FEWEST_UNITS = 4
# With fewer units than this, and as few distinct inputs, trees find nothing that chosen terms do not.
FEWEST_FOR_TREES = 50
# Rows are predicted in blocks that fit the processor's cache.
BLOCK = 2**14
# A worker gets this many rows to predict at a time: a fraction of a second's work, so that all finish together.
TASK_ROWS = 2**15
# Rounds of reweighted least squares that mix probabilities by their log loss, and the weight that makes them sum to 1.
MIXING_ROUNDS, SUMMING = 4, 1e3
# Later members are not worth repeating unless they lower the held-out deviance by this: Akaike's price of one weight.
LEAST_DEVIANCE = 2.0


class Stack:
    """The mean of `target` given `inputs`, of which an intervention can change those in `assigned`.

    Each `repeat` deals other folds. A target of NaN is predicted, and not learnt from. Only the first `members` of
    the default learners are fitted, if that is given.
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
        members: int | None = None,
    ) -> None:
        settings = settings.suited_to(min(data.size, int(np.sum(~np.isnan(target)))))
        self._data, self._inputs, encode = data, inputs, FeatureEncoder(data, inputs, assigned, target)
        self._shares = deal(data, settings, repeat, splits_clusters(data, inputs, [*assigned, *within]))
        fold, row = np.nonzero(self._shares * ~np.isnan(target))
        kept = np.sort(stream(settings.seed, "training rows").permutation(len(row))[: settings.most_rows])
        fold, row = fold[kept], row[kept]
        self._taught = row, self._shares[fold, row]
        weight, values = data.weight[row] * self._shares[fold, row], target[row]
        low, high = float(np.nanmin(target)), float(np.nanmax(target))
        binary = bool(low < high and np.isin(values, (low, high)).all())
        centre = float(np.average(values, weights=weight))
        spread = float(np.average((values - centre) ** 2, weights=weight)) ** 0.5 or 1.0
        if binary:
            # The first row's value is the zero, so that nothing depends on how the two are labelled.
            centre, spread = (low, high - low) if values[0] == low else (high, low - high)
        # Rounding keeps a change of units from tipping a learner's choice.
        standard = ((values - centre) / spread).astype(np.float32).astype(float)
        features = encode({name: data.values[name][row] for name in inputs}, len(row))
        whole = TrainingSet(features, standard, (weight * data.rows).astype(np.float32).astype(float), binary)
        splits: Splits = [(np.flatnonzero(fold != at), np.flatnonzero(fold == at)) for at in range(len(self._shares))]
        varies = bool(inputs) and low < high
        few = data.size < FEWEST_FOR_TREES and len(features.distinct()[0]) < FEWEST_FOR_TREES
        scale = Scale(centre, spread, (low, high))
        self._fit = Task(len(row), _fit, whole, values, splits, encode, scale, settings, varies, not few, members)

    def held_out(self, settings: Mapping[str, float] | None = None) -> Floats:
        """For each of the data's rows, with some inputs set otherwise, from models that were not trained on it."""
        (fitted, own), given, data = self._fit.result(), settings or {}, self._data
        # The fit has predicted its training rows as they are.
        row, share = self._taught
        found, done = fitted.scale(np.bincount(row, share * own, len(data))), np.bincount(row, share, len(data))
        changed = [data.values[name] != given[name] for name in self._inputs if name in given]
        wanted, tasks = np.any([done < 1 - 1e-9, *changed], axis=0), []
        for block, values in blocks(data, self._inputs):
            if len(at := np.flatnonzero(wanted[block])):
                rows, chosen = block.start + at, {name: each[at] for name, each in values.items()}
                tasks.append((rows, Task(len(data), fitted.held_out, chosen, given, self._shares[:, rows])))
        for rows, task in tasks:
            found[rows] = task.result()
        return found

    @property
    def ensemble(self) -> Ensemble:
        return self._fit.result()[0]

    def __call__(self, given: Values, n: int, folds: slice = slice(None)) -> Floats:
        """For any units, averaged over the models of these folds."""
        fitted = self.ensemble
        features = fitted.encode(given, n)
        first, again = features.distinct()
        features = features[first]
        mean = np.mean([fitted.standard(fold, features) for fold in range(fitted.folds)[folds]], axis=0)
        return fitted.scale(mean)[again]


def blocks(data: Data, names: Sequence[str]) -> list[tuple[slice, Values]]:
    """The rows of each task that predicts, and their values of these columns."""
    parts = (slice(start, min(start + TASK_ROWS, len(data))) for start in range(0, len(data), TASK_ROWS))
    return [(at, {name: data.values[name][at] for name in names}) for at in parts]


@dataclass(frozen=True)
class Scale:
    """From the learners' standard scale to the target's own."""

    centre: float
    spread: float
    limits: tuple[float, float]

    def __call__(self, standard: Floats) -> Floats:
        return (self.centre + self.spread * standard).clip(*self.limits)


@dataclass(frozen=True, eq=False)
class Ensemble:
    """A fitted stack's members that have any weight. It holds none of the rows, so it is cheap to send."""

    encode: FeatureEncoder
    scale: Scale
    folds: int
    members: Sequence[Member]
    weights: Floats
    intercept: float
    needed: int  # how many of the default learners, from the simplest on, fit about as well as all of them

    def standard(self, fold: int, features: Features) -> Floats:
        return self.intercept + self.weights @ _each(self.members, fold, features)

    def held_out(self, values: Values, setting: Mapping[str, float], shares: Floats) -> Floats:
        """`shares` is that of each row in each fold."""
        found = np.zeros(shares.shape[1])
        features = self._features(values, setting, len(found))
        for fold, share in enumerate(shares):
            rows = np.flatnonzero(share)
            found[rows] += share[rows] * self.standard(fold, features[rows])
        return self.scale(found)

    def by_fold(self, values: Values, settings: Sequence[Mapping[str, float]], n: int) -> Floats:
        """By fold, setting and row: that fold's model at these rows, with those inputs set otherwise."""
        first, again = distinct((each for name, each in values.items() if any(name not in at for at in settings)), n)
        values = {name: each[first] for name, each in values.items()}
        features = [self._features(values, each, len(first)) for each in settings]
        found = [[self.standard(fold, each) for each in features] for fold in range(self.folds)]
        return self.scale(np.array(found))[:, :, again]

    def _features(self, values: Values, setting: Mapping[str, float], n: int) -> Features:
        return self.encode({**values, **{name: np.full(n, at) for name, at in setting.items()}}, n)


def _fit(
    whole: TrainingSet,
    values: Floats,
    splits: Splits,
    encode: FeatureEncoder,
    scale: Scale,
    settings: CrossFitting,
    varies: bool,
    trees: bool,
    count: int | None,
) -> tuple[Ensemble, Floats]:
    """The fit, and its held-out predictions of these rows on the standard scale.

    `values` is the target in its own units. Unless both it and the inputs vary, only its mean is learnt.
    """
    members: list[Member] = [Constant(whole, splits)]
    if varies and min(whole.weight[taught].sum() for taught, _ in splits) >= FEWEST_UNITS:
        if settings.learners:
            members = [user_member(whole, values, splits, settings, encode, (scale.centre, scale.spread))]
        else:
            members += itertools.islice(default_members(whole, splits, encode.assigned, settings.seed, trees), count)
    own = np.zeros((len(members), len(values)))
    for fold, (_, held) in enumerate(splits):
        own[:, held] = _each(members, fold, whole.features[held])
    weights, intercept = _mix(whole, own)
    used = np.flatnonzero(weights)
    kept, mixed = [members[at] for at in used], intercept + weights @ own
    return Ensemble(encode, scale, len(splits), kept, weights[used], intercept, _needed(whole, own, mixed)), mixed


def _needed(whole: TrainingSet, each: Floats, mixed: Floats) -> int:
    """The fewest members after the constant whose mix is nearly as good as this one of them all."""
    enough, count = _deviance(whole, mixed) + LEAST_DEVIANCE, len(each) - 1
    while count > 1:
        weights, intercept = _mix(whole, each[:count])
        if _deviance(whole, intercept + weights @ each[:count]) > enough:
            break
        count -= 1
    return count


def _deviance(whole: TrainingSet, mean: Floats) -> float:
    """Up to a constant. A target that is not binary is taken to be normal."""
    errors = np.abs(whole.target - mean)
    if whole.binary:
        return -2 * float(whole.weight @ np.log((1 - errors).clip(1e-9)))
    return float(whole.weight.sum() * np.log(whole.weight @ errors**2 + 1e-300))


def _each(members: Sequence[Member], fold: int, features: Features) -> Floats:
    found = np.zeros((len(members), len(features)))
    for start in range(0, len(features), BLOCK):
        check_deadline()
        block = features[start : start + BLOCK]
        for place, member in enumerate(members):
            found[place, start : start + BLOCK] = member(fold, block)
    return found


def _mix(whole: TrainingSet, each: Floats) -> tuple[Floats, float]:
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
