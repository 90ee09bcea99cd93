"""From what each site read to nodes and edges, with the observed nodes named by their columns."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

import torch

from pyrobound.graphs.mixed import Edge
from pyrobound.model import operations, refusals
from pyrobound.model.elements import into_component
from pyrobound.model.errors import Unreadable
from pyrobound.model.flow import Flow, Flows, merged
from pyrobound.model.names import listed
from pyrobound.model.running import Site
from pyrobound.model.tape import TapedTensor, ancestry


@dataclass(frozen=True)
class Wiring:
    """The part of the graph that one run shows. `gap_edges` lead from columns of which only the gaps were read."""

    nodes: frozenset[str]
    edges: frozenset[Edge]
    gap_edges: frozenset[Edge]
    bidirected: frozenset[Edge]
    parameters: frozenset[str]
    columns: Mapping[str, tuple[str, ...]]  # of each site or input that is not itself a node
    supports: Mapping[str, tuple]
    sites: Mapping[Site, tuple[str, ...]]  # the nodes of each site that is a variable


def wire(flows: Flows, decided_by: Mapping[str, Flow], columns: Collection[str]) -> Wiring:
    """The graph of one run. `decided_by` holds the causes that reach each site through Python's control flow."""
    run, rows = flows.run, flows.rows
    variables = [site for site in run.sites if site.step in flows.variables]
    observed = {site: _observed(site, flows) for site in variables}
    observed |= _masked_parts(observed)
    names: dict[str, tuple[str, ...]] = {}
    for site in variables:
        variable = rows.variable(site.name)
        names[variable] = tuple(dict.fromkeys([*names.get(variable, ()), *(observed[site] or [variable])]))
    _check_names(flows, observed, columns)
    observers = Counter(observed[site] for site in variables if site.given and site.kind == "sample")
    edges: set[Edge] = set()
    gap_edges: set[Edge] = set()
    supports: dict[str, tuple] = {}
    for site in variables:
        own = observed[site] or (rows.variable(site.name),)
        given = [site.given] if site.given else []
        # Where several sites observe one column, their scales say which of them describes each row, as masks do.
        scale = site.scale if observed[site] and observers[own] > 1 else ()
        decided = merged([decided_by.get(site.name, Flow()), flows.into(*scale)])
        flow = merged([flows.into(*site.reads, *given, reader=site), decided])
        if site.kind == "sample" and site.given and not observed[site]:
            raise _fixed(site, flows)
        if site.kind != "deterministic" or own[0] in columns:
            refusals.check_site(site, replace(flow, columns=flow.columns.difference(own)), flows)
        # In a joint distribution, as of a treatment and an outcome, one column may set the mean of another.
        within = flows.into(*site.reads, reader=site).columns.intersection(own)
        apart = _components(site, own, flows)
        for node in own:
            reaching = merged([apart[node], decided]) if apart else flow
            causes = {*reaching.columns, *(each for cause in reaching.sites for each in names.get(cause, [cause]))}
            causes = causes if apart else causes.difference(own) | within
            edges.update((cause, node) for cause in causes - {node})
        gap_edges.update(itertools.product(flow.gaps.difference(own), own))
        if site.support and (not observed[site] or site.given is None or site.given.cells is not None):
            for node in own:
                supports[node] = tuple(sorted({*supports.get(node, ()), *site.support}))
    nodes = frozenset([*run.columns, *itertools.chain(*names.values(), *edges)])
    pairs = [(each.name, each.columns) for each in run.inputs.values()] + list(names.items())
    return Wiring(
        nodes,
        frozenset(edges),
        frozenset(gap_edges),
        frozenset(pair for group in observed.values() for pair in itertools.combinations(group, 2)),
        frozenset(site.name for site in run.sites if site.step not in flows.variables),
        {name: group for name, group in pairs if name not in nodes},
        supports,
        {site: observed[site] or (rows.variable(site.name),) for site in variables},
    )


def _components(site: Site, own: tuple[str, ...], flows: Flows) -> dict[str, Flow]:
    """What reaches each column of a site that observes several, if each has a location of its own."""
    if len(own) < 2 or not site.location or site.given is None or site.given.tensor.shape[-1:] != (len(own),):
        return {}
    seen = [into_component(flows, site.given, place) for place in range(len(own))]
    if any(len(each.columns) != 1 or each.sites for each in seen):
        return {}

    def located(step: TapedTensor, place: int) -> Flow:
        return into_component(flows, step, place) if step.tensor.shape[-1:] == (len(own),) else flows.into(step)

    return {
        min(each.columns): merged([flows.into(*site.dispersion), *(located(step, place) for step in site.location)])
        for place, each in enumerate(seen)
    }


def _observed(site: Site, flows: Flows) -> tuple[str, ...]:
    """The columns that the site's `obs=` holds."""
    if site.kind != "sample" or site.given is None:
        return ()
    given, flow = site.given, flows.into(site.given)
    if given.cells is not None and given.cells.numel():
        return tuple(flows.run.columns[cell] for cell in given.cells.unique().tolist())
    if given.origin is not None and given.origin in flows.run.inputs:
        return flows.run.inputs[given.origin].columns
    if flow.sites or not flow.columns:
        return ()
    whole = given.origin or given
    parts = whole.parents if whole.operation in operations.JOINS else ()
    if parts and all(part.cells is not None or _is_one_to_one(part, flows) for part in parts):
        return tuple(sorted(flow.columns))
    if len(flow.columns) > 1 and _is_columnwise(given, flows):
        return tuple(sorted(flow.columns))
    if not _is_one_to_one(given, flows):
        raise Unreadable(
            f"The site {site.name!r} observes a value computed from {listed(flow.columns)}, and says nothing of the "
            "rest of what they hold. Add that value to the data as a column, and name that column in inputs=."
        )
    return tuple(flow.columns)


def _masked_parts(observed: Mapping[Site, tuple[str, ...]]) -> dict[Site, tuple[str, ...]]:
    """`obs_mask=` splits a site in three, and all of them stand for the one column."""
    named = {site.name: site for site in observed}
    return {
        named[name + suffix]: observed[named[f"{name}_observed"]]
        for name, site in named.items()
        if site.kind == "deterministic" and f"{name}_observed" in named and f"{name}_unobserved" in named
        for suffix in ("", "_unobserved")
    }


def _is_one_to_one(step: TapedTensor, flows: Flows) -> bool:
    """Whether the step is a function of one column that, like a logarithm or a rescaling, merges none of its values."""
    columns = flows.into(step).columns
    return len(columns) == 1 and _keeps_apart(step, step.tensor, min(columns), flows)


def _is_columnwise(step: TapedTensor, flows: Flows) -> bool:
    """Whether each component of the step is such a function of a column of its own, as in `(X - means) / scales`."""
    columns = flows.into(step).columns
    if step.tensor.shape[-1:] != (len(columns),):
        return False
    parts = [into_component(flows, step, place).columns for place in range(len(columns))]
    return all(
        len(part) == 1 and _keeps_apart(step, step.tensor[..., place], min(part), flows)
        for place, part in enumerate(parts)
    )


def _keeps_apart(step: TapedTensor, value: torch.Tensor, column: str, flows: Flows) -> bool:
    """Whether `value` has as many distinct elements as the copy of the column, or of some of its rows, behind it."""
    cell = flows.run.columns.index(column)
    copies = [each.tensor[each.cells == cell] for each in ancestry(step) if each.cells is not None]
    counts = [len(copy.unique()) for copy in copies if copy.numel() == value.numel()]
    return len(value.unique()) >= max(counts, default=0)


def _fixed(site: Site, flows: Flows) -> Unreadable:
    assert site.given is not None
    name, flow = flows.rows.variable(site.name), flows.into(site.given)
    what = f"a value computed from {listed(flow.sites)}" if flow.sites else "a value that comes from no column"
    return Unreadable(
        f"The site {name!r} is conditioned on {what}. Pass its obs= as an argument of the model and name the column "
        "in inputs=, or give the site its column's name and condition it on that whole column or on nothing. Any other "
        "condition belongs in the query's given=."
    )


def _check_names(flows: Flows, observed: Mapping[Site, tuple[str, ...]], columns: Collection[str]) -> None:
    observers = {column: site for site, group in observed.items() for column in group}
    for site in flows.run.sites:
        name = flows.rows.variable(site.name)
        if site in observed and not observed[site] and name in observers and observers[name].name != site.name:
            raise Unreadable(
                f"The site {name!r} has the name of a column that the site {observers[name].name!r} observes. "
                f"Rename the site {name!r}."
            )
        if site not in observed and site.kind == "sample" and name in columns and name not in flows.run.columns:
            raise Unreadable(
                f"The site {name!r} has one value for all rows, but the data have a column of that name. If it is "
                "that column, draw it inside the plate. If it is a parameter, rename it or drop the column."
            )
