"""Tables in LaTeX, Markdown and HTML. Every cell is text, and is escaped so that it stays text."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from numbers import Integral
from typing import Any, Literal

import numpy as np
import pandas as pd

Markup = Literal["latex", "markdown"]

PAIRS = (["lower", "upper"], ["confidence_lower", "confidence_upper"])
# The narrowest confidence interval's width is shown to this many significant digits.
SIGNIFICANT = 3
# A width below this share of a row's numbers is no guide to their digits, and a row below its square of the table's
# largest is a zero that was rounded.
NEGLIGIBLE = 1e-4
# An end within this share of the last digit is on it. Solvers err by less.
ON_DIGIT = 1e-4
# Row labels with more characters than this are wrapped, since LaTeX would let them run off the page.
LONGEST_LABEL = 36
WRAPPED = r"p{0.42\linewidth}"


def interval_label(level: float, simultaneous: bool = False, noun: str = "confidence interval") -> str:
    return f"{100 * level:g}% {'simultaneous ' * simultaneous}{noun}"


def as_text(label: Any) -> str:
    """A label for a reader, without a number's trailing zeros or a tuple's quotes."""
    if isinstance(label, tuple):
        return ", ".join(map(as_text, label))
    if isinstance(label, float | np.floating):
        return f"{label:.10g}" if abs(float(label)) >= 1e3 else f"{label:g}"
    return str(label)


def format_bounds(
    frame: pd.DataFrame,
    markup: Markup,
    *,
    confidence: float | None = 0.95,
    simultaneous: bool = False,
    digits: int | None = None,
    caption: str = "",
    label: str | None = None,
) -> str:
    """A table of any frame with `lower` and `upper`, and perhaps `confidence_lower` and `confidence_upper`.

    The index names the rows, and `confidence` and `simultaneous` only name the interval. Bounds are rounded outward, to
    `digits` decimals. A row whose `status` is "refuted" says so. Other columns are left out.

    >>> ends = {"lower": 0.1234, "upper": 2.0, "confidence_lower": -0.501, "confidence_upper": math.inf}
    >>> print(format_bounds(pd.DataFrame(ends, pd.Index(["women"], name="sex")), "markdown", digits=2))
    | sex   |       Bounds |     95% CI |
    |:------|-------------:|-----------:|
    | women | [0.12, 2.00] | [-0.51, ∞) |
    """
    if missing := [name for name in PAIRS[0] if name not in frame]:
        raise ValueError(f"The frame has no column {missing[0]!r}. Give one with {PAIRS[0]}, as to_frame() does.")
    if digits is not None and not (isinstance(digits, Integral) and 0 <= digits <= 15):
        raise ValueError(f"digits={digits!r} is not a whole number from 0 to 15. For 1.23, give 2.")
    spans = {"Bounds": frame[PAIRS[0]].to_numpy(float)}
    if confidence is not None and {*PAIRS[1]} <= {*frame}:
        spans[interval_label(confidence, simultaneous, "CI")] = frame[PAIRS[1]].to_numpy(float)
    decimals = _decimals(np.hstack(list(spans.values()))) if digits is None else digits
    cells = pd.DataFrame(
        {name: [_span(low, high, decimals) for low, high in ends] for name, ends in spans.items()}, frame.index
    )
    if "status" in frame:
        cells.loc[(frame["status"] == "refuted").to_numpy(), "Bounds"] = "refuted by the data"
    return format_cells(cells, markup, caption, label)


def _decimals(ends: np.ndarray) -> int:
    """From the rows' ends, with the widest pair last."""
    finite = np.where(np.isfinite(ends), ends, 0)
    sizes, widths = np.abs(finite).max(1), finite[:, -1] - finite[:, -2]
    telling = np.isfinite(ends[:, -2:]).all(1) & (widths > NEGLIGIBLE * sizes) & (ends.shape[1] > 2)
    scales = np.where(telling, widths, sizes)[sizes > NEGLIGIBLE**2 * sizes.max(initial=0)]
    return max(SIGNIFICANT - 1 - math.floor(math.log10(scales.min()) + ON_DIGIT), 0) if len(scales) else 0


def _span(lower: float, upper: float, decimals: int) -> str:
    def number(steps: float) -> str:
        return f"{steps / 10**decimals:z.{decimals}f}".replace("inf", "∞")

    low, high = lower * 10**decimals, upper * 10**decimals
    if math.isnan(low) or math.isnan(high):
        return ""
    if low == high or abs(high - low) < ON_DIGIT:
        return number(low)
    ends = f"{number(np.floor(low + ON_DIGIT))}, {number(np.ceil(high - ON_DIGIT))}"
    return f"{'(' if math.isinf(low) else '['}{ends}{')' if math.isinf(high) else ']'}"


def format_cells(cells: pd.DataFrame, markup: Markup, caption: str = "", label: str | None = None) -> str:
    """A table of numbers that are already text. The index gives its first columns, and `label` is for LaTeX's \\ref."""
    if markup not in WRITERS:
        raise ValueError(f"{markup!r} is not a known format. Choose 'latex' or 'markdown'.")
    if label is not None and not (caption and re.fullmatch(r"[\w:./-]+", label, re.ASCII)):
        raise ValueError(f"label={label!r} needs a caption, and may hold letters, digits and _:./- as in 'tab:effect'.")
    index = cells.index
    rows = pd.DataFrame({at: list(map(as_text, index.get_level_values(at))) for at in range(index.nlevels)}, dtype=str)
    rows.columns = pd.Index(["" if name is None else str(name) for name in index.names])
    return WRITERS[markup](rows, cells.reset_index(drop=True), caption, label)


def _escaped(frame: pd.DataFrame, escape: Callable[[str], str]) -> pd.DataFrame:
    return frame.map(escape).rename(columns=escape)


def _latex(rows: pd.DataFrame, cells: pd.DataFrame, caption: str, label: str | None) -> str:
    from pylatexenc.latexencode import UnicodeToLatexEncoder  # its tables are slow to build

    encoder = UnicodeToLatexEncoder(replacement_latex_protection="braces-all", unknown_char_warning=False)

    def escape(text: str) -> str:
        text = encoder.unicode_to_latex(" ".join(text.split())).replace("|", r"{\textbar}")
        # At the start of a row, [ and * would be arguments of the rule or line break before it. Dashes would merge.
        return re.sub(r"^(?=[\[*(])|(?<=-)(?=-)", "{}", text)

    def figure(text: str) -> str:
        return text.replace("-", "$-$").replace("∞", r"$\infty$")

    long = [max(map(len, [name, *labels])) > LONGEST_LABEL for name, labels in rows.items()]
    table = pd.concat([_escaped(rows, escape), cells.map(figure).rename(columns=escape)], axis=1)
    # Styler needs names that differ, so it gets them last.
    styled = (
        table.set_axis(range(table.shape[1]), axis=1).style.hide().format_index(lambda at: table.columns[at], axis=1)
    )
    return styled.to_latex(
        column_format="".join(WRAPPED if each else "l" for each in long) + "r" * cells.shape[1],
        hrules=True,
        caption=escape(caption) or None,
        label=label,
        position_float="centering" if caption else None,
    )


def _markdown(rows: pd.DataFrame, cells: pd.DataFrame, caption: str, label: str | None) -> str:
    def escape(text: str) -> str:
        return re.sub(r"[\\`*_{}\[\]<>|$&~^#@]", r"\\\g<0>", " ".join(text.split()))

    table = pd.concat([_escaped(rows, escape), cells.rename(columns=escape)], axis=1)
    sides = ["left"] * rows.shape[1] + ["right"] * cells.shape[1]
    text = table.to_markdown(index=False, disable_numparse=True, colalign=sides)
    # This is how Pandoc and Quarto read a caption.
    return f"Table: {escape(caption)}\n\n{text}" if caption else text


WRITERS = {"latex": _latex, "markdown": _markdown}


def plain_html(body: str) -> str:
    """Notebooks read what lies between two dollar signs as a formula, unless the signs are in tags of their own."""
    return f'<div class="tex2jax_ignore mathjax_ignore">{body.replace("$", "<span>$</span>")}</div>'
