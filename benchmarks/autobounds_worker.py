"""Solve one problem with autobounds. `against_autobounds.py` runs this in the peer's own environment."""

import contextlib
import io
import json
import multiprocessing
import sys
import time
import types

import pandas as pd
from autobounds import DAG, ProgramUtils, causalProblem


def main():
    job = json.load(sys.stdin)
    if not job["waits"]:
        # It sleeps between looks at its solvers' logs. Waking as they finish leaves only its own work.
        def wait(_):
            for solver in multiprocessing.active_children():
                solver.join()

        ProgramUtils.time = types.SimpleNamespace(time=time.time, sleep=wait)
    data, start = pd.DataFrame(job["data"]), time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()):
        problem = causalProblem(DAG(job["edges"], job["hidden"]), job["levels"])
        problem.load_data(data)
        problem.set_estimand(problem.E("Y(X=1)") - problem.E("Y(X=0)"))
        lower, upper, *_ = problem.write_program().run_scip(verbose=False, theta=1e-5)
    print(json.dumps({"seconds": time.perf_counter() - start, "ends": [lower.get("dual"), upper.get("dual")]}))


if __name__ == "__main__":
    main()
