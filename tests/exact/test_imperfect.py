"""Studies, gaps, selection and errors of measurement, against closed forms."""

import itertools

import numpy as np
import pandas as pd
import pytest
from truth import BOW, INSTRUMENT, balke_pearl, coin, ends, instrument_counts, table

import pyrobound as pb

S, X, Y = map(pb.Var, "sxy")
ACE, PAIR = pb.ace("x", "y"), table([[300, 200], [100, 400]], "xy")


def trimmed_means(values, share):
    """The means of the lowest and of the highest share of the values."""
    ordered, count = np.sort(values), round(share * len(values))
    return ordered[:count].mean(), ordered[-count:].mean()


@pytest.mark.parametrize("binary", [True, False])
def test_lees_trimming_bounds(binary):
    rng = np.random.default_rng(0)
    x, (skill, noise) = rng.integers(2, size=20_000), rng.normal(size=(2, 20_000))
    works, wage = skill + 0.5 * x > 0, x + skill + noise
    data = pd.DataFrame({"x": x, "s": works, "y": np.where(works, (wage > 1.5) if binary else wage, np.nan)})
    query = pb.ace("x", "y", given=S.do(x=1) & S.do(x=0))
    result = pb.bound("x -> {s y}; s <-> y", data, query, assume=pb.Monotone("s", "x"))
    treated, control = (data.y[works & (x == dose)] for dose in (1, 0))
    lee = np.array(trimmed_means(treated, works[x == 0].mean() / works[x == 1].mean())) - control.mean()
    assert ends(result) == pytest.approx(lee, abs=2e-4 if binary else 0.02)
    assert result.outer.holds(pb.Interval(*lee), 2e-4)


@pytest.mark.parametrize("rate", [0.05, 0.5])
def test_corrupted_sampling_matches_horowitz_and_manski(rate):
    binary = pb.bound("x -> y", PAIR, pb.P(Y), assume=pb.Mismeasured("y", rate), counts="n")
    assert ends(binary) == pytest.approx(np.clip([0.6 - rate, 0.6 + rate], 0, 1), abs=1e-4)
    values = np.random.default_rng(0).beta(2, 5, 2000)
    result = pb.bound(
        "y", pd.DataFrame({"y": values}), pb.E(Y), assume=[pb.Range("y", 0, 1), pb.Mismeasured("y", rate)]
    )
    low, high = trimmed_means(values, 1 - rate)
    assert ends(result) == pytest.approx([(1 - rate) * low, (1 - rate) * high + rate])


def test_missing_covariates_and_outcomes_match_horowitz_and_manski():
    """The mean in one group is least when all who might be in it, and have or might have y = 0, are."""
    counts = {(1, 1): 30, (1, 0): 20, (0, 1): 25, (0, 0): 40, (None, 1): 6, (None, 0): 9, (1, None): 5, (None, None): 3}
    data = pd.DataFrame([(*cell, n) for cell, n in counts.items()], columns=["x", "y", "n"], dtype=float)
    result = pb.bound(BOW, data, pb.E(Y, given=X == 1), counts="n")
    assert ends(result) == pytest.approx([30 / (50 + 9 + 5 + 3), (30 + 6 + 5 + 3) / (50 + 6 + 5 + 3)], abs=1e-4)


def test_an_adjusted_effect_with_a_missing_covariate_spans_every_way_to_fill_it_in():
    known, lost = np.array([[[40, 10], [10, 20]], [[10, 10], [15, 45]]]), np.array([[4, 2], [3, 5]])
    data = pd.concat([table(known, "cxy"), table(lost, "xy")])
    effects = []
    for shares in itertools.product(np.linspace(0, 1, 5), repeat=4):
        cells = known + lost * np.array([1 - (shares := np.reshape(shares, (2, 2))), shares])
        effects.append(cells.sum((1, 2)) @ np.diff(cells[..., 1] / cells.sum(2))[:, 0] / cells.sum())
    result = pb.bound("c -> {x y}; x -> y", data, ACE, counts="n")
    assert ends(result) == pytest.approx([min(effects), max(effects)], abs=2e-3)
    assert result.verify()


def test_a_missing_treatment_is_bounded_and_not_dropped():
    data = pd.concat([PAIR, pd.DataFrame({"y": [1], "n": [100]})])
    result = pb.bound("x -> y", data, ACE, counts="n")
    assert ends(result) == pytest.approx([0.8 - 300 / 600, 500 / 600 - 0.4], abs=1e-3)


def test_selection_on_anything_adds_the_unrecorded_share_at_either_extreme():
    result = pb.bound(BOW, PAIR, ACE, assume=pb.Selected(share=(0.8, 0.9)), counts="n")
    assert (ends(result), result.status) == (pytest.approx([0.8 * -0.3 - 0.2, 0.8 * 0.7 + 0.2]), "sharp")


def test_selection_on_the_treatment_alone_leaves_the_effect_identified():
    result = pb.bound("x -> {y s}", PAIR, ACE, assume=pb.Selected("s", share=0.3), counts="n")
    assert ends(result) == pytest.approx([0.4, 0.4])


def test_selection_on_the_outcome_keeps_only_the_odds_ratio():
    """Duarte et al.'s case-control setting: each share of cases that the recorded share allows gives one table."""
    result = pb.bound("x -> y -> s", PAIR, ACE, assume=pb.Selected("s", share=0.5), counts="n")
    cases = np.linspace(0.5 * 0.6, 1 - 0.5 * 0.4, 500)
    cells = np.array([[300 / 400, 200 / 600], [100 / 400, 400 / 600]])[..., None] * [1 - cases, cases]
    effects = np.diff(cells[:, 1] / cells.sum(1), axis=0)
    assert ends(result) == pytest.approx([effects.min(), effects.max()], abs=2e-3)


def test_an_effect_on_a_variable_with_no_column_is_asked_through_its_proxy():
    data, graph = PAIR.rename(columns={"y": "says"}), "x -> y -> says"
    with pytest.raises(ValueError, match=r"hidden.*Mismeasured\('y'"):
        pb.bound(graph, data, ACE, counts="n")
    result = pb.bound(graph, data, ACE, assume=pb.Mismeasured("y", 0.05, proxy="says"), counts="n")
    assert ends(result) == pytest.approx([0.4 - 0.1, 0.4 + 0.1], abs=1e-4)


def test_two_samples_that_each_lack_a_column_bound_more_widely_than_one_with_all():
    counts = instrument_counts(np.random.default_rng(3), (2, 2, 2))
    halves = [pb.Study(table(counts.sum(2), "zx"), counts="n"), pb.Study(table(counts.sum(1), "zy"), counts="n")]
    apart, together = pb.bound(INSTRUMENT, halves, ACE), pb.bound(INSTRUMENT, table(counts), ACE, counts="n")
    assert ends(together) == pytest.approx(balke_pearl(counts))
    assert pb.Interval(-1, 1).holds(apart.outer)
    assert apart.outer.holds(together.outer, 1e-9)
    assert apart.upper - apart.lower < 1.99


def test_studies_of_one_design_are_one_sample():
    halves = [pb.Study(table(counts, "xy"), counts="n") for counts in ([[300, 0], [50, 100]], [[0, 200], [50, 300]])]
    assert ends(pb.bound(BOW, halves, ACE)) == pytest.approx([-0.3, 0.7])


def test_a_trial_that_no_one_population_shares_with_the_survey_is_refuted():
    studies = [pb.Study(PAIR, counts="n"), pb.Study(table([[250, 250], [450, 50]], "xy"), counts="n", randomized="x")]
    with pytest.raises(pb.Refuted, match="one population"):
        pb.bound(BOW, studies, ACE)


def test_a_trial_gives_a_point_on_continuous_data_where_the_survey_gives_an_interval():
    rng, frames = np.random.default_rng(0), []
    for lot in (False, True):
        hidden, c = rng.normal(size=(2, 4000))
        x = coin(rng, np.full(4000, 0.5)) if lot else 1 * (hidden + c > 0)
        frames.append(pd.DataFrame({"c": c, "x": x, "y": x + hidden + c}))
    studies = [pb.Study(frames[0]), pb.Study(frames[1].drop(columns="c"), randomized="x")]
    result = pb.bound(f"{BOW}; c -> {{x y}}", studies, ACE)
    assert ends(result) == pytest.approx([frames[1].groupby("x").y.mean().diff()[1]] * 2, abs=1e-3)
    assert result.verify()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data": [pb.Study(PAIR)]}, "belongs to each"),
        ({"data": [pb.Study(PAIR, counts="n", randomized="w")], "counts": None}, "'w', which is not in the model"),
        ({"assume": pb.Selected("s", share=0.5)}, "'s', which is not in the model"),
        ({"assume": pb.Selected("x", share=0.5)}, "every row has x = 1"),
        ({"assume": pb.Mismeasured("y", 0.1, proxy="w")}, "'w', which is not a column"),
        ({"assume": pb.Selected(share=0.5), "engine": "paper"}, "one complete sample"),
    ],
)
def test_bad_records_get_an_error_that_names_the_cause(change, message):
    with pytest.raises(ValueError, match=message):
        pb.bound(**{"model": BOW, "data": PAIR, "query": ACE, "counts": "n", **change})
