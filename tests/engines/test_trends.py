"""Difference in differences, against its closed forms."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from truth import ends

import pyrobound as pb

GRAPH, BEFORE, ATT = "u -> {x y1 y2 y3 y}; x -> y", ["y1", "y2", "y3"], pb.att("x", "y")


def panel(rows=2000, covariate=0.0):
    rng = np.random.default_rng(0)
    c, level = rng.uniform(-1, 1, rows), rng.normal(size=rows)
    x = 1 * (rng.random(rows) < expit(covariate * c))
    gaps = enumerate({"y1": 0.5, "y2": 0.7, "y3": 0.6, "y": 1.6}.items())
    columns = {name: level + gap * x + time * covariate * c + rng.normal(0, 0.2, rows) for time, (name, gap) in gaps}
    return pd.DataFrame({"c": c, "x": x, **columns})


def test_exact_trends_give_the_difference_in_differences_and_its_standard_error():
    data = panel()
    steps = (data.y - data.y3).groupby(data.x)
    estimate, error = steps.mean().diff()[1], np.sqrt((steps.var() / steps.size()).sum())
    result = pb.bound(GRAPH, data, ATT, assume=pb.ParallelTrends("y", "x", "y3"))
    assert ends(result) == pytest.approx([estimate] * 2)
    assert result.confidence() == pytest.approx([estimate - 1.96 * error, estimate + 1.96 * error], abs=error / 10)
    assert result.verify()


@pytest.mark.parametrize("unit", [1, -1e4])
def test_limits_widen_it_by_the_slack_or_by_the_largest_earlier_step(unit):
    data = panel()
    data[[*BEFORE, "y"]] = unit * (data[[*BEFORE, "y"]] + 50)
    *earlier, last = data.groupby("x")[[*BEFORE, "y"]].mean().diff().loc[1].diff().dropna()
    for options, reach in (({"relative": 2}, 2 * np.abs(earlier).max()), ({"slack": abs(unit) / 4}, abs(unit) / 4)):
        result = pb.bound(GRAPH, data, ATT, assume=pb.ParallelTrends("y", "x", BEFORE, **options))
        assert ends(result) == pytest.approx([last - reach, last + reach])


def test_trends_are_adjusted_for_the_outcomes_other_parents():
    data, trends = panel(covariate=1.0), pb.ParallelTrends("y", "x", BEFORE)
    assert pb.bound(GRAPH, data, ATT, assume=trends).lower > 1.2
    result = pb.bound(f"{GRAPH}; c -> {{x y}}", data, ATT, assume=trends)
    assert ends(result) == pytest.approx([1, 1], abs=0.05)
    assert not result.proven


def test_a_shape_joins_the_trends_and_a_missing_period_costs_little():
    data, trends = panel(), pb.ParallelTrends("y", "x", BEFORE, relative=8)
    alone = pb.bound(GRAPH, data, ATT, assume=trends)
    both = pb.bound(GRAPH, data, ATT, assume=[trends, pb.Monotone("y", "x")])
    assert alone.lower < -0.4
    assert ends(both) == pytest.approx([0, alone.upper], abs=1e-6)
    assert both.verify()
    damaged = pb.bound(GRAPH, data.assign(y3=data.y3.mask(data.index == 3)), ATT, assume=trends)
    assert alone.upper < damaged.upper < alone.upper + 0.2
    with pytest.raises(pb.Refuted, match="ParallelTrends"):
        pb.bound(GRAPH, data, ATT, assume=[pb.ParallelTrends("y", "x", BEFORE), pb.Monotone("y", "x", False)])


@pytest.mark.parametrize(
    ("graph", "assume", "message"),
    [
        (GRAPH, lambda: pb.ParallelTrends("y", "x", "y3", relative=1), "two periods"),
        (GRAPH, lambda: pb.ParallelTrends("y", "x", BEFORE, 1, slack=1), "two limits"),
        (GRAPH, lambda: pb.ParallelTrends("y", "y1", "y3"), "binary treatment"),
        (f"{GRAPH}; x -> y3", lambda: pb.ParallelTrends("y", "x", BEFORE), "the treatment causes it"),
        (GRAPH, lambda: [pb.ParallelTrends("y", "x", BEFORE), pb.Mismeasured("y", 0.01)], "cannot be used"),
    ],
)
def test_trends_that_cannot_be_meant_or_used_are_errors(graph, assume, message):
    with pytest.raises(ValueError, match=message):
        pb.bound(graph, panel(200), ATT, assume=assume())


def test_trends_that_are_parallel_on_average_say_nothing_of_a_subgroup():
    data = panel(600).assign(c=lambda frame: 1 * (frame.c > 0))
    data["y"] = (data.y + data.x * (data.c - 0.5)).clip(-3, 5)  # half of the treated drift up untreated, and half down
    effect = pb.E(pb.Var("y").do(x=1) - pb.Var("y").do(x=0), given=(pb.Var("x") == 1) & (pb.Var("c") == 1))
    result = pb.bound(f"{GRAPH}; c -> {{x y}}", data, effect, assume=pb.ParallelTrends("y", "x", BEFORE))
    assert result.lower < 1 < result.upper


@pytest.mark.parametrize("gamma", [2, 10])
def test_trends_combine_with_a_limit_on_missing_outcomes(gamma):
    # Half of the outcomes are lost. The rest have a mean of 0.7 in the treated, and 0.25 in the others, as all had.
    cells = [
        (x, before, y, count * (1 if before else 3))
        for x, counts in enumerate([(750, 250, 1000), (300, 700, 1000)])
        for y, count in zip((0, 1, None), counts, strict=True)
        for before in (0, 1)
    ]
    data, assume = pd.DataFrame(cells, columns=["x", "y3", "y", "n"]), [pb.ParallelTrends("y", "x", "y3")]
    found = pb.bound("u -> {x y3 y}; x -> y", data, ATT, assume=[*assume, pb.MissingAtRandom("y", gamma)], counts="n")

    def most(seen):
        return (seen + min(seen * gamma, 1 - (1 - seen) / gamma)) / 2

    assert ends(found) == pytest.approx([1 - most(0.3) - most(0.25), most(0.7) - 1 + most(0.75)])
