"""The search as a loop that the caller drives, in the manner of Pyro's `SVI`."""

from __future__ import annotations

import functools
import math
import time
from dataclasses import replace
from typing import Any

from tqdm.auto import tqdm

from pyrobound.construction import Claims, Frames, Sharing, Source
from pyrobound.deadline import OutOfTime, check_deadline, until
from pyrobound.engines import Engine, check_engine, start
from pyrobound.isolation import isolated
from pyrobound.problem import Problem
from pyrobound.query import Mean, Query
from pyrobound.report.bounds import Refuted
from pyrobound.report.solved import Solved
from pyrobound.solution import EVERYTHING, Progress, Solution, grade

# Work that ends sooner than this, in seconds, shows no progress bar.
QUIET_SECONDS = 1.0


def check_time_limit(time_limit: float | None) -> float:
    if time_limit is not None and not time_limit >= 0:
        raise ValueError(f"time_limit={time_limit!r} is not a number of seconds. Give zero or more, or leave it out.")
    return math.inf if time_limit is None else time_limit


class Loop:
    """One problem's search."""

    def __init__(self, problem: Problem, engine: Engine) -> None:
        if problem.refuted:
            raise Refuted(problem.refuted, functools.partial(_solve_clipped, problem, engine))
        with isolated(problem.device):
            self.problem, self._engine, self._search = problem, engine, start(problem, engine)
        self._history: list[Progress] = []

    @staticmethod
    def source(model: Any, data: Frames, engine: Engine, sharing: Sharing | None = None, **options: Any) -> Source:
        check_engine(engine)
        if engine == "paper" and sharing == "cause":
            raise ValueError("engine='paper' has one latent site for each c-component. Leave out sharing='cause'.")
        if engine == "paper" and str(options.get("device", "cpu")) != "cpu":
            raise ValueError("engine='paper' runs only on the CPU. Leave out device=.")
        return Source(model, data, sharing=sharing or ("component" if engine == "paper" else "cause"), **options)

    def step(self) -> Progress:
        """Do one short piece of the work."""
        with isolated(self.problem.device):
            return self._step()

    def _step(self) -> Progress:
        self._history.append(self._search.step())
        return self._history[-1]

    def result(self) -> Solved:
        """The bounds. Before its last step, the adversarial engine gives the outer interval."""
        found = self._result("the result was taken before the last step")
        found._solution.require_used()
        return found

    def run(self, time_limit: float | None = None, progress: bool | None = None) -> Solved:
        """Step until the end, the time limit or Ctrl-C, and give the result."""
        deadline, stopped = time.time() + check_time_limit(time_limit), "time limit"
        hidden, delay = (None, QUIET_SECONDS) if progress is None else (not progress, 0)
        layout = "pyrobound: step {n} [{elapsed}] {desc}"
        try:
            with (
                isolated(self.problem.device),
                until(deadline),
                tqdm(disable=hidden, delay=delay, leave=False, bar_format=layout) as bar,
            ):
                while time.time() < deadline:
                    state = self._step()
                    if state.done:
                        stopped = "converged"
                        break
                    bar.set_description_str(f"{state.stage}, within {state.interval}", refresh=False)
                    bar.update()
        except KeyboardInterrupt:
            stopped = "interrupted"
        except OutOfTime:
            pass
        return self._result(stopped)

    def _result(self, stopped: str) -> Solved:
        if stopped != "converged":
            check_deadline()
        with isolated():
            solution = _labelled(self.problem, self._search.solution(stopped))
        return Solved.unless_refuted(self.problem, solution, self._history, functools.partial(_solve, self._engine))


class AdversarialBound(Loop):
    """The loop inside `pyrobound.bound`, which documents the arguments. `engine=` lets it drive the others too.

    With `engine="neural"` or `"paper"`, each step also gives both ends' `objective`, `constraint` and `multiplier`.

    >>> import pandas as pd, pyrobound as pb
    >>> data = pd.DataFrame({"x": [0, 0, 1, 1], "y": [0, 1, 0, 1], "n": [30, 20, 10, 40]})
    >>> search = AdversarialBound("x -> y; x <-> y", data, pb.ace("x", "y"), counts="n")
    >>> while not search.step().done:
    ...     pass
    >>> search.result()
    Bounds(E[y | do(x=1)] - E[y | do(x=0)] in [-0.3, 0.7], sharp)
    """

    def __init__(
        self,
        model: Any,
        data: Frames,
        query: Query,
        *,
        assume: Claims = (),
        engine: Engine = "adversarial",
        **options: Any,
    ) -> None:
        with isolated():
            super().__init__(self.source(model, data, engine, **options).pose(query, assume), engine)


def _labelled(problem: Problem, solution: Solution) -> Solution:
    """A subsample's answer is an estimate. Of all the rows it proves only what the ranges do."""
    if not problem.subsample:
        return solution
    query, answer = problem.encoded, solution.answer
    point, proven = answer.lower == answer.upper, solution.status in ("sharp", "certified")
    return replace(
        solution,
        outer=(problem.span(query.expression) if isinstance(query, Mean) else EVERYTHING).hull(solution.outer),
        status=grade(fitted=True, identified=point, attained=False) if proven else solution.status,
        stopped="interrupted" if solution.stopped == "interrupted" else "subsample",
        notes=(problem.subsample, *solution.notes),
    )


def _solve(engine: Engine, problem: Problem) -> Solution:
    with isolated(problem.device):
        search = start(problem, engine)
        while not search.step().done:
            pass
        return _labelled(problem, search.solution("converged"))


def _solve_clipped(problem: Problem, engine: Engine) -> Solved:
    solution = _solve(engine, problem)
    note = "Values outside a declared range were moved to its nearer limit."
    return Solved.of(problem, replace(solution, notes=(*solution.notes, note)), again=functools.partial(_solve, engine))
