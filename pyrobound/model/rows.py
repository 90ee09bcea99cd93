"""Where the rows are in a run, and which calls let one row see another."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from pyrobound.model import operations
from pyrobound.model.running import Run, Site
from pyrobound.model.tape import TapedTensor, ancestry, tensors_in

SOURCES = ("input", "site", "random")


@dataclass(frozen=True)
class RowLayout:
    """`size` is the number of rows, or None for a model of one unit.

    `looped` gives the variable and the row of each site that a loop over the rows made, as `y_3`. `batches`
    holds the sizes of minibatches, and `levels` those of the groups that nested plates or a reshape put the rows in.
    `plates` names the plates over the rows or their groups. `shared` holds the sites that all rows are known to share
    though they have such a size, and `shared_constants` says the same of every constant.
    """

    size: int | None
    looped: Mapping[str, tuple[str, int]]
    batches: frozenset[int] = frozenset()
    levels: frozenset[int] = frozenset()
    plates: frozenset[str] = frozenset()
    shared: frozenset[str] = frozenset()
    shared_constants: bool = False

    def row_dims(self, site: Site) -> list[int]:
        """The dimensions of the site's value that run over the rows or their groups."""
        return [dim for name, dim in site.dims.items() if name in self.plates]

    def variable(self, site: str) -> str:
        """The site's name without its row."""
        return self.looped[site][0] if site in self.looped else site


def find_rows(run: Run, columns: Collection[str]) -> RowLayout:
    """Count the rows by the inputs or, with none, by the sites that are columns."""
    candidates = {site.name: site for site in run.sites if site.name not in columns and not site.plates}
    # Potential outcomes `y0` and `y1`, beside a site `y`, are not rows of it.
    loops = [(stem, names) for stem, names in _loops(list(candidates)) if all(stem != s.name for s in run.sites)]
    observed = [site for site in run.sites if site.name in columns and site.kind != "param"]
    observed = observed or [site for site in run.sites if site.given is not None and site.kind == "sample"]
    sizes = [len(each.tensor) for each in run.inputs.values()]
    plated = [] if sizes else [size for site in observed[::-1] for _, size in site.plates[::-1]]
    sizes = sizes or plated
    if not any(site.name in columns for site in observed):
        sizes = sizes or [len(names) for stem, names in loops if stem in columns]
    sizes = sizes or [max(site.step.tensor.shape) for site in observed[::-1] if site.step.tensor.numel() > 1]
    if not sizes:
        return RowLayout(None, {})
    size, batches = sizes[0], frozenset(run.batches.values())
    looped = {
        name: (stem, row)
        for stem, names in loops
        if len(names) == size or (len(names) in batches and candidates[names[0]].in_loop)
        for row, name in enumerate(names)
    }
    observed += [site for site in run.sites if site.given is not None and site.kind == "sample"]
    levels = frozenset([*plated, *_group_sizes(run, observed, {size, *batches})]) - {1}
    # Where the rows are a square, their groups are as many as the rows of one.
    is_nested = levels > {size} or any(sum(length > 1 for _, length in site.plates) > 1 for site in observed)
    levels -= set() if plated and is_nested else {size}
    plates = {name for site in observed for name, length in site.plates if length in {size, *levels}}
    return RowLayout(size, looped, batches - {size}, levels, frozenset(plates))


def _group_sizes(run: Run, observed: Collection[Site], sizes: Collection[int]) -> Iterator[int]:
    """The lengths that the rows are split into, by plates whose sizes multiply to theirs or by a reshape."""
    for lengths in ([length for _, length in site.plates] for site in observed):
        if math.prod(lengths) in sizes:
            yield from set(lengths).difference(sizes)
    for step in (step for step in run.steps if step.operation in operations.RESHAPES and step.parents):
        before, after = step.parents[0].tensor.shape, step.tensor.shape
        for size in (size for size in sizes if size > 1 and size in before):
            if all(length % size for length in after) and any(each.operation in SOURCES for each in ancestry(step)):
                yield from after


def _loops(names: list[str]) -> Iterator[tuple[str, list[str]]]:
    """Each family of names that differ only in a number that counts from 0 or 1, with what they have in common."""
    families: dict[tuple[str, str], dict[int, str]] = defaultdict(dict)
    for name in names:
        for number in re.finditer(r"\d+", name):
            families[name[: number.start()], name[number.end() :]][int(number.group())] = name
    for (before, after), members in families.items():
        if min(members) <= 1 and max(members) - min(members) == len(members) - 1:
            stem = before.rstrip("_-./[( ") + after.lstrip("])") if before else after.lstrip("_-./ ")
            yield stem, [members[number] for number in sorted(members)]


def varies_by_row(tensor: torch.Tensor, size: int) -> bool:
    """Whether the tensor has a dimension for the rows, and is not the same all along it."""
    if size not in tensor.shape or tensor.layout != torch.strided:
        return size in tensor.shape
    rows = tensor.detach().movedim(tensor.shape.index(size), 0)
    return not bool(((rows == rows[:1]) | (rows != rows)).all())


def counts_rows(tensor: torch.Tensor, size: int) -> bool:
    """Whether the tensor is 0, 1, 2, ..., an index that leaves every row where it is."""
    return tensor.dtype == torch.long and tensor.numel() == size and tensor.flatten().equal(torch.arange(size))


def row_picked(step: TapedTensor, size: int) -> int | None:
    """The single row that a step takes out of a per-row tensor, or writes into one."""
    if step.call is None or not step.call.args:
        return None
    if step.operation == "unbind":
        return step.output
    if step.operation not in ("__getitem__", "__setitem__", "select"):
        return None
    index = step.call.args[-1 if step.operation == "select" else 1]
    for part in index if isinstance(index, tuple) else (index,):
        if isinstance(part, int) or (isinstance(part, torch.Tensor) and not part.dim()):
            return int(part) % size
        if isinstance(part, slice) and isinstance(part.start, int) and part.stop == part.start + 1:
            return part.start % size
    return None


def crosses_rows(step: TapedTensor, per_row: Collection[TapedTensor], size: int) -> bool:
    """Whether broadcasting pairs every row with every other, as in `x[:, None] - x`."""
    shapes = [parent.tensor.shape[::-1] for parent in per_row if parent.tensor.shape.count(size) == 1]
    return step.tensor.shape.count(size) > 1 and len({shape.index(size) for shape in shapes}) > 1


def mixes_rows(step: TapedTensor, per_row: Collection[TapedTensor], size: int) -> bool:
    """Whether a call with rows in and rows out, such as `cumsum` or `softmax`, lets one row see another.

    The call is made again with half of the rows changed, and the other half of the result must stay as it was.
    """
    if step.call is None or step.operation in operations.ELEMENTWISE or size not in step.tensor.shape or size < 2:
        return False
    if any(parent.operation == "random" for parent in step.parents):
        return False
    halves = torch.arange(size) < size // 2
    try:
        before = _again(step, per_row, size, torch.zeros_like(halves))
        for changed in (halves, ~halves):
            after = _again(step, per_row, size, changed)
            if not any(
                torch.allclose(before.movedim(dim, 0)[~changed], after.movedim(dim, 0)[~changed], equal_nan=True)
                for dim, length in enumerate(before.shape)
                if length == size
            ):
                return True
    except (RuntimeError, ValueError, IndexError):
        # The changed rows are not valid arguments, as when a mask no longer fits the values that it places.
        return False
    return False


def _again(step: TapedTensor, per_row: Collection[TapedTensor], size: int, changed: torch.Tensor) -> torch.Tensor:
    def disturbed(value: Any) -> Any:
        if isinstance(value, list | tuple) and not isinstance(value, torch.Size):
            return [*map(disturbed, value)] if isinstance(value, list) else tuple(map(disturbed, value))
        if not isinstance(value, torch.Tensor):
            return value
        copy = value.detach().clone()
        if size in copy.shape and any(value is each.tensor for each in per_row) and not counts_rows(copy, size):
            rows = copy.movedim(copy.shape.index(size), 0)
            if rows.is_floating_point():
                rows[changed] += 1 + rows.abs().nan_to_num().max()
            else:
                rows[changed] = torch.where(rows[changed] == rows.max(), rows.min(), rows.max())
        return copy

    assert step.call is not None
    args, kwargs = disturbed(step.call.args), {key: disturbed(value) for key, value in step.call.kwargs.items()}
    result = step.call.function(*args, **kwargs)
    return list(tensors_in(operations.written_by(step.operation, args, kwargs) or result))[step.output]
