"""What the user is willing to assume beyond the graph. Each assumption adds to one record of restrictions."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from numbers import Real


@dataclass(frozen=True)
class Restrictions:
    """All the assumptions together, in the form that the engines read."""

    ranges: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    linear: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Assumption(ABC):
    """A statement about one variable's mechanism."""

    variable: str

    @abstractmethod
    def restrict(self, restrictions: Restrictions) -> Restrictions:
        """`restrictions`, with this assumption added."""


@dataclass(frozen=True)
class Range(Assumption):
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
        low, high = restrictions.ranges.get(self.variable, (-math.inf, math.inf))
        both = Range(self.variable, float(max(low, self.low)), float(min(high, self.high)))
        return replace(restrictions, ranges={**restrictions.ranges, self.variable: (both.low, both.high)})

    def __str__(self) -> str:
        return f"{self.variable} lies in [{self.low:.6g}, {self.high:.6g}] under any intervention"


@dataclass(frozen=True)
class Linear(Assumption):
    """The variable is linear in its observed parents, alike for every unit, plus a residual.

    With one instrument, both ends are then the two-stage least squares value.

    >>> print(Linear("wage"))
    wage is linear in its observed parents, alike for every unit, plus a residual
    """

    def restrict(self, restrictions: Restrictions) -> Restrictions:
        return replace(restrictions, linear=restrictions.linear | {self.variable})

    def __str__(self) -> str:
        return f"{self.variable} is linear in its observed parents, alike for every unit, plus a residual"
