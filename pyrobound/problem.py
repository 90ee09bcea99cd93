"""A graph, data, a query and assumptions, checked against one another."""

from __future__ import annotations

import difflib
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, Literal

import numpy as np
import pandas as pd

from pyrobound.assumptions import Assumption, Restrictions
from pyrobound.data import Column, Data, Floats, Kind, read_data
from pyrobound.graph.mixed import Graph
from pyrobound.model import Reading
from pyrobound.query import AverageEffect
from pyrobound.solution import Interval

Sharing = Literal["cause", "component"]

# Single precision's relative error. Data and interventions pass through float32 tensors, so closer values are equal.
ROUNDING = 2.0**-23


@dataclass(frozen=True, eq=False)
class Problem:
    """What every engine takes. `graph` is the latent projection of `stated`, the graph as the user gave it."""

    stated: Graph
    graph: Graph
    data: Data
    query: AverageEffect
    doses: tuple[float, float]  # treated, then control, as numbers or codes
    assumptions: tuple[Assumption, ...]
    restrictions: Restrictions
    seed: int
    refuted: str = ""  # a declared range that the data leave; `data` has then been clipped to it

    @property
    def treatment(self) -> str:
        return self.query.treatment

    @property
    def outcome(self) -> str:
        return self.query.outcome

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
    query: AverageEffect,
    assume: Iterable[Assumption] | Assumption = (),
    *,
    sharing: Sharing = "cause",
    kinds: Mapping[str, Kind] | None = None,
    seed: int = 0,
    **row_options: str | None,
) -> Problem:
    """Check the inputs against one another. `row_options` are `counts`, `weights` and `cluster`."""
    if not isinstance(query, AverageEffect):
        raise TypeError(f"The query is a {type(query).__name__}. Pass one query, such as pyrobound.ace('x', 'y').")
    treatment, outcome = (resolve(reading, name, "The query") for name in (query.treatment, query.outcome))
    if treatment == outcome:
        raise ValueError(f"{treatment!r} is both the treatment and the outcome. Name two different variables.")
    query = replace(query, treatment=treatment, outcome=outcome)
    assumptions, restrictions = restrict(reading, assume)
    graph = project(reading.graph, sharing)

    def read(source: pd.DataFrame) -> Data:
        return load(reading, source, kinds, may_be_missing=[outcome], seed=seed, **row_options)

    data = read(frame)
    for name in (outcome, *restrictions.ranges, *restrictions.linear):
        _require_order(data.columns[name])
    outside, refuted = _outside_ranges(data, restrictions)
    if outside:
        frame = frame.rename(columns=str)
        data = read(frame.assign(**{name: frame[name].astype(float).clip(*ends) for name, ends in outside.items()}))
    doses = _doses(query, data, restrictions, linear=graph.children(treatment) <= restrictions.linear)
    problem = Problem(reading.graph, graph, data, query, doses, assumptions, restrictions, seed, refuted)
    low, high = problem.range(outcome)
    if low == high:
        raise ValueError(
            f"The outcome {outcome!r} is {low:g} in every row, so the data do not show what else it can be. "
            f"Declare that, as in assume=[Range({outcome!r}, 0, 1)]."
        )
    return problem


def resolve(reading: Reading, name: str, where: str) -> str:
    """The column that a site, input or column name stands for."""
    graph = reading.graph
    if name in graph.observed:
        return name
    if name in reading.aliases:
        return reading.aliases[name]
    if name in graph.hidden or name in graph.parameters:
        role = "hidden: no column of the data is read for it" if name in graph.hidden else "a parameter"
        raise ValueError(f"{where} names {name!r}, which is {role}. Name one of {list(graph.observed)}.")
    close = difflib.get_close_matches(str(name), [*graph.observed, *reading.aliases], n=1)
    hint = f"Did you mean {close[0]!r}?" if close else f"Its observed variables are {list(graph.observed)}."
    raise ValueError(f"{where} names {name!r}, which is not in the model. {hint}")


def same_value(values: Floats, value: float) -> Any:
    """Where `values` equal `value`, up to the rounding of single precision."""
    return np.abs(values - value) <= ROUNDING * abs(value)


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


def _require_order(column: Column) -> None:
    if not column.ordered:
        name = column.name
        raise ValueError(
            f"{name!r} is {column.describe()}. Unordered labels have no mean or range. Make a boolean column, such as "
            f"data[{name!r}] == {column.levels[-1]!r}, or map the labels to numbers."
        )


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


def _doses(query: AverageEffect, data: Data, restrictions: Restrictions, linear: bool) -> tuple[float, float]:
    name, column = query.treatment, data.columns[query.treatment]
    if query.treated is None:
        if not (column.discrete and set(column.levels) <= {0, 1}):
            raise ValueError(
                f"The treatment {name!r} is {column.describe()}. Say which two levels to compare: "
                f"ace({name!r}, {query.outcome!r}, treated, control)."
            )
        query = replace(query, treated=1, control=0)

    def dose(level: Any) -> float:
        if column.labelled and level in column.levels:
            return float(column.levels.index(level))
        if not column.labelled and isinstance(level, Real | np.bool_) and math.isfinite(level):
            value, candidates = float(level), column.points if column.discrete else data.values[name]
            nearest = float(candidates[np.abs(candidates - value).argmin()])
            if same_value(np.array(nearest), value):
                return nearest
            low, high = restrictions.ranges.get(name, (column.low, column.high))
            between = (
                name in restrictions.ranges
                or column.kind == "continuous"
                or (column.kind == "count" and value.is_integer())
            )
            if (between and low <= value <= high) or (linear and name not in restrictions.ranges):
                return value
        fix = (
            "Use one of its levels" if column.labelled else f"Use such a value, or declare a Range({name!r}, low, high)"
        )
        raise ValueError(f"The treatment level {level!r} cannot occur: {name!r} is {column.describe()}. {fix}.")

    treated, control = dose(query.treated), dose(query.control)
    if treated == control:
        raise ValueError(f"The treated and control levels are both {query.treated!r}. Give two different levels.")
    return treated, control
