"""Random mixes of design, query and assumptions, on simulated units whose potential outcomes are all known.

Each mix must hold the truth, must not widen when a true assumption is added, and must not move when the problem is
changed in a way that means nothing. All three are judged up to sampling error.
"""

import argparse
import collections
import time

import numpy as np
import pandas as pd
from scipy.special import expit

import pyrobound as pb
from pyrobound.query.expressions import evaluate_under

X, Y, C = pb.Var("x"), pb.Var("y"), pb.Var("c")
GAMMA, LEVEL, UNITS = 3.0, 0.999, 200_000
CHANGES = ("jitter", "a useless covariate", "a damaged row", "another spelling")
# Each of these may join a mix as its last assumption, or in the last case as its query. The design changes to suit it.
FURTHER = ["MonotoneSelection", "MonotoneInstrument", "Concave", "Convex", "PartialR2", "Sensitivity"]
FURTHER += ["MissingAtRandom", "Censored", "ParallelTrends", "quantile"]


class Mix:
    """A binary hidden cause moves the odds of each step of the treatment by a factor of `GAMMA`."""

    def __init__(self, seed, further=""):
        rng = np.random.default_rng(seed)
        self.seed, self.rows = seed, int(rng.choice([2000, 6000]))
        self.steps = int(rng.choice([1, 1, 2, 0]))  # of the treatment; with none it is continuous
        self.offers = int(rng.choice([1, 2, 2, 3, 0]))  # likewise, and one level is no instrument
        self.binary, self.smooth, self.gaps = rng.random(3) < [0.4, 0.6, 0.25]
        self.further = further
        self.binary &= further not in ("Concave", "Convex", "Censored", "quantile")
        self.gaps = (self.gaps and further != "Censored") or further == "MissingAtRandom"
        self.steps = 1 if further == "ParallelTrends" else self.steps
        self.steps = 2 * (seed % 2) if further in ("Concave", "Convex", "Sensitivity") else self.steps
        self.offers += further == "MonotoneInstrument" and self.offers == 1
        self.pull, self.slope, self.bend = rng.uniform([1.5, 0.3, -1], [3.5, 1.2, 1])
        self.doses = (1, 0) if self.steps else (0.8, 0.3)
        treated, control = (Y.do(x=dose) for dose in self.doses)
        asked = {
            "effect": lambda a, b: pb.E(a - b),
            "subgroup": lambda a, b: pb.E(a - b, given=C > 0),
            "threshold": lambda a, b: pb.P(a > 0.5) - pb.P(b > 0.5),
            "helped": lambda a, b: pb.P(a > b),
            "ratio": lambda a, b: pb.E(a) / pb.E(b),
        }
        if self.steps:
            asked["treated"] = lambda a, b: pb.E(a - b, given=X == 1)
            asked["rule"] = lambda a, b: pb.E(Y.do(x=C > 0) - b)
        self.asked = str(rng.choice(list(asked)))
        if further == "quantile":
            self.asked, asked["median"] = "median", lambda a, b: pb.quantile(a, 0.5) - pb.quantile(b, 0.5)
        self.query, self.respelt = asked[self.asked](treated, control), asked[self.asked](treated + 0, 1 * control)
        true = [pb.Monotone("y", "x"), pb.E(control) <= self.value(pb.E(control)) + 0.05]
        true += [pb.Lipschitz("y", "x", self.slope / 4)] * (not self.binary)
        true += [pb.Monotone("x", "z")] * (self.offers != 1) + [pb.Sensitivity("x", GAMMA)] * (self.steps == 1)
        self.assumed = [true[place] for place in rng.permutation(len(true))[: rng.integers(1, 4)]]
        last = {
            "MonotoneSelection": pb.MonotoneSelection("y", "x"),
            "MonotoneInstrument": pb.MonotoneInstrument("y", "z"),
            "Concave": pb.Concave("y", "x"),
            "Convex": pb.Convex("y", "x"),
            "PartialR2": pb.PartialR2("x", 0.2, 0.8),
            "Sensitivity": pb.Sensitivity("x", GAMMA),
            "MissingAtRandom": pb.MissingAtRandom("y", 1 + seed % 2),
            "Censored": pb.Censored("y", "seen", at_random=True),
            "ParallelTrends": pb.ParallelTrends("y", "x", "before", slack=0.02),
        }.get(further)
        self.assumed = [*self.assumed[1:], last] if last else self.assumed

    def __str__(self):
        design = f"{self.rows} rows, steps {self.steps}, offers {self.offers}, smooth {self.smooth}, gaps {self.gaps}"
        return f"{self.seed}: {self.asked} of {'binary' if self.binary else 'continuous'} y; {design}; {self.assumed}"

    def world(self, units, seed, held):
        c, noise, own = np.random.default_rng([self.seed, seed]).normal(size=(3, units))
        hidden, for_z, for_x, for_y = np.random.default_rng([self.seed, seed, 1]).random((4, units))
        c = c if self.smooth else np.sign(c)
        index, u = 0.6 * c + self.bend * np.cos(2 * c), (hidden < 0.5) - 0.5
        z = expit(np.log(for_z / (1 - for_z)) + index / 2)
        z = np.floor(z * self.offers) / max(self.offers - 1, 1) if self.offers else z
        lean = self.pull * (z - 0.5) * (self.offers != 1) + index + np.log(GAMMA) * u - np.log(for_x / (1 - for_x))
        x = np.digitize(lean, np.linspace(-1, 1, self.steps + 2)[1:-1] * 2) if self.steps else expit(lean / 2)
        x = held.get("x", x) + 0 * c
        mean = index + 1.5 * u + self.slope * x - 0.5
        y = 1.0 * (for_y < expit(mean)) if self.binary else expit(mean + noise * (0.6 + 0.2 * np.tanh(own)))
        untreated = expit(mean - self.slope * x + noise * (0.6 + 0.2 * np.tanh(own)))
        if self.further == "Concave":
            y = 1 - (1 - untreated) * np.exp(-self.slope * x / 4)
        if self.further == "Convex":
            y = untreated * np.exp(self.slope * (x - 2) / 4)
        before = 1.0 * (for_y < expit(mean - self.slope * x)) if self.binary else untreated
        return {"c": c, "z": z, "x": x, "y": y, "before": before + 0.1 * own}

    def value(self, query):
        if repr(query).startswith("Q"):
            return np.subtract(*(np.median(self.world(UNITS, 0, {"x": dose})["y"]) for dose in self.doses))
        return query.value(lambda part: np.mean(evaluate_under(part, lambda held: self.world(UNITS, 0, held))))

    def bound(self, assumed, change=""):
        rng, data = np.random.default_rng([self.seed, 2]), pd.DataFrame(self.world(self.rows, 1, {}))
        data["y"] = data.y.mask(self.gaps & (rng.random(self.rows) < 0.06 * data.x.clip(0, 1)))
        data["v"], causes = rng.normal(size=self.rows), "{c v}" if change == "a useless covariate" else "c"
        if change == "jitter":
            data["c"] += 1e-3 * rng.normal(size=self.rows)
        if change == "a damaged row":
            data.loc[0, str(rng.choice(["c", "x", "y", "z"]))] = np.nan
        graph = f"{causes} -> {{x y}}; x -> y; x <-> y" + f"; {causes} -> z -> x" * (self.offers != 1)
        assume = [*[pb.Range("y", 0, 1)] * (not self.binary), *assumed]
        graph += f"; {causes} -> before; x <-> before; before <-> y" * (self.further == "ParallelTrends")
        if self.further == "Censored":
            limit = np.random.default_rng([self.seed, 3]).uniform(0.2, 3, self.rows)
            data = data.assign(seen=~(data.y > limit), y=np.minimum(data.y, limit))
            assume.append(pb.Censored("y", "seen"))
        query = self.respelt if change == "another spelling" else self.query
        return pb.bound(graph, data, query, assume=assume, seed=self.seed)


def check(seed, changes=CHANGES, further=""):
    """The mix, and what is wrong with it. Two answers agree if each one's ends lie within the other's margins."""
    mix, faults = Mix(seed, further), []
    found, fewer = mix.bound(mix.assumed), mix.bound(mix.assumed[:-1])
    wide, truth = found.confidence(LEVEL), mix.value(mix.query)
    if not wide.lower <= truth <= wide.upper:
        faults.append(f"the truth {truth:.3f} is outside {wide}")
    if not fewer.confidence(LEVEL).holds(pb.Interval(found.lower, found.upper), 1e-6):
        faults.append(f"the last assumption widens {fewer} to {found}")
    for change in changes:
        other = mix.bound(mix.assumed, change)
        pairs = ((found, other), (other, found))
        if not all(one.confidence(LEVEL).holds(pb.Interval(two.lower, two.upper), 0.005) for one, two in pairs):
            faults.append(f"{change} moves {found} to {other}")
    return mix, faults


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mixes", type=int, default=200)
    parser.add_argument("--first", type=int, default=1000)
    parser.add_argument("--further", action="store_true", help=f"add in turn: {', '.join(FURTHER)}")
    options, count, start = parser.parse_args(), collections.Counter(), time.perf_counter()
    for seed in range(options.first, options.first + options.mixes):
        further = FURTHER[seed // 2 % len(FURTHER)] * options.further
        try:
            mix, faults = check(seed, further=further)
        except ValueError as error:
            mix, faults = Mix(seed, further), [f"{type(error).__name__}: {error}"]
        count.update(["mixes", *(" ".join(fault.split()[:3]) for fault in faults)])
        if faults:
            print(mix, *faults, sep="\n    ", flush=True)
    print(dict(count), f"in {time.perf_counter() - start:.0f} s")


if __name__ == "__main__":
    main()
