"""Several hidden causes in one c-component, each with finitely many values (Evans, 2018, calls such graphs geared).

One cause, the hub, stays a block. Each other cause becomes a variable with an unknown distribution. Its values are the
response types of the children that no earlier cause has, and to its other children it is one more parent.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from pyrobound.exact.block import BlockLayout

# The programme has a product for each combination of the finite-support latents' values, and past this many it does not
# finish.
MOST_COMBINATIONS = 256


@dataclass(frozen=True, eq=False)
class LatentSplit:
    """`parents` gives the inputs of each member, latents included. Each latent's layout lists the members it owns."""

    hub: str
    parents: Mapping[str, tuple[str, ...]]
    latents: Mapping[str, BlockLayout]

    @property
    def unseen(self) -> list[str]:
        """The latents whose distributions are unknown. Any other owns only roots, which the data show."""
        return [name for name, shape in self.latents.items() if any(shape.inputs.values())]

    @property
    def hub_parents(self) -> dict[str, tuple[str, ...]]:
        owned = {name for shape in self.latents.values() for name in shape.inputs}
        return {name: inputs for name, inputs in self.parents.items() if name not in owned}


def latent_splits(
    parents: Mapping[str, tuple[str, ...]], causes: Mapping[str, frozenset[str]], sizes: Mapping[str, int]
) -> Iterator[LatentSplit]:
    """The ways to keep a c-component's causes apart that are small enough, easiest first. A cycle has none."""
    found = []
    for hub in causes:
        order = _running_order(hub, causes)
        grown, inputs, latents = dict(sizes), dict(parents), {}
        for place, cause in reversed(list(enumerate(order))[1:]):
            earlier = frozenset().union(*(causes[other] for other in order[:place]))
            shape = BlockLayout(
                grown, {name: inputs[name] for name in parents if name in causes[cause] - earlier}, (), None
            )
            if shape.log_types > math.log2(MOST_COMBINATIONS):
                break
            latents[cause], grown[cause] = shape, shape.types
            inputs |= {name: (*inputs[name], cause) for name in causes[cause] & earlier}
        combinations = math.prod(shape.types for shape in latents.values())
        if len(latents) == len(causes) - 1 and combinations <= MOST_COMBINATIONS:
            # The data pin down the distribution of variables that do not depend on the hub, which makes a fit easy to
            # find.
            entangled = any(causes[hub].intersection(of) for shape in latents.values() for of in shape.inputs.values())
            found.append(((entangled, combinations), LatentSplit(hub, inputs, latents)))
    return (latent_split for _, latent_split in sorted(found, key=lambda pair: pair[0]))


def _running_order(hub: str, causes: Mapping[str, frozenset[str]]) -> Sequence[str]:
    """Causes in an order where each meets those before it within just one of them, for as long as that can be."""
    order = [hub]
    for _ in causes:
        earlier = frozenset().union(*(causes[cause] for cause in order))
        waiting = [cause for cause in causes if cause not in order and causes[cause] & earlier]
        fitting = (cause for cause in waiting if any(causes[cause] & earlier <= causes[other] for other in order))
        # Taking the largest overlap first finds such an order whenever there is one (Tarjan and Yannakakis, 1984).
        order += itertools.islice(sorted(fitting, key=lambda cause: -len(causes[cause] & earlier)), 1)
    return order
