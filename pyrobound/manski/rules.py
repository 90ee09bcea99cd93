"""How far a unit's variable can move when its parents do."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from pyrobound.assumptions import ANY, Ends
from pyrobound.data import Floats
from pyrobound.encoding import ROUNDING
from pyrobound.manski.curvature import Curvature
from pyrobound.manski.equations import ShapedCurve, Shared, shaped
from pyrobound.problem import Problem
from pyrobound.query.spans import Span, plus, times

Spans = Mapping[str, Span]


@dataclass(frozen=True, eq=False)
class Rule:
    """With no equation and no limit on a slope, any change in that parent can take the variable anywhere."""

    slopes: Mapping[str, Ends]  # for each parent
    equation: Shared | ShapedCurve | None
    limits: Ends
    levels: Floats  # the values that it must keep to, if there are such
    cut: bool = True  # whether the limits on slopes cut what the equation gives
    curvature: Curvature | None = None

    @classmethod
    def of(cls, problem: Problem, name: str, equation: Shared | None, finite: bool, cut: bool = True) -> Rule:
        column, restrictions = problem.data.columns[name], problem.restrictions
        slopes = {
            parent: restrictions.slopes.get((name, parent), ANY) for parent in sorted(problem.graph.parents(name))
        }
        free = name in problem.rangeless or (name in restrictions.ranges and not column.labelled)
        limits = problem.finite_range(name) if finite else problem.range(name)
        return cls(
            slopes,
            shaped(problem, name, equation) if cut else equation,
            limits,
            column.points[: 0 if free else None],
            cut,
            None if equation else Curvature.of(problem, name, limits),
        )

    def step(self, start: Spans, end: Spans, gaps: Spans) -> Span:
        """The change in the variable, when its parents go from `start` to `end`, by `gaps`."""
        if self.equation is None:
            return self._by_slopes(gaps)
        with np.errstate(invalid="ignore"):
            change = self._moved_part(end) - self._moved_part(start)
        loose = (np.equal(low, high) for low, high in (*start.values(), *end.values()) if low is not high)
        known = functools.reduce(np.logical_and, loose, ~np.isnan(change))
        if self.cut and any(each != ANY for each in self.slopes.values()):
            change = np.clip(change, *self._by_slopes(gaps))
        if known.all():
            return change, change
        low, high = self._by_slopes(gaps)
        return np.where(known, change, low), np.where(known, change, high)

    def _by_slopes(self, gaps: Spans) -> Span:
        return functools.reduce(plus, (times(self.slopes[name], gap) for name, gap in gaps.items()), (0.0, 0.0))

    def _moved_part(self, spans: Spans) -> Floats:
        assert self.equation is not None
        lows = np.broadcast_arrays(*(np.atleast_1d(low) for low, _ in spans.values()))
        return self.equation.moved_part(dict(zip(spans, lows, strict=True)))

    def within(self, span: Span) -> Span:
        """The part of a span that the variable can take. An equation that gives one value is believed."""
        if self.equation is not None and span[0] is span[1]:
            return span
        low, high = np.clip(span[0], *self.limits), np.clip(span[1], *self.limits)
        if self.equation is not None:
            return np.where(span[0] == span[1], span, (low, high))  # type: ignore[return-value]
        if not len(self.levels):
            return low, high
        slack = ROUNDING * np.abs(self.levels).max()
        low = self.levels[np.searchsorted(self.levels, low - slack).clip(max=len(self.levels) - 1)]
        return low, np.maximum(self.levels[np.searchsorted(self.levels, high + slack, side="right") - 1], low)
