"""Rows in groups, and sizes that happen to coincide."""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from torch import nn

from pyrobound.model import read

STANDARD = dist.Normal(0.0, 1.0)
INPUTS = {"t": "t", "y": "y"}


def frame(rows):
    rng = np.random.default_rng(0)
    return pd.DataFrame({"t": rng.integers(2, size=rows) * 1.0} | {name: rng.normal(size=rows) for name in "aby"})


LAYOUTS = {
    "view": lambda column, groups, size: column.view(groups, size),
    "reshape": lambda column, groups, size: column.reshape(-1, size),
    "unflatten": lambda column, groups, size: column.unflatten(0, (groups, size)),
    "transpose": lambda column, groups, size: column.view(size, groups).T,
    "stack": lambda column, groups, size: torch.stack(column.split(size)),
}


def schools(groups, size, layout=LAYOUTS["view"], mean=lambda t: t):
    def model(t, y):
        slope = pyro.sample("slope", STANDARD)
        t, y = layout(t, groups, size), layout(y, groups, size)
        with pyro.plate("schools", groups, dim=-2):
            u = pyro.sample("u", STANDARD)
            with pyro.plate("pupils", size, dim=-1):
                pyro.sample("t", dist.Bernoulli(logits=u), obs=t)
                pyro.sample("y", dist.Normal(slope * mean(t) + u, 1.0), obs=y)

    return model


@pytest.mark.parametrize("sizes", [(12, 5), (8, 8), (2, 30), (30, 2), (23, 23)], ids=str)
@pytest.mark.parametrize("layout", ["view", "reshape", "unflatten", "transpose"])
def test_a_site_of_an_outer_plate_confounds_reshaped_inputs(layout, sizes):
    graph = read(schools(*sizes, LAYOUTS[layout]), frame(np.prod(sizes)), inputs=INPUTS).graph
    assert (graph.causes, graph.parameters) == ({"u": {"t", "y"}}, ("slope",))


def test_a_long_frame_may_be_reshaped():
    assert read(schools(500, 50), frame(25_000), inputs=INPUTS).graph.causes == {"u": {"t", "y"}}


def spread_by_a_view(t, y):
    with pyro.plate("schools", 12):
        u = pyro.sample("u", STANDARD)
    with pyro.plate("rows", 60):
        pyro.sample("t", dist.Bernoulli(logits=u[:, None].expand(12, 5).reshape(-1)), obs=t)
        pyro.sample("y", dist.Normal((t.view(12, 5) + u[:, None]).view(-1), 1.0), obs=y)


def with_no_plates(t, y):
    u = pyro.sample("u", STANDARD.expand([12, 1]).to_event(2))
    pyro.sample("t", dist.Bernoulli(logits=u), obs=t.view(12, 5))
    pyro.sample("y", dist.Normal(t.view(12, 5) + u, 1.0), obs=y.view(12, 5))


def drawn_outside_the_plates(t, y):
    u = pyro.sample("u", STANDARD.expand([12]).to_event(1))[:, None] * pyro.param("loading", torch.zeros(()))
    with pyro.plate("schools", 12, dim=-2), pyro.plate("pupils", 5, dim=-1):
        pyro.sample("t", dist.Bernoulli(logits=u), obs=t.view(12, 5))
        pyro.sample("y", dist.Normal(t.view(12, 5) + u, 1.0), obs=y.view(12, 5))


def drawn_by_torch(t, y):
    u = torch.randn(12, 1)
    with pyro.plate("schools", 12, dim=-2), pyro.plate("pupils", 5, dim=-1):
        pyro.sample("t", dist.Bernoulli(logits=u), obs=t.view(12, 5))
        pyro.sample("y", dist.Normal(t.view(12, 5) + u, 1.0), obs=y.view(12, 5))


def of_the_inner_plate(t, y):
    years, firms = pyro.plate("years", 5, dim=-1), pyro.plate("firms", 12, dim=-2)
    with years:
        u = pyro.sample("u", STANDARD)
    with firms, years:
        pyro.sample("t", dist.Bernoulli(logits=u), obs=t.view(12, 5))
        pyro.sample("y", dist.Normal(t.view(12, 5) + u, 1.0), obs=y.view(12, 5))


def in_three_plates(t, y):
    with pyro.plate("districts", 3, dim=-3):
        u = pyro.sample("u", STANDARD)
        with pyro.plate("schools", 4, dim=-2), pyro.plate("pupils", 5, dim=-1):
            pyro.sample("t", dist.Bernoulli(logits=u), obs=t.view(3, 4, 5))
            pyro.sample("y", dist.Normal(t.view(3, 4, 5) + u, 1.0), obs=y.view(3, 4, 5))


def with_pupils_as_an_event(t, y):
    with pyro.plate("schools", 12):
        u = pyro.sample("u", STANDARD)[:, None]
        pyro.sample("t", dist.Bernoulli(logits=u.expand(12, 5)).to_event(1), obs=t.view(12, 5))
        pyro.sample("y", dist.Normal(t.view(12, 5) + u, 1.0).to_event(1), obs=y.view(12, 5))


def in_a_minibatch_of_schools(t, y):
    with pyro.plate("schools", 12, subsample_size=4, dim=-2) as chosen:
        u, t, y = pyro.sample("u", STANDARD), t.view(12, 5)[chosen], y.view(12, 5)[chosen]
        with pyro.plate("pupils", 5, dim=-1):
            pyro.sample("t", dist.Bernoulli(logits=u), obs=t)
            pyro.sample("y", dist.Normal(t + u, 1.0), obs=y)


def stacked_from_scalars(t, y):
    u = torch.stack([pyro.sample(f"u_{school}", STANDARD) for school in range(12)])[:, None]
    with pyro.plate("schools", 12, dim=-2), pyro.plate("pupils", 5, dim=-1):
        pyro.sample("t", dist.Bernoulli(logits=u), obs=t.view(12, 5))
        pyro.sample("y", dist.Normal(t.view(12, 5) + u, 1.0), obs=y.view(12, 5))


def by_position(deal):
    def model(t, y):
        with pyro.plate("schools", -(-len(t) // 30)):
            u = deal(pyro.sample("u", STANDARD), len(t))
        with pyro.plate("rows", len(t)):
            pyro.sample("t", dist.Bernoulli(logits=u), obs=t)
            pyro.sample("y", dist.Normal(t + u, 1.0), obs=y)

    return model


@pytest.mark.parametrize(
    "model",
    [
        spread_by_a_view,
        with_no_plates,
        drawn_outside_the_plates,
        drawn_by_torch,
        of_the_inner_plate,
        in_three_plates,
        with_pupils_as_an_event,
        in_a_minibatch_of_schools,
        stacked_from_scalars,
        by_position(lambda u, rows: u[torch.arange(rows) // 30]),
        by_position(lambda u, rows: u.repeat_interleave(30)[:rows]),
    ],
)
def test_an_effect_of_each_group_is_a_hidden_cause_however_it_is_written(model):
    graph = read(model, frame(60), inputs=INPUTS, confounded=[]).graph
    assert list(graph.causes.values()) == [{"t", "y"}]
    assert ("t", "y") in graph.edges


def in_a_loop_over_schools(t, y):
    for school in pyro.plate("schools", 12):
        u, took = pyro.sample(f"u_{school}", STANDARD), t.view(12, 5)[school]
        with pyro.plate(f"pupils_{school}", 5):
            pyro.sample(f"t_{school}", dist.Bernoulli(logits=u), obs=took)
            pyro.sample(f"y_{school}", dist.Normal(took + u, 1.0), obs=y.view(12, 5)[school])


@pytest.mark.parametrize("model", [in_a_loop_over_schools, schools(12, 5, LAYOUTS["stack"])])
def test_groups_that_are_taken_one_by_one_are_refused(model):
    with pytest.raises(ValueError, match="other rows"):
        read(model, frame(60), inputs=INPUTS, confounded=[])


@pytest.mark.parametrize("sizes", [(12, 5), (30, 2), (8, 8)], ids=str)
@pytest.mark.parametrize(
    "mean",
    [lambda t: t.mean(-1, keepdim=True), lambda t: t.flip(-1), lambda t: t.cumsum(-1), lambda t: t + t.roll(1, 0)],
    ids=["mean", "flip", "cumsum", "roll"],
)
def test_a_pupil_who_reads_another_is_interference(mean, sizes):
    with pytest.raises(ValueError, match="interference"):
        read(schools(*sizes, mean=mean), frame(np.prod(sizes)), inputs=INPUTS)


@pytest.mark.parametrize(("rows", "inputs"), [(10, {}), (2, {}), (23, INPUTS), (200, INPUTS)])
def test_a_layer_as_wide_as_the_rows_holds_parameters(rows, inputs):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        layer = nn.Linear(rows, rows)
        nn.init.zeros_(layer.bias)

    def model(t=None, y=None):
        first, last = (pyro.sample(name, STANDARD.expand([rows]).to_event(1)) for name in ("first", "last"))
        with pyro.plate("rows", rows if t is None else len(t)):
            u = pyro.sample("u", STANDARD)
            t = pyro.sample("t", dist.Bernoulli(logits=u), obs=t)
            pyro.sample("y", dist.Normal(layer((t + u)[:, None] * first.exp()).tanh() @ last, 1.0), obs=y)

    graph = read(model, frame(200), inputs=inputs).graph
    assert (graph.hidden, graph.parameters) == (("u",), ("first", "last"))


def test_weights_that_start_at_zero_do_not_hide_a_per_row_constant():
    loading, age = nn.Parameter(torch.zeros(1)), torch.linspace(20, 70, 60)

    def model():
        with pyro.plate("rows", 60):
            pyro.sample("y", dist.Normal(pyro.sample("t", dist.Bernoulli(0.5)) + loading * age, 1.0))

    with pytest.raises(ValueError, match="'y' uses a tensor"):
        read(model, frame(60), confounded=[])


@pytest.mark.parametrize("loading", [1.0, 0.0])
def test_a_site_outside_the_plate_with_a_value_for_each_row_is_never_cleared(loading):
    def model(t, y):
        u = loading * pyro.sample("u", STANDARD.expand([len(t)]).to_event(1))
        with pyro.plate("rows", len(t)):
            pyro.sample("t", dist.Bernoulli(logits=u), obs=t)
            pyro.sample("y", dist.Normal(t * u, 1.0), obs=y)

    assert read(model, frame(60), inputs=INPUTS).graph.causes == {"u": {"t", "y"}}
