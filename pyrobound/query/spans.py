"""The least and the most that an expression can be, when its variables are only known to lie in intervals."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pyrobound.query.expressions import COMPARISONS, EXTREMES, LOGIC, OPERATORS, Apply, Var, summands

Span = tuple[Any, Any]  # arrays that broadcast together
EVERYTHING: Span = (-np.inf, np.inf)


def times(first: Span, second: Span) -> Span:
    """Zero times an infinite end is zero."""
    with np.errstate(invalid="ignore"):
        corners = [np.multiply(one, other) for one in _ends(first) for other in _ends(second)]
    corners = [np.where(np.isnan(corner), 0, corner) for corner in corners]
    return functools.reduce(np.minimum, corners), functools.reduce(np.maximum, corners)


def _ends(span: Span) -> Sequence[Any]:
    """A point is held as the same object twice, which halves the work on it."""
    return span[:1] if span[0] is span[1] else span


def _span(ends: Sequence[Any]) -> Span:
    return ends[0], ends[-1]


def plus(first: Span, second: Span) -> Span:
    if first[0] is first[1] and second[0] is second[1]:
        return _span([first[0] + second[0]])
    return first[0] + second[0], first[1] + second[1]


def minus(first: Span, second: Span) -> Span:
    return plus(first, _span([-end for end in _ends(second)][::-1]))


def meet(first: Span, second: Span) -> Span:
    """The overlap of the two, or the nearest end of the first if they have none."""
    return second if first is EVERYTHING else _span([np.clip(end, *first) for end in _ends(second)])


def span(expression: Any, value_of: Callable[[Var], Span], gap: Callable[[Var, Var], Span] | None = None) -> Span:
    """`gap` gives the span of one potential outcome less another of the same variable, where more is known of that."""
    parts: dict[str, list[Any]] = {}
    for weight, part in summands(expression):
        parts.setdefault(repr(part), [0.0, part])[0] += weight
    total: Span = (0.0, 0.0)
    outcomes = [entry for entry in parts.values() if isinstance(entry[1], Var)]
    for first in outcomes:
        for second in outcomes:
            if gap and first[0] > 0 > second[0] and first[1].name == second[1].name:
                shared = min(first[0], -second[0])
                first[0], second[0] = first[0] - shared, second[0] + shared
                total = plus(total, times((shared, shared), gap(first[1], second[1])))
    # Written as (a + k) b, the sum a b + k b gives b one value and not two. A conditional mean's trials have this form.
    for entry in (each for each in parts.values() if each[0] and _is_product(each[1])):
        if not _is_product(factor := entry[1].right) and (same := parts.get(repr(factor))) and same[0]:
            entry[1], same[0] = Apply("*", entry[1].left + same[0] / entry[0], factor), 0.0
    for weight, part in parts.values():
        if weight:
            ends = [weight * end for end in _ends(_part(part, value_of, gap))]
            total = plus(total, _span(ends if weight > 0 else ends[::-1]))
    return total


def _is_product(part: Any) -> bool:
    return isinstance(part, Apply) and part.symbol == "*"


def _part(part: Any, value_of: Callable[[Var], Span], gap: Callable[[Var, Var], Span] | None) -> Span:
    if isinstance(part, Var):
        return value_of(part)
    if not isinstance(part, Apply):
        return part, part
    if part.symbol in COMPARISONS:
        low, high = span(Apply("-", part.left, part.right), value_of, gap)
        if part.symbol in ("==", "!="):
            sure, possible = (low == 0) & (high == 0), (low <= 0) & (high >= 0)
            return (1.0 * sure, 1.0 * possible) if part.symbol == "==" else (1.0 - possible, 1.0 - sure)
        ends = [COMPARISONS[part.symbol](end, 0) for end in (low, high)]
        return 1.0 * operator.and_(*ends), 1.0 * operator.or_(*ends)
    left, right = span(part.left, value_of, gap), span(part.right, value_of, gap)
    if part.symbol in (*LOGIC, *EXTREMES):  # these rise with each side
        return OPERATORS[part.symbol](left[0], right[0]), OPERATORS[part.symbol](left[1], right[1])
    return times(left, right)
