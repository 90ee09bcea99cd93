"""From any kind of model to one graph whose observed nodes are columns."""

from __future__ import annotations

import difflib
import functools
import itertools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import networkx as nx
import pandas as pd

from pyrobound.graphs.marked import MarkedGraph
from pyrobound.graphs.mixed import Graph, unused_name
from pyrobound.graphs.text import as_diagram
from pyrobound.model.names import listed, refuse_near_misses, unknown

if TYPE_CHECKING:
    from pyrobound.model.running import Run


@dataclass(frozen=True, eq=False)
class Program:
    """A Pyro model with its fixed arguments, and a run of it that shows what its sites read.

    `model` takes one tensor for each of the run's inputs. `arguments` turns those into the user's own arguments.
    `indexed` holds the sites whose elements a variable picks for each row, as in `quality[clinic]`.
    """

    model: Callable[..., Any]
    kwargs: Mapping[str, Any]
    run: Run
    arguments: Callable[[Mapping[str, Any]], dict[str, Any]]
    indexed: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Reading:
    """What a model says about the data.

    The observed nodes of `graph` are named by their columns. `columns` gives those of each site, input or vector that
    has another name. `supports` gives the values that a column's site can take, where they are finite.
    `derived_from` holds the columns that derived inputs are computed from. `unmatched` gives each node that is hidden
    only because no column has its name, with the unused columns whose names are most like it.
    """

    graph: Graph
    columns: Mapping[str, tuple[str, ...]]
    supports: Mapping[str, tuple]
    program: Program | None = None
    derived_from: frozenset[str] = frozenset()
    unmatched: Mapping[str, Sequence[str]] = field(default_factory=dict)

    @property
    def aliases(self) -> dict[str, str]:
        """The names that stand for one column."""
        return {name: group[0] for name, group in self.columns.items() if len(group) == 1}


def read(
    model: Callable[..., Any] | Graph | nx.Graph | str,
    frame: pd.DataFrame,
    *,
    inputs: Mapping[str, Any] | None = None,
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
    is_graph = isinstance(model, Graph | MarkedGraph | nx.Graph | str)
    if is_graph:
        if inputs or model_kwargs:
            raise ValueError("inputs= and model_kwargs= are a Pyro model's arguments. Leave them out for a graph.")
        reading = Reading(_as_graph(model), {}, {})
    elif callable(model):
        # Imported here so that reading a graph does not wait for torch.
        from pyrobound.model.inputs import arguments, assembled, derived_from
        from pyrobound.model.structure import read_structure

        inputs, model_kwargs = inputs or {}, model_kwargs or {}
        graph, columns, supports, run, indexed = read_structure(model, frame, inputs, model_kwargs, hiding)
        program = Program(assembled(model, inputs), model_kwargs, run, functools.partial(arguments, inputs), indexed)
        reading = Reading(graph, columns, supports, program, derived_from(inputs))
    else:
        raise TypeError(
            "The model must be a Pyro model, a Graph, a networkx DiGraph or text such as 'z -> x -> y; x <-> y', "
            f"not {type(model).__name__}."
        )
    labels = [str(label) for label in frame.columns]
    reading = _split_vectors(reading, labels, hiding)
    graph, unmatched = _match_columns(reading, labels, hiding)
    if confounded is not None:
        graph = _confound(graph, reading, confounded)
    elif not is_graph:
        _require_hidden_cause(graph)
    supports = {column: values for column, values in reading.supports.items() if column not in graph.hidden}
    return replace(reading, graph=graph, supports=supports, unmatched=unmatched)


def _as_graph(model: Graph | MarkedGraph | nx.Graph | str) -> Graph:
    if isinstance(model, Graph | MarkedGraph | str):
        return as_diagram(model)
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


def _split_vectors(reading: Reading, labels: list[str], hiding: list[str]) -> Reading:
    """A node `m` with the columns `m[0]`, `m[1]` and so on becomes those columns, which may depend on one another."""
    graph, parts = reading.graph, dict[str, list[str]]()
    for label in labels:
        found = re.fullmatch(r"(.*)\[(\d+)\]", label)
        if found and found[1] in graph.nodes and found[1] not in (*labels, *hiding, *graph.hidden):
            parts.setdefault(found[1], []).append(label)
    if not parts:
        return reading
    vectors = {name: tuple(sorted(group, key=lambda label: (len(label), label))) for name, group in parts.items()}

    def spread(edges: Iterable[tuple[str, str]]) -> list[Any]:
        return [pair for edge in edges for pair in itertools.product(*(vectors.get(end, [end]) for end in edge))]

    split = Graph(
        [column for node in graph.nodes for column in vectors.get(node, [node])],
        spread(graph.edges),
        spread(graph.bidirected) + [pair for group in vectors.values() for pair in itertools.combinations(group, 2)],
        graph.hidden,
        graph.parameters,
    )
    return replace(reading, graph=split, columns={**reading.columns, **vectors})


def _nodes(argument: str, name: object, reading: Reading) -> tuple[str, ...]:
    graph, nodes = reading.graph, reading.columns.get(str(name), (str(name),))
    if nodes[0] in graph.nodes:
        return nodes
    if nodes[0] in graph.parameters:
        raise ValueError(f"{argument}= names {name!r}, a parameter that all rows share. Name a per-row variable.")
    raise unknown(argument, name, "a variable of the model", [*graph.nodes, *reading.columns])


def _match_columns(reading: Reading, columns: list[str], hiding: list[str]) -> tuple[Graph, dict[str, list[str]]]:
    """The graph, with the nodes that have no column hidden; and the columns that each of those might have meant."""
    graph = reading.graph
    declared = {*graph.hidden, *(node for name in hiding for node in _nodes("hidden", name, reading))}
    missing = [node for node in graph.nodes if node not in declared and node not in columns]
    refuse_near_misses(missing, unused := [column for column in columns if column not in graph.nodes])
    matched = Graph(graph.nodes, graph.edges, graph.bidirected, [*declared, *missing], graph.parameters)
    if not matched.observed:
        raise ValueError(
            f"No variable of the model ({listed(graph.nodes)}) is a column of the data ({listed(columns)}). Give the "
            "measured variables their columns' names, or pass a Pyro model's obs= arguments through inputs=."
        )
    for node in matched.observed:
        if columns.count(node) > 1:
            raise ValueError(f"The data have several columns named {node!r}. Rename or drop all but one.")
    return matched, {node: difflib.get_close_matches(node, unused) for node in missing}


def _confound(graph: Graph, reading: Reading, groups: Iterable[Iterable[str]]) -> Graph:
    """The graph, with a further hidden cause for each group."""
    form = "confounded= takes a list of groups of two or more variables, as [('x', 'y')], or [] for none"
    if isinstance(groups, str | Mapping) or not isinstance(groups, Iterable):
        raise TypeError(f"{form}; got {groups!r}.")
    causes: dict[str, list[str]] = {}
    for group in groups:
        if isinstance(group, str) or not isinstance(group, Iterable):
            raise TypeError(f"{form}; got the group {group!r}.")
        children = sorted({node for name in group for node in _nodes("confounded", name, reading)})
        if len(children) < 2:
            raise ValueError(f"{form}; got the group {group!r}.")
        causes[unused_name("<->".join(children), graph.nodes)] = children
    forks = [(cause, child) for cause, children in causes.items() for child in children]
    return Graph(graph.nodes, [*graph.edges, *forks], graph.bidirected, [*graph.hidden, *causes], graph.parameters)


def _require_hidden_cause(graph: Graph) -> None:
    # Bidirected edges here come from sites that observe several columns at once. Those claim nothing about confounding,
    # unless one of the columns causes another, as in a joint distribution of a treatment and an outcome.
    is_joint = any(pair in graph.edges or pair[::-1] in graph.edges for pair in graph.bidirected)
    if not is_joint and not Graph(graph.nodes, graph.edges, hidden=graph.hidden).causes:
        example = next(((tail, head) for tail, head in graph.project().edges[::-1]), ("treatment", "outcome"))
        raise ValueError(
            "This Pyro model has no hidden common cause, so it assumes that there is no unmeasured confounding. Name "
            f"the variables that may share one, as confounded=[{example!r}], or confirm that assumption with "
            "confounded=[]."
        )
