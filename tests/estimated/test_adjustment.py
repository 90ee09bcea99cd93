import numpy as np
import pandas as pd
import pytest
from scipy import stats
from truth import coin, ends

import pyrobound as pb

GRAPH, A, Y = "{a b c} -> {x y}; x -> y", pb.Var("a"), pb.Var("y")


def ruled(seed, rows=1500):
    """One rule confounds. The effect is 1 + a."""
    rng = np.random.default_rng(seed)
    a, b, c, noise = rng.normal(size=(4, rows))
    rule = (b > -0.3) & (c < 0.4)
    x = coin(rng, 0.2 + 0.5 * rule)
    return pd.DataFrame({"a": a, "b": b, "c": c, "x": x, "y": x * (1 + a) + 3 * rule + noise})


def holds(result, truth):
    lower, upper = result.confidence()
    return lower <= truth <= upper


def test_the_interval_holds_the_effect_where_a_rule_confounds():
    results = [pb.bound(GRAPH, ruled(seed), pb.ace("x", "y"), repeats=1) for seed in range(12)]
    assert sum(holds(each, 1) for each in results) >= 10
    assert np.mean([each.lower for each in results]) == pytest.approx(1, abs=0.06)
    assert max(np.ptp(each.confidence()) for each in results) < 0.4


@pytest.mark.parametrize(
    ("query", "truth"),
    [(pb.att("x", "y"), 1), (pb.ace("x", "y", given=A > 1), 1 + stats.norm.pdf(1) / stats.norm.sf(1))],
)
def test_a_condition_is_estimated_and_its_witness_gives_the_estimate(query, truth):
    result = pb.bound(GRAPH, ruled(0), query)
    assert (result.status, result.proven) == ("estimated", False)
    assert holds(result, truth)
    assert result.verify().attained == pytest.approx(ends(result), abs=0.02)


def test_names_order_and_units_change_nothing():
    data = ruled(0, 500)
    other = data.assign(a=7 + 3 * data.a, y=100 * data.y - 5).rename(columns={"a": "z"}).iloc[::-1, ::-1]
    first, second = pb.bound(GRAPH, data, pb.ace("x", "y")), pb.bound(GRAPH.replace("a", "z"), other, pb.ace("x", "y"))
    assert np.divide(second.confidence(), 100) == pytest.approx(first.confidence(), abs=1e-3)


@pytest.mark.parametrize("dose", ["binary", "continuous"])
def test_an_event_of_a_mostly_zero_outcome_is_fitted_as_such(dose):
    rng = np.random.default_rng(0)
    a, x = rng.normal(size=6000), rng.integers(2, size=6000) if dose == "binary" else rng.uniform(-0.5, 1.5, 6000)
    data = pd.DataFrame({"a": a, "x": x, "y": coin(rng, 0.3 + 0.3 * x) * np.exp(a + rng.normal(size=6000))})
    result = pb.bound("a -> {x y}; x -> y", data, pb.P(Y.do(x=1) > 0) - pb.P(Y.do(x=0) > 0))
    assert holds(result, 0.3)
    assert np.ptp(result.confidence()) < 0.2
    assert result.verify()


def test_a_small_region_without_overlap_is_bounded_and_its_share_is_given():
    rng = np.random.default_rng(0)
    a = rng.random(8000)
    x = np.where(a > 0.985, 1, rng.integers(2, size=8000))
    data = pd.DataFrame({"a": a, "x": x, "y": coin(rng, np.full(8000, 0.5))})
    result = pb.bound("a -> {x y}; x -> y", data, pb.ace("x", "y"))
    assert result.upper - result.lower == pytest.approx(np.mean(a > 0.985), abs=0.004)
    share, said = result.notes[0].split("% of the units ")
    assert float(share) / 100 == pytest.approx(result.upper - result.lower, abs=0.001)
    assert said.startswith("lack overlap")
    assert result.verify()


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("design", ["panel", "score"])
def test_covariates_that_decide_the_treatment_leave_every_unit_without_overlap(design, seed):
    rng = np.random.default_rng(seed)
    if design == "panel":
        state, year = np.divmod(np.arange(400), 10)
        x = year >= rng.choice([6, 7, 8, 10, 10], 40)[state]
        data = pd.DataFrame({"a": pd.Categorical(state), "b": pd.Categorical(year), "c": rng.normal(size=400), "x": x})
    else:
        data = pd.DataFrame(rng.normal(size=(400, 3)), columns=list("abc"))
        data["x"] = data.a + 2 * data.b - data.c > 0.5
    result = pb.bound(GRAPH, data.assign(y=rng.integers(2, size=400)), pb.att("x", "y"), seed=seed)
    assert result.upper - result.lower == pytest.approx(1)
    assert result.notes[0].startswith("100.0% of the units lack overlap")


def test_a_direct_effect_is_not_extrapolated_across_a_score_that_decides_the_treatment():
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.normal(size=(400, 3)), columns=list("abc"))
    data = data.assign(x=data.a + 2 * data.b - data.c > 0, m=rng.integers(2, size=400), y=rng.integers(2, size=400))
    result = pb.bound(f"{GRAPH}; x -> m -> y", data, pb.nde("x", "y", mediator="m"))
    assert result.upper - result.lower > 0.97  # each unit is seen at one treatment only


@pytest.mark.parametrize("age", [50, 66, "oldest"])
@pytest.mark.parametrize("whole", [False, True])
def test_a_condition_at_one_age_has_no_bias_if_the_effect_is_linear(age, whole):
    rng = np.random.default_rng(0)
    ages = rng.normal(50, 8, 1200).round(0 if whole else 9)
    age = ages.max() if age == "oldest" else age
    data = pd.DataFrame({"age": np.tile(ages, 2), "x": np.repeat([0, 1], 1200)}).assign(y=lambda at: at.x * at.age)
    result = pb.bound("{age x} -> y", data, pb.ace("x", "y", given=pb.Var("age") == age))
    assert ends(result) == pytest.approx([age, age], abs=0.4)


def test_an_arm_that_shows_no_rare_event_is_not_taken_to_have_none():
    rng = np.random.default_rng(0)
    x = np.arange(400) < 60
    data = pd.DataFrame({"a": rng.normal(size=400), "x": x, "y": ~x & (rng.random(400) < 0.02)})
    upper = pb.bound("{a x} -> y", data, pb.E(Y.do(x=True))).confidence().upper
    assert upper == pytest.approx(stats.beta.ppf(0.975, 1, 60), rel=0.25)


@pytest.mark.parametrize("binary", [False, True])
def test_one_treated_cluster_gives_the_whole_range(binary):
    rng, g = np.random.default_rng(0), np.arange(400) % 20
    y = rng.random(400).round(0 if binary else 9)
    result = pb.bound("x -> y", pd.DataFrame({"g": g, "x": g < 1, "y": y}), pb.ace("x", "y"), cluster="g")
    assert result.confidence() == pytest.approx([-np.ptp(y), np.ptp(y)])


def test_three_treated_clusters_get_students_interval():
    rng, g = np.random.default_rng(1), np.arange(2000) % 100
    data = pd.DataFrame({"g": g, "x": g < 3, "y": rng.normal(size=100)[g] + rng.normal(size=2000)})
    means = data.groupby("g").y.mean()
    welch = stats.ttest_ind(means[:3], means[3:], equal_var=False).confidence_interval()
    found = pb.bound("x -> y", data, pb.ace("x", "y"), cluster="g").confidence()
    assert np.ptp(found) == pytest.approx(np.ptp(welch), rel=0.3)


def test_an_instrument_behind_a_rule_is_not_proven_and_holds_the_effect():
    data, rng = ruled(0, 3000), np.random.default_rng(1)
    data = data.assign(z=data.x, y=coin(rng, 0.2 + 0.6 * ((data.b > -0.3) & (data.c < 0.4)).to_numpy()))
    result = pb.bound("{a b c} -> {z x y}; z -> x -> y; x <-> y", data, pb.ace("x", "y"))
    assert (result.status, result.proven) == ("searched", False)
    assert holds(result, 0)
    assert np.ptp(result.confidence()) < 0.15


def test_a_gamma_of_one_is_adjustment():
    data = ruled(0)
    limited = pb.bound(GRAPH + "; x <-> y", data, pb.ace("x", "y"), assume=pb.Sensitivity("x", 1))
    assert limited.confidence() == pytest.approx(pb.bound(GRAPH, data, pb.ace("x", "y")).confidence(), abs=1e-3)


def test_a_single_precision_value_is_not_above_itself():
    data = pd.DataFrame({"x": [0, 1, 1], "y": np.float32([0.1, 0.1, 0.3])})
    assert ends(pb.bound("x -> y", data, pb.P(Y.do(x=1) > 0.1))) == pytest.approx([0.5, 0.5])


@pytest.mark.parametrize("labels", [9, 40])
def test_each_label_may_have_its_own_slope(labels):
    rng = np.random.default_rng(0)
    (a, noise), site = rng.normal(size=(2, 3000)), rng.integers(labels, size=3000)
    push = rng.normal(size=labels)[site] * a
    x = coin(rng, 0.1 + 0.8 * stats.norm.cdf(push))
    data = pd.DataFrame({"a": a, "site": pd.Categorical(site), "x": x, "y": x + 2 * push + noise})
    assert pb.bound("{a site} -> {x y}; x -> y", data, pb.ace("x", "y")).lower == pytest.approx(1, abs=0.15)


def test_the_audit_allows_for_confounding_that_is_too_fine_for_any_learner():
    rng = np.random.default_rng(0)
    day = rng.uniform(0, 1400, 4000)
    weekend = day % 7 > 5
    x = coin(rng, 0.3 + 0.4 * weekend)
    data = pd.DataFrame({"day": day, "x": x, "y": x + 2 * weekend + rng.normal(size=4000)})
    result = pb.bound("day -> {x y}; x -> y", data, pb.ace("x", "y"))
    assert holds(result, 1)
    assert np.ptp(result.confidence()) < 2


@pytest.mark.parametrize("seed", range(3))
def test_a_region_without_a_rare_treatment_is_found_whatever_the_seed(seed):
    rng = np.random.default_rng(0)
    a, b, c = rng.random((3, 1200))
    data = pd.DataFrame({"a": a, "b": b, "c": c, "x": coin(rng, 0.08 * (a < 0.7)), "y": coin(rng, b)})
    result = pb.bound(GRAPH, data, pb.ace("x", "y"), seed=seed)
    assert 0.28 < result.upper - result.lower < 0.4


def test_a_window_is_centred_among_the_treated():
    rng = np.random.default_rng(0)
    age = rng.normal(50, 10, 3000)
    x = coin(rng, stats.norm.cdf((age - 55) / 20))
    data = pd.DataFrame({"age": age, "x": x, "y": x * age})
    result = pb.bound("age -> {x y}; x -> y", data, pb.att("x", "y", given=pb.Var("age") == 35))
    assert ends(result) == pytest.approx([35, 35], abs=0.2)


def test_a_value_in_a_gap_of_the_data_is_refused():
    data = ruled(0).query("abs(a) > 0.5")
    with pytest.raises(ValueError, match="No rows have a near 0"):
        pb.bound(GRAPH, data, pb.ace("x", "y", given=A == 0))


def test_an_event_under_sensitivity_is_bounded_as_its_own_column_is():
    data, graph, limit = ruled(0), GRAPH + "; x <-> y", pb.Sensitivity("x", 1.5)
    event = pb.bound(graph, data, pb.P(Y.do(x=1) > 2) - pb.P(Y.do(x=0) > 2), assume=limit)
    column = pb.bound(graph, data.assign(y=data.y > 2), pb.ace("x", "y"), assume=limit)
    assert ends(event) == pytest.approx(ends(column), abs=0.015)
    assert event.verify()


def test_compliers_are_identified_where_no_one_is_treated_unoffered():
    data, rng = ruled(0), np.random.default_rng(1)
    took = data.x * (rng.random(len(data)) < 0.7)
    data = data.assign(z=data.x, x=took, y=data.y - data.x * (1 + data.a) + 2 * took)
    result = pb.bound("{a b c} -> {z x y}; z -> x -> y; x <-> y", data, pb.late("x", "y", instrument="z"))
    assert result.status == "estimated"
    assert holds(result, 2)


def faintly_ruled(seed, rows=300):
    """Among eight covariates, a rule of three confounds too faintly for these rows to show it. There is no effect."""
    rng = np.random.default_rng(seed)
    data = pd.DataFrame(rng.normal(size=(rows, 8))).add_prefix("c")
    rule = (data.c0 > 0) ^ ((data.c1 > 0) & (data.c2 > -0.5))
    data = data.assign(x=coin(rng, 0.3 + 0.4 * rule), y=coin(rng, 0.35 + 0.3 * rule))
    return "{" + " ".join(data.columns[:8]) + "}", data


def test_a_small_study_allows_for_confounding_too_faint_to_learn_and_a_trial_does_not():
    covariates, data = faintly_ruled(0)
    study, trial = (pb.bound(f"{covariates} -> {at}; x -> y", data, pb.ace("x", "y")) for at in ("{x y}", "y"))
    assert ends(study) == pytest.approx(ends(trial))
    assert 1.08 < np.ptp(study.confidence()) / np.ptp(trial.confidence()) < 1.3


def test_an_instrument_allows_for_confounding_that_its_weights_leave():
    held = 0
    for seed in range(30):
        covariates, data = faintly_ruled(seed)
        complies = np.arange(len(data)) % 20 > 0  # the others have y = 0, so the sharp lower end is zero
        data = data.assign(z=data.x, x=data.x * complies, y=data.y * complies)
        held += holds(pb.bound(f"{covariates} -> {{z x y}}; z -> x -> y; x <-> y", data, pb.ace("x", "y")), 0)
    assert held >= 27
