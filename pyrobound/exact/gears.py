"""Several hidden causes in one c-component, each with finitely many values (Evans, 2018, calls such graphs geared).

One cause, the hub, stays a block. Each other cause becomes a variable with an unknown law. Its values are the response
types of the children that no earlier cause has, and to its other children it is one more parent.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from pyrobound.exact.block import Shape

# The programme has a product for each combination of the gears' values, and past this many it does not finish.
MOST_COMBINATIONS = 256


@dataclass(frozen=True, eq=False)
class Gearing:
    """`parents` gives the inputs of each member, gears included. Each gear's `Shape` lists the members that it owns."""

    hub: str
    parents: Mapping[str, tuple[str, ...]]
    gears: Mapping[str, Shape]

    @property
    def unseen(self) -> list[str]:
        """The gears whose laws are unknown. Any other owns only roots, so its value is what the data show of them."""
        return [name for name, shape in self.gears.items() if any(shape.inputs.values())]

    @property
    def hub_parents(self) -> dict[str, tuple[str, ...]]:
        owned = {name for shape in self.gears.values() for name in shape.inputs}
        return {name: inputs for name, inputs in self.parents.items() if name not in owned}


def gearings(
    parents: Mapping[str, tuple[str, ...]], causes: Mapping[str, frozenset[str]], sizes: Mapping[str, int]
) -> Iterator[Gearing]:
    """The ways to gear a c-component that are small enough, the easiest first. A cycle of causes has none."""
    found = []
    for hub in causes:
        order = _running_order(hub, causes)
        grown, inputs, gears = dict(sizes), dict(parents), {}
        for place, cause in reversed(list(enumerate(order))[1:]):
            earlier = frozenset().union(*(causes[other] for other in order[:place]))
            shape = Shape(grown, {name: inputs[name] for name in parents if name in causes[cause] - earlier}, (), None)
            if shape.log_types > math.log2(MOST_COMBINATIONS):
                break
            gears[cause], grown[cause] = shape, shape.types
            inputs |= {name: (*inputs[name], cause) for name in causes[cause] & earlier}
        combinations = math.prod(shape.types for shape in gears.values())
        if len(gears) == len(causes) - 1 and combinations <= MOST_COMBINATIONS:
            # The data pin down the law of variables that do not depend on the hub, which makes a fit easy to find.
            entangled = any(causes[hub].intersection(of) for shape in gears.values() for of in shape.inputs.values())
            found.append(((entangled, combinations), Gearing(hub, inputs, gears)))
    return (gearing for _, gearing in sorted(found, key=lambda pair: pair[0]))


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
