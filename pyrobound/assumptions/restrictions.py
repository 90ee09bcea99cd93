"""What an assumption is, and the one record that all of them add to."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, Self

from pyrobound.query import Comparison, Query

if TYPE_CHECKING:
    from pyrobound.assumptions.records import Selected
    from pyrobound.assumptions.trends import ParallelTrends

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
    """The variable lies in this range under any intervention. Ends may be infinite.

    >>> print(Range("score", 0, 100))
    score lies in [0, 100] under any intervention
    """

    low: float = -math.inf
    high: float = math.inf

    def __post_init__(self) -> None:
        if not (isinstance(self.low, Real) and isinstance(self.high, Real)):
            raise TypeError(f"The ends of a Range are numbers, as in Range({self.variable!r}, 0, math.inf).")
        if not self.low < self.high:
            raise ValueError(f"{self!r} is empty or a single point. Give the low end first, then a higher one.")

    def restrict(self, restrictions: Restrictions) -> Restrictions:
        low, high = restrictions.ranges.get(self.variable, ANY)
        both = float(max(low, self.low)), float(min(high, self.high))
        if both[0] >= both[1]:
            raise ValueError(f"{Range(self.variable, low, high)!r} and {self!r} contradict one another. Drop one.")
        return replace(restrictions, ranges={**restrictions.ranges, self.variable: both})

    def __str__(self) -> str:
        return f"{self.variable} lies in [{self.low:.6g}, {self.high:.6g}] under any intervention"


@dataclass(frozen=True, eq=False, repr=False)
class Compared(Assumption):
    """A comparison of queries. `excesses` are its own, in numbers and codes."""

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
