"""A part of a query as copies with an axis each, and a table of payoffs."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pyrobound.data import Floats
from pyrobound.exact.tables import Array, Picked, require_room
from pyrobound.graphs.mixed import Graph
from pyrobound.query import Expression, Var, evaluate, variables
from pyrobound.query.spans import Span, span
from pyrobound.query.worlds import Worlds
from pyrobound.solution import Unsuitable


@dataclass(frozen=True)
class Fixed:
    """An input that is set to a level, given by its place in the variable's domain."""

    level: int


@dataclass(frozen=True, eq=False)
class EquationCopy:
    """A variable's equation, run on these inputs. Each is `Fixed`, or the axis of another copy."""

    axis: Hashable
    variable: str
    inputs: Mapping[str, Hashable]


@dataclass(frozen=True, eq=False)
class Term:
    """`origin` plus the mean of `payoff`, whose least value is zero. The copies come causes first."""

    copies: tuple[EquationCopy, ...]
    origin: float
    payoff: Array
    one_world: bool


@dataclass(frozen=True, eq=False)
class Bins:
    """The least and the most value that each level of some variables stands for.

    A payoff is the least in its bins on `side` 0, and the most on side 1. With no side it is that of the levels.
    """

    edges: Mapping[str, Span] = field(default_factory=dict)
    side: int | None = None


def unfold(weight: float, part: Any, graph: Graph, domains: Mapping[str, Floats], bins: Bins) -> Term:
    worlds = Worlds(graph, part)
    asked = {worlds.of(outcome): outcome.name for outcome in variables(part)}
    sources: dict[object, Hashable] = {}
    copies: list[EquationCopy] = []
    for copy in worlds.copies:
        if isinstance(copy.level, Expression):
            raise Unsuitable(f"{copy.variable!r} is set to {copy.level}, and not to a level or a potential outcome")
        if copy.level is None:
            sources[copy] = len(copies)
            copies.append(
                EquationCopy(len(copies), copy.variable, {name: sources[at] for name, at in copy.inputs.items()})
            )
        else:
            sources[copy] = Fixed(int(np.searchsorted(domains[copy.variable], copy.level)))
    names = {sources[copy]: name for copy, name in asked.items()}
    shape = [len(domains[name]) for name in names.values()]
    require_room(math.prod(shape), "The query")

    def grid(outcome: Var, values: Floats) -> Floats:
        return Array((sources[worlds.of(outcome)],), values).along(tuple(names))

    def edges(outcome: Var) -> Span:
        low, high = bins.edges.get(outcome.name, (domains[outcome.name],) * 2)
        return grid(outcome, low), grid(outcome, high)

    if bins.edges and bins.side is not None:
        payoff = np.broadcast_to(span(weight * part, edges)[bins.side], shape)
    else:
        payoff = np.broadcast_to(weight * evaluate(part, lambda outcome: grid(outcome, domains[outcome.name])), shape)
    return Term(
        tuple(copies),
        float(payoff.min()),
        Array(tuple(names), payoff - payoff.min()),
        len({each.shown_settings for each in variables(part, nested=True)}) <= 1,
    )


def observed_copies(graph: Graph, members: list[str]) -> tuple[EquationCopy, ...]:
    """These variables as the data show them. Each axis is named by its variable."""
    return tuple(EquationCopy(name, name, {parent: parent for parent in graph.parents(name)}) for name in members)


def sources_of(copies: tuple[EquationCopy, ...]) -> dict[str, set[Hashable]]:
    """Everything that stands for each variable among these copies and their inputs."""
    found: dict[str, set[Hashable]] = {}
    for copy in copies:
        for name, source in {**copy.inputs, copy.variable: copy.axis}.items():
            found.setdefault(name, set()).add(source)
    return found


def place(array: Array, sources: Mapping[Any, Hashable]) -> Array:
    """An array over variables, as one over the copies that stand for them."""
    found = [sources[axis] for axis in array.axes]
    index = tuple(source.level if isinstance(source, Fixed) else slice(None) for source in found)
    axes = tuple(source for source in found if not isinstance(source, Fixed))
    return Array(axes, array.values[index], array.recipe and Picked(array, index))
