"""Whether a guide is as it was initialised. Pyro keeps no record of training, so the parameters' values must tell."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from operator import attrgetter
from typing import Any

import pyro
import torch
from pyro.infer.autoguide import AutoDelta, AutoGuide, AutoLaplaceApproximation
from pyro.infer.autoguide.effect import AutoMessenger
from torch import Tensor

from pyrobound.model.names import listed
from pyrobound.model.replaying import Survey

# A parameter that has been through a constraint's transform and back differs from its initial value by less.
UNMOVED = 1e-6
# The default `init_scale` of Pyro's autoguides.
INITIAL_SCALE = 0.1
# The largest of so many initial weights is within a fifth of their limit, and training takes some past it.
FEWEST_TELLING_WEIGHTS, NEAR_LIMIT = 64, 0.8


def refuse_untrained(guide: Any, call_guide: Callable[[], Any], call_model: Callable[[], Any]) -> None:
    """Refuse a `pyro.param` that the store lacks, and a guide of which every parameter that can tell is unmoved."""
    stored = set(pyro.get_param_store().keys())
    is_auto, kind = isinstance(guide, AutoGuide | AutoMessenger), type(guide).__name__
    # An autoguide makes its parameters in its first call, and takes their values from the store if they are there.
    is_new = isinstance(guide, AutoGuide) and guide.prototype_trace is None and not list(guide.parameters())
    if is_new and not any(kind in name for name in stored):
        raise _untrained(f"this {kind} has never been run")
    params = _params(call_guide)
    starts = {name: _initial_value(site) for name, site in (params | _params(call_model)).items()}
    if absent := [name for name, start in starts.items() if start is not None and name not in stored]:
        raise _untrained(f"the param store does not hold {listed(absent)}")
    unmoved = {
        name: _same(start, site["value"])
        for name, site in _params(call_guide, noise=1).items()
        # A random initial value cannot be recognised, and one whose memory the store took over has moved with it.
        if (start := _initial_value(site)) is not None
        and _same(start, starts.get(name))
        and start.data_ptr() != site["value"].data_ptr()
    }
    values = {name: site["value"] for name, site in params.items()}
    unmoved |= dict(_unmoved_scales(values) if is_auto else ())
    unmoved |= dict(_unmoved_points(guide) if isinstance(guide, AutoDelta) else ())
    unmoved |= dict(_unmoved_modes(guide, call_guide()) if isinstance(guide, AutoLaplaceApproximation) else ())
    unmoved |= dict(_unmoved_layers(values | dict(guide.named_parameters() if hasattr(guide, "parameters") else ())))
    if unmoved and all(unmoved.values()):
        raise _untrained(f"{listed(unmoved)} did not move from their initial values")


def _untrained(sign: str) -> ValueError:
    return ValueError(
        f"The guide's parameters were never trained: {sign}. Train it with SVI first, or load the param store that it "
        "was trained with. Do not call pyro.clear_param_store() between the fit and audit."
    )


def _params(call: Callable[[], Any], noise: int = 0) -> dict[str, Any]:
    with Survey(noise, {}) as survey:
        call()
    return survey.params


def _initial_value(site: Mapping[str, Any]) -> Tensor | None:
    """That of a `pyro.param`. A module passes its own parameter, which says nothing of where that began."""
    start = site["args"][1] if len(site["args"]) > 1 else None
    start = start() if callable(start) else start
    return start if isinstance(start, Tensor) and not isinstance(start, torch.nn.Parameter) else None


def _same(first: Tensor, second: Tensor | None) -> bool:
    if second is None or first.shape != second.shape:
        return False
    return torch.allclose(first.double(), second.double(), rtol=UNMOVED, atol=UNMOVED)


def _unmoved_scales(values: Mapping[str, Tensor]) -> Iterator[tuple[str, bool]]:
    """An autoguide's scales all start at one number."""
    scales = {name: value for name, value in values.items() if name.endswith(".scale") or "scales" in name.split(".")}
    if scales:
        every = torch.cat([value.flatten() for value in scales.values()])
        start = every[:1].expand(every.shape) if len(every) > 1 else torch.tensor([INITIAL_SCALE])
        yield from ((name, _same(every, start)) for name in scales)


def _unmoved_points(guide: Any) -> Iterator[tuple[str, bool]]:
    """`AutoDelta` starts at its prototype trace, which keeps the start of a constrained site only."""
    for name, site in guide.prototype_trace.iter_stochastic_nodes():
        if (point := attrgetter(name)(guide)).data_ptr() != site["value"].data_ptr():
            yield name, _same(site["value"], point)


def _unmoved_modes(guide: Any, modes: Mapping[str, Tensor]) -> Iterator[tuple[str, bool]]:
    """A Laplace approximation starts at its prototype trace too."""
    for name, site in guide.prototype_trace.iter_stochastic_nodes():
        yield name, _same(site["value"], modes.get(name))


def _unmoved_layers(values: Mapping[str, Tensor]) -> Iterator[tuple[str, bool]]:
    """A linear layer's weights start uniform within 1 / sqrt(inputs)."""
    for name, weight in values.items():
        if name.endswith("weight") and weight.dim() == 2 and weight.numel() >= FEWEST_TELLING_WEIGHTS:
            yield name, NEAR_LIMIT < float(weight.abs().max()) * math.sqrt(weight.shape[1]) <= 1
