"""Reading a saved result. Nothing in the file is ever run."""

from __future__ import annotations

import functools
import json
import math
import os
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
import pandas as pd
import torch

from pyrobound.compiler.layout import least_weights
from pyrobound.compiler.model import CausalModel
from pyrobound.compiler.neural import NeuralModel
from pyrobound.compiler.tabulated import Population, Responses
from pyrobound.data import Column, Floats
from pyrobound.data.columns import Squash
from pyrobound.graphs.mixed import Graph
from pyrobound.inference.margins import Margins
from pyrobound.isolation import isolated
from pyrobound.report import formats
from pyrobound.report.bounds import Bounds, Refuted
from pyrobound.report.summary import Summary
from pyrobound.report.table import BoundsTable, Contour, Sweep
from pyrobound.solution import End, Interval

# Unpacked. A result takes some kilobytes, and witnesses with fifty continuous variables some tens of megabytes.
MOST_BYTES, MOST_TEXT = 2**31, 2**26
DAMAGE = (zipfile.BadZipFile, zlib.error, ValueError, LookupError, EOFError, RuntimeError, OSError, OverflowError)
NOT_FINITE = ("Infinity", "-Infinity", "NaN")


@dataclass(frozen=True, eq=False, repr=False)
class Loaded(Bounds):
    """A result from a file. `versions` names the packages that wrote it."""

    versions: Mapping[str, str]
    _entry: formats.Entry
    _witnesses: Mapping[End, Population | NeuralModel]

    @property
    def _margins(self) -> Margins:
        assert self._entry.confidence is not None
        return Margins(**dict(self._entry.confidence))

    @property
    def _summary(self) -> Summary:
        return Summary(self._entry.headline, self._entry.sections)

    def _stored(self, end: End) -> Population | NeuralModel:
        if end not in self._witnesses:
            raise ValueError("This result was saved without its witnesses. Run bound, and save with witnesses=True.")
        return self._witnesses[end]

    def _witness(self, end: End) -> CausalModel:
        return found if isinstance(found := self._stored(end), NeuralModel) else found.model()

    def _needs_data(self, *arguments: Any, **options: Any) -> NoReturn:
        raise ValueError("This needs the data, and a saved result holds none. Run bound again.")

    by = posterior = to_arviz = verify = baselines = plot_witness = plot_progress = narrowing = _needs_data
    slack = diagnostics = property(_needs_data)


def load(path: str | os.PathLike[str]) -> Bounds | BoundsTable:
    """The result or the table that `save` wrote, in this release or any earlier one.

    >>> import tempfile, pandas as pd, pyrobound as pb
    >>> data = pd.DataFrame({"x": [0, 0, 1, 1], "y": [0, 1, 0, 1], "n": [30, 20, 10, 40]})
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     pb.bound("x -> y; x <-> y", data, pb.ace("x", "y"), counts="n").save(f"{folder}/effect.pbz")
    ...     load(f"{folder}/effect.pbz")
    Bounds(E[y | do(x=1)] - E[y | do(x=0)] in [-0.3, 0.7], sharp)
    """
    with open(path, "rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                return _read(archive)
        except DAMAGE as error:
            raise ValueError(
                f"{os.fspath(path)!r} cannot be loaded: {str(error)[:300]}\nGive a complete file that save() wrote."
            ) from error


def _read(archive: zipfile.ZipFile) -> Bounds | BoundsTable:
    unpacked = sum(each.file_size for each in archive.infolist())
    if unpacked > MOST_BYTES or archive.getinfo(formats.CONTENTS).file_size > MOST_TEXT:
        raise ValueError(f"it unpacks to more than the limit of {MOST_BYTES:,} bytes, or {MOST_TEXT:,} of text.")
    found = json.loads(archive.read(formats.CONTENTS))
    if isinstance(found, dict) and isinstance(found.get("format"), int) and found["format"] > formats.FORMAT:
        raise ValueError(f"its format, {found['format']}, is from a later release. Upgrade pyrobound.")
    contents = formats.Contents.model_validate(found)
    entries = [_entry(archive, contents, place) for place in range(len(contents.entries))]
    if (table := contents.table) is None:
        return entries[0]
    rows = [
        Refuted(each._entry.contradicted, functools.partial(_itself, each)) if each._entry.contradicted else each
        for each in entries
    ]
    named, labels = (
        dict(zip(_with_infinities(table.keys), rows, strict=True)),
        pd.Index(_with_infinities(table.labels), name=table.name, tupleize_cols=False),
    )
    if len(labels) != len(named):
        raise ValueError("its table does not have one label for each row.")
    if table.contour:
        pairs = np.array(labels.tolist(), float)
        if pairs.shape != (len(labels), 2):
            raise ValueError("its contour does not have two numbers for each row.")
        grid = pd.MultiIndex.from_arrays(pairs.T, names=table.contour.names)
        return Contour(named, grid, table.subject, threshold=table.contour.threshold)
    shown: Any = named, labels, table.subject
    return Sweep(*shown, **dict(table.sweep)) if table.sweep else BoundsTable(*shown)


def _with_infinities(keys: Sequence[Any]) -> list[Any]:
    """JSON holds an infinite number as text. It stays text only where the other keys have text there and no number."""
    split = [key if isinstance(key, tuple) else (key,) for key in keys]

    def restored(part: Any, place: int) -> Any:
        if part not in NOT_FINITE:
            return part
        others = [parts[place] for parts in split if place < len(parts) and parts[place] not in NOT_FINITE]
        return part if others and all(isinstance(other, str) for other in others) else float(part)

    return [tuple(map(restored, key, range(len(key)))) if isinstance(key, tuple) else restored(key, 0) for key in keys]


def _itself(result: Bounds) -> Bounds:
    return result


def _entry(archive: zipfile.ZipFile, contents: formats.Contents, place: int) -> Loaded:
    entry, witnesses = contents.entries[place], dict[End, Population | NeuralModel]()
    if entry.confidence is None and entry.status != "unchecked":
        raise ValueError("it lacks its confidence intervals.")
    for end, variables in entry.witnesses.items():
        weight, lines = (np.frombuffer(archive.read(name), formats.NUMBER) for name in formats.array_names(place, end))
        witnesses[end] = Population(weight, lines.reshape(-1, len(weight)), list(map(_responses, variables)))
    for end, network in entry.networks.items():
        witnesses[end] = _model(network, np.frombuffer(archive.read(formats.weights_name(place, end)), formats.WEIGHT))
    graph: Any = formats.read_graph(entry.graph)
    if entry.parameters:
        graph = Graph(graph.nodes, graph.edges, graph.bidirected, graph.hidden, entry.parameters)
    return Loaded(
        entry.query,
        *entry.answer,
        Interval(*entry.inner),
        Interval(*entry.outer),
        entry.status,
        entry.proven,
        entry.stopped,
        entry.identified,
        graph,
        entry.assumptions,
        entry.columns,
        entry.notes,
        contents.versions,
        entry,
        witnesses,
    )


def _column(saved: formats.SavedColumn, centre: float = np.nan, spread: float = np.nan) -> Column:
    """Only the figures that a witness uses are saved."""
    figures = np.nan, np.nan, centre, spread, Squash(0, 1), np.arange(len(saved.levels))
    return Column(saved.name, saved.kind, saved.levels, np.array(saved.points), saved.labelled, saved.ordered, *figures)


def _responses(saved: formats.Variable) -> Responses:
    return Responses(_column(saved), saved.parents, saved.cases)


def _model(saved: formats.SavedNetwork, numbers: Floats) -> NeuralModel:
    columns, sizes = {at.name: _column(at, at.centre, at.spread) for at in saved.columns}, saved.weights.values()
    # The layout says how much is allocated, so it must not ask for more than the file holds.
    if least_weights(saved.layout) > len(numbers) or sum(map(math.prod, sizes)) != len(numbers):
        raise ValueError("the weights of a witness do not fit its layout.")
    parts = torch.tensor(numbers).split(list(map(math.prod, sizes)))
    with isolated():
        model = NeuralModel(saved.layout, columns)
        model.load_state_dict(
            {name: at.view(size) for (name, size), at in zip(saved.weights.items(), parts, strict=True)}
        )
        model.sample(1)
    return model
