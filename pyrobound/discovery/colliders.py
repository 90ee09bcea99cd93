"""Whether the middle node of an unshielded triple separates its ends, judged by several tests."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping

from pyrobound.discovery.skeleton import Given, Pair, Skeleton

Triple = tuple[Pair, int]


def separating_middles(skeleton: Skeleton) -> dict[Triple, bool]:
    """For each pair that is apart and each common neighbour, whether the pair looks more independent given it.

    A weak chain a -> b -> c can pass for independent with nothing given, and b would then be called a collider. So the
    separating set, the empty set and each single neighbour are tried both with and without b.
    """
    triples = [
        ((a, c), b)
        for b, others in enumerate(skeleton.neighbours)
        for a, c in itertools.combinations(sorted(others), 2)
        if (a, c) in skeleton.separators and skeleton.pool((a, c), [b])
    ]
    sets = {
        ((a, c), b): {
            (),
            tuple(node for node in skeleton.separators[a, c] if node != b),
            *zip(skeleton.pool((a, c), (skeleton.neighbours[a] | skeleton.neighbours[c]) - {b})),
        }
        for (a, c), b in triples
    }
    support = _support(skeleton, sets)
    return {triple: given > without for triple, (without, given) in support.items() if given != without}


def _support(skeleton: Skeleton, sets: Mapping[Triple, Iterable[Given]]) -> dict[Triple, tuple[float, float]]:
    """The sums of the p-values without the middle node and with it, over the sets for which the test gives both."""
    asked = [(triple, given) for triple in sets for given in sorted(sets[triple]) if len(given) < skeleton.depth]
    without = skeleton.test.ask([edge + given for (edge, _), given in asked])
    added = skeleton.test.ask([(*edge, *sorted((*given, b))) for (edge, b), given in asked])
    sums = dict.fromkeys(sets, (0.0, 0.0))
    for (triple, _), first, second in zip(asked, without, added, strict=True):
        if first + second >= 0:
            sums[triple] = sums[triple][0] + first, sums[triple][1] + second
    return sums
