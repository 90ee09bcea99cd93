"""From constraints and the query to blocks, and the polynomials over them."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence

import numpy as np

from pyrobound.data import Ints
from pyrobound.encoding import ROUNDING
from pyrobound.exact.block import Block, BlockLayout, Step, View, mixed_radix
from pyrobound.exact.constraints import ConstraintSet
from pyrobound.exact.latents import LatentSplit
from pyrobound.exact.polynomial import Fit, Monomials, Polynomials, Sketch, System
from pyrobound.exact.reduction import TableReduction
from pyrobound.exact.samples import District
from pyrobound.exact.tables import Array, Picked, contract
from pyrobound.exact.worlds import EquationCopy, place
from pyrobound.graphs.factors import Factor

ConstraintSets = dict[tuple[District, ...], list[ConstraintSet]]


def steps_of(reduction: TableReduction, members: Mapping[str, Sequence[str]]) -> list[Step]:
    """The limits on how these variables move with their parents."""
    domains, found = reduction.tables.domains, []
    for (variable, parent), (least, most) in reduction.restrictions.slopes.items():
        if parent in members.get(variable, ()):
            slopes = (domains[variable] - domains[variable][:, None]) / np.diff(domains[parent])[:, None, None]
            found.append(Step(variable, parent, (slopes >= least * (1 + ROUNDING)) & (slopes <= most * (1 + ROUNDING))))
    return found


class Builder:
    """Collects what each block must show, then builds the blocks and the polynomials over them."""

    def __init__(self, reduction: TableReduction, latent_splits: Mapping[District, LatentSplit]) -> None:
        self.reduction, self.latent_splits = reduction, latent_splits
        self.sizes = reduction.sizes
        self.parents: dict[str, Mapping[str, tuple[str, ...]]] = {}
        self.distributions: dict[str, Array] = {}
        for latent_split in latent_splits.values():
            self.sizes |= {name: shape.types for name, shape in latent_split.latents.items()}
            self.parents |= {latent_split.hub: latent_split.hub_parents} | {
                name: {name: ()} for name in latent_split.unseen
            }
            self.distributions |= {name: self._guess(name, shape) for name, shape in latent_split.latents.items()}
        self.views: dict[str, list[View]] = {name: [] for name in self.parents}

    def build(self, constraint_sets: ConstraintSets, guesses: ConstraintSets, with_query: bool = True) -> System:
        reduction = self.reduction
        asked = [self._sketch(*reduction.product(place), ()) for place in range(len(reduction.asked) * with_query)]
        sketches = {
            constraint_set: [self._sketch(*product, constraint_set.axes) for product in constraint_set.products]
            for found in (*constraint_sets.values(), *guesses.values())
            for constraint_set in found
        }
        blocks = {
            name: Block(parents, self.sizes, self.views[name], steps_of(reduction, parents))
            for name, parents in self.parents.items()
        }

        distributions = {name: distribution.values for name, distribution in self.distributions.items()}

        def fit(group: tuple[District, ...], found: Sequence[ConstraintSet]) -> Fit:
            parts, start = [], 0
            for constraint_set in found:
                rows = np.where(constraint_set.row < 0, -1, constraint_set.row + start)
                parts += [_expand(sketch, blocks, rows) for sketch in sketches[constraint_set]]
                start += len(constraint_set.target)
            return Fit([self.latent_splits[key] for key in group], found, Polynomials(parts, start), distributions)

        def fits(implied: bool) -> dict[District, Fit]:
            return {
                frozenset().union(*group): fit(group, [each for each in found if each.implied == implied])
                for group, found in constraint_sets.items()
            }

        return System(
            blocks,
            fits(implied=False),
            Polynomials([_expand(sketch, blocks, np.zeros(1, int)) for sketch in asked], 1),
            [fit(*each) for each in guesses.items()],
            fits(implied=True),
        )

    def _guess(self, latent: str, shape: BlockLayout) -> Array:
        """The data's distribution of roots; else one where each variable follows the data at each input apart."""
        tables, distribution = self.reduction.tables, np.ones(shape.types)
        if not any(shape.inputs.values()):
            shares = tables.shares(shape.listed)
            index = tuple(shape.respond(str(name), np.arange(shape.types), {}) for name in shares.axes)
            return Array((latent,), shares.values[index], Picked(shares, index))
        for name, inputs in shape.inputs.items():
            observed = frozenset(inputs) & set(tables.domains)
            probabilities = tables.shares(observed | {name}).conditional(Factor(name, observed, frozenset()))
            table = _owned_table("", shape, name)
            chosen = (table.values * np.nan_to_num(probabilities.along(table.axes), nan=1.0)).sum(-1)
            distribution = distribution * chosen.reshape(shape.types, -1).prod(1)
        return Array((latent,), distribution / distribution.sum())

    def _sketch(
        self, copies: tuple[EquationCopy, ...], arrays: Sequence[Array], output: tuple[Hashable, ...]
    ) -> Sketch:
        sizes: dict[Hashable, int] = {
            axis: self.sizes[name]
            for copy in copies
            for name, axis in {**copy.inputs, copy.variable: copy.axis}.items()
        }
        arrays, views = list(arrays), dict[str, View]()
        for latent_split in self.latent_splits.values():
            hub, turning = [], set()
            for copy in (copy for copy in copies if copy.variable in latent_split.parents):
                inputs = {name: copy.inputs.get(name, name) for name in latent_split.parents[copy.variable]}
                owner = next(
                    (name for name, shape in latent_split.latents.items() if copy.variable in shape.inputs), None
                )
                if owner is None:
                    hub.append(EquationCopy(copy.axis, copy.variable, inputs))
                else:
                    table = _owned_table(owner, latent_split.latents[owner], copy.variable)
                    arrays.append(place(table, {**inputs, owner: owner, copy.variable: copy.axis}))
                turning |= {name for name in latent_split.latents if name in inputs or name == owner}
            views |= {latent_split.hub: View(tuple(hub))} if hub else {}
            views |= {name: View((EquationCopy(name, name, {}),)) for name in latent_split.unseen if name in turning}
            arrays += [self.distributions[name] for name in sorted(turning.difference(latent_split.unseen))]
            sizes |= {name: self.sizes[name] for name in latent_split.latents}
        for name, view in views.items():
            self.views[name].append(view)
        return Sketch(arrays, output, views, sizes)


def _expand(sketch: Sketch, blocks: Mapping[str, Block], rows: Ints) -> Monomials:
    """`rows` gives the row of each combination of the output's axes, or -1 to leave it out."""
    axes = tuple(dict.fromkeys([*sketch.output, *(axis for view in sketch.views.values() for axis in view.axes)]))
    values = contract([Array(array.axes, np.nan_to_num(array.values)) for array in sketch.arrays], axes, sketch.sizes)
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
    return Monomials(row[row >= 0], values[values != 0][row >= 0], entries, sketch, rows)


def _owned_table(latent: str, shape: BlockLayout, variable: str) -> Array:
    """One where the variable takes the level that the finite-support latent's value gives it at these inputs."""
    names = (latent, *shape.inputs[variable], variable)
    kind, *levels, level = np.indices([shape.types, *(shape.sizes[name] for name in names[1:])], sparse=True)
    response = shape.respond(variable, kind, dict(zip(shape.inputs[variable], levels, strict=True)))
    return Array(names, 1.0 * (response == level))
