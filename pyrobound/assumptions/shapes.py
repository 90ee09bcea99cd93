"""Claims about the shape of each unit's response to a parent, or of its mean across groups of units."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar, Self

from pyrobound.assumptions.restrictions import (
    ANY,
    About,
    Ends,
    MeanOrder,
    Restrictions,
    Scope,
    require_within,
)


@dataclass(frozen=True)
class OfEdge(About):
    """A claim about how any unit's variable responds to one of its parents, with the others held fixed."""

    parent: str

    def bears_on(self, query: Scope) -> bool:
        if self.parent in query.changed:
            return self.variable in query.moved
        return self.variable in query.changed and query.is_exogenous(self.parent, self.variable)

    def renamed(self, column_of: Callable[[str], str]) -> Self:
        return replace(super().renamed(column_of), parent=column_of(self.parent))


@dataclass(frozen=True)
class Sloped(OfEdge):
    """A limit on the slope."""

    @property
    @abstractmethod
    def slopes(self) -> Ends: ...

    def restrict(self, restrictions: Restrictions) -> Restrictions:
        edge = self.variable, self.parent
        (low, high), (least, most) = restrictions.slopes.get(edge, ANY), self.slopes
        return replace(restrictions, slopes={**restrictions.slopes, edge: (max(low, least), min(high, most))})


def _require_direction(assumption: About, increasing: object) -> None:
    if increasing not in (True, False):
        raise TypeError(f"{assumption!r} needs increasing=True or increasing=False.")


@dataclass(frozen=True)
class Monotone(Sloped):
    """No unit's variable falls as this parent grows; or, with `increasing=False`, rises.

    >>> print(Monotone("took", "offered"))
    no unit's took falls as offered grows
    """

    increasing: bool = True

    def __post_init__(self) -> None:
        _require_direction(self, self.increasing)

    @property
    def slopes(self) -> Ends:
        return (0.0, math.inf) if self.increasing else (-math.inf, 0.0)

    def __str__(self) -> str:
        return f"no unit's {self.variable} {'falls' if self.increasing else 'rises'} as {self.parent} grows"


@dataclass(frozen=True)
class Lipschitz(Sloped):
    """No unit's variable moves by more than `L` for each unit of this parent.

    >>> print(Lipschitz("pressure", "dose", 0.2))
    no unit's pressure moves by more than 0.2 per unit of dose
    """

    L: float

    def __post_init__(self) -> None:
        require_within(self, self.L, 0, math.inf, "a slope of zero or more")

    @property
    def slopes(self) -> Ends:
        return -float(self.L), float(self.L)

    def __str__(self) -> str:
        return f"no unit's {self.variable} moves by more than {self.L:.6g} per unit of {self.parent}"


@dataclass(frozen=True)
class Curved(OfEdge):
    """A limit on the sign of the second derivative, over the parent's range."""

    curvatures: ClassVar[Ends]

    def restrict(self, restrictions: Restrictions) -> Restrictions:
        edge = self.variable, self.parent
        (low, high), (least, most) = restrictions.curvatures.get(edge, ANY), self.curvatures
        return replace(restrictions, curvatures={**restrictions.curvatures, edge: (max(low, least), min(high, most))})

    def __str__(self) -> str:
        shape = "convex" if self.curvatures[1] else "concave"
        return f"each unit's {self.variable} is {shape} over the range of {self.parent}"


@dataclass(frozen=True)
class Concave(Curved):
    """Each unit's variable has diminishing returns to this parent, over the parent's range (Manski, 1997).

    >>> print(Concave("harvest", "fertiliser"))
    each unit's harvest is concave over the range of fertiliser
    """

    curvatures = (-math.inf, 0.0)


@dataclass(frozen=True)
class Convex(Curved):
    """Each unit's variable has increasing returns to this parent, over the parent's range.

    >>> print(Convex("cost", "output"))
    each unit's cost is convex over the range of output
    """

    curvatures = (0.0, math.inf)


@dataclass(frozen=True)
class Ordered(About):
    """Mean potential outcomes are in the order of the observed values of `by`, in the population as a whole."""

    by: str
    increasing: bool = True

    def __post_init__(self) -> None:
        _require_direction(self, self.increasing)
        if self.variable == self.by:
            raise ValueError(
                f"{self!r} names one variable twice. Give the outcome, then the variable that orders its means."
            )

    @property
    @abstractmethod
    def treatment(self) -> str | None: ...

    def bears_on(self, query: Scope) -> bool:
        return self.variable in query.moved and (self.treatment is None or self.treatment in query.changed)

    def renamed(self, column_of: Callable[[str], str]) -> Self:
        return replace(super().renamed(column_of), by=column_of(self.by))

    def restrict(self, restrictions: Restrictions) -> Restrictions:
        order = MeanOrder(self.variable, self.by, 1.0 if self.increasing else -1.0, self.treatment)
        return replace(restrictions, orders=tuple(dict.fromkeys([*restrictions.orders, order])))

    def __str__(self) -> str:
        change = "fall" if self.increasing else "rise"
        return (
            f"at every treatment level, the mean potential {self.variable} does not {change} with the observed "
            f"{self.by}"
        )


@dataclass(frozen=True)
class MonotoneSelection(Ordered):
    """Units that took more of the treatment `by` have mean potential outcomes at least as high, at every level.

    This is Manski and Pepper's (2000) monotone treatment selection. `increasing=False` reverses the order.

    >>> print(MonotoneSelection("wage", "schooling"))
    at every treatment level, the mean potential wage does not fall with the observed schooling
    """

    @property
    def treatment(self) -> str:
        return self.by


@dataclass(frozen=True)
class MonotoneInstrument(Ordered):
    """Units with a higher `by` have mean potential outcomes at least as high, at every level of the treatment.

    This is Manski and Pepper's (2000) monotone instrumental variable. It may be confounded, and act on the outcome.

    >>> print(MonotoneInstrument("wage", "test_score"))
    at every treatment level, the mean potential wage does not fall with the observed test_score
    """

    @property
    def treatment(self) -> None:
        return None
