"""The Possible-D-SEP stage: with hidden causes, a pair's only separating sets may hold a node adjacent to neither."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping

import networkx as nx

from pyrobound.discovery.independence import question
from pyrobound.discovery.skeleton import Given, Pair, Skeleton, pair
from pyrobound.graphs.walks import explore

# Each edge that may yet be separated, with the nodes that its separating set can hold.
Suspects = Mapping[Pair, Collection[int]]


def search_distant(skeleton: Skeleton, search: Callable[[Skeleton, Suspects], None]) -> None:
    """Each pair that is separated can show up another."""
    while suspects := _suspects(skeleton):
        search(skeleton, suspects)
        if not (separated := [edge for edge in suspects if edge in skeleton.separators]):
            return
        for edge in separated:
            skeleton.minimise(edge)


class _Arrowheads:
    """The augmented skeleton of Claassen, Mooij and Heskes (2013), worked out only where it is looked at.

    If adding a node to a minimal separating set joins the pair again, it is no ancestor of the pair or of the set.
    """

    def __init__(self, skeleton: Skeleton) -> None:
        self._skeleton, self._known = skeleton, dict[Pair, bool]()
        self._naming = defaultdict[int, list[tuple[Pair, Given]]](list)
        for edge, given in skeleton.separators.items():
            for node in edge + given:
                self._naming[node].append((edge, given))

    def among(self, ends: Iterable[Pair]) -> set[Pair]:
        """Those (a, b) whose edge has an arrowhead at b."""
        wanted, skeleton, apart = set(ends), self._skeleton, self._skeleton.separators.get
        asked = [
            ((a, b), question(*edge, [*given, b]))
            for a, b in wanted.difference(self._known)
            for edge, given in self._naming[a]
            # A node that the same set separates from either end cannot join them.
            if b not in edge
            and b not in given
            and given != apart(pair(b, edge[0]))
            and given != apart(pair(b, edge[1]))
        ]
        values = skeleton.test.ask([each for _, each in asked])
        joined = {end for (end, _), value in zip(asked, values, strict=True) if value <= skeleton.alpha}
        self._known |= {end: end in joined for end in wanted.difference(self._known)}
        return {end for end in wanted if self._known[end]}

    def bidirected(self, edges: Iterable[Pair]) -> set[Pair]:
        """Those with an arrowhead at both ends. One end is looked at first, since that settles most."""
        halves = self.among(edges)
        return {(a, b) for b, a in self.among((b, a) for a, b in halves)}


def _suspects(skeleton: Skeleton) -> Suspects:
    """Such a pair x, y lies in u <-> x <-> y <-> v, where u and v are apart, u may lead to y and v to x.

    That is their lemma 4. It makes a cycle, and all that separates the pair lies in the same biconnected component.
    """
    heads, found = _Arrowheads(skeleton), {}
    for edges in nx.biconnected_component_edges(nx.Graph(skeleton.edges())):
        if len(edges) < 4:
            continue
        block = nx.Graph(edges)

        def flanks(x: int, y: int, within: nx.Graph = block) -> list[Pair]:
            both = itertools.product(set(within[x]) - {y}, set(within[y]) - {x})
            return [(u, v) for u, v in both if u != v and v not in skeleton.neighbours[u]]

        middles = heads.bidirected(pair(x, y) for x, y in edges if flanks(x, y))
        links = nx.Graph(list(heads.bidirected(pair(*edge) for edge in block.edges(itertools.chain(*middles)))))
        if not (middles := {edge for edge in middles if flanks(*edge, links)}):
            continue
        arrows = nx.DiGraph(block)
        arrows.remove_edges_from([(b, a) for a, b in heads.among(arrows.edges)])
        for x, y in middles:
            above = {end: nx.ancestors(arrows, end) for end in (x, y)}
            if any(u in above[y] and v in above[x] for u, v in flanks(x, y, links)):
                found[x, y] = above[x] | above[y]
    return found


def search_possible_d_sep(skeleton: Skeleton, suspects: Suspects) -> None:
    """FCI: try every subset of the nodes that paths of possible colliders reach from either end."""
    neighbours = skeleton.neighbours

    def reached(start: int, within: Collection[int]) -> set[int]:
        def step(edge: Pair) -> Iterable[Pair]:
            a, b = edge
            onward = neighbours[b].intersection(within) - {a, start}
            return [(b, c) for c in onward if b not in skeleton.separators.get(pair(a, c), ())]

        return {node for _, node in explore([(start, first) for first in neighbours[start] if first in within], step)}

    pools = {edge: [skeleton.pool(edge, reached(end, within)) for end in edge] for edge, within in suspects.items()}
    for size in range(1, skeleton.depth + 1):
        if not (pools := {edge: pools[edge] for edge in skeleton.separate(skeleton.subsets(pools, size))}):
            return


def search_hierarchies(skeleton: Skeleton, suspects: Suspects) -> None:
    """FCI+: try only sets of neighbours, each with all that separates its members, and all that separates those."""
    separators = dict(skeleton.separators)

    def hierarchy(edge: Pair, base: Given) -> Given:
        members = [*edge, *base]
        for place, node in enumerate(members):
            for other in members[:place]:
                members += [each for each in separators.get(pair(node, other), ()) if each not in members]
        return tuple(skeleton.pool(edge, members))

    pools = {
        edge: [skeleton.pool(edge, (skeleton.neighbours[edge[0]] | skeleton.neighbours[edge[1]]).intersection(within))]
        for edge, within in suspects.items()
    }
    for size in range(2, skeleton.depth + 1):
        bases = skeleton.subsets(pools, size).items()
        options = {edge: {hierarchy(edge, base) for base in each} for edge, each in bases}
        tried = {
            edge: sorted(given for given in each if len(given) <= skeleton.depth) for edge, each in options.items()
        }
        if not (pools := {edge: pools[edge] for edge in skeleton.separate(tried)}):
            return
