"""Kept mechanisms as the loop sees them: their parameters in well-scaled coordinates, their query and their critic."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy import linalg

from pyrobound.compiler.model import CausalModel, Part, Tensors
from pyrobound.data import Floats
from pyrobound.neural.kept_critic import Binding, KeptCritic
from pyrobound.neural.loop import Game
from pyrobound.neural.objective import query_value
from pyrobound.neural.units import batch_of
from pyrobound.query import Query

# The step of a difference, in standard deviations of the mechanism's output.
NUDGE = 0.04
# The output must be about linear over this share of a unit step, which is tried so many times.
STRAIGHT, MOST_TRIES = 0.3, 6
# How much longer an axis may be for running along parameters that nearly cancel.
MOST_STRETCH = 10
# The longest that a unit step can be, in the same terms, where the critic does not resist it.
LONGEST_STEP = 0.5


@dataclass(frozen=True, eq=False)
class Frame:
    """Coordinates for the parameters. The user's own can differ in scale by any factor, and Adam's steps would not."""

    origin: Floats
    axes: Floats

    def __call__(self, place: Any) -> Any:
        if isinstance(place, torch.Tensor):
            return place.new_tensor(self.origin) + place.new_tensor(self.axes) @ place
        return self.origin + self.axes @ place


@dataclass(frozen=True, eq=False)
class Steering:
    """The query, in a model that holds the kept mechanisms; and how far the squared excesses may pass `floor`."""

    query: Query
    model: CausalModel
    pool: Tensors
    floor: float
    slack: float


@torch.no_grad()
def _axes(critic: KeptCritic, origin: Floats) -> Floats:
    base = critic.outputs(torch.tensor(origin))

    def move(step: Floats) -> Floats:
        """Scaled so that its length is a root mean square."""
        found = (critic.outputs(torch.tensor(origin + step)) - base).nan_to_num(1.0).clamp(-1e3, 1e3)
        return found.numpy().ravel() / base.numel() ** 0.5

    def straight(axis: Floats) -> Floats:
        """Shortened until the output is about linear along it."""
        for _ in range(MOST_TRIES):
            if np.linalg.norm(move(STRAIGHT * axis) + move(-STRAIGHT * axis)) < STRAIGHT / 2:
                break
            axis = axis / 3
        return axis

    columns, sizes = [], np.full(len(origin), 1e-2)
    for place, step in enumerate(np.eye(len(origin))):
        for turn in range(MOST_TRIES):
            length = np.linalg.norm(column := move(sizes[place] * step))
            if NUDGE / 10 < length < 2 * NUDGE or not length or turn == MOST_TRIES - 1:
                break
            # A parameter that saturates stops growing here, as a longer step moves the output no further.
            factor = np.clip(NUDGE / length, 1e-3, 30)
            if (
                factor > 1
                and np.linalg.norm(move(factor * sizes[place] * step) - factor * column) > factor * length / 2
            ):
                break
            sizes[place] *= factor
        columns.append(column)
    spreads, turns = np.linalg.eigh(np.array(columns) @ np.transpose(columns))
    axes = sizes[:, None] * turns / np.sqrt(np.maximum(spreads, (NUDGE / MOST_STRETCH) ** 2))
    return np.column_stack([straight(axis) for axis in axes.T])


class Searched(Part):
    """The user's mechanism as a response net, at the parameters that the game last gave it."""

    theta: torch.Tensor

    def __init__(self, critic: KeptCritic) -> None:
        super().__init__()
        self.mechanism, self.reads = critic.mechanism, critic.parents

    def forward(self, noise: torch.Tensor, values: Tensors) -> torch.Tensor:
        return self.mechanism.run({name: values[name] for name in self.reads}, noise, self.theta)


class KeptGame(Game):
    """Each side has its own frame, and starts at its origin.

    With no `steering` it only fits: to the critic's excesses, or if `rough` by least squares.
    """

    batched = False  # the user's model need not run under `vmap`

    def __init__(
        self,
        critics: Sequence[KeptCritic],
        thetas: Sequence[Floats],
        rough: bool = False,
        steering: Steering | None = None,
    ) -> None:
        super().__init__()
        self.critics, self.rough, self.steering = critics, rough, steering
        self.place = torch.nn.Parameter(torch.zeros(len(thetas[0]), dtype=torch.float64))
        self.frames = [first := self._frame(thetas[0])]
        self.frames.append(first if np.array_equal(thetas[0], thetas[1]) else self._frame(thetas[1]))
        self._bindings: dict[int, list[Binding | None]] = {}
        self._turn, self._checking = 0, True
        if steering:
            self.unit = torch.tensor([self._reach(steering, frame) for frame in self.frames])

    def _frame(self, theta: Floats) -> Frame:
        """A unit step moves the outputs by about a standard deviation, or the excesses by about a standard error."""
        parts = [(critic, part.numpy()) for critic, part in self._split(torch.tensor(theta)) if len(part)]
        frame = Frame(theta, linalg.block_diag(*(_axes(*each) for each in parts)))
        if self.rough:
            return frame
        origin, bindings = torch.zeros_like(self.place), self._bind(torch.tensor(theta))
        slopes = _differences(lambda place: self._gaps(frame(place), bindings), origin, NUDGE).nan_to_num(0, 0, 0)
        # Each constraint has two sides, of which one is broken.
        spreads, turns = np.linalg.eigh((slopes.T @ slopes / 2).double().numpy())
        return Frame(theta, frame.axes @ turns / np.sqrt(spreads.clip(min=0) + LONGEST_STEP**-2))

    def _reach(self, steering: Steering, frame: Frame) -> float:
        """About how far the slack lets the query move."""
        place = torch.zeros_like(self.place, requires_grad=True)
        with torch.enable_grad():
            value = self._differentiable(lambda at: self._value(frame(at), batch_of(steering.pool, None)), place)
            return float(torch.autograd.grad(value, place)[0].norm()) * steering.slack**0.5 or 1.0

    def _split(self, theta: torch.Tensor) -> list[tuple[KeptCritic, torch.Tensor]]:
        return list(zip(self.critics, theta.split([len(each.mechanism.start) for each in self.critics]), strict=True))

    def _bind(self, theta: torch.Tensor) -> list[Binding | None]:
        parts = self._split(theta.detach())
        return [critic.binding(part.numpy()) if len(part) and not self.rough else None for critic, part in parts]

    def _gaps(self, theta: torch.Tensor, bindings: Sequence[Binding | None]) -> torch.Tensor:
        found = [
            critic.rough_gaps(part) if self.rough else critic.gaps(part, binding)
            for (critic, part), binding in zip(self._split(theta), bindings, strict=True)
            if len(part)
        ]
        return torch.cat(found)

    def _value(self, theta: torch.Tensor, units: Tensors) -> torch.Tensor:
        if self.steering is None:
            return theta.new_zeros(())
        model, parts = self.steering.model, {critic.name: part for critic, part in self._split(theta)}
        for each in model.order:
            if isinstance(each.response_net, Searched):
                each.response_net.theta = parts[each.variable]
        return query_value(self.steering.query, model, units, theta.new_ones(len(next(iter(units.values())))))

    def _differentiable(self, function: Callable[[torch.Tensor], torch.Tensor], place: torch.Tensor) -> torch.Tensor:
        """With a gradient by differences, if a mechanism has none of its own."""
        if all(each.differentiable for each in self.critics) or not torch.is_grad_enabled():
            return function(place) + 0 * place.sum()
        slopes = _differences(function, place, NUDGE if self.rough else 1.0)
        return function(place.detach()) + slopes.double() @ (place - place.detach())

    def units(self, checking: bool) -> Tensors:
        self._turn, self._checking = self._turn + 1, checking
        return batch_of(self.steering.pool, None if checking else self._turn) if self.steering else {}

    def forward(self, units: Tensors, side: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        frame = self.frames[side]
        if self._checking:
            self._bindings[int(side)] = self._bind(frame(self.place))
        gaps = self._differentiable(lambda at: self._gaps(frame(at), self._bindings[int(side)]), self.place)
        return self._differentiable(lambda at: self._value(frame(at), units), self.place), gaps

    def distance(self, shown: torch.Tensor, checking: bool) -> torch.Tensor:
        squares = (shown if self.rough else shown.relu()).nan_to_num(1e3, 1e3, -1e3).square().sum(-1)
        return (squares - self.steering.floor) / self.steering.slack if self.steering else (squares + 1e-12).sqrt()


@torch.no_grad()
def _differences(function: Callable[[torch.Tensor], torch.Tensor], place: torch.Tensor, step: float) -> torch.Tensor:
    here = function(place)
    return torch.stack([(function(place + step * each) - here) / step for each in torch.eye(len(place))], -1)
