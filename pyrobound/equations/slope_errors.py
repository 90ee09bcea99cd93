"""The sampling error that the slopes of a linear equation bring to any function of them."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from pyrobound.data import Column, Data, Floats
from pyrobound.equations.likelihood_ratio import confidence_limits
from pyrobound.equations.reduced_form import ReducedForm
from pyrobound.inference.errors import RATIO_SCORES, InfluenceFunction, Ratio

# Gradients are secants over this many standard errors. The first sees past the jumps of a query that counts events.
# The second is for one that is flat nearby, and reaches past the widest confidence limits.
REACHES = (1.0, 10.0)
# A function is taken as linear if it is within this share of its tangent at the widest confidence limits.
STRAIGHT = 1e-3
# Any other is worked out at one in this many of the limits.
STRIDE = 5


@dataclass(frozen=True, eq=False)
class SlopeErrors:
    """The slopes are those of the form's first `count` regressors. Any further ones are other confounded parents."""

    data: Data
    outcome: Column
    form: ReducedForm
    count: int
    _known: dict[tuple[float, ...], Floats] = field(default_factory=dict, init=False)

    def errors(self, nudged: Callable[[Floats], Floats]) -> list[InfluenceFunction]:
        """One for each of the values, which `nudged` gives for any change in the slopes."""
        form = self.form
        noise = self.outcome.spread * (1 if form.exact else np.linalg.norm(form.variables[:, 0]))
        steps = np.linalg.norm(form.probes[:, : self.count], axis=0) * noise / math.sqrt(self.data.rows)
        centre = nudged(np.zeros(self.count))
        gradients = np.zeros((len(centre), self.count))
        for reach in REACHES:
            if (flat := ~gradients.any(axis=1)).any():
                rises = np.array([nudged(step) - nudged(-step) for step in np.diag(reach * steps)])
                gradients[flat] = rises.T[flat] / (2 * reach * steps)

        def change(place: int) -> Callable[[Floats], float]:
            return lambda step: float(nudged(step)[place] - centre[place])

        return [
            self._error(each, change(place)) if each.any() else InfluenceFunction()
            for place, each in enumerate(gradients)
        ]

    def _error(self, gradient: Floats, change: Callable[[Floats], float]) -> InfluenceFunction:
        data, form, outcome = self.data, self.form, self.outcome
        gradient = np.pad(gradient, (0, len(form.slopes) - self.count))
        mix = form.probes @ gradient
        # The likeliest change in the slopes, among those that raise the value by one.
        direction, probe = form.probes.T @ mix / (mix @ mix), form.instruments @ mix
        limits = outcome.spread * self._limits(gradient)
        ratio = Ratio(
            top=InfluenceFunction.of(data, outcome.spread * probe * form.variables[:, 0]),
            bottom=InfluenceFunction.of(data, probe * (form.residuals[:, 1:] @ direction)),
            limits=_bent(limits, lambda rise: change(rise * direction[: self.count])),
        )
        return InfluenceFunction(ratios=(ratio,))

    def _limits(self, gradient: Floats) -> Floats:
        """Those of a gradient and of its multiples are worked out once. The two ends of a point have opposite ones."""
        size = gradient[np.abs(gradient).argmax()]
        if (key := tuple((gradient / size).round(9))) not in self._known:
            self._known[key] = confidence_limits(self.form, gradient / size, RATIO_SCORES)
        return np.sort(size * self._known[key], axis=0)


def _bent(limits: Floats, change: Callable[[float], float]) -> Floats:
    """The limits of a function's tangent, widened to hold what the function itself does between them."""
    places = np.flatnonzero(np.isfinite(limits).all(axis=0))
    if not len(places) or all(abs(change(at) - at) <= STRAIGHT * abs(at) for at in limits[:, places[-1]]):
        return limits
    places = np.union1d(places[::STRIDE], places[-1])
    found = np.array([[change(at) for at in side] for side in limits[:, places]])
    lower, upper = (
        np.interp(RATIO_SCORES, RATIO_SCORES[places], extreme.accumulate(extreme.reduce(found)))
        for extreme in (np.minimum, np.maximum)
    )
    return np.array([np.minimum(limits[0], lower), np.maximum(limits[1], upper)])
