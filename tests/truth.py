"""Answers derived without pyrobound, and data that several test files share."""

import itertools

import numpy as np
import pandas as pd
from scipy.optimize import linprog
from scipy.special import expit

from pyrobound.data.studies import Study, StudyColumns

BOW = "x -> y; x <-> y"
INSTRUMENT = "z -> x -> y; x <-> y"


def coin(rng, chance):
    return (rng.random(len(chance)) < chance).astype(int)


def table(counts, names="zxy"):
    """A frequency table from an array with one axis for each name."""
    counts = np.asarray(counts)
    return pd.DataFrame([(*cell, counts[cell]) for cell in np.ndindex(counts.shape)], columns=[*names, "n"])


def read_data(frame, names, kinds=None, **options):
    return StudyColumns.of([Study(frame, **options)], names, kinds or {}, {}).read(0)[0]


def manski(x, y, low, high):
    """The no-assumptions bounds on the effect of a 0/1 treatment."""
    seen = np.mean(np.where(x == 1, y, 0)) - np.mean(np.where(x == 0, y, 0))
    treated, control = np.mean(x == 1), np.mean(x == 0)
    return seen + (1 - treated) * low - (1 - control) * high, seen + (1 - treated) * high - (1 - control) * low


def balke_pearl(counts):
    """The programme over all pairs of response functions, for counts by z, x and y. Compares x = 1 with x = 0."""
    shares = counts / counts.sum((1, 2), keepdims=True)
    levels, doses, outcomes = shares.shape
    takes, gives = itertools.product(range(doses), repeat=levels), itertools.product(range(outcomes), repeat=doses)
    types = list(itertools.product(takes, gives))
    rows = [[take[z] == x and give[x] == y for take, give in types] for z, x, y in np.ndindex(shares.shape)]
    effect = np.array([give[1] - give[0] for _, give in types])
    return tuple(sign * linprog(sign * effect, A_eq=rows, b_eq=shares.ravel()).fun for sign in (1, -1))


def instrument_counts(rng, shape, units=100_000):
    """Expected counts by z, x and y, under a random model in which z is a valid instrument."""
    levels, doses, outcomes = shape
    takes, gives = rng.dirichlet(np.full(doses, 0.4), (5, levels)), rng.dirichlet(np.full(outcomes, 0.4), (5, doses))
    return (units * np.einsum("u,uzx,uxy->zxy", rng.dirichlet(np.ones(5)), takes, gives)).round().astype(int) + 50


def trial(rows=3000, seed=0):
    """An instrument z, a covariate c, and a linear outcome on which x has an effect of 1."""
    rng = np.random.default_rng(seed)
    hidden, c, noise = rng.normal(size=(3, rows))
    z = coin(rng, np.full(rows, 0.5))
    x = coin(rng, expit(4 * z - 2 + hidden + 0.5 * c))
    return pd.DataFrame({"c": c, "z": z, "x": x, "y": x + hidden + c + noise})


def ends(result):
    return result.lower, result.upper


def instrumented(rng, units, count, strength, size=1):
    """A slope of 1, badly confounded. `strength` is the concentration parameter of the instruments z0, z1 and so on.

    They are alike within each cluster `g` of this size.
    """
    cluster, z = np.arange(units * size) % units, rng.normal(size=(units, count))
    hidden, noise = rng.normal(size=(2, units))[:, cluster] + (size > 1) * rng.normal(size=(2, len(cluster)))
    x = z.sum(1)[cluster] * np.sqrt(strength / units / count) + hidden
    return pd.DataFrame(z[cluster]).add_prefix("z").assign(x=x, y=x + 0.9 * hidden + 0.44 * noise, g=cluster)
