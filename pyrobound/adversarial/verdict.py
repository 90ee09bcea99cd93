"""From the ends of the game to a solution: replay the witnesses, check them, and grade the answer."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import numpy as np

from pyrobound.adversarial.board import Board
from pyrobound.adversarial.checks import restore_infinities, saturated
from pyrobound.adversarial.ends import Ends
from pyrobound.adversarial.plan import Plan
from pyrobound.adversarial.sampling import GameSampling
from pyrobound.adversarial.witness import build_witness
from pyrobound.compiler.fitted import fit_bystanders
from pyrobound.compiler.model import CausalModel, draw_units, measure
from pyrobound.fitting.critic import FIT_UNITS, MOST_MISFIT, distance
from pyrobound.fitting.independence import broken_independences
from pyrobound.fitting.kernels import Kernel
from pyrobound.fitting.overlap import overlap_note
from pyrobound.fitting.regressions import MeanAndResidual
from pyrobound.graphs.identify import hedge
from pyrobound.problem import Problem
from pyrobound.rowwise.search import widest, widest_sampling
from pyrobound.solution import ENDS, End, Interval, Solution, Status, projection_note

# A witness that is the game's mixture by construction keeps the game's value, unless its replay is this many standard
# errors away. Any other must come within one.
FAITHFUL_ERRORS = 4


@dataclass(frozen=True, eq=False)
class Outcome:
    """Everything that a finished search holds."""

    problem: Problem
    plan: Plan
    board: Board
    ends: Ends

    @property
    def proven(self) -> bool:
        """Whether the critics' bound rests on no fitted law and no sampling."""
        plan, board = self.plan, self.board
        fitted = board.design.strata.fitted or any(law.fitted for kernel in plan.kernels for law in kernel.laws)
        return board.payoffs.exact and not (fitted or board.thinned) and (plan.formula is None or plan.formula.exact)

    @property
    def lacking(self) -> float:
        """The largest share of the units whose outcome the data leave open at one dose, though the graph would not."""
        board, experiments = self.board, self.plan.formula.experiments if self.plan.formula else ()
        shares = [each.weight @ np.isnan(column) for each in experiments for column in each.values.values()]
        mass = np.bincount(board.context[board.piece_unit], board.piece_weight, len(board.payoffs.unknown))
        return float(max([*shares, *(mass @ board.payoffs.unknown.max(2) / mass.sum())]))

    @property
    def gaps(self) -> bool:
        return self.lacking > 0 or bool(self.board.payoffs.unknown.any())

    @property
    def identified(self) -> bool:
        problem, plan = self.problem, self.plan
        if not (plan.frontier or plan.tail):
            return True
        by_graph = hedge(problem.graph, problem.treatment, [problem.outcome]) is None
        complete = not np.isnan(problem.data.values[problem.outcome]).any()
        return complete and (by_graph or not plan.frontier or (plan.affine and plan.formula is not None))

    def recheck(self) -> Interval:
        """What the critics prove, worked out again from their charges and the rows."""
        bound = Interval(*(self.board.effect(end, self.ends.certificates[end].bound(self.board)) for end in ENDS))
        return restore_infinities(self.problem, self.plan, self.board, bound)

    def witness(self, end: End) -> CausalModel:
        return build_witness(self.problem, self.plan, self.board, self.ends.mixtures[end], end, self._bystanders)

    @functools.cached_property
    def _bystanders(self) -> list[Kernel]:
        return fit_bystanders(self.problem, [self.problem.outcome, *self.plan.head.observed])


def judge(outcome: Outcome) -> Solution:
    problem, plan, board, ends = outcome.problem, outcome.plan, outcome.board, outcome.ends
    inner, misfit = _replay(outcome)
    answer = restore_infinities(problem, plan, board, ends.bound.hull(inner))
    notes, failed = [*plan.notes, *_notes(outcome)], not ends.converged
    widen = misfit > MOST_MISFIT and not failed and _rests_on_shape(outcome)
    outer = answer if outcome.proven else widest(problem).hull(answer)
    closed = max(inner.lower - answer.lower, answer.upper - inner.upper) <= 1e-6 * board.scale
    status: Status
    stopped = "converged"
    if failed:
        status, answer, stopped = "unconverged", outer, "the search did not settle"
        notes.append(f"The answer is the outer interval, because {stopped}.")
    elif outcome.proven:
        whole = not (board.rounded or board.design.strata.coarse) and saturated(problem, plan, board)
        status = "sharp" if closed and (whole or (outcome.identified and not outcome.gaps)) else "certified"
    else:
        status = "estimated" if outcome.identified and not outcome.gaps else "searched"
    if status == "sharp":
        inner = answer
    if misfit > MOST_MISFIT and not (failed or widen):
        notes.append(f"A witness is only roughly like the data: it misses them by {misfit:.2f} standard deviations.")
    if plan.frontier and not outcome.identified and not saturated(problem, plan, board):
        notes.append(
            "The search lets one hidden cause act on all the variables whose equations are not identified, and lets "
            "the treatment act on each of its effects directly. The witnesses do the same. The graph claims more, so "
            "its sharp bounds may be narrower."
        )
    solution = Solution(
        answer,
        inner,
        outer,
        status,
        stopped,
        outcome.witness,
        outcome.identified,
        widest_sampling(problem, answer) if failed else GameSampling(problem, plan, board, ends, answer),
        outcome.recheck if outcome.proven and not failed else functools.partial(widest, problem),
        False,
        _relied_on(outcome),
        (problem.outcome,) if status == "unconverged" else _ranges_used(outcome),
        tuple(notes),
        _refutation(outcome),
    )
    return solution.widened(misfit, problem.spread) if widen else solution


def _replay(outcome: Outcome) -> tuple[Interval, float]:
    """The effect in each witness, through `poutine.do`, and the worse witness's distance from the data."""
    problem, plan, board, ends = outcome.problem, outcome.plan, outcome.board, outcome.ends
    alike = not plan.frontier and not outcome.gaps
    faithful = not plan.frontier or (outcome.proven and not (board.rounded or ends.unmatched))
    values, misfits = [], []
    for end, claimed in list(zip(ENDS, ends.attained, strict=True))[: 1 if alike else 2]:
        model = build_witness(problem, plan, board, ends.mixtures[end], end)
        found, error = measure(model, problem.encoded, problem.seed)
        error *= FAITHFUL_ERRORS if faithful else 1
        values.append(claimed if abs(found - claimed) <= error + 1e-9 * board.scale else found)
        misfits.append(distance(problem.data, draw_units(model, FIT_UNITS, problem.seed), problem.seed))
    return Interval(min(values), max(values)), max(misfits)


def _rests_on_shape(outcome: Outcome) -> bool:
    """Whether a later step reads a whole fitted law. The bias of a fitted mean is allowed for in its own error."""
    problem, plan = outcome.problem, outcome.plan
    sampled = [*plan.tail[:-1], *(plan.formula.kernels if plan.formula else ())]
    # No model of the graph can fit data that break its independences, so that misfit is not the search's fault.
    fitted = any(isinstance(kernel.law, MeanAndResidual) for kernel in sampled)
    return fitted and not broken_independences(problem.graph, problem.data)


def _notes(outcome: Outcome) -> list[str]:
    problem, ends, notes = outcome.problem, outcome.ends, []
    missing = problem.data.weight @ np.isnan(problem.data.values[problem.outcome])
    if missing:
        notes.append(
            f"{problem.outcome} is missing in {missing:.1%} of the data, and may be anywhere in its range there."
        )
    elif outcome.gaps:
        notes.append(overlap_note(outcome.lacking))
    if ends.unmatched:
        notes.append(projection_note(ends.unmatched, ends.contradicted))
    return notes


def _relied_on(outcome: Outcome) -> tuple[str, ...]:
    return tuple(dict.fromkeys(filter(None, (each.smoothness(outcome.plan.data) for each in outcome.plan.kernels))))


def _ranges_used(outcome: Outcome) -> tuple[str, ...]:
    free = not (outcome.board.always_seen(0) and outcome.board.always_seen(1))
    names = [*(outcome.plan.frontier if free else ()), *([outcome.problem.outcome] if outcome.gaps else ())]
    return tuple(dict.fromkeys(names))


def _refutation(outcome: Outcome) -> str:
    if not outcome.ends.contradicted:
        return next(filter(None, (equation.contradiction for equation in outcome.plan.equations)), "")
    instruments, problem = outcome.board.design.strata.instruments, outcome.problem
    given = f", given {', '.join(instruments.controls)}" if instruments.controls else ""
    return (
        f"the instrument {', '.join(instruments.moving)}: it cannot both be unconfounded with "
        f"{', '.join(outcome.plan.frontier)} and act only through {problem.treatment}{given}. Add the missing edge"
    )
