"""The learners of a stack. Each is fitted once for every fold, to the rows of the others."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pyrobound.data import Floats, Ints
from pyrobound.deadline import check_deadline
from pyrobound.isolation import DEVICE
from pyrobound.nuisance.features import FEW_LABELS, FeatureEncoder, Features
from pyrobound.nuisance.folds import CrossFitting
from pyrobound.nuisance.lines import Line, TrainingSet, fit_line, principal_bend
from pyrobound.nuisance.network import fit_network
from pyrobound.nuisance.terms import Curves, Terms, fit_terms
from pyrobound.nuisance.trees import Splits, Trees, fit_trees

# From a fold and some units, to their means on the target's standard scale.
Member = Callable[[int, Features], Floats]

# Terms are chosen from a table of this many values, this many for each training row, or this many rows: the largest.
CURVE_VALUES, CURVE_VALUES_PER_ROW, FEWEST_CURVE_ROWS = 2**23, 64, 2000
# The second set of trees sees only the numbers that most folds' terms use, or that gave the first this share of gain.
LEAST_GAIN_SHARE = 0.12
# It also sees sums and differences of this many of them, which turns a slanted edge into a straight one.
MOST_TURNED, LEAST_INTERACTION = 4, 0.03


class Constant:
    def __init__(self, whole: TrainingSet, splits: Splits) -> None:
        parts = (whole[taught] if len(taught) else whole for taught, _ in splits)
        self._means = [float(part.mean(np.array(part.start))) for part in parts]

    def __call__(self, fold: int, features: Features) -> Floats:
        return np.full(len(features), self._means[fold])


@dataclass(frozen=True, eq=False)
class Lines:
    lines: Sequence[Line]
    bends: Sequence[Floats]  # the direction in which the target bends most
    assigned: Ints
    binary: bool

    def __call__(self, fold: int, features: Features) -> Floats:
        return TrainingSet.inverse_link(self.lines[fold](features), self.binary)

    def extended(self, fold: int, features: Features) -> Floats:
        """For later members: the numbers, the covariates' index, each column's random effects, and the bend's index."""
        line = self.lines[fold]
        parts = line.parts(features)
        parts[0] -= line.slopes[self.assigned] @ features.numbers[self.assigned]
        return features.with_numbers(np.vstack([parts, self.bends[fold] @ features.numbers])).numbers


@dataclass(frozen=True, eq=False)
class Boosted:
    """An index from chosen terms or a constant, plus what trees add to it."""

    lines: Lines
    starts: Sequence[Terms] | Sequence[float]
    trees: Sequence[Trees] = ()
    pairs: Sequence[tuple[int, int]] = ()

    def __call__(self, fold: int, features: Features) -> Floats:
        numbers, start = self.lines.extended(fold, features), self.starts[fold]
        index = start(numbers) if isinstance(start, Terms) else start
        index = index + (self.trees[fold](_turned(numbers, self.pairs)) if self.trees else 0)
        return TrainingSet.inverse_link(np.asarray(index), self.lines.binary)


def default_members(whole: TrainingSet, splits: Splits, assigned: Ints, seed: int, trees: bool) -> Iterator[Member]:
    """A line; chosen terms; trees on those; and trees alone, on the numbers that matter. Each is fitted on demand."""
    fitted = [fit_line(whole[taught], assigned) for taught, _ in splits]
    bends = [principal_bend(whole[taught], line, assigned) for (taught, _), line in zip(splits, fitted, strict=True)]
    lines = Lines(fitted, [each * np.sign(each @ bends[0]) for each in bends], assigned, whole.binary)
    yield lines

    plain = len(whole.features.numbers)
    numbers = np.zeros((plain + 2 + len(whole.features.codes), len(whole.target)), np.float32)
    for fold, (_, held) in enumerate(splits):
        numbers[:, held] = lines.extended(fold, whole.features[held])
    wide, curves = replace(whole, features=replace(whole.features, numbers=numbers)), Curves(numbers)

    room = max(max(CURVE_VALUES, CURVE_VALUES_PER_ROW * len(whole.target)) // len(curves), FEWEST_CURVE_ROWS)
    shown = np.sort(np.random.default_rng(0).permutation(len(whole.target))[:room])
    table, terms = curves.standardise(numbers.take(shown, 1)), []
    for taught, _ in splits:
        inside = np.isin(shown, taught)
        terms.append(fit_terms(wide[shown[inside]], curves, table.compress(inside, 1), assigned))
    yield Boosted(lines, terms)
    if not trees:
        return

    on_terms = fit_trees(wide, splits, [each(numbers) for each in terms], np.arange(len(numbers)))
    yield Boosted(lines, terms, on_terms)

    gains = np.sum([each.gains(len(numbers)) for each in on_terms], axis=0) * (on_terms[0].count > 2)
    gains = gains / (gains.sum() or 1)
    chosen = (np.mean([each.uses(len(numbers)) for each in terms], axis=0) > 0.5) | (gains > LEAST_GAIN_SHARE)
    chosen[assigned] = True
    joint = np.sum([each.interactions(len(numbers)) for each in terms], axis=0)
    joint = (gains + joint / (joint.sum() or 1))[:plain]
    ranked = (at for at in np.argsort(-joint).tolist() if joint[at] > LEAST_INTERACTION and at not in assigned)
    turned = itertools.islice((at for at in ranked if len(np.unique(numbers[at])) > FEW_LABELS), MOST_TURNED)
    pairs, starts = list(itertools.combinations(turned, 2)), [whole[taught].start for taught, _ in splits]
    columns = np.flatnonzero(np.append(chosen | ~chosen.any(), np.ones(2 * len(pairs), bool)))
    wider = replace(whole, features=replace(whole.features, numbers=_turned(numbers, pairs)))
    alone = fit_trees(wider, splits, [np.full(len(whole.target), start) for start in starts], columns)
    yield Boosted(lines, starts, alone, pairs)

    if DEVICE.get() != "cpu":
        yield Networks(lines, [fit_network(wide, *split, seed) for split in splits])


def _turned(numbers: Floats, pairs: Sequence[tuple[int, int]]) -> Floats:
    return np.vstack(
        [numbers, *(numbers[first] + sign * numbers[second] for first, second in pairs for sign in (1, -1))]
    )


@dataclass(frozen=True, eq=False)
class Networks:
    lines: Lines
    networks: Sequence[Callable[[Floats], Floats]]

    def __call__(self, fold: int, features: Features) -> Floats:
        return TrainingSet.inverse_link(self.networks[fold](self.lines.extended(fold, features)), self.lines.binary)


@dataclass(frozen=True, eq=False)
class Estimators:
    """The user's own. A fold whose target never varies has its one value in place of an estimator."""

    fitted: Sequence[Any]
    encode: FeatureEncoder
    binary: bool
    scale: tuple[float, float]  # a regressor sees the target in its own units, such as counts

    def __call__(self, fold: int, features: Features) -> Floats:
        fitted, table = self.fitted[fold], self.encode.table(features)
        if isinstance(fitted, float):
            return np.full(len(features), fitted)
        return (
            fitted.predict_proba(table)[:, 1]
            if self.binary
            else (np.ravel(fitted.predict(table)) - self.scale[0]) / self.scale[1]
        )


def user_member(
    whole: TrainingSet,
    values: Floats,
    splits: Splits,
    settings: CrossFitting,
    encode: FeatureEncoder,
    scale: tuple[float, float],
) -> Member:
    from sklearn.base import clone  # the user has loaded it already
    from sklearn.utils.validation import has_fit_parameter

    assert settings.learners
    binary, fitted = whole.binary and settings.learners.classifier is not None, list[Any]()
    for part, target in ((whole[at], (whole.target if binary else values)[at]) for at, _ in splits):
        check_deadline()
        learner = clone(settings.learners.classifier if binary else settings.learners.regressor)
        unseeded = [key for key, at in learner.get_params().items() if key.endswith("random_state") and at is None]
        learner.set_params(**dict.fromkeys(unseeded, settings.seed % 2**32))
        # Weights bear on how well a mean is fitted, and not on what it is. So a learner may do without them.
        weighted = np.ptp(part.weight) > 0 and has_fit_parameter(learner, "sample_weight")
        options = {"sample_weight": part.weight} if weighted else {}
        varies = np.ptp(part.target) > 0
        fitted.append(learner.fit(encode.table(part.features), target, **options) if varies else float(part.target[0]))
    return Estimators(fitted, encode, binary, scale)
