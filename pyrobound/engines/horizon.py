"""A censored time, cut off where the query stops looking at it. A row that was followed that far is then complete."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from pyrobound.assumptions import Assumption, OfEquation, Range, restrictions_of
from pyrobound.data import Data
from pyrobound.data.columns import read_column
from pyrobound.nuisance.means import fills_table
from pyrobound.problem import Problem
from pyrobound.query import Apply, Expression, Mean, Var, evaluate, summands, variables
from pyrobound.query.spans import span
from pyrobound.relaxations import RECORDS, kinds, using, without_slopes
from pyrobound.solution import Interval


@dataclass(frozen=True)
class Horizon:
    """Every time from `start` on is written as `top`. With a `bottom`, every earlier one is written as that."""

    time: float = math.inf
    start: float = math.inf  # the horizon, or the next number after it
    top: float = math.inf
    bottom: float | None = None

    @classmethod
    def of(cls, problem: Problem, name: str) -> Horizon:
        """The earliest from which neither the query nor any assumption tells times apart."""
        if problem.graph.children(name) & problem.involved or not all(_allows(at, name) for at in problem.assumptions):
            return cls()
        queries, (low, high) = (problem.encoded, *problem.restrictions.excesses), problem.range(name)
        parts = [part for query in queries for mean in query.means() for part in mean.parts]
        # A limit on a slope holds for the lesser of a time and a number, and for no function with a jump.
        jumps = without_slopes(problem, lambda variable, _: variable == name) is problem
        step = problem.data.columns[name].spread
        for time in sorted({each for part in parts for each in _numbers(part) if low < each < high}):
            for start in (time, math.nextafter(time, math.inf))[: 1 + jumps]:
                if all(_flat(part, name, start, math.inf) for part in parts):
                    event = jumps and all(_flat(at, name, -math.inf, math.nextafter(start, -math.inf)) for at in parts)
                    top = time if start == time else min(time + step, high)
                    return cls(time, start, top, max(time - step, low) if event else None)
        return cls()

    def restate(self, problem: Problem, name: str, limits: Interval) -> Problem:
        """`limits` is the range of the time. It is declared, since the sample's own extremes are no guide."""
        # Where any record may be wrong, so may a lower limit.
        rows, trusted = problem.data, not any(kinds(each) & RECORDS for each in problem.assumptions)
        data, encoded = rows.once((self, name, trusted), lambda: self._rows(rows, name, trusted)), problem.encoded
        if self._needless(problem, name, data):
            data = rows.once(("followed", name), lambda: rows.with_column(name, rows.followed(name), "continuous"))
        elif self.top < math.inf:
            limits = Interval(limits.lower, self.top)
            # An event that no row shows stays an event, so that the interval allows for one more row.
            if np.ptp(data.values[name]) != 0:
                encoded = encoded.with_means(functools.partial(self._linear, name))
        kept = [each for each in problem.assumptions if name not in restrictions_of([each]).ranges]
        declared = self.bottom is None and (name in problem.restrictions.ranges or name not in problem.rangeless)
        return replace(
            problem.with_data(data),
            encoded=encoded,
            assumptions=(*kept, Range(name, *limits)) if declared else tuple(kept),
        )

    def _needless(self, problem: Problem, name: str, merged: Data) -> bool:
        """A fitted adjustment takes any function of complete times, and its witness would fit a heap of them poorly."""
        causes = merged.ordered(problem.relevant - {name})
        adjusted = using(problem) is problem and len(problem.graph.component(name)) == 1
        capped = self.bottom is None and self.start == self.time < math.inf
        return adjusted and capped and not merged.incomplete and not fills_table(merged, causes)

    def note(self, name: str) -> str:
        if self.bottom is not None:
            event = f"{name} {'>=' if self.start == self.time else '>'} {self.time:.6g}"
            return (
                f"The witnesses give {name} two values, {self.top:.4g} for {event} and {self.bottom:.4g} for the rest."
            )
        return f"The witnesses do not describe {name} beyond {self.time:.6g}." * (self.top < math.inf)

    def _rows(self, data: Data, name: str, trusted: bool) -> Data:
        times, floors = data.values[name], data.floors[name]
        beyond = (times >= self.start) | (floors >= self.time)
        if self.bottom is not None:
            levels = [self.bottom, self.top]
            column, _ = read_column(name, pd.Series(levels), np.ones(2), 2, None, ())
            values, floors = np.where(beyond, self.top, 0 * times + self.bottom), np.full(len(data), -np.inf)
        else:
            # A table of levels would have no place for the lower limits.
            followed = pd.Series(np.where(beyond, self.top, data.followed(name)))
            column, _ = read_column(name, followed, data.weight, data.size, "continuous", ())
            values, floors = np.where(beyond, self.top, times), np.where(beyond | (not trusted), -np.inf, floors)
        found = replace(data, columns={**data.columns, name: column}, values={**data.values, name: values})
        return replace(found, floors={**data.floors, name: floors})

    def _linear(self, name: str, mean: Mean) -> Mean:
        """The same mean of the rewritten time, as a sum of its potential outcomes where it is one."""

        def linear(part: Any) -> Any:
            read = list({repr(each): each for each in variables(part)}.values())
            if len(read) != 1 or read[0].name != name:
                return part
            if self.bottom is None:
                capped = isinstance(part, Apply) and part.symbol == "minimum" and isinstance(part.left, Var)
                return read[0] if capped and isinstance(part.right, float) and part.right == self.top else part
            no, yes = (float(evaluate(part, lambda _, at=at: at)) for at in (self.bottom, self.top))  # type: ignore[misc]
            return no + (yes - no) / (self.top - self.bottom) * (read[0] - self.bottom)

        terms = [weight * linear(part) for weight, part in summands(mean.expression)]
        return Mean(sum(terms[1:], terms[0]), mean.given)


def outlived(problem: Problem) -> Problem:
    """If every censored row was followed past all that the query tells apart, its time of leaving does as its time."""
    data = problem.data
    for name in data.ordered(data.incomplete.intersection(data.floors)):
        least = data.floors[name][np.isnan(data.values[name])].min()
        if using(problem, "gammas", "partial_r2") is problem and Horizon.of(problem, name).time < least:
            filled = functools.partial(data.with_column, name, data.followed(name), "continuous")
            rows = data.once(("followed", name), filled)
            return problem.with_data(rows)
    return problem


def _allows(assumption: Assumption, name: str) -> bool:
    """Whether it holds of a rising function of the time too."""
    elsewhere = isinstance(assumption, OfEquation) and assumption.variable != name
    # The shares of `PartialR2` are those of the query's own function of the time.
    allowed = {"ranges", "slopes", "gammas", "partial_r2", "excesses", "censored", *RECORDS}
    return elsewhere or kinds(assumption) <= allowed


def _numbers(part: Any) -> Iterator[float]:
    if isinstance(part, Apply):
        yield from (*_numbers(part.left), *_numbers(part.right))
    elif not isinstance(part, Expression):
        yield float(part)


def _flat(part: Any, name: str, low: float, high: float) -> bool:
    """Whether the expression is the same for all times in this interval."""
    names = {each.name for each in variables(part, nested=True)}
    if name not in names:
        return True
    if names == {name} and np.equal(*span(part, lambda _: (low, high))):
        return True
    return isinstance(part, Apply) and _flat(part.left, name, low, high) and _flat(part.right, name, low, high)
