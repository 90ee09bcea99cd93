"""Parallel trends on simulated panels: coverage with the truth at an end, and with --honestdid, against that peer.

Units have a lasting level, which differs by group, and skewed noise that is correlated from one period to the next.
"""

import argparse
import time

import numpy as np
import pandas as pd
from scipy.special import expit

import pyrobound as pb

EFFECT = 1.0
# By name: the gap's earlier steps, the limit relative to the largest, and whether a covariate confounds.
# The last step is as large as the limit allows.
DESIGNS = {
    "exact": ([0.0, 0.0, 0.0], 0.0, False),
    "one large step": ([0.05, 0.4, -0.1], 1.0, False),
    "tied steps": ([0.2, -0.2, 0.2], 2.0, False),
    "steps within noise": ([0.02, 0.0, -0.01], 1.0, False),
    "covariate": ([0.05, 0.3], 1.0, True),
}


def panel(rng, rows, steps, relative, confounded):
    c, noise = rng.normal(size=rows), np.zeros(rows)
    x = 1 * (rng.random(rows) < expit(0.7 * np.tanh(c) * confounded - 0.4))
    gaps, level = np.cumsum([0.5, *steps, relative * np.abs(steps).max()]), rng.normal(size=rows)
    frame = pd.DataFrame({"c": c, "x": x})
    for period, gap in enumerate(gaps):
        noise = noise / 2 + rng.gamma(4, 0.25, rows)
        frame[f"y{period}"] = level + gap * x + period * (0.3 + confounded * np.abs(c - 0.5)) + noise
    *before, last = frame.columns[2:]
    frame[last] += EFFECT * x
    graph = f"u -> {{x {' '.join(before)} {last}}}; x -> {last}" + f"; c -> {{x {last}}}" * confounded
    return graph, frame, pb.ParallelTrends(last, "x", before, relative)


def ours(graph, frame, trends):
    return pb.bound(graph, frame, pb.att("x", trends.variable), assume=trends).confidence()


def peers(frame, trends):
    """From the event study's coefficients, with the last earlier period as their reference."""
    import honestdid

    changes = frame[[*trends.before[:-1], trends.variable]].sub(frame[trends.before[-1]], axis=0)
    treated, untreated = changes[frame.x == 1], changes[frame.x == 0]
    found = honestdid.createSensitivityResults_relativeMagnitudes(
        betahat=(treated.mean() - untreated.mean()).to_numpy(),
        sigma=(treated.cov() / len(treated) + untreated.cov() / len(untreated)).to_numpy(),
        numPrePeriods=len(trends.before) - 1,
        numPostPeriods=1,
        Mbarvec=[trends.relative],
        grid_lb=EFFECT - 1,  # its own grid, of 20 standard errors about zero, would cut the interval off
        grid_ub=EFFECT + 2,
    )
    return float(found.lb.iloc[0]), float(found.ub.iloc[0])


def timed(function, *arguments):
    start = time.process_time()
    low, high = function(*arguments)
    return low <= EFFECT <= high, high - low, time.process_time() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=200)
    parser.add_argument("--rows", type=int, default=1000)
    parser.add_argument("--honestdid", action="store_true", help="this interpreter has that peer")
    options = parser.parse_args()
    ours(*panel(np.random.default_rng(0), 100, *DESIGNS["exact"]))
    for name, design in DESIGNS.items():
        panels = [panel(np.random.default_rng(seed), options.rows, *design) for seed in range(options.samples)]
        if options.honestdid and design[2]:
            continue
        own = np.mean([timed(ours, *each) for each in panels], axis=0)
        line = f"{name:20} covered {own[0]:.1%}, width {own[1]:.3f}, {own[2]:.2f} s"
        if options.honestdid:
            peer = np.mean([timed(peers, *each[1:]) for each in panels], axis=0)
            line += f"; width over the peer's {own[1] / peer[1]:.2f}, its time over ours {peer[2] / own[2]:.0f}"
        print(line, flush=True)


if __name__ == "__main__":
    main()
