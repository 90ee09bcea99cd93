"""A handler that overrides or hides a site is seen through or refused."""

import sys

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from chirho.counterfactual.handlers import MultiWorldCounterfactual
from chirho.interventional.handlers import do
from chirho.interventional.ops import intervene
from chirho.observational.handlers import condition
from pyro import poutine
from pyro.contrib.autoname import scope
from pyro.poutine.messenger import Messenger

from pyrobound.graphs.text import parse
from pyrobound.model import read

ROWS = 60
FRAME = pd.DataFrame(np.random.default_rng(0).integers(2, size=(ROWS, 3)) * 1.0, columns=["z", "t", "y"])
COLUMNS = {name: torch.tensor(FRAME[name].to_numpy(), dtype=torch.float32) for name in FRAME}
INSTRUMENT = parse("u [latent]; z -> t -> y; u -> {t y}")
INPUTS = {name: name for name in FRAME}
ONE = torch.tensor(1.0)


def simulator(rows=ROWS):
    with pyro.plate("rows", rows):
        u = pyro.sample("u", dist.Normal(0.0, 1.0))
        z = pyro.sample("z", dist.Bernoulli(0.5))
        t = pyro.sample("t", dist.Bernoulli(logits=z + u))
        pyro.sample("y", dist.Bernoulli(logits=t + u))


def regression(z, t, y):
    with pyro.plate("rows", len(t)):
        u = pyro.sample("u", dist.Normal(0.0, 1.0))
        pyro.sample("took", dist.Bernoulli(logits=z + u), obs=t)
        pyro.sample("response", dist.Bernoulli(logits=t + u), obs=y)


class Custom(Messenger):
    def __init__(self, before=(), after=()):
        super().__init__()
        self.before, self.after = before, after

    def _pyro_sample(self, msg):
        msg.update(self.before if msg["name"] == "t" else ())

    def _pyro_post_sample(self, msg):
        msg.update(self.after if msg["name"] == "t" else ())


def in_many_worlds(model):
    def wrapped():
        with MultiWorldCounterfactual(-2), do(actions={"t": ONE}):
            model()

    return wrapped


REFUSED = {
    "ChiRho's do": lambda model: do(model, actions={"t": ONE}),
    "ChiRho's do by a rule": lambda model: do(model, actions={"t": lambda t: 1 - t}),
    "ChiRho's do in many worlds": in_many_worlds,
    "ChiRho's condition on a constant": lambda model: condition(model, data={"t": ONE}),
    "ChiRho's condition on other values": lambda model: condition(model, data={"t": torch.ones(ROWS)}),
    "block": lambda model: poutine.block(model, hide=["t"]),
    "block of all but some": lambda model: poutine.block(model, expose=["u", "z", "y"]),
    "replay": lambda model: poutine.replay(model, poutine.block(poutine.trace(simulator).get_trace)().copy()),
    "a handler that stops": Custom(before={"stop": True}),
    "a handler that sets and stops": Custom(before={"stop": True, "value": ONE, "done": True}),
    "a handler that sets": Custom(before={"value": torch.ones(ROWS)}),
    "a handler that sets afterwards": Custom(after={"value": ONE}),
}


@pytest.mark.parametrize("wrap", REFUSED.values(), ids=REFUSED)
def test_a_site_that_a_handler_sets_or_hides_is_refused_by_name(wrap):
    with pytest.raises(ValueError, match=r"site '[tu]'.*query"):
        read(wrap(simulator), FRAME, confounded=[])


@pytest.mark.parametrize("handler", [poutine.condition, condition])
def test_a_hidden_cause_that_is_conditioned_on_is_not_taken_for_a_parameter(handler):
    with pytest.raises(ValueError, match="'u' is conditioned"):
        read(handler(regression, data={"u": ONE}), FRAME, inputs=INPUTS, confounded=[])


@pytest.mark.parametrize("wrap", [poutine.uncondition, poutine.block(hide=["took"])])
def test_an_observation_that_a_handler_drops_is_refused(wrap):
    with pytest.raises(ValueError, match=r"handler.*'took'"):
        read(wrap(regression), FRAME, inputs=INPUTS, confounded=[])


SEEN_THROUGH = {
    "ChiRho's condition": lambda model: condition(model, data=COLUMNS),
    "condition": lambda model: poutine.condition(model, data=COLUMNS),
    "do of another name": lambda model: do(model, actions={"nothing": ONE}),
    "block of parameters": lambda model: poutine.block(model, hide_types=["param"]),
    "mask": lambda model: poutine.mask(model, mask=False),
    "scale": lambda model: poutine.scale(model, 0.5),
    "trace": poutine.trace,
    "seed": lambda model: poutine.seed(model, 0),
    "another distribution": Custom(before={"fn": dist.Bernoulli(0.5).expand([ROWS])}),
    "a point mass": Custom(before={"fn": dist.Delta(COLUMNS["t"] * 0), "value": None}),
}


@pytest.mark.parametrize("wrap", SEEN_THROUGH.values(), ids=SEEN_THROUGH)
def test_a_handler_that_leaves_the_edges_in_view_is_seen_through(wrap):
    assert read(wrap(simulator), FRAME).graph == INSTRUMENT


@pytest.mark.parametrize("handler", [poutine.condition, condition])
def test_a_model_may_condition_on_its_inputs(handler):
    def model(z, t, y):
        with handler(data={"z": z, "t": t, "y": y}):
            simulator(len(z))

    assert read(model, FRAME, inputs=INPUTS).graph == INSTRUMENT


def test_an_intervention_on_a_value_is_refused():
    def model():
        pyro.sample("y", dist.Bernoulli(intervene(pyro.sample("t", dist.Bernoulli(0.5)), ONE)))

    with pytest.raises(ValueError, match=r"overrides a value.*query"):
        read(model, FRAME, confounded=[])


def test_scales_that_choose_a_site_for_each_row_make_a_parent():
    def model(t, y):
        for arm in (0, 1):
            with pyro.plate(f"rows_{arm}", len(y)), poutine.scale(scale=(t == arm) + 1e-9):
                pyro.sample(f"arm_{arm}", dist.Bernoulli(0.3 + 0.4 * arm), obs=y)

    assert read(model, FRAME, inputs={"t": "t", "y": "y"}, confounded=[]).graph == parse("t -> y")


def test_a_handler_may_rename_sites():
    graph = read(scope(regression, prefix="arm"), FRAME, inputs=INPUTS).graph
    assert graph.causes == {"arm/u": {"t", "y"}}


def test_a_debugger_is_put_back():
    def debugger(frame, event, value):
        return None

    before = sys.gettrace()
    sys.settrace(debugger)
    try:
        read(simulator, FRAME)
        assert sys.gettrace() is debugger
    finally:
        sys.settrace(before)
