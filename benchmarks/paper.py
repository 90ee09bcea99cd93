"""Time the published procedure against the adversarial engine, on the nonlinear model of Hu et al. (2021).

Run it with `python benchmarks/paper.py`.
"""

from __future__ import annotations

import argparse
import time

import numpy as np
import pandas as pd

import pyrobound as pb

GRAPH = "z -> x -> w -> y; v -> y; x <-> v; w <-> v"
TREATED, CONTROL = -1.0, 2.0
TRUTH = 0.6 * 0.7 * (TREATED**2 - CONTROL**2)


def simulate(rows: int, seed: int) -> pd.DataFrame:
    """The paper's equations, with the coefficients of the authors' code."""
    rng = np.random.default_rng(seed)
    u1, u2, ez, ex, ew, ev, ey = rng.normal(0, 0.1, (7, rows))
    z = rng.uniform(-3, 3, rows) + ez
    x = -0.5 + 0.8 * z + 2 * u1 + ex
    w = 0.7 * x**2 + 0.3 * u2 + ew
    v = 0.2 * u1 + 0.4 * u2 + ev
    return pd.DataFrame({"z": z, "x": x, "w": w, "v": v, "y": 0.6 * w + 0.7 * v + ey})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    data, query = simulate(options.rows, options.seed), pb.ace("x", "y", TREATED, CONTROL)

    # The first search in a process imports torch and its optimisers, which neither engine should be charged for.
    pb.bound(GRAPH, data, query, engine="paper", time_limit=1, progress=False)

    print(f"{query} is {TRUTH:.2f}; {options.rows} rows, seed {options.seed}")
    seconds = {}
    for engine in ("paper", "adversarial"):
        start = time.perf_counter()
        result = pb.bound(GRAPH, data, query, engine=engine, seed=options.seed, progress=False)
        seconds[engine] = time.perf_counter() - start
        print(f"{engine:<12} [{result.lower:6.3f}, {result.upper:6.3f}]  {result.status:<12} {seconds[engine]:6.1f} s")
    print(f"time ratio, paper to adversarial: {seconds['paper'] / seconds['adversarial']:.1f}")


if __name__ == "__main__":
    main()
