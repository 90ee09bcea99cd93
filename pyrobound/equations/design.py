"""Which terms stand for a function of several parents, for its controls and for its instruments.

The function is a sum of a curve in each explained parent, a surface in each pair of parents, and each explained parent
times the products of two others; or a term for every cell if all are discrete. Each part is as fine as the rows allow.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from pyrobound.data import Data, Floats
from pyrobound.equations.linear import NotIdentified
from pyrobound.equations.sieve import Expansion, Product, crossed, evaluate, finest, saturated, width
from pyrobound.equations.tikhonov import PenalisedTerms, orthonormal, partialled

Expansions = Mapping[str, Expansion]

# Instruments and controls each get at most one term for this many rows, beyond those that they cannot do without.
ROWS_PER_TERM = 10
# The work grows with the square of the terms. Surfaces are coarsened to the first number, and refused past the second.
ROOM, MOST_TERMS = 250, 800
# A column gets 1.2 n^0.3 terms as an instrument or a control: 10 for a thousand rows, and 38 for a hundred thousand.
GROWTH = 1.2, 0.3
# A product of two such columns gets at most this many terms of each; and a surface of the function, this many.
PAIRED, SURFACE = 4, 8


@dataclass(frozen=True)
class Variables:
    """E[outcome - f(explained, modifiers) | instruments, controls] is a function of the controls alone.

    The modifiers are among the controls. An explained parent that nothing confounds is among the instruments.
    """

    outcome: str
    explained: tuple[str, ...]
    instruments: tuple[str, ...]
    modifiers: tuple[str, ...]
    controls: tuple[str, ...]
    # What the instruments predict of each explained parent, if they are too many to be crossed with other columns.
    indices: tuple[str, ...] = ()
    learnt: tuple[str, ...] = ()  # the controls that are fitted functions of the others

    @property
    def leads(self) -> tuple[str, ...]:
        return self.indices or self.instruments

    @property
    def confounded(self) -> bool:
        return not {*self.explained} <= {*self.instruments}


@dataclass(frozen=True, eq=False)
class Design:
    """The function's terms, with the free ones first; and orthonormal bases, scaled by the roots of the weights."""

    products: Sequence[Product]
    blocks: Sequence[PenalisedTerms]
    instruments: Floats
    controls: Floats
    # Terms that are too fine to fit, by the place of the block whose size they share.
    unfitted: Mapping[int, Expansion] = field(default_factory=dict)


def is_table(data: Data, variables: Variables) -> bool:
    """Whether there is room for a term for every cell."""
    sides = [(*each, *variables.controls) for each in (variables.explained, variables.instruments)]
    return all(data.discrete(names) and _cells(data, names) <= ROOM for names in sides)


def table_design(data: Data, variables: Variables, pooled: bool) -> Design:
    """Any function of discrete parents. If `pooled`, the interactions of each order share a prior."""

    def cells(leading: Sequence[str], others: Sequence[str] = ()) -> list[Product]:
        return saturated([Expansion.by_level(data, name) for name in (*leading, *others)], len(leading))

    products = cells(variables.explained, variables.modifiers)
    blocks = [PenalisedTerms(width(group)) for order, group in itertools.groupby(products, len) if order > 1 and pooled]
    controls = _controls(data, cells(variables.controls))
    instruments = _rows(data, cells(variables.instruments, variables.controls))
    return Design(products, blocks, orthonormal(partialled(instruments, controls)), controls)


def smooth_design(data: Data, variables: Variables, terms: Expansions) -> Design:
    explained, modifiers = ([terms[name] for name in names] for names in (variables.explained, variables.modifiers))
    surfaces = _surfaces([*itertools.combinations(explained, 2), *itertools.product(explained, modifiers)], ROOM)
    products: list[Product] = [[each.first(1)] for each in explained]
    blocks, unfitted = [], {}
    for square, process, finer in (each.bends for each in explained if each.bends):
        products += [[square], [process]]
        blocks += [PenalisedTerms(square.width, leaning=False), PenalisedTerms(process.width, curve=True)]
        unfitted[len(blocks) - 1] = finer
    triples = [[each.first(1), *pair] for each in explained for pair in _modifier_pairs(data, variables, terms)]
    products += [*surfaces, *triples]
    blocks += [PenalisedTerms(count) for count in (*(width([each]) for each in surfaces), width(triples)) if count]
    if width(products) > MOST_TERMS or width(finest(surfaces, 0)) > data.rows / 2:
        raise NotIdentified("it has too many parents for a function of them all to be fitted")

    controls = control_basis(data, variables.controls, terms)
    exogenous = {*variables.instruments, *variables.modifiers}
    instruments = [_rows(data, [each for each in products if {factor.name for factor in each} <= exogenous])]
    if variables.confounded:
        instruments += _instruments(data, variables, terms, controls)
    return Design(products, blocks, orthonormal(partialled(np.hstack(instruments), controls)), controls, unfitted)


def control_basis(data: Data, names: Sequence[str], terms: Expansions) -> Floats:
    if data.discrete(names) and _cells(data, names) <= _room(data):
        return _controls(data, saturated([Expansion.by_level(data, name) for name in names], len(names)))
    curves = _curves(data, [terms[name] for name in names])
    if width(curves) > min(MOST_TERMS, data.rows / 2):
        raise NotIdentified(f"there are too few rows, or too many levels, to adjust for {', '.join(names)}")
    return _controls(data, [*curves, *_pairs([terms[name] for name in names], _room(data) - width(curves))])


def _instruments(data: Data, variables: Variables, terms: Expansions, controls: Floats) -> list[Floats]:
    each = [terms[name] for name in variables.instruments]
    leads = [terms[name] for name in variables.leads]
    own = _curves(data, leads)
    if variables.indices:
        own += finest([[one.first(PAIRED)] for one in each], _room(data) / 4) + _pairs(each, _room(data) / 8)
        own += _pairs(leads, _room(data) / 4)
    if width(own) > MOST_TERMS:
        raise NotIdentified("its instruments have too many levels")
    found = [_rows(data, own)]
    modifiers = [terms[name] for name in variables.modifiers]
    surfaces = _surfaces(list(itertools.product(leads, modifiers)), _room(data) - width(own))
    triples = [[lead.first(1), *pair] for lead in leads for pair in _modifier_pairs(data, variables, terms)]
    # With its mean given the controls taken out first, a lead's products have none either.
    centred = {lead.name: partialled(_rows(data, [[lead.first(SURFACE)]]), controls) for lead in leads}
    for lead, *others in (*surfaces, *triples):
        found.append(crossed(centred[lead.name][:, : lead.width], evaluate([others], data.values)))
    return found


def _surfaces(pairs: Sequence[Product], room: float) -> list[Product]:
    return finest([[each.first(SURFACE) for each in pair] for pair in pairs], room)


def _modifier_pairs(data: Data, variables: Variables, terms: Expansions) -> list[Product]:
    plain = [terms[name].first(1) for name in variables.modifiers if name not in variables.learnt]
    return _pairs(plain, _room(data) / 4 / max(sum(terms[name].plain for name in variables.explained), 1))


def _room(data: Data) -> float:
    return min(ROOM, data.rows / ROWS_PER_TERM)


def _cells(data: Data, names: Sequence[str]) -> int:
    return math.prod(len(data.columns[name].levels) for name in names)


def _curves(data: Data, columns: Sequence[Expansion]) -> list[Product]:
    count = round(GROWTH[0] * data.rows ** GROWTH[1])
    return finest([[each.first(count)] for each in columns], max(_room(data) / 2, PAIRED))


def _pairs(columns: Sequence[Expansion], room: float) -> list[Product]:
    pairs = finest(list(itertools.combinations([each.first(PAIRED) for each in columns], 2)), room)
    return pairs if width(pairs) <= room else []


def _rows(data: Data, products: Sequence[Product]) -> Floats:
    return np.sqrt(data.weight)[:, None] * evaluate(products, data.values)


def _controls(data: Data, products: Sequence[Product]) -> Floats:
    return orthonormal(np.column_stack([np.sqrt(data.weight), _rows(data, products)]))
