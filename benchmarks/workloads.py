"""Every public feature on inputs that are drawn afresh. A workload makes its input, and returns the call to time."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import torch
from scipy.special import expit

import pyrobound as pb

BOW, INSTRUMENT, ACE = "x -> y; x <-> y", "z -> x -> y; x <-> y", pb.ace("x", "y")
STEP, y = pb.ace("x", "y", 1, 0), pb.Var("y")


def coin(rng, chance):
    return (rng.random(len(chance)) < chance).astype(int)


def trial(rng, rows, covariates=0, discrete=False):
    """The covariates bear on the instrument, the treatment and the outcome."""
    frame = pd.DataFrame(rng.normal(size=(rows, covariates))).add_prefix("c")
    index, hidden = frame.sum(axis=1).to_numpy() / np.sqrt(covariates or 1), rng.normal(size=rows)
    z = coin(rng, expit(index / 2))
    x = coin(rng, expit(3 * z - 1.5 + hidden + index / 2))
    outcome = expit(x + hidden + np.sin(index) + rng.normal(size=rows) / 2 - 0.5)
    return frame.assign(z=z, x=x, y=coin(rng, outcome) if discrete else outcome)


def given(frame, graph, children="z x y"):
    names = " ".join(frame.filter(regex=r"^c\d"))
    return f"{graph}; {{{names}}} -> {{{children}}}" if names else graph


def doses(rng, rows):
    z, hidden, noise = rng.normal(size=(3, rows))
    x = z + hidden / 2
    return pd.DataFrame({"z": z, "x": x, "y": np.sin(x) + hidden + noise / 2})


def instrument(rng, rows, covariates=0, discrete=False, query=ACE, **options):
    frame = trial(rng, rows, covariates, discrete)
    return frame, lambda: pb.bound(given(frame, INSTRUMENT), frame, query, **options)


def adjusted(rng, rows, covariates, query=ACE):
    frame = trial(rng, rows, covariates)
    return frame, lambda: pb.bound(given(frame, "x -> y", "x y"), frame, query)


def confounded(rng, rows, assume, query=ACE, prepare=None):
    """Five covariates and no instrument. `prepare` adds to the frame what the assumption reads."""
    frame = trial(rng, rows, 5)
    frame = prepare(rng, frame) if prepare else frame
    graph = "; ".join([given(frame, BOW, "x y"), *frame.filter(regex=r"^y\d")])
    return frame, lambda: pb.bound(graph, frame, query, assume=assume)


def with_gaps(rng, frame):
    return frame.assign(y=frame.y.where(rng.random(len(frame)) < expit(2 + frame.c0)))


def with_censoring(rng, frame):
    lost = rng.exponential(2, len(frame))
    return frame.assign(y=np.minimum(frame.y, lost), ended=frame.y <= lost)


def with_earlier_periods(rng, frame):
    return frame.assign(**{f"y{at}": frame.y - frame.x / 5 + rng.normal(size=len(frame)) / 10 for at in range(3)})


def limited(ask):
    """Times what is asked of a result under `Sensitivity`."""

    def workload(rng, rows):
        frame, call = confounded(rng, rows, WEAK)
        result = call()
        return frame, lambda: ask(result, frame)

    return workload


def of_confounding(call):
    def workload(rng, rows):
        frame = trial(rng, rows, 5)
        return frame, lambda: call(given(frame, BOW, "x y"), frame, ACE)

    return workload


def levels(rng, count, of):
    """An instrument or an outcome with this many levels."""
    z, hidden = rng.integers(count if of == "z" else 2, size=200_000), rng.random(200_000)
    x = coin(rng, (z / z.max() + hidden) / 2)
    frame = pd.DataFrame(
        {"z": z, "x": x, "y": ((x + hidden + rng.random(len(z))) / 3 * (count if of == "y" else 2)) // 1}
    )
    return frame, lambda: pb.bound(INSTRUMENT, frame, ACE)


def network(rng, nodes, relevant=15):
    """A random sparse graph. The outcome's causes, and its treatment's, are the first nodes, of mixed kinds."""
    values, edges = {"u": rng.normal(size=10_000)}, ["u -> {x y}", "x -> y"]
    names = [*(f"v{place}" for place in range(relevant - 5)), "x", "m0", "m1", "m2", "y"]
    names += [f"w{place}" for place in range(nodes - relevant)]
    for place, name in enumerate(names):
        parents = {*rng.choice(names[:place], min(place, 2), replace=False).tolist()} if place else set()
        parents |= {"x": {"u"}, "y": {"u", *names[:place]}}.get(name, set())
        edges += [f"{parent} -> {name}" for parent in sorted(parents)] + [name]
        total = sum(rng.uniform(0.3, 0.8) * np.tanh(values[parent]) for parent in sorted(parents)) + rng.normal(
            size=10_000
        )
        values[name] = 1.0 * (total > 0) if name == "x" or place % 3 == 0 else total
    frame = pd.DataFrame(values).drop(columns="u")
    return frame, lambda: pb.bound("; ".join(edges), frame, ACE)


def dosed(rng, rows, assume):
    frame = doses(rng, rows)
    return frame, lambda: pb.bound(INSTRUMENT, frame, pb.dose_response("x", "y", np.linspace(-1, 1, 9)), assume=assume)


def polynomial(rng, rows, degree):
    frame = doses(rng, rows)
    return frame, lambda: pb.bound(INSTRUMENT, frame, pb.ace("x", "y", 1, 0), assume=pb.Polynomial("y", "x", degree))


def regression(X, x, y):
    slopes = pyro.sample("slopes", dist.Normal(0.0, 1.0).expand([X.shape[1] + 1]).to_event(1))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Normal(X @ slopes[1:] + slopes[0] * x, 0.2), obs=y)


def from_pyro(rng, rows, audited=False):
    frame = trial(rng, rows, 3)
    options = {"inputs": {"X": ["c0", "c1", "c2"], "x": "x", "y": "y"}, "confounded": [("x", "y")]}
    fit = {"slopes": torch.tensor(rng.normal(size=(500, 4)), dtype=torch.float32)}
    if audited:
        return frame, lambda: pb.audit(regression, frame, ACE, fit, **options)
    return frame, lambda: pb.bound(regression, frame, ACE, **options)


def afterwards(ask, *arguments, **options):
    """Times what is asked of a result, and not the result."""

    def workload(rng, rows):
        frame, call = instrument(rng, rows, *arguments, **options)
        result = call()
        return frame, lambda: ask(result)

    return workload


def beside(call, covariates=0, discrete=False):
    def workload(rng, rows):
        frame = trial(rng, rows, covariates, discrete)
        return frame, lambda: call(given(frame, INSTRUMENT), frame)

    return workload


def saved(result):
    with tempfile.TemporaryDirectory() as folder:
        result.save(Path(folder, "effect.pbz"), witnesses=True)
        return pb.load(Path(folder, "effect.pbz")).witness("lower").sample(1000)


def command(*arguments):
    def workload(rng, rows):
        frame, folder = trial(rng, rows, discrete=True), tempfile.TemporaryDirectory()
        frame.to_csv(Path(folder.name, "data.csv"), index=False)
        line = [sys.executable, "-m", "pyrobound.cli", *arguments]
        return frame, lambda: subprocess.run(line, cwd=folder.name, check=True, capture_output=True)

    return workload


def sized(workload, *arguments, **options):
    return lambda rng, size: workload(rng, size, *arguments, **options)


ROWS, TABLE_ROWS = (2000, 20_000, 200_000), (2000, 1_000_000, 10_000_000)
LATE, HELPED = pb.late("x", "y", instrument="z"), pb.P(y.do(x=1) > y.do(x=0))
WEAK, MEDIAN = pb.Sensitivity("x", 1.5), pb.quantile(y.do(x=1), 0.5) - pb.quantile(y.do(x=0), 0.5)
TRENDS = pb.ParallelTrends("y", "x", before=["y0", "y1", "y2"], relative=1)
CENSORED, RESTRICTED = pb.Censored("y", "ended", at_random=True), pb.E(pb.minimum(y.do(x=1), 0.8))
ASKED = ("--graph", INSTRUMENT, "--treatment", "x", "--outcome", "y")
# By name: what its sizes count, the sizes, and the workload.
WORKLOADS = {
    "discrete instrument": ("rows", TABLE_ROWS, sized(instrument, discrete=True)),
    "continuous outcome": ("rows", ROWS, instrument),
    "instrument, 20 covariates": ("rows", (10_000, 100_000, 1_000_000), sized(instrument, 20)),
    "adjustment, 20 covariates": ("rows", (10_000, 100_000, 1_000_000), sized(adjusted, 20)),
    "instrument, 20,000 rows": ("covariates", (2, 20, 200), lambda rng, size: instrument(rng, 20_000, size)),
    "adjustment, 20,000 rows": ("covariates", (2, 20, 200), lambda rng, size: adjusted(rng, 20_000, size)),
    "levels of the instrument": ("levels", (3, 30, 300), sized(levels, "z")),
    "levels of the outcome": ("levels", (3, 30, 300), sized(levels, "y")),
    "15 relevant nodes": ("nodes", (20, 100, 1000), network),
    "compliers": ("rows", TABLE_ROWS[:2], sized(instrument, discrete=True, query=LATE)),
    "share helped, 5 covariates": ("rows", ROWS, sized(adjusted, 5, HELPED)),
    "Monotone": ("rows", ROWS, sized(instrument, assume=pb.Monotone("y", "x"))),
    "Sensitivity, 5 covariates": ("rows", ROWS, sized(instrument, 5, assume=pb.Sensitivity("x", 4))),
    "Sensitivity, no instrument": ("rows", ROWS, sized(confounded, WEAK)),
    "PartialR2": ("rows", ROWS, sized(confounded, pb.PartialR2("x", 0.03, 0.03))),
    "MonotoneSelection": ("rows", ROWS, sized(confounded, pb.MonotoneSelection("y", "x"))),
    "MissingAtRandom": ("rows", ROWS, sized(confounded, [WEAK, pb.MissingAtRandom("y")], prepare=with_gaps)),
    "Censored": ("rows", ROWS, sized(confounded, CENSORED, RESTRICTED, with_censoring)),
    "ParallelTrends": ("rows", ROWS, sized(confounded, TRENDS, pb.att("x", "y"), with_earlier_periods)),
    "effect on the median": ("rows", ROWS, sized(confounded, WEAK, MEDIAN)),
    "calibrate": ("rows", ROWS, of_confounding(lambda *asked: pb.calibrate(*asked).to_frame())),
    "robustness": ("rows", ROWS, of_confounding(pb.robustness)),
    "Concave, 9 doses": ("rows", ROWS, sized(dosed, pb.Concave("y", "x"))),
    "Linear, 9 doses": ("rows", ROWS, sized(dosed, pb.Linear("y"))),
    "Additive, 9 doses": ("rows", ROWS, sized(dosed, pb.Additive("y"))),
    "Lipschitz, 9 doses": ("rows", ROWS, sized(dosed, pb.Lipschitz("y", "x", 1))),
    "neural, 5 covariates": ("rows", ROWS, sized(instrument, 5, engine="neural")),
    "Polynomial": ("rows", ROWS, sized(polynomial, 2)),
    "a Pyro model": ("rows", ROWS, from_pyro),
    "audit": ("rows", ROWS, sized(from_pyro, audited=True)),
    "confidence, discrete": ("rows", TABLE_ROWS[:2], afterwards(lambda at: at.confidence(), discrete=True)),
    "confidence, 5 covariates": ("rows", ROWS, afterwards(lambda at: at.confidence(), 5)),
    "posterior, discrete": ("rows", TABLE_ROWS[:2], afterwards(lambda at: at.posterior(), discrete=True)),
    "summary, 5 covariates": ("rows", ROWS, afterwards(lambda at: at.summary(), 5)),
    "verify, 5 covariates": ("rows", ROWS, afterwards(lambda at: at.verify(), 5)),
    "baselines, 5 covariates": ("rows", ROWS, afterwards(lambda at: at.baselines(), 5)),
    "by, and predict": ("rows", ROWS, limited(lambda at, frame: at.by().predict(frame))),
    "by, a simultaneous band": ("rows", ROWS, limited(lambda at, _: at.by("c0").to_frame(simultaneous=True))),
    "policy": ("rows", ROWS, limited(lambda at, _: at.by("c0", "c1").policy())),
    "diagnostics": ("rows", ROWS, limited(lambda at, _: str(at.diagnostics))),
    "narrowing": ("rows", ROWS[:2], limited(lambda at, _: at.narrowing())),
    "plot": ("rows", ROWS, limited(lambda at, _: at.plot().figure.canvas.draw())),
    "save and load": ("rows", ROWS, afterwards(saved, 5)),
    "check": ("rows", ROWS, beside(pb.check, 5)),
    "FCI, then bounds": ("rows", ROWS, beside(lambda _, at: pb.bound(pb.discovery.fci(at), at, ACE), discrete=True)),
    "pyrobound --help": ("rows", ROWS[:1], command("--help")),
    "pyrobound bound": ("rows", TABLE_ROWS[:2], command("bound", "data.csv", *ASKED)),
    "pyrobound bound --sensitivity": (
        "rows",
        TABLE_ROWS[:2],
        command("bound", "data.csv", *ASKED, "--sensitivity", "x", "2", "--plot", "a.pdf", "--table", "a.tex"),
    ),
    "pyrobound check": ("rows", TABLE_ROWS[:2], command("check", "data.csv", *ASKED[:2])),
    "pyrobound discover": ("rows", TABLE_ROWS[:2], command("discover", "data.csv")),
}
