"""Several samples from one population, read with the same levels and units."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass

import numpy as np
import pandas as pd

from pyrobound.data.columns import Kind
from pyrobound.data.table import Data, Rows, read_columns, read_rows, tabulate


@dataclass(frozen=True, eq=False)
class Study:
    """One sample. `randomized` names the variables that were assigned by lot; the other options are those of `bound`.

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


def read_studies(
    studies: Sequence[Study],
    names: Sequence[str],
    kinds: Mapping[str, Kind],
    supports: Mapping[str, Sequence[float]],
    seed: int,
) -> tuple[Data, tuple[Sample, ...]]:
    """All the rows together, and a sample for each design: those not randomised first, and then the largest."""
    parts = [read_rows(each.frame, names, each.counts, each.weights, each.cluster) for each in studies]
    frames = [each.frame[[name for name in names if name in each.frame]] for each in studies]
    whole = Rows.joined(parts)
    read = read_columns(pd.concat(frames) if len(frames) > 1 else frames[0], names, whole, kinds, supports)
    data, designs = tabulate(read, whole, seed), dict[tuple[frozenset[str], ...], list[int]]()
    for place, (study, frame) in enumerate(zip(studies, frames, strict=True)):
        for name in study.assigned:
            if name not in frame or frame[name].isna().any():
                raise ValueError(f"randomized= names {name!r}, so that study needs its value in every row.")
        designs.setdefault((study.assigned, frozenset(frame.columns)), []).append(place)
    if len(designs) == 1:
        return data, (Sample(data, studies[0].assigned),)
    origin, samples = np.repeat(np.arange(len(frames)), [len(frame) for frame in frames]), []
    for (assigned, _), places in designs.items():
        own = [(column, values[np.isin(origin, places)]) for column, values in read]
        samples.append(Sample(tabulate(own, Rows.joined([parts[place] for place in places]), seed), assigned))
    return data, tuple(sorted(samples, key=lambda each: (len(each.randomized), -len(each.present), -each.data.size)))
