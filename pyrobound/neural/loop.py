"""The one gradient loop. For each end, with s = -1 for the lower and +1 for the upper:

    maximise    s * objective(θ)        the query in the model, through `poutine.do`
    subject to  distance(θ) <= slack    from the data, as a critic sees it

It descends in θ and ascends in the multiplier of the Lagrangian (Hu, Wu, Zhang and Wu, 2021). A `Game` says what the
model and the critic are, and `Settings` how to step. The two ends' weights are stacked, and take each step together.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import pyro
import torch

from pyrobound.compiler.model import Tensors
from pyrobound.solution import ENDS, SIGNS, End, Interval, Progress

Weights = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Settings:
    updates: int  # in a round, which ends with a check of the fit
    rounds: int  # the most for one end
    slack: float
    rate: float
    multiplier: float  # its first value
    multiplier_rate: float
    multiplier_limits: tuple[float, float]
    optimiser: Callable[..., torch.optim.Optimizer] = torch.optim.Adam
    decay: float = 1.0  # what is left of the rate after the last round
    settling: int = 0  # rounds before the first check
    warm_up: bool = True  # whether the rate rises from zero in the first round
    relative: bool = True  # whether the multiplier moves by shares of itself
    query_share: float | None = None  # the query's gradient is cut to the fit's length, and scaled by this


@dataclass(frozen=True)
class Training(Progress):
    """Each pair holds the lower end's figure and the upper end's. They are NaN until the networks are checked."""

    objective: tuple[float, float] = (math.nan, math.nan)  # the query in the two models
    constraint: tuple[float, float] = (math.nan, math.nan)  # their distance less the slack; at most 0 if they fit
    multiplier: tuple[float, float] = (math.nan, math.nan)


class Iterate(NamedTuple):
    value: float
    distance: float
    weights: Weights


class Game(torch.nn.Module, ABC):
    """A model with the weights that are searched, its query, and a critic."""

    batched = True  # whether `vmap` can run it
    identified: frozenset[str] = frozenset()  # weights that get no gradient from the query
    unit: Any = 1.0  # of the query, for both ends or for each

    @abstractmethod
    def units(self, checking: bool) -> Tensors:
        """Values of the latent sites: a mini-batch, or more for a check."""

    @abstractmethod
    def forward(self, units: Tensors, side: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The query's value in one model, and what the critic is shown of it. `side` is its place in `ENDS`."""

    @abstractmethod
    def distance(self, shown: torch.Tensor, checking: bool) -> torch.Tensor:
        """Each end's distance from the data, once the critic has responded to what it is shown."""

    def gain(self, values: torch.Tensor) -> torch.Tensor:
        """What each end maximises."""
        return values * values.new_tensor([SIGNS[end] for end in ENDS]) / self.unit


class TrainingLoop:
    """Trains a copy of the game's weights for each end, and keeps those from the end of each round."""

    def __init__(self, game: Game, settings: Settings, starts: Sequence[Mapping[str, torch.Tensor]] = ()) -> None:
        self.game, self.settings, self.rounds = game, settings, 0
        own = dict(game.named_parameters())
        self.weights = {
            name: torch.stack([each[name] for each in starts or (own, own)]).detach().to(weight).requires_grad_()
            for name, weight in own.items()
        }
        self.multiplier = next(iter(own.values())).new_full((len(ENDS),), settings.multiplier)
        self.iterates: dict[End, list[Iterate]] = {end: [] for end in ENDS}
        self._descent = settings.optimiser(self.weights.values(), lr=settings.rate, foreach=True)
        # The step that RMSprop would take from zero, which is then added to the multiplier or to its logarithm.
        self._step = torch.zeros_like(self.multiplier)
        self._ascent = torch.optim.RMSprop([self._step], lr=settings.multiplier_rate, maximize=True, eps=1e-12)

    def play(self, weights: Weights, checking: bool) -> tuple[torch.Tensor, torch.Tensor]:
        """Each end's objective and distance."""
        units, sides = self.game.units(checking), torch.arange(len(ENDS), device=self.multiplier.device)

        def run(one: Weights, side: torch.Tensor) -> Any:
            return torch.func.functional_call(self.game, one, (units, side))

        # Validation branches on values, which `vmap` cannot do and a GPU would wait for.
        with pyro.validation_enabled(False):
            if self.game.batched:
                values, shown = torch.vmap(run)(weights, sides)
            else:
                found = map(run, (one_end(weights, end) for end in ENDS), sides)
                values, shown = map(torch.stack, zip(*found, strict=True))
        return values, self.game.distance(shown, checking)

    def update(self) -> None:
        """One step of the critic, the multiplier and the model."""
        settings, weights = self.settings, list(self.weights.values())
        with torch.enable_grad():
            values, distance = self.play(self.weights, checking=False)
            self._step.zero_().grad = distance.detach().to(self._step) - settings.slack
            self._ascent.step()
            moved = self.multiplier * self._step.exp() if settings.relative else self.multiplier + self._step
            self.multiplier = moved.clamp(*settings.multiplier_limits)
            fit, query = (self.multiplier * distance).sum(), -self.game.gain(values).sum()
            if settings.query_share is None and not self.game.identified:
                found = gradients(fit + query, weights)
            else:
                pairs = zip(self.weights, gradients(query, weights), strict=True)
                pulls, fits = [at * (name not in self.game.identified) for name, at in pairs], gradients(fit, weights)
                share = settings.query_share
                found = list(map(torch.add, fits, pulls)) if share is None else clipped_sum(fits, pulls, share)
        for weight, gradient in zip(weights, found, strict=True):
            weight.grad = gradient.nan_to_num(0, 0, 0)
        self._descent.step()

    def round(self) -> None:
        settings = self.settings
        rate = settings.rate * settings.decay ** (self.rounds / max(settings.rounds - 1, 1))
        for turn in range(settings.updates):
            # Adam's first steps are as long as they can be in every direction, which would spoil a good start.
            warming = settings.warm_up and not self.rounds
            self._descent.param_groups[0]["lr"] = rate * (turn + 1) / settings.updates if warming else rate
            self.update()
        if self.rounds >= settings.settling:
            self.check()
        self.rounds += 1

    def check(self) -> None:
        with torch.no_grad():
            values, distances = (each.tolist() for each in self.play(self.weights, checking=True))
        for end, value, distance in zip(ENDS, values, distances, strict=True):
            weights = {name: each.detach().clone() for name, each in one_end(self.weights, end).items()}
            self.iterates[end].append(Iterate(value, distance, weights))

    def feasible(self, end: End, since: int = 0) -> list[Iterate]:
        return [each for each in self.iterates[end][since:] if each.distance <= self.settings.slack]

    def report(self, stage: str, interval: Interval, done: bool, attained: Interval | None = None) -> Training:
        found = Training(stage, interval, done, attained)
        if not self.iterates["upper"]:
            return found
        lower, upper = (self.iterates[end][-1] for end in ENDS)
        return replace(
            found,
            objective=(lower.value, upper.value),
            constraint=(lower.distance - self.settings.slack, upper.distance - self.settings.slack),
            multiplier=tuple(self.multiplier.tolist()),
        )


def one_end(weights: Weights, end: End) -> Weights:
    return {name: each[ENDS.index(end)] for name, each in weights.items()}


def gradients(loss: torch.Tensor, weights: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    if not loss.requires_grad:
        return [torch.zeros_like(each) for each in weights]
    return torch.autograd.grad(loss, weights, retain_graph=True, materialize_grads=True)


def clipped_sum(fit: Sequence[torch.Tensor], query: Sequence[torch.Tensor], share: float) -> list[torch.Tensor]:
    """Adaptive gradient clipping: cut each end's tensor of the query's gradient to the fit's length, and add a share.

    >>> clipped_sum([torch.tensor([[2.0, 0.0]])], [torch.tensor([[0.0, 50.0]])], 0.1)
    [tensor([[2.0000, 0.2000]])]
    """
    found = []
    for own, other in zip(fit, query, strict=True):
        most, length = (torch.linalg.vector_norm(at, dim=tuple(range(1, at.ndim)), keepdim=True) for at in (own, other))
        found.append(own + share * torch.where(length > most, most / length, 1.0) * other)
    return found
