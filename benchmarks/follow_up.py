"""How often the 95% interval holds the truth, under MissingAtRandom and Censored. The truth is at an end of the bounds.

Each design draws units with all their potential outcomes, so the truth is a mean over two million of them.
`errors` is the estimate's mean distance inside that end, in its own standard deviations.
"""

import argparse
from functools import partial

import numpy as np
import pandas as pd
from scipy.special import expit, ndtri

import pyrobound as pb

POPULATION = 2_000_000
ADJUSTED = "{a b c} -> {x y}; x -> y"
treated, control = pb.Var("y").do(x=1), pb.Var("y").do(x=0)
any_reason, at_random = pb.Censored("y", "died"), pb.Censored("y", "died", at_random=True)


def survival(y, horizon=1.0):
    return 1.0 * (y > horizon)


def restricted(y):
    return np.minimum(y, 2) if isinstance(y, np.ndarray) else pb.minimum(y, 2)


def units(rng, rows, continuous):
    """Covariates, a treatment, and an index of the covariates that is no line."""
    a, b, c = rng.normal(size=(3, rows)) if continuous else 2.0 * rng.integers(2, size=(3, rows)) - 1
    x = 1 * (rng.random(rows) < expit(0.5 * a - 0.3 * b))
    return pd.DataFrame({"a": a, "b": b, "c": c, "x": x}), np.tanh(1.5 * a) + 0.5 * np.abs(b) + 0.3 * a * c - 0.4


def censor(frame, times, leaves):
    seen, leaves = (np.choose(frame.x, np.broadcast_to(each, times.shape)) for each in (times, leaves))
    return frame.assign(y=np.minimum(seen, leaves), died=seen <= leaves)


def lives(rng, rows, continuous):
    """Times of death and of leaving. Those who would live longest leave soonest, and neither hazard is proportional."""
    frame, index = units(rng, rows, continuous)
    times = rng.weibull(1.3 + 0.3 * np.tanh(frame.c)) * np.exp(0.7 * index + np.array([[0], [0.5]]))
    leaves = 2 * rng.weibull(1 + 0.4 * (frame.b > 0)) * np.exp(-0.6 * index - np.array([[0], [0.3]]))
    return frame, times, leaves


def censored(rng, rows, continuous=False):
    frame, times, leaves = lives(rng, rows, continuous)
    return censor(frame, times, leaves), times


def informative(rng, rows, continuous=False):
    """The treated who leave die at once, and the others who leave outlive the study."""
    frame, times, leaves = lives(rng, rows, continuous)
    return censor(frame, times, leaves), np.where(times <= leaves, times, leaves + np.array([[9], [1e-9]]))


def cured(rng, rows):
    """Follow-up ends at a uniform time below one, and no one dies after that."""
    frame, times = units(rng, rows, False)[0], rng.exponential(1, rows)
    times = np.tile(np.where(times < 1, times, 9), (2, 1))
    return censor(frame, times, rng.random(rows)), times


def offered(rng, rows):
    """No one is treated unoffered, and those who refuse would have died at once if treated."""
    z, complies, base = rng.integers(2, size=rows), rng.random(rows) < 0.7, rng.exponential(1, rows)
    frame, times = pd.DataFrame({"z": z, "x": z * complies}), np.array([base, 2 * base * complies])
    return censor(frame, times, rng.exponential(2, rows) / (1 + frame.x)), times


def extreme_ranks(rng, rows, gamma):
    """Ranks whose density is gamma at the top and its inverse below."""
    return np.interp(rng.random(rows), [0, 1 / (1 + gamma), 1], [0, gamma / (1 + gamma), 1])


def missing(rng, rows, continuous=False, gamma=1.0, binary=False):
    """The lost values are as high as gamma allows among the treated, and as low among the others."""
    frame, index = units(rng, rows, continuous)
    lost = rng.random(rows) < expit(index - 1 + 0.5 * frame.x)
    high = extreme_ranks(rng, rows, gamma)
    outcomes = []
    for x, ranks in enumerate((1 - high, high)):
        gone = np.where(frame.x == x, lost, rng.random(rows) < expit(index - 1 + 0.5 * x))
        noise = np.expm1(0.4 * ndtri(np.where(gone, ranks, rng.random(rows)))) / 0.4
        outcomes.append(x * (1 + index / 2) + index + noise * (1 + 0.4 * np.tanh(frame.c)))
    outcomes = 1.0 * (np.array(outcomes) > 0.5) if binary else np.array(outcomes)
    return frame.assign(y=np.where(lost, np.nan, np.where(frame.x, outcomes[1], outcomes[0]))), outcomes


def confounded(rng, rows):
    """Missing at random, and each unseen potential outcome is as extreme as a gamma of two allows."""
    frame, index = units(rng, rows, False)
    high, own = ndtri(extreme_ranks(rng, rows, 2)), rng.normal(size=rows)
    outcomes = index + np.where(frame.x, [-high, 1 + own], [own, 1 + high])
    lost = rng.random(rows) < expit(index - 1 + 0.5 * frame.x)
    return frame.assign(y=np.where(lost, np.nan, np.where(frame.x, outcomes[1], outcomes[0]))), outcomes


def clustered(rng, rows):
    """Ten units at a time share a treatment, part of their outcome, and part of their chance of being lost."""
    site = np.arange(rows) // 10
    x, level, care = rng.integers(2, size=rows)[site], *rng.normal(size=(2, rows))[:, site]
    outcomes = level + rng.normal(size=rows) + np.array([[0], [1]])
    lost = rng.random(rows) < expit(care + x - 1)
    return pd.DataFrame({"x": x, "site": site, "y": np.where(lost, np.nan, outcomes[0] + x)}), outcomes


def same(y):
    return y


mar, late = pb.MissingAtRandom, partial(survival, horizon=2.0)
# Each design: its units, graph, function of the outcome, weight of the control arm, assumptions, and the true end.
TABLES = {
    "any reason, survival": (informative, ADJUSTED, survival, -1, [any_reason], 0),
    "any reason, restricted mean": (informative, ADJUSTED, restricted, -1, [any_reason], 0),
    "at random, survival": (censored, ADJUSTED, survival, -1, [at_random], 0),
    "at random, restricted mean": (censored, ADJUSTED, restricted, -1, [at_random], 0),
    "at random, past follow-up": (cured, "x -> y", late, 0, [at_random], 1),
    "at random, instrument": (offered, "z -> x -> y; x <-> y", survival, -1, [at_random], 0),
    "missing": (missing, ADJUSTED, same, -1, [mar("y")], 1),
    "missing, gamma 2": (partial(missing, gamma=2), ADJUSTED, same, -1, [mar("y", 2)], 1),
    "missing, gamma 2, binary": (partial(missing, gamma=2, binary=True), ADJUSTED, same, -1, [mar("y", 2)], 1),
    "missing, Sensitivity": (confounded, ADJUSTED + "; x <-> y", same, -1, [mar("y"), pb.Sensitivity("x", 2)], 1),
    "missing, clusters": (clustered, "x -> y", same, -1, [mar("y")], 1),
}
FITS = {
    "fitted: at random, survival": (partial(censored, continuous=True), ADJUSTED, survival, -1, [at_random], 0),
    "fitted: at random, restricted": (partial(censored, continuous=True), ADJUSTED, restricted, 0, [at_random], 0),
    "fitted: missing": (partial(missing, continuous=True), ADJUSTED, same, -1, [mar("y")], 1),
    "fitted: missing, gamma 2": (partial(missing, continuous=True, gamma=2), ADJUSTED, same, -1, [mar("y", 2)], 1),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1000)
    parser.add_argument("--samples", type=int, default=200, help="of a design whose covariates fill a table")
    parser.add_argument("--fitted-samples", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", default="")
    options = parser.parse_args()
    print(f"{'':32}{'truth':>8}{'held':>10}{'errors':>8}{'width':>8}")
    for title, (draw, graph, function, weight, assume, end) in (TABLES | FITS).items():
        if options.only not in title:
            continue
        rng, found = np.random.default_rng(options.seed), []
        truth = function(draw(rng, POPULATION)[1]).mean(1) @ [weight, 1]
        query = pb.E(function(treated) + weight * function(control) if weight else function(treated))
        for _ in range(options.fitted_samples if title in FITS else options.samples):
            frame = draw(rng, options.rows)[0]
            result = pb.bound(graph, frame, query, assume=assume, cluster="site" if "site" in frame else None)
            found.append([(result.lower, result.upper)[end], *result.confidence()])
        ends, lower, upper = np.transpose(found)
        held, inside = ((lower <= truth) & (truth <= upper)).sum(), (ends.mean() - truth) * (1 - 2 * end) / ends.std()
        print(
            f"{title:32}{truth:8.3f}{f'{held}/{len(ends)}':>10}{inside:8.2f}{np.mean(upper - lower):8.3f}", flush=True
        )


if __name__ == "__main__":
    main()
