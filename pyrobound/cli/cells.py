"""From a column of text to numbers, booleans or labels. Where two readings differ, it asks instead of guessing."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from pyrobound.cli.files import Grid
from pyrobound.cli.header import tidy

MISSING = ("NA", "N/A", "#N/A", "<NA>", "NaN", "NULL", ".")
TRUTHS = {"yes": True, "y": True, "true": True, "t": True, "no": False, "n": False, "false": False, "f": False}
# Marks of a gap that are not common enough to be taken for one unasked, and a spreadsheet's errors.
PLACEHOLDER = re.compile(r"[-?_\u2013\u2014]+|n\.a\.?|#[\w/]+[!?]|#{2,}", re.I)
# A number with a currency, a unit or a qualifier.
DRESSED_NUMBER = re.compile(r"[-+(<>~='$€£¥\u2212\s]*\d[\d.,'\u2019\s]*(e[-+]?\d+)?\s*([-%$€£*)]|[a-z]{1,3})?", re.I)
# Labels such as age bands may hold digits. More of them than this are measurements or dates.
MOST_NUMBERED_LABELS = 30
# Surveys code a missing answer in these ways, and nothing in the file says so.
SENTINELS = (-9, -99, -999, -9999, 999, 9999, 99999)


def _pattern(decimal: str, grouping: str) -> re.Pattern[str]:
    whole, mark = rf"(\d+|[1-9]\d{{0,2}}([{grouping} '\u2019\xa0\u202f]\d{{3}})+)", re.escape(decimal)
    return re.compile(rf"[-+\u2212]?({whole}({mark}\d*)?|{mark}\d+)([eE][-+]?\d+)?", re.ASCII)


NUMBER = {".": _pattern(".", ","), ",": _pattern(",", ".")}


@dataclass(frozen=True)
class Spelling:
    """What the user says of the cells."""

    decimal: str | None = None
    missing: Sequence[str] = ()  # beside the usual marks
    not_missing: Sequence[str] = ()  # usual marks that are values here
    labels: Collection[str] = ()  # columns that hold labels, whatever they look like
    orders: Mapping[str, Sequence[str]] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Table:
    """A grid's columns, each converted when it is first asked for. A fault in an unused column stops nothing."""

    grid: Grid
    spelling: Spelling
    notes: dict[str, list[str]] = field(default_factory=dict)
    _columns: dict[str, pd.Series] = field(default_factory=dict)

    @property
    def names(self) -> list[str]:
        return list(self.grid.cells.columns)

    def column(self, name: str) -> pd.Series:
        if self.names.count(name) > 1:
            raise ValueError(f"The file has several columns named {name!r}. Rename all but one.")
        if name not in self._columns:
            self.notes[name] = []
            self._columns[name] = _Converter(self.grid, name, self.spelling, self.notes[name]).convert()
        return self._columns[name]

    def frame(self, used: Iterable[str], tried: bool = False) -> pd.DataFrame:
        """Every column. The `used` ones are converted, and with `tried`, so is each of the others that can be."""
        frame, wanted = self.grid.cells.copy(), set(used)
        for name in (name for name in self.names if tried or name in wanted):
            try:
                frame[name] = self.column(name)
            except (ValueError, TypeError):
                if name in wanted:
                    raise
        return frame

    def level(self, name: str, text: str) -> Any:
        """A value that was typed for this column."""
        column, text = self.column(name), tidy(text)
        if pd.api.types.is_bool_dtype(column):
            return {**TRUTHS, "1": True, "0": False}.get(text.casefold(), text)
        content = column.cat.categories if isinstance(column.dtype, pd.CategoricalDtype) else column
        if not pd.api.types.is_numeric_dtype(content):
            return text
        if "," in text or not NUMBER["."].fullmatch(text):
            raise ValueError(f"{name!r} holds numbers, and {text!r} is not one. Type it as in 1234.5.")
        return int(number) if (number := _number(text, ".")).is_integer() else number


def _number(text: str, decimal: str) -> float:
    return float(re.sub(rf"[^-+\deE{decimal}]", "", text.replace("\u2212", "-")).replace(",", "."))


def _meant_as_numbers(text: pd.Series, values: list[str]) -> bool:
    """Whether reading this text as labels would turn measurements into categories."""
    dressed = list(filter(DRESSED_NUMBER.fullmatch, values))
    numbered = sum(bool(re.search(r"\d", value)) for value in values)
    return (
        2 * len(dressed) >= len(values) or text.dropna().isin(dressed).mean() >= 0.5 or numbered > MOST_NUMBERED_LABELS
    )


@dataclass(frozen=True, eq=False)
class _Converter:
    grid: Grid
    name: str
    spelling: Spelling
    notes: list[str]

    def convert(self) -> pd.Series:
        cells, name, spelling = self.grid.cells[self.name], self.name, self.spelling
        labelled, content = name in spelling.labels or name in spelling.orders, pd.api.types.infer_dtype(cells)
        if labelled or content == "string":
            column = self._from_text(self._text(cells), labelled)
        elif content in ("mixed", "mixed-integer"):
            # In a workbook, text among stored numbers is a gap, a number or a fault. It is never a label.
            written = cells.map(type).eq(str)
            column = self._from_text(self._text(cells[written]), False, among_numbers=True)
            column = cells.mask(written, column).astype(float)
        else:
            column = cells.infer_objects()
        if pd.api.types.is_any_real_numeric_dtype(column):
            codes = [_number(mark, ".") for mark in spelling.missing if NUMBER["."].fullmatch(mark)]
            column = column.mask(column.isin(codes))
            for code in set(SENTINELS) & {*column.dropna().nsmallest(1), *column.nlargest(1).dropna()}:
                rest = column[column != code].dropna()
                if ((rest >= 0) & (rest < (code / 2 if code > 0 else np.inf))).all():
                    self.notes.append(f"{name!r} holds {code}, read as a number. If it marks a gap, pass --missing.")
        elif spelling.missing:
            column = column.mask(column.isin(spelling.missing))
        if (gaps := column.isna()).any():
            self.notes.append(f"{name!r} is missing in {gaps.sum()} rows, the first at {self._place(gaps)}.")
        return column

    def _place(self, where: pd.Series) -> str:
        return f"{self.grid.unit} {where.idxmax()}"

    def _fault(self, text: pd.Series, value: str, problem: str) -> ValueError:
        return ValueError(f"Column {self.name!r} has {value!r} at {self._place(text == value)}, {problem}")

    def _text(self, cells: pd.Series) -> pd.Series:
        """Tidy text, with NaN for a gap."""
        marks = {mark.casefold() for mark in ("", *MISSING, *self.spelling.missing)}
        marks -= {mark.casefold() for mark in self.spelling.not_missing}
        tidied = {cell: tidy(str(cell)) for cell in cells.dropna().unique()}
        return cells.astype(object).map({k: text for k, text in tidied.items() if text.casefold() not in marks})

    def _from_text(self, text: pd.Series, labelled: bool, among_numbers: bool = False) -> pd.Series:
        values = text.dropna().unique().tolist()
        if order := self.spelling.orders.get(self.name):
            for value in (value for value in values if value not in order):
                raise self._fault(text, value, "which --order does not list. Add it.")
            return text.astype(pd.CategoricalDtype(order, ordered=True))
        if labelled:
            return text.astype(pd.CategoricalDtype(sorted(values)))
        marks = [self.spelling.decimal] if self.spelling.decimal else list(NUMBER)
        if fitting := [mark for mark in marks if all(map(NUMBER[mark].fullmatch, values))]:
            return self._numbers(text, values, fitting)
        if among_numbers:
            raise self._no_number(text, values, marks)
        if all(value.casefold() in TRUTHS for value in values):
            truths = text.map({value: TRUTHS[value.casefold()] for value in values})
            return truths.astype("boolean" if truths.isna().any() else bool)
        if _meant_as_numbers(text, values):
            raise self._no_number(text, values, marks)
        self._refuse_odd_labels(text, values)
        return text

    def _numbers(self, text: pd.Series, values: list[str], marks: list[str]) -> pd.Series:
        readings = [{value: _number(value, mark) for value in values} for mark in marks]
        for value in (value for value in values if readings[0][value] != readings[-1][value]):
            if "," in value or self.grid.points_in_doubt:
                either = f"{readings[0][value]:.10g} or {readings[-1][value]:.10g}"
                raise self._fault(text, value, f"which may be {either}. Pass --decimal . or --decimal , to say which.")
        return text.map(readings[0]).astype(float)

    def _no_number(self, text: pd.Series, values: list[str], marks: list[str]) -> ValueError:
        odd = min(([value for value in values if not NUMBER[mark].fullmatch(value)] for mark in marks), key=len)[0]
        fixes = "--missing if it marks a gap, --decimal if the mark is wrong, or --labels if the column holds labels"
        return self._fault(text, odd, f"which is not a plain number. Correct it, or pass {fixes}.")

    def _refuse_odd_labels(self, text: pd.Series, values: list[str]) -> None:
        fix = "or pass --labels to take the column as it is."
        for value in filter(PLACEHOLDER.fullmatch, values):
            raise self._fault(text, value, f"which looks like a gap. Name it with --missing, {fix}")
        seen: dict[str, str] = {}
        for value in values:
            twin = seen.setdefault(" ".join(unicodedata.normalize("NFKC", value).casefold().rstrip(".").split()), value)
            if twin != value:
                raise self._fault(text, value, f"and {twin!r} elsewhere. Spell them alike, {fix}")
        answers = np.array([TRUTHS.get(value.casefold(), np.nan) for value in values if len(value) > 1], float)
        if {0, 1} <= set(answers):
            others = [value for value in values if value.casefold() not in TRUTHS]
            self.notes.append(f"{self.name!r} is read as labels, since beside yes and no it holds {others[0]!r}.")
