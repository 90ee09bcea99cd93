"""The record that every engine returns."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

End = Literal["lower", "upper"]
Status = Literal["sharp", "certified", "estimated", "searched", "unconverged", "unchecked"]
ENDS: tuple[End, End] = ("lower", "upper")


class Interval(NamedTuple):
    """A closed interval."""

    lower: float
    upper: float

    def hull(self, *others: Interval) -> Interval:
        """The least interval that holds this one and the others, even if their ends have crossed."""
        ends = [float(end) for interval in (self, *others) for end in interval]
        return Interval(min(ends), max(ends))

    def __str__(self) -> str:
        return f"[{self.lower:.4g}, {self.upper:.4g}]"


@dataclass(frozen=True)
class Progress:
    """Where a search stands after one step."""

    stage: str
    interval: Interval  # the current bounds; they are not an answer until `result()` has checked them
    done: bool = False


@dataclass(frozen=True)
class Solution:
    """An engine's answer. `witness` builds the Pyro model for one end when it is asked for."""

    answer: Interval
    inner: Interval
    outer: Interval
    status: Status
    stopped: str
    witness: Callable[[End], Any]
    identified: bool
    misfit: float = math.nan  # the worse witness's distance from the data, in standard deviations of a critic
    relied_on: tuple[str, ...] = ()  # defaults that the engine added to the user's assumptions
    ranges_used: tuple[str, ...] = ()  # variables whose range an end rests on
    notes: tuple[str, ...] = ()
    refuted: str = ""  # the constraint that the data contradict; the answer is then for the nearest data that fit
