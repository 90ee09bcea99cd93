"""Witnesses, replayed with Pyro alone."""

import pickle

import numpy as np
import pandas as pd
import pyro
import pytest
import torch
from truth import BOW, INSTRUMENT, trial

import pyrobound as pb

UNITS = 100_000
DATA = trial().assign(after=lambda frame: frame.y + np.random.default_rng(1).normal(size=len(frame)))
CASES = {
    "bow": (f"{BOW}; c -> {{x y}}", ()),
    "instrument": (f"{INSTRUMENT}; y -> after", ()),
    "controls": (f"{INSTRUMENT}; c -> {{x y}}", ()),
    "back door": ("{c z} -> x -> y; {c z} -> y", ()),
    "linear": (f"{INSTRUMENT}; c -> {{x y}}", pb.Linear("y")),
}


@pytest.fixture(scope="module", params=CASES)
def result(request):
    graph, assume = CASES[request.param]
    return pb.bound(graph, DATA, pb.ace("x", "y"), assume=assume)


def draw(model, **held):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        values = pyro.poutine.do(model, data={name: torch.full((UNITS,), value) for name, value in held.items()})(UNITS)
    return pd.DataFrame({name: value.numpy() for name, value in values.items()})


@pytest.mark.parametrize("end", ["lower", "upper"])
def test_a_witness_attains_its_end_and_looks_like_the_data(result, end):
    model = result.witness(end)
    effect = draw(model, x=1.0).y - draw(model, x=0.0).y
    assert effect.mean() == pytest.approx(getattr(result.inner, end), abs=1e-6 + 5 * effect.sem())
    seen = draw(model)
    real = DATA[list(seen)]
    assert set(seen) == set(result.graph.observed)
    np.testing.assert_allclose((seen.mean() - real.mean()) / real.std(), 0, atol=0.05)
    np.testing.assert_allclose(seen.corr(), real.corr(), atol=0.08)


def test_the_intervals_are_nested(result):
    assert result.outer.lower <= result.lower <= result.inner.lower <= result.inner.upper
    assert result.inner.upper <= result.upper <= result.outer.upper


def test_a_result_and_its_witnesses_survive_pickling(result):
    copy = pickle.loads(pickle.dumps(result))
    pd.testing.assert_frame_equal(copy.witness("upper").sample(50), result.witness("upper").sample(50))


def test_in_a_witness_the_instrument_moves_the_treatment_and_reaches_the_outcome_no_other_way():
    model = pb.bound(INSTRUMENT, DATA, pb.ace("x", "y")).witness("lower")
    for z in (0.0, 1.0):
        assert draw(model, z=z).x.mean() == pytest.approx(DATA.x[DATA.z == z].mean(), abs=0.01)
    assert draw(model, z=0.0, x=1.0).y.equals(draw(model, z=1.0, x=1.0).y)
    assert model.graph.parents("y") == {"x"}


def test_a_witness_speaks_in_the_datas_labels():
    data = pd.DataFrame({"sex": ["Female", "Male", "Male"] * 10, "hired": [True, False, True, False, False] * 6})
    model = pb.bound("sex -> hired; sex <-> hired", data, pb.ace("sex", "hired", "Female", "Male")).witness("upper")
    assert model.levels["sex"] == ("Female", "Male")
    drawn = model.sample(20, do={"sex": "Female"})
    assert (drawn.sex == "Female").all()
    assert drawn.hired.dtype == bool


def test_a_witness_runs_under_predictive_and_refuses_to_intervene_in_silence(result):
    model = result.witness("lower")
    drawn = pyro.infer.Predictive(model, num_samples=3, parallel=True, return_sites=["y"])(7)
    assert drawn["y"].shape == (3, 7)
    with pytest.raises(ValueError, match="would act as an intervention"):
        pyro.poutine.condition(model, data={"x": torch.ones(50)})(50)


def test_an_answer_from_fitted_equations_keeps_its_own_witnesses():
    """The instrument is strong, so a witness that followed only its merged levels would be less correlated with x."""
    z, first, second, *noise = np.random.default_rng(0).normal(size=(6, 4000))
    x = 3 * z + first / 3
    w, v = x / 2 + second + noise[0] / 3, first + second + noise[1] / 3
    frame = pd.DataFrame({"z": z, "x": x, "w": w, "v": v, "y": v + w + noise[2] / 3})
    result = pb.bound("z -> x -> w -> y; v -> y; x <-> v; w <-> v", frame, pb.ace("x", "y", 1, 0), engine="adversarial")
    drawn = result.witness("upper").sample(20_000)
    assert drawn.z.corr(drawn.x) == pytest.approx(frame.z.corr(frame.x), abs=0.03)
