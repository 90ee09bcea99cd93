"""One end of the procedure of Hu et al. (2021): a model, a Wasserstein critic and a multiplier, updated in turn."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields

import torch

from pyrobound.compiler.model import CausalModel, Tensors, replay, unit_values
from pyrobound.compiler.neural import HIDDEN_UNITS, Perceptron
from pyrobound.compiler.neural_columns import encode
from pyrobound.data import Column
from pyrobound.problem import Problem

# The paper's threshold on the critic's distance.
SLACK = 0.001
# The authors' code pairs a clip of 0.02 with a slack of 0.00014. The distance grows as the cube of the clip, so this
# clip gives the paper's slack the same meaning.
WEIGHT_CLIP = 0.04
# In the authors' code, the query's gradient is at most this share of the fit's.
QUERY_SHARE = 0.1
# The multiplier's first value and step size in the authors' code.
FIRST_MULTIPLIER = 0.1
MULTIPLIER_RATE = 5e-5
# The clipped gradient is proportional to the multiplier, so training would stop at zero. The authors' code treats
# a value this small as zero.
LEAST_MULTIPLIER = 0.001
# With plain ReLUs and clipped weights, all of a critic's units can die, and then every model counts as feasible.
CRITIC_LEAK = 0.2
# At the authors' 3e-4, the ends are still moving when the default schedule stops.
MODEL_RATE = 1e-3
# A critic that is no faster than the model chases it in circles, most of all on discrete data.
CRITIC_RATE = 5e-3
# Updates of the critic alone before a check, so that a model cannot pass because its critic lags behind.
CATCH_UP = 10


@dataclass(frozen=True)
class Schedule:
    """How long each end is trained. A round is `updates` mini-batches, and then one check of the fit."""

    settling: int = 50  # rounds before any iterate counts, for the critic's loss to become stable
    iterates: int = 50  # feasible iterates that make an end, as in the paper
    rounds: int = 400  # the most for one end; about twice what the paper's nonlinear model needs
    updates: int = 10  # half of one of the authors' epochs, so that feasible iterates are found sooner
    batch: int = 512  # as in the authors' code
    units: int = 4096  # for a check; the authors' code uses 2000

    def __post_init__(self) -> None:
        for field in fields(self):
            value, least = getattr(self, field.name), 0 if field.name == "settling" else 1
            if not isinstance(value, int) or value < least:
                raise ValueError(f"The schedule has {field.name}={value!r}. Give a whole number, {least} or more.")


@dataclass(frozen=True)
class CriticSample:
    """The data as the critic sees them."""

    columns: Mapping[str, Column]
    features: torch.Tensor
    weight: torch.Tensor
    cumulative: torch.Tensor

    @classmethod
    def of(cls, problem: Problem) -> CriticSample:
        data = problem.data
        values = {name: torch.tensor(column) for name, column in data.values.items()}
        weight = torch.tensor(data.weight)
        return cls(data.columns, _features(data.columns, values), weight.float(), weight.cumsum(0)[:-1])

    def draw(self, n: int, generator: torch.Generator) -> torch.Tensor:
        places = torch.rand(n, generator=generator, dtype=torch.float64)
        return self.features[torch.searchsorted(self.cumulative, places)]


class Game:
    """Minimises `sign` times the effect, subject to the critic's distance being at most `SLACK`."""

    def __init__(
        self, problem: Problem, sample: CriticSample, model: CausalModel, sign: float, generator: torch.Generator
    ) -> None:
        self.problem, self.sample, self.model, self.sign, self.generator = problem, sample, model, sign, generator
        self.critic = Perceptron([sample.features.shape[1], HIDDEN_UNITS, HIDDEN_UNITS, 1], generator, CRITIC_LEAK)
        self.multiplier = torch.tensor(FIRST_MULTIPLIER, dtype=torch.float32)
        self._model_weights, self._critic_weights = list(model.parameters()), list(self.critic.parameters())
        self._model_optimizer = torch.optim.RMSprop(self._model_weights, lr=MODEL_RATE, foreach=True)
        self._critic_optimizer = torch.optim.RMSprop(self._critic_weights, CRITIC_RATE, maximize=True, foreach=True)
        self._multiplier_optimizer = torch.optim.RMSprop([self.multiplier], lr=MULTIPLIER_RATE, maximize=True)
        self._clip_critic()

    def update(self, batch: int) -> None:
        """Update the critic, the multiplier and the model on one mini-batch."""
        latents = self._noise(batch)
        generated = self._generate(latents)
        distance = self._update_critic(generated.detach())

        self.multiplier.grad = distance - SLACK
        self._multiplier_optimizer.step()
        self.multiplier.clamp_(min=LEAST_MULTIPLIER)

        fit = -self.multiplier * self.critic(generated).mean()
        query = self.sign * effect(self.problem, self.model, latents) / self.sample.columns[self.problem.outcome].spread
        pulls = (torch.autograd.grad(loss, self._model_weights, materialize_grads=True) for loss in (fit, query))
        for weight, gradient in zip(self._model_weights, clipped_sum(*pulls), strict=True):
            weight.grad = gradient
        self._model_optimizer.step()

    def distance(self, latents: Tensors, batch: int) -> float:
        """The critic's distance between all the data and the model, on these units."""
        with torch.no_grad():
            generated = self._generate(latents)
        for _ in range(CATCH_UP):
            self._update_critic(generated[torch.randint(len(generated), (batch,), generator=self.generator)])
        with torch.no_grad():
            return abs(float(self.sample.weight @ self.critic(self.sample.features) - self.critic(generated).mean()))

    def _noise(self, n: int) -> dict[str, torch.Tensor]:
        return {
            latent.name: torch.randn(n, latent.size, generator=self.generator, dtype=torch.float32)
            for latent in self.model.latents
        }

    def _generate(self, latents: Tensors) -> torch.Tensor:
        return _features(self.sample.columns, replay(self.model, latents))

    def _update_critic(self, generated: torch.Tensor) -> torch.Tensor:
        """One step of ascent. Returns the distance from before the step."""
        scores = self.critic(torch.stack([self.sample.draw(len(generated), self.generator), generated]))
        distance = (scores[0] - scores[1]).mean()
        self._critic_optimizer.zero_grad()
        distance.backward()
        self._critic_optimizer.step()
        self._clip_critic()
        return distance.detach()

    def _clip_critic(self) -> None:
        with torch.no_grad():
            for weight in self._critic_weights:
                weight.clamp_(-WEIGHT_CLIP, WEIGHT_CLIP)


def effect(problem: Problem, model: CausalModel, latents: Tensors) -> torch.Tensor:
    """The model's average effect over these units."""
    return unit_values(model, latents, problem.expression).mean()


def clipped_sum(fit: Sequence[torch.Tensor], query: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Adaptive gradient clipping: cut each tensor of the query's gradient to the fit's length, and add a share.

    >>> clipped_sum([torch.tensor([2.0, 0.0])], [torch.tensor([0.0, 50.0])])
    [tensor([2.0000, 0.2000])]
    """
    fit_length, query_length = (torch.stack([part.norm() for part in parts]) for parts in (fit, query))
    shares = QUERY_SHARE * torch.where(query_length > fit_length, fit_length / query_length, 1.0)
    return [torch.add(own, other, alpha=share) for own, other, share in zip(fit, query, shares.tolist(), strict=True)]


def _features(columns: Mapping[str, Column], values: Tensors) -> torch.Tensor:
    return torch.cat([encode(column, values[name]) for name, column in columns.items()], dim=-1)
