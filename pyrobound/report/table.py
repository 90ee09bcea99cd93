"""Several results side by side: a list of queries, assumptions added one by one, or a sweep of one number."""

from __future__ import annotations

import html
import math
import os
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any

import pandas as pd

from pyrobound.exports import Markup, as_text, format_bounds, interval_label, plain_html
from pyrobound.inference.margins import Cover
from pyrobound.inference.simultaneous import bonferroni_level, sup_t_level
from pyrobound.isolation import isolated
from pyrobound.query.curves import place_on_curve
from pyrobound.report.answer import wording
from pyrobound.report.bounds import Bounds, Refuted
from pyrobound.report.parameters import Marks, Parameter, place_marks
from pyrobound.report.plots import draw_band, draw_contour, draw_intervals, mark_sweep
from pyrobound.report.saving import label, save
from pyrobound.report.wording import Wording, describe_curve
from pyrobound.solution import ENDS

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclass(frozen=True, eq=False, repr=False)
class BoundsTable(Mapping[Hashable, Bounds | Refuted]):
    """Each entry is a `Bounds`, or the `Refuted` error that the data gave instead. A list's keys are its indices."""

    entries: Mapping[Hashable, Bounds | Refuted]
    labels: pd.Index  # what the rows are called; numbers are plotted as a band
    subject: str = ""  # the query, if all the rows share one

    def __getitem__(self, key: Hashable) -> Bounds | Refuted:
        return self.entries[key]

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)

    def _row_level(self, level: float, simultaneous: bool) -> float:
        """The level of each row's own interval."""
        if not simultaneous:
            return level
        most, found = bonferroni_level(level, len(self)), list(self.values())
        rows = [each for each in found if isinstance(each, Bounds) and each._posed and each.status != "unchecked"]
        if len(rows) < len(found):
            return most
        seed = next(each._posed.seed for each in rows if each._posed)
        with isolated():
            return min(most, sup_t_level(level, [(at._sampling, at._margins) for at in rows], seed))

    def confidence(self, level: float = 0.95, cover: Cover = "effect", *, simultaneous: bool = False) -> pd.DataFrame:
        """Each row's confidence interval. `simultaneous` ones hold in every row at once, in `level` of samples.

        >>> import pandas as pd, pyrobound as pb
        >>> data = pd.DataFrame({"x": [0, 0, 1, 1], "y": [0, 1, 0, 1], "n": [300, 200, 100, 400]})
        >>> table = pb.bound("x -> y; x <-> y", data, pb.dose_response("x", "y", [0, 1]), counts="n")
        >>> table.confidence(simultaneous=True).round(2).to_numpy().tolist()
        [[0.18, 0.73], [0.37, 0.92]]
        """
        level = self._row_level(level, simultaneous)
        rows = [each.confidence(level, cover) if isinstance(each, Bounds) else [math.nan] * 2 for each in self.values()]
        return pd.DataFrame(map(tuple, rows), index=self.labels, columns=list(ENDS))

    def to_frame(self, confidence: float | None = None, *, simultaneous: bool = False) -> pd.DataFrame:
        """A row for each entry. A refuted one has no bounds, and `stopped` names what the data contradict.

        With a level it holds the confidence intervals too, which may be `simultaneous`.
        """
        if simultaneous and confidence is None:
            raise ValueError("simultaneous=True is for confidence intervals. Give their level too: confidence=0.95.")
        level = None if confidence is None else self._row_level(confidence, simultaneous)
        blank = {"lower": math.nan, "upper": math.nan, "status": "refuted", "proven": False, "identified": False}
        rows = [
            each.to_frame(level).iloc[0].to_dict()
            if isinstance(each, Bounds)
            else {**blank, "stopped": each.constraint}
            for each in self.values()
        ]
        return pd.DataFrame(rows, index=self.labels)

    def _for_reader(self, confidence: float | None, simultaneous: bool) -> tuple[pd.DataFrame, Wording]:
        """The frame with its rows named in plain words, and what they share."""
        unchecked = any(isinstance(each, Bounds) and each.status == "unchecked" for each in self.values())
        frame = self.to_frame() if unchecked else self.to_frame(confidence, simultaneous=simultaneous)
        labels, subject = self._words()
        return frame.set_axis(labels), subject

    def _words(self) -> tuple[pd.Index, Wording]:
        solved = {at: each for at, each in enumerate(self.values()) if isinstance(each, Bounds) and each._posed}
        words, labels = {at: wording(each) for at, each in solved.items()}, self.labels
        if not solved:
            return labels, Wording(self.subject)
        (place, first), *_ = solved.items()
        if first.query == self.subject:
            # A ladder's step may compare the query with a number.
            short = "the estimand" if words[place].null is None else "the effect"
            return labels.map(lambda at: at.replace(first.query, short) if isinstance(at, str) else at), words[place]
        if self.subject and first._posed and (curve := place_on_curve(first._posed.query)):
            subject, axis = describe_curve(first._posed.query, curve[1])
            return labels.rename(axis), Wording(subject or self.subject)
        if self.subject:
            return labels, Wording(self.subject)
        what, among = (_common({getattr(each, part) for each in words.values()}) for part in ("what", "among"))
        # A refuted row's query is not kept, so it may not share the others' words.
        shared = Wording(what, among) if what and len(solved) == len(self) else Wording("")
        if all(isinstance(labels[at], str) and labels[at] == each.query for at, each in solved.items()):
            subgroups = shared.what and not shared.among and len(self) > 1
            names = {at: _capital(each.among or "all") if subgroups else str(each) for at, each in words.items()}
            labels = pd.Index([names.get(at, name) for at, name in enumerate(labels)])
        nulls = {each.null for each in words.values()}
        return labels, replace(shared, null=nulls.pop() if len(nulls) == 1 else None)

    def _parameters(self) -> list[Parameter]:
        """What each level of the labels stands for, where they are numbers that an assumption takes."""
        found = []
        for place, name in enumerate(self.labels.names):
            pairs = zip(self.labels.get_level_values(place), self.values(), strict=True)
            found.append(
                Parameter.of(
                    name, [(at, each._posed) for at, each in pairs if isinstance(each, Bounds) and each._posed]
                )
            )
        return found

    def plot(self, ax: Axes | None = None, confidence: float | None = 0.95, *, simultaneous: bool = False) -> Axes:
        """A band over three or more doses or other numbers, and otherwise an interval for each row."""
        frame, subject = self._for_reader(confidence, simultaneous)
        numbers = pd.api.types.is_any_real_numeric_dtype(self.labels) and all(map(math.isfinite, self.labels))
        if numbers and len(self) > 2:
            return draw_band(frame, str(subject), confidence, ax, simultaneous, subject.null)
        if numbers and frame.index.name:
            frame.index = pd.Index([f"{frame.index.name} = {as_text(at)}" for at in frame.index])
        return draw_intervals(frame, str(subject), confidence, ax, simultaneous, subject.null)

    def to_latex(
        self,
        confidence: float | None = 0.95,
        *,
        simultaneous: bool = False,
        digits: int | None = None,
        caption: str | None = None,
        label: str | None = None,
    ) -> str:
        """The bounds and their confidence intervals, rounded outward, as a table that needs booktabs.

        The caption is by default the query in words. With `caption=""` the table is a bare tabular.
        """
        return self._formatted("latex", confidence, simultaneous, caption, digits=digits, label=label)

    def to_markdown(
        self,
        confidence: float | None = 0.95,
        *,
        simultaneous: bool = False,
        digits: int | None = None,
        caption: str | None = None,
    ) -> str:
        """The same table in Markdown."""
        return self._formatted("markdown", confidence, simultaneous, caption, digits=digits)

    def _formatted(
        self, markup: Markup, confidence: float | None, simultaneous: bool, caption: str | None, **options: Any
    ) -> str:
        frame, subject = self._for_reader(confidence, simultaneous)
        if isinstance(self, Sweep | Contour):
            frame = frame.rename_axis([each.heading for each in self._parameters()])
        caption = str(subject) if caption is None else caption
        return format_bounds(
            frame, markup, confidence=confidence, simultaneous=simultaneous, caption=caption, **options
        )

    def save(self, path: str | os.PathLike[str], witnesses: bool = False) -> None:
        """Write a file for `pyrobound.load`. It holds no row of the data, unless `witnesses` are asked for."""
        entries = ((at, "") if isinstance(at, Bounds) else (at.nearest, at.constraint) for at in self.values())
        keys, labels = ([label(each) for each in names] for names in (self.entries, self.labels))
        table = {"keys": keys, "labels": labels, "name": self.labels.name, "subject": self.subject}
        save(path, entries, witnesses, table | {"sweep": None} | self._saved)

    @property
    def _saved(self) -> dict[str, Any]:
        """What a file holds beyond the rows."""
        return {}

    @property
    def _verdicts(self) -> list[str]:
        return []

    def _repr_html_(self) -> str:
        subject, *verdicts = (f"<p>{html.escape(text)}</p>" * bool(text) for text in (self.subject, *self._verdicts))
        rows = self.to_frame()[["lower", "upper", "status", "proven"]].to_html()
        return plain_html("".join([subject, rows, *verdicts]))

    def __repr__(self) -> str:
        rows = self.to_frame()[["lower", "upper", "status"]].to_string()
        return "\n".join(filter(None, [self.subject, rows, *self._verdicts]))


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Sweep(BoundsTable):
    """`tipping_point` is where the bounds first include `threshold`, or NaN if that happens nowhere in the sweep.

    `confidence_tipping_point` is the same for their confidence interval, and is the number to publish. Under `Linear`,
    `robustness` also gives `classical_tipping_point`, for a two-sided t test with independent, homoskedastic errors.
    """

    threshold: float
    tipping_point: float
    verdict: str
    confidence_tipping_point: float = math.nan
    confidence_verdict: str = ""
    classical_tipping_point: float = math.nan
    _level: float | None = field(default=None, kw_only=False)  # of the confidence tipping point; files do not hold it

    @property
    def _saved(self) -> dict[str, Any]:
        return {"sweep": {each.name: getattr(self, each.name) for each in fields(self) if each.kw_only}}

    @property
    def _verdicts(self) -> list[str]:
        return [self.verdict, self.confidence_verdict]

    def plot(
        self,
        ax: Axes | None = None,
        confidence: float | None = 0.95,
        marks: Marks | None = None,
        *,
        simultaneous: bool = False,
    ) -> Axes:
        """The sensitivity curve, with its tipping points.

        `marks` is a `Calibration`, whose five strongest covariates are marked; or a dict of numbers, or of assumptions
        such as those from `Calibration.like`.
        """
        (parameter,) = self._parameters()
        places = {} if marks is None else {name: at for name, (at,) in place_marks(marks, [parameter]).items()}
        frame, subject = self._for_reader(confidence, simultaneous)
        frame = frame[[math.isfinite(at) for at in self.labels]].rename_axis(parameter.title)
        ax = draw_band(frame, str(subject), confidence, ax, simultaneous, self.threshold)
        tips = {f"Bounds reach {self.threshold:g}": self.tipping_point}
        # The second tipping point belongs only with the intervals that it was found for.
        if confidence is not None and not simultaneous and self._level in (None, confidence):
            name = interval_label(confidence, noun="limits") if self._level else "Confidence limits"
            tips[f"{name} reach {self.threshold:g}"] = self.confidence_tipping_point
        mark_sweep(ax, tips, places)
        return ax


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Contour(BoundsTable):
    """The bounds on a grid of two numbers, whose pairs are the keys."""

    threshold: float

    @property
    def _saved(self) -> dict[str, Any]:
        return {"contour": {"threshold": self.threshold, "names": tuple(self.labels.names)}}

    def plot(
        self,
        ax: Axes | None = None,
        confidence: float | None = 0.95,
        marks: Marks | None = None,
        *,
        simultaneous: bool = False,
    ) -> Axes:
        """Contours of the bound nearer to `threshold`, with lines where it and its confidence limit reach that.

        `marks` is a `Calibration`, whose five strongest covariates are marked; or a dict of pairs of numbers, or of
        assumptions such as those from `Calibration.like`.
        """
        parameters = self._parameters()
        places = {} if marks is None else place_marks(marks, parameters)
        frame, subject = self._for_reader(confidence, simultaneous)
        frame = frame.rename_axis([each.title for each in parameters])
        return draw_contour(frame, str(subject), self.threshold, confidence, places, ax, simultaneous)


def _common(texts: set[str]) -> str:
    return texts.pop() if len(texts) == 1 else ""


def _capital(text: str) -> str:
    return text[:1].upper() + text[1:]
