"""The engines by name, and the search that each starts for a problem."""

from __future__ import annotations

import functools
from typing import Literal, Protocol, get_args

from pyrobound.adversarial.paper import PaperSearch
from pyrobound.assumptions import Linear, Range
from pyrobound.engines.composite import Composite
from pyrobound.engines.events import as_outcome
from pyrobound.engines.routes import Routed, exact_relaxation, well_filled
from pyrobound.exact.branching import QUICK
from pyrobound.exact.search import ExactSearch
from pyrobound.problem import Problem
from pyrobound.query import Mean
from pyrobound.solution import Progress, Solution, Staged, Unsuitable

Engine = Literal["auto", "exact", "adversarial", "paper"]


class Steps(Protocol):
    def step(self) -> Progress: ...

    def solution(self, stopped: str) -> Solution: ...


def check_engine(engine: Engine) -> None:
    if engine not in get_args(Engine):
        raise ValueError(f"engine={engine!r} is not available. Choose from {', '.join(map(repr, get_args(Engine)))}.")


def start(problem: Problem, engine: Engine) -> Steps:
    if engine == "paper":
        if not _is_plain_effect(problem):
            raise Unsuitable(
                "engine='paper' bounds average causal effects on one complete sample, under Range and Linear alone. "
                "Use engine='auto'."
            )
        return PaperSearch(problem)
    query, for_mean = problem.encoded, functools.partial(_for_mean, engine)
    if (
        isinstance(query, Mean)
        and query.given is None
        and not problem.restrictions.excesses
        and not as_outcome(problem)
    ):
        return for_mean(problem)
    return Composite(problem, for_mean, functools.partial(_restating, engine))


def _for_mean(engine: Engine, problem: Problem) -> Staged:
    if engine == "exact":
        try:
            for each in set(problem.assumptions) - set(exact_relaxation(problem).assumptions):
                raise Unsuitable(f"it does not use {each!r}")
            return ExactSearch(problem)
        except Unsuitable as reason:
            raise Unsuitable(f"The exact engine cannot bound {problem.query}: {reason}. Use engine='auto'.") from None
    return Routed(problem, exact=engine == "auto")


def _is_plain_effect(problem: Problem) -> bool:
    simple = all(isinstance(each, Range | Linear) for each in problem.assumptions)
    return simple and problem.plain and problem.contrast is not None and problem.contrast.weights == (1, -1)


def _restating(engine: Engine, problem: Problem) -> bool:
    """Whether the exact engine would leave the query to the others, or use less than they do."""
    if engine != "auto":
        return engine != "exact"
    parts = [part for mean in problem.encoded.means() for part in mean.parts]
    relaxation = exact_relaxation(problem.asking(sum(parts[1:], parts[0])))
    try:
        return len(relaxation.assumptions) < len(problem.assumptions) or not well_filled(
            ExactSearch(relaxation, QUICK).reduction
        )
    except Unsuitable:
        return True
