"""A Pyro model whose units are the data's rows, with responses whose means are near a solution's, and in order.

The doses are taken in turn, with the query's first. At each, the shapes leave every row an interval, and the rows of a
cell all go the same share of the way across theirs. A response joins those values by straight lines.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import scipy
import torch
from scipy import sparse

from pyrobound.assumptions import ANY
from pyrobound.compiler.fitted import flatten, row_model
from pyrobound.compiler.model import CausalModel, Part, Tensors
from pyrobound.data import Floats, Ints
from pyrobound.fitting.partition import hats
from pyrobound.graphs.mixed import unused_name
from pyrobound.manski.curvature import joined
from pyrobound.manski.rules import Rule
from pyrobound.manski.witness import allowed_by
from pyrobound.programme.mean_table import MeanTable
from pyrobound.query.spans import meet
from pyrobound.solution import End

# A step out of order costs this many times what moving all the means as far from the solution's does.
DISORDER_COST = 100.0


@dataclass(frozen=True, eq=False)
class OrderedResponses:
    table: MeanTable
    values: Floats  # by dose and row

    @cached_property
    def _means(self) -> Floats:
        return self.table.standardised(np.array([self.table.cell_means(each) for each in self.values]).T)

    @property
    def attained(self) -> float:
        return self.table.value(self._means)

    @property
    def disorder(self) -> float:
        """The greatest step out of order, in spreads of the outcome."""
        return float((self.table.steps @ self._means).max(initial=0))

    def toward(self, other: OrderedResponses, wanted: float) -> OrderedResponses:
        """The average of the two whose value is nearest to this one. It obeys every shape that both do."""
        gap = other.attained - self.attained
        share = np.clip((wanted - self.attained) / gap, 0, 1) if gap else 0.0
        return OrderedResponses(self.table, self.values + share * (other.values - self.values))


def responses_near(table: MeanTable, wanted: Floats) -> OrderedResponses:
    problem, data, doses, query = table.problem, table.data, table.doses, table.query
    rule, treatment = Rule.of(problem, query.outcome, None, finite=True), query.treatment
    rule = replace(rule, slopes={treatment: rule.slopes.get(treatment, ANY)}, levels=np.zeros(0))
    values, own = dict[int, Floats](), ({treatment: data.filled.values[treatment]}, data.values[query.outcome])
    for place in dict.fromkeys([*table.asked.tolist(), *range(len(doses))]):
        # No shape ties a value to more than the next two on either side.
        near = [*sorted(at for at in values if at < place)[-2:], *sorted(at for at in values if at > place)[:2]]
        anchors = [own, *(({treatment: np.full(len(data), doses[at])}, values[at]) for at in near)]
        allowed = allowed_by(rule, anchors, {treatment: np.full(len(data), doses[place])})
        low, high = meet(allowed, table.units.span(query.at(doses[place])))
        least, most = (table.standardised(table.cell_means(each)) for each in (low, high))
        share = (_in_order(table, wanted[:, place], least, most) - least) / np.maximum(most - least, 1e-300)
        values[place] = low + share.clip(0, 1)[table.cell] * (high - low)
    return OrderedResponses(table, np.array([values[place] for place in range(len(doses))]))


def _in_order(table: MeanTable, wanted: Floats, least: Floats, most: Floats) -> Floats:
    """The nearest means within these limits that are in order, or else as little out of it as they can be."""
    most, (steps, cells) = np.maximum(least, most), table.steps.shape
    wanted = wanted.clip(least, most)
    if not steps or (table.steps @ wanted).max() <= 0:
        return wanted
    moves = scipy.optimize.linprog(
        np.concatenate([table.shares, table.shares, np.full(steps, DISORDER_COST)]),
        sparse.hstack([table.steps, -table.steps, -sparse.eye_array(steps)]),
        -table.steps @ wanted,
        bounds=[(0, room) for room in (*(most - wanted), *(wanted - least), *[None] * steps)],
    ).x
    return wanted + moves[:cells] - moves[cells : 2 * cells]


class JoinedResponse(Part):
    """A discrete outcome is rounded to its levels by one uniform number, which keeps means and each unit's order."""

    def __init__(self, responses: OrderedResponses, site: str) -> None:
        super().__init__()
        table = responses.table
        query, values = table.query, table.data.values
        self.reads, self.rule = (query.treatment, site), table.units.rules[query.outcome]
        self.points = [(table.data.filled.values[query.treatment], values[query.outcome])]
        self.points += [
            (np.broadcast_to(dose, len(at)), at) for dose, at in zip(table.doses, responses.values, strict=True)
        ]

    def forward(self, row: Ints, values: Tensors) -> torch.Tensor:
        rows, (treatment, site), levels = row.ravel(), self.reads, self.rule.levels
        dose, points = flatten(values, (treatment,), torch.Size(row.shape))[treatment], self.points
        found = joined([(x[rows], y[rows]) for x, y in points], dose).clip(*self.rule.limits)
        if len(levels):
            below, share = hats(found, levels)
            found = levels[below + (values[site].detach().double().numpy().ravel() < share)]
        return torch.as_tensor(found).reshape(row.shape)


def build_witness(responses: Mapping[End, OrderedResponses], end: End) -> CausalModel:
    table = responses[end].table
    site = unused_name("rounding", table.data.columns)
    response = JoinedResponse(responses[end], site)
    return row_model(table.problem, table.data.filled, {table.query.outcome: response}, sites=[site])
