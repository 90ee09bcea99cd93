import copy
import math
import pickle

import numpy as np
import pandas as pd
import pyro
import pytest
import torch
from pyro import poutine
from pyro.infer import Predictive
from truth import read_data

from pyrobound.assumptions import Restrictions
from pyrobound.compiler.model import replay, unit_values
from pyrobound.compiler.neural import compile_neural
from pyrobound.compiler.neural_columns import encode
from pyrobound.graphs.text import parse
from pyrobound.query.shorthands import ace

GRAPH = "job -> took -> visits -> pay; {job grade} -> pay; job -> sector; took <-> grade; visits <-> grade"


def frame():
    rng, n = np.random.default_rng(0), 400
    return pd.DataFrame(
        {
            "job": rng.choice(["clerk", "cook", "nurse"], n),
            "sector": rng.choice(["farm", "shop", "state", "works"], n),
            "took": rng.random(n) < 0.5,
            "grade": rng.choice([0.1, 0.7, 2.0, 5.0], n),
            "visits": rng.poisson(60, n),
            "pay": rng.normal(1e9, 3, n),
        }
    )


def build(text=GRAPH, data=None, sharing="cause", seed=0, **restrictions):
    graph = parse(text).project() if sharing == "cause" else parse(text).with_merged_causes()
    table = read_data(frame() if data is None else data, graph.observed)
    return compile_neural(graph, table, Restrictions(**restrictions), seed=seed)


def shaken(model, size=0.5):
    """The model with weights far from where they start."""
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(size * torch.randn(weight.shape, generator=generator))
    return model


@pytest.mark.parametrize(
    ("sharing", "shared"),
    [("cause", [["grade", "took"], ["grade", "visits"]]), ("component", [["grade", "took", "visits"]])],
)
def test_a_latent_site_moves_exactly_the_children_of_its_cause(sharing, shared):
    model = shaken(build(sharing=sharing))
    first, second = model.draw_latents(200, 0), model.draw_latents(200, 1)
    held = {name: values[0].item() for name, values in replay(model, first).items()}

    def moved(site, name):
        others = {other: value for other, value in held.items() if other != name}
        return not torch.equal(*(replay(model, {**first, site: u[site]}, others)[name] for u in (first, second)))

    found = [[name for name in sorted(held) if moved(site, name)] for site in first]
    assert sorted(found) == sorted([*shared, *([name] for name in held)])


def test_the_model_has_the_graph_that_it_was_compiled_from():
    assert build(linear=frozenset({"pay"})).graph.project() == parse(GRAPH).project()


def test_own_noise_does_not_take_a_columns_name():
    data = frame().rename(columns={"grade": "pay_noise"})
    assert list(build("pay_noise -> pay", data).sample(3)) == ["pay_noise", "pay"]


def test_every_kind_of_column_takes_only_values_that_the_data_allow():
    data, drawn = frame(), shaken(build()).sample(3000)
    for name in ("job", "sector", "took", "grade"):
        assert set(drawn[name]) == set(data[name])
    assert (drawn.visits % 1 == 0).all()
    for name in ("visits", "pay"):
        assert drawn[name].between(data[name].min(), data[name].max()).all()
        assert drawn[name].nunique() > 20


def test_a_declared_range_replaces_the_observed_one():
    ranges = {"pay": (1e9 - 20, math.inf), "visits": (-5.0, 100.5), "grade": (0.0, math.inf)}
    drawn = shaken(build(ranges=ranges), 1.0).sample(3000)
    assert drawn.pay.min() == 1e9 - 20
    assert drawn.pay.max() > frame().pay.max()
    assert (drawn.visits.min(), drawn.visits.max()) == (0, 100)
    assert set(drawn.grade) == {0, 0.1, 0.7, 2.0, 5.0}


@pytest.mark.parametrize("outcome", ["pay", "grade"])
def test_a_linear_variable_has_one_slope_for_every_unit_and_dose(outcome):
    model = shaken(build(f"{{visits job}} -> {outcome}; visits <-> {outcome}", linear=frozenset({outcome})))
    units = model.draw_latents(100, 0)
    near, far = (unit_values(model, units, ace("visits", outcome, dose, 60).expression).detach() for dose in (61, 260))
    assert near.abs().min() > 1e-3
    np.testing.assert_allclose(far, 200 * near.mean(), rtol=1e-3)


@pytest.mark.parametrize("restrictions", [{"linear": frozenset({"job"})}, {"ranges": {"job": (0, 1)}}])
def test_unordered_labels_cannot_be_linear_or_have_a_range(restrictions):
    with pytest.raises(ValueError, match="map the labels to numbers"):
        build(**restrictions)


@pytest.mark.parametrize("name", ["took", "grade", "visits"])
def test_gradients_pass_through_a_discrete_variable(name):
    model = build()
    mechanism = next(mechanism for mechanism in model.mechanisms if mechanism.variable == name)
    replay(model, model.draw_latents(200, 0))["pay"].mean().backward()
    assert mechanism.response_net.offsets.grad.abs().sum() > 0


def test_gradient_descent_reaches_any_frequencies_of_labels():
    model, wanted = build("job"), torch.tensor([0.45, 0.1, 0.45])
    units, optimizer = model.draw_latents(1024, 0), torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(150):
        optimizer.zero_grad()
        (encode(model.columns["job"], replay(model, units)["job"]).mean(0) - wanted).square().sum().backward()
        optimizer.step()
    np.testing.assert_allclose(model.sample(10_000).job.value_counts(normalize=True, sort=False), wanted, atol=0.03)


def slopes_of(model, outcome, parent, doses, **held):
    """Each unit's slopes between neighbouring doses."""
    units = model.draw_latents(300, 0)
    values = torch.stack([replay(model, units, {parent: dose, **held})[outcome].detach() for dose in doses])
    return values.diff(dim=0) / torch.tensor(np.diff(doses))[:, None]


@pytest.mark.parametrize("limits", [(0, math.inf), (-math.inf, 0), (-0.05, 0.05), (0, 0.1)])
@pytest.mark.parametrize("family", [{}, {"linear": {"pay"}}, {"additive": {"pay"}}])
def test_shapes_in_two_parents_hold_at_every_dose_for_any_weights(limits, family):
    slopes = {("pay", "visits"): limits, ("pay", "grade"): (0, 0.5)}
    model = shaken(build("{visits grade job} -> pay; visits <-> pay; grade <-> pay", slopes=slopes, **family), 1.0)
    first = slopes_of(model, "pay", "visits", np.linspace(20, 100, 30), grade=1.3)
    second = slopes_of(model, "pay", "grade", np.linspace(0, 5, 12), visits=57.5)
    assert limits[0] - 1e-4 <= first.min() <= first.max() <= limits[1] + 1e-4
    assert -1e-4 <= second.min() <= second.max() <= 0.5 + 1e-4
    assert family.get("linear") or first.abs().max() > 0.02


def test_rounding_to_levels_does_not_break_a_limit_on_the_slope():
    data = frame().assign(o=lambda rows: rows.visits % 6, k=lambda rows: rows.visits // 3 % 3)
    model = shaken(build("k -> o; k <-> o", data, slopes={("o", "k"): (-1.5, 1.5)}), 1.0)
    assert slopes_of(model, "o", "k", [0, 1, 2]).abs().max() == 1


def test_an_additive_response_moves_every_unit_alike():
    slopes = slopes_of(shaken(build("visits -> pay; visits <-> pay", additive={"pay"})), "pay", "visits", [50, 60, 70])
    assert slopes.std(1).max() < 1e-5 < slopes.mean(1).std()


def test_a_polynomial_has_its_degree_and_its_range_in_every_unit():
    claims = {"polynomials": {"pay": (("visits",), 2)}, "ranges": {"pay": (1e9 - 15, 1e9 + 15)}}
    model = shaken(build("{visits job} -> pay; visits <-> pay", **claims))
    bends = slopes_of(model, "pay", "visits", [45, 52, 59, 66, 73]).diff(dim=0)
    assert bends.diff(dim=0).abs().max() < 1e-4 < bends[0].std()


def test_a_shape_in_what_is_no_parent_is_an_error():
    with pytest.raises(ValueError, match="not one of its parents"):
        build(slopes={("job", "pay"): (0, 1)})


@pytest.mark.parametrize(("name", "code"), [("job", 2), ("took", 1), ("grade", 0.7)])
def test_setting_a_variable_to_its_natural_value_changes_nothing(name, code):
    model = shaken(build())
    units = model.draw_latents(500, 0)
    seen = replay(model, units)
    done = poutine.condition(poutine.do(model, data={name: torch.tensor(code)}), data=units)(500)
    same = seen[name] == code
    assert same.any()
    assert torch.equal(done["pay"][same], seen["pay"][same])
    assert not torch.equal(done["pay"][~same], seen["pay"][~same])


def test_a_trace_has_every_site_and_a_finite_density():
    trace = poutine.trace(build()).get_trace(7)
    assert all(trace.nodes[name]["value"].shape == (7,) for name in frame())
    assert trace.log_prob_sum().isfinite()


@pytest.mark.parametrize("parallel", [False, True])
def test_predictive_draws_a_row_of_units_for_each_sample(parallel):
    draws = Predictive(build(), num_samples=3, parallel=parallel)(5)
    assert all(draws[name].squeeze().shape == (3, 5) for name in frame())


def test_building_leaves_the_random_state_and_the_param_store_alone():
    state, names = torch.get_rng_state(), set(pyro.get_param_store())
    build().sample(2)
    assert torch.equal(torch.get_rng_state(), state)
    assert set(pyro.get_param_store()) == names


def test_the_seed_decides_the_model():
    first, again, other = (build(seed=seed).sample(20) for seed in (3, 3, 4))
    assert first.equals(again)
    assert not first.equals(other)


def test_a_model_survives_copying_and_pickling():
    model = shaken(build())
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert twin.sample(20).equals(model.sample(20))
