"""A critic whose best response has a closed form.

    gap_v      =  E_model[a(v) b(earlier)']  -  E_data[a(v) b(earlier)']
    distance   =  the sum over variables v of |gap_v|^2

`a` is a spline basis of the variable, and `b` holds random products of waves in the variables before it. Both are
orthonormal on the data. The best critic in their span is the gap itself, so this is a maximum mean discrepancy.
Each feature is linear in each variable between two levels, so a straight-through gradient is exact.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch

from pyrobound.compiler.layout import knots
from pyrobound.compiler.model import Tensors
from pyrobound.compiler.neural_columns import encode, straight_through
from pyrobound.data import Data, stream

# Random products, and about how many variables each one holds.
WAVES, FACTORS = 48, 3
# Added to each variance when a basis is made orthonormal, so that a direction which few rows carry stays quiet.
RIDGE = 0.02
# The rows whose moments the model is held to.
MOST_ROWS = 100_000


class RampBasis(torch.nn.Module):
    """One variable's ramps between knots, or its one-hot vector; and its factor in each product."""

    places: torch.Tensor
    first: torch.Tensor
    steps: torch.Tensor
    whitening: torch.Tensor
    earlier_whitening: torch.Tensor
    target: torch.Tensor

    def __init__(self, data: Data, name: str, waved: np.ndarray, own: np.ndarray, rng: np.random.Generator) -> None:
        super().__init__()
        self.column, places = data.columns[name], knots(data, name)
        standard = (places[:, None] - self.column.centre) / self.column.spread
        self.categorical = self.column.kind == "categorical"
        if self.categorical:
            standard = rng.normal(size=(len(places), len(own)))
        waves = np.cos(standard * rng.normal(size=len(own)) + rng.uniform(0, 2 * np.pi, len(own)))
        heights = torch.tensor(np.where(own, standard, np.where(waved, np.sqrt(2) * waves, 1.0)), dtype=torch.float32)
        self.register_buffer("places", torch.tensor(places))
        self.register_buffer("first", heights[0] * (not self.categorical))
        self.register_buffer("steps", heights if self.categorical else heights.diff(dim=0))

    def forward(self, value: torch.Tensor) -> torch.Tensor:
        if self.categorical:
            return encode(self.column, value)
        along = ((value.unsqueeze(-1) - self.places[:-1]) / self.places.diff()).float()
        if not self.column.discrete or len(self.places) == 2:
            return along.clamp(0, 1)
        # A level lies on a knot, and takes half of the slope on either side.
        return straight_through(along.clamp(0, 1), along.clamp(0, 1) / 2)

    def tails(self, value: torch.Tensor) -> list[torch.Tensor]:
        """Features that keep growing where the ramps are flat or slow, so that a few far units are seen."""
        if self.column.discrete:
            return []
        score = encode(self.column, value)
        return [score, ((score.abs() - 2).relu() / 2).square()]


class MomentCritic(torch.nn.Module):
    """`order` is causes first. Only the moments of the `judged` variables count."""

    def __init__(self, data: Data, order: Sequence[str], judged: Sequence[str], seed: int) -> None:
        super().__init__()
        rng, count = stream(seed, "critic"), len(order)
        # The first product is the constant, and the next ones are each variable by itself.
        place = np.arange(1 + count + WAVES)
        waved = (rng.random((count, len(place))) < min(FACTORS / count, 0.8)) & (place > count)
        waved |= (rng.random(waved.shape) < 0.4) & (place > count) & np.isin(order, judged)[:, None] & (len(judged) < 6)
        self.order, self.judged = list(order), set(judged)
        self.bases = torch.nn.ModuleList(
            RampBasis(data, name, waved[at], place == at + 1, rng) for at, name in enumerate(order)
        )
        rows = rng.permutation(len(data))[:MOST_ROWS]
        weight = torch.tensor(data.weight[rows] / data.weight[rows].sum(), dtype=torch.float32)
        values = {name: torch.tensor(data.values[name][rows]) for name in order}
        for basis, own, earlier in self._features(values):
            basis.register_buffer("whitening", _whitening(own, weight))
            basis.register_buffer("earlier_whitening", _whitening(earlier, weight))
            basis.register_buffer("target", own.T * weight @ earlier)
        # The distance that noise alone gives a sample of one row.
        self.freedom = sum(
            float(weight @ ((own @ at.whitening).square().sum(1) * (earlier @ at.earlier_whitening).square().sum(1)))
            for at, own, earlier in self._features(values)
        )

    def _features(self, values: Tensors) -> list[tuple[RampBasis, torch.Tensor, torch.Tensor]]:
        found, products = [], None
        for name, basis in zip(self.order, self.bases, strict=True):
            assert isinstance(basis, RampBasis)
            ramps = basis(values[name])
            if name in self.judged:
                constant = torch.ones_like(values[name], dtype=torch.float32).unsqueeze(-1)
                found.append(
                    (
                        basis,
                        torch.cat([constant, ramps, *basis.tails(values[name])], -1),
                        constant if products is None else products,
                    )
                )
            if name != self.order[-1]:
                factor = basis.first + ramps @ basis.steps
                products = factor if products is None else products * factor
        return found

    def forward(self, values: Tensors, weight: torch.Tensor) -> torch.Tensor:
        """The gaps, in standard deviations, on each half of the units."""
        gaps = []
        for basis, own, earlier in self._features(values):
            own, earlier = ((own * weight.unsqueeze(-1)).unflatten(0, (2, -1)), earlier.unflatten(0, (2, -1)))
            gap = own.mT @ earlier / own.shape[1] - basis.target
            gaps.append((basis.whitening.T @ gap @ basis.earlier_whitening).flatten(1))
        return torch.cat(gaps, 1)

    @staticmethod
    def distance(gaps: torch.Tensor) -> torch.Tensor:
        """The critic that is best on one half is scored on the other, so the units' own noise does not count."""
        return gaps.prod(-2).sum(-1)


def _whitening(features: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    spreads, directions = torch.linalg.eigh((features.T * weight @ features).double())
    return (directions / (spreads.clamp(min=0) + RIDGE).sqrt()).float()
