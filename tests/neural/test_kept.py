import copy

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.nn import PyroModule
from scipy.special import expit
from truth import coin, ends

import pyrobound as pb

ACE = pb.ace("x", "y")


class Audited(PyroModule):
    def __init__(self):
        super().__init__()
        self.net = PyroModule[torch.nn.Linear](3, 1)
        self.net.load_state_dict({"weight": torch.tensor([[0.8, 1.5, -0.5]]), "bias": torch.tensor([-0.2])})

    def forward(self, c):
        with pyro.plate("rows", len(c)):
            x = pyro.sample("x", dist.Bernoulli(logits=c))
            m = pyro.sample("m", dist.Normal(x + c, 1.0))
            pyro.sample("y", dist.Bernoulli(logits=self.net(torch.stack([x, m, c], -1))[:, 0]))


def test_a_fitted_classifier_is_audited_for_a_direct_effect_and_its_weights_do_not_move():
    rng, model = np.random.default_rng(0), Audited()
    c, noise = rng.normal(size=(2, 6000))
    x = coin(rng, expit(c))
    data, before = (
        pd.DataFrame({"c": c, "x": x, "m": x + 0.5 * c + noise, "y": rng.integers(2, size=6000)}),
        copy.deepcopy(model.state_dict()),
    )
    query, claim = pb.nde("x", "y", mediator="m"), pb.Keep("y", search=())
    result = pb.bound(model, data, query, assume=claim, inputs={"c": "c"}, confounded=[])
    score = 1.5 * (0.5 * c + noise) - 0.5 * c - 0.2
    assert (ends(result), result.status) == (
        pytest.approx([np.mean(expit(score + 0.8) - expit(score))] * 2, abs=0.005),
        "estimated",
    )
    assert all(torch.equal(value, before[name]) for name, value in model.state_dict().items())
    assert not pyro.get_param_store().keys()


def confounded(rows=5000):
    with pyro.plate("rows", rows):
        u, z = pyro.sample("u", dist.Normal(0.0, 1.0)), pyro.sample("z", dist.Bernoulli(0.5))
        x = pyro.sample("x", dist.Bernoulli(logits=4 * z - 2 + u))
        scale = pyro.param("scale", torch.tensor(3.0), constraint=dist.constraints.positive)
        pyro.sample(
            "y",
            dist.Normal(
                pyro.param("level", torch.tensor(9.0)) + pyro.param("slope", torch.tensor(-1.0)) * x + u, scale
            ),
        )


def instrumented(rows=6000):
    rng = np.random.default_rng(0)
    (u, noise), z = rng.normal(size=(2, rows)), rng.integers(2, size=rows)
    x = coin(rng, expit(6 * z - 3 + 2 * u))
    return pd.DataFrame({"z": z, "x": x, "y": 2 * x + u + 0.5 * noise})


def test_an_instrument_pins_down_parameters_that_start_wrong():
    result = pb.bound(confounded, instrumented(), ACE, assume=pb.Keep("y"))
    assert ends(result) == pytest.approx([2, 2], abs=0.15)
    assert result.verify()


def test_a_hidden_cause_that_could_hide_any_slope_leaves_no_confident_answer():
    """The residual is Gaussian at every slope, so every slope fits."""

    def model():
        u = pyro.sample("u", dist.Normal(0.0, 1.0))
        x = pyro.sample("x", dist.Normal(u, 1.0))
        slope, loading = pyro.param("slope", torch.tensor(0.0)), pyro.param("loading", torch.tensor(1.0))
        pyro.deterministic("y", slope * x + loading * u)

    u, noise = np.random.default_rng(0).normal(size=(2, 2000))
    data = pd.DataFrame({"x": u + noise, "y": 3 * u + noise})
    with pytest.raises(pb.Unused, match="has no strong instrument"):
        pb.bound(model, data, pb.ace("x", "y", 1, 0), assume=pb.Keep("y"))


def regression(X, t, y=None):
    weights = pyro.sample("weights", dist.Normal(0.0, 1.0).expand([2]).to_event(1))
    effect, level = pyro.sample("effect", dist.Normal(0.0, 0.01)), pyro.sample("level", dist.Normal(0.0, 1.0))
    with pyro.plate("rows", len(X)):
        pyro.sample("obs", dist.Bernoulli(logits=X @ weights + effect * t + level), obs=y)


def test_a_bayesian_regression_is_searched_with_its_priors_ignored_in_any_units():
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(2, 6000))
    x = coin(rng, expit(a))
    data = pd.DataFrame({"a": 1000 * a + 5000, "b": b, "x": x, "y": coin(rng, expit(a - b + x))})
    options = {"inputs": {"X": ["a", "b"], "t": "x", "y": "y"}, "confounded": []}
    result = pb.bound(regression, data, ACE, assume=pb.Keep("y"), **options)
    assert ends(result) == pytest.approx([np.mean(expit(a - b + 1) - expit(a - b))] * 2, abs=0.04)
    with pytest.raises(ValueError, match="has a prior and no value"):
        pb.bound(regression, data, ACE, assume=pb.Keep("y", search=["effect"]), **options)


def test_a_mechanism_that_cannot_fit_is_refuted_and_an_unknown_parameter_is_an_error():
    with pytest.raises(pb.Refuted, match=r"Keep\('y'\)"):
        pb.bound(confounded, instrumented(), ACE, assume=pb.Keep("y", search="slope"))
    with pytest.raises(ValueError, match="Did you mean 'slope'"):
        pb.bound(confounded, instrumented(), ACE, assume=pb.Keep("y", search="slop"))


class Wide(PyroModule):
    def __init__(self, width):
        super().__init__()
        self.net = PyroModule[torch.nn.Linear](width, 1)
        self.net.load_state_dict({"weight": torch.zeros(1, width), "bias": torch.zeros(1)})

    def forward(self, c):
        with pyro.plate("rows", len(c)):
            u, z = pyro.sample("u", dist.Normal(0.0, 1.0)), pyro.sample("z", dist.Bernoulli(0.5))
            x = pyro.sample("x", dist.Normal(z + u, 1.0))
            pyro.sample("y", dist.Normal(self.net(torch.cat([x[:, None], c], -1))[:, 0] + u, 0.5))


def test_a_modules_own_weights_are_searched_however_many_and_are_left_as_they_were():
    rng, names = np.random.default_rng(0), [f"c{place}" for place in range(18)]
    c, (u, noise, own), z = rng.normal(size=(2000, 18)), rng.normal(size=(3, 2000)), rng.integers(2, size=2000)
    data = pd.DataFrame(c, columns=names).assign(z=z, x=3 * z + u + own)
    data["y"], model = 1.5 * data.x + c @ np.linspace(-0.5, 0.5, 18) + u + 0.5 * noise, Wide(19)
    result = pb.bound(model, data, pb.ace("x", "y", 1, 0), assume=pb.Keep("y"), inputs={"c": names})
    assert ends(result) == pytest.approx([1.5, 1.5], abs=0.12)
    assert not model.net.weight.any()


def dosed():
    u, z = pyro.sample("u", dist.Normal(0.0, 1.0)), pyro.sample("z", dist.Normal(0.0, 1.0))
    x, scale = (
        pyro.sample("x", dist.Normal(z + u, 1.0)),
        pyro.param("scale", torch.tensor(2.0), dist.constraints.positive),
    )
    pyro.sample("y", dist.Normal(pyro.param("slope", torch.tensor(-1.0)) * x + u, scale))


def test_a_weak_instrument_leaves_a_wide_answer_and_a_dead_one_none():
    z, u, own, noise = np.random.default_rng(0).normal(size=(4, 5000))

    def bound(pull):
        x = pull * z + 0.7 * u + 0.5 * own
        data = pd.DataFrame({"z": z, "x": x, "y": 2 * x + u + 0.5 * noise})
        return pb.bound(dosed, data, pb.ace("x", "y", 1, 0), assume=pb.Keep("y"))

    # Two-stage least squares has a standard error of 1.12 / (0.1 * 5000**0.5) = 0.16.
    weak = bound(0.1)
    assert weak.lower < 2 < weak.upper
    assert weak.upper - weak.lower > 0.16
    with pytest.raises(pb.Unused, match="has no strong instrument"):
        bound(0.0)


def test_a_threshold_is_searched_though_it_has_no_gradient():
    def model():
        x = pyro.sample("x", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Normal(2.0 * (x > pyro.param("cut", torch.tensor(0.0))), 1.0))

    x, noise = np.random.default_rng(0).normal(size=(2, 1500))
    data, query = pd.DataFrame({"x": x, "y": 2 * (x > 0.5) + noise}), pb.ace("x", "y", 0.8, 0.2)
    assert ends(pb.bound(model, data, query, assume=pb.Keep("y"), confounded=[])) == pytest.approx([2, 2], abs=0.05)


def parameter(name, value, constraint=dist.constraints.real):
    return pyro.param(name, torch.tensor(value), constraint)


def test_an_end_is_followed_round_a_curved_ridge_on_which_the_query_turns_back():
    def model():
        z, u = pyro.sample("z", dist.Normal(0.0, 1.0)), pyro.sample("u", dist.Normal(0.0, 1.0))
        x = pyro.sample("x", dist.Normal(z + u, 1.0))
        mean = parameter("top", 1.0) * torch.tanh(parameter("rate", 0.5) * x) + parameter("loading", 1.0) * u
        pyro.sample("y", dist.Normal(mean, parameter("scale", 1.0, dist.constraints.positive)))

    own, noise, z, u = np.random.default_rng(1).normal(size=(4, 3000))
    data = pd.DataFrame({"z": z, "x": z + u + own, "y": 3 * np.tanh(z + u + own) + 2 * u + 0.5 * noise})
    result = pb.bound(model, data, pb.ace("x", "y", 1, 0), assume=pb.Keep("y"))
    lower, upper = result.confidence(0.999)
    assert 1 < lower < result.lower < 3 * np.tanh(1) < result.upper < upper < 4


@pytest.mark.parametrize(("centre", "unit"), [(2000, 1), (0, 1e-5)])
def test_a_true_line_is_not_refuted_for_its_units(centre, unit):
    def model():
        mean = parameter("level", 0.0) + parameter("slope", 0.0) * pyro.sample("x", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Normal(mean, parameter("scale", 1.0, dist.constraints.positive)))

    x, noise = np.random.default_rng(0).normal(size=(2, 1000))
    data, query = (
        pd.DataFrame({"x": centre + 5 * x, "y": unit * (2.5 * x + noise)}),
        pb.ace("x", "y", centre + 1, centre),
    )
    result = pb.bound(model, data, query, assume=pb.Keep("y"), confounded=[])
    assert ends(result) == pytest.approx([0.5 * unit] * 2, rel=0.08)


def test_a_true_mechanism_whose_valley_is_missed_is_not_refuted():
    def model():
        z, u = pyro.sample("z", dist.Normal(0.0, 1.0)), pyro.sample("u", dist.Normal(0.0, 1.0))
        x = pyro.sample("x", dist.Normal(z + 0.1 * u, 0.1))
        pyro.sample("y", dist.Normal(torch.sin(parameter("frequency", 1.0) * x) + 0.1 * u, 0.1))

    own, noise, z, u = np.random.default_rng(0).normal(size=(4, 500))
    x = z + 0.1 * (u + own)
    data = pd.DataFrame({"z": z, "x": x, "y": np.sin(40 * x) + 0.1 * (u + noise)})
    result = pb.bound(model, data, pb.ace("x", "y", 0.04, 0), assume=pb.Keep("y"))
    assert result.lower < np.sin(1.6) < result.upper
    assert any("may have missed some" in note for note in result.notes)
