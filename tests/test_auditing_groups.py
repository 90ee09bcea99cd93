"""Audits in which a row's place, group or weight matters, against the query worked out by hand."""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from chirho.observational.handlers import condition
from pyro.infer.autoguide import AutoLaplaceApproximation

import pyrobound as pb

GROUPS, EACH = 32, 10
ROWS = GROUPS * EACH
RNG = np.random.default_rng(0)
G = np.arange(ROWS) // EACH
X = G / GROUPS + 0.1 * RNG.normal(size=ROWS)
T = 1.0 * (RNG.random(ROWS) < 0.2 + 0.6 * G / GROUPS)
DATA = pd.DataFrame({"g": G, "x": X, "t": T, "y": X + T + RNG.normal(size=ROWS)})
SLOPES, EFFECTS = torch.tensor([0.3, 0.4, 0.5, 0.6]), torch.linspace(0, 2, GROUPS)
B, A = SLOPES.double().numpy(), EFFECTS.double().numpy()[G]
ACE = pb.ace("t", "y")


def audit(model, columns, data=DATA, query=ACE, fit=None, **options):
    fit = fit or {"b": SLOPES, "a": EFFECTS.expand(4, GROUPS)}
    inputs = {name: name for name in columns}
    return pb.audit(model, data, query, fit, inputs=inputs, confounded=[("t", "y")], time_limit=0, **options)


def normal(name, mean=0.0, obs=None):
    return pyro.sample(name, dist.Normal(mean, 0.1), obs=obs)


def effects():
    with pyro.plate("groups", GROUPS):
        return normal("a")


def nested(groups=None, members=None):
    def model(x, t, y):
        b = normal("b")
        with pyro.plate("groups", GROUPS, groups, dim=-2) as outer:
            a = normal("a")
            with pyro.plate("members", EACH, members, dim=-1) as inner:
                x, t, y = (each.view(GROUPS, EACH)[outer][:, inner] for each in (x, t, y))
                normal("y", a * b * t * x, y)

    return model


def indexed(g, t, y):
    b, a = normal("b"), effects()
    with pyro.plate("rows", len(t)):
        pyro.sample("t", dist.Bernoulli(logits=a[g]), obs=t)
        normal("y", a[g] * b * t, y)


def test_weights_leave_each_row_in_its_group():
    data = DATA.assign(weight=np.where(G < 16, 1.0, 9.0))
    expected = B * np.average(A * X, weights=data.weight)
    assert audit(nested(), "xty", data, weights="weight").draws == pytest.approx(expected, rel=1e-4)


def test_a_group_effect_is_the_fits_though_the_groups_are_as_many_as_the_rows():
    assert audit(indexed, "gty", DATA.iloc[::EACH]).draws == pytest.approx(B * A.mean(), rel=1e-4)


def test_a_group_effect_leaves_the_treated_their_own_rows():
    found = audit(indexed, "gty", query=pb.att("t", "y"))
    assert found.draws == pytest.approx(B * A[T == 1].mean(), rel=1e-4)


@pytest.mark.parametrize("handler", [pyro.condition, condition])
def test_a_conditioned_model_keeps_its_own_order_of_the_rows(handler):
    def model():
        b = normal("b")
        with pyro.plate("groups", GROUPS):
            a = normal("a")
            with pyro.plate("members", EACH):
                normal("y", a * b * normal("x") * pyro.sample("t", dist.Bernoulli(0.5)))

    columns = {name: torch.tensor(DATA[name].to_numpy()).float().view(GROUPS, EACH).T for name in "xty"}
    found = audit(handler(data=columns)(model), "", DATA.sample(frac=1, random_state=0))
    assert found.draws == pytest.approx(B * (A * X).mean(), rel=1e-4)


def test_a_cause_of_a_covariate_in_nested_plates_is_the_fits():
    def model(x, t, y):
        b, (x, t, y) = normal("b"), (each.view(GROUPS, EACH) for each in (x, t, y))
        with pyro.plate("groups", GROUPS, dim=-2), pyro.plate("members", EACH, dim=-1):
            u = normal("u")
            normal("y", u * b * t * normal("x", u, x), y)

    found = audit(model, "xty", fit={"b": SLOPES, "u": torch.tensor(X).view(GROUPS, EACH).expand(4, -1, -1)})
    assert not found.redrawn
    assert found.draws == pytest.approx(B * (X * X).mean(), rel=1e-4)


def test_an_outcome_that_a_point_mass_observes_is_drawn():
    def model(x, t, y):
        b = normal("b")
        with pyro.plate("rows", len(t)):
            untreated = normal("untreated", x)
            pyro.sample("y", dist.Delta(untreated + b * t), obs=y)

    assert audit(model, "xty").draws == pytest.approx(B, rel=1e-4)


def test_a_laplace_approximation_has_its_spread_once_trained():
    def model(t, y):
        b = pyro.sample("b", dist.Normal(0.0, 10.0))
        with pyro.plate("rows", len(t)):
            normal("y", b * t, y)

    with pyro.get_param_store().scope():
        pyro.set_rng_seed(0)
        guide, columns = AutoLaplaceApproximation(model), [torch.tensor(DATA[name].to_numpy()).float() for name in "ty"]
        guide(*columns)
        with pytest.raises(ValueError, match="never trained"):
            audit(model, "ty", fit=guide)
        pyro.infer.SVI(model, guide, pyro.optim.Adam({}), pyro.infer.Trace_ELBO()).step(*columns)
        assert np.std(audit(model, "ty", fit=guide, draws=100).draws) == pytest.approx(0.1 / T.sum() ** 0.5, rel=0.3)


def by_position(t, y):
    b, a = normal("b"), effects().repeat_interleave(EACH)
    with pyro.plate("rows", ROWS, subsample_size=40) as rows:
        normal("y", a[rows] * b * t[rows], y[rows])


def fixed(t, y):
    b = normal("b")
    with pyro.plate("rows", ROWS):
        normal("y", b * t, y)


def by_arm(t, y):
    b = normal("b")
    for arm in (0, 1):
        with pyro.plate(f"arm {arm}", int((t == arm).sum())):
            normal(f"y in {arm}", b * arm, y[t == arm])


def test_a_plate_for_each_arm_is_never_left_empty():
    assert audit(by_arm, "ty").draws == pytest.approx(B, abs=0.02)


@pytest.mark.parametrize(
    "dose",
    [
        lambda t: 2 * t / int(t.max()),
        lambda t: t.unique(return_inverse=True)[1],
        lambda t: 3 * t / len(t.unique()),
        lambda t: (torch.nn.functional.one_hot(t) * torch.arange(3)).sum(-1),
        lambda t: t + 1 if t.any() else t,
    ],
)
@pytest.mark.parametrize("control", [0, 1])
def test_a_count_of_the_treatments_levels_is_that_of_the_data(dose, control):
    def model(t, y):
        b = normal("b")
        with pyro.plate("rows", len(t)):
            normal("y", b * dose(t), y)

    found = audit(model, "ty", DATA.assign(t=G % 3), pb.ace("t", "y", 2, control))
    assert found.draws == pytest.approx(B * (2 - control), rel=1e-4)


@pytest.mark.parametrize(
    ("model", "columns", "options", "message"),
    [
        (nested(groups=8), "xty", {}, "'groups' takes minibatches.*subsample_size"),
        (nested(members=4), "xty", {}, "'members' takes minibatches.*subsample_size"),
        (by_position, "ty", {}, "'a' to rows by their position"),
        (fixed, "ty", {"data": DATA.assign(n=2), "counts": "n"}, r"640 rows.*counts=.*len\(y\)"),
        (indexed, "gty", {"data": DATA.assign(g=G + 100)}, "the codes that the fit had"),
    ],
)
def test_a_model_that_cannot_be_run_on_the_units_is_refused_with_its_fix(model, columns, options, message):
    with pytest.raises(ValueError, match=message):
        audit(model, columns, **options)
