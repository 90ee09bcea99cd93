"""Several results side by side: a list of queries, assumptions added one by one, or a sweep of one number."""

from __future__ import annotations

import html
import math
import os
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from pyrobound.report.bounds import Bounds, Refuted
from pyrobound.report.plots import draw_band, draw_contour, draw_intervals, legend
from pyrobound.report.saving import label, save
from pyrobound.report.summary import plain_html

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

    def to_frame(self, confidence: float | None = None) -> pd.DataFrame:
        """A row for each entry. A refuted one has no ends, and `stopped` names what the data contradict."""
        blank = {"lower": math.nan, "upper": math.nan, "status": "refuted", "proven": False, "identified": False}
        rows = [
            each.to_frame(confidence).iloc[0].to_dict()
            if isinstance(each, Bounds)
            else {**blank, "stopped": each.constraint}
            for each in self.values()
        ]
        return pd.DataFrame(rows, index=self.labels)

    def plot(self, ax: Axes | None = None, confidence: float | None = None) -> Axes:
        """A band over doses or a swept number, and otherwise an interval for each row.

        With a level, each row's own confidence interval is drawn too.
        """
        draw = draw_band if pd.api.types.is_any_real_numeric_dtype(self.labels) else draw_intervals
        return draw(self.to_frame(confidence), self.subject, confidence, ax)

    def save(self, path: str | os.PathLike[str], witnesses: bool = False) -> None:
        """Write a file for `pyrobound.load`. It holds no row of the data, unless `witnesses` are asked for."""
        entries = ((at, "") if isinstance(at, Bounds) else (at.nearest, at.constraint) for at in self.values())
        keys, labels = ([label(each) for each in names] for names in (self.entries, self.labels))
        table = {"keys": keys, "labels": labels, "name": self.labels.name, "subject": self.subject}
        save(path, entries, witnesses, table | {"sweep": None} | self._saved)

    @property
    def _saved(self) -> dict[str, Any]:
        """What a file holds beyond the rows."""
        return {}

    @property
    def _verdicts(self) -> list[str]:
        return []

    def _repr_html_(self) -> str:
        subject, *verdicts = (f"<p>{html.escape(text)}</p>" * bool(text) for text in (self.subject, *self._verdicts))
        rows = self.to_frame()[["lower", "upper", "status", "proven"]].to_html()
        return plain_html("".join([subject, rows, *verdicts]))

    def __repr__(self) -> str:
        rows = self.to_frame()[["lower", "upper", "status"]].to_string()
        return "\n".join(filter(None, [self.subject, rows, *self._verdicts]))


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Sweep(BoundsTable):
    """`tipping_point` is where the bounds start to hold `threshold`, or NaN if that happens nowhere in the sweep.

    `confidence_tipping_point` is the same for their confidence interval, and is the number to publish. Under `Linear`,
    `robustness` also gives `classical_tipping_point`, for a two-sided t test with independent and equally noisy errors.
    """

    threshold: float
    tipping_point: float
    verdict: str
    confidence_tipping_point: float = math.nan
    confidence_verdict: str = ""
    classical_tipping_point: float = math.nan

    @property
    def _saved(self) -> dict[str, Any]:
        return {"sweep": {each.name: getattr(self, each.name) for each in fields(self) if each.kw_only}}

    @property
    def _verdicts(self) -> list[str]:
        return [self.verdict, self.confidence_verdict]

    def plot(self, ax: Axes | None = None, confidence: float | None = None) -> Axes:
        ax = super().plot(ax, confidence)
        ax.axhline(self.threshold, color="black", linewidth=0.8)
        if not math.isnan(at := self.tipping_point):
            ax.axvline(at, color="black", linestyle=":", label=f"tips at {at:.3g}")
        if not math.isnan(at := self.confidence_tipping_point):
            ax.axvline(at, color="C3", linestyle="--", label=f"with sampling error, at {at:.3g}")
        legend(ax)
        return ax


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Contour(BoundsTable):
    """The bounds on a grid of two numbers, whose pairs are the keys."""

    threshold: float

    @property
    def _saved(self) -> dict[str, Any]:
        return {"contour": {"threshold": self.threshold, "names": tuple(self.labels.names)}}

    def plot(
        self, ax: Axes | None = None, confidence: float | None = None, marks: Mapping[str, Any] | None = None
    ) -> Axes:
        """Contours of the end that faces `threshold`, and the line at which it gets there.

        With a level, the confidence interval's line is drawn too. `marks` names some points: pairs of numbers, or
        assumptions with fields named as the two numbers are, such as those from `Calibration.like`.
        """

        def place(name: str, mark: Any) -> tuple[float, float]:
            if all(hasattr(mark, each) for each in self.labels.names):
                mark = [getattr(mark, each) for each in self.labels.names]
            if np.shape(mark) != (2,):
                raise TypeError(f"marks= holds {mark!r} for {name!r}. Give a pair, for {list(self.labels.names)}.")
            return float(mark[0]), float(mark[1])

        places = {name: place(name, mark) for name, mark in (marks or {}).items()}
        return draw_contour(self.to_frame(confidence), self.subject, self.threshold, confidence, places, ax)
