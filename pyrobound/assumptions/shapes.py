"""Claims about how a response moves with one of its parents."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

from pyrobound.assumptions.restrictions import (
    ANY,
    About,
    Ends,
    Restrictions,
    Scope,
    require_within,
)


@dataclass(frozen=True)
class Sloped(About):
    """A limit on how any unit's variable moves with one of its parents, while the others stay."""

    parent: str

    @property
    @abstractmethod
    def slopes(self) -> Ends: ...

    def bears_on(self, query: Scope) -> bool:
        if self.parent in query.changed:
            return self.variable in query.moved
        return self.variable in query.changed and query.is_exogenous(self.parent, self.variable)

    def renamed(self, column_of: Callable[[str], str]) -> Self:
        return replace(super().renamed(column_of), parent=column_of(self.parent))

    def restrict(self, restrictions: Restrictions) -> Restrictions:
        edge = self.variable, self.parent
        (low, high), (least, most) = restrictions.slopes.get(edge, ANY), self.slopes
        return replace(restrictions, slopes={**restrictions.slopes, edge: (max(low, least), min(high, most))})


@dataclass(frozen=True)
class Monotone(Sloped):
    """No unit's variable falls as this parent grows; or, with `increasing=False`, rises.

    >>> print(Monotone("took", "offered"))
    no unit's took falls as offered grows
    """

    increasing: bool = True

    def __post_init__(self) -> None:
        if self.increasing not in (True, False):
            raise TypeError(f"{self!r} needs increasing=True or increasing=False.")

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
