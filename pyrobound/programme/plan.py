"""Which equations of a mean the data identify, and which variables are left for the programme.

The identified factors downstream of the treatment are peeled off from the outcome backwards. What remains is the head.
The programme chooses the potential outcomes of the confounded variables in it that those factors read, and nothing
else.
"""

from __future__ import annotations

import math
from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from pyrobound.compiler.fitted import factor_kernel
from pyrobound.data import Column, Data
from pyrobound.equations.linear import LinearEquation, NotIdentified, fit_equation
from pyrobound.fitting.formula import Formula, NoOverlap, apply_formula
from pyrobound.fitting.kernels import Kernel
from pyrobound.graphs.factors import Factor, causal_order, peel
from pyrobound.graphs.identify import hedge
from pyrobound.graphs.mixed import Graph, unused_name
from pyrobound.problem import Problem
from pyrobound.programme.reduction import with_stand_ins
from pyrobound.query import Var

# There is a response type for each pair of points of the confounded variables, so the work grows with the square of
# this.
MOST_POINTS = 81
# A fitted equation's extremes are looked for on at least this many knots of each variable.
FEWEST_KNOTS = 9


@dataclass(frozen=True, eq=False)
class Plan:
    """`data` is the problem's, with a column for the remainder of each linear equation."""

    head: Graph
    confounded: tuple[str, ...]
    downstream: tuple[Kernel, ...]
    data: Data
    formula: Formula | None = None  # the confounded's distribution under each dose, where that is identified
    notes: tuple[str, ...] = ()
    unused: tuple[str, ...] = ()  # why some linear equations were not used

    @property
    def linear(self) -> list[str]:
        return [kernel.variable for kernel in self.downstream if isinstance(kernel.distribution, LinearEquation)]

    @property
    def equations(self) -> list[LinearEquation]:
        return [kernel.distribution for kernel in self.downstream if isinstance(kernel.distribution, LinearEquation)]

    @property
    def affine(self) -> bool:
        """Whether the outcome is linear in the confounded."""
        return len(self.equations) == len(self.downstream)

    @property
    def kernels(self) -> tuple[Kernel, ...]:
        return (*self.downstream, *(self.formula.kernels if self.formula else ()))

    def context(self, treatment: str) -> dict[str, str]:
        """The key and the column of each value that the effect depends on and that no intervention changes."""
        changed = {treatment, *self.confounded, *(kernel.variable for kernel in self.downstream)}
        keys = {key: name for kernel in self.downstream for name, key in kernel.reads.items() if key not in changed}
        return {} if self.affine else keys


def make_plan(problem: Problem) -> Generator[str, None, Plan]:
    """Fit the identified factors. Yields the name of each stage before it starts."""
    treatment, outcome, order = problem.treatment, problem.outcome, list(problem.data.columns)
    graph = problem.graph.subgraph(problem.graph.ancestors(treatment, outcome))
    if outcome not in graph.descendants(treatment):
        return Plan(graph, (), (), problem.data)
    affected = graph.descendants(treatment) - {treatment}
    (data, linear, unused), notes = _fit_equations(problem, affected), []

    # The slopes of linear equations that end at the outcome give its mean, whatever confounds them.
    last = {name for name in linear if graph.descendants(name) <= set(linear)}
    factors: list[Factor] = []
    if last:
        head = graph.subgraph(set(graph.observed) - last)
    else:
        head, factors = peel(graph, treatment, order)
    # Linear equations that start at the treatment give each unit's values, whatever follows them.
    rest = affected.intersection(head.observed)
    first = rest if rest <= set(linear) and not any(data.columns[name].discrete for name in rest) else set()
    read = graph.parents(*last).union(*(factor.given for factor in factors)) if last or factors else {outcome}
    confounded = data.ordered((rest - first) & read)

    point = hedge(graph, treatment, [outcome]) is None and not last
    if confounded and (point or not _fits_on_grid(data, confounded, affine=not factors)):
        head, confounded, factors, first, last = graph, (outcome,), [], set(), set()
        if not point:
            notes.append(
                "Too many confounded variables lie between the treatment and the outcome to search them all, so the "
                "equations after them were not used. The bounds may be wider than the graph allows."
            )
    downstream = [linear[name] for name in causal_order(graph, order) if name in first]
    for factor in factors:
        yield f"fitting {factor.variable}"
        downstream.append(factor_kernel(problem, factor, mean_matters=factor.variable == outcome))
    downstream += [linear[name] for name in causal_order(graph, order) if name in last]
    unused += ["no linear path links it to the treatment or the outcome"] * bool(set(linear) - first - last)
    plan = Plan(head.subgraph(set(head.observed) - first), confounded, tuple(downstream), data)
    if confounded:
        outcomes = [Var(name).do({treatment: problem.doses[0]}) for name in confounded]
        plan = replace(plan, head=with_stand_ins(problem, plan.head.observed, outcomes))
    if confounded and hedge(graph, treatment, confounded) is None:
        yield f"fitting the distribution of {', '.join(confounded)}"
        try:
            plan = replace(
                plan, formula=apply_formula(graph, data, treatment, problem.doses, confounded, problem.fitting)
            )
        except NoOverlap:
            notes.append(
                f"The graph identifies the distribution of {', '.join(confounded)} under the intervention, but the "
                "data lack combinations of values that the formula needs. The bounds do not use it."
            )
    notes += [equation.weakness for equation in plan.equations if equation.weakness]
    return replace(plan, notes=tuple(notes), unused=tuple(unused))


def _fits_on_grid(data: Data, names: Sequence[str], affine: bool) -> bool:
    def fewest(column: Column) -> int:
        return 2 if affine and column.ordered and not column.labelled else len(column.levels) or FEWEST_KNOTS

    return math.prod(fewest(data.columns[name]) for name in names) <= MOST_POINTS


def _fit_equations(problem: Problem, affected: frozenset[str]) -> tuple[Data, dict[str, Kernel], list[str]]:
    data, kernels, notes = problem.data, {}, []
    for name in problem.data.ordered(problem.restrictions.linear & affected):
        remainder = unused_name(f"remainder of {name}", data.columns)
        try:
            equation = fit_equation(problem.graph, problem.data, name, affected | {problem.treatment}, remainder)
        except NotIdentified as reason:
            notes.append(str(reason))
            continue
        data = data.with_column(remainder, data.values[name] - equation.moved_part(data.values))
        reads = [remainder, *(column.name for column, _ in equation.slopes)]
        kernels[name] = Kernel(name, {key: key for key in reads}, equation, np.zeros(0))
    return data, kernels, notes
