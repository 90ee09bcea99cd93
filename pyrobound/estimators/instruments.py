"""Two-stage least squares, with first-stage diagnostics and confidence sets that are robust to weak instruments.

    y = b x + controls + e,    E[z e] = 0,    estimate = (x' P x)^-1 x' P y

P projects on the instruments z, after the controls are partialled out.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pandas as pd
from scipy import linalg, special

from pyrobound.data import Floats, Kind
from pyrobound.equations.anderson_rubin import accepted_slopes, least_statistic
from pyrobound.equations.likelihood_ratio import confidence_limits
from pyrobound.equations.linear import WEAK_INSTRUMENT
from pyrobound.equations.reduced_form import ReducedForm
from pyrobound.estimators.arguments import listed, read_records, require_share
from pyrobound.estimators.regression import Estimate, freedom, sandwich
from pyrobound.fitting.bases import COLLINEAR
from pyrobound.fitting.flexible import basis, beyond, flexible_terms
from pyrobound.fitting.records import Inapplicable, Records
from pyrobound.solution import Interval

Errors = Literal["robust", "classical"]

# Each first stage then learns from four fifths of the rows.
FOLDS = 5
# A weak instrument's folds are mostly fitted to one another's noise, which can double the variance of its moments.
SHARED_NOISE = 2.0
# A leaf of a boosted tree holds about this many units or more.
LEAF_UNITS = 20
# An instrument needs only the right shape, so a few trees do.
TREES = 25
# Each brings a confidence limit about two digits nearer.
REFINEMENTS = 3


@dataclass(frozen=True)
class Strength:
    """The strength of the first stage, given the controls."""

    f_statistic: float  # of the first stage, with the same kind of errors as the estimate
    effective_f: float  # Montiel Olea and Pflueger's, which still gauges the bias when errors are not alike
    partial_r2: float

    @property
    def weak(self) -> bool:
        return self.effective_f < WEAK_INSTRUMENT


@dataclass(frozen=True)
class ConfidenceSet:
    """A union of intervals, which may be unbounded. It is empty if the instruments disagree with one another."""

    pieces: tuple[Interval, ...]

    def __contains__(self, value: float) -> bool:
        return any(piece.lower <= value <= piece.upper for piece in self.pieces)

    def __str__(self) -> str:
        return " or ".join(map(str, self.pieces)) or "empty"


@dataclass(frozen=True, kw_only=True)
class TwoStage(Estimate):
    """A two-stage least squares fit. `value` is the outcome's slope on the treatment."""

    strength: Strength
    _form: ReducedForm = field(repr=False, compare=False)
    _unit: float = field(repr=False, compare=False)  # of the form's slope

    @cached_property
    def overidentification(self) -> float:
        """The p-value of Hansen's J, or of Sargan's with classical errors. NaN with one instrument."""
        form = self._form
        if not form.spare:
            return math.nan
        if form.classical and not form.exact:
            sargan = form.units * form.signal[0, 0] / np.square(form.variables[:, 0]).sum()
            return float(special.chdtrc(form.spare, sargan))
        return float(special.chdtrc(form.spare, least_statistic(form)))

    def confidence(self, level: float = 0.95) -> Interval:
        """Conditional likelihood-ratio limits. They keep their level with weak instruments, and may be infinite."""
        return slope_limits(self._form, np.array([self._unit]), level)

    def anderson_rubin(self, level: float = 0.95) -> ConfidenceSet:
        """The slopes at which no instrument is correlated with the residual. It too holds with weak instruments."""
        require_share("level", level)
        pieces = accepted_slopes(self._form, level)
        return ConfidenceSet(tuple(Interval(low * self._unit, high * self._unit) for low, high in pieces))


def slope_limits(form: ReducedForm, gradient: Floats, level: float) -> Interval:
    """Confidence limits for this sum of the slopes, widened to hold its two-stage estimate."""
    require_share("level", level)
    lower, upper = confidence_limits(form, gradient, special.ndtri([(1 + level) / 2]), REFINEMENTS)[:, 0]
    value = gradient @ form.slopes
    return Interval(float(value + min(lower, 0)), float(value + max(upper, 0)))


def two_stage(
    data: pd.DataFrame,
    treatment: str,
    outcome: str,
    instruments: str | Sequence[str],
    controls: str | Sequence[str] = (),
    *,
    first_stage: Any = "linear",
    errors: Errors = "robust",
    counts: str | None = None,
    weights: str | None = None,
    cluster: str | None = None,
    kinds: Mapping[str, Kind] | None = None,
    seed: int = 0,
) -> TwoStage:
    """Two-stage least squares for the slope of `outcome` on `treatment`.

    Args:
        first_stage: "linear"; or "flexible" for cross-fitted boosted trees; or a scikit-learn regressor in their place.
        errors: "robust" allows for heteroskedasticity. "classical" does not, and is what textbooks print.
        seed: Draws the folds of a cross-fitted first stage.

    The other options are those of `bound`.

    >>> cells = {"z": [0, 0, 0, 1, 1, 1], "x": [0, 0, 1, 0, 1, 1], "y": [0, 1, 1, 0, 0, 1]}
    >>> fit = two_stage(pd.DataFrame({**cells, "n": [50, 30, 20, 20, 10, 70]}), "x", "y", "z", counts="n")
    >>> round(fit.value, 4), fit.strength.weak
    (0.3333, False)
    """
    if errors not in ("robust", "classical"):
        raise ValueError(f"errors={errors!r} is unknown. Choose 'robust' or 'classical'.")
    if errors == "classical" and (weights or cluster):
        raise ValueError("Classical errors do not allow for weights= or cluster=. Use errors='robust'.")
    if first_stage not in ("linear", "flexible") and not hasattr(first_stage, "fit"):
        raise ValueError(f"first_stage={first_stage!r} is unknown. Choose 'linear', 'flexible' or a regressor.")
    movers, given = listed(instruments), listed(controls)
    records = read_roles(data, treatment, outcome, movers, given, counts, weights, cluster, kinds)
    if first_stage == "linear":
        terms, adjusted, inflation = records.terms(movers), basis([records.terms(given)], records.weight), 1.0
    else:
        records, fold = records.folded(FOLDS, seed)
        terms = _cross_fitted(records, fold, first_stage, seed, treatment, movers, given)[:, None]
        # The controls enter flexibly too, or their curvature would pass for an instrument.
        adjusted, inflation = basis(flexible_terms(records, given), records.weight), SHARED_NOISE
    fit = solve(records, records.numbers(treatment), records.numbers(outcome), terms, adjusted, errors)
    return replace(fit, _form=replace(fit._form.for_outcome(records.column(outcome)), inflation=inflation))


def read_roles(
    data: pd.DataFrame, treatment: str, outcome: str, instruments: list[str], controls: list[str], *options: Any
) -> Records:
    if not instruments:
        raise ValueError("instruments= is empty. Name one or more; graphs.list_instruments finds those of a graph.")
    roles = {"treatment": [treatment], "outcome": [outcome], "instruments": instruments, "controls": controls}
    return read_records(data, roles, *options)


def _cross_fitted(
    records: Records, fold: Floats, learner: Any, seed: int, treatment: str, instruments: list[str], controls: list[str]
) -> Floats:
    """What the instruments add to the controls' prediction of the treatment. Each fold is predicted from the others."""
    # Imported here because a linear first stage should not wait for it.
    from sklearn.base import clone
    from sklearn.ensemble import HistGradientBoostingRegressor
    from sklearn.utils.validation import has_fit_parameter

    if len(np.unique(fold)) < FOLDS:
        raise Inapplicable(f"There are too few units for {FOLDS} folds. Use first_stage='linear'.")
    if learner == "flexible":
        leaf = max(1, round(LEAF_UNITS / records.count.mean()))
        learner = HistGradientBoostingRegressor(
            max_iter=TREES,
            learning_rate=4 / TREES,
            max_depth=3,
            min_samples_leaf=leaf,
            early_stopping=False,
            random_state=seed,
        )
    weight, column = records.weight * records.count.sum(), records.column(treatment)
    weighted = not np.allclose(weight, 1)
    if weighted and not has_fit_parameter(learner, "sample_weight"):
        raise ValueError(f"These rows repeat or have weights, and {learner!r} takes no sample_weight. Use another.")

    def fitted(features: Floats, target: Floats, training: Floats) -> Any:
        options = {"sample_weight": weight[training]} if weighted else {}
        return clone(learner).fit(features[training], target[training], **options)

    movers, given = (records.terms(records.data.ordered(names)) for names in (instruments, controls))
    doses, added = (records.numbers(treatment) - column.centre) / column.spread, np.empty(len(fold))
    features, usual = np.hstack([movers, given]), np.broadcast_to(records.weight @ movers, movers.shape)
    for held in (fold == each for each in range(FOLDS)):
        model = fitted(features, doses, ~held)
        moved = model.predict(features)
        if controls:
            # The first step removes exactly what the controls do alone. The second, what they say of the instruments.
            moved = moved - model.predict(np.hstack([usual, given]))
            moved -= fitted(given, moved, ~held).predict(given)
        added[held] = moved[held]
    return added


def reduced_form(
    records: Records, outcomes: Floats, doses: Floats, instruments: Floats, given: Floats
) -> tuple[ReducedForm, Floats]:
    """That of the standardised variables, and each slope's unit. `given` is an orthonormal basis of the controls."""
    weight, root = records.weight, np.sqrt(records.weight)[:, None]
    movers, both = beyond(instruments, given, weight), np.column_stack([outcomes, doses])
    varies = np.ptp(both, axis=0) > 0
    both = (both - weight @ both) * varies
    spreads = np.where(varies, np.sqrt(weight @ both**2), 1)
    both /= spreads
    if np.linalg.norm((both[:, 1:].T * weight) @ movers) < COLLINEAR:
        raise Inapplicable(
            "The instruments do not predict the treatment at all, given the controls. Check those columns."
        )
    form = ReducedForm.fit(root * both, root * movers, root * given, weight, records.members)
    return form, spreads[0] / spreads[1:]


def _covariance(records: Records, form: ReducedForm, mixes: Floats, noise: Floats, terms: int) -> Floats:
    """Of these mixes of the instruments' moments with `noise`, after this many terms were fitted."""
    if form.classical:
        return (noise @ noise) * (mixes.T @ mixes) / freedom(records, terms)
    return sandwich(records, form.instruments @ mixes * (noise / records.weight)[:, None], terms)


def slope_estimate(records: Records, form: ReducedForm, gradient: Floats) -> Estimate:
    """This sum of the slopes, with its textbook standard error."""
    terms = form.controls.shape[1] + len(gradient)
    variance = _covariance(records, form, (form.probes @ gradient)[:, None], form.variables[:, 0], terms).item()
    return Estimate(float(gradient @ form.slopes), math.sqrt(variance), freedom(records, terms))


def solve(
    records: Records, doses: Floats, outcomes: Floats, instruments: Floats, given: Floats, errors: Errors = "robust"
) -> TwoStage:
    """Two-stage least squares for one treatment. `given` is an orthonormal basis of the controls."""
    form, units = reduced_form(records, outcomes, doses, instruments, given)
    form, unit = replace(form, classical=errors == "classical"), units.item()
    first, terms = form.coefficients[:, 1], form.controls.shape[1] + form.count
    partial_r2 = float(first @ first / np.square(form.variables[:, 1]).sum())
    if records.count.sum() <= terms or records.units < 2:
        value = form.slopes.item() * unit
        return TwoStage(value, math.inf, 1.0, strength=Strength(0.0, 0.0, partial_r2), _form=form, _unit=unit)
    noise = _covariance(records, form, np.eye(form.count), form.residuals[:, 1], terms) + 1e-30 * np.eye(form.count)
    strength = Strength(
        f_statistic=float(first @ linalg.pinvh(noise) @ first / form.count),
        effective_f=float(first @ first / np.trace(noise)),
        partial_r2=partial_r2,
    )
    return TwoStage(*astuple(slope_estimate(records, form, units)), strength=strength, _form=form, _unit=unit)
