"""From the user's names and labels to columns and codes."""

from __future__ import annotations

import difflib
import math
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from pyrobound.assumptions import Restrictions
from pyrobound.data import Column, Data, Floats
from pyrobound.graph.mixed import Graph
from pyrobound.model import Reading
from pyrobound.query import ARITHMETIC, COMPARISONS, LOGIC, Apply, Expression, Query, Var

# Single precision's relative error. Data and interventions pass through float32 tensors, so closer values are equal.
ROUNDING = 2.0**-23


def same_value(values: Floats, value: float) -> Any:
    """Where `values` equal `value`, up to the rounding of single precision."""
    return np.abs(values - value) <= ROUNDING * abs(value)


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


def rename(reading: Reading, part: Any) -> Any:
    """An expression under its columns' names."""
    if isinstance(part, Apply):
        return Apply(part.symbol, rename(reading, part.left), rename(reading, part.right))
    if not isinstance(part, Var):
        return part
    renamed = Var(resolve(reading, part.name, "The query"))
    for given, level in part.settings:
        name, level = resolve(reading, given, "The query"), rename(reading, level)
        if name == renamed.name:
            raise ValueError(f"{name!r} is both the treatment and the outcome. Name two different variables.")
        if isinstance(level, Expression) and not (isinstance(level, Var) and level.name == name):
            raise ValueError(f"{name!r} is set to {level}. Set it to a level, or to one of its own potential outcomes.")
        renamed = renamed.do({name: level})
    return renamed


def require_order(column: Column) -> None:
    if not column.ordered:
        name = column.name
        raise ValueError(
            f"{name!r} is {column.describe()}. Unordered labels have no mean or range. Make a boolean column, such as "
            f"data[{name!r}] == {column.levels[-1]!r}, or map the labels to numbers."
        )


@dataclass(frozen=True)
class Encoder:
    """Checks a query against the data, and turns its labels into codes."""

    reading: Reading
    graph: Graph
    data: Data
    restrictions: Restrictions

    def __call__(self, query: Query) -> Expression:
        if query.binary:
            column = self.data.columns[resolve(self.reading, query.binary, "The query")]
            if not (column.discrete and set(column.levels) <= {0, 1}):
                raise ValueError(
                    f"The treatment {column.name!r} is {column.describe()}. Say which two levels to compare: "
                    "ace(treatment, outcome, treated, control)."
                )
        for event in query.events:
            self._event(rename(self.reading, event))
        return self._number(rename(self.reading, query.expression))

    def _number(self, part: Any) -> Any:
        if isinstance(part, Var):
            require_order(self.data.columns[part.name])
            return self._outcome(part)
        if not isinstance(part, Apply):
            if not (isinstance(part, Real | np.bool_) and math.isfinite(part)):
                raise ValueError(
                    f"The query computes with {part!r}. Use a finite number, or compare it with a variable."
                )
            return float(part)
        if part.symbol in COMPARISONS:
            return self._comparison(part)
        encode = self._event if part.symbol in LOGIC else self._number
        return Apply(part.symbol, encode(part.left), encode(part.right))

    def _event(self, part: Any) -> Any:
        if isinstance(part, Var) and self.data.columns[part.name].levels == (0, 1):
            return self._outcome(part)
        if not isinstance(part, Apply) or part.symbol in ARITHMETIC:
            raise ValueError(
                f"{part} is not an event. Compare it with something, and put brackets round each comparison."
            )
        return self._number(part)

    def _comparison(self, part: Apply) -> Apply:
        sides = (part.left, part.right)
        columns = [self.data.columns[side.name] for side in sides if isinstance(side, Var)]
        if not columns or any(isinstance(side, Apply) for side in sides):
            return Apply(part.symbol, *map(self._number, sides))
        equality = part.symbol in ("==", "!=")
        for column in () if equality else columns:
            require_order(column)
        if (
            any(column.labelled for column in columns)
            and not set(columns[0].levels) <= {0, 1}
            and columns[0].levels != columns[-1].levels
        ):
            raise ValueError(f"{part} compares variables with different labels. Compare each with a label instead.")

        def encode(side: Any) -> Any:
            if isinstance(side, Var):
                return self._outcome(side)
            return (
                self._level(columns[0].name, side, "level") if equality or isinstance(side, str) else self._number(side)
            )

        return Apply(part.symbol, *map(encode, sides))

    def _outcome(self, outcome: Var) -> Var:
        settings = [
            (name, self._outcome(level) if isinstance(level, Var) else self._level(name, level, "treatment level"))
            for name, level in outcome.settings
        ]
        return Var(outcome.name, tuple(sorted(settings, key=lambda setting: setting[0])))

    def _level(self, name: str, level: Any, role: str) -> float:
        column, ranges = self.data.columns[name], self.restrictions.ranges
        if column.labelled and level in column.levels:
            return float(column.levels.index(level))
        if not column.labelled and isinstance(level, Real | np.bool_) and math.isfinite(level):
            value, candidates = float(level), column.points if column.discrete else self.data.values[name]
            nearest = float(candidates[np.nanargmin(np.abs(candidates - value))])
            if same_value(np.array(nearest), value):
                return nearest
            low, high = ranges.get(name, (column.low, column.high))
            between = name in ranges or column.kind == "continuous" or (column.kind == "count" and value.is_integer())
            children = self.graph.children(name)
            linear = children and children <= self.restrictions.linear
            if (between and low <= value <= high) or (linear and name not in ranges):
                return value
        fix = (
            "Use one of its levels" if column.labelled else f"Use such a value, or declare a Range({name!r}, low, high)"
        )
        raise ValueError(f"The {role} {level!r} cannot occur: {name!r} is {column.describe()}. {fix}.")
