"""Dicts of tensors, and derived columns."""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch

import pyrobound as pb
from pyrobound.construction import Source

ROWS = 1500
RNG = np.random.default_rng(0)
T, W, V, DOSE = RNG.integers(2, size=ROWS) * 1.0, RNG.normal(2, 1, ROWS), RNG.integers(2, size=ROWS), RNG.random(ROWS)
FRAME = pd.DataFrame({"t": T, "w": W, "v": V, "dose": DOSE, "y": T + W + T * W + 0.3 * RNG.normal(size=ROWS)})


def regression(features, y):
    slopes = pyro.sample("slopes", dist.Normal(0.0, 1.0).expand([features.shape[1]]).to_event(1))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(features @ slopes, 1.0), obs=y)


def pose(frame, features, treatment="t", **options):
    source = Source(regression, frame, inputs={"features": features, "y": "y"}, confounded=[], **options)
    return source.pose(pb.ace(treatment, "y", frame[treatment].max(), frame[treatment].min()))


def test_a_dict_of_tensors_reads_like_separate_arguments():
    def model(batch):
        regression(batch["x"]["all"], batch["y"])

    inputs = {"features": ["t", "w"], "y": "y"}
    nested = {"batch": {"x": {"all": ["t", "w"]}, "y": "y"}}
    assert pb.graph(model, FRAME, inputs=nested, confounded=[]) == pb.graph(
        regression, FRAME, inputs=inputs, confounded=[]
    )


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"x": "does"}, "Did you mean 'dose'"),
        (["t", lambda t, does: t * does], "Did you mean 'dose'"),
        ([lambda: 1], "names no column"),
        ([lambda t: 1], "must return a tensor"),
        (["t", lambda t: t - t.mean()], "interference"),
        ({}, "a column's name"),
    ],
)
def test_a_bad_input_is_named(source, message):
    with pytest.raises((TypeError, ValueError), match=message):
        pose(FRAME, source)


DERIVED = {
    "product": ("t", T * W),
    "rounded product": ("t", (T * W).round(2)),
    "centred product": ("t", (T - T.mean()) * (W - W.mean())),
    "product of dummies": ("t", T * V),
    "product with a curve": ("t", T * np.exp(W)),
    "product with a column that is not passed": ("t", T * RNG.normal(size=ROWS)),
    "product with gaps": ("t", np.where(RNG.random(ROWS) < 0.1, np.nan, T * W)),
    "product of three": ("t", T * W * V),
    "sum of three": ("t", T + 2 * W - V),
    "complement": ("t", 1 - T),
    "square": ("dose", DOSE**2),
    "logarithm": ("dose", np.log(DOSE)),
    "threshold": ("dose", DOSE > 0.5),
    "hinge": ("dose", np.maximum(DOSE - 0.3, 0)),
    "continuous product": ("dose", DOSE * W),
    "continuous product of three": ("dose", DOSE * W * V),
    "rounded difference of three": ("dose", (W - DOSE - V).round(3)),
    "ratio": ("dose", DOSE / W),
    "curve within a group": ("dose", np.sqrt(DOSE) * V),
}


@pytest.mark.parametrize(("treatment", "column"), DERIVED.values(), ids=DERIVED)
def test_a_column_that_the_treatment_determines_is_refused_by_name(treatment, column):
    with pytest.raises(ValueError, match=rf"'{treatment}' determines 'extra'.*lambda"):
        pose(FRAME.assign(extra=column), [treatment, "w", "v", "extra"], treatment)


def test_a_product_in_a_table_of_counts_is_refused():
    table = FRAME.assign(y=FRAME.y > 3, both=T * V).value_counts(["t", "v", "both", "y"]).reset_index()
    with pytest.raises(ValueError, match="'both'"):
        pose(table, ["t", "v", "both"], counts="count")


SCHOOL = np.arange(ROWS) // 30
FREE = {
    "a function of a covariate": {"extra": W**2},
    "a product of covariates": {"extra": W * V},
    "a sum of covariates": {"extra": W + V},
    "a strong confounder": {"extra": T + DOSE + 0.05 * RNG.normal(size=ROWS)},
    "a rare dummy": {"extra": np.arange(ROWS) == 7},
    "a dummy for one treated row": {"extra": np.arange(ROWS) == T.argmax()},
    "a constant": {"extra": 1.0},
    "what decides the treatment": {"extra": DOSE - 0.5, "t": DOSE > 0.5, "dose": DOSE[::-1]},
    "who was eligible": {"extra": np.maximum(T, RNG.integers(2, size=ROWS))},
    "traits of schools": {name: RNG.random(50)[SCHOOL] for name in ("extra", "dose", "w")} | {"t": SCHOOL % 2},
}


@pytest.mark.parametrize("treatment", ["t", "dose"])
@pytest.mark.parametrize("columns", FREE.values(), ids=FREE)
def test_a_column_that_the_treatment_does_not_determine_is_a_covariate(columns, treatment):
    assert "extra" in pose(FRAME.assign(**columns), [treatment, "w", "v", "extra"], treatment).graph.parents("y")


def test_the_dummies_of_groups_that_are_treated_whole_are_covariates():
    dummies = pd.get_dummies(SCHOOL % 8, prefix="school", drop_first=True)
    frame = FRAME.join(dummies).assign(t=SCHOOL % 2, size=RNG.random(8)[SCHOOL % 8])
    assert "school_1" in pose(frame, ["t", "w", "size", *dummies]).graph.parents("y")


def test_a_product_with_a_mediator_is_refused():
    def model(t, w, v, product, y):
        pyro.sample("w", dist.Normal(t, 1.0), obs=w)
        regression(torch.stack([t, w, v, product], -1), y)

    frame = FRAME.assign(product=W * V)
    with pytest.raises(ValueError, match="'w' determines 'product'"):
        pb.bound(model, frame, pb.ace("t", "y"), inputs={k: k for k in ("t", "w", "v", "product", "y")}, confounded=[])


def test_a_kept_mechanism_reads_dicts_and_derived_columns():
    def model(batch):
        with pyro.plate("rows", len(batch["y"])):
            pyro.sample("y", dist.Normal(batch["x"].sum(-1), 0.3), obs=batch["y"])

    inputs = {"batch": {"x": ["t", "w", lambda t, w: t * w], "y": "y"}}
    result = pb.bound(model, FRAME, pb.ace("t", "y"), inputs=inputs, confounded=[], assume=pb.Keep("y"))
    assert (result.lower, result.upper) == pytest.approx([1 + W.mean()] * 2, abs=0.1)


def test_a_declared_product_moves_with_the_treatment():
    options = {"inputs": {"features": ["t", "w", lambda t, w: t * w], "y": "y"}, "confounded": []}
    for assume in ([], pb.Additive("y")):
        result = pb.bound(regression, FRAME, pb.ace("t", "y"), assume=assume, **options)
        assert (result.lower, result.upper) == pytest.approx([1 + W.mean()] * 2, abs=0.1)
    fit = {"slopes": torch.ones(20, 3) + torch.linspace(-0.01, 0.01, 20)[:, None]}
    assert np.mean(pb.audit(regression, FRAME, pb.ace("t", "y"), fit, **options).draws) == pytest.approx(3, abs=0.1)
    with pytest.raises(ValueError, match=r"Linear\('y'\).*Additive"):
        pb.bound(regression, FRAME, pb.ace("t", "y"), assume=pb.Linear("y"), **options)
