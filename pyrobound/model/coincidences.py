"""Whether a tensor as long as the rows has a value for each, or only happens to have that size.

The model is run on identical rows. If their log densities are identical too, while a site's elements differ and matter,
then all rows share that site. Whatever this test cannot clear is still taken to be per-row.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from pyrobound.model.reruns import Reruns, Setting, differs
from pyrobound.model.rows import RowLayout
from pyrobound.model.running import Site
from pyrobound.model.tape import TapedTensor


def cleared(rows: RowLayout, reruns: Reruns, columns: Collection[str], frame_length: int) -> RowLayout:
    """The layout, with the sites and constants whose sizes are a coincidence."""
    run, sizes = reruns.run, {rows.size, *rows.levels}
    if not rows.size or rows.size == 1 or rows.looped or not rows.plates:
        return rows
    units = [site for site in run.sites if rows.row_dims(site) or site.name in columns or site.given]
    units = [site for site in units if site.kind == "sample" or site.name in columns]
    others = [site for site in run.sites if site not in units and site.kind == "sample"]
    suspects = [site for site in others if sizes.intersection(site.step.tensor.shape)]
    params = [site.step for site in run.sites if site.kind == "param"]
    constants = [step.tensor for step in run.steps if not step.parents and step.operation not in ("site", "input")]
    plate_indices = {id(step.tensor) for step in run.indices}
    constants = [each for each in (*constants, *(step.tensor for step in params)) if id(each) not in plate_indices]
    if not suspects and all({*sizes, frame_length}.isdisjoint(each.shape) for each in constants):
        return rows
    held = reruns.moderate(others) | reruns.moderate(suspects, constant=True)
    settings = [_identical_rows(rows, reruns, units, greatest).holding(held) for greatest in (False, True)]

    def scores(changed: Mapping[str, Tensor]) -> list[Tensor] | None:
        """Those of the rows, provided that they are identical."""
        found = [reruns.scores(setting.holding(changed)) or {} for setting in settings]
        pairs = [(site, each.get(site.name)) for each in found for site in units]
        alike = [score for site, score in pairs if score is not None and _is_alike(score, site, rows)]
        return alike if len(alike) == len(pairs) else None

    if (before := scores({})) is None:
        return rows
    shared: dict[str, Tensor] = {}
    for name, value in reruns.moderate(suspects).items():
        after = scores(shared | {name: value})
        if after and any(differs(*pair).any() for pair in zip(before, after, strict=True)):
            before, shared[name] = after, value
    return replace(rows, shared=frozenset(shared), shared_constants=not any(map(_is_switched_off, run.steps)))


def _is_switched_off(step: TapedTensor) -> bool:
    """Whether a module's weights, which no rerun changes, are still zero and may hide a per-row constant here."""
    has_bias = step.operation in ("linear", "layer_norm") and len(step.parents) == 3
    weights = () if step.operation in ("add", "alias") else step.parents[: -1 if has_bias else None]
    return any(isinstance(each.tensor, torch.nn.Parameter) and not each.tensor.any() for each in weights)


def _identical_rows(rows: RowLayout, reruns: Reruns, units: Collection[Site], greatest: bool) -> Setting:
    """Every row is the first or, since a zero hides whatever it multiplies, has the greatest of each value."""

    def repeated(value: Tensor, dims: Collection[int]) -> Tensor:
        one = value
        for dim in dims:
            one = one.amax(dim, keepdim=True) if greatest else one.narrow(dim, 0, 1)
        return one.expand(value.shape).contiguous()

    held = [site for site in units if site.name in reruns.first.sites]
    return Setting(
        {name: repeated(value, [0]) for name, value in reruns.first.inputs.items()},
        {site.name: repeated(reruns.value(site), rows.row_dims(site)) for site in held},
    )


def _is_alike(score: Tensor, site: Site, rows: RowLayout) -> bool:
    dims = rows.row_dims(site) if site.kind == "sample" else []
    first = score
    for dim in dims if dims and max(dims) < score.dim() else range(score.dim()):
        first = first.narrow(dim, 0, min(1, first.shape[dim]))
    return bool(score.isfinite().all()) and not differs(score, first).any()
