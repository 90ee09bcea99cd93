"""One mean under `Polynomial`: the other solvers do without it, and the critic's bound then narrows their answer."""

from __future__ import annotations

from collections.abc import Callable, Generator
from dataclasses import replace

from pyrobound.assumptions import Polynomial
from pyrobound.compiler.layout import check_shapes
from pyrobound.engines.arithmetic import is_point
from pyrobound.neural.polynomial import narrowed
from pyrobound.problem import Problem
from pyrobound.solution import Interval, Solution, Staged, Unsuitable, Work


def polynomials(problem: Problem) -> list[Polynomial]:
    """Those that bear on the query."""
    stated = [each for each in problem.assumptions if isinstance(each, Polynomial)]
    if stated:
        check_shapes(problem.graph, problem.data, problem.restrictions)
    return [each for each in stated if each.bears_on(problem)]


class WithPolynomials(Staged):
    def __init__(self, problem: Problem, engine: Callable[[Problem], Staged]) -> None:
        super().__init__()
        self.problem, self._rest = problem, engine(problem.assuming(lambda each: not isinstance(each, Polynomial)))
        self._engine = engine
        self._found: Solution | None = None

    @property
    def so_far(self) -> Interval:
        return self._rest.so_far

    def _run(self) -> Generator[str]:
        found = yield from self._rest.completed()
        for each in polynomials(self.problem):
            # Nothing narrows a point, and a linear equation is already a polynomial.
            if found.refuted or is_point(found.answer) or each.variable in self.problem.restrictions.linear:
                continue
            try:
                found = yield from narrowed(self.problem, each.variable, found, self._solve)
            except Unsuitable as reason:
                found = replace(found, unused={**found.unused, repr(each): str(reason)})
        self._found = found

    def _solve(self, problem: Problem) -> Work:
        return self._engine(problem).completed()

    def solution(self, stopped: str) -> Solution:
        return self._found or self._rest.solution(stopped).cut_short(stopped)
