"""A kept mechanism as a distribution, and how far its parameters are from fitting the data.

Sort the mechanism's noise by how high it tends to make the variable. Each row then shows a span of ranks that its
noise must lie in. Ranks are uniform in any group of rows that is picked by causes independent of the noise, so the
share of a group that surely lies below a rank cannot exceed that rank (Chesher, 2010). This holds however the noise
bears on the parents.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from pyrobound.compiler.fitted import flatten
from pyrobound.compiler.model import Part, Tensors
from pyrobound.data import Data, Floats, Ints, Values, distinct, stream
from pyrobound.fitting.distributions import Distribution
from pyrobound.fitting.partition import bins, partition
from pyrobound.fitting.sampler import InverseCDF
from pyrobound.model.mechanism import KeptMechanism
from pyrobound.problem import Problem

# Evenly spread draws of the noise, and the stretches of their ranks that each give one constraint.
ATOMS, STRETCHES = 128, 4
# Few rows lie at the outermost ranks, so their share is not taken to be known better than that of an eighth.
LEAST_VARIANCE = 0.11
# A mean uses more draws than that while there are few rows, and one run of the model takes this many in all.
MOST_ATOMS, MOST_RUN = 4096, 2**18
# The rows that the fit looks at, and the fewer that set its start and its scale.
MOST_ROWS, FEW_ROWS = 10_000, 512
# Groups for each independent cause, and for all of them together. None is smaller than the last number.
BINS, CELLS, FEWEST_ROWS = 4, 8, 20
# Rounds of scaling that even out the draws in a witness.
BALANCING_ROUNDS = 200


def _atoms(width: int, count: int) -> Floats:
    """The first `count` points of Sobol's sequence, each in the middle of its own box."""
    return torch.quasirandom.SobolEngine(width).draw(count, dtype=torch.float64).numpy() + 0.5 / count


@dataclass(frozen=True, eq=False)
class KeptLaw(Distribution):
    mechanism: KeptMechanism
    theta: Floats
    rows: Data  # a few of the data's, at which the draws are sorted

    fitted = False

    def table(self, given: Values, n: int, atoms: Floats, smooth: str = "") -> Floats:
        """The value for each unit and each draw of the noise."""
        blocks = np.array_split(np.arange(n), 1 + n * len(atoms) // MOST_RUN)
        runs = (
            ({name: values[at].repeat(len(atoms)) for name, values in given.items()}, np.tile(atoms, (len(at), 1)))
            for at in blocks
        )
        return np.concatenate([self.mechanism(*run, self.theta, smooth) for run in runs]).reshape(n, -1)

    def sorted_atoms(self, count: int) -> Floats:
        atoms = _atoms(self.mechanism.width, count)
        height = self.rows.weight @ self.table(self.rows.values, len(self.rows), atoms)
        return atoms[np.argsort(height, kind="stable")]

    @cached_property
    def _many(self) -> Floats:
        return _atoms(self.mechanism.width, MOST_ATOMS)

    def mean(self, given: Values, n: int) -> Floats:
        count = 2 ** int(np.log2(np.clip(MOST_RUN // n, ATOMS // 4, MOST_ATOMS)))
        alone = self.mechanism.width == 1
        return self.table(given, n, _atoms(self.mechanism.width, 1 if alone else count), "mean").mean(1)

    def draw(self, given: Values, probability: Floats) -> Floats:
        alone = self.mechanism.width == 1
        noise = (
            probability[:, None]
            if alone
            else self._many[(probability * MOST_ATOMS).astype(int).clip(max=MOST_ATOMS - 1)]
        )
        return self.mechanism(given, noise, self.theta)


class Evidence:
    """What the data say of one kept mechanism's parameters."""

    def __init__(self, problem: Problem, name: str) -> None:
        graph, data = problem.graph, problem.data
        self.name, self.mechanism = name, KeptMechanism(problem.reading, name, problem.restrictions.kept[name])
        self.parents, self.spread = data.ordered(graph.parents(name)), data.columns[name].spread
        order = stream(problem.seed, "kept").permutation(len(data))
        self.data, self.few = (data.where(order < most) for most in (MOST_ROWS, FEW_ROWS))
        shared = frozenset().union(*(each for each in graph.causes.values() if name in each))
        free = data.ordered(graph.ancestors(name) - graph.descendants(name, *shared))
        self.confounded = not set(self.parents) <= set(free)
        self.instrumented = all(graph.ancestors(parent) & {*free} for parent in self.parents)
        rows, labels = self.data, [np.zeros(len(self.data), int)]
        for each in free:
            column, values = data.columns[each], rows.values[each]
            labels.append(column.index(values) if column.discrete else bins(values, rows.weight, BINS))
        labels += [partition(rows.features(free).astype(float), rows.weight, CELLS)] if len(free) > 1 else []
        groups = np.vstack([(label == np.unique(label)[:, None]) * rows.weight for label in labels])
        groups = groups[(groups.sum(1) * rows.size >= FEWEST_ROWS) | (np.arange(len(groups)) == 0)]
        self.sizes, self.groups = groups.sum(1)[:, None] * rows.size, groups / groups.sum(1)[:, None]

    def distribution(self, theta: Floats) -> KeptLaw:
        few = self.few.where(np.arange(len(self.few)) % max(len(self.few) // 32, 1) == 0)
        return KeptLaw(self.mechanism, theta, few)

    def _given(self, data: Data) -> Values:
        return {name: data.values[name] for name in self.parents}

    def outputs(self, theta: Floats) -> Floats:
        """Smooth outputs on a few rows, by row and draw, in standard deviations of the variable."""
        atoms = _atoms(self.mechanism.width, ATOMS // 8)
        return self.distribution(theta).table(self._given(self.few), len(self.few), atoms, "steps") / self.spread

    def rough_gaps(self, theta: Floats) -> Floats:
        """Gaps in the mean and in the spread about it, as if nothing were confounded. They only lead to a start."""
        outputs, weight = self.outputs(theta), self.few.weight
        gaps = self.few.values[self.name] / self.spread - outputs.mean(1)
        spreads = np.sqrt([weight @ gaps**2, weight @ outputs.var(1)]) + 1e-3
        discrete = self.data.columns[self.name].kind != "continuous"
        return np.append(np.sqrt(weight) * gaps, 0 if discrete else 0.2 * np.log(spreads[0] / spreads[1]))

    def spans(self, distribution: KeptLaw, data: Data) -> tuple[Ints, Ints, Floats]:
        """How many of the sorted draws surely lie below each row's noise, and how many above it; and the draws."""
        atoms, seen = distribution.sorted_atoms(ATOMS), data.values[self.name][:, None]
        first, cell = data.cells(self.parents)
        table = distribution.table({name: data.values[name][first] for name in self.parents}, len(first), atoms)[cell]
        slack = 1e-5 * (self.spread + np.abs(seen))
        under, over = table < seen - slack, table[:, ::-1] > seen + slack
        return np.where(under.all(1), ATOMS, under.argmin(1)), np.where(over.all(1), ATOMS, over.argmin(1)), atoms

    def excesses(self, theta: Floats) -> Floats:
        """How far each constraint is broken, in standard errors."""
        distribution, shares, found = self.distribution(theta), np.arange(1, ATOMS + 1) / ATOMS, []
        error = np.sqrt(np.maximum(shares * (1 - shares), LEAST_VARIANCE) / self.sizes + ATOMS**-2.0)
        for beyond in self.spans(distribution, self.data)[:2]:
            # The share of each group that surely lies among the outermost draws, for each number of those.
            inside = np.cumsum([np.bincount(ATOMS - beyond, group, ATOMS + 1) for group in self.groups], axis=1)
            found.append(((inside[:, :-1] - shares) / error).reshape(len(self.groups), STRETCHES, -1).max(2))
        if not self.confounded:
            gaps = self.groups @ (
                self.data.values[self.name] - distribution.mean(self._given(self.data), len(self.data))
            )
            found += [sign * gaps * np.sqrt(np.minimum(self.sizes[:, 0], MOST_ROWS)) / self.spread for sign in (1, -1)]
        return np.maximum(np.concatenate([each.ravel() for each in found]), 0)


class KeptResponse(Part):
    """The mechanism at a draw of the noise that suits the row. Over all the rows, each draw is equally likely."""

    def __init__(self, evidence: Evidence, theta: Floats, data: Data, site: str) -> None:
        super().__init__()
        self.distribution, self.reads = evidence.distribution(theta), (*evidence.parents, site)
        under, over, self.atoms = evidence.spans(self.distribution, data)
        first, self.kind = distinct([under, over], len(data))
        ends = np.sort([under[first], ATOMS - 1 - over[first]], axis=0).clip(0, ATOMS - 1)[..., None]
        shares = np.exp(-2.0 * np.abs(np.arange(ATOMS) - np.arange(ATOMS).clip(*ends))) + 1e-30
        for _ in range(BALANCING_ROUNDS):
            shares /= np.bincount(self.kind, data.weight) @ shares
            shares /= shares.sum(1, keepdims=True)
        self.sampler = InverseCDF(np.arange(len(first)).repeat(ATOMS), shares.ravel())

    def forward(self, row: Ints, values: Tensors) -> torch.Tensor:
        probability = values[self.reads[-1]].expand(*row.shape, 1).reshape(-1).numpy()
        noise = self.atoms[self.sampler.draw(self.kind[row.ravel()], probability) % ATOMS]
        given = flatten(values, self.reads[:-1], torch.Size(row.shape))
        return torch.tensor(self.distribution.mechanism(given, noise, self.distribution.theta)).reshape(row.shape)
