"""Polynomial programmes on SCIP, whose spatial branching proves a bound at any time."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pyscipopt
from scipy import sparse

from pyrobound.data import Floats
from pyrobound.exact.linear import Point, point_of
from pyrobound.exact.polynomial import Fit, Points, Polynomials, System
from pyrobound.exact.samples import District

# A gap this small, in spreads of the query, is closed. It is ten times SCIP's tolerance for a constraint.
GAP = 1e-5


@dataclass(frozen=True)
class Effort:
    """The columns for which hidden causes are kept apart; the columns, products and nodes that go to SCIP.

    Counting these and not seconds gives every machine the same answer.
    """

    apart: int
    columns: int
    products: int
    nodes: int

    def allows(self, system: System) -> bool:
        polynomials = [system.query, *(fit.polynomials for fit in system.fits.values())]
        products = sum(len(part.row) for each in polynomials for part in each.parts if len(part.entries) > 1)
        return products <= self.products and system.width <= self.columns


# About a second's work, and about a minute's.
QUICK, THOROUGH = Effort(20_000, 600, 300, 100), Effort(1_000_000, 5000, 3000, 5000)


class Branching:
    """Maximises `scale` times the query, up to `ceiling`, with each district's misfit within its allowance.

    With no allowances it maximises minus the misfit instead. `start` must meet the constraints, and
    `boxes` holds limits that they imply on some blocks' entries.
    """

    def __init__(
        self,
        system: System,
        start: Points,
        allowances: Mapping[District, float] | None,
        scale: float,
        ceiling: float,
        boxes: Mapping[str, Floats],
    ) -> None:
        self._model = model = pyscipopt.Model()
        model.hideOutput()
        model.setParams({"misc/catchctrlc": False, "limits/absgap": GAP / 10, "heuristics/multistart/freq": -1})
        self._columns = {name: block.all_columns() for name, block in system.blocks.items()}
        self._known: list[tuple[pyscipopt.Variable, float]] = []
        self._masses, self._entries, self.ceiling = {}, {}, ceiling
        for name, columns in self._columns.items():
            used = dict(zip(map(tuple, start[name].labels), start[name].mass, strict=True))
            masses = self._masses[name] = [self._variable(used.get(tuple(label), 0.0)) for label in columns.labels]
            limits = np.broadcast_to(boxes.get(name, [[0.0], [1.0]]), (2, len(start[name].entries)))
            self._entries[name] = list(map(self._variable, start[name].entries, *limits))
            for matrix, totals in (
                (columns.totals, [1] * columns.totals.shape[0]),
                (columns.links, [0] * columns.links.shape[0]),
                (columns.entries, self._entries[name]),
            ):
                for row, total in zip(_sums(matrix, masses), totals, strict=True):
                    model.addCons(row == total)
        misfits, self._spares = [], dict[Fit, list[pyscipopt.Variable]]()
        for district, fit in system.fits.items():
            rows, gaps = self._rows(fit.polynomials), fit.gaps(start)
            if fit.spare is not None:
                self._spares[fit] = [self._variable(value) for value in start[fit.ledger].entries]
                rows = [row + free for row, free in zip(rows, _sums(fit.spare, self._spares[fit]), strict=True)]
            loose = allowances is None or allowances[district] > GAP / 10
            slacks = [[self._variable(max(gap, 0)), self._variable(max(-gap, 0))] if loose else [0, 0] for gap in gaps]
            for row, target, (over, under) in zip(rows, fit.target, slacks, strict=True):
                model.addCons(row - over + under == target)
            misfits.append(
                pyscipopt.quicksum(weight * sum(pair) for weight, pair in zip(fit.weight, slacks, strict=True))
            )
            if loose and allowances is not None:
                model.addCons(misfits[-1] <= allowances[district])
        if allowances is None:
            model.setObjective(-pyscipopt.quicksum(misfits), "maximize")
        else:
            goal = self._variable(min(scale * system.query.at(start)[0], ceiling), None, ceiling)
            model.addCons(goal <= scale * self._rows(system.query)[0])
            model.setObjective(goal, "maximize")
        solution = model.createSol()
        for variable, value in self._known:
            solution[variable] = value
        model.addSol(solution)

    def advance(self, nodes: int) -> bool:
        """Search this many more nodes, and say whether the gap has closed."""
        self._model.setParam("limits/totalnodes", self._model.getNTotalNodes() + nodes)
        self._model.optimize()
        # The start meets the constraints, so a verdict of infeasible is the solver's rounding, and proves nothing.
        if self._model.getNSols():
            self.ceiling = min(self.ceiling, self._model.getDualbound())
        return self._model.getStatus() != "totalnodelimit"

    @property
    def points(self) -> dict[str, Point] | None:
        """The best solution so far."""
        best = self._model.getBestSol() if self._model.getNSols() else None
        if best is None:
            return None
        found = {
            name: point_of([self._columns[name]], [np.maximum([best[mass] for mass in masses], 0)])
            for name, masses in self._masses.items()
        }
        for fit, spares in self._spares.items():
            found |= fit.noted(np.array([best[each] for each in spares]))
        return found

    def _variable(self, start: float, low: float | None = 0.0, high: float = 1.0) -> pyscipopt.Variable:
        variable = self._model.addVar(lb=low, ub=high if math.isfinite(high) else None)
        self._known.append((variable, start))
        return variable

    def _rows(self, polynomials: Polynomials) -> list[pyscipopt.Expr]:
        terms: list[list[pyscipopt.Expr]] = [[] for _ in range(polynomials.rows)]
        for part in polynomials.parts:
            for place, (row, coefficient) in enumerate(zip(part.row, part.coefficient, strict=True)):
                factors = (self._entries[name][entry[place]] for name, entry in part.entries.items())
                terms[row].append(float(coefficient) * pyscipopt.quickprod(factors))
        return [pyscipopt.quicksum(row) for row in terms]


def _sums(matrix: sparse.csr_array, variables: list[pyscipopt.Variable]) -> list[pyscipopt.Expr]:
    rows = matrix.tolil()
    return [
        pyscipopt.quicksum(value * variables[column] for column, value in zip(columns, values, strict=True))
        for columns, values in zip(rows.rows, rows.data, strict=True)
    ]
