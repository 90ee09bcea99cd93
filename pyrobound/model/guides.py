"""Draws from a variational guide, which must have been trained."""

from __future__ import annotations

import contextlib
import inspect
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from pyrobound.model.names import listed
from pyrobound.model.replaying import Replay
from pyrobound.model.untrained import refuse_untrained


def guide_draws(
    guide: Any, model: Any, arguments: Mapping[str, Any], names: Collection[str], count: int
) -> dict[str, Tensor]:
    """`count` draws of those of the named sites that the guide gives in full."""
    call, seed = _bound(guide, model, arguments), int(torch.randint(2**31, ()))
    refuse_untrained(guide, call, lambda: model(**arguments))
    drawn = [_draw(call, names, (seed, number)) for number in range(count)]
    return {name: torch.stack([each[name] for each in drawn]) for name in drawn[0]}


def _draw(call: Callable[[], Any], names: Collection[str], noise: tuple[int, int]) -> dict[str, Tensor]:
    """A site in a subsampled plate is put together from one minibatch after another."""
    with Replay(noise, {}, {}) as first:
        call()
    plates = {name: [at for at in each.plates if at.name in first.sizes] for name, each in first.statements.items()}
    held = {name: each.value for name, each in first.statements.items() if not plates[name]}
    found, runs = {name: held[name] for name in names if name in held}, [first]
    for name in (name for name in names if len(plates.get(name, ())) == 1):
        (plate,), size = plates[name], first.sizes[plates[name][0].name]
        while len(runs) < math.ceil(size / plate.size):
            with Replay((*noise, len(runs)), held, {}, len(runs)) as replay:
                call()
            runs.append(replay)
        indices, dim = torch.cat([run.indices[plate.name] for run in runs]), first.statements[name].dim_of(plate)
        if torch.equal(indices[:size], torch.arange(size)):
            found[name] = torch.cat([run.statements[name].value for run in runs], dim).narrow(dim, 0, size)
    return found


def _signature(function: Any) -> inspect.Signature:
    return inspect.signature(function.forward if isinstance(function, torch.nn.Module) else function)


def _bound(guide: Any, model: Any, arguments: Mapping[str, Any]) -> Callable[[], Any]:
    """The guide's call: by name where it has the model's names, and otherwise by position, as `SVI.step` passes them."""
    signature, of_model = _signature(guide), _signature(model).bind(**arguments)
    named = {
        name: each
        for name, each in signature.parameters.items()
        if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    }
    known = {name: value for name, value in arguments.items() if name in named}
    of_model.apply_defaults()
    ways: list[tuple[tuple, Mapping[str, Any]]] = [(of_model.args, of_model.kwargs), ((), arguments), ((), known)]
    if named and named.keys() <= {*arguments, *of_model.arguments}:
        ways.reverse()
    # Trailing arguments that the model was not given may be ones that the guide does not take.
    given = _signature(model).bind(**arguments)
    for args, kwargs in [*ways[:2], (given.args, given.kwargs), ways[2], (tuple(arguments.values()), {})]:
        with contextlib.suppress(TypeError):
            signature.bind(*args, **kwargs)
            return lambda: guide(*args, **kwargs)  # noqa: B023
    raise TypeError(
        f"The guide takes {signature}, and cannot be called with the model's arguments ({listed(arguments)}). "
        "Give it the same arguments as the model, in the same order."
    )
