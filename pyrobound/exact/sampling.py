"""The sampling error of a programme's ends.

Any duals for the rows prove a bound, and that bound is a smooth function of the data. The best duals are not smooth:
where constraints tie, they follow the noise, and narrow the bound. So duals are fitted to redrawn tables, and what
they gain by following that noise is corrected as a bias. This is cross-fitting, averaged over many splits.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from scipy import sparse

from pyrobound.data import Floats, Units, distinct, stream
from pyrobound.exact.linear import SMALL_BLOCK, Constraints, LinearProgramme, Point, columns_near
from pyrobound.exact.polynomial import Fit, Points, System
from pyrobound.exact.replay import Replay
from pyrobound.exact.tables import MOST_ENTRIES, Array, Counted
from pyrobound.inference.errors import InfluenceFunction
from pyrobound.inference.groups import error_within
from pyrobound.inference.noise import Draws, Noise
from pyrobound.solution import ENDS, SIGNS, End, Interval

# Redrawn tables: the most, the fewest, and how many columns they may be solved for in all.
MOST_REDRAWS, FEWEST_REDRAWS, COLUMNS_SOLVED = 24, 4, 40_000
# Limits on the duals, tried in turn. Low duals have less noise, and the last limit is as good as none.
PENALTIES = 0.4 * 1.7 ** np.arange(15)
# A limit will do once it widens the bound by less than this many standard errors.
LOOSE_ERRORS = 0.1
# Giving back just what the duals fitted leaves no bias. But at a tie the estimate is skewed inward, and for two tied
# constraints a 95% limit needs this much.
BIAS_CORRECTION = 1.5
# An empty cell may be empty by chance, so it has the variance of this many rows.
EMPTY_CELL = 0.25
# Rival distributions are sought under this many redrawn gains, each taken so many times as far, and both ways.
RIVAL_DRAWS, RIVAL_REACH = 2, 5.0
# The rows that make a further block's columns a distribution must not give way.
DISTRIBUTION_WEIGHT = 1e4


class Tangent:
    """One group's rows, made linear at an end's distributions. With one block, that is the programme itself."""

    def __init__(self, system: System, fit: Fit, points: Points, sign: float) -> None:
        self.kept = np.concatenate([np.full(len(each.target), not each.implied) for each in fit.constraint_sets])
        first, *others = sorted(fit.blocks, key=lambda name: -system.blocks[name].width)
        own = fit.constraints(first, system.blocks[first], points).among(np.flatnonzero(self.kept))
        self.objective, rows = sign * system.slopes(first, points)[0], len(own.target)
        self.attained = float(self.objective @ points[first].entries)
        spare = own.spare if own.spare is not None else sparse.csr_array((rows, 0))
        target, objectives, moves, distributions = [own.target], [np.zeros(spare.shape[1])], [spare], [spare[:0]]
        for name in others:
            block, point = system.blocks[name], points[name]
            columns = columns_near(block, point)
            slopes, objective = (
                fit.constraints(name, block, points).matrix[self.kept],
                sign * system.slopes(name, points)[0],
            )
            target[0] = target[0] + slopes @ point.entries
            self.attained += float(objective @ point.entries)
            target += [np.ones(columns.totals.shape[0]), np.zeros(columns.links.shape[0])]
            objectives.append(columns.entries.T @ objective)
            moves.append(slopes @ columns.entries)
            distributions.append(sparse.vstack([columns.totals, columns.links]))
        self._target, self._spare_objective, self._rows = np.concatenate(target), np.concatenate(objectives), rows
        if others:
            more = len(self._target) - rows
            own = Constraints(
                sparse.vstack([own.matrix, sparse.csr_array((more, own.matrix.shape[1]))], format="csr"),
                self._target,
                np.append(own.weight, np.full(more, DISTRIBUTION_WEIGHT)),
                sparse.vstack([sparse.hstack(moves), sparse.block_diag(distributions)], format="csr"),
            )
        self.name, self._programme = first, LinearProgramme(system.blocks[first], own, points[first], warm=True)

    def best(self, objective: Floats) -> Point:
        """The largest block's distribution that is best for other gains."""
        self._programme.trade(objective, self._spare_objective, PENALTIES[-1], self._target)
        return self._programme.point

    def solve(self, penalty: float, gaps: Floats) -> tuple[float, float, Floats]:
        """The gain, the misfit and the duals, when new data open these gaps."""
        programme, target, duals = self._programme, self._target.copy(), np.zeros(len(self.kept))
        target[: self._rows] -= gaps[self.kept]
        misfit = programme.trade(self.objective, self._spare_objective, penalty, target)
        duals[self.kept] = programme.duals[: self._rows]
        return float(self.objective @ programme.point.entries + self._spare_objective @ programme.spare), misfit, duals

    def cross_fit(self, redrawn: Floats) -> tuple[Floats, InfluenceFunction]:
        """The mean duals over these gaps; and how much wider their bound is, and noisier, than those show."""
        redrawn, base = redrawn - redrawn[0], self.attained
        for penalty in PENALTIES:
            objective, misfit, duals = self.solve(penalty, redrawn[0])
            if objective - penalty * misfit - base <= LOOSE_ERRORS * np.std(redrawn[1:] @ duals):
                break
            if misfit < 1e-9:
                base = objective
                break
        objectives, misfits, duals = map(
            np.array, zip(*(self.solve(penalty, each) for each in redrawn[1:]), strict=True)
        )
        proven = objectives - penalty * misfits + (duals * redrawn[1:]).sum(1)
        # How each draw's duals, less the mean ones, fare on each draw's noise. The diagonal is what they have fitted.
        fares = (duals - duals.mean(0)) @ (redrawn[1:] - redrawn[1:].mean(0)).T
        count = len(fares)
        others = np.square(fares[~np.eye(count, dtype=bool)]).mean()
        return duals.mean(0), InfluenceFunction(
            shift=proven.mean() - base + BIAS_CORRECTION * fares.trace() / (count - 1), variance=others
        )


@dataclass(frozen=True, eq=False)
class ExactSampling:
    """`scale` is the solver's unit of gain. `gapped` says that some tables have contexts with no data."""

    system: System
    points: dict[End, Points]
    answer: Interval
    scale: float
    gapped: bool
    seed: int

    def __call__(self, noise: Noise) -> Draws:
        linear = noise.around(self.answer, self.errors)
        if noise.cautious or self.system.width > SMALL_BLOCK:
            return linear
        solved = np.sort([self._posterior(end, noise.count) for end in ENDS], axis=1)
        # These draws take the order of the linear ones, which move together with those of other means.
        return np.sort(np.take_along_axis(solved, linear.argsort(1).argsort(1), axis=1), axis=0)

    @functools.cached_property
    def errors(self) -> list[InfluenceFunction]:
        return [self.error(end) for end in ENDS]

    def error(self, end: End) -> InfluenceFunction:
        system, sign = self.system, SIGNS[end] / self.scale
        count = int(np.clip(COLUMNS_SOLVED / max(system.width, 1), FEWEST_REDRAWS, MOST_REDRAWS))
        error, duals, near_binding = InfluenceFunction(), {}, list[InfluenceFunction]()
        for fit, gaps in zip(system.fits.values(), self._redrawn(end, count if system.fits else 0)[1], strict=True):
            tangent = Tangent(system, fit, self.points[end], sign)
            duals[fit], fitted = tangent.cross_fit(gaps)
            error += fitted
            near_binding += self._near_binding(end, tangent)
        return replace(self._at(self.points[end], sign, duals) + error, near_binding=tuple(near_binding)) * (1 / sign)

    def _at(self, points: Points, sign: float, duals: Mapping[Fit, Floats]) -> InfluenceFunction:
        """The error of the objective at these distributions, less these duals for their gaps."""
        tables = dict[Array, torch.Tensor]()

        def table(array: Array) -> torch.Tensor:
            return tables.setdefault(array, torch.tensor(array.values.ravel(), requires_grad=True))

        with torch.enable_grad():
            replay = Replay(self.system, points, table, 1)
            value = sign * replay.query()[0] - sum(replay.gaps(fit)[0] @ torch.tensor(at) for fit, at in duals.items())
            slopes = torch.autograd.grad(value, [*tables.values()], materialize_grads=True) if tables else ()
        parts = [_of_table(array, slope.numpy(), self.gapped) for array, slope in zip(tables, slopes, strict=True)]
        return replace(sum(parts, InfluenceFunction()), unseen=sum(part.unseen for part in parts))

    def _near_binding(self, end: End, tangent: Tangent) -> Iterator[InfluenceFunction]:
        """Where the data also set the gains, other distributions may be the best, and their errors may be far larger.

        An effect that is estimated at zero, times a share that may be zero, would otherwise seem to have none.
        """
        points, sign, name = self.points[end], SIGNS[end] / self.scale, tangent.name
        rng, tried = stream(self.seed, "redrawn gains"), [points[name].entries]
        for _ in range(RIVAL_DRAWS):
            entries = torch.tensor(tried[0], requires_grad=True)
            table = functools.partial(_redrawn_table, rng, 1, {})
            with torch.enable_grad():
                distributions: Any = {**points, name: replace(points[name], entries=entries)}  # type: ignore[arg-type]
                value = sign * Replay(self.system, distributions, table, 1).query()[0]
            change = torch.autograd.grad(value, entries, allow_unused=True)[0] if value.requires_grad else None
            if change is None or np.abs(step := change.numpy() - tangent.objective).max() < 1e-9:
                return
            for point in (tangent.best(tangent.objective + reach * step) for reach in (-RIVAL_REACH, RIVAL_REACH)):
                if all(np.abs(point.entries - each).max() > 1e-6 for each in tried):
                    tried.append(point.entries)
                    short = min(float(tangent.objective @ (point.entries - tried[0])), 0)
                    yield replace(self._at({**points, name: point}, sign, {}), shift=short)

    def _posterior(self, end: End, count: int) -> Floats:
        """Each draw is projected onto the model, as the data were."""
        sign, (values, redrawn) = SIGNS[end] / self.scale, self._redrawn(end, count)
        for fit, gaps in zip(self.system.fits.values(), redrawn, strict=True):
            tangent = Tangent(self.system, fit, self.points[end], sign)
            values = values + np.array([tangent.solve(PENALTIES[-1], each)[0] for each in gaps - gaps[0]]) / sign
        return getattr(self.answer, end) + values[1:] - values[0]

    def _redrawn(self, end: End, count: int) -> tuple[Floats, Sequence[Floats]]:
        """The query and each group's gaps at this end's distributions: for the data, and then each redrawn table."""
        rng, found = stream(self.seed, "redrawn tables"), list[list[torch.Tensor]]()
        for draws in [1, *self._batches(count)]:
            table = functools.partial(_redrawn_table, rng, draws, {}) if found else _own_table
            replay = Replay(self.system, self.points[end], table, draws)
            found.append([replay.query(), *map(replay.gaps, self.system.fits.values())])
        query, *gaps = (torch.cat(parts).numpy() for parts in zip(*found, strict=True))
        return query, gaps

    def _batches(self, count: int) -> Iterator[int]:
        sums = [self.system.query, *(fit.polynomials for fit in self.system.fits.values())]
        distributions = [
            constraint_set.distribution
            for fit in self.system.fits.values()
            for constraint_set in fit.constraint_sets
            if constraint_set.distribution
        ]
        arrays = [*distributions, *(array for each in sums for part in each.parts for array in part.sketch.arrays)]
        most = max(MOST_ENTRIES // max((array.work for array in arrays), default=1), 1)
        return (min(most, count - start) for start in range(0, count, most))


def _own_table(array: Array) -> torch.Tensor:
    return torch.tensor(array.values)


def _redrawn_table(rng: np.random.Generator, draws: int, factors: dict[Units, Floats], array: Array) -> torch.Tensor:
    """A Dirichlet draw. The prior is one row, spread over the cells, so that no empty cell is taken as certain."""
    assert isinstance(array.recipe, Counted)
    data, cells = array.recipe.data, array.values.size
    if data.units not in factors:
        factors[data.units] = data.units.redraw(rng, draws)
    members = sparse.csr_array((data.weight, (array.recipe.cell, data.origin)), shape=(cells, data.units.length))
    prior = 0.5 / cells + rng.gamma(0.5 / cells, size=(draws, cells))
    shares = (members @ factors[data.units].T).T + prior / data.rows
    return torch.tensor(shares / shares.sum(1, keepdims=True))


def _of_table(array: Array, slopes: Floats, gapped: bool) -> InfluenceFunction:
    """From the slope of the objective in each cell's share."""
    assert isinstance(array.recipe, Counted)
    data, shares = array.recipe.data, array.values.ravel()
    row = (slopes - shares @ slopes) / data.rows
    error = (
        InfluenceFunction.of_mean(data, slopes[array.recipe.cell])
        if data.units.members is None
        else _clustered(array, slopes)
    )
    empty = InfluenceFunction(variance=EMPTY_CELL * float(np.square(row[shares == 0]).sum()))
    return replace(error + empty, unseen=max(row.max(), gapped / data.rows, 0.0))


def _clustered(array: Array, slopes: Floats) -> InfluenceFunction:
    """Columns that do not vary within clusters split them into groups, such as arms, which may each hold few."""
    assert isinstance(array.recipe, Counted)
    data, cell, shape = array.recipe.data, array.recipe.cell, array.values.shape
    parts, axes = (
        sparse.coo_array(data.units.membership[:, data.origin]),
        np.indices(shape).reshape(len(shape), len(slopes)),
    )
    clusters = len(np.unique(parts.row))
    fixed = [each for each in axes if len(distinct([parts.row, each[cell][parts.col]], parts.nnz)[0]) == clusters]
    of_cell = distinct(fixed, len(slopes))[1]
    reach, group = np.array([np.ptp(slopes[of_cell == each]) for each in range(of_cell.max() + 1)]), of_cell[cell]
    means = (np.bincount(group, data.weight * slopes[cell]) / np.maximum(np.bincount(group, data.weight), 1e-300))[
        group
    ]
    weight = data.weight * (reach * (reach > 1e-9 * reach.max()))[group]
    return error_within(data, group, weight, data.weight * (slopes[cell] - means)) + InfluenceFunction.of_mean(
        data, means
    )
