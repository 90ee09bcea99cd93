"""Parallel trends, as two comparisons on the programme (Rambachan and Roth, 2023).

With T for being treated, Y' for the last earlier period, and Δ(0) for the step of untreated units with like covariates,

    | E[(Y(0) - Y') T] - E[Δ(0) T] |  <=  slack E[T]  +  relative max_k | E[(Δ_k - Δ_k(0)) T] |

where k runs over the earlier steps. Each mean of a step is one more query, which adjustment identifies. The confidence
interval is the union of those for each earlier step and sign, so it needs no grid.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np

from pyrobound.assumptions import Compared, ParallelTrends, Range
from pyrobound.engines.arithmetic import is_point
from pyrobound.graphs.mixed import Graph, unused_name
from pyrobound.inference.margins import Margins
from pyrobound.inference.noise import OUTWARD, Draws, Noise
from pyrobound.manski.outer import widest
from pyrobound.problem import Problem
from pyrobound.query import Expression, Mean, Var
from pyrobound.solution import EVERYTHING, Interval, Solution, Staged, Unsuitable, Work, finish, grade

# The limits are moved by this share of the outcome's spread, to find how each end moves with them.
NUDGE = 1e-4
# The trends are refuted only if they fail at every value in the steps' confidence intervals at this level.
REFUTING_LEVEL = 0.999

Engine = Callable[[Problem], Staged]


def covariates(problem: Problem, trends: ParallelTrends) -> tuple[str, ...]:
    """The variable's parents that neither the treatment nor an earlier period causes."""
    graph = problem.graph
    return problem.data.ordered(graph.parents(trends.variable) - graph.descendants(trends.treatment, *trends.before))


@dataclass(frozen=True, eq=False)
class TrendSteps:
    """The mean of the last step's Δ(0) T, and the earlier ones' gaps. Each step is measured from its mean."""

    treated: Expression
    change: Expression  # Y(0) - Y', from that mean
    last: Solution
    earlier: Sequence[Solution]

    @classmethod
    def of(cls, problem: Problem, trends: ParallelTrends, engine: Engine) -> Generator[str, None, TrendSteps]:
        data, name, restrictions = problem.data, trends.treatment, problem.restrictions
        if not problem.one_sample:
            raise Unsuitable("it needs one observed sample, with no selection or errors in its records")
        untreated, treated = data.columns[name].points.tolist()
        periods, given, found, centre = [*trends.before, trends.variable], covariates(problem, trends), [], 0.0
        for earlier, later in itertools.pairwise(periods[-2 * (not trends.relative) :]):
            values, step = (
                data.values[later] - data.values[earlier],
                Var(unused_name(f"{later} - {earlier}", data.columns)),
            )
            if np.isnan(values).all():
                raise Unsuitable(f"no row has both {earlier} and {later}")
            centre, like = float(np.nanmean(values)), step.do({name: untreated})
            if (
                key := ("step", name, earlier, later, given, problem.fitting, repr(restrictions.ranges))
            ) not in data.fits:
                graph = Graph(edges=[*itertools.product(given, (name, step.name)), (name, step.name)])
                rows = problem.on(data.with_column(step.name, values - centre, "continuous"), graph)
                # A missing step may be all that the two periods' ranges allow.
                low, high = problem.span(Var(later) - Var(earlier) - centre)
                ranges = (Range(step.name, low, high),) if np.isnan(values).any() and low < high else ()
                rows = replace(rows, assumptions=ranges, programmes={})
                asked = (like if later == trends.variable else step.do({name: treated}) - like) * (Var(name) == treated)
                data.fits[key] = yield from engine(rows.asking(asked)).completed()
            found.append(data.fits[key])
        change = Var(trends.variable).do({name: untreated}) - Var(periods[-2]) - centre
        return cls(Var(name) == treated, change, found[-1], found[:-1])

    def limits(self, relative: float, get: Callable[[Solution], Sequence[float]]) -> Interval:
        """On the mean of `change` among the treated, times their share."""
        reach = relative * max((abs(end) for each in self.earlier for end in get(each)), default=0.0)
        return Interval(get(self.last)[0] - reach, get(self.last)[1] + reach)


@dataclass(frozen=True, eq=False)
class InTrends:
    """Delta method: each end moves with the limit that binds it, at a slope that solving again gives."""

    solution: Solution
    steps: TrendSteps
    relative: float
    moved: Callable[[float], Work]  # the answer with both limits moved up by so much
    nudge: float

    def __call__(self, noise: Noise) -> Draws:
        slopes = finish(self.moved(self.nudge)).answer.moved_from(self.solution.answer) / self.nudge
        own, alone, steps = OUTWARD * noise(self.solution.sampling), replace(noise, added=Noise.added), self.steps
        # How far each limit may lie outward of its estimate, if each earlier step and sign is the largest.
        limits = np.nan_to_num(steps.limits(self.relative, _answer), posinf=0, neginf=0)
        last = OUTWARD * (alone(steps.last.sampling) - limits[:, None])
        gaps = [row for each in steps.earlier for row in OUTWARD * alone(each.sampling)] or [np.zeros(noise.count)]
        for side, slope in enumerate(slopes * OUTWARD[:, 0]):
            if slope:
                cases = np.array([own[side] + abs(slope) * (last[int(slope > 0)] + self.relative * at) for at in gaps])
                order = cases[np.median(cases, axis=1).argmax()].argsort().argsort()
                own[side] = np.sort(cases).max(0)[order] if noise.cautious else cases.max(0)
        return OUTWARD * own


def _answer(solution: Solution) -> Interval:
    return solution.answer


class WithTrends(Staged):
    """One mean, under the first of the problem's parallel trends. `engine` takes the rest."""

    def __init__(self, engine: Engine, problem: Problem) -> None:
        super().__init__()
        self.trends, self._engine = problem.restrictions.trends[0], engine
        self.problem, self._rest = problem, problem.assuming(lambda each: each is not self.trends)
        self._found: Solution | None = None

    @property
    def so_far(self) -> Interval:
        return self._found.outer if self._found else EVERYTHING

    def _run(self) -> Generator[str]:
        try:
            bears = self.trends.bears_on(self.problem)
            self._found = yield from self._bound() if bears else self._engine(self._rest).completed()
        except Unsuitable as reason:
            found = yield from self._engine(self._rest).completed()
            self._found = replace(found, unused={**found.unused, repr(self.trends): str(reason)})

    def _bound(self) -> Work:
        problem, trends = self.problem, self.trends
        steps = yield from TrendSteps.of(problem, trends, self._engine)
        limits, parts = steps.limits(trends.relative, _answer), [steps.last, *steps.earlier]
        found = yield from (within := UnderComparisons(self._engine, self._rest, trends, steps, limits))(0.0)
        if found.refuted:
            limits = steps.limits(trends.relative, self._confidence)
            found = yield from (within := replace(within, limits=limits))(0.0)
        nudge = NUDGE * problem.data.columns[trends.variable].spread
        found = replace(
            found,
            sampling=InTrends(found, steps, trends.relative, within, nudge),
            relied_on=tuple(dict.fromkeys(each for part in (found, *parts) for each in part.relied_on)),
            fits=tuple(dict.fromkeys(each for part in (found, *parts) for each in part.fits)),
            lacking=max(part.lacking for part in (found, *parts)),
            notes=tuple(
                dict.fromkeys([*found.notes, *(each for part in parts if part.ranges_used for each in part.notes)])
            ),
        )
        if all(each.proven for each in parts):
            return found
        status = grade(fitted=True, identified=is_point(found.answer), attained=True)
        return replace(found, status=status, outer=widest(self._rest).hull(found.answer), recheck=None)

    def _confidence(self, solution: Solution) -> Sequence[float]:
        return Margins.of(solution.answer, solution.sampling, self.problem.seed).interval(REFUTING_LEVEL, "set")

    def solution(self, stopped: str) -> Solution:
        return self._found or self._engine(self._rest).solution(stopped).cut_short(stopped)


@dataclass(frozen=True, eq=False)
class UnderComparisons:
    """Solves the problem under the two comparisons."""

    engine: Engine
    problem: Problem
    trends: ParallelTrends
    steps: TrendSteps
    limits: Interval

    def __call__(self, shift: float) -> Work:
        excesses = tuple(
            Mean((sign * self.steps.change - self.trends.slack) * self.steps.treated - sign * (limit + shift))
            for sign, limit in zip((-1, 1), self.limits, strict=True)
            if np.isfinite(limit)
        )
        compared = Compared(cast(Any, self.trends), excesses)
        return self.engine(replace(self.problem, assumptions=(*self.problem.assumptions, compared))).completed()
