"""The adversarial engine's stages, one step at a time."""

from __future__ import annotations

import math
from collections.abc import Generator
from dataclasses import replace
from functools import cached_property

from pyrobound.adversarial.board import Board, make_board
from pyrobound.adversarial.design import make_design, usable_instruments
from pyrobound.adversarial.ends import play
from pyrobound.adversarial.game import TOLERANCE, Game
from pyrobound.adversarial.plan import Plan, make_plan, plain_plan
from pyrobound.adversarial.verdict import Outcome, judge
from pyrobound.data import stream
from pyrobound.graphs.instruments import Instruments
from pyrobound.problem import Problem
from pyrobound.rowwise.search import widest
from pyrobound.solution import ENDS, End, Interval, Solution, Staged, Work, finish


class Search(Staged):
    def __init__(self, problem: Problem) -> None:
        super().__init__()
        self.problem = problem
        self._solution: Solution | None = None
        self._playing: tuple[Board, dict[End, Game]] | None = None

    @property
    def so_far(self) -> Interval:
        return self._solution.outer if self._solution else self._widest

    @property
    def attained(self) -> Interval | None:
        if self._playing is None:
            return None
        board, games = self._playing
        # A mixture attains nothing while it leaves rows unmatched that more types could match.
        fit = {end: at for end, at in games.items() if at.played and (at.converged or at.unmatched.max() < TOLERANCE)}
        return Interval(
            *(board.effect(at, float(board.stratum_weight @ fit[at].value)) if at in fit else math.nan for at in ENDS)
        )

    @cached_property
    def _widest(self) -> Interval:
        return widest(self.problem)

    def solution(self, stopped: str) -> Solution:
        """`stopped` says why the work ended. An unfinished search gives bounds that need no fit and no instrument."""
        if self._solution is not None:
            return self._solution
        found = finish(self._solve(plain_plan(self.problem), Instruments()))
        note = "The search was cut short. The bounds and the witnesses use the outcome's range, and not the graph."
        return replace(found, status="unconverged", stopped=stopped, notes=(note,))

    def _run(self) -> Generator[str]:
        self._solution = yield from self._search()

    def _search(self) -> Work:
        yield "reducing the graph"
        plan = yield from make_plan(self.problem)
        solution = yield from self._solve(plan, usable_instruments(self.problem, plan))
        if not plan.equations or solution.identified or solution.refuted:
            return solution
        # Linear equations take the place of fitted laws and of the outcome's range, which may have said more.
        plan = yield from make_plan(self.problem, use_linear=False)
        without = yield from self._solve(plan, usable_instruments(self.problem, plan))
        if without.answer.holds(solution.answer):
            return solution
        return replace(without, notes=(*without.notes, "Linear was not used, because it did not narrow both ends."))

    def _solve(self, plan: Plan, instruments: Instruments) -> Work:
        yield "grouping the rows"
        # A row in both halves would be grouped by regressions that had seen it, and its noise would narrow the ends.
        plan = replace(plan, data=plan.data.parted) if instruments.moving else plan
        design = make_design(self.problem, plan, instruments)
        if design.strata.learnt:
            plan = replace(plan, data=plan.data.halved(stream(self.problem.seed, "halves of groups")))
        yield "tabulating the outcome"
        board = make_board(self.problem, plan, design)
        self._playing = board, {}
        ends = yield from play(*self._playing)
        yield "checking the witnesses"
        return judge(Outcome(self.problem, plan, board, ends))
