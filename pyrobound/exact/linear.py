"""The linear programme of one block, with types brought in as they are needed.

    maximise c'z   subject to   w'|Az + Su - t| <= a,   z a distribution over the types in each stratum,   0 <= u <= 1,

where A and t are the data's rows and targets, u says what the damaged records were, and a is the misfit allowed.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Generator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from pyrobound.data import Floats, Ints
from pyrobound.exact.block import Block, Columns
from pyrobound.simplex import TOLERANCE, Simplex
from pyrobound.solution import finish

# A block with no more columns than this is solved whole, and so is one of few types up to the second size.
SMALL_BLOCK, TALL_BLOCK = 4000, 200_000
# The types that one round adds to a stratum. Fewer need more rounds, and more make each round slow.
NEW_TYPES = 32


@dataclass(frozen=True, eq=False)
class Point:
    """A distribution for a block: the columns in use, and the entries that they give."""

    labels: Ints
    mass: Floats
    entries: Floats

    def mass_on(self, columns: Columns) -> Floats:
        used = dict(zip(map(tuple, self.labels.tolist()), self.mass, strict=True))
        return np.array([used.get(tuple(label), 0.0) for label in columns.labels.tolist()])


@dataclass(frozen=True, eq=False)
class Constraints:
    """`matrix` times a block's entries, plus `spare` times free numbers in [0, 1], should equal `target`.

    The misfit is the gaps' sum under `weight`.
    """

    matrix: sparse.csr_array
    target: Floats
    weight: Floats
    spare: sparse.csr_array | None

    @cached_property
    def transposed(self) -> sparse.csc_array:
        return self.matrix.T

    def among(self, rows: Ints) -> Constraints:
        spare = None if self.spare is None else self.spare[rows]
        return Constraints(self.matrix[rows], self.target[rows], self.weight[rows], spare)

    def bound(self, block: Block, objective: Floats, duals: Floats, allowance: float) -> float:
        """No distribution with at most this misfit does better. That holds for any duals, whatever the solver."""
        best = block.objectives(objective - self.transposed @ duals).max(0).sum()
        if self.spare is not None:
            best += np.maximum(-duals @ self.spare, 0).sum()
        return float(best + duals @ self.target + allowance * np.abs(duals / self.weight).max(initial=0))

    def least_misfit(self, block: Block, duals: Floats) -> float:
        """No distribution has less, whatever the duals."""
        steepest = np.abs(duals / self.weight).max(initial=0)
        return max(-self.bound(block, np.zeros(block.size), duals, 0.0) / steepest, 0.0) if steepest else 0.0


class LinearProgramme:
    """Its fields are those of the last solve. The first must be `fit`, unless `start` already fits."""

    point: Point
    spare: Floats
    duals: Floats

    def __init__(self, block: Block, constraints: Constraints, start: Point | None = None, warm: bool = False) -> None:
        """`warm` says that many solves will follow, each close to the last."""
        self._rows, shape = len(constraints.target), block.shape
        # With fewer types than rows nearly all of them are needed, and bringing them in by rounds only costs time.
        tall = shape.types <= self._rows / shape.strata and SMALL_BLOCK < block.width <= TALL_BLOCK
        self.block, self.constraints, self._simplex = block, constraints, Simplex(interior=tall and not warm)
        self._simplex.add_rows(np.concatenate([constraints.target, np.ones(shape.strata), [0.0]]))
        # Each row has a slack either way, and one more row holds their weighted sum.
        self._misfit_row, self._slack_weight = self._rows + shape.strata, np.tile(constraints.weight, 2)
        slacks = np.arange(2 * self._rows)
        values = np.column_stack([np.repeat([1.0, -1.0], self._rows), self._slack_weight]).ravel()
        rows = np.column_stack([slacks % max(self._rows, 1), np.full(len(slacks), self._misfit_row)]).ravel()
        matrix = sparse.csc_array(
            (values, rows, 2 * np.arange(len(slacks) + 1)), shape=(self._misfit_row + 1, len(slacks))
        )
        self._simplex.add_columns(np.zeros(len(slacks)), matrix)
        self._spares = 0
        if constraints.spare is not None:
            self._spares = constraints.spare.shape[1]
            self._simplex.add_columns(np.zeros(self._spares), constraints.spare.tocsc(), 1.0)
        self._columns: list[Columns] = []
        # Types that are not allowed count as in play, so that they are never brought in.
        self._in_play = np.repeat(~block.allowed[:, None], shape.strata, axis=1)
        wanted = np.full_like(self._in_play, tall or block.width <= SMALL_BLOCK)
        wanted[0] = True
        if start is not None:
            wanted[start.labels[:, 0], start.labels[:, 1]] = True
        self._add(wanted & ~self._in_play)

    def fit(self, objective: Floats | None = None) -> Generator[None]:
        """Find the least misfit. If that is none, `objective` may be maximised in the same solve."""
        if objective is not None and self._in_play.all():
            with contextlib.suppress(ArithmeticError):
                return (yield from self.maximise(objective, 0.0))
        yield from self._solve(np.zeros(self.block.size), 1.0, math.inf)

    def maximise(self, objective: Floats, allowance: float) -> Generator[None]:
        """Find the greatest objective, by entry, with at most this misfit. Yields after each round."""
        yield from self._solve(objective, 0.0, allowance)

    def trade(self, objective: Floats, spare_objective: Floats, penalty: float, target: Floats) -> float:
        """Find the greatest objective less a penalty on the misfit to new targets, and give that misfit."""
        self._simplex.set_totals(target)
        return finish(self._solve(objective, penalty, math.inf, spare_objective))

    def _solve(
        self, objective: Floats, penalty: float, allowance: float, spare_objective: Floats | None = None
    ) -> Generator[None, None, float]:
        fitting = bool(penalty) and spare_objective is None
        spare_objective = np.zeros(self._spares) if spare_objective is None else spare_objective
        self._simplex.set_ceiling(self._misfit_row, allowance)
        while True:
            objectives = [columns.entries.T @ objective for columns in self._columns]
            self._simplex.set_objectives(np.concatenate([-penalty * self._slack_weight, spare_objective, *objectives]))
            mass, duals = self._simplex.solve()
            lengths = [2 * self._rows, self._spares, *map(len, objectives)]
            slack, self.spare, *masses = np.split(mass, np.cumsum(lengths)[:-1])
            self.point, self.duals = point_of(self._columns, masses), duals[: self._rows]
            yield
            misfit = float(slack @ self._slack_weight)
            if self._in_play.all():
                return misfit
            reduced_cost = (
                self.block.objectives(objective - self.constraints.transposed @ self.duals)
                - duals[self._rows : self._misfit_row]
            )
            reduced_cost[self._in_play] = 0
            wanted = np.zeros_like(self._in_play)
            np.put_along_axis(wanted, np.argsort(-reduced_cost, axis=0, kind="stable")[:NEW_TYPES], True, axis=0)
            wanted &= reduced_cost > 10 * TOLERANCE
            if not wanted.any() or (fitting and misfit < TOLERANCE):
                return misfit
            self._add(wanted)

    def _add(self, wanted: Floats) -> None:
        columns = self.block.columns(*np.nonzero(wanted))
        gap = sparse.csr_array((self._simplex.rows - self._misfit_row, len(columns.labels)))
        matrix = sparse.vstack([self.constraints.matrix @ columns.entries, columns.totals, gap, columns.links]).tocsc()
        self._simplex.add_rows(np.zeros(columns.links.shape[0]))
        self._simplex.add_columns(np.zeros(len(columns.labels)), matrix)
        self._columns.append(columns)
        self._in_play |= wanted


def columns_near(block: Block, point: Point) -> Columns:
    """Every column of a small block, and of a large one those of the types in use."""
    if block.width <= SMALL_BLOCK:
        return block.all_columns()
    return block.columns(*np.unique(point.labels[:, :2], axis=0).T)


def point_of(columns: list[Columns], masses: list[Floats]) -> Point:
    """A solver's masses are a distribution only within its tolerance. This is one exactly, as a model's must be."""
    totals = np.sum([each.totals @ mass for each, mass in zip(columns, masses, strict=True)], axis=0)
    masses = [each.balanced(mass, totals) for each, mass in zip(columns, masses, strict=True)]
    entries = np.sum([each.entries @ mass for each, mass in zip(columns, masses, strict=True)], axis=0)
    labels, mass = np.vstack([each.labels for each in columns]), np.concatenate(masses)
    return Point(labels[mass > 0], mass[mass > 0], entries)
