"""How often a valid instrument is refuted, when its distribution lies on the edge of the inequalities.

python benchmarks/refutation.py [--samples 1000]
"""

import argparse

import numpy as np
import pandas as pd

import pyrobound as pb

# The law of x and y at each level of z.
EDGES = {
    "one inequality tight": [[[0.5, 0.1], [0.2, 0.2]], [[0.1, 0.5], [0.2, 0.2]]],
    "two inequalities tight": [[[0.6, 0.0], [0.0, 0.4]], [[0.0, 0.4], [0.6, 0.0]]],
    "nearly no uptake": [[[0.3, 0.7], [0.0, 0.0]], [[0.3, 0.65], [0.02, 0.03]]],
}


def refuted(law, rows, rng, engine="auto"):
    law = np.array(law) / len(law)
    data = pd.DataFrame(np.ndindex(law.shape), columns=list("zxy")).assign(n=rng.multinomial(rows, law.ravel()))
    try:
        pb.bound("z -> x -> y; x <-> y", data, pb.ace("x", "y"), counts="n", engine=engine, progress=False)
    except pb.Refuted:
        return True
    return False


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--samples", type=int, default=1000)
    samples, rng = parser.parse_args().samples, np.random.default_rng(1)
    for name, law in EDGES.items():
        if refuted(law, 10**12, rng):
            raise SystemExit(f"The law {name!r} is not that of a valid instrument.")
        for engine, count in (("exact", samples), ("adversarial", samples // 5)):
            for rows in (200, 20_000):
                false = sum(refuted(law, rows, rng, engine) for _ in range(count))
                print(f"{name:24}{engine:12}{rows:7} rows: {false} of {count} refuted", flush=True)


if __name__ == "__main__":
    main()
