"""The programmes of a reduction: with each c-component's hidden causes merged, and with them kept apart."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable, Mapping

import numpy as np

from pyrobound.exact.block import Shape, View
from pyrobound.exact.gears import Gearing, gearings
from pyrobound.exact.polynomial import Builder, Match, System, observed_matches
from pyrobound.exact.reduction import District, Reduction, copies_in, reduce
from pyrobound.exact.tables import Array, Unsuitable, product
from pyrobound.graph.mixed import unused_name
from pyrobound.problem import Problem


def listed(names: Iterable[str]) -> str:
    return ", ".join(sorted(names))


def widest_reduction(problem: Problem) -> tuple[Reduction, System]:
    """Variables that cause nothing in the query can still tell of its hidden causes. They are kept if there is room."""
    reduction = reduce(problem)
    if not reduction.whole:
        with contextlib.suppress(Unsuitable):
            wider = reduce(
                problem, frozenset().union(*(problem.graph.component(min(key)) for key in reduction.unknown))
            )
            return wider, merged_system(wider)
    return reduction, merged_system(reduction)


def merged_system(reduction: Reduction, matches: Mapping[District, list[Match]] | None = None) -> System:
    """With `matches`, the system only fits those, and has no query."""
    wanted = _observed(reduction) if matches is None else matches
    return Builder(reduction, {key: _merged(reduction, key) for key in wanted}).build(
        wanted, with_query=matches is None
    )


def geared_system(reduction: Reduction, most_columns: int) -> System | None:
    """The graph's own programme, if it has one of this size."""
    options = []
    for district in reduction.unknown:
        merged, causes = _merged(reduction, district), reduction.causes(district)
        options.append([*gearings(merged.parents, causes, reduction.sizes)] if causes else [merged])
    for chosen in itertools.islice(itertools.product(*options), len(reduction.tables.graph.causes)):
        with contextlib.suppress(Unsuitable):
            system = Builder(reduction, dict(zip(reduction.unknown, chosen, strict=True))).build(_observed(reduction))
            if system.width <= most_columns:
                return system
    return None


def tied_matches(reduction: Reduction, treatments: frozenset[str]) -> dict[District, list[Match]]:
    """What a witness must match in each identified district whose conditional tables would not do as equations.

    That is the data, and also the identified arrays, which one merged cause would not ensure.
    """
    graph, terms, found = reduction.tables.graph, reduction.terms, {}
    for district in reduction.known[0]:
        inside = graph.children(*(treatments & district)) & district
        if len(district) > 1 and (inside or not all(term.one_world for term in terms)):
            found[district] = observed_matches(reduction, district) + [
                Match(copies_in(term, district), product(known[district]), Array((), np.ones(())))
                for term, known in zip(terms, reduction.known, strict=True)
                if known[district]
            ]
            # Refuses now what would be too large when the witness is asked for.
            Shape.choose(
                _merged(reduction, district).parents, reduction.sizes, [View(each.copies) for each in found[district]]
            )
    return found


def _observed(reduction: Reduction) -> dict[District, list[Match]]:
    return {district: observed_matches(reduction, district) for district in reduction.unknown}


def _merged(reduction: Reduction, district: District) -> Gearing:
    graph, own = (
        reduction.tables.graph,
        [name for name, children in reduction.causes(district).items() if children == district],
    )
    hub = own[0] if own else unused_name(f"cause of {listed(district)}", reduction.tables.data.columns)
    return Gearing(
        hub, {name: tuple(reduction.members(graph.parents(name))) for name in reduction.members(district)}, {}
    )
