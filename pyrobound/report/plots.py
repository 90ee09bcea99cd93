"""Results as pictures. An infinite end runs to the edge of the axes, and users' names are never read as formulas."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from pyrobound.data import Column, Floats
from pyrobound.solution import ENDS, Interval, Progress

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# The characters in a line of a row's label, and of an axis's.
LABEL_WIDTH, TITLE_WIDTH = 40, 56
# An outer interval is left off the axis if it would squeeze the answer into less than this share of it.
LEAST_SHARE = 0.15


def confidence_label(level: float) -> str:
    return f"{100 * level:g}% confidence"


def _axes(ax: Axes | None, height: float) -> Axes:
    if ax is None:
        # Imported here because it takes longer than most bounds do.
        from matplotlib import pyplot

        ax = pyplot.subplots(figsize=(7, height), layout="constrained")[1]
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def _name(ax: Axes, across: str, up: str = "") -> None:
    ax.set_xlabel(textwrap.fill(across, TITLE_WIDTH), parse_math=False)
    ax.set_ylabel(textwrap.fill(up, LABEL_WIDTH), parse_math=False)


def legend(ax: Axes, title: str = "") -> None:
    """Above the axes, where it hides nothing."""
    box = ax.legend(frameon=False, loc="lower left", bbox_to_anchor=(0, 1), ncols=2, alignment="left")
    box.set_title(textwrap.fill(title, TITLE_WIDTH))
    for text in (box.get_title(), *box.get_texts()):
        text.set_parse_math(False)


def _limits(values: Any) -> tuple[float, float]:
    """Those of an axis that shows the finite ones."""
    finite = np.array(values, float)[np.isfinite(np.array(values, float))]
    low, high = (finite.min(), finite.max()) if len(finite) else (-1.0, 1.0)
    margin = 0.1 * (high - low or abs(high) or 1)
    return low - margin, high + margin


def _bar(ax: Axes, place: float, ends: Sequence[float], limits: tuple[float, float], **look: Any) -> None:
    """An end that is off the axis is an arrowhead."""
    shown = np.clip(ends, *limits)
    ax.hlines(place, *shown, **look)
    for end, at, arrow in zip(ends, shown, "<>", strict=True):
        mark = {"marker": "|", "markersize": 11, "markeredgewidth": 1.8} if end == at else {"marker": arrow}
        ax.plot(at, place, color=look["color"], clip_on=False, **mark)


def _rows(ax: Axes, labels: Iterable[object], limits: tuple[float, float], subject: str) -> Axes:
    texts = [textwrap.fill(str(label), LABEL_WIDTH) for label in labels]
    if limits[0] < 0 < limits[1]:
        ax.axvline(0, color="black", linewidth=0.8, zorder=0)
    ax.set_yticks(range(len(texts)), texts, parse_math=False)
    ax.set(xlim=limits, ylim=(len(texts) - 0.5, -0.5))
    _name(ax, subject)
    return ax


def draw_answer(
    own: Mapping[str, Interval], outer: Interval | None, beside: Mapping[str, Any], subject: str, ax: Axes | None
) -> Axes:
    """`beside` holds numbers, pairs, and records with `lower` and `upper`. Those that do not apply are NaN."""

    def figures(name: str, each: Any) -> tuple[float, float, float]:
        if isinstance(each, Real):
            return np.nan, float(each), np.nan
        if hasattr(each, "lower") and not isinstance(each, str):
            return each.lower, getattr(each, "estimate", np.nan), each.upper
        if np.shape(each) != (2,):
            raise TypeError(f"beside= holds {each!r} for {name!r}. Give a number, an interval, or a result.")
        return each[0], np.nan, each[1]

    others = {name: figures(name, each) for name, each in beside.items()}
    values = np.concatenate([*own.values(), *others.values()])
    limits = _limits(values)
    if outer and np.ptp(limits) > LEAST_SHARE * np.ptp(wider := _limits([*values, *outer])):
        limits = wider
    rows = {**own, **({"outer": outer} if outer else {})}
    ax = _axes(ax, 1.1 + 0.42 * (len(rows) + len(others)))
    for place, (name, ends) in enumerate(rows.items()):
        _bar(
            ax, place, ends, limits, color="0.6" if name == "outer" else "C0", linewidth=5 if name == "bounds" else 1.5
        )
    for place, (low, middle, high) in enumerate(others.values(), len(rows)):
        ax.plot(middle, place, "o", color="C1")
        if not np.isnan(low):
            _bar(ax, place, (low, high), limits, color="C1", linewidth=1.5)
        elif np.isnan(middle):
            ax.text(sum(limits) / 2, place, "does not apply", ha="center", va="center", color="0.5")
    ax.axvspan(*np.clip(own["bounds"], *limits), color="C0", alpha=0.1, linewidth=0)
    return _rows(ax, [*rows, *others], limits, subject)


def _spans(frame: pd.DataFrame) -> tuple[Floats, Floats | None]:
    """The ends in each row, and those of the confidence intervals if there are any."""
    wide = [f"confidence_{end}" for end in ENDS]
    return frame[list(ENDS)].to_numpy(float), frame[wide].to_numpy(float) if wide[0] in frame else None


def draw_intervals(frame: pd.DataFrame, subject: str, level: float | None, ax: Axes | None) -> Axes:
    ax, (ends, wide) = _axes(ax, 1.2 + 0.45 * len(frame)), _spans(frame)
    limits = _limits(ends if wide is None else [ends, wide])
    for place, status in enumerate(frame.status):
        if status == "refuted":
            ax.text(sum(limits) / 2, place, "refuted by the data", ha="center", va="center", color="C3")
            continue
        _bar(ax, place, ends[place], limits, color="C0", linewidth=5)
        if wide is not None:
            ax.hlines(place, *wide[place].clip(*limits), color="C0", linewidth=1.2)
    thin = f"thin lines: {confidence_label(level)}" if level else ""
    return _rows(ax, frame.index, limits, "; ".join(filter(None, [subject, thin])))


def draw_band(frame: pd.DataFrame, subject: str, level: float | None, ax: Axes | None) -> Axes:
    frame = frame.sort_index()
    ax, (ends, wide) = _axes(ax, 4), _spans(frame)
    limits = _limits(ends if wide is None else [ends, wide])
    look: dict[str, Any] = {"color": "C0", "linewidth": 0}
    ax.fill_between(frame.index, *ends.clip(*limits).T, alpha=0.3, label="bounds", **look)
    ax.plot(frame.index, np.where(np.isfinite(ends), ends, np.nan), ".-", color="C0")
    if wide is not None and level:
        ax.fill_between(frame.index, *wide.clip(*limits).T, alpha=0.12, label=confidence_label(level), **look)
    if len(refuted := frame.index[frame.status == "refuted"]):
        ax.plot(refuted, np.full(len(refuted), sum(limits) / 2), "x", color="C3", label="refuted by the data")
    legend(ax)
    ax.set_ylim(limits)
    _name(ax, str(frame.index.name or ""), subject)
    return ax


def draw_contour(
    frame: pd.DataFrame,
    subject: str,
    threshold: float,
    level: float | None,
    marks: Mapping[str, tuple[float, float]],
    ax: Axes | None,
) -> Axes:
    """The frame's index has two levels. The end that is drawn is the one that gets furthest from the threshold."""
    from matplotlib.ticker import MaxNLocator

    ax, end = _axes(ax, 5.5), "upper" if threshold - frame.upper.min() > frame.lower.max() - threshold else "lower"

    def grid(column: str) -> tuple[Floats, Floats, Floats]:
        table = frame[column].astype(float).unstack(0)
        return table.columns.to_numpy(float), table.index.to_numpy(float), table.to_numpy()

    def crossing(column: str, label: str, style: str) -> None:
        *places, heights = grid(column)
        heights = heights.clip(*_limits([*heights.flat, threshold]))
        if (heights < threshold).any() and (heights > threshold).any():
            ax.contour(*places, heights, [threshold], colors="C3", linewidths=2, linestyles=style)
            ax.plot([], [], color="C3", linewidth=2, linestyle=style, label=f"{label} reaches {threshold:g}")

    across, up, heights = grid(end)
    if len(finite := np.unique(heights[np.isfinite(heights)])) > 1:
        levels = [
            at
            for at in MaxNLocator(8).tick_values(finite[0], finite[-1])
            if not np.isclose(at, threshold, atol=1e-9 * np.ptp(finite))
        ]
        lines = ax.contour(across, up, heights, levels, colors="0.55", linewidths=0.8, linestyles="solid")
        ax.clabel(lines, fontsize=8, fmt="%.3g")
    ax.plot([], [], color="0.55", linewidth=0.8, label=f"{end} end")
    crossing(end, f"{end} end", "solid")
    if level:
        crossing(f"confidence_{end}", f"{confidence_label(level)} limit", "dashed")
    for name, rows, mark in (
        ("refuted by the data", frame.status == "refuted", "x"),
        ("no limit", np.isinf(frame[end]), "."),
    ):
        if rows.any():
            ax.plot(*np.transpose(frame.index[rows].tolist()), mark, color="C3", label=name, clip_on=False)
    for name, place in marks.items():
        ax.plot(*place, "D", color="C0", clip_on=False)
        ax.annotate(str(name), place, (6, 4), textcoords="offset points", parse_math=False)
    legend(ax, subject)
    _name(ax, *map(str, frame.index.names))
    return ax


def draw_distributions(
    column: Column, values: Floats, weight: Floats, others: Mapping[str, Floats], ax: Axes | None
) -> Axes:
    """Shares side by side for a discrete column, and distribution functions for another."""
    ax, seen = _axes(ax, 4), ~np.isnan(values)
    distributions = {"data": (values[seen], weight[seen])} | {
        name: (at, np.ones(len(at))) for name, at in others.items()
    }
    for place, (name, (drawn, amounts)) in enumerate(distributions.items()):
        look: dict[str, Any] = {"label": name, "color": f"C{place - 1}" if place else "0.75"}
        if column.discrete:
            shares = np.bincount(column.index(drawn), amounts, len(column.levels)) / amounts.sum()
            width = 0.8 / len(distributions)
            ax.bar(np.arange(len(shares)) - 0.4 + width * (place + 0.5), shares, width, **look)
        else:
            ax.ecdf(drawn, amounts, linewidth=1.5 if place else 6, linestyle="--" if place > 1 else "-", **look)
    if column.discrete:
        labels = [str(level) if column.labelled else f"{level:g}" for level in column.levels]
        ax.set_xticks(range(len(labels)), labels, parse_math=False)
    legend(ax)
    _name(ax, column.name, "share of units" if column.discrete else "share of units at or below")
    return ax


def draw_progress(steps: Sequence[Progress], subject: str, ax: Axes | None) -> Axes:
    ax, places = _axes(ax, 4), np.arange(1, len(steps) + 1)
    held, attained = np.array([[step.interval, step.attained or (np.nan, np.nan)] for step in steps]).swapaxes(0, 1)
    limits = _limits([held, attained])
    low, high = held.clip(*limits).T
    ax.fill_between(places, low, high, step="mid", alpha=0.15, linewidth=0, label="not yet ruled out")
    ax.plot(places, attained, ".-", color="C0", drawstyle="steps-mid", label=["attained", "_upper"])
    ax.set_ylim(limits)
    ax.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    legend(ax)
    _name(ax, "step", subject)
    return ax


def draw_draws(draws: Floats, bounds: Interval, wide: Interval, level: float, subject: str, ax: Axes | None) -> Axes:
    ax, limits = _axes(ax, 3.2), _limits([*np.quantile(draws, [0.001, 0.999]), *bounds, *wide])
    ax.axvspan(*np.clip(wide, *limits), color="C0", alpha=0.12, linewidth=0, label=confidence_label(level))
    ax.axvspan(*np.clip(bounds, *limits), color="C0", alpha=0.2, linewidth=0, label="bounds")
    ax.hist(draws, bins=25, density=True, color="C1", label="the model's posterior")
    ax.set(xlim=limits, yticks=[])
    ax.spines["left"].set_visible(False)
    legend(ax)
    _name(ax, subject)
    return ax
