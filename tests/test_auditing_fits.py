"""Every kind of fit gives its own draws, and a guide that was never trained is refused."""

import arviz
import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
import xarray
from pyro.infer import MCMC, NUTS, SVI, Trace_ELBO, autoguide
from pyro.nn import PyroModule

import pyrobound as pb

RNG = np.random.default_rng(0)
DATA = pd.DataFrame({"t": np.arange(60) % 2 * 1.0}).assign(y=lambda data: 2 * data.t + 0.1 * RNG.normal(size=60))
T, Y = (torch.tensor(DATA[name].to_numpy(), dtype=torch.float32) for name in "ty")
CHAINS = RNG.normal(size=(2, 3, 2))


@pytest.fixture(autouse=True)
def own_state():
    with torch.random.fork_rng(), pyro.get_param_store().scope():
        torch.manual_seed(0)
        yield


def line(t, y=None):
    w = pyro.sample("w", dist.Normal(0.0, 5.0).expand([2]).to_event(1))
    with pyro.plate("rows", len(t)):
        pyro.sample("y", dist.Normal(w[0] + w[1] * t, 0.1), obs=y)


def audit(fit, model=line, **options):
    options = {"inputs": {"y": "y", "t": "t"}, "confounded": [("t", "y")], "draws": 20, "time_limit": 0} | options
    return pb.audit(model, options.pop("data", DATA), pb.ace("t", "y"), fit, **options).draws


def train(guide, model=line):
    svi = SVI(model, guide, pyro.optim.ClippedAdam({"lr": 0.3, "lrd": 0.97}), Trace_ELBO())
    for _ in range(100):
        svi.step(T, Y)
    return svi


POSTERIOR = xarray.Dataset({"w": (("chain", "draw", "w_dim"), CHAINS)})


@pytest.mark.parametrize(
    "fit",
    [
        {"w": torch.tensor(CHAINS)},
        {"w": CHAINS.reshape(6, 1, 2)},
        POSTERIOR.stack(sample=("chain", "draw")),
        xarray.DataTree.from_dict({"posterior": POSTERIOR}),
        arviz.InferenceData(posterior=POSTERIOR) if arviz.__version__.startswith("0.") else POSTERIOR,
    ],
    ids=["by chain", "as Predictive gives them", "stacked", "DataTree", "InferenceData"],
)
def test_draws_may_come_in_any_layout(fit):
    np.testing.assert_allclose(audit(fit), CHAINS[..., 1].ravel(), atol=1e-5)


@pytest.mark.parametrize(
    ("fit", "message"),
    [
        ({"w": np.zeros((9, 3))}, r"shape \(9, 3\), and the site has shape \(2,\)"),
        ({"w": np.zeros(2)}, "fewer than two draws"),
        (xarray.DataTree.from_dict({"prior": POSTERIOR}), "no posterior group"),
        (MCMC(NUTS(line), 5), r"run\(\) first"),
        (line, "the model itself"),
    ],
)
def test_what_is_no_posterior_is_refused(fit, message):
    with pytest.raises(ValueError, match=message):
        audit(fit)


def difference(t, y):
    pyro.sample("w", dist.Delta(torch.stack([y[t == 0].mean(), y[t == 1].mean() - y[t == 0].mean()]), event_dim=1))


@pytest.mark.parametrize(
    "guide",
    [
        lambda treated, outcome: difference(treated, outcome),
        lambda t, outcome=None: difference(t, outcome),
        lambda y, t: difference(t, y),
        lambda *args: difference(*args),
        lambda **kwargs: difference(**kwargs),
        lambda: difference(T, Y),
    ],
)
def test_a_guide_may_name_its_arguments_in_its_own_way(guide):
    np.testing.assert_allclose(audit(guide, draws=4), DATA.groupby("t").y.mean().diff()[1], atol=1e-5)


def test_handlers_around_a_model_do_not_hide_the_order_of_its_arguments():
    found = audit(lambda treated, outcome: difference(treated, outcome), pyro.poutine.scale(line, 0.5), draws=4)
    np.testing.assert_allclose(found, DATA.groupby("t").y.mean().diff()[1], atol=1e-5)


def by_hand(t, y):
    scale = pyro.param("scale", torch.ones(2) / 10, constraint=dist.constraints.positive)
    pyro.sample("w", dist.Normal(pyro.param("loc", torch.randn(2)), scale).to_event(1))


GUIDES = {
    "by hand": lambda: by_hand,
    "normal": lambda: autoguide.AutoNormal(line, init_scale=0.2),
    "multivariate": lambda: autoguide.AutoMultivariateNormal(line),
    "messenger": lambda: autoguide.AutoNormalMessenger(line),
}


@pytest.mark.parametrize("make", GUIDES.values(), ids=GUIDES)
def test_a_guide_is_refused_until_it_is_trained_and_may_then_be_loaded(make):
    guide = make()
    with pytest.raises(ValueError, match="never trained"):
        audit(guide)
    guide(T, Y)
    with pytest.raises(ValueError, match="never trained"):
        audit(guide)
    assert audit(train(guide)).mean() == pytest.approx(2, abs=0.2)
    assert audit(make()).mean() == pytest.approx(2, abs=0.2)


def test_an_initial_value_that_the_store_trains_in_place_is_not_taken_for_untrained():
    start = torch.zeros(2)

    def guide(t, y):
        pyro.sample("w", dist.Delta(pyro.param("loc", start), event_dim=1))

    assert audit(train(guide)).mean() == pytest.approx(2, abs=0.1)


def test_a_models_own_parameters_must_still_be_in_the_store():
    def model(t, y):
        line(t * pyro.param("unit", torch.tensor(1.0)), y)

    svi = train(autoguide.AutoNormal(model), model)
    pyro.clear_param_store()
    with pytest.raises(ValueError, match="does not hold 'unit'"):
        audit(svi, model)


@pytest.mark.parametrize("local", [False, True])
def test_an_elbo_module_gives_its_guides_draws(local):
    class Line(PyroModule):
        def forward(self, t, y):
            line(t, y)

    with pyro.settings.context(module_local_params=local):
        model = Line()
        loss = Trace_ELBO()(model, guide := autoguide.AutoNormal(model, init_scale=0.01))
        loss(T, Y)
        with pytest.raises(ValueError, match="never trained"):
            audit(loss, model)
        optimiser = torch.optim.Adam(loss.parameters(), lr=0.1)
        for _ in range(10):
            optimiser.zero_grad()
            loss(T, Y).backward()
            optimiser.step()
        assert audit(loss, model).mean() == pytest.approx(guide.median()["w"][1].item(), abs=0.02)


def test_a_network_with_its_initial_weights_is_refused():
    network = torch.nn.Sequential(torch.nn.Linear(1, 64), torch.nn.Tanh(), torch.nn.Linear(64, 2))

    def guide(t, y):
        pyro.sample("w", dist.Delta(pyro.module("network", network)(y.mean()[None]), event_dim=1))

    with pytest.raises(ValueError, match="never trained"):
        audit(guide)
    assert audit(train(guide)).mean() == pytest.approx(network(Y.mean()[None])[1].item(), abs=1e-3)


def test_a_subsampled_guide_gives_each_row_its_own_hidden_cause():
    def model(x, t, y):
        with pyro.plate("rows", len(t), subsample_size=25) as at:
            u = pyro.sample("u", dist.Normal(0.0, 1.0))
            pyro.sample("x", dist.Normal(u, 0.1), obs=x[at])
            pyro.sample("y", dist.Normal(t[at] * u * x[at], 1.0), obs=y[at])

    def guide(proxy, treated, outcome):
        with pyro.plate("rows", len(proxy), subsample_size=25) as at:
            pyro.sample("u", dist.Delta(proxy[at]))

    data = DATA.assign(x=np.linspace(0, 3, 60))
    found = audit(guide, model, data=data, inputs={name: name for name in "xty"}, draws=4)
    np.testing.assert_allclose(found, np.mean(data.x**2), rtol=1e-4)


def test_a_derived_column_in_a_dict_follows_the_treatment_and_reaches_the_guide():
    def model(batch):
        slopes = pyro.sample("slopes", dist.Normal(0.0, 5.0).expand([3]).to_event(1))
        with pyro.plate("rows", len(batch["y"])):
            pyro.sample("y", dist.Normal(batch["X"] @ slopes, 1.0), obs=batch["y"])

    def guide(batch):
        assert batch["X"].shape[1] == 3
        pyro.sample("slopes", dist.Delta(torch.tensor([1.0, 0.5, 2.0]), event_dim=1))

    rng = np.random.default_rng(0)
    t, w = 1.0 * rng.integers(2, size=300), rng.normal(1.5, size=300)
    data = pd.DataFrame({"t": t, "w": w, "y": t + w / 2 + 2 * t * w + rng.normal(size=300)})
    inputs = {"batch": {"X": ["t", "w", lambda t, w: t * w], "y": "y"}}
    found = pb.audit(model, data, pb.ace("t", "y"), guide, inputs=inputs, confounded=[("t", "y")], draws=8)
    assert found.draws == pytest.approx(1 + 2 * w.mean(), abs=1e-3)
