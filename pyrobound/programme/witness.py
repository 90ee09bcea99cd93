"""The primal solution as a Pyro model.

The hypernetwork turns the shared latent site into a response type, and into one row of the data for each level of the
instruments. Those rows agree with the type, and the response nets read their values off them. So the model reproduces
the data, and no outcome depends on an instrument except through the treatment.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import scipy
import torch
from numpy.typing import NDArray

from pyrobound.compiler.fitted import Draw, Lookup, flatten, uniform
from pyrobound.compiler.model import Latent, Mechanism, Part, Tensors, natural
from pyrobound.data import Data, Floats, Ints, Values, distinct
from pyrobound.fitting.sampler import InverseCDF
from pyrobound.graphs.factors import causal_order
from pyrobound.graphs.mixed import unused_name
from pyrobound.manski.rules import Rule
from pyrobound.manski.witness import Anchor, extend
from pyrobound.problem import Problem
from pyrobound.programme.building import Programme
from pyrobound.programme.constraints import chain_order
from pyrobound.programme.master import Master
from pyrobound.programme.scores import Scored
from pyrobound.query.expressions import evaluate_under, variables

# The rows of the other half have far less than this share of a cell's weight, unless it has no others.
NEGLIGIBLE = 1e-10


@dataclass(frozen=True, eq=False)
class CoupledUnits:
    """What each unit was drawn. `rows` and `matched` have one line for each level; the largest level is first."""

    shape: torch.Size
    context: Ints  # the row that gives its instruments and controls
    fold: Ints
    type: Ints
    rows: Ints
    matched: NDArray[np.bool_]  # false where the row disagrees with the type, as no row of that level has it
    anchors: dict[str, list[Anchor]] = field(default_factory=dict)

    @property
    def first(self) -> Ints:
        return self.rows[0]


class Locator:
    """The row of the data that has a unit's values of some columns, or the nearest ones after an intervention."""

    def __init__(self, data: Data, names: tuple[str, ...]) -> None:
        self.data, self.names = data, names

    @cached_property
    def _tree(self) -> scipy.spatial.KDTree:
        return scipy.spatial.KDTree(self.data.features(self.names))

    def __call__(self, found: Values, context: Ints) -> Ints:
        moved = np.zeros(len(context), bool)
        for name in self.names:
            moved |= found[name] != self.data.values[name][context]
        if not moved.any():
            return context
        row, values = context.copy(), {name: found[name][moved] for name in self.names}
        first, again = distinct(list(values.values()), int(moved.sum()))
        row[moved] = self._tree.query(self.data.features(self.names, {k: at[first] for k, at in values.items()}))[1][
            again
        ]
        return row


class Conditional:
    """Weighted draws among the items that have a key."""

    def __init__(self, keys: Ints, weight: Floats, negligible: float = 0.0) -> None:
        """Items with less than a `negligible` share of their key's weight are not held."""
        (first, group), weight = distinct([keys], len(keys)), weight + 1e-300
        weight *= weight >= (negligible * np.bincount(group, weight))[group]
        self._keys, self._sampler = keys[first], InverseCDF(group, weight)

    def draw(self, keys: Ints, probability: Floats) -> tuple[Ints, NDArray[np.bool_]]:
        """An item for each key, and whether any item has that key."""
        group = np.searchsorted(self._keys, keys).clip(max=len(self._keys) - 1)
        return self._sampler.draw(group, probability), self._keys[group] == keys

    def quantile(self, keys: Ints, item: Ints, within: Floats) -> Floats:
        """A number that would draw each item among those of its key. `keys` are those of all the items."""
        every = np.arange(len(keys))
        low, high = self._sampler.ranks(np.searchsorted(self._keys, keys), every, every)[:, item]
        return low + within * (high - low)


class Pieces:
    """Draws among one fold's pieces of rows. All its solutions share them, and each is built when it is first used."""

    def __init__(self, master: Master, count: int) -> None:
        self._master, self._count, self.row = master, count, master.entries.cells.row
        self.detail = master.fold.stratum if master.fold.detail is None else master.fold.detail

    @cached_property
    def unit(self) -> Ints:
        return self._master.piece_unit

    def _by(self, keys: Ints) -> Conditional:
        return Conditional(keys, self._master.fold.trained[self.row] * self._master.entries.cells.share, NEGLIGIBLE)

    @cached_property
    def of_unit(self) -> Conditional:
        return self._by(self.unit)

    @cached_property
    def of_cell(self) -> Conditional:
        return self._by(self._master.unit_cell[self.unit])

    @cached_property
    def alike(self) -> Conditional:
        return self._by(self.detail[self.row] * self._count + self._master.fold.level[self.row])

    @cached_property
    def of_row(self) -> Conditional:
        return Conditional(self.row, self._master.entries.cells.share)


def _latest_pieces(programme: Programme) -> dict[Master, Pieces]:
    """These take more memory than the rest of a programme, so only those of the last to be used are kept."""
    kept = programme.data.once("pieces", dict[Programme, dict[Master, Pieces]])
    if programme not in kept:
        kept.clear()
    return kept.setdefault(programme, {})


class Coupling:
    """One fold's solution, as a sampler of a type and of a row for each level."""

    def __init__(self, programme: Programme, solved: Scored, levels: Ints) -> None:
        master, optimum, types = solved.master, solved.optimum, len(programme.types)
        self.fold, self.optimum, self.types, self.levels = master.fold, optimum, types, levels
        stratum, level = (each[master.unit_kind[optimum.unit]] for each in (master.stratum, master.level))
        self.count = count = int(levels.max()) + 1
        keys = [stratum, stratum * count + level, (stratum * count + level) * types + optimum.type, optimum.unit]
        self.in_stratum, self.at_level, self.of_type, self.of_unit = (Conditional(key, optimum.mass) for key in keys)
        self.pieces = _latest_pieces(programme).setdefault(master, Pieces(master, count))
        self.unit_cell, self.type_keys = master.unit_cell, keys[2]

    def __call__(self, context: Ints, located: Ints, probabilities: Floats) -> tuple[Ints, Ints, NDArray[np.bool_]]:
        optimum, pieces, (for_type, for_unit, for_row) = self.optimum, self.pieces, probabilities
        if len(self.levels) == 1:
            column = self.of_unit.draw(pieces.unit[pieces.of_row.draw(context, for_row)[0]], for_type)[0]
            return optimum.type[column], context[None], np.ones((1, len(context)), bool)
        # The type is that of a row at the largest level with like controls, if there is one.
        twin, found = pieces.alike.draw(pieces.detail[located] * self.count + self.levels[0], for_row)
        found &= self.fold.comparable[pieces.row[twin]]
        stratum, of_twin = self.fold.stratum[located], self.of_unit.draw(pieces.unit[twin], for_type)[0]
        drawn = np.where(found, of_twin, self.in_stratum.draw(stratum, for_type)[0])
        # The other levels share the twin's quantile among the columns of its type.
        place, chosen = (
            stratum * self.count + self.levels[:, None],
            self.of_type.quantile(self.type_keys, drawn, for_unit),
        )
        column, matched = self.of_type.draw(place * self.types + optimum.type[drawn], np.where(found, chosen, for_unit))
        other, present = self.at_level.draw(place, for_unit)
        column, for_piece = np.where(matched, column, np.where(present, other, drawn)), for_row * 2**20 % 1
        piece, own = pieces.of_unit.draw(optimum.unit[column], for_piece)
        if not own.all():
            piece[~own] = pieces.of_cell.draw(self.unit_cell[optimum.unit[column]], for_piece)[0][~own]
        piece[0] = np.where(found, twin, piece[0])
        return optimum.type[drawn], pieces.row[piece], matched


class CouplingNetwork(Part):
    """The hypernetwork. Its site has a number for the type, the observed cells, the rows in them, and the solution.

    `solved` holds a solution for each fold, and then those of the other end, which a share `mixed` of the units follow.
    """

    def __init__(self, problem: Problem, programme: Programme, solved: Sequence[Scored], mixed: float) -> None:
        super().__init__()
        self.mixed, self._last = mixed, list[tuple[Floats, CoupledUnits]]()
        data, reduction = programme.data, programme.reduction
        self.data, self.programme, self.filled, moving = (
            data,
            programme,
            data.filled.values,
            reduction.instruments.moving,
        )
        self.site, self.draw = (
            unused_name("shared", data.columns),
            Draw(unused_name("context", data.columns), data.weight),
        )
        self.given = data.ordered([*moving, *reduction.instruments.controls, *reduction.instruments.idle]) * bool(
            moving
        )
        self.controls = Locator(data, reduction.instruments.controls * bool(moving))
        self.reads, self.instruments = (self.site, *self.controls.names), Locator(data, moving)
        level = [each.master.fold.level for each in solved]
        count = max(each.max() for each in level) + 1
        levels = [np.argsort(-np.bincount(each, data.weight, count), kind="stable") for each in level]
        self.couplings = [Coupling(programme, each, order) for each, order in zip(solved, levels, strict=True)]
        self._level, self._places = level, np.argsort(levels, axis=1)
        self.chains = [
            (sign, order[:, levels[0]])
            for name, sign in reduction.no_defiers
            if (order := chain_order(data, reduction, level[0], name)) is not None
        ]
        graph = reduction.graph
        self.order = [name for name in causal_order(graph, list(data.columns)) if name not in self.given]
        confounded = reduction.treatments - set(moving)
        first = confounded - graph.descendants(*graph.children(*confounded))
        later = graph.descendants(*graph.children(*reduction.treatments)) - (
            graph.ancestors(*first) if moving else set()
        )
        self.rules = {name: self._rule(problem, name) for name in self.order if name in later}
        self.order.sort(key=self.rules.__contains__)
        grids, limits = programme.types.grids, problem.restrictions
        shaped = {name for name, _ in limits.slopes if limits.excesses}
        self.rounded = {name for name, each in grids.items() if name in shaped and not (each.exact or each.edges)}

    def _place(self, fold: Ints, row: Ints) -> Ints:
        """Which line of `CoupledUnits.rows` is that of each row's level in that fold."""
        return self._places[fold, np.choose(fold, [each[row] for each in self._level])]

    def _rule(self, problem: Problem, name: str) -> Rule:
        """The variable reads the treatments that reach it, and any parent between that has a limit on its slope."""
        graph, treatments = self.programme.reduction.graph, self.programme.reduction.treatments
        rule, moved = Rule.of(problem, name, None, finite=False), graph.descendants(*treatments)
        reads = graph.intervened(treatments - {name}).ancestors(name) & treatments - {name}
        reads |= {parent for parent in graph.parents(name) & moved if (name, parent) in problem.restrictions.slopes}
        reads |= {rule.curvature.parent} if rule.curvature else set()
        return replace(rule, slopes={each: rule.slopes.get(each, (-np.inf, np.inf)) for each in sorted(reads)})

    def forward(self, values: Tensors) -> CoupledUnits:
        shape = values[self.site].shape[:-1]
        *probabilities, for_fold = values[self.site].detach().double().numpy().reshape(-1, 4).T
        context = (
            self.draw(values).ravel()
            if self.given
            else self.draw.sampler.draw(np.zeros(len(for_fold), int), probabilities[1])
        )
        located = self.controls(flatten(values, self.controls.names, shape), context)
        # The worlds of one query are run on the same units.
        key = np.array([*probabilities, for_fold, context, located])
        for known, coupled in self._last:
            if coupled.shape == shape and np.array_equal(known, key):
                return coupled
        # A row follows the solution of the fold that was trained on it.
        folds, (for_end, for_fold) = len(self.couplings) // 2, np.divmod(for_fold * 2**12, 1)
        fold = (for_fold < self.data.first_half[context]) * (folds - 1) + folds * (for_end + 0.5 < 2**12 * self.mixed)
        size = len(self.couplings[0].levels), len(fold)
        coupled = CoupledUnits(
            shape, context, fold, np.zeros(len(fold), int), np.zeros(size, int), np.zeros(size, bool)
        )
        for place, coupling in enumerate(self.couplings):
            if len(at := np.flatnonzero(fold == place)):
                coupled.type[at], coupled.rows[:, at], coupled.matched[:, at] = coupling(
                    context[at], located[at], np.array(probabilities)[:, at]
                )
        self._anchor(coupled)
        self._last = [(key, coupled)]
        return coupled

    def _anchor(self, coupled: CoupledUnits) -> None:
        """Each response passes through its values in the rows that were drawn, and then through those of the type."""
        values, types = self.data.values, self.programme.types
        for name, rule in self.rules.items():
            drawn = list(zip(coupled.rows, coupled.matched, strict=True))
            if rule.curvature and len(drawn) > 1:
                # Rows that agree with a type need not lie on one curve, and the unit's own must not give way.
                own = self._place(coupled.fold, coupled.context), np.arange(len(coupled.type))
                drawn.insert(0, (coupled.rows[own], coupled.matched[own]))
            coupled.anchors[name] = [
                ({each: values[each][rows] for each in rule.slopes}, np.where(matched, values[name][rows], np.nan))
                for rows, matched in drawn
            ]

        read = {
            each.name for at in types.outcomes for _, level in at.settings for each in variables(level, nested=True)
        }
        read |= {each for rule in self.rules.values() for each in rule.slopes}

        def run(held: Mapping[str, Any]) -> Values:
            world = {name: self.filled[name][coupled.context] for name in self.given}
            world |= {name: np.broadcast_to(level, len(coupled.type)) for name, level in held.items()}
            for name in (each for each in self.order if each in read and each not in held):
                world[name] = self.respond(name, coupled, world)
            return world

        for outcome, value in zip(types.outcomes, types.values, strict=True):
            if outcome.name in self.rules:
                world = run({name: evaluate_under(level, run) for name, level in outcome.settings})
                parents = {each: world[each] for each in self.rules[outcome.name].slopes}
                coupled.anchors[outcome.name].append((parents, self._unrounded(outcome.name, value, coupled)))

    def _unrounded(self, name: str, value: Floats, coupled: CoupledUnits) -> Floats:
        """A seen value was rounded at random, so a type that stays at an inner knot beside it stays at that value."""
        own, seen = value[coupled.type], self.data.values[name][coupled.first]
        if name not in self.rounded:
            return own
        knots = self.programme.types.grids[name].points
        beside = np.abs(np.searchsorted(knots, own) - self.programme.types.grids[name].place(seen)) < 1
        return np.where(beside & np.isin(own, knots[1:-1]) & ~np.isnan(seen), seen, own)

    def inputs(self, name: str) -> dict[str, str]:
        """The key of each value that is read. No intervention on an instrument reaches what it does not cause."""
        if name in self.rules:
            return {each: each for each in self.rules[name].slopes}
        causes = self.programme.reduction.graph.ancestors(name)
        return {each: each if each in causes else natural(each) for each in self.instruments.names}

    def respond(self, name: str, coupled: CoupledUnits, given: Values) -> Floats:
        if name in self.rules:
            return extend(self.rules[name], coupled.anchors[name], given, self.filled[name][coupled.first])
        by_level = self.filled[name][coupled.rows]
        if name == self.programme.reduction.treatment:
            for sign, (others, value) in self.chains:
                for chain in np.unique(others):
                    order = np.flatnonzero(others == chain)[np.argsort(sign * value[others == chain])]
                    by_level[order] = np.maximum.accumulate(by_level[order])
        place = self._place(coupled.fold, self.instruments(given, coupled.context))
        return by_level[place, np.arange(len(place))]


class Response(Part):
    def __init__(self, network: CouplingNetwork, name: str) -> None:
        super().__init__()
        self.respond, self.name, self.keys = network.respond, name, network.inputs(name)
        self.reads = tuple(self.keys.values())

    def forward(self, coupled: CoupledUnits, values: Tensors) -> torch.Tensor:
        found = flatten(values, self.reads, coupled.shape)
        given = {name: found[key] for name, key in self.keys.items()}
        return torch.as_tensor(self.respond(self.name, coupled, given)).reshape(coupled.shape)


def head(
    problem: Problem, programme: Programme, solved: Sequence[Scored], mixed: float
) -> tuple[CouplingNetwork, list[Latent], list[Mechanism]]:
    """The latent sites and the mechanisms of the variables that the programme speaks for."""
    network = CouplingNetwork(problem, programme, solved, mixed)
    latents = [uniform(network.site, 4), *([uniform(network.draw.reads[0], 1)] if network.given else [])]
    mechanisms = [Mechanism(name, network.draw, Lookup(network.filled[name])) for name in network.given]
    return network, latents, mechanisms + [Mechanism(name, network, Response(network, name)) for name in network.order]
