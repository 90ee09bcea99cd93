"""How often `confidence()` holds the worse end of the population's bounds, for quantiles and for `Sensitivity`."""

import argparse
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import optimize, special, stats

import pyrobound as pb

BOW, INSTRUMENT, DOUBTED = "x -> y; x <-> y", "z -> x -> y; x <-> y", "z -> x -> y; u -> {z x y}"
ADJUSTED, GAMMA = "c -> {x y}; " + BOW, 2.0
x, y = pb.Var("x"), pb.Var("y")
MEDIAN, LIMIT = pb.quantile(y.do(x=1), 0.5), pb.Sensitivity("x", GAMMA)
NORMAL = stats.norm.ppf((np.arange(2000) + 0.5) / 2000)
# The mean of standard exponential noise when it is tilted down and up as far as a gamma of two allows.
TILTED = (1 + np.array([1 - 2 * np.log(1.5), 1 + np.log(3)])) / 2


@dataclass(frozen=True)
class Design:
    graph: str
    draw: Callable[[np.random.Generator, int], pd.DataFrame]
    query: Any
    assume: Any
    truth: Any
    samples: int


def arms(noise):
    def draw(rng, rows):
        took = 1 * (rng.random(rows) < 0.7)
        return pd.DataFrame({"x": took, "y": took + noise(rng, rows)})

    return draw


def skewed(rng, rows):
    return rng.lognormal(size=rows)


def spending(rng, rows):
    return rng.exponential(size=rows) * (rng.random(rows) < 0.52)


def offered(rng, rows):
    z, hidden = rng.integers(2, size=rows), rng.normal(size=rows)
    took = 1 * (2 * z + hidden > 1)
    return pd.DataFrame({"z": z, "x": took, "y": took + hidden + rng.normal(size=rows)})


def adjusted(rng, rows):
    c = rng.normal(size=rows)
    took = 1 * (rng.random(rows) < special.expit(c))
    return pd.DataFrame({"c": c, "x": took, "y": took + np.abs(c) + np.exp(c / 3) * rng.normal(size=rows)})


def adjusted_median():
    def below(cut, pick, factor):
        seen, chance = stats.norm.cdf((cut - 1 - np.abs(NORMAL)) / np.exp(NORMAL / 3)), special.expit(NORMAL)
        return (chance * seen + (1 - chance) * pick(factor * seen, 1 - (1 - seen) / factor)).mean() - 0.5

    return [optimize.brentq(below, -9, 9, each) for each in ((np.minimum, GAMMA), (np.maximum, 1 / GAMMA))]


def dosed(rng, rows):
    c = rng.normal(size=rows)
    dose = 0.6 * c + rng.normal(size=rows)
    noise = np.exp(dose / 4) * rng.exponential(size=rows)
    return pd.DataFrame({"c": c, "x": dose, "y": np.abs(dose) + np.sin(2 * c) + dose * c + noise})


def plain_dose(rng, rows):
    dose = rng.normal(size=rows)
    return pd.DataFrame({"x": dose, "y": dose + rng.normal(size=rows)})


def level_chances(c):
    return special.softmax(np.outer(c, [0, 0.6, -0.6, 0.2]), axis=1)


def levelled(rng, rows):
    c = rng.normal(size=rows)
    level = (level_chances(c).cumsum(1) < rng.random((rows, 1))).sum(1)
    return pd.DataFrame({"c": c, "x": level, "y": level * c + np.sin(2 * c) + rng.exponential(size=rows)})


def tabled(graph, names, counts, query, assume, covariate=False):
    """The truth is the answer for the population's own table. `covariate` adds one that bears on nothing."""
    cells = pd.DataFrame(list(np.ndindex(np.shape(counts))), columns=list(names))
    shares = np.ravel(counts) / np.sum(counts)
    found = pb.bound(graph, cells.assign(n=np.ravel(counts) * 10**6), query, assume=assume, counts="n")

    def draw(rng, rows):
        return cells.iloc[rng.choice(len(cells), rows, p=shares)].assign(c=rng.normal(size=rows))

    graph = "c -> {" + " ".join(names) + "}; " + graph if covariate else graph
    return Design(graph, draw, query, assume, (found.lower, found.upper), 15 if covariate else 60)


def designs():
    lognormal, positive = stats.lognorm(1).ppf, pb.Range("y", 0, np.inf)
    compliers, rising = (x.do(z=1) == 1) & (x.do(z=0) == 0), pb.Monotone("x", "z")
    offers, doubt = [[[40, 20], [10, 15]], [[9, 6], [25, 50]]], pb.Sensitivity("z", 1.5)
    rest, tail = 1 - level_chances(NORMAL)[:, 1].mean(), pb.quantile(y.do(x=1), 0.995)
    return {
        "median, no assumption": Design(BOW, arms(skewed), MEDIAN, positive, 1 + lognormal([2 / 7, 5 / 7]), 60),
        "median, at an atom's edge": Design("x -> y", arms(spending), MEDIAN, (), [1 + np.log(1.04)] * 2, 60),
        "median, effect": Design("x -> y", arms(skewed), MEDIAN - pb.quantile(y.do(x=0), 0.5), (), (1, 1), 40),
        "percentile": Design("x -> y", arms(skewed), tail, (), [1 + lognormal(0.995)] * 2, 30),
        "median, Linear": Design(INSTRUMENT, offered, MEDIAN, pb.Linear("y"), (1, 1), 60),
        "median, Sensitivity": Design(BOW, arms(skewed), MEDIAN, LIMIT, 1 + lognormal([0.35 / 0.85, 0.5 / 0.85]), 60),
        "median, compliers": Design(INSTRUMENT, offered, pb.quantile(y.do(x=1), 0.5, compliers), rising, (1, 1), 3),
        "median, Sensitivity, fitted": Design(ADJUSTED, adjusted, MEDIAN, LIMIT, adjusted_median(), 5),
        "dose, fitted": Design(ADJUSTED, dosed, pb.E(y.do(x=1)), LIMIT, 1 + np.exp(0.25) * TILTED, 15),
        "dose, event": Design(BOW, plain_dose, pb.P(y.do(x=1) <= 1 + stats.norm.ppf(0.3)), LIMIT, (0.15, 0.6), 15),
        "levels, table": tabled(BOW, "xy", [[30, 10], [20, 20], [5, 15]], pb.ace("x", "y", 2, 0), LIMIT),
        "levels, fitted": Design(ADJUSTED, levelled, pb.E(y.do(x=1)), LIMIT, 1 + rest * (TILTED - 1), 15),
        "instrument, table": tabled(DOUBTED, "zxy", offers, pb.ace("x", "y"), doubt),
        "instrument, fitted": tabled(DOUBTED, "zxy", offers, pb.ace("x", "y"), doubt, covariate=True),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="parts of the designs' names")
    parser.add_argument("--rows", type=int, default=1000)
    parser.add_argument("--samples", type=int, help="in place of each design's own number")
    parser.add_argument("--seed", type=int, default=0, help="that of the first sample")
    options = parser.parse_args()
    for name, design in designs().items():
        if options.only and not any(part in name for part in options.only):
            continue
        found, start = [], time.process_time()
        for seed in range(options.seed, options.seed + (options.samples or design.samples)):
            data = design.draw(np.random.default_rng([seed, options.rows]), options.rows)
            result = pb.bound(design.graph, data, design.query, assume=design.assume, seed=seed)
            found.append([result.lower, result.upper, *result.confidence()])
        *_, low, high = np.transpose(found)
        covered = min(((low <= end) & (end <= high)).mean() for end in design.truth)
        print(
            f"{name:28} covered {covered:.3f} of {len(found)}; truth {np.round(design.truth, 3)}; median ends and "
            f"interval {np.median(found, axis=0).round(3)}; {time.process_time() - start:.0f} s",
            flush=True,
        )


if __name__ == "__main__":
    main()
