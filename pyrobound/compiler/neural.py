"""The neural causal model: a mixture of response functions for each hidden cause.

    atom of cause h     k_h = the quantile at u_h of softmax(gate_h(context))
    variable v          v   = decode( sum over its causes h of  response_v(parents; k_h)  +  scale * noise_v )

Extreme models are mixtures of a few sharp response functions, which Gaussian noise through a network only approaches.
Shapes and equations are part of the response nets, so they hold at every dose and for any weights.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence

import pyro.distributions as dist
import torch

from pyrobound.assumptions import Restrictions
from pyrobound.compiler.layout import Cause, Equation, Layout, exponents, plan_layout
from pyrobound.compiler.model import CausalModel, Latent, Mechanism, Part, Tensors, natural
from pyrobound.compiler.neural_columns import Decoder, encode, side_by_side, width
from pyrobound.data import Column, Data
from pyrobound.graphs.mixed import Graph

Columns = Mapping[str, Column]

# Of the gates, and of the network that all atoms share.
HIDDEN_UNITS = 32
# How far atoms start from one another, and their noise's first scale, in standard deviations. They add up to about 1.
FIRST_VARIETY, FIRST_SCALE = 0.5, 0.45
# A monotone step starts at the square of this. At zero it would have no gradient.
FIRST_ROOT = 0.3
# The scale's limits. Below the least, gradients through the noise would vanish.
LOG_SCALES = math.log(0.003), math.log(100.0)

_UNRESTRICTED = Restrictions()


def normal(generator: torch.Generator, *shape: int) -> torch.Tensor:
    return torch.randn(shape, generator=generator, dtype=torch.float32)


def _zeros(*shape: int) -> torch.nn.Parameter:
    return torch.nn.Parameter(torch.zeros(shape, dtype=torch.float32))


class Perceptron(torch.nn.Module):
    """Affine layers with ReLUs between them. It starts from `generator`, where `nn.Linear` would use the global one."""

    def __init__(self, sizes: Sequence[int], generator: torch.Generator, leak: float = 0.0, gain: float = 1.0) -> None:
        """The last layer's weights start `gain` times their usual size."""
        super().__init__()
        pairs = list(itertools.pairwise(sizes))
        weights = [normal(generator, outputs, inputs) / math.sqrt(inputs) for inputs, outputs in pairs]
        self.weights = torch.nn.ParameterList([*weights[:-1], gain * weights[-1]])
        self.biases, self.leak = torch.nn.ParameterList(_zeros(outputs) for _, outputs in pairs), leak

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        for place, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            inputs = torch.nn.functional.leaky_relu(inputs, self.leak) if place else inputs
            inputs = torch.nn.functional.linear(inputs, weight, bias)
        return inputs


class Gate(torch.nn.Module):
    """The distribution of one cause's atoms."""

    def __init__(self, cause: Cause, columns: Columns, generator: torch.Generator) -> None:
        super().__init__()
        self.site, self.context = cause.site, {name: columns[name] for name in cause.context}
        self.context |= {natural(name): columns[name] for name in cause.tied}
        self.logits = _zeros(cause.atoms)
        if self.context:
            sizes = [sum(map(width, self.context.values())), HIDDEN_UNITS, cause.atoms]
            self.network = Perceptron(sizes, generator, gain=0.0)

    def log_probs(self, values: Tensors) -> torch.Tensor:
        features = [encode(column, values[key]) for key, column in self.context.items()]
        return (self.logits + self.network(side_by_side(features)) if features else self.logits).log_softmax(-1)

    def pick(self, log_probs: torch.Tensor, values: Tensors) -> torch.Tensor:
        return (log_probs.detach().exp().cumsum(-1)[..., :-1] <= values[self.site][..., :1].float()).sum(-1)

    def forward(self, values: Tensors) -> torch.Tensor:
        return self.pick(self.log_probs(values), values)


class Hypernetwork(Part):
    """Turns a unit's latent sites into an atom for each cause, which indexes the weights of its response nets."""

    def __init__(self, gates: Sequence[Gate]) -> None:
        super().__init__()
        self.gates = list(gates)  # the model registers them, since hypernetworks can share one
        self.reads = tuple(name for gate in gates for name in (gate.site, *gate.context))

    def forward(self, values: Tensors) -> list[torch.Tensor]:
        return [gate(values) for gate in self.gates]


class ResponseNet(Part):
    """An atom's weights are a location, a log scale and a gain on a network that all atoms share.

    They are the sum of what is `common`, of the atom's `offsets`, and of its `details`. Subclasses say how they
    depend on the parents.
    """

    common: torch.Tensor
    details: torch.Tensor

    def __init__(self, equation: Equation, columns: Columns, atoms: int, generator: torch.Generator) -> None:
        super().__init__()
        self.equation, self.column = equation, columns[equation.variable]
        self.decode = Decoder(self.column, equation.limits, equation.levels, equation.whole)
        self.others = {name: columns[name] for name in equation.others}
        self.others |= {natural(name): columns[name] for name in equation.tied}
        self.reads = (*self.others, *equation.inputs, *(axis.parent for axis in equation.axes), equation.noise)
        size, inputs = self.decode.width, sum(map(width, self.others.values()))
        self.offsets = _zeros(len(equation.causes), atoms, size + 2)
        self.offsets.data[..., :size] = FIRST_VARIETY * normal(generator, len(equation.causes), atoms, size)
        if inputs:
            self.slopes = _zeros(inputs, size)
        if inputs and equation.family != "linear":
            self.network = Perceptron([inputs, HIDDEN_UNITS, size], generator, gain=0.1)

    def weights(self, atoms: Sequence[torch.Tensor], values: Tensors) -> torch.Tensor:
        raise NotImplementedError

    def shared(self, features: torch.Tensor) -> torch.Tensor:
        return features @ self.slopes + self.network(features)

    def location_and_scale(self, weights: torch.Tensor, values: Tensors) -> tuple[torch.Tensor, torch.Tensor]:
        location, log_scale, gain = weights[..., : self.decode.width + 2].split([self.decode.width, 1, 1], -1)
        if self.others:
            shared = self.shared(side_by_side([encode(column, values[key]) for key, column in self.others.items()]))
            location = location + (shared if self.equation.family in ("linear", "additive") else (1 + gain) * shared)
        return location, (log_scale + math.log(FIRST_SCALE)).clamp(*LOG_SCALES).exp()

    def forward(self, atoms: Sequence[torch.Tensor], values: Tensors) -> torch.Tensor:
        location, scale = self.location_and_scale(self.weights(atoms, values), values)
        return self.decode.noisy(location, scale, values[self.equation.noise][..., 1:])

    def log_prob(self, atoms: Sequence[torch.Tensor], values: Tensors) -> torch.Tensor:
        """Of the variable's own entry in `values`, given the atoms and the parents."""
        location, scale = self.location_and_scale(self.weights(atoms, values), values)
        return self.decode.log_prob(location, scale, values[self.column.name])

    def _within_slopes(self, slopes: torch.Tensor, parents: Sequence[Column]) -> torch.Tensor:
        """Standardised slopes, one for each feature along the last dimension, cut to their limits."""
        limits = [
            [end * column.spread / self.column.spread for end in ends]
            for column, ends in zip(parents, self.equation.slopes, strict=True)
            for _ in range(width(column))
        ]
        return slopes.clamp(*torch.tensor(limits, dtype=slopes.dtype, device=slopes.device).T)


class Shape(torch.nn.Module):
    """Values at a row of knots, with each step from one to the next between its `least` and its `most`."""

    least: torch.Tensor
    most: torch.Tensor
    rises: torch.Tensor

    def __init__(self, least: torch.Tensor, most: torch.Tensor) -> None:
        super().__init__()
        knots = range(len(least) + 1)
        rises = torch.tensor([[(most[i:j] if i < j else -least[j:i]).sum() for j in knots] for i in knots])
        for name, each in {"least": least, "most": most, "rises": rises}.items():
            self.register_buffer(name, each, persistent=False)

    def forward(self, free: torch.Tensor) -> torch.Tensor:
        """From a level and a number for each step. A sine and a square reach their limits, and never saturate."""
        level, free = free[..., :1], free[..., 1:]
        low, high = self.least.nan_to_num(0, 0, 0), self.most.nan_to_num(0, 0, 0)
        half, square = (high - low) / 2, (free + FIRST_ROOT).square()
        between = low + half + half * (2 * free / half.clamp(min=1)).sin()
        steps = torch.where(
            self.least.isfinite(),
            torch.where(self.most.isfinite(), between, low + square),
            torch.where(self.most.isfinite(), high - square, free),
        )
        values = torch.nn.functional.pad(steps.cumsum(-1), (1, 0))
        return level + values - values.mean(-1, keepdim=True)

    def nearest(self, values: torch.Tensor) -> torch.Tensor:
        """The mean of McShane's envelopes of these values. It keeps any shape that they have along other axes."""
        return ((values.unsqueeze(-1) + self.rises).amin(-2) + (values.unsqueeze(-2) - self.rises).amax(-1)) / 2


class SplineResponse(ResponseNet):
    """Multilinear between knots, and constant beyond them. So a shape that holds at the knots holds everywhere."""

    def __init__(self, equation: Equation, columns: Columns, atoms: int, generator: torch.Generator) -> None:
        super().__init__(equation, columns, atoms, generator)
        self.sides = [len(axis.knots) for axis in equation.axes]
        self.common = _zeros(math.prod(self.sides), self.decode.width + 2)
        if self.sides and equation.family == "free":
            self.details = _zeros(len(equation.causes), atoms, *self.common.shape)
            self.details.data[..., : self.decode.width] = 0.01 * normal(generator, *self.details.shape[:-1], 1)
        for place, axis in enumerate(equation.axes):
            self.register_buffer(f"knots{place}", torch.tensor(axis.knots, dtype=torch.float64), persistent=False)
            if axis.steps:
                # Causes share each limit equally.
                steps = torch.tensor(axis.steps, dtype=torch.float32).T / self.column.spread / len(equation.causes)
                self.add_module(f"shape{place}", Shape(*steps))

    def shared(self, features: torch.Tensor) -> torch.Tensor:
        if self.equation.family != "linear":
            return super().shared(features)
        return features @ self._within_slopes(self.slopes.T, list(self.others.values())).T

    def _table(self) -> torch.Tensor:
        """The weights, by cause, atom and cell."""
        common = self.common / len(self.offsets)
        if self.equation.family != "free":
            common = torch.cat([common[:, :1], common[:1, 1:].expand(len(common), -1)], -1)
        table = common + getattr(self, "details", common.new_zeros(1, 1, 1, 1))
        for turn, place in enumerate(place for place, axis in enumerate(self.equation.axes) if axis.steps):
            cube, shape = table.unflatten(2, self.sides).movedim(2 + place, -1), getattr(self, f"shape{place}")
            location, rest = cube[..., :1, :], cube[..., 1:, :]
            location = shape.nearest(location) if turn else shape(location)
            cube = torch.cat([location, rest.mean(-1, keepdim=True).expand_as(rest)], -2)
            table = cube.movedim(-1, 2 + place).flatten(2, 1 + len(self.sides))
        return table + self.offsets.unsqueeze(2)

    def weights(self, atoms: Sequence[torch.Tensor], values: Tensors) -> torch.Tensor:
        table = self._table()
        if not self.sides:
            return sum((each[atom, 0] for each, atom in zip(table, atoms, strict=True)), table.new_zeros(()))
        cells, shares = atoms[0].new_zeros(1), table.new_ones(1)
        for place, axis in enumerate(self.equation.axes):
            knots, value = getattr(self, f"knots{place}"), values[axis.parent].unsqueeze(-1)
            left = torch.bucketize(value.detach().contiguous(), knots[1:-1], right=True)
            along = ((value - knots[left]) / (knots[left + 1] - knots[left])).clamp(0, 1).float()
            cells = side_by_side([cells * len(knots) + left + step for step in (0, 1)])
            shares = side_by_side([shares * (1 - along), shares * along])
        rows = (
            torch.nn.functional.embedding(atom.unsqueeze(-1) * len(self.common) + cells, each.flatten(0, 1))
            for each, atom in zip(table, atoms, strict=True)
        )
        return (sum(rows, table.new_zeros(())) * shares.unsqueeze(-1)).sum(-2)


class PolynomialResponse(ResponseNet):
    """An atom has coefficients of its own. A unit's polynomial is shrunk towards a constant to keep its range."""

    powers: torch.Tensor
    held: torch.Tensor

    def __init__(self, equation: Equation, columns: Columns, atoms: int, generator: torch.Generator) -> None:
        super().__init__(equation, columns, atoms, generator)
        self.inputs, powers = (
            [columns[name] for name in equation.inputs],
            exponents(len(equation.inputs), equation.degree),
        )
        self.common, self.details = _zeros(len(powers) + 2), _zeros(len(equation.causes), atoms, len(powers) - 1)
        self.register_buffer("powers", torch.tensor(powers[1:]), persistent=False)
        doses = dict(zip(equation.inputs, torch.tensor(equation.doses, dtype=torch.float64).T, strict=True))
        self.register_buffer("held", self.terms(doses), persistent=False)

    def terms(self, values: Tensors) -> torch.Tensor:
        return polynomial_terms(self.inputs, self.powers, values)

    def weights(self, atoms: Sequence[torch.Tensor], values: Tensors) -> torch.Tensor:
        """The value at these inputs comes first, and the coefficients last."""
        table = torch.cat([self.offsets, self.details], -1)
        found = sum((each[atom] for each, atom in zip(table, atoms, strict=True)), self.common)
        coefficients = self._within_slopes(found[..., 3:], self.inputs) if self.equation.slopes else found[..., 3:]
        moved = (coefficients * self.terms(values)).sum(-1, keepdim=True)
        return side_by_side([found[..., :1] + moved, found[..., 1:3], moved, coefficients])

    def forward(self, atoms: Sequence[torch.Tensor], values: Tensors) -> torch.Tensor:
        weights, column = self.weights(atoms, values), self.column
        location, scale = self.location_and_scale(weights, values)
        score = location + scale * values[self.equation.noise][..., 1:].float().clamp(1e-6, 1 - 1e-6).logit()
        held = score - weights[..., 3:4] + weights[..., 4:] @ self.held.T
        low, high = ((end - column.centre) / column.spread for end in self.equation.range)
        beyond = torch.maximum(
            held.amax(-1, keepdim=True) / max(high, 1e-6), held.amin(-1, keepdim=True) / min(low, -1e-6)
        )
        return self.decode(score / beyond.clamp(min=1))


def polynomial_terms(inputs: Sequence[Column], powers: torch.Tensor, values: Tensors) -> torch.Tensor:
    """Monomials of the standardised inputs, along the last dimension."""
    scores = side_by_side([encode(column, values[column.name]) for column in inputs]).unsqueeze(-2)
    return (scores**powers).prod(-1)


class NeuralModel(CausalModel):
    """A causal model that is all weights. Its `layout`, columns and `state_dict` are enough to build it again."""

    def __init__(self, layout: Layout, columns: Columns, seed: int = 0) -> None:
        generator, hypernetworks, mechanisms = torch.Generator().manual_seed(seed), {}, []
        gates = {cause.site: Gate(cause, columns, generator) for cause in layout.causes}
        sizes = dict.fromkeys(gates, 1)
        for equation in layout.equations:
            if equation.causes not in hypernetworks:
                hypernetworks[equation.causes] = Hypernetwork([gates[site] for site in equation.causes])
            kind = PolynomialResponse if equation.family == "polynomial" else SplineResponse
            response = kind(equation, columns, len(gates[equation.causes[0]].logits), generator)
            mechanisms.append(Mechanism(equation.variable, hypernetworks[equation.causes], response))
            # The first number picks the atom of a variable that has no hidden cause.
            sizes[equation.noise] = 1 + response.decode.width
        uniform = dist.Uniform(*torch.tensor([0.0, 1.0], dtype=torch.float64))
        super().__init__(columns, [Latent(*each, uniform) for each in sizes.items()], mechanisms, layout.doses)
        self.layout, self.gates = layout, torch.nn.ModuleList(gates.values())


def compile_neural(
    graph: Graph, data: Data, restrictions: Restrictions = _UNRESTRICTED, *, seed: int = 0
) -> NeuralModel:
    """The untrained neural causal model of a projected graph. The data give each column's kind, levels and knots."""
    return NeuralModel(plan_layout(graph, data, restrictions), data.columns, seed)
