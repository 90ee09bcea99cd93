"""The payoff of a mean whose last equations the data identify, at each value of the confounded variables."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np
from scipy import sparse

from pyrobound.assumptions import Restrictions
from pyrobound.compiler.fitted import EquationResponse, Fill, kernel_mechanism
from pyrobound.compiler.model import MEASURED_UNITS, CausalModel, Latent, Mechanism, Part, draw_units
from pyrobound.data import Floats, Ints, Values, distinct, stream
from pyrobound.equations.linear import LinearEquation
from pyrobound.fitting import held_out
from pyrobound.fitting.critic import FIT_UNITS, MOST_MISFIT, distance
from pyrobound.fitting.independence import broken_independences
from pyrobound.fitting.influence import ForwardRun
from pyrobound.fitting.kernels import MOST_ROWS, Branches, expand
from pyrobound.fitting.overlap import NEAR_VIOLATION, overlap_note, trusted_grade
from pyrobound.fitting.partition import partition
from pyrobound.fitting.regressions import MeanAndResidual
from pyrobound.fitting.sampler import InverseCDF
from pyrobound.graphs.identify import hedge
from pyrobound.inference.errors import InfluenceFunction
from pyrobound.manski.units import RowBounds
from pyrobound.problem import Problem
from pyrobound.programme.building import Programme, choose_types, no_population, strata_for
from pyrobound.programme.entries import Entries, PopulationRows
from pyrobound.programme.payoffs import Payoff
from pyrobound.programme.plan import MOST_POINTS, Plan
from pyrobound.programme.reduction import Reduction, cell_by_cell, reduce
from pyrobound.programme.scores import Maximum
from pyrobound.programme.types import Cells, LevelGrid, make_grid
from pyrobound.query import Var
from pyrobound.query.spans import Span
from pyrobound.solution import ENDS, SIGNS, End, Solution

# Knots for variables whose whole distribution is matched, and for those in which a fit's extremes are sought.
MATCHED_KNOTS, SEARCHED_KNOTS = 17, 33
# A point's share is worth at most the payoff's spread. A higher cap on its dual would only blow up a misfit by noise.
SHARE_PENALTY = 1.25


class Downstream(Payoff):
    """A context is a set of values that the equations read and that no intervention changes."""

    def __init__(self, problem: Problem, plan: Plan, units: RowBounds) -> None:
        self.problem, self.plan, self.fill = problem, plan, problem.finite_range(problem.outcome)
        data, reduction = plan.data, self._reduce()
        strata = strata_for(problem, data, reduction, [], units)
        types, cells = choose_types(problem, reduction, strata, units, functools.partial(self._grids, reduction, units))
        self.types, self.shape = types, [len(types.grids[name]) for name in plan.confounded]
        places = {repr(each): level for each, level in zip(types.outcomes, types.levels, strict=True)}
        self.point = np.array(
            [self._number([places[repr(at)] for at in self._under(dose)], len(types)) for dose in problem.doses]
        )
        kind = distinct(
            [strata.folds[0].level, cells.cell[np.searchsorted(cells.row, np.arange(len(data)))]], len(data)
        )[1]
        stand_in, self.thinned = self._stand_ins(kind)
        first, self.context = distinct([stand_in], len(data))
        self.rows = stand_in[first]
        self._tabulate()
        self._describe()
        self.observed = (np.full(len(data), problem.effect.constant),) * 2
        profile = (self.known - self.known.mean(2, keepdims=True)).reshape(len(first), -1)
        self.features = [self.context.astype(float)]
        entries = Entries.of(cells, types, self.features)
        alike = np.hstack(
            [
                entries.points[:, :-1],
                profile[self.context[entries.profile_rows]] / (profile.std() * profile.shape[1] ** 0.5 or 1),
            ]
        )
        entries = replace(entries, points=alike)
        self.programme = Programme(data, reduction, strata, types, entries, self._experiments(entries))

    def _under(self, dose: float) -> list[Var]:
        return [Var(name).do({self.problem.treatment: dose}) for name in self.plan.confounded]

    def _number(self, levels: Sequence[Ints], count: int) -> Ints:
        """The point of the grid that has these levels."""
        return np.ravel_multi_index(tuple(levels), self.shape) if self.shape else np.zeros(count, int)

    def _reduce(self) -> Reduction:
        problem, plan = self.problem, self.plan
        outcomes = [each for dose in problem.doses for each in self._under(dose)]
        found = reduce(problem, plan.head, outcomes, plan.head.observed if plan.formula else [problem.treatment])
        # What the equations read can be an instrument too, but only where no reweighting is needed.
        if cell_by_cell(plan.data, found.instruments.controls):
            return found
        return reduce(problem, plan.head, outcomes, [problem.treatment, *plan.context(problem.treatment).values()])

    def _grids(
        self, reduction: Reduction, units: RowBounds, outcomes: Sequence[Var], count: int
    ) -> dict[str, LevelGrid]:
        plan, data, found = self.plan, self.plan.data, {}
        if not reduction.constrained and count > MATCHED_KNOTS:
            count = MATCHED_KNOTS if plan.formula else 2 if plan.affine else SEARCHED_KNOTS
        columns = [data.columns[name] for name in plan.confounded]
        kept = [each for each in columns if each.discrete and not (plan.affine and each.ordered and not each.labelled)]
        room = MOST_POINTS / math.prod(len(each.levels) for each in kept)
        count = max(2, min(count, int(room ** (1 / max(len(columns) - len(kept), 1)) + 1e-9) - 2 * (not plan.affine)))
        for column in columns:
            sources = plan.formula.experiments if plan.formula else [data]
            values = np.concatenate([each.values[column.name] for each in sources])
            weight = np.concatenate([each.weight for each in sources])[~np.isnan(values)]
            seen, cell = np.unique(values[~np.isnan(values)], return_inverse=True)
            mass = np.bincount(cell, weight) / weight.sum()
            if not plan.affine and len(seen) > 1:
                # A fit's extremes may lie where data are thin, so half of the knots are spread by distance.
                mass = mass + np.gradient(seen) / np.gradient(seen).sum()
            spans = [units.span(each) for each in outcomes if each.name == column.name]
            sample = (seen, mass) if len(seen) else (np.array([column.low]), np.ones(1))
            found[column.name] = make_grid(
                self.problem, column.name, spans, len(column.levels) if column in kept else count, [], sample
            )
        return found

    def _stand_ins(self, kind: Ints) -> tuple[Ints, bool]:
        """For each row, the row whose context is evaluated for it, and whether that ever differs from its own.

        Where there are too many contexts, rows of one kind with nearby contexts share that of one of them, drawn by
        weight. That keeps every mean, and adds less noise than a plain sample would.
        """
        data, points = self.plan.data, math.prod(self.shape)
        names = data.ordered(self.plan.context(self.problem.treatment).values())
        first, context = data.cells(names)
        if len(first) <= (most := MOST_ROWS / 2 / points / max(1, points / 40)):
            return first[context], False
        cluster = partition(data.features(names).astype(float), data.weight, most, start=kind)
        probability = stream(self.problem.seed, "stand-ins").random(cluster.max() + 1)
        return InverseCDF(cluster, data.weight).draw(np.arange(len(probability)), probability)[cluster], True

    def _starts(self, plan: Plan) -> tuple[Values, Ints]:
        """What the equations read, for each context, dose and point; and the context."""
        problem, rows = self.problem, self.rows
        context, dose, *levels = np.indices((len(rows), 2, *self.shape)).reshape(2 + len(self.shape), -1)
        values = {key: plan.data.values[name][rows][context] for key, name in plan.context(problem.treatment).items()}
        for name in (equation.remainder for equation in plan.equations):
            # In a linear outcome, only the remainders' means matter.
            column = plan.data.values[name]
            values[name] = np.full(len(context), plan.data.weight @ column) if plan.affine else column[rows][context]
        values |= {name: self.types.grids[name].points[at] for name, at in zip(plan.confounded, levels, strict=True)}
        return values | {problem.treatment: np.array(problem.doses)[dose]}, context

    def _tabulate(self) -> None:
        """By context, dose and point: the probability that the outcome is left open, and the rest of its mean."""
        values, context = self._starts(self.plan)
        branches = expand(self.plan.downstream, values, context, self.problem.seed, mean_last=True)

        def total(amounts: Floats) -> Floats:
            return np.bincount(branches.start, branches.weight * amounts, len(context)).reshape(len(self.rows), 2, -1)

        self.weight, outcome = np.bincount(self.context, self.plan.data.weight), branches.values[self.problem.outcome]
        self.trusted = trusted_grade(np.tensordot(self.weight, total(branches.doubt == NEAR_VIOLATION), 1).max())
        unknown = (branches.doubt > self.trusted) | np.isnan(outcome)
        self.known, self.unknown, self.exact = total(np.where(unknown, 0, outcome)), total(unknown), branches.exact

    def _paid(self, finite: bool = True) -> Floats:
        """The least and the most that each dose adds, by context, dose and point."""
        known, limits = self.known, self.fill if finite else self.problem.range(self.problem.outcome)
        if not finite and self.plan.affine:
            known = known.reshape(*known.shape[:2], *self.shape)
            for axis, name in enumerate(self.plan.confounded, start=2):
                slope = np.sign(np.mean(known.take(-1, axis) - known.take(0, axis)))
                ends = self.types.grids[name].span(np.arange(known.shape[axis]), finite=False)[0]
                known = known + np.expand_dims(
                    np.where(np.isinf(ends) & bool(slope), ends * (slope or 1), 0), [*range(1, known.ndim - axis)]
                )
        with np.errstate(invalid="ignore"):
            ends = [
                known.reshape(self.known.shape) + np.where(self.unknown > 0, self.unknown * end, 0) for end in limits
            ]
            weights = np.array(self.problem.effect.weights)[:, None]
            return np.sort(np.where(weights == 0, 0, weights * np.array(ends)), axis=0)

    def __call__(self, rows: Ints, types: Ints, finite: bool = True) -> Span:
        paid, context = self._paid(finite), self.context[rows]
        with np.errstate(invalid="ignore"):
            low, high = paid[:, context, 0, self.point[0, types]] + paid[:, context, 1, self.point[1, types]]
        return low, high

    def _shown(self, values: Values) -> tuple[Ints, Ints, Floats]:
        """The row, the point and the share of each piece of the rows in which an experiment shows the variables."""
        seen = np.flatnonzero(~np.isnan([values[name] for name in self.plan.confounded]).any(0))
        types = replace(self.types, outcomes=tuple(map(Var, self.plan.confounded)))
        if not len(seen):
            return seen, seen, np.zeros(0)
        cells = Cells.of(types, [(values[name][seen],) * 2 for name in self.plan.confounded], len(seen))
        return seen[cells.row], self._number(list(cells.ends[0]), 0)[cells.cell], cells.share

    def _experiments(self, entries: Entries) -> PopulationRows:
        """Where the graph identifies the variables' distribution at each dose, each point has at least its share."""
        plan, points = self.plan, math.prod(self.shape)
        if not plan.formula:
            return no_population(plan.data, entries)
        shares, columns = [], np.arange(len(entries.type))
        for experiment in plan.formula.experiments:
            rows, point, share = self._shown(experiment.values)
            shares.append(np.bincount(point, share * experiment.weight[rows], points))
        places = (self.point[:, entries.type] + [[0], [points]]).ravel(), np.tile(columns, 2)
        typed = sparse.csr_array((-np.ones(2 * len(columns)), places), (2 * points, len(columns)))
        return PopulationRows(
            typed, np.broadcast_to(np.concatenate(shares)[:, None], (2 * points, len(plan.data))), SHARE_PENALTY
        )

    def _describe(self) -> None:
        problem, plan = self.problem, self.plan
        experiments = plan.formula.experiments if plan.formula else ()
        shares = [each.weight @ np.isnan(column) for each in experiments for column in each.values.values()]
        lacking = float(max([*shares, *(self.weight @ self.unknown.max(2))]))
        missing = problem.outcome in problem.data.incomplete
        by_graph = hedge(problem.graph, problem.treatment, [problem.outcome]) is None
        self.identified = not missing and (by_graph or not plan.confounded or (plan.affine and bool(plan.formula)))
        self.gaps, self.testable = bool(lacking or self.unknown.any()), not plan.formula
        # An open outcome is put at one extreme for each dose, which only an equation that reads the dose can do.
        self.faithful = not self.unknown.any() or problem.treatment in plan.downstream[-1].reads.values()
        self.linear, self.replayed_units = plan.affine and not plan.formula, MEASURED_UNITS
        sampled = self.thinned or not self.exact or bool(plan.formula and not plan.formula.exact)
        self.fitted = sampled or any(
            distribution.fitted for kernel in plan.kernels for distribution in kernel.distributions
        )
        self.context_names = list(plan.context(problem.treatment).values())
        self.lacking = 0.0 if missing else lacking
        self.notes = [*plan.notes, *[overlap_note(lacking)] * (self.gaps and not missing)]
        self.relied_on = [each.smoothness(plan.data) for each in plan.kernels]
        self.contradiction = next(filter(None, (each.contradiction for each in plan.equations)), "")

    def why_unused(self, added: Restrictions) -> list[str]:
        return [next(iter(self.plan.unused), "")] * bool(added.linear.difference(self.plan.linear))

    def checked(self, solution: Solution, witness: Callable[[End], CausalModel]) -> Solution:
        """Where a later equation reads a whole fitted distribution, a witness that misses the data widens the ends."""
        problem, plan = self.problem, self.plan
        fits = solution.fits + tuple(functools.partial(held_out.of_kernel, each) for each in plan.kernels)
        solution = replace(solution, scores=None, fits=fits, lacking=self.lacking)
        sampled = [*plan.downstream[:-1], *(plan.formula.kernels if plan.formula else ())]
        if not any(isinstance(kernel.distribution, MeanAndResidual) for kernel in sampled):
            return solution
        drawn = (draw_units(witness(end), FIT_UNITS, problem.seed) for end in ENDS)
        misfit = max(distance(problem.data, each, problem.seed) for each in drawn)
        # No model of the graph can fit data that break its independences, so that misfit is not the fit's fault.
        # Covariates are drawn together, as rows, so their dependence excuses nothing.
        if misfit <= MOST_MISFIT or broken_independences(problem.graph, problem.data, problem.graph.covariate_groups):
            return solution
        return solution.widened(misfit, problem.spread)

    def mechanisms(self, hypernetwork: Part, end: End) -> list[tuple[Latent | None, Mechanism]]:
        problem, found = self.problem, list[tuple[Latent | None, Mechanism]]()
        extremes = [self.fill[(weight > 0) == (end == "upper")] for weight in problem.effect.weights]
        open_ended = dict(zip(problem.doses, extremes, strict=True)) if self.unknown.any() else {}
        for kernel in self.plan.downstream:
            if isinstance(kernel.distribution, LinearEquation):
                response = EquationResponse(kernel, kernel.distribution.remainder, self.plan.data.values)
                found.append((None, Mechanism(kernel.variable, hypernetwork, response)))
            else:
                fill = Fill(problem.treatment, open_ended, self.trusted) if kernel.variable == problem.outcome else None
                found.append(kernel_mechanism(problem, kernel, fill))
        return found

    def _masses(self, maximum: Maximum) -> Floats:
        """By context, dose and point: its share in the solution."""
        found, cells, points = np.zeros(self.known.shape), self.programme.entries.cells, math.prod(self.shape)
        for master, optimum in ((each.master, each.optimum) for each in maximum.primal):
            weight = master.fold.trained[cells.row] * cells.share
            members = sparse.csr_array((weight, (self.context[cells.row], master.piece_unit)))
            share = optimum.mass / np.bincount(optimum.unit, optimum.mass)[optimum.unit]
            for dose, point in enumerate(self.point):
                shown = sparse.csr_array((share, (optimum.unit, point[optimum.type])), (members.shape[1], points))
                found[:, dose] += (members @ shown).toarray() / len(maximum.primal)
        return found

    def errors(self, maxima: Mapping[End, Maximum], scale: float) -> list[InfluenceFunction]:
        """What the fitted equations, the stand-ins and the experiments add to the error of each end."""
        masses = np.array([self._masses(each) for each in maxima.values()])
        weighted = (masses * np.array(self.problem.effect.weights)[:, None]).reshape(2, -1).T
        found = self._of_equations(weighted) if self.plan.downstream else [InfluenceFunction()] * 2
        for side, (end, maximum) in enumerate(maxima.items()):
            if self.thinned:
                # Each stand-in is drawn from a cluster, which is about as wide as an even grid's boxes would be.
                narrowing = min(2 * len(self.rows) ** (-2 / len(self.plan.context(self.problem.treatment))), 1)
                paid = (masses[side] * self._paid()[side]).sum((1, 2)) / self.weight
                spread = self.weight @ np.square(paid - self.weight @ paid)
                found[side] += InfluenceFunction(variance=float(narrowing * spread * np.square(self.weight).sum()))
            if self.plan.formula:
                duals = np.mean([each.optimum.multipliers for each in maximum.duals], axis=0).reshape(2, -1)
                found[side] += self.plan.formula.error(functools.partial(self._charged, duals)) * (SIGNS[end] * scale)
        return found

    def _charged(self, duals: Floats, dose: int, values: Values) -> Floats:
        rows, point, share = self._shown(values)
        return -np.bincount(rows, share * duals[dose, point], len(next(iter(values.values()))))

    def _of_equations(self, masses: Floats) -> list[InfluenceFunction]:
        problem, plan = self.problem, self.plan

        def run(plan: Plan) -> ForwardRun:
            return ForwardRun(plan.downstream, *self._starts(plan), masses, problem.seed, mean_last=True).thinned()

        def payoff(branches: Branches) -> Floats:
            outcome, dose = branches.values[problem.outcome], branches.values[problem.treatment] != problem.doses[0]
            # At a dose that the query subtracts, the lower end takes the top of the range.
            fills = np.array([self.fill[:: 1 if weight > 0 else -1] for weight in problem.effect.weights])[1 * dose]
            return np.where(((branches.doubt > self.trusted) | np.isnan(outcome))[:, None], fills, outcome[:, None])

        def under(old: LinearEquation, new: LinearEquation, step: float = 0.0) -> Floats:
            values = plan.data.values
            rest = values[old.remainder] + old.moved_part(values) - new.moved_part(values) + step
            kernels = tuple(
                replace(each, distribution=new) if each.distribution is old else each for each in plan.downstream
            )
            data = replace(plan.data, values={**values, old.remainder: rest})
            return run(replace(plan, downstream=kernels, data=data)).means(payoff)

        parts = [run(plan).errors(payoff)]
        for equation in plan.equations:
            parts.append(equation.errors(functools.partial(under, equation)))
            if plan.affine:
                mean = InfluenceFunction.of_mean(plan.data, plan.data.values[equation.remainder])
                parts.append([mean * slope for slope in under(equation, equation, 1.0) - under(equation, equation)])
        return [sum(each, InfluenceFunction()) for each in zip(*parts, strict=True)]
