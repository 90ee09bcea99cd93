"""A Pyro model's per-row arguments, made from a few rows of the data."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch

from pyrobound.model.inputs import flattened
from pyrobound.model.names import unknown

# Primes that nobody picks for a layer's width, so that a dimension of this size can be taken for the rows.
PROBE_SIZES = (23, 29, 37, 43)
# Some rows are repeated, so that a count of the groups among them is never the number of rows.
DISTINCT_ROWS = 17
# A model that counts a column's levels is given a row of each, up to this many.
MOST_COVERED = 1000


@dataclass(frozen=True)
class Input:
    """One argument: a vector for one column, or a matrix for a list of them."""

    name: str
    columns: tuple[str, ...]
    tensor: torch.Tensor


def check_arguments(
    model: Callable[..., Any], frame: pd.DataFrame, inputs: Mapping[str, Any], model_kwargs: Mapping[str, Any]
) -> None:
    """Refuse arguments that the model does not take, or lacks, and columns that the data lack."""
    for argument, given in (("inputs", inputs), ("model_kwargs", model_kwargs)):
        if not isinstance(given, Mapping):
            raise TypeError(f"{argument}= takes a dict keyed by the names of the model's arguments; got {given!r}.")
    labels = [str(label) for label in frame.columns]
    for name in inputs.keys() & model_kwargs.keys():
        raise ValueError(f"{name!r} is in both inputs= and model_kwargs=. Remove it from one of them.")
    for name, source in flattened(inputs).items():
        for column in _columns(name, source, frame):
            if column not in labels:
                raise unknown("inputs", column, "a column of the data", labels)
            if labels.count(column) > 1:
                raise ValueError(f"The data have several columns named {column!r}. Rename or drop all but one.")
    if inputs and not len(frame):
        raise ValueError("The data have no rows to pass to the model. Check the filter that made the frame.")
    _check_signature(model, inputs, model_kwargs)


def _check_signature(model: Callable[..., Any], inputs: Mapping[str, Any], model_kwargs: Mapping[str, Any]) -> None:
    try:
        parameters = inspect.signature(model.forward if isinstance(model, torch.nn.Module) else model).parameters
    except (TypeError, ValueError):
        return
    named = {
        name: each for name, each in parameters.items() if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
    }
    if not any(each.kind == each.VAR_KEYWORD for each in parameters.values()):
        for argument, given in (("inputs", inputs), ("model_kwargs", model_kwargs)):
            for name in given:
                if name not in named:
                    raise unknown(argument, name, "an argument of the model", named)
    for name, each in named.items():
        if each.default is each.empty and name not in inputs and name not in model_kwargs:
            raise ValueError(
                f"The model needs the argument {name!r}. If it has a value for each row, name its column or columns, "
                f"as inputs={{{name!r}: 'column'}}. Otherwise pass model_kwargs={{{name!r}: value}}."
            )


def _is_matrix(source: Any, frame: pd.DataFrame) -> bool:
    if isinstance(source, tuple):
        return source not in list(frame.columns)
    return isinstance(source, list | range | pd.Index | np.ndarray)


def _columns(name: str, source: Any, frame: pd.DataFrame) -> tuple[str, ...]:
    labels = list(source) if _is_matrix(source, frame) else [source]
    if not labels or any(isinstance(label, torch.Tensor) or not isinstance(label, Hashable) for label in labels):
        raise TypeError(
            f"inputs= takes a column's name, a function of columns, or a list or a dict of those, for {name!r}; got "
            f"{type(source).__name__}. Put per-row values in the DataFrame, and anything else in model_kwargs=."
        )
    return tuple(map(str, labels))


def few_rows(frame: pd.DataFrame, inputs: Mapping[str, Any], batch: int, covered: Collection[str]) -> pd.DataFrame:
    """Rows from all through the frame, enough for a minibatch of size `batch`, in a number that no width shares.

    They hold every level of the `covered` columns.
    """
    if not inputs:
        return frame
    places = np.linspace(0, len(frame) - 1, DISTINCT_ROWS).round().astype(int)
    for column in sorted(covered):
        values = _numbers(frame.iloc[:, [str(label) for label in frame.columns].index(column)])
        levels, firsts = np.unique(values, return_index=True)
        wanted = firsts if len(levels) <= MOST_COVERED else firsts[[0, -1]]
        places = np.concatenate([places, wanted[~np.isin(values[wanted], values[places])]])
    distinct, added = frame.iloc[places], len(places) - DISTINCT_ROWS
    tensors = [each.tensor for each in next(probes(distinct, inputs))]
    widths = {len(frame), *(each.shape[1] if each.dim() > 1 else each.max().item() + 1 for each in tensors)}
    size = next((size for size in PROBE_SIZES if size + added not in widths), PROBE_SIZES[-1]) + added
    return distinct.iloc[np.arange(2 * batch + size) % len(places)]


def is_column(frame: pd.DataFrame, name: str, value: torch.Tensor) -> bool:
    """Whether the tensor holds the values of the column `name`, or of `name[0]`, `name[1]` and so on, in any order."""
    pattern = re.compile(re.escape(name) + r"(\[\d+\])?")
    own = [frame.iloc[:, place] for place, label in enumerate(frame.columns) if pattern.fullmatch(str(label))]
    if not own or value.numel() != len(own) * len(frame):
        return False
    held = np.concatenate([_numbers(column)[column.notna().to_numpy()] for column in own]).astype(float)
    given = value.detach().cpu().double().flatten().numpy()
    given = given[~np.isnan(given)]
    return len(held) == len(given) and np.allclose(np.sort(held), np.sort(given))


def probes(frame: pd.DataFrame, inputs: Mapping[str, Any]) -> Iterator[list[Input]]:
    """Ways to pass these rows, likeliest first. A column does not say whether it is wanted as an index or a number."""
    inputs = flattened(inputs)
    columns = {name: _columns(name, source, frame) for name, source in inputs.items()}
    places = {str(label): place for place, label in enumerate(frame.columns)}
    values = {column: _numbers(frame.iloc[:, places[column]]) for column in set().union(*columns.values())}
    tried: list[list[Input]] = []
    for styles in _styles(list(inputs)):
        probe = [
            Input(name, names, _tensor([values[c] for c in names], _is_matrix(inputs[name], frame), styles[name]))
            for name, names in columns.items()
        ]
        if not any(all(map(_same, probe, other)) for other in tried):
            tried.append(probe)
            yield probe


def _same(first: Input, second: Input) -> bool:
    return first.tensor.dtype == second.tensor.dtype and torch.equal(first.tensor, second.tensor)


def _styles(names: list[str]) -> Iterator[dict[str, str]]:
    for style in ("as stored", "numbers", "indices", "codes", "double"):
        yield dict.fromkeys(names, style)
    for name in names:
        yield dict.fromkeys(names, "numbers") | {name: "indices"}


def _numbers(column: pd.Series) -> np.ndarray:
    """The column, with labels as codes. Gaps are filled, since only the path of the values matters."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        return np.maximum(column.cat.codes.to_numpy(np.int64), 0)
    if not pd.api.types.is_numeric_dtype(column):
        return np.maximum(pd.factorize(column.astype(str), sort=True)[0], 0).astype(np.int64)
    values = column.to_numpy(np.float64, na_value=np.nan)
    known = np.isfinite(values)
    values = np.where(known, values, values[known][0] if known.any() else 1.0)
    if pd.api.types.is_bool_dtype(column):
        return values.astype(bool)
    return values.astype(np.int64) if pd.api.types.is_integer_dtype(column) else values


def _tensor(columns: list[np.ndarray], is_matrix: bool, style: str) -> torch.Tensor:
    tensor = torch.tensor(np.stack(columns, axis=1) if is_matrix else columns[0])
    real = torch.float64 if style == "double" else torch.get_default_dtype()
    if style in ("indices", "codes") and bool((tensor == tensor.long()).all()):
        # A model that counts its groups needs their codes to have no gaps, as a few rows' codes do have.
        return tensor.long() if style == "indices" else tensor.unique(return_inverse=True)[1]
    if style == "numbers":
        return tensor.to(real)
    return tensor.to(real) if is_matrix or tensor.is_floating_point() else tensor
