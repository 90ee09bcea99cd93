"""Runs in an environment that has dualbounds. Reads a problem's samples, and prints an interval for each."""

import json
import sys
import time
import warnings

import pandas as pd
from dualbounds import generic, iv, lee

PAYOFFS = {
    "mean": (lambda y0, y1: y1 - y0, (None, None)),
    "helped": (lambda y0, y1: y1 > y0, (0, 1)),
    "squared": (lambda y0, y1: (y1 - y0) ** 2, (0, None)),
    "employed": (None, (None, None)),
}


def interval(frame, payoff, limits, alpha):
    shared = {"outcome": frame.y.to_numpy(), "covariates": frame.filter(like="c").to_numpy()}
    if "s" in frame:
        shared["outcome"] = frame.y.fillna(0).to_numpy()
        bounds = lee.LeeDualBounds(selections=frame.s.to_numpy(), treatment=frame.x.to_numpy(), **shared)
    elif "z" in frame:
        options = {"exposure": frame.x.to_numpy(), "instrument": frame.z.to_numpy(), "suppress_iv_warning": True}
        bounds = iv.DualIVBounds(f=lambda w0, w1, y0, y1, x: payoff(y0, y1), **shared, **options)
    else:
        bounds = generic.DualBounds(f=lambda y0, y1, x: payoff(y0, y1), treatment=frame.x.to_numpy(), **shared)
    return bounds.fit(alpha=alpha, verbose=False).cis.clip(*limits).tolist()


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    path, name, alpha = sys.argv[1:]
    for _, frame in pd.read_csv(path).groupby("sample"):
        start = time.process_time()
        print(json.dumps([*interval(frame, *PAYOFFS[name], float(alpha)), time.process_time() - start]))
