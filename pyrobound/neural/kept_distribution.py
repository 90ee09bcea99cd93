"""A kept mechanism as a distribution, and as a witness's response net."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from pyrobound.compiler.fitted import flatten
from pyrobound.compiler.model import Part, Tensors
from pyrobound.data import Data, Floats, Ints, Values, distinct
from pyrobound.fitting.distributions import Distribution
from pyrobound.fitting.sampler import InverseCDF
from pyrobound.model.mechanism import KeptMechanism

# Evenly spread draws of the noise.
ATOMS = 128
# A mean uses more draws than that while there are few rows, and one run of the model takes this many in all.
MOST_ATOMS, MOST_RUN = 4096, 2**18
# Relative to their size, values this close are equal.
TIE = 1e-5
# Rounds of scaling that even out the draws in a witness.
BALANCING_ROUNDS = 200


def noise_atoms(width: int, count: int) -> Floats:
    """The first `count` points of Sobol's sequence, each in the middle of its own box."""
    return torch.quasirandom.SobolEngine(width).draw(count, dtype=torch.float64).numpy() + 0.5 / count


@dataclass(frozen=True, eq=False)
class KeptDistribution(Distribution):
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
        atoms = noise_atoms(self.mechanism.width, count)
        height = self.rows.weight @ self.table(self.rows.values, len(self.rows), atoms)
        return atoms[np.argsort(height, kind="stable")]

    @cached_property
    def _many(self) -> Floats:
        return noise_atoms(self.mechanism.width, MOST_ATOMS)

    def mean(self, given: Values, n: int) -> Floats:
        count = 2 ** int(np.log2(np.clip(MOST_RUN // n, ATOMS // 4, MOST_ATOMS)))
        alone = self.mechanism.width == 1
        return self.table(given, n, noise_atoms(self.mechanism.width, 1 if alone else count), "mean").mean(1)

    def draw(self, given: Values, probability: Floats) -> Floats:
        alone = self.mechanism.width == 1
        noise = (
            probability[:, None]
            if alone
            else self._many[(probability * MOST_ATOMS).astype(int).clip(max=MOST_ATOMS - 1)]
        )
        return self.mechanism(given, noise, self.theta)

    def spans(self, data: Data, parents: Sequence[str]) -> tuple[Ints, Ints, Floats]:
        """How many of the sorted draws surely lie below each row's noise, and how many above it; and the draws."""
        name, atoms, (first, cell) = self.mechanism.variable, self.sorted_atoms(ATOMS), data.cells(parents)
        table = self.table({each: data.values[each][first] for each in parents}, len(first), atoms)[cell]
        seen = data.values[name][:, None]
        slack = TIE * (data.columns[name].spread + np.abs(seen))
        under, over = table < seen - slack, table[:, ::-1] > seen + slack
        return np.where(under.all(1), ATOMS, under.argmin(1)), np.where(over.all(1), ATOMS, over.argmin(1)), atoms


class KeptResponse(Part):
    """The mechanism at a draw of the noise that suits the row. Over all the rows, each draw is equally likely."""

    def __init__(self, distribution: KeptDistribution, parents: Sequence[str], data: Data, site: str) -> None:
        super().__init__()
        self.distribution, self.reads = distribution, (*parents, site)
        under, over, self.atoms = distribution.spans(data, parents)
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
