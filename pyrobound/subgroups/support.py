"""New rows in the data's own codes, and which of them lie where the data have no rows."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import spatial

from pyrobound.data import Column, Data, Floats, Values, stream

# A value is beyond the data if it passes its column's range by this share of it.
BEYOND = 0.05
# A row is in a gap if the nearest of the data is this many times further than any of those is from its own nearest.
GAP = 1.5
# The rows among which that distance is measured.
MOST_ROWS = 2000


def encode(frame: pd.DataFrame, columns: Sequence[Column]) -> dict[str, Floats]:
    """A missing value comes back as NaN."""
    if not isinstance(frame, pd.DataFrame):
        raise TypeError(f"predict takes a DataFrame with the columns {[each.name for each in columns]}. Pass one.")
    for name in (each.name for each in columns if (frame.columns == each.name).sum() != 1):
        raise ValueError(f"The frame needs one column named {name!r}. Its columns are {list(frame.columns)}.")
    return {each.name: _encoded(frame[each.name], each) for each in columns}


def _encoded(series: pd.Series, column: Column) -> Floats:
    if column.labelled or not column.ordered:
        codes = dict(zip(column.levels, column.points.tolist(), strict=True))
        values, wanted = series.astype(object).map(codes.get), f"one of {list(column.levels)[:20]}"
    else:
        values, wanted = pd.to_numeric(series.astype(object), errors="coerce"), "a number"
    found = values.to_numpy(float, na_value=np.nan)
    unread = series[np.isnan(found)].dropna()
    for value in unread[unread.astype(str).str.strip().ne("").to_numpy(bool)].head(1).tolist():
        raise ValueError(
            f"Column {column.name!r} holds {value!r}, which is not {wanted}. Correct it, or leave it missing."
        )
    return found


def within_ranges(data: Data, values: Values, rows: int) -> NDArray[np.bool_]:
    """False for a missing value too."""
    found = [np.ones(rows, bool)]
    for name, asked in values.items():
        column = data.columns[name]
        margin = BEYOND * (column.high - column.low)
        found.append((column.low - margin <= asked) & (asked <= column.high + margin))
    return np.asarray(np.all(found, axis=0))


class Gaps:
    """Finds the rows whose values each lie within range, and yet are unlike any row's together."""

    def __init__(self, data: Data, names: Sequence[str]) -> None:
        self._columns = [data.columns[name] for name in names]
        seen = self._scaled(data.values)
        self._seen = np.unique(seen[~np.isnan(seen).any(1)], axis=0)
        self._some = spatial.KDTree(stream(0, "gaps").permutation(self._seen)[:MOST_ROWS])
        self._reach = max(GAP * self._some.query(self._some.data, [2])[0].max(initial=0), BEYOND)

    def _scaled(self, values: Values) -> Floats:
        parts = [values[each.name] / (each.high - each.low or 1) for each in self._columns if each.ordered]
        return np.transpose([np.zeros(len(values[self._columns[0].name])), *parts])

    @functools.cached_property
    def _all(self) -> spatial.KDTree:
        return spatial.KDTree(self._seen)

    def __call__(self, values: Values) -> NDArray[np.bool_]:
        asked = self._scaled(values)
        far = self._some.query(asked)[0] > self._reach
        if far.any():
            far[far] = self._all.query(asked[far])[0] > self._reach
        return np.asarray(far)
