"""A small neural network, which joins the stack on a GPU."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from pyrobound.data import Floats, Ints
from pyrobound.isolation import DEVICE
from pyrobound.nuisance.lines import TrainingSet

# Two layers of this width fit interactions among tens of covariates.
WIDTH, BATCH, LEARNING_RATE = 64, 1024, 0.01
# Training stops after this many rounds of this many steps, or once a round has not lowered the held-out loss.
MOST_ROUNDS, STEPS = 20, 50


@dataclass(frozen=True, eq=False)
class Network:
    """It rests on the processor, so that a result can go anywhere."""

    layers: nn.Module

    def __call__(self, numbers: Floats) -> Floats:
        with torch.no_grad():
            return self.layers(torch.as_tensor(numbers.T))[:, 0].double().numpy()


def fit_network(whole: TrainingSet, taught: Ints, held: Ints, seed: int) -> Network:
    torch.default_generator.manual_seed(seed)
    device, rng = DEVICE.get(), np.random.default_rng(seed)
    sizes = (len(whole.features.numbers), WIDTH), (WIDTH, WIDTH)
    layers = nn.Sequential(*(part for size in sizes for part in (nn.Linear(*size), nn.SiLU())), nn.Linear(WIDTH, 1))
    layers, arrays = layers.to(device), (whole.features.numbers.T, whole.target, whole.weight / whole.weight.mean())
    inputs, target, weight = (torch.as_tensor(each, dtype=torch.float32, device=device) for each in arrays)
    measure = nn.functional.binary_cross_entropy_with_logits if whole.binary else nn.functional.mse_loss

    def loss(rows: Ints) -> torch.Tensor:
        return (weight[rows] * measure(layers(inputs[rows])[:, 0], target[rows], reduction="none")).mean()

    optimiser, least = torch.optim.Adam(layers.parameters(), LEARNING_RATE), np.inf
    for _ in range(MOST_ROUNDS):
        for batch in rng.choice(taught, (STEPS, BATCH)):
            optimiser.zero_grad()
            with torch.enable_grad():
                loss(batch).backward()
            optimiser.step()
        if not (error := loss(held).item()) < least:
            break
        least = error
    return Network(layers.cpu())
