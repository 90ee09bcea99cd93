import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats
from truth import read_data

import pyrobound as pb
from pyrobound.subgroups.series import SeriesRegression

EFFECT = pb.ace("x", "y")
ADJUSTED = "{a b c} -> {x y}; x -> y"
CONFOUNDED = ADJUSTED + "; x <-> y"
GRID = pd.DataFrame({"a": np.linspace(-1.5, 1.5, 7)})


def cohort(rows=3000, seed=0, effect=lambda d: 1 + np.sin(2 * d.a)):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame(rng.uniform(-2, 2, (rows, 3)), columns=list("abc"))
    x = 1 * (rng.random(rows) < special.expit(0.6 * data.a - 0.4 * data.b))
    return data.assign(x=x, y=data.b + x * effect(data) + 0.5 * rng.normal(size=rows))


def holds(frame, lower, upper):
    return bool(((frame.confidence_lower <= np.array(lower)) & (np.array(upper) <= frame.confidence_upper)).all())


@pytest.fixture(scope="module")
def limited():
    return pb.bound(CONFOUNDED, cohort(), EFFECT, assume=pb.Sensitivity("x", 2))


def test_sensitivity_gives_the_closed_form_for_normal_noise(limited):
    reach, fresh = 0.5 * 1.5 * stats.norm.pdf(stats.norm.ppf(2 / 3)), cohort(300, 1)
    truth = (1 + np.sin(2 * fresh.a)).to_numpy()[:, None] + [-reach, reach]
    for found in (limited.by(), limited.by("a"), limited.by("a", "b")):
        assert np.sqrt(np.mean((found.predict(fresh).to_numpy() - truth) ** 2)) < 0.13
    band = limited.by("a").to_frame(0.99, simultaneous=True)
    middle = 1 + np.sin(2 * band.index)
    assert holds(band, middle - reach, middle + reach)
    assert (band.confidence_upper - band.confidence_lower).mean() < 2 * reach + 0.8
    assert (band.confidence_lower < limited.by("a").to_frame(0.99).confidence_lower).all()


def test_rows_that_the_data_cannot_speak_for_get_all_that_the_range_allows(limited):
    width = np.ptp(cohort().y)
    found = limited.by("a").predict(pd.DataFrame({"a": [2.1, 2.3, np.nan]}, index=[7, 7, 3]))
    assert found.index.tolist() == [7, 7, 3]
    assert found.iloc[1:].to_numpy() == pytest.approx(np.array([[-width, width]] * 2))
    assert np.ptp(found.iloc[0]) < 2


def test_a_combination_that_never_occurs_is_not_extrapolated_to():
    data = cohort(1000).assign(b=lambda d: d.a + 0.1 * d.b)
    found = pb.bound(ADJUSTED, data, EFFECT).by().predict(pd.DataFrame({"a": [1, 1], "b": [1, -1], "c": 0}))
    assert (found.upper - found.lower).tolist() == pytest.approx([0, 2 * np.ptp(data.y)])


def test_units_without_overlap_get_the_no_assumptions_bounds():
    data = cohort(effect=lambda d: 1.0)
    data.loc[(data.a > 1) & (data.x == 1), ["x", "y"]] -= 1
    result, asked = pb.bound(ADJUSTED, data, EFFECT), pd.DataFrame({"a": [-1, 0.5, 1.1, 1.8], "b": 0, "c": 0})
    for found in (result.by().predict(asked), result.by("a").predict(asked)):
        assert found.iloc[:2].to_numpy() == pytest.approx(np.ones((2, 2)), abs=0.3)
        assert found.iloc[2:].to_numpy() == pytest.approx(np.array([[data.y.min(), data.y.max()]] * 2), abs=0.6)
    band = result.by("a").predict(asked, 0.95).iloc[-1]
    assert 0.05 < band.lower - band.confidence_lower < 1


def test_no_assumptions_give_manskis_bounds_at_each_value():
    rng, data = np.random.default_rng(0), cohort(6000)
    data["x"] = 1 * (rng.random(6000) < special.expit(data.a))
    data["y"] = 1 * (rng.random(6000) < 0.2 + 0.5 * data.x)
    treated = special.expit(GRID.a)
    upper = 0.7 * treated + 0.8 * (1 - treated)
    found = pb.bound(CONFOUNDED, data, EFFECT).by("a").predict(GRID)
    assert found.to_numpy() == pytest.approx(np.transpose([upper - 1, upper]), abs=0.05)
    shaped = pb.bound(CONFOUNDED, data, EFFECT, assume=pb.Monotone("y", "x")).by("a")
    assert shaped.predict(pd.DataFrame({"a": [0, 9]})).to_numpy() == pytest.approx(
        np.array([[0, 0.75], [0, 1]]), abs=0.05
    )


@pytest.mark.parametrize("edges", ["a -> {z x y}", "a -> {x y}"])
def test_an_instrument_narrows_each_subgroup(edges):
    """No one is treated unoffered, so only the refusers' treated outcome is open."""
    rng, data = np.random.default_rng(1), cohort(8000)
    z = 1 * (rng.random(8000) < special.expit(0.8 * data.a * ("z" in edges)))
    x = z * (rng.random(8000) < special.expit(1 + data.a))
    data = data.assign(z=z, x=x, y=1 * (rng.random(8000) < 0.3 + 0.4 * x))
    found = pb.bound(f"{edges}; z -> x -> y; x <-> y", data, EFFECT).by("a").predict(GRID, 0.999)
    complies = special.expit(1 + GRID.a)
    truth = np.array([0.7 * complies - 0.3, 0.7 - 0.3 * complies])
    assert holds(found, *truth)
    assert pytest.approx(truth, abs=0.08) == found[["lower", "upper"]].to_numpy().T


def test_scores_have_one_mean_at_each_level_of_an_instrument():
    """Otherwise their regression would follow the chance of an offer, which has no bearing on the effect."""
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.uniform(-2, 2, (1500, 2)), columns=["a", "b"])
    z = 1 * (rng.random(1500) < 0.2)
    x = np.where(rng.random(1500) < 0.9, z, rng.integers(0, 2, 1500))
    data = data.assign(z=z, x=x, y=1 * (rng.random(1500) < special.expit(2 * data.a + (2 * x - 1) * (1 + data.b))))
    result = pb.bound("{a b} -> {z x y}; z -> x -> y; x <-> y", data, EFFECT, assume=pb.Monotone("x", "z"))
    scores = result._solution.conditional()
    offered, rest = (scores.values[:, scores.data.values["z"] == level].mean(1) for level in (1, 0))
    assert offered == pytest.approx(rest, abs=0.03)


def test_a_band_covers_a_bend_too_slight_to_be_fitted():
    rng, data = np.random.default_rng(0), pb.bound(CONFOUNDED, cohort(500), EFFECT)._problem.data
    noisy = 0.085 * data.values["a"] ** 2 + rng.normal(size=(60, 500))
    bands = np.array(
        [SeriesRegression(data, ["a"], np.array([each, each]))({"a": np.zeros(1)}, 0.95) for each in noisy]
    )
    assert np.mean(bands[:, 0] > 0) < 0.1


def test_a_covariate_that_the_adjustment_did_not_need_still_modifies_the_effect():
    data = cohort(effect=lambda d: d.c)
    found = pb.bound("{a b} -> {x y}; {c x} -> y", data, EFFECT).by("c").predict(GRID.rename(columns={"a": "c"}))
    assert found.lower.tolist() == pytest.approx(GRID.a.tolist(), abs=0.15)


def test_one_damaged_row_costs_little(limited):
    data = cohort()
    data.loc[0, "a"], data.loc[1, "b"], data.loc[2, "y"] = np.nan, np.nan, np.nan
    found = pb.bound(CONFOUNDED, data, EFFECT, assume=pb.Sensitivity("x", 2)).by("a")
    assert found.predict(GRID).to_numpy() == pytest.approx(limited.by("a").predict(GRID).to_numpy(), abs=0.2)
    assert "0.03% of the rows lack a covariate" in found.notes[1]


def test_rows_that_lack_the_covariate_do_not_pull_a_bound_to_the_average():
    """Treatment decides the outcome, so the effect is the sign of a, and that is an end of its bounds."""
    data = cohort(1000).assign(y=lambda d: np.where(d.a > 0, d.x, 1 - d.x))
    data.loc[::3, "a"] = np.nan
    found = pb.bound(CONFOUNDED, data, EFFECT).by("a").predict(pd.DataFrame({"a": [-1.5, 1.5]}))
    assert (found.lower[0], found.upper[1]) == pytest.approx((-1, 1), abs=0.02)


def test_an_end_that_no_range_limits_is_infinite_in_each_subgroup():
    data = cohort(300).assign(z=lambda d: 1 * (d.c > 0), seen=lambda d: d.y < 2)
    offered = data.assign(x=data.x * data.z)
    mean, above = pb.E(pb.Var("y").do(x=1)), pb.Range("y", -9, np.inf)
    found = pb.bound("a -> {z x y}; z -> x -> y; x <-> y", offered, mean, assume=above).by("a").predict(GRID)
    assert (found.upper == np.inf).all()
    assert found.lower.mean() > -8
    censored = data.assign(y=data.y.clip(upper=2))
    found = pb.bound(ADJUSTED, censored, EFFECT, assume=pb.Censored("y", "seen")).by("a").predict(GRID)
    assert (found.upper == np.inf).all()


def test_a_label_that_one_arm_lacks_borrows_no_effect():
    data = cohort(600, effect=lambda d: 0.0).assign(a=np.arange(600) % 9)
    data.loc[data.index[data.x == 0][:6], "a"] = 9
    result = pb.bound(ADJUSTED, data.astype({"a": "category"}), EFFECT)
    for found in (result.by("a"), result.by()):
        widths = np.ptp(found.predict(pd.DataFrame({"a": [0, 9], "b": 0, "c": 0})), axis=1)
        assert widths[0] < 0.1
        assert widths[1] >= 0.99 * np.ptp(data.y)


def test_a_band_allows_for_a_rare_outcome_that_a_subgroup_happens_to_lack():
    """None of 50 rows has the event, which a risk of 5% gives in one sample of 13."""
    data = pd.DataFrame({"a": np.repeat(list("pqrstuvwxy"), 50), "b": np.linspace(0, 1, 500), "x": 1})
    data["y"] = 1 * (data.index % 40 == 0) * (data.a != "p")
    found = pb.bound("{a b} -> {x y}; x -> y; x <-> y", data, pb.E(pb.Var("y").do(x=1))).by("a").to_frame()
    assert 0.05 < found.confidence_upper["p"] < 0.1


def test_a_heavy_weight_makes_a_few_rows_no_surer():
    data = cohort(400).assign(a=[*"pqrstuvwx" * 44, *"yyyy"])
    data["w"] = np.where(data.a == "y", 20, 1)
    plain, weighted = (
        pb.bound(CONFOUNDED, data, EFFECT, assume=pb.Range("y", -9, 9), **options).by("a").to_frame(0.6).loc["y"]
        for options in ({}, {"weights": "w"})
    )
    assert weighted.tolist() == pytest.approx(plain.tolist(), rel=0.05)


def test_a_band_holds_a_curve_that_levels_off_in_a_long_tail():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"a": rng.lognormal(0, 1.5, 3000), "x": 1})
    data["y"] = data.a.clip(upper=data.a.quantile(0.99)) / 10 + 0.1 * rng.normal(size=3000)
    result = pb.bound("a -> {x y}; x -> y; x <-> y", data, pb.E(pb.Var("y").do(x=1)), assume=pb.Range("y", -99, 99))
    found = result.by("a").predict(pd.DataFrame({"a": np.sort(data.a)[-20:]}), 0.999)
    assert (found.confidence_lower < data.a.quantile(0.99) / 10).all()


def test_a_result_that_was_cut_short_keeps_its_assumptions():
    data, weak = cohort(300), pb.Sensitivity("x", 2)
    whole, cut = (pb.bound(CONFOUNDED, data, EFFECT, assume=weak, time_limit=limit).by("a") for limit in (None, 0))
    assert cut.predict(GRID).to_numpy() == pytest.approx(whole.predict(GRID).to_numpy())


def test_the_labels_of_bins_tell_their_cuts_apart():
    data = cohort(100).assign(a=np.linspace(20_000, 20_003, 100))
    found = pb.bound(CONFOUNDED, data, EFFECT).by("a", bins={"a": [20_001, 20_002.25]}).to_frame(None)
    assert found.index.tolist() == ["[20000, 20001]", "(20001, 20002.25]", "(20002.25, 20003]"]


def test_outcomes_that_are_missing_at_random_are_reweighted():
    data = cohort(effect=lambda d: 1 + d.a + 2 * (d.b > 0))
    data.loc[np.random.default_rng(1).random(3000) < 0.6 * (data.b > 0), "y"] = np.nan
    found = pb.bound(ADJUSTED, data, EFFECT, assume=pb.MissingAtRandom("y")).by("a").predict(GRID)
    assert found.lower.tolist() == pytest.approx((2 + GRID.a).tolist(), abs=0.25)


def test_names_units_and_order_change_nothing(limited):
    data = cohort().assign(a=lambda d: 10 * d.a + 50, y=lambda d: 3 * d.y).rename(columns={"a": "age"})[::-1]
    other = pb.bound(CONFOUNDED.replace("a", "age"), data, EFFECT, assume=pb.Sensitivity("x", 2)).by("age")
    found = pickle.loads(pickle.dumps(other)).predict(pd.DataFrame({"age": 10 * GRID.a + 50}), 0.95)
    assert found.to_numpy() / 3 == pytest.approx(limited.by("a").predict(GRID, 0.95).to_numpy(), abs=1e-3)


def test_clusters_widen_the_band():
    data = cohort(600).assign(village=range(600))
    copies = pd.concat([data.assign(y=data.y + 1e-3 * at) for at in range(4)])
    plain, clustered = (
        pb.bound(CONFOUNDED, frame, EFFECT, **options).by("a").predict(GRID, 0.95)
        for frame, options in ((data, {}), (copies, {"cluster": "village"}))
    )
    assert (clustered.lower - clustered.confidence_lower).mean() == pytest.approx(
        (plain.lower - plain.confidence_lower).mean(), rel=0.15
    )


def test_a_comparison_can_be_met_by_the_other_subgroups():
    """Each half has the bounds [-0.5, 0.5], so an average of at least 0.2 leaves one half as low as -0.1."""
    data = pd.DataFrame({"a": [0] * 4 + [1] * 4, "x": [0, 0, 1, 1] * 2, "y": [0, 1] * 4, "n": 100})
    result = pb.bound("a -> {x y}; x -> y; x <-> y", data, EFFECT, assume=EFFECT >= 0.2, counts="n")
    assert result.by().to_frame(None).to_numpy() == pytest.approx(np.array([[-0.1, 0.5]] * 2))
    assert result.by().predict(pd.DataFrame({"a": [0.5]})).to_numpy().tolist() == [[-1, 1]]


def test_bins_agree_with_a_condition_where_scores_do_not_apply():
    data, y = cohort(400).assign(y=lambda d: 1 * (d.y > 0)), pb.Var("y")

    def ratio(given=None):
        return pb.E(y.do(x=1), given) / pb.E(y.do(x=0), given)

    result = pb.bound(CONFOUNDED, data, ratio())
    with pytest.raises(ValueError, match=r"is a ratio.*bins=4"):
        result.by("a")
    found, older = result.by("a", bins={"a": [0.5]}).to_frame(), pb.bound(CONFOUNDED, data, ratio(pb.Var("a") > 0.5))
    assert found.iloc[1].tolist() == pytest.approx([older.lower, older.upper, *older.confidence()])
    assert found.index[1].startswith("(0.5, ")


def test_a_linear_effect_is_the_same_for_everyone():
    result = pb.bound(ADJUSTED, cohort(400, effect=lambda d: 1.0), EFFECT, assume=pb.Linear("y"))
    assert result.by("a").predict(GRID, 0.9).iloc[2].tolist() == [result.lower, result.upper, *result.confidence(0.9)]
    assert result.by("a").predict(pd.DataFrame({"a": [np.nan, 9]})).lower.tolist() == [result.lower] * 2


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda found: found.by("age"), "not a measured variable"),
        (lambda found: found.by("y"), "not a covariate"),
        (lambda found: found.by("a", "a"), "twice"),
        (lambda found: found.by("a", bins=1), "two or more"),
        (lambda found: found.by("a", bins={"b": 3}), "not among the covariates"),
        (lambda found: found.by("a", bins={"a": [7]}), "inside that range"),
        (lambda found: found.by(bins=5), "the limit is 50"),
        (lambda found: found.by("a").predict(pd.DataFrame({"b": [1]})), "column named 'a'"),
        (lambda found: found.by("a").predict(pd.DataFrame({"a": ["old"]})), "'old', which is not a number"),
        (lambda found: found.by("a").to_frame(95), "give 0.95"),
    ],
)
def test_bad_input_names_its_cause(limited, ask, message):
    with pytest.raises(ValueError, match=message):
        ask(limited)


def test_sensitivity_does_not_hold_given_a_variable_that_is_no_parent():
    result = pb.bound("{a b} -> {x y}; {c x} -> y; x <-> y", cohort(300), EFFECT, assume=pb.Sensitivity("x", 2))
    with pytest.raises(ValueError, match="no edge c -> x"):
        result.by("c")


@pytest.mark.parametrize("jumps", [[0.37], [-0.8, 0.75]])
def test_a_band_holds_on_both_sides_of_a_jump_and_stays_narrow_away_from_it(jumps):
    def truth(values):
        return values / 2 + 2.5 * np.searchsorted(jumps, values)

    grid, held = np.append(np.add.outer(jumps, [-0.01, 0.01]), 1.5), 0
    for seed in range(5):
        rng = np.random.default_rng(seed)
        data = read_data(pd.DataFrame({"a": rng.uniform(-2, 2, 1000)}), ["a"])
        scores = truth(data.values["a"]) + rng.normal(size=1000)
        lower, upper = SeriesRegression(data, ["a"], np.array([scores, scores]))({"a": grid}, 0.95, True)
        held += ((lower <= truth(grid)) & (truth(grid) <= upper)).all()
        assert upper[-1] - lower[-1] < 1.2
    assert held >= 4
