"""A programme's polynomials at fixed distributions, for many redrawn tables at once, with their slopes in the data."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping, Sequence

import numpy as np
import opt_einsum
import torch
from torch import Tensor

from pyrobound.exact.polynomial import Fit, Points, Polynomials, System
from pyrobound.exact.tables import Array, Counted, Picked

Labelled = tuple[Tensor, Sequence[Hashable]]

DRAW = object()  # the axis that every tensor here begins with


class Replay:
    """`table` gives the shares of an array that was counted from the data, one draw to a row."""

    def __init__(self, system: System, points: Points, table: Callable[[Array], Tensor], draws: int) -> None:
        self._system, self._points, self._table, self._draws = system, points, table, draws
        self._made: dict[Array, Tensor] = {}

    def query(self) -> Tensor:
        return self._polynomials(self._system.query)[:, 0]

    def gaps(self, fit: Fit) -> Tensor:
        """How far each row is above its target, but for what no data change."""
        targets, spares = [], 0
        for constraint_set in fit.constraint_sets:
            target = torch.zeros(self._draws, len(constraint_set.target), dtype=torch.float64)
            if constraint_set.distribution is not None:
                target = self._array(constraint_set.distribution).reshape(self._draws, -1)[
                    :, torch.tensor(constraint_set.row >= 0)
                ]
            if constraint_set.records is not None:
                shares, place = constraint_set.records
                recorded = self._points[fit.ledger].entries[spares + place]
                target[:, len(constraint_set.row) :][:, : shares.values.size] = recorded * self._array(shares)
            targets.append(target)
            spares += 0 if constraint_set.spare is None else constraint_set.spare.shape[1]
        return self._polynomials(fit.polynomials) - torch.cat(targets, dim=1)

    def _polynomials(self, polynomials: Polynomials) -> Tensor:
        total = torch.zeros(self._draws, polynomials.rows, dtype=torch.float64)
        for part in polynomials.parts:
            sketch, kept = part.sketch, part.rows >= 0
            if not any(array.recipe for array in sketch.arrays):
                continue
            operands = [self._operand(array) for array in sketch.arrays]
            for name, view in sketch.views.items():
                block = self._system.blocks[name]
                shape = [block.shape.sizes[variable] for variable in view.axes.values()]
                distribution = self._points[name].entries[block.offsets[view] :][: math.prod(shape)]
                operands.append((torch.as_tensor(distribution).reshape(shape), list(view.axes)))
            values = self._summed(operands, sketch.output, sketch.sizes).reshape(self._draws, -1)
            total = total.index_add(1, torch.tensor(part.rows[kept]), values[:, torch.tensor(kept)])
        return total

    def _operand(self, array: Array) -> Labelled:
        if array.recipe is None:
            return torch.tensor(np.nan_to_num(array.values), dtype=torch.float64), array.axes
        return self._array(array), (DRAW, *array.axes)

    def _array(self, array: Array) -> Tensor:
        if array not in self._made:
            self._made[array] = self._make(array)
        return self._made[array]

    def _make(self, array: Array) -> Tensor:
        """An entry that the data leave unknown is zero here, as it is in the programme."""
        recipe = array.recipe
        assert recipe is not None
        if isinstance(recipe, Counted):
            return self._table(array).reshape(self._draws, *array.values.shape)
        if isinstance(recipe, Picked):
            return self._array(recipe.source)[(slice(None), *recipe.index)]
        sizes = dict(zip(array.axes, array.values.shape, strict=True))
        values = self._summed([self._operand(each) for each in recipe.operands], array.axes, sizes)
        if recipe.normalised is None:
            return values
        total = values.sum(1 + array.axes.index(recipe.normalised), keepdim=True)
        return values / torch.where(total > 0, total, 1)

    def _summed(self, operands: list[Labelled], output: Sequence[Hashable], sizes: Mapping[Hashable, int]) -> Tensor:
        present, sizes = {axis for _, axes in operands for axis in axes}, {**sizes, DRAW: self._draws}
        operands += [(torch.ones(sizes[at], dtype=torch.float64), [at]) for at in (DRAW, *output) if at not in present]
        number = {axis: place for place, axis in enumerate(dict.fromkeys(at for _, axes in operands for at in axes))}
        parts = [part for values, axes in operands for part in (values, [number[axis] for axis in axes])]
        return opt_einsum.contract(*parts, [number[axis] for axis in (DRAW, *output)], optimize="greedy")
