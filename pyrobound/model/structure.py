"""The causal graph of a Pyro model."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any

import pandas as pd

from pyrobound.graph.mixed import Graph
from pyrobound.model import branches, refusals
from pyrobound.model.arguments import Input, check_arguments, probes
from pyrobound.model.flow import Flows, merged
from pyrobound.model.rows import find_rows
from pyrobound.model.running import Run, Unreadable, run
from pyrobound.model.wiring import Wiring, wire


def read_structure(
    model: Callable[..., Any],
    frame: pd.DataFrame,
    inputs: Mapping[str, Hashable | Sequence[Hashable]],
    model_kwargs: Mapping[str, Any],
    hiding: Collection[str],
) -> tuple[Graph, dict[str, str], dict[str, tuple]]:
    """The graph, the column of each site or input that has another name, and the finite supports.

    The model is run on a few rows while every torch call is recorded. An edge is a path of calls, whatever the values
    were, so a coefficient that happens to be zero loses none.
    """
    refusals.refuse_wrapped(model)
    check_arguments(model, frame, inputs, model_kwargs)
    labels = {str(label) for label in frame.columns}
    columns = labels.difference(hiding)
    probe, first = _first_run(model, frame, inputs, model_kwargs)
    again = functools.partial(run, model, probe, model_kwargs)
    known: dict[int, Flows] = {}

    def follow(path: Run) -> Flows:
        if id(path) not in known:
            known[id(path)] = Flows(path, find_rows(path, labels), columns, len(frame))
        return known[id(path)]

    paths = branches.explore(first, again, lambda path: refusals.forks(follow(path)))
    asked = {branches.question(each): follow(path).into(each.step) for path in paths for each in path.escapes}
    decided_by = {name: merged(asked[key] for key in keys) for name, keys in branches.deciding(paths).items()}
    wirings = [wire(follow(path), decided_by, columns) for path in paths]
    if all(escape.choices or not follow(first).into(escape.step).shared for escape in first.escapes):
        refusals.check_repeatable(first, again(branches.answers_of(first), 1))
    return _united(wirings)


def _first_run(
    model: Callable[..., Any], frame: pd.DataFrame, inputs: Mapping[str, Any], model_kwargs: Mapping[str, Any]
) -> tuple[list[Input], Run]:
    failures: list[tuple[list[Input], Exception]] = []
    for probe in probes(frame, inputs):
        try:
            first = run(model, probe, model_kwargs, {})
        except Unreadable:
            raise
        except Exception as error:
            failures.append((probe, error))
            continue
        if not first.sites:
            raise Unreadable("The model has no pyro.sample site. Pass the model itself, not a function that makes it.")
        return probe, first
    probe, failure = failures[0]
    shapes = ", ".join(f"{each.name}: {each.tensor.dtype} {list(each.tensor.shape)}" for each in probe)
    raise ValueError(
        f"The model raised {type(failure).__name__}: {failure}\nIt was called with "
        f"{f'the tensors {shapes}' if probe else 'no per-row arguments'}. In inputs=, a column's name gives a vector "
        "and a list of names gives a matrix. Other arguments go in model_kwargs=."
    ) from failure


def _united(wirings: Sequence[Wiring]) -> tuple[Graph, dict[str, str], dict[str, tuple]]:
    nodes = {node for each in wirings for node in each.nodes}
    graph = Graph(
        nodes,
        edges=[edge for each in wirings for edge in each.edges],
        bidirected=[edge for each in wirings for edge in each.bidirected],
        parameters=[name for each in wirings for name in each.parameters],
    )
    aliases = {name: column for each in wirings for name, column in each.aliases.items() if name not in nodes}
    supports = {
        node: tuple(sorted({level for each in wirings for level in each.supports[node]}))
        for node in sorted(nodes)
        if all(node in each.supports for each in wirings)
    }
    return graph, aliases, supports
