"""Continuous problems on the exact engine, by steps that can only widen the bounds.

An outcome that the query only averages is rounded to knots at random, which keeps its means. One that it compares is
binned, and each bin pays its least and then its most. An instrument is binned. Other continuous variables are hidden.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from pyrobound.data import Column, Data, Floats, quantiles
from pyrobound.exact.branching import Effort
from pyrobound.exact.sampling import ExactSampling
from pyrobound.exact.search import ExactSearch
from pyrobound.exact.worlds import Bins
from pyrobound.fitting.partition import bin_means, round_at_random
from pyrobound.inference.errors import InfluenceFunction
from pyrobound.inference.noise import Around
from pyrobound.problem import Problem
from pyrobound.query import Apply, Var, variables
from pyrobound.query.expressions import COMPARISONS, bent
from pyrobound.relaxations import hide, without_slopes
from pyrobound.solution import ENDS, SIGNS, Interval, Solution, Unsuitable, Work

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
    graph, columns, expressions = problem.graph, problem.data.columns, [problem.expression, *problem.limits]
    named = [each for expression in expressions for each in variables(expression, nested=True)]
    read, held = {each.name for each in named}, {name for each in named for name, _ in each.settings}
    continuous, causes = frozenset(k for k in graph.observed if not columns[k].discrete), graph.ancestors(*read, *held)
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
    rounded = [name for name in problem.graph.observed if not problem.data.columns[name].discrete]
    return replace(
        found,
        answer=outer,
        outer=outer,
        status="sharp" if point else "certified",
        sampling=Around(outer, functools.partial(_errors, least, most, outer)),
        recheck=functools.partial(_proves, least, most),
        notes=(
            *found.notes,
            *[f"{', '.join(rounded)} took only some of its values, in the witnesses too."] * bool(rounded),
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
    data, expressions = problem.data, [problem.expression, *problem.limits]
    continuous = data.ordered(name for name in problem.graph.observed if not data.columns[name].discrete)
    binned = set().union(*(bent(expression, set(continuous)) for expression in expressions))
    tables, edges = {each: each for each in (data, *(sample.data for sample in problem.samples))}, {}
    for name in continuous:
        (low, high), seen, instrument = (
            problem.finite_range(name),
            ~np.isnan(data.values[name]),
            problem.graph.children(name),
        )
        shares = np.linspace(0, 1, 1 + (INSTRUMENT_BINS if instrument else count))
        knots = quantiles(data.values[name][seen], data.weight[seen], shares)
        if instrument:
            points = np.unique([low, *knots[2:-1], high])
            tables = {key: _binned(each, name, points, knots[1 : len(points)]) for key, each in tables.items()}
        elif name in binned:
            # A value that the query names, or that many rows share, gets a bin to itself.
            exact = np.clip([high, *knots[1:][np.diff(knots) == 0], *_thresholds(expressions, name)], low, high)
            tops = np.unique(np.clip([low, *knots[1:-1], *exact, *np.nextafter(exact, -np.inf)], low, high))
            edges[name] = np.append(low, np.nextafter(tops[:-1], np.inf)), tops
            points = bin_means(data.values[name][seen], data.weight[seen], *edges[name])
            tables = {key: _binned(each, name, points, tops[:-1]) for key, each in tables.items()}
        else:
            tables = {key: _rounded(each, name, np.unique([low, *knots[1:-1], high])) for key, each in tables.items()}
    samples = tuple(replace(sample, data=tables[sample.data]) for sample in problem.samples)
    return replace(problem, data=tables[data], samples=samples), Bins(edges)


def _thresholds(parts: list[Any], name: str) -> Iterator[float]:
    for part in parts:
        if isinstance(part, Apply):
            sides = [part.left, part.right]
            if part.symbol in COMPARISONS and any(isinstance(side, Var) and side.name == name for side in sides):
                yield from (side for side in sides if isinstance(side, float))
            yield from _thresholds(sides, name)


def _with_levels(data: Data, name: str, points: Floats, values: Floats) -> Data:
    column: Column = replace(
        data.columns[name],
        kind="ordinal",
        levels=tuple(points),
        points=points,
        rank=np.arange(len(points)),
        low=points[0],
        high=points[-1],
    )
    values = np.where(np.isnan(data.values[name]), np.nan, values)
    return replace(data, columns={**data.columns, name: column}, values={**data.values, name: values})


def _binned(data: Data, name: str, points: Floats, tops: Floats) -> Data:
    return _with_levels(data, name, points, points[np.searchsorted(tops, data.values[name])])


def _rounded(data: Data, name: str, knots: Floats) -> Data:
    row, knot, share = round_at_random(np.nan_to_num(data.values[name], nan=knots[0]), knots)
    return _with_levels(data.taken(row, data.weight[row] * share, data.size), name, knots, knots[knot])
