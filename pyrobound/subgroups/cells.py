"""Subgroups that are each bounded by themselves, as the query with one more condition."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any, Protocol

import numpy as np
import pandas as pd

from pyrobound.data import Column, Data, Floats, Ints, Values, quantiles
from pyrobound.inference.simultaneous import bonferroni_level
from pyrobound.problem import Problem
from pyrobound.query import Expression, Mean, Query, Var
from pyrobound.solution import Interval, Solution
from pyrobound.subgroups.trees import between_cuts, in_full

Bins = int | Mapping[str, int | Sequence[float]] | None


class Answer(Protocol):
    """What is needed here of a result."""

    @property
    def _problem(self) -> Problem: ...

    @property
    def _solution(self) -> Solution: ...

    def _solve(self, problem: Problem) -> Solution: ...

    def _report(self, problem: Problem, solution: Solution) -> Answer: ...

    def confidence(self, level: float = ...) -> Interval: ...


@dataclass(frozen=True, eq=False)
class Grouping:
    """A covariate's levels, or with `cuts` the intervals (a, b] between those."""

    column: Column
    cuts: Floats | None = None

    def codes(self, values: Floats) -> Ints:
        return self.column.index(values) if self.cuts is None else np.searchsorted(self.cuts, values)

    @property
    def points(self) -> Floats:
        """A value in each group."""
        return self.column.points if self.cuts is None else np.append(self.cuts, self.column.high)

    @property
    def labels(self) -> pd.Index:
        column = self.column
        if self.cuts is None:
            return pd.Index(column.levels, name=column.name)
        edges = [column.low, *self.cuts, column.high]
        # Enough decimals to give the narrowest group's width to four digits.
        decimals = max(3 - math.floor(math.log10(min(np.diff(np.unique(edges)), default=1))), 0)
        first, *later = itertools.pairwise(in_full(round(float(each), decimals) + 0.0) for each in edges)
        shown = ["[{}, {}]".format(*first), *("({}, {}]".format(*each) for each in later)]
        return pd.Index(shown, name=column.name)

    def events(self, code: int) -> list[Expression]:
        if self.cuts is None:
            return [Var(self.column.name) == float(self.column.points[code])]
        return between_cuts(self.column.name, self.cuts, code, code)


def groupings(data: Data, names: Sequence[str], bins: Bins) -> list[Grouping] | None:
    """None, if some covariate has neither levels nor bins."""
    columns = [data.columns[name] for name in names]
    asked = bins if isinstance(bins, Mapping) else {}
    if bins is not None and not isinstance(bins, Mapping):
        count = _count(bins)
        asked = {
            each.name: count
            for each in columns
            if not each.labelled and each.ordered and not 0 < len(each.levels) <= count
        }
    for name in set(asked) - set(names):
        raise ValueError(f"bins= names {name!r}, which is not among the covariates {list(names)}. Add it to by().")
    found = [Grouping(each, _cuts(data, each, asked[each.name]) if each.name in asked else None) for each in columns]
    if not (unbinned := [each.column.name for each in found if each.cuts is None and not each.column.discrete]):
        return found
    if asked:
        raise ValueError(f"bins= leaves out {unbinned[0]!r}, which has no levels of its own. Give it bins too.")
    return None


def _count(bins: Any) -> int:
    if not isinstance(bins, Integral) or int(bins) < 2:
        raise ValueError(
            f"bins={bins!r} is not a number of groups. Give two or more, or cut points as {{'age': [40, 60]}}."
        )
    return int(bins)


def _cuts(data: Data, column: Column, asked: Any) -> Floats:
    if column.labelled or not column.ordered:
        raise ValueError(f"bins= names {column.name!r}, which holds labels. Merge them in the frame instead.")
    values = data.values[column.name]
    if isinstance(asked, Real | str):
        shares, seen = np.linspace(0, 1, min(_count(asked), len(data)) + 1)[1:-1], ~np.isnan(values)
        cuts = np.unique(quantiles(values[seen], data.weight[seen], shares))
        return cuts[cuts < column.high]
    cuts = np.unique(np.asarray(asked, float))
    if not ((column.low <= cuts) & (cuts < column.high)).all():
        raise ValueError(
            f"bins= cuts {column.name!r} at {cuts.tolist()}, and it runs from {column.low:g} to {column.high:g}. Give "
            "only the cut points inside that range."
        )
    return cuts


def occupied(data: Data, groups: Sequence[Grouping]) -> list[tuple[int, ...]]:
    recorded = data.recorded([each.column.name for each in groups])
    codes = [each.codes(data.values[each.column.name][recorded]) for each in groups]
    return [*map(tuple, np.unique(np.transpose(codes), axis=0).tolist())]


def among(query: Query, events: Sequence[Expression]) -> Query:
    def narrowed(mean: Mean) -> Mean:
        conditions = [*([] if mean.given is None else [mean.given]), *events]
        return replace(mean, given=functools.reduce(operator.and_, conditions)) if conditions else mean

    return query.with_means(narrowed)


class CellBounds:
    """Gives NaN for a subgroup without rows. With no `groups`, every unit has the bounds of `result`."""

    banded, unrecorded = True, 0.0

    def __init__(self, result: Answer, groups: Sequence[Grouping]) -> None:
        problem, self.groups = result._problem, groups
        self._answers: dict[tuple[int, ...], Answer] = {} if groups else {(): result}
        for cell in occupied(problem.data, groups) if groups else ():
            pairs = list(zip(groups, cell, strict=True))
            events = [event for group, code in pairs for event in group.events(code)]
            asked = replace(problem, encoded=among(problem.encoded, events))
            try:
                self._answers[cell] = result._report(asked, result._solve(asked))
            except ValueError as error:
                place = " and ".join(f"{group.column.name} is {group.labels[code]}" for group, code in pairs)
                error.add_note(f"This is in the subgroup where {place}.")
                raise

    def __call__(self, values: Values, level: float | None = None, simultaneous: bool = False) -> Floats:
        if level is not None and simultaneous:
            level = bonferroni_level(level, len(self._answers))
        found = np.full((2, len(next(iter(values.values())))), np.nan)
        codes = [each.codes(values[each.column.name]) for each in self.groups]
        for cell, answer in self._answers.items():
            inside = np.all([np.ones(found.shape[1]), *map(np.equal, codes, cell)], axis=0)
            found[:, inside] = np.array(answer._solution.answer if level is None else answer.confidence(level))[:, None]
        return found
