"""How far a unit's variable can move when its parents do."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from pyrobound.assumptions import ANY, Ends
from pyrobound.data import Floats
from pyrobound.fitting.additive import Curve
from pyrobound.fitting.linear import Equation
from pyrobound.problem import Problem
from pyrobound.query.spans import Span, plus, times
from pyrobound.resolving import ROUNDING

Spans = Mapping[str, Span]


@dataclass(frozen=True, eq=False)
class Rule:
    """With no equation and no limit on a slope, any change in that parent can take the variable anywhere."""

    slopes: Mapping[str, Ends]  # for each parent
    equation: Equation | Curve | None
    limits: Ends
    levels: Floats  # the values that it must keep to, if there are such

    @classmethod
    def of(cls, problem: Problem, name: str, equation: Equation | Curve | None, finite: bool) -> Rule:
        column, restrictions = problem.data.columns[name], problem.restrictions
        slopes = {
            parent: restrictions.slopes.get((name, parent), ANY) for parent in sorted(problem.graph.parents(name))
        }
        free = name in problem.rangeless or (name in restrictions.ranges and not column.labelled)
        limits = problem.finite_range(name) if finite else problem.range(name)
        return cls(slopes, equation, limits, column.points[: 0 if free else None])

    def step(self, start: Spans, end: Spans, gaps: Spans) -> Span:
        """The change in the variable, when its parents go from `start` to `end`, by `gaps`."""
        low, high = functools.reduce(plus, (times(self.slopes[name], gap) for name, gap in gaps.items()), (0.0, 0.0))
        if self.equation is None:
            return low, high
        ends = np.broadcast_arrays(
            *(np.atleast_1d(at) for spans in (start, end) for name in gaps for at in spans[name])
        )
        with np.errstate(invalid="ignore"):
            lows, highs = np.array(ends[::2]), np.array(ends[1::2])
            points = np.split(np.where(np.isfinite(lows), lows, 0), 2)
        before, after = (self.equation.moved_part(dict(zip(gaps, each, strict=True))) for each in points)
        known = (lows == highs).all(0) & ~np.isnan(after - before)
        return np.where(known, after - before, low), np.where(known, after - before, high)

    def within(self, span: Span) -> Span:
        """The part of a span that the variable can take. An equation that gives one value is believed."""
        low, high = np.clip(span[0], *self.limits), np.clip(span[1], *self.limits)
        if self.equation is not None:
            return np.where(span[0] == span[1], span, (low, high))  # type: ignore[return-value]
        if not len(self.levels):
            return low, high
        slack = ROUNDING * np.abs(self.levels).max()
        low = self.levels[np.searchsorted(self.levels, low - slack).clip(max=len(self.levels) - 1)]
        return low, np.maximum(self.levels[np.searchsorted(self.levels, high + slack, side="right") - 1], low)
