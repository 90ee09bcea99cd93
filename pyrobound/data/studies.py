"""Several samples from one population, read with the same levels and units."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace

import numpy as np
import pandas as pd

from pyrobound.data.columns import Ints, Kind
from pyrobound.data.sorting import distinct
from pyrobound.data.table import Data, Rows, read_amounts, read_columns, read_rows, tabulate
from pyrobound.graphs.mixed import unused_name

# A long frame is merged in blocks of this many rows, so that no copy of it is ever made. That is worth it if the
# first block has at most this share of distinct rows.
BLOCK, FEW_DISTINCT = 2**17, 0.2


@dataclass(frozen=True, eq=False)
class Study:
    """One sample. `randomized` names the variables that were randomised; the other options are those of `bound`.

    >>> trial = Study(pd.DataFrame({"x": [0, 1], "y": [0, 1]}), randomized="x")
    """

    frame: pd.DataFrame
    _: KW_ONLY
    counts: str | None = None
    weights: str | None = None
    cluster: str | None = None
    randomized: str | Sequence[str] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.frame, pd.DataFrame):
            raise TypeError(f"The data must be a pandas DataFrame, not {type(self.frame).__name__}.")

    @property
    def assigned(self) -> frozenset[str]:
        return frozenset([self.randomized] if isinstance(self.randomized, str) else self.randomized or ())


@dataclass(frozen=True, eq=False)
class Sample:
    """The studies of one design, as data. A column that they lack is missing in every row."""

    data: Data
    randomized: frozenset[str] = frozenset()

    @property
    def present(self) -> frozenset[str]:
        return frozenset(name for name, values in self.data.values.items() if not np.isnan(values).all())


def _merged(study: Study, names: Sequence[str]) -> tuple[Study, Ints]:
    """The study with a count for each distinct record, if it is long and those are few. Faults are left to be found.

    With it comes the place there of each record.
    """
    frame, options = study.frame, [each for each in (study.weights, study.cluster) if each is not None]
    keys = list(dict.fromkeys([*(name for name in names if name in frame), *options]))
    usable = frame.columns.is_unique and all(name in frame for name in (*options, *filter(None, [study.counts])))
    if len(frame) < 2 * BLOCK or not (usable and keys) or study.counts in keys:
        return study, np.arange(len(frame))
    counts, blocks = study.counts or unused_name("count", [*frame.columns, *names]), list[pd.DataFrame]()
    places, taken = [], 0
    for start in range(0, len(frame), BLOCK):
        block = frame.iloc[start : start + BLOCK]
        # Mixed types can be equal, as 1 and True are, and must be seen to be refused.
        if any(block[key].dtype == object and pd.api.types.infer_dtype(block[key]).startswith("mixed") for key in keys):
            return study, np.arange(len(frame))
        first, group = distinct((pd.factorize(block[key])[0] for key in keys), len(block))
        if not blocks and len(first) > FEW_DISTINCT * BLOCK:
            return study, np.arange(len(frame))
        totals = np.bincount(group, read_amounts(block, "counts", study.counts))
        blocks.append(block[keys].iloc[first].assign(**{counts: totals}))
        places.append((taken + group).astype(np.min_scalar_type(taken + len(first))))
        taken += len(first)
    return replace(study, frame=pd.concat(blocks), counts=counts), np.concatenate(places)


@dataclass(frozen=True, eq=False)
class StudyColumns:
    """The studies' columns before they are read, and what their rows stand for."""

    frames: Sequence[pd.DataFrame]
    parts: Sequence[Rows]
    assigned: Sequence[frozenset[str]]
    names: Sequence[str]
    kinds: Mapping[str, Kind]
    supports: Mapping[str, Sequence[float]]
    places: Sequence[pd.Series]  # under the user's index, each record's row in its frame, or -1 if it was not drawn

    @classmethod
    def of(
        cls,
        studies: Sequence[Study],
        names: Sequence[str],
        kinds: Mapping[str, Kind],
        supports: Mapping[str, Sequence[float]],
    ) -> StudyColumns:
        merged = [_merged(each, names) for each in studies]
        places = [pd.Series(at, each.frame.index, copy=False) for each, (_, at) in zip(studies, merged, strict=True)]
        studies = [each for each, _ in merged]
        parts = [read_rows(each.frame, names, each.counts, each.weights, each.cluster) for each in studies]
        frames = [
            pd.DataFrame({name: frame[name] for name in names if name in frame}, frame.index, copy=False)
            for frame in (each.frame for each in studies)
        ]
        for study, frame in zip(studies, frames, strict=True):
            for name in study.assigned:
                if name not in frame or frame[name].isna().any():
                    raise ValueError(f"randomized= names {name!r}, so that study needs its value in every row.")
        return cls(frames, parts, [each.assigned for each in studies], names, kinds, supports, places)

    def _places(self, chosen: Sequence[int]) -> pd.Series:
        """Each record's place among the rows of these studies."""
        if len(self.frames) == 1:
            return self.places[0]
        starts = np.cumsum([0, *(len(self.frames[at]) for at in chosen)])
        own = (self.places[at].astype(int) for at in chosen)
        return pd.concat(
            {at: each.where(each < 0, each + start) for at, each, start in zip(chosen, own, starts, strict=False)}
        )

    def joined(self) -> tuple[pd.DataFrame, Rows]:
        return pd.concat(self.frames) if len(self.frames) > 1 else self.frames[0], Rows.joined(self.parts)

    def read(self, seed: int) -> tuple[Data, tuple[Sample, ...]]:
        """All the rows together, and a sample for each design: those not randomised first, and then the largest."""
        frame, whole = self.joined()
        read = read_columns(frame, self.names, whole, self.kinds, self.supports)
        data = tabulate(read, whole, seed, self._places(range(len(self.frames))))
        designs = dict[tuple[frozenset[str], ...], list[int]]()
        for place, (assigned, frame) in enumerate(zip(self.assigned, self.frames, strict=True)):
            designs.setdefault((assigned, frozenset(frame.columns)), []).append(place)
        if len(designs) == 1:
            return data, (Sample(data, self.assigned[0]),)
        origin, samples = np.repeat(np.arange(len(self.frames)), [len(frame) for frame in self.frames]), []
        for (assigned, _), places in designs.items():
            own = [(column, values[np.isin(origin, places)]) for column, values in read]
            samples.append(
                Sample(
                    tabulate(own, Rows.joined([self.parts[at] for at in places]), seed, self._places(places)), assigned
                )
            )
        return data, tuple(sorted(samples, key=lambda at: (len(at.randomized), -len(at.present), -at.data.size)))
