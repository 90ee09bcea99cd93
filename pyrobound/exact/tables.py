"""Arrays with named axes, and the c-factors that a table of counts gives."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import opt_einsum

from pyrobound.data import Data, Floats, Ints
from pyrobound.graphs.factors import Factor, factorise
from pyrobound.graphs.identify import descent
from pyrobound.graphs.mixed import Graph
from pyrobound.solution import Unsuitable

# No array may have more entries than this. It takes 32 MB, and a pass over it some tens of milliseconds.
MOST_ENTRIES = 2**22


def require_room(entries: float, what: str) -> None:
    if entries > MOST_ENTRIES:
        raise Unsuitable(f"{what} would need a table of more than {MOST_ENTRIES:,} entries")


@dataclass(frozen=True, eq=False)
class Counted:
    """The share of the data in each cell."""

    data: Data
    cell: Ints  # of each row


@dataclass(frozen=True, eq=False)
class Summed:
    """The product of some arrays, summed over the axes that the result lacks; or over that total along one axis."""

    operands: Sequence[Array]
    normalised: Hashable = None


@dataclass(frozen=True, eq=False)
class Picked:
    """Some entries of another array, under other axes."""

    source: Array
    index: tuple[Any, ...]


Recipe = Counted | Summed | Picked


@dataclass(frozen=True, eq=False)
class Array:
    """NaN marks an entry that the data leave unknown. `recipe` says how the data gave the values, if they did."""

    axes: tuple[Hashable, ...]
    values: Floats
    recipe: Recipe | None = None

    @property
    def work(self) -> int:
        """The most entries, or rows of data, that a step of its recipe handles."""
        match self.recipe:
            case Counted(data):
                return max(self.values.size, data.units.length)
            case Summed(operands):
                return max([self.values.size, *(each.work for each in operands)])
            case Picked(source):
                return source.work
        return self.values.size

    def along(self, axes: Sequence[Hashable]) -> Floats:
        """The values, laid out to broadcast over these axes."""
        kept = [self.axes.index(axis) for axis in axes if axis in self.axes]
        return self.values.transpose(kept)[tuple(slice(None) if axis in self.axes else None for axis in axes)]

    def margin(self, axes: Iterable[Hashable]) -> Array:
        kept = set(axes)
        summed = tuple(place for place, axis in enumerate(self.axes) if axis not in kept)
        axes = tuple(axis for axis in self.axes if axis in kept)
        return Array(axes, np.asarray(self.values.sum(summed)), Summed([self]))

    def conditional(self, factor: Factor, also: Iterable[Hashable] = ()) -> Array:
        joint = self.margin([factor.variable, *factor.given, *also])
        total = joint.values.sum(joint.axes.index(factor.variable), keepdims=True)
        return Array(joint.axes, joint.values / np.where(total > 0, total, np.nan), Summed([self], factor.variable))


def product(arrays: Sequence[Array]) -> Array:
    """The entrywise product. Zero times an unknown entry is zero."""
    axes = tuple(dict.fromkeys(axis for array in arrays for axis in array.axes))
    values = np.ones(())
    for factor in (array.along(axes) for array in arrays):
        values = np.where((values == 0) | (factor == 0), 0, values * factor)
    return Array(axes, values, Summed(arrays))


def counted(data: Data, axes: tuple[Hashable, ...], shape: Sequence[int], cell: Ints) -> Array:
    return Array(axes, np.bincount(cell, data.weight, math.prod(shape)).reshape(shape), Counted(data, cell))


def contract(arrays: Sequence[Array], axes: Sequence[Hashable], sizes: Mapping[Hashable, int]) -> Floats:
    """The product of the arrays, summed over every axis but these."""
    require_room(math.prod(sizes[axis] for axis in axes), "The query")
    present = {axis for array in arrays for axis in array.axes}
    arrays = [
        Array((), np.ones(())),
        *arrays,
        *(Array((axis,), np.ones(sizes[axis])) for axis in axes if axis not in present),
    ]
    number = {axis: place for place, axis in enumerate(dict.fromkeys(axis for array in arrays for axis in array.axes))}
    operands = [part for array in arrays for part in (array.values, [number[axis] for axis in array.axes])]
    output = [number[axis] for axis in axes]
    # Planning an order of summation takes longer than a small sum does.
    if math.prod(sizes[axis] for axis in number) <= 2**12 and len(arrays) + len(number) < 32:
        return np.einsum(*operands, output)
    path, plan = opt_einsum.contract_path(*operands, output, optimize="greedy")
    require_room(float(plan.largest_intermediate), "The query")
    return opt_einsum.contract(*operands, output, optimize=path)


@dataclass(frozen=True, eq=False)
class Tables:
    """Discrete data on a projected graph. `domains` holds the values that each variable can take, in rising order."""

    graph: Graph
    order: Sequence[str]
    data: Data
    domains: Mapping[str, Floats]

    def shares(self, names: Iterable[str]) -> Array:
        """The share of the data in each cell of these variables."""
        axes = tuple(sorted(names, key=self.order.index))
        key = ("shares", *((name, self.domains[name].tobytes()) for name in axes))
        return self.data.once(key, lambda: self._shares(axes))

    def _shares(self, axes: tuple[str, ...]) -> Array:
        shape, cell = [len(self.domains[name]) for name in axes], np.zeros(len(self.data), int)
        require_room(math.prod(shape), f"The variables {', '.join(axes)}")
        for name, size in zip(axes, shape, strict=True):
            cell = cell * size + np.searchsorted(self.domains[name], self.data.values[name])
        return counted(self.data, axes, shape, cell)

    def factors(self, members: frozenset[str], graph: Graph | None = None) -> list[Factor]:
        graph = graph or self.graph
        return factorise(graph, [name for name in self.order if name in graph.observed], members)

    def c_factor(self, group: frozenset[str]) -> Array | None:
        """The distribution of `group` when all else is set, by the ID algorithm, or None if it is not identified."""
        chain = descent(self.graph, group)
        if chain[-1] != group:
            return None
        source, joint = self.graph, self.shares(chain[2] | self.graph.parents(*chain[2]))
        for ancestors, component in zip(chain[1::2], chain[2::2], strict=True):
            factors = self.factors(component, source.subgraph(source.ancestors(*ancestors)))
            distribution, outside = (
                product([joint.conditional(factor) for factor in factors]),
                factors[-1].parents - component,
            )
            if component != group:
                # The next step needs any one distribution of the inputs, so those at which this step is unknown are
                # left out.
                complete = distribution.margin(outside)
                joint = product(
                    [Array(complete.axes, 1.0 - np.isnan(complete.values)), distribution, joint.margin(outside)]
                )
                source = self.graph.with_inputs(component)
        return distribution
