"""The rows of the programme: what the data and the comparisons ask of the model."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from pyrobound.assumptions import Selected
from pyrobound.data import Floats, Ints, distinct
from pyrobound.exact.reduction import TableReduction
from pyrobound.exact.samples import District, Showing
from pyrobound.exact.tables import MOST_ENTRIES, Array, Tables, counted, product, require_room
from pyrobound.exact.worlds import EquationCopy, observed_copies
from pyrobound.graphs.factors import Factor

# Redrawn tables, from which only a mean and a standard deviation are taken.
DRAWS = 400
# The share that marks a row as firm: it comes from no data, so no noise excuses a gap in it.
FIRM = -1.0
# Moving some mass changes a conditional probability by at most this many times that mass over its condition's.
RATIO_SLOPE = 3.0

Product = tuple[tuple[EquationCopy, ...], Sequence[Array]]


@dataclass(frozen=True, eq=False)
class ConstraintSet:
    """Each row is a sum of products, plus `spare` times some free numbers in [0, 1], and should equal its target.

    A product is the distribution of some copies times some arrays, summed over all but `axes`. `row` gives the row of
    each combination of those, or -1.
    """

    products: Sequence[Product]
    axes: tuple[Hashable, ...]
    row: Ints
    target: Floats
    share: Floats  # of the data, in each row's context
    errors: Callable[[np.random.Generator], Floats] | None = None  # of the targets, one draw to a row
    spare: sparse.csr_array | None = None
    origin: str = ""  # constraints of one origin share their noise
    distribution: Array | None = None  # the targets, over `axes`
    records: tuple[Array, int] | None = None  # shares, and the free number that multiplies them in the next rows
    leeway: Floats | None = (
        None  # if other constraints imply this one: how far a unit of their misfit can move each row
    )

    @property
    def implied(self) -> bool:
        return self.leeway is not None


def match(
    copies: tuple[EquationCopy, ...], distribution: Array, share: Array, errors: Callable[..., Floats] | None = None
) -> ConstraintSet:
    """These copies have this distribution. Its NaN entries are unknown, and constrain nothing."""
    known = ~np.isnan(distribution.values.ravel())
    shares = np.broadcast_to(share.along(distribution.axes), distribution.values.shape).ravel()
    row = np.where(known, known.cumsum() - 1, -1)
    return ConstraintSet(
        [(copies, [])],
        distribution.axes,
        row,
        distribution.values.ravel()[known],
        shares[known],
        errors,
        distribution=distribution,
    )


def factor_constraint_sets(tables: Tables, district: District) -> list[ConstraintSet]:
    """The district's c-factor. Where it has gaps, also those of its first members, which may be known there."""
    members, factors = [name for name in tables.order if name in district], tables.factors(district)
    joint = tables.shares(district | tables.graph.parents(*district))
    distributions, found = [joint.conditional(factor) for factor in factors], []

    for count in range(len(members), 0, -1):
        # Members that no hidden cause joins yet are conditioned on fewer inputs, but the product spans them all.
        distribution = product(distributions[:count])
        copies, share = observed_copies(tables.graph, members[:count]), joint.margin(set(distribution.axes) - district)
        found.append(
            match(
                copies,
                distribution,
                share,
                functools.partial(_factor_errors, joint, tables.data.size, factors[:count], distribution),
            )
        )
        if not np.isnan(distribution.values).any():
            break
    return found


def _factor_errors(
    joint: Array, size: float, factors: Sequence[Factor], distribution: Array, rng: np.random.Generator
) -> Floats:
    redrawn = Array((None, *joint.axes), _redrawn(joint.values, size, rng))
    other = product([redrawn.conditional(factor, [None]) for factor in factors])
    return (other.along((None, *distribution.axes)) - distribution.values)[:, ~np.isnan(distribution.values)]


def _record_errors(shares: Floats, size: float, padding: tuple[int, int], rng: np.random.Generator) -> Floats:
    counts = _redrawn(shares, size, rng)
    return np.pad(counts / counts.sum(1, keepdims=True) - shares, [(0, 0), padding])


def _redrawn(shares: Floats, size: float, rng: np.random.Generator) -> Floats:
    """Half a row is added to each cell, so that a cell that is empty by chance is not taken as certain."""
    draws = int(np.clip(MOST_ENTRIES // shares.size, 20, DRAWS))
    return rng.gamma(shares * size + 0.5, size=(draws, *shares.shape))


def limit_constraint_set(reduction: TableReduction, row: int) -> ConstraintSet:
    """A comparison: its terms, and a slack, add up to nothing."""
    places = [place for place, each in enumerate(reduction.rows) if each == row]
    origin = sum(reduction.terms[place].origin for place in places)
    scale = max(abs(origin), sum(reduction.terms[place].payoff.values.max() for place in places)) or 1.0
    shrink = Array((), np.array(1 / scale))
    products = [(copies, [*arrays, shrink]) for copies, arrays in map(reduction.product, places)]
    ones = np.ones(1)
    return ConstraintSet(
        products, (), np.zeros(1, int), -origin / scale * ones, FIRM * ones, None, sparse.csr_array([ones])
    )


def joint_constraint_set(reduction: TableReduction, showing: Showing) -> ConstraintSet:
    """The model's table is some way of filling in, correcting and completing the recorded one.

    The free numbers say how much of each kind of record lies in each true cell. The last of them are the share of the
    population that was recorded, and slacks for its limits and for the rates of error. What was recorded is in units of
    `_recorded_unit`.
    """
    tables, data, restrictions = showing.tables, showing.sample.data, reduction.restrictions
    (copies, arrays), axes = _joint_distribution(reduction, showing, showing.tainted), _joint_axes(reduction, showing)
    cells = np.indices([len(tables.domains[name]) for name in axes]).reshape(len(axes), -1)
    records, recorded = _records(tables, showing, axes, cells)
    shares = recorded.values
    require_room(cells.shape[1] * len(shares), f"The ways to complete the records of {', '.join(axes)}")

    selected, rates = restrictions.selected, {k: rate for k, rate in restrictions.error_rates.items() if k in axes}
    differs = {
        name: (at[:, None] != cell) & (at[:, None] >= 0) for name, at, cell in zip(axes, records, cells, strict=True)
    }
    fits = ~np.any([np.zeros((len(shares), cells.shape[1]), bool), *(differs[k] for k in axes if k not in rates)], 0)
    record, cell = np.nonzero(fits)
    unrecorded = np.arange(cells.shape[1] if selected else 0)
    unit = _recorded_unit(selected)
    if selected and selected.variable:
        unrecorded = np.flatnonzero(cells[axes.index(selected.variable)] == 0)
        levels = np.arange(len(tables.domains[selected.variable]))
        arrays = [*arrays, Array((selected.variable,), np.where(levels == 0, 1.0, 1 / unit))]

    def ones(row: Ints, height: int) -> sparse.csr_array:
        return sparse.csr_array((np.ones(len(row)), (row, np.arange(len(row)))), shape=(height, len(row)))

    wrong = np.array([differs[name][record, cell] for name in rates], float).reshape(len(rates), len(record))
    least, most = selected.shares if selected else (1.0, 1.0)
    spare = sparse.block_array(
        [
            [-ones(cell, cells.shape[1]), -ones(unrecorded, cells.shape[1]), None, None, None],
            [ones(record, len(shares)), None, -shares[:, None], None, None],
            [None, None, np.ones((2, 1)), np.diag([-1.0, 1.0]), None],
            [wrong, None, -np.array([*rates.values()])[:, None], None, np.eye(len(rates))],
        ],
        format="csr",
    )
    before, after = cells.shape[1], 2 + len(rates)

    # What is borrowed from the first sample has that sample's noise.
    size = min(data.size, reduction.tables.data.size if showing.tainted & reduction.before else math.inf)
    errors = functools.partial(_record_errors, shares, size, (before, after))
    target = np.concatenate([np.zeros(before + len(shares)), [least / unit, most / unit], np.zeros(len(rates))])
    share = np.pad(np.ones(len(shares)), (before, after), constant_values=FIRM)
    return ConstraintSet(
        [(copies, arrays)],
        axes,
        np.arange(before),
        target,
        share,
        errors,
        spare,
        records=(recorded, len(record) + len(unrecorded)),
    )


def _recorded_unit(selected: Selected | None) -> float:
    """The cells that selection marks as recorded are measured against their share, however small that is."""
    return selected.shares[1] if selected and selected.variable else 1.0


def _leeway(selected: Selected | None, condition: Floats) -> Floats:
    """How far a unit of misfit can move a probability, given a condition that holds this share of the records."""
    least = selected.shares[0] if selected else 1.0
    return RATIO_SLOPE * _recorded_unit(selected) / (least * np.maximum(condition, np.finfo(float).eps))


def _joint_axes(reduction: TableReduction, showing: Showing) -> tuple[str, ...]:
    names = showing.tables.graph.parents(*showing.tainted) | showing.tainted
    return tuple(reduction.members(names & showing.sample.present))


def _joint_distribution(reduction: TableReduction, showing: Showing, members: frozenset[str]) -> Product:
    """The joint distribution of the tainted variables' inputs and of these, which hold their own tainted ancestors."""
    tables = showing.tables
    inputs, borrowed = tables.graph.parents(*showing.tainted) - showing.tainted, showing.tainted & reduction.before
    arrays, given = [tables.shares(inputs)], (inputs & reduction.before) - showing.sample.randomized
    for name in reduction.members(borrowed):
        arrays.append(reduction.tables.shares(given | {name}).conditional(Factor(name, given, frozenset())))
        given |= {name}
    return observed_copies(tables.graph, reduction.members(members - borrowed)), arrays


def blanket_constraint_sets(reduction: TableReduction, showing: Showing) -> list[ConstraintSet]:
    """Given its Markov blanket b, selection leaves the rest as they are: P(v, b) = P(v | b, recorded) P(b).

    The joint table implies that, but only through cells as small as the recorded share. These rows hold no such share.
    """
    tables, restrictions, selected = showing.tables, reduction.restrictions, reduction.restrictions.selected
    if not (selected and selected.variable and selected.variable in showing.tainted):
        return []
    graph, flag = tables.graph, selected.variable
    earlier = showing.tainted - graph.descendants(flag)
    district = graph.subgraph(graph.ancestors(flag, *earlier)).component(flag)
    blanket = (district | graph.parents(*district)) - {flag}
    unsure = showing.sample.data.incomplete.union(restrictions.error_rates, graph.descendants(flag))
    sure = frozenset(_joint_axes(reduction, showing)) - unsure
    if not blanket < sure:
        return []
    joint = tables.shares(sure)
    margin = joint.margin(blanket)
    places = Array(margin.axes, np.arange(margin.values.size).reshape(margin.values.shape))
    place = np.broadcast_to(places.along(joint.axes), joint.values.shape).ravel()
    seen = margin.values.ravel()[place] > 0
    place, rows = place[seen], np.arange(seen.sum())
    condition, zeros = margin.values.ravel()[place], np.zeros(len(rows))
    return [
        ConstraintSet(
            products=[_joint_distribution(reduction, showing, earlier)],
            axes=joint.axes,
            row=np.where(seen, seen.cumsum() - 1, -1),
            target=zeros,
            share=zeros,
            spare=sparse.csr_array((-joint.values.ravel()[seen] / condition, (rows, place))),
            leeway=_leeway(selected, condition),
        )
    ]


def box_constraint_set(reduction: TableReduction, showing: Showing, district: District) -> ConstraintSet:
    """Limits on each entry of a tainted c-factor. The joint table implies them, but branching closes far sooner."""
    tables, data, restrictions = showing.tables, showing.sample.data, reduction.restrictions
    share, lows, highs = restrictions.selected.shares[0] if restrictions.selected else 1.0, [], []
    leeways = []
    for factor in tables.factors(district):
        axes = (*reduction.members(factor.given), factor.variable)
        counts = np.zeros([len(tables.domains[name]) + 1 for name in axes])
        np.add.at(counts, tuple(np.searchsorted(tables.domains[k], data.values[k]) for k in axes), data.weight)
        sure, possible = counts[(slice(-1),) * len(axes)], counts
        for axis in range(len(axes) - 1):
            possible = np.delete(possible, -1, axis) + possible.take([-1], axis)
        wrong = sum(restrictions.error_rates.get(name, 0) for name in axes)
        most = possible.sum(-1, keepdims=True) + wrong + (1 - share) / share + 1e-300
        lows.append(Array(axes, np.maximum(sure - wrong, 0) / most))
        highs.append(Array(axes, 1 - np.maximum(sure.sum(-1, keepdims=True) - sure - wrong, 0) / most))
        leeways.append(Array(axes, _leeway(restrictions.selected, most)))
    low, high = product(lows), product(highs)
    box = match(observed_copies(tables.graph, reduction.members(district)), low, Array((), np.zeros(())))
    leeway = sum((each.along(low.axes) for each in leeways), np.zeros(low.values.shape)).ravel()
    return replace(box, spare=sparse.diags_array(-(high.values - low.values).ravel(), format="csr"), leeway=leeway)


def _records(tables: Tables, showing: Showing, axes: Sequence[str], cells: Ints) -> tuple[Ints, Array]:
    """Each kind of record, with -1 for a gap, and its share. Every whole cell is one, though it may never occur."""
    data = showing.sample.data
    seen = [np.where(np.isnan(data.values[k]), -1, np.searchsorted(tables.domains[k], data.values[k])) for k in axes]
    kinds = np.hstack([cells, np.array(seen)])
    first, kind = distinct(list(kinds), kinds.shape[1])
    return kinds[:, first], counted(data, ("record",), [len(first)], kind[cells.shape[1] :])
