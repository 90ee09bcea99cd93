"""The problems of Padh, Zeitler, Watson, Kusner, Silva and Kilbertus (2023) with two treatments, under `Polynomial`.

The equations are those of https://github.com/kirtanp/SCP_bounds. It prints a table, and fails if a truth is outside.
"""

from __future__ import annotations

import argparse
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd

import pyrobound as pb

ROWS, TRUTH_UNITS = 10_000, 2_000_000
INSTRUMENTS = "{z1 z2 c} -> {x1 x2}; {x1 x2 c} -> y"
LEAKY = "u -> {x1 x2 y}; {x1 x2 c} -> {m1 m2}; {m1 m2 c} -> y"


@dataclass(frozen=True)
class Design:
    """Each noise and hidden cause is a pair of standard normals. The outcome reads its pair, and the causes' sum."""

    degree: int
    pull: float  # of the instruments on the treatments, or of the treatments on the mediators
    confounding: float
    outcome: Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]
    mediated: bool = False

    def draw(self, rng: np.random.Generator, rows: int, dose: tuple[float, float] | None = None) -> pd.DataFrame:
        first, cause, noise, more = rng.normal(size=(4, 2, rows))
        x = first + noise if self.mediated else self.pull * first + self.confounding * cause + noise
        x = x if dose is None else np.outer(dose, np.ones(rows))
        if self.mediated:
            m = self.pull * x + self.confounding * cause - more
            columns, y = {"m1": m[0], "m2": m[1]}, self.outcome(*m, (cause + first).sum(0))
        else:
            columns, y = {"z1": first[0], "z2": first[1]}, self.outcome(*x, cause.sum(0))
        return pd.DataFrame({"x1": x[0], "x2": x[1], **columns, "y": y + rng.normal(size=rows)})


DESIGNS = {
    "lin1-2d": Design(1, 0.5, 2, lambda a, b, c: a + b - 3 * (a + b) * c),
    "lin2-2d": Design(1, 2, 1, lambda a, b, c: 5 * a + 6 * b - a * c),
    "lin3-2d": Design(1, 1, 2, lambda a, b, c: 2 * a + b - c),
    "quad1-2d": Design(2, 1, 2, lambda a, b, c: 2 * a**2 + 2 * b**2 - c),
    "quad2-2d": Design(2, 2, 1, lambda a, b, c: 5 * a**2 + 5 * b**2 - (a + b) * c),
    "fd-lin1-2d": Design(1, 1, 3, lambda a, b, c: 2 * a + b - (a + b) * c, mediated=True),
    "fd-lin2-2d": Design(1, 3, 1, lambda a, b, c: 2 * a + b - 0.3 * (a + b) * c, mediated=True),
}


def measure(name: str, scores: list[float], seed: int) -> list[dict]:
    """The first treatment is set to each of these standard scores, and the second to zero."""
    design, rng, rows = DESIGNS[name], np.random.default_rng(seed), []
    data, graph = design.draw(rng, ROWS), LEAKY if design.mediated else INSTRUMENTS
    claim = pb.Polynomial("y", ["m1", "m2"] if design.mediated else ["x1", "x2"], design.degree)
    for dose in np.round(data.x1.std() * np.array(scores), 1):
        query, start = pb.E(pb.Var("y").do(x1=dose, x2=0.0)), time.process_time()
        result = pb.bound(graph, data, query, assume=claim, seed=seed, progress=False)
        seconds, free = time.process_time() - start, pb.bound(graph, data, query, seed=seed, progress=False)
        truth = design.draw(rng, TRUTH_UNITS, (dose, 0.0)).y.mean()
        rows.append(
            {
                "problem": name,
                "x1": f"{dose:g}",
                "truth": f"{truth:z.1f}",
                "answer": f"[{result.lower:z.1f}, {result.upper:z.1f}]",
                "inner": f"[{result.inner.lower:z.1f}, {result.inner.upper:z.1f}]",
                "width": f"{result.upper - result.lower:.1f}",
                "with no assumption": f"{free.upper - free.lower:.1f}",
                "witnesses fit": "yes" if result.verify() else "no",
                "seconds": f"{seconds:.1f}",
                "inside": "yes" if result.lower <= truth <= result.upper else "NO",
            }
        )
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=DESIGNS, default=list(DESIGNS))
    parser.add_argument("--doses", nargs="+", type=float, default=[-1.0, 0.0, 1.5], help="in standard deviations")
    parser.add_argument("--seed", type=int, default=0)
    options, found = parser.parse_args(), []
    for name in options.only:
        for row in measure(name, options.doses, options.seed):
            for line in ([] if found else [row, ["---"] * len(row)]) + [row.values()]:
                print(f"| {' | '.join(line)} |", flush=True)
            found.append(row["inside"] == "yes")
    print(f"\nThe truth is inside at {sum(found)} of {len(found)} doses.")
    sys.exit(not all(found))


if __name__ == "__main__":
    main()
