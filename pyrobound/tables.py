"""Many bounds from one reading of the model and the data."""

from __future__ import annotations

import inspect
import itertools
import math
import time
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any

import pandas as pd

from pyrobound.construction import Claim, Claims, Source, claims_in
from pyrobound.diagrams.family import Family, pose_family
from pyrobound.diagrams.union import class_bounds
from pyrobound.engines import Engine
from pyrobound.graphs import MarkedGraph, parse
from pyrobound.infer import Loop, check_time_limit
from pyrobound.isolation import isolated
from pyrobound.parallel import Runner, entry
from pyrobound.problem import Problem
from pyrobound.query import Query
from pyrobound.query.curves import place_on_curve
from pyrobound.report.bounds import Bounds, Refuted
from pyrobound.report.solved import Solved
from pyrobound.report.table import BoundsTable, Sweep
from pyrobound.solution import Contradiction

# Halvings of the step in which a sweep tips. They place it to a thousandth of that step.
HALVINGS = 10


@dataclass(frozen=True)
class Session:
    """Its bounds share their fits, one time limit and any executor."""

    source: Source
    runner: Runner

    @classmethod
    def open(
        cls,
        model: Any,
        data: Any,
        engine: Engine = "auto",
        time_limit: float | None = None,
        progress: bool | None = None,
        executor: Executor | None = None,
        **options: Any,
    ) -> Session:
        runner = Runner(engine, progress, time.time() + check_time_limit(time_limit), executor)
        return cls(Loop.source(parse(model) if isinstance(model, str) else model, data, engine, **options), runner)

    def pose(self, query: Query, assume: Claims) -> Problem | Family:
        with isolated():
            if isinstance(self.source.model, MarkedGraph):
                return pose_family(self.source, query, assume)
            return self.source.pose(query, assume)

    def bound(self, posed: Problem | Family) -> Bounds:
        if isinstance(found := self.solve([posed])[0], Refuted):
            raise found
        return found

    def solve(self, posed: Sequence[Problem | Family]) -> list[Bounds | Refuted]:
        problems = [each.problems if isinstance(each, Family) else [each] for each in posed]
        outcomes = iter(self.runner.all(list(itertools.chain(*problems))))
        found = [
            _united(each, [next(outcomes) for _ in each.problems])
            if isinstance(each, Family)
            else entry(next(outcomes))
            for each in posed
        ]
        for each in found:
            if isinstance(each, Solved):
                each._solution.require_used()
        return found

    def entries(self, asked: Mapping[Any, tuple[Query, Claims]]) -> dict[Hashable, Bounds | Refuted]:
        """Every entry is checked before the first is worked on."""
        if not asked:
            raise ValueError("There is nothing to bound: the list is empty. Give at least one entry.")
        return dict(zip(asked, self.solve([self.pose(*each) for each in asked.values()]), strict=True))

    def table(self, queries: Sequence[Query] | Mapping[Any, Query], assume: Claims) -> BoundsTable:
        named, claims = dict(queries if isinstance(queries, Mapping) else enumerate(queries)), claims_in(assume)
        entries = self.entries({key: (query, claims) for key, query in named.items()})
        if isinstance(queries, Mapping):
            return BoundsTable(entries, pd.Index(list(named), tupleize_cols=False))
        return BoundsTable(entries, *_labels(queries))


def _united(family: Family, outcomes: Sequence[Any]) -> Bounds | Refuted:
    """That a diagram cannot meet the assumptions rules it out, and not the others."""
    for problem, outcome in zip(family.problems, outcomes, strict=True):
        if not isinstance(outcome, Bounds | Refuted | Contradiction):
            outcome.add_note(f"This is in the diagram {problem.reading.graph}, which the graph allows.")
            raise outcome
    try:
        return class_bounds(family, outcomes)
    except Refuted as error:
        return error


def _labels(queries: Sequence[Query]) -> tuple[pd.Index, str]:
    """The doses, thresholds or levels, and their curve, if the queries differ only in that; or else the queries."""
    places = [place_on_curve(query) for query in queries]
    if None in places or len(curves := {each[:2] for each in places if each}) != 1:
        return pd.Index([str(query) for query in queries], name="query"), ""
    ((subject, axis),) = curves
    return pd.Index([each[2] for each in places if each], name=axis, tupleize_cols=False), subject


def ladder(
    model: Any, data: Any, query: Query, steps: Iterable[Claim], *, assume: Claims = (), **options: Any
) -> BoundsTable:
    """What each assumption buys: the bounds under `assume`, and then as each of `steps` is added in turn.

    The other arguments are those of `bound`.

    >>> import pandas as pd, pyrobound as pb
    >>> data = pd.DataFrame({"x": [0, 0, 1, 1], "y": [0, 1, 0, 1], "n": [30, 20, 10, 40]})
    >>> table = ladder("x -> y; x <-> y", data, pb.ace("x", "y"), [pb.Monotone("y", "x")], counts="n")
    >>> table.to_frame()["lower"].round(9).tolist()
    [-0.3, 0.0]
    """
    held, added = claims_in(assume), claims_in(steps)
    entries = Session.open(model, data, **options).entries(
        {count: (query, [*held, *added[:count]]) for count in range(len(added) + 1)}
    )
    labels = ["the graph" + " and assume=" * bool(held), *(f"+ {step}" for step in added)]
    return BoundsTable(entries, pd.Index(labels, name="assumes"), str(query))


def sweep(
    model: Any,
    data: Any,
    query: Query,
    vary: Callable[[float], Claims],
    values: Iterable[float],
    *,
    threshold: float = 0.0,
    assume: Claims = (),
    **options: Any,
) -> Sweep:
    """The bounds under `vary(value)` for each value, and the value at which they start to hold `threshold`.

    The other arguments are those of `bound`.

    >>> import pandas as pd, pyrobound as pb
    >>> data = pd.DataFrame({"x": [0, 0, 1, 1], "y": [0, 1, 0, 1], "n": [30, 20, 10, 40]})
    >>> vary = lambda gamma: pb.Sensitivity("x", gamma)
    >>> sweep("x -> y; x <-> y", data, pb.ace("x", "y"), vary, [1, 4, 16], counts="n").verdict
    'The answer is above 0 unless gamma exceeds 3.'
    """
    if not callable(vary):
        raise TypeError("sweep needs a function of the number, such as lambda gamma: Sensitivity('x', gamma).")
    session, held, grid = Session.open(model, data, **options), claims_in(assume), sorted({*map(float, values)})
    name = next(iter(inspect.signature(vary).parameters), "value")

    def asked(value: float) -> tuple[Query, Claims]:
        return query, [*held, *claims_in(vary(value))]

    def side(found: Bounds | Refuted) -> float:
        """One above the threshold, minus one below it, zero if the bounds hold it, and NaN if there are none."""
        return (found.lower > threshold) - (found.upper < threshold) if isinstance(found, Bounds) else math.nan

    entries = session.entries({value: asked(value) for value in grid})
    sides = {value: at for value in grid if not math.isnan(at := side(entries[value]))}
    changes = [pair for pair in itertools.pairwise(sides) if sides[pair[0]] != sides[pair[1]]]
    words = {1: f"is above {threshold:g}", -1: f"is below {threshold:g}", 0: f"can be {threshold:g}"}
    tipping, verdict = math.nan, f"The data refute every {name} tried."
    if changes:
        sure, unsure = changes[0] if sides[changes[0][0]] else changes[0][::-1]
        sign = sides[sure]
        for _ in range(HALVINGS):
            middle = (sure + unsure) / 2
            sure, unsure = (
                (middle, unsure) if side(session.entries({middle: asked(middle)})[middle]) == sign else (sure, middle)
            )
        tipping, beyond = sure, "exceeds" if unsure > sure else "is under"
        verdict = f"The answer {words[int(sign)]} unless {name} {beyond} {tipping:.3g}."
    elif sides:
        verdict = f"The answer {words[int(sides[min(sides)])]} at every {name} tried that the data allow."
    labels = pd.Index(grid, name=name)
    return Sweep(entries, labels, str(query), threshold=threshold, tipping_point=tipping, verdict=verdict)
