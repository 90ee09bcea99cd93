"""Least squares on natural cubic splines in one or two covariates, with bands (Semenova and Chernozhukov, 2021).

With terms b(v) and scores s, the estimate at v is b(v)' G⁻¹ E[b(V) s], where G = E[b(V) b(V)']. The number of terms
is the one that predicts best. That one's bias can be as large as its noise, so a band also spans that of a larger one.
No spline follows a jump. So where a step predicts better, a band also spans a fit with that step, wherever it may be.
"""

from __future__ import annotations

import copy
import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray
from scipy import interpolate, special

from pyrobound.data import Column, Data, Floats, Values, quantiles, stream
from pyrobound.inference.noise import OUTWARD
from pyrobound.subgroups.jumps import Jump, likeliest_jump

# The numbers of terms that are tried for an ordered covariate: alone, and beside another.
SIZES, PAIRED_SIZES = (1, 2, 3, 4, 5, 7, 9, 12, 16, 22), (1, 2, 3, 5, 8, 12)
# The larger fit is this many sizes up. One more term can be blind: a line to a U, and a single bend to an S.
# Sizes multiply, so with two covariates it is one size up once each has the terms at this place among its sizes.
STEPS, PAIRED_ENOUGH = 2, 3
# A term needs this many independent rows, and all the rows' terms are at most this many numbers.
ROWS_PER_TERM, MOST_NUMBERS = 20, 2**26
# The outer knots are at this quantile and its mirror. Beyond them a spline is straight.
TAIL = 0.01
# A fit that is worth less than this many rows at a point only extrapolates there.
FEWEST_ROWS = 0.5
# A few rows can lack a rare outcome by chance, so a band allows for this many more (Agresti and Coull, 1998).
MORE_ROWS = 4
# With more combinations of labels than this, a band's matrices take minutes.
MOST_TERMS = 1000
# Far below the weight of one row, so that it matters only for terms that no row has.
RIDGE = 1e-12
# A jump must gain this many times its noise. One that is not there costs only width, so this is low.
JUMP_PRICE = 8.0
# Each further jump takes as long to seek as the spline did.
MOST_JUMPS = 4
# Draws of the largest error over a band.
DRAWS = 10_000

Arm = tuple[str, float]  # a treatment or an instrument, and one of its levels


def rows_in(data: Data, arms: Sequence[Arm]) -> list[NDArray[np.bool_]]:
    return [rows for name, level in arms if (rows := data.values[name] == level).any()]


class Basis:
    """One covariate's terms: an indicator for each level, or a spline with `size` knots at quantiles."""

    def __init__(self, data: Data, column: Column, size: int) -> None:
        self.column, self.by_level = column, column.discrete and (not column.ordered or size >= len(column.levels))
        self.knots = np.unique(quantiles(data.values[column.name], data.weight, np.linspace(TAIL, 1 - TAIL, size)))
        if len(self.knots) == 1 < size:
            self.knots = np.unique([column.low, column.high])
        self.size = len(column.levels) if self.by_level else len(self.knots)
        self.jumps: Sequence[Jump] = ()

    def with_jumps(self, jumps: Sequence[Jump]) -> Basis:
        """With a further term for each of these that is in its covariate."""
        found = copy.copy(self)
        found.jumps = [each for each in jumps if each.name == self.column.name]
        return found

    def inside(self, values: Floats) -> Floats:
        """The nearest values between the outer knots."""
        return values if self.by_level else values.clip(self.knots[0], self.knots[-1])

    def __call__(self, values: Floats, side: int = 0) -> Floats:
        """A `side` of -1 or 1 puts each jump as low or as high as it may be."""
        return np.column_stack([self._smooth(values), *(values > each.places[1 + side] for each in self.jumps)])

    def _smooth(self, values: Floats) -> Floats:
        if self.by_level:
            return 1.0 * (self.column.index(values)[:, None] == np.arange(self.size))
        if self.size == 1:
            return np.ones((len(values), 1))
        spline = interpolate.CubicSpline(self.knots, np.eye(self.size), bc_type="natural")
        inside = self.inside(values)
        return spline(inside) + spline(inside, 1) * (values - inside)[:, None]


def _gram(terms: Floats, weight: Floats) -> Floats:
    return (terms.T * weight) @ terms + RIDGE * np.eye(terms.shape[1])


def _repeats(data: Data) -> Floats:
    """How many equal rows each distinct row stands for. A survey weight makes a row count for more, and no surer."""
    return data.units.repeats[data.origin] if data.units.members is None else np.maximum(data.weight * data.rows, 1)


class LeastSquares:
    """The regressions of a lower and an upper score on the products of some bases."""

    def __init__(self, data: Data, bases: Sequence[Basis], scores: Floats, arms: Sequence[Arm]) -> None:
        self.data, self.bases, self._arms = data, bases, rows_in(data, arms)
        terms = self.terms(data.values)
        self.inverse = np.linalg.inv(_gram(terms, data.weight))
        pulls = terms @ self.inverse * data.weight[:, None]
        self.coefficients = scores @ pulls
        self._residuals = residuals = scores - self.coefficients @ terms.T
        # Each residual is the one that its row would have had if it had been left out.
        leverage = (pulls * terms).sum(1) / _repeats(data)
        units, inflated = data.units, residuals / (1 - leverage.clip(max=0.9))
        totals = [
            units.totals(np.bincount(data.origin, pull * each, units.length)) for each in inflated for pull in pulls.T
        ]
        noise = np.array(totals) / np.sqrt(units.repeats)
        self.covariance = (noise @ noise.T).reshape(2, len(self.inverse), 2, -1)
        # Takeuchi's criterion: the squared error in the sample, plus twice the variance of the fitted values.
        fitted = np.einsum("eiej,ij->e", self.covariance, (terms.T * data.weight) @ terms)
        self.risks = residuals**2 @ data.weight + 2 * fitted

    def terms(self, values: Values, side: int = 0) -> Floats:
        first, *rest = (basis(values[basis.column.name], side) for basis in self.bases)
        for other in rest:
            first = (first[:, :, None] * other[:, None]).reshape(len(first), -1)
        return first

    def jumps(self) -> Iterator[tuple[int, Jump]]:
        """For each end, the likeliest further jump in each covariate that has a spline."""
        terms, names = self.terms(self.data.values), [each.column.name for each in self.bases if not each.by_level]
        for name, (end, residuals) in itertools.product(names, enumerate(self._residuals)):
            if jump := likeliest_jump(self.data, name, terms, self.inverse, residuals):
                yield end, jump

    @functools.cached_property
    def _sandwiches(self) -> list[Floats]:
        """The coefficients' covariance if each row had a variance of one: for all the rows, and then each arm's."""
        data, terms, found = self.data, self.terms(self.data.values), []
        for weight in (data.weight * rows for rows in (True, *self._arms)):
            inverse = np.linalg.inv(_gram(terms, weight))
            found.append(inverse @ _gram(terms, weight**2 * data.rows / _repeats(data)) @ inverse)
        return found

    def rows_near(self, terms: Floats) -> Floats:
        """The number of rows whose plain mean would be as precise as the fit: of all, and then in each arm."""
        return self.data.rows / np.abs([((terms @ each) * terms).sum(1) for each in self._sandwiches])

    @functools.cached_property
    def _large_residual(self) -> Floats:
        """By end: the mean size, weighted by its square, without the weight that the row has for its arm."""
        sizes, (everyone, *by_arm) = np.abs(self._residuals), self.rows_near(self.terms(self.data.values))
        for rows, near in zip(self._arms, by_arm, strict=True):
            sizes = sizes * np.where(rows, near / everyone, 1)
        return (sizes**3 @ self.data.weight / (sizes**2 @ self.data.weight + 1e-300))[:, None]

    def band(self, terms: Floats, level: float, simultaneous: bool, more_rows: int) -> Floats:
        variance = np.array([((terms @ self.covariance[end, :, end]) * terms).sum(1) for end in range(2)]).clip(0)
        tail = self._joint_tail(terms, variance, level) if simultaneous else (1 - level) / 2
        near = self.rows_near(terms)
        error = np.sqrt(variance + more_rows * (self._large_residual / near.min(0)) ** 2)
        freedom = np.maximum(np.minimum(near.min(0), near[0] / self.data.units.rows_per_unit) - 1, 1)
        return self.coefficients @ terms.T - OUTWARD * special.stdtrit(freedom, tail) * error

    def _joint_tail(self, terms: Floats, variance: Floats, level: float) -> float:
        """The chance of passing one limit at which all hold together (Montiel Olea and Plagborg-Møller, 2019)."""
        size = len(self.inverse)
        rng, covariance = stream(0, "bands"), self.covariance.reshape(2 * size, -1)
        draws = rng.multivariate_normal(np.zeros(2 * size), covariance, DRAWS, "ignore", method="eigh")
        largest = np.zeros(DRAWS)
        for end, errors in enumerate(np.sqrt(variance) + 1e-300):
            for block in np.array_split(terms / errors[:, None], len(terms) // 256 + 1):
                outward = OUTWARD[end] * draws[:, end * size : (end + 1) * size] @ block.T
                largest = np.maximum(largest, outward.max(1, initial=0))
        return min(float(special.ndtr(-np.quantile(largest, level))), (1 - level) / 2)


class SeriesRegression:
    """Gives NaN where it would only extrapolate, in any of the `arms`."""

    def __init__(self, data: Data, names: Sequence[str], scores: Floats, arms: Sequence[Arm] = ()) -> None:
        sizes = SIZES if len(names) == 1 else PAIRED_SIZES
        ladders = [
            [*{(at := Basis(data, data.columns[name], size)).size: at for size in sizes}.values()] for name in names
        ]
        if (fewest := math.prod(each[0].size for each in ladders)) > MOST_TERMS:
            raise ValueError(
                f"The labels of {' and '.join(names)} make {fewest:,} subgroups, and the limit is {MOST_TERMS:,}. "
                "Merge some labels, or name fewer covariates."
            )
        room = min(data.size / ROWS_PER_TERM, MOST_NUMBERS / len(data))

        def affordable(steps: Sequence[int]) -> bool:
            return (
                not any(steps) or math.prod(each[step].size for each, step in zip(ladders, steps, strict=True)) <= room
            )

        self._data, self._scores, self._arms, self._ladders = data, scores, arms, ladders
        tried = filter(affordable, itertools.product(*(range(len(each)) for each in ladders)))
        risks = {steps: self._fit(steps).risks for steps in tried}
        self._chosen = chosen = np.max([min(risks, key=lambda steps: risks[steps][end]) for end in range(2)], axis=0)
        larger = chosen + STEPS if len(names) == 1 else np.clip(PAIRED_ENOUGH, chosen + 1, chosen + STEPS)
        self._best, self._larger = self._fit(chosen), self._fit(larger)

    def _fit(self, steps: Iterable[int], jumps: Sequence[Jump] = ()) -> LeastSquares:
        bases = [each[min(step, len(each) - 1)] for each, step in zip(self._ladders, steps, strict=True)]
        return LeastSquares(self._data, [each.with_jumps(jumps) for each in bases], self._scores, self._arms)

    @functools.cached_property
    def _jumping(self) -> LeastSquares | None:
        """The fit with all the jumps that pay their price, if any does."""
        found, sizes = list[Jump](), None
        while len(found) < MOST_JUMPS and (further := self._further_jump(found)):
            sizes = further[0]
            found.append(further[1])
        return None if sizes is None else self._fit(sizes, found)

    def _further_jump(self, found: Sequence[Jump]) -> tuple[Sequence[int], Jump] | None:
        """A spline grows to follow a jump, so each smaller one is tried with it."""
        least, tried = np.full(2, np.inf), []
        for steps in itertools.product(*map(range, self._chosen + 1)):
            least = np.minimum(least, (fit := self._fit(steps, found)).risks)
            tried += [(fit.risks[end] - at.gain + JUMP_PRICE * at.noise, end, steps, at) for end, at in fit.jumps()]
        better = [each for each in tried if each[0] < least[each[1]]]
        return min(better, key=lambda each: each[0] - least[each[1]])[2:] if better else None

    def __call__(
        self, values: Values, level: float | None = None, simultaneous: bool = False, more_rows: int = MORE_ROWS
    ) -> Floats:
        terms = self._best.terms(values)
        found = self._best.coefficients @ terms.T
        if level is not None:
            # Too few rows lie beyond the outer knots to tell whether the curve goes on straight or levels off.
            held = {each.column.name: each.inside(values[each.column.name]) for each in self._larger.bases}
            fits = ((self._best, values), (self._larger, values), (self._larger, held))
            bands = [fit.band(fit.terms(at), level, simultaneous, more_rows) for fit, at in fits]
            if fit := self._jumping:
                band = fit.band(own := fit.terms(values), level, simultaneous, more_rows)
                bands += [band + fit.coefficients @ (fit.terms(values, side) - own).T for side in (-1, 1)]
            found = OUTWARD * np.max(OUTWARD * bands, axis=0)
        return np.where(self._best.rows_near(terms).min(0) < FEWEST_ROWS, np.nan, found)
