"""Simple random samples of the units of some studies, which are read with the ranges and levels of all of them.

A unit is a cluster, or else one of those that a row counts. Each keeps its survey weight. So a subsample is a smaller
study of the same design, and all that holds for a study holds for it. The rows that show a column's ends or levels
come along with a weight of zero.
"""

from __future__ import annotations

import math
from dataclasses import replace
from functools import cached_property

import numpy as np
import pandas as pd

from pyrobound.data.columns import MOST_LABELS, Ints, Kind, parse, read_column
from pyrobound.data.sorting import distinct
from pyrobound.data.streams import stream
from pyrobound.data.studies import BLOCK, StudyColumns
from pyrobound.data.table import Rows

# With fewer clusters, a confidence interval leans on their means being near normal.
FEWEST_CLUSTERS = 20


class Subsamples:
    """Goes through all the records once, however many samples are drawn."""

    def __init__(self, records: StudyColumns) -> None:
        self.records = records

    @cached_property
    def length(self) -> int:
        """The rows of the longest study, which set the time of a search. Those that are equal count once."""

        def count(frame: pd.DataFrame) -> int:
            if len(frame) >= 2 * BLOCK:  # equal rows, if there were many, have been merged
                return len(frame)
            return len(distinct((parse(str(name), each)[0] for name, each in frame.items()), len(frame))[0])

        return max(map(count, self.records.frames))

    @cached_property
    def _survey(self) -> tuple[Ints, dict[str, Kind], dict[str, tuple[float, float]]]:
        """The rows that show each column's ends and levels, the kinds of those with levels, and the ends."""
        records, shown, kinds, ends = self.records, [], {}, {}
        frame, whole = records.joined()
        counted = slice(None) if whole.weight.all() else whole.weight > 0
        for name in records.names:
            values = np.ascontiguousarray(parse(name, frame[name])[0])
            ends[name] = np.fmin.reduce(values[counted]), np.fmax.reduce(values[counted])
            shown.append([np.argmax(values == pick.reduce(values)) for pick in (np.fmin, np.fmax)])
            if len(pd.unique(values[: 2 * MOST_LABELS])) > MOST_LABELS:
                continue
            first, level = distinct([values], len(values))
            if len(first) <= MOST_LABELS + 1:  # one more, for a missing value
                given = records.kinds.get(name), records.supports.get(name, ())
                mass, rows = np.bincount(level, whole.weight), whole.count.sum()
                kinds[name] = read_column(name, frame[name].iloc[first], mass, rows, *given)[0].kind
                shown.append(first.tolist())
        return np.unique(np.concatenate(shown)), kinds, ends

    @property
    def ends(self) -> dict[str, tuple[float, float]]:
        """Each column's least and greatest value in all the records."""
        return self._survey[2]

    def draw(self, rows: int, seed: int) -> tuple[StudyColumns, str]:
        """About so many rows of each study, and a note that says so. It is empty if nothing was left out."""
        records, (shown, kinds, _), rng = self.records, self._survey, stream(seed, "subsample")
        frames, parts, places, start = [], [], [], 0
        for frame, part, own in zip(records.frames, records.parts, records.places, strict=True):
            count = _drawn(part, rows, rng)
            kept = np.union1d(np.flatnonzero(count), shown[(start <= shown) & (shown < start + len(frame))] - start)
            weight = part.weight[kept] * count[kept] / np.maximum(part.count[kept], 1)
            frames.append(frame.iloc[kept])
            parts.append(Rows.of(weight, count[kept], part.cluster[kept]))
            row = np.full(len(frame), -1, np.int32)
            row[kept] = np.arange(len(kept))
            places.append(pd.Series(row[own.to_numpy()], own.index, copy=False))
            start += len(frame)
        drawn, whole = (sum(part.count[part.weight > 0].sum() for part in each) for each in (parts, records.parts))
        note = (
            f"Within the time limit, only a random subsample was used: {drawn:,.0f} of the {whole:,.0f} rows. The "
            "bounds, their witnesses and their confidence interval are those of the subsample."
        )
        sample = replace(records, frames=frames, parts=parts, places=places, kinds={**records.kinds, **kinds})
        return (sample, note) if drawn < whole else (records, "")


def _drawn(part: Rows, rows: int, rng: np.random.Generator) -> Ints:
    """How many of each row's count are drawn."""
    count = part.count * (part.weight > 0)
    if len(count) <= rows:
        return count
    if part.cluster.max() < 0:
        ends = np.cumsum(count)
        units = rng.choice(int(ends[-1]), min(rows, int(ends[-1])), replace=False, shuffle=False)
        return np.bincount(np.searchsorted(ends, np.sort(units), side="right"), minlength=len(count))
    clusters = np.flatnonzero(np.bincount(part.cluster, count))
    wanted = max(math.ceil(len(clusters) * rows / len(count)), FEWEST_CLUSTERS)
    return count * np.isin(part.cluster, rng.permutation(clusters)[:wanted])
