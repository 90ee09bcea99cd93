"""Which row of a file is its header, and which of the header's names the user means."""

from __future__ import annotations

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

# The header is looked for, and the table's shape is judged, in this many opening rows, comments aside.
SAMPLED_LINES = 200
# A first cell of `#` alone is a common name for row numbers, so it opens no comment.
COMMENT = re.compile(r"\s*(#|//|%)\s*\S")
NUMERIC = re.compile(r"[-+\u2212]?[.,]?\d[\d.,]*(e[-+]?\d+)?")


def tidy(text: str) -> str:
    """Text with no space around it, and with each accent encoded in one way."""
    return unicodedata.normalize("NFC", text).strip()


def folded(text: str) -> str:
    return tidy(text).casefold()


def find_header(rows: Mapping[int, Sequence[str]], expected: Collection[str], unit: str) -> int:
    """The header's place among rows that are not empty. It is the first, unless what lies above is plainly no data.

    It is the row with the most `expected` names, or without two of those, the first full row if that is all words.
    """
    opening: dict[int, list[str]] = {}
    plain: list[int] = []  # the places of those that are no comments
    for place, row in rows.items():
        opening[place] = list(map(folded, row))
        if not COMMENT.match(row[0]):
            plain.append(place)
        if len(plain) == SAMPLED_LINES:
            break
    first, names = min(opening), set(map(folded, expected))
    filled = {place: [at for at, cell in enumerate(row) if cell] for place, row in opening.items()}
    widths = Counter(filled[place][-1] + 1 for place in plain)
    width = max(widths, key=lambda each: (each > 1, widths[each], each), default=0)
    full = {place for place, cells in filled.items() if cells[-1] + 1 >= width and 2 * len(cells) > width}
    seen = Counter((at, opening[place][at]) for place in plain if place in full for at in filled[place])

    def values(place: int) -> int:
        """How many cells look like data: a number, or a word that another row has in that column."""
        own = place in full and place in plain
        return sum(bool(NUMERIC.fullmatch(cell)) or seen[at, cell] > own for at, cell in enumerate(opening[place]))

    def named(place: int) -> int:
        lead, *rest = opening[place]
        return len(names & {lead, uncommented(lead), *rest})

    header = max(opening, key=lambda place: (named(place), place in full, place in plain))
    if named(header) < 2:
        header = next((place for place in plain if place in full), first)
        if values(header) or named(first) > named(header):
            return first
    for place in (place for place in plain if place < header and values(place) > 1):
        raise ValueError(
            f"{unit.capitalize()} {place} looks like data, and the header seems to come after it, on {unit} {header}. "
            f"Move the header to the top, or pass --skip-rows {header - 1} if nothing above it is data."
        )
    return header


def uncommented(name: str) -> str:
    """NumPy, among others, writes the header as a comment."""
    return name.removeprefix("#").lstrip()


def respellings(header: Sequence[str], wanted: Collection[str]) -> dict[str, str]:
    """The columns that differ from a wanted name only in letter case, or by a header's comment mark, and that name."""
    spare = [(name, {folded(name), folded(uncommented(name) if not at else name)}) for at, name in enumerate(header)]
    found: dict[str, str] = {}
    for name in (name for name in dict.fromkeys(wanted) if name not in header):
        alike = [column for column, forms in spare if column not in wanted and folded(name) in forms]
        if len(alike) > 1:
            raise ValueError(f"{name!r} may be any of the columns {alike}. Write it as the one that you mean.")
        if alike and found.setdefault(alike[0], name) != name:
            raise ValueError(f"The column {alike[0]!r} may be {found[alike[0]]!r} or {name!r}. Spell them as meant.")
    return found
