"""A graph, data, a query and assumptions, checked against one another."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pandas as pd

from pyrobound.assumptions import Assumption, Restrictions
from pyrobound.data import Data, Kind, read_data
from pyrobound.graph.mixed import Graph
from pyrobound.model import Reading
from pyrobound.query import Expression, Query, Var, summands, variables
from pyrobound.resolving import Encoder, rename, require_order, resolve, same_value
from pyrobound.solution import Interval

Sharing = Literal["cause", "component"]


@dataclass(frozen=True)
class Contrast:
    """An average causal effect: one outcome's mean under one dose, less its mean under another."""

    treatment: str
    outcome: str
    doses: tuple[float, float]  # treated, then control


@dataclass(frozen=True, eq=False)
class Problem:
    """What every engine takes. `graph` is the latent projection of `stated`, the graph as the user gave it."""

    stated: Graph
    graph: Graph
    data: Data
    query: Query  # in the user's labels, for showing
    expression: Expression  # in numbers and codes; its mean is sought
    assumptions: tuple[Assumption, ...]
    restrictions: Restrictions
    seed: int
    refuted: str = ""  # a declared range that the data leave; `data` has then been clipped to it

    @cached_property
    def contrast(self) -> Contrast | None:
        """The query as an average causal effect, if it is one, however it was spelled."""
        parts = sorted(summands(self.expression), key=lambda part: -part[0])
        if [weight for weight, _ in parts] != [1, -1]:
            return None
        if not all(isinstance(part, Var) and len(part.settings) == 1 for _, part in parts):
            return None
        (outcome, treatment, treated), (*names, control) = ((part.name, *part.settings[0]) for _, part in parts)
        if names != [outcome, treatment] or isinstance(treated, Var) or isinstance(control, Var):
            return None
        return Contrast(treatment, outcome, (treated, control))

    @property
    def _effect(self) -> Contrast:
        if self.contrast is None:
            raise ValueError(
                f"This engine bounds average causal effects, and {self.query} is not one. Use engine='auto'."
            )
        return self.contrast

    @property
    def treatment(self) -> str:
        return self._effect.treatment

    @property
    def outcome(self) -> str:
        return self._effect.outcome

    @property
    def doses(self) -> tuple[float, float]:
        return self._effect.doses

    @property
    def outcomes(self) -> tuple[str, ...]:
        """The variables whose values the query looks at."""
        return tuple(dict.fromkeys(each.name for each in variables(self.expression)))

    @property
    def treatments(self) -> frozenset[str]:
        """The variables that the query sets."""
        return frozenset(name for each in variables(self.expression, nested=True) for name, _ in each.settings)

    def range(self, name: str) -> Interval:
        """The declared range, or else the default one."""
        column = self.data.columns[name]
        default = (-math.inf, math.inf) if name in self.restrictions.linear else (column.low, column.high)
        return Interval(*self.restrictions.ranges.get(name, default))

    def no_assumptions(self) -> Interval:
        """Manski's interval: each outcome that was not seen may lie anywhere in its range."""
        outcome, weight = self.data.values[self.outcome], self.data.weight

        def mean(dose: float, fill: float) -> float:
            seen = (self.data.values[self.treatment] == dose) & ~np.isnan(outcome)
            return float(weight @ np.where(seen, outcome, fill))

        (treated, control), (low, high) = self.doses, self.range(self.outcome)
        return Interval(mean(treated, low) - mean(control, high), mean(treated, high) - mean(control, low))


def project(graph: Graph, sharing: Sharing) -> Graph:
    """The latent projection, with one hidden cause for each that was stated, or for each c-component."""
    if sharing not in ("cause", "component"):
        raise ValueError(f"sharing={sharing!r} is unknown. Choose 'cause' or 'component'.")
    return graph.project() if sharing == "cause" else graph.with_merged_causes()


def load(reading: Reading, frame: pd.DataFrame, kinds: Mapping[str, Kind] | None, **options: Any) -> Data:
    """The columns of a model's observed variables."""
    kinds = {resolve(reading, name, "kinds="): kind for name, kind in (kinds or {}).items()}
    return read_data(
        frame.rename(columns=str), reading.graph.observed, kinds=kinds, supports=reading.supports, **options
    )


def pose(
    reading: Reading,
    frame: pd.DataFrame,
    query: Query,
    assume: Iterable[Assumption] | Assumption = (),
    *,
    sharing: Sharing = "cause",
    kinds: Mapping[str, Kind] | None = None,
    seed: int = 0,
    **row_options: str | None,
) -> Problem:
    """Check the inputs against one another. `row_options` are `counts`, `weights` and `cluster`."""
    if not isinstance(query, Query):
        raise TypeError(f"The query is a {type(query).__name__}. Pass one query, such as ace('x', 'y') or E(Var('y')).")
    named = Query(rename(reading, query.expression))
    outcomes = [each.name for each in variables(named.expression)]
    assumptions, restrictions = restrict(reading, assume)
    graph = project(reading.graph, sharing)

    def read(source: pd.DataFrame) -> Data:
        return load(reading, source, kinds, may_be_missing=outcomes, seed=seed, **row_options)

    data = read(frame)
    for name in (*restrictions.ranges, *restrictions.linear):
        require_order(data.columns[name])
    outside, refuted = _outside_ranges(data, restrictions)
    if outside:
        frame = frame.rename(columns=str)
        data = read(frame.assign(**{name: frame[name].astype(float).clip(*ends) for name, ends in outside.items()}))
    expression = Encoder(reading, graph, data, restrictions)(query)
    problem = Problem(reading.graph, graph, data, named, expression, assumptions, restrictions, seed, refuted)
    if problem.contrast and problem.doses[0] == problem.doses[1]:
        raise ValueError(f"The treated and control levels are the same in {named}. Give two different levels.")
    for outcome in outcomes:
        low, high = problem.range(outcome)
        if low == high:
            raise ValueError(
                f"The outcome {outcome!r} is {low:g} in every row, so the data do not show what else it can be. "
                f"Declare that, as in assume=[Range({outcome!r}, 0, 1)]."
            )
    return problem


def restrict(
    reading: Reading, assume: Iterable[Assumption] | Assumption
) -> tuple[tuple[Assumption, ...], Restrictions]:
    """The assumptions under their columns' names, and what they amount to together."""
    assumptions, restrictions = [], Restrictions()
    for entry in [assume] if isinstance(assume, Assumption | str) else assume:
        if not isinstance(entry, Assumption):
            raise TypeError(f"assume= holds {entry!r}. It takes assumptions, such as Range('y', 0, 1) or Linear('y').")
        assumptions.append(replace(entry, variable=resolve(reading, entry.variable, repr(entry))))
        restrictions = assumptions[-1].restrict(restrictions)
    return tuple(assumptions), restrictions


def _outside_ranges(data: Data, restrictions: Restrictions) -> tuple[dict[str, tuple[float, float]], str]:
    """The declared ranges that the data leave, and what to say if that is by more than rounding."""
    outside, refuted = {}, ""
    for name, (low, high) in restrictions.ranges.items():
        values = data.values[name]
        beyond = (values < low) | (values > high)
        if beyond.any():
            outside[name] = (low, high)
        for end in filter(math.isfinite, (low, high)):
            beyond &= ~same_value(values, end)
        if beyond.any():
            refuted = (
                f"Range({name!r}, {low:g}, {high:g}): {data.weight[beyond].sum():.2%} of the data lie outside it, "
                f"as {name} runs from {np.nanmin(values):.6g} to {np.nanmax(values):.6g}. Widen the range or check "
                "the units"
            )
    return outside, refuted
