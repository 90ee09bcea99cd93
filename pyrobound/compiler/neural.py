"""From a graph to a neural causal model: latent sites, hypernetworks and response nets."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import pyro.distributions as dist
import torch

from pyrobound.assumptions import Restrictions
from pyrobound.compiler.model import CausalModel, Latent, Mechanism, Part, Tensors
from pyrobound.compiler.neural_columns import Decoder, decoder, encode, width
from pyrobound.data import Column, Data
from pyrobound.graphs.mixed import Graph, unused_name

# Hu et al. give every hypernetwork and response net one hidden layer of this many ReLUs.
HIDDEN_UNITS = 16
# The size of each noise vector in the authors' code. It leaves a shared site room for its children's own noise.
LATENT_SIZE = 16
# How far units' response nets start from their common one. At 1 the first draws are several times wider than the data.
INITIAL_VARIETY = 0.3

_UNRESTRICTED = Restrictions()


class Perceptron(torch.nn.Module):
    """Affine layers with ReLUs between them. It starts from `generator`, where `nn.Linear` would use the global one."""

    def __init__(self, sizes: Sequence[int], generator: torch.Generator, leak: float = 0.0) -> None:
        super().__init__()
        self.leak = leak
        self.layers = torch.nn.ModuleList(_Affine(*pair, generator) for pair in itertools.pairwise(sizes))

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        first, *rest = self.layers
        outputs = first(inputs)
        for layer in rest:
            outputs = layer(torch.nn.functional.leaky_relu(outputs, self.leak))
        return outputs


class _Affine(torch.nn.Module):
    def __init__(self, inputs: int, outputs: int, generator: torch.Generator) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(_normal(generator, outputs, inputs) / math.sqrt(inputs))
        self.bias = torch.nn.Parameter(torch.zeros(outputs, dtype=torch.float32))

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.linear(inputs, self.weight, self.bias)


class Hypernetwork(Part):
    """Turns a unit's latent sites into its weights: `start`, plus a perceptron's output times `variety`."""

    def __init__(self, sites: Sequence[str], start: torch.Tensor, variety: float, generator: torch.Generator) -> None:
        super().__init__()
        self.reads = tuple(sites)
        self.network = Perceptron([LATENT_SIZE * len(sites), HIDDEN_UNITS, len(start)], generator)
        weight, bias = self.network.layers[-1].parameters()
        with torch.no_grad():
            weight.mul_(variety)
            bias.copy_(start)

    def forward(self, values: Tensors) -> torch.Tensor:
        return self.network(_side_by_side([values[site] for site in self.reads]).float())


class _Response(Part):
    def __init__(self, parents: Sequence[Column], decode: Decoder) -> None:
        super().__init__()
        self.reads = tuple(parent.name for parent in parents)
        self.parents, self.decode, self.inputs = tuple(parents), decode, sum(map(width, parents))

    def features(self, values: Tensors) -> torch.Tensor:
        return _side_by_side([encode(parent, values[parent.name]) for parent in self.parents])


class ResponseNet(_Response):
    """One hidden layer of ReLUs on the observed parents. All of its weights are the unit's own."""

    @property
    def sizes(self) -> list[int]:
        """The lengths of the hidden layer's weights and biases, then of the output layer's."""
        return [self.inputs * HIDDEN_UNITS, HIDDEN_UNITS, self.decode.width * HIDDEN_UNITS, self.decode.width]

    def forward(self, weights: torch.Tensor, values: Tensors) -> torch.Tensor:
        inner, inner_bias, outer, outer_bias = weights.split(self.sizes, dim=-1)
        hidden = (_apply(inner, self.features(values)) + inner_bias).relu()
        return self.decode(_apply(outer, hidden) + outer_bias)


class LinearResponse(_Response):
    """Slopes that all units share, plus the unit's residual. With no parents, the residual is the value."""

    def __init__(self, parents: Sequence[Column], decode: Decoder) -> None:
        super().__init__(parents, decode)
        self.slopes = torch.nn.Parameter(torch.zeros(self.inputs, 1, dtype=torch.float32)) if parents else None

    def forward(self, residual: torch.Tensor, values: Tensors) -> torch.Tensor:
        return self.decode(residual if self.slopes is None else residual + self.features(values) @ self.slopes)


def compile_neural(
    graph: Graph, data: Data, restrictions: Restrictions = _UNRESTRICTED, *, seed: int = 0
) -> CausalModel:
    """The untrained neural causal model of a projected graph.

    Each hidden cause is one latent site, shared by its children. A variable with no hidden cause gets a site of its
    own. The data give only each column's kind, levels and scale.
    """
    causes = dict(graph.causes)
    for name in graph.observed:
        if not any(name in children for children in graph.causes.values()):
            causes[unused_name(f"{name}_noise", [*graph.nodes, *causes])] = frozenset([name])
    distribution = dist.Normal(*torch.tensor([0.0, 1.0], dtype=torch.float32))
    generator = torch.Generator().manual_seed(seed)
    mechanisms = [
        _mechanism(
            data.columns[name],
            [data.columns[parent] for parent in data.ordered(graph.parents(name))],
            [site for site, children in causes.items() if name in children],
            restrictions,
            generator,
        )
        for name in graph.observed
    ]
    return CausalModel(data.columns, [Latent(site, LATENT_SIZE, distribution) for site in causes], mechanisms)


def _mechanism(
    column: Column,
    parents: Sequence[Column],
    sites: Sequence[str],
    restrictions: Restrictions,
    generator: torch.Generator,
) -> Mechanism:
    decode = decoder(column, restrictions)
    centred = torch.zeros(decode.width, dtype=torch.float32)
    if column.name in restrictions.linear or not parents:
        return Mechanism(column.name, Hypernetwork(sites, centred, 1.0, generator), LinearResponse(parents, decode))
    net = ResponseNet(parents, decode)
    # The hidden layer starts with its kinks spread over the data, and the output layer at zero.
    inner, inner_bias, outer, _ = net.sizes
    start = [_normal(generator, inner), _normal(generator, inner_bias), centred.new_zeros(outer), centred]
    return Mechanism(column.name, Hypernetwork(sites, torch.cat(start), INITIAL_VARIETY, generator), net)


def _apply(weights: torch.Tensor, inputs: torch.Tensor) -> torch.Tensor:
    """Each unit's own matrix times its inputs, scaled so that the result does not grow with their number."""
    count = inputs.shape[-1]
    if count == 1:
        return weights * inputs
    return (weights.unflatten(-1, (-1, count)) * inputs.unsqueeze(-2)).sum(-1) / math.sqrt(count)


def _side_by_side(blocks: Sequence[torch.Tensor]) -> torch.Tensor:
    """Join the last dimensions. The others broadcast, as when only some sites are replayed from many samples."""
    if len(blocks) == 1:
        return blocks[0]
    if len({block.shape[:-1] for block in blocks}) > 1:
        shape = torch.broadcast_shapes(*(block.shape[:-1] for block in blocks))
        blocks = [block.expand(*shape, -1) for block in blocks]
    return torch.cat(list(blocks), dim=-1)


def _normal(generator: torch.Generator, *shape: int) -> torch.Tensor:
    return torch.randn(shape, generator=generator, dtype=torch.float32)
