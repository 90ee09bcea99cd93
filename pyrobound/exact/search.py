"""The exact engine's stages: reduce, solve with each c-component's causes merged, then with them kept apart."""

from __future__ import annotations

import functools
from collections.abc import Generator, Mapping

import numpy as np

from pyrobound.compiler.model import CausalModel
from pyrobound.exact.branching import GAP, QUICK, THOROUGH, Effort
from pyrobound.exact.noise import contradicts, redrawn_errors, within_noise
from pyrobound.exact.polynomial import Match, Points, System
from pyrobound.exact.reduction import District, Reduction
from pyrobound.exact.solving import ROUNDED, SIGNS, Solver
from pyrobound.exact.systems import geared_system, listed, merged_system, tied_matches, widest_reduction
from pyrobound.exact.witness import Solved, build_witness
from pyrobound.problem import Problem
from pyrobound.solution import ENDS, End, Interval, Solution, Staged, projection_note


class ExactSearch(Staged):
    """Raises `Unsuitable` at once if the problem is not discrete, or is too large."""

    def __init__(self, problem: Problem, effort: Effort = THOROUGH) -> None:
        super().__init__()
        self.problem, self._effort, self._refuted = problem, effort, ""
        self.reduction, system = widest_reduction(problem)
        self._tied, self._notes = tied_matches(self.reduction, problem.treatments), list(self.reduction.notes)
        # The solver sees each payoff less its least value, so that the outcome's origin costs it no digits.
        spread = float(sum(term.payoff.values.max() for term in self.reduction.terms))
        self._start = Interval(0.0, spread) if system.blocks else Interval(*system.query.at({}).repeat(2))
        self._merged = self._solver = Solver(system, self._start, spread or 1.0, effort)

    @property
    def so_far(self) -> Interval:
        return _reported(self.reduction, self._solver.outer, self._solver.scale, self.reduction.margin)

    @property
    def faithful(self) -> bool:
        """Whether the unknown districts have the hidden causes that the graph gives them, and not merged ones."""
        return all(
            len(fit.gearing.gears) + 1 >= len(self.reduction.causes(key))
            for key, fit in self._solver.system.fits.items()
        )

    @property
    def has_witnesses(self) -> bool:
        return bool(self._solver.points)

    def _run(self) -> Generator[str]:
        merged, noise = self._merged, functools.partial(redrawn_errors, self.reduction, seed=self.problem.seed)
        yield from merged.fit()
        for district, misfit in merged.allowances.items():
            tests = len(merged.allowances)
            if misfit > ROUNDED and contradicts(misfit, merged.fit_prices[district], noise(district), tests):
                self._refuted = self._constraint(district)
        yield from merged.improve()
        yield from merged.branch()
        if self.faithful or self._refuted or not (system := geared_system(self.reduction, self._effort.apart)):
            return
        # Merging causes only adds models, so its bound still holds.
        geared = Solver(system, merged.outer, merged.scale, self._effort)
        yield from geared.fit()
        for district, misfit in geared.allowances.items():
            if misfit > GAP and not within_noise(misfit, system.fits[district], noise(district)):
                self._notes.append(
                    f"No model was found that fits the data with the causes of {listed(district)} apart."
                )
                return
        yield from geared.improve()
        self._solver = geared
        yield from geared.branch()

    def solution(self, stopped: str) -> Solution:
        # Witnesses need laws that fit, so that much is done whatever the time.
        for _ in () if self.has_witnesses else self._solver.fit():
            pass
        problem, solver, reduction = self.problem, self._solver, self.reduction
        inner = _reported(reduction, solver.inner, solver.scale).hull()
        outer = self.so_far.hull(inner)
        gap, width = np.abs(np.subtract(outer, inner)).max() / solver.scale, (outer.upper - outer.lower) / solver.scale
        closed = gap <= 2 * GAP
        sharp = closed and (width <= GAP or (self.faithful and reduction.whole and solver.nearest))
        affected = problem.graph.descendants(*problem.treatments) - problem.treatments
        return Solution(
            answer=outer,
            inner=outer if gap <= ROUNDED else inner,
            outer=outer,
            status="sharp" if sharp else "certified",
            stopped=stopped if not self.done else "converged" if closed else "the solver's budget was spent",
            witness=functools.partial(_witness, problem, reduction, solver.system, dict(solver.points), self._tied),
            identified=reduction.identified,
            recheck=functools.partial(_recheck, reduction, (self._merged, solver), self._start),
            solver_trusted=len(solver.system.blocks) > 1,
            ranges_used=tuple(name for key in reduction.unknown for name in reduction.members(key & affected)),
            notes=(*self._notes, *self._remarks(sharp)),
            refuted=self._refuted,
        )

    def _remarks(self, sharp: bool) -> Generator[str]:
        solver, reduction = self._solver, self.reduction
        if not (sharp or self.faithful):
            yield "Each c-component was given one hidden cause, in the witnesses too. The sharp bounds may be narrower."
        if not (sharp or reduction.whole):
            yield "Some variables that share a hidden cause with the query's were not used. They might narrow this."
        if reduction.identified and reduction.unknown:
            yield "The intervention leads to cells that hold no data. Nothing is extrapolated to them."
        misfits = [fit for key, fit in solver.system.fits.items() if solver.allowances[key] > GAP]
        if misfits:
            moved = sum(fit.share @ fit.gaps(solver.points["lower"]) / 2 for fit in misfits)
            yield projection_note(moved, bool(self._refuted))

    def _constraint(self, district: District) -> str:
        inputs = self.reduction.tables.graph.parents(*district) - district
        if not inputs:
            return f"the graph's constraints on {listed(district)}. Add the missing edge"
        return (
            f"the instrument{'s' * (len(inputs) > 1)} {listed(inputs)}: no hidden cause of {listed(district)} "
            f"that is independent of {listed(inputs)} fits the data by these edges. Add the missing edge"
        )


def _reported(reduction: Reduction, found: Interval, scale: float, margin: float = 0.0) -> Interval:
    """The solver's interval in the query's own units, clear of rounding dust and of a negative zero."""
    origin = sum(term.origin for term in reduction.terms)
    ends = (found.lower + origin, found.upper + origin + margin)
    return Interval(*(scale * round(float(end) / scale, 13) + 0.0 for end in ends))


def _witness(
    problem: Problem,
    reduction: Reduction,
    system: System,
    points: Mapping[End, Points],
    tied: Mapping[District, list[Match]],
    end: End,
) -> CausalModel:
    """Only when a witness is asked for are identified districts given response types."""
    rest = Solver(merged_system(reduction, tied), Interval(0, 0), 1.0, QUICK)
    for _ in rest.fit():
        pass
    solved = []
    for each, found in ((system, points[end]), (rest.system, rest.points[end])):
        for fit in each.fits.values():
            hub, laws = fit.gearing.hub, dict(fit.laws)
            # Each view of a gear shows its whole law.
            laws |= {name: found[name].entries[: len(laws[name])] for name in fit.gearing.unseen}
            solved.append(Solved(fit.gearing, each.blocks[hub].shape, found[hub], laws))
    return build_witness(problem, reduction, solved)


def _recheck(reduction: Reduction, solvers: tuple[Solver, ...], start: Interval) -> Interval:
    """The interval that the linear programmes' prices prove, worked out afresh against every response type."""
    proven = {
        end: SIGNS[end] * solver.scale * solver.bound_from(end, prices)
        for solver in solvers
        for end, prices in solver.prices.items()
    }
    ends = Interval(*(proven.get(end, value) for end, value in zip(ENDS, start, strict=True)))
    return _reported(reduction, ends, solvers[0].scale, reduction.margin)
