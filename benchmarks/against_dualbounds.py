"""The width of 95% intervals beside those of dualbounds, on the same samples with continuous covariates.

Both cover the effect: where it is not identified, dualbounds is asked for 90% of the whole set, which is 95% an end.
A method holds a sample if its interval has the end of the sharp bounds that it misses more often.
"""

import argparse
import json
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit, ndtr, ndtri

import pyrobound as pb

first, second = (pb.Var("y").do(x=dose) for dose in (0, 1))
NOISE = np.sqrt(1.25)
QUERIES = {
    "mean": pb.ace("x", "y"),
    "helped": pb.P(second > first),
    "squared": pb.E((second - first) * (second - first)),
    "employed": pb.ace("x", "y", given=pb.Var("s").do(x=0) & pb.Var("s").do(x=1)),
}
# Each problem: the query, the covariates, and whether the outcome is curved, is binary, and has an instrument.
PROBLEMS = {
    "mean effect, linear": ("mean", 5, False, False, False),
    "mean effect, curved": ("mean", 5, True, False, False),
    "share helped, linear": ("helped", 5, False, False, False),
    "share helped, 20 covariates": ("helped", 20, False, False, False),
    "share helped, curved": ("helped", 5, True, False, False),
    "share helped, binary outcome": ("helped", 5, False, True, False),
    "mean squared effect": ("squared", 5, False, False, False),
    "instrument, binary outcome": ("mean", 5, False, True, True),
    "Lee's bounds, linear": ("employed", 5, False, False, False),
    "Lee's bounds, curved": ("employed", 5, True, False, False),
}


def means(covariates, curved):
    """Each unit's mean outcome without the treatment and with it. Both have normal noise of the size `NOISE`."""
    a, b = covariates[:, 0], covariates[:, 1]
    base = 1.5 * covariates.sum(1) / np.sqrt(covariates.shape[1]) + curved * (a * b + np.abs(a))
    return np.array([base, base + 0.7 + (np.sin(2 * b) if curved else b / 2)])


def employment(covariates):
    """The chances that the outcome is seen, without the treatment and with it."""
    return expit(0.3 + 0.7 * covariates[:, 2] + np.array([[0], [0.8]]))


def draw(rng, rows, name, count, curved, binary, instrumented):
    covariates, (hidden, *noises) = rng.normal(size=(rows, count)), rng.normal(size=(3, rows))
    outcomes = means(covariates, curved) + hidden / 2 + noises
    outcomes = 1.0 * (outcomes > 0) if binary else outcomes
    frame, x = pd.DataFrame(covariates).add_prefix("c"), rng.random(rows) < expit(covariates[:, 0] / 2)
    if instrumented:
        frame["z"], x = x.astype(int), rng.random(rows) < expit(3 * x - 1.5 + hidden + covariates[:, 1])
    frame = frame.assign(x=x.astype(int), y=np.where(x, outcomes[1], outcomes[0]))
    if name != "employed":
        return frame
    seen = rng.random(rows) < np.choose(frame.x, employment(covariates))
    return frame.assign(s=seen.astype(int), y=frame.y.where(seen))


def sharp(name, count, curved, binary, instrumented):
    """The population's bounds, by the formulas of Frechet, Makarov, Manski and Lee at each value of the covariates."""
    rng = np.random.default_rng(0)
    covariates, hidden = rng.normal(size=(10**6, count)), rng.normal(size=10**6)
    centres = means(covariates, curved)
    gain, rates = centres[1] - centres[0], ndtr(centres / NOISE)
    if instrumented:
        idle, taken = expit(1.5 - hidden - covariates[:, 1]), expit(1.5 + hidden + covariates[:, 1])
        rates = ndtr(centres + hidden / 2)
        ends = rates[1] * taken - rates[0] * idle + [idle - 1, 1 - taken]
    elif name == "employed":
        always, ever = employment(covariates)
        reach = NOISE * ever * np.exp(-(ndtri(always / ever) ** 2) / 2) / np.sqrt(2 * np.pi)
        ends = (always * gain + np.array([-reach, reach])) / always.mean()
    elif binary:
        ends = [np.maximum(rates[1] - rates[0], 0), np.minimum(rates[1], 1 - rates[0])]
    elif name == "helped":
        ends = [np.maximum(2 * ndtr(gain / NOISE / 2) - 1, 0), np.minimum(2 * ndtr(gain / NOISE / 2), 1)]
    else:
        ends = [gain, gain] if name == "mean" else [gain**2, gain**2 + 4 * NOISE**2]
    return np.mean(ends, axis=1)


def ours(frame, query):
    covariates, start = " ".join(frame.filter(like="c")), time.process_time()
    graph = f"{{{covariates}}} -> {{x y}}; x -> y" + f"; {{{covariates}}} -> z -> x; x <-> y" * ("z" in frame)
    graph += f"; {{{covariates} x}} -> s; s <-> y" * ("s" in frame)
    assume = [pb.Monotone("s", "x")] * ("s" in frame)
    return *pb.bound(graph, frame, query, assume=assume).confidence(), time.process_time() - start


def theirs(python, frames, name, alpha):
    with tempfile.TemporaryDirectory() as folder:
        path, worker = Path(folder, "samples.csv"), Path(__file__).with_name("dualbounds_worker.py")
        pd.concat(frames, keys=range(len(frames)), names=["sample", None]).reset_index(0).to_csv(path, index=False)
        run = subprocess.run([python, worker, path, name, str(alpha)], check=True, stdout=subprocess.PIPE, text=True)
    return np.array([json.loads(line) for line in run.stdout.splitlines()])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="an interpreter that has dualbounds")
    parser.add_argument("--rows", type=int, default=2000)
    parser.add_argument("--samples", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", default="")
    options = parser.parse_args()
    print(f"{'':30}{'our width':>10}{'theirs':>10}{'ratio':>8}{'we hold':>9}{'they':>6}{'their time / ours':>19}")
    for title, (name, *shape) in ((title, each) for title, each in PROBLEMS.items() if options.only in title):
        rng = np.random.default_rng(options.seed)
        frames, truth = [draw(rng, options.rows, name, *shape) for _ in range(options.samples)], sharp(name, *shape)
        alpha = 0.05 if name == "mean" and not shape[-1] else 0.1
        both = np.array([[ours(each, QUERIES[name]) for each in frames], theirs(options.python, frames, name, alpha)])
        lower, upper, seconds = np.moveaxis(both, 2, 0)
        widths, held = (
            (upper - lower).mean(1),
            np.min([((lower <= end) & (end <= upper)).sum(1) for end in truth], axis=0),
        )
        figures = f"{widths[0]:10.3f}{widths[1]:10.3f}{widths[0] / widths[1]:8.2f}{held[0]:9}{held[1]:6}"
        print(f"{title:30}{figures}{np.median(seconds[1] / seconds[0]):19.1f}", flush=True)


if __name__ == "__main__":
    main()
