"""Reduce first: which c-factors the data give as numbers, and which c-components need a programme."""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, replace

import networkx as nx
import numpy as np

from pyrobound.assumptions import Restrictions
from pyrobound.data import Floats
from pyrobound.exact.roots import join_dependent_roots, upstream
from pyrobound.exact.samples import District, Showing, doubtful, show, with_one_distribution
from pyrobound.exact.tables import Array, Tables, contract
from pyrobound.exact.worlds import Bins, EquationCopy, Term, place, sources_of, unfold
from pyrobound.graphs.factors import causal_order
from pyrobound.problem import Problem
from pyrobound.query import Expression, variables
from pyrobound.query.expressions import monomials
from pyrobound.solution import Unsuitable

# Empty cells that an intervention reaches with less than this probability get no programme. The ends allow for them.
NEGLIGIBLE = 1e-7

Given = Mapping[District, list[Array] | None]


@dataclass(frozen=True, eq=False)
class TableReduction:
    """`known` holds, for each term, the arrays of each district that needs no programme."""

    tables: Tables  # of the first sample
    showings: tuple[Showing, ...]
    restrictions: Restrictions
    terms: tuple[Term, ...]
    rows: tuple[int, ...]  # for each term: 0 in the query, and from 1 on in a comparison
    known: tuple[Mapping[District, list[Array]], ...]
    unknown: tuple[District, ...]
    before: frozenset[str]  # the variables upstream of every intervention, which are in no district
    contexts: tuple[Array, ...]  # for each term, their joint distribution
    identified: bool
    margin: float  # how far empty cells in the known arrays could raise the answer
    whole: bool  # whether nothing was left out that the full graph ties to the unknown districts
    notes: tuple[str, ...]

    @property
    def sizes(self) -> dict[str, int]:
        return {name: len(domain) for name, domain in self.tables.domains.items()}

    @property
    def asked(self) -> tuple[Term, ...]:
        """The query's terms, which come first."""
        return self.terms[: self.rows.count(0)]

    def causes(self, district: District) -> dict[str, frozenset[str]]:
        return {name: children for name, children in self.tables.graph.causes.items() if children <= district}

    def members(self, district: District) -> list[str]:
        return [name for name in self.tables.order if name in district]

    def product(self, place: int) -> tuple[tuple[EquationCopy, ...], list[Array]]:
        """A term's copies, and all the arrays that the data give it."""
        term, known = self.terms[place], self.known[place]
        return term.copies, [term.payoff, self.contexts[place], *(each for arrays in known.values() for each in arrays)]

    def touched(self, row: int) -> frozenset[str]:
        """The variables whose equations the query, or a comparison, runs."""
        terms = (term for term, each in zip(self.terms, self.rows, strict=True) if each == row)
        return frozenset(copy.variable for term in terms for copy in term.copies) - self.before

    @property
    def groups(self) -> list[tuple[District, ...]]:
        """The unknown districts, gathered where one joint table or one comparison speaks of several."""
        joined = nx.utils.UnionFind(self.unknown)
        for names in [*(each.tainted for each in self.showings), *map(self.touched, set(self.rows) - {0})]:
            joined.union(*(key for key in self.unknown if key & names))
        leaders = dict.fromkeys(joined[key] for key in self.unknown)
        return [tuple(key for key in self.unknown if joined[key] == leader) for leader in leaders]


def copies_in(term: Term, members: frozenset[str]) -> tuple[EquationCopy, ...]:
    return tuple(copy for copy in term.copies if copy.variable in members)


def reduce(
    problem: Problem, bins: Bins, beside: frozenset[str] = frozenset(), forced: Iterable[str] = ()
) -> TableReduction:
    """Work on the causes of the query's variables, and of those in `beside`. Those in `forced` get a programme."""
    restrictions, expressions = problem.restrictions, [problem.expression, *problem.limits]
    tables, before, notes = _tabulate(problem, expressions, beside)
    graph, order = tables.graph, tables.order
    showings = tuple(show(sample, tables, restrictions) for sample in problem.samples)
    # A comparison must allow all that might meet it, so it takes each bin's least payoff.
    found = [
        (row, unfold(weight, part, graph, tables.domains, replace(bins, side=0) if row else bins))
        for row, expression in enumerate(expressions)
        for weight, part in monomials(expression)
    ]
    rows, terms = zip(*found, strict=True)
    districts = sorted(
        (key for key in graph.components() if not key <= before), key=lambda key: min(map(order.index, key))
    )
    contexts = tuple(_context(term, before, tables) for term in terms)
    c_factor, clean = functools.cache(tables.c_factor), showings[0].clean

    def arrays(term: Term, district: District) -> list[Array] | None:
        found, present = [], frozenset(copy.variable for copy in copies_in(term, district))
        for group in graph.subgraph(present).components() if len(present) > 1 else [present] * len(present):
            sources = sources_of(copies_in(term, group))
            distribution = (
                c_factor(group) if district in clean and all(len(each) == 1 for each in sources.values()) else None
            )
            if distribution is None:
                return None
            found.append(place(distribution, {name: each.pop() for name, each in sources.items()}))
        return found

    given = [{district: arrays(term, district) for district in districts} for term in terms]
    identified = all(None not in each.values() for each in given[: rows.count(0)])
    wanted, margin = {*forced}.union(*(key for each in given for key in districts if each[key] is None)), 0.0
    for district in [district for district in districts if not district & wanted]:
        reach = [_reach_of_gaps(*each, district, tables) for each in zip(terms, contexts, given, strict=True)]
        if max(reach) > NEGLIGIBLE:
            wanted |= district
        else:
            margin += sum(
                probability * term.payoff.values.max() for probability, term in zip(reach, terms, strict=True)
            )
    for showing in showings * len(showings):
        if any(key & wanted and key & showing.tainted for key in districts):
            wanted |= showing.tainted
    unknown = tuple(key for key in districts if key & wanted)
    known = tuple({key: found or [] for key, found in each.items() if key not in unknown} for each in given)
    whole = all(problem.graph.component(min(district)) <= district for district in unknown)
    if any(each.tainted & wanted for each in showings):
        whole &= len(order) == len(problem.graph.observed) and not problem.proxies
    return TableReduction(
        tables, showings, restrictions, terms, rows, known, unknown, before, contexts, identified, margin, whole, notes
    )


def _tabulate(
    problem: Problem, expressions: list[Expression], beside: frozenset[str]
) -> tuple[Tables, frozenset[str], tuple[str, ...]]:
    """The first sample's tables on the part of the graph that matters, the upstream variables, and any notes."""
    restrictions, first = problem.restrictions, problem.samples[0]
    named = [each for expression in expressions for each in variables(expression, nested=True)]
    settings = [setting for each in named for setting in each.settings]
    flags = [restrictions.selected.variable] if restrictions.selected and restrictions.selected.variable else []
    wanted = [*(each.name for each in named), *dict(settings), *flags, *beside]
    graph = problem.graph.subgraph(problem.graph.ancestors(*wanted))
    order = causal_order(graph, list(problem.data.columns))
    domains = {name: _domain(problem, name, [level for key, level in settings if key == name]) for name in order}
    treatments = frozenset(dict(settings)).union(*(sample.randomized for sample in problem.samples)).intersection(order)
    unsure = doubtful(first.data, graph, restrictions)
    tables, notes = join_dependent_roots(Tables(graph, order, first.data.filled, domains), treatments)
    before = upstream(tables.graph, treatments, first.randomized)
    if before & unsure:
        return replace(tables, graph=with_one_distribution(tables.graph, before)), frozenset(), tuple(notes)
    return tables, before, tuple(notes)


def _context(term: Term, before: frozenset[str], tables: Tables) -> Array:
    """The joint distribution of the upstream copies that the rest of the term reads."""
    read = {
        *term.payoff.axes,
        *(at for copy in term.copies if copy.variable not in before for at in copy.inputs.values()),
    }
    axes = {copy.variable: copy.axis for copy in copies_in(term, before) if copy.axis in read}
    return place(tables.shares(axes), axes)


def _domain(problem: Problem, name: str, settings: list[float | Expression]) -> Floats:
    """A variable's levels within its range, the ends of that range, and any value that it is set to."""
    column, (low, high) = problem.data.columns[name], problem.range(name)
    if not column.discrete:
        raise Unsuitable(f"{name!r} is {column.describe()}, and not discrete")
    if not (column.labelled or math.isfinite(high - low)):
        raise Unsuitable(f"the range of {name!r} is infinite")
    doses = [level for level in settings if not isinstance(level, Expression)]
    ends = [] if column.labelled else [low, high]
    return np.unique([*column.points[(low <= column.points) & (column.points <= high)], *ends, *doses])


def _reach_of_gaps(term: Term, context: Array, given: Given, district: District, tables: Tables) -> float:
    """At least the probability that the term meets one of the district's unknown entries."""
    own, reach = given[district] or [], 0.0
    sizes: dict[Hashable, int] = {copy.axis: len(tables.domains[copy.variable]) for copy in term.copies}
    for gapped in [array for array in own if np.isnan(array.values).any()]:
        others = [array for arrays in given.values() for array in arrays or [] if array is not gapped]
        operands = [Array(array.axes, np.nan_to_num(array.values, nan=1.0)) for array in others]
        reach += float(contract([Array(gapped.axes, 1.0 * np.isnan(gapped.values)), context, *operands], (), sizes))
    return reach
