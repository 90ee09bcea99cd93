"""A Pyro model whose units are the data's rows, each with a response function through its chosen values."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import torch

from pyrobound.compiler.fitted import flatten, row_model
from pyrobound.compiler.model import CausalModel, Part, Tensors
from pyrobound.data import Floats, Ints, Values
from pyrobound.manski.curvature import Point, joined
from pyrobound.manski.rules import Rule
from pyrobound.manski.units import RowBounds
from pyrobound.problem import Problem
from pyrobound.query.spans import EVERYTHING, Span, meet, plus
from pyrobound.query.worlds import Copy
from pyrobound.solution import End

Anchor = tuple[Values, Floats]  # a variable's parents, and its value there


def extend(rule: Rule, anchors: Sequence[Anchor], given: Values, usual: Floats) -> Floats:
    """The value nearest to `usual` that the rule allows from every anchor. One with a missing value says nothing.

    Least and greatest extensions of points that obey limits on slopes obey them too (McShane, 1934), so this does at
    any parents. An anchor that disagrees with earlier ones gives way. A concave or convex response joins its anchors
    by straight lines instead.
    """
    if not (curvature := rule.curvature):
        return np.clip(usual, *allowed_by(rule, anchors, given))
    points: list[Point] = []
    for parents, value in anchors:
        dose = parents[curvature.parent]
        points.append((dose, np.clip(value, *curvature.allowed(points, dose))))
    found = joined(points, given[curvature.parent])
    return np.clip(np.where(np.isnan(found), usual, found), *rule.limits)


def allowed_by(rule: Rule, anchors: Sequence[Anchor], given: Values) -> Span:
    """The least and the greatest value at these parents."""
    if curvature := rule.curvature:
        points = [(parents[curvature.parent], value) for parents, value in anchors]
        return curvature.allowed(points, given[curvature.parent])
    now, found = {name: (given[name],) * 2 for name in rule.slopes}, EVERYTHING
    for parents, value in anchors:
        then = {name: (at, at) for name, at in parents.items()}
        gaps = {name: (now[name][0] - then[name][0],) * 2 for name in now}
        allowed = plus((value, value), rule.step(then, now, gaps))
        if (unknown := np.isnan(sum(parents.values(), value))).any():
            allowed = np.where(unknown, -np.inf, allowed[0]), np.where(unknown, np.inf, allowed[1])
        found = meet(found, allowed)
    return rule.within(found)


class AnchoredResponse(Part):
    """The first anchor is the row's own."""

    def __init__(self, rule: Rule, anchors: Sequence[Anchor]) -> None:
        super().__init__()
        self.rule, self.anchors, self.reads = rule, anchors, tuple(rule.slopes)

    def forward(self, row: Ints, values: Tensors) -> torch.Tensor:
        rows, given = row.ravel(), flatten(values, self.reads, torch.Size(row.shape))
        anchors = [({name: at[rows] for name, at in parents.items()}, value[rows]) for parents, value in self.anchors]
        return torch.as_tensor(extend(self.rule, anchors, given, anchors[0][1])).reshape(row.shape)


def build_witness(problem: Problem, chosen: Mapping[End, RowBounds], end: End) -> CausalModel:
    units = chosen[end]

    def anchor(copy: Copy) -> Anchor:
        return {parent: _column(units, at) for parent, at in copy.inputs.items()}, _column(units, copy)

    responses = {
        name: AnchoredResponse(rule, [*map(anchor, units.anchors(name))]) for name, rule in units.rules.items()
    }
    return row_model(problem, units.data, responses)


def _column(units: RowBounds, copy: Copy) -> Floats:
    return np.broadcast_to(units.value(copy)[0], len(units.data))
