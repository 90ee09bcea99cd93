"""The critic of a kept mechanism: how far its parameters are from fitting, whatever the other equations are.

Sort the mechanism's noise by how high it tends to make the variable. Each row then shows a span of ranks that its
noise must lie in. Ranks are uniform in any group of rows that is picked by causes independent of the noise, so

    P(the rank is surely below r | group) <= r,     P(the rank is surely above r | group) <= 1 - r

(Chesher, 2010). This holds however the noise bears on the parents. If it does not, E[residual | group] = 0 too.
"""

from __future__ import annotations

from functools import cached_property

import numpy as np
import torch

from pyrobound.data import Data, Floats, Ints, stream
from pyrobound.fitting.partition import bins, partition
from pyrobound.model.mechanism import KeptMechanism
from pyrobound.neural.kept_distribution import ATOMS, TIE, KeptDistribution, noise_atoms
from pyrobound.problem import Problem

# The ranks r, as numbers of draws. Each row's differ by up to the last number, so that no one draw decides a gradient.
CUTS, JITTER = ATOMS * np.array([1, 3, 5, 7]) // 8, 10
# The rows that the fit looks at, and the fewer that set its start and its scale.
MOST_ROWS, FEW_ROWS = 10_000, 512
# Groups for each independent cause, and for all of them together. None is smaller than the last number.
BINS, CELLS, FEWEST_ROWS = 4, 8, 20
# With more parameters, the second number grows with them up to this.
MOST_CELLS = 64
# Instruments that move a parent by less than the root of this, in standard errors, do not rule out far regions.
WEAK = 16.0
# Draws of the hidden parents for each row's mean.
MEAN_DRAWS = 4
# A count of rows has the gradient of a step this wide: in standard deviations of the noise, and at least of the column.
BANDWIDTH, LEAST_BANDWIDTH = 0.2, 0.02
# A row counts in full once it is this share of that width past a rank. That only loosens the constraints, and it
# keeps single rows from making the misfit jump.
RAMP = 0.15

Binding = tuple[torch.Tensor, float]


class KeptCritic:
    def __init__(self, problem: Problem, name: str) -> None:
        graph, data = problem.graph, problem.data
        self.name, self.parents, self.column = name, data.ordered(graph.parents(name)), data.columns[name]
        columns = (data.columns[each] for each in self.parents)
        present = {at.name: at.points if at.discrete else np.array([at.low, at.high]) for at in columns}
        self.mechanism = KeptMechanism(problem.reading, name, problem.restrictions.kept[name], present)
        rng = stream(problem.seed, "kept")
        order = rng.permutation(len(data))
        self.data, self.few = (data.where(order < most) for most in (MOST_ROWS, FEW_ROWS))
        shared = frozenset().union(*(each for each in graph.causes.values() if name in each))
        free = data.ordered(graph.ancestors(name) - graph.descendants(name, *shared))
        self.confounded = not set(self.parents) <= set(free)
        rows, labels = self.data, [np.zeros(len(self.data), int)]
        cells = int(np.clip(len(self.mechanism.start), CELLS, MOST_CELLS))
        for each in free:
            column, values = data.columns[each], rows.values[each]
            labels.append(column.index(values) if column.discrete else bins(values, rows.weight, BINS))
        if len(free) > 1 or (free and cells > CELLS):
            labels.append(partition(rows.features(free).astype(float), rows.weight, cells))
        groups = np.vstack([(label == np.unique(label)[:, None]) * rows.weight for label in labels])
        groups = groups[(groups.sum(1) * rows.size >= FEWEST_ROWS) | (np.arange(len(groups)) == 0)]
        self.sizes = torch.tensor(groups.sum(1)[:, None] * rows.size).float()
        self.groups = torch.tensor(groups / groups.sum(1)[:, None]).float()
        self.instrumented = all(self._strength(each) >= WEAK for each in self.parents if each not in free)
        self.few_groups = self.groups[:, torch.tensor(order[order < MOST_ROWS] < FEW_ROWS)].double()
        self.few_groups *= 1 / (self.few_groups.sum(1, keepdim=True) + 1e-12) / len(groups) ** 0.5
        self.seen, (self.first, self.cell) = torch.tensor(rows.values[name])[:, None], rows.cells(self.parents)
        self.cuts = CUTS + rng.integers(-JITTER, JITTER + 1, (len(rows), 1))
        self.shares = self.groups @ torch.tensor(np.hstack([self.cuts, ATOMS - self.cuts]) / ATOMS).float()
        self._sorting = self.few.where(np.arange(len(self.few)) % max(len(self.few) // 32, 1) == 0)
        # A mean takes more draws where there are few cells, and each cell's are shifted at random.
        draws = 1 if self.mechanism.width == 1 else MEAN_DRAWS * 2 ** int(np.log2(MOST_ROWS / len(self.first)))
        shifts = rng.random((len(self.first), 1, self.mechanism.width))
        self.mean_noise = torch.tensor((noise_atoms(self.mechanism.width, draws) + shifts) % 1)

    def _strength(self, parent: str) -> float:
        """How far the groups move a feature of a parent: the largest squared gap from its mean, in standard errors."""
        features, weight = self.data.features([parent]).astype(float), self.data.weight
        features = np.hstack([features, features**2])
        centred = features - weight @ features
        gaps = self.groups.numpy() @ centred
        return float((gaps**2 * self.sizes.numpy() / (weight @ centred**2 + 1e-9)).max())

    def distribution(self, theta: Floats) -> KeptDistribution:
        return KeptDistribution(self.mechanism, theta, self._sorting)

    def _run(
        self, data: Data, rows: Ints | slice, noise: torch.Tensor, theta: torch.Tensor, smooth: str
    ) -> torch.Tensor:
        """By row and draw."""
        given = {name: torch.tensor(data.values[name][rows]).repeat_interleave(noise.shape[1]) for name in self.parents}
        return self.mechanism.run(given, noise.flatten(0, 1), theta, smooth).unflatten(0, noise.shape[:2])

    def outputs(self, theta: torch.Tensor) -> torch.Tensor:
        """Smooth outputs on a few rows, by row and draw, in standard deviations of the variable."""
        noise = torch.tensor(noise_atoms(self.mechanism.width, ATOMS // 8)).expand(len(self.few), -1, -1)
        return self._run(self.few, slice(None), noise, theta, "steps") / self.column.spread

    @cached_property
    def differentiable(self) -> bool:
        """A parameter that is only compared with something, as a threshold is, has no gradient."""
        start = self.mechanism.start
        theta = torch.tensor(start + 1e-3 * np.random.default_rng(0).normal(size=len(start)), requires_grad=True)
        with torch.enable_grad():
            total = self.outputs(theta).sin().sum() + 0 * theta.sum()
            return all(each.any() for each in torch.autograd.grad(total, theta)[0].split(self.mechanism.sizes))

    def rough_gaps(self, theta: torch.Tensor) -> torch.Tensor:
        """Gaps in the mean, by row or if it is confounded by group, and in the spread about it. They give a start.

        Each comes with both signs, in about standard errors.
        """
        outputs, weight = self.outputs(theta), torch.tensor(self.few.weight)
        gaps = torch.tensor(self.few.values[self.name]) / self.column.spread - outputs.mean(1)
        left = (gaps - weight @ gaps).square()
        spreads = torch.stack([weight @ left, weight @ outputs.var(1)])
        ratio = ((spreads[:1] + 1e-6) / (spreads[1:] + 1e-6)).log() * (self.column.kind == "continuous")
        gaps = torch.cat([self.few_groups @ gaps if self.confounded else weight.sqrt() * gaps, 0.1 * ratio])
        return torch.cat([gaps, -gaps]) * FEW_ROWS**0.5

    def binding(self, theta: Floats) -> Binding | None:
        """For each row and rank, the draw above it that gives the least, and that below it with the most.

        Those alone decide the constraints near `theta`. Also the width of a step. A discrete variable is held to
        its means alone.
        """
        if self.column.kind != "continuous":
            return None
        distribution = self.distribution(theta)
        atoms = distribution.sorted_atoms(ATOMS)

        def table(data: Data, rows: Ints) -> torch.Tensor:
            given = {each: data.values[each][rows] for each in self.parents}
            return torch.tensor(distribution.table(given, len(rows), atoms))

        found, cell = table(self.few, np.arange(len(self.few))), np.zeros((len(self.data), 1), int)
        width = max(BANDWIDTH * float(found.std(1).mean()), LEAST_BANDWIDTH * self.column.spread)
        # Where the draws keep their order in all of those rows, as additive noise does, one row speaks for the rest.
        if (found.diff(dim=1) < -TIE * self.column.spread).any():
            found, cell = table(self.data, self.first), self.cell[:, None]
        least, most = ATOMS - 1 - found.flip(1).cummin(1).indices, found.cummax(1).indices
        places = torch.cat([least[cell, ATOMS - 1 - self.cuts], most[cell, self.cuts - 1]], 1)
        return torch.tensor(atoms).float()[places], width

    def gaps(self, theta: torch.Tensor, binding: Binding | None, smooth: bool = False) -> torch.Tensor:
        """How far each constraint is broken, in standard errors. One that holds has a gap of zero or less.

        If `smooth`, rows are counted by a wide step, which is for taking slopes.
        """
        found = [self._rank_gaps(theta, *binding, smooth)] if binding else []
        if not self.confounded:
            fitted = self._run(self.data, self.first, self.mean_noise, theta, "levels").mean(1)[self.cell]
            if fitted.ndim == 1:
                residuals = (self.seen - fitted[:, None]) / self.column.spread
            else:
                # Of two levels, one will do.
                seen = (self.seen == self.mechanism.levels).double()
                residuals = ((seen - fitted) / (seen.var(0) + 1 / len(seen)).sqrt())[:, int(seen.shape[1] == 2) :]
            gaps = self.groups @ residuals.float() * self.sizes.clamp(max=MOST_ROWS).sqrt()
            found += [gaps, -gaps]
        return torch.cat([each.flatten() for each in found])

    def _rank_gaps(self, theta: torch.Tensor, noise: torch.Tensor, width: float, smooth: bool) -> torch.Tensor:
        values = self._run(self.data, slice(None), noise, theta, "")
        beyond = (values - self.seen).float() * (torch.tensor([1.0, -1.0]).repeat_interleave(len(CUTS)) / width)
        inside, shares = beyond.sigmoid() if smooth else (beyond / RAMP).clamp(0, 1), self.shares
        return (self.groups @ inside - shares) / (shares * (1 - shares) / self.sizes + ATOMS**-2.0).sqrt()
