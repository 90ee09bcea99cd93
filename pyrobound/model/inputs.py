"""Arguments that are not plain columns: dicts of tensors, and columns derived from others.

Both are put together inside the call of the model, from one tensor for each column or list of columns. So the tape sees
what a derived column is computed from, and it moves with them under any intervention.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch


def flattened(inputs: Mapping[str, Any]) -> dict[str, Any]:
    """The column, or list of columns, of each tensor that the arguments are made from.

    >>> flattened({"batch": {"y": "y", "x": ["t", lambda t, w: t * w]}})
    {'batch.y': 'y', 'batch.x.t': 't', 'batch.x.w': 'w'}
    """
    found: dict[str, Any] = {}
    for name, source in _leaves(inputs):
        if _is_derived(source):
            found |= {f"{name}.{column}": column for entry in _entries(source) for column in _reads(entry)}
        else:
            found[name] = source
    return found


def derived_from(inputs: Mapping[str, Any]) -> frozenset[str]:
    """The columns that the functions in `inputs` read."""
    functions = [entry for _, source in _leaves(inputs) for entry in _entries(source) if callable(entry)]
    return frozenset(column for function in functions for column in _reads(function))


def arguments(inputs: Mapping[str, Any], tensors: Mapping[str, Any]) -> dict[str, Any]:
    """The model's own arguments, from the tensors of `flattened`. Any others are passed on as they are."""
    flat = flattened(inputs)
    others = {name: value for name, value in tensors.items() if name not in flat}
    return {name: _built(name, source, tensors) for name, source in inputs.items()} | others


def assembled(model: Callable[..., Any], inputs: Mapping[str, Any]) -> Callable[..., Any]:
    """The model as a function of the tensors of `flattened`."""
    return model if flattened(inputs).keys() == inputs.keys() else functools.partial(_call, model, inputs)


def _call(model: Callable[..., Any], inputs: Mapping[str, Any], /, **tensors: Any) -> Any:
    return model(**arguments(inputs, tensors))


def _leaves(inputs: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, source in inputs.items():
        if isinstance(source, Mapping) and source:
            yield from _leaves(source, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", source


def _entries(source: Any) -> list[Any]:
    return list(source) if isinstance(source, list | tuple) else [source]


def _is_derived(source: Any) -> bool:
    return any(map(callable, _entries(source)))


def _reads(entry: Any) -> list[Any]:
    if not callable(entry):
        return [entry]
    try:
        parameters = list(inspect.signature(entry).parameters.values())
    except ValueError:
        parameters = []
    named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    if not (columns := [each.name for each in named if each.default is each.empty]):
        raise TypeError(f"inputs= holds {entry!r}, which names no column. Name them as in `lambda t, w: t * w`.")
    return columns


def _built(name: str, source: Any, tensors: Mapping[str, Any]) -> Any:
    if isinstance(source, Mapping):
        return {key: _built(f"{name}.{key}", each, tensors) for key, each in source.items()}
    if not _is_derived(source):
        return tensors[name]

    def column(entry: Any) -> torch.Tensor:
        read = {each: tensors[f"{name}.{each}"] for each in _reads(entry)}
        value = entry(**read) if callable(entry) else read[entry]
        if not isinstance(value, torch.Tensor) or value.shape != next(iter(read.values())).shape:
            raise TypeError(f"The function of {list(read)} in inputs= must return a tensor with a value for each row.")
        return value

    if callable(source):
        return column(source)
    table = torch.stack([column(entry) for entry in source], dim=-1)
    return table if table.is_floating_point() else table.to(torch.get_default_dtype())
