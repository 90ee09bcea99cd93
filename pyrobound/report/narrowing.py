"""The bounds under each of some further assumptions, ranked by their width."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import MISSING, dataclass, fields
from typing import Any

import pandas as pd

from pyrobound.assumptions import Assumption
from pyrobound.construction import Claim, Claims, claims_in, with_claims
from pyrobound.isolation import isolated
from pyrobound.problem import Problem
from pyrobound.query import Comparison
from pyrobound.report.advice import candidates_for
from pyrobound.report.binding import SAME
from pyrobound.report.bounds import Bounds, Refuted
from pyrobound.report.table import BoundsTable
from pyrobound.solution import Interval, Solution

Candidates = Iterable[Claims] | Mapping[str, Claims] | Claim

AS_STATED = "no further assumption"
CAUTION = "Choose an assumption for what is known of the subject, and never for the bounds that it gives."


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Narrowing(BoundsTable):
    """The result itself, then the candidates from the narrowest, then those that the data refute.

    `unusable` has the reason for each candidate that gave no bounds.
    """

    unusable: Mapping[str, str]

    def to_frame(self, *arguments: Any, **options: Any) -> pd.DataFrame:
        """As for any table, with each interval's `width`."""
        frame = super().to_frame(*arguments, **options)
        frame.insert(2, "width", frame["upper"] - frame["lower"])
        return frame

    @property
    def _verdicts(self) -> list[str]:
        return [*(f"No bounds under {name}: {reason}" for name, reason in self.unusable.items()), CAUTION]


def narrowing(
    result: Bounds,
    problem: Problem,
    solution: Solution,
    candidates: Candidates | None,
    solve: Callable[[Problem], Bounds],
) -> Narrowing:
    found, unusable = dict[str, Bounds | Refuted](), {}
    for name, claims in _named(candidates_for(problem, solution) if candidates is None else candidates):
        try:
            with isolated():
                posed = with_claims(problem, claims)
            found[name] = _consistent(solve(posed), result, _relaxes(posed, problem))
        except Refuted as error:
            found[name] = error
        except ValueError as reason:
            unusable[name] = str(reason)

    def rank(name: str) -> tuple[bool, float]:
        entry = found[name]
        return (False, entry.upper - entry.lower) if isinstance(entry, Bounds) else (True, math.inf)

    entries: dict[Any, Bounds | Refuted] = {AS_STATED: result} | {name: found[name] for name in sorted(found, key=rank)}
    return Narrowing(entries, pd.Index(list(entries), name="also assuming"), result.query, unusable=unusable)


def _relaxes(posed: Problem, problem: Problem) -> bool:
    """Whether a candidate takes the place of a default range, and so may rightly allow more."""
    return not all(problem.range(name).holds(posed.range(name)) for name in problem.data.columns)


def _consistent(found: Bounds, result: Bounds, relaxed: bool) -> Bounds:
    """More assumptions allow fewer values. Bounds that cross, or that disagree, come back as their span instead."""
    if relaxed or result.status == "unchecked" or found.status == "unconverged":
        return found
    bounds, wide = Interval(found.lower, found.upper), result.confidence(cover="set")
    if not wide.holds(bounds, SAME * max((abs(end) for end in wide if math.isfinite(end)), default=0.0)):
        raise ValueError(
            f"It gives {bounds}, which reaches outside the result's own confidence interval, {wide}. It may conflict "
            "with the data or the other assumptions, or no solver may be able to use them all together."
        )
    return found


def _named(candidates: Candidates) -> list[tuple[str, list[Claim]]]:
    """All are checked before the first is worked on."""
    if isinstance(candidates, Mapping):
        named = [(str(name), claims_in(each)) for name, each in candidates.items()]
    else:
        listed = [candidates] if isinstance(candidates, Assumption | Comparison | str) else candidates
        named = [(" and ".join(map(_as_called, claims)), claims) for claims in map(claims_in, listed)]
    if any(name == AS_STATED or not claims for name, claims in named):
        raise ValueError(
            f"The row {AS_STATED!r} is the result itself. Give each candidate another name, and at least one "
            "assumption."
        )
    return named


def _as_called(claim: Claim) -> str:
    """As a user would write it: names by position, and no defaults."""
    if isinstance(claim, Comparison):
        return str(claim)
    given = [(at, value) for at in fields(claim) if (value := getattr(claim, at.name)) != at.default]  # type: ignore[arg-type]
    named = [isinstance(value, str) and at.default is MISSING and not at.kw_only for at, value in given]
    parts = (f"{at.name}=" * (not bare) + repr(value) for (at, value), bare in zip(given, named, strict=True))
    return f"{type(claim).__name__}({', '.join(parts)})"
