"""The distributions that one hidden cause can give its children, as a polytope with few columns.

Response types are listed for all the children but one. That one, the *free* child, is assigned a value for each of its
inputs separately, which costs a sum where listing would cost a product. Inputs that all the children share split the
polytope into *strata*, each with its own distribution of types.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from pyrobound.data import Floats, Ints
from pyrobound.exact.tables import require_room
from pyrobound.exact.worlds import EquationCopy, Fixed, sources_of


@dataclass(frozen=True, eq=False)
class View:
    """The joint distribution of some copies given their other inputs. Its entries run over `axes`, last fastest."""

    copies: tuple[EquationCopy, ...]

    @property
    def given(self) -> dict[Hashable, str]:
        own = {copy.axis for copy in self.copies}
        inputs = ((source, name) for copy in self.copies for name, source in copy.inputs.items())
        return {source: name for source, name in inputs if source not in own and not isinstance(source, Fixed)}

    @property
    def axes(self) -> dict[Hashable, str]:
        return self.given | {copy.axis: copy.variable for copy in self.copies}


@dataclass(frozen=True, eq=False)
class Step:
    """The pairs of levels that a unit's variable may have at each level of a parent and at the next."""

    variable: str
    parent: str
    allowed: NDArray[np.bool_]


@dataclass(frozen=True, eq=False)
class Columns:
    """Some atoms' columns. An atom is a type in a stratum: one column weighs it, and the others deal it out."""

    labels: Ints  # each column's type, stratum, free input and free value; the last two are -1 in a weight's column
    entries: sparse.csr_array  # what each column adds to each entry of the views
    totals: sparse.csr_array  # a row for each stratum, whose weights sum to one
    links: sparse.csr_array  # a row for each atom and free input, whose deals sum to the weight

    def balanced(self, mass: Floats, totals: Floats) -> Floats:
        """A solver's masses, rescaled to meet every row exactly. `totals` are its sums of weights, by stratum."""
        atoms = len(self.totals.indices)
        weights, couplings = mass[:atoms] / totals[self.labels[:atoms, 1]], mass[atoms:]
        if not len(couplings):
            return weights
        couplings = couplings.reshape(self.links.shape[0], -1)
        couplings = np.where(couplings.any(1, keepdims=True), couplings, 1.0)
        owner = self.links.indices[self.links.data < 0]
        return np.append(weights, weights[owner, None] * couplings / couplings.sum(1, keepdims=True))


def mixed_radix(digits: Sequence[Ints | int], sizes: Sequence[int]) -> Ints:
    number = np.zeros((), int)
    for digit, size in zip(digits, sizes, strict=True):
        number = number * size + digit
    return number


@dataclass(frozen=True, eq=False)
class BlockLayout:
    """How a block is laid out. `inputs` leaves out the variables that make the strata."""

    sizes: Mapping[str, int]
    inputs: Mapping[str, tuple[str, ...]]
    shared: tuple[str, ...]
    free: str | None

    @classmethod
    def choose(
        cls,
        parents: Mapping[str, Sequence[str]],
        sizes: Mapping[str, int],
        views: Sequence[View],
        steps: Sequence[Step],
    ) -> BlockLayout:
        """A view or a step that holds two values of a variable needs their joint distribution, which stays whole."""
        torn = {name for view in views for name, found in sources_of(view.copies).items() if len(found) > 1}
        torn |= {step.parent for step in steps}
        shared = tuple(
            name
            for name in next(iter(parents.values()))
            if all(name in of for of in parents.values()) and name not in torn
        )
        inputs = {name: tuple(parent for parent in of if parent not in shared) for name, of in parents.items()}
        twice = {
            copy.variable
            for view in views
            for copy in view.copies
            if sum(other.variable == copy.variable for other in view.copies) > 1
        } | {step.variable for step in steps}
        shapes = [cls(sizes, inputs, shared, free) for free in [*(name for name in parents if name not in twice), None]]
        best = min(shapes, key=lambda shape: shape.log_types)
        contexts = sum(shape_size(sizes, view.given.values()) for view in views)
        work = max(contexts, best.strata * best.free_inputs) * best.free_values
        require_room(2 ** min(best.log_types, 99) * work, f"The response types of {', '.join(parents)}")
        return best

    @property
    def listed(self) -> list[str]:
        return [name for name in self.inputs if name != self.free]

    @property
    def log_types(self) -> float:
        return sum(shape_size(self.sizes, self.inputs[name]) * math.log2(self.sizes[name]) for name in self.listed)

    @property
    def types(self) -> int:
        return round(2**self.log_types)

    @property
    def strata(self) -> int:
        return shape_size(self.sizes, self.shared)

    @property
    def free_inputs(self) -> int:
        return shape_size(self.sizes, self.inputs[self.free]) if self.free else 1

    @property
    def free_values(self) -> int:
        return self.sizes[self.free] if self.free else 1

    def number(self, names: Sequence[str], levels: Mapping[str, Ints | int]) -> Ints:
        return mixed_radix([levels[name] for name in names], [self.sizes[name] for name in names])

    def respond(self, name: str, kind: Ints, levels: Mapping[str, Ints | int]) -> Ints:
        """The level of a listed variable in these types. A type's digits are its variables' levels, input by input."""
        before = self.listed[: self.listed.index(name)]
        unit = math.prod(self.sizes[other] ** shape_size(self.sizes, self.inputs[other]) for other in before)
        return kind // (unit * self.sizes[name] ** self.number(self.inputs[name], levels)) % self.sizes[name]

    def obeying(self, steps: Sequence[Step]) -> NDArray[np.bool_]:
        """Which types take only the steps that are allowed. The first is constant, so it always does."""
        kind = np.arange(self.types)
        for step in steps:
            others = [name for name in self.inputs[step.variable] if name != step.parent]
            for rest in np.ndindex(*(self.sizes[name] for name in others)):
                held = dict(zip(others, rest, strict=True))
                for pair in itertools.pairwise(range(self.sizes[step.parent])):
                    first, second = (self.respond(step.variable, kind, {**held, step.parent: at}) for at in pair)
                    kind = kind[step.allowed[pair[0], first, second]]
        return np.bincount(kind, minlength=self.types) > 0


def shape_size(sizes: Mapping[str, int], names: Iterable[str]) -> int:
    return math.prod(sizes[name] for name in names)


class Block:
    """The entries of all the views, as linear functions of the columns."""

    def __init__(
        self,
        parents: Mapping[str, Sequence[str]],
        sizes: Mapping[str, int],
        views: Sequence[View],
        steps: Sequence[Step],
    ) -> None:
        self.shape = shape = BlockLayout.choose(parents, sizes, views, steps)
        self.allowed = shape.obeying(steps)
        lengths = [shape_size(sizes, view.axes.values()) for view in views]
        self.offsets, self.size = dict(zip(views, np.cumsum([0, *lengths]).tolist(), strict=False)), sum(lengths)
        traced = [self._trace(view) for view in views]
        # By type and context: the stratum, the free child's input, and for each of its values the entry reached.
        self._stratum, self._input, self._entry = (np.concatenate(part, axis=1) for part in zip(*traced, strict=True))
        self._stratum = self._stratum[0]
        self._link = (np.arange(shape.types)[:, None] * shape.strata + self._stratum) * shape.free_inputs + self._input

    def _trace(self, view: View) -> tuple[Ints, Ints, Ints]:
        shape, sizes = self.shape, self.shape.sizes
        given = [sizes[name] for name in view.given.values()]
        contexts = np.indices(given).reshape(len(given), 1, math.prod(given), 1)
        value, kind = dict(zip(view.given, contexts, strict=True)), np.arange(shape.types)[:, None, None]
        stratum = free_input = np.zeros((), int)
        for copy in view.copies:
            levels = {name: at.level if isinstance(at, Fixed) else value[at] for name, at in copy.inputs.items()}
            stratum = shape.number(shape.shared, levels)
            if copy.variable == shape.free:
                free_input, value[copy.axis] = (
                    shape.number(shape.inputs[copy.variable], levels),
                    np.arange(shape.free_values),
                )
            else:
                value[copy.axis] = shape.respond(copy.variable, kind, levels)
        entry = self.offsets[view] + mixed_radix(
            [value[axis] for axis in view.axes], [sizes[name] for name in view.axes.values()]
        )
        full = (shape.types, math.prod(given), shape.free_values)
        return (
            np.broadcast_to(stratum, full)[..., 0],
            np.broadcast_to(free_input, full)[..., 0],
            np.broadcast_to(entry, full),
        )

    def objectives(self, duals: Floats) -> Floats:
        """The most that each atom can earn at these duals for the entries, by type and stratum."""
        shape, links = self.shape, self._link.ravel()
        count = shape.types * shape.strata * shape.free_inputs
        earned = [
            np.bincount(links, duals[self._entry[..., value]].ravel(), count) for value in range(shape.free_values)
        ]
        objectives = np.max(earned, axis=0).reshape(shape.types, shape.strata, -1).sum(2)
        return np.where(self.allowed[:, None], objectives, -np.inf)

    def columns(self, kind: Ints, stratum: Ints) -> Columns:
        values, atoms = self.shape.free_values, np.arange(len(kind))
        atom, context = np.nonzero(stratum[:, None] == self._stratum)
        # Free inputs that no view reaches need no columns.
        found, link = np.unique(atom * self.shape.free_inputs + self._input[kind[atom], context], return_inverse=True)
        link_atom, link_input = np.divmod(found, self.shape.free_inputs)
        coupled = len(kind) + np.arange(len(found) * values).reshape(-1, values)
        count, rows = len(kind) + coupled.size, np.arange(len(found))

        def matrix(height: int, row: Ints, column: Ints, amount: Floats | float = 1.0) -> sparse.csr_array:
            row, column, amount = (part.ravel() for part in np.broadcast_arrays(row, column, amount))
            return sparse.csr_array((amount, (row, column)), shape=(height, count))

        owner = np.append(atoms, link_atom.repeat(values))
        couplings = [
            np.append(np.full(len(kind), -1), part)
            for part in (link_input.repeat(values), np.tile(np.arange(values), len(found)))
        ]
        return Columns(
            np.stack([kind[owner], stratum[owner], *couplings], axis=1),
            matrix(self.size, self._entry[kind[atom], context], coupled[link]),
            matrix(self.shape.strata, stratum, atoms),
            matrix(len(found), rows[:, None], np.column_stack([link_atom, coupled]), np.append(-1.0, np.ones(values))),
        )

    def all_columns(self) -> Columns:
        return self.columns(*np.nonzero(np.outer(self.allowed, np.ones(self.shape.strata))))

    @property
    def width(self) -> int:
        """About how many columns there are in all."""
        shape = self.shape
        return int(self.allowed.sum()) * min(shape.strata * shape.free_inputs, len(self._stratum)) * shape.free_values
