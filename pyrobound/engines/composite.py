"""Conditions, ratios and sums of them, taken apart into the single means that an engine bounds."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Generator
from dataclasses import replace
from typing import Any

from pyrobound.assumptions import Compared
from pyrobound.engines import quantiles
from pyrobound.engines.arithmetic import combine, is_point
from pyrobound.engines.conditions import Restated, restate
from pyrobound.engines.events import as_outcome
from pyrobound.engines.fractions import ZERO, never, payoffs, ratio
from pyrobound.engines.intersection import STATUSES
from pyrobound.engines.shares import InLimits, InQuery, Share, shares_in
from pyrobound.engines.windows import near_points
from pyrobound.estimated import trimming
from pyrobound.estimated.rare import with_rare_values
from pyrobound.inference.joining import Added
from pyrobound.problem import Problem
from pyrobound.query import Apply, Combined, Expression, Mean, Query
from pyrobound.query.means import OPERATIONS
from pyrobound.query.quantiles import Quantile, has_quantile, with_means_for_quantiles
from pyrobound.solution import (
    ENDS,
    EVERYTHING,
    Contradiction,
    Interval,
    Solution,
    Staged,
    Status,
    Unsuitable,
    Unused,
    Work,
    finish,
)


class Composite(Staged):
    """`engine` starts the search for one mean. With `restating`, conditions are first restated where that helps."""

    def __init__(
        self, problem: Problem, engine: Callable[[Problem], Staged], restating: Callable[[Problem], bool]
    ) -> None:
        super().__init__()
        self.problem, self._engine, self._restating = problem, engine, restating
        self._solution: Solution | None = None
        self._stopped = ""

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_stages": None}  # a ratio's sampling runs further trials, and is pickled with them

    @property
    def so_far(self) -> Interval:
        return self._solution.outer if self._solution else EVERYTHING

    def _run(self) -> Generator[str]:
        try:
            self._solution = yield from self._whole(self.problem)
        except Contradiction:
            members = list(self.problem.assumptions)
            for member in self.problem.assumptions:
                rest = [each for each in members if each is not member]
                if (yield from self._contradictory(self.problem.assuming(rest.__contains__))):
                    members = rest
            named = " and ".join(map(repr, members))
            raise Contradiction(
                f"No model of the graph and these data can satisfy {named}. Relax or drop one."
            ) from None

    def _contradictory(self, problem: Problem) -> Generator[str, None, bool]:
        try:
            yield from self._whole(problem)
        except ValueError as error:
            return isinstance(error, Contradiction)
        return False

    def solution(self, stopped: str) -> Solution:
        if self._solution:
            return self._solution
        # Each mean's engine has a valid answer before its first step.
        self._stopped = stopped
        try:
            found = finish(self._whole(self.problem.assuming(lambda each: not isinstance(each, Compared))))
        finally:
            self._stopped = ""
        return found.cut_short(stopped)

    def _whole(self, problem: Problem) -> Work:
        bare, assumptions = problem.assuming(lambda each: not isinstance(each, Compared)), []
        for each in problem.assumptions:
            if isinstance(each, Compared):
                limits = []
                for excess in each.excesses:
                    limits.append((yield from self._limit(replace(bare, encoded=excess), each)))
                each = replace(each, excesses=tuple(limits))
            assumptions.append(each)
        problem = replace(problem, assumptions=tuple(assumptions))
        found = yield from self._limited(problem)
        return replace(found, sampling=InLimits(found, problem, self._limited)) if shares_in(*problem.limits) else found

    def _limited(self, problem: Problem) -> Work:
        return self._restated(near_points(problem), self._event)

    def _event(self, problem: Problem) -> Work:
        if (restated := as_outcome(problem)) and self._restating(problem):
            return with_rare_values(problem, (yield from self._restated(restated, self._query)))
        return (yield from self._query(problem))

    def _limit(self, problem: Problem, comparison: Compared) -> Generator[str, None, Mean]:
        """A single mean with the sign of the problem's query."""
        if has_quantile(problem.encoded):
            raise Unused(
                f"{comparison!r} cannot be used, because a quantile can be compared only with a number. Compare it "
                "with one, or compare probabilities such as P(y.do(x=1) <= 3)."
            )
        query = problem.encoded if isinstance(problem.encoded, Mean) else (yield from self._folded(problem))
        top, bottom = _fraction(query, comparison)
        if isinstance(query, Combined) and bottom is not None:
            least, most = (yield from self._mean(problem, bottom)).outer
            if least < 0 < most:
                raise ValueError(f"The denominator in {comparison!r} can have either sign. Multiply it out.")
            top = top if most > 0 else -top
        return Mean(top if isinstance(top, Expression) else top + 0 * bottom)

    def _mean(self, problem: Problem, expression: Expression) -> Work:
        search = self._engine(problem.asking(expression))
        if not self._stopped:
            yield from search.stages()
        found = search.solution(self._stopped)
        return replace(found, sampling=InQuery(found, expression, problem.seed)) if shares_in(expression) else found

    def _restated(self, restated: Restated, solve: Callable[[Problem], Work]) -> Work:
        problem, found = restated.problem, (yield from solve(restated.problem))
        if restated.smoothed:
            status: Status = "estimated" if is_point(found.answer) else "searched"
            outer = payoffs(problem).hull(found.outer)
            found = replace(found, status=max(status, found.status, key=STATUSES.index), outer=outer, recheck=None)
        if restated.written:
            found = replace(found, sampling=Added(found.sampling, functools.partial(restated.written, found.answer)))
        rows = {} if problem.data is self.problem.data else dict.fromkeys(ENDS, problem.data)
        asked = problem.encoded if found.restated is None else found.restated
        return replace(found, notes=(*restated.notes, *found.notes), rows={**rows, **found.rows}, restated=asked)

    def _query(self, problem: Problem) -> Work:
        query = problem.encoded
        if isinstance(query, Mean):
            if query.given is not None and self._restating(problem):
                if not self._stopped:
                    with contextlib.suppress(Unsuitable):
                        return (yield from trimming.solve(problem))
                return (yield from self._restated(restate(problem), self._parts))
            return (yield from self._parts(problem))
        if isinstance(query, Quantile):
            return (yield from quantiles.solve(problem, self._query, self._event))
        if not (has_quantile(query) or self._restating(problem)):
            problem = replace(problem, encoded=(yield from self._folded(problem)))
        return (yield from self._parts(problem))

    def _parts(self, problem: Problem) -> Work:
        query = problem.encoded
        if isinstance(query, Mean):
            if query.given is None:
                return (yield from self._mean(problem, query.expression))
            return (yield from ratio(problem, self._mean, query.numerator, query.given, not self._stopped))
        assert isinstance(query, Combined)
        left, right = query.left, query.right
        alike = isinstance(left, Mean) and isinstance(right, Mean) and repr(left.given) == repr(right.given)
        if query.symbol == "/" and alike and (left.given is None or not self._restating(problem)):
            return (yield from ratio(problem, self._mean, left.numerator, right.numerator, not self._stopped))
        two_quantiles = has_quantile(left) and has_quantile(right)
        means, both = with_means_for_quantiles(query) if two_quantiles else None, None
        sides: list[Any] = []
        for side in (left, right):
            if not isinstance(side, Query):
                sides.append(side)
                continue
            if isinstance(side, Quantile) and isinstance(means, Mean):
                # The whole query is replayed, in the witnesses of the means.
                found = yield from quantiles.solve(replace(problem, encoded=side), self._query, self._event, False)
            else:
                found = yield from self._query(replace(problem, encoded=side))
            sides.append((side, found))
        if not two_quantiles:
            return combine(problem, query.symbol, *sides)
        if isinstance(means, Mean) and not all(is_point(found.answer) for _, found in sides):
            both = yield from self._query(replace(problem, encoded=means).in_trials())
        return quantiles.paired(problem, query.symbol, sides, both)

    def _folded(self, problem: Problem) -> Generator[str, None, Query]:
        """The query, with each condition whose probability the data fix written as a number, if it has several."""
        events, probabilities = {repr(mean.given): mean.given for mean in problem.encoded.means()}, {}
        if len(events) < 2:
            return problem.encoded
        for key, event in events.items():
            if event is not None and (found := (yield from self._mean(problem, event))).outer.upper <= ZERO:
                raise never(problem)
            if event is not None and is_point(found.outer):
                probabilities[key] = Share(key, found)

        def fold(mean: Mean) -> Mean:
            if (probability := probabilities.get(repr(mean.given))) is None:
                return mean
            # Measured from its least value, so that the noise in the probability does not grow with the origin.
            origin = least if math.isfinite(least := problem.span(mean.expression).lower) else 0.0
            scaled = Apply("*", (mean.expression - origin) * mean.given if origin else mean.numerator, probability)
            return Mean(scaled + origin if origin else scaled)

        return problem.encoded.with_means(fold)


def _fraction(query: Query | float, comparison: Compared) -> tuple[Any, Any]:
    """The query as one mean over another. A number, or a mean with no condition, is over nothing."""
    if isinstance(query, Mean):
        return query.numerator, query.given
    if not isinstance(query, Combined):
        return query, None
    (top, bottom), (other, under) = _fraction(query.left, comparison), _fraction(query.right, comparison)
    if query.symbol == "*":
        return top * other, bottom
    if repr(bottom) == repr(under):
        return (top, other) if query.symbol == "/" else (OPERATIONS[query.symbol](top, other), bottom)
    if query.symbol != "/" and not isinstance(query.right, Query):
        return OPERATIONS[query.symbol](top, other * bottom), bottom
    raise ValueError(
        f"The assumption {comparison!r} has several conditions or denominators that the data do not identify. Multiply "
        "it out, or compare under one condition."
    )
