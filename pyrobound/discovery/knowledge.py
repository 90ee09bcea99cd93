"""Background knowledge: tiers, and required and forbidden edges, as edge marks."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import networkx as nx

from pyrobound.graphs.mixed import Edge
from pyrobound.graphs.walks import ARROW, CIRCLE, TAIL, Marks, children, explore, parents
from pyrobound.model.names import unknown

Tiers = Iterable[str | Iterable[str]]


@dataclass(frozen=True, eq=False)
class Knowledge:
    """None of it rules out a hidden cause, so it removes no edge. Only a required edge gives a tail."""

    tier: Mapping[str, int]
    required: nx.DiGraph
    forbidden: frozenset[Edge]

    @classmethod
    def read(cls, names: Sequence[str], tiers: Tiers, required: Iterable[Edge], forbidden: Iterable[Edge]) -> Knowledge:
        def known(argument: str, name: object) -> str:
            if str(name) not in names:
                raise unknown(argument, name, "a variable", names)
            return str(name)

        def edges(argument: str, pairs: Iterable[Edge]) -> list[Edge]:
            found = [pairs] if isinstance(pairs, str) else list(pairs)
            for pair in found:
                if not isinstance(pair, tuple | list) or len(pair) != 2 or pair[0] == pair[1]:
                    raise ValueError(f"{argument}= takes pairs of two variables, as [('x', 'y')]; got {pair!r}.")
            return [(known(argument, pair[0]), known(argument, pair[1])) for pair in found]

        if isinstance(tiers, str | Mapping | set | frozenset):
            raise TypeError("tiers= takes a list of groups, the earliest first, as [['age', 'sex'], ['x'], ['y']].")
        tier: dict[str, int] = {}
        for place, group in enumerate(tiers):
            for name in group if isinstance(group, Iterable) and not isinstance(group, str) else [group]:
                if tier.setdefault(known("tiers", name), place) != place:
                    raise ValueError(f"tiers= has {name!r} in two tiers. Keep it in one.")
        arrows = nx.DiGraph(edges("required", required))
        if not nx.is_directed_acyclic_graph(arrows):
            cycle = ", ".join(f"{tail} -> {head}" for tail, head in nx.find_cycle(arrows))
            raise ValueError(f"required= has a cycle: {cycle}. Drop one of these edges.")
        found = cls(tier, arrows, frozenset(edges("forbidden", forbidden)))
        for cause, effect in found.causes():
            if found.later(cause, effect) or (cause, effect) in found.forbidden:
                argument = "tiers" if found.later(cause, effect) else "forbidden"
                raise ValueError(f"required= makes {cause!r} a cause of {effect!r}, and {argument}= rules that out.")
        return found

    def causes(self) -> list[Edge]:
        """The pairs that chains of required edges join."""
        return [(cause, effect) for cause in self.required for effect in nx.descendants(self.required, cause)]

    def later(self, name: str, *others: str) -> bool:
        """Whether a variable is known to come after all these others."""
        tier = self.tier
        return name in tier and all(other in tier and tier[other] < tier[name] for other in others)

    def mark(self, marks: Marks) -> None:
        """Put what is known on a skeleton of circles."""
        for a, b in [(a, b) for a, ends in marks.items() for b in ends]:
            if self.later(b, a) or (b, a) in self.forbidden:
                marks[a][b] = ARROW
        for cause, effect in self.causes():
            if effect in marks[cause]:
                marks[effect][cause], marks[cause][effect] = TAIL, ARROW

    def enforce(self, marks: Marks) -> None:
        """Take back the learned tails on any chain of causes that goes against what is known, or round in a circle."""
        above = {node: explore([node], lambda each: parents(marks, each)) for node in marks}
        below = {node: explore([node], lambda each: children(marks, each)) for node in marks}
        latest = {node: max(self.tier.get(each, -1) for each in above[node]) for node in marks}
        earliest = {node: min(self.tier.get(each, math.inf) for each in below[node]) for node in marks}
        doubted = [
            (tail, head)
            for tail in marks
            for head in children(marks, tail)
            if (latest[tail] > earliest[head] or head in above[tail]) and not self.required.has_edge(tail, head)
        ]
        for tail, head in doubted:
            marks[head][tail] = CIRCLE
