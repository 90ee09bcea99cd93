"""The programmes of a reduction: with each c-component's hidden causes merged, and with them kept apart."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from pyrobound.exact.block import BlockLayout, View
from pyrobound.exact.building import Builder, ConstraintSets, steps_of
from pyrobound.exact.constraints import (
    ConstraintSet,
    blanket_constraint_sets,
    box_constraint_set,
    factor_constraint_sets,
    joint_constraint_set,
    limit_constraint_set,
    match,
)
from pyrobound.exact.latents import LatentSplit, latent_splits
from pyrobound.exact.polynomial import System
from pyrobound.exact.reduction import TableReduction, copies_in, reduce
from pyrobound.exact.samples import District
from pyrobound.exact.tables import Array, product
from pyrobound.exact.worlds import Bins
from pyrobound.graphs.mixed import unused_name
from pyrobound.problem import Problem
from pyrobound.solution import Unsuitable


def listed(names: Iterable[str]) -> str:
    return ", ".join(sorted(names))


def widest_reduction(problem: Problem, bins: Bins, forced: frozenset[str]) -> tuple[TableReduction, System]:
    """Variables that cause nothing in the query can still tell of its hidden causes. They are kept if there is room."""
    reduction = reduce(problem, bins, forced=forced)
    beside = frozenset().union(*(problem.graph.component(min(key)) for key in reduction.unknown))
    if not beside <= set(reduction.tables.order):
        with contextlib.suppress(Unsuitable):
            wider = reduce(problem, bins, beside, forced)
            return wider, merged_system(wider)
    return reduction, merged_system(reduction)


def merged_system(reduction: TableReduction) -> System:
    return Builder(reduction, {key: _merged(reduction, key) for key in reduction.unknown}).build(*_asked(reduction))


def fitting_system(reduction: TableReduction, constraint_sets: ConstraintSets) -> System:
    """A system that only meets these constraints, and has no query."""
    builder = Builder(reduction, {key: _merged(reduction, key) for group in constraint_sets for key in group})
    return builder.build(constraint_sets, {}, with_query=False)


def separated_system(reduction: TableReduction, most_columns: int) -> System | None:
    """The graph's own programme, if it has one of this size."""
    if not most_columns:
        return None
    options, sloped = [], {variable for variable, _ in reduction.restrictions.slopes}
    for district in reduction.unknown:
        merged, causes = _merged(reduction, district), reduction.causes(district)
        found = latent_splits(merged.parents, causes, reduction.sizes) if causes else [merged]
        # Only the hub's types can be held to a shape.
        options.append([each for each in found if sloped & district <= set(each.hub_parents)])
    for chosen in itertools.islice(itertools.product(*options), len(reduction.tables.graph.causes)):
        with contextlib.suppress(Unsuitable):
            system = Builder(reduction, dict(zip(reduction.unknown, chosen, strict=True))).build(*_asked(reduction))
            if system.width <= most_columns:
                return system
    return None


def tied_constraint_sets(reduction: TableReduction, treatments: frozenset[str]) -> ConstraintSets:
    """What a witness must match in each identified district whose conditional tables would not do as equations.

    That is the data, and also the identified arrays, which one merged cause would not ensure.
    """
    graph, terms, found = reduction.tables.graph, reduction.terms, ConstraintSets()
    for district in reduction.known[0]:
        inside = graph.children(*(treatments & district)) & district
        tangled = len(district) > 1 and (inside or not all(term.one_world for term in terms))
        sloped = any(variable in district for variable, _ in reduction.restrictions.slopes)
        if (tangled or sloped) and district in reduction.showings[0].clean:
            found[district,] = factor_constraint_sets(reduction.tables, district) + [
                match(copies_in(term, district), product(known[district]), Array((), np.ones(())))
                for term, known in zip(terms, reduction.known, strict=True)
                if known[district]
            ]
            # Refuses now what would be too large when the witness is asked for.
            parents, views = _merged(reduction, district).parents, [View(at.products[0][0]) for at in found[district,]]
            BlockLayout.choose(parents, reduction.sizes, views, steps_of(reduction, parents))
    return found


def limits_on(reduction: TableReduction, members: District) -> list[ConstraintSet]:
    return [
        limit_constraint_set(reduction, row)
        for row in sorted(set(reduction.rows) - {0})
        if reduction.touched(row) & members
    ]


def _asked(reduction: TableReduction) -> tuple[ConstraintSets, ConstraintSets]:
    """The constraints on each group of districts, and easier ones that give a start where a group has several."""
    constraint_sets, guesses, selected = ConstraintSets(), ConstraintSets(), reduction.restrictions.selected
    for group in reduction.groups:
        members, found = frozenset().union(*group), list[ConstraintSet]()
        for place, showing in enumerate(reduction.showings):
            for key in filter(members.issuperset, showing.clean):
                origin = f"{place} {reduction.tables.order.index(min(key, key=reduction.tables.order.index))}"
                found += [replace(each, origin=origin) for each in factor_constraint_sets(showing.tables, key)]
            if showing.tainted & members:
                found.append(replace(joint_constraint_set(reduction, showing), origin=str(place)))
                inside = [key for key in showing.tables.graph.components() if key <= showing.tainted & members]
                found += [box_constraint_set(reduction, showing, key) for key in inside if len(group) > 1]
                found += blanket_constraint_sets(reduction, showing)
        # The start has every row selected, so selection is the first thing to move.
        group = tuple(sorted(group, key=lambda key: not (selected and selected.variable in key)))
        constraint_sets[group] = found + limits_on(reduction, members)
        for key in group if len(group) > 1 else ():
            needed = key | reduction.tables.graph.parents(*key)
            fullest = max(reduction.showings, key=lambda showing: len(needed & showing.sample.present))
            guesses[key,] = factor_constraint_sets(replace(reduction.tables, data=fullest.tables.data), key)
    return constraint_sets, guesses


def _merged(reduction: TableReduction, district: District) -> LatentSplit:
    graph, own = (
        reduction.tables.graph,
        [name for name, children in reduction.causes(district).items() if children == district],
    )
    hub = own[0] if own else unused_name(f"cause of {listed(district)}", reduction.tables.data.columns)
    return LatentSplit(
        hub, {name: tuple(reduction.members(graph.parents(name))) for name in reduction.members(district)}, {}
    )
