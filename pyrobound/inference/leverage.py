"""The covariance of least-squares coefficients, when few rows or clusters may carry them.

With an orthonormal design B and residuals e, the coefficients of its columns Z have the covariance

    sum over units g of s_g s_g',    s_g = Z_g' (I - B_g B_g')^(-1/2) e_g.

This is HC2 for rows and CR2 for clusters (Bell and McCaffrey, 2002). The working model is that of `groups`: units are
equally noisy whatever their weights, so a large cluster is no more precise than a small one.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from pyrobound.data import Data, Floats, Ints
from pyrobound.inference.groups import ALONE

# A variance that comes out under the pooled one is moved towards it, as if this many further units had shown that.
# An arm with no events, or a few clusters that agree by chance, would otherwise pass for precise.
POOLED_UNITS = 8


@dataclass(frozen=True, eq=False)
class Membership:
    """A `share` of each listed `row` lies in a `unit`, which stands for `repeats` equal and independent ones."""

    row: Ints
    share: Floats
    unit: Ints
    repeats: Floats  # by unit

    @classmethod
    def of(cls, data: Data) -> Membership:
        parts = sparse.coo_array(data.units.membership[:, data.origin])
        return cls(row=parts.col, share=parts.data, unit=parts.row, repeats=data.units.repeats)


@dataclass(frozen=True, eq=False)
class Sandwich:
    """A part is one row's share in one repeat of a unit. Z is split by whether the residuals show its noise."""

    parts: sparse.csr_array  # from rows to parts
    summing: sparse.csr_array  # from parts to units
    repeats: Floats  # by unit
    mass: Floats  # by unit, the weight of one repeat
    measured: Floats  # by part and column
    adjusted: Floats  # those, times (I - B_g B_g')^(-1/2)
    unmeasured: Floats  # the working covariance of the rest, where the fit leaves no residual

    @classmethod
    def of(cls, columns: Floats, design: Floats, weight: Floats, members: Membership) -> Sandwich:
        """The rows of `columns` and of the orthonormal `design` are scaled by the root of their `weight`."""
        used, unit, sizes = np.unique(members.unit, return_inverse=True, return_counts=True)
        repeats, order, places = members.repeats[used], np.argsort(unit, kind="stable"), np.arange(len(unit))
        parts = sparse.csr_array(
            (np.sqrt(members.share / repeats[unit]), (places, members.row)), (len(unit), len(weight))
        )
        mass = np.bincount(unit, members.share * weight[members.row]) / repeats
        mass /= mass.max()
        design, columns, starts = parts @ design, parts @ columns, sizes.cumsum() - sizes
        adjusted, alone = np.empty_like(columns), np.empty_like(columns)
        for size in np.unique(sizes):
            blocks = order[starts[sizes == size, None] + np.arange(size)]
            axes, leverage = _axes(design[blocks])
            along, lone = axes.mT @ columns[blocks], leverage > ALONE
            factor = ~lone / np.sqrt(np.where(lone, 1, 1 - leverage))
            adjusted[blocks] = columns[blocks] + axes @ ((factor - 1) * along)
            alone[blocks] = axes @ (lone * along)
        return cls(
            parts=parts,
            summing=sparse.csr_array((np.ones(len(unit)), (unit, places))),
            repeats=repeats,
            mass=mass,
            measured=columns - alone,
            adjusted=adjusted,
            unmeasured=(alone.T * (repeats * mass)[unit]) @ alone,
        )

    @cached_property
    def working(self) -> Floats:
        """The coefficients' covariance under the working model, if the noise is one."""
        return (self.measured.T * ((self.repeats * self.mass) @ self.summing)) @ self.measured + self.unmeasured

    def scores(self, residuals: Floats) -> Floats:
        """The s_g of one repeat, by unit, outcome and column."""
        return np.stack([self.summing @ (self.adjusted * each[:, None]) for each in (self.parts @ residuals).T], axis=1)

    def covariance(self, scores: Floats) -> Floats:
        """By outcome, column, outcome and column."""
        flat = scores.reshape(len(scores), -1)
        return ((flat.T * self.repeats) @ flat).reshape(scores.shape[1:] * 2)

    def pooled(self, scores: Floats) -> Floats:
        """The outcomes' covariance under the working model. Each unit counts by its weight, and not by its leverage."""
        sizes = self.summing @ np.square(self.measured).sum(1)
        shown = sizes > 1e-14 / self.repeats.sum()
        each = np.where(shown, self.repeats / np.where(shown, sizes, 1), 0)
        return np.einsum("u,uai,ubi->ab", each, scores, scores, optimize=True) / (
            (self.repeats * self.mass) @ shown or 1
        )

    def freedom(self, contrasts: Floats) -> Floats:
        """For each column of `contrasts`, Satterthwaite's degrees of freedom under the working model, or just under."""
        shown, raised = (self.summing @ np.square(each @ contrasts) for each in (self.measured, self.adjusted))
        weight = self.repeats * self.mass
        return np.square(weight @ shown) / ((weight * self.mass) @ (shown * raised)).clip(1e-300)


def pooled_share(carrying: Floats) -> Floats:
    """How far to move a low variance towards the pooled one, if it rests on this many units."""
    return POOLED_UNITS / (POOLED_UNITS + carrying)


def _axes(blocks: Floats) -> tuple[Floats, Floats]:
    """The eigenvectors of each unit's block of the hat matrix, and its eigenvalues as a column."""
    if blocks.shape[1] == 1:
        return np.ones((len(blocks), 1, 1)), blocks @ blocks.mT
    axes, sizes, _ = np.linalg.svd(blocks, full_matrices=False)
    return axes, np.square(sizes)[..., None]
