"""The main entry points: `bound`, `graph` and `compile`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Executor
from typing import Any, overload

from pyrobound.assumptions import Additive, Linear, Polynomial, Range, Sloped, restrictions_of
from pyrobound.compiler.model import CausalModel
from pyrobound.compiler.neural import compile_neural
from pyrobound.construction import Claims, Frames, Inputs, Sharing, Source, claims_in
from pyrobound.data import Kind
from pyrobound.engines import Engine
from pyrobound.graphs.mixed import Graph
from pyrobound.isolation import isolated
from pyrobound.nuisance.folds import FOLDS
from pyrobound.query import Query
from pyrobound.report.bounds import Bounds, Refuted
from pyrobound.report.table import BoundsTable
from pyrobound.tables import Session

Queries = Sequence[Query] | Mapping[Any, Query]


@overload
def bound(model: Any, data: Frames, query: Query, **options: Any) -> Bounds: ...
@overload
def bound(model: Any, data: Frames, query: Queries, **options: Any) -> BoundsTable: ...
def bound(  # type: ignore[misc]
    model: Any,
    data: Frames,
    query: Query | Queries,
    *,
    assume: Claims = (),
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
    learners: Any = None,
    folds: int = FOLDS,
    repeats: int | None = None,
    seed: int = 0,
    time_limit: float | None = None,
    progress: bool | None = None,
    executor: Executor | None = None,
    device: str = "cpu",
) -> Bounds | BoundsTable:
    """The range of values of `query` that the data allow under `model`.

    Args:
        model: A Pyro model, a `Graph`, a networkx graph, or text in dagitty's syntax. A MAG or a PAG gives the
            union over its diagrams, as a `ClassBounds`.
        data: A DataFrame with a column for each measured variable, or a list of `Study`. Other columns are ignored.
        query: From `E`, `P` or a shorthand such as `ace`. A list or a dict of them gives a `BoundsTable`.
        assume: Assumptions such as `Range` and `Monotone`, and comparisons of queries.
        counts: A column of whole-number frequencies.
        weights: A column of survey weights.
        cluster: A column of cluster labels.
        kinds: How to read some columns: "binary", "categorical", "ordinal", "count" or "continuous".
        confounded: Groups of variables that share a further unmeasured confounder, as `[("educ", "wage")]`.
        hidden: Nodes to treat as unmeasured although a column has the same or a similar name.
        inputs: The Pyro model's per-row arguments, from columns, as `{"X": ["age", "bmi"], "t": "statin"}`. A
            function of columns, as `lambda statin, age: statin * age`, gives a derived one. A dict gives a dict.
        model_kwargs: The Pyro model's other arguments.
        engine: "auto" uses every solver that applies. "exact" and "adversarial" force one. "neural" trains networks as
            the witnesses. "paper" carries no guarantee.
        sharing: "cause" gives each hidden cause one latent site, and "component" each c-component.
        learners: A scikit-learn regressor and classifier, in place of the default ensemble.
        folds: The number of cross-fitting folds.
        repeats: The number of sample splits. By default, adjustment adds splits until their noise is small.
        seed: The same seed gives the same answer.
        time_limit: Seconds for the call. Where all the rows would take longer, the answer is that of a random
            subsample. `stopped` then says so, as it does after Ctrl-C.
        progress: Whether to show a progress bar. By default a terminal or a notebook gets one after a second.
        executor: Runs side by side the entries of a list, the diagrams of a PAG, or the fits of one large search. The
            numbers do not change.
        device: "cuda" trains the neural engine on a GPU, and adds a network to the ensemble of learners.

    Raises:
        Refuted: The data contradict a constraint that the bound relies on.

    >>> import pandas as pd, pyrobound as pb
    >>> data = pd.DataFrame({"x": [0, 0, 1, 1], "y": [0, 1, 0, 1], "n": [30, 20, 10, 40]})
    >>> pb.bound("x -> y; x <-> y", data, pb.ace("x", "y"), counts="n")
    Bounds(E[y | do(x=1)] - E[y | do(x=0)] in [-0.3, 0.7], sharp)
    """
    rows = {"counts": counts, "weights": weights, "cluster": cluster, "kinds": kinds}
    reading = {"confounded": confounded, "hidden": hidden, "inputs": inputs, "model_kwargs": model_kwargs}
    work: dict[str, Any] = {"sharing": sharing, "seed": seed, "device": device}
    work |= {"learners": learners, "folds": folds, "repeats": repeats}
    session = Session.open(model, data, engine, time_limit, progress, executor, **work, **rows, **reading)
    if isinstance(query, list | tuple | Mapping):
        return session.table(query, assume)
    (found,) = session.entries({0: (query, claims_in(assume))}).values()  # type: ignore[dict-item]
    if isinstance(found, Refuted):
        raise found
    return found


def graph(
    model: Any,
    data: Frames,
    *,
    confounded: Iterable[Iterable[str]] | None = None,
    hidden: Iterable[str] = (),
    inputs: Inputs | None = None,
    model_kwargs: Mapping[str, Any] | None = None,
) -> Graph:
    """The causal graph that `bound` reads from `model`. A node with no column in `data` is hidden.

    >>> import pandas as pd
    >>> graph("u -> {x y}; x -> y", pd.DataFrame({"x": [0, 1], "y": [1, 1]}))
    Graph('u [latent]; u -> x; u -> y; x -> y')
    """
    source = Source(model, data, confounded=confounded, hidden=hidden, inputs=inputs, model_kwargs=model_kwargs)
    with isolated():
        return source.reading(source.studies).graph


def compile(
    model: Any,
    data: Frames,
    *,
    assume: Claims = (),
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

    >>> import pandas as pd
    >>> model = compile("x -> y; x <-> y", pd.DataFrame({"x": [0, 1, 1], "y": [0.5, 1.5, 2.0]}))
    >>> model.sample(2, do={"x": 1})["x"].tolist()
    [1.0, 1.0]
    """
    claims = claims_in(assume)
    for each in (each for each in claims if not isinstance(each, Range | Linear | Additive | Polynomial | Sloped)):
        raise ValueError(
            f"compile supports ranges, shape restrictions and equations, but not {each!r}. For a model that satisfies "
            "it, use a witness from bound."
        )
    source = Source(model, data, counts, weights, None, kinds, confounded, hidden, inputs, model_kwargs, sharing, seed)
    with isolated():
        found, stated, _ = source.restricted(claims)
        return compile_neural(found.graph, found.data, restrictions_of(stated), seed=seed)
