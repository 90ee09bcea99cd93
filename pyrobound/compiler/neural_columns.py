"""Between a column's values and a network's numbers, in both directions and with gradients.

Networks work in single precision on standardised numbers. Values are in double precision and in the data's units.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from pyrobound.assumptions import Ends
from pyrobound.data import Column

# One code cannot carry a gradient towards each of several labels, so a drawn code holds its differentiable one-hot
# vector under this attribute. A code that an intervention sets has none, and needs none.
_MARKS = "_pyrobound_marks"
# In a likelihood, a continuous value stands for this many standard deviations either side of it.
RESOLUTION = 0.01
# A score that stands for infinity, and still has a gradient.
FAR = 1e4


def width(column: Column) -> int:
    """How many numbers stand for one value."""
    return len(column.levels) if column.kind == "categorical" else 1


def encode(column: Column, value: torch.Tensor) -> torch.Tensor:
    """What a network sees of these values: one-hot vectors for unordered labels, and otherwise standard scores."""
    if column.kind != "categorical":
        return ((value - column.centre) / column.spread).float().unsqueeze(-1)
    if hasattr(value, _MARKS):
        return getattr(value, _MARKS)
    return (value.unsqueeze(-1) == torch.tensor(column.points, device=value.device)).float()


def side_by_side(blocks: Sequence[torch.Tensor]) -> torch.Tensor:
    """Join the last dimensions. The others broadcast, as when only some sites are replayed from many samples."""
    if len(blocks) == 1:
        return blocks[0]
    if len({block.shape[:-1] for block in blocks}) > 1:
        shape = torch.broadcast_shapes(*(block.shape[:-1] for block in blocks))
        blocks = [block.expand(*shape, -1) for block in blocks]
    return torch.cat(list(blocks), dim=-1)


def straight_through(value: torch.Tensor, surrogate: torch.Tensor) -> torch.Tensor:
    """Exactly `value`, with the gradient of `surrogate`."""
    return value.detach() + (surrogate - surrogate.detach())


class Decoder(torch.nn.Module):
    """Turns scores into a value that the variable can take: the nearest number, or the label with the highest score."""

    points: torch.Tensor

    def __init__(self, column: Column, limits: Ends, levels: Sequence[float], whole: bool) -> None:
        super().__init__()
        self.column, self.limits, self.whole, self.width = column, limits, whole, width(column)
        self.register_buffer("points", torch.tensor(levels, dtype=torch.float64), persistent=False)

    def forward(self, scores: torch.Tensor) -> torch.Tensor:
        if self.column.kind == "categorical":
            chosen = scores.argmax(-1, keepdim=True) == torch.arange(self.width, device=scores.device)
            marks = straight_through(chosen.float(), scores.softmax(-1))
            value = marks.double() @ self.points
            setattr(value, _MARKS, marks)
            return value
        wanted = (scores.squeeze(-1).double() * self.column.spread + self.column.centre).clamp(*self.limits)
        if len(self.points):
            return straight_through(self.points[self._place(wanted.detach())], wanted)
        return straight_through(wanted.round(), wanted) if self.whole else wanted

    def _place(self, value: torch.Tensor) -> torch.Tensor:
        return torch.bucketize(value.contiguous(), (self.points[1:] + self.points[:-1]) / 2)

    def noisy(self, location: torch.Tensor, scale: torch.Tensor, uniform: torch.Tensor) -> torch.Tensor:
        """The value with logistic noise, or with Gumbel noise on each label's score."""
        uniform = uniform.float().clamp(1e-6, 1 - 1e-6)
        noise = -(-uniform.log()).log() if self.column.kind == "categorical" else uniform.logit()
        return self(location + scale * noise)

    def log_prob(self, location: torch.Tensor, scale: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        """How likely that is to give `value`."""
        if self.column.kind == "categorical":
            return ((location / scale).log_softmax(-1) * encode(self.column, value)).sum(-1)
        if len(self.points) > 1:
            around = torch.cat([self.points[:1], self.points, self.points[-1:]])
            below, above = ((around[self._place(value) + shift] + value) / 2 for shift in (0, 2))
        else:
            below, above = (value + sign * (0.5 if self.whole else RESOLUTION * self.column.spread) for sign in (-1, 1))
        below = encode(self.column, below).masked_fill((value <= self.limits[0])[..., None], -FAR)
        above = encode(self.column, above).masked_fill((value >= self.limits[1])[..., None], FAR)
        inside = torch.nn.functional.logsigmoid((above - location) / scale)
        inside = inside + torch.nn.functional.logsigmoid((location - below) / scale)
        return (inside + (-((below - above).clamp(max=-1e-6) / scale).expm1()).log()).squeeze(-1)
