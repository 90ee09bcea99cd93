"""Loss to follow-up, restated as problems that every other engine takes.

Rows that are lost at random pass their weight to rows like them, and the rest stay missing, above any lower limit.

With a limit gamma on the odds, the lost values have the distribution of the recorded ones times a factor between
1 / gamma and gamma. Where the query is monotone, each end is at the factor that is furthest its way. For any query, a
share 1 / gamma of the lost rows is missing at random, and the rest may be anything.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pyrobound.assumptions import Assumption, restrictions_of
from pyrobound.engines.arithmetic import is_point
from pyrobound.engines.directions import directions, without_exclusions
from pyrobound.engines.fractions import payoffs
from pyrobound.engines.horizon import Horizon
from pyrobound.engines.intersection import all_prove, intersect, tightest
from pyrobound.engines.records import joined_ends
from pyrobound.fitting import held_out
from pyrobound.fitting.dropout import Dropout
from pyrobound.fitting.transfers import reweighted
from pyrobound.graphs.identify import hedge
from pyrobound.manski.outer import widest
from pyrobound.problem import Problem
from pyrobound.query import Mean
from pyrobound.relaxations import RECORDS, kinds, using
from pyrobound.solution import (
    ENDS,
    EVERYTHING,
    SIGNS,
    End,
    Interval,
    Solution,
    Staged,
    Status,
    Unused,
    missing_note,
)


@dataclass(frozen=True, eq=False)
class Completed:
    """A problem whose bounds hold for the one that was asked, at these `ends`."""

    problem: Problem
    ends: tuple[End, ...] = ENDS
    fitted: bool = False
    relaxed: bool = False  # its witnesses need not obey all that was assumed
    notes: tuple[str, ...] = ()
    relied_on: tuple[str, ...] = ()


def _without(problem: Problem, kind: str, name: str) -> Problem:
    return problem.assuming(lambda each: name not in getattr(restrictions_of([each]), kind))


def _dropout(problem: Problem, name: str, given: frozenset[str], stated: str) -> Dropout:
    for each in (each for each in problem.assumptions if kinds(each) & RECORDS):
        raise Unused(f"{stated} cannot be used, because it reweights the rows whose shares {each!r} limits. Drop one.")
    if len(problem.samples) > 1:
        raise Unused(f"{stated} cannot be used, because there are several studies. Pass one.")
    options = name, problem.data.ordered(given), problem.treatments, problem.fitting
    return problem.data.once(("dropout", *options), lambda: Dropout(problem.data, *options))


def _missing(problem: Problem) -> list[Completed]:
    data, odds = problem.data, problem.restrictions.missing_odds
    rest = problem.assuming(lambda each: "missing_odds" not in kinds(each))
    if not (names := data.ordered(data.incomplete.intersection(odds))):
        return [Completed(rest)]
    name, stated = names[0], f"MissingAtRandom({names[0]!r})"
    if len(names) > 1:
        raise Unused(
            f"{stated} cannot be used, because only one variable can be missing at random, and {names[1]!r} is too. "
            "Drop one."
        )
    if name in problem.restrictions.censored:
        raise Unused(f"{stated} cannot be used, because {name} is censored. Give those rows a time of 0, and no event.")
    dropout, gamma = _dropout(problem, name, frozenset(data.columns) - {name}, stated), odds[name]
    share = data.weight @ np.isnan(data.values[name])
    notes: tuple[str, ...] = (
        f"{name} is missing in {share:.1%} of the data, and similar rows are reweighted to represent those.",
    )
    rows = data.once((dropout, gamma), lambda: reweighted(data, [replace(dropout.at_random, moved=1 / gamma)]))
    free = (
        f"In {1 - 1 / gamma:.0%} of those rows, {name} may take any value. That is a weaker assumption than the limit "
        "gamma, so the sharp bounds may be narrower."
    )
    partly = Completed(rest.with_data(rows), ENDS, dropout.fitted, gamma > 1, (*notes, *[free] * (gamma > 1)))
    direction = None if gamma == 1 or problem.restrictions.censored or problem.rangeless else directions(problem, name)
    if direction is None or not dropout.shows_tail(gamma):
        return [partly]

    def moves_with_rows(assumption: Assumption) -> bool:
        """Whether the bounds under it are sure to follow each row's value too."""
        added = restrictions_of([assumption])
        alone = graph == problem.graph and not problem.restrictions.gammas and len(problem.restrictions.trends) == 1
        trends = all(alone and (at.variable, {at.treatment}) == (name, problem.treatments) for at in added.trends)
        return trends and problem.treatments.issuperset(added.gammas)

    graph = without_exclusions(problem, name)
    plain = using(rest, "gammas", "trends").assuming(moves_with_rows)
    dropped = [each for each in rest.assumptions if each not in plain.assumptions]
    weaker = bool(dropped) or (graph != problem.graph and any(hedge(graph, at, [name]) for at in problem.treatments))
    notes += (
        "Under this limit on missingness, a witness need not satisfy instruments, shape restrictions or comparisons.",
    ) * weaker
    plain, found = replace(plain, graph=graph), [partly] * (weaker or bool(plain.restrictions.trends))
    for end in ENDS:
        rows = reweighted(data, [dropout.tilted(SIGNS[end] * direction, gamma)])
        found.append(
            Completed(plain.with_data(rows), (end,), dropout.ranked_by_fit, weaker or graph != rest.graph, notes)
        )
    return found


def _censored(problem: Problem) -> list[Completed]:
    data, restrictions = problem.data, problem.restrictions
    name = data.ordered(restrictions.censored)[0]
    rest, limits, stated = _without(problem, "censored", name), problem.range(name), f"Censored({name!r})"
    horizon, fitted, notes = Horizon.of(problem, name) if name in problem.involved else Horizon(), False, []
    declared = name in restrictions.ranges or name in problem.rangeless
    relied_on = [] if declared else [f"{name} is at least {limits.lower:.6g}, and has no upper limit"]
    if restrictions.censored[name] and name in problem.involved:
        given = problem.involved - problem.graph.descendants(name)
        if later := sorted(problem.involved - given - {name}):
            raise Unused(
                f"{stated} cannot be used at random, because the query needs its effect {later[0]!r}. "
                "Set at_random=False."
            )
        dropout = _dropout(problem, name, given, stated)
        rest = rest.with_data(
            data.once((dropout, horizon.time), lambda: reweighted(data, dropout.uncensored(horizon.time)))
        )
        fitted = dropout.fitted and rest.data is not data
        if data.incomplete & given or np.isnan(data.followed(name)).any():
            relied_on.append(f"{name} is censored at random among the rows that miss the same values")
    rest = horizon.restate(rest, name, limits)
    if share := rest.data.weight @ np.isnan(rest.data.values[name]):
        if name in problem.rangeless and math.isinf(limits.upper - limits.lower):
            raise Unused(
                f"{stated} leaves {share:.1%} of the times without an upper limit, so they cannot enter an equation. "
                f"Declare a finite Range({name!r}, low, high)."
            )
        when = "when follow-up ends" if restrictions.censored[name] else "too early for the query"
        notes.append(f"{share:.1%} of the units are lost {when}. Their {name} may be any later time.")
    notes += filter(None, [horizon.note(name)])
    return [Completed(rest, ENDS, fitted, False, tuple(notes), tuple(relied_on))]


def _no_fit(problem: Problem) -> Interval:
    single = isinstance(problem.encoded, Mean) and problem.encoded.given is None and not problem.samples[0].randomized
    return widest(problem) if single else payoffs(problem)


class FollowUp(Staged):
    """`start` gives the search of a problem that says less of its losses."""

    def __init__(self, problem: Problem, start: Callable[[Problem], Any]) -> None:
        super().__init__()
        self.problem = problem
        self._parts = _missing(problem) if problem.restrictions.missing_odds else _censored(problem)
        self._searches = [start(each.problem) for each in self._parts]
        self._so_far, self._attained = EVERYTHING, None

    @property
    def so_far(self) -> Interval:
        return self._so_far

    @property
    def attained(self) -> Interval | None:
        return self._attained

    def _run(self) -> Generator[str]:
        for part, search in zip(self._parts, self._searches, strict=True):
            while not (state := search.step()).done:
                if part.ends == ENDS:
                    self._so_far, self._attained = state.interval, state.attained
                yield state.stage

    def solution(self, stopped: str) -> Solution:
        found = [self._read(part, at.solution(stopped)) for part, at in zip(self._parts, self._searches, strict=True)]
        if len(found) > 1:
            *others, lower, upper = found
            # Trends that fail at the most extreme lost values may hold at others.
            failed = others and (lower.refuted or upper.refuted)
            found = others if failed else [*others, joined_ends(self.problem, lower, upper)]
        return found[0] if len(found) == 1 else _tighter(self.problem, found)

    def _read(self, part: Completed, found: Solution) -> Solution:
        """A part's solution, in the terms of the problem that was asked."""
        problem, censored = part.problem, self.problem.restrictions.censored
        # A solver that does not know the lower limits has witnesses that may pass them.
        floors = any(np.isfinite(each).any() for each in problem.data.floors.values())
        if found.status == "sharp" and (part.relaxed or floors) and not is_point(found.answer):
            found = replace(found, status="certified")
        if part.fitted:
            status: Status = "estimated" if is_point(found.answer) else "searched"
            status = "unconverged" if found.status == "unconverged" else status
            found = replace(
                found, status=status, outer=_no_fit(self.problem).hull(found.answer, found.inner), recheck=None
            )
        weights = functools.partial(held_out.of_dropout, self.problem.data, problem.data)
        stale = [missing_note(problem.data, name) for name in censored]
        return replace(
            found,
            notes=(*part.notes, *(each for each in found.notes if each not in stale)),
            relied_on=(*part.relied_on, *found.relied_on),
            rows={**({} if problem.samples[0].randomized else dict.fromkeys(ENDS, problem.data)), **found.rows},
            fits=(*found.fits, weights) if part.fitted else found.fits,
            restated=problem.encoded if found.restated is None else found.restated,
            scores=None,
            mixtures=None,
        )


def _tighter(problem: Problem, found: Sequence[Solution]) -> Solution:
    """Each end of whichever is tighter there. The first has all the assumptions, and speaks for them."""
    lower, upper = (min(found, key=lambda each: SIGNS[end] * getattr(each.answer, end)) for end in ENDS)
    both = joined_ends(problem, lower, upper)
    return replace(
        both,
        outer=intersect([each.outer for each in found]).hull(both.answer),
        sampling=tightest(found),
        recheck=functools.partial(all_prove, found),
        refuted=found[0].refuted,
        unused=found[0].unused,
    )
