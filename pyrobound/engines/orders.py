"""Orders of mean potential outcomes as comparisons, for the solvers that also take instruments and any query.

For neighbouring groups g and h, with shares p and q, and each potential outcome Y in the query:

    E[Y (1(g) / p - 1(h) / q)] <= margin.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, cast

from pyrobound.assumptions import Assumption, Compared, MeanOrder, restrictions_of
from pyrobound.data import Floats
from pyrobound.inference.errors import InfluenceFunction
from pyrobound.inference.joining import Added
from pyrobound.problem import Problem
from pyrobound.programme.mean_table import group_tops, require_groups, usable_orders
from pyrobound.programme.reduction import by_level
from pyrobound.query import Expression, Mean, Var, evaluate, variables
from pyrobound.solution import Contradiction, Interval, Staged, Unsuitable, Work, finish

# Each further group adds a row for every dose, and multiplies the kinds of row that the programme tells apart.
MOST_GROUPS = 4
# Among more than two groups the luckiest would set the bound, so each step is allowed this many standard errors.
MARGIN = 1.0
# A group's share is moved by this part of itself, to see how the ends move with it.
NUDGE = 2e-3
FEW_GROUPS = (
    "The means were ordered only at the query's treatment levels and among a few groups, in the witnesses too. "
    "The sharp bounds may be narrower."
)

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

    def _limits(self, orders: Iterable[MeanOrder], nudged: Expression | None) -> Iterator[Mean]:
        data = self.problem.data
        for order in orders:
            groups, column = self.groups[order.by], data.columns[order.variable]
            shares = [float(data.weight @ self._inside(each)) * (1 + NUDGE * (each is nudged)) for each in groups]
            for outcome, at in itertools.product(self.outcomes[order], range(len(groups) - 1)):
                error = column.spread * math.sqrt((1 / shares[at] + 1 / shares[at + 1]) / data.size)
                first, second = ((outcome - column.centre) * groups[each] / shares[each] for each in (at, at + 1))
                yield Mean(order.sign * (first - second) - MARGIN * error * (len(groups) > 2))

    def solve(self, nudged: Expression | None = None) -> Work:
        assumptions, unused = list[Assumption](), {}
        for each in self.problem.assumptions:
            if not (orders := restrictions_of([each]).orders):
                assumptions.append(each)
            elif self.outcomes.keys() >= set(orders):
                assumptions.append(Compared(cast(Any, each), tuple(self._limits(orders, nudged))))
            else:
                unused[repr(each)] = ""
        found = yield from self.engine(replace(self.problem, assumptions=tuple(assumptions))).completed()
        return replace(
            found,
            status="certified" if found.status == "sharp" else found.status,
            exhaustive=False,  # comparisons can coarsen the types, so they are worth doing without too
            notes=(*found.notes, FEW_GROUPS),
            unused={**found.unused, **unused},
        )

    def errors(self, answer: Interval) -> list[InfluenceFunction]:
        """Those that come from the groups' shares."""
        data, found = self.problem.data, [InfluenceFunction()] * 2
        for group in itertools.chain(*self.groups.values()):
            slopes, inside = finish(self.solve(group)).answer.moved_from(answer) / NUDGE, self._inside(group)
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
