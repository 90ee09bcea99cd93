"""The probability of a condition, written into a query or a comparison as a number, and the noise in it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pyrobound.assumptions import Compared
from pyrobound.compiler.model import measure
from pyrobound.data import Floats
from pyrobound.inference.noise import Draws, Noise
from pyrobound.problem import Problem
from pyrobound.query import Apply, Expression, Mean
from pyrobound.solution import ENDS, Solution, Work, finish

# A witness's units, for a slope that need only be right to a percent or so.
UNITS = 2**12
# A share is moved by this part of itself. That is far above the solvers' tolerance, and below its own noise.
NUDGE = 2e-3


class Share(float):
    """One over the probability of an event, which the data fix."""

    event: str
    solution: Solution

    def __new__(cls, event: str, solution: Solution) -> Share:
        share = super().__new__(cls, 1 / solution.outer.upper)
        share.event, share.solution = event, solution
        return share

    def __getnewargs__(self) -> tuple[str, Solution]:  # type: ignore[override]
        return self.event, self.solution

    def growth(self, noise: Noise) -> Floats:
        """Draws of its relative error."""
        return 1 - self * noise(self.solution.sampling).mean(0)


def shares_in(*parts: Any) -> list[Share]:
    """One for each event."""
    found = [shares_in(at.left, at.right) if isinstance(at, Apply) else [at] * isinstance(at, Share) for at in parts]
    return list({share.event: share for each in found for share in each}.values())


def _scaled(part: Any, share: Share, factor: float) -> Any:
    if isinstance(part, Apply):
        return Apply(part.symbol, _scaled(part.left, share, factor), _scaled(part.right, share, factor))
    return factor * part if isinstance(part, Share) and part.event == share.event else part


@dataclass(frozen=True, eq=False)
class InQuery:
    """Each end moves with a share by as much as that share's terms add up to in its witness."""

    solution: Solution
    expression: Expression
    seed: int

    def __call__(self, noise: Noise) -> Draws:
        draws, witnesses = noise(self.solution.sampling), [self.solution.witness(end) for end in ENDS]
        for share in shares_in(self.expression):
            terms = Mean(self.expression - _scaled(self.expression, share, 0.0))
            sizes = np.array([measure(each, terms, self.seed, UNITS).value for each in witnesses])
            draws = draws + sizes[:, None] * share.growth(noise)
        return draws


@dataclass(frozen=True, eq=False)
class InLimits:
    """How each end moves with a share in a comparison is found by solving again."""

    solution: Solution
    problem: Problem
    solve: Callable[[Problem], Work]

    def __call__(self, noise: Noise) -> Draws:
        draws = noise(self.solution.sampling)
        for share in shares_in(*self.problem.limits):
            slopes = finish(self.solve(self._nudged(share))).answer.moved_from(self.solution.answer) / NUDGE
            draws = draws + slopes[:, None] * share.growth(noise)
        return draws

    def _nudged(self, share: Share) -> Problem:
        def limit(mean: Mean) -> Mean:
            return Mean(_scaled(mean.expression, share, 1 + NUDGE))

        assumptions = (
            replace(each, excesses=tuple(at.with_means(limit) for at in each.excesses))
            if isinstance(each, Compared)
            else each
            for each in self.problem.assumptions
        )
        return replace(self.problem, assumptions=tuple(assumptions))
