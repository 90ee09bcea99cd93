"""Time pyrobound and autobounds (github.com/duarteguilherme/autobounds) on the same discrete problems.

    python benchmarks/against_autobounds.py PEER_PYTHON [--limit 30] [--seed 0]

PEER_PYTHON is an interpreter that can import autobounds. Imports are timed for neither.
"""

import argparse
import json
import os
import signal
import subprocess
import tempfile
import timeit
from pathlib import Path

import numpy as np
from discrete_models import Network

import pyrobound as pb

INSTRUMENT = {"u": "", "z": "", "x": "z u", "y": "x u"}
# Each has the variables' parents, their levels where not two, and the rows of a sample where not the population.
PROBLEMS = {
    "confounded pair": ({"u": "", "x": "u", "y": "x u"}, {}, None),
    "binary instrument": (INSTRUMENT, {}, None),
    "instrument, 3 levels each": (INSTRUMENT, dict.fromkeys("zxy", 3), None),
    "instrument, 4 levels each": (INSTRUMENT, dict.fromkeys("zxy", 4), None),
    "instrument in 4 strata": ({"u": "", "c": "", "z": "c", "x": "c z u", "y": "c x u"}, {"c": 4}, None),
    "two instruments, sampled": ({"u": "", "z": "", "w": "", "x": "z w u", "y": "x u"}, {}, 20_000),
    "stand-in instrument": ({"u1": "", "u2": "", "z": "u1", "x": "u1 u2", "y": "x u2"}, {}, None),
    "confounded mediator": ({"u": "", "x": "u", "m": "x u", "y": "m"}, {}, None),
    "front door, 3 levels": ({"u": "", "x": "u", "m": "x", "y": "m u"}, dict.fromkeys("my", 3), None),
    "napkin": ({"u1": "", "u2": "", "w": "u1 u2", "r": "w", "x": "r u1", "y": "x u2"}, {}, None),
}
REPEATS = 3


def peer(python, model, data, waits, limit):
    """The peer's time and ends, or why there are none."""
    job = {
        "edges": ", ".join(f"{parent} -> {name}" for name, of in model.parents.items() for parent in of).upper(),
        "hidden": ",".join(name for name in model.parents if name not in model.seen).upper(),
        "levels": {name.upper(): model.levels[name] for name in model.seen},
        "data": data[model.seen].rename(columns=str.upper).assign(prob=data.n / data.n.sum()).to_dict("list"),
        "waits": waits,
    }
    command, pipes = [python, Path(__file__).resolve().with_name("autobounds_worker.py")], subprocess.PIPE
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(
            command, stdin=pipes, stdout=pipes, stderr=pipes, cwd=folder, text=True, process_group=0
        ) as run,
    ):
        try:
            output, errors = run.communicate(json.dumps(job), timeout=limit)
        except subprocess.TimeoutExpired:
            os.killpg(run.pid, signal.SIGKILL)
            return f"unfinished at {limit:g} s"
    if run.returncode:
        return f"failed: {errors.splitlines()[-1][:60]}"
    found = json.loads(output.splitlines()[-1])
    return "found infeasible" if None in found["ends"] else found


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("python")
    parser.add_argument("--limit", type=float, default=30)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    print("| problem | pyrobound | ratio, as shipped | ratio, without its waits | largest gap between ends |")
    for name, (parents, levels, rows) in PROBLEMS.items():
        rng = np.random.default_rng(options.seed)
        model = Network(rng, {child: of.split() for child, of in parents.items()}, **levels)
        data = model.frame(rows, rng)

        def ours(model=model, data=data):
            return pb.bound(model.graph, data, pb.ace("x", "y", 1, 0), counts="n", progress=False)

        result, seconds = ours(), min(timeit.repeat(ours, number=1, repeat=REPEATS))
        shipped = peer(options.python, model, data, True, options.limit)
        if isinstance(shipped, str):
            print(f"| {name} | {1000 * seconds:.0f} ms, {result.status} | {shipped} | | |", flush=True)
            continue
        bare = [peer(options.python, model, data, False, options.limit) for _ in range(REPEATS)]
        fastest = min((each["seconds"] for each in bare if isinstance(each, dict)), default=np.nan)
        gap = np.abs(np.subtract(shipped["ends"], result.outer)).max()
        ratios = f"{shipped['seconds'] / seconds:.0f}x | {fastest / seconds:.1f}x"
        print(f"| {name} | {1000 * seconds:.0f} ms, {result.status} | {ratios} | {gap:.0e} |", flush=True)


if __name__ == "__main__":
    main()
