"""The units that a loop runs on. Variables that it does not train come from the data's rows."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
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


def on_rows(
    problem: Problem, mechanisms: Sequence[Mechanism], latents: Sequence[Latent], doses: Settings
) -> tuple[CausalModel, Tensors]:
    """A model with these mechanisms, in which each other variable is that of a row; and a pool of its units."""
    data, own = problem.data.filled, {each.variable for each in mechanisms}
    given = [name for name in data.ordered(problem.graph.observed) if name not in own]
    site = unused_name("rows", [*data.columns, *(each.name for each in latents)])
    read = {name for each in mechanisms for name in (*each.hypernetwork.reads, *each.response_net.reads)}
    latents, row = [each for each in latents if each.name in read], uniform(site, 1)
    pool = CausalModel(data.columns, [row, *latents], []).draw_latents(POOL_UNITS, problem.seed)
    rows, parts = _rows(data, pool.pop(site)[:, 0].numpy()), [Given(site, place) for place in range(len(given))]
    if given:
        pool[site] = torch.tensor(np.column_stack([data.values[name][rows] for name in given]))
        latents.append(replace(row, size=len(given)))
    return CausalModel(data.columns, latents, [*map(Mechanism, given, parts, parts), *mechanisms], doses), pool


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
