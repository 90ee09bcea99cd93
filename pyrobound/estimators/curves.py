"""Newey's series estimator of a dose-response curve, which is the fit of `Additive` with the roles given by hand."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from pyrobound.data import Data, Floats, Kind
from pyrobound.equations.design import Variables
from pyrobound.equations.linear import NotIdentified
from pyrobound.equations.structural import StructuralFunction, fit_structural
from pyrobound.estimators.arguments import listed
from pyrobound.estimators.instruments import Strength, read_roles, solve
from pyrobound.estimators.regression import Estimate
from pyrobound.fitting.flexible import basis, beyond, flexible_terms, shapes
from pyrobound.fitting.records import Inapplicable
from pyrobound.inference.errors import InfluenceFunction
from pyrobound.nuisance.folds import CrossFitting

# The first stage's strength is measured with a cubic in each instrument on this many stretches.
INSTRUMENT_PIECES = 9
# An instrument must move the treatment in this many ways, or else in as many as the treatment has.
LEAST_WAYS = 3


@dataclass(frozen=True, eq=False)
class Series:
    """A fitted dose-response curve."""

    penalty: float  # on the curve's bends, with the outcome in standard deviations
    strength: Strength  # for the curve's linear part
    _function: StructuralFunction = field(repr=False)
    _variables: Variables = field(repr=False)
    _data: Data = field(repr=False)
    _freedom: float = field(repr=False)

    def _at(self, dose: float) -> Floats:
        """Each row's terms if it got this dose."""
        column = self._data.columns[self._variables.explained[0]]
        if not column.low <= dose <= column.high:
            raise ValueError(
                f"The treatment level {dose!r} is outside the data, which run from {column.low:.6g} to "
                f"{column.high:.6g}."
            )
        return self._function.terms({**self._data.values, column.name: np.full(len(self._data), float(dose))})

    def _estimate(self, terms: Floats, offset: Floats | float = 0.0) -> Estimate:
        """Of the mean over the rows of `offset` plus the function of these terms."""
        data, function = self._data, self._function
        values = offset + terms @ function.coefficients
        error = InfluenceFunction.of_mean(data, values) + function.error(data.weight @ terms)
        spread = math.inf if function.weak else math.sqrt(error.spread**2 + error.variance)
        return Estimate(float(data.weight @ values), spread, self._freedom)

    def mean(self, dose: float) -> Estimate:
        """The outcome's mean if everyone got this dose."""
        values = self._data.values
        return self._estimate(self._at(dose) - self._function.terms(values), values[self._variables.outcome])

    def effect(self, treated: float, control: float) -> Estimate:
        """The difference between two such means."""
        return self._estimate(self._at(treated) - self._at(control))

    def to_frame(self, doses: Iterable[float], level: float = 0.95) -> pd.DataFrame:
        """The curve at these doses, with pointwise intervals."""
        means = {dose: self.mean(dose) for dose in doses}
        rows = [(mean.value, mean.standard_error, *mean.confidence(level)) for mean in means.values()]
        return pd.DataFrame(rows, pd.Index(means, name="dose"), ["estimate", "standard_error", "lower", "upper"])


def series(
    data: pd.DataFrame,
    treatment: str,
    outcome: str,
    instruments: str | Sequence[str],
    controls: str | Sequence[str] = (),
    *,
    penalty: float | None = None,
    counts: str | None = None,
    weights: str | None = None,
    cluster: str | None = None,
    kinds: Mapping[str, Kind] | None = None,
) -> Series:
    """Fit outcome = f(treatment, controls) + a residual whose mean the instruments do not move, given the controls.

    A penalty amounts to a normal prior on the bends of f, and by default the instruments' moments choose it. Whichever
    is used, standard errors allow for the bias of smoothing. They are infinite if the instruments are too weak.

    >>> z, u = np.random.default_rng(0).normal(size=(2, 5000))
    >>> data = pd.DataFrame({"z": z, "x": 2 * z + u, "y": (2 * z + u) ** 2 + u})
    >>> round(series(data, "x", "y", "z").effect(2, 0).value)
    4
    """
    if penalty is not None and not 0 < penalty < math.inf:
        raise ValueError(f"penalty={penalty!r} must be a positive number. Leave it out to choose it from the data.")
    names, given = listed(instruments), listed(controls)
    records = read_roles(data, treatment, outcome, names, given, counts, weights, cluster, kinds)
    weight, doses, outcomes = records.weight, records.numbers(treatment), records.numbers(outcome)
    nuisance = basis(flexible_terms(records, given), weight)
    shaped = np.hstack([shapes(records, name, INSTRUMENT_PIECES) for name in names])
    strength = solve(records, doses, outcomes, shaped, nuisance).strength
    ways = beyond(shaped, nuisance, weight).shape[1]
    if ways < min(len(np.unique(doses)) - 1, LEAST_WAYS):
        raise Inapplicable(
            f"The instruments take too few values to identify a curve in {treatment!r}. Use two_stage for a slope."
        )

    # A treatment with few levels is read as a number too, so that the curve runs between them.
    rows = records.data.with_column(treatment, doses, "continuous")
    variables = Variables(outcome, (treatment,), rows.ordered(names), rows.ordered(given), rows.ordered(given))
    try:
        function = fit_structural(rows, variables, CrossFitting(), penalty)
    except NotIdentified:
        # There is no room for the curve to differ with every control.
        try:
            function = fit_structural(rows, replace(variables, modifiers=()), CrossFitting(), penalty)
        except NotIdentified as reason:
            raise Inapplicable(f"No curve in {treatment!r} can be fitted, because {reason}.") from None
    return Series(function.penalty, strength, function, variables, rows, records.units - 1)
