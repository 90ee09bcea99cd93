"""A limit on hidden confounding, as shares of variance."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from pyrobound.assumptions.restrictions import About, Restrictions, Scope, require_within


@dataclass(frozen=True)
class PartialR2(About):
    """Unmeasured confounders explain at most these shares of the residual variance of a treatment and the outcome.

    The variable is the query's treatment, or an instrument for it. Under `Linear` the shares are those of least squares
    (Cinelli and Hazlett, 2020). Otherwise `treatment` is the share of the query's Riesz representer (Chernozhukov,
    Cinelli, Newey, Sharma and Syrgkanis, 2022). `pyrobound.calibrate` gives the shares of observed covariates.

    >>> print(PartialR2("smokes", treatment=0.03, outcome=0.04))
    unmeasured confounders explain at most 3% of the residual variance of smokes, and 4% of the outcome's
    """

    treatment: float
    outcome: float

    def __post_init__(self) -> None:
        wanted = "a share from 0 to under 1 as treatment=, such as 0.03 for 3%"
        require_within(self, self.treatment, 0, math.nextafter(1, 0), wanted)
        require_within(self, self.outcome, 0, 1, "a share from 0 to 1 as outcome=, such as 0.04 for 4%")

    def bears_on(self, query: Scope) -> bool:
        return bool(query.moved)

    def restrict(self, restrictions: Restrictions) -> Restrictions:
        treatment, outcome = restrictions.partial_r2.get(self.variable, (1.0, 1.0))
        both = float(min(treatment, self.treatment)), float(min(outcome, self.outcome))
        return replace(restrictions, partial_r2={**restrictions.partial_r2, self.variable: both})

    def __str__(self) -> str:
        return (
            f"unmeasured confounders explain at most {100 * self.treatment:.4g}% of the residual variance of "
            f"{self.variable}, and {100 * self.outcome:.4g}% of the outcome's"
        )
