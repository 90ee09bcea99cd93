"""What an assumption is, and the one record that all of them add to.

The record holds `Selected` and `ParallelTrends` themselves, so they are defined beside it.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any, NamedTuple, Protocol, Self

from pyrobound.query import Comparison, Query

Ends = tuple[float, float]
ANY: Ends = (-math.inf, math.inf)


class MeanOrder(NamedTuple):
    """Times `sign`, the mean of each potential outcome of `variable` does not fall with the observed value of `by`."""

    variable: str
    by: str
    sign: float
    treatment: str | None  # what those potential outcomes set; None for whatever the query does


@dataclass(frozen=True)
class Restrictions:
    """All the assumptions together, in the form that the engines read."""

    ranges: Mapping[str, Ends] = field(default_factory=dict)
    trends: tuple[ParallelTrends, ...] = ()
    linear: frozenset[str] = frozenset()
    additive: frozenset[str] = frozenset()
    slopes: Mapping[tuple[str, str], Ends] = field(default_factory=dict)  # the least and most, by variable and parent
    curvatures: Mapping[tuple[str, str], Ends] = field(default_factory=dict)  # the same of the second derivative
    orders: tuple[MeanOrder, ...] = ()
    polynomials: Mapping[str, tuple[tuple[str, ...], int]] = field(default_factory=dict)  # the inputs and the degree
    gammas: Mapping[str, float] = field(default_factory=dict)
    partial_r2: Mapping[str, Ends] = field(default_factory=dict)  # the shares of the variable and of the outcome
    kept: Mapping[str, tuple[str, ...] | None] = field(default_factory=dict)  # what is searched; None for all
    excesses: tuple[Query, ...] = ()  # none is above zero
    selected: Selected | None = None
    error_rates: Mapping[str, float] = field(default_factory=dict)
    missing_odds: Mapping[str, float] = field(default_factory=dict)  # the most that a value changes its odds of loss
    censored: Mapping[str, bool] = field(default_factory=dict)  # whether at random


class VectorNamed(ValueError):
    """A name stands for several columns, where one was wanted."""

    columns: tuple[str, ...]


class Scope(Protocol):
    """What a query reaches. `Problem` documents these."""

    @property
    def relevant(self) -> frozenset[str]: ...
    @property
    def moved(self) -> frozenset[str]: ...
    @property
    def changed(self) -> frozenset[str]: ...
    def is_exogenous(self, parent: str, variable: str) -> bool: ...


class Assumption(ABC):
    """A claim beyond the graph."""

    @abstractmethod
    def restrict(self, restrictions: Restrictions) -> Restrictions:
        """`restrictions`, with this assumption added."""

    def renamed(self, column_of: Callable[[str], str]) -> Self:
        return self

    def bears_on(self, query: Scope) -> bool:
        """Whether doing without it could widen the bounds."""
        return False


@dataclass(frozen=True)
class About(Assumption):
    """A claim about one variable."""

    variable: str

    def renamed(self, column_of: Callable[[str], str]) -> Self:
        return replace(self, variable=column_of(self.variable))


@dataclass(frozen=True)
class OfEquation(About):
    """A claim about one variable's equation."""

    def bears_on(self, query: Scope) -> bool:
        return self.variable in query.moved


def require_within(assumption: Assumption, value: Any, low: float, high: float, wanted: str) -> None:
    if not (isinstance(value, Real) and low <= float(value) <= high):
        raise ValueError(f"{assumption!r} needs {wanted}.")


@dataclass(frozen=True)
class Range(About):
    """The variable lies in this range under any intervention. Either limit may be infinite.

    >>> print(Range("score", 0, 100))
    score lies in [0, 100] under any intervention
    """

    low: float = -math.inf
    high: float = math.inf

    def __post_init__(self) -> None:
        if not (isinstance(self.low, Real) and isinstance(self.high, Real)):
            raise TypeError(f"The limits of a Range are numbers, as in Range({self.variable!r}, 0, math.inf).")
        if not self.low < self.high:
            raise ValueError(f"{self!r} is empty or a single point. Give the lower limit first, then a higher one.")

    def restrict(self, restrictions: Restrictions) -> Restrictions:
        low, high = restrictions.ranges.get(self.variable, ANY)
        both = float(max(low, self.low)), float(min(high, self.high))
        if both[0] >= both[1]:
            raise ValueError(f"{Range(self.variable, low, high)!r} and {self!r} contradict one another. Drop one.")
        return replace(restrictions, ranges={**restrictions.ranges, self.variable: both})

    def __str__(self) -> str:
        return f"{self.variable} lies in [{self.low:.6g}, {self.high:.6g}] under any intervention"


@dataclass(frozen=True)
class Selected(Assumption):
    """Only this share of the population was recorded. `share` is a number, or the least and the most.

    If the model has a node that is 1 for the recorded rows, name it, and its edges say what selection depends on.
    Otherwise it may depend on anything.

    >>> print(Selected("answered", share=(0.6, 0.8)))
    only the rows with answered = 1 were recorded, which are 60% to 80% of the population
    """

    variable: str | None = None
    share: float | Ends = field(kw_only=True)

    def __post_init__(self) -> None:
        wanted = "a share above 0 and at most 1, or a pair of them with the least first"
        require_within(self, len(self.shares), 2, 2, wanted)
        require_within(self, self.shares[0], 1e-9, 1, wanted)
        require_within(self, self.shares[1], self.shares[0], 1, wanted)

    @property
    def shares(self) -> tuple[float, ...]:
        return tuple(self.share) if isinstance(self.share, tuple | list) else (self.share, self.share)

    def restrict(self, restrictions: Restrictions) -> Restrictions:
        if restrictions.selected not in (None, self):
            raise ValueError(f"{restrictions.selected!r} and {self!r} contradict one another. Drop one.")
        return replace(restrictions, selected=self)

    def __str__(self) -> str:
        shares = " to ".join(f"{100 * share:.4g}%" for share in dict.fromkeys(self.shares))
        rows = f"the rows with {self.variable} = 1" if self.variable else "some rows"
        return f"only {rows} were recorded, which are {shares} of the population"


@dataclass(frozen=True)
class ParallelTrends(About):
    """Difference in differences: without treatment, the groups' gap would stay as in the last period of `before`.

    It may move by `relative` times its largest step between those periods, or by `slack` in the variable's units
    (Rambachan and Roth, 2023). Gaps are adjusted for the variable's other observed parents.

    >>> print(ParallelTrends("sales", "treated", before=["spring", "summer"], relative=2))
    without treatment, the gap in sales by treated would move from summer by at most 2 times its largest earlier step
    """

    treatment: str
    before: str | Sequence[str]
    relative: float = 0.0
    slack: float = field(default=0.0, kw_only=True)

    def __post_init__(self) -> None:
        listed = isinstance(self.before, Iterable) and not isinstance(self.before, str)
        object.__setattr__(self, "before", tuple(self.before) if listed else (self.before,))
        names = (self.variable, self.treatment, *self.before)
        if not self.before or not all(isinstance(each, str) for each in names) or len(set(names)) < len(names):
            raise ValueError(f"{self!r} needs before= to name a column of its own for each earlier period, in order.")
        require_within(self, self.relative, 0, 1e12, "a finite relative= of zero or more")
        require_within(self, self.slack, 0, math.nextafter(math.inf, 0), "a finite slack= of zero or more")
        if self.relative and self.slack:
            raise ValueError(f"{self!r} has two limits. Give relative= or slack=.")
        if self.relative and len(self.before) < 2:
            raise ValueError(f"{self!r} has no earlier step to be relative to. Give two periods in before=, or slack=.")

    def bears_on(self, query: Scope) -> bool:
        return self.variable in query.moved

    def renamed(self, column_of: Callable[[str], str]) -> Self:
        before = tuple(map(column_of, self.before))
        return replace(super().renamed(column_of), treatment=column_of(self.treatment), before=before)

    def restrict(self, restrictions: Restrictions) -> Restrictions:
        return replace(restrictions, trends=(*restrictions.trends, self))

    def __str__(self) -> str:
        gap, last = f"without treatment, the gap in {self.variable} by {self.treatment} would", self.before[-1]
        limit = f"{self.relative:.6g} times its largest earlier step" if self.relative else f"{self.slack:.6g}"
        return (
            f"{gap} move from {last} by at most {limit}" if self.relative or self.slack else f"{gap} stay as in {last}"
        )


@dataclass(frozen=True, eq=False, repr=False)
class Compared(Assumption):
    """A comparison of queries. It says that none of `excesses`, which are encoded queries, is above zero."""

    comparison: Comparison
    excesses: tuple[Query, ...]

    def bears_on(self, query: Scope) -> bool:
        return True

    def restrict(self, restrictions: Restrictions) -> Restrictions:
        return replace(restrictions, excesses=(*restrictions.excesses, *self.excesses))

    def __repr__(self) -> str:
        return repr(self.comparison)


def restrictions_of(assumptions: Sequence[Assumption]) -> Restrictions:
    restrictions = Restrictions()
    for assumption in assumptions:
        restrictions = assumption.restrict(restrictions)
    return restrictions
