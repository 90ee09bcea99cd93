"""How finely the game looks: its grid, its arms and its groups."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from pyrobound.adversarial.frontier import MOST_KNOTS, Grid, make_grid, response_types
from pyrobound.adversarial.plan import Plan
from pyrobound.adversarial.strata import MOST_COARSE_GROUPS, Strata, cell_by_cell, one_group, stratify
from pyrobound.data import Floats, Ints, Values
from pyrobound.graphs.instruments import Instruments, find_instruments
from pyrobound.problem import Problem

# The entries of the table of gains, by cell and type, that one step of the game may scan.
MOST_GAINS = 4_000_000
# Treatment levels outside the query get an arm of their own while the types number no more than this.
MOST_TYPES = 1024
# Knots for a frontier whose whole law is matched. Rounding keeps means, so its error falls with their square.
MATCHED_KNOTS = 17
# The knots of all groups together. The time of a linear programme grows with about the square of this.
MOST_MATCHED = 600
# A group of n rows supports about the root of n over this many knots before noise outweighs what they add.
ROOT_ROWS_PER_KNOT = 5


@dataclass(frozen=True, eq=False)
class Design:
    """A response type gives a point of the grid for each arm. The first two arms are the query's doses."""

    grid: Grid
    arms: Floats
    strata: Strata

    @cached_property
    def types(self) -> Ints:
        return response_types(len(self.grid), len(self.arms))

    @cached_property
    def allowed(self) -> NDArray[np.bool_]:
        """Which types can produce each sighting. A sighting is an arm and a point; the last one shows nothing."""
        matches = self.types.T[:, None, :] == np.arange(len(self.grid))[:, None]
        return np.vstack([matches.reshape(-1, len(self.types)), np.ones(len(self.types), bool)])

    def sightings(self, values: Values, treatment: Floats) -> tuple[Ints, Ints, Floats]:
        """The row, sighting and share of each piece that these rows split into."""
        matches = treatment[:, None] == self.arms
        shown = matches.any(1) & bool(self.grid.knots)
        for name in self.grid.knots:
            shown &= ~np.isnan(values[name])
        (rows, point, share), rest = self.grid.share_out(values, np.flatnonzero(shown)), np.flatnonzero(~shown)
        sighting = np.append(
            matches.argmax(1)[rows] * len(self.grid) + point, np.full(len(rest), len(self.allowed) - 1)
        )
        return np.append(rows, rest), sighting, np.append(share, np.ones(len(rest)))


def usable_instruments(problem: Problem, plan: Plan) -> Instruments:
    """The graph's instruments, unless they can add nothing."""
    data = plan.data
    if plan.formula or not plan.frontier or not np.isin(data.values[problem.treatment], problem.doses).any():
        return Instruments()
    search = functools.partial(find_instruments, plan.head, problem.treatment, plan.frontier, list(data.columns))
    found, context = search(), set(plan.context(problem.treatment).values())
    # What the tail reads can be an instrument too, but only where no reweighting is needed.
    return (
        found if context.isdisjoint(found.moving) or cell_by_cell(data, found, MOST_COARSE_GROUPS) else search(context)
    )


def make_design(problem: Problem, plan: Plan, instruments: Instruments) -> Design:
    """Choose the grid, the arms and the groups, each as fine as the data and the size of the game allow."""
    data, arms, experiments = plan.data, np.array(problem.doses), plan.formula.experiments if plan.formula else ()

    def grid_with(count: int) -> Grid:
        return make_grid(problem, plan.frontier, count, plan.affine, experiments)

    if not instruments.moving:
        knots = MATCHED_KNOTS if plan.formula else 2 if plan.affine else MOST_KNOTS
        return Design(grid_with(knots), arms, one_group(data))

    grid = grid_with(2 if plan.affine else MATCHED_KNOTS)
    most_groups = MOST_GAINS // ((2 * len(grid) + 1) * len(grid) ** 2)
    # Reweighting by the controls evens out the contexts too only if these are among the controls.
    balanced = set(plan.context(problem.treatment).values()) <= set(instruments.controls)
    if most_groups < 2 or not (balanced or cell_by_cell(data, instruments, most_groups)):
        return make_design(problem, plan, Instruments())
    strata = stratify(data, instruments, _signal(problem, plan), most_groups, problem.fitting)
    groups = strata.group_of.max() + 1

    def affordable(grid: Grid, count: int) -> bool:
        return groups * (count * len(grid) + 1) * len(grid) ** count <= MOST_GAINS

    if plan.affine:
        levels = [len(data.columns[name].levels) for name in plan.frontier]
        by_rows = min(MATCHED_KNOTS, MOST_MATCHED // groups, round(math.sqrt(data.size / groups) / ROOT_ROWS_PER_KNOT))
        grids = map(grid_with, range(max(by_rows, *levels), 2, -1))
        grid = next((finer for finer in grids if affordable(finer, 2)), grid)
    column = data.columns[problem.treatment]
    mass = np.bincount(column.index(data.values[column.name]), data.weight, len(column.points))[: len(column.points)]
    for level in np.argsort(column.rank):
        count = len(arms) + 1
        if (
            mass[level]
            and column.points[level] not in arms
            and len(grid) ** count <= MOST_TYPES
            and affordable(grid, count)
        ):
            arms = np.append(arms, column.points[level])
    return Design(grid, arms, strata)


def _signal(problem: Problem, plan: Plan) -> Floats:
    """For each dose: whether the row had it, and if so where its frontier lay."""
    data = plan.data
    blocks = [np.ones((len(data), 1))]
    for name in plan.frontier:
        column, values = data.columns[name], data.values[name]
        blocks.append(np.where(np.isnan(values)[:, None], 0, column.features(np.nan_to_num(values))[:, -1:] / 2))
    had = data.values[problem.treatment][:, None] == problem.doses
    signal = (had[:, :, None] * np.hstack(blocks)[:, None, :]).reshape(len(data), -1)
    return signal[:, 1:] if had.any(1).all() else signal  # with two doses, one's share gives the other's
