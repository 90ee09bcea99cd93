"""How often the 95% intervals of `Additive` and `estimators.series` hold an effect that an instrument identifies.

python benchmarks/curves.py [DESIGN ...] [--samples N]
"""

import argparse
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd

import pyrobound as pb
from pyrobound import estimators


def nothing(c):
    return 0.0


def rule(c):
    return 1.0 * ((c[0] < -0.3) & (c[1] > 0) | (c[2] < -1))


def product(c):
    return c[0] * c[1]


@dataclass(frozen=True)
class Design:
    """y = response(x, c) + u + noise, and x = link(strength * z + u + noise). `lean` is what c adds to z."""

    response: Callable
    doses: tuple[float, float] = (1, 0)
    rows: int = 2000
    link: Callable = np.positive
    strength: float = 1.0
    covariates: int = 0
    lean: Callable = nothing
    compliance: Callable = nothing
    instruments: int = 1
    binary: bool = False  # the instrument and the treatment
    clusters: int = 0  # which share their instrument and half of u
    given: float | None = None  # the effect is of those whose first covariate is above this

    def draw(self, rng):
        c, z = rng.normal(size=(self.covariates, self.rows)), rng.normal(size=(self.instruments, self.rows))
        u, first, second = rng.normal(size=(3, self.rows))
        group = np.arange(self.rows) % (self.clusters or self.rows)
        z, u = z[:, group] + self.lean(c), (u + rng.normal(size=self.rows)[group]) / 2**0.5
        z = 1 * (z > 0) if self.binary else z
        pull = self.strength * (1 + self.compliance(c)) * z.sum(0) / self.instruments**0.5
        x = pull + 0.3 * c[:2].sum(0) + 0.6 * u + 0.3 * first
        x = 1 * (x > self.strength / 2) if self.binary else self.link(x)
        named = {f"{letter}{at}": each for letter, block in (("c", c), ("z", z)) for at, each in enumerate(block)}
        return pd.DataFrame({**named, "g": group, "x": x, "y": self.response(x, c) + 0.7 * u + 0.3 * second})

    @property
    def truth(self):
        c = np.random.default_rng(0).normal(size=(max(self.covariates, 1), 10**6))
        c = c if self.given is None else c[:, c[0] > self.given]
        treated, control = (np.mean(self.response(np.float64(dose), c)) for dose in self.doses)
        return treated - control

    def additive(self, data):
        z, c = (" ".join(name for name in data if name[0] == letter) for letter in "zc")
        graph = f"{{{z}}} -> x -> y; x <-> y" + f"; {{{c}}} -> {{{z} x y}}" * bool(c)
        query = pb.ace("x", "y", *self.doses, given=None if self.given is None else pb.Var("c0") > self.given)
        return pb.bound(graph, data, query, assume=pb.Additive("y"), cluster="g" if self.clusters else None)

    def series(self, data):
        z, c = ([name for name in data if name[0] == letter] for letter in "zc")
        return estimators.series(data, "x", "y", z, c, cluster="g" if self.clusters else None).effect(*self.doses)


BINARY = {"binary": True, "strength": 1.5, "covariates": 6}
DESIGNS = {
    "line": Design(lambda x, c: x),
    "root": Design(lambda x, c: np.sqrt(x), (3, 0.3), link=np.exp),
    "saturation": Design(lambda x, c: 3 * x / (x + 0.3), (2, 0.3), link=np.exp),
    "kink": Design(lambda x, c: np.abs(x)),
    "kink_300_rows": Design(lambda x, c: np.abs(x), rows=300),
    "kink_strong": Design(lambda x, c: 3 * np.maximum(x, 0), rows=10_000, strength=3),
    "heavy_tail": Design(lambda x, c: np.log1p(x), (3, 0.3), link=lambda x: np.exp(2 * x)),
    "weak": Design(lambda x, c: np.tanh(2 * x), (0.5, -0.5), strength=0.25),
    "zeros": Design(lambda x, c: np.log1p(2 * x) + (x > 0) / 2, link=lambda x: np.maximum(x, 0)),
    "ten_instruments": Design(lambda x, c: np.tanh(x), instruments=10),
    "forty_clusters": Design(lambda x, c: np.tanh(x), clusters=40),
    "dose_by_covariate": Design(lambda x, c: np.tanh(x) * (1 + c[0] ** 2), covariates=2, given=1),
    "dose_and_product": Design(lambda x, c: np.tanh(x) + 2 * product(c), covariates=4, lean=product),
    "binary_and_product": Design(lambda x, c: x + product(c), lean=product, **BINARY),
    "binary_and_rule": Design(lambda x, c: x + 2 * rule(c), lean=lambda c: 1.4 * rule(c) - 0.5, **BINARY),
    "effect_by_rule": Design(lambda x, c: x * 2 * rule(c), compliance=lambda c: rule(c) - 0.4, **BINARY),
    "effect_by_product": Design(lambda x, c: x * product(c), compliance=lambda c: np.tanh(product(c)) / 2, **BINARY),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("designs", nargs="*", help=", ".join(DESIGNS))
    parser.add_argument("--samples", type=int, default=100)
    parser.add_argument("--methods", nargs="+", default=["additive", "series"], choices=["additive", "series"])
    arguments = parser.parse_args()
    for name in arguments.designs or DESIGNS:
        design, truth = DESIGNS[name], DESIGNS[name].truth
        for method in (each for each in arguments.methods if each == "additive" or design.given is None):
            rng, start = np.random.default_rng(0), time.process_time()
            ends = np.array([getattr(design, method)(design.draw(rng)).confidence() for _ in range(arguments.samples)])
            held, widths = np.sum((ends[:, 0] <= truth) & (truth <= ends[:, 1])), np.diff(ends)
            print(
                f"{name:20}{method:10}held {held} of {len(ends)}, median width {np.median(widths):.2f}, "
                f"{np.isinf(widths).sum()} unbounded, {(time.process_time() - start) / len(ends):.2f} s each",
                flush=True,
            )


if __name__ == "__main__":
    main()
