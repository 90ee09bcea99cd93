"""Which way a query moves with each row's outcome, and a graph in which its bounds are sure to move that way too."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from pyrobound.data import Floats
from pyrobound.graphs.mixed import Graph
from pyrobound.problem import Problem
from pyrobound.query import Apply, Combined, Expression, Mean, Query, Var
from pyrobound.query.quantiles import Quantile
from pyrobound.solution import Interval

Signs = Iterator[tuple[Var, int]]
EITHER = (-1, 1)
# How an operator moves with its left side and with its right.
SIDES = {
    **dict.fromkeys(("+", "&", "|", "minimum", "maximum"), ((1,), (1,))),
    **dict.fromkeys(("-", ">", ">="), ((1,), (-1,))),
    **dict.fromkeys(("<", "<="), ((-1,), (1,))),
}


def directions(problem: Problem, name: str) -> Floats | None:
    """By row, 1 if the query rises with its value of `name`, -1 if it falls, or 0. None if it can do both."""
    data, graph = problem.data, problem.graph
    signs = [(each, sign) for each, sign in _signs(problem, problem.encoded) if each.name == name]
    nested = sum(each.name == name for each in problem.encoded.variables(nested=True))
    if graph.children(name) & problem.relevant or nested != sum(at.name == name for at in problem.encoded.variables()):
        return None
    if len(ways := {sign for _, sign in signs}) == 1:
        return np.full(len(data), float(*ways))
    moved = {sign: np.zeros(len(data), bool) for sign in EITHER}
    for outcome, sign in signs:
        held = {k: at for k, at in outcome.settings if k in graph.ancestors(name) and not isinstance(at, Expression)}
        if not data.discrete(held) or data.incomplete.intersection(held):
            return None
        moved[sign] |= np.all([np.ones(len(data), bool), *(data.values[k] == at for k, at in held.items())], axis=0)
    return None if not signs or (moved[1] & moved[-1]).any() else 1.0 * moved[1] - moved[-1]


def without_exclusions(problem: Problem, name: str) -> Graph:
    """Values that are moved row by row can break an exclusion restriction, so `name` gets the edges that it lacks."""
    graph = problem.graph
    causes = problem.relevant - {name} if len(graph.component(name)) > 1 else problem.treatments & graph.ancestors(name)
    if not (added := [(cause, name) for cause in sorted(causes - graph.parents(name))]):
        return graph
    return Graph(graph.nodes, [*graph.edges, *added], hidden=graph.hidden).project()


def _signs(problem: Problem, part: Any) -> Signs:
    """Each potential outcome, with each way in which it may move the query or the expression."""
    if isinstance(part, Var):
        yield part, 1
    elif isinstance(part, Mean):
        yield from _signs(problem, part.expression)
        yield from ((each, sign) for each, _ in _signs(problem, part.given) for sign in EITHER)
    elif isinstance(part, Quantile):
        yield from _signs(problem, part.mean)
    elif isinstance(part, Apply | Combined):
        for side, ways in zip((part.left, part.right), _ways(problem, part), strict=True):
            yield from ((each, sign * way) for each, sign in _signs(problem, side) for way in ways)
    elif isinstance(part, Query):
        yield from ((each, sign) for each in part.variables() for sign in EITHER)


def _ways(problem: Problem, part: Apply | Combined) -> tuple[tuple[int, ...], tuple[int, ...]]:
    if part.symbol in SIDES:
        return SIDES[part.symbol]
    left, right = (_span(problem, side) for side in (part.left, part.right))
    if part.symbol == "*":
        return _sign(right), _sign(left)
    if part.symbol == "/" and right.lower >= 0:
        return (1,), tuple(-each for each in _sign(left))
    if part.symbol in ("==", "!="):
        # To equal an end of one's range is to pass a threshold.
        gap = _sign(Interval(left.lower - right.upper, left.upper - right.lower))
        ways = tuple(each if part.symbol == "!=" else -each for each in gap)
        return ways, tuple(-each for each in ways)
    return EITHER, EITHER


def _span(problem: Problem, part: Any) -> Interval:
    if isinstance(part, Query):
        return problem.span(part.expression) if isinstance(part, Mean) else Interval(-np.inf, np.inf)
    return problem.span(part)


def _sign(values: Interval) -> tuple[int, ...]:
    return (1,) if values.lower >= 0 else (-1,) if values.upper <= 0 else EITHER
