"""Difference in differences."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from pyrobound.assumptions.restrictions import About, Restrictions, Scope, require_within


@dataclass(frozen=True)
class ParallelTrends(About):
    """Untreated, the gap between the groups would have stayed as it was in the last of the periods `before`.

    It may move by `relative` times its largest step between those periods, or by `slack` in the variable's units
    (Rambachan and Roth, 2023). Gaps are adjusted for the variable's other observed parents.

    >>> print(ParallelTrends("sales", "treated", before=["spring", "summer"], relative=2))
    untreated, the gap in sales by treated would have moved from summer by at most 2 times its largest earlier step
    """

    treatment: str
    before: str | Sequence[str]
    relative: float = 0.0
    slack: float = field(default=0.0, kw_only=True)

    def __post_init__(self) -> None:
        listed = isinstance(self.before, Iterable) and not isinstance(self.before, str)
        object.__setattr__(self, "before", tuple(self.before) if listed else (self.before,))
        names = (self.variable, self.treatment, *self.before)
        if not self.before or not all(isinstance(each, str) for each in names) or len(set(names)) < len(names):
            raise ValueError(f"{self!r} needs before= to name a column of its own for each earlier period, in order.")
        require_within(self, self.relative, 0, 1e12, "a finite relative= of zero or more")
        require_within(self, self.slack, 0, math.nextafter(math.inf, 0), "a finite slack= of zero or more")
        if self.relative and self.slack:
            raise ValueError(f"{self!r} has two limits. Give relative= or slack=.")
        if self.relative and len(self.before) < 2:
            raise ValueError(f"{self!r} has no earlier step to be relative to. Give two periods in before=, or slack=.")

    def bears_on(self, query: Scope) -> bool:
        return self.variable in query.moved

    def renamed(self, column_of: Callable[[str], str]) -> Self:
        before = tuple(map(column_of, self.before))
        return replace(super().renamed(column_of), treatment=column_of(self.treatment), before=before)

    def restrict(self, restrictions: Restrictions) -> Restrictions:
        return replace(restrictions, trends=(*restrictions.trends, self))

    def __str__(self) -> str:
        gap, last = f"untreated, the gap in {self.variable} by {self.treatment} would have", self.before[-1]
        limit = f"{self.relative:.6g} times its largest earlier step" if self.relative else f"{self.slack:.6g}"
        return (
            f"{gap} moved from {last} by at most {limit}"
            if self.relative or self.slack
            else f"{gap} stayed as in {last}"
        )
