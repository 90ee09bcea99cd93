"""The columns of a frame, as the tests read them."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

import numpy as np
import pandas as pd

from pyrobound.data import Floats, Ints, Kind
from pyrobound.data.columns import read_column
from pyrobound.data.table import Rows, read_columns, read_rows, tabulate
from pyrobound.fitting.records import Records


@dataclass(frozen=True, eq=False)
class CodedColumns:
    """`values` has a row for each variable, in the order of their names. `weight` sums to the rows' worth."""

    names: tuple[str, ...]
    values: Floats
    labelled: tuple[bool, ...]  # whether a variable's numbers are only codes for three or more unordered labels
    weight: Floats
    count: Floats  # the units that each row stands for

    @classmethod
    def read(cls, data: pd.DataFrame, counts: str | None = None, weights: str | None = None) -> CodedColumns:
        require_frame(data)
        labels = sorted((label for label in data.columns if label not in (counts, weights)), key=str)
        names = tuple(map(str, labels))
        if len(set(names)) < len(names):
            twice = next(name for name in names if names.count(name) > 1)
            raise ValueError(f"The frame has two columns named {twice!r}. Drop or rename one.")
        if len(names) < 2:
            raise ValueError(f"Independence needs two or more variables, and the frame has {list(names)}.")
        # If the last column is a table's counts, the others are its variables, and this refuses to read it as rows.
        cells = (
            [label for label in labels if label != data.columns[-1]] if 2 ** (len(names) - 1) <= 2 * len(data) else []
        )
        rows = read_rows(data, cells, counts, weights, None)
        read = [_numbers(str(label), data[label], rows.weight) for label in labels]
        values, kept = np.stack([numbers for numbers, _ in read]), rows.weight > 0
        values = values if kept.all() else values[:, kept]
        for name, low, high in zip(names, values.min(1), values.max(1), strict=True):
            if not np.isfinite([low, high]).all():
                raise ValueError(
                    f"Column {name!r} has missing or infinite values, and leaving their rows out would select the "
                    "sample. Fill them in, recode them as a category, or drop the column."
                )
            if low == high:
                raise ValueError(f"Column {name!r} is the same in every row, so it shows no dependence. Drop it.")
        unordered = tuple(labelled for _, labelled in read)
        return cls(names, values, unordered, rows.weight[kept] * rows.size, rows.count[kept])

    @property
    def size(self) -> float:
        return float(self.weight.sum())

    def records(self) -> Records:
        """The distinct rows, with each column's kind."""
        frame = pd.DataFrame(self.values.T, columns=list(self.names))
        rows = Rows(self.weight / self.size, self.count, np.full(len(frame), -1), self.size)
        kinds: dict[str, Kind] = dict.fromkeys(itertools.compress(self.names, self.labelled), "categorical")
        return Records.of(tabulate(read_columns(frame, self.names, rows, kinds, {}), rows, 0))

    def codes(self, place: int) -> Ints:
        """Each row's level of one variable, counted from zero."""
        values = self.values[place]
        # Most discrete columns are codes already, and to check that is quicker than to hash them.
        if values.min() == 0 and values.max() < len(values):
            whole = values.astype(np.intp)
            if (whole == values).all() and np.bincount(whole).all():
                return whole
        return pd.factorize(values, sort=True)[0]


def require_frame(data: object) -> None:
    if not isinstance(data, pd.DataFrame):
        raise TypeError(f"The data must be a pandas DataFrame, not {type(data).__name__}.")


def _numbers(name: str, series: pd.Series, weight: Floats) -> tuple[Floats, bool]:
    if isinstance(series.dtype, np.dtype) and series.dtype.kind in "biuf":
        return series.to_numpy(float), False
    column, values = read_column(name, series, weight, len(series), None, ())
    return values, column.kind == "categorical"
