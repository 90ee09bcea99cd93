"""Arithmetic on answers, and witnesses for an answer that no one search gave."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pyrobound.compiler.calibration import Calibrated
from pyrobound.compiler.model import MEASURED_UNITS, measure
from pyrobound.engines.intersection import weakest
from pyrobound.inference.noise import OUTWARD, Draws, Noise, Sampling
from pyrobound.problem import Problem
from pyrobound.programme.payoffs import Payoff
from pyrobound.query import Combined, Query
from pyrobound.query.spans import minus, plus, times
from pyrobound.solution import ENDS, EVERYTHING, End, Interval, Solution, witness_from

# An interval this narrow, relative to its size, is a point. The polynomial solver closes its gaps that far.
POINT = 2e-5
# A witness whose replay is within this many standard errors of the answer lies in it.
ERRORS = 3


def is_point(interval: Interval) -> bool:
    return math.isfinite(sum(interval)) and interval.upper - interval.lower <= POINT * max(map(abs, interval))


def apply(symbol: str, left: Interval, right: Interval) -> Interval:
    if symbol == "/":
        if right.lower < 0 < right.upper:
            return EVERYTHING
        ends = [1 / end if end else math.copysign(math.inf, sum(right)) for end in right]
        right = Interval(min(ends), max(ends))
    return Interval(*(float(end) + 0.0 for end in {"+": plus, "-": minus}.get(symbol, times)(left, right)))


@dataclass(frozen=True, eq=False)
class Applied:
    """The sampling of such arithmetic. Its sides are drawn together, so their errors can cancel."""

    symbol: str
    sides: Sequence[Solution | float]

    def __call__(self, noise: Noise) -> Draws:
        left, right = (noise(at.sampling) if isinstance(at, Solution) else np.full((2, 1), at) for at in self.sides)
        if self.symbol != "/":
            return np.array({"+": plus, "-": minus}.get(self.symbol, times)(tuple(left), tuple(right)))
        # A denominator that noise can take to zero leaves the ratio without limits (Fieller, 1954).
        sign = np.sign(np.sign(right).sum(None if noise.cautious else 0))
        with np.errstate(divide="ignore"):
            ratios = np.array(times(tuple(left), tuple(1 / np.where(right == 0, 0.0 * sign, right))))
        signs = sign * np.sign(right)
        return np.where((signs >= 0).all(0) & signs.any(0), ratios, OUTWARD * math.inf)


@dataclass(frozen=True, eq=False)
class Attained:
    """The query's value in one witness of some solution."""

    value: float
    solution: Solution
    end: End


def replayed(problem: Problem, answer: Interval, choices: Iterable[tuple[Solution, End]]) -> Attained:
    """The first of these witnesses whose value lies in the answer, or else the first that has a value."""
    found = []
    for solution, end in choices:
        if solution.claimed and problem.restrictions.polynomials:
            # This witness does without the polynomial, so its value is no evidence. Networks will take its place.
            return Attained(float(np.clip(0, *answer)), solution, end)
        # A witness for one part of the query may do without a variable that another part names.
        whole = problem.encoded.named <= (model := solution.witness(end)).columns.keys()
        units = Payoff.replayed_units if solution.status == "searched" else MEASURED_UNITS
        value, error = measure(model, problem.encoded, problem.seed, units) if whole else (math.nan, math.nan)
        if answer.holds(Interval(value, value), ERRORS * error if math.isfinite(error) else 0):
            return Attained(min(max(value, answer.lower), answer.upper), solution, end)
        found.append(Attained(value, solution, end))
    return next((each for each in found if not math.isnan(each.value)), replace(found[0], value=answer.lower))


def assemble(
    parts: Sequence[Solution],
    answer: Interval,
    outer: Interval,
    ends: Sequence[Attained],
    proves: Callable[[], Interval],
    sampling: Sampling,
) -> Solution:
    """An answer that rests on all that these parts rest on."""
    chosen = dict(zip(ENDS, sorted(ends, key=lambda each: each.value), strict=True))
    inner = Interval(*(each.value for each in chosen.values()))
    answer = answer.hull(inner)
    status = weakest(*parts, point=is_point(answer))
    slack = POINT * max((abs(end) for end in answer if math.isfinite(end)), default=0)

    def gathered(field: str) -> tuple[Any, ...]:
        return tuple(dict.fromkeys(entry for part in parts for entry in getattr(part, field)))

    return Solution(
        answer,
        inner,
        outer.hull(answer),
        "certified" if status == "sharp" and not inner.holds(answer, slack) else status,
        next((part.stopped for part in parts if part.stopped != "converged"), "converged"),
        functools.partial(witness_from, {end: (each.solution, each.end) for end, each in chosen.items()}),
        all(part.identified for part in parts),
        sampling,
        proves,
        any(part.solver_trusted for part in parts),
        gathered("relied_on"),
        gathered("ranges_used"),
        gathered("notes"),
        next(iter(filter(None, (part.refuted for part in parts))), ""),
        {end: each.solution.rows[each.end] for end, each in chosen.items() if each.end in each.solution.rows},
        unused={name: why for part in parts for name, why in part.unused.items()},
        fits=gathered("fits"),
        lacking=max(part.lacking for part in parts),
    )


Side = tuple[Query, Solution] | float


def _both(symbol: str, sides: Sequence[Side], get: Callable[[Solution], Interval]) -> Interval:
    return apply(symbol, *(get(side[1]) if isinstance(side, tuple) else Interval(side, side) for side in sides))


def combine(problem: Problem, symbol: str, *sides: Side, replay: bool = True, both: Solution | None = None) -> Solution:
    """Each side is a number, or a query and its answer. The result is sharp only if one of the two is a point.

    Without `replay`, the witnesses' values are only guessed. The witnesses of `both` may be extreme on both sides.
    """
    parts = [side for side in sides if isinstance(side, tuple)]
    joined = functools.partial(_both, symbol, sides)
    free = [part for part in parts if not is_point(part[1].answer)]
    (asked, leader), answer, solutions = (
        (free or parts)[0],
        joined(lambda each: each.answer),
        [each for _, each in parts],
    )
    split = any(each.restated is not None and each.rows for each in solutions)

    def attained(end: End) -> Attained:
        value = joined(lambda each: Interval(*[getattr(each.inner, end)] * 2)).lower
        # A witness of a relaxed problem need not give the other side the value that the whole problem does.
        faithful = len(parts) == 1 or (len(free) < 2 and leader.status in ("sharp", "estimated"))
        if not replay:
            return Attained(float(np.clip(np.nan_to_num(value), *answer)), leader, end)
        if split or (faithful and math.isfinite(value)):
            return Attained(value, leader, end)
        others = ((each, at) for _, each in [*free[::-1], *parts] for at in ENDS)
        return replayed(problem, answer, [*([(both, end)] if both else []), (leader, end), *others])

    ends = sorted(map(attained, ENDS), key=lambda each: each.value)
    sampling = Applied(symbol, [side[1] if isinstance(side, tuple) else side for side in sides])
    proves = functools.partial(joined, Solution.proves)
    found = assemble(solutions, answer, joined(lambda each: each.outer), ends, proves, sampling)
    if symbol == "/" and solutions[-1].answer.lower < 0 < solutions[-1].answer.upper:
        found = replace(found, notes=(*found.notes, "The denominator can have either sign, so the ratio is unbounded."))
    if not split:
        whole = Combined(symbol, *(side[0] if isinstance(side, tuple) else side for side in sides))
        estimated = found.status == "estimated" and len(parts) > 1
        witness = Calibrated(found.witness, whole, found.inner, problem.seed) if estimated else found.witness
        return replace(found, witness=witness)
    note = f"The parts of the query were bounded on different rows, and the witnesses apply only to {asked}."
    return replace(
        found,
        status="certified" if found.status == "sharp" and len(free) > 1 else found.status,
        notes=(*found.notes, *[note] * (len(parts) > 1)),
        restated=asked if leader.restated is None else leader.restated,
        claimed={
            end: leader.claimed.get(at.end, getattr(leader.inner, at.end)) for end, at in zip(ENDS, ends, strict=True)
        },
    )
