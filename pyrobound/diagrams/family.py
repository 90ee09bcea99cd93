"""From a MAG or a PAG to the problems whose bounds, between them, hold those of every diagram that it allows."""

from __future__ import annotations

import itertools
import re
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import networkx as nx

from pyrobound.assumptions import (
    About,
    Additive,
    Assumption,
    Linear,
    OfEquation,
    Range,
    Selected,
    Sensitivity,
    Sloped,
    restrictions_of,
)
from pyrobound.construction import Claim, Claims, Source, check_assumptions, claims_in
from pyrobound.exact.roots import upstream
from pyrobound.graphs.marked import MarkedGraph
from pyrobound.graphs.members import TooMany, common_adjustment, cover, selected_among, widest_diagrams
from pyrobound.graphs.mixed import Graph
from pyrobound.graphs.projections import admg, mag
from pyrobound.graphs.walks import ARROW, CIRCLE
from pyrobound.problem import Problem
from pyrobound.query import Along, Apply, Comparison, Query, Var
from pyrobound.relaxations import RECORDS, kinds
from pyrobound.solution import Unused

# A problem with continuous variables can take a second or two. Beyond this many, wider diagrams stand in for them all.
MOST_PROBLEMS = 32


@dataclass(frozen=True, eq=False)
class Family:
    """Independent problems, each on the part of one diagram that the query can see."""

    graph: MarkedGraph
    problems: tuple[Problem, ...]
    listed: bool  # whether the diagrams are in the class, and not wider ones
    whole: frozenset[Graph]  # the problems' graphs whose every model is part of a model in the class
    notes: tuple[str, ...]


def pose_family(source: Source, query: Query, assume: Claims) -> Family:
    """The counterpart of `Source.pose`, for a source whose model is a MAG or a PAG."""
    graph, claims = source.model, claims_in(assume)
    if not isinstance(query, Query):
        source.pose(query)
    for each in (each for each in claims if isinstance(each, Assumption) and "partial_r2" in kinds(each)):
        raise Unused(
            f"{each!r} cannot be used. Its shares are conditional on the covariates, and a {graph.kind.upper()} leaves "
            "open which those are. Leave it out, or pass one diagram."
        )
    asked = _Asked(source, query, claims)
    _refuse_unbounded(source, asked.nodes)
    if graph.past:
        return asked.covered("Variables from before the time window may confound all the lagged ones.")
    if graph.assumed:
        return asked.covered(
            "An edge was required although the data do not show it, so it does not rule out confounding of other edges."
        )
    try:
        diagrams = widest_diagrams(graph, asked.nodes)
        family = asked.listed(diagrams) if diagrams else None
    except TooMany:
        return asked.adjusted() or asked.covered(f"The {graph.kind.upper()} allows too many diagrams to bound each.")
    if family:
        return family if len(family.problems) == 1 else asked.adjusted() or family
    return asked.covered(
        "No diagram has all the PAG's marks among the query's possible causes, as happens when a test errs, so any "
        "edge may be confounded.",
        trusted=False,
    )


def _refuse_unbounded(source: Source, nodes: frozenset[str]) -> None:
    graph = source.model
    if graph.kind not in ("mag", "pag"):
        raise ValueError(f"An {graph.kind} does not say which variables are causes of which. Pass the MAG or the PAG.")
    for edge in selected_among(graph, nodes):
        raise ValueError(
            f"The edge {edge} says that the rows were selected by effects of both its ends, so they do not show the "
            "population. Write a diagram with the selecting node, and assume Selected(...). If there was no "
            "selection, learn the graph with selection=False."
        )
    for study in source.studies if graph.past else ():
        if study.cluster not in study.frame or not study.frame[study.cluster].is_unique:
            raise ValueError(
                "This is a time-series graph, and the bounds need each row to be an independent series. Pass one "
                "window of each, and name its series: bound(graph, lagged(data, lags, series='id').groupby('id')"
                ".tail(1), query, cluster='id')."
            )


def _mentions(part: Any) -> Iterator[tuple[str, str]]:
    """Each name in an expression, and whether it is "read", "set" or on a "path"."""
    if isinstance(part, Apply):
        yield from itertools.chain(_mentions(part.left), _mentions(part.right))
    elif isinstance(part, Along):
        yield from ((name, "path") for path in part.paths for name in path)
        yield from itertools.chain(_mentions(part.treated), _mentions(part.control))
    elif isinstance(part, Var):
        yield part.name, "read"
        for name, level in part.settings:
            yield from [(name, "set"), *_mentions(level)]


class _Asked:
    """One query and its assumptions, to be put to many diagrams."""

    def __init__(self, source: Source, query: Query, claims: Sequence[Claim]) -> None:
        self.source, self.query, self.claims = source, query, claims
        self.graph: MarkedGraph = source.model
        queries = [query, *(excess for each in claims if isinstance(each, Comparison) for excess in each.excesses)]
        mentions = [
            found for each in queries for mean in each.means() for part in mean.parts for found in _mentions(part)
        ]
        mentions += [(name, "set") for study in source.studies for name in study.assigned]
        mentions += [(each.variable, "read") for each in claims if isinstance(each, About | Selected) and each.variable]
        stated = restrictions_of([each for each in claims if isinstance(each, About)])
        mentions += [(order.by, "read") for order in stated.orders]
        # A name that is no node is left for `Source` to refuse.
        roles = [(node, role) for name, role in mentions if (node := self._node(name)) in self.graph.nodes]
        self.named = frozenset(node for node, _ in roles)
        self.treatments = frozenset(node for node, role in roles if role == "set")
        self.follows_paths = any(role == "path" for _, role in roles)
        self.nodes = self.graph.possible_ancestors(*self.named)

    def _node(self, name: str) -> str:
        """A column `m[0]` belongs to the node `m`."""
        return name if name in self.graph.nodes else re.sub(r"\[\d+\]$", "", str(name))

    def listed(self, diagrams: Iterable[Graph]) -> Family:
        limited = {each.variable for each in self.claims if isinstance(each, Sensitivity)} & self.nodes
        for name in sorted(limited):
            diagrams = [fewer for diagram in diagrams for fewer in self._with_fewer_parents(diagram, name)]
        whole: dict[Graph, bool] = {}
        for diagram in diagrams:
            seen = _ancestral(diagram, self.named)
            whole[seen] = whole.get(seen, False) or self._stands_alone(diagram, frozenset(seen.nodes))
        widest = [each for each in whole if limited or not any(_inside(each, other) for other in whole)]
        problems: dict[Hashable, Problem] = {}
        standing = set()
        for diagram in sorted(widest, key=lambda each: (not whole[each], len(each.nodes))):
            problem = self._pose(diagram)
            if problems.setdefault(_identity(problem), problem) is problem and whole[diagram]:
                standing.add(problem.graph)
            if len(problems) > MOST_PROBLEMS:
                raise TooMany
        return Family(self.graph, _applicable(list(problems.values())), True, frozenset(standing), ())

    def adjusted(self) -> Family | None:
        """One problem for all the diagrams, if the query is an average effect that they give by one adjustment."""
        if len(self.treatments) != 1 or len(self.named) != 2 or self.follows_paths or self.source.confounded:
            return None
        (treatment,), (outcome,) = self.treatments, self.named - self.treatments
        if (diagram := common_adjustment(self.graph, treatment, outcome)) is None:
            return None
        problem = self._pose(diagram)
        simple = problem.contrast and problem.plain and all(isinstance(each, Range) for each in problem.assumptions)
        if not simple or set(problem.graph.observed) != set(diagram.nodes):
            return None
        given = ", ".join(sorted(diagram.parents(treatment))) or "nothing"
        how = f"gives the effect by adjusting for {given}" if diagram.edges else "leaves the outcome unaffected"
        note = f"Each diagram of the {self.graph.kind.upper()} {how}, and that one stands for them all."
        return Family(self.graph, (problem,), False, frozenset(), (note,))

    def covered(self, reason: str, trusted: bool = True) -> Family:
        if self.follows_paths:
            raise ValueError(f"{reason} A path-specific effect needs each diagram separately. Pass one diagram.")
        found = cover(self.graph, self.nodes, self.named, self.treatments, MOST_PROBLEMS, trusted)

        def holds(each: Assumption) -> bool:
            """A claim on an equation holds when it gains parents. `Sensitivity` is about exactly those that it has."""
            if isinstance(each, OfEquation | Sloped):
                return self._node(each.variable) not in found.rewritten
            return kinds(each) <= {"ranges", *RECORDS}

        for each in self.claims:
            if isinstance(each, Assumption) and not holds(each):
                raise Unused(
                    f"{each!r} cannot be used. {reason} Larger diagrams are used instead, in which its variable has "
                    "other parents. Leave it out, or pass one diagram."
                )
        problems = {_identity(problem): problem for problem in map(self._pose, map(admg, found.diagrams))}.values()
        note = (
            f"{reason} So the bounds and their witnesses are for larger diagrams, which keep every undecided edge at "
            "once. The sharp bounds may be narrower."
        )
        return Family(self.graph, _applicable([*problems]), False, frozenset(), (note,))

    def _pose(self, diagram: Graph) -> Problem:
        """Every node is read, so that all the problems share the data and what is fitted to them."""
        model = Graph(self.graph.nodes, diagram.edges, diagram.bidirected)
        problem = replace(self.source, model=model).draft(self.query, self.claims)
        read = problem.reading.graph
        seen = _ancestral(read, {node for node in read.nodes if self._node(node) in self.named} | problem.proxies)
        return replace(
            problem, reading=replace(problem.reading, graph=seen), graph=problem.graph.subgraph(seen.observed)
        )

    def _stands_alone(self, diagram: Graph, seen: frozenset[str]) -> bool:
        """Whether the other nodes can all be plain effects of these. Otherwise they may narrow the bounds."""
        marks = self.graph.marks
        return all(
            (node, other) in diagram.edges if other in self.nodes else marks[other][node] != ARROW
            for node in seen
            for other in marks[node].keys() - seen
        )

    def _with_fewer_parents(self, diagram: Graph, name: str) -> Iterator[Graph]:
        """An edge of a MAG need not be direct, and `Sensitivity` says something else for each set of parents."""
        parents, marks, adjacent = sorted(diagram.parents(name)), self.graph.marks, len(mag(diagram).edges)
        if 2 ** len(parents) > MOST_PROBLEMS or self.nodes.intersection(self._pose(diagram).reading.graph.hidden):
            raise TooMany
        for size in range(len(parents) + 1):
            for lost in itertools.combinations(parents, size):
                edges = set(diagram.edges) - {(parent, name) for parent in lost}
                member = mag(fewer := Graph(diagram.nodes, edges, diagram.bidirected))
                found = ((marks[a][b], mark) for a, ends in member.marks.items() for b, mark in ends.items())
                if len(member.edges) == adjacent and all(stated in (CIRCLE, mark) for stated, mark in found):
                    yield fewer


def _ancestral(graph: Graph, names: Iterable[str]) -> Graph:
    """These nodes and their causes, hidden or not."""
    arrows = nx.DiGraph(graph.edges)
    kept = set(names).union(*(nx.ancestors(arrows, name) for name in names if name in arrows))
    edges, links = (filter(kept.issuperset, each) for each in (graph.edges, graph.bidirected))
    return Graph(kept, edges, links, kept.intersection(graph.hidden))


def _inside(first: Graph, second: Graph) -> bool:
    if first.nodes != second.nodes or first == second:
        return False
    return set(first.edges) <= set(second.edges) and set(first.bidirected) <= set(second.bidirected)


def _identity(problem: Problem) -> Hashable:
    """What sets a problem apart. Variables upstream of every intervention count only by their joint distribution."""
    graph, before = problem.graph, upstream(problem.graph, problem.treatments)
    plain = len(problem.samples) == 1 and not problem.samples[0].randomized and not problem.data.incomplete & before
    if not plain or not all(
        isinstance(each, Range) or (isinstance(each, Linear | Additive | Sloped) and each.variable not in before)
        for each in problem.assumptions
    ):
        before = frozenset()
    arrows = frozenset(edge for edge in graph.edges if edge[0] not in graph.hidden and edge[1] not in before)
    return arrows, frozenset(each for each in graph.causes.values() if not each <= before), repr(problem.encoded)


def _applicable(problems: Sequence[Problem]) -> tuple[Problem, ...]:
    """An assumption about an edge that a diagram lacks says nothing there. One that suits no diagram is an error."""
    unsuited: dict[int, list[ValueError]] = {}

    def suited(problem: Problem) -> Problem:
        kept = []
        for place, each in enumerate(problem.assumptions):
            try:
                check_assumptions(replace(problem, assumptions=(each,)))
                kept.append(each)
            except ValueError as error:
                unsuited.setdefault(place, []).append(error)
        return replace(problem, assumptions=tuple(kept))

    found = tuple(map(suited, problems))
    for errors in unsuited.values():
        if len(errors) == len(problems):
            raise errors[0]
    return found
