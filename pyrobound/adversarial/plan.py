"""Reduce first: which equations the data give, and which variables are left for the search.

The *tail* is the chain of effects whose equations the data identify. What remains is the *head*. The *frontier* is the
effects of the treatment in the head that the tail reads: the search chooses their potential outcomes and nothing else.
"""

from __future__ import annotations

from collections.abc import Generator
from dataclasses import dataclass, replace

import numpy as np

from pyrobound.adversarial.frontier import fits_on_grid
from pyrobound.compiler.fitted import factor_kernel
from pyrobound.data import Data
from pyrobound.fitting.formula import Formula, NoOverlap, apply_formula
from pyrobound.fitting.kernels import Kernel
from pyrobound.fitting.linear import Equation, NotIdentified, fit_equation
from pyrobound.graphs.factors import Factor, causal_order, peel
from pyrobound.graphs.identify import hedge
from pyrobound.graphs.instruments import find_instruments
from pyrobound.graphs.mixed import Graph, unused_name
from pyrobound.problem import Problem


@dataclass(frozen=True, eq=False)
class Plan:
    """`data` is the problem's, with a column for the remainder of each linear equation."""

    head: Graph
    frontier: tuple[str, ...]
    tail: tuple[Kernel, ...]
    data: Data
    formula: Formula | None = None  # the frontier's law under each dose, where that is identified
    notes: tuple[str, ...] = ()

    @property
    def equations(self) -> list[Equation]:
        return [kernel.law for kernel in self.tail if isinstance(kernel.law, Equation)]

    @property
    def affine(self) -> bool:
        """Whether the outcome is linear in the frontier."""
        return len(self.equations) == len(self.tail)

    @property
    def kernels(self) -> tuple[Kernel, ...]:
        return (*self.tail, *(self.formula.kernels if self.formula else ()))

    def context(self, treatment: str) -> dict[str, str]:
        """The key and the column of each value that the effect depends on and that no intervention changes."""
        changed = {treatment, *self.frontier, *(kernel.variable for kernel in self.tail)}
        keys = {key: name for kernel in self.tail for name, key in kernel.reads.items() if key not in changed}
        return {} if self.affine else keys


def plain_plan(problem: Problem) -> Plan:
    """No equation is fitted, and the search chooses the outcome itself. This is valid in every graph."""
    graph = problem.graph.subgraph(problem.graph.ancestors(problem.treatment, problem.outcome))
    affected = problem.outcome in graph.descendants(problem.treatment)
    return Plan(graph, (problem.outcome,) if affected else (), (), problem.data)


def make_plan(problem: Problem, use_linear: bool = True) -> Generator[str, None, Plan]:
    """Fit the tail. Yields the name of each stage before it starts."""
    plain, treatment, outcome = plain_plan(problem), problem.treatment, problem.outcome
    if not plain.frontier:
        return plain
    graph, order = plain.head, list(problem.data.columns)
    affected = graph.descendants(treatment) - {treatment}
    data, linear, notes = _fit_equations(problem, affected) if use_linear else (problem.data, {}, [])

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
    frontier = data.ordered((rest - first) & read)

    point = hedge(graph, treatment, [outcome]) is None and not last
    if frontier and (point or not fits_on_grid(data, frontier, affine=not factors)):
        head, frontier, factors, first, last = graph, (outcome,), [], set(), set()
        if not point:
            notes.append(
                "Too many confounded variables lie between the treatment and the outcome to search them all, so the "
                "equations after them were not used. The bounds may be wider than the graph allows."
            )
    tail = [linear[name] for name in causal_order(graph, order) if name in first]
    for factor in factors:
        yield f"fitting {factor.variable}"
        tail.append(factor_kernel(problem, factor, mean_matters=factor.variable == outcome))
    tail += [linear[name] for name in causal_order(graph, order) if name in last]
    notes += [
        f"Linear({name!r}) was not used, because the search cannot chain it to the treatment or to the outcome."
        for name in sorted(set(linear) - first - last)
    ]
    plan = Plan(head.subgraph(set(head.observed) - first), frontier, tuple(tail), data)
    if frontier:
        plan = replace(plan, head=_with_stand_ins(problem, plan))
    if frontier and hedge(graph, treatment, frontier) is None:
        yield f"fitting the law of {', '.join(frontier)}"
        try:
            plan = replace(
                plan, formula=apply_formula(graph, data, treatment, problem.doses, frontier, problem.fitting)
            )
        except NoOverlap:
            notes.append(
                f"The graph identifies the law of {', '.join(frontier)} under the intervention, but the data lack "
                "combinations of values that the formula needs. The bounds do without it."
            )
    notes += [equation.weakness for equation in plan.equations if equation.weakness]
    return replace(plan, notes=tuple(notes))


def _with_stand_ins(problem: Problem, plan: Plan) -> Graph:
    """The head, and any instruments that cause nothing in it but share a cause with the treatment."""
    graph, head = problem.graph, set(plan.head.observed)
    beside = set(graph.observed) - graph.descendants(problem.treatment, problem.outcome) - head
    if not beside:
        return plan.head
    found = find_instruments(graph.subgraph(head | beside), problem.treatment, plan.frontier, list(plan.data.columns))
    return graph.subgraph(head | graph.ancestors(*found.moving))


def _fit_equations(problem: Problem, affected: frozenset[str]) -> tuple[Data, dict[str, Kernel], list[str]]:
    data, kernels, notes = problem.data, {}, []
    for name in problem.data.ordered(problem.restrictions.linear & affected):
        remainder = unused_name(f"remainder of {name}", data.columns)
        try:
            equation = fit_equation(problem.graph, problem.data, name, affected | {problem.treatment}, remainder)
        except NotIdentified as reason:
            notes.append(f"Linear({name!r}) was not used, because {reason}.")
            continue
        data = data.with_column(remainder, data.values[name] - equation.moved_part(data.values))
        reads = [remainder, *(column.name for column, _ in equation.slopes)]
        kernels[name] = Kernel(name, {key: key for key in reads}, equation, np.zeros(0))
    return data, kernels, notes
