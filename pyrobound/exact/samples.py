"""What each sample shows of the graph: some c-factors as numbers, and the rest only through one joint table."""

from __future__ import annotations

from dataclasses import dataclass, replace

from pyrobound.assumptions import Restrictions
from pyrobound.data import Data, Sample
from pyrobound.exact.tables import Tables
from pyrobound.graphs.mixed import Graph, unused_name

District = frozenset[str]


@dataclass(frozen=True, eq=False)
class Showing:
    """`tables` holds the graph as the sample's design left it, and data whose gaps are filled with anything."""

    sample: Sample
    tables: Tables
    tainted: frozenset[str]  # whole c-components whose factors the sample does not give

    @property
    def clean(self) -> list[District]:
        return [key for key in self.tables.graph.components() if not key & (self.tainted | self.sample.randomized)]


def doubtful(data: Data, graph: Graph, restrictions: Restrictions) -> frozenset[str]:
    """The variables whose values, or whose distribution, the rows may not show as they are."""
    found, selected = data.incomplete.union(restrictions.error_rates), restrictions.selected
    if selected:
        found |= graph.ancestors(selected.variable) if selected.variable else set(graph.observed)
    return found.intersection(graph.observed)


def show(sample: Sample, tables: Tables, restrictions: Restrictions) -> Showing:
    graph = tables.graph.intervened(sample.randomized)
    if sample.data.incomplete:
        graph = graph.subgraph(graph.ancestors(*sample.present.intersection(graph.observed)))
    # Only how often a selected variable takes each value is in doubt, so its children's factors are not.
    unseen = sample.data.incomplete.union(restrictions.error_rates).intersection(graph.observed)
    wanted = doubtful(sample.data, graph, restrictions) | graph.children(*unseen)
    tainted = frozenset[str]()
    while not wanted <= tainted:
        tainted = tainted.union(*map(graph.component, wanted))
        # The joint table takes the distribution of its inputs from the data, so none of them may follow from its
        # members.
        wanted = graph.parents(*tainted) & graph.descendants(*tainted)
    order = [name for name in tables.order if name in graph.observed]
    return Showing(sample, replace(tables, graph=graph, order=order, data=sample.data.filled), tainted)


def with_one_distribution(graph: Graph, members: frozenset[str]) -> Graph:
    """The graph in which these upstream variables may have any joint distribution."""
    causes = {name: children for name, children in graph.causes.items() if not children <= members}
    return graph.with_causes({**causes, unused_name("context", graph.nodes): members}, cut=members)
