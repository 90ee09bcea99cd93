"""The sampling of an answer that is made of other answers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from operator import add

import numpy as np

from pyrobound.data import Floats, Ints
from pyrobound.inference.errors import InfluenceFunction
from pyrobound.inference.noise import OUTWARD, Draws, EndByEnd, Noise, Sampling

# A rival can be the tighter bound if its lowest draws, this share of them, pass the highest of the best.
NEAR = 0.005
# A rival whose estimate is this many times further out than those highest draws is not even drawn.
FAR = 3.0


@dataclass(frozen=True, eq=False)
class Tightest(EndByEnd):
    """Several bounds that all hold. Each is given with its estimate."""

    near_binding: Sequence[tuple[Sequence[float], Sampling]]

    def __call__(self, noise: Noise) -> Draws:
        found = [self._end(noise, side, lambda each, side: noise(each)[side]) for side in range(2)]
        return np.array(found) if noise.cautious else np.sort(found, axis=0)

    def end(self, noise: Noise, side: int) -> Floats:
        return self._end(noise, side, noise.end)

    def _end(self, noise: Noise, side: int, draw: Callable[[Sampling, int], Floats]) -> Floats:
        sign = OUTWARD[side, 0]
        (best, first), *rest = sorted(((sign * ends[side], at) for ends, at in self.near_binding), key=lambda at: at[0])
        draws = [sign * draw(first, side)]
        reach = _quantile(draws[0], 1 - NEAR) - best if np.isfinite(best) else 0.0
        draws += [sign * draw(each, side) for end, each in rest if end < best + FAR * reach]
        return sign * tightest_end(draws, noise)


def tightest_end(near_binding: Sequence[Floats], noise: Noise) -> Floats:
    """The least of several upper bounds.

    The least of noisy estimates is too low. So cautious draws take each near rival at one common rank, which is high
    enough for all of them at once (Chernozhukov, Lee and Rosen, 2013).
    """
    if not noise.cautious or len(near_binding) == 1:
        return np.min(near_binding, axis=0)
    ceiling = min(_quantile(each, 1 - NEAR) for each in near_binding)
    near = [each for each in near_binding if _quantile(each, NEAR) <= ceiling]
    if len(near) == 1:
        return near[0]
    sorts, ranks = zip(*map(_ranked, near), strict=True)
    return np.min(sorts, axis=0)[np.max(ranks, axis=0)]


def _ranked(draws: Floats) -> tuple[Floats, Ints]:
    """The draws in order, and each one's place there. Ties have the first of their places."""
    order, rank = np.argsort(draws), np.empty(len(draws), int)
    ordered = draws[order]
    rank[order] = np.maximum.accumulate(np.arange(len(draws)) * np.append(True, ordered[1:] != ordered[:-1]))
    return ordered, rank


def _quantile(draws: Floats, share: float) -> float:
    return float(np.quantile(draws, share, method="higher"))


@dataclass(frozen=True, eq=False)
class Widest:
    """Several bounds, of which one holds."""

    choices: Sequence[Sampling]

    def __call__(self, noise: Noise) -> Draws:
        return OUTWARD * np.max([OUTWARD * noise(each) for each in self.choices], axis=0)


@dataclass(frozen=True, eq=False)
class Sides:
    """The lower end of one answer, and the upper end of another."""

    lower: Sampling
    upper: Sampling

    def __call__(self, noise: Noise) -> Draws:
        return np.array([noise(self.lower)[0], noise(self.upper)[1]])


@dataclass(frozen=True, eq=False)
class Moved:
    """The draws of an answer whose ends were then moved outward, from `before` to `after`."""

    sampling: Sampling
    before: Sequence[float]
    after: Sequence[float]

    def __call__(self, noise: Noise) -> Draws:
        steps = [0.0 if new == old else abs(new - old) for old, new in zip(self.before, self.after, strict=True)]
        return noise(self.sampling) + OUTWARD * np.array(steps)[:, None]


@dataclass(frozen=True, eq=False)
class Added:
    """Draws of a single mean with a further error at each end. The two are summed row by row, so they can cancel."""

    sampling: Sampling
    errors: Callable[[], Sequence[InfluenceFunction]]

    def __call__(self, noise: Noise) -> Draws:
        return replace(noise, added=list(map(add, noise.added, self.errors())))(self.sampling)


@dataclass(frozen=True, eq=False)
class OneMoreRow:
    """Cautious draws that go at least as far as a further row would, which moves each of the `ends` by its `reach`."""

    sampling: Sampling
    ends: Sequence[float]
    reach: Sequence[float]

    def __call__(self, noise: Noise) -> Draws:
        draws, reach = noise(self.sampling), np.array(self.reach)[:, None]
        if not noise.cautious:
            return draws
        further = np.array(self.ends)[:, None] + OUTWARD * reach * noise.one_more_row
        return np.where((reach > 0) & (OUTWARD * further > OUTWARD * draws), further, draws)


@dataclass(frozen=True, eq=False)
class Within:
    """Draws that cannot pass limits that hold whatever the data."""

    sampling: Sampling
    limits: tuple[float, float]

    def __call__(self, noise: Noise) -> Draws:
        return noise(self.sampling).clip(*self.limits)
