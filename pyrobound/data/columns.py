"""How one column is read: its kind, its levels, and the features that networks see of it."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pyrobound.deadline import check_deadline

# These two names are for readers. NumPy's stubs take weighted counts for integers, so exact types would not check.
Floats = NDArray[Any]
Ints = NDArray[Any]
Kind = Literal["binary", "categorical", "ordinal", "count", "continuous"]

# Rating scales and years of schooling have up to about this many values; past it, tables grow too sparse.
MOST_ORDINAL_LEVELS = 20
# More values than that are still levels if each has this many rows, since a table then beats any smoothing.
ROWS_PER_LEVEL, MOST_NUMBERS = 200, 500
# Each label is a feature of its own. A column with more than this is nearly always an identifier or free text.
MOST_LABELS = 2000
# This many quantiles stand for a longer column when its squashed values are scaled.
MOST_SQUASHED = 2**15
# Labels that stand for no answer. "Declined" alone may be a step of a scale, below "Same" and "Improved".
NO_ANSWER = re.compile(
    r"\b(refus\w+|declined to|missing|unknown|undetermined|skip(ped)?|invalid|ina?pp?(licable)?"
    r"|dk|niu|n/a|na|non-?response"
    r"|(do(es)? ?n.?t|did ?n.?t|can.?t|do not|does not|did not|cannot) (know|say|answer|remember|recall|choose|apply)"
    r"|no (answer|response|reply|data|information)|prefers? not|rather not"
    r"|not (applicable|answered|asked|ascertained|available|known|stated|reported|recorded|sure|in universe))\b",
    re.I,
)


def quantiles(values: Floats, weight: Floats, shares: Floats) -> Floats:
    """Weighted quantiles, each of them one of the values."""
    # The nudge keeps rounding in the sum of the weights from deciding a tie.
    shares = np.minimum(shares + 1e-10, 1)
    if weight.min() == weight.max():  # a plain sort is ten times as fast
        return np.sort(values)[np.ceil(shares * len(values)).astype(int) - 1]
    return np.quantile(values, shares, weights=weight, method="inverted_cdf")


@dataclass(frozen=True)
class Squash:
    """Nearly straight over the bulk of a column, and logarithmic in its tails. A sharper bend would bias slopes."""

    middle: float
    reach: float
    spread: float = 1.0

    @classmethod
    def fit(cls, values: Floats, share: Floats, spread: float) -> Squash:
        if len(values) > MOST_SQUASHED:
            share, weight = np.full(MOST_SQUASHED, 1 / MOST_SQUASHED), share
            values = quantiles(values, weight, share.cumsum() - share / 2)
        low, middle, high = quantiles(values, share, np.array([0.1, 0.5, 0.9]))
        bare = cls(middle, high - low or spread)
        return cls(bare.middle, bare.reach, float(np.sqrt(share @ bare(values) ** 2)) or 1.0)

    def __call__(self, values: Floats) -> Floats:
        return np.arcsinh((values - self.middle) / self.reach) / self.spread


@dataclass(frozen=True, eq=False)
class Column:
    """A column as it was read. Labels are held as codes, which index `levels`; numbers stay in the user's units."""

    name: str
    kind: Kind
    levels: tuple[Any, ...]  # empty for a count or a continuous column
    points: Floats  # the number that stands for each level, in rising order
    labelled: bool
    ordered: bool
    low: float
    high: float
    centre: float
    spread: float
    squash: Squash
    rank: Ints  # each level's place by frequency, so that nothing depends on what the labels are

    @property
    def discrete(self) -> bool:
        return bool(self.levels)

    def index(self, values: Floats) -> Ints:
        """The place in `levels` of each value, or of the level nearest to it."""
        return np.searchsorted((self.points[1:] + self.points[:-1]) / 2, values)

    def features(self, values: Floats) -> Floats:
        """Unit-free features. Heavy tails appear both as they are and squashed."""
        standard = ((values - self.centre) / self.spread)[:, None]
        if not self.discrete:
            return np.hstack([standard, self.squash(values)[:, None]]).astype(np.float32)
        marks = self.rank[self.index(values)][:, None] == np.arange(len(self.levels))
        if len(self.levels) <= 2:
            return marks[:, :1].astype(np.float32) * 2 - 1
        return np.hstack([marks, standard] if self.kind == "ordinal" else [marks]).astype(np.float32)

    def terms(self, values: Floats, by_level: bool = False) -> Floats:
        """Terms for a linear equation. A number stands for itself; labels get an indicator each, less the commonest."""
        if by_level or self.labelled or not self.ordered:
            return (self.rank[self.index(values)][:, None] == np.arange(1, len(self.levels))).astype(float)
        return ((values - self.centre) / self.spread)[:, None]

    def labels(self, values: Floats) -> Any:
        """Codes turned back into the user's labels."""
        if not self.labelled:
            return values
        if self.levels == (False, True):
            return values > 0.5
        return pd.Categorical.from_codes(self.index(values), list(self.levels), ordered=self.ordered)

    def describe(self) -> str:
        if not self.discrete:
            return f"{self.kind}, from {self.low:.6g} to {self.high:.6g}"
        shown = [repr(level) if self.labelled else f"{level:.6g}" for level in self.levels]
        if len(shown) > 6:
            shown[3:-1] = ["..."]
        return f"{self.kind}, with levels {(' < ' if self.kind == 'ordinal' else ', ').join(shown)}"


def read_column(
    name: str, series: pd.Series, weight: Floats, rows: float, kind: Kind | None, support: Sequence[float]
) -> tuple[Column, Floats]:
    """Read a column that stands for `rows` observations. A missing value comes back as NaN."""
    if kind is not None and kind not in get_args(Kind):
        raise ValueError(f"kinds= gives {name!r} the kind {kind!r}. Choose from {', '.join(get_args(Kind))}.")
    check_deadline()
    series = _without_arrow(series)
    values, labels, ordered = parse(name, series)
    seen = ~np.isnan(values) & (weight > 0)
    shown, mass = (np.ascontiguousarray(values), weight) if seen.all() else (values[seen], weight[seen])
    if not seen.any():
        raise ValueError(f"Column {name!r} has no values. Fill it in, or pass hidden=[{name!r}].")
    if np.isinf(values).any():
        raise ValueError(
            f"Column {name!r} has infinite values, first at index "
            f"{series.index[np.isinf(values).argmax()]!r}. Replace these values, or change the step that made them."
        )
    if labels:
        ordered = ordered and (kind is not None or not _ends_in_no_answer(labels, shown))
        points = np.arange(len(labels), dtype=float)
        found: Kind = "binary" if len(labels) <= 2 else "ordinal" if ordered else "categorical"
    else:
        points = np.unique(shown if seen.all() else values[~np.isnan(values)])
        if isinstance(series.dtype, pd.CategoricalDtype):
            points = np.union1d(points, series.cat.categories.to_numpy(float))
        if 0 < len(support) <= MOST_NUMBERS and np.isin(points, support).all():
            points = np.unique(np.asarray(support, dtype=float))
        found = _numeric_kind(points, shown, mass * rows)
        found = found if ordered or len(points) <= 2 else "categorical"
    kind = kind or found
    _check_kind(name, kind, points, bool(labels), ordered)
    share = mass / mass.sum()
    centre = float(share @ shown)
    spread = float(np.sqrt(share @ (shown - centre) ** 2)) or 1.0
    low, high = float(points[0]), float(points[-1])
    if kind in ("count", "continuous"):
        points = np.zeros(0)
    frequency = np.bincount(np.searchsorted(points, shown), share, len(points)) if len(points) else points
    rank = np.argsort(np.argsort(-frequency.round(12), kind="stable"))
    ordered = kind != "categorical" and (ordered or not labels)
    levels = labels or tuple(points.tolist())
    squash = Squash(0, 1) if levels else Squash.fit(shown, share, spread)
    return Column(name, kind, levels, points, bool(labels), ordered, low, high, centre, spread, squash, rank), values


def _without_arrow(series: pd.Series) -> pd.Series:
    """An Arrow dictionary is a Categorical. Arrow's own conversion fails on one that lists a null."""
    if not (isinstance(series.dtype, pd.ArrowDtype) and hasattr(arrow := series.dtype.pyarrow_dtype, "index_type")):
        return series
    chunks = series.array.__arrow_array__().chunks
    listed = pd.Index([level for chunk in chunks for level in chunk.dictionary.drop_null().to_pylist()]).unique()
    listed = listed if arrow.ordered else listed.sort_values()
    codes = [
        listed.get_indexer([*chunk.dictionary.to_pylist(), None])[chunk.indices.cast("int64").fill_null(-1)]
        for chunk in chunks
    ]
    return pd.Series(pd.Categorical.from_codes(np.concatenate(codes), listed, arrow.ordered), series.index)


def parse(name: str, series: pd.Series) -> tuple[Floats, tuple[Any, ...], bool]:
    """The values or codes, the labels if there are any, and whether they have an order."""
    series = _without_arrow(series)
    declared = isinstance(series.dtype, pd.CategoricalDtype)
    content = pd.api.types.infer_dtype(series.cat.categories if declared else series)
    ordered = not declared or bool(series.cat.ordered)
    if content in ("boolean", "integer", "floating", "mixed-integer-float", "decimal", "empty"):
        values = (series.astype(object) if declared else series).to_numpy(float, na_value=np.nan)
        return (values, (False, True), True) if content == "boolean" else (values, (), ordered)
    if content not in ("string", "interval"):
        raise ValueError(
            f"Column {name!r} holds {content} values, and only numbers, booleans and text labels can be read. "
            "Convert it, for example with pd.to_numeric or .astype(str); give dates as a number of days."
        )
    labelled = series.astype("category").cat
    labelled = labelled.remove_categories([label for label in labelled.categories if not str(label).strip()]).cat
    _check_labels(name, pd.Series(labelled.categories.astype(str)), declared)
    codes = labelled.codes.to_numpy(float)
    return np.where(codes < 0, np.nan, codes), tuple(labelled.categories), declared and ordered


def _ends_in_no_answer(labels: tuple[Any, ...], codes: Floats) -> bool:
    """Whether a label such as "Refused" is in use before or after the answers, where its rank measures nothing.

    `pd.read_stata` orders every labelled column by its codes. In the middle, "Not sure" is a step of the scale.
    """
    answers = [code for code, label in enumerate(labels) if not NO_ANSWER.search(str(label))]
    return len(labels) > 2 and bool(answers) and bool(codes.min() < answers[0] or codes.max() > answers[-1])


def _check_labels(name: str, labels: pd.Series, declared: bool) -> None:
    numeric = pd.to_numeric(labels.str.replace(r"[,$€£%\s]", "", regex=True), errors="coerce").notna()
    if not declared and numeric.mean() > 0.5:
        odd = labels[pd.to_numeric(labels, errors="coerce").isna()]
        raise ValueError(
            f"Column {name!r} holds numbers as text, such as {(odd if len(odd) else labels).iloc[0]!r}. Convert it "
            "with pd.to_numeric (or na_values=, decimal= and thousands= in read_csv), or with "
            ".astype('category') if these are labels."
        )
    if len(labels) > MOST_LABELS:
        raise ValueError(f"Column {name!r} has {len(labels)} labels, and the limit is {MOST_LABELS}. Group them.")
    alike = labels.groupby(labels.str.strip().str.casefold()).agg(list)
    if not declared and (twins := next((group for group in alike if len(group) > 1), None)):
        raise ValueError(
            f"Column {name!r} has the labels {twins}, which differ only in case or spaces. Merge them with "
            ".str.strip().str.lower(), or use .astype('category') if they really differ."
        )


def _numeric_kind(points: Floats, values: Floats, rows: Floats) -> Kind:
    whole = bool((points == points.round()).all())
    if len(points) <= 2:
        return "binary"
    if len(points) <= MOST_ORDINAL_LEVELS and (whole or 2 * len(points) <= rows.sum() + 0.5):
        return "ordinal"
    if len(points) <= MOST_NUMBERS and np.bincount(np.searchsorted(points, values), rows).min() >= ROWS_PER_LEVEL:
        return "ordinal"
    return "count" if whole and points[0] >= 0 else "continuous"


def _check_kind(name: str, kind: Kind, points: Floats, labelled: bool, ordered: bool) -> None:
    faults = {
        "it holds labels": labelled and kind in ("count", "continuous"),
        "its labels have no order; use pd.Categorical(..., ordered=True)": labelled
        and kind == "ordinal"
        and not ordered,
        f"it has {len(points)} values": len(points)
        > {"binary": 2, "count": np.inf, "continuous": np.inf}.get(kind, MOST_LABELS),
        "it has negative or fractional values": kind == "count" and (points[0] < 0 or (points % 1).any()),
    }
    for fault, present in faults.items():
        if present:
            raise ValueError(f"Column {name!r} cannot be read as {kind}: {fault}. Change the column or kinds=.")
