"""What Stata's value labels say against reading their codes as numbers."""

from __future__ import annotations

import re
from collections.abc import Collection

from pyrobound.cli.stored import ValueLabels
from pyrobound.data.columns import NO_ANSWER

# In any language, surveys code such answers below zero, or as 9, 77, 98, 999 and the like.
RESERVED_CODE = re.compile(r"-\d+|9*[6-9]|9+\d|7+|8+")
# Enough to recognise the set in a note.
MOST_SHOWN = 8


def likely_gaps(labels: ValueLabels, values: Collection[float]) -> ValueLabels:
    """The labelled codes among these values that seem to stand for no answer, by their words or by their place."""
    present = {code: label for code, label in labels.items() if code in values}
    reserved = {code for code in present if RESERVED_CODE.fullmatch(str(code))}
    scale = [value for value in values if value not in reserved]

    def set_apart(code: int) -> bool:
        """Whether whole numbers that the column never uses lie between this code and the rest."""
        low, high = sorted((code, int(min(max(code, min(scale)), max(scale)))))
        return any(step not in values and step not in labels for step in range(low + 1, high))

    return {
        code: label
        for code, label in present.items()
        if NO_ANSWER.search(label)
        or label.casefold() == "declined"
        or (code in reserved and len(scale) > 1 and set_apart(code))
    }


def shown(labels: ValueLabels) -> str:
    """The lowest and the highest codes, which is where gaps are put."""
    pairs = [f"{code} = {label!r}" for code, label in sorted(labels.items())]
    if len(pairs) > MOST_SHOWN:
        pairs[MOST_SHOWN // 2 : -MOST_SHOWN // 2] = ["..."]
    return ", ".join(pairs)
