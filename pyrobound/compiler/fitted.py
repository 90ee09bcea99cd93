"""Fitted kernels as parts of a compiled model. They work in double precision, and have no gradients."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyro.distributions as dist
import torch

from pyrobound.compiler.model import CausalModel, Latent, Mechanism, Part, Tensors, natural
from pyrobound.data import Data, Floats, Ints, Values
from pyrobound.fitting.kernels import Kernel, fit_kernel
from pyrobound.fitting.sampler import InverseCDF
from pyrobound.graphs.factors import Factor, causal_order, factorise
from pyrobound.graphs.mixed import unused_name
from pyrobound.problem import Problem


def uniform(name: str, size: int) -> Latent:
    return Latent(name, size, dist.Uniform(*torch.tensor([0.0, 1.0], dtype=torch.float64)))


def flatten(values: Tensors, names: tuple[str, ...], shape: torch.Size) -> dict[str, Floats]:
    """These values as flat arrays with one entry for each unit, however many plates are around the model."""
    return {name: values[name].detach().expand(shape).reshape(-1).double().numpy() for name in names}


class Draw(Part):
    """A hypernetwork that draws a row of the data."""

    def __init__(self, site: str, weight: Floats) -> None:
        super().__init__()
        self.reads, self.sampler = (site,), InverseCDF(np.zeros(len(weight), int), weight)

    def forward(self, values: Tensors) -> Ints:
        probability = values[self.reads[0]].detach().double().numpy()[..., 0]
        return self.sampler.draw(np.zeros(probability.shape, int), probability)


class Lookup(Part):
    """A response net that reads a column at the row that was drawn."""

    def __init__(self, column: Floats) -> None:
        super().__init__()
        self.column = column

    def forward(self, row: Ints, values: Tensors) -> torch.Tensor:
        return torch.as_tensor(self.column[row])


class OwnNoise(Part):
    """A hypernetwork that passes on a variable's own latent site."""

    def __init__(self, site: str) -> None:
        super().__init__()
        self.reads = (site,)

    def forward(self, values: Tensors) -> torch.Tensor:
        return values[self.reads[0]]


@dataclass(frozen=True)
class Fill:
    """The value to give at each dose, where the data leave it open: it is missing, or doubted more than `trusted`."""

    treatment: str
    by_dose: Mapping[float, float]
    trusted: int


class KernelResponse(Part):
    """A kernel's quantile at the unit's noise. Only a kernel that reads the treatment can use a `Fill`."""

    def __init__(self, kernel: Kernel, fill: Fill | None) -> None:
        super().__init__()
        self.kernel, self.reads = kernel, tuple(kernel.reads.values())
        self.fill = fill if fill and fill.by_dose and fill.treatment in self.reads else None

    def forward(self, noise: torch.Tensor, values: Tensors) -> torch.Tensor:
        shape, kernel, fill = noise.shape[:-1], self.kernel, self.fill
        probability, read = noise.detach().reshape(-1).double().numpy(), flatten(values, self.reads, shape)
        given = kernel.given(read)
        if fill is None:
            return torch.as_tensor(kernel.distribution.draw(given, probability)).reshape(shape)
        unknown = kernel.doubt(given, len(probability)) > fill.trusted
        if kernel.recorded:
            recorded = kernel.recorded.mean(given, len(probability))
            unknown |= probability >= recorded
            probability = np.where(probability < recorded, probability / np.maximum(recorded, 1e-300), probability)
        value = kernel.distribution.draw(given, probability)
        for dose, extreme in fill.by_dose.items():
            value = np.where(unknown & (read[fill.treatment] == dose), extreme, value)
        return torch.as_tensor(value).reshape(shape)


class EquationResponse(Part):
    """A linear equation, whose remainder is that of the row that the hypernetwork drew for the unit."""

    def __init__(self, kernel: Kernel, remainder: str, table: Values) -> None:
        super().__init__()
        self.kernel, self.remainder, self.table = kernel, remainder, table[remainder]
        self.reads = tuple(key for key in kernel.reads if key != remainder)

    def forward(self, coupled: Any, values: Tensors) -> torch.Tensor:
        given = flatten(values, self.reads, coupled.shape) | {self.remainder: self.table[coupled.first]}
        return torch.as_tensor(self.kernel.distribution.mean(given, len(coupled.first))).reshape(coupled.shape)


def noise_site(problem: Problem, variable: str) -> Latent:
    return uniform(unused_name(f"noise of {variable}", problem.data.columns), 1)


def kernel_mechanism(problem: Problem, kernel: Kernel, fill: Fill | None = None) -> tuple[Latent, Mechanism]:
    latent = noise_site(problem, kernel.variable)
    return latent, Mechanism(kernel.variable, OwnNoise(latent.name), KernelResponse(kernel, fill))


def row_model(
    problem: Problem,
    data: Data,
    responses: Mapping[str, Part],
    *,
    sites: Sequence[str] = (),
    kernels: Sequence[Kernel] = (),
    order: Sequence[str] = (),
    site: str = "shared",
) -> CausalModel:
    """Each unit is a row, which `site` draws. A variable follows its response or its kernel, or else keeps its value.

    A response gets the row, and may read further uniform `sites`.
    """
    draw = Draw(unused_name(site, data.columns), data.weight)
    drawn = {kernel.variable: kernel_mechanism(problem, kernel) for kernel in kernels}
    latents = [*(uniform(each, 1) for each in (*draw.reads, *sites)), *(latent for latent, _ in drawn.values())]
    mechanisms = [
        drawn[name][1] if name in drawn else Mechanism(name, draw, responses.get(name) or Lookup(data.values[name]))
        for name in order or problem.graph.observed
    ]
    return CausalModel(data.columns, latents, mechanisms, problem.settings)


def factor_kernel(problem: Problem, factor: Factor, *, mean_matters: bool = False) -> Kernel:
    """A treatment that only shares a hidden cause with the factor enters at the value that it would have had anyway."""
    unmoved = problem.treatments - factor.parents
    return fit_kernel(
        problem.data,
        factor.variable,
        factor.given,
        problem.fitting,
        moved=problem.graph.descendants(*problem.treatments) - unmoved,
        keys={name: natural(name) for name in unmoved},
        mean_matters=mean_matters,
    )


def fit_bystanders(problem: Problem, modelled: Iterable[str]) -> list[Kernel]:
    """Kernels for the variables that cause none of `modelled`. A witness needs them only to be complete."""
    graph, data = problem.graph, problem.data
    causes = graph.ancestors(*modelled)
    order = sorted(causal_order(graph, list(data.columns)), key=lambda name: name not in causes)
    complete = replace(problem, data=data.filled)
    return [factor_kernel(complete, factor) for factor in factorise(graph, order, set(order) - causes)]
