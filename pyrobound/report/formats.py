"""The saved file: a zip archive with `result.json`, and the tables or weights of any witnesses as bare numbers.

What a released version has written must always load. So a change to these records is a new `FORMAT`, with a migration.
"""

from __future__ import annotations

import json
import math
import re
from typing import Annotated, Literal

import pydantic

from pyrobound.compiler.layout import Layout
from pyrobound.data import Kind
from pyrobound.graphs.marked import MarkedGraph
from pyrobound.graphs.mixed import Graph, quoted
from pyrobound.graphs.text import JOINED_STRINGS, parse, unquoted
from pyrobound.inference.margins import SCORES
from pyrobound.solution import End, Status

FORMAT = 2
CONTENTS = "result.json"
NUMBER, WEIGHT = "<f8", "<f4"

Label = bool | int | float | str
Pair = tuple[float, float]
Curve = Annotated[tuple[float, ...], pydantic.Field(min_length=len(SCORES), max_length=len(SCORES))]


class Record(pydantic.BaseModel, frozen=True, extra="forbid", ser_json_inf_nan="strings"):
    pass


class SavedColumn(Record, frozen=True):
    name: str
    kind: Kind
    levels: tuple[Label, ...]
    points: tuple[float, ...]
    labelled: bool
    ordered: bool


class Variable(SavedColumn, frozen=True):
    """Of a table of units. `cases` are as in `Responses`."""

    parents: tuple[str, ...]
    cases: list[tuple[pydantic.NonNegativeInt, ...]]


class Scaled(SavedColumn, frozen=True):
    centre: pydantic.FiniteFloat
    spread: Annotated[pydantic.FiniteFloat, pydantic.Field(gt=0)]


class SavedNetwork(Record, frozen=True):
    """A neural witness. `weights` gives each tensor's shape, in the order in which their numbers are stored."""

    columns: list[Scaled]
    layout: Layout
    weights: dict[str, tuple[pydantic.NonNegativeInt, ...]]


class Confidence(Record, frozen=True):
    """As in `Margins`: each end's limit, and the share of draws within both, at normal scores of 0, 0.05, ... 4."""

    lower: Curve
    upper: Curve
    both: Curve
    width: float


class Entry(Record, frozen=True):
    """One result. If the data contradict something, the numbers are for the nearest data that fit."""

    query: str
    answer: Pair
    inner: Pair
    outer: Pair
    status: Status
    proven: bool
    stopped: str
    identified: bool
    graph: str
    parameters: tuple[str, ...]
    assumptions: tuple[str, ...]
    columns: dict[str, str]
    notes: tuple[str, ...]
    headline: str
    sections: dict[str, tuple[str, ...]]
    confidence: Confidence | None
    contradicted: str
    witnesses: dict[End, list[Variable]]
    networks: dict[End, SavedNetwork] = {}  # format 1 has none


class Tipping(Record, frozen=True):
    threshold: float
    tipping_point: float
    verdict: str
    confidence_tipping_point: float = math.nan
    confidence_verdict: str = ""
    classical_tipping_point: float = math.nan


class Grid(Record, frozen=True):
    threshold: float
    names: tuple[str, str]


class Table(Record, frozen=True):
    keys: list[Label | tuple[Label, ...]]
    labels: list[Label | tuple[Label, ...]]
    name: str | None
    subject: str
    sweep: Tipping | None
    contour: Grid | None = None


class Contents(Record, frozen=True):
    format: Literal[1, 2]
    versions: dict[str, str]
    entries: Annotated[list[Entry], pydantic.Field(min_length=1)]
    table: Table | None


def array_names(place: int, end: End) -> tuple[str, str]:
    """Those of a `Population`'s weights, and of its lines, which follow one another."""
    return f"witnesses/{place}/{end}/weight", f"witnesses/{place}/{end}/lines"


def weights_name(place: int, end: End) -> str:
    return f"witnesses/{place}/{end}/network"


def write_graph(graph: Graph | MarkedGraph) -> str:
    """dagitty's syntax, but with each quoted name as a JSON string."""
    return re.sub(JOINED_STRINGS, lambda name: json.dumps(unquoted(name[0]), ensure_ascii=False), str(graph))


def read_graph(text: str) -> Graph | MarkedGraph:
    return parse(re.sub(r'"(?:[^"\\]|\\.)*"', lambda name: quoted(json.loads(name[0], strict=False)), text))
