"""Conditional queries, restated so that the engines for continuous data can take them."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from pyrobound.data import Data, Floats
from pyrobound.engines.fractions import never
from pyrobound.estimated.adjustment import Adjustment
from pyrobound.estimated.g_computation import GComputation
from pyrobound.graphs.identify import hedge
from pyrobound.graphs.mixed import unused_name
from pyrobound.inference.errors import InfluenceFunction
from pyrobound.problem import Contrast, Problem
from pyrobound.programme.fitted_strata import AMPLE_ROWS
from pyrobound.programme.reduction import cell_by_cell, potential_outcomes, reduce
from pyrobound.query import Apply, Expression, Mean, Query, Var, evaluate, variables
from pyrobound.query.expressions import conjuncts
from pyrobound.solution import Interval, Unsuitable

# With fewer rows than this at a level of the instrument, that none of them is treated may be an accident.
FEWEST_UNOFFERED = 50

Written = Callable[[Interval], list[InfluenceFunction]]


@dataclass(frozen=True, eq=False)
class Restated:
    """A problem with the same answer, or with `smoothed` about the same."""

    problem: Problem
    notes: tuple[str, ...] = ()
    smoothed: bool = False
    written: Written | None = None  # the errors of estimates that were written into the query, given its answer


def restate(problem: Problem) -> Restated:
    """Take the rows that meet a condition on covariates; then write the treated's or compliers' effect without one."""
    restrictions, mean = problem.restrictions, problem.encoded
    assert isinstance(mean, Mean)
    assert mean.given is not None
    # Equations are alike for every unit, so the other rows tell of these too. Comparisons and orders speak of all rows.
    if (
        not problem.one_sample
        or restrictions.excesses
        or restrictions.orders
        or restrictions.linear
        or restrictions.kept
    ):
        return Restated(problem)
    if weighted := _as_factor(problem):
        return weighted
    if problem.rangeless:
        return Restated(problem)
    moved = problem.graph.descendants(*problem.treatments) | problem.data.incomplete
    events, notes = conjuncts(mean.given), []
    early = [each for each in events if not any(part.settings or part.name in moved for part in variables(each))]
    late = _on_compliers(problem, mean.expression, [each for each in events if not any(each is at for at in early)])
    names = {each.name for event in early for each in variables(event)}
    # A limit on the odds holds given the treatment's parents, and not among rows that are picked by anything more.
    picked = all(names <= problem.graph.parents(name) for name in restrictions.gammas)
    # Trends and shares of variance limit averages over the whole population, which a subgroup need not share.
    picked &= not (restrictions.trends or restrictions.partial_r2)
    if early and (not picked or (late is None and _are_controls(problem, names))):
        return Restated(problem)
    if early:
        problem = _among(problem, functools.reduce(operator.and_, early))
        events = [each for each in events if not any(each is other for other in early)]
        notes.append("The witnesses describe only the units that meet the condition on covariates.")
    if treated := _on_treated(problem, mean.expression, events):
        return replace(treated, notes=tuple(notes))
    if (encoded := _on_compliers(problem, mean.expression, events)) is not None:
        notes.append("With no defiers, this is a ratio of the instrument's two effects. The witnesses show those.")
    return Restated(
        replace(problem, encoded=Mean(mean.expression, _all(events)) if encoded is None else encoded), tuple(notes)
    )


def _as_factor(problem: Problem) -> Restated | None:
    """Under adjustment, a condition on the covariates and the treatment is a factor, and all rows teach the fits."""
    data, mean = problem.data, problem.encoded
    assert isinstance(mean, Mean)
    if any(each.settings or each.name in data.incomplete for each in variables(mean.given)):
        return None
    chosen = evaluate(mean.given, lambda each: data.values[each.name])
    if not (share := float(data.weight @ chosen)):
        raise never(problem)
    weighted = problem.asking(mean.expression * mean.given / share)
    try:
        if not problem.restrictions.partial_r2 and (GComputation(weighted).tabular or not Adjustment(weighted)):
            return None
    except Unsuitable:
        return None
    return Restated(weighted, written=functools.partial(_written, data, 0 * chosen, chosen / share))


def _are_controls(problem: Problem, names: set[str]) -> bool:
    """Whether the programme's strata hold these fixed. A condition on them is then a weight on all the rows."""
    outcomes = potential_outcomes(problem.graph, [problem.encoded.expression])  # type: ignore[attr-defined]
    found = reduce(problem, problem.graph, outcomes)
    controls = found.instruments.controls
    return (
        bool(found.treatment and (found.instruments.moving or (found.gamma and problem.data.size >= AMPLE_ROWS)))
        and names <= set(controls)
        and not cell_by_cell(problem.data, controls)
    )


def _all(events: Sequence[Expression]) -> Expression | None:
    return functools.reduce(operator.and_, events) if events else None


def _among(problem: Problem, event: Expression) -> Problem:
    """Picking rows by some variables can tie together all their causes, so those get one hidden cause."""
    data, graph, names = problem.data, problem.graph, {each.name for each in variables(event)}
    rows = evaluate(event, lambda each: data.values[each.name]) > 0
    if not rows.any():
        raise never(problem)
    causes = graph.ancestors(*names)
    tied = causes.union(*(children for children in graph.causes.values() if children & causes))
    graph = graph.with_causes({**graph.causes, unused_name("condition", graph.nodes): tied})
    return problem.on(data.once(repr(event), lambda: data.where(rows)), graph.project())


def _level(event: Expression) -> tuple[Var, float] | None:
    """The variable and the value of an event such as `x == 1`."""
    if isinstance(event, Var):
        return event, 1.0
    simple = isinstance(event, Apply) and event.symbol == "==" and isinstance(event.left, Var)
    return (event.left, event.right) if simple and isinstance(event.right, float) else None  # type: ignore[attr-defined]


def _on_treated(problem: Problem, expression: Expression, events: Sequence[Expression]) -> Restated | None:
    """With two levels, what the units at one would have had at the other is the whole mean less what was seen."""
    data, contrast, found = problem.data, problem.asking(expression).contrast, [*map(_level, events)]
    if contrast is None or len(found) != 1 or found[0] is None or repr(found[0][0]) != contrast.treatment:
        return None
    doses, outcome = data.values[contrast.treatment], data.values[contrast.outcome]
    chosen = doses == found[0][1]
    other = np.unique(doses[~chosen])
    if len(other) != 1 or not chosen.any() or np.isnan(outcome).any() or {*contrast.doses} != {found[0][1], other[0]}:
        return None
    weights, share = dict(zip(contrast.doses, contrast.weights, strict=True)), data.weight @ chosen
    seen = outcome * np.where(chosen, weights[found[0][1]], -weights[other[0]]) + contrast.constant * chosen
    effect = None
    if not weights[other[0]]:
        # These units show what they would have had at their own level.
        effect = Var(contrast.outcome) * events[0]
    elif sum(contrast.weights) == 0 and (unoffered := _unoffered(problem, contrast, float(other[0]))):
        effect = (Var(contrast.outcome) - Var(contrast.outcome).do(dict([unoffered]))) * (
            Var(unoffered[0]) != unoffered[1]
        )
    if effect is not None:
        encoded = Mean(float(weights[found[0][1]] / share) * effect + contrast.constant)
        written = functools.partial(_written, data, contrast.constant * chosen / share, chosen / share)
        return Restated(replace(problem, encoded=encoded), written=written)
    unseen = Var(contrast.outcome).do({contrast.treatment: float(other[0])})
    encoded = Mean(float(weights[other[0]] / share) * unseen + float(data.weight @ seen / share))
    written = functools.partial(_written, data, seen / share, chosen / share)
    return Restated(replace(problem, encoded=encoded), written=written)


def _unoffered(problem: Problem, contrast: Contrast, level: float) -> tuple[str, float] | None:
    """An instrument and a value of it at which everyone has this level. Setting the one is then setting the other."""
    data, treatment = problem.data, contrast.treatment
    for name in data.ordered(problem.graph.parents(treatment)):
        if len(data.columns[name].levels) == 2 and _acts_through(problem, name, treatment, contrast.outcome):
            for value in data.columns[name].points.tolist():
                if (
                    len(had := data.values[treatment][data.values[name] == value]) >= FEWEST_UNOFFERED
                    and (had == level).all()
                ):
                    return name, value
    return None


def _acts_through(problem: Problem, instrument: str, treatment: str, outcome: str) -> bool:
    """Whether the data identify the instrument's effects, all of which pass through the treatment.

    Tables need no such restatement, and are then tested for defiers too.
    """
    graph, data = problem.graph, problem.data
    aside = graph.subgraph(graph.observed, without=[(instrument, treatment)]).descendants(instrument)
    if instrument in problem.restrictions.partial_r2:
        return not aside & {treatment, outcome}
    identified = not data.incomplete and hedge(graph, instrument, [treatment, outcome]) is None
    return identified and not aside & {treatment, outcome} and not data.discrete(problem.relevant)


def _written(data: Data, seen: Floats, chosen: Floats, answer: Interval) -> list[InfluenceFunction]:
    return [
        InfluenceFunction.of_mean(data, seen - end * chosen) if np.isfinite(end) else InfluenceFunction()
        for end in answer
    ]


def _on_compliers(problem: Problem, expression: Expression, events: Sequence[Expression]) -> Query | None:
    """Imbens and Angrist's ratio."""
    contrast, found = problem.asking(expression).contrast, [*map(_level, events)]
    if contrast is None or contrast.weights[0] != -contrast.weights[1] or len(found) != 2 or None in found:
        return None
    treatment, outcome = contrast.treatment, contrast.outcome
    offers = {level: each.settings for each, level in filter(None, found) if each.name == treatment}
    if {*offers} != {*contrast.doses} or {*offers} != {*problem.data.columns[treatment].points}:
        return None
    settings = [setting for dose in contrast.doses for setting in offers[dose]]
    if len(settings) != 2 or len(dict(settings)) != 1 or any(isinstance(level, Expression) for _, level in settings):
        return None
    (instrument, first), (_, second) = settings
    least, most = problem.restrictions.slopes.get((treatment, instrument), (-1, 1))
    rises = (first - second) * (contrast.doses[0] - contrast.doses[1]) > 0
    # Where no one is treated unoffered, there can be no defiers.
    unoffered = problem.data.values[treatment][problem.data.values[instrument] == second]
    defiers = (least < 0 if rises else most > 0) and not (len(unoffered) and (unoffered == contrast.doses[1]).all())
    if defiers or not _acts_through(problem, instrument, treatment, outcome):
        return None
    top, bottom = (
        Var(name).do({instrument: first}) - Var(name).do({instrument: second}) for name in (outcome, treatment)
    )
    bottom = bottom / (contrast.doses[0] - contrast.doses[1])
    return Mean(
        contrast.weights[0] * top + contrast.constant * bottom if contrast.constant else contrast.weights[0] * top
    ) / Mean(bottom)
