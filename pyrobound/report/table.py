"""Several results side by side: a list of queries, assumptions added one by one, or a sweep of one number."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import pandas as pd

from pyrobound.report.bounds import Bounds, Refuted
from pyrobound.report.plots import draw_band, draw_intervals

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclass(frozen=True, eq=False, repr=False)
class BoundsTable(Mapping[Hashable, Bounds | Refuted]):
    """Each entry is a `Bounds`, or the `Refuted` error that the data gave instead. A list's keys are its places."""

    entries: Mapping[Hashable, Bounds | Refuted]
    labels: pd.Index  # what the rows are called; numbers are plotted as a band
    subject: str = ""  # the query, if all the rows share one

    def __getitem__(self, key: Hashable) -> Bounds | Refuted:
        return self.entries[key]

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)

    def to_frame(self) -> pd.DataFrame:
        """A row for each entry. A refuted one has no ends, and `stopped` names what the data contradict."""
        blank = {"lower": math.nan, "upper": math.nan, "status": "refuted", "proven": False, "identified": False}
        rows = [
            each.to_frame().iloc[0].to_dict() if isinstance(each, Bounds) else {**blank, "stopped": each.constraint}
            for each in self.values()
        ]
        return pd.DataFrame(rows, index=self.labels)

    def plot(self, ax: Axes | None = None) -> Axes:
        """A band over doses or a swept number, and otherwise an interval for each row."""
        draw = draw_band if pd.api.types.is_any_real_numeric_dtype(self.labels) else draw_intervals
        return draw(self.to_frame(), self.subject, ax)

    def __repr__(self) -> str:
        return "\n".join(filter(None, [self.subject, self.to_frame()[["lower", "upper", "status"]].to_string()]))


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Sweep(BoundsTable):
    """`tipping_point` is where the bounds start to hold `threshold`, or NaN if that happens nowhere in the sweep."""

    threshold: float
    tipping_point: float
    verdict: str

    def plot(self, ax: Axes | None = None) -> Axes:
        ax = super().plot(ax)
        ax.axhline(self.threshold, color="black", linewidth=0.8)
        if not math.isnan(self.tipping_point):
            ax.axvline(self.tipping_point, color="black", linestyle=":", label=f"tips at {self.tipping_point:.3g}")
        ax.legend(frameon=False)
        return ax

    def __repr__(self) -> str:
        return f"{super().__repr__()}\n{self.verdict}"
