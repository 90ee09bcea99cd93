"""A condition at one value of a number, such as `age == 70`, as windows of rows around that value.

The rows of a window have that value as their mean, so an answer that is linear in the number has no bias. Near the edge
of the data there is no such window, and the answer is the line through two that lie side by side.
"""

from __future__ import annotations

import functools
import operator
from dataclasses import replace

import numpy as np

from pyrobound.data import Data, Floats
from pyrobound.engines.conditions import Restated
from pyrobound.fitting.overlap import WIDEST_GAP
from pyrobound.problem import Problem
from pyrobound.query import Apply, Combined, Expression, Mean, Query, Var, evaluate, variables
from pyrobound.query.expressions import conjuncts

# A value with fewer units than this stands for the rows near it. With more, its own rows answer without smoothing.
FEWEST_AT_A_POINT = 30
# A window holds this share of the units over their fifth root, half of what would err least, to keep the bias small.
NEAR_SHARE = 0.25
# A window is centred on the value while that leaves it this many units,
LEAST_CENTRED = 20
# and counts as centred if its mean is within this many of its standard deviations.
OFF_CENTRE = 0.03


def near_points(problem: Problem) -> Restated:
    data, notes = problem.data, []

    def restate(mean: Mean) -> Query:
        events = [] if mean.given is None else conjuncts(mean.given)
        for place, event in enumerate(events):
            if (point := _thin_point(data, event)) is None or not (
                windows := _windows(_meeting(data, events, event), *point)
            ):
                continue
            shown = " and ".join(f"from {low:.4g} to {high:.4g}" for _, low, high in windows)
            notes.append(
                f"Few or no units have {event}, so those {shown} are used instead. This assumes that the answer "
                "changes smoothly with that value."
            )
            parts = []
            for weight, low, high in windows:
                given = [*events[:place], point[0] >= low, point[0] <= high, *events[place + 1 :]]
                part = restate(Mean(mean.expression, functools.reduce(operator.and_, given)))
                parts.append(part if len(windows) == 1 else Combined("*", weight, part))
            return parts[0] if len(parts) == 1 else Combined("+", *parts)
        return mean

    encoded = problem.encoded.with_means(restate)
    return (
        Restated(replace(problem, encoded=encoded), tuple(dict.fromkeys(notes)), True) if notes else Restated(problem)
    )


def _meeting(data: Data, events: list[Expression], point: Expression) -> Data:
    """The rows that meet the other conditions, where those can be seen and leave some."""
    kept = np.ones(len(data), bool)
    for event in events:
        if event is not point and not _thin_point(data, event) and not any(at.settings for at in variables(event)):
            kept &= evaluate(event, lambda each: data.values[each.name]) > 0
    return data.where(kept) if kept.any() else data


def _thin_point(data: Data, event: Expression) -> tuple[Var, float] | None:
    if not (isinstance(event, Apply) and event.symbol == "=="):
        return None
    number, value = (event.left, event.right) if isinstance(event.left, Var) else (event.right, event.left)
    if not (isinstance(number, Var) and isinstance(value, float)) or data.columns[number.name].discrete:
        return None
    return (
        (number, value) if data.weight @ (data.values[number.name] == value) * data.rows < FEWEST_AT_A_POINT else None
    )


def _windows(data: Data, number: Var, value: float) -> list[tuple[float, float, float]]:
    """Each window's weight in the answer, and its ends."""
    seen = ~np.isnan(data.values[number.name])
    values, place = np.unique(data.values[number.name][seen], return_inverse=True)
    mass, gaps = np.bincount(place, data.weight[seen]), values - value
    size, hole = data.size, np.abs(gaps).min() > WIDEST_GAP * data.columns[number.name].spread
    if hole and np.ptp(np.sign(gaps)) and min(mass[gaps < 0].sum(), mass[gaps > 0].sum()) * size > FEWEST_AT_A_POINT:
        raise ValueError(
            f"No rows have {number} near {value:g}, so the data say nothing there. Give a range of values."
        )
    wanted = min(max(NEAR_SHARE * size**-0.2, 2 * FEWEST_AT_A_POINT / size), 0.5)
    # Each step takes the next value on the side that has so far pulled the mean less.
    pull = np.where(gaps > 0, np.cumsum(mass * gaps * (gaps > 0)), np.cumsum((mass * -gaps * (gaps < 0))[::-1])[::-1])
    order = np.argsort(pull - mass * np.abs(gaps) / 2, kind="stable")
    total, first, second = (np.cumsum((mass * gaps**power)[order]) for power in range(3))
    centred = (
        (first**2 <= OFF_CENTRE**2 * second * total)
        & (min(LEAST_CENTRED / size, wanted / 2) <= total)
        & (total <= 2 * wanted)
    )
    if centred.any():
        inside = order[: np.where(centred, np.abs(total - wanted), np.inf).argmin() + 1]
        return [(1.0, float(values[inside].min()), float(values[inside].max()))]
    order = np.argsort(np.abs(gaps), kind="stable")
    near = np.sort(order[: max(int(np.searchsorted(np.cumsum(mass[order]), wanted)) + 1, 2)])
    middle = int(np.clip(np.searchsorted(np.cumsum(mass[near]), mass[near].sum() / 2), 1, max(len(near) - 1, 1)))
    return _line(values, mass, value, np.split(near, [middle])) if len(near) > 1 else []


def _line(values: Floats, mass: Floats, value: float, halves: list[Floats]) -> list[tuple[float, float, float]]:
    low, high = (np.average(values[each], weights=mass[each]) for each in halves)
    weights = (high - value) / (high - low), (value - low) / (high - low)
    return [
        (float(weight), float(values[at[0]]), float(values[at[-1]])) for weight, at in zip(weights, halves, strict=True)
    ]
