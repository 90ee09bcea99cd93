"""One run of the user's model at given values, in which each site has random numbers of its own."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import pyro.distributions as dist
import torch
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor


@dataclass(frozen=True)
class Statement:
    """A sample statement as it ran. `observed` tells of an `obs=`, and `plates` holds its vectorised plates."""

    distribution: Any
    value: Tensor
    observed: bool
    deterministic: bool
    mask: Any
    plates: tuple[Any, ...]

    def dim_of(self, plate: Any) -> int:
        """The dimension of the value that a plate spans."""
        return int(plate.dim) - len(getattr(self.distribution, "event_shape", ()))

    def counted(self, value: Tensor) -> Tensor:
        """Which elements of a value no mask leaves out."""
        counted, part = torch.as_tensor(True if self.mask is None else self.mask), self.distribution
        while hasattr(part, "base_dist") and not isinstance(part, dist.MaskedDistribution):
            part = part.base_dist
        counted = counted.reshape(counted.shape + (1,) * len(self.distribution.event_shape))
        if isinstance(part, dist.MaskedDistribution):
            density = part.log_prob(value)
            counted = counted & (density != 0).reshape(density.shape + (1,) * len(part.event_shape))
        return counted.expand(value.shape)


class HoldSites(Messenger):
    """Gives the `held` sites their values, and passes each site in `changed` through its function.

    A subsampled plate takes its indices in order, starting at the minibatch numbered `batch`.
    """

    def __init__(
        self,
        noise: object,
        held: Mapping[str, Tensor],
        changed: Mapping[str, Callable[[Tensor], Tensor]],
        batch: int = 0,
    ) -> None:
        super().__init__()
        self.noise, self.held, self.changed, self.batch = noise, held, changed, batch
        self.statements: dict[str, Statement] = {}
        self.indices: dict[str, Tensor] = {}
        self.sizes: dict[str, int] = {}

    def __enter__(self) -> Self:
        self._seed("")
        super().__enter__()
        return self

    def observations(self) -> dict[str, Tensor]:
        """The `obs=` of each site that has one."""
        return {name: each.value for name, each in self.statements.items() if each.observed}

    def draw(self, name: str) -> Tensor:
        """What a site with `obs=` would have been without it."""
        statement = self.statements[name]
        shape, distribution = statement.value.shape, statement.distribution
        # With no plate, one distribution may stand for all the rows.
        batch = torch.broadcast_shapes(distribution.batch_shape, shape[: len(shape) - len(distribution.event_shape)])
        self._seed(name)
        value = (distribution if batch == distribution.batch_shape else distribution.expand(batch)).sample()
        if value.numel() != shape.numel():
            raise ValueError(
                f"The site {name!r} draws values of shape {tuple(value.shape)}, but its obs= has shape {tuple(shape)}. "
                "Give the distribution one value for each element of obs=."
            )
        return value.reshape(shape)

    def _seed(self, name: str) -> None:
        torch.default_generator.manual_seed(zlib.crc32(f"{self.noise} {name}".encode()))

    def _pyro_sample(self, msg: Any) -> None:
        name, distribution = msg["name"], msg["fn"]
        if site_is_subsample(msg):
            if msg["value"] is None:
                count = distribution.subsample_size or distribution.size
                indices = torch.arange(count)
                msg["value"] = (indices + self.batch * count) % distribution.size if self.batch else indices
            if len(msg["value"]) < distribution.size:
                self.indices[name], self.sizes[name] = torch.as_tensor(msg["value"]), int(distribution.size)
            return
        self._seed(name)
        deterministic = msg["value"] is not None and _is_record(distribution, torch.as_tensor(msg["value"]))
        observed = msg["value"] is not None and not deterministic
        if name in self.held:
            value = self.held[name]
        else:
            value = self._value(msg) if msg["value"] is None else torch.as_tensor(msg["value"])
        plates = tuple(frame for frame in msg["cond_indep_stack"] if frame.vectorized)
        self.statements[name] = Statement(distribution, value, observed, deterministic, msg["mask"], plates)
        # The model may write to what it is given.
        msg["value"], msg["done"] = (self.changed[name](value) if name in self.changed else value).clone(), True
        # What the model draws with torch after a site must not repeat that site's random numbers.
        self._seed(f"after {name}")

    def _value(self, msg: Any) -> Tensor:
        return msg["fn"](*msg["args"], **msg["kwargs"])


def _is_record(distribution: Any, value: Tensor) -> bool:
    """Whether the site is a factor, or observes its own point mass as `pyro.deterministic` does."""
    while hasattr(distribution, "base_dist"):
        distribution = distribution.base_dist
    if isinstance(distribution, dist.Delta):
        return distribution.v.data_ptr() == value.data_ptr()
    return isinstance(distribution, dist.Unit)


class Survey(HoldSites):
    """A run for the shapes and the `params` alone. A vague or improper prior may have no draw to give."""

    def __init__(self, noise: object, held: Mapping[str, Tensor]) -> None:
        super().__init__(noise, held, {})
        self.params: dict[str, Any] = {}

    def _pyro_post_param(self, msg: Any) -> None:
        self.params.setdefault(msg["name"], dict(msg))

    def _value(self, msg: Any) -> Tensor:
        try:
            return super()._value(msg)
        except (NotImplementedError, RuntimeError):
            return torch.ones(msg["fn"].shape(), dtype=torch.long if isinstance(msg["fn"], dist.Categorical) else None)
