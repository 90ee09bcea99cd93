"""From the user's names and labels to columns and codes."""

from __future__ import annotations

import difflib
import itertools
import math
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from pyrobound.assumptions import Restrictions, VectorNamed
from pyrobound.data import Column, Data, Floats
from pyrobound.graphs.mixed import Graph
from pyrobound.model import Reading
from pyrobound.query import Along, Apply, Expression, Mean, Query, Var
from pyrobound.query.expressions import COMPARISONS, LOGIC, summands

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
    if name in reading.columns:
        error = VectorNamed(f"{where} names the vector {name!r}. Name one of its columns, {[*reading.columns[name]]}.")
        error.columns = tuple(reading.columns[name])
        raise error
    if name in graph.hidden or name in graph.parameters:
        role = "hidden: no column of the data is read for it" if name in graph.hidden else "a parameter"
        proxy = f", or give its proxy in Mismeasured({name!r}, rate, proxy=...)" * (name in graph.hidden)
        raise ValueError(f"{where} names {name!r}, which is {role}. Name one of {list(graph.observed)}{proxy}.")
    close = difflib.get_close_matches(str(name), [*graph.observed, *reading.aliases], n=1)
    hint = f"Did you mean {close[0]!r}?" if close else f"Its observed variables are {list(graph.observed)}."
    raise ValueError(f"{where} names {name!r}, which is not in the model. {hint}")


def rename(reading: Reading, part: Any) -> Any:
    """An expression under its columns' names, with vectors and paths written out."""
    if isinstance(part, Apply):
        return Apply(part.symbol, rename(reading, part.left), rename(reading, part.right))
    if isinstance(part, Along):
        return _nest(reading, part)
    if not isinstance(part, Var):
        return part
    renamed = Var(resolve(reading, part.name, "The query"))
    for given, level in (each for setting in part.settings for each in _components(reading, *setting)):
        name = resolve(reading, given, "The query")
        if name == renamed.name:
            raise ValueError(f"{name!r} is both the treatment and the outcome. Name two different variables.")
        renamed = renamed.do({name: rename(reading, level)})
    return renamed


def rename_mean(reading: Reading, mean: Mean) -> Mean:
    events = tuple(rename(reading, event) for event in mean.events)
    return Mean(rename(reading, mean.expression), rename(reading, mean.given), events, mean.binary)


def _components(reading: Reading, name: str, level: Any) -> list[tuple[str, Any]]:
    """A vector's setting, as one for each of its columns."""
    columns = reading.columns.get(name, ())
    if len(columns) < 2:
        return [(name, level)]
    if isinstance(level, Var) and level.name == name:
        return [(column, Var(column, level.settings)) for column in columns]
    if isinstance(level, Expression) or np.shape(level) not in ((), (len(columns),)):
        raise ValueError(f"{name!r} is the vector {list(columns)}. Set it to one value, or to one for each column.")
    return list(zip(columns, np.broadcast_to(np.array(level, object), len(columns)).tolist(), strict=True))


def _nest(reading: Reading, along: Along) -> Var:
    graph = reading.graph.project()
    steps = ([reading.columns.get(name) or [resolve(reading, name, "paths=")] for name in path] for path in along.paths)
    paths = {path for choices in steps for path in itertools.product(*choices)}
    for tail, head in {edge for path in paths for edge in itertools.pairwise(path)} - set(graph.edges):
        raise ValueError(f"paths= has the step {tail} -> {head}, which is not an edge of the graph. Correct the path.")
    treatment, *_, outcome = min(paths)

    def value(route: tuple[str, ...]) -> Any:
        """The value of the route's first variable, as the rest of the route sees it."""
        if route[0] == treatment:
            return along.treated if route in paths else along.control
        if not any(path[-len(route) :] == route for path in paths):
            return Var(route[0]).do({treatment: along.control})
        moved = sorted(graph.parents(route[0]) & graph.descendants(treatment))
        return Var(route[0]).do({parent: value((parent, *route)) for parent in moved})

    return value((outcome,))


def require_order(column: Column) -> None:
    if not column.ordered:
        name = column.name
        raise ValueError(
            f"{name!r} is {column.describe()}. Unordered labels have no mean or range. Make a boolean column, such as "
            f"data[{name!r}] == {column.levels[-1]!r}, or map the labels to numbers."
        )


def as_threshold(part: Apply, data: Data) -> Apply:
    """A comparison of one continuous variable, such as `2 * y - 1 > 0`, in the one form that the solvers know."""
    terms = list(summands(Apply("-", part.left, part.right)))
    read = [(weight, each) for weight, each in terms if isinstance(each, Expression)]
    if len(read) != 1 or not isinstance(read[0][1], Var) or data.discrete([read[0][1].name]) or not read[0][0]:
        return part
    ((slope, variable),), constant = read, sum(weight for weight, each in terms if not isinstance(each, Expression))
    sides = variable, -constant / slope + 0.0
    return Apply(part.symbol, *sides[:: 1 if slope > 0 else -1])


@dataclass(frozen=True)
class Encoder:
    """Checks a query against the data, and turns its labels into codes."""

    reading: Reading
    graph: Graph
    data: Data
    restrictions: Restrictions

    def __call__(self, query: Query) -> Query:
        return query.with_means(lambda mean: self._mean(rename_mean(self.reading, mean)))

    def _mean(self, mean: Mean) -> Mean:
        for name in (each for given in mean.binary for each, _ in _components(self.reading, given, 0)):
            column = self.data.columns[resolve(self.reading, name, "The query")]
            if not (column.discrete and set(column.levels) <= {0, 1}):
                raise ValueError(
                    f"{column.name!r} is {column.describe()}. Say which two levels to compare, as in "
                    "ace(treatment, outcome, treated, control). An outcome of pns, pn or ps must be 0/1 or boolean."
                )
        for event in mean.events:
            self._event(event)
        return Mean(self._number(mean.expression), None if mean.given is None else self._event(mean.given))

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
        if not isinstance(part, Apply) or part.symbol not in (*COMPARISONS, *LOGIC):
            raise ValueError(
                f"{part} is not an event. Compare it with something, and put parentheses around each comparison."
            )
        return self._number(part)

    def _comparison(self, part: Apply) -> Apply:
        sides = (part.left, part.right)
        columns = [self.data.columns[side.name] for side in sides if isinstance(side, Var)]
        if not columns or any(isinstance(side, Apply) for side in sides):
            return as_threshold(Apply(part.symbol, *map(self._number, sides)), self.data)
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
            if equality or isinstance(side, str):
                return self._level(columns[0].name, side, "level")
            # In single precision, the value that was meant as 0.1 lies above it.
            values, cut = self.data.values[columns[0].name], self._number(side)
            return next(iter(values[same_value(values, cut) & (values == np.float32(cut))].tolist()), cut)

        return Apply(part.symbol, *map(encode, sides))

    def _outcome(self, outcome: Var) -> Var:
        settings = [(name, self._setting(name, level)) for name, level in outcome.settings]
        return Var(outcome.name, tuple(sorted(settings, key=lambda setting: setting[0])))

    def _setting(self, name: str, level: Any) -> Any:
        if not isinstance(level, Expression):
            return self._level(name, level, "treatment level")
        if isinstance(level, Var) and level.name == name:
            return self._outcome(level)
        column = self.data.columns[name]
        if column.levels == (0, 1):
            return self._event(level)
        if column.labelled or not column.ordered:
            raise ValueError(f"{name!r} is set to {level}. Set it to a level, or to one of its own potential outcomes.")
        return self._number(level)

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
