"""The linear programme, its dual, and the score that any dual gives each row.

The unknown is the mass q(i, t) of each row i that has each response type t which the row allows:

    maximise    sum q(i, t) c(i, t)
    subject to  sum over t of q(i, t)                         =  the row's weight
                sum over i in a stratum of q(i, t) a_k(i)     <= 0,  for each constraint k, type t and stratum
                sum q(i, t) g_j(i, t)                         <= 0,  for each row j on the whole population.

For any duals l and m that are not negative, the mean of

    score(i) = max over the t that i allows of  c(i, t) - sum_k l_k(t) a_k(i) - sum_j m_j g_j(i, t)

is an upper bound. With no duals it is Manski's. So a dual that was found on other rows, or on a coarser table, can only
widen the bound (Ji, Lei and Spector, 2023). A constraint may be broken at a penalty, which caps its dual.
"""

from __future__ import annotations

from collections.abc import Generator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from pyrobound.data import Data, Floats, Ints, distinct
from pyrobound.fitting.partition import partition
from pyrobound.fitting.sampler import InverseCDF
from pyrobound.programme.blocks import BlockSimplex
from pyrobound.programme.constraints import constraints, treatment_levels
from pyrobound.programme.entries import Entries, PopulationRows, spread
from pyrobound.programme.folds import Fold
from pyrobound.programme.reduction import Reduction
from pyrobound.programme.smoothing import shrink
from pyrobound.programme.types import Types
from pyrobound.simplex import Simplex

# Past this many columns, like rows share a row of the programme. Any dual is valid, so that costs only a little width.
MOST_COLUMNS = 30_000
# With rows on the population alone, columns are brought in as they are needed, this many at a time for each row.
MOST_PRICED, MOST_UNITS, NEW_COLUMNS = 2_000_000, 500, 4
# Strata with this many rows of the programme each are solved apart. Smaller ones take longer to set up than to solve.
FEWEST_BLOCK_ROWS = 200
# Rows that only the other half has get this share of a usual row's mass, so that the dual prices them too.
LEAST_MASS = 1e-4
# Payoffs are scaled to a spread of one, so this is far below any difference that matters.
TOLERANCE = 1e-7
# A robust dual allows for each cell's share being off by this many of its standard errors, and by more the more
# levels an instrument has, since the luckiest of them would otherwise set the bound.
ROBUSTNESS, PER_LOG_LEVEL = 0.25, 0.5


@dataclass(frozen=True, eq=False)
class Optimum:
    """A primal solution and its dual. Each column in use is a unit of the master and a type."""

    unit: Ints
    type: Ints
    mass: Floats
    value: float
    dual_costs: Floats  # sum_k l_k(t) a_k, by kind of row and type
    multipliers: Floats  # m
    dilution: Floats  # by kind of row: the slope of the bound in the size of the sets that the constraints compare
    broken: float  # how much mass breaks the constraints
    paid: float  # the penalty for that


class Master:
    """The programme on one fold. A kind of row has one set of coefficients, and a unit one row of the programme."""

    def __init__(
        self, data: Data, reduction: Reduction, types: Types, entries: Entries, population: PopulationRows, fold: Fold
    ) -> None:
        self.entries, self.population, self.fold, self._types = entries, population, fold, len(types)
        self.exact = types.exact
        had, cells = treatment_levels(data, reduction), entries.cells
        rows, self.kind = distinct([fold.stratum, fold.level, had, fold.comparable, fold.limited], len(data))
        self.stratum, self.level = fold.stratum[rows], fold.level[rows]
        # A case is a kind and a profile. It has one score.
        first, self._case = distinct([self.kind[cells.row], entries.profile], len(cells.row))
        self._case_kind, self._case_profile = self.kind[cells.row[first]], entries.profile[first]
        family = distinct([each[rows] for each in (fold.block, fold.level, fold.comparable, fold.limited)], len(rows))[
            1
        ]
        profile, mass = self._units(
            family, had[rows], np.bincount(self._case, fold.trained[cells.row] * cells.share), reduction
        )
        if fold.centres is not None:
            mass = self._shrunk(mass, family[self.unit_kind], data.size / 2)
        self._entry, self._starts = spread(entries.starts, profile)
        self._unit, self._mass = np.arange(len(mass)).repeat(np.diff(self._starts)), mass * len(mass)
        if fold.trained is not fold.scored:
            # Uneven nudges make each unit's dual unique, so that no rounding error picks among several.
            self._mass = self._mass + LEAST_MASS * (1 + _evenly_spread(len(mass)))
        self._kind_mass = np.bincount(self.unit_kind, self._mass) / len(mass)
        found = constraints(data, reduction, types, fold, rows)
        pairs = [(each, at) for each in found if (at := each.coefficients(self.stratum, self._kind_mass)).any()]
        self._constraints, self._coefficients = [each for each, _ in pairs], [each for _, each in pairs]
        self._group, self._trained_rows = fold.group[rows][self.unit_kind], data.rows / 2
        # From here on these only index, and they are most of a master's memory.
        self.kind, self._case = (each.astype(np.min_scalar_type(each.max())) for each in (self.kind, self._case))
        self._solvers: dict[object, tuple[Simplex | BlockSimplex, list[Ints]]] = {}

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_solvers": {}}  # HiGHS cannot be pickled

    @property
    def free(self) -> bool:
        return not (self._constraints or len(self.population.observed))

    @property
    def piece_unit(self) -> Ints:
        return self._case_unit[self._case]

    def _units(self, family: Ints, had: Ints, mass: Floats, reduction: Reduction) -> tuple[Ints, Floats]:
        """Each unit's profile and mass. The strata of a family have the same cells, and a unit is a kind and a cell."""
        arm, kind = distinct([family, had], len(had))[1], self._case_kind
        first, cell = distinct([arm[kind], self._case_profile], len(kind))
        cell_arm, profile, weight = (
            arm[kind[first]],
            self._case_profile[first],
            np.bincount(cell, mass) + 1e-9 / len(first),
        )
        width = np.diff(self.entries.starts)[profile]
        room = (
            MOST_COLUMNS * (1 + 3 * self.exact)
            if reduction.constrained
            else min(MOST_PRICED, MOST_UNITS * width.mean())
        )
        share = float(room / (width @ np.bincount(arm)[cell_arm]))
        self.merged = share < 1 and (reduction.constrained or bool(len(self.population.observed)))
        if self.merged:
            start = distinct([cell_arm, width == width.max()], len(width))[1]
            label = partition(self.entries.points[profile], weight, share * len(first), start)
            each = np.arange(label.max() + 1)
            chosen = InverseCDF(label, weight).draw(each, _evenly_spread(len(each)))
            cell, cell_arm, profile = label[cell], cell_arm[chosen], profile[chosen]
        self.unit_cell, starts = spread(np.searchsorted(cell_arm, np.arange(arm.max() + 2)), arm)
        self.unit_kind = np.arange(len(arm)).repeat(np.diff(starts))
        unit = starts[kind] + cell - self.unit_cell[starts[kind]]
        self._case_unit = unit.astype(np.int32)
        return profile[self.unit_cell], np.bincount(unit, mass, len(self.unit_cell))

    def _shrunk(self, mass: Floats, family: Ints, rows: float) -> Floats:
        assert self.fold.centres is not None
        found = np.zeros(len(mass))
        for inside in (np.flatnonzero(family == each) for each in np.unique(family)):
            strata, stratum = np.unique(self.stratum[self.unit_kind[inside]], return_inverse=True)
            cell = np.unique(self.unit_cell[inside], return_inverse=True)[1]
            table = np.zeros((len(strata), cell.max() + 1))
            table[stratum, cell] = mass[inside] * rows + 1e-12
            found[inside] = shrink(table, self.fold.centres[strata])[stratum, cell] / rows
        return found

    @cached_property
    def _rows(self) -> tuple[sparse.csc_array, Ints]:
        """The constraints' coefficients in each column; and each row's constraint, stratum and label, as one number."""
        kind, types, strata = self.unit_kind[self._unit], self.entries.type[self._entry], self.stratum.max() + 1
        keys, columns, values = [np.zeros(0, int)], [np.zeros(0, int)], [np.zeros(0)]
        for place, (each, coefficients) in enumerate(zip(self._constraints, self._coefficients, strict=True)):
            used = np.flatnonzero(coefficients[kind])
            keys.append((place * strata + self.stratum[kind[used]]) * self._types + each.label[types[used]])
            columns.append(used)
            values.append(coefficients[kind[used]])
        key, row = np.unique(np.concatenate(keys), return_inverse=True)
        matrix = sparse.csc_array((np.concatenate(values), (row, np.concatenate(columns))), (len(key), len(kind)))
        return matrix, key

    @cached_property
    def _matrix(self) -> sparse.csc_array:
        units = sparse.csc_array((np.ones(len(self._unit)), self._unit, np.arange(len(self._unit) + 1)))
        return sparse.vstack([units, self._rows[0], self.population.typed[:, self._entry]], format="csc")

    @cached_property
    def _auxiliary(self) -> sparse.csc_array:
        """For each constraint, a column that breaks it, and then one that is its slack or breaks it the other way.

        Further columns let each unit's mass move within its group, one way and then the other.
        """
        units, rows = len(self._mass), self._matrix.shape[0]
        slacks, moves = np.arange(units, rows), np.column_stack([np.arange(units), rows + self._group]).ravel()
        signs = np.repeat([-1.0, 1.0, 1.0, -1.0], [len(slacks), len(slacks), len(moves), len(moves)])
        starts = np.append(np.arange(2 * len(slacks)), 2 * len(slacks) + 2 * np.arange(2 * units + 1))
        return sparse.csc_array((signs, np.concatenate([slacks, slacks, moves, moves]), starts))

    def _solver(self) -> Simplex | BlockSimplex:
        strata, stratum = self.stratum.max() + 1, self.stratum[self.unit_kind]
        if len(self.population.observed) or strata == 1 or self._matrix.shape[0] < FEWEST_BLOCK_ROWS * strata:
            return Simplex(dual_start=True)
        of_group = np.zeros(self._group.max() + 1, int)
        of_group[self._group] = stratum
        return BlockSimplex(np.concatenate([stratum, self._rows[1] // self._types % strata, of_group]))

    def _start(self, robust: bool) -> Simplex | BlockSimplex:
        """The rows and the auxiliary columns. A unit's mass can move by its sampling error if the solve is `robust`."""
        solver, units, rows = self._solver(), len(self._mass), self._matrix.shape[0]
        wanted, groups = -self.population.observed @ self.fold.trained * units, int(self._group.max()) + 1
        solver.add_rows(np.concatenate([self._mass, np.zeros(len(self._rows[1])), wanted, np.zeros(groups)]))
        one = units / self._trained_rows
        errors = ROBUSTNESS + PER_LOG_LEVEL * np.log(max(len(np.unique(self.level)) / 2, 1))
        noise = robust * errors * np.sqrt(one * (self._mass + one))
        most = np.concatenate([np.full(2 * (rows - units), np.inf), noise, noise])
        solver.add_columns(np.zeros(len(most)), self._auxiliary, most)
        return solver

    def solve(self, payoff: Floats, penalty: float, name: str, robust: bool) -> Generator[None, None, Optimum]:
        """`payoff` is by entry, with a spread of about one. A solve starts from the last that had this `name`.

        A `robust` dual does best on the worst table within noise of this one. It is for scoring other rows.
        """
        objective, units = payoff[self._entry], len(self._mass)
        best = _best(objective, self._starts, 1)
        if self.free:
            return self._optimum(objective, best, self._mass, np.zeros(0), np.zeros((2, 0)), np.zeros((2, 0)))
        solver, added = (
            self._solvers.pop((name, robust)) if (name, robust) in self._solvers else (self._start(robust), [])
        )
        constraint, populations = (
            self._rows[1] // ((self.stratum.max() + 1) * self._types),
            len(self.population.observed),
        )
        penalties = np.append(np.full(len(constraint), penalty), np.full(populations, self.population.penalty))
        equal = np.append(np.array([each.equal for each in self._constraints], bool)[constraint], np.zeros(populations))
        penalties, wanted = (
            np.array([penalties, penalties * equal]),
            np.arange(len(objective)) if self._constraints else best,
        )
        while True:
            yield
            if len(wanted := np.setdiff1d(wanted, np.concatenate([[], *added]))):
                solver.add_columns(objective[wanted], self._matrix[:, wanted])
                added.append(wanted)
            columns = np.concatenate(added)
            solver.set_objectives(np.concatenate([-penalties.ravel(), np.zeros(2 * units), objective[columns]]))
            masses, duals = solver.solve()
            duals = duals[: self._matrix.shape[0]]
            reduced = objective - self._matrix.T @ duals
            reduced[columns] = 0
            wanted = _best(reduced, self._starts, NEW_COLUMNS) if reduced.max() > TOLERANCE else columns[:0]
            if not len(wanted := wanted[reduced[wanted] > TOLERANCE]):
                break
        self._solvers[name, robust] = solver, added
        duals, slacks = (
            np.where(equal, duals[units:], np.maximum(duals[units:], 0)),
            masses[: penalties.size].reshape(2, -1),
        )
        return self._optimum(objective, columns, masses[penalties.size + 2 * units :], duals, slacks, penalties)

    def _optimum(
        self, objective: Floats, columns: Ints, masses: Floats, duals: Floats, slacks: Floats, penalties: Floats
    ) -> Optimum:
        order = np.argsort(columns)
        used = order[masses[order] > TOLERANCE / 100]
        columns, masses, count = columns[used], masses[used] / len(self._mass), len(self._rows[1])
        unit, types = self._unit[columns], self.entries.type[self._entry[columns]]
        table = np.zeros((len(self._constraints), self.stratum.max() + 1, self._types))
        table.flat[self._rows[1]] = duals[:count]
        dual_costs, dilution = np.zeros((len(self.stratum), self._types * bool(count))), np.zeros(len(self.stratum))
        kind = self.unit_kind[unit]
        for each, coefficients, dual in zip(self._constraints, self._coefficients, table, strict=True):
            inside = np.flatnonzero(coefficients)
            dual_costs[inside] += coefficients[inside, None] * dual[self.stratum[inside]][:, each.label]
            paid = np.bincount(
                kind, masses * coefficients[kind] * dual[self.stratum[kind], each.label[types]], len(dilution)
            )
            for side in (each.left, each.right):
                total, size = (np.bincount(self.stratum, side * at)[self.stratum] for at in (paid, self._kind_mass))
                dilution += side * total / np.maximum(size, 1e-300)
        # The constraints hold in each stratum whatever its size, so only the shares within it count.
        dilution -= (
            np.bincount(self.stratum, self._kind_mass * dilution) / np.bincount(self.stratum, self._kind_mass)
        )[self.stratum]
        slacks = slacks * (penalties > 0) * (slacks > TOLERANCE / 100) / len(self._mass)
        value, penalty = float(masses @ objective[columns]), float((slacks * penalties).sum())
        return Optimum(unit, types, masses, value, dual_costs, duals[count:], dilution, float(slacks.sum()), penalty)

    def worst(self, payoff: Floats, optimum: Optimum, like: Ints | None = None) -> Floats:
        """By row: the greatest score of its kind, with any profile; or with the observed cells of the rows `like`."""
        entries, best = self.entries, np.full(self._types, -np.inf)
        cell = entries.cells.cell[entries.piece].repeat(np.diff(entries.starts))
        kept = slice(None) if like is None else np.isin(cell, entries.cells.cell[np.isin(entries.cells.row, like)])
        np.maximum.at(best, entries.type[kept], (payoff - optimum.multipliers @ self.population.typed)[kept])
        found = (best - optimum.dual_costs).max(1) if optimum.dual_costs.size else best.max()
        return (found + optimum.dilution)[self.kind]

    def rows_of(self, unit: Ints) -> Ints:
        """A row of the data that has each unit's payoffs."""
        return self.entries.row[self._entry[self._starts[unit]]]

    @cached_property
    def _case_entries(self) -> tuple[Ints, Ints, Ints]:
        entry, starts = spread(self.entries.starts, self._case_profile)
        return entry, starts[:-1], self._case_kind.repeat(np.diff(starts))

    def scores(self, payoff: Floats, optimum: Optimum) -> Floats:
        """By row, without the observed parts of the payoff and of the rows on the population."""
        entry, starts, kind = self._case_entries
        net = (payoff - optimum.multipliers @ self.population.typed)[entry]
        if optimum.dual_costs.size:
            net -= optimum.dual_costs[kind, self.entries.type[entry]]
        return self.entries.by_row(np.maximum.reduceat(net, starts)[self._case]) + optimum.dilution[self.kind]


def _evenly_spread(count: int) -> Floats:
    """Multiples of the golden ratio, modulo one."""
    return (np.arange(count) + 0.5) * (5**0.5 - 1) / 2 % 1


def _best(values: Floats, starts: Ints, count: int) -> Ints:
    """The places of the greatest few values in each run."""
    values, owner, found = values.copy(), np.arange(len(starts) - 1).repeat(np.diff(starts)), []
    for _ in range(count):
        tops = np.flatnonzero(values == np.maximum.reduceat(values, starts[:-1])[owner])
        found.append(tops[np.searchsorted(tops, starts[:-1])])
        values[found[-1]] = -np.inf
    return np.unique(found)
