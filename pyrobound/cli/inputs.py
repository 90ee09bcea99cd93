"""From the options to the arguments of the library's calls."""

from __future__ import annotations

import functools
import os
import runpy
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click
import pandas as pd

import pyrobound as pb
from pyrobound.cli.cells import Spelling
from pyrobound.cli.files import FileLayout, read_grid
from pyrobound.cli.header import tidy
from pyrobound.cli.table import FileTable
from pyrobound.graphs.text import parse
from pyrobound.model.names import unknown

Options = Mapping[str, Any]
# What may be asked of a potential outcome in place of its mean, given the option's value and a condition.
SUMMARIES: dict[str, Callable[[Any, Any, Any], Any]] = {
    "event": lambda outcome, level, given: pb.P(outcome == level, given),
    "quantile": lambda outcome, share, given: pb.quantile(outcome, share, given),
    "survival": lambda outcome, time, given: pb.P(outcome > time, given),
    "restricted_mean": lambda outcome, time, given: pb.E(pb.minimum(outcome, time), given),
}


def open_table(options: Options, variables: Iterable[str]) -> FileTable:
    """The file, in which these variables and the columns that the options name are looked for."""
    wanted = [*variables, *_named_columns(options)]
    expected = [*wanted, *filter(None, map(options.get, ("treatment", "outcome")))]
    layout = FileLayout(options["encoding"], options["separator"], options["skip_rows"], options["sheet"], expected)
    orders = {name: [tidy(label) for label in labels.split("<")] for name, labels in options["order"]}
    labels = [*options["labels"], *(name for name, kind in options.get("kind", ()) if kind == "categorical")]
    # Cluster labels need only differ, so they stay as they are written.
    labels += filter(None, [options.get("cluster")])
    stated = {name: options[name] for name in ("decimal", "missing", "not_missing", "codes", "decode")}
    spelling = Spelling(labels=labels, orders=orders, **stated)
    table = FileTable(read_grid(options["data"], layout).respelled(wanted), spelling)
    for flag in ("counts", "weights", "cluster"):
        require_columns(table, flag, filter(None, [options.get(flag)]))
    for flag in ("labels", "codes", "decode"):
        require_columns(table, flag, options[flag])
    for name in (name for name in options["decode"] if name in options["codes"]):
        raise ValueError(f"--decode and --codes both name {name!r}. Drop one.")
    require_columns(table, "order", orders)
    return table


def _named_columns(options: Options) -> list[str]:
    return [
        *filter(None, map(options.get, ("counts", "weights", "cluster"))),
        *(name for flag in ("labels", "codes", "decode") for name in options[flag]),
        *(name for name, _ in options["order"]),
        *(column for _, column in options.get("input", ())),
        *_events(options),
    ]


def _events(options: Options) -> list[str]:
    """The columns that say where a time is censored. They need not be in the model."""
    return [event for flag in ("censored", "censored_at_random") for _, event in options.get(flag, ())]


def require_columns(table: FileTable, flag: str, names: Iterable[str]) -> None:
    for name in (name for name in names if name not in table.names):
        raise unknown(f"--{flag}", name, "a column", table.names)


def notes_on(table: FileTable, used: Iterable[str], *others: str) -> list[str]:
    """Tell the user how these columns were read, wherever that might surprise."""
    names = dict.fromkeys(used)
    met = {mark for name in names for mark in table.met.get(name, ())}
    unmet = [f"--missing {mark!r} matches no cell that is used." for mark in table.spelling.missing if mark not in met]
    notes = [*table.grid.notes, *(note for name in names for note in table.notes.get(name, ())), *unmet, *others]
    for note in notes:
        click.echo(f"Note: {note}", err=True)
    return notes


@dataclass(frozen=True, eq=False)
class Inputs:
    """A model and a frame, with the keywords that `bound` and `check` share."""

    model: Any
    frame: pd.DataFrame
    keywords: dict[str, Any]
    table: FileTable
    notes: list[str]


def read_inputs(options: Options) -> Inputs:
    if (text := options["graph"]) is not None:
        model = graph = parse(tidy(Path(text).read_text("utf-8-sig")) if os.path.isfile(text) else text)
    table = open_table(options, () if text is None else _measured(graph, options))
    fed = dict[str, list[str]]()
    for argument, column in options["input"]:
        require_columns(table, "input", [column])
        fed.setdefault(argument, []).append(column)
    reading = {
        "confounded": list(options["confounded"]) or ([] if options["unconfounded"] else None),
        "hidden": options["hidden"],
        "inputs": {argument: group if len(group) > 1 else group[0] for argument, group in fed.items()} or None,
    }
    rows = {name: options[name] for name in ("counts", "weights", "cluster")}
    if text is None:
        model, columns = _load_model(options["model"]), [column for _, column in options["input"]]
        sites = _sites(model, table.frame(columns, tried=True), reading["inputs"] or {}, options)
        table = FileTable(table.grid.respelled([*sites, *_named_columns(options)]), table.spelling)
        graph = pb.graph(model, table.frame(columns, tried=True), **reading)
    observed = _measured(graph, options)
    require_columns(table, "censored", _events(options))
    used = [*observed, *filter(None, rows.values()), *_events(options)]
    frame = table.frame(used)
    present = [node for node in observed if node in table.names]
    if present and rows["counts"] is None and rows["weights"] is None and not frame.duplicated(present).any():
        # The library warns of a frequency table by its unused column of numbers, so it must see those as numbers.
        frame = table.frame(used, tried=True)
    notes = notes_on(table, used, *(f"{k!r} has no column, so it is hidden." for k in observed if k not in present))
    # An order that the user has typed stands, even if it ends in a label such as "Unknown".
    typed = {name: "ordinal" for name, order in table.spelling.orders.items() if name in present and len(order) > 2}
    return Inputs(model, frame, {**reading, **rows, "kinds": typed | dict(options["kind"]) or None}, table, notes)


def _measured(graph: Any, options: Options) -> list[str]:
    return [node for node in graph.observed if node not in options["hidden"]]


def _sites(model: Any, frame: pd.DataFrame, inputs: Mapping[str, Any], options: Options) -> list[str]:
    """A Pyro model's variables, before they are matched with columns."""
    # These wait for torch.
    from pyrobound.isolation import isolated
    from pyrobound.model.structure import read_structure

    if not callable(model):
        return []
    with isolated():
        return _measured(read_structure(model, frame, inputs, {}, options["hidden"])[0], options)


def _load_model(where: str) -> Any:
    file, _, name = where.rpartition(":")
    if not os.path.isfile(file):
        raise ValueError(f"--model {where} must be a Python file and a name in it, as in trial.py:model.")
    # As when Python runs the file, it may import its neighbours.
    folder = str(Path(file).resolve().parent)
    sys.path.insert(0, folder)
    try:
        names = runpy.run_path(file)
    except Exception as error:
        raise ValueError(f"Running {file} raised {type(error).__name__}: {error}") from None
    finally:
        sys.path.remove(folder)
    if name not in names:
        raise ValueError(f"{file} defines no {name!r}. It has {[k for k, each in names.items() if callable(each)]}.")
    return names[name]


def assumptions(options: Options) -> list[Any]:
    kinds: dict[str, Callable[..., Any]] = {
        "range": pb.Range,
        "lipschitz": pb.Lipschitz,
        "concave": pb.Concave,
        "convex": pb.Convex,
    }
    for suffix, kind in (
        ("", pb.Monotone),
        ("_selection", pb.MonotoneSelection),
        ("_instrument", pb.MonotoneInstrument),
    ):
        kinds |= {f"monotone{suffix}": kind, f"decreasing{suffix}": functools.partial(kind, increasing=False)}
    kinds |= {"sensitivity": pb.Sensitivity, "partial_r2": pb.PartialR2, "mismeasured": pb.Mismeasured}
    kinds |= {"missing_at_random": pb.MissingAtRandom, "censored": pb.Censored}
    kinds |= {"censored_at_random": functools.partial(pb.Censored, at_random=True)}
    single = {"linear": pb.Linear, "additive": pb.Additive, "keep": pb.Keep}
    return [
        *(kind(*words) for flag, kind in kinds.items() for words in options[flag]),
        *(kind(name) for flag, kind in single.items() for name in options[flag]),
        *(pb.Polynomial(name, _listed(parents), degree) for name, parents, degree in options["polynomial"]),
        *([] if options["selected"] is None else [pb.Selected(share=options["selected"])]),
        *_trends(options),
    ]


def _listed(names: str) -> list[str]:
    return [name.strip() for name in names.split(",")]


def _trends(options: Options) -> list[Any]:
    if options["parallel_trends"] is None:
        return []
    limits = {flag: options[flag] for flag in ("relative", "slack") if options[flag] is not None}
    return [pb.ParallelTrends(options["outcome"], options["treatment"], _listed(options["parallel_trends"]), **limits)]


def query(inputs: Inputs, options: Options) -> Any:
    treatment, outcome, table = options["treatment"], options["outcome"], inputs.table
    # A Pyro model's site may stand for a column of another name.
    treated_column, outcome_column = (str(dict(options["input"]).get(name, name)) for name in (treatment, outcome))
    require_columns(table, "treatment", [treated_column] * (options["model"] is None or options["treated"] is not None))
    require_columns(table, "outcome", [outcome_column] * (options["model"] is None or options["event"] is not None))
    levels = [table.level(treated_column, options[k]) for k in ("treated", "control") if options[k] is not None]
    if not levels:
        table.require_codes_as_labelled(treated_column, "name the levels with --treated and --control")
    asked = [flag for flag in SUMMARIES if options[flag] is not None]
    if options["event"] is None:
        table.require_codes_as_labelled(outcome_column, "name one level with --event")
    if not asked:
        return getattr(pb, options["query"])(treatment, outcome, *levels)
    if not levels and treated_column in table.names and not table.column(treated_column).dropna().isin([0, 1]).all():
        raise ValueError(f"{treatment!r} is not 0/1 or yes/no. Give the two levels as --treated and --control.")
    number, levels = options[asked[0]], levels or [1, 0]
    number = table.level(outcome_column, number) if asked == ["event"] else number
    given = pb.Var(treatment) == levels[0] if options["query"] == "att" else None
    first, second = (SUMMARIES[asked[0]](pb.Var(outcome).do({treatment: level}), number, given) for level in levels)
    return first - second
