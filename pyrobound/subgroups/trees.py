"""The tree of rules with the greatest total of some gains (Zhou, Athey and Wager, 2023).

    maximise  sum over leaves L of  max(0, sum over rows i in L of w(i) g(i)  -  caution * that sum's standard error)
              less a price for each split

A leaf departs from the baseline if its term is positive. The search is exhaustive to a depth of two. In a deeper tree
each split is the first of the best tree of depth two.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from pyrobound.data import Column, Data, Floats, Ints, quantiles
from pyrobound.query import Expression, Var

# A number is cut at up to this many quantiles.
MOST_CUTS = 63
# A threshold is rounded to the fewest digits that keep it within this share of the way to the next one.
ROUNDING = 0.25
# A split must gain about half a standard error of the mean gain: this, in interquartile ranges, for each of caution.
PRICE = 0.125
# Gains that differ by less than this share are equal, and then the smaller tree wins.
TIE = 1e-9


def in_full(number: float) -> str:
    """The shortest text that reads back as this number."""
    return repr(float(number)).removesuffix(".0")


def cuts_around(cuts: Floats, first: int, last: int) -> tuple[list[float], list[float]]:
    """The cut that the intervals from `first` to `last` are above, and the one that they do not pass, if any."""
    return cuts[max(first - 1, 0) : first].tolist(), cuts[last : last + 1].tolist()


def between_cuts(name: str, cuts: Floats, first: int, last: int) -> list[Expression]:
    """The events that together put a covariate in those intervals."""
    above, upto = cuts_around(cuts, first, last)
    return [*(Var(name) > cut for cut in above), *(Var(name) <= cut for cut in upto)]


@dataclass(frozen=True, eq=False)
class Feature:
    """A covariate as ranks to cut between. Labels without an order are ranked by their mean gain."""

    column: Column
    thresholds: Floats
    order: Ints | None = None  # the levels, from the first rank to the last

    @classmethod
    def of(cls, data: Data, column: Column, gains: Floats, cuts: Floats | None) -> Feature:
        values = data.values[column.name]
        if not column.ordered:
            mass, total = (
                np.bincount(column.index(values), at, len(column.levels)) for at in (data.weight, data.weight * gains)
            )
            means = np.divide(total, mass, out=np.full(len(mass), -np.inf), where=mass > 0)
            return cls(column, np.arange(len(mass) - 1), np.argsort(means, kind="stable"))
        if cuts is None and 0 < len(column.levels) <= MOST_CUTS + 1:
            cuts = column.points[:-1]
        elif cuts is None:
            cuts = _rounded(np.unique(quantiles(values, data.weight, np.linspace(0, 1, MOST_CUTS + 2)[1:-1])))
        return cls(column, cuts + 0.0)  # which clears a negative zero

    def ranks(self, values: Floats) -> Ints:
        if self.order is None:
            return np.searchsorted(self.thresholds, values)
        return np.argsort(self.order)[self.column.index(values)]

    def levels(self, first: int, last: int) -> list[int]:
        """The places of the levels with these ranks."""
        ranks = self.ranks(self.column.points)
        return np.flatnonzero((first <= ranks) & (ranks <= last)).tolist()

    @property
    def listed(self) -> bool:
        """Whether a rule names its levels, and not a threshold."""
        return self.column.labelled or not self.column.ordered or len(self.column.levels) == 2

    def events(self, first: int, last: int, labels: bool) -> list[Expression]:
        """In the user's `labels`, or else in codes."""
        if not self.listed:
            return between_cuts(self.column.name, self.thresholds, first, last)
        levels = self.column.levels if labels else self.column.points.tolist()
        event, *others = (Var(self.column.name) == levels[place] for place in self.levels(first, last))
        for other in others:
            event = event | other
        return [event]

    def describe(self, first: int, last: int) -> str:
        column = self.column
        if self.listed:
            shown = [(repr if column.labelled else in_full)(column.levels[at]) for at in self.levels(first, last)]
            return f"{column.name} is {shown[0]}" if len(shown) == 1 else f"{column.name} is in [{', '.join(shown)}]"
        above, upto = cuts_around(self.thresholds, first, last)
        if not upto:
            return f"{column.name} > {in_full(above[0])}"
        return "".join([*(f"{in_full(cut)} < " for cut in above), f"{column.name} <= {in_full(upto[0])}"])


def _rounded(cuts: Floats) -> Floats:
    if len(cuts) < 2:
        return cuts
    steps = np.diff(cuts)
    room = ROUNDING * np.minimum(np.append(steps[0], steps), np.append(steps, steps[-1]))
    return np.array(
        [round(cut, int(np.ceil(-np.log10(2 * each)))) for cut, each in zip(cuts.tolist(), room, strict=True)]
    )


# A leaf that departs from the baseline: for some features, by their places, the first and the last rank in it.
Leaf = dict[int, tuple[int, int]]


class TreeSearch:
    def __init__(self, data: Data, features: Sequence[Feature], gains: Floats, caution: float) -> None:
        self.ranks = [each.ranks(data.values[each.column.name]) for each in features]
        self.sizes, self.caution = [len(each.thresholds) + 1 for each in features], caution
        self.sums = np.array([data.weight * gains, data.weight * gains**2 / data.rows])
        quartiles = quantiles(gains, data.weight, np.array([0.25, 0.75]))
        self.price = caution * PRICE * np.ptp(quartiles) / data.rows**0.5

    def leaves(self, depth: int) -> list[Leaf]:
        return list(self._grow(np.arange(self.sums.shape[1]), depth, {}))

    def _value(self, sums: Floats) -> Floats:
        return np.maximum(sums[0] - self.caution * np.sqrt(sums[1].clip(0)), 0)

    def _grow(self, rows: Ints, depth: int, leaf: Leaf) -> Iterator[Leaf]:
        unsplit = self._value(self.sums[:, rows].sum(1))
        # A split that does as well with nothing below it comes first, as it gives the shorter rule.
        tried = [
            (place, self._splits(rows, place, ahead))
            for ahead in (False, True)[:depth]
            for place in range(len(self.ranks))
        ]
        best = max((each.max(initial=0) for _, each in tried), default=0)
        if best <= unsplit * (1 + TIE):
            yield from [leaf] * bool(unsplit > 0)
            return
        place, cut = next(
            (place, int(each.argmax())) for place, each in tried if each.max(initial=0) >= best * (1 - TIE)
        )
        first, last = leaf.get(place, (0, self.sizes[place] - 1))
        below = self.ranks[place][rows] <= cut
        left = list(self._grow(rows[below], depth - 1, {**leaf, place: (first, cut)})) if below.any() else []
        right = list(self._grow(rows[~below], depth - 1, {**leaf, place: (cut + 1, last)})) if not below.all() else []
        yield from _merged([*left, *right])

    def _splits(self, rows: Ints, place: int, ahead: bool) -> Floats:
        """The value of each cut of one feature; with `ahead`, after the best further cut of each side."""
        own, size, sides = self.ranks[place][rows], self.sizes[place], np.zeros((2, self.sizes[place] - 1))
        for ranks, width in zip(self.ranks, self.sizes, strict=True) if ahead else [(None, 1)]:
            cell = own * width + (0 if ranks is None else ranks[rows])
            table = np.array([np.bincount(cell, each, size * width) for each in self.sums[:, rows]])
            below = table.reshape(2, size, width).cumsum(1).cumsum(2)
            for side, sums in zip(sides, (below[:, :-1], below[:, -1:] - below[:, :-1]), strict=True):
                values = self._value(sums) + self._value(sums[..., -1:] - sums)
                values[:, :-1] -= self.price
                np.maximum(side, values.max(1, initial=0), out=side)
        filled = np.bincount(own, minlength=size).cumsum()[:-1]
        return (sides.sum(0) - self.price) * ((filled > 0) & (filled < len(rows)))


def _merged(leaves: list[Leaf]) -> list[Leaf]:
    """Two leaves that differ only by meeting at one cut are one rule."""
    for one in leaves:
        for other in leaves:
            differing = [place for place in {*one, *other} if one.get(place) != other.get(place)]
            if (
                len(differing) == 1
                and (place := differing[0]) in one.keys() & other.keys()
                and one[place][1] + 1 == other[place][0]
            ):
                rest = [each for each in leaves if each is not other]
                return _merged(
                    [{**one, place: (one[place][0], other[place][1])} if each is one else each for each in rest]
                )
    return leaves
