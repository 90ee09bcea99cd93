"""The programme's stages: reduce, build, solve each end, replay the witnesses, and grade the answer."""

from __future__ import annotations

import functools
import math
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from pyrobound.assumptions import Assumption, Compared, Linear, Range, Sensitivity, Sloped
from pyrobound.compiler.fitted import fit_bystanders, kernel_mechanism
from pyrobound.compiler.model import CausalModel, draw_units, measure
from pyrobound.data import Floats
from pyrobound.fitting.critic import FIT_UNITS, MOST_MISFIT, distance
from pyrobound.fitting.independence import broken_independences
from pyrobound.fitting.kernels import Kernel, smoothness
from pyrobound.fitting.overlap import overlap_note
from pyrobound.fitting.regressions import MeanAndResidual
from pyrobound.graphs.identify import hedge
from pyrobound.problem import Problem
from pyrobound.programme.building import Programme, build
from pyrobound.programme.constraints import chain_order
from pyrobound.programme.downstream import Downstream
from pyrobound.programme.payoffs import ExpressionPayoff, Payoff, Terms
from pyrobound.programme.plan import make_plan
from pyrobound.programme.reduction import (
    by_level,
    potential_outcomes,
    reduce,
    saturated,
    with_stand_ins,
    without_controls,
)
from pyrobound.programme.scores import FIT_SLACK, Maximum, Objective, contradicted
from pyrobound.programme.types import bends
from pyrobound.programme.witness import head
from pyrobound.query import variables
from pyrobound.rowwise.search import row_units, widest
from pyrobound.solution import ENDS, SIGNS, End, Interval, Solution, Unsuitable, Work, grade, projection_note
from pyrobound.uncertainty.errors import Error
from pyrobound.uncertainty.noise import OUTWARD, Around

T = TypeVar("T")

# The units on which a witness is replayed. It keeps the programme's value unless the two differ by so many errors.
REPLAYED_UNITS, REPLAY_ERRORS = 2**14, 1.0
# In spreads of the payoff, a gap or a share of the mass below this is the solver's rounding.
ROUNDED = 1e-6


def solve(problem: Problem, pooled: bool = False) -> Work:
    """Any mean, under shapes, comparisons and a limit on hidden confounding. It uses every instrument in the graph.

    With `pooled` it does without the controls, if they need fits and the instruments are valid without them.
    """
    _require_one_sample(problem)
    expressions = [by_level(problem, each) for each in (problem.expression, *problem.limits)]
    outcomes, units = potential_outcomes(problem.graph, expressions), row_units(problem)
    named = {
        name for each in expressions for at in variables(each, nested=True) for name in (at.name, *dict(at.settings))
    }
    reduction = reduce(problem, with_stand_ins(problem, problem.graph.ancestors(*named), outcomes), outcomes)
    if pooled:
        reduction = without_controls(problem, reduction)
    if not (reduction.constrained or problem.limits):
        raise Unsuitable("")
    yield "grouping the rows"
    query, *limits = (Terms.of(each, outcomes, units) for each in expressions)
    form = repr(
        (pooled, reduction.outcomes, [*query.parts], [bends(problem, at, expressions) for at in reduction.responses])
    )
    key = (problem.data, problem.graph, repr(problem.restrictions), form)
    if key not in problem.programmes:
        problem.programmes[key] = build(problem, reduction, units, query, limits, expressions)
    programme = problem.programmes[key]
    return (yield from _solve(problem, programme, ExpressionPayoff(query, programme.types, units)))


def solve_downstream(problem: Problem) -> Work:
    """A mean or a difference of means, of which the data identify some of the equations."""
    _require_one_sample(problem)
    if not (problem.contrast and problem.plain):
        raise Unsuitable("")
    plan = yield from make_plan(problem)
    if not (plan.downstream or plan.formula):
        raise Unsuitable("")
    yield "tabulating the outcome"
    payoff = Downstream(problem, plan, row_units(problem))
    return (yield from _solve(problem, payoff.programme, payoff))


def _require_one_sample(problem: Problem) -> None:
    restrictions = problem.restrictions
    if len(problem.samples) > 1 or problem.samples[0].randomized or restrictions.selected or restrictions.error_rates:
        raise Unsuitable("")


def _staged(stage: str, steps: Generator[None, None, T]) -> Generator[str, None, T]:
    try:
        while True:
            yield stage
            next(steps)
    except StopIteration as finished:
        return finished.value


def _solve(problem: Problem, programme: Programme, payoff: Payoff) -> Work:
    parts, maxima = [programme.centred(payoff, side) for side in range(2)], {}
    scale = float(max(np.ptp(typed) for typed, _ in parts)) or problem.spread
    for end, (typed, observed) in zip(ENDS, parts, strict=True):
        objective = Objective(programme, SIGNS[end] * typed / scale, SIGNS[end] * observed / scale, end, problem.seed)
        maxima[end] = yield from _staged(f"searching for the {end} end", objective.solve())
    solved = Solved(problem, programme, payoff, maxima, scale)
    if "refuted" not in programme.found:
        tested = solved.broken > (FIT_SLACK if programme.strata.fitted else ROUNDED) and not (
            solved.downstream and solved.downstream.plan.formula
        )
        programme.found["refuted"] = tested and (
            yield from _staged("testing the constraints", contradicted(programme, problem.seed))
        )
    yield "checking the witnesses"
    return solved.solution()


@dataclass(frozen=True, eq=False)
class Solved:
    problem: Problem
    programme: Programme
    payoff: Payoff
    maxima: Mapping[End, Maximum]
    scale: float

    @property
    def downstream(self) -> Downstream | None:
        return self.payoff if isinstance(self.payoff, Downstream) else None

    @property
    def broken(self) -> float:
        return max(each.broken for each in self.maxima.values())

    def _interval(self, values: list[float]) -> Interval:
        """In the query's units. Rounding clears the solver's dust, and adding zero clears a negative zero."""
        return Interval(*(SIGNS[end] * self.scale * round(at, 13) + 0.0 for end, at in zip(ENDS, values, strict=True)))

    def _unbounded(self, found: Interval) -> Interval:
        """An end is infinite if its solution gives any mass to the stand-in for an infinite payoff."""
        ends = list(found)
        for side, (end, maximum) in enumerate(self.maxima.items()):
            for master, optimum in ((each.master, each.optimum) for each in maximum.primal):
                paid = self.payoff(master.rows_of(optimum.unit), optimum.type, finite=False)[side]
                if not (SIGNS[end] * paid < math.inf).all():
                    ends[side] = SIGNS[end] * math.inf
        return Interval(*ends)

    def recheck(self) -> Interval:
        return self._unbounded(self._interval([each.rechecked() for each in self.maxima.values()]))

    def witness(self, end: End, whole: bool = True, mixed: Sequence[float] = (0.0, 0.0)) -> CausalModel:
        """With `whole`, it also has the variables that the query cannot see."""
        problem, side = self.problem, ENDS.index(end)
        solved = [*self.maxima[end].primal, *self.maxima[ENDS[1 - side]].primal]
        dealer, latents, mechanisms = head(problem, self.programme, solved, mixed[side])
        more, later = self.downstream.mechanisms(dealer, end) if self.downstream else ([], [])
        for kernel in self._bystanders if whole else ():
            latent, mechanism = kernel_mechanism(problem, kernel)
            more.append(latent)
            later.append(mechanism)
        return CausalModel(problem.data.columns, [*latents, *more], [*mechanisms, *later], problem.settings)

    @functools.cached_property
    def _bystanders(self) -> list[Kernel]:
        return fit_bystanders(self.problem, [*self.problem.outcomes, *self.programme.reduction.graph.observed])

    def _inner(self, faithful: bool) -> Interval:
        """The value in each witness, through `poutine.do`, unless it is the programme's by construction."""
        values = list(self._interval([each.attained for each in self.maxima.values()]))
        for side, end in enumerate(ENDS * (not faithful)):
            found, error = measure(
                self.witness(end, False),
                self.problem.encoded,
                self.problem.seed,
                REPLAYED_UNITS * (4 if self.downstream else 1),
            )
            values[side] = (
                values[side] if abs(found - values[side]) <= REPLAY_ERRORS * error + 1e-9 * self.scale else found
            )
        return Interval(*values).hull()

    def _errors(self) -> list[Error]:
        problem, reduction = self.problem, self.programme.reduction
        assigned = [
            *reduction.instruments.moving,
            *([reduction.treatment] if reduction.gamma and reduction.treatment else []),
        ]
        randomised = problem.graph.separated(assigned, reduction.instruments.controls)
        found = [each.error(randomised) * (SIGNS[end] * self.scale) for end, each in self.maxima.items()]
        more = self.downstream.errors(dict(self.maxima), self.scale) if self.downstream else [Error()] * 2
        return [first + second for first, second in zip(found, more, strict=True)]

    def _uses(self, assumption: Assumption) -> bool:
        programme, reduction = self.programme, self.programme.reduction
        if isinstance(assumption, Sensitivity):
            return reduction.gamma is not None and assumption.variable == reduction.treatment
        if isinstance(assumption, Linear):
            return bool(self.downstream) and assumption.variable in self.downstream.plan.linear  # type: ignore[union-attr]
        if not isinstance(assumption, Sloped):
            return isinstance(assumption, Range | Compared)
        if assumption.variable == reduction.treatment and assumption.parent in reduction.instruments.moving:
            order = chain_order(programme.data, reduction, programme.strata.folds[0].level, assumption.parent)
            one_way = assumption.parent in dict(reduction.no_defiers) and 0 in assumption.slopes
            return (one_way and order is not None) or assumption.parent in reduction.treatments
        return assumption.variable in reduction.graph.observed

    def _reason(self, assumption: Assumption) -> str:
        if isinstance(assumption, Linear) and self.downstream and self.downstream.plan.unused:
            return self.downstream.plan.unused[0]
        return (
            "the query must set that variable alone, and its parents must be complete and come before any intervention"
        )

    def _scores(self, value: float | None) -> Floats:
        return OUTWARD * self.scale * [each.by_row(worst=value is not None) for each in self.maxima.values()]

    def solution(self) -> Solution:
        problem, programme, downstream = self.problem, self.programme, self.downstream
        reduction, strata, plan = programme.reduction, programme.strata, downstream and downstream.plan
        fitted = strata.fitted or bool(downstream and downstream.fitted)
        exact = not any(
            each.merged or not (each.fold.comparable & each.fold.limited).all() for each in programme.primal
        )
        exact &= not strata.merged
        exact &= programme.types.exact or not (
            reduction.constrained
            or any(at.edges for at in programme.types.grids.values())
            or (plan and (plan.formula or not plan.affine))
        )
        broken = self.broken * (self.broken > ROUNDED)
        inner = self._inner(faithful=not reduction.outcomes or (exact and not fitted and not broken))
        bounds = self._interval([each.bound for each in self.maxima.values()])
        bounds, mixed = Interval(*np.clip(bounds, *problem.span(problem.expression))), [0.0, 0.0]
        if not (strata.whole or downstream) and inner.lower < inner.upper:
            # Noise in a table can take its solution past the held-out bound. A mix with the other end's is as valid.
            reached = np.clip(bounds.hull(), *inner)
            inner, mixed = Interval(*reached.tolist()), (np.abs(reached - inner) / np.ptp(inner)).tolist()
        answer = self._unbounded(bounds.hull(inner))
        gaps = bool(downstream and (downstream.lacking or downstream.unknown.any()))
        identified = self._identified()
        allowed = saturated(problem, reduction, plan.context(problem.treatment).values() if plan else ())
        closed = inner.holds(answer, ROUNDED * self.scale)
        status = grade(fitted, identified and not gaps, closed and ((exact and allowed) or (identified and not gaps)))
        refuted = programme.found["refuted"]
        notes = [*(plan.notes if plan else ()), *self._notes(gaps)]
        notes += [projection_note(broken / 2, refuted)] * bool((broken and not programme.cross_fitted) or refuted)
        notes += [LOOSE] * (not allowed and not identified)
        controls = reduction.instruments.controls * strata.fitted
        assigned = reduction.instruments.moving or (reduction.treatment or "",)
        relied_on = [
            smoothness(problem.data, assigned[0], controls),
            *(at.smoothness(programme.data) for at in (plan.kernels if plan else ())),
        ]
        free = reduction.responses * (
            reduction.gamma is None or bool(problem.data.incomplete) or not all(at.limited.all() for at in strata.folds)
        )
        solution = Solution(
            answer=answer,
            inner=answer if status == "sharp" else inner,
            outer=widest(problem).hull(answer) if fitted else answer,
            status=status,
            stopped="converged",
            witness=functools.partial(self.witness, mixed=mixed),
            identified=identified,
            sampling=Around(answer, self._errors),
            recheck=functools.partial(widest, problem) if fitted else self.recheck,
            relied_on=tuple(dict.fromkeys(filter(None, relied_on))),
            ranges_used=tuple(dict.fromkeys([*free * (not identified), *problem.outcomes * gaps])),
            notes=tuple(notes),
            refuted=self._refutation()
            if refuted
            else next(filter(None, (at.contradiction for at in (plan.equations if plan else ()))), ""),
            unused={repr(each): self._reason(each) for each in problem.assumptions if not self._uses(each)},
            scores=None if downstream else self._scores,
            exhaustive=allowed,
        )
        return self._checked(solution) if plan else solution

    def _identified(self) -> bool:
        if not self.downstream:
            return False
        problem, plan = self.problem, self.downstream.plan
        by_graph = hedge(problem.graph, problem.treatment, [problem.outcome]) is None
        point = by_graph or not plan.confounded or (plan.affine and plan.formula is not None)
        return point and problem.outcome not in problem.data.incomplete

    def _notes(self, gaps: bool) -> list[str]:
        data = self.problem.data
        missing = {name: data.weight @ np.isnan(data.values[name]) for name in self.problem.outcomes}
        notes = [
            f"{name} is missing in {share:.1%} of the data, and may be anywhere in its range there."
            for name, share in missing.items()
            if share
        ]
        return notes or ([overlap_note(self.downstream.lacking)] if gaps and self.downstream else [])

    def _checked(self, solution: Solution) -> Solution:
        """Where a later equation reads a whole fitted distribution, a witness that misses the data widens the ends."""
        assert self.downstream
        problem, plan = self.problem, self.downstream.plan
        sampled = [*plan.downstream[:-1], *(plan.formula.kernels if plan.formula else ())]
        if not any(isinstance(kernel.law, MeanAndResidual) for kernel in sampled):
            return solution
        drawn = (draw_units(self.witness(end, False), FIT_UNITS, problem.seed) for end in ENDS)
        misfit = max(distance(problem.data, each, problem.seed) for each in drawn)
        # No model of the graph can fit data that break its independences, so that misfit is not the fit's fault.
        if misfit <= MOST_MISFIT or broken_independences(problem.graph, problem.data):
            return solution
        return solution.widened(misfit, problem.spread)

    def _refutation(self) -> str:
        reduction = self.programme.reduction
        moving, controls = reduction.instruments.moving, reduction.instruments.controls
        claims = [repr(each) for each in self.problem.assumptions if self._uses(each) and not isinstance(each, Range)]
        given, responses = f", given {', '.join(controls)}" * bool(controls), ", ".join(reduction.responses)
        if claims:
            unconfounded = f", with {', '.join(moving)} unconfounded{given}" * bool(moving)
            return f"{' and '.join(claims)}{unconfounded}. Relax one of these"
        return (
            f"the instrument {', '.join(moving)}: it cannot both be unconfounded with {responses} and act only through "
            f"{reduction.treatment}{given}. Add the missing edge"
        )


LOOSE = (
    "The programme lets one hidden cause act on all the variables whose equations are not identified, and lets the "
    "treatment act on each of its effects directly. The witnesses do the same. The graph claims more, so its sharp "
    "bounds may be narrower."
)
