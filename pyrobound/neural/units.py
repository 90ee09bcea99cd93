"""The units that a loop runs on. Variables that it does not train come from the data's rows."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch

from pyrobound.compiler.fitted import uniform
from pyrobound.compiler.layout import Settings
from pyrobound.compiler.model import CausalModel, Latent, Mechanism, Part, Tensors
from pyrobound.data import Data, Floats, Ints, stream
from pyrobound.graphs.mixed import Graph, unused_name
from pyrobound.problem import Problem

# Evenly spread units: in all, for one step, and for a check. Each aligned block of them is evenly spread too.
POOL_UNITS, BATCH, CHECK_UNITS = 2**16, 2**11, 2**14


class Given(Part):
    """Stands in for both networks of a variable that takes its values from the data."""

    def __init__(self, site: str, place: int) -> None:
        super().__init__()
        self.reads, self.place = (site,), place

    def forward(self, *arguments: Any) -> torch.Tensor:
        return arguments[-1][self.reads[0]][..., self.place]


def closure(graph: Graph, names: Iterable[str]) -> frozenset[str]:
    """The least set that holds these, and each member's descendants and c-component."""
    found = frozenset(names)
    while found != (grown := graph.descendants(*(other for name in found for other in graph.component(name)))):
        found = grown
    return found


class PartialModel(CausalModel):
    """Runs some mechanisms. Each other variable is given, as one number of a further latent site."""

    def __init__(
        self, problem: Problem, mechanisms: Sequence[Mechanism], latents: Sequence[Latent], doses: Settings
    ) -> None:
        data, own = problem.data, {each.variable for each in mechanisms}
        given = [name for name in data.ordered(problem.graph.observed) if name not in own]
        site = unused_name("given", [*data.columns, *(each.name for each in latents)])
        read = {name for each in mechanisms for name in (*each.hypernetwork.reads, *each.response_net.reads)}
        latents = [uniform(site, len(given))] * bool(given) + [each for each in latents if each.name in read]
        parts = [Given(site, place) for place in range(len(given))]
        super().__init__(data.columns, latents, [*map(Mechanism, given, parts, parts), *mechanisms], doses)
        self.given, self.site = given, site

    def units(self, latents: Tensors, values: Tensors) -> Tensors:
        """The units that have these latent sites, and these values of what is given."""
        found = {each.name: latents[each.name] for each in self.latents if each.name != self.site}
        return found | ({self.site: torch.stack([values[name] for name in self.given], -1)} if self.given else {})

    def pool(self, problem: Problem) -> Tensors:
        """Units whose given values are those of the data's rows."""
        data, own = problem.data.filled, [each for each in self.latents if each.name != self.site]
        latents = CausalModel({}, [uniform(self.site, 1), *own], []).draw_latents(POOL_UNITS, problem.seed)
        rows = _rows(data, latents[self.site][:, 0].numpy())
        found = self.units(latents, {name: torch.tensor(data.values[name][rows]) for name in self.given})
        return {name: each.to(problem.device) for name, each in found.items()}


def batch_of(pool: Tensors, turn: int | None) -> Tensors:
    """The units of one step, or with no `turn` those of a check."""
    first, count = (0, CHECK_UNITS) if turn is None else (turn * BATCH % POOL_UNITS, BATCH)
    return {name: each[first : first + count] for name, each in pool.items()}


def sample_rows(problem: Problem, count: int) -> Tensors:
    """A systematic sample, in proportion to the rows' weights."""
    data = problem.data.filled
    rows = _rows(data, (np.arange(count) + stream(problem.seed, "start").random()) / count)
    return {name: torch.tensor(data.values[name][rows], device=problem.device) for name in problem.graph.observed}


def _rows(data: Data, shares: Floats) -> Ints:
    return np.searchsorted(data.weight.cumsum()[:-1], shares)
