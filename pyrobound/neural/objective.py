"""A query's value in a model, through `poutine.do`, with a gradient even where it counts events."""

from __future__ import annotations

from typing import Any

import torch

from pyrobound.compiler.model import CausalModel, Tensors, replay
from pyrobound.compiler.neural_columns import straight_through
from pyrobound.query import Apply, Query, Var, variables
from pyrobound.query.expressions import COMPARISONS, OPERATORS

# An event has the gradient of a step that is this wide, in standard deviations of what it compares.
BANDWIDTH = 0.1


def query_value(
    query: Query, model: CausalModel, units: Tensors, weight: torch.Tensor, actual: Tensors | None = None
) -> torch.Tensor:
    """On these weighted units. `actual` holds their values under no intervention, if those are already known."""
    worlds = {"": actual} if actual else {}

    def value(part: Any) -> Any:
        if isinstance(part, Var):
            if (key := part.shown_settings) not in worlds:
                worlds[key] = replay(model, units, {name: value(level) for name, level in part.settings})
            return worlds[key][part.name]
        if not isinstance(part, Apply):
            return part
        left, right = value(part.left), value(part.right)
        if part.symbol not in COMPARISONS:
            return OPERATORS[part.symbol](left, right)
        event = 1.0 * COMPARISONS[part.symbol](left, right)
        if not (columns := [model.columns[each.name] for each in variables(part)]):
            return event
        spread = max(each.spread for each in columns)
        if all(each.discrete for each in columns):
            # Between levels, a straight-through gradient needs the slope across the whole gap.
            gap = (left - right) / (2 * spread)
            soft = -gap.square() if part.symbol in ("==", "!=") else gap.tanh()
        else:
            soft = ((left - right) / (BANDWIDTH * spread)).sigmoid() * (part.symbol not in ("==", "!="))
        return straight_through(event.double(), -soft if part.symbol in ("<", "<=", "!=") else soft)

    return query.value(lambda expression: (weight * value(expression)).mean())
