"""The bounds as a function of covariates: for new rows, as a table, and as a figure."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_any_real_numeric_dtype

from pyrobound.data import Column, Floats, Values, quantiles
from pyrobound.exports import Markup, as_text, format_bounds
from pyrobound.inference.margins import require_level
from pyrobound.report.plots import draw_band, draw_intervals, draw_panels
from pyrobound.report.policy import Policy
from pyrobound.report.wording import Wording, describe
from pyrobound.solution import ENDS
from pyrobound.subgroups.cells import Answer, Bins, CellBounds
from pyrobound.subgroups.function import BoundFunction, covariates_of
from pyrobound.subgroups.regression import MOST_BANDED
from pyrobound.subgroups.support import encode

# A table runs over this many values of a number, between this quantile and its mirror.
POINTS, TAIL = 21, 0.025
# A second number is held at these quantiles.
HELD = np.array([0.1, 0.5, 0.9])
# More panels than this are too small to read.
MOST_PANELS = 6

Places = Mapping[str, Sequence[Any]]


def _place(name: Any, value: Any) -> str:
    return f"{name}: {as_text(value)}"


class SubgroupBounds:
    """The bounds among the units with given values of `covariates`. `Bounds.by` makes one.

    >>> import pandas as pd, pyrobound as pb
    >>> data = pd.DataFrame({"sex": ["f"] * 4 + ["m"] * 4, "x": [0, 0, 1, 1] * 2, "y": [0, 1] * 4})
    >>> data["n"] = [400, 100, 50, 450, 250, 250, 250, 250]
    >>> found = pb.bound("sex -> {x y}; x -> y; x <-> y", data, pb.ace("x", "y"), counts="n").by("sex")
    >>> found.predict(pd.DataFrame({"sex": ["m", "f"]})).round(9).to_dict("list")
    {'lower': [-0.5, -0.15], 'upper': [0.5, 0.85]}
    """

    def __init__(self, result: Answer, covariates: Sequence[str], bins: Bins) -> None:
        self.covariates = covariates_of(result._problem, covariates)
        self._result, self._bins = result, bins
        self._columns = [result._problem.data.columns[name] for name in self.covariates]
        self._function = BoundFunction.of(result, self.covariates, bins)

    @property
    def notes(self) -> tuple[str, ...]:
        """How the bounds were worked out, and what they rest on beyond the result's own assumptions."""
        method = self._function.method
        if isinstance(method, CellBounds):
            alike = "The equations are linear, so the effect is the same for every unit."
            return (
                "Each subgroup was bounded by itself, and its bounds are for its average." if method.groups else alike,
            )
        smooth = "These are estimates from a regression of the scores, which assumes that the bounds vary smoothly."
        unrecorded = (
            f"{method.unrecorded:.2%} of the rows lack a covariate. They are assumed to be the same share of every "
            "subgroup."
        )
        return (smooth, *[unrecorded] * bool(method.unrecorded))

    def predict(self, frame: pd.DataFrame, confidence: float | None = None) -> pd.DataFrame:
        """`lower` and `upper` for each row, and with a level its confidence limits.

        A row without overlap, with a missing covariate, or beyond the data gets the no-assumptions bounds.
        """
        return self._frame(encode(frame, self._columns), frame.index, confidence, False)

    def to_frame(
        self,
        confidence: float | None = 0.95,
        *,
        simultaneous: bool = False,
        at: Places | None = None,
    ) -> pd.DataFrame:
        """A row for each level or bin, or for a grid of values, which `at` may list by covariate.

        With `simultaneous`, the confidence limits hold for all the rows at once.
        """
        if len(self.covariates) > MOST_BANDED:
            raise ValueError(
                f"A table or a figure takes one or two covariates, and these are {len(self.covariates)}. Name them, as "
                f"in by({self.covariates[0]!r}), or use predict."
            )
        for name in set(at or ()) - set(self.covariates):
            raise ValueError(
                f"at= names {name!r}, which is not among the covariates {list(self.covariates)}. Remove it."
            )
        labels, points = zip(*(self._axis(column, at or {}) for column in self._columns), strict=True)
        grid = (each.ravel() for each in np.meshgrid(*points, indexing="ij"))
        index = labels[0] if len(labels) == 1 else pd.MultiIndex.from_product(labels)
        return self._frame(dict(zip(self.covariates, grid, strict=True)), index, confidence, simultaneous)

    def _axis(self, column: Column, at: Places) -> tuple[pd.Index, Floats]:
        name, method, data = column.name, self._function.method, self._result._problem.data
        if name in at:
            labels = pd.Index(np.atleast_1d(np.array(at[name], object)).tolist(), name=name)
            return labels, encode(labels.to_frame(), [column])[name]
        for group in (
            each for each in (method.groups if isinstance(method, CellBounds) else ()) if each.column is column
        ):
            return group.labels, group.points
        if column.discrete:
            return pd.Index(column.levels, name=name), column.points
        seen = ~np.isnan(values := data.values[name])
        second = self._columns[0] is not column and not self._columns[0].discrete
        points = quantiles(values[seen], data.weight[seen], HELD if second else np.array([TAIL, 1 - TAIL]))
        points = points if second else np.linspace(points[0], points[1], POINTS)
        whole = bool((values[seen] % 1 == 0).all())
        points = np.unique(points.round(0 if whole else 2 - int(np.floor(np.log10(np.ptp(points) or column.spread)))))
        return pd.Index(points.astype(int) if whole else points, name=name), points

    def _frame(self, values: Values, index: pd.Index, level: float | None, simultaneous: bool) -> pd.DataFrame:
        found = dict(zip(ENDS, self._function(values), strict=True))
        if level is not None:
            require_level(level, "confidence")
            if not self._function.method.banded:
                raise ValueError(
                    f"Confidence limits need one or two covariates, and these are {len(self.covariates)}. Name them, "
                    f"as in by({self.covariates[0]!r}), or leave out confidence=."
                )
            found |= zip(
                (f"confidence_{end}" for end in ENDS), self._function(values, level, simultaneous), strict=True
            )
        return pd.DataFrame(found, index)

    def plot(
        self, ax: Any = None, confidence: float | None = 0.95, *, simultaneous: bool = False, at: Places | None = None
    ) -> Any:
        """A band along a number, and otherwise an interval for each level or bin.

        A band with a second covariate gets a panel for each of its values. `ax` and what is returned are then lists.
        """
        frame, words = self.to_frame(confidence, simultaneous=simultaneous, at=at).assign(status=""), self._words
        options: dict[str, Any] = {"level": confidence, "simultaneous": simultaneous, "null": words.null}
        values = [frame.index.unique(name) for name in self.covariates]
        numbers = [
            each
            for each, column in zip(values, self._columns, strict=True)
            if column.ordered and is_any_real_numeric_dtype(each) and len(each) > 2
        ]
        if not numbers:
            pairs = frame.index.to_frame().itertuples(index=False)
            frame.index = pd.Index([", ".join(map(_place, self.covariates, each)) for each in pairs])
            return draw_intervals(frame, str(words), ax=ax, **options)
        if len(values) == 1:
            return draw_band(frame, str(words), ax=ax, **options)
        (held,) = (each for each in values if each is not max(numbers, key=len))
        if len(held) > MOST_PANELS:
            raise ValueError(
                f"{held.name} has {len(held)} values, and a figure has up to {MOST_PANELS} panels. Choose some with "
                "at=."
            )
        panels = {_place(held.name, each): frame.xs(each, level=held.name) for each in held}
        return draw_panels(panels, str(words), ax, **options)

    def to_latex(
        self, confidence: float | None = 0.95, *, simultaneous: bool = False, at: Places | None = None, **options: Any
    ) -> str:
        """`to_frame` for a paper. The options are `digits`, `caption` and `label`, as for `Bounds.to_latex`."""
        return self._formatted("latex", confidence, simultaneous, at, options)

    def to_markdown(
        self, confidence: float | None = 0.95, *, simultaneous: bool = False, at: Places | None = None, **options: Any
    ) -> str:
        """The same table in Markdown."""
        return self._formatted("markdown", confidence, simultaneous, at, options)

    def _formatted(
        self, markup: Markup, level: float | None, simultaneous: bool, at: Places | None, options: dict[str, Any]
    ) -> str:
        frame = self.to_frame(level, simultaneous=simultaneous, at=at)
        options = {"caption": f"{self._words}, by {' and '.join(self.covariates)}"} | options
        return format_bounds(frame, markup, confidence=level, simultaneous=simultaneous, **options)

    @property
    def _words(self) -> Wording:
        return describe(self._result._problem.query)

    def policy(self, baseline: Any = None, depth: int = 2, maximize: bool = True) -> Policy:
        """The tree of rules whose worst-case gain over giving everyone `baseline` is greatest.

        The baseline is by default the query's control level. Set `maximize=False` if a lower outcome is better.
        """
        return Policy(self._result, self.covariates, self._bins, baseline, depth, maximize)

    def __repr__(self) -> str:
        return f"SubgroupBounds({self._result._problem.query}, by {', '.join(self.covariates)})"
