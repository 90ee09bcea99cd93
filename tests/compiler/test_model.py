"""Witnesses under the handlers that Pyro's users already have."""

import numpy as np
import pyro
import pytest
import torch
from chirho.counterfactual.handlers import MultiWorldCounterfactual
from chirho.indexed.ops import IndexSet, gather
from chirho.interventional.handlers import do
from truth import BOW, INSTRUMENT, instrument_counts, table, trial

import pyrobound as pb

UNITS = 40_000
ACE, y = pb.ace("x", "y"), pb.Var("y")
TABLE = table(instrument_counts(np.random.default_rng(0), (2, 2, 2)))
CASES = {
    "exact": (INSTRUMENT, TABLE, ACE, {"counts": "n"}),
    "across worlds": (BOW, TABLE, pb.pns("x", "y"), {"counts": "n"}),
    "adversarial": (f"{INSTRUMENT}; c -> {{x y}}", trial(1000), ACE, {}),
    "neural": (INSTRUMENT, TABLE, ACE, {"counts": "n", "engine": "neural"}),
    "fitted": ("c -> {x y}; x -> y", trial(1000), ACE, {}),
    "row by row": (BOW, trial(1000), ACE, {"assume": pb.Monotone("y", "x")}),
    "linear": (INSTRUMENT, trial(1000), ACE, {"assume": pb.Linear("y")}),
    "tilted": (BOW, trial(1000), ACE, {"assume": pb.Sensitivity("x", 2)}),
    "coupled": ("c -> {x y}; x -> y", trial(1000), pb.P(y.do(x=1) > y.do(x=0)), {}),
}


@pytest.fixture(scope="module", params=CASES)
def result(request):
    graph, data, query, options = CASES[request.param]
    return pb.bound(graph, data, query, **options)


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield


@pytest.mark.parametrize("parallel", [False, True])
def test_predictive_draws_what_the_witness_does(result, parallel):
    model = result.witness("upper")
    drawn = pyro.infer.Predictive(model, num_samples=8, parallel=parallel)(UNITS // 8)["y"].reshape(8, -1)
    own = model.sample(UNITS).y
    assert drawn.mean().item() == pytest.approx(own.mean(), abs=6 * own.sem())
    assert not torch.equal(drawn[0], drawn[1])


def test_chirhos_worlds_share_a_unit_and_give_the_witnesss_end(result):
    with MultiWorldCounterfactual(first_available_dim=-2), do(actions={"x": (torch.tensor(0.0), torch.tensor(1.0))}):
        values = result.witness("upper")(UNITS)
        seen, control, treated = (gather(values["y"], IndexSet(x={world})).ravel() for world in range(3))
        took = gather(values["x"], IndexSet(x={0})).ravel()
    assert torch.equal(seen, torch.where(took == 1, treated, control))
    gains = (treated - control if "do" in result.query else treated > control).double()
    assert gains.mean().item() == pytest.approx(result.inner.upper, abs=1e-6 + 5 * gains.std().item() / UNITS**0.5)
