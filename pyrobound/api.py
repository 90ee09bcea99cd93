"""The front door: `bound`, and the stages before its search."""

from __future__ import annotations

import time
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import pandas as pd

from pyrobound.assumptions import Assumption
from pyrobound.compiler.model import CausalModel
from pyrobound.compiler.neural import compile_neural
from pyrobound.data import Kind
from pyrobound.engines import Engine
from pyrobound.graph.mixed import Graph
from pyrobound.infer import AdversarialBound
from pyrobound.isolation import isolated
from pyrobound.model import read
from pyrobound.problem import Sharing, load, project, restrict
from pyrobound.query import Query
from pyrobound.report.bounds import Bounds

Inputs = Mapping[str, Hashable | Sequence[Hashable]]


def bound(
    model: Any,
    data: pd.DataFrame,
    query: Query,
    *,
    assume: Iterable[Assumption] | Assumption = (),
    counts: str | None = None,
    weights: str | None = None,
    cluster: str | None = None,
    kinds: Mapping[str, Kind] | None = None,
    confounded: Iterable[Iterable[str]] | None = None,
    hidden: Iterable[str] = (),
    inputs: Inputs | None = None,
    model_kwargs: Mapping[str, Any] | None = None,
    engine: Engine = "auto",
    sharing: Sharing | None = None,
    seed: int = 0,
    time_limit: float | None = None,
    progress: bool | None = None,
) -> Bounds:
    """The range of values of `query` that the data allow under `model`.

    Args:
        model: A Pyro model, a `Graph`, a networkx graph, or text in dagitty's syntax.
        data: One column for each measured variable. Other columns are ignored.
        query: An average causal effect, from `ace`; or, on discrete data, any mean from `E` or `P`.
        assume: `Range` and `Linear` assumptions.
        counts: A column of whole-number frequencies.
        weights: A column of survey weights.
        cluster: A column of cluster labels.
        kinds: How to read some columns: "binary", "categorical", "ordinal", "count" or "continuous".
        confounded: Groups of variables that share a further hidden cause, as `[("educ", "wage")]`.
        hidden: Nodes to treat as hidden though a column has that name, or nearly.
        inputs: The Pyro model's per-row arguments, from columns, as `{"X": ["age", "bmi"], "t": "statin"}`.
        model_kwargs: Its other arguments.
        engine: "auto" chooses between "exact" and "adversarial". "paper", that of Hu et al., carries no guarantee.
        sharing: "cause" gives each hidden cause one latent site, and "component" each c-component.
        seed: The same seed gives the same answer.
        time_limit: Seconds after which no further step starts. As after Ctrl-C, `stopped` then says so.
        progress: Whether to show a progress bar. By default a terminal or a notebook gets one after a second.

    Raises:
        Refuted: The data contradict a constraint that the bound relies on.

    >>> import pandas as pd, pyrobound as pb
    >>> data = pd.DataFrame({"x": [0, 0, 1, 1], "y": [0, 1, 0, 1], "n": [30, 20, 10, 40]})
    >>> pb.bound("x -> y; x <-> y", data, pb.ace("x", "y"), counts="n")
    Bounds(E[y | do(x=1)] - E[y | do(x=0)] in [-0.3, 0.7], sharp)
    """
    start = time.monotonic()
    search = AdversarialBound(
        model,
        data,
        query,
        assume=assume,
        counts=counts,
        weights=weights,
        cluster=cluster,
        kinds=kinds,
        confounded=confounded,
        hidden=hidden,
        inputs=inputs,
        model_kwargs=model_kwargs,
        engine=engine,
        sharing=sharing,
        seed=seed,
    )
    if time_limit is not None and time_limit > 0:
        time_limit = max(time_limit - (time.monotonic() - start), 0)
    return search.run(time_limit, progress)


def graph(
    model: Any,
    data: pd.DataFrame,
    *,
    confounded: Iterable[Iterable[str]] | None = None,
    hidden: Iterable[str] = (),
    inputs: Inputs | None = None,
    model_kwargs: Mapping[str, Any] | None = None,
) -> Graph:
    """The causal graph that `bound` reads from `model`. A node with no column in `data` is hidden.

    >>> graph("u -> {x y}; x -> y", pd.DataFrame({"x": [0, 1], "y": [1, 1]}))
    Graph('u [latent]; u -> x; u -> y; x -> y')
    """
    with isolated():
        return read(model, data, inputs=inputs, model_kwargs=model_kwargs, confounded=confounded, hidden=hidden).graph


def compile(
    model: Any,
    data: pd.DataFrame,
    *,
    assume: Iterable[Assumption] | Assumption = (),
    counts: str | None = None,
    weights: str | None = None,
    kinds: Mapping[str, Kind] | None = None,
    confounded: Iterable[Iterable[str]] | None = None,
    hidden: Iterable[str] = (),
    inputs: Inputs | None = None,
    model_kwargs: Mapping[str, Any] | None = None,
    sharing: Sharing = "cause",
    seed: int = 0,
) -> CausalModel:
    """The untrained neural causal model of `model`'s graph, in the data's units. The arguments are those of `bound`.

    >>> model = compile("x -> y; x <-> y", pd.DataFrame({"x": [0, 1, 1], "y": [0.5, 1.5, 2.0]}))
    >>> model.sample(2, do={"x": 1})["x"].tolist()
    [1.0, 1.0]
    """
    with isolated():
        reading = read(model, data, inputs=inputs, model_kwargs=model_kwargs, confounded=confounded, hidden=hidden)
        table = load(reading, data, kinds, counts=counts, weights=weights, may_be_missing=reading.graph.observed)
        return compile_neural(project(reading.graph, sharing), table, restrict(reading, assume)[1], seed=seed)
