"""The error that fitted distributions bring to a mean at the end of a chain.

A distribution's error at one point moves the mean by a known slope. Riesz's representer turns those slopes into a
weight for each row's residual. The weighted residuals then give the mean's influence function, and their sum is the
bias that the fit has left (Chernozhukov, Newey and Singh, 2022).
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import linalg, sparse, special

from pyrobound.data import Data, Floats, Ints, Values, quantiles, stream
from pyrobound.fitting.bases import smooth_terms
from pyrobound.fitting.distributions import Learned, TableDistribution
from pyrobound.fitting.kernels import MOST_ROWS, Branches, Kernel, unfold
from pyrobound.fitting.overlap import LEAST_RATIO, Overlap
from pyrobound.fitting.partition import indicators
from pyrobound.inference.errors import InfluenceFunction
from pyrobound.inference.groups import error_within, one_more_row

# Slopes are averaged over this many units, and this many branches. Their noise adds about 1% to a variance.
MOST_UNITS, MOST_BRANCHES = 8192, 100_000
# A continuous distribution errs in how often it falls between these ranks. They are finest in the tails, which move
# means most.
RANKS = np.concatenate([[0], special.ndtr(np.linspace(-2.5, 2.5, 21)), [1]])
# A representer has at most this many terms, and at most one for so many rows.
MOST_TERMS, ROWS_PER_TERM = 240, 12
# A moved number gets this many knots times the fifth root of the rows. That is more than would fit it best, so that
# the bias of smoothing is small beside the noise.
KNOTS = 1.6
# A row that decides more than this share of its own fit keeps its whole residual.
MOST_LEVERAGE = 0.5
# A fit's steps are measured at so many doses, on so many branches, among this share of the rows. That is about as wide
# as the representer's own window.
STEP_DOSES, STEP_BRANCHES, STEP_SHARE = 16, 64, 0.3

Payoff = Callable[[Branches], Floats]


@dataclass(frozen=True, eq=False)
class ForwardRun:
    """A chain and its starts, as `expand` takes them. `weight` has a column for each of some means."""

    kernels: Sequence[Kernel]
    values: Values
    unit: Ints
    weight: Floats
    seed: int
    mean_last: bool = False
    most: int = MOST_ROWS

    def thinned(self) -> ForwardRun:
        """Fewer starts with the same means. Units are drawn evenly by their weight, each with all its starts."""
        mass = np.bincount(self.unit, np.abs(self.weight).sum(1))
        factor = 1.0 * (mass > 0)
        if factor.sum() > MOST_UNITS:
            marks = np.floor(np.cumsum(mass) / mass.sum() * MOST_UNITS + stream(self.seed, "thinning").random())
            factor = np.diff(marks, prepend=0) * mass.sum() / MOST_UNITS / np.maximum(mass, 1e-300)
        weight = self.weight * factor[self.unit, None]
        kept = weight.any(1) if weight.any() else np.arange(len(weight)) == 0
        values = {name: column[kept] for name, column in self.values.items()}
        return replace(
            self, values=values, unit=self.unit[kept], weight=weight[kept], most=min(self.most, MOST_BRANCHES)
        )

    @cached_property
    def stages(self) -> list[Branches]:
        return list(unfold(self.kernels, self.values, self.unit, self.seed, self.mean_last, self.most))

    def __getstate__(self) -> dict[str, object]:
        return {key: value for key, value in vars(self).items() if key != "stages"}  # they are large, and soon redone

    def means(self, payoff: Payoff) -> Floats:
        last = self.stages[-1]
        return (self.weight[last.start] * last.weight[:, None] * payoff(last)).sum(0)

    def errors(self, payoff: Payoff) -> list[InfluenceFunction]:
        """`payoff` gives each branch's value, with a column for each mean or one for all. Starts count as fixed."""
        stages, found = self.stages, [InfluenceFunction()] * self.weight.shape[1]
        last = stages[-1]
        value = np.broadcast_to(payoff(last), (len(last.start), len(found)))
        # Taking away each start's mean changes no slope, and removes much of their noise.
        value = value - _sums(last.start, last.weight, value, len(self.unit))[last.start]
        for kernel, (before, after) in reversed(list(zip(self.kernels, itertools.pairwise(stages), strict=True))):
            assert after.parent is not None
            step = ForwardStep(kernel, before, after, self.weight[after.start] * after.weight[:, None])
            parts = [step.recorded(value)] if isinstance(kernel.recorded, Learned) else []
            if isinstance(kernel.distribution, Learned):
                parts.append(step.mean(payoff) if self.mean_last and after is last else step.whole(value))
            found = [sum(errors, InfluenceFunction()) for errors in zip(found, *parts, strict=True)]
            value = _sums(after.parent, after.weight / before.weight[after.parent], value, len(before.start))
        return found


def _sums(group: Ints, weight: Floats, values: Floats, groups: int) -> Floats:
    return sparse.csr_array((weight, (group, np.arange(len(group)))), shape=(groups, len(group))) @ values


@dataclass(frozen=True, eq=False)
class ForwardStep:
    """One variable's step in a chain. `weight` is each new branch's part in each mean."""

    kernel: Kernel
    before: Branches
    after: Branches
    weight: Floats

    @property
    def given(self) -> Values:
        return self.kernel.given(self.before.values)

    @property
    def drawn(self) -> Floats:
        return self.after.values[self.kernel.variable]

    def mean(self, payoff: Payoff) -> list[InfluenceFunction]:
        """Only the distribution's mean matters."""
        distribution, name = self.kernel.distribution, self.kernel.variable
        assert isinstance(distribution, Learned)
        spread = distribution.column.spread
        slope = payoff(replace(self.after, values={**self.after.values, name: self.drawn + spread})) - payoff(
            self.after
        )
        residuals = distribution.residuals()[:, None]
        found = self._errors(distribution, 0 * self.after.start, slope / spread, residuals, self._reach(distribution))
        steps = self._steps(distribution, self.weight * slope / spread)
        return [each + InfluenceFunction(variance=variance) for each, variance in zip(found, steps, strict=True)]

    def _steps(self, distribution: Learned, amounts: Floats) -> Floats:
        """Trees fit a curve by steps, whose noise at one dose no smooth representer corrects.

        Its variance is read off the fit, as that about a parabola through the nearby doses.
        """
        assert self.after.parent is not None
        data, given, found = distribution.data, self.given, np.zeros(amounts.shape[1])
        if isinstance(distribution, TableDistribution) or self.kernel.overlap is None:
            return found
        every = -(-len(amounts) // STEP_BRANCHES)
        parents = self.after.parent[::every]
        amounts = np.add.reduceat(amounts, np.arange(0, len(amounts), every))
        for name in (each for each in self.kernel.overlap.moved if not data.discrete([each])):
            if np.ptp(given[name]) == 0:
                apart = data.values[name] - given[name][0]
                near = np.abs(apart) <= quantiles(np.abs(apart), data.weight, np.array(STEP_SHARE))
                gaps = np.append(0, quantiles(apart[near], data.weight[near], np.linspace(0, 1, STEP_DOSES)))
                moved = {key: np.tile(values[parents], len(gaps)) for key, values in given.items()}
                moved[name] = moved[name] + gaps.repeat(len(parents))
                curve = distribution.mean(moved, len(moved[name])).reshape(len(gaps), -1) @ amounts
                terms = np.vander(gaps / (np.abs(gaps).max() or 1), 3)
                squares = (curve - terms @ linalg.lstsq(terms, np.nan_to_num(curve))[0]) ** 2
                found += np.maximum(squares[0], squares.sum(0) / (STEP_DOSES - 3))
        return found

    def whole(self, value: Floats) -> list[InfluenceFunction]:
        distribution, seen = self.kernel.distribution, ~np.isnan(self.drawn)
        assert isinstance(distribution, Learned)
        column = distribution.column
        if column.discrete:
            mark = column.index(np.where(seen, self.drawn, column.low))
            probability = distribution.shares(self.given, len(self.before.start))[self.after.parent, mark]
            residuals = (
                np.eye(len(column.levels))[column.index(distribution.data.values[column.name])]
                - distribution.own_shares()
            )
        else:
            assert self.after.probability is not None
            mark, (low, high) = (
                np.searchsorted(RANKS[1:-1], self.after.probability),
                distribution.ranks().clip(1e-9, 1 - 1e-9),
            )
            probability = np.diff(RANKS)[mark]
            below = ((RANKS - low[:, None]) / np.maximum(high - low, 1e-12)[:, None]).clip(0, 1)
            residuals = np.diff(below) - np.diff(RANKS)
        slopes = value * (seen / np.maximum(probability, 1e-300))[:, None]
        return self._errors(distribution, mark, slopes, residuals, 1.0 * column.discrete)

    def recorded(self, value: Floats) -> list[InfluenceFunction]:
        distribution = self.kernel.recorded
        assert isinstance(distribution, Learned)
        probability = distribution.mean(self.given, len(self.before.start))[self.after.parent]
        slopes = value / np.where(np.isnan(self.drawn), probability - 1, probability)[:, None]
        return self._errors(distribution, 0 * self.after.start, slopes, distribution.residuals()[:, None], 1.0)

    def _reach(self, distribution: Learned) -> float:
        return (distribution.column.high - distribution.column.low) * distribution.column.discrete

    def _errors(
        self, distribution: Learned, mark: Ints, slopes: Floats, residuals: Floats, reach: float
    ) -> list[InfluenceFunction]:
        """Each branch has a slope in one figure of the distribution, which `mark` picks among the residuals' columns.

        `reach` is the size of a residual that the rows may by chance not show.
        """
        assert self.after.parent is not None
        data, count, figures, found = distribution.data, len(self.before.start), residuals.shape[1], []
        if isinstance(distribution, TableDistribution):
            cells = distribution.locate(data.values, len(data)), distribution.locate(self.given, count)
            own, asked = (indicators(at, max(map(np.max, cells)) + 1) for at in cells)
            mass = data.weight @ own
            inverse = sparse.diags_array(np.divide(1, mass, out=0 * mass, where=mass > 0))
            noise, group = residuals, cells[0]
        else:
            overlap, group = self.kernel.overlap, np.zeros(len(data), int)
            assert overlap is not None
            own = representer_terms(
                data,
                overlap,
                self.kernel.reads,
                data.values,
                overlap.own_ratio if distribution is self.kernel.distribution else None,
                len(data),
            )
            asked = representer_terms(data, overlap, self.kernel.reads, self.given, None, count)
            inverse = linalg.pinvh((own.T * data.weight) @ own, rtol=1e-9)
            # What these terms explain is corrected, so it is no longer noise. But no row may explain itself.
            leverage = (own @ inverse * own).sum(1) * data.weight / np.maximum(data.weight * data.size, 1)
            fit = own @ (inverse @ ((own.T * data.weight) @ residuals))
            noise = np.where(leverage[:, None] < MOST_LEVERAGE, residuals - fit, residuals)
            noise /= np.sqrt(1 - np.minimum(leverage, MOST_LEVERAGE))[:, None]
        for weight, amounts in zip(self.weight.T, (self.weight * slopes).T, strict=True):
            by_parent = sparse.csr_array((amounts, (self.after.parent, mark)), shape=(count, figures))
            moments = by_parent.T @ asked
            weights = inverse @ (moments.toarray() if sparse.issparse(moments) else moments).T
            representer = own @ weights
            size, scores = np.ptp(representer, axis=1) if figures > 1 else representer[:, 0], representer * noise
            error = error_within(
                data, group, data.weight * size, data.weight * (scores.sum(1) - data.weight @ scores.sum(1))
            )
            shift = float(data.weight @ (representer * residuals).sum(1))
            if isinstance(distribution, TableDistribution):
                unseen, bias = reach * np.abs(size).max() / (1 if figures > 1 else 2) / data.rows, 0.0
            else:
                unseen = one_more_row(data, size, (representer * residuals).sum(1), reach)
                bias = (
                    self._misfit(distribution)
                    * float(np.sqrt(data.weight @ size**2))
                    * (distribution.column.spread if figures == 1 else 0.5)
                )
            # The ratio of densities bounds what a row can do to a payoff with a range of one.
            ratio = own @ (inverse @ (np.bincount(self.after.parent, np.abs(weight), count) @ asked))
            found.append(replace(error, shift=shift, unseen=unseen, bias=bias, leverage=float(np.abs(ratio).max())))
        return found

    def _misfit(self, distribution: Learned) -> float:
        """The bias is a product of two errors. The representer is taken to err no less than the distribution does."""
        assert self.kernel.overlap is not None
        return distribution.misfit * min(
            max(each.misfit for each in (distribution, *self.kernel.overlap.distributions)), 1
        )


def representer_terms(
    data: Data, overlap: Overlap, inputs: Collection[str], given: Values, ratio: Floats | None, n: int
) -> Floats:
    """A line in each moved input, and a curve over its density; the other inputs; and products, as room allows."""
    room = min(MOST_TERMS, data.rows / ROWS_PER_TERM)
    knots = max(2, round(min(KNOTS * data.rows**0.2, room / 2 / max(len(overlap.moved), 1))))
    curves = np.hstack([np.ones((n, 1)), *(smooth_terms(data, name, given, knots) for name in overlap.moved)])
    ratio = 1 / np.maximum(overlap.ratio(given, n) if ratio is None else ratio, LEAST_RATIO)
    lines, others = (
        np.hstack([curves[:, :0], *(data.columns[name].terms(given[name]) for name in names)])
        for names in (overlap.moved, [name for name in inputs if name not in overlap.moved])
    )
    blocks = [curves[:, :1], lines, curves * ratio[:, None]]
    for factor in (curves[:, :1], lines):
        if sum(block.shape[1] for block in blocks) + factor.shape[1] * others.shape[1] <= room:
            blocks.append((factor[:, :, None] * others[:, None, :]).reshape(n, -1))
    return np.hstack(blocks)
