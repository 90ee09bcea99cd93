"""Which elements of which sites observe a column, row by row.

`obs=` may reshape, subset, stack or transform a column, or take one row of it in a loop. So the column is fed as its
least and greatest values, in the pattern of each bit of the row's number, and each element spells out its row.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Observation:
    """The flat `elements` of one site hold the column's `rows`. `keeps_ends` is false where they are transformed."""

    site: str
    elements: Tensor
    rows: Tensor
    keeps_ends: bool


def locate(
    observe: Callable[[Tensor], Mapping[str, Tensor]], column: str, rows: int, low: float, high: float
) -> list[Observation]:
    """`observe` runs the model on the given values of the column, and returns the `obs=` of each site."""

    def spelled(bits: Tensor) -> Mapping[str, Tensor]:
        values = torch.tensor([low, high], dtype=torch.float64)[bits]
        return {name: value.double().flatten() for name, value in observe(values).items()}

    numbers = torch.arange(rows)
    zeros, ones = spelled(torch.zeros_like(numbers)), spelled(torch.ones_like(numbers))
    patterns = [spelled(numbers >> bit & 1) for bit in range((rows - 1).bit_length())]
    found = []
    for name, zero in zeros.items():
        one = ones.get(name)
        # A site whose size changes with the column only selects its rows by it.
        if one is None or one.shape != zero.shape:
            continue
        elements = ((zero != one) & ~(zero.isnan() & one.isnan())).nonzero()[:, 0]
        if not len(elements):
            continue
        zero, one, places = zero[elements], one[elements], torch.zeros_like(elements)
        for bit, pattern in enumerate(patterns):
            value = pattern[name][elements]
            is_one = (value - one).abs() < (value - zero).abs().nan_to_num(posinf=torch.inf)
            is_one |= value == one
            if not torch.allclose(value, torch.where(is_one, one, zero)):
                raise ValueError(
                    f"The site {name!r} observes a function of {column!r} that is undefined, or that mixes rows, so "
                    f"audit cannot undo it. Add that value to the data as a column, and ask about that column."
                )
            places += is_one.long() << bit
        keeps_ends = all(torch.allclose(seen, seen.new_tensor(end), atol=0) for seen, end in ((zero, low), (one, high)))
        found.append(Observation(name, elements, places, keeps_ends))
    return found
