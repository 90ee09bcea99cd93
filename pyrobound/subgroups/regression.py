"""The bounds given covariates V, as a regression of the scores on them (Oprescu and others, 2023).

    end(v) = (1 - p(v)) E[score | V = v, overlap] + p(v) E[score | V = v, no overlap]

where p(v) is the share of the rows at v that lack overlap. Their scores span the outcome's range, so one smooth curve
through all the rows would be too narrow beside them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from pyrobound.data import Data, Floats, Values
from pyrobound.inference.noise import OUTWARD
from pyrobound.nuisance.folds import CrossFitting
from pyrobound.nuisance.stack import Stack
from pyrobound.solution import ConditionalScores
from pyrobound.subgroups.additive import fit_additive
from pyrobound.subgroups.series import Arm, SeriesRegression, rows_in

# Splines take this many covariates, and give bands. More go to learners.
MOST_BANDED = 2
# Where the covariates decide overlap, a unit lacks it unless the learners put the chance of that below this.
DOUBT = 0.1
# Learners seldom give a chance of exactly zero. One below this does not make an end infinite.
NEGLIGIBLE = 0.005


class StackedRegression:
    """The mix of an additive process and the stack of learners whose held-out predictions err least."""

    def __init__(self, data: Data, target: Floats, names: Sequence[str], settings: CrossFitting) -> None:
        self._smooth, self._stack = fit_additive(data, target, names), Stack(data, target, names, settings)
        gap = self._stack.held_out() - self._smooth.held_out
        weight = data.weight * self._smooth.precision
        gains = weight * gap * (target - self._smooth.held_out)
        # The stack's share is noisy, and a share that it has not earned only adds noise. So a standard error comes off.
        error = np.sqrt(gains**2 @ (1 / np.maximum(data.weight * data.size, 1)))
        self._share = float(np.clip((gains.sum() - error) / (weight @ gap**2 or 1), 0, 1))

    def __call__(self, values: Values, n: int) -> Floats:
        return (1 - self._share) * self._smooth(values, n) + self._share * self._stack(values, n)


class Learnt:
    """The middle and the half width are fitted apart, since the second is often far simpler."""

    def __init__(
        self, data: Data, names: Sequence[str], scores: Floats, arms: Sequence[Arm], settings: CrossFitting
    ) -> None:
        self._name, labelled = names[0], [name for name in names if not data.columns[name].ordered]
        self._seen = [(name, np.unique(data.values[name][rows])) for rows in rows_in(data, arms) for name in labelled]
        self._fits = [
            StackedRegression(data, each, names, settings) for each in (scores.mean(0), np.diff(scores, axis=0)[0] / 2)
        ]

    def __call__(self, values: Values, level: float | None = None, simultaneous: bool = False) -> Floats:
        middle, reach = (fit(values, len(values[self._name])) for fit in self._fits)
        # No other label can stand in for one that an arm lacks.
        seen = np.all([np.isin(values[name], labels) for name, labels in self._seen], axis=0)
        return np.where(seen, middle + OUTWARD * np.maximum(reach, 0), np.nan)


class ScoreRegression:
    """Gives NaN where the data say nothing."""

    def __init__(
        self, scores: ConditionalScores, names: Sequence[str], arms: Sequence[Arm], settings: CrossFitting
    ) -> None:
        data, values, self._names, self._settings = scores.data, scores.values, names, settings
        recorded = data.recorded(names)
        self._doubt = DOUBT if scores.given <= {*names} else 1 - DOUBT
        # An end that is infinite in any row with overlap may be so in any group of rows.
        self._endless = ~np.isfinite(values[:, recorded & ~scores.lacking]).all(1, keepdims=True)
        self._overlapping = self._fit(data, values, recorded & ~scores.lacking, self.banded, arms)
        self._lacking = self._fit(data, values, recorded & scores.lacking, False)
        self._lacking_band = self._fit(data, values, recorded & scores.lacking & self.banded, True)
        self._endless_lacking = ~np.isfinite(values[:, recorded & scores.lacking]).all(1, keepdims=True)
        self.unrecorded = float(data.weight @ ~recorded)
        # Which of the rows that lack a covariate fall at a value is unknown, so they may be the furthest out.
        furthest = 0 if recorded.all() else (OUTWARD * values[:, ~recorded]).max(1, keepdims=True)
        self._unrecorded_total = self.unrecorded * OUTWARD * furthest
        if scores.lacking[recorded].any():
            whole, marks = data.where(recorded), 1.0 * scores.lacking[recorded]
            self._share: Stack | None = Stack(whole, marks, names, settings)
            self._share_band = SeriesRegression(whole, names, np.array([marks, marks])) if self.banded else None
        else:
            self._share = self._share_band = None

    @property
    def banded(self) -> bool:
        return len(self._names) <= MOST_BANDED

    def _fit(
        self, data: Data, values: Floats, rows: NDArray[np.bool_], banded: bool, arms: Sequence[Arm] = ()
    ) -> Callable[..., Floats]:
        if not rows.any():
            return _unknown
        part, finite = data if rows.all() else data.where(rows), np.nan_to_num(values[:, rows], posinf=0, neginf=0)
        if banded:
            return SeriesRegression(part, self._names, finite, arms)
        return Learnt(part, self._names, finite, arms, self._settings)

    def __call__(self, values: Values, level: float | None = None, simultaneous: bool = False) -> Floats:
        found = np.where(self._endless, np.nan, self._overlapping(values, level, simultaneous))
        if self._share:
            share = self._share(values, found.shape[1])
            widest = np.where(self._endless_lacking, np.nan, self._lacking(values))
            if self._share_band and level is not None:
                # Where such rows are rare, their band would only extrapolate, and the share's noise counts for more.
                band = OUTWARD * np.maximum(OUTWARD * widest, OUTWARD * self._lacking_band(values, level, simultaneous))
                widest = np.where(share >= DOUBT, band, widest)
                # The covariates decide overlap, so its lack is no rare outcome that a few rows could miss by chance.
                noise = self._share_band(values, level, simultaneous, more_rows=0)[1] - self._share_band(values)[1]
                share = share + np.nan_to_num(noise, nan=1)
            share = np.where(share >= self._doubt, 1, share)
            mixed = found + share * OUTWARD * np.maximum(OUTWARD * (widest - found), 0)
            found = np.where(share == 1, widest, np.where(np.isnan(widest) & (share < NEGLIGIBLE), found, mixed))
        return (1 - self.unrecorded) * found + self._unrecorded_total


def _unknown(values: Values, *options: object) -> Floats:
    return np.full((2, len(next(iter(values.values())))), np.nan)
