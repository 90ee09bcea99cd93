"""The exact engine's stages: reduce, solve with each c-component's causes merged, then with them kept apart."""

from __future__ import annotations

import functools
from collections.abc import Generator, Mapping

import numpy as np

from pyrobound.assumptions import About
from pyrobound.compiler.model import CausalModel
from pyrobound.exact.branching import GAP, QUICK, THOROUGH, Effort
from pyrobound.exact.building import ConstraintSets
from pyrobound.exact.constraints import FIRM, limit_constraint_set
from pyrobound.exact.noise import contradicts, redrawn_errors, within_noise
from pyrobound.exact.polynomial import Points, System
from pyrobound.exact.reduction import TableReduction
from pyrobound.exact.samples import District
from pyrobound.exact.sampling import ExactSampling
from pyrobound.exact.solving import ROUNDED, Solver
from pyrobound.exact.systems import (
    fitting_system,
    limits_on,
    listed,
    separated_system,
    tied_constraint_sets,
    widest_reduction,
)
from pyrobound.exact.tables import Array, contract
from pyrobound.exact.witness import SolvedBlock, build_witness
from pyrobound.exact.worlds import Bins
from pyrobound.problem import Problem
from pyrobound.relaxations import kinds
from pyrobound.solution import (
    ENDS,
    SIGNS,
    Contradiction,
    End,
    Interval,
    Solution,
    Staged,
    finish,
    grade,
    projection_note,
)

_NO_BINS = Bins()


class ExactSearch(Staged):
    """Raises `Unsuitable` at once if the problem is not discrete, or is too large."""

    def __init__(self, problem: Problem, effort: Effort = THOROUGH, bins: Bins = _NO_BINS) -> None:
        super().__init__()
        self.problem, self._effort, self._refuted, forced = problem, effort, "", frozenset[str]()
        while True:
            self.reduction, system = widest_reduction(problem, bins, forced)
            self._tied = tied_constraint_sets(self.reduction, problem.treatments)
            if not (broken := _broken(self.reduction, self._tied)):
                break
            forced |= broken
        self._notes = list(self.reduction.notes)
        # The solver sees each payoff less its least value, so that the outcome's origin costs it no digits.
        spread = float(sum(term.payoff.values.max() for term in self.reduction.asked))
        fixed = not any(part.entries for part in system.query.parts)
        self._start = Interval(*system.query.at({}).repeat(2)) if fixed else Interval(0.0, spread)
        self._merged = self._solver = Solver(system, self._start, spread or 1.0, effort, _origin(self.reduction))

    @property
    def so_far(self) -> Interval:
        return _reported(self.reduction, self._solver.outer, self._solver.scale, self.reduction.margin)

    @property
    def attained(self) -> Interval | None:
        return _reported(self.reduction, self._solver.inner, self._solver.scale) if self.has_witnesses else None

    @property
    def faithful(self) -> bool:
        """Whether the unknown districts have the hidden causes that the graph gives them, and not merged ones."""
        latent_splits = (
            latent_split for fit in self._solver.system.fits.values() for latent_split in fit.latent_splits
        )
        return all(
            len(each.latents) + 1 >= len(self.reduction.causes(frozenset(each.parents))) for each in latent_splits
        )

    @property
    def system(self) -> System:
        return self._merged.system

    @property
    def has_witnesses(self) -> bool:
        return bool(self._solver.points)

    def _run(self) -> Generator[str]:
        merged = self._merged
        yield from merged.fit()
        for group in merged.system.fits:
            if merged.allowances[group] > ROUNDED and self._contradicted(group):
                self._refuted = self._constraint(group)
        yield from merged.improve()
        yield from merged.branch()
        if self.faithful or self._refuted or not (system := separated_system(self.reduction, self._effort.apart)):
            return
        # Merging causes only adds models, so its bound still holds.
        separated = Solver(system, merged.outer, merged.scale, self._effort, _origin(self.reduction))
        yield from separated.fit()
        for district, misfit in separated.allowances.items():
            fit = system.fits[district]
            if misfit > GAP and not within_noise(misfit, fit, redrawn_errors(fit, self.problem.seed)):
                self._notes.append(
                    f"No model was found that fits the data with the confounders of {listed(district)} kept separate."
                )
                return
        yield from separated.improve()
        self._solver = separated
        yield from separated.branch()

    def _contradicted(self, group: District) -> bool:
        """Whether a group's misfit is more than noise. If the comparisons alone cause it, that is an error."""
        merged, reduction = self._merged, self.reduction
        fit, misfit = merged.system.fits[group], merged.allowances[group]
        errors = redrawn_errors(fit, self.problem.seed)
        if len(fit.blocks) > 1:
            least = merged.least_misfits[group]
            return least > GAP * fit.weight.max() and not within_noise(least, fit, errors)
        limits = limits_on(reduction, group)
        if limits and _fitted(reduction, {(group,): limits}).allowances[group] > ROUNDED * fit.weight.max():
            raise Contradiction
        return contradicts(misfit, merged.fit_duals[group], errors, len(merged.allowances))

    def solution(self, stopped: str) -> Solution:
        # Witnesses need distributions that fit, so that much is done whatever the time.
        if not self.has_witnesses:
            finish(self._solver.fit())
        problem, solver, reduction = self.problem, self._solver, self.reduction
        inner = _reported(reduction, solver.inner, solver.scale).hull()
        outer = self.so_far.hull(inner)
        gap, width = np.abs(np.subtract(outer, inner)).max() / solver.scale, (outer.upper - outer.lower) / solver.scale
        closed = gap <= 2 * GAP
        attainable = self.faithful and reduction.whole and solver.witnessed
        sharp = gap <= 2 * solver.tolerance and (width <= solver.tolerance or attainable)
        affected = problem.graph.descendants(*problem.treatments) - problem.treatments
        known = (array for each in reduction.known for arrays in each.values() for array in arrays)
        gapped = any(np.isnan(array.values).any() for array in known)
        return Solution(
            answer=outer,
            inner=outer if gap <= solver.tolerance / 100 else inner,
            outer=outer,
            status=grade(fitted=False, identified=reduction.identified, attained=sharp),
            stopped=stopped if not self.done else "converged" if closed else "the solver's budget was spent",
            witness=functools.partial(_witness, problem, reduction, solver.system, dict(solver.points), self._tied),
            identified=reduction.identified,
            sampling=ExactSampling(solver.system, dict(solver.points), outer, solver.scale, gapped, problem.seed),
            recheck=functools.partial(_recheck, reduction, (self._merged, solver), self._start),
            solver_trusted=len(solver.system.blocks) > 1,
            ranges_used=tuple(name for key in reduction.unknown for name in reduction.members(key & affected)),
            notes=(*self._notes, *self._remarks(sharp)),
            refuted=self._refuted,
        )

    def _remarks(self, sharp: bool) -> Generator[str]:
        solver, reduction = self._solver, self.reduction
        if not (sharp or self.faithful):
            yield (
                "The unmeasured confounders of each c-component were merged into one, in the witnesses too. The sharp "
                "bounds may be narrower."
            )
        if not (sharp or reduction.whole):
            yield "Some variables that share a hidden cause with the query's were not used. They might narrow this."
        if reduction.identified and solver.outer.upper - solver.outer.lower > 2 * GAP * solver.scale:
            yield "The intervention leads to cells that hold no data. Nothing is extrapolated to them."
        misfits = [fit for key, fit in solver.system.fits.items() if solver.allowances[key] > GAP]
        moved = sum((fit.share * (fit.share != FIRM)) @ np.abs(fit.gaps(solver.points["lower"])) / 2 for fit in misfits)
        if moved > GAP / 10 and not solver.nearest:
            yield (
                f"No model was found that fits exactly, so the bounds allow {moved:.2%} of the probability mass to be "
                "moved."
            )
        elif moved > GAP / 10:
            yield projection_note(moved, bool(self._refuted), self._claims(frozenset().union(*solver.system.fits)))

    def _claims(self, members: District) -> list[str]:
        """What is asked of these variables beyond the graph."""
        found = [
            repr(each)
            for each in self.problem.assumptions
            if kinds(each) != {"ranges"} and (not isinstance(each, About) or each.variable in members)
        ]
        return found + ["one population for all the studies"] * (len(self.problem.samples) > 1)

    def _constraint(self, district: District) -> str:
        inputs = self.reduction.tables.graph.parents(*district) - district
        if claims := self._claims(district):
            return f"{' and '.join(claims)}, with the graph's edges into {listed(district)}. Relax one of these"
        if not inputs:
            return f"the graph's constraints on {listed(district)}. Add the missing edge"
        return (
            f"the instrument{'s' * (len(inputs) > 1)} {listed(inputs)}: no hidden cause of {listed(district)} "
            f"that is independent of {listed(inputs)} fits the data by these edges. Add the missing edge"
        )


def _fitted(reduction: TableReduction, constraint_sets: ConstraintSets) -> Solver:
    solver = Solver(fitting_system(reduction, constraint_sets), Interval(0, 0), 1.0, QUICK)
    finish(solver.fit())
    return solver


def _broken(reduction: TableReduction, tied: ConstraintSets) -> frozenset[str]:
    """The variables whose identified factors break an assumption, and so need a programme that can move them."""
    sloped, found = {variable for variable, _ in reduction.restrictions.slopes}, frozenset[str]()
    if shaped := {group: constraint_sets for group, constraint_sets in tied.items() if group[0] & sloped}:
        found = found.union(*(key for key, gap in _fitted(reduction, shaped).allowances.items() if gap > ROUNDED))
    for row in set(reduction.rows) - {0}:
        if not any(key & reduction.touched(row) for key in reduction.unknown):
            limit, value = limit_constraint_set(reduction, row), 0.0
            for copies, arrays in limit.products:
                sizes = {copy.axis: reduction.sizes[copy.variable] for copy in copies}
                value += float(contract([Array(at.axes, np.nan_to_num(at.values)) for at in arrays], (), sizes))
            if value > limit.target[0] + ROUNDED:
                if not reduction.touched(row):
                    raise Contradiction
                found |= reduction.touched(row)
    return found


def _origin(reduction: TableReduction) -> float:
    return sum(term.origin for term in reduction.asked)


def _reported(reduction: TableReduction, found: Interval, scale: float, margin: float = 0.0) -> Interval:
    """The solver's interval in the query's own units, clear of rounding dust and of a negative zero."""
    origin = _origin(reduction)
    ends = (found.lower + origin, found.upper + origin + margin)
    return Interval(*(scale * round(float(end) / scale, 13) + 0.0 for end in ends))


def _witness(
    problem: Problem,
    reduction: TableReduction,
    system: System,
    points: Mapping[End, Points],
    tied: ConstraintSets,
    end: End,
) -> CausalModel:
    """Only when a witness is asked for are identified districts given response types."""
    rest, solved = _fitted(reduction, tied), []
    for each, found in ((system, points[end]), (rest.system, rest.points[end])):
        for fit in each.fits.values():
            for latent_split in fit.latent_splits:
                # Each view of a finite-support latent shows its whole distribution.
                distributions = {
                    **fit.distributions,
                    **{name: found[name].entries[: len(fit.distributions[name])] for name in latent_split.unseen},
                }
                solved.append(
                    SolvedBlock(
                        latent_split, each.blocks[latent_split.hub].shape, found[latent_split.hub], distributions
                    )
                )
    return build_witness(problem, reduction, solved)


def _recheck(reduction: TableReduction, solvers: tuple[Solver, ...], start: Interval) -> Interval:
    """The interval that the linear programmes' duals prove, worked out afresh against every response type."""
    proven = {
        end: SIGNS[end] * solver.scale * solver.bound_from(end, duals)
        for solver in solvers
        for end, duals in solver.duals.items()
    }
    ends = Interval(*(proven.get(end, value) for end, value in zip(ENDS, start, strict=True)))
    return _reported(reduction, ends, solvers[0].scale, reduction.margin)
