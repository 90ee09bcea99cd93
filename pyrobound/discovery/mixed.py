"""A test for nonlinear dependence, among columns of any kinds."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import interpolate, special

from pyrobound.data import Floats, Ints
from pyrobound.data.columns import MOST_ORDINAL_LEVELS
from pyrobound.data.table import distinct
from pyrobound.discovery.columns import CodedColumns
from pyrobound.discovery.independence import IndependenceTest

# A number is tested through polynomials in its rank up to this degree: a trend, a bend, and a wave.
DEGREE = 3
# Labels are tested through their commonest levels. Each further one spreads the test's power thinner.
MOST_TESTED_LEVELS = 8
# Labels are indexed through this many of them, as numbers are through their values and their normal scores.
MOST_SCALES = 2
# Knots for each fourth root of the rows. Fewer leave false alarms on a sine in a few hundred rows.
KNOTS = 2
# Given columns are crossed in full while that makes no more terms than this, and in pairs beyond.
MOST_CROSSED = 128
# A regression needs this many rows for each term, and a statistic for each product, or the test declines to answer.
ROWS_PER_TERM = 5
# A combination of products with less than this share of their mean variance holds mostly the regressions' errors.
FAINT = 0.05
# Tests times rows, in one round of a search. This many take several minutes.
MOST_WORK = 10**9
# Directions with less than this share of the variance are rounding errors.
NEGLIGIBLE = 1e-9


class Mixed(IndependenceTest):
    """Regresses features of both variables on splines and products of those given, and tests the residuals' covariance.

    The variance is that of the products themselves, so noise may vary from row to row, and the errors of the two
    regressions enter only through their product (Shah and Peters, 2020).

    >>> x, noise, more = np.random.default_rng(0).normal(size=(3, 2000))
    >>> test = Mixed(pd.DataFrame({"x": x, "m": x**2 + noise, "y": np.where(x**2 + more > 1, "high", "low")}))
    >>> test.pvalue("m", "y") < 0.01 < test.pvalue("m", "y", given="x")
    True
    """

    def __init__(
        self, data: pd.DataFrame | CodedColumns, *, counts: str | None = None, weights: str | None = None
    ) -> None:
        columns = data if isinstance(data, CodedColumns) else CodedColumns.read(data, counts, weights)
        super().__init__(columns.names)
        self._weight, self._size = columns.weight, columns.size
        self.most_tests = min(self.most_tests, MOST_WORK // len(self._weight))
        self._terms = [_Terms.of(columns, place) for place in range(len(self.names))]

    def compute(self, questions: Ints) -> Floats:
        found, root = np.full(len(questions), np.nan), np.sqrt(self._weight)
        first, group = distinct(list(questions.T[2:]), len(questions))
        for place, given in enumerate(questions[first, 2:].tolist()):
            if (basis := self._basis([self._terms[each] for each in given])) is None:
                continue
            basis, members = _orthonormal(basis * root, self._size), np.flatnonzero(group == place)
            variables = np.unique(questions[members, :2]).tolist()
            residuals = {each: self._residuals(self._terms[each], basis, len(given) > 1) for each in variables}
            for member in members:
                a, b = questions[member, :2]
                found[member] = self._covariance_test(residuals[a], residuals[b], len(basis))
        return found

    def _basis(self, given: list[_Terms]) -> Floats | None:
        """Splines of each given variable, and as many products as the rows can bear."""
        smooth, parts = [each.smooth for each in given], [each.crossed for each in given]
        sizes = range(2, len(parts) + 1 if 2 ** len(parts) <= MOST_CROSSED else 3)
        every = [group for size in sizes for group in itertools.combinations(parts, size)]
        pairs = list(itertools.combinations(parts, 2))
        leading = list(itertools.combinations([part[:1] for part in parts], 2))
        for groups, most in ((every, MOST_CROSSED), (pairs, math.inf), (leading, math.inf)):
            products = sum(math.prod(map(len, group)) for group in groups)
            if products <= most and (products + sum(map(len, smooth))) * ROWS_PER_TERM <= self._size:
                return np.vstack([np.ones(len(self._weight)), *smooth, *(_products(*group) for group in groups)])
        return None

    def _residuals(self, terms: _Terms, basis: Floats, indexed: bool) -> Floats:
        """A variable's features, less what the basis explains, made orthonormal.

        Even if the variable is a sum of its causes, its features are not. They are functions of that sum, so when
        several variables are given, splines of its fitted value are taken out too.
        """
        root = np.sqrt(self._weight)
        left = _less(terms.tested * root, basis)
        if len(basis) > 1 and terms.continuous:
            # Where the given variables explain most of it, a dependence can show only in the size of what is left.
            size = special.ndtr(_scores(np.abs(left[0] / root), self._weight))
            left = np.vstack([left, _less(size[None] * root, basis)])
        if indexed and len(terms.scales):
            fitted = terms.scales * root @ basis.T @ basis / root
            splines = np.vstack([_splines(_scores(each, self._weight), self._size) for each in fitted])
            left = _less(left, _orthonormal(_less(splines * root, basis), self._size))
        return _orthonormal(left, self._size)

    def _covariance_test(self, first: Floats, second: Floats, fitted: int) -> float:
        if not 0 < len(first) * len(second) * ROWS_PER_TERM <= self._size - fitted:
            return math.nan
        # Each residual carries the root of its row's weight, so these sum to the covariances.
        products = _products(first, second)
        spread = (products / self._weight) @ products.T
        scores = _whitening(spread, FAINT * spread.trace() / len(spread)) @ products.sum(1)
        # Fitting shrinks the residuals, and with them the estimate of the variance.
        statistic = scores @ scores * (1 - fitted / self._size)
        return float(special.chdtrc(len(scores), statistic)) if len(scores) else math.nan


def _products(first: Floats, *others: Floats) -> Floats:
    for other in others:
        first = (first[:, None] * other).reshape(-1, other.shape[1])
    return first


def _whitening(gram: Floats, least: float) -> Floats:
    """Combinations that are orthonormal, of the features with these inner products."""
    sizes, directions = np.linalg.eigh(gram)
    kept = sizes > least
    return directions.T[kept] / np.sqrt(sizes[kept])[:, None]


def _orthonormal(features: Floats, scale: float) -> Floats:
    return _whitening(features @ features.T, NEGLIGIBLE * scale) @ features


def _less(features: Floats, basis: Floats) -> Floats:
    return features - features @ basis.T @ basis


def _scores(values: Floats, weight: Floats) -> Floats:
    """The normal quantile of each row's middle rank. Values that differ only by rounding are ties."""
    _, codes = np.unique((values / (np.ptp(values) or 1)).round(10), return_inverse=True)
    share = np.bincount(codes, weight) / weight.sum()
    return special.ndtri(np.clip(np.cumsum(share) - share / 2, NEGLIGIBLE, 1 - NEGLIGIBLE))[codes]


def _splines(scores: Floats, size: float) -> Floats:
    """Knots grow in number with the rows, so that what the splines miss stays below the noise."""
    low, high = scores.min() - NEGLIGIBLE, scores.max() + NEGLIGIBLE
    inner = np.linspace(-1, 1, round(KNOTS * size**0.25)) * special.ndtri(1 - size**-0.5)
    knots = np.r_[[low] * 4, inner[(low < inner) & (inner < high)], [high] * 4]
    return interpolate.BSpline.design_matrix(scores, knots, 3, extrapolate=True).toarray().T


@dataclass(frozen=True, eq=False)
class _Terms:
    """One variable's features, each a row."""

    tested: Floats  # few and bounded
    crossed: Floats  # those that are multiplied by other given variables'
    smooth: Floats  # many, for when it is given
    scales: Floats  # on which it may be a sum of its causes
    continuous: bool

    @classmethod
    def of(cls, columns: CodedColumns, place: int) -> _Terms:
        codes, values = columns.codes(place), columns.values[place]
        share, scores = np.bincount(codes, columns.weight), _scores(codes, columns.weight)
        continuous = not columns.labelled[place] and len(share) > MOST_ORDINAL_LEVELS
        if not continuous:
            smooth = 1.0 * (codes == np.argsort(-share, kind="stable")[:-1, None])
        else:
            smooth = _splines(scores, columns.size)
        if columns.labelled[place]:
            return cls(smooth[:MOST_TESTED_LEVELS], smooth[:MOST_TESTED_LEVELS], smooth, smooth[:MOST_SCALES], False)
        tested = np.polynomial.legendre.legvander(2 * special.ndtr(scores) - 1, min(DEGREE, len(share) - 1)).T[1:]
        scales = np.stack([scores, (values - values.mean()) / values.std()])[: len(share) - 1]
        return cls(tested, np.vstack([scores, tested[1:]]), smooth, scales, continuous)
