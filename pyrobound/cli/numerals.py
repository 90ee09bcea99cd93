"""Numbers as they are written, and as they are stored."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd


def _pattern(decimal: str, grouping: str) -> re.Pattern[str]:
    whole, mark = rf"(\d+|[1-9]\d{{0,2}}([{grouping} '\u2019\xa0\u202f]\d{{3}})+)", re.escape(decimal)
    return re.compile(rf"[-+\u2212]?({whole}({mark}\d*)?|{mark}\d+)([eE][-+]?\d+)?", re.ASCII)


NUMBER = {".": _pattern(".", ","), ",": _pattern(",", ".")}


def number(text: str, decimal: str) -> float:
    return float(re.sub(rf"[^-+\deE{decimal}]", "", text.replace("\u2212", "-")).replace(",", "."))


def readings(text: str, decimal: str | None = None) -> list[float]:
    """The numbers that this text may be, with a decimal point first."""
    return [number(text, mark) for mark in decimal or NUMBER if NUMBER[mark].fullmatch(text)]


def among(text: str, choices: Iterable[str]) -> str:
    """The one choice that is this text or the same number, as 1.0 is 1; or failing that, the text."""
    choices = list(choices)
    if text in choices or not (own := set(readings(text))):
        return text
    same = [choice for choice in choices if set(readings(choice)) == own]
    return same[0] if len(same) == 1 else text


def written(cell: Any) -> str:
    """A cell as text. A column of whole numbers is stored with fractions as soon as it has a gap."""
    return str(int(cell)) if isinstance(cell, float | np.floating) and cell.is_integer() else str(cell)


def widened(cells: pd.Series) -> pd.Series:
    """Single-precision numbers as the decimals that were typed: 999.9, and not 999.900024."""
    codes, distinct = pd.factorize(cells.to_numpy(), use_na_sentinel=False)
    decimals = distinct.astype(cells.dtype).astype(str).astype(float)
    return pd.Series(np.where(distinct == np.round(distinct), distinct, decimals)[codes], cells.index, float)


def holds(cells: pd.Series, code: float) -> pd.Series:
    """Where stored numbers are this code, though single precision may have rounded it, now or in an earlier file."""
    with np.errstate(over="ignore"):
        rounded = float(np.float32(code))
    # Rounded to a whole number, it could be a true value of a wider column.
    forms = [code, rounded] if cells.dtype == np.float32 or not rounded.is_integer() else [code]
    return cells.astype(float).isin(forms)
