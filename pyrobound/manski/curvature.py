"""What a concave or a convex response can be at one dose, given some points that it passes through (Manski, 1997).

A concave f lies above each chord between two of its points, and below that chord's line beyond them. It is also at
least the variable's least value at both ends of the parent's range [a, b], so for a point (x, y) and a < d < x < e

    f(d) >= y - (x - d) (y - least) / (x - a),        f(e) <= y + (e - x) (y - least) / (x - a),

and likewise from b. With the range and the limits on the slope, that is all: straight lines between points that meet
these conditions obey every shape. A convex f is a concave one upside down.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from pyrobound.assumptions import ANY, Ends, Restrictions
from pyrobound.data import Floats
from pyrobound.problem import Problem
from pyrobound.query.spans import Span, meet, plus, times

Point = tuple[Floats, Floats]  # a dose and the response there, by row; one with a missing value says nothing

NOT_ALONE = (
    "a concave or convex shape is used only where the query sets that parent, changes no other parent of the "
    "variable, and rests on no shape in another"
)


@dataclass(frozen=True, eq=False)
class Curvature:
    """The shapes of a variable's response to one parent, while the others stay."""

    parent: str
    signs: tuple[float, ...]  # 1 for concave and -1 for convex; a straight line has both
    domain: Ends
    limits: Ends
    slopes: Ends

    @classmethod
    def of(cls, problem: Problem, name: str, limits: Ends) -> Curvature | None:
        restrictions = problem.restrictions
        for parent in (parent for variable, parent in restrictions.curvatures if variable == name):
            if _moves_alone(problem, name, parent):
                column, (least, most) = problem.data.columns[parent], restrictions.curvatures[name, parent]
                signs = (1.0,) * (most <= 0) + (-1.0,) * (least >= 0)
                domain = restrictions.ranges.get(parent, (column.low, column.high))
                return cls(parent, signs, domain, limits, restrictions.slopes.get((name, parent), ANY))
        return None

    def allowed(self, points: Sequence[Point], dose: Floats) -> Span:
        """The least and the greatest response at the dose."""
        found: Span = self.limits
        points = [(np.where(self._inside(x), x, np.nan), y) for x, y in points]
        for x, y in points:
            (low, high), unknown = plus((y, y), times(self.slopes, (dose - x,) * 2)), 0 * (dose - x)
            found = np.fmax(found[0], low + unknown), np.fmin(found[1], high + unknown)
        for sign in self.signs:
            floor = min(sign * end for end in self.limits)
            low, high = _concave([(x, sign * y) for x, y in points], dose, self.domain, floor)
            low, high = np.where(self._inside(dose), low, -np.inf), np.where(self._inside(dose), high, np.inf)
            found = meet(found, (low, high) if sign > 0 else (-high, -low))
        return found

    def greatest_rise(self, points: Sequence[Point], end: Floats, start: Floats) -> Floats:
        """Of f(end) - f(start), given one point.

        A concave f attains it where f(end) is greatest, and a convex one where f(start) is least.
        """
        rises = []
        for sign in self.signs:
            first, second, side = (end, start, 1) if sign > 0 else (start, end, 0)
            extreme = self.allowed(points, first)[side]
            extreme = np.where(np.isfinite(extreme), extreme, np.nan)
            rises.append(sign * (extreme - self.allowed([*points, (first, extreme)], second)[1 - side]))
        known = self._inside(end) & self._inside(start)
        if len(self.signs) > 1:
            # A line with no point to turn about is not steepest where it is highest.
            known = known & np.any([self._inside(x) & ~np.isnan(y) for x, y in points], axis=0)
        rise = np.maximum(rises[0], rises[-1])
        return np.where(known & ~np.isnan(rise), rise, np.inf)

    def _inside(self, dose: Floats) -> Floats:
        return np.greater_equal(dose, self.domain[0]) & np.less_equal(dose, self.domain[1])


def _concave(points: Sequence[Point], dose: Floats, domain: Ends, floor: float) -> Span:
    low, high = np.array(-np.inf), np.array(np.inf)
    corners = [(np.array(end), np.array(floor)) for end in domain if np.isfinite(floor)]
    for place, (x, y) in enumerate(points):
        for other, height in (*points[:place], *points[place + 1 :], *corners):
            run, step = other - x, dose - x
            with np.errstate(divide="ignore", invalid="ignore"):
                line, side = y + step * (height - y) / run, step * run
            low = np.fmax(low, np.where((side > 0) & (np.abs(step) <= np.abs(run)), line, np.nan))
            high = np.fmin(high, np.where(side < 0, line, np.nan))
    return low, high


def joined(points: Sequence[Point], dose: Floats) -> Floats:
    """Straight lines from each point to the next. The first and the last go on beyond them.

    >>> joined([(np.array([0.0]), np.array([1.0])), (np.array([2.0]), np.array([2.0]))], np.array([3.0]))
    array([2.5])
    """
    x, y = (np.array([np.broadcast_to(each[part], len(dose)) for each in points]) for part in range(2))
    x, rows = np.where(np.isnan(x + y), np.inf, x), np.arange(len(dose))
    order = np.argsort(x, axis=0, kind="stable")
    x, y = np.take_along_axis(x, order, 0), np.take_along_axis(y, order, 0)
    last = np.where(np.isfinite(x), x, -np.inf).max(0)
    # Points can share a dose, so a line runs from the last at one dose to the first at the next.
    right = np.minimum((x <= np.maximum(dose, x[0])).sum(0), (x < last).sum(0))
    left = np.maximum(right - 1, 0)
    with np.errstate(divide="ignore", invalid="ignore"):
        slope = (y[right, rows] - y[left, rows]) / (x[right, rows] - x[left, rows])
        return np.where(right > 0, y[left, rows] + slope * (dose - x[left, rows]), y[0])


def _moves_alone(problem: Problem, name: str, parent: str) -> bool:
    graph, restrictions = problem.graph, problem.restrictions
    compared = (each for excess in restrictions.excesses for each in excess.variables(nested=True))
    treatments = problem.treatments.union(*(dict(each.settings) for each in compared))
    others = graph.parents(name) - {parent}
    shaped = any((name, other) in restrictions.slopes and problem.is_exogenous(other, name) for other in others)
    return parent in problem.treatments and not shaped and others.isdisjoint(graph.descendants(*treatments))


def why_not_curved(problem: Problem, added: Restrictions) -> Iterator[str]:
    return (NOT_ALONE for edge in added.curvatures if not _moves_alone(problem, *edge))
