"""Kept mechanisms as the loop sees them, and the damped Gauss-Newton steps that it takes in their parameters."""

from __future__ import annotations

import math
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyro
import torch
from scipy import linalg, optimize

from pyrobound.compiler.model import CausalModel, Part, Tensors
from pyrobound.data import Floats
from pyrobound.neural.kept_critic import Binding, KeptCritic
from pyrobound.neural.kept_frame import NUDGE, STRAIGHT, Frame, frame
from pyrobound.neural.loop import Game, Settings, TrainingLoop
from pyrobound.neural.objective import query_value
from pyrobound.neural.units import batch_of
from pyrobound.query import Query

# A pass is one run of the loop: a step, and corrections for the constraint's curvature. Each finds its own multiplier.
PASS = Settings(updates=1, rounds=4, slack=1, rate=1, multiplier=1, multiplier_rate=0, multiplier_limits=(0, math.inf))
MOST_PASSES = 60
# Each correction aims further inside the constraint by this share of the slack, as the critic is rough.
MARGIN = 0.04
# The trust region's radius in unit steps: at the start of a sweep, and at most. It changes by the last factor.
# It sets the damping. No step is longer than one unit, past which the frame says nothing.
FIRST_RADIUS, MOST_RADIUS, GROWTH = 3.0, 30.0, 3.0
# Slopes serve again within this distance of where they were taken, and a frame within the second.
NEAR, FRAME_NEAR = 0.08, 0.4
# A gain in the query is negligible below this share of its way from the best fit, or this many standard deviations.
STALLED, LEAST_GAIN = 0.03, 2e-4
# A fall in the misfit is negligible below this many squared standard errors, plus this share of it.
LEAST_FALL, LEAST_SHARE = 0.1, 2e-4
# An end that has gone this many standard deviations has no limit.
OPEN_ENDED = 10.0
# Newton's method solves a piecewise quadratic in a few steps. This guards against rounding.
MOST_NEWTON_STEPS = 30


def misfit(gaps: Floats) -> float:
    return float(np.square(gaps.clip(min=0)).sum())


class GamePoint(NamedTuple):
    theta: Floats
    value: float
    gaps: Floats


@dataclass(frozen=True, eq=False)
class Linearisation:
    """The gaps and the query to first order, along the axes of a `Frame`."""

    origin: Floats
    frame: Frame
    slopes: Floats
    gradient: Floats

    def step(self, gaps: Floats, damping: float, sign: float = 0.0, most: float = 0.0) -> Floats:
        """Maximise the signed query subject to misfit + damping |step|^2 <= most; or failing that, minimise the sum."""
        slopes, step = self.slopes, np.zeros(len(self.origin))

        def cost(at: Floats) -> float:
            return misfit(gaps + slopes @ at) + damping * float(at @ at)

        def over(pull: Floats) -> float:
            """Minimise the Lagrangian, in which `pull` is the query's gradient over twice the multiplier."""
            nonlocal step
            for _ in range(MOST_NEWTON_STEPS):
                broken = gaps + slopes @ step > 0
                active = slopes[broken]
                curvature = active.T @ active
                curvature += (damping + 1e-14 * curvature.trace()) * np.eye(len(step))
                move = np.linalg.solve(curvature, pull - active.T @ gaps[broken]) - step
                if np.array_equal(broken, gaps + slopes @ (step + move) > 0):
                    step = step + move
                    break
                here = cost(step)
                while cost(step + move) - 2 * pull @ move > here:
                    move /= 2
                step = step + move
            return cost(step) - most

        if over(0 * step) < 0 and (length := np.linalg.norm(sign * self.gradient)):
            pull = sign * self.gradient / length * math.sqrt(damping * most) * 1e-3
            while over(10 * pull) < 0:
                pull *= 10
            if over(pull) < 0:
                over(pull * optimize.brentq(lambda times: over(times * pull), 1, 10, rtol=1e-3))
        return step


@dataclass(frozen=True, eq=False)
class Steering:
    """The query, in a model that holds the kept mechanisms."""

    query: Query
    model: CausalModel
    pool: Tensors
    spread: float


class Searched(Part):
    """The user's mechanism as a response net, at the parameters that the game last gave it."""

    theta: torch.Tensor

    def __init__(self, critic: KeptCritic) -> None:
        super().__init__()
        self.mechanism, self.reads = critic.mechanism, critic.parents

    def forward(self, noise: torch.Tensor, values: Tensors) -> torch.Tensor:
        return self.mechanism.run({name: values[name] for name in self.reads}, noise, self.theta)


@dataclass(frozen=True, eq=False)
class Surface:
    """The query in standard deviations, and the gaps: the critic's, or if `rough` those of least squares."""

    critics: Sequence[KeptCritic]
    rough: bool = False
    steering: Steering | None = None

    def _split(self, theta: torch.Tensor) -> list[tuple[KeptCritic, torch.Tensor]]:
        return list(zip(self.critics, theta.split([len(each.mechanism.start) for each in self.critics]), strict=True))

    def _searched(self, theta: Floats) -> list[tuple[KeptCritic, torch.Tensor]]:
        return [(critic, part) for critic, part in self._split(torch.tensor(theta)) if len(part)]

    def _frame(self, theta: Floats, last: Frame | None) -> Frame:
        guesses = last.nudges if last else 1e-2 * np.where(theta, abs(theta), 1)
        pairs = zip(self._searched(theta), self._searched(guesses), strict=True)
        _, axes, nudges, resolved = zip(
            *(frame(at, part.numpy(), guess.numpy()) for (at, part), (_, guess) in pairs), strict=True
        )
        return Frame(theta, linalg.block_diag(*axes), np.concatenate(nudges), all(resolved))

    def _bind(self, theta: Floats) -> list[Binding | None]:
        return [None if self.rough else critic.binding(part.numpy()) for critic, part in self._searched(theta)]

    def _gaps(self, theta: Floats, bindings: Sequence[Binding | None], smooth: bool = False) -> Floats:
        found = [
            critic.rough_gaps(part) if self.rough else critic.gaps(part, binding, smooth)
            for (critic, part), binding in zip(self._searched(theta), bindings, strict=True)
        ]
        return torch.cat(found).double().nan_to_num(1e30).clamp(-1e30, 1e30).numpy()

    @torch.no_grad()
    def value(self, theta: Floats) -> float:
        return float(self._value(torch.tensor(theta)))

    def _value(self, theta: torch.Tensor) -> torch.Tensor:
        if self.steering is None:
            return theta.new_zeros(())
        model, parts = self.steering.model, {critic.name: part for critic, part in self._split(theta)}
        for each in model.order:
            if isinstance(each.response_net, Searched):
                each.response_net.theta = parts[each.variable]
        units = batch_of(self.steering.pool, None)
        weight = theta.new_ones(len(next(iter(units.values()))))
        with pyro.validation_enabled(False):
            return query_value(self.steering.query, model, units, weight) / self.steering.spread

    @torch.no_grad()
    @pyro.validation_enabled(False)
    def at(self, theta: Floats) -> GamePoint:
        return GamePoint(theta, self.value(theta), self._gaps(theta, self._bind(theta)))

    @torch.no_grad()
    @pyro.validation_enabled(False)
    def tangent(self, theta: Floats, last: Frame | None = None) -> Linearisation:
        near = last if last and last.length(theta - last.origin) < FRAME_NEAR else self._frame(theta, last)
        axes, bindings = near.axes, self._bind(theta)
        smooth = all(critic.differentiable for critic, _ in self._searched(theta))

        def differences(function: Callable[[Floats], Floats]) -> Floats:
            size = NUDGE if smooth else STRAIGHT
            found = [function(theta + size * axis) - function(theta - size * axis) for axis in axes.T]
            return np.stack(found, -1) / (2 * size)

        if smooth:
            with torch.enable_grad():
                free = torch.tensor(theta, requires_grad=True)
                gradient = torch.autograd.grad(self._value(free) + 0 * free.sum(), free)[0].numpy() @ axes
        else:
            gradient = differences(lambda at: np.array(self.value(at)))
        slopes = differences(lambda at: self._gaps(at, bindings, smooth=True))
        return Linearisation(theta, near, slopes, np.nan_to_num(gradient, posinf=0, neginf=0))


@dataclass(eq=False)
class Walk:
    """One model's trust-region search. It raises the query times `sign` while the misfit is at most `most`, or with no
    sign it lowers the misfit to that.

    A sweep shrinks the region until the tangent promises nothing within it. The walk has rested when a whole sweep
    has gained nothing, so that no one length of step decides it.
    """

    surface: Surface
    point: GamePoint
    tangent: Linearisation
    sign: float = 0.0
    most: float = 0.0
    slack: float = 0.0
    centre: float = 0.0  # the query at the best fit
    radius: float = FIRST_RADIUS
    swept: float = 0.0  # the gain in this sweep
    rested: bool = False

    @property
    def way(self) -> float:
        return abs(self.point.value - self.centre)

    @property
    def negligible(self) -> float:
        if self.sign:
            return max(STALLED * self.way, LEAST_GAIN)
        return LEAST_FALL + LEAST_SHARE * misfit(self.point.gaps)

    def step(self, gaps: Floats, radius: float, turn: int = 0) -> Floats:
        damping = (self.slack if self.sign else 1 + misfit(self.point.gaps)) / radius**2
        step = self.tangent.step(gaps, damping, self.sign, self.most - MARGIN * turn * self.slack)
        step = step / max(float(np.linalg.norm(step)), 1)
        # A fit goes little further than it must, and so stays on its own side of the region that fits.
        while (
            not self.sign
            and self.most
            and misfit(gaps + self.tangent.slopes @ (step / 2)) < self.most - 1 < misfit(gaps)
        ):
            step = step / 2
        return step

    def promise(self, radius: float) -> float:
        """The gain that the tangent expects within a radius."""
        gaps, step = self.point.gaps, self.step(self.point.gaps, radius)
        if self.sign:
            return max(self.sign * float(self.tangent.gradient @ step), 0.0)
        return misfit(gaps) - misfit(gaps + self.tangent.slopes @ step)

    def gain(self, point: GamePoint) -> float:
        if not self.sign:
            return misfit(self.point.gaps) - misfit(point.gaps)
        return self.sign * (point.value - self.point.value) if misfit(point.gaps) <= self.most else -math.inf

    def goes_on(self) -> bool:
        while not self.rested and self.promise(self.radius) <= self.negligible:
            if self.surface.rough and self.swept <= 2 * self.negligible:
                # On a plateau, as where a scale is far too small, a parameter has no slope and yet can be moved.
                steps = np.diag(self.tangent.frame.nudges)
                self.take([self.surface.at(self.point.theta + step) for step in (*steps, *-steps)])
            self.rested, self.radius, self.swept = self.swept <= 2 * self.negligible, FIRST_RADIUS, 0.0
        return not self.rested and (self.way < OPEN_ENDED if self.sign else misfit(self.point.gaps) > self.most)

    def take(self, points: Sequence[GamePoint]) -> None:
        """Move to the best of these, if it gains, and judge the radius by how much."""
        best = max([self.point, *points], key=self.gain)
        gain, promised = self.gain(best), self.promise(self.radius)
        if gain > promised / 2:
            self.radius = min(self.radius * GROWTH, MOST_RADIUS)
        while gain < promised / 4 and self.promise(self.radius) > promised / 2:
            self.radius /= GROWTH
        self.point, self.swept = best, self.swept + gain
        if self.tangent.frame.length(best.theta - self.tangent.origin) > NEAR:
            self.tangent = self.surface.tangent(best.theta, self.tangent.frame)


class KeptGame(Game):
    """Each side's `place` is its step from its walk's point. It is `going` until it has found a gain."""

    batched = False  # the user's model need not run under `vmap`

    def __init__(self, walks: Sequence[Walk], going: Sequence[bool]) -> None:
        super().__init__()
        self.walks, self.going, self.tried = walks, list(going), [[each.point] for each in walks]
        self.place = torch.nn.Parameter(torch.zeros(len(walks[0].point.theta), dtype=torch.float64))

    def units(self, checking: bool) -> Tensors:
        return {}

    def forward(self, units: Tensors, side: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        walk, tried = self.walks[int(side)], self.tried[side]
        if self.going[side]:
            tried.append(walk.surface.at(walk.point.theta + walk.tangent.frame.axes @ self.place.detach().numpy()))
            self.going[side] = not walk.gain(tried[-1]) > 0
        return torch.tensor(tried[-1].value), torch.tensor(tried[-1].gaps)

    def distance(self, shown: torch.Tensor, checking: bool) -> torch.Tensor:
        return shown.relu().square().sum(-1)


class GaussNewton(TrainingLoop):
    """The loop, with each step and its multiplier solved for on the tangent, moved to meet the gaps last seen."""

    game: KeptGame

    def update(self) -> None:
        for side, (walk, place) in enumerate(zip(self.game.walks, self.weights["place"].detach().numpy(), strict=True)):
            if self.game.going[side]:
                gaps = self.game.tried[side][-1].gaps - walk.tangent.slopes @ place
                place[:] = walk.step(gaps, walk.radius, self.rounds + 1)


def run(walks: Sequence[Walk], stage: str) -> Generator[str, None, None]:
    """Take walks as far as they go. The loop holds two at a time."""
    for first in range(0, len(walks), 2):
        pair = walks[first : first + 2]
        for _ in range(MOST_PASSES):
            if not any(going := [each.goes_on() for each in pair]):
                break
            yield stage
            loop = GaussNewton(game := KeptGame([pair[0], pair[-1]], [*going, False][:2]), PASS)
            while loop.rounds < PASS.rounds and any(game.going):
                loop.round()
            for walk, tried in zip(game.walks, game.tried, strict=True):
                if tried[1:]:
                    walk.take(tried[1:])
