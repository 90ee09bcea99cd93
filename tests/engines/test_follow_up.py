"""Missing at random and censoring, against closed forms and other libraries."""

import itertools
import math

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats
from scipy.special import expit
from statsmodels.duration.survfunc import SurvfuncRight

import pyrobound as pb
from pyrobound.construction import Source
from pyrobound.engines.directions import directions

T, X, Y = map(pb.Var, "txy")
ANY_REASON, AT_RANDOM = pb.Censored("t", "died"), pb.Censored("t", "died", at_random=True)
INSTRUMENT = "z -> x -> t; x <-> t"


def ends(result):
    return result.lower, result.upper


def survives(time, x=1):
    return pb.P(T.do(x=x) > time)


def restricted(time, x=1):
    return pb.E(pb.minimum(T.do(x=x), time))


def trial(seed, rows=600, whole=False):
    """A trial with refusers that ends at time 3, and each unit's two times of death."""
    rng = np.random.default_rng(seed)
    z, frail = rng.integers(2, size=(2, rows))
    x, times = z * (rng.random(rows) < 0.9 - 0.3 * frail), rng.exponential(1.5 - 0.5 * frail) * np.array([[1], [2]])
    leaves = np.minimum(rng.exponential(3, rows), 3)
    times, leaves = (np.ceil(each * 4) / 4 if whole else each for each in (times, leaves))
    own = np.choose(x, times)
    return pd.DataFrame({"z": z, "x": x, "t": np.minimum(own, leaves), "died": own <= leaves}), times


def survey(seed, rows=800, continuous=False):
    rng = np.random.default_rng(seed)
    c, x = rng.normal(size=rows) if continuous else rng.integers(2, size=rows), rng.integers(2, size=rows)
    y = x * (1 + 2 * np.abs(c)) + rng.normal(size=rows)
    return pd.DataFrame({"c": c, "x": x, "y": np.where(rng.random(rows) < expit(1.5 - 1.5 * np.abs(c)), y, np.nan)})


@pytest.mark.parametrize("whole", [False, True])
def test_censoring_at_random_gives_kaplan_meier_and_greenwoods_error(whole):
    data = trial(0, whole=whole)[0]
    arm = data[data.x == 1]
    peer = SurvfuncRight(arm.t, arm.died)
    table = pb.bound("x -> t", data, {at: survives(at) for at in (1, 2, 3)}, assume=AT_RANDOM)
    for time, result in table.items():
        place = np.searchsorted(peer.surv_times, time, "right") - 1
        assert ends(result) == pytest.approx((peer.surv_prob[place],) * 2, abs=1e-6)
        assert np.ptp(result.confidence()) / 2 == pytest.approx(1.96 * peer.surv_prob_se[place], rel=0.1)
    area = np.diff([0, *peer.surv_times.clip(max=2), 2]) @ [1, *peer.surv_prob]
    assert ends(pb.bound("x -> t", data, restricted(2), assume=AT_RANDOM)) == pytest.approx((area, area), abs=1e-6)


@pytest.mark.parametrize("whole", [False, True])
def test_censoring_for_any_reason_gives_petersons_bounds(whole):
    data = trial(1, whole=whole)[0]
    arm = data[data.x == 1]
    sure = ((arm.t > 2) | (arm.t == 2) & ~arm.died).mean()
    found = pb.bound("x -> t", data, survives(2), assume=ANY_REASON)
    assert ends(found) == pytest.approx((sure, 1 - (arm.died & (arm.t <= 2)).mean()))
    found = pb.bound("x -> t", data, restricted(2), assume=ANY_REASON)
    assert ends(found) == pytest.approx((arm.t.clip(upper=2).mean(), arm.t.where(arm.died, 2).clip(upper=2).mean()))
    found = pb.bound("x -> t; x <-> t", data, restricted(2), assume=ANY_REASON)
    assert found.lower == pytest.approx((data.t.clip(upper=2) * data.x).mean())


def test_nothing_is_extrapolated_beyond_the_last_follow_up():
    data = trial(2)[0]
    last, beyond, mean = pb.bound(
        "x -> t", data, [survives(3), survives(50), pb.E(T.do(x=1))], assume=AT_RANDOM
    ).values()
    assert ends(beyond) == pytest.approx((0, last.upper), abs=1e-6)
    assert mean.upper == mean.confidence().upper == math.inf
    assert "t is at least 0, and has no upper limit (a default)" in mean.assumptions
    assert not any("observed range" in each for each in mean.assumptions)
    capped = pb.bound("x -> t", data, pb.E(T.do(x=1)), assume=[AT_RANDOM, pb.Range("t", 0, 10)])
    assert ends(capped) == pytest.approx((mean.lower, mean.lower + 7 * last.upper), abs=1e-5)


def test_one_last_death_does_not_end_the_curve():
    data = pd.DataFrame({"t": np.linspace(0.01, 1, 100), "died": np.arange(100) % 9 == 0})
    assert pb.bound("t", data, pb.P(T > 2), assume=AT_RANDOM).upper > 0.4


def test_a_group_with_short_follow_up_does_not_borrow_from_the_rest():
    rng = np.random.default_rng(0)
    late, c, times = rng.integers(2, size=600), rng.normal(size=600), rng.exponential(2, 600)
    leaves = np.where(late, rng.uniform(0.2, 0.5, 600), rng.exponential(5, 600))
    data = pd.DataFrame({"late": late, "c": c, "t": np.minimum(times, leaves), "died": times <= leaves})
    found = pb.bound("{late c} -> t", data, pb.P(T > 2), assume=AT_RANDOM)
    assert ends(found) == pytest.approx((np.exp(-1) / 2, (np.exp(-1) + np.exp(-0.25)) / 2), abs=0.06)


def test_each_assumption_narrows_a_restricted_mean_and_keeps_the_truth(tmp_path):
    data, times = trial(0, 2000)
    steps, query = [AT_RANDOM, pb.Monotone("t", "x"), pb.Sensitivity("x", 3)], restricted(2) - restricted(2, 0)
    table = list(pb.ladder(INSTRUMENT, data, query, steps, assume=ANY_REASON).values())
    assert table[0].upper < pb.bound("x -> t; x <-> t", data, query, assume=ANY_REASON).upper - 0.2
    for before, after in itertools.pairwise(table):
        assert pb.Interval(*ends(before)).holds(pb.Interval(*ends(after)), 0.02)
    low, high = table[-1].confidence()
    assert low < np.diff(times.clip(max=2).mean(1))[0] < high
    assert table[0].verify()
    assert table[-1].verify()
    table[1].save(tmp_path / "saved.pbz", witnesses=True)
    assert pb.load(tmp_path / "saved.pbz").confidence() == table[1].confidence()


def test_a_witness_keeps_every_censored_unit_alive_until_it_left():
    data = pd.DataFrame({"z": [0, 1] * 50, "x": [0, 1] * 50, "t": np.linspace(1, 1.9, 100), "died": False})
    found = pb.bound(INSTRUMENT, data, restricted(2), assume=ANY_REASON)
    assert found.witness("lower").sample(2000).t.min() > 0.9
    assert found.lower == pytest.approx(data.t[data.x == 1].mean(), abs=0.02)


def test_units_counts_and_spellings_change_nothing():
    data = trial(3, whole=True)[0]
    first = pb.bound("x -> t", data, restricted(2), assume=AT_RANDOM)
    counted = (
        data.assign(days=30 * data.t, seen=1 * data.died).groupby(["x", "days", "seen"]).size().reset_index(name="n")
    )
    days, assume = pb.Var("days").do(x=1), pb.Censored("days", "seen", at_random=True)
    second = pb.bound("x -> days", counted, pb.E(pb.minimum(days, 60)), assume=assume, counts="n")
    assert np.array([*ends(second), *second.confidence()]) / 30 == pytest.approx(
        [*ends(first), *first.confidence()], abs=2e-3
    )
    spelled = pb.bound("x -> days", counted, pb.E((days < 60) * days + (days >= 60) * 60), assume=assume, counts="n")
    assert ends(spelled) == pytest.approx(ends(second), rel=1e-3)
    dead = pb.bound("x -> t", data, pb.P(T.do(x=1) <= 2), assume=ANY_REASON)
    assert (1 - dead.upper, 1 - dead.lower) == pytest.approx(
        ends(pb.bound("x -> t", data, survives(2), assume=ANY_REASON))
    )


def test_missing_at_random_has_the_doubly_robust_estimate_and_error():
    data = survey(0)[["c", "y"]]
    mean, seen = data.y.groupby(data.c).transform("mean"), data.y.notna().groupby(data.c).transform("mean")
    scores = mean + ((data.y - mean) / seen).fillna(0)
    found = pb.bound("c -> y", data, pb.E(Y), assume=pb.MissingAtRandom("y"))
    assert ends(found) == pytest.approx((scores.mean(),) * 2)
    assert found.posterior(8000).lower.std() == pytest.approx(stats.sem(scores), rel=0.02)
    assert found.verify()
    assert found.slack == ()


def test_gamma_gives_the_ends_of_a_linear_programme():
    data, sharp = survey(1), np.zeros(2)
    for (c, x), cell in data.groupby(["c", "x"]):
        y, lost = cell.y.dropna().to_numpy() * (2 * x - 1), cell.y.isna().mean()
        for side, sign in enumerate((1, -1)):
            factors = optimize.linprog(sign * y, A_eq=[0 * y + 1], b_eq=[len(y)], bounds=(0.5, 2)).x
            sharp[side] += (data.c == c).mean() * np.mean(y * (1 - lost + lost * factors))
    found = pb.bound("c -> {x y}; x -> y", data, pb.ace("x", "y"), assume=pb.MissingAtRandom("y", 2))
    assert ends(found) == pytest.approx(sharp)
    assert pb.bound("c -> {x y}; x -> y", data, pb.att("x", "y"), assume=pb.MissingAtRandom("y", 2)).verify()


def test_gamma_runs_from_a_point_to_no_assumption():
    data = survey(2).assign(z=lambda at: at.c, y=lambda at: (at.y > 1).where(at.y.notna()).astype(float))
    data = data.assign(x=data.x * data.z)
    graph, effect = "z -> x -> y; x <-> y", pb.ace("x", "y")
    table = pb.sweep(graph, data, effect, lambda gamma: pb.MissingAtRandom("y", gamma), [1, 1.001, 2, 1e6]).to_frame()
    assert (np.diff(table.lower) <= 1e-9).all()
    assert (np.diff(table.upper) >= -1e-9).all()
    assert table.upper.iloc[1] - table.upper.iloc[0] < 1e-3
    assert (table.lower.iloc[-1], table.upper.iloc[-1]) == pytest.approx(ends(pb.bound(graph, data, effect)), abs=1e-4)


def test_fitted_weights_remove_the_bias_of_complete_cases():
    data = survey(3, 2000, continuous=True)
    truth, graph = 1 + 2 * np.sqrt(2 / np.pi), "{c x} -> y"
    found = pb.bound(graph, data, pb.ace("x", "y"), assume=pb.MissingAtRandom("y"))
    assert found.status == "estimated"
    assert found.confidence().lower < truth < found.confidence().upper
    assert data.groupby("x").y.mean().diff().iloc[1] < found.confidence().lower - 0.1


def test_a_row_with_no_recorded_ones_like_it_stays_missing():
    data = pd.DataFrame({"c": [0, 0, 0, 1], "y": [0, 1, np.nan, np.nan], "n": [30, 30, 20, 20]})
    found = pb.bound("c -> y", data, pb.E(Y), assume=pb.MissingAtRandom("y"), counts="n")
    assert ends(found) == pytest.approx((0.4, 0.6))


def test_every_diagram_of_a_mag_uses_the_censoring():
    data = trial(4)[0]
    found = pb.bound("mag { z -> x; x -> t }", data, survives(2), assume=AT_RANDOM)
    assert ends(found) == pytest.approx(ends(pb.bound("z -> x -> t", data, survives(2), assume=AT_RANDOM)), abs=0.02)


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        (pb.ace("x", "y"), [-1, 1]),
        (pb.P(Y.do(x=1) < 0), [-1, -1]),
        (pb.P(Y.do(x=0) > 0) / pb.P(Y.do(x=1) > 0), [1, -1]),
        (pb.P(Y.do(x=1) > Y.do(x=0)), [-1, 1]),
        (pb.E(Y.do(x=1) * Y.do(x=1)), None),
        (pb.P((Y.do(x=1) > 0) & (Y.do(x=1) < 1)), None),
        (pb.E(Y.do(x=1), given=Y > 0), None),
    ],
)
def test_only_a_monotone_query_has_directions(query, expected):
    problem = Source("x -> y", survey(0, 50)).pose(query)
    found = directions(problem, "y")
    assert expected is None if found is None else (found == np.take(expected, 1 * (problem.data.values["x"] > 0))).all()


@pytest.mark.parametrize(
    ("graph", "change", "assume", "message"),
    [
        ("x -> t", {}, [pb.Censored("t", "dead")], "one column named 'dead'"),
        ("x -> t", {"died": 2}, [ANY_REASON], "booleans, or of 0 and 1"),
        ("x -> t", {"died": np.nan}, [ANY_REASON], "where died is missing"),
        ("{x died} -> t", {}, [ANY_REASON], "makes it a cause"),
        ("x -> t", {}, [ANY_REASON, pb.Censored("t", "z")], "censored by both"),
        ("x -> t", {}, [ANY_REASON, pb.MissingAtRandom("t")], "t is censored"),
        ("x -> t", {}, [AT_RANDOM, pb.Selected(share=0.9)], "reweights the rows"),
        ("x -> t", {}, [AT_RANDOM, pb.Linear("t")], "Declare a finite Range"),
        ("x -> t", {"t": lambda at: at.t.where(at.died, 9)}, [ANY_REASON, pb.Range("t", 0, 5)], "lie outside it"),
    ],
)
def test_what_cannot_be_used_is_an_error(graph, change, assume, message):
    with pytest.raises(ValueError, match=message):
        pb.bound(graph, trial(0, 200)[0].assign(**change), pb.ace("x", "t"), assume=assume)


@pytest.mark.parametrize("gamma", [0.5, math.inf, math.nan, "2"])
def test_gamma_is_a_finite_number_from_one(gamma):
    with pytest.raises(ValueError, match="gamma of at least 1"):
        pb.MissingAtRandom("y", gamma)


def test_a_restricted_mean_with_covariates_has_witnesses():
    rng = np.random.default_rng(0)
    c, x = rng.uniform(-1, 1, 2000), rng.integers(2, size=2000)
    times, leaves = rng.exponential(np.exp(c) * (1 + x)), rng.exponential(2 * np.exp(c))
    data = pd.DataFrame({"c": c, "x": x, "t": np.minimum(times, leaves), "died": times <= leaves})
    found = pb.bound("{c x} -> t", data, restricted(0.8), assume=AT_RANDOM)
    assert found.status == "estimated"
    assert found.confidence().lower < np.mean(-2 * np.exp(c) * np.expm1(-0.4 / np.exp(c))) < found.confidence().upper
    assert found.verify()


def test_a_fitted_tilt_follows_a_skew_that_differs_between_groups():
    rng, rows, gamma = np.random.default_rng(0), 4000, 3
    c, x = rng.normal(size=rows), rng.integers(2, size=rows)
    noise = (rng.exponential(size=rows) - 1) * (2 * x - 1)
    data = pd.DataFrame({"c": c, "x": x, "y": np.where(np.arange(rows) % 2, noise, np.nan)})
    found = pb.bound("{c x} -> y", data, pb.P(Y > 0.4, given=X == 1), assume=pb.MissingAtRandom("y", gamma))
    seen = (data.y.dropna()[data.x == 1] > 0.4).mean()
    lost = max(seen / gamma, 1 - (1 - seen) * gamma), min(seen * gamma, 1 - (1 - seen) / gamma)
    assert ends(found) == pytest.approx((seen + np.array(lost)) / 2, abs=0.02)


def test_a_gamma_too_large_for_the_sample_rests_on_the_range():
    data, effect, limits = survey(4, 200), pb.ace("x", "y"), pb.Range("y", -20, 20)
    found = pb.bound("{c x} -> y", data, effect, assume=[limits, pb.MissingAtRandom("y", 1e6)])
    assert ends(found) == pytest.approx(ends(pb.bound("{c x} -> y", data, effect, assume=limits)), abs=1e-3)


def test_partial_r2_limits_a_censored_survival_effect():
    data, shares = trial(0)[0], pb.PartialR2("x", treatment=0.1, outcome=0.1)
    effect = survives(1) - survives(1, 0)
    point = pb.bound("x -> t", data, effect, assume=AT_RANDOM).lower
    arms = [(np.mean(data.x == x), pb.bound("x -> t", data, survives(1, x), assume=AT_RANDOM).lower) for x in (0, 1)]
    scale = sum(share * alive * (1 - alive) for share, alive in arms) * sum(1 / share for share, _ in arms)
    reach = math.sqrt(0.1 * 0.1 / 0.9 * scale)
    found = pb.bound("x -> t; x <-> t", data, effect, assume=[AT_RANDOM, shares])
    assert ends(found) == pytest.approx([point - reach, point + reach], abs=1e-3)


def test_those_who_outlive_a_median_do_not_cost_it_its_point():
    rng = np.random.default_rng(0)
    c = rng.normal(size=1000)
    x = 1 * (rng.random(1000) < 0.5 + 0.2 * np.tanh(c))
    time = rng.exponential(size=1000) * (1 + x)
    data = pd.DataFrame({"c": c, "x": x, "t": np.minimum(time, 3), "died": time < 3})
    median = pb.quantile(pb.Var("t").do(x=1), 0.5)
    result = pb.bound("c -> {x t}; x -> t", data, median, assume=pb.Censored("t", "died"))
    assert result.upper - result.lower < 0.05
    assert result.confidence(0.99).lower < 2 * np.log(2) < result.confidence(0.99).upper


def test_shares_of_variance_do_not_widen_the_bounds_where_many_outcomes_are_missing():
    rng = np.random.default_rng(0)
    data = pd.DataFrame(1 * (rng.random((2000, 2)) < 0.5), columns=["x", "y"]).assign(c=rng.normal(size=2000))
    data["y"] = data.y.mask(rng.random(2000) < 0.3)
    asked = "c -> {x y}; x -> y; x <-> y", data, pb.ace("x", "y")
    assert pb.bound(*asked).outer.holds(pb.bound(*asked, assume=pb.PartialR2("x", 0.03, 0.04)).outer, 1e-6)
