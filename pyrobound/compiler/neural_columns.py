"""Between a column's values and a network's numbers, in both directions and with gradients.

Networks work in single precision on standardised numbers. Values are in double precision and in the data's units.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from pyrobound.assumptions import Restrictions
from pyrobound.data import Column

# One code cannot carry a gradient towards each of several labels, so a drawn code holds its differentiable one-hot
# vector under this attribute. A code that an intervention sets has none, and needs none.
_MARKS = "_pyrobound_marks"


def width(column: Column) -> int:
    """How many numbers stand for one value."""
    return len(column.levels) if column.kind == "categorical" else 1


def encode(column: Column, value: torch.Tensor) -> torch.Tensor:
    """What a network sees of these values: one-hot vectors for unordered labels, and otherwise standard scores."""
    if column.kind != "categorical":
        return ((value - column.centre) / column.spread).float().unsqueeze(-1)
    if hasattr(value, _MARKS):
        return getattr(value, _MARKS)
    return (value.unsqueeze(-1) == torch.tensor(column.points)).float()


@dataclass(frozen=True, eq=False)
class Label:
    """Takes the label with the highest score, with the gradient of the softmax."""

    points: torch.Tensor

    @property
    def width(self) -> int:
        return len(self.points)

    def __call__(self, scores: torch.Tensor) -> torch.Tensor:
        chosen, soft = scores.argmax(-1), scores.softmax(-1)
        marks = torch.nn.functional.one_hot(chosen, self.width) + (soft - soft.detach())
        value = marks.double() @ self.points
        setattr(value, _MARKS, marks)
        return value


@dataclass(frozen=True, eq=False)
class Number:
    """Turns a standard score into the nearest value that the variable can take, with a straight-through gradient."""

    column: Column
    low: float
    high: float
    whole: bool = False
    points: torch.Tensor | None = None  # the only values allowed, if there are finitely many

    @property
    def width(self) -> int:
        return 1

    def __call__(self, score: torch.Tensor) -> torch.Tensor:
        wanted = score.squeeze(-1).double() * self.column.spread + self.column.centre
        return _Nearest.apply(wanted, self)

    def nearest(self, wanted: torch.Tensor) -> torch.Tensor:
        if self.points is not None:
            return self.points[torch.bucketize(wanted.contiguous(), (self.points[1:] + self.points[:-1]) / 2)]
        return (wanted.round() if self.whole else wanted).clamp(self.low, self.high)


Decoder = Label | Number


def decoder(column: Column, restrictions: Restrictions) -> Decoder:
    """How a network's output becomes a value of this column.

    A linear variable is not rounded and has no default range, as either would make its slope differ between units.
    """
    declared, linear = restrictions.ranges.get(column.name), column.name in restrictions.linear
    if (declared or linear) and not column.ordered:
        raise ValueError(
            f"{column.name!r} is {column.describe()}. Unordered labels have no range or slope. Drop that assumption, "
            "or map the labels to numbers."
        )
    if column.kind == "categorical":
        return Label(torch.tensor(column.points))
    low, high = declared or ((-math.inf, math.inf) if linear else (column.low, column.high))
    if linear or column.kind == "continuous":
        return Number(column, low, high)
    if column.kind == "count":
        return Number(column, float(np.ceil(max(low, 0))), float(np.floor(high)), whole=True)
    # The ends of a declared range are levels too, though the data may never reach them.
    points = column.points if column.labelled else np.union1d(column.points, [low, high])
    points = points[np.isfinite(points) & (low <= points) & (points <= high)]
    if not len(points):
        raise ValueError(
            f"{column.name!r} is {column.describe()}, and none is in [{low:g}, {high:g}]. Widen its Range."
        )
    return Number(column, float(points[0]), float(points[-1]), points=torch.tensor(points))


class _Nearest(torch.autograd.Function):
    """Passes the gradient on, unless descent would push a value that is past an end further out.

    A plain clamp would leave such a value with no way back, and a plain straight-through rule would let it run off.
    """

    @staticmethod
    def forward(context: Any, wanted: torch.Tensor, number: Number) -> torch.Tensor:
        context.save_for_backward(wanted)
        context.number = number
        return number.nearest(wanted)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        (wanted,), number = context.saved_tensors, context.number
        outward = torch.where(gradient > 0, wanted < number.low, wanted > number.high)
        return gradient.masked_fill(outward, 0.0), None
