"""Where the data say something about a conditional distribution, and where a fit would only extrapolate."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from scipy import special

from pyrobound.data import Data, Floats, Ints, Values, stream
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
        order = np.argsort(ratio, kind="stable")
        ratio, found, expected = ratio[order], np.cumsum(found[order]), np.cumsum(expected[order])
        cut = np.append(np.diff(ratio) > 0, True)
        empty = cut & (found <= EMPTY_RATIO * expected) & (expected >= FEWEST_EXPECTED)
        beside = np.interp(3 * expected, expected, found) - found
        edge = cut & (beside >= np.maximum(FEWEST_EXPECTED, 2 * EDGE_RATIO * expected))
        edge &= found <= STRAY_RATIO * np.minimum(expected, beside)
        return cls(float(ratio[empty].max(initial=LEAST_RATIO)), float(ratio[edge].max(initial=0.0)))

    def doubt(self, ratio: Floats) -> Ints:
        return np.where(ratio <= self.unknown, UNKNOWN, np.where(ratio <= self.near_violation, NEAR_VIOLATION, KNOWN))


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
    doubts = [Positivity.of(probability / share, found, expected).doubt(probability / share)]
    for name in covariates:
        place = data.once(("places", name), lambda name=name: np.unique(data.values[name], return_inverse=True)[1])  # type: ignore[misc]
        there, due = np.bincount(place, found), np.bincount(place, expected)
        if data.discrete([name]):
            doubts.append(((there == 0) * np.searchsorted([FEWEST_EXPECTED / 2, FEWEST_EXPECTED], due))[place])
        rising = np.arange(1.0, len(due) + 1)
        for ranks in (rising, rising[::-1]) if data.columns[name].ordered else ():
            doubts.append(Positivity.of(ranks, there, due).doubt(ranks)[place])
    doubt = np.max(doubts, axis=0)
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
