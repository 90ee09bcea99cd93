"""Witnesses whose fitted distributions are moved, within their error, until they give the doubly robust estimate.

This is the targeting step of van der Laan and Rubin (2006), taken on the quantiles of one distribution.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import torch

from pyrobound.compiler.fitted import OwnNoise
from pyrobound.compiler.model import CausalModel, Mechanism, Part, Tensors, measure
from pyrobound.data import Column
from pyrobound.query import Query
from pyrobound.solution import End, Interval

# In normal scores: the step at which each direction is tried, on this many units, and the furthest that a distribution
# moves.
TRIAL, TRIAL_UNITS, FURTHEST = 0.25, 2**13, 1.5
# Secants stop within this share of the measurement's standard error, or after this many.
CLOSE, MOST_SECANTS = 0.5, 6


class Movable(Part):
    """A response with a direction of its own."""

    def moved(self, size: float) -> Part:
        raise NotImplementedError


class Fluctuated(Part):
    """A response whose noise is shifted or stretched in normal scores: alike for all, or in step with some inputs."""

    def __init__(self, response: Part, stretch: bool, along: Sequence[Column], size: float) -> None:
        super().__init__()
        self.response, self.size, self.stretch, self.along, self.reads = response, size, stretch, along, response.reads

    def forward(self, noise: torch.Tensor, values: Tensors) -> torch.Tensor:
        step = torch.tensor(self.size, dtype=torch.float64)
        for column in self.along:
            step = step * torch.tanh((values[column.name].detach()[..., None] - column.centre) / column.spread)
        score = torch.special.ndtri(noise.double().clamp(1e-12, 1 - 1e-12))
        moved = torch.special.ndtr(score * step.exp() if self.stretch else score + step)
        found: torch.Tensor = self.response(moved.clamp(max=1 - 1e-12), values)
        return found


@dataclass(frozen=True, eq=False)
class Calibrated:
    """Builds each end's witness when it is first asked for, with the value that `inner` has there."""

    build: Callable[[End], CausalModel]
    query: Query
    inner: Interval
    seed: int
    _found: dict[float, CausalModel] = field(default_factory=dict, init=False)

    def __call__(self, end: End) -> CausalModel:
        if (target := getattr(self.inner, end)) not in self._found:
            self._found[target] = self._calibrate(self.build(end), target)
        return self._found[target]

    def _calibrate(self, model: CausalModel, target: float) -> CausalModel:
        value, error = measure(model, self.query, self.seed)
        if not abs(value - target) > CLOSE * error:
            return model
        base = measure(model, self.query, self.seed, TRIAL_UNITS).value
        slopes = {
            move: (measure(move(TRIAL), self.query, self.seed, TRIAL_UNITS).value - base) / TRIAL
            for move in self._directions(model)
        }
        if not any(abs(slope) > 0 for slope in slopes.values()):
            return model
        move = max((each for each in slopes if abs(slopes[each]) > 0), key=lambda each: abs(slopes[each]))
        size, slope, tried = 0.0, slopes[move], [(abs(value - target), model)]
        for _ in range(MOST_SECANTS):
            further = min(max(size + (target - value) / slope, -FURTHEST), FURTHEST)
            found = measure(moved := move(further), self.query, self.seed).value
            tried.append((abs(found - target), moved))
            if not abs(found - target) > CLOSE * error or further == size or found == value:
                break
            size, value, slope = further, found, (found - value) / (further - size)
        return min(tried, key=lambda each: each[0])[1]

    def _directions(self, model: CausalModel) -> Iterator[Callable[[float], CausalModel]]:
        treatments = {name for each in self.query.variables(nested=True) for name, _ in each.settings}
        causes = model.graph.ancestors(*self.query.named)
        for old in (each for each in model.order if each.variable in causes):
            response, moves = old.response_net, list[Callable[[float], Part]]()
            if isinstance(response, Movable):
                moves = [response.moved]
            elif isinstance(old.hypernetwork, OwnNoise):
                read = [model.columns[name] for name in response.reads if name in self.query.named]
                pairs = (each for each in itertools.combinations(read, 2) if treatments & {at.name for at in each})
                ways = itertools.product((False, True), [(), *((each,) for each in read), *pairs])
                moves = [functools.partial(Fluctuated, response, *way) for way in ways]
            yield from (functools.partial(_moved, model, old, move) for move in moves)


def _moved(model: CausalModel, old: Mechanism, move: Callable[[float], Part], size: float) -> CausalModel:
    return model.with_mechanism(Mechanism(old.variable, old.hypernetwork, move(size)))
