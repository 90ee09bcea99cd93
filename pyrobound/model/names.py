"""Names that are unknown, or that nearly match a column."""

from __future__ import annotations

import difflib
import itertools
import re
import unicodedata
from collections.abc import Collection, Iterable

# Shorter names that differ by a letter are usually different things: `ex` and `x`, `age` and `wage`.
SHORTEST_WITH_TYPO = 5
# Enough names to recognise the list, and few enough to keep an error readable.
MOST_LISTED = 12


def listed(names: Iterable[str]) -> str:
    """The first few names, quoted and in order."""
    quoted = [repr(name) for name in sorted(names)]
    return ", ".join(quoted[:MOST_LISTED]) + (", ..." if len(quoted) > MOST_LISTED else "")


def unknown(argument: str, name: object, kind: str, known: Collection[str]) -> ValueError:
    """The error for a name that is not among the `known` ones. `argument` is a keyword, or an option as in --hidden."""
    close = [other for other in known if nearly_equal(str(name), other)] or difflib.get_close_matches(str(name), known)
    hint = f"Did you mean {close[0]!r}? " if close else ""
    choices = f"The choices are {listed(known)}." if known else "There are none."
    where = argument if argument.startswith("--") else f"{argument}="
    return ValueError(f"{where} names {name!r}, which is not {kind}. {hint}{choices}")


def refuse_near_misses(nodes: Iterable[str], columns: Collection[str]) -> None:
    """Refuse a node that would be hidden only because its name is slightly unlike an unused column's."""
    for node in nodes:
        for column in columns:
            if nearly_equal(node, column):
                raise ValueError(
                    f"{node!r} is not a column, but {column!r} is. If they are the same variable, rename one of them. "
                    f"If {node!r} was not measured, pass hidden=[{node!r}]."
                )


def nearly_equal(first: str, second: str) -> bool:
    """Whether two names differ only in case, spacing and punctuation, or by one slip of the fingers.

    >>> nearly_equal("Marital-Status", "marital_status"), nearly_equal("incmoe", "income"), nearly_equal("ex", "x")
    (True, True, False)
    """
    first, second = _plain(first), _plain(second)
    return first.replace("_", "") == second.replace("_", "") or _one_typo(first, second)


def _plain(name: str) -> str:
    # The last of these is a byte-order mark that was decoded as Latin-1.
    visible = re.sub("\ufeff|\u200b|\xef\xbb\xbf", "", name)
    return re.sub(r"[\s_.-]+", "_", unicodedata.normalize("NFKC", visible).casefold()).strip("_")


def _common_start(first: str, second: str) -> int:
    return len(list(itertools.takewhile(bool, map(str.__eq__, first, second))))


def _one_typo(first: str, second: str) -> bool:
    if max(len(first), len(second)) < SHORTEST_WITH_TYPO:
        return False
    start = _common_start(first, second)
    end = _common_start(first[start:][::-1], second[start:][::-1])
    one, other = first[start : len(first) - end], second[start : len(second) - end]
    if any(letter.isdigit() for letter in one + other):
        return False  # wave1 and wave2
    if len(one) == 2 and one == other[::-1]:
        return True
    # Another first letter makes another word: health and wealth, male and female.
    return max(len(one), len(other)) == 1 and not (start == 0 and one and other)
