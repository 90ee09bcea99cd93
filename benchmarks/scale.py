"""Large inputs: time limits, a million rows on one worker and on two, and adjustment beside DoubleML.

Each runs in a new process, on inputs from a fresh seed. Memory is that process's peak, with its imports and the frame.
The comparison needs `pip install doubleml`, and the memory needs Linux.
"""

import argparse
import multiprocessing
import resource
import secrets
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack

import numpy as np
from shapes import Study
from workloads import instrument

import pyrobound as pb

SPAWN = multiprocessing.get_context("spawn")
ASSUMED = [pb.Monotone("y", "x"), pb.Sensitivity("x", 4)]
LIMITS = (2, 5, 20)
NO_TRIMMING = {"distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": None}
# Rows, and how many studies of that size are drawn.
ADJUSTED = ((2000, 20), (200_000, 2))


def apart(function, *arguments):
    with ProcessPoolExecutor(1, SPAWN) as pool:
        return pool.submit(function, *arguments).result()


def timed(call, *arguments):
    start = time.perf_counter()
    return call(*arguments), time.perf_counter() - start


def warm_up(_=None):
    instrument(np.random.default_rng(0), 300, 2)[1]()


def limited(seed, rows, limit):
    """The first call of a process, which also loads the package."""
    result, seconds = timed(instrument(np.random.default_rng(seed), rows, 20, assume=ASSUMED, time_limit=limit)[1])
    return (
        f"time_limit={limit}: {seconds:.1f} s, {seconds / limit:.2f}x the limit (target 1.5x), {result.status}, "
        f"95% interval {result.confidence()}. {result.notes[0] if result.stopped == 'subsample' else result.stopped}"
    )


def search(seed, rows, kind):
    """The numbers, the seconds by the clock and on this process's processor, and its peak in MB.

    Workers have loaded the package before the clock starts.
    """
    with ExitStack() as stack:
        executor = None
        if kind == "process pool":
            executor = stack.enter_context(ProcessPoolExecutor(2, SPAWN, warm_up))
            list(executor.map(time.sleep, [1, 1]))
        if kind.startswith("Dask"):
            import dask
            from distributed import Client

            stack.enter_context(dask.config.set({} if kind == "Dask" else NO_TRIMMING))
            options = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": None, "host": "127.0.0.1"}
            client = stack.enter_context(Client(**options))
            client.run(exec, "import lightgbm, pyrobound.api")
            executor = client.get_executor()
        warm_up()
        call = instrument(np.random.default_rng(seed), rows, 20, assume=ASSUMED, executor=executor)[1]
        start = time.process_time()
        result, seconds = timed(call)
        own = time.process_time() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return (result.lower, result.upper, *result.inner, *result.confidence()), seconds, own, peak


def adjusted(seed, rows, count):
    from against_doubleml import ours, theirs

    seconds, held = np.zeros((2, 2))
    for place, size in enumerate([300, *[rows] * count]):  # the first loads both packages
        study = Study(seed + place, size, 10)
        frame = study.draw(np.random.default_rng(seed + place))
        for side, method in enumerate((ours, theirs)):
            (lower, upper), spent = timed(method, frame, seed + place)
            seconds[side] += spent * (place > 0)
            held[side] += place > 0 and lower <= study.effect <= upper
    return (
        f"adjustment, {rows:,} rows: {seconds[0] / count:.2f} s, {seconds[1] / seconds[0]:.2f}x as fast as DoubleML. "
        f"Of {count} intervals, {held[0]:.0f} of ours and {held[1]:.0f} of theirs held the effect."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["limits", "search", "adjustment"])
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10**6))
    parser.add_argument("--rows", type=int, default=1_000_000)
    options = parser.parse_args()
    seed, rows = options.seed, options.rows
    print(f"seed {seed}; {rows:,} rows, 20 covariates, an instrument, Monotone and Sensitivity", flush=True)
    for limit in LIMITS * ("limits" in options.parts):
        print(apart(limited, seed, rows, limit), flush=True)
    if "search" in options.parts:
        numbers, serial, _, peak = apart(search, seed, rows, "serial")
        print(f"one core: {serial:.1f} s and {peak:.0f} MB (target 60 s and 2,048 MB)", flush=True)
        for kind in ("process pool", "Dask", "Dask without memory trimming"):
            found, seconds, own, _ = apart(search, seed, rows, kind)
            same = "the same numbers" if found == numbers else "OTHER NUMBERS"
            print(
                f"{kind}, two workers: {seconds:.1f} s, {serial / seconds:.2f}x as fast (target 1.6x), {same}. "
                f"The calling process worked for {own:.1f} s.",
                flush=True,
            )
    for size, count in ADJUSTED * ("adjustment" in options.parts):
        print(apart(adjusted, seed, size, count), flush=True)


if __name__ == "__main__":
    main()
