"""Polynomial programmes on SCIP, whose spatial branching proves a bound at any time.

    maximise q(z)   subject to   w'|F(z) - t| <= a,   z a distribution in each block,

where q is the query, F are the data's rows with targets t and weights w, and a is the misfit allowed. SCIP's tolerances
are absolute, and it discards whatever seems to break a row by more. So it is given a relaxation with room to spare:
each row is rescaled, loses the terms that are too small to resolve, and is widened by those and by a margin.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyscipopt
from scipy import sparse

from pyrobound.data import Floats
from pyrobound.exact.linear import Point, point_of
from pyrobound.exact.polynomial import Fit, Points, Polynomials, System
from pyrobound.exact.samples import District

# A gap this small, in spreads of the query, is closed. It leaves room for the margins of many rows.
GAP = 1e-5
# SCIP's tolerance, and how far each row is widened. A finer one is beyond its linear solver.
MARGIN = 1e-7
# Each row's largest coefficient, which gains a digit on that tolerance.
LARGEST = 10.0
SETTINGS = {
    "misc/catchctrlc": False,
    "heuristics/multistart/freq": -1,
    # Presolve divides by small coefficients when it aggregates variables, and can then cut off the optimum.
    "presolving/maxrounds": 0,
    # Bound tightening at every third depth, and not only at the root, wins back what presolve gave the relaxation.
    "propagating/obbt/freq": 3,
    "numerics/feastol": MARGIN,
    # By default these two ask the linear solver for tolerances that it cannot reach, and it says so on the terminal.
    "propagating/obbt/dualfeastol": MARGIN,
    "constraints/nonlinear/tightenlpfeastol": False,
}
# The statuses whose dual bound is used. The start meets the constraints, so one such as infeasible is only rounding.
BOUNDING = ("optimal", "gaplimit", "totalnodelimit")

Terms = list[tuple[float, list[pyscipopt.Variable]]]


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
    """A search over the distributions of some groups' blocks, from a `start` that meets their constraints.

    `ceiling` is the least bound so far on its objective. `boxes` holds limits that the constraints imply on some
    blocks' entries.
    """

    def __init__(
        self,
        system: System,
        start: Points,
        allowances: Mapping[District, float],
        ceiling: float,
        boxes: Mapping[str, Floats],
    ) -> None:
        self._model = pyscipopt.Model()
        self._model.hideOutput()
        self._model.setParams(SETTINGS)
        self._start, self.ceiling, self._unit, self._failed = start, ceiling, 1.0, False
        self._known: list[tuple[pyscipopt.Variable, float]] = []
        names = [name for district in allowances for name in system.fits[district].blocks]
        self._columns = {name: system.blocks[name].all_columns() for name in names}
        self._masses: dict[str, list[pyscipopt.Variable]] = {}
        self._entries: dict[str, list[pyscipopt.Variable]] = {}
        self._spares: dict[Fit, list[pyscipopt.Variable]] = {}
        self._misfits: dict[District, pyscipopt.Expr] = {}
        for name in names:
            self._add_block(name, boxes.get(name, np.array([[0.0], [1.0]])))
        for district, allowance in allowances.items():
            self._misfits[district] = self._add_fit(system.fits[district], allowance)
            self._add_implied(system.implied[district], allowance)

    @classmethod
    def on_query(
        cls,
        system: System,
        start: Points,
        allowances: Mapping[District, float],
        scale: float,
        ceiling: float,
        boxes: Mapping[str, Floats],
    ) -> Branching:
        """Maximises `scale` times the query, up to `ceiling`, with each group's misfit within its allowance."""
        search = cls(system, start, allowances, ceiling, boxes)
        terms = [(scale * coefficient, factors) for coefficient, factors in search._terms(system.query)[0]]
        search._unit = unit = _unit_of(terms)
        query, _, most_left_out = _resolved(terms, unit)
        goal = search._variable(min(scale * system.query.at(start)[0], ceiling) / unit, None, ceiling / unit)
        search._model.addCons(goal <= query + most_left_out)
        search._maximise(goal)
        return search

    @classmethod
    def on_misfit(cls, system: System, start: Points, district: District) -> Branching:
        """Maximises minus one group's misfit."""
        search = cls(system, start, {district: system.fits[district].misfit(start)}, 0.0, {})
        search._maximise(-search._misfits[district])
        return search

    def advance(self, nodes: int, gap: float) -> bool:
        """Search this many more nodes, or until the gap is this small, and say whether the search has ended."""
        model = self._model
        model.setParams({"limits/totalnodes": model.getNTotalNodes() + nodes, "limits/absgap": gap / self._unit})
        try:
            model.optimize()
        except Exception:  # PySCIPOpt has no narrower class for a failure of the linear solver
            self._failed = True
            return True
        if model.getStatus() in BOUNDING and model.getNSols():
            self.ceiling = min(self.ceiling, self._unit * (model.getDualbound() + MARGIN))
        return model.getStatus() != "totalnodelimit"

    @property
    def points(self) -> dict[str, Point] | None:
        """The best solution so far. It meets only the relaxed rows, so it is no witness yet."""
        best = self._model.getBestSol() if not self._failed and self._model.getNSols() else None
        if best is None:
            return None
        found = {}
        for name, columns in self._columns.items():
            mass = np.maximum([best[each] for each in self._masses[name]], 0)
            # A trace of the start leaves no product with two factors at zero, where Newton's method has no slope.
            found[name] = point_of([columns], [mass + MARGIN * self._start[name].mass_on(columns)])
        for fit, spares in self._spares.items():
            found |= fit.noted(np.array([best[each] for each in spares]))
        return found

    def _add_block(self, name: str, box: Floats) -> None:
        columns, start = self._columns[name], self._start[name]
        masses = self._masses[name] = list(map(self._variable, start.mass_on(columns)))
        limits = np.broadcast_to(np.add(box, [[-MARGIN], [MARGIN]]).clip(0, 1), (2, len(start.entries)))
        entries = list(map(self._variable, start.entries, *limits))
        equations: list[tuple[sparse.csr_array, Sequence[float | pyscipopt.Variable]]] = [
            (columns.totals, [1] * columns.totals.shape[0]),
            (columns.links, [0] * columns.links.shape[0]),
            (columns.entries, entries),
        ]
        for matrix, totals in equations:
            for terms, total in zip(_linear_terms(matrix, masses), totals, strict=True):
                self._model.addCons(_sum(terms) == total)
        # Equal entries enter products as one variable, so that the query and the rows share their relaxations.
        first: dict[tuple[int, ...], pyscipopt.Variable] = {}
        sums = map(tuple, columns.entries.tolil().rows)
        self._entries[name] = [first.setdefault(*pair) for pair in zip(sums, entries, strict=True)]

    def _add_fit(self, fit: Fit, allowance: float) -> pyscipopt.Expr:
        """Add its rows, and give its misfit."""
        self._spares[fit] = list(map(self._variable, self._start[fit.ledger].entries))
        rows, slacks = self._rows(fit, self._spares[fit]), []
        for terms, target, weight, gap in zip(rows, fit.target, fit.weight, fit.gaps(self._start), strict=True):
            unit, most = _unit_of(terms), allowance / weight
            # A slack that is too small to resolve widens its row instead, and is left out of the misfit.
            if most <= MARGIN * unit:
                self._add_row(terms, target, most, unit)
                continue
            over, under = (self._variable(max(side, 0) / unit, 0.0, most / unit + MARGIN) for side in (gap, -gap))
            self._add_row([*terms, (-unit, [over]), (unit, [under])], target, 0.0, unit)
            slacks += [(weight * unit, [over]), (weight * unit, [under])]
        if slacks:
            self._model.addCons(_sum(slacks) <= allowance + MARGIN)
        return _sum(slacks)

    def _add_implied(self, fit: Fit, allowance: float) -> None:
        """Add rows that the others imply, each widened by as much as this misfit in those could move it."""
        spares = []
        if fit.spare is not None:
            short = fit.target - fit.polynomials.at(self._start)
            spares = list(map(self._variable, _nearest_spares(fit.spare, short)))
        for terms, target, leeway in zip(self._rows(fit, spares), fit.target, fit.leeway, strict=True):
            if leeway * allowance < 1:
                self._add_row(terms, target, leeway * allowance, _unit_of(terms))

    def _add_row(self, terms: Terms, target: float, leeway: float, unit: float) -> None:
        row, least_left_out, most_left_out = _resolved(terms, unit)
        low, high = (target - leeway) / unit - most_left_out, (target + leeway) / unit - least_left_out
        if row.degree():
            self._model.addCons(pyscipopt.ExprCons(row, low - MARGIN, high + MARGIN))

    def _maximise(self, objective: pyscipopt.Expr) -> None:
        self._model.setObjective(objective, "maximize")
        solution = self._model.createSol()
        for variable, value in self._known:
            solution[variable] = value
        self._model.addSol(solution)

    def _variable(self, start: float, low: float | None = 0.0, high: float = 1.0) -> pyscipopt.Variable:
        variable = self._model.addVar(lb=low, ub=high if math.isfinite(high) else None)
        self._known.append((variable, start))
        return variable

    def _rows(self, fit: Fit, spares: list[pyscipopt.Variable]) -> list[Terms]:
        rows = self._terms(fit.polynomials)
        if fit.spare is None:
            return rows
        return [row + free for row, free in zip(rows, _linear_terms(fit.spare, spares), strict=True)]

    def _terms(self, polynomials: Polynomials) -> list[Terms]:
        rows: list[Terms] = [[] for _ in range(polynomials.rows)]
        for part in polynomials.parts:
            for place, (row, coefficient) in enumerate(zip(part.row, part.coefficient, strict=True)):
                factors = [self._entries[name][entry[place]] for name, entry in part.entries.items()]
                rows[row].append((float(coefficient), factors))
        return rows


def _linear_terms(matrix: sparse.csr_array, variables: list[pyscipopt.Variable]) -> list[Terms]:
    rows = matrix.tolil()
    return [
        [(value, [variables[column]]) for column, value in zip(columns, values, strict=True)]
        for columns, values in zip(rows.rows, rows.data, strict=True)
    ]


def _sum(terms: Terms) -> pyscipopt.Expr:
    return pyscipopt.quicksum(coefficient * pyscipopt.quickprod(factors) for coefficient, factors in terms)


def _unit_of(terms: Terms) -> float:
    return max((abs(coefficient) for coefficient, factors in terms if factors), default=0.0) / LARGEST or 1.0


def _resolved(terms: Terms, unit: float) -> tuple[pyscipopt.Expr, float, float]:
    """In this unit, the sum of the terms that SCIP can tell from zero, and the least and the most of the others."""
    kept, least, most = Terms(), 0.0, 0.0
    for coefficient, factors in ((coefficient / unit, factors) for coefficient, factors in terms):
        if not factors:
            least, most = least + coefficient, most + coefficient
        elif abs(coefficient) < MARGIN:
            least, most = least + min(coefficient, 0), most + max(coefficient, 0)
        else:
            kept.append((coefficient, factors))
    return _sum(kept), least, most


def _nearest_spares(spare: sparse.csr_array, short: Floats) -> Floats:
    """The free numbers that make up these shortfalls, where no row holds two of them."""
    squares = spare.multiply(spare).sum(0)
    return (short @ spare / np.where(squares > 0, squares, 1)).clip(0, 1)
