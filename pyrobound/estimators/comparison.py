"""The usual point estimates of an average effect, to set beside its bounds."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import linalg, special

from pyrobound.data import Data, Floats, Kind
from pyrobound.equations.reduced_form import ReducedForm
from pyrobound.estimators import propensity
from pyrobound.estimators.arguments import encode_levels, listed, read_records, require_share
from pyrobound.estimators.instruments import reduced_form, slope_estimate, slope_limits, solve
from pyrobound.estimators.regression import Estimate, estimate, least_squares, logistic
from pyrobound.fitting.bases import COLLINEAR
from pyrobound.fitting.flexible import basis, beyond, residual
from pyrobound.fitting.records import Inapplicable, Records
from pyrobound.graphs.adjustment import is_adjustment_set, projected
from pyrobound.graphs.instruments import Instruments, find_instruments
from pyrobound.graphs.mixed import Graph
from pyrobound.model import read
from pyrobound.solution import Interval


@dataclass(frozen=True)
class Baseline:
    """One method's answer. Where it does not apply the numbers are NaN, and `note` says why."""

    method: str
    estimate: float
    standard_error: float
    lower: float
    upper: float
    assumes: str
    note: str

    @property
    def applies(self) -> bool:
        return not math.isnan(self.estimate)


@dataclass(frozen=True, repr=False)
class Baselines(Mapping[str, Baseline]):
    """A `Baseline` for each method, by its name. `lower` and `upper` are confidence limits at `level`."""

    rows: tuple[Baseline, ...]
    level: float
    covariates: tuple[str, ...]

    def __getitem__(self, method: str) -> Baseline:
        return {row.method: row for row in self.rows}[method]

    def __iter__(self) -> Iterator[str]:
        return (row.method for row in self.rows)

    def __len__(self) -> int:
        return len(self.rows)

    def to_frame(self) -> pd.DataFrame:
        """A row for each method."""
        return pd.DataFrame(self.rows).set_index("method")

    def __repr__(self) -> str:
        table = self.to_frame().drop(columns="assumes")
        return table.to_string(float_format="{:.4g}".format, index_names=False)


def baselines(
    graph: Any,
    data: pd.DataFrame | Data,
    treatment: str,
    outcome: str,
    treated: Any = None,
    control: Any = None,
    *,
    covariates: str | Sequence[str] | None = None,
    level: float = 0.95,
    counts: str | None = None,
    weights: str | None = None,
    cluster: str | None = None,
    kinds: Mapping[str, Kind] | None = None,
) -> Baselines:
    """Estimate `ace(treatment, outcome, treated, control)` by regression, by the propensity score and by instruments.

    Args:
        graph: A `Graph`, a networkx graph or text. It gives the instruments, and says whether adjusting is enough.
        data: A DataFrame; or `Data` that were read before, with their weights and clusters.
        covariates: What to adjust for. By default, the causes of the treatment or the outcome that the treatment does
            not affect, less the instruments. That is an adjustment set whenever the graph has one.
        level: The confidence level.

    The other options are those of `bound`.

    >>> cells = {"z": [0, 0, 0, 1, 1, 1], "x": [0, 0, 1, 0, 1, 1], "y": [0, 1, 1, 0, 0, 1]}
    >>> data = pd.DataFrame({**cells, "n": [50, 30, 20, 20, 10, 70]})
    >>> baselines("z -> x -> y; x <-> y", data, "x", "y", counts="n").to_frame().estimate.round(3).to_dict()
    {'linear regression': 0.6, 'logistic regression': 0.6, 'propensity score': 0.6, 'instrument': 0.333}
    """
    require_share("level", level)
    named = [] if covariates is None else listed(covariates)
    if isinstance(data, Data) and (counts or weights or cluster or kinds):
        raise ValueError("Data that were read before take no counts=, weights=, cluster= or kinds=. Pass the frame.")
    whole = graph if isinstance(data, Data) else read(graph, data).graph
    graph = projected(whole, frozenset([treatment]), frozenset([outcome]), frozenset(named))
    records = (
        Records.of(data)
        if isinstance(data, Data)
        else read_records(data, {"graph": graph.observed}, counts, weights, cluster, kinds)
    )
    # A cause of the treatment is no effect of it, and what follows from it is of no use as an instrument or a control.
    earlier = graph.subgraph(set(graph.observed) - (graph.descendants(outcome) - graph.ancestors(treatment, outcome)))
    found = find_instruments(earlier, treatment, [outcome], list(records.data.columns), [outcome])
    given = tuple(sorted(_covariates(graph, treatment, outcome, found) if covariates is None else named))
    methods = _Methods(records, treatment, outcome, encode_levels(records.column(treatment), treated, control), given)

    ignorable = f"no confounding given {', '.join(given)}" if given else "no confounding"
    doubt = "" if is_adjustment_set(graph, treatment, outcome, given) else "The graph does not justify this adjustment."
    valid = ", ".join(sorted(found.moving)) + (f" given {', '.join(sorted(found.controls))}" * bool(found.controls))
    score = "a normal dose" if methods.dosed else "a logistic propensity"
    column = records.column(treatment)
    inside = all(column.low <= each <= column.high for each in methods.levels)
    outside = "" if inside else "A treatment level lies outside the observed range."

    def row(method: str, assumes: str, work: Callable[[], tuple[Estimate, str]]) -> Baseline:
        try:
            result, note = work()
        except Inapplicable as reason:
            return Baseline(method, math.nan, math.nan, math.nan, math.nan, assumes, str(reason))
        limits = result.confidence(level)
        return Baseline(method, result.value, result.standard_error, *limits, assumes, f"{note} {outside}".strip())

    rows = (
        row("linear regression", f"{ignorable}; a linear outcome", lambda: (methods.linear(), doubt)),
        row("logistic regression", f"{ignorable}; linear log odds", lambda: (methods.logistic(), doubt)),
        row("propensity score", f"{ignorable}; {score}; a quadratic outcome", lambda: (methods.scored(), doubt)),
        row(
            "instrument",
            f"a valid instrument{f' ({valid})' * bool(valid)}; a linear effect, the same for every unit",
            lambda: methods.instrumented(found),
        ),
    )
    return Baselines(rows, level, given)


def _covariates(graph: Graph, treatment: str, outcome: str, instruments: Instruments) -> frozenset[str]:
    """Adjusting for an instrument only adds variance, and magnifies any bias."""
    every = graph.ancestors(treatment, outcome) - graph.descendants(treatment) - {outcome}
    fewer = every - {*instruments.moving, *instruments.idle}
    spoilt = is_adjustment_set(graph, treatment, outcome, every) > is_adjustment_set(graph, treatment, outcome, fewer)
    return every if spoilt else fewer


@dataclass(frozen=True, eq=False)
class _Methods:
    records: Records
    treatment: str
    outcome: str
    levels: tuple[float, float]
    covariates: tuple[str, ...]

    @property
    def dosed(self) -> bool:
        """Whether the treatment is a number with more than two values."""
        column = self.records.column(self.treatment)
        return column.ordered and not column.labelled and column.kind != "binary"

    def _design(self, names: Sequence[str]) -> tuple[Floats, Floats, Floats]:
        """A basis of these columns, the treatment's terms, and those terms at the two levels."""
        records, weight = self.records, self.records.weight
        given, doses = basis([records.terms(names)], weight), records.terms([self.treatment])
        asked = records.column(self.treatment).terms(np.array(self.levels))
        if not _spans(np.sqrt(weight)[:, None] * residual(doses, given, weight), asked[0] - asked[1]):
            raise Inapplicable(f"{self.treatment!r} does not vary between these levels once the covariates are given.")
        return given, doses, asked

    def linear(self) -> Estimate:
        (given, doses, asked), weight = self._design(self.covariates), self.records.weight
        outcomes, step = residual(self.records.numbers(self.outcome), given, weight), asked[0] - asked[1]
        fit = least_squares(outcomes, residual(doses, given, weight), weight)
        return estimate(self.records, fit.coefficients @ step, fit.influence @ step, given.shape[1] + doses.shape[1])

    def logistic(self) -> Estimate:
        """The difference in risk, averaged over the covariates, so that it is on the scale of the bounds."""
        records, weight, column = self.records, self.records.weight, self.records.column(self.outcome)
        if len(column.levels) != 2:
            raise Inapplicable(f"{self.outcome!r} is not binary.")
        event, (given, doses, asked) = records.numbers(self.outcome) == column.high, self._design(self.covariates)
        terms = np.hstack([given, doses])
        fit = logistic(event, terms, weight)
        if np.abs(special.expit(terms @ fit.coefficients) - event).max() < 1e-4:
            raise Inapplicable(f"{self.outcome!r} can be predicted perfectly, so its log odds are infinite.")
        arms = [np.hstack([given, np.broadcast_to(level, doses.shape)]) for level in asked]
        risks = [special.expit(arm @ fit.coefficients) for arm in arms]
        slopes = [(weight * risk * (1 - risk)) @ arm for risk, arm in zip(risks, arms, strict=True)]
        each, size = risks[0] - risks[1], column.high - column.low
        influence = each - weight @ each + fit.influence @ (slopes[0] - slopes[1])
        return estimate(records, size * weight @ each, size * influence, terms.shape[1])

    def scored(self) -> Estimate:
        method = propensity.for_doses if self.dosed else propensity.for_levels
        outcomes, given = self.records.numbers(self.outcome), self._design(self.covariates)[0]
        return method(self.records, self.treatment, outcomes, given, *self.levels)

    def instrumented(self, found: Instruments) -> tuple[Estimate, str]:
        if not found.moving:
            raise Inapplicable("The graph has no instrument.")
        records, weight = self.records, self.records.weight
        (given, doses, asked), terms = self._design(found.controls), records.terms(found.moving)
        movers = beyond(terms, given, weight)
        if not _spans((movers.T * weight) @ doses, asked[0] - asked[1]):
            raise Inapplicable(f"The instruments fail the rank condition for {self.treatment!r}.")
        outcomes = records.numbers(self.outcome)
        strengths = [solve(records, dose, outcomes, terms, given).strength for dose in doses.T if np.ptp(dose)]
        least = min(strengths, key=lambda each: each.effective_f)
        note = f"The instrument is weak (F = {least.effective_f:.1f}), so the estimate may be far off." * least.weak
        # Only the mixes of the treatment's terms that the instruments move have slopes.
        _, sizes, mixes = np.linalg.svd((movers.T * weight) @ doses, full_matrices=False)
        mixes = mixes[sizes > COLLINEAR]
        form, units = reduced_form(records, outcomes, doses @ mixes.T, terms, given)
        form, gradient = form.for_outcome(records.column(self.outcome)), units * (mixes @ (asked[0] - asked[1]))
        effect = slope_estimate(records, form, gradient)
        return _Instrumented(*astuple(effect), form=form, gradient=gradient), note


@dataclass(frozen=True, kw_only=True)
class _Instrumented(Estimate):
    """A sum of two-stage slopes, with limits that hold when the instruments are weak."""

    form: ReducedForm
    gradient: Floats

    def confidence(self, level: float = 0.95) -> Interval:
        return slope_limits(self.form, self.gradient, level)


def _spans(rows: Floats, wanted: Floats) -> bool:
    """Whether `wanted` is a combination of the rows, so that regression on them gives that contrast."""
    _, sizes, directions = np.linalg.svd(rows, full_matrices=False)
    kept = directions[sizes > COLLINEAR]
    return bool(len(kept) and linalg.norm(wanted - kept.T @ (kept @ wanted)) <= 1e-6 * linalg.norm(wanted))
