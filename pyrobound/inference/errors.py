"""The sampling error of one estimate, as a sum over the data's rows."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from pyrobound.data import Data, Floats, Ints, Units

# The normal scores at which a ratio's confidence limits are kept. No draw passes the last.
RATIO_SCORES = np.linspace(0, 4.5, 46)


@dataclass(frozen=True, eq=False)
class InfluenceFunction:
    """To first order, the estimate moves by a row's score when that row's weight doubles. Errors add up."""

    scores: Mapping[Units, Floats] = field(default_factory=dict)
    shift: float = 0.0  # what takes the estimate's bias away
    variance: float = 0.0  # of noise that is tied to no row
    unseen: float = 0.0  # how far one more row, of the worst kind, could move the estimate outward
    ratios: tuple[Ratio, ...] = ()  # further errors, which a weak instrument can make unbounded
    # The errors of other models that nearly attain the end, shifted by how far they fall short. Any may be the best.
    near_binding: tuple[InfluenceFunction, ...] = ()
    # The variance that equal residuals would give; and the sum of its parts' squares over their degrees of freedom.
    design_variance: float = 0.0
    design_noise: float = 0.0
    bias: float = 0.0  # how large a bias of either sign the fits may have left
    leverage: float = 0.0  # the most that one row can move the estimate, over that row's share of the data

    @classmethod
    def of(cls, data: Data, amounts: Floats, rows: Ints | slice = slice(None)) -> InfluenceFunction:
        """From the score of each of these rows."""
        return cls({data.units: np.bincount(data.origin[rows], amounts, data.units.length)})

    @classmethod
    def of_mean(cls, data: Data, values: Floats) -> InfluenceFunction:
        """The error of a mean over the rows. An infinite mean has none."""
        if not np.isfinite(values).all():
            return cls()
        values = np.broadcast_to(values, len(data))
        return cls.of(data, data.weight * (values - data.weight @ values))

    @property
    def spread(self) -> float:
        """The standard deviation of the part that is a sum over rows."""
        return math.sqrt(sum(units.totals(each) ** 2 @ (1 / units.repeats) for units, each in self.scores.items()))

    @property
    def freedom(self) -> float:
        """Welch and Satterthwaite's degrees of freedom for that."""
        return max(self.design_variance, self.spread**2) ** 2 / self.design_noise if self.design_noise else math.inf

    def __add__(self, other: InfluenceFunction) -> InfluenceFunction:
        both = {units: self.scores.get(units, 0) + each for units, each in other.scores.items()}
        return InfluenceFunction(
            {**self.scores, **both},
            self.shift + other.shift,
            self.variance + other.variance,
            max(self.unseen, other.unseen),
            self.ratios + other.ratios,
            tuple(
                each + replace(rest, near_binding=())
                for own, rest in ((self, other), (other, self))
                for each in own.near_binding
            ),
            self.design_variance + other.design_variance,
            self.design_noise + other.design_noise,
            self.bias + other.bias,
            self.leverage + other.leverage,
        )

    def __mul__(self, factor: float) -> InfluenceFunction:
        return InfluenceFunction(
            {units: factor * each for units, each in self.scores.items()},
            factor * self.shift,
            factor**2 * self.variance if factor else 0.0,
            abs(factor) * self.unseen,
            tuple(each * factor for each in self.ratios if factor),
            tuple(each * factor for each in self.near_binding),
            factor**2 * self.design_variance,
            factor**4 * self.design_noise,
            abs(factor) * self.bias,
            abs(factor) * self.leverage,
        )


@dataclass(frozen=True, eq=False)
class Ratio:
    """The error `top` / (1 + `bottom`), and confidence limits for it that hold even if the denominator may be zero."""

    top: InfluenceFunction
    bottom: InfluenceFunction
    limits: Floats  # the lower and the upper, at each of `RATIO_SCORES`; they may be infinite

    def __mul__(self, factor: float) -> Ratio:
        return Ratio(self.top * factor, self.bottom, (factor * self.limits)[:: 1 if factor > 0 else -1])

    def limit(self, normal: Floats, outward: float) -> Floats:
        """The lower limit at each negative normal score, and the upper at each other. It is infinite only outward."""
        scores, limits = np.append(-RATIO_SCORES[::-1], RATIO_SCORES), np.append(self.limits[0, ::-1], self.limits[1])
        finite = np.isfinite(limits)
        if not finite.any():
            return np.full(len(normal), outward * math.inf)
        beyond = outward * normal > (outward * scores[finite]).max()
        return np.where(beyond, outward * math.inf, np.interp(normal, scores[finite], limits[finite]))
