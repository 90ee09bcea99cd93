"""The coverage and width of an adjusted effect's 95% interval, beside DoubleML's, where confounding has random shapes.

Needs `pip install doubleml`. Each study in `shapes.py` gives one sample, which both packages get.
"""

import argparse
import functools
import time
import warnings
from concurrent.futures import ProcessPoolExecutor

import doubleml
import lightgbm
import numpy as np
import pandas as pd
from shapes import Study

import pyrobound as pb

TREES = {"n_estimators": 100, "learning_rate": 0.05, "num_leaves": 15, "n_jobs": 1, "verbose": -1}


def ours(frame, seed):
    covariates = " ".join(frame.columns.drop(["x", "y"]))
    return pb.bound(f"{{{covariates}}} -> {{x y}}; x -> y", frame, pb.ace("x", "y"), seed=seed).confidence(0.95)


def theirs(frame, seed):
    np.random.seed(seed)
    table = pd.get_dummies(frame.drop(columns=["x", "y"])).to_numpy(float)
    data = doubleml.DoubleMLData.from_arrays(table, frame.y.to_numpy(float), frame.x.to_numpy())
    outcome = lightgbm.LGBMClassifier if frame.y.nunique() == 2 else lightgbm.LGBMRegressor
    with warnings.catch_warnings(action="ignore"):
        return doubleml.DoubleMLIRM(data, outcome(**TREES), lightgbm.LGBMClassifier(**TREES)).fit().confint().iloc[0]


def replicate(seed, rows=None, covariates=None):
    study = Study(seed, rows, covariates)
    frame, found = study.draw(np.random.default_rng(seed)), {}
    for name, method in (("ours", ours), ("theirs", theirs)):
        start, (lower, upper) = time.process_time(), method(frame, seed)
        found |= {name: lower <= study.effect <= upper, f"{name} width": upper - lower}
        found[f"{name} time"] = time.process_time() - start
    size = "300 to 1,000" if study.rows < 1000 else "1,000 to 5,000" if study.rows < 5000 else "5,000 to 20,000"
    groups = ["all", *dict.fromkeys(study.kinds), study.outcome, f"{rows or size} rows"]
    if set(study.kinds) <= {"line", "bend"}:
        groups.append("lines and bends alone")
    if found["theirs"]:
        groups.append("those that it held")
    return found | {"groups": groups}


def summarise(part):
    return pd.Series(
        {
            "samples": len(part),
            "ours held, %": 100 * part.ours.mean(),
            "theirs held, %": 100 * part.theirs.mean(),
            "our width over theirs": (part["ours width"] / part["theirs width"]).median(),
            "ours twice as wide, %": 100 * (part["ours width"] > 2 * part["theirs width"]).mean(),
            "their time over ours": (part["theirs time"] / part["ours time"]).median(),
        }
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=600)
    parser.add_argument("--seed", type=int, default=3)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--rows", type=int, help="of every study; by default each draws its own")
    parser.add_argument("--covariates", type=int, help="likewise")
    options = parser.parse_args()
    one = functools.partial(replicate, rows=options.rows, covariates=options.covariates)
    with ProcessPoolExecutor(options.workers) as pool:
        found = pd.DataFrame(pool.map(one, range(10_000 * options.seed, 10_000 * options.seed + options.samples)))
    print(found.explode("groups").groupby("groups").apply(summarise).round(2).to_string())


if __name__ == "__main__":
    main()
