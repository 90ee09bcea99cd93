"""Routes that no torch call shows."""

import random

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch

from pyrobound.graphs.text import parse
from pyrobound.model import read

RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(RNG.normal(size=(400, 3)), columns=["w", "x", "y"]).assign(site=np.minimum(np.arange(400) % 7, 5))
FRAME.loc[101, "site"] = 6


def graph_of(mean, columns=("w", "x", "y")):
    def model(y, **covariates):
        slope = pyro.sample("slope", dist.Normal(0.0, 100.0))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(slope * mean(**covariates), 1.0), obs=y)

    return read(model, FRAME, inputs={name: name for name in columns}, confounded=[]).graph.project()


UNTRACED = {
    "text": lambda w, x: w + float(f"{x.sum():.3f}"),
    "repr": lambda w, x: w + str(x).count("-"),
    "length": lambda w, x: w + len(x[x > 0]),
    "shape": lambda w, x: w * (x > 0).nonzero().shape[0],
    "length as a size": lambda w, x: w + torch.ones(len(x[x > 0])).sum(),
    "any": lambda w, x: 2 * w if (x > 99).any() else w,
    "all": lambda w, x: w if (x < 99).all() else -w,
}


@pytest.mark.parametrize("mean", UNTRACED.values(), ids=UNTRACED)
def test_an_edge_that_the_tape_lacks_is_refused_with_both_its_ends(mean):
    with pytest.raises(ValueError, match=r"'y' \(test_perturbation.py, line \d+\) changes with 'x', though"):
        graph_of(mean)


def test_a_length_that_mixes_the_rows_of_a_parent_is_interference():
    with pytest.raises(ValueError, match=r"'y' depends on other rows' values of 'x'"):
        graph_of(lambda w, x: w + x / len(x[x > 0]))


def test_a_hidden_cause_that_passes_through_a_length_is_refused():
    def model():
        with pyro.plate("rows", 30):
            u = pyro.sample("u", dist.Normal(0.0, 1.0))
            x = pyro.sample("x", dist.Normal(u, 1.0))
            pyro.sample("y", dist.Normal(x + torch.ones(len(u[u > 0])).sum(), 1.0))

    with pytest.raises(ValueError, match="'y'"):
        read(model, FRAME, confounded=[])


def test_a_test_of_all_rows_may_skip_work_on_the_same_column():
    assert graph_of(lambda w, x: torch.where(x > 99, 0.0, w) if (x > 99).any() else w) == parse("{w x} -> y")


@pytest.mark.parametrize("count", [lambda site: int(site.max()) + 1, lambda site: len(site.unique())])
def test_a_loop_over_levels_sees_the_rarest(count):
    def mean(w, x, site):
        return sum((site == level) * (x if level == 6 else w) for level in range(count(site)))

    assert graph_of(mean, ("w", "x", "y", "site")) == parse("{w x site} -> y")


class Simulator:
    def __init__(self, generator):
        self.generator = generator

    def __call__(self, w, x):
        return x if self.generator.random() < 1e-6 else w


OWN = np.random.default_rng(0)
RARE_BRANCHES = {
    "global": lambda w, x: x if OWN.random() < 1e-6 else w,
    "attribute": Simulator(np.random.RandomState(0)),
    "Python's": Simulator(random.Random(0)),
    "default": lambda w, x, draw=OWN.random: x if draw() < 1e-6 else w,
    "fresh": lambda w, x: x if np.random.default_rng().random() < 1e-6 else w,
}


@pytest.mark.parametrize("mean", RARE_BRANCHES.values(), ids=RARE_BRANCHES)
def test_a_rare_branch_on_a_generator_of_the_models_own_is_refused(mean):
    with pytest.raises(ValueError, match=r"random generator.*pyro\.sample"):
        graph_of(mean)
