"""Models as people write them."""

import functools

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer.reparam import LocScaleReparam
from pyro.nn import PyroModule, PyroParam, PyroSample
from torch import nn

from pyrobound.graphs.mixed import Graph
from pyrobound.graphs.text import parse
from pyrobound.model import read
from pyrobound.model.arguments import PROBE_SIZES

ROWS = 200
RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {name: RNG.integers(2, size=ROWS) for name in "zx"}
    | {name: RNG.normal(size=ROWS) for name in "aby"}
    | {"clinic": RNG.choice(["north", "south", "east"], ROWS)}
)
REGRESSION = {"covariates": ["a", "b"], "x": "x", "y": "y"}
STANDARD = dist.Normal(0.0, 1.0)


def check(model, text, parameters="", frame=FRAME, **options):
    reading = read(model, frame, confounded=[], **options)
    expected = parse(text)
    assert reading.graph == Graph(
        expected.nodes, expected.edges, expected.bidirected, expected.hidden, parameters.split()
    )
    return reading


def trial():
    health = pyro.sample("health", STANDARD)
    luck = pyro.sample("luck", STANDARD)
    z = pyro.sample("z", dist.Bernoulli(0.5))
    x = pyro.sample("x", dist.Bernoulli(logits=3 * z + health))
    pyro.deterministic("y", (x + health + luck > 0).float())


@pytest.mark.parametrize("plate", [None, (1,), (2,), (ROWS,), (1000, 64)], ids=str)
def test_a_simulator_reads_the_same_with_any_plate_or_none(plate):
    model = pyro.plate("rows", *plate)(trial) if plate else trial
    reading = check(model, "{health luck} [latent]; z -> x -> y; health -> {x y}; luck -> y")
    assert reading.supports == dict.fromkeys("zxy", (0, 1))


def test_short_noise_names_are_not_near_misses_of_their_columns():
    def model():
        noise = {name: pyro.sample(name, STANDARD) for name in ("u1", "u2", "ex", "ey")}
        x = pyro.deterministic("x", noise["u1"] + noise["ex"], event_dim=0)
        pyro.deterministic("y", x**2 + noise["u1"] + noise["u2"] + noise["ey"], event_dim=0)

    check(model, "{u1 u2 ex ey} [latent]; {u1 ex} -> x; {x u1 u2 ey} -> y")


def regression(covariates, x, y=None, batch=None):
    slopes = pyro.sample("slopes", STANDARD.expand([2, covariates.shape[1]]).to_event(2))
    effect = pyro.sample("effect", STANDARD)
    scale = pyro.param("scale", torch.tensor(1.0), constraint=dist.constraints.positive)
    with pyro.plate("rows", len(covariates), subsample_size=batch) as rows:
        covariates, x, y = covariates[rows], pyro.subsample(x, event_dim=0), y.index_select(0, rows)
        pyro.sample("treatment", dist.Bernoulli(logits=covariates @ slopes[0]), obs=x)
        pyro.sample("response", dist.Normal(covariates @ slopes[1] + effect * x, scale), obs=y)


@pytest.mark.parametrize("batch", [None, 3, 10, 128])
def test_a_regression_reads_the_same_with_any_minibatch(batch):
    options = {"inputs": REGRESSION, "model_kwargs": {"batch": batch}}
    reading = check(regression, "{a b} -> {x y}; x -> y", "slopes effect scale", **options)
    assert reading.aliases == {"treatment": "x", "response": "y"}
    assert reading.supports == {"x": (0, 1)}


@pytest.mark.parametrize("rows", [1, 2, 3, 23])
def test_a_short_frame_reads_like_a_long_one(rows):
    check(regression, "{a b} -> {x y}; x -> y", "slopes effect scale", FRAME[:rows], inputs=REGRESSION)


@pytest.mark.parametrize(
    "column",
    [
        FRAME.x.astype(bool),
        FRAME.x.astype("boolean").mask(FRAME.z == 1),
        FRAME.x.astype("Int64").mask(FRAME.z == 1),
        FRAME.x.map({0: "no", 1: "yes"}).mask(FRAME.z == 1),
        FRAME.x.map({0: "no", 1: "yes"}).astype("category"),
        FRAME.x * np.nan,
    ],
    ids=lambda column: str(column.dtype),
)
def test_labels_and_gaps_do_not_change_the_graph(column):
    frame = FRAME.assign(x=column, a=column, y=FRAME.y.mask(FRAME.z == 0))
    check(regression, "{a b} -> {x y}; x -> y", "slopes effect scale", frame, inputs=REGRESSION)


def test_a_partial_and_a_bound_method_are_models():
    class Holder:
        def model(self, covariates, x, y):
            regression(covariates, x, y)

    for model in (functools.partial(regression, batch=4), Holder().model):
        check(model, "{a b} -> {x y}; x -> y", "slopes effect scale", inputs=REGRESSION)


def test_with_no_plate_the_sites_without_rows_are_parameters():
    def model(x, y):
        slope = pyro.sample("slope", dist.Normal(y.mean(), y.std()))
        u = pyro.sample("u", dist.Normal(torch.zeros_like(y), 1.0))
        pyro.sample("x", dist.Bernoulli(logits=u), obs=x)
        pyro.sample("y", dist.Normal(slope * x + u, 1.0), obs=y)

    check(model, "u [latent]; u -> {x y}; x -> y", "slope", inputs={"x": "x", "y": "y"})


@pytest.mark.parametrize(
    "split", [lambda data: data.T, lambda data: data.unbind(1), lambda d: [d[:, k] for k in range(3)]]
)
def test_the_columns_of_one_matrix_are_told_apart(split):
    def model(data):
        z, x, y = split(data)
        with pyro.plate("rows", len(data)):
            u = pyro.sample("u", STANDARD)
            pyro.sample("took", dist.Bernoulli(logits=z + u), obs=x)
            pyro.sample("outcome", dist.Normal(x + u, 1.0), obs=y)

    check(model, "u [latent]; z -> x -> y; u -> {x y}", inputs={"data": ["z", "x", "y"]})


@pytest.mark.parametrize("centred", [True, False])
def test_an_effect_indexed_by_row_is_a_hidden_cause_and_its_index_a_parent(centred):
    def model(clinic, x, y):
        spread = pyro.sample("spread", dist.HalfNormal(1.0))
        with pyro.plate("clinics", int(clinic.max()) + 1):
            quality = pyro.sample("quality", dist.Normal(0.0, spread) if centred else STANDARD)
        quality = quality if centred else spread * quality
        with pyro.plate("rows", len(x)):
            pyro.sample("x", dist.Bernoulli(logits=quality[clinic]), obs=x)
            pyro.sample("y", dist.Normal(x + quality[clinic], 1.0), obs=y)

    inputs = {name: name for name in ("clinic", "x", "y")}
    for frame in (FRAME, FRAME.assign(clinic=np.arange(ROWS) // 2 * 1.0)):
        check(model, "quality [latent]; {quality clinic} -> {x y}; x -> y", "spread", frame, inputs=inputs)


def test_a_site_of_an_outer_plate_is_a_hidden_cause():
    def model():
        slope = pyro.sample("slope", STANDARD)
        with pyro.plate("clinics", 4, dim=-2):
            quality = pyro.sample("quality", STANDARD)
            with pyro.plate("patients", 9, dim=-1):
                x = pyro.sample("x", dist.Bernoulli(logits=quality))
                pyro.sample("y", dist.Normal(slope * x + quality, 1.0))

    check(model, "quality [latent]; quality -> {x y}; x -> y", "slope")


def test_a_mixture_confounds_through_its_class():
    @pyro.infer.config_enumerate
    def model(x, y):
        weights = pyro.sample("weights", dist.Dirichlet(torch.ones(3)))
        with pyro.plate("classes", 3):
            means = pyro.sample("means", STANDARD)
        with pyro.plate("rows", len(x)):
            kind = pyro.sample("kind", dist.Categorical(weights))
            pyro.sample("x", dist.Bernoulli(torch.tensor([0.1, 0.5, 0.9])[kind]), obs=x)
            pyro.sample("y", dist.Normal(means[kind] + x, 1.0), obs=y)

    check(model, "{kind means} [latent]; kind -> {x y}; {x means} -> y", "weights", inputs={"x": "x", "y": "y"})


@pytest.mark.parametrize(
    "loop",
    [range, lambda n: pyro.plate("rows", n), lambda n: pyro.plate("rows", n, subsample_size=5)],
    ids=["range", "plate", "minibatch"],
)
@pytest.mark.parametrize("given", [True, False])
def test_a_loop_over_the_rows_reads_like_a_plate(loop, given):
    def model(z=None, x=None, y=None):
        slope = pyro.sample("slope", STANDARD)
        for i in loop(len(z) if given else 12):
            u = pyro.sample(f"u_{i}", STANDARD)
            offered = z[i] if given else pyro.sample(f"z_{i}", dist.Bernoulli(0.5))
            took = pyro.sample(f"x_{i}", dist.Bernoulli(logits=offered + u), obs=x[i] if given else None)
            pyro.sample(f"y_{i}", dist.Normal(slope * took + u, 1.0), obs=y[i] if given else None)

    check(model, "u [latent]; z -> x -> y; u -> {x y}", "slope", inputs={name: name for name in "zxy" if given})


def test_a_loop_over_the_covariates_makes_parameters():
    def model(covariates, x, y):
        mean = x.float()
        for j in pyro.plate("covariates", 2):
            mean = mean + pyro.sample(f"slope_{j}", STANDARD) * covariates[:, j]
        pyro.sample("y", dist.Normal(mean, 1.0), obs=y)

    check(model, "{a b x} -> y", "slope_0 slope_1", inputs=REGRESSION)


def test_a_bayesian_network_module_has_parameters_and_no_hidden_cause():
    class Network(PyroModule):
        def __init__(self):
            super().__init__()
            self.layer = PyroModule[nn.Linear](3, 64)
            self.layer.weight = PyroSample(STANDARD.expand([64, 3]).to_event(2))
            self.head = PyroModule[nn.Linear](64, 1, bias=False)
            self.shift = PyroSample(STANDARD)
            self.scale = PyroParam(torch.tensor(1.0), constraint=dist.constraints.positive)

        def forward(self, covariates, x, y=None):
            mean = self.head(self.layer(torch.cat([covariates, x[:, None]], 1)).relu()).squeeze(-1)
            with pyro.plate("rows", len(x)):
                pyro.sample("x", dist.Bernoulli(logits=2 * self.shift), obs=x)
                pyro.sample("y", dist.Normal(mean + self.shift, self.scale), obs=y)

    check(Network(), "{a b x} -> y", "layer.weight layer.bias head.weight shift scale", inputs=REGRESSION)


def test_a_deep_latent_variable_model_with_a_joint_site_is_read():
    decoder, head = nn.Linear(4, 2), nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.ELU(), nn.Linear(8, 2))

    def model(covariates, x, y):
        pyro.module("decoder", decoder)
        with pyro.plate("rows", len(x)):
            u = pyro.sample("u", dist.Normal(covariates.new_zeros(len(x), 4), 1.0).to_event(1))
            pyro.sample("proxies", dist.Normal(decoder(u), 1.0).to_event(1), obs=covariates)
            x = pyro.sample("x", dist.Bernoulli(logits=u.sum(-1)), obs=x)
            pyro.sample("y", dist.Normal(torch.where(x.bool(), *head(u).unbind(-1)), 1.0), obs=y)

    text = "u [latent]; u -> {a b x y}; x -> y; a <-> b"
    check(model, text, "decoder$$$weight decoder$$$bias", inputs=REGRESSION)


def test_a_reparameterised_site_keeps_its_children():
    model = pyro.poutine.reparam(pyro.plate("rows", 9)(trial), {"health": LocScaleReparam(0.0)})
    assert read(model, FRAME).graph.project().edges[-2:] == (("x", "y"), ("z", "x"))
    assert list(read(model, FRAME).graph.causes.values()) == [{"x", "y"}]


@pytest.mark.parametrize("style", ["mask", "subset"])
def test_one_site_for_each_arm_makes_the_treatment_a_parent(style):
    def model(x, y):
        for arm in (0, 1):
            law = dist.Normal(pyro.sample(f"mean_{arm}", STANDARD), 1.0)
            if style == "mask":
                with pyro.plate(f"rows_{arm}", len(y)), pyro.poutine.mask(mask=x == arm):
                    pyro.sample(f"arm_{arm}", law, obs=y)
            else:
                with pyro.plate(f"rows_{arm}", int((x == arm).sum())):
                    pyro.sample(f"arm_{arm}", law, obs=y[x == arm])

    check(model, "x -> y", "mean_0 mean_1", inputs={"x": "x", "y": "y"})


@pytest.mark.parametrize("style", ["mask", "subset", "obs_mask", "branch"])
def test_skipping_missing_outcomes_adds_no_edges(style):
    def model(x, y):
        seen, mean = ~y.isnan(), pyro.sample("slope", STANDARD) * x
        if style == "subset" or (style == "branch" and not seen.all()):
            pyro.sample("y", dist.Normal(mean[seen], 1.0), obs=y[seen])
        elif style == "obs_mask":
            pyro.sample("y", dist.Normal(mean, 1.0), obs=y, obs_mask=seen)
        else:
            pyro.sample("y", dist.Normal(mean, 1.0).mask(seen), obs=y.nan_to_num())

    frame = FRAME.assign(y=FRAME.y.mask(FRAME.z == 1))
    assert read(model, frame, inputs={"x": "x", "y": "y"}, confounded=[]).graph.project() == parse("x -> y")


def test_a_site_may_observe_a_rescaled_column_but_not_a_coarsened_one():
    def model(x, y, change):
        pyro.sample("outcome", dist.Normal(x, 1.0), obs=change(y))

    inputs = {"x": "x", "y": "y"}
    check(model, "x -> y", inputs=inputs, model_kwargs={"change": lambda y: (y + 9).log()})
    with pytest.raises(ValueError, match=r"'outcome' observes a value computed from 'y'.*as a column"):
        read(model, FRAME, inputs=inputs, model_kwargs={"change": lambda y: (y > 0).float()})


def test_flat_priors_and_penalties_on_parameters_are_parameters():
    def model(x, y):
        slope = pyro.sample("slope", dist.ImproperUniform(dist.constraints.positive, (), ()))
        pyro.factor("penalty", -(slope**2))
        pyro.sample("y", dist.Normal(pyro.deterministic("twice", 2 * slope) * x, 1.0), obs=y)

    check(model, "x -> y", "slope penalty twice", inputs={"x": "x", "y": "y"})


def test_finite_supports_are_reported():
    def model():
        z = pyro.sample("z", dist.Categorical(torch.ones(3)))
        x = pyro.sample("x", dist.Binomial(4, logits=z.float()))
        pyro.sample("y", dist.Poisson(x + 1))

    assert check(model, "z -> x -> y").supports == {"z": (0, 1, 2), "x": (0, 1, 2, 3, 4)}


def test_the_number_of_levels_may_enter_a_distribution():
    def model(z):
        levels = int(z.max()) + 1
        pyro.sample("z", dist.Categorical(torch.ones(levels) / levels), obs=z)

    check(model, "z", inputs={"z": "z"})


def test_a_count_of_trials_that_is_a_variable_gives_no_support():
    def model():
        pyro.sample("y", dist.Binomial(pyro.sample("x", dist.Poisson(3.0)), 0.5))

    assert check(model, "x -> y").supports == {}


def test_keeping_the_complete_rows_makes_no_cycle():
    def model(covariates, x, y):
        complete = ~y.isnan()
        regression(covariates[complete], x[complete], y[complete])

    check(model, "{a b} -> {x y}; x -> y", "slopes effect scale", inputs=REGRESSION)


def test_one_integer_column_may_be_an_index_and_another_a_number():
    def model(z, x, y):
        pyro.sample("y", dist.Normal(torch.tensor([0.0, 1.0])[z] + x[:, None] @ torch.ones(1), 1.0), obs=y)

    check(model, "{z x} -> y", inputs={name: name for name in "zxy"})


@pytest.mark.parametrize("plate", [None, 2, 10])
def test_potential_outcomes_are_hidden_sites_and_not_rows(plate):
    def model():
        y0, y1 = pyro.sample("y0", STANDARD), pyro.sample("y1", STANDARD)
        x = pyro.sample("x", dist.Bernoulli(logits=y1 - y0))
        pyro.deterministic("y", torch.where(x == 1, y1, y0))

    check(pyro.plate("rows", plate)(model) if plate else model, "{y0 y1} [latent]; {y0 y1} -> {x y}; x -> y")


def test_distributions_and_transforms_that_are_built_once_tie_no_sites_together():
    coin, squash = dist.Bernoulli(logits=0.0), dist.transforms.ExpTransform(cache_size=1)

    def model():
        x = pyro.sample("x", coin) - coin.mean
        pyro.sample("a", dist.TransformedDistribution(dist.Normal(x, 1.0), [squash]))
        pyro.sample("b", dist.TransformedDistribution(STANDARD, [squash]))

    check(model, "x -> a; b")


def test_effects_drawn_in_a_loop_over_the_groups_are_hidden_causes():
    def model(clinic, x, y):
        quality = torch.stack([pyro.sample(f"quality_{j}", STANDARD) for j in pyro.plate("clinics", 3)])[clinic]
        pyro.sample("x", dist.Bernoulli(logits=quality), obs=x)
        pyro.sample("y", dist.Normal(quality + x, 1.0), obs=y)

    graph = read(model, FRAME, inputs={name: name for name in ("clinic", "x", "y")}).graph
    assert list(graph.causes.values()) == [{"x", "y"}]


@pytest.mark.parametrize("count", [lambda g: g.max() + 1, lambda g: g.max().item() + 1, lambda g: len(g.unique())])
def test_the_inputs_may_set_the_number_of_groups(count):
    def model(clinic, y):
        with pyro.plate("clinics", count(clinic)):
            level = pyro.sample("level", dist.Normal(torch.zeros(count(clinic)), 1.0))
        pyro.sample("y", dist.Normal(level[clinic], 1.0), obs=y)

    check(model, "level [latent]; {level clinic} -> y", inputs={"clinic": "clinic", "y": "y"})


def test_a_vague_prior_may_give_invalid_probabilities():
    def model():
        slope = pyro.sample("slope", dist.Normal(0.0, 100.0))
        with pyro.plate("rows", 10):
            pyro.sample("x", dist.Bernoulli(slope * pyro.sample("a", STANDARD)))

    check(model, "a -> x", "slope")


@pytest.mark.parametrize("join", [torch.stack, lambda pair, dim: torch.cat([each[:, None] for each in pair], dim)])
def test_a_joint_distribution_keeps_the_edge_between_its_columns(join):
    def model(a, b, y):
        law = dist.MultivariateNormal(torch.stack([a, 2 * b], -1), torch.eye(2))
        pyro.sample("both", law, obs=join([b, y], -1).double())

    check(model, "a -> b -> y; b <-> y", inputs={name: name for name in "aby"})


def test_a_minibatch_that_the_model_chooses_is_not_a_cause():
    def model(x, y):
        chosen = torch.randperm(len(y))[:10]
        with pyro.plate("rows", len(y), subsample=chosen):
            pyro.sample("y", dist.Normal(x[chosen].float(), 1.0), obs=y[chosen])

    check(model, "x -> y", inputs={"x": "x", "y": "y"})


@pytest.mark.parametrize("given", [True, False])
def test_a_loop_as_long_as_the_data_is_cut_short(given):
    visited = set()

    def model(y=None):
        for i in pyro.plate("rows", ROWS):
            visited.add(i)
            u = pyro.sample(f"u_{i}", STANDARD)
            pyro.sample(f"y_{i}", dist.Normal(u, 1.0), obs=y[i] if given else None)

    check(model, "u [latent]; u -> y", inputs={"y": "y"} if given else {})
    assert len(visited) < 50


def test_groups_that_a_few_rows_leave_out_do_not_break_a_count_of_them():
    def model(clinic, y):
        level = pyro.sample("level", STANDARD.expand([len(clinic.unique())]).to_event(1))
        pyro.sample("y", dist.Normal(level[clinic], 1.0), obs=y)

    frame = pd.DataFrame({"clinic": np.arange(50_000) % 300, "y": 0.0})
    check(model, "level [latent]; {level clinic} -> y", frame=frame, inputs={"clinic": "clinic", "y": "y"})


@pytest.mark.parametrize("groups", PROBE_SIZES)
def test_a_number_of_groups_is_not_taken_for_the_number_of_rows(groups):
    def model(clinic, y):
        level = pyro.sample("level", STANDARD.expand([int(clinic.max()) + 1]).to_event(1))
        pyro.sample("y", dist.Normal(level[clinic], 1.0), obs=y)

    frame = FRAME.assign(clinic=np.arange(ROWS) * groups // ROWS)
    check(model, "level [latent]; {level clinic} -> y", frame=frame, inputs={"clinic": "clinic", "y": "y"})
