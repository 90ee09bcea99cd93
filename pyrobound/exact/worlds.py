"""A part of a query as a network of copies: one for each value that a variable takes in the worlds it speaks of."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from pyrobound.data import Floats
from pyrobound.exact.tables import Array, require_room
from pyrobound.graph.mixed import Graph
from pyrobound.query import Var, evaluate, variables


@dataclass(frozen=True)
class Fixed:
    """An input that is set to a level, given by its place in the variable's domain."""

    level: int


@dataclass(frozen=True, eq=False)
class Copy:
    """A variable's equation, run on these inputs. Each is `Fixed`, or the axis of another copy."""

    axis: Hashable
    variable: str
    inputs: Mapping[str, Hashable]


@dataclass(frozen=True, eq=False)
class Term:
    """`origin` plus the mean of `payoff`, whose least value is zero. The copies come causes first."""

    copies: tuple[Copy, ...]
    origin: float
    payoff: Array
    one_world: bool


def unfold(weight: float, part: Any, graph: Graph, domains: Mapping[str, Floats]) -> Term:
    """Worlds share a copy wherever they give its equation the same inputs."""
    copies: dict[Hashable, Copy] = {}
    sources: dict[tuple[str, str], Hashable] = {}

    def source(name: str, world: Var) -> Hashable:
        key, settings = (name, world.shown_settings), dict(world.settings)
        if key not in sources and name in settings:
            level = settings[name]
            sources[key] = (
                source(name, level) if isinstance(level, Var) else Fixed(int(np.searchsorted(domains[name], level)))
            )
        elif key not in sources:
            inputs = {parent: source(parent, world) for parent in sorted(graph.parents(name))}
            sources[key] = copies.setdefault((name, *inputs.values()), Copy(len(copies), name, inputs)).axis
        return sources[key]

    names = {source(outcome.name, outcome): outcome.name for outcome in variables(part)}
    shape = [len(domains[name]) for name in names.values()]
    require_room(math.prod(shape), "The query")
    grids = {axis: Array((axis,), domains[name]).along(tuple(names)) for axis, name in names.items()}
    payoff = np.broadcast_to(weight * evaluate(part, lambda outcome: grids[source(outcome.name, outcome)]), shape)
    return Term(
        tuple(copies.values()),
        float(payoff.min()),
        Array(tuple(names), payoff - payoff.min()),
        len({world for _, world in sources}) <= 1,
    )


def observed_copies(graph: Graph, members: list[str]) -> tuple[Copy, ...]:
    """These variables as the data show them. Each axis is named by its variable."""
    return tuple(Copy(name, name, {parent: parent for parent in graph.parents(name)}) for name in members)


def sources_of(copies: tuple[Copy, ...]) -> dict[str, set[Hashable]]:
    """Everything that stands for each variable among these copies and their inputs."""
    found: dict[str, set[Hashable]] = {}
    for copy in copies:
        for name, source in {**copy.inputs, copy.variable: copy.axis}.items():
            found.setdefault(name, set()).add(source)
    return found


def place(array: Array, sources: Mapping[Any, Hashable]) -> Array:
    """An array over variables, as one over the copies that stand for them."""
    found = [sources[axis] for axis in array.axes]
    values = array.values[tuple(source.level if isinstance(source, Fixed) else slice(None) for source in found)]
    return Array(tuple(source for source in found if not isinstance(source, Fixed)), values)
