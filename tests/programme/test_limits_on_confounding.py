"""`Sensitivity` for many levels and for an instrument, against linear programmes over all response types."""

import itertools

import numpy as np
import pandas as pd
import pytest
from scipy import optimize
from truth import BOW, INSTRUMENT, balke_pearl, ends, table

import pyrobound as pb

DOUBTED = "z -> x -> y; u -> {z x y}"
COUNTS = np.array([[[4000, 2000], [1000, 1500]], [[900, 600], [2500, 5000]]])
y = pb.Var("y")


def sharp(shares, types, shows, payoff, gamma):
    """The unknowns are P(type, level). `shares` is by level and observed cell, and `shows` gives a type's cell."""
    count, levels = len(shares), shares.sum(1)
    cells = [
        [at == level and shows(each, at) == cell for at in range(count) for each in types]
        for level, cell in np.ndindex(shares.shape)
    ]
    own, rest = np.eye(count) / levels[:, None], (1 - np.eye(count)) / (1 - levels[:, None])
    limits = np.kron(np.vstack([own - gamma * rest, rest - gamma * own]), np.eye(len(types)))
    gain = np.tile([payoff(each) for each in types], count)
    solved = (optimize.linprog(sign * gain, limits, np.zeros(len(limits)), cells, shares.ravel()) for sign in (1, -1))
    return [gain @ each.x for each in solved]


@pytest.mark.parametrize("seed", range(3))
def test_each_level_is_limited_against_the_rest(seed):
    counts = np.random.default_rng(seed).integers(1000, 9000, (3, 2))
    data, types = table(counts, "xy"), list(itertools.product([0, 1], repeat=3))
    asked = [pb.E(y.do(x=2)), pb.ace("x", "y", 2, 0)]
    found = pb.bound(BOW, data, asked, assume=pb.Sensitivity("x", 2), counts="n")
    for result, payoff in zip(found.values(), [lambda at: at[2], lambda at: at[2] - at[0]], strict=True):
        assert ends(result) == pytest.approx(
            sharp(counts / counts.sum(), types, tuple.__getitem__, payoff, 2), abs=1e-6
        )
        assert result.verify()


@pytest.mark.parametrize("no_defiers", [False, True])
def test_a_doubted_instrument_has_the_sharp_bounds(no_defiers):
    types = [each for each in itertools.product([0, 1], repeat=4) if each[0] <= each[1] or not no_defiers]
    shares = COUNTS.reshape(2, 4) / COUNTS.sum()
    wanted = sharp(shares, types, lambda at, z: 2 * at[z] + at[2 + at[z]], lambda at: at[3] - at[2], 1.5)
    assume = [pb.Sensitivity("z", 1.5), *[pb.Monotone("x", "z")] * no_defiers]
    found = pb.bound(DOUBTED, table(COUNTS), pb.ace("x", "y"), assume=assume, counts="n")
    assert ends(found) == pytest.approx(wanted, abs=1e-6)
    assert found.verify()


def test_a_gamma_of_one_makes_the_instrument_valid():
    options = {"data": table(COUNTS), "counts": "n"}
    found = pb.bound(DOUBTED, query=pb.ace("x", "y"), assume=pb.Sensitivity("z", 1), **options)
    assert ends(found) == pytest.approx(balke_pearl(COUNTS), abs=1e-6)
    late, rising = pb.late("x", "y", instrument="z"), pb.Monotone("x", "z")
    doubted = pb.bound(DOUBTED, query=late, assume=[rising, pb.Sensitivity("z", 1)], **options)
    assert ends(doubted) == pytest.approx(ends(pb.bound(INSTRUMENT, query=late, assume=rising, **options)), abs=1e-4)


def test_a_witness_obeys_the_limit_on_an_instrument():
    found = pb.bound(DOUBTED, table(COUNTS), pb.ace("x", "y"), assume=pb.Sensitivity("z", 1.5), counts="n")
    model = found.witness("lower")
    z, first, second = model.sample(40_000).z, *(model.sample(40_000, do={"x": at}).y for at in (0, 1))
    shares = pd.crosstab([first, second], z, normalize="columns")
    assert (shares.max(axis=1) <= 1.5 * shares.min(axis=1) + 0.02).all()


def test_a_continuous_instrument_is_limited_bin_by_bin():
    rng = np.random.default_rng(0)
    z, hidden = rng.normal(size=(2, 3000))
    took = 1 * (3 * z + hidden > 0)
    data = pd.DataFrame({"z": z, "x": took, "y": 1 * (took + hidden > 0.5)})
    tight, loose = (pb.bound(DOUBTED, data, pb.ace("x", "y"), assume=pb.Sensitivity("z", at)) for at in (1.1, 1.5))
    assert loose.lower < tight.lower < 0.383 < tight.upper < loose.upper
    assert loose.upper - loose.lower < 0.9


def test_an_instrument_with_a_direct_effect_or_no_edge_is_refused():
    options = {"data": table(COUNTS), "query": pb.ace("x", "y"), "assume": pb.Sensitivity("z", 2), "counts": "n"}
    with pytest.raises(pb.Unused, match="only through the treatment"):
        pb.bound(DOUBTED + "; z -> y", **options)
    with pytest.raises(ValueError, match="add its edge"):
        pb.bound("x -> y; u -> {z x y}", **options)


@pytest.mark.parametrize("kind", ["ordinal", "continuous"])
def test_no_defiers_is_refused_beside_a_doubted_instrument_with_many_levels(kind):
    data = table(np.random.default_rng(0).integers(1000, 9000, (5, 2, 2)))
    assume = [pb.Sensitivity("z", 3), pb.Monotone("x", "z")]
    with pytest.raises(pb.Unused, match=r"Monotone.*more than 3 levels"):
        pb.bound(DOUBTED, data, pb.ace("x", "y"), assume=assume, counts="n", kinds={"z": kind})
