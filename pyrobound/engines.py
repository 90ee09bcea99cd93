"""The engines by name, and the default that chooses between them."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Generator
from dataclasses import replace
from typing import Literal, Protocol

from pyrobound.adversarial.ends import NOISY_GROUP
from pyrobound.adversarial.paper import PaperSearch
from pyrobound.adversarial.search import Search
from pyrobound.exact.branching import GAP, QUICK, THOROUGH, Effort
from pyrobound.exact.reduction import Reduction
from pyrobound.exact.search import ExactSearch
from pyrobound.exact.tables import Unsuitable
from pyrobound.fitting.laws import ROWS_PER_CELL, SMALL_TABLE
from pyrobound.problem import Problem
from pyrobound.solution import Interval, Progress, Solution, Staged

Engine = Literal["auto", "exact", "adversarial", "paper"]


class Steps(Protocol):
    def step(self) -> Progress: ...

    def solution(self, stopped: str) -> Solution: ...


def exact(problem: Problem, effort: Effort = THOROUGH) -> ExactSearch:
    try:
        return ExactSearch(problem, effort)
    except Unsuitable as reason:
        fix = "Use engine='auto'" if problem.contrast else "Only an average causal effect can be bounded without it"
        raise Unsuitable(f"The exact engine cannot bound {problem.query}: {reason}. {fix}.") from None


def auto(problem: Problem) -> Steps:
    """The exact engine where the data fill its tables, and the adversarial one where they do not."""
    if problem.contrast is None:
        return exact(problem, QUICK)
    try:
        search = ExactSearch(problem, QUICK)
    except Unsuitable:
        return Search(problem)
    return Both(search) if _well_filled(search.reduction) else Search(problem)


ENGINES: dict[Engine, Callable[[Problem], Steps]] = {
    "auto": auto,
    "exact": exact,
    "adversarial": Search,
    "paper": PaperSearch,
}


class Both(Staged):
    """The exact engine, and then the adversarial one if the ends are not yet sharp."""

    def __init__(self, first: ExactSearch) -> None:
        super().__init__()
        self._exact, self._search = first, Search(first.problem)

    @property
    def so_far(self) -> Interval:
        return self._exact.so_far

    def _run(self) -> Generator[str]:
        yield from self._exact.stages()
        solution = self._exact.solution("")
        if solution.status != "sharp" and not solution.refuted:
            yield from self._search.stages()

    def solution(self, stopped: str) -> Solution:
        if not self._exact.has_witnesses:
            return self._search.solution(stopped)
        exact = self._exact.solution(stopped)
        if not self._search.done:
            return exact
        searched = self._search.solution(stopped)
        if searched.refuted or searched.answer != searched.outer:
            return exact
        both = _overlap(exact.outer, searched.outer)

        def cut_back(solution: Solution) -> Solution:
            outer, recheck = both.hull(solution.inner), functools.partial(_recheck_both, exact, searched)
            return replace(solution, answer=outer, outer=outer, recheck=recheck, solver_trusted=exact.solver_trusted)

        slack = GAP * (exact.outer.upper - exact.outer.lower)
        # Witnesses with merged causes can lie beyond the other engine's certificate. Those that do not are kept.
        if (
            not self._exact.faithful
            and both.holds(searched.inner, slack)
            and (searched.status == "sharp" or not both.holds(exact.inner, slack))
        ):
            return cut_back(searched)
        return cut_back(exact)


def _overlap(first: Interval, second: Interval) -> Interval:
    return Interval(max(first.lower, second.lower), min(first.upper, second.upper))


def _recheck_both(*solutions: Solution) -> Interval:
    return _overlap(*(each.recheck() if each.recheck else each.outer for each in solutions))


def _well_filled(reduction: Reduction) -> bool:
    """Thin tables have constraints that are mostly noise, and empty cells that regressions need not have."""
    tables, size = reduction.tables, reduction.tables.data.size
    for district in [*reduction.known[0], *reduction.unknown]:
        inputs, room = tables.graph.parents(*district) - district, max(SMALL_TABLE, size / ROWS_PER_CELL)
        *earlier, last = (len(tables.domains[name]) for name in reduction.members(district | inputs))
        if math.prod(earlier) > room:
            return False
        if len(district) > 1 and district in reduction.unknown and inputs:
            rows = tables.shares(inputs).values * size
            if math.prod(earlier) * last > room or ((rows > 0).sum() > 2 and rows[rows > 0].min() < NOISY_GROUP):
                return False
    return True
