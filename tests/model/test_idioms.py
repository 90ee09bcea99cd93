"""Minibatches of groups, transforms in obs=, parameters of modules, and counts of levels."""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.nn import PyroModule, PyroParam
from torch.nn.functional import one_hot

import pyrobound as pb

GROUPS, EACH = 32, 20
ROWS = GROUPS * EACH
DATA = pd.DataFrame(np.random.default_rng(0).random((ROWS, 3)), columns=["z", "t", "y"])


def graph(model, columns="ty"):
    return str(pb.graph(model, DATA, inputs={name: name for name in columns}, confounded=[]))


def normal(name, mean=0.0, obs=None):
    return pyro.sample(name, dist.Normal(mean, 1.0), obs=obs)


def in_minibatches(mean, batch):
    def model(t, y):
        with pyro.plate("groups", GROUPS, batch, dim=-2) as chosen:
            a, t, y = normal("a"), t.view(GROUPS, EACH)[chosen], y.view(GROUPS, EACH)[chosen]
            with pyro.plate("members", EACH, dim=-1):
                normal("y", a + mean(normal("t", a, t)), y)

    return model


@pytest.mark.parametrize("batch", [8, EACH])
def test_a_minibatch_of_groups_is_read_unless_its_rows_see_one_another(batch):
    assert graph(in_minibatches(torch.exp, batch)) == "a [latent]; a -> t; a -> y; t -> y"
    for mean in (lambda t: t.cumsum(-1), lambda t: t.roll(1, -1)):
        with pytest.raises(ValueError, match="other rows' values of 't'"):
            graph(in_minibatches(mean, batch))


def test_interference_names_the_column_that_is_mixed():
    with pytest.raises(ValueError, match=r"values of 'y' \(mean"):
        graph(lambda t, y: normal("seen", t, (y - y.mean()) / y.std()))


def test_a_coarsened_column_is_refused_in_a_minibatch():
    def model(t, y):
        with pyro.plate("rows", len(t), subsample_size=10) as rows:
            pyro.sample("high", dist.Bernoulli(logits=t[rows]), obs=(y[rows] > 0.5).float())

    with pytest.raises(ValueError, match="observes a value computed from 'y'"):
        graph(model)


def joint(transform):
    def model(z, t, y):
        with pyro.plate("rows", len(t)):
            both = dist.MultivariateNormal(torch.stack([z, t], -1), torch.eye(2))
            pyro.sample("both", both, obs=transform(torch.stack([t, y], -1)))

    return model


@pytest.mark.parametrize("transform", [torch.log1p, lambda both: (both - torch.tensor([0.5, 1.0])) / 2])
def test_a_matrix_may_be_transformed_column_by_column(transform):
    assert graph(joint(transform), "zty") == "t -> y; z -> t; t <-> y"


@pytest.mark.parametrize("transform", [lambda both: (both > 0.5).float(), lambda both: both.cumsum(-1)])
def test_a_matrix_may_not_be_coarsened_or_combined(transform):
    with pytest.raises(ValueError, match="observes a value computed from"):
        graph(joint(transform), "zty")


class Effects(PyroModule):
    def __init__(self, shape):
        super().__init__()
        self.u = PyroParam(torch.zeros(shape))

    def forward(self, t, y):
        with pyro.plate("groups", GROUPS, dim=-2), pyro.plate("members", EACH, dim=-1):
            t = normal("t", self.u, t.view(GROUPS, EACH))
            normal("y", self.u + t, y.view(GROUPS, EACH))


@pytest.mark.parametrize("shape", [(GROUPS, 1), (GROUPS, EACH)])
def test_a_modules_parameter_for_each_group_or_row_is_a_hidden_cause(shape):
    assert graph(Effects(shape)) == "u [latent]; t -> y; u -> t; u -> y"


@pytest.mark.parametrize("width", [GROUPS, EACH, ROWS])
def test_a_bias_as_long_as_a_group_is_no_hidden_cause(width):
    class Layer(PyroModule):
        def __init__(self):
            super().__init__()
            self.slope, self.bias = PyroParam(torch.linspace(0, 1, width)), PyroParam(torch.zeros(width))

        def forward(self, t, y):
            with pyro.plate("groups", GROUPS, dim=-2), pyro.plate("members", EACH, dim=-1):
                layer = (t.view(GROUPS, EACH, 1) * self.slope + self.bias).tanh()
                normal("y", layer.mean(-1), y.view(GROUPS, EACH))

    assert graph(Layer()) == "t -> y"


@pytest.mark.parametrize(
    "dose",
    [
        lambda t: 2 * t / int(t.max()),
        lambda t: t.unique(return_inverse=True)[1],
        lambda t: (one_hot(t) * torch.arange(3)).sum(-1),
    ],
)
def test_keep_sets_a_treatment_whose_levels_the_model_counts(dose):
    def model(t, y):
        with pyro.plate("rows", len(t)):
            normal("y", 1.0 * dose(t), y)

    data, options = DATA.assign(t=np.arange(ROWS) % 3), {"inputs": {"t": "t", "y": "y"}, "confounded": []}
    result = pb.bound(model, data, pb.ace("t", "y", 2, 1), assume=pb.Keep("y", search=()), **options)
    assert (result.lower, result.upper) == pytest.approx((1, 1))
