"""Conditional means: cell means where the data fill a table, and repeated stacks where they do not."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from pyrobound.data import Data, Floats, Ints, Values, digest
from pyrobound.nuisance.folds import CrossFitting
from pyrobound.nuisance.stack import Stack

# A table is exact for the data's distribution. It is used while it is small, or has this many rows to a cell.
SMALL_TABLE = 32
ROWS_PER_CELL = 20


def fills_table(data: Data, inputs: Sequence[str]) -> bool:
    cells = math.prod(len(data.columns[name].levels) for name in inputs)
    return data.discrete(inputs) and bool(cells <= max(SMALL_TABLE, data.size / ROWS_PER_CELL))


def cell_of(data: Data, inputs: Sequence[str], given: Values, n: int) -> Ints:
    """Each unit's cell in the table of these discrete columns."""
    code = np.zeros(n, int)
    for column in (data.columns[name] for name in inputs):
        code = code * len(column.levels) + column.index(given[column.name])
    return code


class ConditionalMean:
    """The stacks of each repeat of the cross-fitting, which are fitted when they are first asked for."""

    def __init__(
        self,
        data: Data,
        target: Floats,
        inputs: Sequence[str],
        settings: CrossFitting,
        assigned: Sequence[str],
        within: Sequence[str],
    ) -> None:
        self.data, self.target, self.inputs, self.settings = data, target, inputs, settings
        self._assigned, self._within = assigned, within
        self._stacks: list[Stack] = []
        self._held_out: dict[tuple[object, ...], Floats] = {}

    def stack(self, repeat: int) -> Stack:
        while len(self._stacks) <= repeat:
            # Repeats that the user did not ask for leave out the learners that added nothing to the first.
            members = self._stacks[0].ensemble.needed if self._stacks and not self.settings.repeats else None
            options = self.settings, self._assigned, len(self._stacks), self._within, members
            self._stacks.append(Stack(self.data, self.target, self.inputs, *options))
        return self._stacks[repeat]

    def start(self, repeats: Sequence[int] = ()) -> None:
        """Begin these repeats' fits, so that any workers can do them side by side."""
        self.stack(max(repeats or range(self.settings.repeats or 1)))

    def held_out(self, levels: dict[str, float] | None = None, repeats: Sequence[int] = ()) -> Floats:
        """For each row, with some inputs set to `levels`, averaged over the models that were not trained on it."""
        self.start(repeats)
        found = []
        for repeat in repeats or range(self.settings.repeats or 1):
            if (key := (repeat, *(levels or {}).items())) not in self._held_out:
                self._held_out[key] = self.stack(repeat).held_out(levels)
            found.append(self._held_out[key])
        return np.mean(found, axis=0)

    def __call__(self, given: Values, n: int) -> Floats:
        return np.mean([self.stack(repeat)(given, n) for repeat in range(self.settings.repeats or 1)], axis=0)


class CellMeans(ConditionalMean):
    """The rows' own means. An empty cell borrows all the rows."""

    def start(self, repeats: Sequence[int] = ()) -> None:
        """There is nothing to fit."""

    def held_out(self, levels: dict[str, float] | None = None, repeats: Sequence[int] = ()) -> Floats:
        rows = len(self.data)
        return self({**self.data.values, **{name: np.full(rows, at) for name, at in (levels or {}).items()}}, rows)

    def __call__(self, given: Values, n: int) -> Floats:
        data, asked = self.data, cell_of(self.data, self.inputs, given, n)
        cell, size = cell_of(data, self.inputs, data.values, len(data)), asked.max(initial=0) + 1
        mass, total = (np.bincount(cell, each, size)[asked] for each in (data.weight, data.weight * self.target))
        return np.divide(total, mass, out=np.full(n, data.weight @ self.target), where=mass > 0)


def fit_mean(
    data: Data,
    target: Floats,
    inputs: Sequence[str],
    settings: CrossFitting,
    assigned: Sequence[str] = (),
    within: Sequence[str] = (),
) -> ConditionalMean:
    """An intervention can change the inputs in `assigned`. If the target is a treatment, it is named in `within`.

    Nothing is fitted twice to the same rows.
    """
    kind = CellMeans if fills_table(data, inputs) and not settings.halves else ConditionalMean
    target = np.ascontiguousarray(target, float)
    options = data.ordered(inputs), settings, data.ordered(assigned), tuple(within)
    return data.once((digest(target), *options), lambda: kind(data, target, *options))
