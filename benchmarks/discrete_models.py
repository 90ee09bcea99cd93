"""Bound the effect in random discrete models with both engines, on each model's exact distribution.

    python benchmarks/discrete_models.py [--models 300] [--first 0] [--each]

A model has 3 to 5 measured variables of two or three levels, and 1 to 3 hidden causes of four.
"""

import argparse
import collections
import itertools
import time

import numpy as np
import pandas as pd

import pyrobound as pb

POPULATION = 10**14
AGREEMENT = 0.01


class Network:
    """Random conditional tables on a graph. `parents` lists causes first, and names that start with u are hidden."""

    def __init__(self, rng, parents, **levels):
        self.parents = parents
        self.levels = {name: levels.get(name, 4 if name.startswith("u") else 2) for name in parents}
        self.seen = [name for name in parents if not name.startswith("u")]
        self.tables = {
            name: rng.dirichlet([0.6 if of else 5.0] * self.levels[name], [self.levels[parent] for parent in of])
            for name, of in parents.items()
        }

    @classmethod
    def random(cls, seed):
        rng = np.random.default_rng(seed)
        names = [f"v{place}" for place in range(rng.integers(3, 6))]
        names[-1], names[rng.integers(len(names) - 1)] = "y", "x"
        parents = {name: [other for other in names[:place] if rng.random() < 0.4] for place, name in enumerate(names)}
        path = ["x", *(name for name in names[names.index("x") + 1 : -1] if rng.random() < 0.6), "y"]
        hidden = {
            f"u{place}": rng.choice(names, rng.choice([2, 2, 3]), replace=False) for place in range(rng.integers(1, 4))
        }
        if rng.random() < 0.6:
            hidden["u0"] = ["x", rng.choice(path[1:])]
        for tail, head in [*itertools.pairwise(path), *((cause, child) for cause in hidden for child in hidden[cause])]:
            parents[head] = sorted({*parents[head], tail})
        return cls(rng, dict.fromkeys(hidden, ()) | parents, **{name: 3 for name in names[:-1] if rng.random() < 0.15})

    @property
    def graph(self):
        return "; ".join([*self.seen, *(f"{parent} -> {name}" for name, of in self.parents.items() for parent in of)])

    def law(self, names, **do):
        number, operands = {name: place for place, name in enumerate(self.parents)}, []
        for name, of in self.parents.items():
            held = name in do
            operands += [np.eye(self.levels[name])[do[name]] if held else self.tables[name]]
            operands += [[number[each] for each in ([name] if held else [*of, name])]]
        return np.einsum(*operands, [number[name] for name in names])

    def effect(self):
        return (self.law(["y"], x=1) - self.law(["y"], x=0)) @ np.arange(self.levels["y"])

    def frame(self, rows=None, rng=None):
        """The whole population as a frequency table, or a sample of it."""
        law = self.law(self.seen)
        counts = np.rint(POPULATION * law.ravel()) if rows is None else rng.multinomial(rows, law.ravel())
        return pd.DataFrame(np.ndindex(law.shape), columns=self.seen).assign(n=counts.astype(int))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", type=int, default=300)
    parser.add_argument("--first", type=int, default=0, help="the seed of the first model")
    parser.add_argument("--each", action="store_true", help="print a line for each model")
    options = parser.parse_args()
    tally, seconds, gaps = collections.Counter(), [], []
    for seed in range(options.first, options.first + options.models):
        model = Network.random(seed)
        arguments, truth, start = (
            (model.graph, model.frame(), pb.ace("x", "y", 1, 0)),
            model.effect(),
            time.perf_counter(),
        )
        exact = pb.bound(*arguments, counts="n", progress=False)
        seconds.append(time.perf_counter() - start)
        searched = pb.bound(*arguments, counts="n", engine="adversarial", progress=False)
        gap = max(abs(exact.lower - searched.lower), abs(exact.upper - searched.upper))
        gaps += [gap] * (exact.status == "sharp")
        tally[f"status {exact.status}"] += 1
        tally["truth inside, both engines"] += all(
            each.lower - 1e-6 <= truth <= each.upper + 1e-6 for each in (exact, searched)
        )
        tally["inner within outer, both engines"] += all(each.outer.holds(each.inner) for each in (exact, searched))
        tally["verified"] += bool(check := exact.verify())
        tally[f"sharp, and the engines agree within {AGREEMENT}"] += exact.status == "sharp" and gap <= AGREEMENT
        tally["the adversarial engine is narrower than sharp"] += exact.status == "sharp" and not searched.outer.holds(
            exact.inner, 1e-4
        )
        tally["the adversarial engine is wrongly called sharp"] += searched.status == "sharp" and gap > 1e-4
        if options.each:
            print(
                seed,
                f"{truth:.3f}",
                exact.outer,
                exact.inner,
                exact.status,
                searched.outer,
                searched.status,
                f"{seconds[-1]:.2f} s",
                *check.faults,
                *(note[:25] for note in exact.notes),
                flush=True,
            )
    for fact, count in sorted(tally.items()):
        print(f"{count:4} of {options.models}: {fact}")
    print(f"largest gap between the engines where sharp: {max(gaps):.3f}")
    print(f"seconds: median {np.median(seconds):.3f}, slowest {max(seconds):.1f}, total {sum(seconds):.0f}")


if __name__ == "__main__":
    main()
