"""The generalised covariance measure: a test of conditional independence for columns of any kind.

If X and Y are independent given Z, then for any features f and g

    E[(f(X) - E[f(X) | Z]) (g(Y) - E[g(Y) | Z])] = 0.

The variance is that of the products themselves, so noise may vary from row to row, and the errors of the two
regressions enter only through their product (Shah and Peters, 2020). Rows keep their counts, weights and clusters.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from scipy import linalg, special

from pyrobound.data import Floats, Ints
from pyrobound.fitting.flexible import (
    ROWS_PER_TERM,
    basis,
    flexible_terms,
    orthonormal,
    products,
    residual,
    spline,
)
from pyrobound.fitting.partition import bins, indicators, renumber
from pyrobound.fitting.records import Inapplicable, Records

# A column with more levels than this is cut into as many groups, since each further one costs power.
MOST_GROUPS = 6
# A number enters through polynomials of its rank up to this degree, which see a trend, a U and an S.
DEGREE = 3
# The curves in a column's fitted values share this many pieces, which can follow a threshold or a wave.
INDEX_PIECES = 12
# Where one value holds more than this share of the rows, as zero may, the column itself is ranked. The ranks of
# those rows' residuals would say only what was fitted.
MOST_TIED = 0.1
# A stratum is also tested alone if it has this many units for each product of features. At most so many strata are.
UNITS_PER_MOMENT, MOST_STRATA = 20, 32


@dataclass(frozen=True)
class Finding:
    """What a test found. `size` is how far the data are from the constraint, whether or not by chance."""

    p_value: float
    size: float
    note: str = ""


def groups(records: Records, name: str, most: int = MOST_GROUPS) -> Ints:
    """A column's levels; or bins of a number; or the commonest labels and the rest."""
    column, values = records.column(name), records.values(name)
    if column.discrete and (len(column.levels) <= most or not column.ordered):
        return renumber(np.minimum(column.rank[column.index(values)], most - 1))
    return bins(values, records.weight, most)


def _grouped(records: Records, name: str) -> bool:
    column = records.column(name)
    return not column.ordered or 0 < len(column.levels) <= MOST_GROUPS


def scaled(records: Records, name: str) -> Floats:
    """A column as unit-free terms with no heavy tails."""
    column, values = records.column(name), records.values(name)
    if _grouped(records, name):
        return indicators(groups(records, name)).toarray()[:, 1:]
    return ((values - column.centre) / column.spread if column.discrete else column.squash(values))[:, None]


def _rank_polynomials(values: Floats, weight: Floats) -> Floats:
    """Legendre polynomials of each row's middle rank, which have no heavy tails."""
    place = np.unique(values, return_inverse=True)[1]
    mass = np.bincount(place, weight)
    return np.polynomial.legendre.legvander(2 * (np.cumsum(mass) - mass / 2)[place] - 1, DEGREE)[:, 1:]


def association(records: Records, first: Floats, second: Floats, leverage: Floats | float = 0.0) -> tuple[float, int]:
    """A chi-squared statistic for the mean products of two orthonormal sets of residuals, and its degrees of freedom.

    The sandwich overstates the evidence when a rare cell happens to be empty, and the variance under independence does
    when one happens to be filled. So the smaller statistic stands.
    """
    scores = products(first, second)
    if not scores.size:
        return 0.0, 0
    mean = records.weight @ scores
    noise = records.covariance(scores / np.sqrt(np.maximum(1 - np.reshape(leverage, (-1, 1)), 1e-6)))
    inverse, rank = linalg.pinvh(noise, rtol=1e-10, return_rank=True)
    return float(min(mean @ inverse @ mean, records.count.sum() * mean @ mean)), rank


def p_value(statistic: float, freedom: int) -> float:
    return float(special.chdtrc(freedom, statistic)) if freedom else 1.0


@dataclass(frozen=True, eq=False)
class Conditioning:
    """The regression on what is given, which the tests of any pairs of columns share."""

    records: Records
    basis: Floats
    cell: Ints | None = None  # each row's stratum, if the basis is one of strata
    indexed: bool = False  # whether curves in each column's own fitted value are taken out too
    added: Floats | None = None  # further terms, orthonormal to the basis, which is too large to copy
    _known: dict[str, Floats] = field(default_factory=dict, init=False)

    @classmethod
    def on(cls, records: Records, given: Sequence[str], rows_per_stratum: float = 0.0) -> Conditioning:
        """Discrete conditions are exact, unless their strata have fewer rows than this on average."""
        if records.data.discrete(given):
            cell = records.cells(given)
            if (cell.max() + 1) * rows_per_stratum <= records.count.sum():
                return cls(records, indicators(cell) / np.sqrt(np.bincount(cell, records.weight)), cell)
        return cls(records, basis(flexible_terms(records, given), records.weight), indexed=len(given) > 1)

    @cached_property
    def _leverage(self) -> Floats:
        squares = np.einsum("ij,ij->i", self.basis, self.basis) if self.cell is None else (self.basis**2).sum(1)
        squares = squares if self.added is None else squares + np.square(self.added).sum(1)
        return self.records.weight / self.records.count * squares

    def residual(self, values: Floats) -> Floats:
        """What the regression leaves of these columns."""
        left = residual(values, self.basis, self.records.weight)
        return left if self.added is None else residual(left, self.added, self.records.weight)

    def _features(self, name: str) -> Floats:
        """What the regression leaves of a column's features, made orthonormal."""
        if name in self._known:
            return self._known[name]
        records, weight = self.records, self.records.weight
        values = scaled(records, name)
        left, curves = self.residual(values), np.zeros((len(weight), 0))
        if self.indexed and values.size:
            # A threshold or a curve of a sum has interactions of every order, but is one curve in its fitted value.
            pieces = max(1, int(min(INDEX_PIECES, records.count.sum() / ROWS_PER_TERM / 4) / values.shape[1]))
            terms = np.hstack([spline(each, records, pieces) for each in (values - left).round(9).T])
            curves = orthonormal(self.residual(terms), weight)
            left = residual(left, curves, weight)
        if not _grouped(records, name):
            # Ranks of the residual depend far less on what is given than ranks of the column, so less rests on the fit.
            tied = self.cell is None and np.bincount(records.cells([name]), weight).max() > MOST_TIED
            left = _rank_polynomials((values if tied else left)[:, 0].round(9), weight)
            left = residual(self.residual(left), curves, weight)
        return self._known.setdefault(name, orthonormal(left, weight))

    def correlation(self, first: str, second: str) -> float:
        """The largest canonical correlation of the two columns' residuals."""
        covariance = (self._features(first).T * self.records.weight) @ self._features(second)
        return float(np.linalg.svd(covariance, compute_uv=False).max(initial=0))

    def test(self, first: str, second: str, units_per_moment: float = 2.0) -> Finding:
        """The size is the `correlation`. There must be so many independent units for each product of features."""
        records, left = self.records, (self._features(first), self._features(second))
        statistic, freedom = association(records, *left, self._leverage)
        if not freedom:
            raise Inapplicable(f"{first!r} and {second!r} never both vary within a stratum of the conditioning set.")
        if records.units < units_per_moment * (freedom + 1):
            raise Inapplicable(f"{records.units:,.0f} independent units are too few.")
        found = [p_value(statistic, freedom), *self._by_stratum(left, UNITS_PER_MOMENT * freedom)]
        return Finding(min(len(found) * min(found), 1), self.correlation(first, second))

    def _by_stratum(self, left: tuple[Floats, Floats], least: float) -> list[float]:
        """Dependence of opposite signs cancels in the mean. This p-value is for the large strata, if there are any."""
        if self.cell is None or not self.cell.any():
            return []
        sizes, found = np.bincount(self.cell, self.records.count), []
        for stratum in (each for each in np.argsort(-sizes)[:MOST_STRATA] if sizes[each] >= least):
            rows = np.flatnonzero(self.cell == stratum)
            within = self.records.taken(rows)
            one, other = (orthonormal(each[rows], within.weight) for each in left)
            found.append(association(within, one, other, self._leverage[rows]))
        if not found:
            return []
        if self.records.cluster is None:
            return [p_value(sum(each for each, _ in found), sum(each for _, each in found))]
        # Strata that share clusters are not independent, so their statistics cannot be added.
        return [len(found) * min(p_value(*each) for each in found)]
