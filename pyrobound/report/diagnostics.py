"""What a referee asks of the nuisance fits: their accuracy, overlap, balance and effective sample size."""

from __future__ import annotations

import collections
import html
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import pandas as pd

from pyrobound.data import Column, Data, Floats, quantiles
from pyrobound.data.nuisances import Prediction, Weighting, level_name
from pyrobound.exports import plain_html
from pyrobound.isolation import isolated
from pyrobound.problem import Problem
from pyrobound.report import diagnostic_plots
from pyrobound.report.plots import LABEL_WIDTH
from pyrobound.solution import ENDS, Solution
from pyrobound.subgroups.scores import why_no_scores

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Record = TypeVar("Record", Prediction, Weighting)

PROPENSITY_QUANTILES = {"min": 0.0, "1%": 0.01, "median": 0.5, "99%": 0.99, "max": 1.0}
# The rows of the balance table that are printed.
MOST_PRINTED = 10
NO_FITS = (
    "These bounds use no fitted regression or propensity: they come from the rows themselves, or from the frequencies "
    "of their cells. So there are no fits or weights to check."
)
ONLY_EQUATIONS = (
    "These bounds rest on an assumed equation, whose fit is not shown here, and on no propensity weights. So there "
    "are no held-out fits or weights to check."
)


class Diagnostics:
    """The cross-fitted regressions and the weights that a result's bounds use. Nothing is fitted again.

    Where there are none, the tables are empty and printing says why.

    >>> import numpy as np, pandas as pd, pyrobound as pb
    >>> c, noise, lot = np.random.default_rng(0).normal(size=(3, 300))
    >>> data = pd.DataFrame({"c": c, "x": c / 2 + lot > 0}).assign(y=lambda rows: rows.x + c + noise)
    >>> found = pb.bound("c -> {x y}; x -> y", data, pb.ace("x", "y"), repeats=1).diagnostics
    >>> list(found.fits.index)
    ['P(x=True)', 'E[y]']
    """

    def __init__(self, problem: Problem, solution: Solution) -> None:
        self._problem, self._solution = problem, solution
        with isolated():
            found = [record for each in solution.fits for record in each()]
        self._predictions = _named(each for each in found if isinstance(each, Prediction))
        self._weightings = _named(each for each in found if isinstance(each, Weighting))

    @cached_property
    def rows(self) -> pd.DataFrame:
        """Held-out predictions, weights, overlap and scores, under the index of the user's frame.

        A row that a fit did not use has missing values there.
        """
        problem, solution, found = self._problem, self._solution, dict[str, Any]()
        records = problem.data.units.records
        assert records is not None
        for (name, copy), fit in self._predictions.items():
            for title, values in {name: fit.predicted, **fit.under}.items():
                found[title + copy] = _by_record(fit.data, values, records)
        for (name, copy), each in self._weightings.items():
            found[f"weight for {name}{copy}"] = _by_record(each.data, np.sum([*each.arms.values()], axis=0), records)
            if each.lacking is not None:
                share = _by_record(each.data, each.lacking, records)
                found[f"overlap for {name}{copy}"] = pd.arrays.BooleanArray(share == 0, np.isnan(share))
        if solution.conditional and not why_no_scores(problem, ()):
            with isolated():
                scores = solution.conditional()
            for end, values in zip(ENDS, scores.values, strict=True):
                found[f"{end} score"] = _by_record(scores.data, values, records)
        return pd.DataFrame(found, index=records.index)

    @cached_property
    def fits(self) -> pd.DataFrame:
        """How well each fit predicts rows that it did not see. `auc` is for probabilities."""
        from sklearn.metrics import roc_auc_score  # it takes longer to load than most bounds take

        found = {}
        for key, fit in self._predictions.items():
            seen = ~np.isnan(fit.observed + fit.predicted)
            weight, observed, predicted = fit.data.weight[seen], fit.observed[seen], fit.predicted[seen]
            error, variance = np.average((observed - predicted) ** 2, weights=weight), _moments(observed, weight)[1]
            binary = np.array_equal(np.unique(observed), [0, 1])
            auc = roc_auc_score(observed, predicted, sample_weight=weight) if binary else np.nan
            found["".join(key)] = [1 - error / variance if variance else np.nan, np.sqrt(error), auc]
        given = [", ".join(sorted(each.inputs)) for each in self._predictions.values()]
        return _table(found, ["fit"], ["r2", "rmse", "auc"]).assign(given=given)

    @cached_property
    def overlap(self) -> pd.DataFrame:
        """For each arm, its propensity over the units that it stands for, and the share of those without overlap."""
        found = {}
        for (_, copy), each in self._weightings.items():
            weight = each.data.weight * each.target
            lacking = np.nan if each.lacking is None else weight @ each.lacking / weight.sum()
            for arm, values in each.propensities.items():
                spread = quantiles(values[weight > 0], weight[weight > 0], np.array([*PROPENSITY_QUANTILES.values()]))
                found[arm + copy] = [*spread, lacking]
        return _table(found, ["arm"], [*PROPENSITY_QUANTILES, "without overlap"])

    @cached_property
    def effective_sample_size(self) -> pd.DataFrame:
        """Kish's formula, by arm, before and after weighting. Survey weights count in both; a cluster is one unit."""
        found = {
            arm + copy: [_kish(each.data, weight > 0), _kish(each.data, weight)]
            for (_, copy), each in self._weightings.items()
            for arm, weight in each.arms.items()
            if weight.any()
        }
        return _table(found, ["arm"], ["before", "after"])

    @cached_property
    def balance(self) -> pd.DataFrame:
        """Standardised mean differences before and after weighting, of each arm against the first.

        A lone arm is set against the units that it stands for. A continuous treatment has no arms: it has its
        correlation with each covariate, and then that of its held-out residual.
        """
        found: dict[tuple[str, str], Any] = {}
        for (_, copy), each in self._weightings.items():
            found |= {(comparison + copy, term): pair for comparison, term, pair in _differences(each)}
        for (_, copy), fit in self._predictions.items():
            found |= {(f"correlation with {fit.variable}{copy}", term): pair for term, pair in _correlations(fit)}
        return _table(found, ["comparison", "covariate"], ["before", "after"])

    def plot(self) -> Figure:
        """Overlap, balance and each fit's calibration, in one figure."""
        self._require(self._predictions or self._weightings, "fits")
        fits = {"".join(key): each for key, each in self._predictions.items()}
        return diagnostic_plots.draw_all(self._overlaps, self.balance, self._measure, fits)

    def plot_overlap(self, ax: Axes | None = None) -> Axes:
        """The propensity in each arm, or a continuous treatment against its prediction."""
        self._require(self._overlaps, "propensities")
        return diagnostic_plots.draw_overlap(self._overlaps[0], ax)

    def plot_balance(self, ax: Axes | None = None) -> Axes:
        """Each covariate's largest imbalance, before and after weighting."""
        self._require(len(self.balance), "weighted covariates")
        return diagnostic_plots.draw_balance(self.balance, self._measure, ax)

    @property
    def _overlaps(self) -> list[Weighting | Prediction]:
        weighted = [each for each in self._weightings.values() if each.propensities]
        return [*weighted, *(each for each in self._predictions.values() if each.covariates)]

    @property
    def _measure(self) -> str:
        """What the balance table holds."""
        kinds = {
            "standardised mean difference": any(each.covariates for each in self._weightings.values()),
            "correlation with the treatment": any(each.covariates for each in self._predictions.values()),
        }
        return " or ".join(name for name, present in kinds.items() if present)

    @property
    def _absence(self) -> str:
        """Why there is nothing to show, if that is so."""
        if self._predictions or self._weightings:
            return ""
        limits = self._problem.restrictions
        equations = limits.linear or limits.additive or limits.kept or limits.polynomials
        return ONLY_EQUATIONS if equations and not self._solution.proven else NO_FITS

    def _require(self, present: object, what: str) -> None:
        if not present:
            raise ValueError(f"There are no {what} to plot. {self._absence or 'Print the diagnostics for the rest.'}")

    @property
    def _tables(self) -> dict[str, pd.DataFrame]:
        worst = self.balance.sort_values("after", key=np.abs, ascending=False).head(MOST_PRINTED)
        part = f", the {MOST_PRINTED} worst of {len(self.balance)}" * (len(self.balance) > MOST_PRINTED)
        found = {
            "Held-out accuracy": self.fits.round(3).assign(
                given=[textwrap.shorten(each, LABEL_WIDTH) for each in self.fits["given"]]
            ),
            "Overlap: the propensity of each arm": self.overlap.round(3),
            "Effective sample size": self.effective_sample_size.round(1),
            f"Balance: {self._measure}{part}": worst.round(3),
        }
        return {title: table for title, table in found.items() if len(table)}

    def __repr__(self) -> str:
        return self._absence or "\n\n".join(f"{title}\n{at.to_string(na_rep='')}" for title, at in self._tables.items())

    def _repr_html_(self) -> str:
        tables = (f"<p>{title}</p>{table.to_html(na_rep='')}" for title, table in self._tables.items())
        return plain_html(html.escape(self._absence) or "".join(tables))


def _named(records: Iterable[Record]) -> dict[tuple[str, str], Record]:
    """Each distinct record, by its name and a number that tells it from earlier ones of that name."""
    groups = collections.defaultdict[str, list[Record]](list)

    def numbers(record: Record) -> Sequence[Floats]:
        return [record.predicted] if isinstance(record, Prediction) else [*record.arms.values()]

    for record in records:
        if not any(np.array_equal(numbers(record), numbers(each), equal_nan=True) for each in groups[record.name]):
            groups[record.name].append(record)
    return {
        (name, f" ({place})" * (place > 1)): each
        for name, group in groups.items()
        for place, each in enumerate(group, 1)
    }


def _table(rows: dict[Any, Any], index: Sequence[str], columns: Sequence[str]) -> pd.DataFrame:
    labels = pd.MultiIndex.from_tuples(rows, names=index) if len(index) > 1 else pd.Index([*rows], name=index[0])
    return pd.DataFrame([*rows.values()], labels, columns, float)


def _by_record(data: Data, values: Floats, records: pd.Series) -> Floats:
    """From the rows of `data` to all the user's `records`, of which those may be pieces, some, or some studies'."""
    own, length = data.units.records, data.units.length
    assert own is not None
    # The last place stays empty, for the records with no weight.
    mass, total = (np.bincount(data.origin, each, length + 1) for each in (data.weight, data.weight * values))
    means = np.divide(total, mass, out=np.full(length + 1, np.nan), where=mass > 0)[own.to_numpy()]
    if len(own) == len(records):
        return means
    found = np.full(len(records), np.nan)
    found[records.index.get_level_values(0).isin(own.index.get_level_values(0))] = means
    return found


def _kish(data: Data, factor: Floats) -> float:
    units = data.units
    totals = units.membership @ np.bincount(data.origin, data.weight * factor, units.length)
    return float(totals.sum() ** 2 / ((totals**2 / units.repeats).sum() or 1))


def _moments(values: Floats, weight: Floats) -> tuple[float, float]:
    """The mean and the variance."""
    share = weight / (weight.sum() or np.nan)
    return (mean := float(share @ values)), float(share @ (values - mean) ** 2)


def _terms(column: Column, values: Floats) -> Iterator[tuple[str, Floats]]:
    """A number stands for itself. Labels get an indicator each, and of two the last speaks for both."""
    if column.ordered and not column.labelled:
        yield column.name, values
    else:
        for at in column.points[-1 if len(column.points) == 2 else 0 :]:
            yield level_name(column, at), 1.0 * (values == at)


def _covariates(data: Data, names: Iterable[str]) -> Iterator[tuple[str, Floats]]:
    for name in sorted(names):
        yield from _terms(data.columns[name], data.filled.values[name])


def _differences(weighting: Weighting) -> Iterator[tuple[str, str, Floats]]:
    """Both are over the pooled standard deviation before weighting. After it, only rows with overlap count."""
    data, arms = weighting.data, list(weighting.arms.items())
    (base, reference), *others = arms if len(arms) > 1 else [("its target", weighting.target), *arms]
    kept = data.weight if weighting.lacking is None else data.weight * ~weighting.lacking
    for term, values in _covariates(data, weighting.covariates):
        mean, variance = _moments(values, data.weight * (reference > 0))
        weighted = _moments(values, kept * reference)[0]
        for arm, weight in others:
            own_mean, own_variance = _moments(values, data.weight * (weight > 0))
            gaps = np.array([own_mean - mean, _moments(values, kept * weight)[0] - weighted])
            # A covariate that is constant within each arm has only its spread over all the rows.
            pooled, whole = (variance + own_variance) / 2, _moments(values, data.weight)[1]
            if np.ptp(values) and not np.isnan(pooled):
                yield f"{arm} against {base}", term, gaps / np.sqrt(pooled if pooled > 1e-12 * whole else whole)


def _correlations(fit: Prediction) -> Iterator[tuple[str, list[float]]]:
    for term, values in _covariates(fit.data, fit.covariates):
        if np.ptp(values):
            products = np.cov([values, fit.observed, fit.observed - fit.predicted], aweights=fit.data.weight)
            yield term, [products[0, at] / (np.sqrt(products[0, 0] * products[at, at]) or 1) for at in (1, 2)]
