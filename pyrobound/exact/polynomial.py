"""The query and the data's constraints, as polynomials that are linear in each block's entries."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from pyrobound.data import Floats, Ints
from pyrobound.exact.block import Block, Shape, View, mixed_radix
from pyrobound.exact.gears import Gearing
from pyrobound.exact.linear import Constraints, Point
from pyrobound.exact.reduction import District, Reduction
from pyrobound.exact.tables import Array, contract, product
from pyrobound.exact.worlds import Copy, observed_copies, place
from pyrobound.graph.factors import Factor

Points = Mapping[str, Point]

# A row's weight is the root of its context's share of the data, as its precision is, plus this much.
LEAST_WEIGHT = 1e-3


@dataclass(frozen=True, eq=False)
class Monomials:
    """Each adds to its row a coefficient times one entry from each of some blocks."""

    row: Ints
    coefficient: Floats
    entries: Mapping[str, Ints]

    def at(self, points: Points, but: str | None = None) -> Floats:
        factors = [points[name].entries[entry] for name, entry in self.entries.items() if name != but]
        return np.prod([self.coefficient, *factors], axis=0)


@dataclass(frozen=True, eq=False)
class Polynomials:
    parts: Sequence[Monomials]
    rows: int

    def at(self, points: Points) -> Floats:
        return sum((np.bincount(part.row, part.at(points), self.rows) for part in self.parts), np.zeros(self.rows))

    def linear_in(self, name: str, points: Points) -> tuple[tuple[Floats, Ints, Ints], Floats]:
        """The matrix, as values, rows and entries, and the constant, when the other blocks stay at `points`."""
        moving = [part for part in self.parts if name in part.entries]
        pieces = [(part.at(points, name), part.row, part.entries[name]) for part in moving]
        values, rows, columns = map(np.concatenate, zip((np.zeros(0), *np.zeros((2, 0), int)), *pieces, strict=True))
        still = Polynomials([part for part in self.parts if name not in part.entries], self.rows)
        return (values, rows, columns), still.at(points)


@dataclass(frozen=True, eq=False)
class Match:
    """The law that these copies must have. Its NaN entries are unknown, and constrain nothing."""

    copies: tuple[Copy, ...]
    target: Array
    share: Array  # of the data, in each context


@dataclass(frozen=True, eq=False)
class Fit:
    """What the data ask of one district's blocks."""

    gearing: Gearing
    polynomials: Polynomials
    target: Floats
    share: Floats
    laws: Mapping[str, Floats]  # each gear's, or a first guess at it

    @property
    def blocks(self) -> list[str]:
        return [self.gearing.hub, *self.gearing.unseen]

    @property
    def weight(self) -> Floats:
        return np.sqrt(self.share) + LEAST_WEIGHT

    def gaps(self, points: Points) -> Floats:
        return np.abs(self.polynomials.at(points) - self.target)

    def constraints(self, name: str, block: Block, points: Points) -> Constraints:
        (values, *places), constant = self.polynomials.linear_in(name, points)
        matrix = sparse.csr_array((values, places), shape=(len(self.target), block.size))
        return Constraints(matrix, self.target - constant, self.weight)


@dataclass(frozen=True, eq=False)
class System:
    """The whole programme. With one block it is linear."""

    blocks: Mapping[str, Block]
    fits: Mapping[District, Fit]
    query: Polynomials

    @property
    def width(self) -> int:
        return sum(block.width for block in self.blocks.values())


def observed_matches(reduction: Reduction, district: District, joint: Array | None = None) -> list[Match]:
    """The district's c-factor. Where it has gaps, also those of its first members, which may be known there.

    `joint` stands in for the data's shares. An axis of it that is no variable runs over several such data sets.
    """
    tables, members = reduction.tables, reduction.members(district)
    names = district | tables.graph.parents(*district)
    joint = joint or tables.shares(names)
    laws = [joint.conditional(factor, set(joint.axes) - names) for factor in tables.factors(district)]
    matches = []
    for count in range(len(members), 0, -1):
        # Members that no hidden cause joins yet are conditioned on fewer inputs, but the product spans them all.
        target = product(laws[:count])
        matches.append(
            Match(observed_copies(tables.graph, members[:count]), target, joint.margin(set(target.axes) - district))
        )
        if not np.isnan(target.values).any():
            break
    return matches


class Builder:
    """Collects what each block must show, then builds the blocks and the polynomials over them."""

    def __init__(self, reduction: Reduction, gearings: Mapping[District, Gearing]) -> None:
        self.reduction, self.gearings = reduction, gearings
        self.sizes = reduction.sizes
        self.parents: dict[str, Mapping[str, tuple[str, ...]]] = {}
        self.laws: dict[str, Floats] = {}
        for gearing in gearings.values():
            self.sizes |= {name: shape.types for name, shape in gearing.gears.items()}
            self.parents |= {gearing.hub: gearing.hub_parents} | {name: {name: ()} for name in gearing.unseen}
            self.laws |= {name: self._guess(shape) for name, shape in gearing.gears.items()}
        self.views: dict[str, list[View]] = {name: [] for name in self.parents}

    def build(self, matches: Mapping[District, Sequence[Match]], with_query: bool = True) -> System:
        reduction = self.reduction
        asked = [
            self._sketch(
                term.copies, [term.payoff, context, *(array for arrays in known.values() for array in arrays)], ()
            )
            for term, context, known in zip(reduction.terms, reduction.contexts, reduction.known, strict=True)
            if with_query
        ]
        sketches = {
            key: [self._sketch(each.copies, [], each.target.axes) for each in found] for key, found in matches.items()
        }
        blocks = {name: Block(parents, self.sizes, self.views[name]) for name, parents in self.parents.items()}
        fits = {}
        for district, found in matches.items():
            parts, targets, shares = [], list[Floats](), []
            for match, sketch in zip(found, sketches[district], strict=True):
                known = ~np.isnan(match.target.values.ravel())
                parts.append(_expand(sketch, blocks, np.where(known, sum(map(len, targets)) + known.cumsum() - 1, -1)))
                targets.append(match.target.values.ravel()[known])
                shares.append(
                    np.broadcast_to(match.share.along(match.target.axes), match.target.values.shape).ravel()[known]
                )
            target = np.concatenate(targets)
            fits[district] = Fit(
                self.gearings[district], Polynomials(parts, len(target)), target, np.concatenate(shares), self.laws
            )
        return System(blocks, fits, Polynomials([_expand(sketch, blocks, np.zeros(1, int)) for sketch in asked], 1))

    def _guess(self, shape: Shape) -> Floats:
        """The data's law of roots; else one where each variable follows the data at each input independently."""
        tables, law = self.reduction.tables, np.ones(shape.types)
        if not any(shape.inputs.values()):
            return tables.shares(shape.listed).along(shape.listed[::-1]).ravel()
        for name, inputs in shape.inputs.items():
            observed = frozenset(inputs) & set(tables.domains)
            chances = tables.shares(observed | {name}).conditional(Factor(name, observed, frozenset()))
            table = _owned_table("", shape, name)
            chosen = (table.values * np.nan_to_num(chances.along(table.axes), nan=1.0)).sum(-1)
            law = law * chosen.reshape(shape.types, -1).prod(1)
        return law / law.sum()

    def _sketch(self, copies: tuple[Copy, ...], arrays: list[Array], output: tuple[Hashable, ...]) -> Sketch:
        sizes: dict[Hashable, int] = {
            axis: self.sizes[name]
            for copy in copies
            for name, axis in {**copy.inputs, copy.variable: copy.axis}.items()
        }
        arrays, views = [Array(array.axes, np.nan_to_num(array.values)) for array in arrays], dict[str, View]()
        for gearing in self.gearings.values():
            hub, turning = [], set()
            for copy in (copy for copy in copies if copy.variable in gearing.parents):
                inputs = {name: copy.inputs.get(name, name) for name in gearing.parents[copy.variable]}
                owner = next((name for name, shape in gearing.gears.items() if copy.variable in shape.inputs), None)
                if owner is None:
                    hub.append(Copy(copy.axis, copy.variable, inputs))
                else:
                    table = _owned_table(owner, gearing.gears[owner], copy.variable)
                    arrays.append(place(table, {**inputs, owner: owner, copy.variable: copy.axis}))
                turning |= {name for name in gearing.gears if name in inputs or name == owner}
            views |= {gearing.hub: View(tuple(hub))} if hub else {}
            views |= {name: View((Copy(name, name, {}),)) for name in gearing.unseen if name in turning}
            arrays += [Array((name,), self.laws[name]) for name in sorted(turning.difference(gearing.unseen))]
            sizes |= {name: self.sizes[name] for name in gearing.gears}
        for name, view in views.items():
            self.views[name].append(view)
        axes = tuple(dict.fromkeys([*output, *(axis for view in views.values() for axis in view.axes)]))
        return Sketch(Array(axes, contract(arrays, axes, sizes)), output, views)


@dataclass(frozen=True, eq=False)
class Sketch:
    """A polynomial's coefficients, over the axes of its rows and of its views."""

    coefficients: Array
    output: tuple[Hashable, ...]
    views: Mapping[str, View]


def _expand(sketch: Sketch, blocks: Mapping[str, Block], rows: Ints) -> Monomials:
    """`rows` gives the row of each combination of the output's axes, or -1 to leave it out."""
    axes, values = sketch.coefficients.axes, sketch.coefficients.values
    found = np.argwhere(values)

    def number(among: Sequence[Hashable]) -> Ints:
        places = [axes.index(axis) for axis in among]
        return np.zeros(len(found), int) + mixed_radix(
            [found[:, at] for at in places], [values.shape[at] for at in places]
        )

    row = rows[number(sketch.output)]
    entries = {
        name: (blocks[name].offsets[view] + number(list(view.axes)))[row >= 0] for name, view in sketch.views.items()
    }
    return Monomials(row[row >= 0], values[values != 0][row >= 0], entries)


def _owned_table(gear: str, shape: Shape, variable: str) -> Array:
    """One where the variable takes the level that the gear's value gives it at these inputs."""
    names = (gear, *shape.inputs[variable], variable)
    kind, *levels, level = np.indices([shape.types, *(shape.sizes[name] for name in names[1:])], sparse=True)
    response = shape.respond(variable, kind, dict(zip(shape.inputs[variable], levels, strict=True)))
    return Array(names, 1.0 * (response == level))
