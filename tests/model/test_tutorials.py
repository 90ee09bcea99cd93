"""Models in the manner of Pyro's and ChiRho's tutorials. Each expected graph is read off the model's equations."""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from chirho.observational.handlers import condition
from pyro.contrib import cevae
from pyro.distributions import transforms
from pyro.nn import PyroModule, PyroSample
from torch import nn

import pyrobound as pb
from pyrobound.graphs.text import parse

ROWS = 192
RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {name: RNG.integers(2, size=ROWS) * 1.0 for name in "zt"} | {name: RNG.normal(size=ROWS) for name in "abmy"}
).assign(county=RNG.integers(30, size=ROWS))
STANDARD = dist.Normal(0.0, 1.0)


@pytest.fixture(autouse=True)
def _seeded():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield


def arrows(graph):
    return {(tail, head) for tail, head in graph.project().edges if tail in graph.observed}


def check(model, text, frame=FRAME, **options):
    found, expected = pb.graph(model, frame, confounded=[], **options), parse(text)
    assert arrows(found) == arrows(expected)
    assert sorted(map(sorted, found.causes.values())) == sorted(map(sorted, expected.causes.values()))
    return found


def tensor(*names):
    return torch.tensor(FRAME[list(names)].to_numpy(), dtype=torch.float32).squeeze(-1)


def weights(name, *shape):
    return pyro.sample(name, STANDARD.expand(shape).to_event(len(shape)))


def structured_confounder(objects, instances):
    to_x, x_to_t, x_to_y, u_to_t = weights("to_x", 2, 2), weights("x_to_t", 2), weights("x_to_y", 2), weights("u_t", 2)
    effect, scale = weights("effect"), pyro.sample("scale", dist.HalfCauchy(torch.ones(2)).to_event(1))
    with pyro.plate("objects", objects, dim=-2):
        u = pyro.sample("u", STANDARD.expand([2]).to_event(1))
        with pyro.plate("instances", instances, dim=-1):
            x = pyro.sample("x", dist.Normal(u @ to_x, scale).to_event(1))
            t = pyro.sample("t", dist.Bernoulli(logits=torch.einsum("...k,k->...", x, x_to_t) + (u * u_to_t).sum(-1)))
            pyro.sample("y", dist.Normal(x @ x_to_y + effect * t + u[..., 0], 1.0))


@pytest.mark.parametrize("sizes", [(96, 2), (2, 96), (48, 4)], ids=str)
@pytest.mark.parametrize("style", ["simulator", "conditioned on the data", "conditioned on its inputs"])
def test_structured_latent_confounders(style, sizes):
    def conditioned(x, t, y):
        data = {"x": x.view(*sizes, 2), "t": t.view(sizes), "y": y.view(sizes)}
        return condition(structured_confounder, data=data)

    frame = FRAME.rename(columns={"a": "x[0]", "b": "x[1]"})
    model, inputs = {
        "simulator": (lambda: structured_confounder(*sizes), {}),
        "conditioned on the data": (lambda: whole(*sizes), {}),
        "conditioned on its inputs": (lambda **data: conditioned(**data)(*sizes), {"x": ["x[0]", "x[1]"]}),
    }[style]
    whole = conditioned(tensor("a", "b"), tensor("t"), tensor("y"))
    text = 'u [latent]; u -> {"x[0]" "x[1]" t y}; {"x[0]" "x[1]"} -> {t y}; t -> y'
    graph = check(model, text, frame, inputs=inputs and inputs | {"t": "t", "y": "y"})
    assert set(graph.parameters) == {"to_x", "x_to_t", "x_to_y", "u_t", "effect", "scale"}


def test_varying_intercepts_and_slopes():
    def model(county, t, y):
        factor = pyro.sample("factor", dist.LKJCholesky(2, torch.tensor(2.0)))
        spread = pyro.sample("spread", dist.HalfCauchy(torch.ones(2)).to_event(1))
        with pyro.plate("counties", len(county.unique())):
            line = pyro.sample("line", dist.MultivariateNormal(weights_of_all, scale_tril=spread[:, None] * factor))
        with pyro.plate("homes", len(y)):
            pyro.sample("t", dist.Bernoulli(logits=line[county, 0]), obs=t)
            pyro.sample("y", dist.Normal(line[county, 0] + line[county, 1] * t, 1.0), obs=y)

    weights_of_all = torch.zeros(2)
    check(model, "county -> {t y}; t -> y; t <-> y", inputs={name: name for name in ("county", "t", "y")})


@pytest.mark.parametrize("width", [8, 23, ROWS])
def test_pyros_own_cevae(width):
    config = {"feature_dim": 2, "latent_dim": width, "hidden_dim": width, "num_layers": 2, "outcome_dist": "normal"}
    inputs = {"x": ["a", "b"], "t": "t", "y": "y"}
    check(cevae.Model(config), "u [latent]; u -> {a b t y}; t -> y", FRAME.drop(columns="z"), inputs=inputs)


class Mediation(PyroModule):
    def __init__(self):
        super().__init__()
        self.to_t, self.to_m, self.to_y = (PyroModule[nn.Linear](width, 1) for width in (2, 3, 4))
        self.to_y.weight = PyroSample(STANDARD.expand([1, 4]).to_event(2))

    def forward(self, rows):
        with pyro.plate("rows", rows):
            known = torch.stack([pyro.sample(name, STANDARD) for name in "ab"], -1)
            t = pyro.sample("t", dist.Bernoulli(logits=self.to_t(known)[..., 0]))
            known = torch.cat([known, t[..., None]], -1)
            m = pyro.sample("m", dist.Normal(self.to_m(known)[..., 0], 1.0))
        mean = self.to_y(torch.cat([known, m[..., None]], -1))[..., 0]
        with pyro.plate("outcomes", rows):
            pyro.sample("y", dist.Normal(mean, 1.0))


@pytest.mark.parametrize("style", ["simulator", "of four", "conditioned", "dict"])
def test_mediation(style):
    plain, names = Mediation(), "abtmy"
    model, options = {
        "simulator": (plain, {"model_kwargs": {"rows": 50}}),
        "of four": (plain, {"model_kwargs": {"rows": 4}}),
        "conditioned": (condition(plain, data={k: tensor(k) for k in names}), {"model_kwargs": {"rows": ROWS}}),
        "dict": (lambda data: condition(plain, data=data)(len(data["t"])), {"inputs": {"data": {k: k for k in names}}}),
    }[style]
    assert not check(model, "{a b} -> {t m y}; t -> {m y}; m -> y", **options).hidden


@pytest.mark.parametrize("observed", [False, True])
def test_a_deep_structural_model_of_flows(observed):
    spline, shifts = transforms.spline(1), transforms.conditional_spline(1, context_dim=1)
    decoder, noise = nn.Sequential(nn.Linear(5, 16), nn.ELU(), nn.Linear(16, 1)), STANDARD.expand([1]).to_event(1)

    def model(a=None, m=None, y=None):
        with pyro.plate("rows", 16 if a is None else len(a)):
            a = pyro.sample("a", dist.TransformedDistribution(noise, [spline]), obs=a)
            m = pyro.sample("m", dist.ConditionalTransformedDistribution(noise, [shifts]).condition(a), obs=m)
            style = pyro.sample("style", STANDARD.expand([3]).to_event(1))
            pyro.sample("y", dist.Normal(decoder(torch.cat([a, m, style], -1)), 0.1).to_event(1), obs=y)

    check(model, "a -> {m y}; m -> y", inputs={name: [name] for name in "amy" if observed})


def filled(first, second):
    both = torch.zeros(len(first), 2)
    both[:, 0] = first
    both[..., 1] = second
    return both


PAIRS = {
    "stack": lambda *pair: torch.stack(pair, -1),
    "transpose": lambda *pair: torch.stack(pair).T,
    "cat": lambda *pair: torch.cat([each.unsqueeze(1) for each in pair], dim=1),
    "column_stack": lambda *pair: torch.column_stack(pair),
    "assignment": filled,
    "recorded": lambda *pair: pyro.deterministic("mean", torch.stack(pair, -1) + weights_of_both, event_dim=1),
}
weights_of_both = torch.tensor([1.0, 2.0])


def instrument(pair):
    def model(z, w, both):
        slopes, spread = weights("slopes", 4), pyro.sample("spread", dist.HalfCauchy(torch.ones(2)).to_event(1))
        factor = spread.diag_embed() @ pyro.sample("correlation", dist.LKJCholesky(2, torch.tensor(2.0)))
        with pyro.plate("rows", len(z)):
            mean = pair(slopes[0] * z + slopes[1] * w, slopes[2] * both[:, 0] + slopes[3] * w)
            pyro.sample("joint", dist.MultivariateNormal(mean, scale_tril=factor), obs=both)

    return model


@pytest.mark.parametrize("pair", PAIRS.values(), ids=PAIRS)
def test_one_bivariate_normal_for_treatment_and_outcome_keeps_the_exclusion(pair):
    graph = pb.graph(instrument(pair), FRAME, inputs={"z": "z", "w": "a", "both": ["m", "y"]})
    assert arrows(graph) == arrows(parse("z -> m -> y; a -> {m y}"))
    assert graph.component("m") == {"m", "y"}


def test_a_covariance_that_reads_the_instrument_breaks_the_exclusion():
    def model(z, both):
        mean, factor = torch.stack([z, both[:, 0]], -1), (1 + z)[:, None, None] * torch.eye(2)
        pyro.sample("joint", dist.MultivariateNormal(mean, scale_tril=factor), obs=both)

    check(model, "z -> {m y}; m -> y; m <-> y", inputs={"z": "z", "both": ["m", "y"]})


def test_a_reduced_form_is_refused_since_it_has_no_edge_for_the_effect():
    def model(z, both):
        pyro.sample("joint", dist.MultivariateNormal(z[:, None] * weights("slopes", 2), torch.eye(2)), obs=both)

    with pytest.raises(ValueError, match="One site gives both 'm' and 'y'"):
        pb.bound(model, FRAME, pb.ace("m", "y", 1, 0), inputs={"z": "z", "both": ["m", "y"]}, confounded=[])


def test_the_bayesian_instrument_model_gives_the_slope():
    rng = np.random.default_rng(0)
    z, w, u = rng.normal(size=(3, 4000))
    x = z + w + u
    data = pd.DataFrame({"z": z, "w": w, "x": x, "y": 2 * x - w + 3 * u + rng.normal(size=4000)})
    inputs = {"z": "z", "w": "w", "both": ["x", "y"]}
    result = pb.bound(instrument(PAIRS["stack"]), data, pb.ace("x", "y", 1, 0), inputs=inputs, assume=pb.Linear("y"))
    assert (result.lower, result.upper) == pytest.approx((2, 2), abs=0.15)
