"""Polynomial programmes with tiny cells and shares, against closed forms and the models that made the data."""

import numpy as np
import pandas as pd
import pyscipopt
import pytest
from discrete_models import POPULATION, Network
from scipy.special import expit
from truth import ends, table

import pyrobound as pb

ACE, CASE_CONTROL = pb.ace("x", "y", 1, 0), "x -> y -> s"
# Every way to split the unrecorded share in two, as finely near the ends as in the middle.
SPLITS = expit(np.linspace(-30, 30, 40_001) * [[-1], [1]])


def risk_difference(cells):
    return cells[1, 1] / cells[1].sum(0) - cells[0, 1] / cells[0].sum(0)


def populations(counts, share):
    """Selection on the last variable alone: the unrecorded have any prevalence, and the records' law given it."""
    cells = np.divide(counts, np.sum(counts))
    given = cells / cells.reshape(-1, 2).sum(0)
    return share * cells[..., None] + (1 - share) * given[..., None] * SPLITS


def case_control_bounds(counts, share):
    effects = risk_difference(populations(counts, share))
    return pb.Interval(effects.min(), effects.max())


def selected(counts, share, graph=CASE_CONTROL, names="xy", engine="auto"):
    return pb.bound(graph, table(counts, names), ACE, assume=pb.Selected("s", share=share), counts="n", engine=engine)


def skewed_counts(rng, *shape):
    return (10 ** rng.uniform(0, 6, shape)).astype(int)


def assert_brackets(result, truth):
    """The certificate holds the sharp bounds, and they hold the witnesses' values."""
    truth = pb.Interval(*truth)
    assert result.outer.holds(truth, 1e-10)
    assert truth.holds(result.inner, 1e-4)


@pytest.mark.parametrize(
    ("counts", "share"),
    [
        ([[10, 23], [170, 2900]], 0.2),
        ([[300, 200], [100, 400]], 1e-4),
        ([[300, 200], [100, 400]], 1e-9),
        ([[22805, 12], [22421, 58]], 3e-4),
    ],
)
def test_case_control_bounds_are_sharp_at_any_share(counts, share, capfd):
    result, truth = selected(counts, share), case_control_bounds(counts, share)
    assert_brackets(result, truth)
    assert (ends(result), result.status) == (pytest.approx(truth, abs=2e-5), "sharp")
    assert not capfd.readouterr().out


@pytest.mark.parametrize("seed", range(4))
def test_skewed_case_control_tables_are_bracketed(seed):
    rng = np.random.default_rng(seed)
    counts, share = skewed_counts(rng, 2, 2), 10 ** rng.uniform(-7, -0.3)
    assert_brackets(selected(counts, share), case_control_bounds(counts, share))


@pytest.mark.parametrize("seed", range(3))
def test_confounded_case_control_tables_give_manskis_bounds_over_every_prevalence(seed):
    rng = np.random.default_rng(seed)
    counts, share = skewed_counts(rng, 2, 2), 10 ** rng.uniform(-7, -0.3)
    agree = np.trace(populations(counts, share))
    assert_brackets(selected(counts, share, f"{CASE_CONTROL}; x <-> y"), (agree.min() - 1, agree.max()))


def test_an_adjusted_effect_in_a_case_control_table_spans_every_prevalence():
    counts, share = [[[900, 4], [35, 60]], [[12_000, 30], [700, 2]]], 1e-5
    effects = sum(cells.sum((0, 1)) * risk_difference(cells) for cells in populations(counts, share))
    assert_brackets(selected(counts, share, f"c -> {{x y}}; {CASE_CONTROL}", "cxy"), (effects.min(), effects.max()))


def test_selection_on_a_mediator_and_the_outcome_holds_every_distribution_of_the_two():
    counts, share = np.array([[[58, 1], [1008, 3260]], [[39, 2], [1065, 4567]]]), 0.19
    unrecorded = np.random.default_rng(0).dirichlet([0.1] * 4, 50_000).T.reshape(2, 2, -1)
    cells = share * counts[..., None] / counts.sum() + (1 - share) * (counts / counts.sum(0))[..., None] * unrecorded
    effects = risk_difference(cells.sum(1))
    result = selected(counts, share, "x -> m -> y; x -> y; {m y} -> s", "xmy")
    assert_brackets(result, (effects.min(), effects.max()))


@pytest.mark.parametrize("seed", range(6))
def test_a_missing_treatment_in_a_skewed_table_is_filled_in_at_its_extremes(seed):
    rng = np.random.default_rng(seed)
    known, lost = skewed_counts(rng, 2, 2), np.diag(skewed_counts(rng, 2))
    result = pb.bound("x -> y", pd.concat([table(known, "xy"), table(lost.sum(0), "y")]), ACE, counts="n")
    assert_brackets(result, (risk_difference(known + lost[::-1]), risk_difference(known + lost)))


@pytest.mark.parametrize("share", [0.3, 1e-6])
@pytest.mark.parametrize(
    "parents",
    [
        {"x": "", "m": "x", "y": "m", "s": "m"},
        {"u": "", "x": "", "y": "x u", "s": "u"},
        {"u": "", "x": "", "m": "x u", "y": "m", "s": "u"},
        {"u": "", "x": "u", "s": "x", "y": "x s u"},
    ],
    ids=["on a mediator", "confounded with the outcome", "confounded with a mediator", "causing the outcome"],
)
def test_a_selected_sample_holds_the_effect_in_the_model_that_made_it(parents, share):
    model = Network(np.random.default_rng(0), {name: of.split() for name, of in parents.items()})
    model.tables["s"] = model.tables["s"][..., 1:] * [-share, share] + [1, 0]
    names = [name for name in model.seen if name != "s"]
    recorded = model.law([*names, "s"])[..., 1]
    counts = np.rint(POPULATION * recorded / recorded.sum()).astype(int)
    result = selected(counts, recorded.sum(), model.graph, names)
    assert result.lower - 1e-9 <= model.effect() <= result.upper + 1e-9


def fail(model):
    raise Exception("SCIP: error in LP solver!")  # PySCIPOpt's own class of error


@pytest.mark.parametrize(
    "faults",
    [
        {"optimize": fail},
        {"getDualbound": lambda model: -1e3},
        *(
            {"getStatus": lambda model, status=status: status, "getDualbound": lambda model: 0.0}
            for status in ("infeasible", "inforunbd", "unknown")
        ),
    ],
    ids=["an error", "a bound that a witness passes", "infeasible", "infeasible or unbounded", "unknown"],
)
def test_a_failure_of_scip_leaves_wider_bounds_that_are_not_called_sharp(faults, monkeypatch):
    monkeypatch.setattr(pyscipopt, "Model", type("Faulty", (pyscipopt.Model,), faults))
    counts = [[300, 200], [100, 400]]
    result = selected(counts, 0.01, engine="exact")
    assert_brackets(result, case_control_bounds(counts, 0.01))
    assert result.status == "certified"
