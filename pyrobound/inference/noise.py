"""Joint draws of any number of errors, at a cost that does not multiply the rows by the draws.

Each error's scores are split into what the errors before it explain and what is new. Only the new part needs fresh
random numbers, so the draws have just the covariance of the scores.
"""

from __future__ import annotations

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache

import numpy as np
from scipy import special

from pyrobound.data import Floats, Units, stream
from pyrobound.inference.errors import InfluenceFunction, Ratio

Draws = Floats  # of the lower end and of the upper, one row each
Sampling = Callable[["Noise"], Draws]

OUTWARD = np.array([[-1.0], [1.0]])
# A part of an error below this share of it is rounding.
ROUNDED = 1e-7
# An error's quantiles are worked out at these, and joined by lines.
NORMAL_SCORES = np.linspace(-6, 6, 241)


@lru_cache(maxsize=2)
def _shuffled(count: int, seed: int) -> tuple[Floats, Floats]:
    """Evenly spaced normal and exponential quantiles in a random order. They err less than chance does."""
    shares = (stream(seed, "sampling error").permutation(count) + 0.5) / count
    return special.ndtri(shares), -np.log(shares)


def _interpolated(normal: Floats, knots: Floats) -> Floats:
    """A function with these values at `NORMAL_SCORES`. Those are evenly spaced, which spares `np.interp`'s search."""
    place = ((normal - NORMAL_SCORES[0]) / (NORMAL_SCORES[1] - NORMAL_SCORES[0])).clip(0, len(knots) - 1)
    below = place.astype(int)
    return knots.take(below) + (place - below) * np.diff(knots, append=knots[-1]).take(below)


class EndByEnd(ABC):
    """A sampling that can give cautious draws of one end without those of the other."""

    @abstractmethod
    def end(self, noise: Noise, side: int) -> Floats: ...


@dataclass(eq=False)
class Noise:
    """Plain draws are of the ends' posterior. `cautious` ones lean outward, so that their quantiles cover the ends."""

    count: int
    seed: int
    cautious: bool
    added: Sequence[InfluenceFunction] = (
        InfluenceFunction(),
        InfluenceFunction(),
    )  # to the error of each end that is drawn
    _bases: dict[Units, list[tuple[Floats, int]]] = field(default_factory=dict)
    _turns: Iterator[int] = field(default_factory=itertools.count)
    _drawn: dict[Sampling, Draws] = field(default_factory=dict, init=False)

    def normal(self) -> Floats:
        """Fresh draws. Each further turn of one shuffled list is as good as independent of the others."""
        return np.roll(_shuffled(self.count, self.seed)[0], next(self._turns))

    @cached_property
    def one_more_row(self) -> Floats:
        """The weight of a further row. For a proportion, adding it gives Clopper and Pearson's interval."""
        return np.roll(_shuffled(self.count, self.seed)[1], next(self._turns))

    def __call__(self, sampling: Sampling) -> Draws:
        """A solution's draws. They are the same each time, however many others are built on them."""
        if sampling not in self._drawn:
            self._drawn[sampling] = sampling(self)
        return self._drawn[sampling]

    def end(self, sampling: Sampling, side: int) -> Floats:
        """The draws of one end, for a root search that has no use for the other."""
        alone = self.cautious and isinstance(sampling, EndByEnd) and sampling not in self._drawn
        return sampling.end(self, side) if alone else self(sampling)[side]  # type: ignore[attr-defined]

    def around(self, ends: Sequence[float], errors: Sequence[InfluenceFunction]) -> Draws:
        """Draws of two ends that have these errors."""
        loose = self.normal()
        draws = np.array([self.around_end(side, ends[side], errors[side], loose) for side in range(2)])
        return draws if self.cautious else np.sort(draws, axis=0)

    def around_end(self, side: int, end: float, error: InfluenceFunction, loose: Floats) -> Floats:
        """`loose` has normal draws, for the noise that is tied to no row."""
        sign, error = OUTWARD[side, 0], error + self.added[side]
        if math.isinf(end) or math.isinf(error.variance):
            return np.full(self.count, end if math.isinf(end) else sign * math.inf)
        drawn = self.linear(error) + math.sqrt(error.variance) * loose + (end + sign * error.bias * self.cautious)
        for ratio in error.ratios:
            drawn += self._ratio(ratio, sign)
        if self.cautious and error.unseen:
            drawn += sign * error.unseen * self.one_more_row
        for rival in error.near_binding if self.cautious else ():
            drawn = sign * np.maximum(sign * drawn, sign * (end + self.linear(rival)))
        return drawn

    def linear(self, error: InfluenceFunction) -> Floats:
        """Draws of the part of an error that is a sum over rows."""
        shift, freedom = np.full(self.count, error.shift * self.cautious), error.freedom
        return sum((self._summed(units, scores, freedom) for units, scores in error.scores.items()), shift)

    def _ratio(self, ratio: Ratio, outward: float) -> Floats:
        """Cautious draws have the ratio's limits as their quantiles, and keep its numerator's ties to other errors."""
        if not self.cautious:
            return self.linear(ratio.top) / (1 + self.linear(ratio.bottom))
        if not (size := ratio.top.spread):
            return ratio.limit(self.normal(), outward)
        parts = ((units, units.totals(each) / np.sqrt(units.repeats)) for units, each in ratio.top.scores.items())
        return ratio.limit(np.sum([self._projected(units, each / size) for units, each in parts], axis=0), outward)

    def _summed(self, units: Units, scores: Floats, freedom: float) -> Floats:
        """With the skew that the Bayesian bootstrap would give, and Student's tails where few units carry the sum."""
        totals, repeats = units.totals(scores), units.repeats
        size, count = math.sqrt(totals**2 @ (1 / repeats)), repeats.sum()
        if size == 0 or count < 1.5:
            return np.zeros(self.count)
        each = totals / (repeats * size)
        normal, skew = self._projected(units, each * np.sqrt(repeats)), float(repeats @ (each**2 * each))
        knots = NORMAL_SCORES
        if self.cautious:
            # Satterthwaite's degrees of freedom, for the part of the variance's noise that skew does not account for.
            by_kurtosis = 2 / max(repeats @ np.square(each**2) - skew**2 - 1 / count, 1 / count**2)
            freedom = max(min(freedom, count - 1, by_kurtosis), 1)
            knots = special.stdtrit(freedom, special.ndtr(knots)) * math.sqrt(count / (count - 1))
        # Wilson and Hilferty's cube, multiplied out so that it holds at no skew too.
        bend = skew / 3
        centred = knots - bend
        return _interpolated(normal, size * centred * (1 + bend * centred + (bend * centred) ** 2 / 3))

    def _projected(self, units: Units, direction: Floats) -> Floats:
        """Each axis of the basis has its own turn of the shuffled list."""
        basis, alongs = self._bases.setdefault(units.unweighted or units, []), []
        for axis, _ in basis:
            alongs.append(float(axis @ direction))
            direction = direction - alongs[-1] * axis
        if (left := float(np.linalg.norm(direction))) > ROUNDED:
            basis.append((direction / left, next(self._turns)))
            alongs.append(left)
        # A weighted sum of turns of one list is a circular convolution.
        kernel = np.bincount(np.array([turn for _, turn in basis], int), alongs, 1)
        normal = np.pad(_shuffled(self.count, self.seed)[0], (len(kernel) - 1, 0), "wrap")
        return np.convolve(normal, kernel, "valid")


@dataclass(frozen=True, eq=False)
class Around(EndByEnd):
    """The sampling of an engine that can give each end's error. It works those out once, when first asked."""

    ends: Sequence[float]
    work: Callable[[], Sequence[InfluenceFunction]]

    @cached_property
    def errors(self) -> Sequence[InfluenceFunction]:
        return self.work()

    def __call__(self, noise: Noise) -> Draws:
        return noise.around(self.ends, self.errors)

    def end(self, noise: Noise, side: int) -> Floats:
        return noise.around_end(side, self.ends[side], self.errors[side], noise.normal())
