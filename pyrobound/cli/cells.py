"""From a column of cells to numbers, booleans or labels. Where two readings differ, it asks instead of guessing."""

from __future__ import annotations

import re
import shlex
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from pyrobound.cli.files import CellGrid
from pyrobound.cli.header import folded, tidy
from pyrobound.cli.numerals import NUMBER, among, holds, number, readings, widened, written
from pyrobound.cli.stored import ValueLabels
from pyrobound.cli.value_labels import likely_gaps, shown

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
# What pandas calls a column of stored numbers.
NUMBERS = ("integer", "floating", "mixed-integer-float", "decimal")


@dataclass(frozen=True)
class Spelling:
    """What the user says of the cells."""

    decimal: str | None = None
    missing: Sequence[str] = ()  # beside the usual marks
    not_missing: Sequence[str] = ()  # usual marks that are values here
    labels: Collection[str] = ()  # columns that hold labels, whatever they look like
    orders: Mapping[str, Sequence[str]] = field(default_factory=dict)
    codes: Collection[str] = ()  # Stata columns whose codes are numbers, whatever their value labels say
    decode: Collection[str] = ()  # Stata columns to read by their value labels

    @property
    def missing_numbers(self) -> dict[str, float]:
        """The marks that are numbers. A comma in one is a decimal mark if it must be, or if --decimal says so."""
        return {
            mark: found[-1 if self.decimal == "," and "," in mark else 0]
            for mark in self.missing
            if (found := readings(tidy(mark)))
        }

    def decodes(self, name: str, labels: ValueLabels) -> bool:
        """Whether a column is read by its value labels, as it is if they are what the user has put in order."""
        return name in self.decode or any(
            each in labels.values() and not readings(each) for each in self.orders.get(name, ())
        )


def _meant_as_numbers(text: pd.Series, values: list[str]) -> bool:
    """Whether reading this text as labels would turn measurements into categories."""
    dressed = list(filter(DRESSED_NUMBER.fullmatch, values))
    numbered = sum(bool(re.search(r"\d", value)) for value in values)
    return (
        2 * len(dressed) >= len(values) or text.dropna().isin(dressed).mean() >= 0.5 or numbered > MOST_NUMBERED_LABELS
    )


@dataclass(frozen=True, eq=False)
class Converter:
    """Reads one column. It adds to `notes`, and to `met` each of the user's marks of a gap that it finds."""

    grid: CellGrid
    name: str
    spelling: Spelling
    notes: list[str]
    met: set[str]

    def convert(self) -> pd.Series:
        cells, name, spelling = self.grid.cells[self.name], self.name, self.spelling
        labelled, value_labels = name in spelling.labels or name in spelling.orders, self.grid.value_labels.get(name)
        if isinstance(cells.dtype, pd.CategoricalDtype):
            column = self._from_categories(cells, labelled)
        elif value_labels and spelling.decodes(name, value_labels):
            column = self._from_value_labels(cells, value_labels, labelled)
        elif value_labels:
            column = self._from_codes(cells, value_labels, labelled)
        else:
            column = self._from_cells(cells, labelled)
        if pd.api.types.is_any_real_numeric_dtype(column):
            for code in set(SENTINELS) & {*column.dropna().nsmallest(1), *column.nlargest(1).dropna()}:
                rest = column[column != code].dropna()
                if ((rest >= 0) & (rest < (code / 2 if code > 0 else np.inf))).all():
                    self.notes.append(
                        f"{name!r} holds {code}, read as a number. If it marks a missing value, pass --missing."
                    )
        if (gaps := column.isna()).any():
            self.notes.append(f"{name!r} is missing in {gaps.sum()} rows, the first at {self._place(gaps)}.")
        return column

    def _from_cells(self, cells: pd.Series, labelled: bool) -> pd.Series:
        content = pd.api.types.infer_dtype(cells)
        if content in NUMBERS:
            cells = self._without_gaps(cells)
            return self._from_text(self._text(cells), True) if labelled else cells.astype(float)
        if content in ("string", "boolean", "empty") or labelled:
            return self._from_text(self._text(cells), labelled)
        if not cells.map(type).isin([str, int, float]).all():
            raise ValueError(
                f"Column {self.name!r} holds {content} values, and only numbers, booleans and text can be read. Store "
                "it as one of those, with dates as a number of days, or pass --labels."
            )
        # In a workbook, text among stored numbers is a gap, a number or a fault. It is never a label.
        is_text = cells.map(type).eq(str)
        numbers = self._without_gaps(cells.mask(is_text).astype(float))
        column = self._from_text(self._text(cells.where(is_text)), False, among_numbers=numbers.notna().any())
        return numbers.fillna(column) if numbers.notna().any() else column

    def _from_categories(self, cells: pd.Series, labelled: bool) -> pd.Series:
        """As the same cells in a text file, but for the order of labels, which text cannot hold."""
        plain = cells.astype(object)
        if cells.cat.ordered and not labelled:
            text, order = self._text(plain), self._text(pd.Series(cells.cat.categories)).dropna().unique()
            values = text.dropna().unique().tolist()
            if not (all(map(readings, values)) or all(value.casefold() in TRUTHS for value in values)):
                self._refuse_odd_labels(text, values)
                return text.astype(pd.CategoricalDtype(order, ordered=True))
        column = self._from_cells(plain, labelled)
        if pd.api.types.is_float_dtype(column) and column.nunique() > 2:
            self.notes.append(f"{self.name!r} is stored as categories, and is read as numbers. If not, pass --labels.")
        return column

    def _from_value_labels(self, cells: pd.Series, labels: ValueLabels, labelled: bool) -> pd.Series:
        """A Stata column as it is exported to text. A code still marks a gap, unless labels are numbers too."""
        if not any(map(readings, labels.values())):
            cells = self._without_gaps(cells)
        words = cells.map(labels).astype(object)
        cells = words.where(words.notna(), self._without_gaps(cells.mask(words.notna())))
        return self._from_text(self._text(cells), labelled)

    def _from_codes(self, cells: pd.Series, labels: ValueLabels, labelled: bool) -> pd.Series:
        """A Stata column that has value labels. Either a code or its label can mark a gap."""
        # A mark that is a code of this column means that code, whatever else it may label.
        codes = {str(code) for code in labels}
        words = cells.map({code: label for code, label in labels.items() if label and label not in codes})
        column = self._from_cells(cells.mask(words.notna() & self._text(words).isna()), labelled)
        if labelled or self.name in self.spelling.codes:
            return column
        values = set(column.dropna().unique().tolist())
        if gaps := likely_gaps(labels, values):
            marks = " ".join(f"--missing {shlex.quote(label or str(code))}" for code, label in gaps.items())
            raise ValueError(
                f"Column {self.name!r} has codes that look like missing values, the first at "
                f"{self._place(column.isin(gaps))}: {shown(gaps)}. Pass {marks} if they are, --labels {self.name!r} if "
                f"each code is a category, or --codes {self.name!r} if all are numbers."
            )
        used = {code: label for code, label in labels.items() if code in values}
        if any(TRUTHS.get(label.casefold()) != code and label != str(code) for code, label in used.items()):
            fix = " Pass --labels if they are categories." * (len(values) > 2)
            self.notes.append(f"{self.name!r} is read by its codes, as numbers: {shown(used)}.{fix}")
        return column

    def _without_gaps(self, cells: pd.Series) -> pd.Series:
        """Stored numbers, less those that the user has called missing."""
        gaps = pd.Series(False, cells.index)
        for mark, code in self.spelling.missing_numbers.items():
            if (found := holds(cells, code)).any():
                self.met.add(mark)
                gaps |= found
        cells = widened(cells) if cells.dtype == np.float32 else cells
        # As objects, long identifiers keep all their digits.
        return (cells if cells.dtype.kind == "f" else cells.astype(object)).mask(gaps) if gaps.any() else cells

    def _place(self, where: pd.Series) -> str:
        return f"{self.grid.unit} {where.idxmax()}"

    def _fault(self, text: pd.Series, value: str, problem: str) -> ValueError:
        return ValueError(f"Column {self.name!r} has {value!r} at {self._place(text == value)}, {problem}")

    def _text(self, cells: pd.Series) -> pd.Series:
        """Tidy text, with NaN for a gap."""
        spelling, kept = self.spelling, {}
        spared, numbers = set(map(folded, spelling.not_missing)), spelling.missing_numbers
        usual = set(map(folded, ("", *MISSING))) - spared
        marks = {folded(mark): mark for mark in spelling.missing if folded(mark) not in spared}
        for cell in cells.dropna().unique():
            text = tidy(written(cell))
            # As text, -9.0 is the code -9 too.
            own = set(readings(text, spelling.decimal)) if numbers else set()
            if (mark := marks.get(text.casefold())) is None:
                mark = next((mark for mark, code in numbers.items() if own == {code}), None)
            if mark is not None:
                self.met.add(mark)
            elif text.casefold() not in usual:
                kept[cell] = text
        return cells.astype(object).map(kept)

    def _from_text(self, text: pd.Series, labelled: bool, among_numbers: bool = False) -> pd.Series:
        values = text.dropna().unique().tolist()
        if order := self.spelling.orders.get(self.name):
            listed = {value: among(value, order) for value in values}
            for value in (value for value in values if listed[value] not in order):
                raise self._fault(text, value, "which --order does not list. Add it.")
            return text.map(listed).astype(pd.CategoricalDtype(order, ordered=True))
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
        read = [{value: number(value, mark) for value in values} for mark in marks]
        for value in (value for value in values if read[0][value] != read[-1][value]):
            if "," in value or self.grid.points_in_doubt:
                either = f"{read[0][value]:.10g} or {read[-1][value]:.10g}"
                raise self._fault(text, value, f"which may be {either}. Pass --decimal . or --decimal , to say which.")
        return self._without_gaps(text.map(read[0]).astype(float))

    def _no_number(self, text: pd.Series, values: list[str], marks: list[str]) -> ValueError:
        odd = min(([value for value in values if not NUMBER[mark].fullmatch(value)] for mark in marks), key=len)[0]
        fixes = (
            "--missing if it marks a missing value, --decimal if the mark is wrong, or --labels if the column holds "
            "labels"
        )
        return self._fault(text, odd, f"which is not a plain number. Correct it, or pass {fixes}.")

    def _refuse_odd_labels(self, text: pd.Series, values: list[str]) -> None:
        fix = "or pass --labels to take the column as it is."
        for value in filter(PLACEHOLDER.fullmatch, values):
            raise self._fault(text, value, f"which looks like a missing value. Name it with --missing, {fix}")
        seen: dict[str, str] = {}
        for value in values:
            twin = seen.setdefault(" ".join(unicodedata.normalize("NFKC", value).casefold().rstrip(".").split()), value)
            if twin != value:
                raise self._fault(text, value, f"and {twin!r} elsewhere. Spell them alike, {fix}")
        answers = np.array([TRUTHS.get(value.casefold(), np.nan) for value in values if len(value) > 1], float)
        if {0, 1} <= set(answers):
            others = [value for value in values if value.casefold() not in TRUTHS]
            self.notes.append(f"{self.name!r} is read as labels, since besides yes and no it holds {others[0]!r}.")
