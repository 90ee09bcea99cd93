"""From a file to a grid of cells under a header. Nothing is converted here, and nothing is dropped without a note."""

from __future__ import annotations

import csv
import io
import itertools
import re
import zipfile
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import pandas as pd

from pyrobound.cli.header import COMMENT, SAMPLED_LINES, find_header, respellings, tidy
from pyrobound.cli.stored import ValueLabels, read_parquet, read_stata

SEPARATORS = ",;\t|"
# Excel's first line. A spreadsheet that saves it again may quote it, or pad it to the table's width.
DECLARED_SEPARATOR = re.compile(r'"?sep=([^\r\n])"?[,;\t| ]*\s*', re.I)
TOTALS = re.compile(r"(grand |sub)?totals?:?|summe?:?|gesamt:?|mean:?|average:?", re.I)
WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")
# Read as text, these would be blamed on their encoding.
UNREAD = {
    "a SAS file": (".sas7bdat", ".xpt"),
    "an SPSS file": (".sav", ".zsav", ".por"),
    "an R file": (".rds", ".rda", ".rdata"),
    "an Arrow file": (".feather", ".arrow"),
    "compressed": (".zip", ".gz", ".bz2", ".xz", ".zst"),
}


@dataclass(frozen=True)
class FileLayout:
    """What the user says of the file."""

    encoding: str = "utf-8"
    separator: str | None = None
    skip_rows: int = 0
    sheet: str | None = None
    expected: Collection[str] = ()  # names that are likely to be in the header


@dataclass(frozen=True, eq=False)
class CellGrid:
    """The cells, indexed by where the user would look for them."""

    cells: pd.DataFrame
    unit: str = "row"  # what the index counts
    # Unless commas separate the fields, the text may come from a place that writes a thousand as 1.000.
    points_in_doubt: bool = False
    notes: list[str] = field(default_factory=list)
    value_labels: Mapping[str, ValueLabels] = field(default_factory=dict)

    def respelled(self, wanted: Collection[str]) -> CellGrid:
        """The grid, with its columns in the letter case of the names that the user gave."""
        names = respellings(list(self.cells.columns), wanted)
        notes = [f"The column {own!r} is read as {name!r}." for own, name in names.items()]
        labels = {names.get(name, name): own for name, own in self.value_labels.items()}
        return replace(self, cells=self.cells.rename(columns=names), notes=[*self.notes, *notes], value_labels=labels)


def read_grid(path: Path, layout: FileLayout) -> CellGrid:
    suffix = path.suffix.lower()
    for kind in (kind for kind, suffixes in UNREAD.items() if suffix in suffixes):
        raise ValueError(f"{path.name} is {kind}, which is not read. Save it as plain CSV, Excel, Stata or Parquet.")
    if layout.sheet is not None and suffix not in WORKBOOKS:
        raise ValueError(f"--sheet is for a workbook, and {path.name} is not one. Leave it out.")
    if suffix in WORKBOOKS:
        return _sheet_grid(path, layout)
    if suffix not in (".parquet", ".pq", ".dta"):
        return _text_grid(path, layout)
    if layout.skip_rows:
        raise ValueError(f"--skip-rows is for text files and workbooks, and {path.name} is neither. Leave it out.")
    cells, labels = read_stata(path) if suffix == ".dta" else (read_parquet(path), {})
    cells = cells.rename(columns=lambda name: tidy(str(name)))
    return CellGrid(cells.set_axis(pd.RangeIndex(1, len(cells) + 1)), value_labels=labels)


def _sheet_grid(path: Path, layout: FileLayout) -> CellGrid:
    """Cells that are stored as numbers stay numbers, and the rest become text."""
    sheet = layout.sheet
    try:
        book = pd.ExcelFile(path)
    except (zipfile.BadZipFile, ValueError, KeyError) as error:
        raise ValueError(f"{path.name} is not a workbook that can be read ({error}). Save it again.") from None
    with book:
        if sheet not in book.sheet_names and (sheet is not None or len(book.sheet_names) > 1):
            raise ValueError(f"{path.name} has the sheets {book.sheet_names}. Choose one with --sheet.")
        cells = pd.read_excel(book, sheet or 0, header=None, dtype=object, keep_default_na=False)
    # An empty cell comes as empty text, so what is NaN is an error such as #DIV/0!.
    cells = cells.where(cells.notna(), "#ERROR!").set_axis(cells.index + 1)
    grid = _headed({row: list(map(str, line)) for row, *line in cells.itertuples()}, layout, "row")
    stored = cells.loc[grid.cells.index].iloc[:, : grid.cells.shape[1]].to_numpy(object)
    kept = [[cell if type(cell) in (int, float) else str(cell) for cell in line] for line in stored]
    return CellGrid(pd.DataFrame(kept, grid.cells.index, grid.cells.columns, object), "row", True, grid.notes)


def _text_grid(path: Path, layout: FileLayout) -> CellGrid:
    try:
        text = path.read_bytes().decode(layout.encoding).removeprefix("\ufeff")
    except LookupError:
        raise ValueError(f"--encoding {layout.encoding} is unknown. Try utf-8, cp1252 or utf-16.") from None
    except UnicodeError as error:
        raise ValueError(
            f"{path.name} is not {layout.encoding} text ({error}). Name its encoding: Excel on Windows writes "
            "--encoding cp1252, or --encoding utf-16 for Unicode text."
        ) from None
    if "\0" in text:
        raise ValueError(
            f"{path.name} is not {layout.encoding} text, as it holds zero bytes. Try --encoding utf-16-le."
        )
    lines, notes = list(io.StringIO(text, newline="")), []
    if lines and (declared := DECLARED_SEPARATOR.fullmatch(lines[0])):
        layout = replace(layout, separator=layout.separator or declared[1], skip_rows=max(layout.skip_rows, 1))
        notes = [f"Line 1 names the separator {declared[1]!r}, and is skipped."]
    lines = lines[layout.skip_rows :]
    separator = {"tab": "\t", "\\t": "\t"}.get(layout.separator or "", layout.separator) or _separator(lines)
    if len(separator) != 1:
        raise ValueError(f"--separator {separator!r} must be one character, or the word tab.")
    lines = _without_stray_quotes(lines, separator)
    reader, rows = csv.reader(lines, delimiter=separator, skipinitialspace=True), {}
    start = layout.skip_rows + 1
    try:
        for row in reader:
            # A stray quote swallows the lines after it into one cell, and those rows would be lost.
            spans = layout.skip_rows + reader.line_num > start
            inner = [line for cell in row for line in cell.splitlines()[1:]] if spans else []
            if any(line.count(separator) >= max(len(row) - 1, 1) for line in inner):
                raise csv.Error("a quoted cell runs on over whole rows")
            rows[start], start = row, layout.skip_rows + reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"Line {start} cannot be read: {error}. Look for a quote that is not closed.") from None
    grid = _headed(rows, layout, "line")
    return CellGrid(grid.cells, grid.unit, separator != ",", [*notes, *grid.notes])


def _without_stray_quotes(lines: list[str], separator: str) -> list[str]:
    """An opening comment is free text, in which a quote need not be closed. One that is a header keeps its quotes."""
    lines = lines.copy()
    for at, line in enumerate(itertools.takewhile(lambda line: COMMENT.match(line) or line.isspace(), lines)):
        try:
            next(csv.reader(lines[at : at + SAMPLED_LINES], delimiter=separator, skipinitialspace=True, strict=True))
        except csv.Error:
            lines[at] = line.replace('"', "")
    return lines


def _separator(lines: list[str]) -> str:
    """The one that splits the longest run of opening lines alike. A title that happens to fit another is in no run."""
    filled = [line for line in lines if line.strip()]
    # The last of the opening comments may be the header.
    comments = len(list(itertools.takewhile(COMMENT.match, filled)))
    sample = filled[max(comments - 1, 0) :][:SAMPLED_LINES]

    def merit(separator: str) -> tuple[int, int]:
        widths = (len(next(csv.reader([line[:10_000]], delimiter=separator))) for line in sample)
        return max(((len(list(run)), width) for width, run in itertools.groupby(widths) if width > 1), default=(0, 0))

    return max(SEPARATORS, key=merit)


def _headed(rows: dict[int, list[str]], layout: FileLayout, unit: str) -> CellGrid:
    filled = {place: row for place, row in rows.items() if place > layout.skip_rows and "".join(row).strip()}
    first, last = (find_header(filled, layout.expected, unit), max(filled)) if filled else (0, 0)
    if first == last:
        raise ValueError("The file has no rows of data under a header. Check the file, and any --skip-rows.")
    above, notes = [" ".join(filled.pop(place)).strip() for place in list(filled) if place < first], []
    if above:
        notes.append(
            f"The header is on {unit} {first}. {unit.capitalize()}s above it are skipped: {len(above)}, the first "
            f"being {above[0][:60]!r}."
        )
    header = [tidy(name) for name in filled[first]]

    def width(row: list[str]) -> int:
        return sum(bool(cell.strip()) for cell in row)

    opening = {place: width(filled[place]) for place, _ in zip(filled, range(SAMPLED_LINES), strict=False)}
    if width(header) < 2 or 2 * width(header) <= max(opening.values()):
        likely = next(place for place, cells in opening.items() if 2 * cells > max(opening.values()))
        fix = f"If it is a title and {unit} {likely} is the header, pass --skip-rows {likely - 1}."
        raise ValueError(
            f"{unit.capitalize()} {first} is not a table's header: {' '.join(header).strip()[:60]!r}. "
            + (fix if likely > first else "A table needs two columns or more. If it has them, pass --separator.")
        )
    del filled[first]
    named = max(place for place, name in enumerate(header) if name) + 1
    for place, row in filled.items():
        if len(row) < named or "".join(row[len(header) :]).strip():
            raise ValueError(
                f"{unit.capitalize()} {place} has {len(row)} fields, and the header on {unit} {first} has "
                f"{len(header)}. Remove it if it is a note, quote any cell that holds the separator, or pass "
                "--skip-rows if the header comes later."
            )
        if row[0].strip() == header[0] and [tidy(cell) for cell in row] == header:
            raise ValueError(f"{unit.capitalize()} {place} repeats the header. Remove it.")
    for word in (cell.strip() for cell in filled[last] if TOTALS.fullmatch(cell.strip())):
        if sum(word in row for row in filled.values()) <= 1:
            raise ValueError(f"{unit.capitalize()} {last} says {word!r}, so it looks like a row of totals. Remove it.")
    cells = pd.DataFrame([row[:named] for row in filled.values()], list(filled), header[:named], dtype=object)
    # A row of separators may be a unit with nothing recorded, so even at the end it gets a note.
    empty = [place for place, row in rows.items() if place > first and place not in filled and (place < last or row)]
    notes += [f"Empty {unit}s are skipped: {len(empty)}, the first at {unit} {empty[0]}."] if empty else []
    return CellGrid(cells, unit, notes=notes)
