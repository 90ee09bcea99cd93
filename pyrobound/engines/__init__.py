"""The engines by name, and the search that each starts for a problem."""

from __future__ import annotations

import functools
from typing import Literal, Protocol, get_args

from pyrobound.adversarial.paper import PaperSearch
from pyrobound.engines.composite import Composite
from pyrobound.engines.events import as_outcome
from pyrobound.engines.follow_up import FollowUp
from pyrobound.engines.polynomials import WithPolynomials, polynomials
from pyrobound.engines.routes import Routed, exact_relaxation, well_filled
from pyrobound.engines.trends import WithTrends
from pyrobound.engines.windows import near_points
from pyrobound.exact.branching import QUICK
from pyrobound.exact.search import ExactSearch
from pyrobound.neural.search import NeuralSearch, refusal
from pyrobound.problem import Problem
from pyrobound.query import Mean
from pyrobound.relaxations import using
from pyrobound.solution import Progress, Solution, Staged, Unsuitable, Unused

Engine = Literal["auto", "exact", "adversarial", "neural", "paper"]


class Steps(Protocol):
    def step(self) -> Progress: ...

    def solution(self, stopped: str) -> Solution: ...


def check_engine(engine: Engine) -> None:
    if engine not in get_args(Engine):
        raise ValueError(f"engine={engine!r} is not available. Choose from {', '.join(map(repr, get_args(Engine)))}.")


def start(problem: Problem, engine: Engine) -> Steps:
    if (problem.restrictions.missing_odds or problem.restrictions.censored) and engine != "paper":
        return FollowUp(problem, functools.partial(start, engine=engine))
    if engine == "paper":
        if not _is_plain_effect(problem):
            raise Unsuitable(
                "engine='paper' bounds average causal effects on one complete sample, under Range and Linear alone. "
                "Use engine='auto'."
            )
        return PaperSearch(problem)
    # Only the networks can be witnesses of a polynomial. `Keep` has the same loop, around the user's mechanism.
    shaped = polynomials(problem) if engine != "exact" else []
    asked = bool(shaped) or (engine == "neural" and not problem.restrictions.kept)
    if asked and (reason := refusal(problem)):
        if shaped:
            raise Unused(f"{shaped[0]!r} cannot be used, because it needs the networks, and {reason}. Leave it out.")
        raise Unsuitable(f"engine='neural' trains networks, and {reason}. Use engine='auto'.")
    outer = _outer(problem, "auto" if engine == "neural" else engine)
    return NeuralSearch(problem, outer, near_points(problem).problem.encoded) if asked else outer


def _outer(problem: Problem, engine: Engine) -> Staged:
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
    if problem.restrictions.trends:
        return WithTrends(functools.partial(_for_mean, engine), problem)
    routed = functools.partial(Routed, exact=engine == "auto")
    return WithPolynomials(problem, routed) if problem.restrictions.polynomials else routed(problem)


def _is_plain_effect(problem: Problem) -> bool:
    simple = using(problem, "linear") is problem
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
