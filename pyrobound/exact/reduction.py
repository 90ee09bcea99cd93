"""Reduce first: which c-factors the data give as numbers, and which c-components need a programme."""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass

import numpy as np

from pyrobound.data import Floats
from pyrobound.exact.roots import join_dependent_roots, upstream
from pyrobound.exact.tables import Array, Tables, Unsuitable, contract
from pyrobound.exact.worlds import Copy, Term, place, sources_of, unfold
from pyrobound.graph.factors import causal_order
from pyrobound.problem import Problem
from pyrobound.query import Var, summands, variables

District = frozenset[str]

# Empty cells that an intervention reaches with less than this chance get no programme. The ends allow for them.
NEGLIGIBLE = 1e-7


@dataclass(frozen=True, eq=False)
class Reduction:
    """`known` holds, for each term, the arrays of each district that needs no programme."""

    tables: Tables
    terms: tuple[Term, ...]
    known: tuple[Mapping[District, list[Array]], ...]
    unknown: tuple[District, ...]
    before: frozenset[str]  # the variables upstream of every intervention, which are in no district
    contexts: tuple[Array, ...]  # for each term, their joint law
    identified: bool
    margin: float  # how far empty cells in the known arrays could raise the answer
    whole: bool  # whether the unknown districts have all the members that the full graph gives them
    notes: tuple[str, ...]

    @property
    def sizes(self) -> dict[str, int]:
        return {name: len(domain) for name, domain in self.tables.domains.items()}

    def causes(self, district: District) -> dict[str, frozenset[str]]:
        return {name: children for name, children in self.tables.graph.causes.items() if children <= district}

    def members(self, district: District) -> list[str]:
        return [name for name in self.tables.order if name in district]


def copies_in(term: Term, members: frozenset[str]) -> tuple[Copy, ...]:
    return tuple(copy for copy in term.copies if copy.variable in members)


def reduce(problem: Problem, beside: frozenset[str] = frozenset()) -> Reduction:
    """Work on the causes of the query's variables, and of those in `beside`."""
    if problem.restrictions.linear:
        raise Unsuitable("it does not use Linear")
    named = [each.name for each in variables(problem.expression, nested=True)]
    graph = problem.graph.subgraph(problem.graph.ancestors(*named, *problem.treatments, *beside))
    order = causal_order(graph, list(problem.data.columns))
    tables = Tables(graph, order, problem.data, {name: _domain(problem, name) for name in order})
    tables, notes = join_dependent_roots(tables, problem.treatments)
    graph, before = tables.graph, upstream(tables.graph, problem.treatments)
    terms = tuple(unfold(weight, part, graph, tables.domains) for weight, part in summands(problem.expression))
    districts = sorted(
        (key for key in graph.components() if not key <= before), key=lambda key: min(map(order.index, key))
    )
    contexts = tuple(_context(term, before, tables) for term in terms)
    c_factor = functools.cache(tables.c_factor)

    def arrays(term: Term, district: District) -> list[Array] | None:
        found, present = [], frozenset(copy.variable for copy in copies_in(term, district))
        for group in graph.subgraph(present).components() if len(present) > 1 else [present] * len(present):
            sources = sources_of(copies_in(term, group))
            law = c_factor(group) if all(len(each) == 1 for each in sources.values()) else None
            if law is None:
                return None
            found.append(place(law, {name: each.pop() for name, each in sources.items()}))
        return found

    given = [{district: arrays(term, district) for district in districts} for term in terms]
    unknown = [district for district in districts if any(each[district] is None for each in given)]
    identified, margin = not unknown, 0.0
    for district in [district for district in districts if district not in unknown]:
        reach = [_reach_of_gaps(*each, district, tables) for each in zip(terms, contexts, given, strict=True)]
        if max(reach) > NEGLIGIBLE:
            unknown.append(district)
        else:
            margin += sum(chance * term.payoff.values.max() for chance, term in zip(reach, terms, strict=True))
    known = tuple({key: found or [] for key, found in each.items() if key not in unknown} for each in given)
    whole = all(district == problem.graph.component(min(district)) for district in unknown)
    return Reduction(
        tables, terms, known, tuple(unknown), before, contexts, identified, float(margin), whole, tuple(notes)
    )


def _context(term: Term, before: frozenset[str], tables: Tables) -> Array:
    """The joint law of the upstream copies that the rest of the term reads."""
    read = {
        *term.payoff.axes,
        *(at for copy in term.copies if copy.variable not in before for at in copy.inputs.values()),
    }
    axes = {copy.variable: copy.axis for copy in copies_in(term, before) if copy.axis in read}
    return place(tables.shares(axes), axes)


def _domain(problem: Problem, name: str) -> Floats:
    """A variable's levels within its range, the ends of that range, and any value that the query sets it to."""
    column, (low, high) = problem.data.columns[name], problem.range(name)
    if not column.discrete:
        raise Unsuitable(f"{name!r} is {column.describe()}, and not discrete")
    if np.isnan(problem.data.values[name]).any():
        raise Unsuitable(f"{name!r} has missing values")
    if not (column.labelled or math.isfinite(high - low)):
        raise Unsuitable(f"the range of {name!r} is infinite")
    settings = [setting for each in variables(problem.expression, nested=True) for setting in each.settings]
    doses = [level for key, level in settings if key == name and not isinstance(level, Var)]
    ends = [] if column.labelled else [low, high]
    return np.unique([*column.points[(low <= column.points) & (column.points <= high)], *ends, *doses])


def _reach_of_gaps(
    term: Term, context: Array, given: Mapping[District, list[Array] | None], district: District, tables: Tables
) -> float:
    """At least the chance that the term meets one of the district's unknown entries."""
    own, reach = given[district] or [], 0.0
    sizes: dict[Hashable, int] = {copy.axis: len(tables.domains[copy.variable]) for copy in term.copies}
    for gapped in [array for array in own if np.isnan(array.values).any()]:
        others = [array for arrays in given.values() for array in arrays or [] if array is not gapped]
        operands = [Array(array.axes, np.nan_to_num(array.values, nan=1.0)) for array in others]
        reach += float(contract([Array(gapped.axes, 1.0 * np.isnan(gapped.values)), context, *operands], (), sizes))
    return reach
