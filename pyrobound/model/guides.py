"""Draws from a variational guide, which must have been trained."""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from pyro.infer.autoguide import AutoLaplaceApproximation
from pyro.poutine.messenger import Messenger
from torch import Tensor

from pyrobound.model.names import listed
from pyrobound.model.replaying import HoldSites
from pyrobound.model.untrained import refuse_untrained


def guide_draws(
    guide: Any, model: Any, arguments: Mapping[str, Any], names: Collection[str], count: int
) -> dict[str, Tensor]:
    """`count` draws of those of the named sites that the guide gives in full."""
    call, seed = _bound(guide, model, arguments), int(torch.randint(2**31, ()))
    refuse_untrained(guide, call, lambda: model(**arguments))
    if isinstance(guide, AutoLaplaceApproximation):
        # It is trained as a point, and the curvature there gives its spread.
        with torch.enable_grad():
            call = functools.partial(
                guide.laplace_approximation(*call.args, **call.keywords), *call.args, **call.keywords
            )
    drawn = [_draw(call, names, (seed, number)) for number in range(count)]
    return {name: torch.stack([each[name] for each in drawn]) for name in drawn[0]}


def _draw(call: Callable[[], Any], names: Collection[str], noise: tuple[int, int]) -> dict[str, Tensor]:
    """A site in a subsampled plate is put together from one minibatch after another."""
    with HoldSites(noise, {}, {}) as first:
        call()
    plates = {name: [at for at in each.plates if at.name in first.sizes] for name, each in first.statements.items()}
    held = {name: each.value for name, each in first.statements.items() if not plates[name]}
    found, runs = {name: held[name] for name in names if name in held}, [first]
    for name in (name for name in names if len(plates.get(name, ())) == 1):
        (plate,), size = plates[name], first.sizes[plates[name][0].name]
        while len(runs) < math.ceil(size / plate.size):
            with HoldSites((*noise, len(runs)), held, {}, len(runs)) as replay:
                call()
            runs.append(replay)
        indices, dim = torch.cat([run.indices[plate.name] for run in runs]), first.statements[name].dim_of(plate)
        if torch.equal(indices[:size], torch.arange(size)):
            found[name] = torch.cat([run.statements[name].value for run in runs], dim).narrow(dim, 0, size)
    return found


def _signature(function: Any) -> inspect.Signature:
    """That of the function itself, inside any handlers."""
    while isinstance(function, functools.partial):
        if any(isinstance(each, Messenger) for each in function.args):
            function = function.args[-1]
        elif not function.args and not function.keywords:
            function = function.func
        else:
            break
    return inspect.signature(function.forward if isinstance(function, torch.nn.Module) else function)


def _bound(guide: Any, model: Any, arguments: Mapping[str, Any]) -> functools.partial[Any]:
    """The guide's call: by name where it has only the model's names, and otherwise by position, as in `SVI.step`."""
    signature, given, filled = _signature(guide), *(_signature(model).bind(**arguments) for _ in range(2))
    filled.apply_defaults()
    named = {
        name for name, each in signature.parameters.items() if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    }
    ways = [(filled.args, filled.kwargs), (given.args, given.kwargs), ((), arguments)]
    by_name = (), {name: value for name, value in arguments.items() if name in named}
    ways = [ways[-1], by_name, *ways] if named and named <= {*arguments, *filled.arguments} else [*ways, by_name]
    for args, kwargs in ways:
        with contextlib.suppress(TypeError):
            signature.bind(*args, **kwargs)
            return functools.partial(guide, *args, **kwargs)
    raise TypeError(
        f"The guide takes {signature}, and cannot be called with the model's arguments ({listed(arguments)}). "
        "Give it the same arguments as the model, in the same order."
    )
