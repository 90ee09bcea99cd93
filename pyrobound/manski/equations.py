"""The equations that all units share, and the slopes that shapes leave open in them.

Where the instruments do not identify a linear equation, shapes may limit some of its slopes, and given those the rest
are identified (Conley, Hansen and Rossi, 2012). Each end is then at a corner of those limits.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from pyrobound.assumptions import Ends
from pyrobound.data import Floats, Values, quantiles
from pyrobound.equations.additive import Curve, fit_curve
from pyrobound.equations.linear import LinearEquation, NotIdentified, fit_equation
from pyrobound.fitting.partition import hats
from pyrobound.inference.errors import InfluenceFunction
from pyrobound.problem import Problem
from pyrobound.query.expressions import bent

# No more slopes of one equation than this are left open, since each doubles the corners.
MOST_OPEN = 4
# A query that is not linear in the slope is tried at this many values of it.
TRIED_SLOPES = 33
# A curve that a shape limits is joined by lines at this many quantiles of its parent, and at the query's doses.
CURVE_KNOTS = 49


@dataclass(frozen=True, eq=False)
class Corner:
    """A linear equation with some slopes at their limits. `rest` has the others that an intervention moves."""

    slopes: Mapping[str, float]  # of the parents that an intervention moves
    rest: LinearEquation | None
    endless: bool  # one of them stands in for an infinite limit
    contradiction: str = ""  # spare instruments can reject a corner, and not the slopes within

    @property
    def residuals(self) -> Floats | None:
        return self.rest.residuals if self.rest else None

    def moved_part(self, given: Values) -> Floats:
        return sum(
            (slope * given[name] for name, slope in self.slopes.items()),
            self.rest.moved_part(given) if self.rest else np.zeros(1),
        )

    def errors(self, values: Callable[[Corner], Floats]) -> list[InfluenceFunction]:
        return self.rest.errors(lambda rest: values(replace(self, rest=rest))) if self.rest else [InfluenceFunction()]


class ShapedCurve:
    """A fitted curve in one parent, with each of its small steps cut to the limits on the slope."""

    def __init__(self, curve: Curve, knots: Floats, slopes: Ends) -> None:
        self._curve, self._knots, self._slopes, self._name = curve, knots, slopes, curve.moved[0].name
        self._known: tuple[Values, Floats] | None = None

    def _heights(self, given: Values) -> Floats:
        """By knot and row."""
        others, rows = {name: at for name, at in given.items() if name != self._name}, len(given[self._name])
        if not self._known or not all(np.array_equal(at, self._known[0][name]) for name, at in others.items()):
            fits = [
                self._curve.evaluate({**others, self._name: np.full(rows if others else 1, at)}) for at in self._knots
            ]
            steps = np.clip(np.diff(fits, axis=0), *np.multiply.outer(self._slopes, np.diff(self._knots))[..., None])
            self._known = others, np.vstack([0 * steps[:1], steps.cumsum(0)])
        return np.broadcast_to(self._known[1], (len(self._knots), rows))

    def moved_part(self, given: Values) -> Floats:
        values, heights = given[self._name], self._heights(given)
        (below, share), rows = hats(values, self._knots), np.arange(len(values))
        found = heights[below, rows] * (1 - share) + heights[below + 1, rows] * share
        return np.where((self._knots[0] <= values) & (values <= self._knots[-1]), found, np.nan)


def shaped(problem: Problem, name: str, equation: Shared | None) -> Shared | ShapedCurve | None:
    """The equation as a rule runs it. Any but a curve in one number has each of its changes cut, and needs no more."""
    if not isinstance(equation, Curve) or len(equation.moved) != 1:
        return equation
    (column,), data = equation.moved, problem.data
    if (slopes := problem.restrictions.slopes.get((name, column.name))) is None:
        return equation
    spread = np.linspace(0, 1, CURVE_KNOTS)
    inner = column.points if column.discrete else quantiles(data.values[column.name], data.weight, spread)
    knots = np.unique([column.low, column.high, *inner, *problem.settings.get(column.name, [])]).clip(
        column.low, column.high
    )
    key = "shaped", equation, slopes, knots.tobytes()
    return data.once(key, lambda: ShapedCurve(equation, np.unique(knots), slopes))


Shared = LinearEquation | Curve | Corner
Equations = Mapping[str, Shared]


def fit_equations(problem: Problem) -> tuple[list[Equations], dict[str, str]]:
    """Each way to choose the equations that the query runs; and by variable, why any cannot be fitted."""
    graph, data, restrictions = problem.graph, problem.data, problem.restrictions
    found, unused, moved = dict[str, list[Shared]](), dict[str, str](), graph.descendants(*problem.treatments)
    for name in data.ordered((restrictions.linear | restrictions.additive) & problem.relevant):
        if not graph.parents(name) & moved:
            continue
        linear = name in restrictions.linear
        fit: Callable[..., Shared] = fit_equation if linear else functools.partial(fit_curve, settings=problem.fitting)
        try:
            if not problem.plain:
                raise NotIdentified("some rows are incomplete, mismeasured or unrecorded")
            found[name] = [
                data.once(
                    (linear, graph, name, moved, problem.fitting), functools.partial(fit, graph, data, name, moved)
                )
            ]
        except NotIdentified as reason:
            if linear and problem.plain and (corners := next(_corners(problem, name, moved), None)):
                found[name] = corners
            else:
                unused[name] = str(reason)
    return [dict(zip(found, each, strict=True)) for each in itertools.product(*found.values())], unused


def _corners(problem: Problem, name: str, moved: frozenset[str]) -> Iterator[list[Shared]]:
    """For each set of limited slopes that leaves the others identified, with the smallest and the unmoved first."""
    graph, data, limits = problem.graph, problem.data, problem.restrictions.slopes
    limited = sorted(data.ordered(parent for child, parent in limits if child == name), key=moved.__contains__)
    straight = (
        not bent(problem.expression, graph.descendants(name))
        and graph.descendants(name) & problem.relevant <= problem.restrictions.linear
    )

    def tried(parent: str) -> list[tuple[float, bool]]:
        unit = data.columns[name].spread / data.columns[parent].spread
        ends = [
            (end, False) if math.isfinite(end) else (math.copysign(unit, end), True) for end in limits[name, parent]
        ]
        if not straight and any(endless for _, endless in ends):
            raise NotIdentified
        return ends if straight else [(at, False) for at in np.linspace(ends[0][0], ends[1][0], TRIED_SLOPES).tolist()]

    def corner(slopes: Mapping[str, tuple[float, bool]]) -> Corner:
        cut = graph.subgraph(graph.observed, without=[(parent, name) for parent in slopes])
        left = data.values[name] - sum(slope * data.values[parent] for parent, (slope, _) in slopes.items())
        rest = (
            fit_equation(cut, data.with_column(name, left, "continuous"), name, moved)
            if cut.parents(name) & moved
            else None
        )
        kept = {parent: slope for parent, (slope, _) in slopes.items() if parent in moved}
        return Corner(kept, rest, any(endless for _, endless in slopes.values()))

    for size in range(1, (MOST_OPEN if straight else 1) + 1) if name not in data.incomplete else ():
        for parents in itertools.combinations(limited, size):
            with contextlib.suppress(NotIdentified):
                yield [
                    corner(dict(zip(parents, each, strict=True))) for each in itertools.product(*map(tried, parents))
                ]
