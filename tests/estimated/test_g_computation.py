import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats
from scipy.special import expit
from truth import coin, ends

import pyrobound as pb

X, Y = pb.Var("x"), pb.Var("y")


def mediated(rows=6000):
    rng = np.random.default_rng(0)
    c, shared, first, second, noise = rng.normal(size=(5, rows))
    x = coin(rng, expit(c))
    one, two = 0.5 * x + 0.5 * c + first, -0.4 * x + second
    return pd.DataFrame({"c": c, "x": x, "m[0]": one + 0.5 * shared, "m[1]": two + 0.5 * shared}).assign(
        y=lambda frame: x + 2 * frame["m[0]"] + frame["m[1]"] + c + 0.5 * noise
    )


def model(c):
    with pyro.plate("rows", len(c)):
        x = pyro.sample("x", dist.Bernoulli(logits=c))
        m = pyro.sample("m", dist.MultivariateNormal((x + c)[:, None].expand(-1, 2), torch.eye(2)))
        pyro.sample("y", dist.Normal(x + m.sum(-1) + c, 1.0))


def test_natural_effects_through_a_site_with_an_event_shape():
    asked = [
        pb.nde("x", "y", mediator="m"),
        pb.nie("x", "y", mediator=["m[0]", "m[1]"]),
        pb.cde("x", "y", at={"m": [0.2, 0]}),
    ]
    found = pb.bound(model, mediated(), asked, inputs={"c": "c"}, confounded=[])
    for result, truth in zip(found.values(), [1, 0.6, 1], strict=True):
        assert (ends(result), result.status) == (pytest.approx([truth] * 2, abs=0.15), "estimated")
        assert result.verify()


def test_doses_events_and_shifts_are_estimated_and_never_extrapolated():
    c, first, second = np.random.default_rng(0).normal(size=(3, 6000))
    data = pd.DataFrame({"c": c, "x": 0.3 * c + first}).assign(y=lambda frame: frame.x + c + second)
    asked = [pb.E(Y.do(x=0.5)), pb.P(Y.do(x=0.5) > 1), pb.E(Y.do(x=0.5 * X + 0.2)), pb.E(Y.do(x=X + 10))]
    *near, far = pb.bound("c -> {x y}; x -> y", data, asked).values()
    for result, truth in zip(near, [0.5, stats.norm.sf(0.5 / 2**0.5), 0.2], strict=True):
        assert ends(result) == pytest.approx([truth] * 2, abs=0.07)
    assert ends(far) == pytest.approx([data.y.min(), data.y.max()])
