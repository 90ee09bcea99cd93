import itertools

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import pyrobound as pb
from pyrobound.data import stream
from pyrobound.subgroups.policy import Rules
from pyrobound.subgroups.trees import Feature, TreeSearch

GRAPH = "{age site} -> {x y}; x -> y; x <-> y"
EFFECT, WEAK = pb.ace("x", "y", "drug", "none"), pb.Sensitivity("x", 1.5)
# With noise of 0.5, the sharp bounds are the effect plus and minus this.
REACH = 0.5 * (1.5 - 1 / 1.5) * stats.norm.pdf(stats.norm.ppf(0.6))


def cohort(rows, seed, size=1.0):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame({"age": rng.uniform(20, 80, rows), "site": rng.choice(["north", "south", "west"], rows)})
    effect = size * np.where((data.age > 50) & (data.site != "south"), 1.5, -1)
    x = rng.random(rows) < special.expit((data.age - 50) / 30)
    y = data.age / 30 + x * effect + 0.5 * rng.normal(size=rows)
    return data.assign(x=np.where(x, "drug", "none"), y=y, effect=effect)


@pytest.fixture(scope="module")
def found():
    return pb.bound(GRAPH, cohort(2400, 0), EFFECT, assume=WEAK).by()


@pytest.mark.parametrize(("baseline", "maximize"), [("none", True), ("drug", True), ("none", False)])
def test_the_gain_is_near_the_best_and_holds_on_fresh_units(found, baseline, maximize):
    policy, fresh = found.policy(baseline, maximize=maximize), cohort(100_000, 1)
    worst = fresh.effect * (1 if (baseline == "none") == maximize else -1) - REACH
    gained = (worst * (policy.predict(fresh) != baseline)).mean()
    assert gained > 0.93 * worst.clip(lower=0).mean()
    assert policy.gain.confidence(0.99).lower <= gained <= policy.gain.lower + 0.1
    assert policy.gain.lower < gained + 0.1


def test_the_printed_rules_are_those_that_predict(found):
    policy = found.policy()
    assert len(policy.rules) == 1
    assert "site is in ['north', 'west']" in str(policy)
    asked = pd.DataFrame({"age": [70, 70, 30, np.nan, 120], "site": ["west", "south", "west", "west", "west"]})
    assert policy.predict(asked).tolist() == ["drug", "none", "none", "none", "none"]
    assert policy.gain.verify()


def test_a_threshold_is_printed_with_all_its_digits():
    data = cohort(900, 0).query("site != 'south'").assign(age=lambda d: d.age + 1.7e12)
    policy = pb.bound(GRAPH, data, EFFECT, assume=WEAK).by("age").policy(depth=1)
    assert (policy.predict(data) == "drug").tolist() == data.eval(policy.rules[0]).tolist()
    assert 0 < policy.share < 1


def test_a_rule_holds_whatever_is_missing_from_another():
    data = pd.DataFrame(itertools.product((0, 1), repeat=4), columns=list("abxy"))
    data["n"] = np.where(data.y == np.where(data.a | data.b, data.x, 1 - data.x), 900, 100)
    policy = pb.bound("{a b} -> {x y}; x -> y", data, pb.ace("x", "y"), counts="n").by().policy()
    (first,) = (rule[0] for rule in policy.rules if " and " not in rule)
    asked = pd.DataFrame({"a": np.nan, "b": np.nan, first: [1, 0]})
    assert policy.predict(asked).tolist() == [1, 0]


def test_the_gain_by_another_covariate_counts_the_units_that_are_not_moved():
    """Only the units with a = 1 gain, by 0.8, and they are 90% of one group and 10% of the other."""
    data = pd.DataFrame(itertools.product((0, 1), repeat=4), columns=list("abxy"))
    data["n"] = np.where(data.y == np.where(data.a, data.x, 1 - data.x), 9, 1) * np.where(data.a == data.b, 9000, 1000)
    policy = pb.bound("b -> a -> {x y}; x -> y", data, pb.ace("x", "y"), counts="n").by("a").policy()
    assert policy.gain.by("b").to_frame(None).lower.tolist() == pytest.approx([0.08, 0.72], abs=0.01)


def test_with_nothing_to_gain_everyone_keeps_the_baseline():
    policy = pb.bound(GRAPH, cohort(600, 2, size=0), EFFECT, assume=WEAK).by("age").policy()
    assert (policy.rules, policy.share, *policy.gain.confidence()) == ((), 0, 0, 0)
    assert set(policy.predict(cohort(50, 3))) == {"none"}


def test_a_cost_is_taken_off_each_treated_unit():
    data = pd.DataFrame({"a": [0] * 4 + [1] * 4, "x": [0, 0, 1, 1] * 2, "y": [0, 1] * 4})
    data["n"] = np.array([5, 5, 4, 6, 8, 2, 2, 8]) * 10_000
    free, costly = (
        pb.bound("a -> {x y}; x -> y", data, pb.ace("x", "y") - cost, counts="n").by().policy() for cost in (0, 0.2)
    )
    assert (free.share, costly.rules) == (pytest.approx(1), ("a is 1",))
    assert (free.gain.lower, costly.gain.lower) == pytest.approx((0.35, 0.2), abs=0.01)


def test_the_search_finds_the_best_of_all_trees_of_depth_two():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.integers(0, 4, (300, 4)), columns=list("abxy"))
    data = pb.bound("{a b} -> {x y}; x -> y; x <-> y", frame, pb.ace("x", "y", 1, 0))._problem.data
    cuts = [data.values[name] <= at for name in "ab" for at in range(4)]
    for gains in rng.normal(size=(10, len(data))):
        mass = data.weight * gains

        def split(rows, mass=mass):
            return max(max(mass @ (rows & cut), 0) + max(mass @ (rows & ~cut), 0) for cut in cuts)

        features = [Feature.of(data, data.columns[name], gains, None) for name in "ab"]
        rules = Rules.of(features, TreeSearch(data, features, gains, 0).leaves(2))
        assert mass @ rules.holds(data.values, len(data)) == pytest.approx(max(split(at) + split(~at) for at in cuts))


@pytest.mark.parametrize("options", [{"counts": "n"}, {"counts": "n", "cluster": "village"}])
def test_each_half_has_the_sampling_error_of_half_the_units(options):
    frame = pd.DataFrame(itertools.product(range(400), (0, 1), (0, 1)), columns=["village", "x", "y"])
    result = pb.bound(
        "x -> y", frame.assign(n=np.random.default_rng(0).integers(1, 9, 1600)), pb.ace("x", "y"), **options
    )
    for half in result._problem.data.split(stream(0, "test")):
        problem = result._problem.with_data(half)
        part = result._report(problem, result._solve(problem))
        assert np.ptp(part.confidence()) / np.ptp(result.confidence()) == pytest.approx(2**0.5, rel=0.15)


def test_a_policy_needs_an_effect_and_one_of_its_levels(found):
    with pytest.raises(ValueError, match=r"Give one of \['none', 'drug'\]"):
        found.policy(baseline=0)
    with pytest.raises(ValueError, match="not True or False"):
        found.policy(maximize="no")
    with pytest.raises(ValueError, match="depth=9"):
        found.policy(depth=9)
    with pytest.raises(ValueError, match="not the average effect"):
        pb.bound(GRAPH, cohort(200, 0), pb.E(pb.Var("y").do(x="drug"))).by("age").policy()
