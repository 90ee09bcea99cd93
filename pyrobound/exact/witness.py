"""The Pyro model at a point of the programme."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from pyrobound.compiler.fitted import (
    Draw,
    Lookup,
    OwnNoise,
    fit_bystanders,
    flatten,
    kernel_mechanism,
    noise_site,
    uniform,
)
from pyrobound.compiler.model import CausalModel, Latent, Mechanism, Part, Tensors, natural
from pyrobound.data import Floats, Ints
from pyrobound.exact.block import BlockLayout
from pyrobound.exact.latents import LatentSplit
from pyrobound.exact.linear import Point
from pyrobound.exact.reduction import TableReduction
from pyrobound.exact.tables import Array
from pyrobound.fitting.sampler import InverseCDF
from pyrobound.graphs.factors import Factor
from pyrobound.graphs.mixed import unused_name
from pyrobound.problem import Problem

Domains = Mapping[str, Floats]


@dataclass(frozen=True, eq=False)
class SolvedBlock:
    """A district's hidden causes, with a distribution for each."""

    latent_split: LatentSplit
    shape: BlockLayout  # the hub's
    point: Point  # the hub's
    distributions: Mapping[str, Floats]  # each finite-support latent's


def _levels(values: Tensors, keys: Mapping[str, str], domains: Domains, shape: torch.Size) -> dict[str, Ints]:
    """The nearest level of each variable, read under its key."""
    read = flatten(values, tuple(keys.values()), shape)
    return {
        name: np.searchsorted((domains[name][1:] + domains[name][:-1]) / 2, read[key]) for name, key in keys.items()
    }


class Sites(Part):
    """The hypernetwork of one member: the numbers of the hidden causes that it is a child of."""

    def __init__(self, sites: Sequence[str]) -> None:
        super().__init__()
        self.reads = tuple(sites)

    def forward(self, values: Tensors) -> Tensors:
        return {site: values[site].detach().double() for site in self.reads}


class TypeResponse(Part):
    """A member's level, under the response type that its hidden causes pick."""

    def __init__(self, variable: str, solved: SolvedBlock, domains: Domains) -> None:
        super().__init__()
        latent_split, self.variable, self.solved, self.domains = solved.latent_split, variable, solved, domains
        self.owner = next(
            (name for name, shape in latent_split.latents.items() if variable in shape.inputs), latent_split.hub
        )
        self.reads = tuple(name for name in latent_split.parents[variable] if name not in latent_split.latents)
        self.sites = (self.owner, *(name for name in latent_split.parents[variable] if name in latent_split.latents))

    def forward(self, sites: Tensors, values: Tensors) -> torch.Tensor:
        units, latents = sites[self.owner].shape[:-1], self.solved.latent_split.latents
        probabilities = {name: site.reshape(-1, site.shape[-1]).numpy().T for name, site in sites.items()}
        levels = _levels(values, {name: name for name in self.reads}, self.domains, units)
        for name in set(self.sites) & set(latents):
            distribution = self.solved.distributions[name]
            levels[name] = InverseCDF(np.zeros(len(distribution), int), distribution).draw(
                np.zeros(units.numel(), int), probabilities[name][0]
            )
        if self.owner in latents:
            level = latents[self.owner].respond(self.variable, levels[self.owner], levels)
        else:
            level = self._from_hub(levels, *probabilities[self.owner])
        return torch.as_tensor(self.domains[self.variable][level]).reshape(units)

    def _from_hub(self, levels: dict[str, Ints], for_type: Floats, for_value: Floats) -> Ints:
        shape, point = self.solved.shape, self.solved.point
        kind, stratum, free_input, value = point.labels.T
        here = shape.number(shape.shared, levels) + np.zeros(len(for_type), int)
        drawn = kind[InverseCDF(stratum, point.mass * (value < 0)).draw(here, for_type)]
        if self.variable != shape.free:
            return shape.respond(self.variable, drawn, levels)
        # An input that neither the data nor the query reach has no deal, and takes the first level.
        coupled, wanted = (
            value >= 0,
            (drawn * shape.strata + here) * shape.free_inputs + shape.number(shape.inputs[self.variable], levels),
        )
        links, link = np.unique(
            ((kind * shape.strata + stratum) * shape.free_inputs + free_input)[coupled], return_inverse=True
        )
        at = np.searchsorted(links, wanted).clip(max=len(links) - 1)
        return np.where(
            links[at] == wanted, value[coupled][InverseCDF(link, point.mass[coupled]).draw(at, for_value)], 0
        )


class TableResponse(Part):
    """A conditional table's quantile. Members of the variable's c-component enter at their natural values."""

    def __init__(self, factor: Factor, distribution: Array, domains: Domains) -> None:
        super().__init__()
        self.domains, self.variable = domains, factor.variable
        self.keys = {name: natural(name) if name in factor.members else name for name in sorted(factor.given)}
        self.steps = np.nan_to_num(distribution.along([*self.keys, self.variable]).cumsum(-1), nan=1.0)[..., :-1]
        self.reads = tuple(self.keys.values())

    def forward(self, noise: torch.Tensor, values: Tensors) -> torch.Tensor:
        steps = self.steps[tuple(_levels(values, self.keys, self.domains, noise.shape[:-1]).values())]
        level = (steps <= noise.detach().reshape(-1, 1).numpy()).sum(1)
        return torch.as_tensor(self.domains[self.variable][level]).reshape(noise.shape[:-1])


def build_witness(problem: Problem, reduction: TableReduction, solved: Sequence[SolvedBlock]) -> CausalModel:
    """Districts that are not among `solved` follow the data's conditional tables."""
    tables, latents, mechanisms = reduction.tables, list[Latent](), dict[str, Mechanism]()
    if reduction.before:
        latents.append(uniform(unused_name("context", problem.data.columns), 1))
        draw = Draw(latents[0].name, tables.data.weight)
        mechanisms = {name: Mechanism(name, draw, Lookup(tables.data.values[name])) for name in reduction.before}
    for district in solved:
        latents += [
            uniform(district.latent_split.hub, 2),
            *(uniform(name, 1) for name in district.latent_split.latents),
        ]
        for name in district.latent_split.parents:
            response = TypeResponse(name, district, tables.domains)
            mechanisms[name] = Mechanism(name, Sites(response.sites), response)
    for factor in tables.factors(frozenset(tables.order) - set(mechanisms)):
        distribution = tables.shares(factor.given | {factor.variable}).conditional(factor)
        latents.append(noise_site(problem, factor.variable))
        mechanisms[factor.variable] = Mechanism(
            factor.variable, OwnNoise(latents[-1].name), TableResponse(factor, distribution, tables.domains)
        )
    ordered = [mechanisms[name] for name in tables.order]
    for kernel in fit_bystanders(problem, tables.order):
        latent, mechanism = kernel_mechanism(problem, kernel)
        latents.append(latent)
        ordered.append(mechanism)
    return CausalModel(
        problem.data.columns, latents, ordered, {name: list(domain) for name, domain in tables.domains.items()}
    )
