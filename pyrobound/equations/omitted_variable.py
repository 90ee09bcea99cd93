"""The slopes of a linear equation that an omitted variable of limited strength allows (Cinelli and Hazlett, 2020).

With the covariates taken out, let z be the instrument, which may be the treatment x itself, and e(b) the residual of
y - b x on z. A hidden cause with partial R² of at most r with z, and s with y - b x, allows the slope b if

    |Cov(z, y - b x)|  <=  k sd(z) sd(e(b)),    k = sqrt(s r / (1 - r)).

That is a quadratic in b. Confidence limits invert the test of this inequality, so they hold for weak instruments too.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import special

from pyrobound.data import Floats
from pyrobound.equations.linear import LinearEquation
from pyrobound.equations.reduced_form import ReducedForm
from pyrobound.equations.slope_errors import SlopeErrors
from pyrobound.inference.errors import RATIO_SCORES
from pyrobound.inference.leverage import pooled_share

# The test is made at these distances from an end, in standard errors. They are finest near it, and reach all but
# infinitely far.
DISTANCES = np.tan(np.linspace(0, math.pi / 2, 1001)[:-1]) * 4
# A floor that keeps a variance of zero out of denominators.
TINY = 1e-100


def bias_factor(treatment: float, outcome: float) -> float:
    """k.

    >>> round(bias_factor(0.2, 0.04), 3)
    0.1
    """
    return math.sqrt(outcome * treatment / (1 - treatment))


@dataclass(frozen=True, eq=False)
class OmittedVariable:
    """`fit` has just enough instruments. A change is in `contrast` times its slopes, in the outcome's spreads."""

    fit: LinearEquation
    contrast: Floats
    factor: float

    @property
    def form(self) -> ReducedForm:
        return self.fit.sampling.form

    @cached_property
    def _mix(self) -> Floats:
        """The mix of the instruments that is z. Its length is one over the first stage."""
        return self.form.probes @ self.contrast

    @property
    def _direction(self) -> Floats:
        """The slopes' move for a change of one."""
        return self.form.probes.T @ self._mix / (self._mix @ self._mix)

    @cached_property
    def _residuals(self) -> Floats:
        """After a change t, e is these two columns times (1, -t)."""
        return np.column_stack([self.form.variables[:, 0], self.form.residuals[:, 1:] @ self._direction])

    @cached_property
    def instrument(self) -> Floats:
        """z, with a length of one."""
        return self.form.instruments @ self._mix / np.linalg.norm(self._mix)

    @cached_property
    def changes(self) -> tuple[float, float]:
        """The least and the most. They are infinite if the hidden cause could account for the whole first stage."""
        (constant, cross), (_, square) = self.factor**2 * self._residuals.T @ self._residuals
        if (lead := 1 / (self._mix @ self._mix) - square) <= 0:
            return -math.inf, math.inf
        root = math.sqrt(cross**2 + lead * constant)
        return float((-cross - root) / lead), float((root - cross) / lead)

    def least_factor(self, change: float) -> float:
        """The least k that allows this change, or that allows every change by taking the first stage away."""
        sizes = np.linalg.norm([self._residuals @ [1, -change], change * self._residuals[:, 1]], axis=1)
        return float(abs(change) / np.linalg.norm(self._mix) / max(*sizes, TINY))

    def equation(self, change: float) -> LinearEquation:
        """The equation at a change within those, with the sampling error of the nearer end."""
        ((column, slopes),), errors = self.fit.slopes, self.fit.sampling
        if not self.form.exact:
            errors = EndErrors(errors.data, errors.outcome, self.form, errors.count, self, int(change > 0))
        moved = slopes + errors.outcome.spread * change * self._direction
        return replace(self.fit, slopes=[(column, moved)], sampling=errors)

    @cached_property
    def limits(self) -> list[Floats]:
        """For each end, its confidence limits less the end itself, at `RATIO_SCORES`."""
        return [np.array([self._limits(side, way) for way in (-1, 1)]) for side in range(2)]

    def _limits(self, side: int, way: int) -> Floats:
        end, sign, repeats = np.array([self.changes[side]]), 2 * side - 1, self.form.sandwich.repeats
        error = self._test(end, sign)[1].item()
        steps = way * error * np.linalg.norm(self._mix) * DISTANCES
        statistic = way * np.divide(*self._test(end + steps, sign))
        parts = self._by_unit @ self._weights(end, sign)[:, 0] / error
        skew = way * repeats @ parts**3
        # Heavy tails leave the error itself noisy, as in `Noise`.
        by_kurtosis = 2 / max(repeats @ parts**4 - skew**2 - 1 / repeats.sum(), TINY)
        critical = special.stdtrit(min(self._freedom, by_kurtosis), special.ndtr(RATIO_SCORES))
        # Squared residuals are skewed, so a small bias comes with a small error. This is Cornish and Fisher's term.
        critical += max(skew, 0) * (2 * RATIO_SCORES**2 + 1) / 6
        return np.interp(critical, np.minimum.accumulate(statistic[::-1])[::-1], steps, right=way * math.inf)

    @cached_property
    def _freedom(self) -> float:
        return max(self.form.sandwich.freedom(self._mix[:, None]).item(), 1.0)

    @cached_property
    def _by_unit(self) -> Floats:
        """Each unit's part in z times each of the two residuals, in the residuals' three products, and in z²."""
        sandwich = self.form.sandwich
        first, second, z = (sandwich.parts @ np.column_stack([self._residuals, self.instrument])).T
        squares = sandwich.summing @ np.column_stack([first**2, first * second, second**2, z**2])
        return np.column_stack([sandwich.scores(self._residuals) @ self._mix / np.linalg.norm(self._mix), squares])

    def _size(self, change: Floats) -> Floats:
        """That of e."""
        return np.sqrt(_quadratic(self._residuals.T @ self._residuals, np.array([change**0, -change])).clip(TINY))

    def _weights(self, change: Floats, sign: int) -> Floats:
        """Those of the six parts in the test's influence function, with a column for each change."""
        size = self._size(change)
        of_bias = sign * self.factor / 2 / size * np.array([change**0, -2 * change, change**2, -(size**2)])
        return np.vstack([change**0, -change, of_bias])

    def _test(self, change: Floats, sign: int) -> tuple[Floats, Floats]:
        """The gap in the inequality on one side, signed to rise with the change, and its standard error."""
        sandwich, length, weights = self.form.sandwich, np.linalg.norm(self._mix), self._weights(change, sign)
        covariance, unit = (self._by_unit.T * sandwich.repeats) @ self._by_unit, self._mix / length
        noise = _quadratic(sandwich.pooled(sandwich.scores(self._residuals)), weights[:2])
        unmeasured = noise * (unit @ sandwich.unmeasured @ unit)
        short = noise * (unit @ sandwich.working @ unit) - _quadratic(covariance[:2, :2], weights[:2]) - unmeasured
        variance = _quadratic(covariance, weights) + unmeasured + pooled_share(np.array(self._freedom)) * short.clip(0)
        return change / length - sign * self.factor * self._size(change), np.sqrt(variance.clip(TINY))


def _quadratic(matrix: Floats, vectors: Floats) -> Floats:
    return (vectors * (matrix @ vectors)).sum(0)


@dataclass(frozen=True, eq=False)
class EndErrors(SlopeErrors):
    """Those of one end of the slopes."""

    omitted: OmittedVariable
    side: int

    def _limits(self, gradient: Floats) -> Floats:
        contrast = self.omitted.contrast
        return np.sort(gradient @ contrast / (contrast @ contrast) * self.omitted.limits[self.side], axis=0)
