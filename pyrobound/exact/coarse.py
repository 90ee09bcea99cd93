"""Continuous problems on the exact engine, by steps that can only widen the bounds.

An outcome gets the programme's grid: knots, to which it is rounded at random, or bins, each of which pays its least and
then its most. An instrument is binned. Other continuous variables are hidden.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Generator, Sequence
from dataclasses import replace

import numpy as np

from pyrobound.assumptions import restrictions_of
from pyrobound.data import Data, quantiles
from pyrobound.exact.branching import Effort
from pyrobound.exact.sampling import ExactSampling
from pyrobound.exact.search import ExactSearch
from pyrobound.exact.worlds import Bins
from pyrobound.fitting.partition import bin_means, round_at_random
from pyrobound.inference.errors import InfluenceFunction
from pyrobound.inference.noise import Around
from pyrobound.problem import Problem
from pyrobound.programme.types import LevelGrid, make_grid
from pyrobound.query import variables
from pyrobound.relaxations import hide, without_slopes
from pyrobound.solution import ENDS, SIGNS, Interval, Solution, Unsuitable, Work, grade

# An outcome gets about the root of the rows over this many levels, within these limits; more would fit noise.
ROOT_ROWS_PER_LEVEL, FEWEST_LEVELS, MOST_LEVELS = 4, 3, 48
# Each bin of an instrument multiplies the treatment's response types.
INSTRUMENT_BINS = 4
# Levels are halved until the programme has no more columns than this, which takes about a second.
MOST_COLUMNS = 20_000
# With more rows than this, their noise is below the error of the rounding.
MOST_NOISY_ROWS = 1e7
# So many levels leave no room to keep hidden causes apart, and make each of the polynomial solver's nodes slow.
EFFORT = Effort(apart=0, columns=300, products=150, nodes=20)


def coarse_relaxation(problem: Problem) -> Problem:
    """The problem with only those continuous variables that can be made discrete."""
    graph, expressions = problem.graph, [problem.expression, *problem.limits]
    named = [each for expression in expressions for each in variables(expression, nested=True)]
    read, held = {each.name for each in named}, {name for each in named for name, _ in each.settings}
    continuous, causes = _continuous(problem), graph.ancestors(*read, *held)
    for name in problem.data.ordered(continuous & (read | held)):
        if name in held or graph.children(name) & causes:
            raise Unsuitable(f"{name!r} is continuous, and other variables of the query depend on it")
        if not math.isfinite(np.ptp(problem.range(name))):
            raise Unsuitable(f"the range of {name!r} is infinite")
    instruments = {
        name
        for name in (continuous & causes) - problem.data.incomplete
        if not graph.parents(name) and len(graph.children(name)) == len(graph.component(name)) == 1
        if len(graph.component(min(graph.children(name)))) > 1 and graph.children(name) <= held
    }
    relaxation = hide(problem, (continuous | graph.descendants(*continuous & read)) - read - instruments)
    return without_slopes(relaxation, lambda *edge: not continuous.isdisjoint(edge))


def solve(problem: Problem) -> Work:
    """`problem` is a coarse relaxation."""
    size = min(sample.data.size for sample in problem.samples)
    count = int(np.clip(math.sqrt(size) / ROOT_ROWS_PER_LEVEL, FEWEST_LEVELS, MOST_LEVELS))
    discrete, bins, search = _finest(problem, count)
    yield from search.stages()
    # Bins need a further search with the least payoff in each, and one with the most.
    found, sides = search.solution(""), [0, 1] if bins.edges else []
    least, most = (yield from _solve(discrete, bins, sides)) or (found, found)
    outer = Interval(least.outer.lower, most.outer.upper).hull(found.inner)
    point = outer.upper - outer.lower <= 1e-9 * max(map(abs, outer))
    if not point and size < MOST_NOISY_ROWS:
        # So many levels fit some of the noise, which narrows the bounds. On half of the rows it does so by the root of
        # two more, and that gap gives the bias correction.
        halves = []
        for half in (0, 1):
            with contextlib.suppress(Unsuitable):
                ends = yield from _solve(_half(discrete, half), bins, sides or [None])
                halves.append(Interval(ends[0].outer.lower, ends[-1].outer.upper))
        correction = (outer - np.mean(halves or [outer], axis=0)) / (math.sqrt(2) - 1)
        limits = problem.span(problem.expression)
        outer = outer.hull(Interval(*np.clip(outer + correction * (correction * [-1, 1] > 0), *limits)))
    rounded = problem.data.ordered(_continuous(problem))
    return replace(
        found,
        answer=outer,
        outer=outer,
        status=grade(fitted=False, identified=point, attained=point),
        sampling=Around(outer, functools.partial(_errors, least, most, outer)),
        recheck=functools.partial(_proves, least, most),
        notes=(
            *found.notes,
            *[f"Values of {', '.join(rounded)} were rounded to a grid, in the witnesses too."] * bool(rounded),
        ),
    )


def _solve(problem: Problem, bins: Bins, sides: Sequence[int | None]) -> Generator[str, None, list[Solution]]:
    searches = [ExactSearch(problem, EFFORT, replace(bins, side=side)) for side in sides]
    for search in searches:
        yield from search.stages()
    return [search.solution("") for search in searches]


def _half(problem: Problem, half: int) -> Problem:
    def rows(data: Data) -> Data:
        kept = np.flatnonzero(data.halves[half])
        return data.taken(kept, data.halves[half][kept], data.size / 2) if len(kept) else data

    return replace(problem, samples=tuple(replace(each, data=rows(each.data)) for each in problem.samples))


def _finest(problem: Problem, count: int) -> tuple[Problem, Bins, ExactSearch]:
    while True:
        discrete, bins = _coarsen(problem, count)
        with contextlib.suppress(Unsuitable):
            search = ExactSearch(discrete, EFFORT, bins)
            if search.system.width <= MOST_COLUMNS and (len(search.system.blocks) < 2 or EFFORT.allows(search.system)):
                return discrete, bins, search
        if count == FEWEST_LEVELS:
            raise Unsuitable("its programme would be too large")
        count = max(count // 2, FEWEST_LEVELS)


def _proves(least: Solution, most: Solution) -> Interval:
    return Interval(least.proves().lower, most.proves().upper)


def _errors(least: Solution, most: Solution, outer: Interval) -> list[InfluenceFunction]:
    """The bias that the answer has been corrected for is not allowed for again."""
    found = []
    for end, each in zip(ENDS, (least, most), strict=True):
        assert isinstance(each.sampling, ExactSampling)
        error, given = each.sampling.error(end), getattr(outer, end) - getattr(each.answer, end)
        found.append(replace(error, shift=SIGNS[end] * max(SIGNS[end] * (error.shift - given), 0)))
    return found


def _coarsen(problem: Problem, count: int) -> tuple[Problem, Bins]:
    data = problem.data
    grids = {name: _grid(problem, name, count) for name in data.ordered(_continuous(problem))}
    tables = {each: each for each in (data, *(sample.data for sample in problem.samples))}
    for name, grid in grids.items():
        tables = {key: _rounded(each, name, grid) for key, each in tables.items()}
    samples = tuple(replace(sample, data=tables[sample.data]) for sample in problem.samples)
    # A grid already reaches the ends of its range, which would otherwise be levels of their own.
    rest = problem.assuming(lambda each: grids.keys().isdisjoint(restrictions_of([each]).ranges))
    discrete = replace(rest, data=tables[data], samples=samples, rangeless=problem.rangeless.difference(grids))
    return discrete, Bins({k: grid.edges for k, grid in grids.items() if grid.edges and not problem.graph.children(k)})


def _continuous(problem: Problem) -> frozenset[str]:
    return frozenset(name for name in problem.graph.observed if not problem.data.columns[name].discrete)


def _grid(problem: Problem, name: str, count: int) -> LevelGrid:
    data, limits = problem.data, problem.finite_range(name)
    seen = ~np.isnan(data.values[name])
    sample = data.values[name][seen], data.weight[seen]
    if not problem.graph.children(name):
        # A quantile's trials would get two bins, and these witnesses must show the quantile itself.
        whole, expressions = replace(problem, trials=None), [problem.expression, *problem.limits]
        return make_grid(whole, name, [limits], count + 1, expressions, sample)
    tops = np.unique(quantiles(*sample, np.arange(1, INSTRUMENT_BINS + 1) / INSTRUMENT_BINS))
    edges = np.append(limits.lower, tops[:-1]), tops
    return LevelGrid(bin_means(*sample, *edges), exact=False, edges=edges)


def _rounded(data: Data, name: str, grid: LevelGrid) -> Data:
    points, ranks, missing = grid.points, np.arange(len(grid)), np.isnan(data.values[name])
    row, level, share = round_at_random(grid.place(np.where(missing, points[0], data.values[name])), ranks)
    column = replace(
        data.columns[name],
        kind="ordinal",
        levels=tuple(points),
        points=points,
        rank=ranks,
        low=points[0],
        high=points[-1],
    )
    data, values = data.taken(row, data.weight[row] * share, data.size), np.where(missing[row], np.nan, points[level])
    return replace(data, columns={**data.columns, name: column}, values={**data.values, name: values})
