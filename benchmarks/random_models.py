"""Bound the effect in random causal models, and check each answer against the model's own effect.

    python benchmarks/random_models.py [--models 200] [--rows 5000] [--first 0] [--each]

A model has 3 to 8 measured variables of mixed types, and 1 to 4 hidden causes. Its effect comes from simulating both
interventions on 400,000 units. The outcome lies in [0, 1], and every bounded variable's range is declared.
"""

import argparse
import collections
import itertools
import time
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import expit

import pyrobound as pb

KINDS = ("binary", "binary", "categorical", "ordinal", "count", "continuous", "continuous")
TRUTH_UNITS = 400_000
MOST_COUNT = 40
# An end that misses the truth is refitted on fresh samples, whose spread is its sampling error.
# A few refits give only a rough spread, so a large miss gets many.
FEW_REFITS, MANY_REFITS = 12, 60
LARGE_ERRORS, ALLOWED_ERRORS = 2.5, 3.5


class RandomModel:
    """Each variable is a random nonlinear function of its parents, its hidden causes and its own noise."""

    def __init__(self, seed):
        rng = np.random.default_rng(seed)
        self.seed, self.names = seed, [f"v{place}" for place in range(rng.integers(3, 9))]
        count = len(self.names)
        treatment = rng.integers(count - 1)
        outcome = count - 1 if rng.random() < 0.8 else rng.integers(treatment + 1, count)
        self.treatment, self.outcome = self.names[treatment], self.names[outcome]
        self.kinds = {name: rng.choice(KINDS) for name in self.names}
        self.kinds[self.treatment] = rng.choice(["binary"] * 4 + ["categorical", "ordinal", "continuous"])
        self.kinds[self.outcome] = rng.choice(["binary", "continuous"])
        arrows = np.triu(rng.random((count, count)) < 0.4, 1)
        path = [treatment, *(place for place in range(treatment + 1, outcome) if rng.random() < 0.4), outcome]
        arrows[path[:-1], path[1:]] = True
        self.parents = {
            name: [self.names[k] for k in np.flatnonzero(arrows[:, j])] for j, name in enumerate(self.names)
        }
        self.hidden = [f"u{place}" for place in range(rng.integers(1, 5))]
        for place, cause in enumerate(self.hidden):
            children = rng.choice(count, rng.integers(2, 4), replace=False)
            if place == 0 and rng.random() < 0.6:
                children = [treatment, rng.choice(path[1:])]
            for child in children:
                self.parents[self.names[child]].append(cause)
        self.doses = {"continuous": (0.65, 0.35), "categorical": ("b", "a"), "ordinal": (2, 1)}.get(
            self.kinds[self.treatment], (1, 0)
        )

    @property
    def graph(self):
        return "; ".join(
            [*self.names, *(f"{tail} -> {head}" for head, tails in self.parents.items() for tail in tails)]
        )

    @property
    def ranges(self):
        limits = {"continuous": (0, 1), "count": (0, MOST_COUNT), "ordinal": (0, 3)}
        return [pb.Range(name, *limits[kind]) for name, kind in self.kinds.items() if kind in limits]

    def sample(self, n, seed, dose=None):
        rng, shape = np.random.default_rng([self.seed, seed]), np.random.default_rng([self.seed, 2**31])
        signals = {cause: rng.normal(size=n) for cause in self.hidden}
        frame = {}
        for name in self.names:
            inputs = np.stack([signals[parent] for parent in self.parents[name]] or [np.zeros(n)], axis=1)
            size = inputs.shape[1]
            slopes = shape.choice([-1, 1], size) * shape.uniform(0.6, 1.8, size)
            bends = np.tanh(inputs @ shape.normal(size=(size, 3)) + shape.normal(size=3)) @ shape.normal(size=3)
            score = (inputs @ slopes + 0.6 * bends) / np.sqrt(size) + 0.7 * rng.logistic(size=n)
            values = {
                "binary": (score > 0) * 1,
                "categorical": np.array(["b", "a", "c"])[np.digitize(score, [-0.7, 0.7])],
                "ordinal": np.digitize(score, [-1.2, 0, 1.2]),
                "count": np.minimum(np.exp(1.5 + 0.45 * score), MOST_COUNT).astype(int),
                "continuous": expit(0.7 * score),
            }[self.kinds[name]]
            frame[name] = values = np.full(n, dose) if name == self.treatment and dose is not None else values
            signals[name] = self._signal(name, values)
        return pd.DataFrame(frame)

    def _signal(self, name, values):
        if self.kinds[name] == "categorical":
            return (values == "b") - 1.0 * (values == "c")
        if self.kinds[name] == "count":
            return 1.4 * (np.log1p(values) - 1.6)
        centre, spread = {"binary": (0.5, 0.5), "ordinal": (1.5, 1.1), "continuous": (0.5, 0.25)}[self.kinds[name]]
        return (values - centre) / spread

    def effect(self):
        treated, control = (self.sample(TRUTH_UNITS, 0, dose)[self.outcome].mean() for dose in self.doses)
        return treated - control

    def bound(self, rows, seed=1):
        data, query = self.sample(rows, seed), pb.ace(self.treatment, self.outcome, *self.doses)
        return pb.bound(self.graph, data, query, assume=self.ranges, progress=False)


@dataclass(frozen=True)
class Trial:
    result: pb.Bounds
    seconds: float
    miss: float  # how far the truth lies outside the bounds
    errors: float  # the same, in standard errors of that end


def trial(model, rows):
    start = time.perf_counter()
    result = model.bound(rows)
    seconds, truth = time.perf_counter() - start, model.effect()
    miss, errors = max(result.lower - truth, truth - result.upper, 0), 0.0
    if miss:
        end = "lower" if truth < result.lower else "upper"
        refits = (getattr(model.bound(rows, seed), end) for seed in itertools.count(2))
        found = list(itertools.islice(refits, FEW_REFITS))
        if miss > LARGE_ERRORS * np.std(found, ddof=1):
            found += itertools.islice(refits, MANY_REFITS - FEW_REFITS)
        errors = miss / np.std(found, ddof=1)
    return Trial(result, seconds, miss, errors)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", type=int, default=200)
    parser.add_argument("--rows", type=int, default=5000)
    parser.add_argument("--first", type=int, default=0, help="the seed of the first model")
    parser.add_argument("--each", action="store_true", help="print a line for each model")
    options = parser.parse_args()
    trials = []
    for seed in range(options.first, options.first + options.models):
        trials.append(last := trial(RandomModel(seed), options.rows))
        if options.each:
            print(
                f"{seed:4} {last.result!r:80} {last.seconds:5.2f} s  miss {last.miss:.4f} ({last.errors:.1f} errors)",
                flush=True,
            )

    widths = np.array([each.result.upper - each.result.lower for each in trials])
    points, seconds = np.array([each.result.identified for each in trials]), [each.seconds for each in trials]
    missed, failed = np.array([each.miss > 0 for each in trials]), sum(each.errors > ALLOWED_ERRORS for each in trials)
    print(f"{len(trials)} models, {options.rows} rows each; {points.sum()} are identified")
    print(f"truth inside, up to {ALLOWED_ERRORS} standard errors: {len(trials) - failed}")
    print(f"truth strictly inside, of those not identified: {(~missed & ~points).sum()} of {(~points).sum()}")
    print(f"worst miss: {max(each.miss for each in trials):.4f}, and {max(each.errors for each in trials):.1f} errors")
    print(f"median width: {np.median(widths):.3f}; of those not identified: {np.median(widths[~points]):.3f}")
    print("status:", dict(collections.Counter(each.result.status for each in trials).most_common()))
    print(f"seconds: median {np.median(seconds):.2f}, slowest {max(seconds):.2f}, total {sum(seconds):.0f}")
    return int(failed > 0)


if __name__ == "__main__":
    raise SystemExit(main())
