"""Many bounds from one reading of the model and the data."""

from __future__ import annotations

import functools
import inspect
import itertools
import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd
import scipy

from pyrobound.assumptions import PartialR2
from pyrobound.construction import Claim, Claims, Source, claims_in
from pyrobound.diagrams.family import Family, pose_family
from pyrobound.diagrams.union import class_bounds
from pyrobound.engines import Engine
from pyrobound.estimated.strengths import Calibration, classical_robustness, limited_variable
from pyrobound.graphs import MarkedGraph, parse
from pyrobound.infer import Loop, check_time_limit
from pyrobound.inference.margins import require_level
from pyrobound.isolation import isolated
from pyrobound.parallel import Runner, entry
from pyrobound.problem import Problem
from pyrobound.query import Query
from pyrobound.query.curves import place_on_curve
from pyrobound.report.bounds import Bounds, Refuted
from pyrobound.report.plots import confidence_label
from pyrobound.report.solved import Solved
from pyrobound.report.table import BoundsTable, Contour, Sweep
from pyrobound.solution import Contradiction, Interval
from pyrobound.subsampling import Subsampling

Entries = dict[Any, Bounds | Refuted]

# A tipping point is placed to this share of its step, which is also within twice that share of itself and so past the
# last digit that a verdict prints. At zero, the search stops at the second share of the step.
PLACED, FINEST = 1e-3, 1e-6
# The partial R² that a search for a robustness value tries in turn. Most such values are small.
SHARES = (0.0, 0.01, 0.05, 0.1, 0.15, 0.2, 0.3, 0.5, 0.75, 0.9, 0.9999)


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

    @functools.cached_property
    def _schedule(self) -> Subsampling:
        return Subsampling(self.source, self.runner)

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

    def entries(self, asked: Mapping[Any, tuple[Query, Claims]]) -> Entries:
        """Every entry is checked before the first is worked on."""
        if not asked:
            raise ValueError("There is nothing to bound: the list is empty. Give at least one entry.")
        found = self._schedule.solve(
            lambda source: [replace(self, source=source).pose(*each) for each in asked.values()],
            lambda runner, posed: replace(self, runner=runner).solve(posed),
        )
        return dict(zip(asked, found, strict=True))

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
    """How much each assumption narrows the bounds: those under `assume`, and then as each of `steps` is added in turn.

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
    labels = ["the graph" + " and the base assumptions" * bool(held), *(f"+ {step}" for step in added)]
    return BoundsTable(entries, pd.Index(labels, name="assumes"), str(query))


def sweep(
    model: Any,
    data: Any,
    query: Query,
    vary: Callable[[float], Claims],
    values: Iterable[float],
    *,
    threshold: float = 0.0,
    confidence: float | None = 0.95,
    assume: Claims = (),
    **options: Any,
) -> Sweep:
    """The bounds under `vary(value)` for each value, and where they and their confidence interval reach `threshold`.

    `confidence` is that interval's level, or None to save the work. The other arguments are those of `bound`.

    >>> import pandas as pd, pyrobound as pb
    >>> data = pd.DataFrame({"x": [0, 0, 1, 1], "y": [0, 1, 0, 1], "n": [300, 200, 100, 400]})
    >>> vary = lambda gamma: pb.Sensitivity("x", gamma)
    >>> found = sweep("x -> y; x <-> y", data, pb.ace("x", "y"), vary, [1, 4, 16], counts="n")
    >>> found.verdict, round(found.confidence_tipping_point, 1)
    ('The answer is above 0 unless gamma exceeds 3.', 2.6)
    """
    if not callable(vary):
        raise TypeError("sweep needs a function of the number, such as lambda gamma: Sensitivity('x', gamma).")
    _check_level(confidence)
    session, held = Session.open(model, data, **options), claims_in(assume)

    def solved(values: Iterable[float]) -> Entries:
        return session.entries({value: (query, [*held, *claims_in(vary(value))]) for value in values})

    name = next(iter(inspect.signature(vary).parameters), "value")
    return _swept(solved(sorted({*map(float, values)})), solved, name, query, threshold, confidence)


def _check_level(level: float | None) -> None:
    if level is not None:
        require_level(level, "confidence")


def _swept(
    entries: Entries,
    solved: Callable[[Iterable[float]], Entries],
    name: str,
    query: Query,
    threshold: float,
    level: float | None,
) -> Sweep:
    """`solved` gives further entries, for the values in between."""
    known, grid = dict(entries), list(entries)

    def ends(read: Callable[[Bounds], Interval], value: float) -> Interval | None:
        if value not in known:
            known.update(solved([value]))
        return read(found) if isinstance(found := known[value], Bounds) else None

    plain = functools.partial(ends, lambda found: Interval(found.lower, found.upper))
    tipping, verdict = _tips(plain, grid, name, threshold, "The answer")
    sure, caution = math.nan, ""
    if level is not None and not any(
        isinstance(each, Bounds) and each.status == "unchecked" for each in entries.values()
    ):
        cautious = functools.partial(ends, lambda found: found.confidence(level))
        sure, caution = _tips(cautious, grid, name, threshold, f"With {confidence_label(level)}, the answer")
    return Sweep(
        entries,
        pd.Index(grid, name=name),
        str(query),
        level,
        threshold=threshold,
        tipping_point=tipping,
        verdict=verdict,
        confidence_tipping_point=sure,
        confidence_verdict=caution * (caution != verdict),
    )


def _tips(
    ends: Callable[[float], Interval | None], grid: Sequence[float], name: str, threshold: float, subject: str
) -> tuple[float, str]:
    """The first value at which the ends change their side of the threshold, and that in words."""
    words = {1: f"is above {threshold:g}", -1: f"is below {threshold:g}", 0: f"can be {threshold:g}"}
    sides = ((value, (at.lower > threshold) - (at.upper < threshold)) for value in grid if (at := ends(value)))
    sure, sign = next(sides, (math.nan, 0))
    if math.isnan(sure):
        return math.nan, f"The data refute every {name} tried."
    for unsure, side in sides:
        if side != sign:
            break
        sure = unsure
    else:
        return math.nan, f"{subject} {words[sign]} at every {name} tried that the data allow."
    if not sign:
        sure, unsure, sign = unsure, sure, side

    def margin(value: float) -> float:
        found = ends(value)
        return sign * (found[int(sign < 0)] - threshold) if found else math.nan

    tip = _last_positive(margin, sure, unsure)
    return tip, f"{subject} {words[sign]} unless {name} {'exceeds' if unsure > sure else 'is under'} {tip:.3g}."


def _last_positive(margin: Callable[[float], float], sure: float, unsure: float) -> float:
    """A value at which the margin is positive, next to one at which it is not, by Brent's method."""
    positive, first, step = [sure], margin(sure), abs(unsure - sure)

    def height(value: float) -> float:
        """A margin that is missing, infinite or flat at zero gives only a side, which makes the step a halving."""
        if (found := margin(value)) > 0:
            positive.append(value)
        return found / first if found and math.isfinite(found + first) else 1.0 if found > 0 else -1.0

    if math.isfinite(step):
        relative = max(PLACED * step / max(abs(sure), abs(unsure)), FINEST**2)
        scipy.optimize.brentq(height, sure, unsure, xtol=FINEST * step, rtol=relative, disp=False)
    return positive[-1]


def robustness(
    model: Any,
    data: Any,
    query: Query,
    *,
    instrument: str | None = None,
    threshold: float = 0.0,
    confidence: float | None = 0.95,
    assume: Claims = (),
    **options: Any,
) -> Sweep:
    """The robustness values: the tipping points of a sweep of `PartialR2`, with both of its shares equal.

    The shares are those of the query's treatment, or of `instrument`. The other arguments are those of `sweep`.

    >>> import pandas as pd, pyrobound as pb
    >>> data = pd.DataFrame({"x": [0, 0, 1, 1], "y": [0, 1, 0, 1], "n": [300, 200, 100, 400]})
    >>> robustness("x -> y; x <-> y", data, pb.ace("x", "y"), assume=pb.Linear("y"), counts="n").verdict
    'The answer is above 0 unless partial_r2 exceeds 0.358.'
    """
    _check_level(confidence)
    session, held = Session.open(model, data, **options), claims_in(assume)
    problem, entries = _one_diagram(session, query, held), Entries()
    name = limited_variable(problem, instrument)

    def solved(shares: Iterable[float]) -> Entries:
        return session.entries({share: (query, [*held, PartialR2(name, share, share)]) for share in shares})

    for share in SHARES:
        entries |= solved([share])
        if share and isinstance(last := entries[share], Bounds) and last.lower <= threshold <= last.upper:
            break
    found = _swept(entries, solved, "partial_r2", query, threshold, confidence)
    if confidence is None:
        return found
    return replace(found, classical_tipping_point=classical_robustness(problem, name, threshold, confidence))


def contour(
    model: Any,
    data: Any,
    query: Query,
    vary: Callable[[float, float], Claims],
    across: Iterable[float],
    up: Iterable[float],
    *,
    threshold: float = 0.0,
    assume: Claims = (),
    **options: Any,
) -> Contour:
    """The bounds under `vary(first, second)` for each pair of values, whose `plot()` is a contour plot.

    The other arguments are those of `bound`.

    >>> import pandas as pd, pyrobound as pb
    >>> data = pd.DataFrame({"x": [0, 0, 1, 1], "y": [0, 1, 0, 1], "n": [300, 200, 100, 400]})
    >>> vary = lambda treatment, outcome: pb.PartialR2("x", treatment, outcome)
    >>> found = contour("x -> y; x <-> y", data, pb.ace("x", "y"), vary, [0, 0.2], [0, 0.2], counts="n")
    >>> round(found[0.2, 0.2].lower, 3)
    0.2
    """
    names = list(inspect.signature(vary).parameters)[:2] if callable(vary) else []
    if len(names) < 2:
        raise TypeError(
            "contour needs a function of two numbers, such as lambda treatment, outcome: PartialR2('x', treatment, "
            "outcome)."
        )
    grids, held = [sorted({*map(float, each)}) for each in (across, up)], claims_in(assume)
    if min(map(len, grids)) < 2 or not all(map(math.isfinite, itertools.chain(*grids))):
        raise ValueError("A contour needs finite values, and two or more of each number. For one number, use sweep.")
    asked = {pair: (query, [*held, *claims_in(vary(*pair))]) for pair in itertools.product(*grids)}
    entries = Session.open(model, data, **options).entries(asked)
    return Contour(entries, pd.MultiIndex.from_tuples(list(asked), names=names), str(query), threshold=threshold)


def calibrate(
    model: Any,
    data: Any,
    query: Query,
    *,
    groups: Mapping[str, Iterable[str]] | None = None,
    instrument: str | None = None,
    assume: Claims = (),
    **options: Any,
) -> Calibration:
    """How strong each observed covariate, and each of these named `groups` of them, would be as a confounder.

    That is a confounder of the query's treatment, or of `instrument`. Rows with missing values are left out, and
    `Censored` and `MissingAtRandom` are refused. The other arguments are those of `bound`, and of the rest of `assume`
    only `Linear` matters.

    >>> import pandas as pd, pyrobound as pb
    >>> data = pd.DataFrame({"c": [0] * 4 + [1] * 4, "x": [0, 0, 1, 1] * 2, "y": [0, 1] * 4})
    >>> data["n"] = [240, 60, 120, 80, 120, 80, 120, 180]
    >>> found = calibrate("c -> {x y}; x -> y; x <-> y", data, pb.ace("x", "y"), counts="n")
    >>> print(found.like("c"))
    unmeasured confounders explain at most 4.167% of the residual variance of x, and 4.831% of the outcome's
    """
    session = Session.open(model, data, **options)
    return Calibration.of(_one_diagram(session, query, claims_in(assume)), instrument, groups or {})


def _one_diagram(session: Session, query: Query, assume: Claims) -> Problem:
    if isinstance(posed := session.pose(query, assume), Family):
        raise ValueError(
            "A partial R² is conditional on the covariates, which a MAG or a PAG leaves open. Pass one diagram."
        )
    return posed
