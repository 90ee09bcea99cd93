"""Tables of bounds as pictures. An infinite end runs to the edge of the axes."""

from __future__ import annotations

import textwrap
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# The characters in a line of a row's label.
LABEL_WIDTH = 44


def _axes(ax: Axes | None, height: float) -> Axes:
    if ax is None:
        # Imported here because it takes longer than most bounds do.
        from matplotlib import pyplot

        ax = pyplot.subplots(figsize=(7, height), layout="constrained")[1]
    return ax


def _ends(frame: pd.DataFrame) -> tuple[pd.DataFrame, tuple[float, float]]:
    """The ends, with infinite ones moved to the limits of the axis; and those limits."""
    ends = frame[["lower", "upper"]].astype(float)
    finite = ends.to_numpy()[np.isfinite(ends)]
    low, high = (finite.min(), finite.max()) if len(finite) else (-1.0, 1.0)
    margin = 0.1 * (high - low or abs(high) or 1)
    return ends.clip(low - margin, high + margin), (low - margin, high + margin)


def draw_intervals(frame: pd.DataFrame, subject: str, ax: Axes | None) -> Axes:
    ax, (ends, limits), places = _axes(ax, 1.2 + 0.45 * len(frame)), _ends(frame), np.arange(len(frame))
    ax.hlines(places, ends.lower, ends.upper, linewidth=3)
    for end in ends:
        ax.plot(frame[end].where(np.isfinite(frame[end])), places, "|", color="C0", markersize=12, markeredgewidth=2)
    for place in places[frame.status == "refuted"]:
        ax.text(sum(limits) / 2, place, "refuted by the data", ha="center", va="center", color="C3")
    if limits[0] < 0 < limits[1]:
        ax.axvline(0, color="black", linewidth=0.8)
    ax.set_yticks(places, [textwrap.fill(str(label), LABEL_WIDTH) for label in frame.index], parse_math=False)
    ax.set(xlim=limits, ylim=(len(frame) - 0.5, -0.5))
    ax.set_xlabel(subject, parse_math=False)
    return ax


def draw_band(frame: pd.DataFrame, subject: str, ax: Axes | None) -> Axes:
    frame = frame.sort_index()
    ax, (ends, limits) = _axes(ax, 4), _ends(frame)
    ax.fill_between(frame.index, ends.lower, ends.upper, alpha=0.25, linewidth=0, label="bounds")
    for end in ends:
        ax.plot(frame.index, frame[end].where(np.isfinite(frame[end])), ".-", color="C0")
    if len(refuted := frame.index[frame.status == "refuted"]):
        ax.plot(refuted, np.full(len(refuted), sum(limits) / 2), "x", color="C3", label="refuted by the data")
        ax.legend(frameon=False)
    ax.set_ylim(limits)
    ax.set_xlabel(str(frame.index.name or ""), parse_math=False)
    ax.set_ylabel(subject, parse_math=False)
    return ax
