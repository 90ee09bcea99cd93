"""What the rows say of the mean response of each cell of units, as linear constraints with their sampling errors.

A cell holds the rows that are in one group of each order, and that the query weighs alike. The unknown m(c, k) is its
mean potential outcome at dose k. For v a dose or a difference of two, with either sign,

    v . m(c)  <=  the cell's mean of  max v . t,  over the responses t that each row allows.

The means also keep to the range, are as concave or convex as each unit is, and are in order from group to group.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from pyrobound.assumptions import MeanOrder
from pyrobound.data import Data, Floats, Ints, distinct, quantiles, stream
from pyrobound.encoding import ROUNDING
from pyrobound.fitting.partition import indicators
from pyrobound.inference.errors import InfluenceFunction
from pyrobound.manski.outer import row_units
from pyrobound.manski.units import RowBounds
from pyrobound.problem import Problem
from pyrobound.programme.reduction import by_level
from pyrobound.query import Expression, Var, evaluate, variables
from pyrobound.query.expressions import factors, monomials
from pyrobound.solution import Unsuitable

# A variable with more values than this is binned. A bin errs by its width, so the cube root of the rows is about best.
MOST_GROUPS, ROOT_ROWS_PER_GROUP = 25, 1.5
# Doses beyond the query's own are added while there are at most this many unknowns, so that a solve is quick.
MOST_UNKNOWNS = 650
# Each way in which the query weighs a row multiplies the cells.
MOST_WEIGHINGS = 8
# A few rows can agree by chance. So each cell's variance has a part from this many rows with the outcome's own spread.
PRIOR_ROWS = 4
# An infinite end of the range has a stand-in, this many spreads away.
FAR = 1e4
# Random splits of the rows. With this many, the seed's share of the error is small.
SPLITS = 12


def usable_orders(problem: Problem, outcome: Var) -> list[MeanOrder]:
    """The orders that speak of this potential outcome."""
    settings = dict(outcome.settings)
    if not settings or any(isinstance(level, Expression) for level in settings.values()):
        return []
    orders = problem.restrictions.orders
    return [each for each in orders if each.variable == outcome.name and {each.treatment} in ({None}, {*settings})]


def require_groups(problem: Problem, orders: Sequence[MeanOrder]) -> None:
    restrictions, samples = problem.restrictions, problem.samples
    if not orders:
        raise Unsuitable("the query has no potential outcome that it restricts, with the treatment set to a number")
    if restrictions.selected or restrictions.error_rates or len(samples) > 1 or samples[0].randomized:
        raise Unsuitable("it needs one observed sample, with no wrong or unrecorded rows")


def _differences(count: int) -> sparse.csr_array:
    """Each of so many values, less the next."""
    return sparse.csr_array(-np.diff(np.eye(count), axis=0))


def group_tops(data: Data, name: str, doses: Sequence[float], count: int) -> Floats:
    """The greatest value in each of about `count` groups. The rows that have one of the doses are a group."""
    data = data.where(~np.isnan(data.values[name])) if name in data.incomplete else data
    values = np.unique(data.values[name])
    if len(values) <= count:
        return values
    cuts = [*quantiles(data.values[name], data.weight, np.arange(1, count + 1) / count), *doses]
    places = np.append(np.searchsorted(values, cuts, side="right"), np.searchsorted(values, doses)) - 1
    return values[np.unique(places[places >= 0])]


@dataclass(frozen=True, eq=False)
class WeightedDoses:
    """A query whose value in each row is `observed`, plus a weighted sum of one outcome at some doses."""

    outcome: str
    treatment: str
    weights: dict[float, Floats]  # by dose and row
    observed: Floats

    @classmethod
    def of(cls, problem: Problem, units: RowBounds) -> WeightedDoses:
        data, worlds = problem.data, units.worlds
        names, weights, observed = set(), dict[float, Floats](), np.zeros(len(data))

        def unseen(part: Any) -> list[Var]:
            return [each for each in variables(part) if not worlds.of(each).natural]

        def value(part: Any, level: float) -> Floats:
            return evaluate(part, lambda each: level if unseen(each) else data.values[each.name]) + 0 * observed

        for weight, part in monomials(by_level(problem, problem.expression)):
            read, (low, high) = unseen(part), (0.0, 1.0)
            if any(not unseen(each) and each.name in data.incomplete for each in variables(part)):
                raise Unsuitable("")
            if read:
                (treatment, dose), *more = read[0].settings
                levels, holding = units.rules[read[0].name].levels, [each for each in factors(part) if unseen(each)]
                # Any function of an outcome with two levels is a line through its values at those.
                straight = len(levels) == 2 or (len(holding) == 1 and isinstance(holding[0], Var))
                if more or isinstance(dose, Expression) or len({*map(repr, read)}) > 1 or not straight:
                    raise Unsuitable("")
                low, high = levels if len(levels) == 2 else (low, high)
                slope = weight * (value(part, high) - value(part, low)) / (high - low)
                weights[dose], observed = weights.get(dose, 0) + slope, observed - slope * low
                names.add((read[0].name, treatment))
            observed = observed + weight * value(part, low)
        if len(names) != 1 or len(distinct([*weights.values()], len(data))[0]) > MOST_WEIGHINGS:
            raise Unsuitable("")
        return cls(*names.pop(), weights, observed)

    def at(self, dose: float) -> Var:
        return Var(self.outcome).do({self.treatment: float(dose)})


class MeanTable:
    """The constraints `matrix @ m <= limits`, with m by cell and then by dose, in spreads from the outcome's centre.

    The first rows are the cells' own, by cell and then by direction. The last are the orders', by step and dose.
    Where rows lack a group, further unknowns follow m: see `_unplaced`.
    """

    def __init__(self, problem: Problem) -> None:
        self.problem, self.data, self.units = problem, problem.data, row_units(problem)
        self.query = query = WeightedDoses.of(problem, self.units)
        self.orders, data = usable_orders(problem, query.at(0)), problem.data
        require_groups(problem, self.orders)
        self.column, asked = data.columns[query.outcome], sorted(query.weights)
        tops = {name: self._tops(name, asked) for name in (query.treatment, *(each.by for each in self.orders))}
        # Rows that lack the value are one more group, after the last, which is in no order.
        self.groups = [np.searchsorted(tops[each.by], data.values[each.by]) for each in self.orders]
        self._signed_steps = [each.sign * _differences(len(tops[each.by])) for each in self.orders]
        self.first, self.cell = distinct([*self.groups, *query.weights.values()], len(data))
        self.shares = np.bincount(self.cell, data.weight)
        self.doses = self._doses(asked, tops[query.treatment])
        self.asked = np.searchsorted(self.doses, asked)
        self.weights = np.zeros((len(self.first), len(self.doses)))
        self.weights[:, self.asked] = np.array([query.weights[dose][self.first] for dose in asked]).T
        # Whether no values were binned, and no level of the treatment was left out.
        self.whole = all(np.isin(data.values[name], each).all() for name, each in tops.items()) and bool(
            np.isin(tops[query.treatment], self.doses).all()
        )

    def _tops(self, name: str, asked: Sequence[float]) -> Floats:
        data = self.data
        count = min(max(round(data.size ** (1 / 3) / ROOT_ROWS_PER_GROUP), 2), MOST_GROUPS)
        few = len(np.unique(data.filled.values[name])) <= MOST_GROUPS
        return group_tops(data, name, asked if name == self.query.treatment else [], MOST_GROUPS if few else count)

    def _doses(self, asked: Sequence[float], tops: Floats) -> Floats:
        others = np.setdiff1d([self.data.columns[self.query.treatment].low, *tops], asked)
        room = min(max(MOST_UNKNOWNS // len(self.first) - len(asked), 0), len(others))
        return np.union1d(asked, others[np.linspace(0, len(others) - 1, room).round().astype(int)])

    def standardised(self, values: Any, level: float = 1.0) -> Any:
        """A difference of two values has the `level` zero."""
        return (values - level * self.column.centre) / self.column.spread

    def cell_means(self, values: Floats) -> Floats:
        return np.bincount(self.cell, self.data.weight * values) / self.shares

    @cached_property
    def _reaches(self) -> tuple[Floats, list[Floats]]:
        """The directions v, and how far each row can go in each."""
        restrictions, each_dose = self.problem.restrictions, np.eye(len(self.doses))
        outcomes = [self.query.at(dose) for dose in self.doses]
        terms: list[tuple[Floats, Expression]] = list(zip(each_dose, outcomes, strict=True))
        if restrictions.slopes or restrictions.curvatures:
            pairs = {*itertools.pairwise(range(len(outcomes))), *itertools.combinations(self.asked.tolist(), 2)}
            terms += [(each_dose[j] - each_dose[k], outcomes[j] - outcomes[k]) for k, j in sorted(pairs)]
        directions, reaches = [], []
        for direction, expression in terms:
            for sign, end in zip((-1, 1), self.units.span(expression), strict=True):
                directions.append(sign * direction)
                reaches.append(np.broadcast_to(sign * self.standardised(end, direction.sum()), len(self.data)))
        return np.array(directions), reaches

    @cached_property
    def steps(self) -> sparse.csr_array:
        """By step from one group to the next, and by cell: times the cells' means, none is above zero."""
        pairs = zip(self._signed_steps, self.groups, strict=True)
        return sparse.vstack([each @ self._group_means(group)[: each.shape[1]] for each, group in pairs], format="csr")

    def _group_means(self, group: Ints) -> sparse.csr_array:
        within = self.shares / np.bincount(group, self.data.weight)[group[self.first]]
        return sparse.csr_array(indicators(group[self.first]).T * within)

    @cached_property
    def constraints(self) -> tuple[sparse.csr_array, Floats, Floats]:
        """The matrix, the limits, and whether each limit is a stand-in for infinity."""
        (directions, reaches), cells, count = self._reaches, len(self.first), len(self.doses)
        low, high = self.standardised(np.array(self.problem.range(self.query.outcome)))
        shared, ends = [-np.eye(count), np.eye(count)], [np.full(count, -low), np.full(count, high)]
        if curvature := self.units.rules[self.query.outcome].curvature:
            inside = np.flatnonzero((curvature.domain[0] <= self.doses) & (self.doses <= curvature.domain[1]))
            bends = np.diff(np.diff(np.eye(count)[inside], axis=0) / np.diff(self.doses[inside])[:, None], axis=0)
            shared += [sign * bends / np.abs(bends).max(1, keepdims=True, initial=0) for sign in curvature.signs]
            ends += [np.zeros(len(bends))] * len(curvature.signs)
        each_cell = sparse.vstack([sparse.kron(sparse.eye_array(cells), at) for at in (directions, np.vstack(shared))])
        moves, budgets, in_steps = zip(*(self._unplaced(at, high - low) for at in range(len(self.orders))), strict=True)
        blocks = [
            [each_cell, None],
            [None, sparse.block_diag(moves)],
            [sparse.kron(self.steps, sparse.eye_array(count)), sparse.block_diag(in_steps)],
        ]
        matrix = sparse.block_array(blocks, format="csr")
        matrix.eliminate_zeros()
        own = np.array([self.cell_means(each) for each in reaches]).T.ravel()
        in_order = np.zeros(self.steps.shape[0] * count)
        limits = np.concatenate([own, np.tile(np.concatenate(ends), cells), *budgets, in_order])
        endless = np.isinf(limits)
        return matrix, np.where(endless, FAR + np.abs(limits[~endless]).max(initial=0), limits), endless

    def _unplaced(self, order: int, width: float) -> tuple[sparse.coo_array, Floats, sparse.coo_array]:
        """The rows and limits on further unknowns, and their part in the order's steps.

        Of the rows that lack a group, a share e(g) belongs to g, which has the share p(g) already. That moves its mean
        at each dose by no more than e(g) / p(g) of the range (Horowitz and Manski, 1995). The unknowns are the moves,
        and then the shares of those rows that the e(g) are.
        """
        steps = sparse.kron(self._signed_steps[order], sparse.eye_array(len(self.doses)))
        count, shares = self._signed_steps[order].shape[1], np.bincount(self.groups[order], self.data.weight)
        if len(shares) == count:
            return sparse.coo_array((0, 0)), np.zeros(0), sparse.coo_array((steps.shape[0], 0))
        if math.isinf(width):
            raise Unsuitable(f"{self.orders[order].by} has missing values, and {self.query.outcome} no finite range")
        each_move = sparse.eye_array(steps.shape[1])
        reach = sparse.kron(sparse.diags_array(-width * shares[-1] / shares[:-1]), np.ones((len(self.doses), 1)))
        rows = [[each_move, reach], [-each_move, reach], [None, -sparse.eye_array(count)], [None, np.ones((1, count))]]
        limits = np.append(np.zeros(2 * steps.shape[1] + count), 1)
        return sparse.block_array(rows), limits, sparse.hstack([steps, sparse.coo_array((steps.shape[0], count))])

    def _residuals(self, reach: Floats) -> Floats:
        """Each row's part in the error of its cell's mean."""
        reach = np.where(np.isfinite(self.cell_means(reach))[self.cell], reach, 0)
        return self.data.weight * (reach - self.cell_means(reach)[self.cell]) / self.shares[self.cell]

    @cached_property
    def noise(self) -> tuple[Floats, Floats, Floats]:
        """Of each limit: its standard error, its error in each split, and the signed part of the first from the prior.

        A split is linearised: one half has the limits plus these errors, and the other has them less.
        """
        data, (directions, reaches), cells = self.data, self._reaches, len(self.first)
        # A piece is all that one independent unit has in one cell.
        parts = sparse.coo_array(data.units.membership[:, data.origin])
        first, piece = distinct([self.cell[parts.col], parts.row], parts.nnz)
        unit, owner = parts.row[first], self.cell[parts.col[first]]
        pieces = sparse.csr_array((parts.data / np.sqrt(data.units.repeats[parts.row]), (piece, parts.col)))
        starts, rng = np.searchsorted(owner, np.arange(cells)), stream(self.problem.seed, "ordered means")
        normal = rng.standard_normal((SPLITS, len(data.units.repeats)))[:, unit]
        sizes = self.shares**2 / np.bincount(owner, (pieces @ data.weight) ** 2)
        prior, loose = np.sqrt(PRIOR_ROWS / (sizes + PRIOR_ROWS) / sizes), rng.standard_normal((SPLITS, cells))
        found = np.zeros((2 + SPLITS, cells, len(reaches)))
        for place, (direction, reach) in enumerate(zip(directions, reaches, strict=True)):
            if reach.min() < reach.max():
                totals, signed = pieces @ self._residuals(reach), prior * direction[direction != 0][-1]
                found[:2, :, place] = np.sqrt(np.bincount(owner, totals**2) + prior**2), signed
                found[2:, :, place] = np.add.reduceat(normal * totals, starts, axis=1) + signed * loose
        # A limit that says no more than the range does is certain.
        low, high = self.standardised(np.array(self.problem.range(self.query.outcome)))
        loosest = np.where(directions > 0, high, np.where(directions < 0, -low, 0)).sum(1)
        found *= self.constraints[1][: found[0].size].reshape(cells, -1) < loosest - ROUNDING
        flat = found.reshape(len(found), -1)
        flat = np.pad(flat, ((0, 0), (0, len(self.constraints[1]) - flat.shape[1])))
        return flat[0], flat[2:], flat[1]

    def means(self, primal: Floats) -> Floats:
        """By cell and dose, from a solution."""
        return primal[: self.weights.size].reshape(self.weights.shape)

    def value(self, means: Floats) -> float:
        """The query's, at these means."""
        at_centre = self.data.weight @ self.query.observed + self.column.centre * self.shares @ self.weights.sum(1)
        return float(at_centre + self.column.spread * self.shares @ (self.weights * means).sum(1))

    def error(self, dual: Floats, means: Floats, sign: float) -> InfluenceFunction:
        """Of the greatest value of `sign` times the query, in its own units, by the envelope theorem.

        A row moves its cell's limits, the cell's share of the query, and the cell's share of each of its groups.
        """
        data, reaches, spread = self.data, self._reaches[1], self.column.spread
        own = dual[: len(self.first) * len(reaches)].reshape(len(self.first), -1)
        scores = np.zeros(len(data))
        for each, reach in zip(own.T, reaches, strict=True):
            scores += each[self.cell] * self._residuals(reach) if each.any() else 0
        on_steps = dual[len(dual) - self.steps.shape[0] * len(self.doses) :].reshape(-1, len(self.doses))
        splits = np.cumsum([each.shape[0] for each in self._signed_steps])[:-1]
        for steps, group, each in zip(self._signed_steps, self.groups, np.split(on_steps, splits), strict=True):
            shares = np.bincount(group, data.weight)
            net = np.pad(steps.T @ each, ((0, len(shares) - steps.shape[1]), (0, 0))) / shares[:, None]
            if len(shares) > steps.shape[1]:
                width = np.ptp(self.problem.range(self.query.outcome)) / spread
                # The rows that lack a group all go where they loosen the bound most.
                scores += data.weight * ((group == group.max()) - shares[-1]) * width * np.abs(net).sum(1).max()
            gaps = means - (self._group_means(group) @ means)[group[self.first]]
            scores -= data.weight * (net[group[self.first]] * gaps).sum(1)[self.cell]
        paid = (self.weights * (means * spread + self.column.centre)).sum(1)[self.cell] + self.query.observed
        prior = (own * self.noise[2][: own.size].reshape(own.shape)).sum(1)
        within = InfluenceFunction.of(data, scores) + InfluenceFunction(variance=math.fsum(prior**2))
        return within * spread + InfluenceFunction.of_mean(data, sign * paid)
