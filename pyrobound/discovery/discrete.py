"""Chi-squared tests on tables."""

from __future__ import annotations

import math
from collections import defaultdict

import numpy as np
import pandas as pd

from pyrobound.data import Floats, Ints
from pyrobound.data.columns import MOST_LABELS
from pyrobound.discovery.columns import CodedColumns
from pyrobound.discovery.independence import IndependenceTest
from pyrobound.fitting.independence import pearson

# With fewer rows than this for each cell that is given, times the degrees of freedom, a table hides any dependence.
ROWS_PER_FREEDOM = 5
# A table is counted by intersecting bit sets, 64 rows at a time, while that is quicker than a pass over the rows.
MOST_CELLS_BY_BITS = 128
# Words of bits that are worked on at once. They fit in a processor's cache.
BLOCK = 2**16
# To fill tables out to this many cells costs less than to take each shape apart.
SMALL = 256
# Cells of tables that are held at once, which bounds the memory.
MOST_CELLS = 2**20


class Discrete(IndependenceTest):
    """Pearson's chi-squared test, summed over strata. Empty rows and columns add no degrees of freedom.

    >>> table = pd.DataFrame({"x": [0, 0, 1, 1], "y": ["a", "b", "a", "b"], "n": [30, 20, 10, 40]})
    >>> round(Discrete(table, counts="n").pvalue("x", "y"), 6)
    4.5e-05
    """

    def __init__(
        self, data: pd.DataFrame | CodedColumns, *, counts: str | None = None, weights: str | None = None
    ) -> None:
        columns = data if isinstance(data, CodedColumns) else CodedColumns.read(data, counts, weights)
        super().__init__(columns.names)
        self._codes = [columns.codes(place) for place in range(len(self.names))]
        self._levels = np.array([codes.max() + 1 for codes in self._codes])
        for name, levels in zip(self.names, self._levels, strict=True):
            if levels > min(MOST_LABELS, max(columns.size / ROWS_PER_FREEDOM, 2)):
                raise ValueError(f"Column {name!r} has {levels} values, too many for a table. Use test='mixed'.")
        self._weight, self._size = columns.weight, columns.size
        self._starts = np.cumsum(self._levels) - self._levels
        self._bits = np.concatenate(list(map(_bits, self._codes))) if np.ptp(self._weight) == 0 else None

    def compute(self, questions: Ints) -> Floats:
        found, shapes = np.full(len(questions), np.nan), self._levels[questions].astype(float)
        strata = shapes[:, 2:].prod(1)
        freedom = (shapes[:, :2] - 1).prod(1) * strata
        wanted = np.flatnonzero((strata == 1) | (freedom * ROWS_PER_FREEDOM <= self._size))
        blocks = np.cumsum(shapes[wanted].prod(1)) // MOST_CELLS
        for part in np.split(wanted, np.flatnonzero(np.diff(blocks)) + 1) if len(wanted) else ():
            found[part] = self._test(questions[part])
        return found

    def _test(self, questions: Ints) -> Floats:
        """Questions about the same variables share one table, and tables of one shape are worked on together."""
        levels = self._levels[questions]
        axes = np.argsort(levels * len(self.names) + questions)
        ordered = np.take_along_axis(questions, axes, 1)
        cells, starts = self._count(ordered)
        sizes = self._levels[ordered]
        strides = np.empty_like(levels)
        np.put_along_axis(strides, axes, sizes.prod(1, keepdims=True) // sizes.cumprod(1), 1)
        # The test is the same whichever variable comes first, and in any order of the strata.
        roles = np.argsort(levels + (np.arange(levels.shape[1]) > 1) * MOST_LABELS)
        levels, strides = np.take_along_axis(levels, roles, 1), np.take_along_axis(strides, roles, 1)
        found = np.empty(len(questions))
        # Empty levels change nothing, so small tables are filled out to one shape, from a zero after the last cell.
        widest, cells = levels.max(0), np.append(cells, 0)
        alike = {tuple(widest): np.arange(len(levels))} if widest.prod(dtype=float) <= SMALL else _groups(levels)
        for shape, members in alike.items():
            places = starts[members]
            for axis, size in enumerate(shape):
                level = np.arange(size)[:, None]
                steps = np.where(level < levels[members, axis], level * strides[members, axis], len(cells))
                places = places[..., None, :] + steps
            found[members] = pearson(cells.take(places, mode="clip").reshape(*shape[:2], -1, len(members)))
        return found

    def _count(self, variables: Ints) -> tuple[Floats, Ints]:
        """The cells of the distinct tables, end to end, and where each row's table starts."""
        places: dict[tuple[int, ...], int] = {}
        table = [places.setdefault(tuple(row), len(places)) for row in variables.tolist()]
        distinct, starts, cells, end = np.array(list(places)), np.empty(len(places), int), [], 0
        for shape, members in _groups(self._levels[distinct]).items():
            size = math.prod(shape)
            count = self._by_rows if self._bits is None or size > MOST_CELLS_BY_BITS else self._by_bits
            cells.append(count(distinct[members]).T.ravel())
            starts[members], end = end + size * np.arange(len(members)), end + size * len(members)
        return np.concatenate(cells), starts[table]

    def _by_rows(self, questions: Ints) -> Floats:
        tables = []
        for places in questions.tolist():
            levels = self._levels[places].tolist()
            cell = self._codes[places[0]].copy()
            for place, count in zip(places[1:], levels[1:], strict=True):
                cell *= count
                cell += self._codes[place]
            tables.append(np.bincount(cell, self._weight, math.prod(levels)))
        return np.stack(tables, 1)

    def _by_bits(self, questions: Ints) -> Floats:
        assert self._bits is not None
        levels, words, tables = self._levels[questions[0]], self._bits.shape[1], []
        step = max(BLOCK // (levels.prod() * words), 1)
        rows = [
            np.arange(count)[:, None] + self._starts[places] for count, places in zip(levels, questions.T, strict=True)
        ]
        for start in range(0, len(questions), step):
            cells, *others = (self._bits[each[:, start : start + step]] for each in rows)
            for other in others:
                cells = (cells[:, None] & other).reshape(-1, *other.shape[1:])
            tables.append(np.bitwise_count(cells).sum(2, dtype=np.min_scalar_type(64 * words)))
        return np.concatenate(tables, 1) * self._weight[0]


def _groups(shapes: Ints) -> dict[tuple[int, ...], Ints]:
    alike = defaultdict(list)
    for place, shape in enumerate(shapes.tolist()):
        alike[tuple(shape)].append(place)
    return {shape: np.array(places) for shape, places in alike.items()}


def _bits(codes: Ints) -> Ints:
    """For each level, the rows that have it, as bits."""
    padded = np.append(codes, np.full(-len(codes) % 64, -1))
    return np.packbits(padded == np.arange(codes.max() + 1)[:, None], axis=1).view(np.uint64)
