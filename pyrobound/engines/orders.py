"""Orders of mean potential outcomes as comparisons, for the solvers that also take instruments and any query.

For neighbouring groups g and h, with shares p and q, and each potential outcome Y in the query:

    E[Y (1(g) / p - 1(h) / q)] <= margin.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from pyrobound.assumptions import Compared, MeanOrder, restrictions_of
from pyrobound.data import Floats
from pyrobound.inference.errors import InfluenceFunction
from pyrobound.inference.joining import Added
from pyrobound.problem import Problem
from pyrobound.programme.mean_table import group_tops, require_groups, usable_orders
from pyrobound.programme.reduction import by_level
from pyrobound.query import Expression, Mean, Var, evaluate, variables
from pyrobound.relaxations import kinds
from pyrobound.solution import Contradiction, Interval, Solution, Staged, Unsuitable, Work, finish

# Each further group adds a row for every dose, and multiplies the kinds of row that the programme tells apart.
MOST_GROUPS = 4
# Among more than two groups the luckiest would set the bound, so each step is allowed this many standard errors.
MARGIN = 1.0
# A group's share is moved by this part of itself, to see how the ends move with it.
NUDGE = 2e-3

Engine = Callable[[Problem], Staged]


@dataclass(frozen=True, eq=False)
class Comparisons:
    problem: Problem
    engine: Engine

    @functools.cached_property
    def outcomes(self) -> dict[MeanOrder, list[Var]]:
        problem, found = self.problem, dict[MeanOrder, list[Var]]()
        for outcome in {repr(each): each for each in variables(by_level(problem, problem.expression))}.values():
            for order in usable_orders(problem, outcome):
                found.setdefault(order, []).append(outcome)
        return found

    @functools.cached_property
    def groups(self) -> dict[str, list[Expression]]:
        problem, found = self.problem, {}
        for name in (order.by for order in self.outcomes):
            value, tops = (
                Var(name),
                group_tops(problem.data, name, problem.settings.get(name, []), MOST_GROUPS).tolist(),
            )
            found[name] = [value <= tops[0], *((value > low) & (value <= top) for low, top in itertools.pairwise(tops))]
        return found

    def _inside(self, group: Expression) -> Floats:
        return evaluate(group, lambda each: self.problem.data.values[each.name])

    def _limits(self, nudged: Expression | None) -> Iterator[Mean]:
        data = self.problem.data
        for order, outcomes in self.outcomes.items():
            groups, column = self.groups[order.by], data.columns[order.variable]
            shares = [float(data.weight @ self._inside(each)) * (1 + NUDGE * (each is nudged)) for each in groups]
            for outcome, at in itertools.product(outcomes, range(len(groups) - 1)):
                error = column.spread * math.sqrt((1 / shares[at] + 1 / shares[at + 1]) / data.size)
                first, second = ((outcome - column.centre) * groups[each] / shares[each] for each in (at, at + 1))
                yield Mean(order.sign * (first - second) - MARGIN * error * (len(groups) > 2))

    def solve(self, nudged: Expression | None = None) -> Work:
        rest = self.problem.assuming(lambda each: "orders" not in kinds(each))
        stated = [Compared(each <= 0, (each,)) for each in self._limits(nudged)]
        found = yield from self.engine(replace(rest, assumptions=(*rest.assumptions, *stated))).completed()
        return self._under_own_names(found, {*map(repr, stated)})

    def _under_own_names(self, found: Solution, stated: set[str]) -> Solution:
        assumptions = self.problem.assumptions
        for name in stated.intersection(found.unused):
            raise Unsuitable(found.unused[name])
        orders = {repr(each): restrictions_of([each]).orders for each in assumptions}
        unused = {name: "" for name, added in orders.items() if not all(each in self.outcomes for each in added)}
        claims = " and ".join(repr(each) for each in assumptions if kinds(each) != {"ranges"})
        notes = [note for note in found.notes if not any(name in note for name in stated)]
        whole = len(notes) == len(found.notes)
        notes.append(
            "The means were compared at the query's doses, among a few groups, and the witnesses obey no more of their "
            "order. The sharp bounds may be narrower."
            if whole
            else "An end and its witness do without the order of the means. The sharp bounds may be narrower."
        )
        return replace(
            found,
            status="certified" if found.status == "sharp" else found.status,
            exhaustive=False,  # comparisons can coarsen the types, so they are worth doing without too
            notes=tuple(notes),
            unused={**found.unused, **unused},
            refuted=found.refuted and f"{claims}, with this graph. Relax one of these",
        )

    def errors(self, answer: Interval) -> list[InfluenceFunction]:
        """Those that come from the groups' shares."""
        data, found = self.problem.data, [InfluenceFunction()] * 2
        for group in itertools.chain(*self.groups.values()):
            moved, inside = finish(self.solve(group)).answer, self._inside(group)
            slopes = np.subtract(moved, answer, out=np.zeros(2), where=np.isfinite(moved) & np.isfinite(answer)) / NUDGE
            growth = InfluenceFunction.of_mean(data, inside / (data.weight @ inside))
            found = [each + growth * slope for each, slope in zip(found, slopes, strict=True)]
        return found


def solve(engine: Engine, problem: Problem) -> Work:
    comparisons = Comparisons(problem, engine)
    require_groups(problem, [*comparisons.outcomes])
    for name in problem.data.ordered(problem.data.incomplete.intersection(each.by for each in comparisons.outcomes)):
        raise Unsuitable(f"{name} has missing values, and then the query must be linear in the outcome")
    try:
        found = yield from comparisons.solve()
    except Contradiction:
        raise Unsuitable("") from None
    errors = functools.partial(problem.data.once, comparisons, functools.partial(comparisons.errors, found.answer))
    return replace(found, sampling=Added(found.sampling, errors))
