"""A file's converted columns, and the levels that are typed for them."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from pyrobound.cli.cells import TRUTHS, Converter, Spelling
from pyrobound.cli.files import CellGrid
from pyrobound.cli.header import folded, tidy
from pyrobound.cli.numerals import NUMBER, among, number, readings
from pyrobound.cli.stored import ValueLabels
from pyrobound.cli.value_labels import shown


@dataclass(frozen=True, eq=False)
class FileTable:
    """A grid's columns, each converted when it is first asked for. A fault in an unused column stops nothing."""

    grid: CellGrid
    spelling: Spelling
    notes: dict[str, list[str]] = field(default_factory=dict)
    met: dict[str, set[str]] = field(default_factory=dict)  # the user's marks of a gap that each column holds
    _columns: dict[str, pd.Series] = field(default_factory=dict)

    @property
    def names(self) -> list[str]:
        return list(self.grid.cells.columns)

    def column(self, name: str) -> pd.Series:
        if self.names.count(name) > 1:
            raise ValueError(f"The file has several columns named {name!r}. Rename all but one.")
        if name not in self._columns:
            self.notes[name], self.met[name] = [], set()
            self._columns[name] = Converter(self.grid, name, self.spelling, self.notes[name], self.met[name]).convert()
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
        text = self._code(name, text)
        if pd.api.types.is_bool_dtype(column):
            return {**TRUTHS, "1": True, "0": False}.get(text.casefold(), text)
        if isinstance(column.dtype, pd.CategoricalDtype):
            return among(text, column.cat.categories)
        if not pd.api.types.is_numeric_dtype(column):
            return text
        if "," in text or not NUMBER["."].fullmatch(text):
            raise ValueError(f"{name!r} holds numbers, and {text!r} is not one. Type it as in 1234.5.")
        return int(value) if (value := number(text, ".")).is_integer() else value

    def require_codes_as_labelled(self, name: str, fix: str) -> None:
        """Refuse to compute with codes whose labels are other numbers, or are a yes and a no that are not 1 and 0."""
        if name in self.spelling.codes or not (labels := self._value_labels(name)):
            return
        if not pd.api.types.is_numeric_dtype(column := self.column(name)):
            return
        labels = {code: labels.get(code, "") for code in column.dropna().unique()}
        meant = [TRUTHS.get(label.casefold(), next(iter(readings(label)), None)) for label in labels.values()]
        if None not in meant and meant != list(labels):
            raise self._two_readings(name, f", or {fix}")

    def _value_labels(self, name: str) -> ValueLabels:
        """Those of a column that is read by its codes."""
        labels = self.grid.value_labels.get(name, {})
        return {} if self.spelling.decodes(name, labels) else labels

    def _code(self, name: str, text: str) -> str:
        """The code that has this value label, or the text if it is no label."""
        labels = self._value_labels(name)
        codes = [str(code) for code, label in labels.items() if folded(label) == folded(text)]
        if codes and text not in codes and text in map(str, labels):
            if name not in self.spelling.codes:
                raise self._two_readings(name, "")
            return text
        if len(codes) > 1:
            raise ValueError(f"{text!r} labels the codes {', '.join(codes)} of {name!r}. Give one of them.")
        return codes[0] if codes else text

    def _two_readings(self, name: str, fix: str) -> ValueError:
        return ValueError(
            f"The codes of {name!r} and its value labels give different answers: {shown(self._value_labels(name))}. "
            f"Pass --decode {name!r} to use the labels, or --codes {name!r} to use the codes{fix}."
        )
