"""The data as distinct rows with weights, in an order that depends on no name, unit or row number."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pyrobound.data.columns import Column, Floats, Ints, Kind, read_column
from pyrobound.data.sorting import PROBED_ROWS, distinct, rising
from pyrobound.data.streams import stream
from pyrobound.data.units import Units
from pyrobound.deadline import check_deadline

Values = Mapping[str, Floats]
T = TypeVar("T")

# Frequency tables often leave out their empty cells, so a frame need not hold quite every cell to be one.
TABLE_FILL = 0.75
# The features of one regression. These take 4 GB.
MOST_FEATURES = 2**30


@dataclass(frozen=True, eq=False)
class Data:
    """Distinct rows. `weight` sums to one, and `size` is the number of independent rows that they are worth.

    `first_half` is the share of each row that lies in the first of two random halves, for cross-fitting. `origin`
    is the row of `units` that each row is, or is a piece of. `floors` has, for a censored column, the time that
    each missing value exceeds, and minus infinity in the other rows. To ignore it only widens a bound.
    """

    columns: Mapping[str, Column]
    values: Values
    weight: Floats
    first_half: Floats
    size: float
    units: Units
    origin: Ints
    floors: Values = field(default_factory=dict)
    # What has been fitted to these rows, so that a list of queries fits nothing twice.
    fits: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False)

    def __len__(self) -> int:
        return len(self.weight)

    @property
    def halves(self) -> Floats:
        """The weights of the two halves, one row each."""
        return self.weight * np.stack([self.first_half, 1 - self.first_half])

    @cached_property
    def rows(self) -> float:
        """What these rows would be worth if they were not clustered."""
        return self.size * self.units.rows_per_unit

    @cached_property
    def incomplete(self) -> frozenset[str]:
        """The columns that have missing values."""
        return frozenset(name for name, values in self.values.items() if np.isnan(values).any())

    def recorded(self, names: Sequence[str]) -> NDArray[np.bool_]:
        """The rows that have all these values."""
        return np.asarray(~np.isnan([self.values[name] for name in names]).any(0))

    def least(self, name: str, low: float, high: float) -> Floats:
        """The least that a missing value in each row can be, within this range."""
        return np.clip(self.floors.get(name, low), low, high)

    def followed(self, name: str) -> Floats:
        """The column as it was recorded, with the time of censoring where there is one."""
        floors = self.floors.get(name, -np.inf)
        return np.where(np.isfinite(floors), floors, self.values[name])

    def once(self, key: Hashable, work: Callable[[], T]) -> T:
        if key not in self.fits:
            check_deadline()
            self.fits[key] = work()
        return self.fits[key]

    def sorted_by(self, name: str) -> tuple[Ints, NDArray[np.bool_]]:
        """The rows in rising order of a column, with ties in their own order; and which of them start a new value."""
        return self.once(("sorted", name), lambda: rising(self.values[name]))

    def forget_sorts(self) -> None:
        """Free what `sorted_by` keeps, which is over half the size of the columns."""
        for name in self.columns:
            self.fits.pop(("sorted", name), None)

    @cached_property
    def filled(self) -> Data:
        """The data with each missing value at its column's least, for where its value does not matter."""
        if not self.incomplete:
            return self
        return replace(self, values={k: np.nan_to_num(at, nan=self.columns[k].low) for k, at in self.values.items()})

    def halved(self, rng: np.random.Generator) -> Data:
        """The same rows, dealt afresh into halves."""
        units = self.units
        if units.members is not None:
            return replace(self, first_half=units.halve(rng)[self.origin])
        pieces = units.repeats[self.origin] * self.weight / np.bincount(self.origin, self.weight)[self.origin]
        return replace(self, first_half=replace(units, repeats=pieces).halve(rng))

    def split(self, rng: np.random.Generator) -> Iterator[Data]:
        """Two random halves of the units, each as a sample of its own. Clusters stay whole."""
        drawn = self.units.half(rng)
        for kept in (drawn, 1 - drawn):
            units, shares = self.units.part(kept)
            rows = np.flatnonzero(weight := self.weight * shares[self.origin])
            yield replace(self.taken(rows, weight[rows], self.size * weight.sum()), units=units).halved(rng)

    def ordered(self, names: Iterable[str]) -> tuple[str, ...]:
        """`names` in the canonical order of the columns."""
        wanted = set(names)
        return tuple(name for name in self.columns if name in wanted)

    def discrete(self, names: Iterable[str]) -> bool:
        return all(self.columns[name].discrete for name in names)

    def features(self, names: Sequence[str], values: Values | None = None) -> Floats:
        """The features of these columns side by side, for the data's rows or for `values`."""
        source = self.values if values is None else values
        width = sum(len(self.columns[name].levels) or 2 for name in names)
        if names and len(source[names[0]]) * width > MOST_FEATURES:
            raise ValueError(
                f"A regression on {width:,} levels and terms, in {len(source[names[0]]):,} rows, is past the limit of "
                f"{MOST_FEATURES:,} numbers. Group the labels of the largest columns, or take a sample of the rows."
            )
        blocks = [self.columns[name].features(source[name]) for name in names]
        return np.hstack(blocks) if blocks else np.zeros((len(next(iter(source.values()))), 0), np.float32)

    def cells(self, names: Iterable[str]) -> tuple[Ints, Ints]:
        """A row for each distinct combination of these columns, and each row's combination."""
        return distinct((_sort_key(self.columns[name], self.values[name]) for name in self.ordered(names)), len(self))

    def where(self, kept: NDArray[np.bool_]) -> Data:
        return self.taken(np.flatnonzero(kept), self.weight[kept], self.size * self.weight[kept].sum())

    def taken(self, rows: Ints, weight: Floats, size: float) -> Data:
        """These rows, with weights in this proportion."""
        values, floors = ({name: at[rows] for name, at in each.items()} for each in (self.values, self.floors))
        shares = weight / weight.sum()
        return Data(self.columns, values, shares, self.first_half[rows], size, self.units, self.origin[rows], floors)

    def with_column(self, name: str, values: Floats, kind: Kind | None = None) -> Data:
        """The data and one more numeric column."""
        column, _ = read_column(name, pd.Series(values), self.weight, self.size, kind, ())
        floors = {other: each for other, each in self.floors.items() if other != name}
        return replace(
            self, columns={**self.columns, name: column}, values={**self.values, name: values}, floors=floors
        )


def digest(values: NDArray[Any]) -> bytes:
    """What stands for an array in a key of `Data.once`."""
    return hashlib.blake2b(np.ascontiguousarray(values).data).digest()


@dataclass(frozen=True, eq=False)
class Rows:
    """What each row of a frame stands for. `weight` sums to one."""

    weight: Floats
    count: Floats
    cluster: Ints  # -1 where there are no clusters
    size: float

    @classmethod
    def of(cls, weight: Floats, count: Floats, cluster: Ints) -> Rows:
        """With Kish's effective size, in which a cluster is one unit: the least that it can be worth."""
        weight = weight / weight.sum()
        squares = weight**2 / np.maximum(count, 1) if cluster.max() < 0 else np.bincount(cluster, weight) ** 2
        return cls(weight, count, cluster, float(1 / squares.sum()))

    @classmethod
    def joined(cls, parts: Sequence[Rows]) -> Rows:
        size = sum(part.size for part in parts)
        weight = np.concatenate([part.weight * (part.size / size) for part in parts])
        # Equal labels in two studies are two clusters.
        clusters = [np.where(part.cluster < 0, -1, part.cluster * len(parts) + at) for at, part in enumerate(parts)]
        return cls(weight, np.concatenate([part.count for part in parts]), np.concatenate(clusters), size)


def read_rows(
    frame: pd.DataFrame, names: Sequence[str], counts: str | None, weights: str | None, cluster: str | None
) -> Rows:
    if not len(frame):
        raise ValueError("The frame is empty: it has no rows. Check the file, or the filter that made it.")
    for option, name in {"counts": counts, "weights": weights, "cluster": cluster}.items():
        if name is not None and name not in frame.columns:
            raise ValueError(f"{option}={name!r} is not a column. The columns are {list(frame.columns)}.")
        if name in names and option != "cluster":
            raise ValueError(f"{option}={name!r} is also a variable of the model. Give one of them another name.")
    repeated = () if frame.columns.is_unique else frame.columns[frame.columns.duplicated()]
    if twice := [name for name in repeated if name in (*names, counts, weights, cluster)]:
        raise ValueError(f"The frame has two columns named {twice[0]!r}. Drop or rename one.")
    count, survey = read_amounts(frame, "counts", counts), read_amounts(frame, "weights", weights)
    weight = count * survey
    if not weight.any():
        raise ValueError("Every row has a count or weight of zero, so there are no data. Check counts= and weights=.")
    if counts is None and weights is None:
        _refuse_frequency_table(frame, [name for name in names if name in frame], cluster)
    if cluster is None:
        return Rows.of(weight, count, np.full(len(frame), -1))
    if frame[cluster].isna().any():
        raise ValueError(f"cluster={cluster!r} has missing values. Give each such row a cluster.")
    return Rows.of(weight, count, pd.factorize(frame[cluster])[0])


def read_columns(
    frame: pd.DataFrame,
    names: Sequence[str],
    rows: Rows,
    kinds: Mapping[str, Kind],
    supports: Mapping[str, Sequence[float]],
) -> list[tuple[Column, Floats]]:
    """Each column and its values, in their canonical order."""
    weight, kept = rows.weight, slice(None) if rows.weight.all() else rows.weight > 0
    read = [
        read_column(name, frame[name], weight, rows.count.sum(), kinds.get(name), supports.get(name, ()))
        for name in names
    ]
    return sorted(read, key=lambda pair: (_signature(pair[0], pair[1][kept], weight[kept]), pair[0].name))


def tabulate(read: Sequence[tuple[Column, Floats]], rows: Rows, seed: int, places: pd.Series | None = None) -> Data:
    """`places` has, for each of the user's records, its place among `rows`."""
    kept = rows.weight > 0
    first, group = distinct((_sort_key(column, values[kept]) for column, values in read), int(kept.sum()))
    first = np.flatnonzero(kept)[first]
    units = Units.of(group, rows.weight[kept], rows.count[kept], rows.cluster[kept], rows.size)
    if places is not None:
        row = np.full(len(kept) + 1, -1, np.min_scalar_type(-len(first)))  # the last is for a place of -1
        row[:-1][kept] = group
        units = replace(units, records=pd.Series(row[places.to_numpy()], places.index, copy=False))
    return Data(
        {column.name: column for column, _ in read},
        {column.name: values[first] for column, values in read},
        np.bincount(group, rows.weight[kept]),
        units.halve(stream(seed, "halves")),
        rows.size,
        units,
        np.arange(len(first)),
    )


def read_amounts(frame: pd.DataFrame, option: str, name: str | None) -> Floats:
    if name is None:
        return np.ones(len(frame))
    amounts = pd.to_numeric(frame[name], errors="coerce").to_numpy(float, na_value=np.nan)
    bad = ~np.isfinite(amounts) | (amounts < 0)
    if option == "counts":
        bad |= amounts != amounts.round()
    if bad.any():
        wanted = "whole numbers, zero or more (use weights= for fractions)" if option == "counts" else "zero or more"
        raise ValueError(
            f"{option}={name!r} holds {frame[name].tolist()[bad.argmax()]!r}. Its values must be {wanted}."
        )
    return amounts


def _refuse_frequency_table(frame: pd.DataFrame, names: Sequence[str], cluster: str | None) -> None:
    # The first rows mostly settle it, which saves going through a long column of numbers.
    for part in (frame.head(PROBED_ROWS), frame):
        sides = []
        for name in names:
            sides.append(part[name].nunique(dropna=False))
            if math.prod(sides) > len(frame) / TABLE_FILL:
                return
    if (cells := math.prod(sides)) == max(sides, default=1) or cells < len(frame):
        return
    if frame.duplicated(names).any():
        return
    for name, spare in frame.select_dtypes("number").items():
        if name not in (*names, cluster) and ((spare >= 0) & (spare % 1 == 0)).all():
            raise ValueError(
                f"The frame has each cell once and the unused column {name!r}, so it looks like a frequency table. "
                f"Pass counts={name!r}, or drop that column if each row really is one unit."
            )


def _sort_key(column: Column, values: Floats) -> Floats:
    return np.where(np.isnan(values), np.nan, column.rank[column.index(values)]) if column.discrete else values


def _signature(column: Column, values: Floats, weight: Floats) -> tuple[float, ...]:
    """What tells columns apart whatever their names, units and labels."""
    check_deadline()
    key = _sort_key(column, values) if column.discrete else (values - column.centre) / column.spread
    size = np.fmax(np.abs(key), 0.0)  # a missing value counts as zero
    return len(column.levels), *(round(float(weight @ each), 9) for each in (size, size * size * size))
