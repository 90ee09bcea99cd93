"""Audits of models in many idioms, against the query worked out by hand from each draw."""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy.special import expit

import pyrobound as pb

ROWS = 400
SLOPES = torch.tensor([0.3, 0.4, 0.5, 0.6])
B, ACE = SLOPES.double().numpy(), pb.ace("t", "y")
# So little noise that each draw's effect is known exactly.
STILL = 1e-6


def frame(outcome=lambda z: z, rows=ROWS):
    rng = np.random.default_rng(0)
    x, t = rng.normal(1, 0.2, rows), rng.integers(2, size=rows) * 1.0
    return pd.DataFrame({"x": x, "t": t, "y": outcome(x + 0.5 * t + 0.1 * rng.normal(size=rows))})


DATA = frame()
X = DATA.x.to_numpy()


def audit(model, data=DATA, query=ACE, fit=None, **options):
    options = {"inputs": {name: name for name in "xty"}, "confounded": [("t", "y")], "time_limit": 0} | options
    return pb.audit(model, data, query, fit or {"b": SLOPES}, **options)


def slope():
    return pyro.sample("b", dist.Normal(0.0, 1.0))


def observing(transform, noise=STILL):
    def model(x, t, y):
        b = slope()
        with pyro.plate("rows", len(t)):
            pyro.sample("seen", dist.Normal(x + b * t, noise), obs=transform(y))

    return model


@pytest.mark.parametrize(
    ("transform", "inverse"),
    [
        (torch.log, np.exp),
        (lambda y: torch.log10(y + 1), lambda z: 10**z - 1),
        (lambda y: (y - 50) / 1000, lambda z: 50 + 1000 * z),
        (torch.sqrt, np.square),
        (torch.logit, expit),
        (lambda y: 1 / y, lambda z: 1 / z),
        (lambda y: -y, np.negative),
    ],
)
def test_a_transform_in_obs_is_undone(transform, inverse):
    expected = [np.mean(inverse(X + b) - inverse(X)) for b in B]
    np.testing.assert_allclose(audit(observing(transform), frame(inverse)).draws, expected, rtol=1e-3)


def test_the_noise_passes_through_the_inverse_far_beyond_the_data():
    found = audit(observing(torch.log, 1.0), frame(np.exp))
    assert found.draws.mean() == pytest.approx(np.exp(X + 0.5).mean() * np.expm1(B).mean(), rel=0.03)


def test_a_transform_may_depend_on_the_draw():
    def model(x, t, y):
        b = slope()
        with pyro.plate("rows", len(t)):
            pyro.sample("seen", dist.Normal(x + t, STILL), obs=(y**b - 1) / b)

    expected = [np.mean((1 + b * (X + 1)) ** (1 / b) - (1 + b * X) ** (1 / b)) for b in B]
    np.testing.assert_allclose(audit(model).draws, expected, rtol=1e-3)


def test_a_transformed_treatment_and_mediator_reach_both_their_sites_and_their_arguments():
    def model(x, t, y):
        b = slope()
        with pyro.plate("rows", len(t)):
            logged = pyro.sample("logged", dist.Normal(0.0, 1.0), obs=t.log())
            root = pyro.sample("root", dist.Normal(1 + b * logged, STILL), obs=x.sqrt())
            pyro.sample("y", dist.Normal(x + root, STILL), obs=y)

    root = 1 + B * np.log(2)
    found = audit(model, DATA.assign(t=DATA.t + 1), pb.ace("t", "y", 2, 1))
    np.testing.assert_allclose(found.draws, root**2 + root - 2, rtol=1e-3)


@pytest.mark.parametrize(
    ("levels", "site", "expected"),
    [
        ([0, 1], lambda z, y: (dist.Bernoulli(z), 1 - y), -B),
        ([2, 7], lambda z, y: (dist.Bernoulli(z), (y == 7).float()), 5 * B),
        ([3, 5], lambda z, y: (dist.Poisson(0.01 + 9 * z), (y - 3) / 2), 18 * B),
    ],
)
def test_a_recoded_discrete_outcome_is_decoded(levels, site, expected):
    def model(x, t, y):
        distribution, seen = site(slope().clamp(0, 1) * t + 0 * x, y)
        with pyro.plate("rows", len(t)):
            pyro.sample("seen", distribution, obs=seen)

    found = audit(model, DATA.assign(y=np.array(levels)[(X > 1) * 1]))
    assert found.draws.mean() == pytest.approx(expected.mean(), rel=0.04)


@pytest.mark.parametrize(
    ("transform", "outcome", "reason"),
    [(torch.square, lambda z: z - 1.2, "is not monotone"), (lambda y: y.sqrt() + 1, np.square, "cannot give")],
)
def test_what_cannot_be_inverted_is_refused(transform, outcome, reason):
    with pytest.raises(ValueError, match=f"a function of 'y' that {reason}"):
        audit(observing(transform), frame(outcome, 60))


def test_a_covariate_needs_no_inverse():
    def model(x, t, y):
        b = slope()
        with pyro.plate("rows", len(t)):
            pyro.sample("squared", dist.Exponential(1.0), obs=(x - 1) ** 2)
            pyro.sample("y", dist.Normal(b * x * t, STILL), obs=y)

    np.testing.assert_allclose(audit(model).draws, B * X.mean(), rtol=1e-4)


def indexed(x, t, y):
    b = slope()
    with pyro.plate("rows", len(t), subsample_size=150) as at:
        u = pyro.sample("u", dist.Normal(torch.zeros(150), 1.0))
        pyro.sample("y", dist.Normal(b * x[at] * t[at] + u, STILL), obs=y[at])


def subsampled(x, t, y):
    b = slope()
    with pyro.plate("rows", len(t), subsample_size=150):
        x, t, y = (pyro.subsample(each, event_dim=0) for each in (x, t, y))
        pyro.sample("y", dist.Normal(b * x * t, STILL), obs=y)


def scaled(x, t, y):
    b = slope()
    with pyro.plate("rows", 10_000, subsample_size=len(t)):
        pyro.sample("y", dist.Normal(b * x * t, STILL), obs=y)


def by_arm(x, t, y):
    b = slope()
    pyro.sample("treated", dist.Normal(b * x[t == 1], STILL), obs=y[t == 1])
    pyro.sample("control", dist.Normal(0.0, STILL), obs=y[t == 0])


def masked(x, t, y):
    b = slope()
    with pyro.plate("rows", len(t)):
        pyro.sample("treated", dist.Normal(b * x, STILL).mask(t == 1), obs=y)
        with pyro.poutine.mask(mask=t == 0):
            pyro.sample("control", dist.Normal(0.0, STILL), obs=y)


def with_obs_mask(x, t, y):
    b = slope()
    with pyro.plate("rows", len(t)):
        pyro.sample("y", dist.Normal(b * x * t, STILL), obs=y, obs_mask=~y.isnan())


def column_shaped(x, t, y):
    pyro.sample("y", dist.Normal(slope() * (x * t)[:, None], STILL).to_event(2), obs=y[:, None])


def joint(x, t, y):
    mean = torch.stack([x, slope() * x * t], -1)
    with pyro.plate("rows", len(t)):
        pyro.sample("both", dist.MultivariateNormal(mean, torch.eye(2)), obs=torch.stack([t, y], -1))


def described(x, t, y):
    b = slope()
    with pyro.plate("rows", len(t)):
        x = pyro.sample("x", dist.Normal(-5.0, 1.0), obs=x)
        t = pyro.sample("t", dist.Bernoulli(logits=x), obs=t)
        pyro.sample("y", dist.Normal(b * x * t, 1.0), obs=y)


@pytest.mark.parametrize(
    "model", [indexed, subsampled, scaled, by_arm, masked, with_obs_mask, column_shaped, joint, described]
)
def test_every_spelling_of_a_model_gives_the_effect_in_the_rows_own_covariates(model):
    np.testing.assert_allclose(audit(model).draws, B * X.mean(), rtol=1e-4)


def test_a_minibatch_that_the_caller_picks_still_stands_for_all_rows():
    def model(x, t, y):
        b = slope()
        with pyro.plate("rows", len(t), subsample=torch.arange(0, len(t), 2)) as at:
            pyro.sample("y", dist.Normal(b * x[at] * t[at], STILL), obs=y[at])

    np.testing.assert_allclose(audit(model).draws, B * X.mean(), rtol=1e-4)


def test_a_loop_over_the_rows_is_drawn_row_by_row():
    def model(x, t, y):
        b = slope()
        for row in pyro.plate("rows", len(t)):
            pyro.sample(f"y_{row}", dist.Normal(b * x[row] * t[row], STILL), obs=y[row])

    np.testing.assert_allclose(audit(model, DATA[:25]).draws, B * X[:25].mean(), rtol=1e-4)


@pytest.mark.parametrize("rows", [None, 150])
def test_a_simulator_takes_the_rows_covariates_whatever_its_own_size(rows):
    def unit(b):
        x, t = pyro.sample("x", dist.Normal(-5.0, 1.0)), pyro.sample("t", dist.Bernoulli(0.5))
        pyro.sample("y", dist.Normal(b * x * t, 1.0))

    def model():
        if rows is None:
            return unit(0.5)
        b = slope()
        with pyro.plate("rows", rows):
            unit(b)

    found = audit(model, inputs=None, draws=4)
    np.testing.assert_allclose(found.draws, (B if rows else 0.5) * X.mean(), rtol=1e-4)


def test_a_condition_picks_the_rows_own_treated():
    data = DATA.assign(t=(X > 1) * 1.0)
    np.testing.assert_allclose(audit(described, data, pb.att("t", "y")).draws, B * X[X > 1].mean(), rtol=1e-4)


def test_a_gap_in_a_covariate_is_filled_by_its_site_or_refused():
    data = DATA.assign(x=np.where(np.arange(ROWS) % 4, X, np.nan))
    expected = B.mean() * data.x.fillna(-5).mean()
    assert audit(described, data).draws.mean() == pytest.approx(expected, abs=0.005)
    with pytest.raises(ValueError, match="each row's 'x', and some are missing"):
        audit(column_shaped, data)


def proxied(x, t, y):
    b = slope()
    with pyro.plate("rows", len(t)):
        u = pyro.sample("u", dist.Normal(0.0, 1.0))
        x = pyro.sample("x", dist.Normal(u, 0.1), obs=x)
        pyro.sample("y", dist.Normal(b * t * u * x, 1.0), obs=y)


def test_a_hidden_cause_of_a_covariate_takes_the_fits_draws_for_its_row():
    found = audit(proxied, fit={"b": SLOPES, "u": np.tile(X, (4, 1))})
    np.testing.assert_allclose(found.draws, B * np.mean(X**2), rtol=1e-4)
    assert not found.redrawn


def test_without_those_draws_the_covariate_is_drawn_with_its_cause_and_the_summary_says_so():
    found = audit(proxied)
    assert found.draws.mean() == pytest.approx(B.mean(), rel=0.04)
    assert found.redrawn == ("x",)
    assert "x came from the model" in " ".join(found.summary().split())


def test_group_effects_take_the_fits_draws():
    def model(x, t, y):
        with pyro.plate("clinics", 3):
            effects = pyro.sample("effects", dist.Normal(0.0, 1.0))
        with pyro.plate("rows", len(t)):
            pyro.sample("y", dist.Normal(effects[x] * t, 1.0), obs=y)

    data, effects = DATA.assign(x=np.arange(ROWS) % 3), np.arange(12.0).reshape(4, 3)
    np.testing.assert_allclose(
        audit(model, data, fit={"effects": effects}).draws, effects[:, data.x].mean(1), rtol=1e-4
    )
    with pytest.raises(ValueError, match="no draws of the site 'effects'"):
        audit(model, data)


def test_a_treatment_under_obs_mask_is_set_in_the_rows_that_lack_it_too():
    def model(x, t, y):
        b = slope()
        with pyro.plate("rows", len(t)):
            t = pyro.sample("t", dist.Bernoulli(0.5), obs=t, obs_mask=x > 1)
            pyro.sample("y", dist.Normal(b.mul_(2) * t, 1.0), obs=y)

    np.testing.assert_allclose(audit(model).draws, 2 * B, rtol=1e-4)
