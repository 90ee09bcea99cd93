import math
import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pyro
import pytest
import torch
from scipy.special import expit
from truth import BOW, INSTRUMENT, ends, manski, table, trial

import pyrobound as pb
from pyrobound.compiler.layout import plan_layout
from pyrobound.compiler.neural import NeuralModel
from pyrobound.construction import Source
from pyrobound.neural import search
from pyrobound.neural.loop import TrainingLoop
from pyrobound.solution import Interval

ACE, Y = pb.ace("x", "y"), pb.Var("y")
# Efron and Feldman's trial, whose bounds Balke and Pearl published.
LIPID, PUBLISHED = table([[[158, 14], [0, 0]], [[52, 12], [23, 78]]]), (0.3913, 0.7792)


def dosed():
    u, own, noise = np.random.default_rng(0).normal(size=(3, 3000))
    return pd.DataFrame({"x": 0.8 * u + 0.6 * own, "y": expit(1.5 * u + 0.5 * own + 0.5 * noise)})


@pytest.fixture(scope="module")
def lipschitz():
    assume = [pb.Range("y", 0, 1), pb.Lipschitz("y", "x", 0.2)]
    return pb.bound(BOW, dosed(), pb.E(Y.do(x=0.5)), assume=assume, engine="neural")


def test_the_loop_can_be_stepped_and_its_networks_attain_the_published_bounds():
    loop = pb.infer.AdversarialBound(INSTRUMENT, LIPID, ACE, counts="n", engine="neural")
    assert np.isnan(loop.step().objective).all()
    early = loop.result()
    assert early.outer.holds(Interval(*PUBLISHED), 1e-3)
    assert "had not been trained" in early.notes[-1]
    while not (state := loop.step()).done:
        pass
    assert state.objective == pytest.approx(PUBLISHED, abs=0.02)
    assert max(state.constraint) <= 0 < min(state.multiplier)
    result = pickle.loads(pickle.dumps(loop.result()))
    assert (ends(result), result.status) == (pytest.approx(PUBLISHED, abs=1e-4), "sharp")
    for end, published in zip(("lower", "upper"), PUBLISHED, strict=True):
        treated, control, seen = (result.witness(end).sample(100_000, do) for do in ({"x": 1}, {"x": 0}, {}))
        assert treated.y.mean() - control.y.mean() == pytest.approx(published, abs=0.01)
        shares = np.bincount((4 * seen.z + 2 * seen.x + seen.y).astype(int), minlength=8) / len(seen)
        np.testing.assert_allclose(shares, LIPID.n / LIPID.n.sum(), atol=0.02)


def test_the_networks_reach_the_cones_of_a_limit_on_the_slope(lipschitz):
    data = dosed()
    cones = [(data.y + sign * 0.2 * (data.x - 0.5).abs()).clip(0, 1).mean() for sign in (-1, 1)]
    assert ends(lipschitz) == pytest.approx(cones, abs=1e-3)
    assert lipschitz.inner == pytest.approx(cones, abs=0.02)
    assert lipschitz.verify()


def test_a_witness_is_differentiable_in_the_dose(lipschitz):
    model = lipschitz.witness("upper")
    conditioned = pyro.poutine.condition(model, data=model.draw_latents(2000, 0))

    def mean(dose):
        return pyro.poutine.do(conditioned, data={"x": dose})(2000)["y"].mean()

    for dose in (torch.tensor(at, dtype=torch.float64, requires_grad=True) for at in (-0.8, 0.5, 1.4)):
        slope = torch.autograd.grad(mean(dose), dose)[0].item()
        assert slope == pytest.approx((mean(dose + 1e-3) - mean(dose)).item() / 1e-3, abs=2e-3)
        assert 0 < abs(slope) <= 0.2 + 1e-6


def test_a_witness_holds_no_rows(lipschitz):
    model, data = lipschitz.witness("lower"), dosed()
    assert len(pickle.dumps(model)) < 50_000
    knots = [knot for each in model.layout.equations for axis in each.axes for knot in axis.knots]
    assert set(knots) & set(data.x) == {data.x.min(), data.x.max()}


def test_a_search_that_stops_short_changes_the_status_and_not_the_answer(monkeypatch):
    monkeypatch.setattr(search, "SETTINGS", replace(search.SETTINGS, rounds=1, updates=1))
    monkeypatch.setattr(search.NeuralSearch, "_worlds", lambda *_: [])
    data = trial(500)
    result = pb.bound(BOW, data, ACE, engine="neural")
    assert ends(result) == pytest.approx(manski(data.x, data.y, data.y.min(), data.y.max()))
    assert result.lower + 1 < result.inner.lower
    assert (result.status, "can stop short" in result.notes[-1]) == ("certified", True)


def test_a_ratio_across_worlds_reaches_tian_and_pearls_bounds():
    data = pd.DataFrame({"x": [0, 0, 1, 1], "y": [0, 1, 0, 1], "n": [700, 300, 400, 600]})
    result = pb.bound("x -> y", data, pb.pn("x", "y"), counts="n", engine="neural")
    assert result.inner == pytest.approx((1 - 0.3 / 0.6, 1), abs=0.035)
    assert result.verify()


def test_witnesses_keep_covariates_dependent_though_the_graph_does_not_join_them():
    a, own, pick, noise = np.random.default_rng(0).normal(size=(4, 2000))
    data = pd.DataFrame({"a": a, "b": 0.8 * a + 0.6 * own, "x": 0.3 * a + pick > 0})
    data["y"] = data.x + data.b + noise
    result = pb.bound("{a b} -> {x y}; x -> y", data, ACE, engine="neural")
    drawn = result.witness("lower").sample(20_000)
    assert drawn.a.corr(drawn.b) == pytest.approx(0.8, abs=0.05)
    assert result.inner == pytest.approx((1, 1), abs=0.15)


@pytest.mark.parametrize(
    ("data", "assume", "message"),
    [(trial(200), pb.Sensitivity("x", 2), "Sensitivity"), (trial(200).eval("y = y.where(y < 1)"), (), "missing")],
)
def test_what_the_networks_cannot_obey_is_refused(data, assume, message):
    with pytest.raises(ValueError, match=f"{message}.*engine='auto'"):
        pb.bound(BOW, data, ACE, assume=assume, engine="neural")


def test_a_step_for_both_ends_keeps_every_tensor_on_its_device():
    """The meta device refuses any tensor from the processor, and any reading of a value."""
    data = trial(300).assign(job=list("abc") * 100, d=lambda rows: rows.c + rows.x, n=lambda rows: rows.c > 0)
    graph = "z -> x -> {d job}; {c d job x} -> y; c -> x; {d y} -> n; x <-> y; d <-> n"
    assume = [pb.Monotone("y", "x"), pb.Lipschitz("y", "d", 1), pb.Polynomial("d", "x"), pb.E(Y) >= 0]
    problem = Source(graph, data).pose(pb.P(Y.do(x=1) > Y.do(x=0), given=pb.Var("job") == "a"), assume)
    layout = plan_layout(problem.graph, problem.data, problem.restrictions, problem.settings)
    model, trained = NeuralModel(layout, problem.data.columns).to("meta"), ["x", "d", "job", "y", "n"]
    game = search.NeuralGame(replace(problem, device="meta"), problem.encoded, model, trained, Interval(0, math.inf))
    loop = TrainingLoop(game, search.SETTINGS)
    loop.update()
    assert {each.device.type for each in (*loop.weights.values(), loop.multiplier)} == {"meta"}
