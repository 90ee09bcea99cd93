"""The columns of the data as the learners see them: unit-free numbers, and codes for labels with many levels."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import special

from pyrobound.data import Data, Floats, Ints, Values, distinct, quantiles
from pyrobound.deadline import check_deadline

# More labels than the first get random effects. Up to the second each get an indicator, which trees and products use.
FEW_LABELS, MOST_INDICATORS = 8, 24
# This many pairs of columns of labels get a random effect for each combination.
MOST_CROSSED = 3
# A number gets them too, in bins of this many rows, if the target varies between the bins of one stretch of its range
# by this many standard errors more than chance would have it.
ROWS_PER_BIN, BINS_PER_STRETCH, ROUGH = 20, 6, 4.5
# A number may be a code, such as a region's. It gets random effects too if it has this many rows to a value.
ROWS_PER_VALUE, MOST_VALUES = 4, 2000
# A number is also given as its normal score, joined at these, if their correlation is below the last figure.
SCORES, SKEWED = np.linspace(-2.5, 2.5, 41), 0.95
# Both are judged on every few rows of a long column, but on at least this many, which is more than a learner is taught.
JUDGED_ROWS = 2**17


@dataclass(frozen=True, eq=False)
class Features:
    """Some units' inputs. A code of -1 is a value that the data do not have."""

    numbers: Floats  # by column and unit
    codes: Ints  # likewise

    def __len__(self) -> int:
        return self.numbers.shape[1]

    def __getitem__(self, units: Ints | slice) -> Features:
        if isinstance(units, slice):
            return Features(self.numbers[:, units], self.codes[:, units])
        return Features(self.numbers.take(units, 1), self.codes.take(units, 1))  # each column stays in one piece

    def with_numbers(self, more: Floats) -> Features:
        return Features(np.vstack([self.numbers, more], dtype=np.float32), self.codes)

    def distinct(self) -> tuple[Ints, Ints]:
        """A unit for each distinct set of inputs, and each unit's set."""
        return distinct([*self.numbers, *self.codes], len(self)) if len(self) else (np.zeros(0, int),) * 2


class FeatureEncoder:
    def __init__(self, data: Data, inputs: Sequence[str], assigned: Sequence[str], target: Floats) -> None:
        self._columns = [data.columns[name] for name in inputs]
        self._coded: dict[str, Floats] = {}  # the values that have codes, in rising order
        self._scored: dict[str, tuple[Floats, Floats]] = {}  # quantiles, and their normal scores
        self._binned: dict[str, Floats] = {}  # the edges of the bins
        for column in self._columns:
            name, values = column.name, data.values[column.name]
            order, new = data.sorted_by(name)
            count = int(new.sum())
            repeated = FEW_LABELS < count <= min(data.rows / ROWS_PER_VALUE, MOST_VALUES)
            # Random effects would tie each dose to its own few rows, where its neighbours say more.
            if (repeated and name not in assigned) if column.ordered else len(column.levels) > FEW_LABELS:
                self._coded[name] = values[order[new]]
            if column.ordered and count > FEW_LABELS and name not in assigned:
                if scored := data.once(("normal scores", name), functools.partial(_normal_scores, data, name)):
                    self._scored[name] = scored
                if name not in self._coded and len(edges := _rough_edges(values, order, target)):
                    self._binned[name] = edges
        labelled = [each for each in self._columns if not each.ordered and len(each.levels) > 2]
        room = min(data.rows / ROWS_PER_VALUE, MOST_VALUES)
        pairs = (
            each for each in itertools.combinations(labelled, 2) if len(each[0].levels) * len(each[1].levels) <= room
        )
        self._crossed = list(itertools.islice(pairs, MOST_CROSSED))
        widths = [len(self._numbers(place, data.values[each.name][:1])) for place, each in enumerate(self._columns)]
        self.assigned = np.flatnonzero(np.repeat([each.name in assigned for each in self._columns], widths))

    def __call__(self, given: Values, n: int) -> Features:
        numbers = [self._numbers(place, given[each.name]) for place, each in enumerate(self._columns)]
        codes = np.zeros((len(self._coded), n), np.int32)
        for row, (name, seen) in zip(codes, self._coded.items(), strict=True):
            place = np.searchsorted(seen, given[name]).clip(max=len(seen) - 1)
            row[:] = np.where(seen[place] == given[name], place, -1)
        more = [np.searchsorted(edges, given[name]) for name, edges in self._binned.items()]
        more += [
            one.index(given[one.name]) * len(two.levels) + two.index(given[two.name]) for one, two in self._crossed
        ]
        codes = np.vstack([codes, *more], dtype=np.int32)
        scores = [np.interp(given[name], *each)[None] for name, each in self._scored.items()]
        return Features(np.vstack([np.zeros((0, n)), *numbers, *scores], dtype=np.float32), codes)

    def table(self, features: Features) -> Floats:
        """By unit, as scikit-learn takes them: each number once, and an indicator for each label."""
        labels = {each.name for each in self._columns if not each.ordered and len(each.levels) > MOST_INDICATORS}
        coded = zip(features.codes, self._coded.items(), strict=False)
        marks = [codes == np.arange(len(seen))[:, None] for codes, (name, seen) in coded if name in labels]
        return np.vstack([features.numbers[: len(features.numbers) - len(self._scored)], *marks], dtype=float).T

    def _numbers(self, place: int, values: Floats) -> Floats:
        column = self._columns[place]
        if column.ordered and len(column.levels) != 2:
            return ((values - column.centre) / column.spread).astype(np.float32)[None]
        levels = 0 if len(column.levels) > MOST_INDICATORS else len(column.levels)
        return column.rank[column.index(values)] == np.arange(levels == 2, levels)[:, None]


def _thinned(values: Floats) -> Floats:
    return values[:: max(len(values) // JUDGED_ROWS, 1)]


def _normal_scores(data: Data, name: str) -> tuple[Floats, Floats] | None:
    """A number's quantiles and their normal scores, if it is skewed."""
    values, weight = (_thinned(each) for each in (data.values[name], data.weight))
    knots, place = np.unique(quantiles(values, weight, special.ndtr(SCORES)), return_inverse=True)
    scores, rising = np.bincount(place, SCORES) / np.bincount(place), np.sort(values)  # np.interp is faster on these
    skewed = len(knots) > 2 and np.corrcoef(rising, np.interp(rising, knots, scores))[0, 1] < SKEWED
    return (knots, scores) if skewed else None


def _rough_edges(values: Floats, order: Ints, target: Floats) -> Floats:
    """The edges of fine bins, if the target follows the number more closely than curves and trees can; else none."""
    check_deadline()
    order = _thinned(order[~missing[order]] if (missing := np.isnan(target)).any() else order)
    target = target[order]
    stretches = min(len(order) // ROWS_PER_BIN, MOST_VALUES // 4) // BINS_PER_STRETCH
    if stretches < 2:
        return np.zeros(0)
    size = len(order) // (stretches * BINS_PER_STRETCH)
    shape = stretches, BINS_PER_STRETCH, size
    order, target = (each[: np.prod(shape)].reshape(shape) for each in (order, target))
    # Second differences leave out a stretch's trend, and counting the large ones leaves out a few steps or outliers.
    bends = np.diff(target.mean(2), 2) ** 2 / (6 * target.var(2, ddof=1).mean(1, keepdims=True) / size + 1e-300)
    excess = (np.mean(bends > special.chdtri(1, 0.2)) - 0.2) * np.sqrt(bends.size / 0.24)
    return np.unique(values[order[..., -1]])[:-1] if excess > ROUGH else np.zeros(0)
