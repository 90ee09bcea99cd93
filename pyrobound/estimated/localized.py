"""The regression of an event, borrowed from that of a nearby one (after Kallus, Mao and Uehara's localized learning).

A search for a quantile bounds P(Y(a) <= t) at many t, most of them within noise of one another. With a pilot t0,

    logit P(Y <= t | A = a, C)  is taken to be  logit P(Y <= t0 | A = a, C) + shift(a).

A doubly robust score is biased by this error times that of the propensity. So the shift may be of the order of the
fourth root of one over the rows, as any fit's error may. An event that needs more becomes a pilot itself.

Where the outcome's whole distribution has been fitted, that gives every event's regression. It is used if it predicts
the event at the observed quantile as well as that event's own regression does. Under heavy tails it does not.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import scipy
from scipy import special

from pyrobound.data import Floats, digest, quantiles
from pyrobound.fitting.regressions import MeanAndResidual
from pyrobound.fitting.scores import Adjusted, Arm, Propensity
from pyrobound.inference.errors import InfluenceFunction
from pyrobound.nuisance.means import ConditionalMean, fills_table, fit_mean
from pyrobound.problem import Trials

# The largest shift in log odds is this, over the fourth root of the units. That spans the noise in a median.
MOST_SHIFT = 5.0
# A user's learner can give a probability of exactly zero or one. It is kept this far from them.
LEAST_PROBABILITY = 1e-9
# A distribution predicts as well as a regression if its squared error is at most this many standard errors greater.
ERRORS = 1.0


class SharedPropensity(Propensity):
    """Its weights, and the search for a lack of overlap, serve all the trials."""

    def arm(self, level: float, factors: Mapping[float, Floats] | Floats, repeats: Sequence[int] = ()) -> Arm:
        by_row = np.array([*factors.values()] if isinstance(factors, Mapping) else factors)
        key = "arm", self.treatment, self.covariates, self.settings, level, digest(by_row), *repeats
        return self.data.once(key, functools.partial(super().arm, level, factors, repeats))


class Exceedance(ConditionalMean):
    """The held-out regression of an outcome that is high where the variable of a `distribution` exceeds a `cut`."""

    def __init__(self, distribution: MeanAndResidual, outcome: Floats, cut: float) -> None:
        mean = distribution.regression
        super().__init__(mean.data, outcome, mean.inputs, mean.settings, (), ())
        self._distribution, self._cut = distribution, cut

    def start(self, repeats: Sequence[int] = ()) -> None:
        self._distribution.regression.start(repeats)

    def held_out(self, levels: dict[str, float] | None = None, repeats: Sequence[int] = ()) -> Floats:
        if (key := (*(repeats or range(self.settings.repeats or 1)), *(levels or {}).items())) not in self._held_out:
            below = self._distribution.own_share_below(levels or {}, self._cut, repeats)
            self._held_out[key] = self.target.max() - np.ptp(self.target) * below
        return self._held_out[key]


class Shifted(ConditionalMean):
    """It gives only held-out values, at the levels of the treatment that have a shift."""

    def __init__(self, pilot: ConditionalMean, adjusted: Adjusted, shifts: Mapping[float, float]) -> None:
        super().__init__(adjusted.data, adjusted.outcome, pilot.inputs, pilot.settings, (), ())
        self._pilot, self._shifts = pilot, shifts

    def start(self, repeats: Sequence[int] = ()) -> None:
        self._pilot.start(repeats)

    def held_out(self, levels: dict[str, float] | None = None, repeats: Sequence[int] = ()) -> Floats:
        assert levels
        (level,) = levels.values()
        probability = special.expit(_log_odds(self._pilot, levels, repeats) + self._shifts[level])
        return self.target.min() + np.ptp(self.target) * probability


def localized(adjusted: Adjusted, trials: Trials | None) -> Adjusted:
    """With the weights of the other trials, if this is one; and for an event, with a borrowed regression if it can."""
    if trials is None or fills_table(adjusted.data, adjusted.inputs):
        return adjusted
    distribution, cut = trials.distribution, _cut(trials.distribution, adjusted)
    # Each event has a table of its own, which differs from the distribution's only in the outcome.
    data = distribution.data if distribution and cut is not None else adjusted.data
    adjusted = replace(adjusted, propensity=SharedPropensity(**vars(replace(adjusted.propensity, data=data))))
    if len(np.unique(adjusted.outcome)) != 2:
        return adjusted
    if distribution and cut is not None and trials.level:
        check = functools.partial(_predicts_well, distribution, trials.level, adjusted.propensity.treatment)
        if data.once((distribution, trials.level), check):
            return replace(adjusted, borrowed=Exceedance(distribution, adjusted.outcome, cut))
    if adjusted.regression in trials.pilots:
        return adjusted
    for pilot in sorted(_nested(trials.pilots, adjusted), key=lambda each: np.abs(_flips(each, adjusted)).sum()):
        shifts = {level: _shift(pilot, adjusted, level) for level in adjusted.weights}
        if np.isfinite(list(shifts.values())).all():
            return replace(adjusted, borrowed=Shifted(pilot, adjusted, shifts))
    trials.pilots.append(adjusted.regression)
    return adjusted


def _same_inputs(mean: ConditionalMean, adjusted: Adjusted) -> bool:
    data, inputs = adjusted.data, adjusted.inputs
    same_rows = mean.inputs == inputs and mean.data.weight is data.weight
    return same_rows and all(mean.data.values[name] is data.values[name] for name in inputs)


def _cut(distribution: MeanAndResidual | None, adjusted: Adjusted) -> float | None:
    """The value of the distribution's variable above which the outcome is past its least, if there is one."""
    if distribution is None or not _same_inputs(distribution.regression, adjusted):
        return None
    values, high = distribution.regression.target, _event(adjusted.outcome) > 0
    return float(cut) if (cut := values[~high].max()) < values[high].min(initial=np.inf) else None


def _predicts_well(distribution: MeanAndResidual, level: float, treatment: str) -> bool:
    """Whether it does as well as a regression, by Brier's score, on the event at this quantile of all the rows."""
    mean, data = distribution.regression, distribution.data
    cut = float(quantiles(mean.target, data.weight, np.array(level)))
    event = 1.0 * (mean.target <= cut)
    fitted = fit_mean(data, event, mean.inputs, mean.settings, [treatment]).held_out()
    excess = (event - distribution.own_share_below({}, cut)) ** 2 - (event - fitted) ** 2
    return bool(data.weight @ excess < ERRORS * InfluenceFunction.of_mean(data, excess).spread)


def _nested(pilots: Sequence[ConditionalMean], adjusted: Adjusted) -> list[ConditionalMean]:
    """Those on the same rows and inputs whose event implies this one, or is implied by it."""
    return [each for each in pilots if _same_inputs(each, adjusted) and np.ptp(_flips(each, adjusted)) <= 1]


def _event(target: Floats) -> Floats:
    return 1.0 * (target > target.min())


def _flips(pilot: ConditionalMean, adjusted: Adjusted) -> Floats:
    return _event(adjusted.outcome) - _event(pilot.target)


def _log_odds(pilot: ConditionalMean, levels: dict[str, float], repeats: Sequence[int]) -> Floats:
    probability = (pilot.held_out(levels, repeats) - pilot.target.min()) / np.ptp(pilot.target)
    return special.logit(probability.clip(LEAST_PROBABILITY, 1 - LEAST_PROBABILITY))


def _shift(pilot: ConditionalMean, adjusted: Adjusted, level: float) -> float:
    """That which adds as many events to this level's fit as its rows gain, or infinity if it would be too large."""
    data, name = adjusted.data, adjusted.propensity.treatment
    had = data.values[name] == level
    weight, index = data.weight[had], _log_odds(pilot, {name: level}, [0])[had]
    wanted = weight @ (special.expit(index) + _flips(pilot, adjusted)[had])

    def excess(shift: float) -> float:
        return float(weight @ special.expit(index + shift) - wanted)

    most = MOST_SHIFT / data.size**0.25
    return scipy.optimize.brentq(excess, -most, most, xtol=1e-6) if excess(-most) < 0 < excess(most) else np.inf
