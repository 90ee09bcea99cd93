"""Data that are easy to get wrong. The true effect of x on y is 1 unless a case says otherwise."""

import itertools

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from truth import coin

import pyrobound as pb

ACE = pb.ace("x", "y", 1, 0)
ADJUSTED, INSTRUMENTED = "c -> {x y}; z -> x -> y", "c -> {x y}; z -> x -> y; x <-> y"
WAYS = {
    "adjusted": (ADJUSTED, ()),
    "instrument": (INSTRUMENTED, ()),
    "Linear": (INSTRUMENTED, pb.Linear("y")),
    "Sensitivity": (INSTRUMENTED, pb.Sensitivity("x", 2)),
}


def made(rows=1200, taking=lambda z, c: expit(2 * z - 1 + c), noise=lambda rng, c: c + rng.normal(size=len(c))):
    rng = np.random.default_rng(0)
    c, z = rng.normal(size=rows), rng.integers(2, size=rows)
    x = coin(rng, 1.0 * taking(z, c))
    return pd.DataFrame({"c": c, "z": z, "x": x, "y": x + noise(rng, c)})


def mostly_zero():
    data = made()
    return data.assign(y=np.where(np.random.default_rng(1).random(len(data)) < 0.05, 20 * data.x + data.c**2, 0))


def many_labels():
    data, label = made(3000), np.random.default_rng(1).integers(1000, size=3000)
    return data.assign(c=pd.Categorical(label), y=data.y - data.c + np.sin(label))


CASES = {
    "taken by 1%": lambda: made(taking=lambda z, c: 0.005 + 0.01 * z),
    "30 rows": lambda: made(30),
    "heavy tails": lambda: made(noise=lambda rng, c: c + rng.standard_t(2, len(c))),
    "a huge outcome": lambda: made(noise=lambda rng, c: c + 1e9 * (np.arange(len(c)) == 7)),
    "a huge covariate": lambda: made().pipe(lambda at: at.assign(c=at.c.mask(at.index == 7, 1e9))),
    "a constant covariate": lambda: made(taking=lambda z, c: 0.3 + 0.4 * z).assign(c=3.0),
    "a constant instrument": lambda: made().assign(z=1),
    "the instrument twice": lambda: made(taking=lambda z, c: 0.3 + 0.4 * z).pipe(lambda at: at.assign(c=at.z)),
    "mostly zero": mostly_zero,
    "no noise": lambda: made(noise=lambda rng, c: c),
    "everyone complies": lambda: made(taking=lambda z, c: z),
    "no overlap": lambda: made(taking=lambda z, c: c > 0),
    "1,000 labels": many_labels,
    "a useless instrument": lambda: made(taking=lambda z, c: expit(c)),
}


UNIDENTIFIED = {("a constant instrument", "Linear"), ("the instrument twice", "Linear")}
SLOW = {("1,000 labels", "Sensitivity"), ("1,000 labels", "adjusted")}


@pytest.mark.parametrize(("case", "way"), [pair for pair in itertools.product(CASES, WAYS) if pair not in SLOW])
def test_the_confidence_interval_holds_the_truth(case, way):
    graph, assume = WAYS[way]
    if (case, way) in UNIDENTIFIED:
        with pytest.raises(pb.Unused, match="instruments do not predict"):
            pb.bound(graph, CASES[case](), ACE, assume=assume)
        return
    result = pb.bound(graph, CASES[case](), ACE, assume=assume)
    lower, upper = result.confidence(0.999)
    assert lower <= result.lower <= result.upper <= upper
    assert lower - 1e-6 <= 1 <= upper + 1e-6


@pytest.mark.parametrize("assume", [[], [pb.Additive("y")], [pb.Lipschitz("y", "c", 1)]])
def test_a_dose_outside_the_data_is_not_extrapolated_to(assume):
    data = made(noise=lambda rng, c: np.sin(c) + rng.normal(size=len(c)) / 4)
    query = pb.ace("c", "y", 11, 0)
    with pytest.raises(ValueError, match="11 cannot occur"):
        pb.bound("c -> y", data, query, assume=assume)
    lower, upper = pb.bound("c -> y", data, query, assume=[*assume, pb.Range("c", -20, 20)]).confidence()
    assert lower < np.sin(11) < 0.8 < upper


def test_one_row_to_an_arm_gives_a_wide_interval():
    result = pb.bound("x -> y", pd.DataFrame({"x": [0, 1], "y": [0.3, 2.0]}), ACE, assume=pb.Range("y", -5, 5))
    assert result.confidence().holds(pb.Interval(-1, 4))
