"""The networks of Hu et al. (2021): Gaussian noise, through a hypernetwork, gives each unit a response net."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import pyro.distributions as dist
import torch

from pyrobound.compiler.layout import support
from pyrobound.compiler.model import CausalModel, Latent, Mechanism, Part, Tensors
from pyrobound.compiler.neural import Perceptron, normal
from pyrobound.compiler.neural_columns import Decoder, encode, side_by_side, straight_through, width
from pyrobound.data import Column
from pyrobound.graphs.mixed import unused_name
from pyrobound.problem import Problem

# Hu et al. give every hypernetwork and response net one hidden layer of this many ReLUs.
HIDDEN_UNITS = 16
# The size of each noise vector in the authors' code. It leaves a shared site room for its children's own noise.
LATENT_SIZE = 16
# How far units' response nets start from their common one. At 1 the first draws are several times wider than the data.
INITIAL_VARIETY = 0.3


class Generator(Part):
    """Turns a unit's latent site into its weights: `start`, plus a perceptron's output times `variety`."""

    def __init__(self, site: str, start: torch.Tensor, variety: float, generator: torch.Generator) -> None:
        super().__init__()
        self.reads = (site,)
        self.network = Perceptron([LATENT_SIZE, HIDDEN_UNITS, len(start)], generator, gain=variety)
        self.network.biases[-1].data.copy_(start)

    def forward(self, values: Tensors) -> torch.Tensor:
        return self.network(values[self.reads[0]].float())


class UnitResponse(Part):
    """One hidden layer of ReLUs whose weights are all the unit's own; or if `linear`, shared slopes and a residual."""

    def __init__(self, parents: Sequence[Column], decode: Decoder, linear: bool) -> None:
        super().__init__()
        self.reads, self.parents, self.decode = tuple(each.name for each in parents), tuple(parents), decode
        inputs = sum(map(width, parents))
        self.slopes = torch.nn.Parameter(torch.zeros(inputs, 1, dtype=torch.float32)) if linear and parents else None
        # The lengths of the hidden layer's weights and biases, then of the output layer's.
        self.sizes = [inputs * HIDDEN_UNITS, HIDDEN_UNITS, decode.width * HIDDEN_UNITS, decode.width]

    def forward(self, weights: torch.Tensor, values: Tensors) -> torch.Tensor:
        scores = weights
        if self.parents:
            features = side_by_side([encode(parent, values[parent.name]) for parent in self.parents])
            if self.slopes is None:
                inner, inner_bias, outer, outer_bias = weights.split(self.sizes, dim=-1)
                scores = _apply(outer, (_apply(inner, features) + inner_bias).relu()) + outer_bias
            else:
                scores = weights + features @ self.slopes
        value, column = self.decode(scores), self.decode.column
        if column.kind == "categorical":
            return value
        wanted = scores.squeeze(-1).double() * column.spread + column.centre
        return straight_through(value, _Inward.apply(wanted, *self.decode.limits))


class _Inward(torch.autograd.Function):
    """Passes the gradient on, unless descent would push a value that is past an end further out.

    A plain clamp would leave such a value with no way back, and a plain straight-through rule would let it run off.
    """

    @staticmethod
    def forward(context: Any, wanted: torch.Tensor, low: float, high: float) -> torch.Tensor:
        context.past = wanted < low, wanted > high
        return wanted.clone()

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        below, above = context.past
        return gradient.masked_fill(torch.where(gradient > 0, below, above), 0.0), None, None


def paper_model(problem: Problem) -> CausalModel:
    """Untrained, with one latent site for each c-component."""
    graph, data, restrictions = problem.graph, problem.data, problem.restrictions
    generator, sites, mechanisms = torch.Generator().manual_seed(problem.seed), dict[frozenset[str], str](), []
    for name in graph.observed:
        site = sites.setdefault(graph.component(name), unused_name(f"{name}_noise", [*graph.nodes, *sites.values()]))
        column, parents = data.columns[name], [data.columns[each] for each in data.ordered(graph.parents(name))]
        response = UnitResponse(parents, Decoder(column, *support(column, restrictions)), name in restrictions.linear)
        start, variety = torch.zeros(width(column), dtype=torch.float32), 1.0
        if parents and response.slopes is None:
            # The hidden layer starts with its kinks spread over the data, and the output layer at zero.
            inner, inner_bias, outer, _ = response.sizes
            start = torch.cat([normal(generator, inner + inner_bias), start.new_zeros(outer), start])
            variety = INITIAL_VARIETY
        mechanisms.append(Mechanism(name, Generator(site, start, variety, generator), response))
    noise = dist.Normal(*torch.tensor([0.0, 1.0], dtype=torch.float32))
    return CausalModel(data.columns, [Latent(site, LATENT_SIZE, noise) for site in sites.values()], mechanisms)


def _apply(weights: torch.Tensor, inputs: torch.Tensor) -> torch.Tensor:
    """Each unit's own matrix times its inputs, scaled so that the result does not grow with their number."""
    count = inputs.shape[-1]
    if count == 1:
        return weights * inputs
    return (weights.unflatten(-1, (-1, count)) * inputs.unsqueeze(-2)).sum(-1) / math.sqrt(count)
