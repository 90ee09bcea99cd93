"""Ask random questions of random populations, under true assumptions and with damaged records.

    python benchmarks/questions.py [--problems 1000] [--first 0] [--each]

A population is every combination of some independent hidden causes, so its table and the query's value are exact.
"""

import argparse
import collections
import itertools
import operator
import pickle
import time

import numpy as np
import pandas as pd

import pyrobound as pb
from pyrobound.query import Combined, Mean, evaluate

POPULATION = 10**13
X, Y, M, Z = map(pb.Var, "xymz")
QUERIES = {
    "ace": pb.ace("x", "y", 1, 0),
    "mean": pb.E(Y.do(x=1)),
    "att": pb.att("x", "y", 1, 0),
    "late": pb.late("x", "y", 1, 0, instrument="z"),
    "given z": pb.ace("x", "y", 1, 0, given=Z == 1),
    "given m": pb.ace("x", "y", 1, 0, given=M == 1),
    "cde": pb.cde("x", "y", 1, 0, at={"m": 1}),
    "nde": pb.nde("x", "y", 1, 0, mediator="m"),
    "nie": pb.nie("x", "y", 1, 0, mediator="m"),
    "benefit": pb.P(Y.do(x=1) > Y.do(x=0)),
    "tail": pb.P(Y.do(x=0) > 0.5, given=X == 1),
    "ratio": pb.E(Y.do(x=1)) / pb.E(Y.do(x=0)),
    "difference": pb.ace("x", "y", 1, 0, given=Z == 1) - pb.ace("x", "y", 1, 0, given=Z == 0),
    "shift": pb.E(Y.do(x=1 - X > 0)),
}
DAMAGES = ["none", "none", "none", "trial", "missing", "selected", "flagged", "mismeasured"]


class Population:
    """z and m are binary, x has two or three levels, and y is binary or has many values. Some edges are monotone."""

    def __init__(self, seed):
        self.rng = rng = np.random.default_rng(seed)
        self.levels = {"z": 2, "x": rng.choice([2, 2, 3]), "m": 2, "y": rng.choice([2, 2, 40])}
        optional = {"z": "", "x": "", "m": "z", "y": "zx"}
        self.parents = {
            name: [*needed, *(each for each in optional[name] if rng.random() < (0.6 if each == "x" else 0.2))]
            for name, needed in {"z": "", "x": "z", "m": "x", "y": "m"}.items()
        }
        groups = ["xy", "xy", "xm", "my", "xmy", "zx"]
        self.causes = {f"u{place}": rng.choice(groups) for place in range(rng.integers(3))}
        sizes = {**dict.fromkeys(self.causes, 3), **{f"own {name}": 6 for name in self.levels}}
        self.hidden = dict(zip(sizes, np.indices(tuple(sizes.values())).reshape(len(sizes), -1), strict=True))
        self.weight = np.prod([rng.dirichlet([5] * sizes[name])[at] for name, at in self.hidden.items()], axis=0)
        self.tables, self.monotone = {}, []
        for name, parents in self.parents.items():
            shape = [*(self.levels[each] for each in parents), *(sizes[each] for each in self._hidden_of(name))]
            table = rng.integers(self.levels[name], size=shape)
            table[..., :3] = 0, 1, self.levels[name] - 1
            if parents and rng.random() < 0.5:
                axis = rng.integers(len(parents))
                table = np.sort(table, axis=axis)
                self.monotone.append(pb.Monotone(name, parents[axis]))
            self.tables[name] = table

    def _hidden_of(self, name):
        return [*(cause for cause, children in self.causes.items() if name in children), f"own {name}"]

    @property
    def graph(self):
        edges = [f"{parent} -> {name}" for name, parents in self.parents.items() for parent in parents]
        return "; ".join(edges + [f"{cause} -> {name}" for cause in self.causes for name in self.causes[cause]])

    def values(self, name, **do):
        if name in do:
            return np.broadcast_to(do[name], self.weight.shape).astype(int)
        inputs = [self.values(parent, **do) for parent in self.parents[name]]
        found = self.tables[name][(*inputs, *(self.hidden[each] for each in self._hidden_of(name)))]
        return found / (self.levels["y"] - 1) if name == "y" else found

    def truth(self, query):
        if isinstance(query, Combined):
            combine = {"-": operator.sub, "/": operator.truediv}[query.symbol]
            return combine(self.truth(query.left), self.truth(query.right))
        assert isinstance(query, Mean)

        def outcome(each):
            return self.values(each.name, **{name: evaluate(level, outcome) for name, level in each.settings})

        weight = self.weight * (1 if query.given is None else evaluate(query.given, outcome))
        return weight @ evaluate(query.expression, outcome) / weight.sum() if weight.any() else np.nan

    def frame(self, weight=None, **do):
        counts = np.rint(POPULATION * (self.weight if weight is None else weight))
        return pd.DataFrame({name: self.values(name, **do) for name in self.levels}).assign(n=counts.astype(int))

    def records(self, damage):
        """The graph, the studies, and what is known of the damage."""
        rng, frame, graph = self.rng, self.frame(), self.graph
        struck, name = rng.random(len(frame)) < 0.25 * frame.y + 0.05, rng.choice(list(self.levels))
        share, claims, more = self.weight @ struck, [], []
        if damage == "trial":
            arms = pd.concat([self.frame(x=dose) for dose in (0, 1)])
            more = [pb.Study(arms[["x", "y", "n", *["m", "z"][: rng.integers(3)]]], counts="n", randomized="x")]
        elif damage == "missing":
            frame[name] = frame[name].mask(struck)
        elif damage == "selected":
            frame, claims = frame[~struck], [pb.Selected(share=1 - share)]
        elif damage == "flagged":
            kept = self.weight * np.where(frame[name] > 0, 0.9, 0.6)
            graph, frame = f"{graph}; {name} -> s", self.frame(kept)
            claims = [pb.Selected("s", share=(kept.sum() - 0.02, kept.sum() + 0.02))]
        elif damage == "mismeasured":
            frame[name] = frame[name].mask(struck, (frame[name] < 0.5) * 1)
            claims = [pb.Mismeasured(name, share)]
        return graph, [pb.Study(frame, counts="n"), *more], claims


def bound_with_usable(*arguments, assume, **options):
    """The bounds, and how many assumptions were left out as `pb.Unused` asked."""
    try:
        return pb.bound(*arguments, assume=assume, **options), 0
    except pb.Unused as error:
        rest = [each for each in assume if not str(error).startswith(repr(each))]
        if len(rest) == len(assume):
            raise
        result, left_out = bound_with_usable(*arguments, assume=rest, **options)
        return result, left_out + 1


def check(seed):
    """The problem's name, its result, what is wrong with it, and whether a witness misses the data."""
    people = Population(seed)
    name, damage = people.rng.choice(list(QUERIES)), people.rng.choice(DAMAGES)
    query, (graph, studies, known) = QUERIES[name], people.records(damage)
    if np.isnan(truth := people.truth(query)):
        return f"{name}, {damage}", None, [], False
    harmed = pb.P(Y.do(x=1) < Y.do(x=0))
    true = [*people.monotone, *[harmed <= people.truth(harmed) + 0.02] * (people.rng.random() < 0.25)]
    kinds = {"y": "continuous"} if people.levels["y"] > 2 else {}
    results = [
        bound_with_usable(graph, data, query, assume=[*known, *claims], kinds=kinds, progress=False)[0]
        for data, claims in ((studies[:1], []), (studies, true))
    ]
    faults = [fault for each in results for fault in pickle.loads(pickle.dumps(each)).verify().faults]
    # A continuous outcome can be left with few levels, and a witness then has no more.
    misfits = [fault for fault in faults if "misses the data" in fault and kinds]
    faults, rough = [fault for fault in faults if fault not in misfits], bool(misfits)
    other, left_out = bound_with_usable(
        graph, studies, query, assume=[*known, *true], kinds=kinds, engine="adversarial", progress=False
    )
    if other.status == "sharp" and not left_out and not results[-1].outer.holds(other.outer, 1e-3):
        faults.append(f"{other} is wrongly called sharp")
    for result in (*results, other):
        slack = 1e-4 if result.proven else 1e-3  # an estimate averages over quantiles
        faults += [f"{truth:.4f} is outside {result}"] * (not result.lower - slack <= truth <= result.upper + slack)
    for wide, narrow in itertools.pairwise(results):
        faults += [f"{narrow} is wider than {wide}"] * (
            narrow.lower < wide.lower - 1e-3 or narrow.upper > wide.upper + 1e-3
        )
    return f"{name}, {damage}", results[-1], faults, rough


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--problems", type=int, default=1000)
    parser.add_argument("--first", type=int, default=0, help="the seed of the first problem")
    parser.add_argument("--each", action="store_true", help="print a line for each problem")
    options = parser.parse_args()
    tally, seconds = collections.Counter(), []
    for seed in range(options.first, options.first + options.problems):
        start = time.perf_counter()
        name, result, faults, rough = check(seed)
        seconds.append(time.perf_counter() - start)
        tally[f"status {result.status}" if result else "the query has no value"] += 1
        tally["with a fault"] += bool(faults)
        tally["with a witness that is only roughly like the data"] += rough
        if options.each or faults:
            print(seed, name, result, f"{seconds[-1]:.2f} s", *faults, flush=True)
    for fact, count in sorted(tally.items()):
        print(f"{count:4} of {options.problems}: {fact}")
    print(f"seconds for three bounds and their checks: median {np.median(seconds):.2f}, slowest {max(seconds):.1f}")


if __name__ == "__main__":
    main()
