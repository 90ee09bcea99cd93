"""Intersection bounds (Chernozhukov, Lee and Rosen, 2013): several solvers' valid bounds on one query, as one.

    lower = max over solvers k of lower_k,        upper = min over solvers k of upper_k

Each bound has the witness of the solver that gave it.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from pyrobound.assumptions import Assumption
from pyrobound.compiler.calibration import Calibrated
from pyrobound.data import Data
from pyrobound.inference.joining import Tightest, Widest
from pyrobound.inference.noise import Sampling
from pyrobound.problem import Problem
from pyrobound.solution import ENDS, EVERYTHING, SIGNS, End, Interval, Solution, Status, conditional_ends, witness_from

# From the strongest claim to the weakest.
STATUSES: list[Status] = ["sharp", "certified", "estimated", "searched", "unconverged"]
# An end must be tighter by this share of the query's spread to displace one that uses more.
TIE = 2e-5
# Two answers whose ends cross by no more than this many rough standard errors are taken to touch.
TOUCHING_ERRORS = 12


@dataclass(frozen=True, eq=False)
class Found:
    """An answer, and the relaxation of the problem that it is for."""

    relaxation: Problem
    solution: Solution

    def ignored(self, problem: Problem) -> list[Assumption]:
        """The assumptions that bear on the query, and that the relaxation does without."""
        dropped = (
            each
            for each in problem.assumptions
            if each not in self.relaxation.assumptions or repr(each) in self.solution.unused
        )
        return [each for each in dropped if each.bears_on(problem)]

    def rows(self, problem: Problem, end: End) -> Data | None:
        """Those that a witness reproduces, if they are not the problem's."""
        return self.solution.rows.get(end) or (
            self.relaxation.data if self.relaxation.samples != problem.samples else None
        )

    def partial(self, problem: Problem) -> bool:
        return (
            bool(self.ignored(problem))
            or self.relaxation.graph != problem.graph
            or self.relaxation.samples != problem.samples
        )


def _rank(solution: Solution) -> int:
    """An answer that rests on the graph says more than one that only happens to be as narrow."""
    return ["sharp", "estimated", "searched", "certified", "unconverged"].index(solution.status)


def weakest(*solutions: Solution, point: bool) -> Status:
    status = max((each.status for each in solutions), key=STATUSES.index)
    return "searched" if status == "estimated" and not point else status


def intersect(intervals: Sequence[Interval]) -> Interval:
    return Interval(max(each.lower for each in intervals), min(each.upper for each in intervals))


def all_prove(solutions: Sequence[Solution]) -> Interval:
    return intersect([each.proves() for each in solutions]).hull()


def tightest(solutions: Sequence[Solution]) -> Sampling:
    return solutions[0].sampling if len(solutions) == 1 else Tightest([(at.answer, at.sampling) for at in solutions])


def _within(found: Found, proven: Sequence[Interval], touching: float) -> Found:
    """An estimate that noise has taken just past a proven bound is put back on it."""
    solution, (lower, upper) = found.solution, intersect([EVERYTHING, *proven])
    value = min(max(solution.answer.lower, lower), upper)
    if solution.status != "estimated" or lower > upper or not 0 < abs(value - solution.answer.lower) <= touching:
        return found
    point = Interval(value, value)
    witness = Calibrated(solution.witness, found.relaxation.encoded, point, found.relaxation.seed)
    return replace(found, solution=replace(solution, answer=point, inner=point, witness=witness))


def intersection_bounds(problem: Problem, found: Sequence[Found]) -> Solution:
    if refuted := [each for each in found if each.solution.refuted]:
        found = refuted[:1]
    spread = problem.spread
    touching = TOUCHING_ERRORS * spread / math.sqrt(min(each.data.size for each in problem.samples))
    found = [_within(each, [at.solution.answer for at in found if at.solution.proven], touching) for each in found]

    def tied(end: End) -> list[Found]:
        reach = [SIGNS[end] * getattr(each.solution.answer, end) for each in found]
        best = [each for each, far in zip(found, reach, strict=True) if far <= min(reach) + TIE * spread]
        return sorted(best, key=lambda each: (len(each.ignored(problem)), each.partial(problem), _rank(each.solution)))

    ranked = {end: tied(end) for end in ENDS}
    chosen = {end: ranked[end][0] for end in ENDS}
    scored = (next(filter(None, (each.solution.conditional for each in ranked[end])), None) for end in ENDS)
    lower, upper = (chosen[end].solution for end in ENDS)
    answer, used = Interval(lower.answer.lower, upper.answer.upper), list(dict.fromkeys(chosen.values()))
    notes = [note for each in used for note in each.solution.notes]
    # A point's own interval is only widened by setting far looser bounds beside it, unless shapes made those.
    near = used if lower.identified and lower is upper and not problem.restrictions.slopes else found
    sampling = tightest([each.solution for each in near])
    if answer.lower > answer.upper + touching:
        notes.append(
            f"Some of the assumptions or studies give {lower.answer}, and others give {upper.answer}. They "
            "disagree, so the result spans both."
        )
        sampling = Widest([lower.sampling, upper.sampling])
        answer, chosen = lower.answer.hull(upper.answer), {"lower": chosen["upper"], "upper": chosen["lower"]}
    elif obeying := _obeying(problem, found, used, answer):
        chosen, used = dict.fromkeys(ENDS, obeying), [obeying]
    if answer.lower > answer.upper + TIE * spread:
        notes.append(
            f"Some of the assumptions or studies give a lower bound of {answer.lower:.4g}, and others an upper bound "
            f"of {answer.upper:.4g}. They cross, because of sampling error or a conflict, so the result spans them."
        )
    inner = Interval(*(getattr(chosen[end].solution.inner, end) for end in ENDS))
    sides = ENDS if inner.lower <= inner.upper else ENDS[::-1]
    answer, source = answer.hull(inner), dict(zip(ENDS, sides, strict=True))
    point = answer.upper - answer.lower <= TIE * spread
    status = weakest(lower, upper, point=point)
    # A solver has its own tolerance for its own witnesses, and another's must reach the ends.
    borrowed = any(each.solution is not lower and each.solution is not upper for each in used)
    unattained = borrowed and not inner.holds(answer, TIE * spread)
    if status == "sharp" and not point and (unattained or any(each.partial(problem) for each in used)):
        status = "certified"
    outer = intersect([each.solution.outer for each in found]).hull(answer)
    return replace(
        max(lower, upper, key=lambda each: STATUSES.index(each.status)),
        answer=answer,
        inner=inner.hull(),
        outer=answer if outer.holds(answer) and answer.holds(outer, TIE * spread) else outer,
        status=status,
        witness=functools.partial(witness_from, {end: (chosen[at].solution, at) for end, at in source.items()}),
        identified=any(each.solution.identified for each in found),
        sampling=sampling,
        recheck=functools.partial(all_prove, [each.solution for each in found]),
        solver_trusted=any(each.solution.solver_trusted for each in found),
        relied_on=tuple(dict.fromkeys([*lower.relied_on, *upper.relied_on])),
        ranges_used=tuple(dict.fromkeys([*lower.ranges_used, *upper.ranges_used])),
        fits=tuple(dict.fromkeys([*lower.fits, *upper.fits])),
        lacking=max(lower.lacking, upper.lacking),
        notes=tuple(dict.fromkeys([*notes, *_left_out(problem, used, point)])),
        rows={end: rows for end in ENDS if (rows := chosen[source[end]].rows(problem, source[end]))},
        scores=None,
        conditional=conditional_ends(*scored),
        mixtures=None,
    )


def _obeying(problem: Problem, found: Sequence[Found], used: Sequence[Found], answer: Interval) -> Found | None:
    """If an end does without something: the answer that uses it all, with witnesses that lie within this one."""
    # A fitted answer's witnesses have the graph's equations in them, and so fit the data better than any mixture.
    lacking = any(
        at.ignored(problem) or (at.solution.status == "certified" and not at.solution.exhaustive) for at in used
    )
    for each in found[::-1] if lacking else ():
        mixtures = each.solution.mixtures
        if mixtures and not each.partial(problem):
            inner = Interval(*np.clip(answer.hull(), *mixtures.attained).tolist())
            if answer.hull().holds(inner):
                return replace(
                    each, solution=replace(each.solution, inner=inner, witness=functools.partial(mixtures, inner))
                )
    return None


def _left_out(problem: Problem, used: Sequence[Found], point: bool) -> list[str]:
    notes = []
    for end, each in zip(ENDS, used, strict=False):
        subject = f"The {end} bound and its witness do" if len(used) > 1 else "The bounds and their witnesses do"
        hidden = sorted(set(problem.graph.observed) - set(each.relaxation.graph.observed))
        parts = [*map(repr, each.ignored(problem)), *(f"the column {name}" for name in hidden)]
        parts += ["the other studies"] * (len(each.relaxation.samples) < len(problem.samples))
        note = f"{subject} not use {', '.join(parts)}. The sharp bounds may be narrower."
        # Nothing could narrow a point, and a formula such as the compliers' may have used the assumption already.
        notes += [f"The witnesses need not agree with {', '.join(parts)}." if point else note] * bool(parts)
    return notes
