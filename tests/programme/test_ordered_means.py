import numpy as np
import pandas as pd
import pytest

import pyrobound as pb

BOW, BESIDE, X, Y = "x -> y; x <-> y", "u -> {v x y}; x -> y", pb.Var("x"), pb.Var("y")
RISING, SELECTION = pb.Monotone("y", "x"), pb.MonotoneSelection("y", "x")
INSTRUMENT, UNIT = pb.MonotoneInstrument("y", "v"), pb.Range("y", 0, 1)


def ends(result):
    return result.lower, result.upper


def schooling(rows=3000, slope=0.1, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.integers(5, size=rows)
    return pd.DataFrame({"x": x, "y": 0.2 + slope * x + 0.4 * rng.random(rows), "w": rng.integers(2, size=rows)})


def offered(rows=4000):
    rng = np.random.default_rng(0)
    u, z = rng.random(rows), rng.integers(2, size=rows)
    x = rng.random(rows) < 0.1 + 0.5 * u + 0.3 * z
    v = (3 * u + rng.random(rows)).astype(int)
    return pd.DataFrame({"z": z, "v": v, "x": x * 1, "y": (rng.random(rows) < 0.2 + 0.4 * u + 0.2 * x) * 1})


def test_selection_with_a_rising_response_gives_manski_and_peppers_closed_form(tmp_path):
    data = schooling()
    means = data.groupby("x").y.mean().to_numpy()
    result = pb.bound(BOW, data, pb.ace("x", "y", 3, 1), assume=[RISING, SELECTION])
    assert ends(result) == pytest.approx((0, (means[np.maximum(data.x, 3)] - means[np.minimum(data.x, 1)]).mean()))
    assert result.status == "sharp"
    assert result.verify()
    result.save(tmp_path / "result.pbz")
    loaded = pb.load(tmp_path / "result.pbz")
    assert (loaded.assumptions, loaded.confidence()) == (result.assumptions, result.confidence())


def test_selection_alone_bounds_a_mean_by_the_group_that_had_the_dose():
    data = schooling()
    seen = data.y[data.x == 2].mean()
    result = pb.bound(BOW, data, pb.E(Y.do(x=2)), assume=[UNIT, SELECTION])
    assert ends(result) == pytest.approx((seen * (data.x >= 2).mean(), 1 - (1 - seen) * (data.x <= 2).mean()))
    endless = pb.bound(BOW, data, pb.E(Y.do(x=0)), assume=[pb.Range("y"), SELECTION])
    assert ends(endless) == pytest.approx((data.y[data.x == 0].mean(), np.inf))


def test_a_monotone_instrument_gives_running_extremes_of_the_worst_cases():
    uptake, success = np.array([0.2, 0.9, 0.3, 0.5]), np.array([0.4, 0.5, 0.6, 0.7])
    cells = [(v, x, y) for v in range(4) for x in (0, 1) for y in (0, 1)]
    counts = [round(1e6 * abs(1 - x - uptake[v]) * abs(1 - y - success[v])) for v, x, y in cells]
    data = pd.DataFrame(cells, columns=["v", "x", "y"]).assign(n=counts)
    least, most = uptake * success, uptake * success + 1 - uptake
    result = pb.bound(BESIDE, data, pb.E(Y.do(x=1)), assume=INSTRUMENT, counts="n")
    sharp = np.maximum.accumulate(least).mean(), np.minimum.accumulate(most[::-1]).mean()
    assert ends(result) == pytest.approx(sharp)
    assert result.verify()


@pytest.mark.parametrize("query", [pb.ace("x", "y"), pb.att("x", "y"), pb.E(Y.do(x=1), given=pb.Var("z") == 1)])
def test_selection_is_its_two_comparisons_for_a_binary_treatment(query):
    data, graph = offered(), "u -> {z x y}; x -> y"
    written = [pb.E(Y.do(x=dose), given=X == 1) >= pb.E(Y.do(x=dose), given=X == 0) for dose in (0, 1)]
    found, expected = (pb.bound(graph, data, query, assume=each) for each in (SELECTION, written))
    assert ends(found) == pytest.approx(ends(expected), abs=1e-4)
    assert tuple(found.confidence()) == pytest.approx(tuple(expected.confidence()), abs=0.01)


@pytest.mark.parametrize(("graph", "more"), [(BOW + "; z -> x", []), (BOW, [pb.Sensitivity("x", 2)])])
def test_selection_combines_with_an_instrument_or_sensitivity(graph, more):
    data, query = offered(), pb.ace("x", "y")
    written = [pb.E(Y.do(x=dose), given=X == 1) >= pb.E(Y.do(x=dose), given=X == 0) for dose in (0, 1)]
    found, expected = (pb.bound(graph, data, query, assume=[*each, *more]) for each in ([SELECTION], written))
    assert ends(found) == pytest.approx(ends(expected), abs=1e-4)
    assert found.lower < 0.2 < found.upper
    assert found.verify()


def test_witnesses_have_rising_responses_and_ordered_means_at_every_dose():
    result = pb.bound(BOW, schooling(), pb.ace("x", "y", 3, 1), assume=[RISING, SELECTION])
    for end in ("lower", "upper"):
        model = result.witness(end)
        curves = pd.DataFrame({dose: model.sample(20_000, do={"x": dose}, seed=0)["y"] for dose in range(5)})
        assert curves.diff(axis=1).min().min() >= -1e-6
        assert curves.groupby(model.sample(20_000, seed=0)["x"].to_numpy()).mean().diff().min().min() >= -0.01


def test_tied_means_do_not_narrow_the_answer_on_average():
    found, plugged = [], []
    for seed in range(12):
        data = schooling(300, 0, seed).assign(x=lambda each: 2 * each.x + each.w)
        data["y"] += 0.2 * (data.x > 0)
        means = data.groupby("x").y.mean().to_numpy()
        closed = means[np.maximum(data.x, 1)].mean()
        plugged.append(np.minimum.accumulate(means[:0:-1])[::-1][np.maximum(data.x - 1, 0)].mean() - closed)
        found.append(pb.bound(BOW, data, pb.E(Y.do(x=1)), assume=[RISING, SELECTION], seed=seed).upper - closed)
    assert np.mean(plugged) < -0.015
    assert abs(np.mean(found)) < 0.006


def test_a_gross_violation_is_refuted_even_away_from_the_querys_doses():
    data = schooling()
    data["y"] += 0.4 * (data.x == 0)
    with pytest.raises(pb.Refuted, match="MonotoneSelection"):
        pb.bound(BOW, data, pb.ace("x", "y", 4, 3), assume=[RISING, SELECTION])


def test_turning_over_and_rescaling_change_nothing():
    data = schooling()
    first = pb.bound(BOW, data, pb.ace("x", "y", 3, 1), assume=[RISING, SELECTION])
    falling = [pb.Monotone("b", "a", increasing=False), pb.MonotoneSelection("b", "a", increasing=False)]
    turned = pd.DataFrame({"a": 10 * data.x, "b": 1e6 - 1e3 * data.y})
    second = pb.bound("a -> b; a <-> b", turned, pb.ace("a", "b", 10, 30), assume=falling)
    assert ends(second) == pytest.approx((0, 1e3 * first.upper), abs=1e-4)


def test_each_added_shape_narrows_around_the_truth_for_a_continuous_dose():
    rng = np.random.default_rng(0)
    u = rng.random(1500)
    x = 0.1 + 1.2 * u + 0.7 * rng.random(1500)
    data = pd.DataFrame({"v": u + 0.2 * rng.normal(size=1500), "x": x, "y": (1 - np.exp(-x)) * (0.2 + 0.7 * u)})
    shapes, truth = [RISING, INSTRUMENT, SELECTION, pb.Concave("y", "x")], 0.55 * (np.exp(-0.5) - np.exp(-1.5))
    query, ranges = pb.ace("x", "y", 1.5, 0.5), [UNIT, pb.Range("x", 0, 2)]
    found = [pb.bound(BESIDE, data, query, assume=[*ranges, *shapes[:count]]) for count in range(1, 5)]
    assert all(each.lower <= truth <= each.upper for each in found)
    assert (np.diff([each.upper for each in found]) < 0).all()


def test_rows_that_lack_their_group_cost_little_and_hold_the_full_answer():
    data, query = offered(), pb.E(Y.do(x=1))
    whole = pb.bound(BESIDE, data, query, assume=[INSTRUMENT, pb.MonotoneInstrument("y", "v", increasing=False)])
    lacking = data.assign(v=data.v.mask(data.index % 200 == 0))
    found = pb.bound(BESIDE, lacking, query, assume=[INSTRUMENT, pb.MonotoneInstrument("y", "v", increasing=False)])
    assert whole.lower - 0.06 < found.lower < whole.lower < whole.upper < found.upper < whole.upper + 0.06


def test_what_cannot_be_used_is_refused():
    data, query = schooling(300), pb.ace("x", "y", 3, 1)
    with pytest.raises(pb.Unused, match="set to a number"):
        pb.bound(BOW, data.assign(x=data.x + data.y), pb.E(Y.do(x=X * 0.9)), assume=SELECTION)
    with pytest.raises(pb.Unused, match="unrecorded rows"):
        pb.bound(BOW, data, query, assume=[SELECTION, pb.Mismeasured("x", 0.01)])
    with pytest.raises(ValueError, match="outcome comes first"):
        pb.bound(BOW, data, query, assume=pb.MonotoneSelection("x", "y"))
    with pytest.raises(ValueError, match="Unordered labels"):
        pb.bound(BESIDE, data.assign(v=np.array(list("abcde"))[data.x]), query, assume=INSTRUMENT)
    with pytest.raises(ValueError, match="one variable twice"):
        pb.MonotoneInstrument("y", "y")
    with pytest.raises(TypeError, match="increasing=True"):
        pb.MonotoneSelection("y", "x", "down")
