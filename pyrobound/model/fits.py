"""From any kind of fit to draws by site, along one dimension."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyro
import torch
from pyro.infer.elbo import ELBOModule
from torch import Tensor

from pyrobound.model.guides import guide_draws


def posterior_draws(
    fit: Any,
    model: Any,
    arguments: Mapping[str, Any],
    shared: Mapping[str, Tensor],
    by_row: Mapping[str, Tensor],
    most: int,
) -> list[dict[str, Tensor]]:
    """At most `most` draws, spread over the fit. Each has every `shared` site, and those `by_row` that the fit has.

    The two mappings give a value of each site, for its shape and type.
    """
    samples = _samples(fit, model, arguments, [*shared, *by_row], most)
    found, leads = {}, {}
    for name, like in {**shared, **by_row}.items():
        values = _tensor(samples[name]) if name in samples else None
        lead = None if values is None else _leading(values.shape, like.shape)
        if values is not None and lead is not None:
            found[name], leads[name] = values.reshape(-1, *like.shape).to(like.dtype), lead
        elif values is None and name in shared:
            raise ValueError(f"The fit has no draws of the site {name!r}. Pass a fit of this same model.")
        elif values is not None and name in shared:
            raise ValueError(
                f"The fit's draws of {name!r} have shape {tuple(values.shape)}, and the site has shape "
                f"{tuple(like.shape)}. Pass a fit of this same model and data, with draws, or chains and draws, first."
            )
    if len(set(leads.values())) > 1:
        counts = ", ".join(f"{' by '.join(map(str, lead or (1,)))} of {name!r}" for name, lead in leads.items())
        raise ValueError(f"The fit has different numbers of draws: {counts}. Give every site the same draws.")
    count = min(map(len, found.values()), default=most)
    if count < 2:
        raise ValueError("The fit has fewer than two draws. Put the draws first in each array.")
    places = np.linspace(0, count - 1, min(count, most)).round().astype(int)
    return [{name: values[place] for name, values in found.items()} for place in places]


def _samples(fit: Any, model: Any, arguments: Mapping[str, Any], names: list[str], count: int) -> Mapping[str, Any]:
    if isinstance(fit, pyro.infer.Predictive):
        fit = fit.posterior_samples if fit.guide is None else fit.guide
    if isinstance(fit, pyro.infer.MCMC):
        try:
            return fit.get_samples()
        except AttributeError:
            raise ValueError("This MCMC has no draws. Call its run() first.") from None
    # ArviZ's InferenceData and xarray's DataTree are mappings of groups.
    if hasattr(fit, "groups") and isinstance(fit, Mapping):
        if "posterior" in fit:
            return fit["posterior"].data_vars
        if not getattr(fit, "data_vars", None):
            raise ValueError(f"This {type(fit).__name__} has no posterior group. Pass one that holds the fit's draws.")
    if isinstance(fit, Mapping):
        return fit
    guide = fit.guide if isinstance(fit, pyro.infer.SVI | ELBOModule) else fit
    if not callable(guide):
        raise TypeError(
            f"fit= is a {type(fit).__name__}. Pass an MCMC, an SVI, an ELBOModule, a guide, an InferenceData, or a "
            "dict of draws by site."
        )
    if guide is model:
        raise ValueError("fit= is the model itself, whose draws are the prior. Pass its guide or its MCMC.")
    return guide_draws(guide, model, arguments, names, count)


def _tensor(values: Any) -> Tensor:
    if isinstance(values, Tensor):
        return values.detach().cpu()
    if hasattr(values, "dims"):
        values = values.transpose(*(dim for dim in ("chain", "draw", "sample") if dim in values.dims), ...)
    return torch.tensor(np.array(values))


def _leading(shape: torch.Size, site: torch.Size) -> tuple[int, ...] | None:
    """The numbers of chains and draws, if the rest is the site's shape. `Predictive` adds dimensions of size 1."""
    sizes, own = (tuple(size for size in each if size != 1) for each in (shape, site))
    split = len(sizes) - len(own)
    return sizes[:split] if 0 <= split <= 2 and sizes[split:] == own else None
