"""From the graph and the query to the programme's unknowns: which potential outcomes a response type holds, and what
they are independent of.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pyrobound.assumptions import restrictions_of
from pyrobound.data import Data, Ints
from pyrobound.fitting.partition import bins, renumber
from pyrobound.graphs.instruments import Instruments, PotentialOutcomes
from pyrobound.graphs.mixed import Graph
from pyrobound.problem import Problem
from pyrobound.query import Expression, Var, evaluate, variables
from pyrobound.query.expressions import substitute
from pyrobound.query.worlds import Copy, Worlds
from pyrobound.solution import Unsuitable, Unused

# Discrete columns are used cell by cell while there are this few cells, or this many rows to a cell, up to a limit.
FEW_CELLS, ROWS_PER_CELL, MOST_CELLS = 8, 50, 2000
# A treatment rule that gives no more levels than this is written as a sum over them.
MOST_RULE_LEVELS = 4
# Each level of a parent that a shape names multiplies the outcomes in a type.
MOST_SHAPED_LEVELS = 3
# Past this gamma the solver's rows lose their digits. They are left out, which widens the bounds by next to nothing.
MOST_GAMMA = 1e6
# A limit on hidden confounding tells apart this many levels in a table, and this many where each needs a propensity.
MOST_ARMS, MOST_FITTED_ARMS = 8, 3


@dataclass(frozen=True, eq=False)
class Reduction:
    """Given the controls, `outcomes` are jointly independent of the instruments."""

    graph: Graph
    outcomes: tuple[Var, ...]
    instruments: Instruments
    treatment: str | None = None  # the one that is not its own instrument, if there is just one
    gamma: float | None = None  # the limit on hidden confounding of `limited`, given the instruments and the controls
    limited: str | None = None  # the treatment, or an instrument that is not quite valid
    no_defiers: tuple[tuple[str, float], ...] = ()  # the instruments that move it one way, and the sign of that
    complete: bool = True  # no instrument was given up so that the limit could be used

    @property
    def treatments(self) -> frozenset[str]:
        """All that the outcomes' worlds set."""
        return _potential(self.graph, self.outcomes).treatments

    @property
    def responses(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(each.name for each in self.outcomes))

    @property
    def assigned(self) -> tuple[str, ...]:
        """The variables whose levels the constraints compare."""
        return (*self.instruments.moving, *filter(None, [self.limited]))

    @property
    def constrained(self) -> bool:
        return bool(self.instruments.moving) or self.gamma is not None


def with_shaped_parents(problem: Problem, expression: Any) -> Any:
    """Each outcome, with any exogenous parent that a shape names set to its own value. Types then hold its levels."""
    data, edges = problem.data, problem.restrictions.slopes

    def held(part: Expression) -> Var | None:
        if not isinstance(part, Var) or not part.settings:
            return None
        parents = [parent for name, parent in edges if name == part.name and parent not in problem.changed]
        few = (each for each in parents if 0 < len(data.columns[each].levels) <= MOST_SHAPED_LEVELS)
        kept = [each for each in few if each not in data.incomplete and problem.is_exogenous(each, part.name)]
        return part.do({each: Var(each) for each in kept})

    return substitute(expression, held)


def by_level(problem: Problem, expression: Any) -> Any:
    """The expression as a sum over the levels that its treatment rules give, so that each world sets a number."""
    data, worlds = problem.data, Worlds(problem.graph, 0.0)
    for rule in (level for each in variables(expression) for _, level in each.settings):
        read = list(variables(rule))
        if read and all(worlds.of(each).natural and each.name not in data.incomplete for each in read):
            levels = np.unique(evaluate(rule, lambda each: data.values[each.name])).tolist()
            if len(levels) <= MOST_RULE_LEVELS:
                terms = [(rule == at) * substitute(expression, functools.partial(_set, rule, at)) for at in levels]
                return by_level(problem, sum(terms[1:], terms[0]))
    return expression


def _set(rule: Expression, level: float, part: Expression) -> Var | None:
    if not isinstance(part, Var):
        return None
    return Var(part.name, tuple((name, level if repr(at) == repr(rule) else at) for name, at in part.settings))


def potential_outcomes(graph: Graph, expressions: Iterable[Any]) -> list[Var]:
    """Those whose worlds are the same for every unit. What each row says of any other is all that is used of it."""
    worlds, found = Worlds(graph, 0.0), dict[Copy, Var]()
    for each in (each for expression in expressions for each in variables(expression)):
        copy, parts = worlds.of(each), variables(each, nested=True)
        if copy.level is None and not any(worlds.of(part).natural for part in parts):
            found.setdefault(copy, each)
    return list(found.values())


def _potential(graph: Graph, outcomes: Sequence[Var]) -> PotentialOutcomes:
    parts = (part for each in outcomes for part in variables(each, nested=True))
    worlds = dict.fromkeys((frozenset(dict(each.settings)), frozenset([each.name])) for each in parts)
    return PotentialOutcomes(graph, worlds)


def with_stand_ins(problem: Problem, head: Iterable[str], outcomes: Sequence[Var]) -> Graph:
    """The graph on `head`, and on any instruments that cause nothing in it but share a cause with a treatment."""
    graph, kept = problem.graph, set(head)
    beside = set(graph.observed) - graph.descendants(*problem.encoded.named) - kept - problem.data.incomplete
    if beside and outcomes:
        found = _potential(graph.subgraph(kept | beside), outcomes).instruments(list(problem.data.columns))
        kept |= graph.ancestors(*found.moving)
    return graph.subgraph(kept)


def reduce(problem: Problem, graph: Graph, outcomes: Sequence[Var], barred: Iterable[str] = ()) -> Reduction:
    """`graph` is the part of the problem's that the programme speaks for. Those in `barred` are no instruments."""
    data, potential = problem.data, _potential(graph, outcomes)
    found = potential.instruments(list(data.columns), [*barred, *data.incomplete]) if outcomes else Instruments()
    if data.incomplete.intersection(found.controls):
        found = Instruments()
    confounded = potential.treatments - set(found.moving)
    reduction = Reduction(graph, in_order(graph, data, outcomes), found)
    treatment = min(confounded) if len(confounded) == 1 else None
    named = data.ordered(problem.restrictions.gammas.keys() & set(graph.observed) - {*found.moving, *found.idle})
    for name in sorted(named, key=lambda each: each != treatment) if confounded else ():
        if limited := _limiting(problem, reduction, name):
            reduction = limited
            break
    if treatment is None or treatment in data.incomplete:
        return replace(reduction, treatment=treatment)
    return replace(reduction, treatment=treatment, no_defiers=_no_defiers(problem, reduction, treatment))


def _limiting(problem: Problem, reduction: Reduction, name: str) -> Reduction | None:
    """With this variable's limit on hidden confounding, if that speaks of the outcomes."""
    data, graph, found, outcomes = problem.data, reduction.graph, reduction.instruments, reduction.outcomes
    parents, gamma, potential = graph.parents(name), problem.restrictions.gammas[name], _potential(graph, outcomes)
    moving = tuple(each for each in found.moving if each in parents)
    moving *= bool(moving) and potential.independent(moving, parents - set(moving))
    controls = data.ordered(parents - set(moving))
    # The limit holds given the variable's parents, and not given anything more or less.
    unusable = data.incomplete & {name, *parents} or graph.descendants(*potential.treatments) & {*controls}
    # No row shows the outcome under a continuous dose, so the closed form takes that.
    dose = name in potential.treatments and not data.discrete([name])
    if gamma > MOST_GAMMA or unusable or dose or not any(is_free(graph, each, name) for each in outcomes):
        return None
    return replace(
        reduction, instruments=Instruments(moving, controls), gamma=gamma, limited=name, complete=moving == found.moving
    )


def is_free(graph: Graph, outcome: Var, name: str) -> bool:
    """Whether an outcome lies downstream of a variable, in a world that cuts it off from that one's own value."""
    worlds = ((each.name, frozenset(dict(each.settings))) for each in variables(outcome, nested=True))
    reached = name in dict(outcome.settings) or name in graph.ancestors(outcome.name)
    return reached and all(name in held or name not in graph.intervened(held).ancestors(at) for at, held in worlds)


def is_independent(reduction: Reduction, outcome: Var, name: str) -> bool:
    """Whether the graph makes a potential outcome independent of a variable, given that variable's parents."""
    return _potential(reduction.graph, [outcome]).independent([name], reduction.graph.parents(name))


def arms_of(data: Data, reduction: Reduction) -> Ints:
    """Each row's level of the limited variable. Of too many, those that the outcomes set are kept, or else bins."""
    if reduction.limited is None:
        return np.zeros(len(data), int)
    name, values = reduction.limited, data.values[reduction.limited]
    room = MOST_ARMS if cell_by_cell(data, reduction.instruments.controls) else MOST_FITTED_ARMS
    if 0 < len(data.columns[name].levels) <= room:
        return np.unique(values, return_inverse=True)[1]
    asked = [at for each in reduction.outcomes for key, at in each.settings if key == name and isinstance(at, float)]
    if not asked:
        return renumber(bins(values, data.weight, min(room, MOST_ARMS // 2)))
    return np.unique(np.where(np.isin(values, asked), values, np.inf), return_inverse=True)[1]


def merged_arms(data: Data, reduction: Reduction, arm: Ints) -> list[bool]:
    """Whether each of these arms holds several values."""
    name = reduction.limited
    return [bool(name and np.ptp(data.values[name][arm == at])) for at in range(arm.max() + 1)]


def uptake_outcomes(problem: Problem, reduction: Reduction) -> list[Var]:
    """The treatment at each level of a limited instrument, if a shape ties those together."""
    name, treatment = reduction.limited, reduction.treatment
    if name is None or treatment is None or (treatment, name) not in problem.restrictions.slopes:
        return []
    column = problem.data.columns[name]
    if not 0 < len(column.levels) <= MOST_SHAPED_LEVELS:
        shape = next(each for each in problem.assumptions if (treatment, name) in restrictions_of([each]).slopes)
        raise Unused(
            f"{shape!r} cannot be used, because {name} is confounded and has more than {MOST_SHAPED_LEVELS} levels. "
            "Leave it out to get the bounds without it."
        )
    return [Var(treatment).do({name: at}) for at in column.points.tolist()]


def cell_by_cell(data: Data, controls: Sequence[str]) -> bool:
    """Whether the controls are few enough for each of their cells to be a stratum."""
    strata = len(data.cells(controls)[0])
    return strata == 1 or 2 * strata <= room_for(data, controls)


def room_for(data: Data, names: Sequence[str]) -> float:
    """How many cells of these columns the rows can fill."""
    return min(max(FEW_CELLS if data.discrete(names) else 2, data.rows / ROWS_PER_CELL), MOST_CELLS)


def without_controls(problem: Problem, reduction: Reduction) -> Reduction:
    """The same types in one stratum. Raises `Unsuitable` unless that is valid, and the controls would need fits."""
    moving, controls = reduction.instruments.moving, reduction.instruments.controls
    valid = moving and reduction.gamma is None and problem.graph.separated(moving, controls)
    if not valid or cell_by_cell(problem.data, controls):
        raise Unsuitable("")
    return replace(reduction, instruments=Instruments(moving))


def _no_defiers(problem: Problem, reduction: Reduction, treatment: str) -> tuple[tuple[str, float], ...]:
    graph, moving, controls = reduction.graph, reduction.instruments.moving, reduction.instruments.controls
    found = []
    for name in moving:
        least, most = problem.restrictions.slopes.get((treatment, name), (-np.inf, np.inf))
        aside = graph.subgraph(graph.observed, without=[(name, treatment)]).descendants(name)
        uptake = PotentialOutcomes(graph, [({name}, {treatment})])
        if treatment not in aside and uptake.independent([name], {*moving, *controls} - {name}):
            found += [(name, 1.0)] * (least >= 0) + [(name, -1.0)] * (most <= 0)
    return tuple(found)


def in_order(graph: Graph, data: Data, outcomes: Sequence[Var]) -> tuple[Var, ...]:
    """Causes first, and then in an order that no name, label, unit or spelling changes."""
    names = list(data.columns)

    def place(name: str, level: Any) -> tuple[int, Any]:
        column = data.columns[name]
        known = not isinstance(level, Expression)
        return names.index(name), (column.rank[column.index(level)] if column.discrete else level) if known else np.inf

    def key(outcome: Var) -> tuple[Any, ...]:
        settings = sorted(place(*each) for each in outcome.settings)
        return len(graph.ancestors(outcome.name)), names.index(outcome.name), settings, repr(outcome)

    return tuple(sorted(outcomes, key=key))


def further_outcomes(problem: Problem, reduction: Reduction) -> list[list[Var]]:
    """The responses at each other level of the treatment, commonest first. The rows that had it then constrain too."""
    treatment, data = reduction.treatment, problem.data
    if treatment is None or not reduction.constrained or not data.discrete([treatment]):
        return []
    column, held = data.columns[treatment], set(map(repr, reduction.outcomes))
    names = dict.fromkeys(each.name for each in reduction.outcomes if set(dict(each.settings)) == {treatment})
    levels = [at for at in column.points[np.argsort(column.rank)].tolist() if (data.values[treatment] == at).any()]
    further = ([each for name in names if repr(each := Var(name).do({treatment: at})) not in held] for at in levels)
    return list(filter(None, further))


def saturated(problem: Problem, reduction: Reduction, context: Iterable[str]) -> bool:
    """Whether the graph allows the ends that the programme finds. The test is sufficient, and not necessary.

    `context` holds the variables, other than the responses, that the payoff's identified equations read.
    """
    head, instruments, treatment = reduction.graph, reduction.instruments, reduction.treatment
    responses, given = frozenset(reduction.responses) - {treatment}, {*instruments.moving, *instruments.controls}
    if not responses:
        return not reduction.outcomes
    # Types leave out the ties between a variable's values in worlds that set different things.
    worlds = {(each.name, *sorted(dict(each.settings))) for each in reduction.outcomes}
    nested = any(isinstance(level, Expression) for each in reduction.outcomes for _, level in each.settings)
    if nested or len(worlds) > len(reduction.responses):
        return False
    read = frozenset.intersection(*(head.parents(name) for name in responses))
    rest = set(head.observed) - given - set(instruments.idle)
    if treatment is None:
        joined = len(responses) == 1 or any(responses <= cause for cause in head.causes.values())
        return reduction.treatments <= given <= read and rest == responses and joined

    def visible(name: str) -> bool:
        """Whether the responses' equations can work out this variable's natural value from what they read."""
        causes = [children for children in head.causes.values() if name in children]
        if name in read and name != treatment:
            return True
        return bool(causes) and all(responses <= cause for cause in causes) and all(map(visible, head.parents(name)))

    # What shares a hidden cause with the head, but was left out of it, may tell something about that cause.
    left_out = problem.graph.component(treatment) - set(head.observed)
    everyone = any(left_out | responses | {treatment} <= cause for cause in problem.graph.causes.values())
    if treatment not in read or (left_out and (instruments.moving or not everyone)):
        return False
    doubted = {reduction.limited or treatment, treatment}
    if len(doubted) > 1 and not any(doubted | responses <= cause for cause in head.causes.values()):
        return False
    if not instruments.moving:
        # Seeing that the treatment is not the natural one, the equations may then give any value at all.
        return all(map(visible, {treatment, *context}))
    return (
        rest == responses | {treatment}
        and given <= head.parents(treatment)
        and set(instruments.controls) <= read
        and any(responses | {treatment} <= cause for cause in head.causes.values())
    )
