"""The model run again, untaped, with its sites held at given values. Each site gives its log density."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import pyro
import torch
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from pyrobound.model.running import Run, Site, undisturbed, unwrapped
from pyrobound.model.tape import LOOPED_ROWS

# Parameters are drawn this close to 0, unconstrained, since a draw from a vague prior saturates a sigmoid.
MODERATE = 0.3
# Log densities are in single precision.
TOLERANCE = 1e-5


@dataclass(frozen=True)
class Setting:
    """The model's per-row arguments, and the values at which sites are held."""

    inputs: Mapping[str, Tensor]
    sites: Mapping[str, Tensor] = field(default_factory=dict)

    def holding(self, sites: Mapping[str, Tensor]) -> Setting:
        return replace(self, sites={**self.sites, **sites})


class Reruns:
    """A site's score is its log density, element by element if it has one, or its value if it is deterministic."""

    def __init__(self, model: Callable[..., Any], model_kwargs: Mapping[str, Any], run: Run) -> None:
        self.model, self.model_kwargs, self.run = model, model_kwargs, run
        drawn = {site.name: _value(run, site) for site in run.sites if site.kind == "sample" and not site.given}
        self.first = Setting({each.name: each.tensor for each in run.inputs.values()}, drawn)

    def value(self, site: Site) -> Tensor:
        """The site's value in the taped run."""
        return _value(self.run, site)

    def moderate(self, sites: Collection[Site], *, constant: bool = False) -> dict[str, Tensor]:
        """Values near the middle of each continuous site's support: random ones, or the same in every element."""
        found, generator = {}, torch.Generator().manual_seed(0)
        for site in (site for site in sites if site.name in self.first.sites):
            value = self.first.sites[site.name]
            try:
                onto = torch.distributions.transform_to(site.constraint)
                free = torch.randn(onto.inverse_shape(value.shape), generator=generator)
                found[site.name] = onto(MODERATE * (torch.ones_like(free) if constant else free)).to(value.dtype)
            except (NotImplementedError, RuntimeError, ValueError):
                found[site.name] = value.max().expand(value.shape) if constant and value.numel() else value
        return found

    def scores(self, setting: Setting) -> dict[str, Tensor] | None:
        """Those of every site that has one, or None if the model cannot take these values."""
        scorer = _Scorer(self.run, setting.sites)
        arguments = {name: tensor.clone() for name, tensor in setting.inputs.items()}
        try:
            with undisturbed(0), pyro.poutine.block(), scorer:
                self.model(**arguments, **self.model_kwargs)
        except Exception:
            return None
        return scorer.scores


def differs(first: Tensor, second: Tensor) -> Tensor:
    """Where two scores differ by more than rounding."""
    return ~torch.isclose(first.double(), second.double(), rtol=TOLERANCE, atol=TOLERANCE**2, equal_nan=True)


def _value(run: Run, site: Site) -> Tensor:
    return run.overwritten.get(site.step, site.step.tensor)


class _Scorer(Messenger):
    def __init__(self, run: Run, held: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.run, self.held = run, held
        self.kinds = {site.name: site.kind for site in run.sites}
        self.vectorised = {name for site in run.sites for name, _ in site.plates}
        self.scores: dict[str, Tensor] = {}

    def _pyro_post_param(self, msg: Any) -> None:
        """A coefficient that starts at zero would hide its edge. A module's own weights are left alone."""
        value = msg["value"]
        if isinstance(value, Tensor) and value.is_floating_point() and "$$$" not in msg["name"]:
            noise = torch.rand(value.shape, generator=torch.Generator().manual_seed(0))
            msg["value"] = value + MODERATE * noise.to(value)

    def _pyro_sample(self, msg: Any) -> None:
        name, distribution = msg["name"], msg["fn"]
        if site_is_subsample(msg):
            if msg["value"] is None:
                size = distribution.subsample_size or distribution.size
                is_cut = "" in self.run.batches and name not in self.vectorised
                msg["value"] = torch.arange(min(size, LOOPED_ROWS) if is_cut else size)
            return
        if self.kinds.get(name) == "deterministic":
            self.scores[name] = msg["value"].detach().clone()
        if name in self.held:
            msg["value"] = self.held[name].clone()
        if self.kinds.get(name) == "sample" and msg["value"] is not None:
            with contextlib.suppress(RuntimeError, NotImplementedError, AttributeError, IndexError, ValueError):
                self.scores[name] = unwrapped(distribution).log_prob(msg["value"]).detach()
