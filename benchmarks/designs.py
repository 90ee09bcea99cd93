"""Populations whose bounds are known without pyrobound, and samples from them."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from scipy import optimize, special, stats

import pyrobound as pb

INSTRUMENT, ACE = "z -> x -> y; x <-> y", pb.ace("x", "y")
x, y = pb.Var("x"), pb.Var("y")


@dataclass(frozen=True)
class Design:
    """Some model with these data has an effect at either end of `truth`, so both must be covered."""

    name: str
    graph: str
    draw: Callable
    truth: tuple[float, float]
    query: object = ACE
    options: dict = field(default_factory=dict)
    regular: bool = False  # each end is a smooth function of the data


def balke_pearl(joint, monotone=False):
    """The effect's ends, over all pairs of response functions, for a law by z, x and y."""
    takes = itertools.product(range(2), repeat=len(joint))
    types = [(take, give) for take in takes for give in np.ndindex(2, 2) if give[1] >= give[0] or not monotone]
    rows = [[take[z] == x and give[x] == y for take, give in types] for z, x, y in np.ndindex(joint.shape)]
    effect, shares = np.array([give[1] - give[0] for _, give in types]), joint / joint.sum((1, 2), keepdims=True)
    return tuple(sign * optimize.linprog(sign * effect, A_eq=rows, b_eq=shares.ravel()).fun for sign in (1, -1))


def tabled(name, graph, arms, truth=None, assume=(), **more):
    """`arms` holds, for each level of z, the shares of (x, y) = 00, 01, 10 and 11."""
    joint = np.reshape(arms, (-1, 2, 2)) / len(arms)
    cells = pd.DataFrame(list(np.ndindex(joint.shape)), columns=list("zxy"))

    def draw(rng, rows):
        return cells.assign(n=rng.multinomial(rows, joint.ravel()))

    return Design(name, graph, draw, truth or balke_pearl(joint), options={"counts": "n", "assume": assume}, **more)


def coin(rng, chance):
    return (rng.random(len(chance)) < chance).astype(int)


def surveyed(rng, rows):
    """Clusters of eight share a rate of the outcome and their instrument. The treated are sampled twice as often."""
    cluster = np.arange(rows) // 8
    z, rate = coin(rng, np.full(rows, 0.5))[cluster], rng.uniform(0.1, 0.7, rows)[cluster]
    share = 0.1 + 0.7 * z
    x = coin(rng, 2 * share / (1 + share))
    return pd.DataFrame({"z": z, "x": x, "y": coin(rng, rate + 0.2 * x), "g": cluster, "w": 2.0 - x})


def with_gaps(rng, rows):
    x = coin(rng, np.full(rows, 0.5))
    return pd.DataFrame({"x": x, "y": np.where(rng.random(rows) < 0.15, np.nan, coin(rng, 0.3 + 0.3 * x))})


STRONG = [[0.60, 0.30, 0.05, 0.05], [0.08, 0.07, 0.20, 0.65]]
EVEN = [0.3, 0.2, 0.2, 0.3]
SURVEYED = np.array([[0.54, 0.36, 0.04, 0.06], [0.12, 0.08, 0.32, 0.48]]).reshape(2, 2, 2)
DISCRETE = [
    tabled("effect at an end", INSTRUMENT, STRONG, regular=True),
    tabled("tie", INSTRUMENT, [[0.5, 0.3, 0.1, 0.1]] * 2 + [[0.1, 0.1, 0.3, 0.5]] * 2),
    tabled("useless instrument", INSTRUMENT, [EVEN] * 2),
    tabled(
        "point",
        "z -> {x y}; x -> y",
        [[0.48, 0.12, 0.24, 0.16], [0.20, 0.20, 0.12, 0.48]],
        (0.25, 0.25),
        regular=True,
    ),
    tabled("nearly a point, rare cells", INSTRUMENT, [[0.97, 0.03, 0, 0], [0.008, 0.002, 0.985, 0.005]]),
    # A tenth are compliers, and the instrument raises the outcome's rate by 0.03.
    tabled(
        "weak instrument, compliers",
        INSTRUMENT,
        [[0.40, 0.20, 0.10, 0.30], [0.34, 0.16, 0.13, 0.37]],
        (0.3, 0.3),
        [pb.Monotone("x", "z")],
        query=pb.late("x", "y", instrument="z"),
    ),
    Design("missing outcomes", "x -> y", with_gaps, (0.105, 0.405), regular=True),
    Design("clusters and weights", INSTRUMENT, surveyed, balke_pearl(SURVEYED), ACE, {"cluster": "g", "weights": "w"}),
]


def adjusted(rng, rows):
    a, b, c, noise = rng.normal(size=(4, rows))
    x = coin(rng, special.expit(0.6 * a - 0.4 * b))
    return pd.DataFrame({"a": a, "b": b, "c": c, "x": x, "y": x * (1 + a / 2) + np.sin(a) + b * c / 2 + noise})


def encouraged(strength, rng, rows):
    """Everyone's outcome is Beta(2 + x, 2). The instrument is given more often as c rises, and only adds takers."""
    c = rng.uniform(-1, 1, rows)
    z = coin(rng, 0.5 + 0.2 * c)
    x = coin(rng, 0.5 + strength * (z - 0.5) + 0.1 * c)
    return pd.DataFrame({"c": c, "z": z, "x": x, "y": rng.beta(2 + x, 2)})


def natural(strength):
    """Those seen at a dose are as many as can be, and the rest may be anywhere in [0, 1]."""
    seen = 0.5 + strength / 2
    return 0.1 * seen - (1 - seen), 0.1 * seen + (1 - seen)


def lipschitz(strength, slope):
    """Compliers gain 0.1. The rest move by the slope, or as far as the range lets them."""

    def room(*shape):
        return stats.beta(*shape).expect(lambda gap: min(gap, slope)) * (1 - strength) / 2

    return 0.1 * strength - room(2, 2) - room(2, 3), 0.1 * strength + room(2, 2) + room(3, 2)


def linear(strength, instruments, rng, rows):
    """`strength` gives the first stage's mean F statistic, less one, at any number of rows."""
    z, (hidden, noise) = rng.normal(size=(instruments, rows)), rng.normal(size=(2, rows))
    x = z.sum(0) * (np.sqrt(strength / rows) if strength else 1) + hidden
    columns = {f"z{place}": each for place, each in enumerate(z)}
    return pd.DataFrame({**columns, "x": x, "y": x / 2 + hidden + noise * (1 + np.abs(z[0])) / 4})


def sensitive(rng, rows):
    c = rng.normal(size=rows)
    x = coin(rng, special.expit(c / 2))
    return pd.DataFrame({"c": c, "x": x, "y": x + c + rng.normal(size=rows)})


def dosed(rng, rows):
    c, own, noise = rng.normal(size=(3, rows))
    return pd.DataFrame({"c": c, "x": c / 2 + own, "y": 2 * np.sin(c / 2 + own) + c + noise})


def curved(rng, rows):
    z, hidden, noise = rng.normal(size=(3, rows))
    x = z + hidden / 2
    return pd.DataFrame({"z": z, "x": x, "y": x + x**2 / 2 + hidden + noise / 2})


def given(draw, *settings):
    return lambda rng, rows: draw(*settings, rng, rows)


CONTROLLED, UNIT = "c -> {z x y}; " + INSTRUMENT, {"assume": [pb.Range("y", 0, 1)]}
MONOTONE, LIPSCHITZ = (
    {"assume": [*UNIT["assume"], each]} for each in (pb.Monotone("y", "x"), pb.Lipschitz("y", "x", 0.3))
)
STEP, LINEAR = pb.ace("x", "y", 1, 0), {"assume": [pb.Linear("y")]}
# With normal residuals, the marginal sensitivity model moves each unseen mean by this much at gamma = 2.
TILT = 1.5 * stats.norm.pdf(stats.norm.ppf(2 / 3))
CONTINUOUS = [
    Design("effect at an end", CONTROLLED, given(encouraged, 0.6), natural(0.6), options=UNIT, regular=True),
    Design("tie", CONTROLLED, given(encouraged, 0.0), natural(0.0), options=UNIT),
    Design("instrument, Monotone", CONTROLLED, given(encouraged, 0.6), (0.06, natural(0.6)[1]), options=MONOTONE),
    Design("instrument, Lipschitz", CONTROLLED, given(encouraged, 0.6), lipschitz(0.6, 0.3), options=LIPSCHITZ),
    Design("point", "{a b} -> x; {a b c x} -> y", adjusted, (1, 1), regular=True),
    Design("Linear", "z0 -> x -> y; x <-> y", given(linear, 0, 1), (0.5, 0.5), STEP, LINEAR, regular=True),
    Design("weak instrument", "z0 -> x -> y; x <-> y", given(linear, 2, 1), (0.5, 0.5), STEP, LINEAR),
    Design("five weak ones", "{z0 z1 z2 z3 z4} -> x -> y; x <-> y", given(linear, 3, 5), (0.5, 0.5), STEP, LINEAR),
    Design("Additive", INSTRUMENT, curved, (1.5, 1.5), STEP, {"assume": [pb.Additive("y")]}),
    Design("dose", "c -> {x y}; x -> y", dosed, (2 * np.sin(1),) * 2, STEP),
    Design(
        "Sensitivity",
        "c -> {x y}; x -> y; x <-> y",
        sensitive,
        (1 - TILT, 1 + TILT),
        options={"assume": [pb.Sensitivity("x", 2)]},
        regular=True,
    ),
]
