"""Constructs that hide an edge from a plain trace: each is followed or refused."""

import math
import random

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine

from pyrobound.graphs.text import parse
from pyrobound.model import read

ROWS = 50
FRAME = pd.DataFrame(np.random.default_rng(0).normal(size=(ROWS, 3)), columns=["z", "x", "y"])
CHAIN = parse("z -> x -> y")


def chain(link, law=lambda z: dist.Normal(z, 1.0)):
    """z -> x -> y for one unit, with `link` between x and y."""

    def model():
        x = pyro.sample("x", law(pyro.sample("z", dist.Normal(0.0, 1.0))))
        pyro.sample("y", dist.Normal(link(x), 1.0))

    return model


def plated(link, **options):
    return pyro.plate("rows", ROWS, **options)(chain(link))


def graph_of(model, **options):
    return read(model, FRAME, confounded=[], **options).graph


def through_buffer(write):
    def link(x):
        buffer = torch.zeros(ROWS, 2)
        early_view = buffer[:, 0]
        write(buffer, x)
        return early_view

    return link


def through_data(x):
    holder = torch.zeros(ROWS)
    holder.data = x
    return holder


def through_augmented_assignment(x):
    total = torch.zeros(ROWS)
    other_name = total
    total += x
    return other_name


FOLLOWED = {
    "add_": lambda x: torch.zeros(ROWS).add_(x),
    "copy_": through_buffer(lambda buffer, x: buffer[:, 0].copy_(x)),
    "out=": through_buffer(lambda buffer, x: torch.mul(x, 2, out=buffer[:, 0])),
    "column assignment": through_buffer(lambda buffer, x: buffer.__setitem__((slice(None), 0), x)),
    "mask assignment": through_buffer(lambda buffer, x: buffer.__setitem__(x > 0, 1.0)),
    "mask that no row passes": through_buffer(lambda buffer, x: buffer.__setitem__(x > 99, 1.0)),
    "masked copy": through_buffer(lambda buffer, x: buffer[:, 0].__setitem__(x > 0, x[x > 0])),
    "masked_fill_": through_buffer(lambda buffer, x: buffer.masked_fill_(x[:, None] > 0, 1.0)),
    "+=": through_augmented_assignment,
    "setting .data": through_data,
    "getting .data": lambda x: x.data,
    "detach": lambda x: x.detach(),
    "torch.tensor": lambda x: torch.tensor(x),
    "Parameter": lambda x: torch.nn.Parameter(x),
    "zero coefficient": lambda x: 0 * x,
    "where": lambda x: torch.where(x > 99, 1.0, 0.0),
    "table": lambda x: torch.tensor([0.0, 1.0])[(x > 0).long()],
    "own row of a table": lambda x: torch.ones(ROWS, 2)[torch.arange(ROWS), (x > 0).long()],
    "softmax within a row": lambda x: torch.stack([x, -x], dim=-1).softmax(-1)[:, 0],
    "einsum": lambda x: torch.einsum("nk,k->n", x[:, None], torch.ones(1)),
    "flatten and back": lambda x: torch.stack([x, x], 1).reshape(-1).reshape(ROWS, 2).sum(1),
}


@pytest.mark.parametrize("link", FOLLOWED.values(), ids=FOLLOWED)
def test_an_edge_is_followed_through_any_torch_call(link):
    assert graph_of(plated(link)) == CHAIN


@pytest.mark.parametrize(
    "link",
    [lambda x: torch.tensor([x])[0], lambda x: 1.0 if x > 0 else 0.0, lambda x: 1.0 if x > 99 else 0.0],
    ids=["torch.tensor([x])", "if", "if that is never true"],
)
def test_an_edge_is_followed_through_a_list_or_a_test(link):
    assert graph_of(chain(link)) == CHAIN


@pytest.mark.parametrize(
    "link",
    [lambda x: [0.0, 0.0, 5.0][x], lambda x: x.item() / 2, lambda x: math.exp(x), lambda x: {2: 1.0}.get(int(x), 0.0)],
    ids=["list", "item", "math", "dict"],
)
def test_every_level_of_a_finite_site_is_tried(link):
    assert graph_of(chain(link, lambda z: dist.Categorical(logits=z + torch.tensor([9.0, 0.0, -9.0])))) == CHAIN


def test_a_branch_adds_edges_from_both_arms_and_only_to_the_sites_that_it_changes():
    def model():
        u = pyro.sample("u", dist.Normal(0.0, 1.0))
        z = pyro.sample("z", dist.Bernoulli(0.001))
        x = pyro.sample("x", dist.Normal(u, 1.0) if z else dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Normal(x + u, 1.0))

    assert graph_of(model) == parse("u [latent]; z -> x -> y; u -> {x y}")


def test_a_branch_on_a_parameter_keeps_the_edges_of_both_arms():
    def model():
        included = pyro.sample("included", dist.Bernoulli(0.001))
        with pyro.plate("rows", ROWS):
            x = pyro.sample("x", dist.Normal(0.0, 1.0))
            pyro.sample("y", dist.Normal(x if included else 0.0, 1.0))

    assert graph_of(model).edges == (("x", "y"),)


def test_too_many_branches_are_refused():
    with pytest.raises(ValueError, match=r"too many.*torch\.where"):
        graph_of(plated(lambda x: torch.tensor([1.0 if each > 0 else 0.0 for each in x])))


ESCAPES = {
    "item": lambda x: x.item(),
    "float": float,
    "math": math.tanh,
    "numpy": lambda x: torch.as_tensor(x.numpy()),
    "numpy function": lambda x: torch.as_tensor(np.tanh(x)),
    "tolist": lambda x: x.tolist(),
    "list": lambda x: [0.0, 1.0][x.long().clamp(0, 1)],
    "legacy constructor": lambda x: torch.Tensor([x])[0],
}


@pytest.mark.parametrize("link", ESCAPES.values(), ids=ESCAPES)
def test_a_continuous_value_that_leaves_torch_is_refused(link):
    with pytest.raises(ValueError, match=r"'x' leaves torch.*test_traps\.py, line.*'y'.*Keep it a tensor"):
        graph_of(chain(link))


def test_printing_and_asserting_add_no_edges(capsys):
    def link(x):
        print(x, f"{x.mean():.2f}")
        assert x.isfinite().all()
        return x

    assert graph_of(plated(link)) == CHAIN


@pytest.mark.filterwarnings("ignore")
def test_compiled_code_is_refused():
    doubled = torch.jit.trace(lambda x: 2 * x, torch.zeros(()))
    with pytest.raises(ValueError, match=r"'y'.*compiled code"):
        graph_of(chain(doubled))


@pytest.mark.parametrize(
    "draw",
    [lambda: torch.randn(ROWS), lambda: dist.Normal(0.0, 1.0).sample([ROWS]), lambda: torch.empty(ROWS).uniform_()],
    ids=["randn", "sample", "in place"],
)
def test_a_raw_random_draw_is_a_hidden_cause(draw):
    def model():
        u = draw()
        with pyro.plate("rows", ROWS):
            pyro.sample("y", dist.Normal(pyro.sample("x", dist.Normal(u, 1.0)) + u, 1.0))

    assert list(read(model, FRAME).graph.causes.values()) == [{"x", "y"}]


def test_two_raw_draws_are_two_causes():
    def model():
        x = pyro.deterministic("x", torch.randn(()))
        pyro.deterministic("y", x + torch.randn(()))

    assert not graph_of(model).causes


@pytest.mark.parametrize("draw", [random.random, np.random.normal, np.random.default_rng(0).normal])
def test_randomness_from_outside_torch_is_refused(draw):
    with pytest.raises(ValueError, match=r"pyro\.sample"):
        graph_of(chain(lambda x: x + draw()))


MIXING = {
    "mean": lambda x: x.mean(),
    "centring": lambda x: x - x.mean(),
    "keepdim": lambda x: x.sum(0, keepdim=True),
    "cumsum": lambda x: x.cumsum(0),
    "roll": lambda x: x.roll(1),
    "flip": lambda x: x.flip(0),
    "sort": lambda x: x.sort().values,
    "softmax": lambda x: x.softmax(0),
    "first row": lambda x: x[0],
    "lag": lambda x: torch.cat([torch.zeros(1), x[:-1]]),
    "matrix": lambda x: torch.ones(ROWS, ROWS) @ x,
    "mean of a subset": lambda x: x[x > 0].mean(),
    "pairs": lambda x: (x[:, None] - x[None, :]).abs().sum(1),
    "threshold on a mean": lambda x: 1.0 if x.mean() > 99 else 0.0,
    "batch norm": lambda x: torch.nn.BatchNorm1d(1)(x[:, None])[:, 0],
}


@pytest.mark.parametrize("link", MIXING.values(), ids=MIXING)
def test_interference_between_rows_is_refused(link):
    with pytest.raises(ValueError, match=r"'y' depends on other rows' values of 'x'.*interference"):
        graph_of(plated(link))


@pytest.mark.parametrize("link", [lambda x: x - x.mean(), lambda x: x.cumsum(0)])
def test_interference_within_a_minibatch_is_refused(link):
    with pytest.raises(ValueError, match="interference"):
        graph_of(plated(link, subsample_size=8))


def test_a_count_of_the_inputs_that_enters_a_mechanism_is_interference():
    def model(x):
        pyro.sample("y", dist.Normal(x + int((x > 0).sum()), 1.0))

    with pytest.raises(ValueError, match="interference"):
        graph_of(model, inputs={"x": "x"})


def test_a_loop_that_reads_the_row_before_is_interference():
    def model(x, y):
        for i in pyro.plate("rows", len(x)):
            pyro.sample(f"y_{i}", dist.Normal(x[i - 1], 1.0), obs=y[i])

    with pytest.raises(ValueError, match=r"'y' depends on other rows"):
        graph_of(model, inputs={"x": "x", "y": "y"})


def test_a_summary_that_is_only_recorded_is_harmless():
    def link(x):
        pyro.deterministic("average", x.mean())
        return x

    assert graph_of(plated(link)).project() == CHAIN


def test_a_hidden_cause_confounds_through_a_hidden_deterministic_site():
    def model():
        frailty = pyro.deterministic("frailty", pyro.sample("u", dist.Normal(0.0, 1.0)).exp())
        pyro.sample("y", dist.Normal(pyro.sample("x", dist.Normal(frailty, 1.0)) + frailty, 1.0))

    assert list(read(model, FRAME).graph.causes.values()) == [{"x", "y"}]


def test_a_tensor_that_is_recorded_as_a_site_afterwards_keeps_its_edge():
    def model():
        x = pyro.sample("z", dist.Normal(0.0, 1.0)) + 1
        y = 2 * x
        pyro.deterministic("y", y)
        pyro.deterministic("x", x)

    assert graph_of(model) == parse("z -> x -> y; z -> y")


def test_a_distribution_that_reads_a_variable_through_a_closure_keeps_its_edge():
    class Shifted(dist.TorchDistribution):
        arg_constraints = {}  # noqa: RUF012

        def __init__(self, shift):
            self.shift = shift
            super().__init__()

        def sample(self, sample_shape=()):
            return self.shift() + torch.randn(())

    def model():
        x = pyro.sample("x", dist.Normal(0.0, 1.0))
        pyro.sample("y", Shifted(lambda: x))

    assert graph_of(model) == parse("x -> y")


def test_a_vector_that_is_dealt_out_to_the_rows_is_a_hidden_cause():
    def model():
        u = pyro.sample("u", dist.Normal(0.0, 1.0).expand([ROWS // 2]).to_event(1)).repeat_interleave(2)
        with pyro.plate("rows", ROWS):
            pyro.sample("y", dist.Normal(pyro.sample("x", dist.Normal(u, 1.0)) + u, 1.0))

    assert read(model, FRAME).graph.causes == {"u": {"x", "y"}}


def test_a_plate_of_fixed_size_still_holds_the_hidden_causes():
    def model(x, y):
        with pyro.plate("rows", ROWS):
            u = pyro.sample("u", dist.Normal(0.0, 1.0))
            pyro.sample("x", dist.Normal(u, 1.0), obs=x)
            pyro.sample("y", dist.Normal(u, 1.0), obs=y)

    assert read(model, FRAME, inputs={"x": "x", "y": "y"}).graph.causes == {"u": {"x", "y"}}


AGE = torch.linspace(20, 70, ROWS)


@pytest.mark.parametrize(
    "link",
    [
        lambda x: x + AGE,
        lambda x: x + torch.from_numpy(FRAME.z.to_numpy(copy=True)),
        lambda x: x + torch.tensor(FRAME.z.to_list()),
        lambda x: x + torch.arange(len(x)),
        lambda x: x + AGE[: len(x)],
    ],
    ids=["global", "array", "list", "row number", "slice"],
)
@pytest.mark.parametrize("inputs", [{}, {"x": "x"}], ids=["plate", "inputs"])
def test_a_per_row_tensor_from_elsewhere_is_refused(link, inputs):
    model = (lambda x: pyro.sample("y", dist.Normal(link(x), 1.0))) if inputs else plated(link)
    with pytest.raises(ValueError, match=r"'y' uses a tensor.*inputs="):
        graph_of(model, inputs=inputs)


def test_a_per_row_tensor_in_model_kwargs_is_refused():
    with pytest.raises(ValueError, match="inputs="):
        graph_of(lambda y: pyro.sample("seen", dist.Normal(0.0, 1.0), obs=y), model_kwargs={"y": AGE})


def test_a_list_that_a_loop_reads_row_by_row_is_refused():
    ages = AGE.tolist()

    def model(x):
        for i in pyro.plate("rows", len(x)):
            pyro.sample(f"y_{i}", dist.Normal(x[i] + ages[i], 1.0))

    with pytest.raises(ValueError, match=r"'y' uses a number.*inputs="):
        graph_of(model, inputs={"x": "x"})


@pytest.mark.parametrize("wrap", [chain, plated])
def test_a_per_row_factor_is_refused(wrap):
    with pytest.raises(ValueError, match=r"pyro\.factor 'tilt'.*Selected"):
        graph_of(wrap(lambda x: pyro.factor("tilt", -(x**2).sum()) or x))


def test_a_site_conditioned_on_a_constant_is_refused():
    def link(x):
        pyro.sample("kept", dist.Bernoulli(logits=x), obs=torch.tensor(1.0))
        return x

    with pytest.raises(ValueError, match=r"'kept' is conditioned.*given="):
        graph_of(chain(link))


@pytest.mark.parametrize("handler", [poutine.do, poutine.condition])
@pytest.mark.parametrize("depth", ["outermost", "under another handler", "inside the model"])
def test_a_model_under_do_or_condition_is_refused_with_the_query_to_write(handler, depth):
    inner = handler(chain(lambda x: x), data={"x": torch.tensor(1.0)})
    model = {"outermost": inner, "under another handler": poutine.scale(inner, 2.0)}.get(depth, lambda: inner())
    with pytest.raises(ValueError, match=r"'x'.*query"):
        graph_of(model)


@pytest.mark.parametrize(
    "link",
    [
        lambda count: torch.ones(count).sum(),
        lambda count: pyro.sample("claims", dist.Exponential(1.0).expand([count]).to_event(1)).sum(),
        lambda count: pyro.plate("each", count + 1)(lambda: pyro.sample("claims", dist.Exponential(1.0)))().sum(),
    ],
    ids=["tensor", "law", "plate"],
)
def test_a_count_that_sets_a_size_is_refused(link):
    with pytest.raises(ValueError, match="'x' leaves torch"):
        graph_of(chain(lambda x: link(x.long()), lambda z: dist.Poisson(z.exp() + 5)))


def test_a_finite_site_that_sets_a_size_keeps_its_edge():
    assert graph_of(chain(lambda x: torch.ones(int(x)).sum(), lambda z: dist.Bernoulli(logits=z))) == CHAIN


def test_two_raw_coins_are_tried_in_all_four_ways():
    def link(x):
        first, second = bool(torch.rand(()) < 0.001), bool(torch.rand(()) < 0.001)
        return x if first and not second else 0.0

    assert graph_of(chain(link)).project() == CHAIN


@pytest.mark.parametrize("wrap", [lambda model: model, pyro.plate("units", 9)], ids=["unit", "plate"])
def test_a_distributions_cached_property_keeps_its_edge(wrap):
    def model():
        law = dist.Bernoulli(logits=pyro.sample("z", dist.Normal(0.0, 1.0)))
        pyro.sample("x", law)
        pyro.sample("y", dist.Normal(law.probs, 1.0))

    assert graph_of(wrap(model)) == parse("z -> {x y}")


def test_the_column_that_selects_rows_stays_a_cause_after_further_slicing():
    def model(data):
        pyro.sample("y", dist.Normal(0.0, 1.0), obs=data[data[:, 0] > 0][:, 1].double())

    assert graph_of(model, inputs={"data": ["x", "y"]}) == parse("x -> y")


@pytest.mark.filterwarnings("ignore")
def test_compiled_code_is_refused_even_if_two_runs_agree():
    same = torch.jit.trace(lambda x: x + 0, torch.zeros(()))
    with pytest.raises(ValueError, match="compiled code"):
        graph_of(chain(same, lambda z: dist.Bernoulli(logits=0 * z - 6)))


def test_a_branch_that_cannot_be_run_is_refused():
    with pytest.raises(ValueError, match="edges on that branch cannot be read"):
        graph_of(chain(lambda x: x.reshape(2) if x > 99 else 0.0))


def test_a_branch_on_a_raw_draw_that_all_rows_share_keeps_its_edges():
    assert graph_of(plated(lambda x: x if torch.rand(()) < 0.001 else 0.0)) == CHAIN
