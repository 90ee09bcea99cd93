"""How often the 95% interval under PartialR2 holds a true effect that is at an end of the bounds.

Each design gives its data, query, assumptions, true value and options. Its hidden cause has just the shares that are
assumed, and lines up with the bias so that the bound is attained.
"""

import argparse
import functools

import numpy as np
import pandas as pd
from scipy.special import expit

import pyrobound as pb

GRAPH = "{a b} -> {x y}; x -> y; x <-> y"
X, Y, EFFECT = pb.Var("x"), pb.Var("y"), pb.ace("x", "y", 1, 0)
LINE = pb.Linear("y")


def linear_shares(pull, push):
    """For x = pull u + noise and y = push u + noise, with standard normal u and noises."""
    treatment = pull**2 / (1 + pull**2)
    left = push**2 * (1 - treatment)
    return treatment, left / (left + 1)


def linear(rng, rows=300):
    a, b, u = rng.normal(size=(3, rows))
    x = a + 0.4 * u + rng.normal(size=rows)
    y = x + a - b + 0.6 * u + rng.laplace(size=rows) / np.sqrt(2) * (0.5 + 0.5 * b**2) / np.sqrt(1.5)
    data = pd.DataFrame({"a": a, "b": b, "x": x, "y": y})
    return GRAPH, data, EFFECT, [LINE, pb.PartialR2("x", *linear_shares(0.4, 0.6))], 1, {}


def fixed_effects_and_clusters(rng, clusters=30, periods=6):
    unit = np.repeat(np.arange(clusters), periods)
    trend = np.tile(np.arange(periods) - (periods - 1) / 2, clusters)

    def noise():
        return (rng.normal(size=len(unit)) + rng.normal(size=clusters)[unit] * trend / trend.std()) / np.sqrt(2)

    level, u = rng.normal(size=clusters)[unit], noise()
    x = level + 0.4 * u + noise()
    data = pd.DataFrame({"a": pd.Categorical(unit), "b": rng.normal(size=len(unit)), "x": x})
    data["y"] = x + 2 * level - 0.6 * u + noise()
    return GRAPH, data, EFFECT, [LINE, pb.PartialR2("x", *linear_shares(0.4, 0.6))], 1, {"cluster": "a"}


def instrument(rng, first_stage, rows=500):
    a, b, u, v = rng.normal(size=(4, rows))
    z = a + 0.15 * u + rng.normal(size=rows)
    x = first_stage * z + b + 0.8 * v + 0.6 * rng.normal(size=rows)
    data = pd.DataFrame({"a": a, "b": b, "z": z, "x": x, "y": x + a + 0.3 * u + v})
    assume = [LINE, pb.PartialR2("z", *linear_shares(0.15, 0.3))]
    return GRAPH + "; a -> z -> x; z <-> y", data, EFFECT, assume, 1, {}


def confounded_levels(rng, rows):
    """The hidden cause moves the regression by a multiple of what it adds to the representer of the average effect."""
    a, b, u = rng.uniform(-1.5, 1.5, rows), rng.normal(size=rows), rng.choice([-1, 1], rows)
    short = expit(0.8 * np.sin(2 * a) + 0.6 * (b > 0) - 0.3)
    long = short + 0.6 * u * short * (1 - short)
    x = (rng.random(rows) < long).astype(int)

    def weight(level, propensity):
        return level / propensity - (1 - level) / (1 - propensity)

    def outcome(level):
        return level * (1 + a) + a**2 + np.abs(b) + 0.5 * (weight(level, long) - weight(level, short))

    data = pd.DataFrame({"a": a, "b": b, "x": x, "y": outcome(x) + rng.normal(size=rows)})
    return data, weight(x, long), weight(x, short)


@functools.cache
def level_shares():
    _, long, short = confounded_levels(np.random.default_rng(0), 2_000_000)
    gain = np.mean((long - short) ** 2)
    return gain / np.mean(long**2), 0.25 * gain / (0.25 * gain + 1), 1 + 0.5 * gain


def no_equation(rng, rows=1000):
    *shares, truth = level_shares()
    return GRAPH, confounded_levels(rng, rows)[0], EFFECT, [pb.PartialR2("x", *shares)], truth, {"repeats": 1}


def shifted_dose(rng, rows=1000):
    """A shift d has representers with second moments exp(d² / variance) - 1. For a small d the bound is attained."""
    a, b, u = rng.normal(size=(3, rows))
    x = np.tanh(a) + 0.4 * u + rng.normal(size=rows)
    data = pd.DataFrame({"a": a, "b": b, "x": x, "y": x + np.cos(2 * a) + b + 0.6 * u + rng.normal(size=rows)})
    limit = pb.PartialR2("x", 1 - np.expm1(0.2**2 / 1.16) / np.expm1(0.2**2), linear_shares(0.4, 0.6)[1])
    return GRAPH, data, pb.E(Y.do(x=X + 0.2) - Y), [limit], 0.2, {}


DESIGNS = {
    "Linear, uneven noise": linear,
    "Linear, fixed effects, 30 clusters": fixed_effects_and_clusters,
    "Linear, a strong instrument": functools.partial(instrument, first_stage=0.6),
    "Linear, a weak instrument": functools.partial(instrument, first_stage=0.15),
    "no equation, a binary treatment": no_equation,
    "no equation, a shifted dose": shifted_dose,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=200)
    parser.add_argument("--fitted-samples", type=int, default=80, help="For the designs with no equation.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", default="", help="Run the designs whose names hold this.")
    options = parser.parse_args()
    for name, design in DESIGNS.items():
        if options.only not in name:
            continue
        held = []
        for sample in range(options.samples if name.startswith("Linear") else options.fitted_samples):
            *asked, assume, truth, more = design(np.random.default_rng([options.seed, sample]))
            found = pb.bound(*asked, assume=assume, seed=sample, **more)
            held.append([low <= truth <= high for low, high in (found.confidence(), (found.lower, found.upper))])
        covered, inside = np.mean(held, axis=0)
        print(f"{name:40}the interval held it in {covered:.1%}, and the bounds alone in {inside:.0%}", flush=True)


if __name__ == "__main__":
    main()
