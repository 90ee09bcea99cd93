"""Limits on hidden confounding."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from pyrobound.assumptions.restrictions import (
    About,
    Restrictions,
    Scope,
    require_within,
)


@dataclass(frozen=True)
class Sensitivity(About):
    """Tan's marginal sensitivity model, for a treatment or an instrument.

    Its odds given its observed parents and the potential outcomes are within a factor `gamma` of its odds given those
    parents alone. With more than two levels, that holds of each level against the rest. For a continuous variable it
    holds of the density.

    >>> print(Sensitivity("smokes", gamma=2))
    the potential outcomes change the odds of smokes, given its observed parents, by a factor of at most 2
    """

    gamma: float

    def __post_init__(self) -> None:
        require_within(self, self.gamma, 1, 1e12, "a finite gamma of 1 or more")

    def bears_on(self, query: Scope) -> bool:
        return self.variable in query.relevant and bool(query.moved)

    def restrict(self, restrictions: Restrictions) -> Restrictions:
        gamma = float(min(self.gamma, restrictions.gammas.get(self.variable, math.inf)))
        return replace(restrictions, gammas={**restrictions.gammas, self.variable: gamma})

    def __str__(self) -> str:
        return (
            f"the potential outcomes change the odds of {self.variable}, given its observed parents, by a factor of at "
            f"most {self.gamma:.6g}"
        )
