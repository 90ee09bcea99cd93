"""Where the data say something about a conditional distribution, and where a fit would only extrapolate."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from scipy import special

from pyrobound.data import Data, Floats, Ints, Values, distinct, stream
from pyrobound.data.sorting import rising
from pyrobound.deadline import check_deadline
from pyrobound.fitting.distributions import Learned
from pyrobound.fitting.regressions import fit_distribution
from pyrobound.fitting.separation import separated
from pyrobound.graphs.mixed import unused_name
from pyrobound.nuisance.folds import CrossFitting
from pyrobound.nuisance.stack import Stack

# The grades of doubt about a distribution at one point.
KNOWN, NEAR_VIOLATION, UNKNOWN = 0, 1, 2
# A point is scarce if the data hold its combination of values this much more rarely than chance would,
LEAST_RATIO = 0.01
# or if it lies in a region where chance would put this many rows, and the data have at most this share of them,
FEWEST_EXPECTED, EMPTY_RATIO = 20, 0.002
# or if one of its values is this many standard deviations from any that was seen.
WIDEST_GAP = 0.25
# While scarce points carry less than this share of a mean, the fit is trusted there: every unbounded covariate has
# such thin tails. A region that begins at an edge is no tail, and is never trusted.
FORGIVEN_SHARE = 0.02
# A region has an edge if twice as large a one next to it holds the first share of what chance would put there.
# The second share of that may stray into it, since a learner draws the edge only roughly.
EDGE_RATIO, STRAY_RATIO = 0.2, 0.03
# One part in this many of a covariate's values, at either end, mostly shows that no such region lies further in.
TAIL_PARTS = 10


def overlap_note(share: float) -> str:
    return (
        f"{share:.1%} of the units lack overlap: the intervention takes them to combinations of values that the data "
        "hardly ever show. Nothing is extrapolated to them, and their outcome may be anywhere in its range."
    )


def trusted_grade(near_violation_share: float) -> int:
    """The worst grade of doubt at which a fit is still believed."""
    return NEAR_VIOLATION if near_violation_share <= FORGIVEN_SHARE else KNOWN


@dataclass(frozen=True)
class Positivity:
    """The fitted ratios of densities up to which a point is scarce, and up to which it is unknown."""

    near_violation: float = LEAST_RATIO
    unknown: float = 0.0

    @classmethod
    def of(cls, ratio: Floats, found: Floats, expected: Floats) -> Positivity:
        """From the units at each held-out ratio, and those that chance would put there.

        A learner is slow to grow sure that something never happens, but it ranks well. So the units are counted.
        """
        order = rising(ratio)[0]
        ratio, found, expected = ratio[order], np.cumsum(found[order]), np.cumsum(expected[order])
        empty, edge = _sparse_starts(found, expected, np.flatnonzero(np.append(np.diff(ratio) > 0, True)))
        return cls(float(ratio[:empty].max(initial=LEAST_RATIO)), float(ratio[:edge].max(initial=0.0)))

    def doubt(self, ratio: Floats) -> Ints:
        return np.where(ratio <= self.unknown, UNKNOWN, np.where(ratio <= self.near_violation, NEAR_VIOLATION, KNOWN))


def _sparse_starts(found: Floats, expected: Floats, last: Ints) -> tuple[int, int]:
    """From cumulative counts: the longest start that is all but empty, and the longest that ends at an edge.

    A start can end only at the places in `last`.
    """
    last = last[found[last] <= STRAY_RATIO * expected[last]]
    there, due = found[last], expected[last]
    empty = (there <= EMPTY_RATIO * due) & (due >= FEWEST_EXPECTED)
    beside = np.interp(3 * due, expected, found) - there
    edge = (beside >= np.maximum(FEWEST_EXPECTED, 2 * EDGE_RATIO * due)) & (
        there <= STRAY_RATIO * np.minimum(due, beside)
    )
    return int(last[empty].max(initial=-1)) + 1, int(last[edge].max(initial=-1)) + 1


def _sparse_tail(found: Floats, expected: Floats, rows: Ints, last: Ints) -> Ints:
    """The same, from counts by row, an order of the rows, and the places where each run of equal values ends."""
    for ends in (last[: len(last) // TAIL_PARTS + 1], last):
        there, due = (np.cumsum(each[rows[: ends[-1] + 1]])[ends] for each in (found, expected))
        # No longer start can be sparse, and each that is has its neighbour within these rows.
        if there[-1] > STRAY_RATIO * expected.sum() and (there > STRAY_RATIO * due)[3 * due > due[-1]].all():
            break
    return np.array([ends[count - 1] + 1 if count else 0 for count in _sparse_starts(there, due, np.arange(len(ends)))])


def share_alike(data: Data, inputs: Sequence[str], marked: Floats) -> Floats:
    """The share of marked rows among those with each row's inputs. Their folds differ, and may rank them apart."""
    cell = data.once(("cells", *inputs), lambda: data.cells(inputs)[1])
    return (np.bincount(cell, data.weight * marked) / np.bincount(cell, data.weight))[cell]


def lacks_overlap(
    data: Data, covariates: Sequence[str], had: NDArray[np.bool_], probability: Floats, stake: Floats, among: Floats
) -> NDArray[np.bool_]:
    """The rows for which a treatment is too rare to be reweighted to. They are sought `among` some of the rows.

    They are ranked by their `probability` of it, and by each covariate alone. `stake` is each row's part in the query.
    """
    share, units = data.weight @ had, data.weight * data.size * among
    if not (units * had).any():
        return np.ones(len(data), bool)
    if separated(data, covariates, had, probability):
        return ~had
    found, expected = units * share_alike(data, covariates, had), units * share
    doubt = Positivity.of(probability / share, found, expected).doubt(probability / share)
    for name in covariates:
        check_deadline()
        order, new = data.sorted_by(name)
        if data.discrete([name]):
            place = distinct([data.values[name]], len(data))[1]
            grades = np.searchsorted([FEWEST_EXPECTED / 2, FEWEST_EXPECTED], np.bincount(place, expected))
            doubt = np.maximum(doubt, ((np.bincount(place, found) == 0) * grades)[place])
        for rows, cut in ((order, np.roll(new, -1)), (order[::-1], new[::-1])) if data.columns[name].ordered else ():
            counts = _sparse_tail(found, expected, rows, np.flatnonzero(cut))
            for count, grade in zip(counts, (NEAR_VIOLATION, UNKNOWN), strict=True):
                doubt[rows[:count]] = np.maximum(doubt[rows[:count]], grade)
    return doubt > trusted_grade(data.weight @ (stake * (doubt == NEAR_VIOLATION)) / (data.weight @ stake or 1))


class Overlap:
    """Grades the points at which an intervention asks for a distribution. It can change only the inputs in `moved`.

    The ratio at a point is how much likelier it is in the data than if the moved inputs were independent of the rest.
    """

    def __init__(
        self, data: Data, inputs: Sequence[str], moved: Iterable[str], smoothed: bool, settings: CrossFitting
    ) -> None:
        self._data, self._seen = data, {name: np.unique(data.values[name]) for name in data.ordered(moved)}
        self.distributions: list[Learned] = []  # of each moved input, given those that stay
        self._decided: list[Learned] = []  # those of them that leave nothing to chance
        self._classifier: Stack | None = None
        self._positivity: Positivity | None = None
        self.own_ratio = np.ones(len(data))  # at each row, from fits that did not see it
        if smoothed and self._seen and len(inputs) > 1:
            others = [name for name in inputs if name not in self._seen]
            self.distributions = [
                fit_distribution(data, name, others, settings, mean_matters=True) for name in self._seen if others
            ]
            self._fit(inputs, settings)
            self._decided = [distribution for distribution in self.distributions if _separated(distribution, others)]

    def _fit(self, inputs: Sequence[str], settings: CrossFitting) -> None:
        """Set the rows beside copies whose moved inputs come from other rows. The odds of a real one are the ratio."""
        data, rng, rows = self._data, stream(settings.seed, "shuffle"), len(self._data)
        mixed = {name: data.values[name][rng.choice(rows, rows, p=data.weight)] for name in self._seen}
        both = data.taken(np.tile(np.arange(rows), 2), np.tile(data.weight, 2), data.size)
        both = replace(both, values={**both.values, **{at: np.append(mixed[at], data.values[at]) for at in mixed}})
        real = np.repeat([0.0, 1.0], rows)
        own = [
            distribution.own_shares()
            if distribution.column.discrete
            else data.values[distribution.column.name] - distribution.residuals()
            for distribution in self.distributions
        ]
        hints = self._hints(both.values, [np.concatenate([each, each]) for each in own])
        if len(self._seen) == 1 and data.discrete(self._seen):
            (ratio,) = hints.values()
        else:
            for name, values in hints.items():
                both = both.with_column(name, values, "continuous")
            self._classifier = Stack(both, real, [*inputs, *hints], settings)
            ratio = _odds(self._classifier.held_out())
        units = 2 * both.weight * data.size
        self.own_ratio, self._positivity = (
            ratio[rows:],
            Positivity.of(ratio, units * share_alike(both, inputs, real), units * (1 - real)),
        )

    def _hints(self, given: Values, fits: Sequence[Floats]) -> dict[str, Floats]:
        """For each moved input, its own ratio if it is discrete, and else the size of its residual."""
        data, found = self._data, {}
        for distribution, fit in zip(self.distributions, fits, strict=True):
            column, values = distribution.column, given[distribution.column.name]
            if column.discrete:
                level = column.index(values)
                usual = np.bincount(column.index(data.values[column.name]), data.weight, len(column.levels))
                hint = fit[np.arange(len(level)), level] / np.maximum(usual[level], 1e-300)
            else:
                hint = (values - fit) / column.spread
            found[unused_name(f"surprise of {column.name}", data.columns)] = hint
        return found

    @property
    def moved(self) -> tuple[str, ...]:
        return tuple(self._seen)

    def ratio(self, given: Values, n: int) -> Floats:
        if self._positivity is None:
            return np.ones(n)
        hints = self._hints(
            given,
            [
                (distribution.shares if distribution.column.discrete else distribution.mean)(given, n)
                for distribution in self.distributions
            ],
        )
        if self._classifier is None:
            return next(iter(hints.values()))
        # One fold's model ranks points as the held-out ratios did, at a fraction of the cost of them all.
        return _odds(self._classifier({**given, **hints}, n, slice(1)))

    def doubt(self, given: Values, n: int) -> Ints:
        near_violation, unknown = np.zeros((2, n), bool)
        for name, seen in self._seen.items():
            column, values = self._data.columns[name], given[name]
            gap = np.abs(values - seen[np.searchsorted((seen[1:] + seen[:-1]) / 2, values)])
            unknown |= (gap > 1e-9 * column.spread) & (column.discrete | (values < seen[0]) | (values > seen[-1]))
            near_violation |= gap > WIDEST_GAP * column.spread
        for distribution in self._decided:
            unknown |= (
                distribution.shares(given, n)[np.arange(n), distribution.column.index(given[distribution.column.name])]
                < 0.5
            )
        graded = np.where(unknown, UNKNOWN, np.where(near_violation, NEAR_VIOLATION, KNOWN))
        return np.maximum(graded, self._positivity.doubt(self.ratio(given, n))) if self._positivity else graded


def _separated(distribution: Learned, covariates: Sequence[str]) -> bool:
    column, data = distribution.column, distribution.data
    if not column.discrete or len(column.levels) != 2:
        return False
    return separated(data, covariates, column.index(data.values[column.name]) == 1, distribution.own_shares()[:, 1])


def _odds(probability: Floats) -> Floats:
    return np.exp(special.logit(probability.clip(1e-9, 1 - 1e-9)))
