"""One variable's mechanism, run out of the user's Pyro model at any parents, noise and parameters."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any, cast

import numpy as np
import pyro
import pyro.distributions as dist
import scipy
import torch
from numpy.typing import NDArray
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample

from pyrobound.model.names import unknown
from pyrobound.model.reading import Reading
from pyrobound.model.running import Site, undisturbed, unwrapped
from pyrobound.model.tape import ancestry

Array = NDArray[Any]

# Torch has no quantile function for these.
SCIPY_DISTRIBUTIONS: dict[type, Any] = {
    torch.distributions.Poisson: lambda distribution: scipy.stats.poisson(distribution.rate),
    torch.distributions.Gamma: lambda distribution: scipy.stats.gamma(
        distribution.concentration, scale=1 / distribution.rate
    ),
    torch.distributions.Beta: lambda distribution: scipy.stats.beta(
        distribution.concentration1, distribution.concentration0
    ),
    torch.distributions.StudentT: lambda distribution: scipy.stats.t(
        distribution.df, distribution.loc, distribution.scale
    ),
}


class _Reached(Exception):
    """The model has run as far as it need."""


class KeptMechanism:
    """Its noise is `width` numbers in (0, 1): the quantiles of its hidden parents, and last its own.

    Its searched parameters are one unconstrained vector, which begins at `start`. A model may count a parent's levels,
    as `one_hot` does, so each run has further rows with the parents' `present` values.
    """

    levels: torch.Tensor

    def __init__(
        self, reading: Reading, variable: str, search: Sequence[str] | None, present: Mapping[str, Array]
    ) -> None:
        assert reading.program is not None
        self.program, self.variable, graph = reading.program, variable, reading.graph
        self._further = max(map(len, present.values()), default=0)
        self._present = {name: torch.tensor(np.resize(at, self._further)) for name, at in present.items()}
        sites = {site.step: site for site in self.program.run.sites}
        named = {site: reading.columns.get(site.name, (site.name,)) for site in sites.values()}
        self.observed = {site.name: (site, of) for site, of in named.items() if of[0] in graph.observed}
        self.site = next((site for site, of in named.items() if of == (variable,)), None)
        if self.site is None:
            raise ValueError(f"Keep({variable!r}) needs one site for all the rows of that column alone. Give it one.")
        own, hidden, priors, waiting = set(), set(), set(), [(self.site, True)]
        while waiting:
            site, direct = waiting.pop()
            for source in {sites[step] for read in site.reads for step in ancestry(read) if step in sites}:
                if source.name in self.observed:
                    continue
                if source.kind == "deterministic":
                    waiting.append((source, direct))
                elif source.name not in graph.parameters:
                    hidden.add(source)
                    waiting.append((source, False))
                elif source.kind == "sample":
                    priors.add(source)
                elif direct:
                    own.add(source)
        self.searched = self._searched([site for site in sites.values() if site in own | priors], search)
        self.hidden = {site.name: self.row_shape(site) for site in sites.values() if site in hidden}
        self.width = 1 + sum(shape.numel() for shape in self.hidden.values())
        self._transforms = self._find_transforms()
        starts = [self._start(site) for site in self.searched]
        self._shapes = [start.shape for start in starts]
        self.sizes = [start.numel() for start in starts]
        self.start = np.concatenate([np.zeros(0), *(start.double().reshape(-1).numpy() for start in starts)])

    def _searched(self, choices: list[Site], search: Sequence[str] | None) -> list[Site]:
        for name in set(search or ()) - {site.name for site in choices}:
            raise unknown("search", name, f"a parameter of {self.variable}", [site.name for site in choices])
        for site in choices:
            if search is not None and site.kind == "sample" and site.name not in search:
                raise ValueError(
                    f"Keep({self.variable!r}) holds {site.name!r} as it is, but that site has a prior and no value. "
                    "Add it to search=, or make it a constant or a pyro.param."
                )
        return [site for site in choices if search is None or site.name in search]

    def row_shape(self, site: Site) -> torch.Size:
        return site.step.tensor.shape[bool(site.plates or self.program.run.inputs) :]

    def _find_transforms(self) -> dict[str, Any]:
        if not self.searched:
            return {}
        inputs = {each.name: each.tensor.clone() for each in self.program.run.inputs.values()}
        with undisturbed(0):
            nodes: Any = pyro.poutine.trace(self.program.model).get_trace(**inputs, **self.program.kwargs).nodes
            stored = pyro.get_param_store().get_state()["constraints"]
        supports = {
            site.name: nodes[site.name]["fn"].support if site.kind == "sample" else stored.get(site.name)
            for site in self.searched
        }
        return {
            name: torch.distributions.biject_to(support or dist.constraints.real) for name, support in supports.items()
        }

    def _start(self, site: Site) -> torch.Tensor:
        free = self._transforms[site.name].inv(site.step.tensor.detach())
        return free if site.kind == "param" else torch.zeros_like(free)

    def __call__(self, given: Mapping[str, Array], noise: Array, theta: Array, smooth: str = "") -> Array:
        """`run`, on arrays."""
        tensors = {name: torch.tensor(values) for name, values in given.items()}
        with torch.no_grad():
            return self.run(tensors, torch.tensor(noise), torch.tensor(theta), smooth).numpy().copy()

    def run(
        self, given: Mapping[str, torch.Tensor], noise: torch.Tensor, theta: torch.Tensor, smooth: str = ""
    ) -> torch.Tensor:
        """The value for each row of `noise`, with a gradient in `theta` and the parents wherever the model has one.

        With `smooth="mean"` its own noise is averaged out; with "steps", only if its distribution is discrete. "levels"
        is as "mean", but a finite distribution gives its probabilities, with a column for each of `levels`.
        """
        asked, count, parts = len(noise), len(noise) + self._further, theta.split(self.sizes)
        given = {name: torch.cat([given[name].expand(asked), at]) for name, at in self._present.items()}
        noise = torch.cat([noise, noise.new_full((self._further, self.width), 0.5)])

        def table(columns: Sequence[str], like: torch.Tensor, shape: torch.Size) -> torch.Tensor:
            usual = like.detach().reshape(-1, len(columns))[0].tolist()
            pairs = zip(columns, usual, strict=True)
            values = [given.get(name, noise.new_tensor(at)).expand(count) for name, at in pairs]
            return torch.stack(values, dim=1).to(like.dtype).reshape(count, *shape)

        values = {name: table(of, site.step.tensor, self.row_shape(site)) for name, (site, of) in self.observed.items()}
        for site, part, shape in zip(self.searched, parts, self._shapes, strict=False):
            values[site.name] = self._transforms[site.name](part.reshape(shape)).to(site.step.tensor.dtype)
        inputs = {
            each.name: table(each.columns, each.tensor, each.tensor.shape[1:])
            for each in self.program.run.inputs.values()
        }
        steer = _Steer(self, values, noise, smooth)
        try:
            with undisturbed(0), pyro.poutine.block(), steer, steer.swap, contextlib.suppress(_Reached):
                self.program.model(**inputs, **self.program.kwargs)
            if steer.levels is not None:
                self.levels = steer.levels.double()
                return steer.result.double().reshape(-1, len(self.levels)).expand(count, -1)[:asked]
            return steer.result.double().reshape(-1).expand(count)[:asked]
        except (RuntimeError, IndexError, AttributeError, ValueError) as error:
            raise ValueError(
                f"Keep({self.variable!r}) runs the model on {count} rows at once, and that failed: {error}\nLet the "
                "number of rows come from the inputs or from one plate, with no subsample_size."
            ) from error


class _Swap(torch.overrides.TorchFunctionMode):
    """A module reads its own weights, whatever `pyro.param` returns. This puts other values in their place."""

    def __init__(self) -> None:
        super().__init__()
        self.values: dict[int, torch.Tensor] = {}

    def _swapped(self, each: Any) -> Any:
        return type(each)(map(self._swapped, each)) if type(each) in (list, tuple) else self.values.get(id(each), each)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not self.values:
            return function(*args, **(kwargs or {}))
        return function(*self._swapped(args), **{key: self._swapped(each) for key, each in (kwargs or {}).items()})


class _Steer(Messenger):
    """Sets the observed sites and the parameters, feeds the hidden ones their noise, and stops at the variable."""

    result: torch.Tensor
    levels: torch.Tensor | None = None

    def __init__(
        self, kept: KeptMechanism, values: Mapping[str, torch.Tensor], noise: torch.Tensor, smooth: str
    ) -> None:
        super().__init__()
        assert kept.site is not None
        self.site, self.values, self.smooth, self.count = kept.site, values, smooth, len(noise)
        self.swap = _Swap()
        shapes = {**kept.hidden, kept.site.name: kept.row_shape(kept.site)}
        parts = noise.split([shape.numel() for shape in shapes.values()], dim=1)
        self.noise = {name: part.reshape(-1, *shape) for (name, shape), part in zip(shapes.items(), parts, strict=True)}

    def _pyro_param(self, msg: Any) -> None:
        msg["value"] = self.values.get(msg["name"], msg["value"])
        for weight in msg["args"][1:2] if msg["name"] in self.values else ():
            if isinstance(weight, torch.nn.Parameter) and weight.shape == msg["value"].shape:
                self.swap.values[id(weight)] = msg["value"]

    def _pyro_sample(self, msg: Any) -> None:
        name = msg["name"]
        if site_is_subsample(msg):
            msg["value"] = torch.arange(self.count) if name in dict(self.site.plates) else msg["value"]
        elif name == self.site.name:
            distribution = unwrapped(msg["fn"])
            if self.site.kind == "deterministic":
                self.result = msg["value"]
            elif self.smooth == "levels" and distribution.has_enumerate_support:
                self.levels, self.result = _table(distribution)
            elif self.smooth in ("mean", "levels") or (self.smooth and distribution.support.is_discrete):
                self.result = _mean(distribution, self.noise[name])
            else:
                self.result = _with_gradient(distribution, _quantile(distribution, self.noise[name]))
            raise _Reached
        elif name in self.noise:
            distribution = unwrapped(msg["fn"])
            msg["value"] = _quantile(distribution, self.noise[name]).to(
                torch.long if isinstance(distribution, torch.distributions.Categorical) else torch.float32
            )
        elif name in self.values:
            msg["value"] = self.values[name]


def _table(distribution: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """A finite distribution's values, and their probabilities along the last dimension."""
    levels = distribution.enumerate_support(expand=False)
    return levels.reshape(-1), distribution.log_prob(levels).exp().movedim(0, -1)


def _mean(distribution: Any, probability: torch.Tensor) -> torch.Tensor:
    if distribution.has_enumerate_support:
        levels, shares = _table(distribution)
        return (shares * levels).sum(-1)
    with contextlib.suppress(NotImplementedError):
        if distribution.mean.sum().isfinite():
            return distribution.mean
    return _quantile(distribution, probability)


def _with_gradient(distribution: Any, value: torch.Tensor) -> torch.Tensor:
    """A quantile that has no gradient gets that of the mean, and if it is continuous, of the spread."""
    if value.requires_grad or not torch.is_grad_enabled():
        return value
    moved = _mean(distribution, torch.full_like(value, 0.5, dtype=torch.float32))
    with contextlib.suppress(NotImplementedError):
        if not distribution.support.is_discrete and (spread := distribution.stddev).sum().isfinite():
            moved = moved + ((value - moved) / spread).detach() * spread
    return value + (moved - moved.detach())


def _quantile(distribution: Any, probability: torch.Tensor) -> torch.Tensor:
    if distribution.has_enumerate_support and not distribution.event_shape:
        levels, shares = _table(distribution)
        return levels[(shares.cumsum(-1)[..., :-1] <= probability[..., None]).sum(-1)]
    for kind, as_scipy in SCIPY_DISTRIBUTIONS.items():
        if isinstance(distribution, kind):
            names = cast(Any, distribution).arg_constraints
            fixed = {name: getattr(distribution, name).detach() for name in names}
            return torch.as_tensor(as_scipy(SimpleNamespace(**fixed)).ppf(probability))
    try:
        return distribution.icdf(probability.float().clamp(1e-6, 1 - 1e-6))
    except NotImplementedError:
        raise TypeError(
            f"Keep needs a quantile function, and {type(distribution).__name__} has none. "
            "Write that site in terms of simpler distributions."
        ) from None
