"""The reduced form of a linear equation with instruments, and its sampling covariance.

With the controls taken out, regress the outcome y and the p regressors X on k orthonormal instruments Z:

    G = Z' [y X],    Cov(G b, G c) = Omega(b, c),    Sigma(b, c) = trace Omega(b, c) / k.

At the true slopes, b = (1, -slopes) makes the moments G b pure noise, however weak the instruments are. The b that
minimises |G b|^2 / Sigma(b, b) is limited-information maximum likelihood (LIML), here for unequal variances.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import linalg

from pyrobound.data import Column, Floats
from pyrobound.inference.leverage import Membership, Sandwich

# What is left of a standardised variable is rounding below this size.
NOISELESS = 1e-12
# This share of each variable's size is added to its noise, which is nil for a regressor that is its own instrument.
RIDGE = 1e-13


@dataclass(frozen=True, eq=False)
class ReducedForm:
    """Its variables are the residual of two-stage least squares and then the regressors, so b = (1, slopes - null)."""

    slopes: Floats  # by two-stage least squares
    variables: Floats
    instruments: Floats
    controls: Floats
    weight: Floats
    members: Membership
    level_span: float = 0.0  # from the least level of a discrete outcome to the greatest, standardised
    classical: bool = False  # whether rows are taken to be independent and equally noisy
    inflation: float = 1.0  # a factor on every variance

    @classmethod
    def fit(
        cls, variables: Floats, instruments: Floats, controls: Floats, weight: Floats, members: Membership
    ) -> ReducedForm:
        """`variables` are the outcome and then the regressors, standardised.

        Every row is scaled by the root of its weight, and the instruments and controls are together orthonormal.
        """
        variables = variables - controls @ (controls.T @ variables)
        moments = instruments.T @ variables
        slopes = linalg.lstsq(moments[:, 1:], moments[:, 0])[0]
        variables[:, 0] -= variables[:, 1:] @ slopes
        return cls(slopes, variables, instruments, controls, weight, members)

    def for_outcome(self, column: Column) -> ReducedForm:
        """The same form, with the span of its outcome's levels if that is discrete."""
        return replace(self, level_span=(column.high - column.low) / column.spread) if column.discrete else self

    @property
    def count(self) -> int:
        """The number of instruments."""
        return self.instruments.shape[1]

    @property
    def spare(self) -> int:
        """The number of instruments beyond those that the slopes need."""
        return self.count - len(self.slopes)

    @cached_property
    def units(self) -> float:
        """The number of independent rows or clusters."""
        return float(self.members.repeats[np.unique(self.members.unit)].sum())

    @property
    def units_left(self) -> float:
        """The residual degrees of freedom, if the units are rows."""
        return self.units - self.count - self.controls.shape[1]

    @property
    def exact(self) -> bool:
        """Whether the slopes leave no residual."""
        return bool(np.linalg.norm(self.variables[:, 0]) < NOISELESS)

    def unseen(self, gradient: Floats, tail: Floats) -> Floats:
        """The margin of an exact fit. A discrete outcome may leave the line in a share of units too small to show."""
        influence = self.instruments @ (self.probes @ gradient) / np.sqrt(self.weight)
        return -np.log(tail) * np.abs(influence).max() * self.level_span / self.units

    @cached_property
    def coefficients(self) -> Floats:
        """G."""
        return self.instruments.T @ self.variables

    @cached_property
    def probes(self) -> Floats:
        """For each slope, the mix of the moments that is its error."""
        return linalg.pinv(self.coefficients[:, 1:]).T

    @cached_property
    def residuals(self) -> Floats:
        return self.variables - self.instruments @ self.coefficients

    @cached_property
    def noisy(self) -> Floats:
        """Picks from a b its first entry, and those of the regressors that are not their own instruments."""
        kept = np.append(True, np.linalg.norm(self.residuals[:, 1:], axis=0) > NOISELESS)
        return np.eye(len(kept))[:, kept]

    @cached_property
    def sandwich(self) -> Sandwich:
        return Sandwich.of(self.instruments, np.hstack([self.instruments, self.controls]), self.weight, self.members)

    @cached_property
    def scores(self) -> Floats:
        """By unit, noisy variable and instrument."""
        return self.sandwich.scores(self.residuals @ self.noisy) * np.sqrt(self.inflation)

    @cached_property
    def pooled(self) -> Floats:
        """The covariance of the noisy variables, if all units were alike."""
        if not self.classical:
            return self.sandwich.pooled(self.scores)
        residuals = self.residuals @ self.noisy
        return self.inflation * residuals.T @ residuals / max(self.units_left, 1)

    @cached_property
    def covariance(self) -> Floats:
        """Omega, by noisy variable, instrument, noisy variable and instrument."""
        if self.classical:
            return np.einsum("ab,ij->aibj", self.pooled, np.eye(self.count))
        return self.sandwich.covariance(self.scores) + np.einsum("ab,ij->aibj", self.pooled, self.sandwich.unmeasured)

    @cached_property
    def signal(self) -> Floats:
        """G'G."""
        return self.coefficients.T @ self.coefficients

    @cached_property
    def noise(self) -> Floats:
        """Sigma."""
        noise = self.noisy @ np.einsum("aibi->ab", self.covariance) @ self.noisy.T / self.count
        return noise + RIDGE * np.diag(np.square(self.variables).sum(0) / self.units + self.signal.diagonal())

    def roots(self, spans: Floats) -> tuple[Floats, Floats]:
        """Among the b in the span of each matrix: the stationary values of |G b|^2 / Sigma(b, b), and the least's b."""
        signal, both = (spans.mT @ each @ spans for each in (self.signal, self.signal + self.noise))
        # Sigma is all but singular if a regressor is its own instrument, so the sum is inverted in its place.
        whitening = np.linalg.inv(np.linalg.cholesky(both))
        shares, vectors = np.linalg.eigh(whitening @ signal @ whitening.mT)
        return shares.clip(0) / (1 - shares).clip(1e-15), (spans @ whitening.mT @ vectors[..., :1])[..., 0]

    @cached_property
    def liml(self) -> tuple[Floats, Floats]:
        """The `roots` among all b."""
        return self.roots(np.eye(len(self.signal)))
