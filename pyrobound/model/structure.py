"""The causal graph of a Pyro model."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import networkx as nx
import pandas as pd

from pyrobound.graphs.mixed import Graph
from pyrobound.model import branches, refusals
from pyrobound.model.arguments import Input, check_arguments, few_rows, is_column, probes
from pyrobound.model.coincidences import cleared
from pyrobound.model.errors import ModelFailed, TooFewRows, Unreadable, untraced
from pyrobound.model.flow import Flow, Flows, merged
from pyrobound.model.inputs import assembled
from pyrobound.model.perturbation import Perturbations
from pyrobound.model.reruns import Reruns
from pyrobound.model.rows import find_rows
from pyrobound.model.running import Run, run
from pyrobound.model.wiring import Wiring, wire

# A model that failed on a few rows is tried on them all, within limits that keep a real error quick to come.
QUICK_ROWS = 20_000
MOST_SITES_ON_RETRY = 500
ABOUT_RESHAPES = r"invalid for input of size|don't multiply up"
ABOUT_DTYPES = r"dtype|scalar type|Long|Float|Double|Bool|as indices|more than \d+ sites"


def read_structure(
    model: Callable[..., Any],
    frame: pd.DataFrame,
    inputs: Mapping[str, Any],
    model_kwargs: Mapping[str, Any],
    hiding: Collection[str],
) -> tuple[Graph, dict[str, tuple[str, ...]], dict[str, tuple], Run, frozenset[str]]:
    """The graph, the columns of each site or input with another name, the supports, one run, and its indexed sites.

    The model is run on a few rows while every torch call is recorded. An edge is a path of calls, whatever the values
    were, so a coefficient that happens to be zero loses none. Further runs with changed values check the result.
    """
    check_arguments(model, frame, inputs, model_kwargs)
    labels = {str(label) for label in frame.columns}
    columns = labels.difference(hiding)
    model = assembled(model, inputs)
    first, again = _first_run(model, frame, inputs, model_kwargs)
    if counted := first.counted:
        first, again = _first_run(model, frame, inputs, model_kwargs, covered=counted)
    known: dict[int, Flows] = {}

    def follow(path: Run) -> Flows:
        if id(path) not in known:
            rows = find_rows(path, labels)
            # Untaped runs cannot be steered down a branch, so they clear nothing in a model that has one.
            if not branches.answers_of(path):
                rows = cleared(rows, Reruns(model, model_kwargs, path), labels, len(frame))
            known[id(path)] = Flows(path, rows, columns, len(frame))
        return known[id(path)]

    paths = branches.explore(first, again, lambda path: refusals.forks(follow(path)))
    asked = {each.question: follow(path).into(each.step) for path in paths for each in path.escapes}
    deciding = {name: [asked[key] for key in keys] for name, keys in branches.deciding(paths).items()}
    decided_by = {name: merged(flow for flow in flows if not _is_guard(flow)) for name, flows in deciding.items()}
    wirings = [wire(follow(path), decided_by, columns) for path in paths]
    refusals.check_loops(follow(first))
    refusals.check_repeatable(first, again)
    refusals.check_sizes(follow(first), again)
    graph, renamed, supports = _united(wirings)
    perturbations = Perturbations(follow(first), Reruns(model, model_kwargs, first), graph, wirings[0].sites)
    perturbations.check()
    for site, nodes in (pair for each in wirings for pair in each.sites.items()):
        guards = merged(filter(_is_guard, deciding.get(site.name, ())))
        if strangers := [column for column in guards.columns if perturbations.reach(column).isdisjoint(nodes)]:
            raise untraced(site.name, strangers, site.step.place)
    indexed = frozenset(site.name for path in paths for site in path.sites if site.step in follow(path).indexed)
    return graph, renamed, supports, first, indexed


def _is_guard(flow: Flow) -> bool:
    """Whether a branch tests all the data, as `if treated.any()` does. It may only skip work on the same columns."""
    return bool(flow.pooled and flow.pooled.operation in ("any", "all") and not flow.sites)


def _first_run(
    model: Callable[..., Any],
    frame: pd.DataFrame,
    inputs: Mapping[str, Any],
    model_kwargs: Mapping[str, Any],
    batch: int = 0,
    covered: Collection[str] = (),
) -> tuple[Run, Callable[..., Run]]:
    """A run that works, and a way to run the model again with the same arguments."""
    failures: list[tuple[list[Input], Exception]] = []

    def attempts() -> Iterator[tuple[list[Input], dict[str, Any]]]:
        for probe in probes(few_rows(frame, inputs, batch, covered), inputs):
            yield probe, {"long_loop": len(frame)}
        # The model may insist on every row, as with a plate of a fixed size.
        if len(frame) <= QUICK_ROWS or any(
            re.search(f"{len(frame)}|{ABOUT_RESHAPES}", str(each)) for _, each in failures
        ):
            for probe in probes(frame, inputs):
                yield probe, {"most_sites": MOST_SITES_ON_RETRY}

    for probe, options in attempts():
        options["is_column"] = functools.partial(is_column, frame)
        again: Callable[..., Run] = functools.partial(run, model, probe, model_kwargs, **options)
        try:
            first = again({})
        except Unreadable:
            raise
        except Exception as error:
            if isinstance(error, TooFewRows) and probe and error.batch > batch:
                return _first_run(model, frame, inputs, model_kwargs, error.batch, covered)
            failures.append((probe, error))
            # No other dtype or length mends a misspelt name, and a loop that proved too long stays so.
            if isinstance(error, NameError | OverflowError):
                break
            continue
        if not first.sites:
            raise Unreadable("The model has no pyro.sample site. Pass the model itself, not a function that makes it.")
        # A few rows can fill one group of nested plates, and be broadcast to the others.
        nested = [[size for _, size in site.plates] for site in first.sites if site.given and len(site.plates) > 1]
        if probe and len(probe[0].tensor) != len(frame) and len(frame) in map(math.prod, nested):
            failures.append((probe, ValueError(f"Its plates hold {len(frame)} rows.")))
            continue
        return first, again
    # A complaint about a dtype is likelier to come from a wrong guess than from the fault that stopped every guess.
    probe, failure = min(failures, key=lambda each: bool(re.search(ABOUT_DTYPES, str(each[1]))))
    shapes = ", ".join(f"{each.name}: {each.tensor.dtype} {list(each.tensor.shape)}" for each in probe)
    raise ModelFailed(
        failure,
        f"It was called with {f'the tensors {shapes}' if probe else 'no per-row arguments'}. In inputs=, a column's "
        "name gives a vector and a list of names gives a matrix. Other arguments go in model_kwargs=.",
    ) from failure


def _united(wirings: Sequence[Wiring]) -> tuple[Graph, dict[str, tuple[str, ...]], dict[str, tuple]]:
    nodes = {node for each in wirings for node in each.nodes}
    arrows = nx.DiGraph([edge for each in wirings for edge in each.edges])
    arrows.add_nodes_from(nodes)
    for column, reader in sorted(edge for each in wirings for edge in each.gap_edges):
        # Leaving out the rows that lack an outcome does not make the outcome a cause of its own causes.
        if not nx.has_path(arrows, reader, column):
            arrows.add_edge(column, reader)
    graph = Graph(
        nodes,
        edges=arrows.edges,
        bidirected=[edge for each in wirings for edge in each.bidirected],
        parameters=[name for each in wirings for name in each.parameters],
    )
    columns = {name: group for each in wirings for name, group in each.columns.items() if name not in nodes}
    supports = {
        node: tuple(sorted({level for each in wirings for level in each.supports[node]}))
        for node in sorted(nodes)
        if all(node in each.supports for each in wirings)
    }
    return graph, columns, supports
