"""Orders and distinct combinations of long columns."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pyrobound.data.columns import Floats, Ints
from pyrobound.deadline import check_deadline

# Hashing is faster than sorting where most values repeat. This many rows show whether a column's do.
PROBED_ROWS = 2**12


def rising(values: Floats) -> tuple[Ints, NDArray[np.bool_]]:
    """The rows in rising order, with ties in their own order and NaN last; and which of them start a new value.

    >>> rising(np.array([0.5, np.nan, -1.0, 0.5]))
    (array([2, 0, 3, 1], dtype=int32), array([ True,  True, False,  True]))
    """
    # NumPy sorts several times as fast as it finds an order. So each value's last bits give way to its row's number,
    keys, last = (np.fmin(values, np.inf, dtype=float) + 0.0).view(np.int64), (1 << len(values).bit_length()) - 1
    keys ^= (keys >> 63) & np.iinfo(np.int64).max  # negative floats fall as their bits rise
    keys &= ~last
    keys |= np.arange(len(keys))
    keys.sort()
    keys &= last
    # and a merge sort, which is fast on what is nearly in order, mends the few places where those bits mattered.
    ordered = values[keys]
    mended = np.argsort(ordered, kind="stable")
    ordered = ordered[mended]
    return keys[mended].astype(np.int32), np.append(True, (ordered[1:] != ordered[:-1]) & ~np.isnan(ordered[:-1]))


def distinct(columns: Iterable[NDArray[Any]], length: int) -> tuple[Ints, Ints]:
    """The first row of each distinct combination, in sorted order, and the combination of each row."""
    group, count = np.zeros(length, int), 1  # some numbers below `count` may be unused
    for column in columns:
        check_deadline()
        codes, levels = _codes(column)
        group *= levels
        group += codes
        count *= levels
        if count >= length:
            group, count = _ranks(group)
            if count == length:
                break
    else:
        group, count = _ranks(group)
    first = np.zeros(count, int)
    first[group[::-1]] = np.arange(length - 1, -1, -1)
    return first, group


def _small(values: NDArray[Any]) -> bool:
    return bool(values.dtype.kind in "bi" and len(values) and values.min() >= 0 and values.max() <= len(values))


def _codes(values: NDArray[Any]) -> tuple[Ints, int]:
    """Whole numbers in the order of the values, and a limit that they are below."""
    return (values, int(values.max()) + 1) if _small(values) else _ranks(values)


def _ranks(values: NDArray[Any]) -> tuple[Ints, int]:
    """Each value's place among the distinct ones, and their number. Small whole numbers are counted, not sorted."""
    if _small(values):
        used = np.bincount(values) > 0
        return values if used.all() else (np.cumsum(used) - 1)[values], int(used.sum())
    if len(pd.unique(values[:PROBED_ROWS])) <= PROBED_ROWS / 2:
        codes, levels = pd.factorize(values, sort=True, use_na_sentinel=False)
    elif (values[1:] > values[:-1]).all():  # as the first column of a `Data` mostly is
        return np.arange(len(values)), len(values)
    else:
        levels, codes = np.unique(values, return_inverse=True)
    return codes, len(levels)
