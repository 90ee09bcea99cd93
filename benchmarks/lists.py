"""What a band of 20 doses costs, as a multiple of one dose.

python benchmarks/lists.py [--rows 10000]
"""

import argparse
import functools
import timeit

import numpy as np
import pandas as pd
from scipy.special import expit

import pyrobound as pb

ADJUSTED, BOW, INSTRUMENT = "c -> {x y}; x -> y", "x -> y; x <-> y", "z -> x -> y; x <-> y"
PROBLEMS = {
    "adjusted for a covariate": (ADJUSTED, []),
    "confounded": (BOW, []),
    "confounded, monotone and Lipschitz": (BOW, [pb.Monotone("y", "x"), pb.Lipschitz("y", "x", 0.3)]),
    "instrument, linear": (INSTRUMENT, [pb.Linear("y")]),
    "instrument, additive": (INSTRUMENT, [pb.Additive("y")]),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=10_000)
    z, c, first, second = np.random.default_rng(1).normal(size=(4, parser.parse_args().rows))
    x = z + 0.5 * c + 0.5 * first
    data = pd.DataFrame({"z": z, "c": c, "x": x, "y": 0.3 * np.tanh(x) + expit(c + second)})
    doses = pb.dose_response("x", "y", np.linspace(-1.5, 1.5, 20))
    print("| problem | one dose | 20 doses, as a multiple |")
    for name, (graph, assume) in PROBLEMS.items():
        run = functools.partial(pb.bound, graph, data, assume=assume, progress=False)
        one, band = (min(timeit.repeat(functools.partial(run, each), number=1, repeat=3)) for each in (doses[7], doses))
        print(f"| {name} | {1000 * one:.0f} ms | {band / one:.1f} |", flush=True)


if __name__ == "__main__":
    main()
