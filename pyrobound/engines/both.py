"""An average causal effect under the default engine: the exact one, the adversarial one, or both."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Generator
from dataclasses import replace

from pyrobound.adversarial.ends import NOISY_GROUP
from pyrobound.adversarial.search import Search
from pyrobound.engines.overlap import all_prove, intersect, tightest
from pyrobound.estimated import chain
from pyrobound.exact.branching import GAP, QUICK
from pyrobound.exact.reduction import Reduction
from pyrobound.exact.search import ExactSearch
from pyrobound.nuisance.means import ROWS_PER_CELL, SMALL_TABLE
from pyrobound.problem import Problem
from pyrobound.solution import Interval, Solution, Staged, Unsuitable, Work


def both(problem: Problem) -> Staged:
    """The exact engine where the data fill its tables, and the adversarial one where they do not."""
    if problem.restrictions.linear:
        return Search(problem)
    try:
        search = ExactSearch(problem, QUICK)
    except Unsuitable:
        return Estimated(problem)
    return Both(search) if well_filled(search.reduction) else Estimated(problem)


class Estimated(Search):
    """An effect that the data identify needs no search, unless they leave gaps that its witnesses do not span."""

    def _search(self) -> Work:
        with contextlib.suppress(Unsuitable):
            found = yield from chain.solve(self.problem)
            if found.inner == found.answer or found.inner.lower < found.inner.upper or not found.ranges_used:
                return found
        return (yield from super()._search())


class Both(Staged):
    """The exact engine, and then the adversarial one if the ends are not yet sharp."""

    def __init__(self, first: ExactSearch) -> None:
        super().__init__()
        self._exact, self._search = first, Search(first.problem)

    @property
    def so_far(self) -> Interval:
        return self._exact.so_far

    @property
    def attained(self) -> Interval | None:
        return self._exact.attained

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
        both = intersect([exact.outer, searched.outer])

        def cut_back(solution: Solution) -> Solution:
            outer, recheck = both.hull(solution.inner), functools.partial(all_prove, [exact, searched])
            cut = replace(solution, answer=outer, outer=outer, sampling=tightest([exact, searched]))
            return replace(cut, recheck=recheck, solver_trusted=exact.solver_trusted)

        slack = GAP * (exact.outer.upper - exact.outer.lower)
        # Witnesses with merged causes can lie beyond the other engine's certificate. Those that do not are kept.
        if (
            not self._exact.faithful
            and both.holds(searched.inner, slack)
            and (searched.status == "sharp" or not both.holds(exact.inner, slack))
        ):
            return cut_back(searched)
        return cut_back(exact)


def well_filled(reduction: Reduction) -> bool:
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
