"""Coordinates for a kept mechanism's parameters, whose own can differ in scale by any factor, or nearly cancel."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from pyrobound.data import Floats
from pyrobound.neural.kept_critic import KeptCritic

# The step of a difference, as a share of a unit step.
NUDGE = 0.04
# A unit step moves the outputs by their distance from the data, or by this many standard deviations if that is more.
LEAST_UNIT = 0.1
# The outputs must be about linear over this share of a unit step.
STRAIGHT = 0.3
# Their second difference there may be this share of their first, plus rounding. So a parameter that moves them little
# still takes short steps, and does not leap to where it saturates.
BEND, ROUNDING = 0.25, 1e-3
# Tries at a step's length. Enough for a parameter that is 10^12 from its scale.
MOST_TRIES = 12
# Differences show a cancellation only so finely, so an axis grows by at most this and is then measured again. Past
# the second number of such turns, a model in single precision shows only rounding.
MOST_STRETCH, MOST_TURNS = 20, 3
# An axis that moves the outputs by less than this is saturated, and its slopes say nothing of what lies further on.
SATURATED = 0.02

Move = Callable[[Floats], Floats]


class Frame(NamedTuple):
    origin: Floats
    axes: Floats  # unit steps, in columns, which move the outputs at right angles
    nudges: Floats  # the step in each parameter alone that just moves them
    resolved: bool  # whether every axis moves them

    def length(self, step: Floats) -> float:
        return float(np.linalg.norm(np.linalg.lstsq(self.axes, step, rcond=0)[0]))


def _nudge(move: Move, step: Floats) -> float:
    """The multiple of `step` that moves the outputs by about NUDGE, one way or the other; or 1 if none does."""
    size, short, long = 1.0, 0.0, math.inf
    for _ in range(MOST_TRIES):
        length = max(float(np.linalg.norm(move(sign * size * step))) for sign in (1, -1))
        if NUDGE / 3 < length < 2 * NUDGE:
            return size
        short, long = (size, long) if length < NUDGE else (short, size)
        size *= float(np.clip(NUDGE / (length or 1e-30), 1e-3, 30))
        size = size if short < size < long else math.sqrt(short * long)
    return long if long < math.inf else 1.0


def _straight(move: Move, axis: Floats, smooth: bool) -> float:
    """The share of an axis along which the outputs are about linear."""
    for turn in range(MOST_TRIES):
        step = STRAIGHT * axis / 3**turn
        ahead, behind = move(step), move(-step)
        # A threshold is as far from linear at any length, so it is held to what a whole axis may bend.
        first = min(float(np.linalg.norm(ahead - behind)), 2 * STRAIGHT) if smooth else 2 * STRAIGHT
        if np.linalg.norm(ahead + behind) < BEND * first + ROUNDING:
            break
    return 3.0**-turn


def frame(critic: KeptCritic, origin: Floats, guesses: Floats) -> Frame:
    """`guesses` are at its `nudges`."""
    base = critic.outputs(torch.tensor(origin))
    seen = torch.tensor(critic.few.values[critic.name])[:, None] / critic.column.spread
    unit = max(float((base - seen).nan_to_num(1, 1, 1).square().mean().sqrt()), LEAST_UNIT)

    def move(step: Floats) -> Floats:
        """Scaled so that its length is a root mean square."""
        found = ((critic.outputs(torch.tensor(origin + step)) - base) / unit).nan_to_num(1.0).clamp(-1e3, 1e3)
        return found.numpy().ravel() / base.numel() ** 0.5

    nudges = guesses * [_nudge(move, step) for step in np.diag(guesses)]
    axes = np.diag(nudges / NUDGE)
    axes *= [_straight(move, axis, critic.differentiable) for axis in axes.T]
    for _ in range(MOST_TURNS):
        slopes = np.array([move(NUDGE * axis) - move(-NUDGE * axis) for axis in axes.T]) / (2 * NUDGE)
        spreads, turns = np.linalg.eigh(slopes @ slopes.T)
        axes, flat = axes @ turns / np.sqrt(spreads.clip(min=MOST_STRETCH**-2)), spreads < MOST_STRETCH**-2
        shares = np.array([_straight(move, axis, critic.differentiable) for axis in axes.T])
        axes *= shares
        if not (flat & (shares == 1)).any():
            break
    lengths = np.sqrt((spreads * MOST_STRETCH**2).clip(0, 1)) * shares
    return Frame(origin, axes, nudges, bool(lengths.min() > SATURATED) and not (flat & (shares == 1)).any())
