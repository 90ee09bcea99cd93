"""A check of the graph that does not rely on the tape: change each variable, and see whose distribution moves.

Only the variable's children may move, and only in the rows that were changed.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from pyrobound.graphs.mixed import Graph
from pyrobound.model.errors import Unreadable, interference, untraced
from pyrobound.model.flow import Flows
from pyrobound.model.reruns import Reruns, Setting, differs
from pyrobound.model.running import Site

# One row in three is changed, which leaves most groups of rows partly changed and partly not.
CHANGED_ONE_IN = 3
# With fewer rows, a subset or a layer is too often as long as they are. The tape alone then looks for interference.
FEWEST_ROWS = 8


class Perturbations:
    """`nodes` gives the graph's nodes for each site that is a variable."""

    def __init__(self, flows: Flows, reruns: Reruns, graph: Graph, nodes: Mapping[Site, tuple[str, ...]]) -> None:
        self.rows, self.run, self.reruns, self.graph = flows.rows, flows.run, reruns, graph
        self.nodes = {site: of for site, of in nodes.items() if site.kind == "sample" or of[0] in flows.columns}
        self.hidden = set(graph.nodes) - {*flows.columns, *self.run.columns}
        recorded = {site.name: reruns.value(site) for site in self.nodes if site.kind == "deterministic"}
        self.base = reruns.first.holding(recorded)
        moderate = self.base.holding(reruns.moderate([site for site in self.run.sites if site not in nodes]))
        if (scores := reruns.scores(moderate)) is not None:
            self.base = moderate
        self.scores = scores or reruns.scores(self.base) or {}

    def check(self) -> None:
        """Refuse an edge that the graph lacks, and a row that sees another."""
        groups: dict[object, list[str]] = defaultdict(list)
        for node in dict.fromkeys([*self.run.columns, *(node for of in self.nodes.values() for node in of)]):
            # Nodes with the same children are changed together. In nested plates, sites differ in what a row is.
            is_apart = self.rows.levels and node not in self.run.columns
            groups[self.reach(node).difference([node]), is_apart and node].append(node)
        together = [list(self.run.columns)] if self.rows.levels and self.run.columns else []
        for changed in (*groups.values(), *together):
            self._check(changed)

    def reach(self, node: str) -> frozenset[str]:
        """The node, its children, and those that it reaches through hidden ones."""
        found, waiting = {node}, [node]
        while waiting:
            fresh = self.graph.children(waiting.pop()) - found
            found |= fresh
            waiting += fresh & self.hidden
        return frozenset(found)

    def _check(self, changed: list[str]) -> None:
        try:
            for up in (True, False):
                self._compare(changed, up)
        except ValueError:
            # A model with state, such as spectral normalisation, moves by itself.
            again = self.reruns.scores(self.base) or {}
            if any(_moved(score, again.get(name)) for name, score in self.scores.items()):
                return
            for node in changed if len(changed) > 1 else ():
                self._check([node])
            raise

    def _compare(self, changed: list[str], up: bool) -> None:
        setting, units = self._changed(changed, up)
        if (scores := self.reruns.scores(setting)) is None:
            return
        allowed, moved = frozenset().union(*map(self.reach, changed)), dict[torch.Size, Tensor]()
        others: dict[str, Tensor] = {}
        for site, of in self.nodes.items():
            before, after = self.scores.get(site.name), scores.get(site.name)
            if before is None or after is None or not _moved(before, after):
                continue
            if allowed.isdisjoint(of):
                raise untraced(self.rows.variable(site.name), changed, site.step.place)
            if units is not None and before.shape == after.shape and self._has_every_row(before, len(units)):
                # Sites of one shape share their rows, so the same ones must move in all of them.
                mask = moved[before.shape] = differs(before, after) | moved.get(before.shape, False)
                if int(mask.sum()) * len(units) > int(units.sum()) * mask.numel():
                    raise self._interference(site, changed)
            elif units is not None and self.rows.batches and self.rows.levels and before.shape == after.shape:
                # A minibatch of groups holds only some of the changed rows. None of those that moved may move again
                # when other rows are changed in their place.
                others = others or self.reruns.scores(self._changed(changed, up, share=1)[0]) or self.scores
                other = others.get(site.name, before)
                if other.shape == before.shape and (differs(before, after) & differs(before, other)).any():
                    raise self._interference(site, changed)

    def _interference(self, site: Site, changed: list[str]) -> Unreadable:
        causes = set(changed).difference(self.nodes[site]) or changed
        return interference(self.rows.variable(site.name), causes, site.step.place)

    def _has_every_row(self, score: Tensor, units: int) -> bool:
        if self.rows.batches:
            return False
        return score.numel() % units == 0 if self.rows.levels else units in score.shape and units >= FEWEST_ROWS

    def _changed(self, changed: Collection[str], up: bool, share: int = 0) -> tuple[Setting, Tensor | None]:
        """The setting with some rows of these nodes pushed up or down, and which rows those are, if that is known."""
        inputs, sites, masks = dict(self.base.inputs), dict(self.base.sites), list[Tensor | None]()
        for each in self.run.inputs.values():
            table = each.tensor.reshape(len(each.tensor), -1).clone()
            for place in (place for place, column in enumerate(each.columns) if column in changed):
                column = table[:, place]
                new = torch.where(_chosen(len(column), share) & _spare(column, share), _end(column, (), up), column)
                masks.append(new != column)
                table[:, place] = new
            inputs[each.name] = table.reshape(each.tensor.shape)
        for site, of in self.nodes.items():
            if site.name in sites and sites[site.name].numel() and not set(of).isdisjoint(changed):
                value, dims = sites[site.name], self._dims(site)
                shape = [length if dim in dims else 1 for dim, length in enumerate(value.shape)]
                chosen = _chosen(math.prod(shape), share).reshape(shape)
                sites[site.name] = torch.where(chosen, _end(value, site.support, up), value)
                masks.append((sites[site.name] != value).long().sum_to_size(shape).flatten() > 0 if dims else None)
        known = [mask for mask in masks if mask is not None]
        is_known = len(known) == len(masks) and len({len(mask) for mask in known}) == 1
        return Setting(inputs, sites), torch.stack(known).any(0) if is_known else None

    def _dims(self, site: Site) -> list[int]:
        shape = site.step.tensor.shape
        if site.kind == "sample" and (dims := self.rows.row_dims(site)):
            return dims
        is_plain = self.rows.size and not self.rows.levels and shape.count(self.rows.size) == 1
        return [shape.index(self.rows.size or 0)] if is_plain else []


def _moved(before: Tensor, after: Tensor | None) -> bool:
    return after is None or before.shape != after.shape or bool(differs(before, after).any())


def _chosen(count: int, share: int) -> Tensor:
    """The rows to change. Different shares have none in common."""
    order = torch.randperm(count, generator=torch.Generator().manual_seed(0))
    return order // math.ceil(count / CHANGED_ONE_IN) == share


def _spare(column: Tensor, share: int) -> Tensor:
    """The rows that can change without taking a level from a column of codes, whose number a model may count."""
    if column.is_floating_point() and not column.equal(column.round()):
        return torch.ones(len(column), dtype=torch.bool)
    # Rows that stay as they are come first, so that they are the ones to keep a level.
    order, seen = _chosen(len(column), share).long().argsort(stable=True).tolist(), dict[float, int]()
    values = column.tolist()
    for row in order:
        seen.setdefault(values[row], row)
    return torch.ones(len(column), dtype=torch.bool).index_fill(0, torch.tensor(list(seen.values())), False)


def _end(value: Tensor, support: tuple, up: bool) -> Tensor:
    """The greatest or least of the values or, if there is only one, another beside it."""
    low, high = (min(support), max(support)) if support else (value.min().item(), value.max().item())
    if low == high and not support:
        low, high = (low / 2 if 0 <= low < 1 else low - 1), high + 1
    return torch.tensor(high if up else low, dtype=torch.float64).to(value.dtype)
