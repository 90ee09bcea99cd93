"""From any kind of model to one graph whose observed nodes are columns."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import networkx as nx
import pandas as pd

from pyrobound.graph.mixed import Graph, unused_name
from pyrobound.graph.text import parse
from pyrobound.model.names import listed, refuse_near_misses, unknown


@dataclass(frozen=True)
class Reading:
    """What a model says about the data.

    The observed nodes of `graph` are named by their columns. `aliases` gives the column of each site or input that has
    another name. `supports` gives the values that a column's site can take, where they are finite.
    """

    graph: Graph
    aliases: Mapping[str, str]
    supports: Mapping[str, tuple]


def read(
    model: Callable[..., Any] | Graph | nx.Graph | str,
    frame: pd.DataFrame,
    *,
    inputs: Mapping[str, Hashable | Sequence[Hashable]] | None = None,
    model_kwargs: Mapping[str, Any] | None = None,
    confounded: Iterable[Iterable[str]] | None = None,
    hidden: Iterable[str] = (),
) -> Reading:
    """Read the causal graph of `model`. A node with no column in `frame` is hidden.

    >>> import pyro, pyro.distributions as dist
    >>> def trial():
    ...     health = pyro.sample("health", dist.Normal(0.0, 1.0))
    ...     took = pyro.sample("took", dist.Bernoulli(logits=health))
    ...     pyro.sample("survived", dist.Bernoulli(logits=took + health))
    >>> reading = read(trial, pd.DataFrame({"took": [0, 1], "survived": [1, 1]}))
    >>> reading.graph
    Graph('health [latent]; health -> survived; health -> took; took -> survived')
    >>> reading.supports["survived"]
    (0, 1)
    """
    if not isinstance(frame, pd.DataFrame):
        raise TypeError(f"The data must be a pandas DataFrame, not {type(frame).__name__}.")
    hiding = [hidden] if isinstance(hidden, str) else [str(name) for name in hidden or ()]
    is_graph = isinstance(model, Graph | nx.Graph | str)
    if is_graph:
        if inputs or model_kwargs:
            raise ValueError("inputs= and model_kwargs= are a Pyro model's arguments. Leave them out for a graph.")
        reading = Reading(_as_graph(model), {}, {})
    elif callable(model):
        # Imported here so that reading a graph does not wait for torch.
        from pyrobound.model.structure import read_structure

        reading = Reading(*read_structure(model, frame, inputs or {}, model_kwargs or {}, hiding))
    else:
        raise TypeError(
            "The model must be a Pyro model, a Graph, a networkx DiGraph or text such as 'z -> x -> y; x <-> y', "
            f"not {type(model).__name__}."
        )
    graph = _match_columns(reading, [str(label) for label in frame.columns], hiding)
    if confounded is not None:
        graph = _confound(graph, reading.aliases, confounded)
    elif not is_graph:
        _require_hidden_cause(graph)
    supports = {column: values for column, values in reading.supports.items() if column not in graph.hidden}
    return Reading(graph, reading.aliases, supports)


def _as_graph(model: Graph | nx.Graph | str) -> Graph:
    if isinstance(model, Graph):
        return model
    if isinstance(model, str):
        return parse(model)
    if not model.is_directed():
        raise TypeError(
            "An undirected networkx graph does not say which variable causes which. Use a DiGraph or a MultiDiGraph, "
            "and mark a hidden common cause with add_edge(a, b, bidirected=True)."
        )
    if len({str(node) for node in model}) < len(model):
        raise ValueError("Two nodes of the networkx graph have the same name as text. Relabel one of them.")
    edges = [(str(tail), str(head), marked) for tail, head, marked in model.edges(data="bidirected", default=False)]
    hidden = [
        str(node)
        for node, marks in model.nodes(data=True)
        # `observed="no"` is how DoWhy marks a hidden node.
        if marks.get("hidden") or marks.get("latent") or marks.get("observed", True) in (False, "no")
    ]
    return Graph(
        map(str, model),
        edges=[(tail, head) for tail, head, marked in edges if not marked],
        bidirected=[(tail, head) for tail, head, marked in edges if marked],
        hidden=hidden,
    )


def _node(argument: str, name: object, graph: Graph, aliases: Mapping[str, str]) -> str:
    node = aliases.get(str(name), str(name))
    if node in graph.nodes:
        return node
    if node in graph.parameters:
        raise ValueError(f"{argument}= names {name!r}, a parameter that all rows share. Name a per-row variable.")
    raise unknown(argument, name, "a variable of the model", [*graph.nodes, *aliases])


def _match_columns(reading: Reading, columns: list[str], hiding: list[str]) -> Graph:
    """The graph, with the nodes that have no column hidden."""
    graph = reading.graph
    declared = {*graph.hidden, *(_node("hidden", name, graph, reading.aliases) for name in hiding)}
    missing = [node for node in graph.nodes if node not in declared and node not in columns]
    refuse_near_misses(missing, [column for column in columns if column not in graph.nodes])
    matched = Graph(graph.nodes, graph.edges, graph.bidirected, [*declared, *missing], graph.parameters)
    if not matched.observed:
        raise ValueError(
            f"No variable of the model ({listed(graph.nodes)}) is a column of the data ({listed(columns)}). Give the "
            "measured variables their columns' names, or pass a Pyro model's obs= arguments through inputs=."
        )
    for node in matched.observed:
        if columns.count(node) > 1:
            raise ValueError(f"The data have several columns named {node!r}. Rename or drop all but one.")
    return matched


def _confound(graph: Graph, aliases: Mapping[str, str], groups: Iterable[Iterable[str]]) -> Graph:
    """The graph, with a further hidden cause for each group."""
    form = "confounded= takes a list of groups of two or more variables, as [('x', 'y')], or [] for none"
    if isinstance(groups, str | Mapping) or not isinstance(groups, Iterable):
        raise TypeError(f"{form}; got {groups!r}.")
    causes: dict[str, list[str]] = {}
    for group in groups:
        if isinstance(group, str) or not isinstance(group, Iterable):
            raise TypeError(f"{form}; got the group {group!r}.")
        children = sorted({_node("confounded", name, graph, aliases) for name in group})
        if len(children) < 2:
            raise ValueError(f"{form}; got the group {group!r}.")
        causes[unused_name("<->".join(children), graph.nodes)] = children
    forks = [(cause, child) for cause, children in causes.items() for child in children]
    return Graph(graph.nodes, [*graph.edges, *forks], graph.bidirected, [*graph.hidden, *causes], graph.parameters)


def _require_hidden_cause(graph: Graph) -> None:
    # Bidirected edges here come from sites that observe several columns at once, which claim nothing about the rest.
    if not Graph(graph.nodes, graph.edges, hidden=graph.hidden).causes:
        example = next(((tail, head) for tail, head in graph.project().edges[::-1]), ("treatment", "outcome"))
        raise ValueError(
            "This Pyro model has no hidden common cause, so it claims that nothing unmeasured confounds its variables. "
            f"Name the variables that may share one, as confounded=[{example!r}], or make the claim with confounded=[]."
        )
