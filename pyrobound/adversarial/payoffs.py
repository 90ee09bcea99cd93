"""The mean outcome that the tail gives, for each context, dose and point of the frontier."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from pyrobound.adversarial.frontier import Grid
from pyrobound.adversarial.plan import Plan
from pyrobound.data import Floats, Ints, Values
from pyrobound.fitting.kernels import expand
from pyrobound.fitting.overlap import SCARCE, trusted_grade
from pyrobound.problem import Problem
from pyrobound.solution import Interval


@dataclass(frozen=True, eq=False)
class Payoffs:
    """Arrays by context, dose and point. `unknown` is the chance that the data leave the outcome open there."""

    known: Floats  # the outcome's mean over the rest, times the chance of the rest
    unknown: Floats
    fill: Interval  # the outcome's range, with finite stand-ins
    trusted: int  # the worst grade of doubt that counted as known
    exact: bool
    rows: Ints  # the row that each context comes from

    @property
    def ends(self) -> Floats:
        """The least and the greatest mean, stacked."""
        return np.stack([self.known + self.unknown * end for end in self.fill])


def starts(problem: Problem, plan: Plan, grid: Grid, rows: Ints) -> tuple[Values, Ints]:
    """What the tail reads, for each of these rows, each dose and each point; and the place of its row."""
    context, dose, point = np.indices((len(rows), 2, len(grid))).reshape(3, -1)
    values = {key: plan.data.values[name][rows][context] for key, name in plan.context(problem.treatment).items()}
    for name in (equation.remainder for equation in plan.equations):
        # In a linear outcome, only the remainders' means matter.
        column = plan.data.values[name]
        values[name] = np.full(len(context), plan.data.weight @ column) if plan.affine else column[rows][context]
    values |= {name: points[point] for name, points in grid.points.items()}
    return values | {problem.treatment: np.array(problem.doses)[dose]}, context


def tabulate(problem: Problem, plan: Plan, grid: Grid, rows: Ints, weight: Floats) -> Payoffs:
    """Evaluate the tail in the contexts of these rows, which stand for these shares of the data."""
    shape, fill = (len(rows), 2, len(grid)), problem.finite_range(problem.outcome)
    if not (plan.frontier or plan.tail):
        return Payoffs(np.zeros(shape), np.zeros(shape), fill, SCARCE, True, rows)

    values, context = starts(problem, plan, grid, rows)
    branches = expand(plan.tail, values, context, problem.seed, mean_last=True)

    def total(amounts: Floats) -> Floats:
        return np.bincount(branches.start, branches.weight * amounts, len(context)).reshape(shape)

    trusted = trusted_grade(np.tensordot(weight, total(branches.doubt == SCARCE), 1).max())
    outcome = branches.values[problem.outcome]
    unknown = (branches.doubt > trusted) | np.isnan(outcome)
    return Payoffs(total(np.where(unknown, 0, outcome)), total(unknown), fill, trusted, branches.exact, rows)
