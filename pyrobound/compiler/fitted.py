"""Fitted kernels as parts of a compiled model. They work in double precision, and have no gradients."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyro.distributions as dist
import torch

from pyrobound.compiler.model import Latent, Part, Tensors
from pyrobound.data import Floats, Values
from pyrobound.fitting.kernels import Kernel


def uniform(name: str, size: int) -> Latent:
    return Latent(name, size, dist.Uniform(*torch.tensor([0.0, 1.0], dtype=torch.float64)))


def flatten(values: Tensors, names: tuple[str, ...], shape: torch.Size) -> dict[str, Floats]:
    """These values as flat arrays with one entry for each unit, however many plates are around the model."""
    return {name: values[name].detach().expand(shape).reshape(-1).double().numpy() for name in names}


class Noise(Part):
    """A hypernetwork that passes on a variable's own latent site."""

    def __init__(self, site: str) -> None:
        super().__init__()
        self.reads = (site,)

    def forward(self, values: Tensors) -> torch.Tensor:
        return values[self.reads[0]]


class KernelResponse(Part):
    """A kernel's quantile at the unit's noise.

    Where the data leave the value open, and the treatment is at a dose in `fill`, the value is the one given there.
    """

    def __init__(self, kernel: Kernel, treatment: str, fill: Mapping[float, float], trusted: int) -> None:
        super().__init__()
        self.kernel, self.treatment, self.trusted = kernel, treatment, trusted
        self.fill = fill if treatment in kernel.reads.values() else {}
        self.reads = tuple(kernel.reads.values())

    def forward(self, noise: torch.Tensor, values: Tensors) -> torch.Tensor:
        shape, kernel = noise.shape[:-1], self.kernel
        chance, read = noise.detach().reshape(-1).double().numpy(), flatten(values, self.reads, shape)
        given, unknown = kernel.given(read), np.zeros(len(chance), bool)
        if self.fill:
            unknown = kernel.doubt(given, len(chance)) > self.trusted
        if self.fill and kernel.recorded:
            recorded = kernel.recorded.mean(given, len(chance))
            unknown |= chance >= recorded
            chance = np.where(chance < recorded, chance / np.maximum(recorded, 1e-300), chance)
        value = kernel.law.draw(given, chance)
        for dose, extreme in self.fill.items():
            value = np.where(unknown & (read[self.treatment] == dose), extreme, value)
        return torch.as_tensor(value).reshape(shape)


class EquationResponse(Part):
    """A linear equation, whose remainder is that of the row that the hypernetwork dealt to the unit."""

    def __init__(self, kernel: Kernel, remainder: str, table: Values) -> None:
        super().__init__()
        self.kernel, self.remainder, self.table = kernel, remainder, table[remainder]
        self.reads = tuple(key for key in kernel.reads if key != remainder)

    def forward(self, deal: Any, values: Tensors) -> torch.Tensor:
        given = flatten(values, self.reads, deal.shape) | {self.remainder: self.table[deal.first]}
        return torch.as_tensor(self.kernel.law.mean(given, len(deal.first))).reshape(deal.shape)
