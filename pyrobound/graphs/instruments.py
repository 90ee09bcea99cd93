"""A graph's instruments, and the controls that make them valid."""

from __future__ import annotations

from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass

from pyrobound.graphs.adjustment import Names, as_set, projected, separators, without_effects
from pyrobound.graphs.mixed import Graph


@dataclass(frozen=True)
class Instrument:
    """`name` is an instrument once `given` is held fixed."""

    name: str
    given: tuple[str, ...] = ()

    def __str__(self) -> str:
        return self.name + (f" given {', '.join(self.given)}" if self.given else "")


def is_instrument(graph: Graph | str, instrument: Names, treatment: str, outcome: str, given: Names = ()) -> bool:
    """Whether, given `given`, `instrument` goes with the treatment, and with the outcome only through the treatment.

    >>> graph = "u [latent]; u -> x -> z -> e -> d; u -> d"
    >>> is_instrument(graph, "z", "e", "d", given="x"), is_instrument(graph, "z", "e", "d")
    (True, False)
    """
    movers, controls = as_set(instrument), as_set(given)
    graph = projected(graph, movers, controls, as_set(treatment), as_set(outcome))
    return (
        graph.descendants(treatment).isdisjoint(movers | controls)
        and not graph.separated(movers, [treatment], controls)
        and without_effects(graph, [treatment]).separated(movers, [outcome], controls)
    )


def list_instruments(graph: Graph | str, treatment: str, outcome: str) -> list[Instrument]:
    """Each instrument, with a minimal set to give. That set is drawn from its own ancestors and the outcome's.

    >>> list_instruments("z -> x -> y; x <-> y; c -> {z y}", "x", "y")
    [Instrument(name='z', given=('c',))]
    """
    graph = projected(graph, as_set(treatment), as_set(outcome))
    cut, before = without_effects(graph, [treatment]), set(graph.observed) - graph.descendants(treatment) - {outcome}
    # The separator nearest the outcome is the one that leaves most paths to the treatment open.
    return [
        Instrument(name, tuple(sorted(given)))
        for name in sorted(before)
        for given in separators(cut, outcome, name, before)
        if not graph.separated([name], [treatment], given)
    ]


@dataclass(frozen=True)
class Instruments:
    """Given `controls`, `moving` and `idle` are independent of how the outcomes respond to the treatment.

    Only `moving` bear on the treatment itself.
    """

    moving: tuple[str, ...] = ()
    controls: tuple[str, ...] = ()
    idle: tuple[str, ...] = ()


def find_instruments(
    graph: Graph, treatment: str, outcomes: Iterable[str], preferred: Sequence[str], barred: Iterable[str] = ()
) -> Instruments:
    """A maximal set of instruments in a projected graph, with as many controls as keep them valid.

    >>> edges = [("z", "x"), ("x", "y"), ("c", "z"), ("c", "y")]
    >>> find_instruments(Graph(edges=edges, bidirected=[("x", "y")]).project(), "x", ["y"], "czxy")
    Instruments(moving=('z',), controls=('c',), idle=())
    """
    return PotentialOutcomes(graph, [({treatment}, set(outcomes))]).instruments(preferred, [treatment, *barred])


class PotentialOutcomes:
    """Some outcomes in each of several worlds. A world is given by the variables that are set in it."""

    def __init__(self, graph: Graph, worlds: Iterable[tuple[Set[str], Set[str]]]) -> None:
        listed = list(worlds)
        self.graph, self._cuts = graph, [(without_effects(graph, held), outcomes) for held, outcomes in listed]
        self.treatments = frozenset[str]().union(*(held for held, _ in listed))

    def independent(self, names: Iterable[str], given: Iterable[str]) -> bool:
        """Whether the outcomes are jointly independent of these variables, as they naturally are."""
        movers, controls = frozenset(names), frozenset(given)
        return all(cut.separated(movers, outcomes, controls) for cut, outcomes in self._cuts)

    def instruments(self, preferred: Sequence[str], barred: Iterable[str] = ()) -> Instruments:
        """A treatment that nothing confounds is its own instrument."""
        graph, treatments = self.graph, self.treatments
        targets = frozenset[str]().union(*(outcomes for _, outcomes in self._cuts))
        before = frozenset(graph.observed) - graph.descendants(*graph.children(*treatments)) - targets
        direct = graph.parents(*treatments)
        ranked = sorted(before, key=lambda node: (node not in treatments, node not in direct, preferred.index(node)))

        def needed(chosen: frozenset[str]) -> frozenset[str]:
            # If any controls separate two sets, their ancestors do (Tian, Paz and Pearl, 1998).
            causes = frozenset[str]().union(*(cut.ancestors(*chosen, *outcomes) for cut, outcomes in self._cuts))
            return (causes & before) - chosen - treatments

        valid: frozenset[str] = frozenset()
        excluded = (graph.parents(*targets) - treatments).union(barred)
        for node in ranked:
            if node not in excluded and self.independent(valid | {node}, needed(valid | {node})):
                valid |= {node}
        if not valid:
            return Instruments()
        controls = needed(valid)
        for node in ranked:
            if node not in valid | controls | treatments and self.independent(valid, controls | {node}):
                controls |= {node}
        moving, moved = valid, (treatments | targets) - valid
        for node in reversed(ranked):
            if node in valid - treatments and graph.separated([node], moved, controls | (moving - {node})):
                moving -= {node}
        if not moving:
            return Instruments()
        return Instruments(*(tuple(sorted(each, key=preferred.index)) for each in (moving, controls, valid - moving)))
