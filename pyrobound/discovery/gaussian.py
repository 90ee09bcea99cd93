"""Partial correlations."""

from __future__ import annotations

import numpy as np
import pandas as pd
from scipy import special

from pyrobound.data import Floats, Ints
from pyrobound.discovery.columns import CodedColumns
from pyrobound.discovery.independence import IndependenceTest

# A variable with less than this share of its variance left is a function of those that are given.
DETERMINED = 1e-10


class Gaussian(IndependenceTest):
    """Fisher's z test of a partial correlation, for variables that depend on one another linearly.

    >>> x, noise, more = np.random.default_rng(0).normal(size=(3, 500))
    >>> test = Gaussian(pd.DataFrame({"x": x, "m": x + noise, "y": x + noise + more}))
    >>> test.pvalue("x", "y") < 0.01 < test.pvalue("x", "y", given="m")
    True
    """

    def __init__(
        self, data: pd.DataFrame | CodedColumns, *, counts: str | None = None, weights: str | None = None
    ) -> None:
        columns = data if isinstance(data, CodedColumns) else CodedColumns.read(data, counts, weights)
        super().__init__(columns.names)
        for name in np.compress(columns.labelled, columns.names).tolist():
            raise ValueError(f"Column {name!r} holds unordered labels, which have no correlation. Use test='mixed'.")
        self._size, share = columns.size, columns.weight / columns.size
        centred = columns.values - (columns.values @ share)[:, None]
        centred *= np.sqrt(share)
        covariance = centred @ centred.T
        spread = np.sqrt(covariance.diagonal())
        self._correlation = covariance / spread / spread[:, None]

    def compute(self, questions: Ints) -> Floats:
        # The tests run along the last axis, so that each step of the elimination is a few long loops.
        places = questions.T
        left = self._correlation[places[:, None], places[None, :]]
        for _ in places[2:]:
            pivot, row = left[-1, -1], left[-1, :-1]
            left = left[:-1, :-1] - row[:, None] * (row / np.where(pivot > DETERMINED, pivot, np.inf))
        freedom = self._size - len(places) - 1
        free = (np.minimum(left[0, 0], left[1, 1]) > DETERMINED) & (freedom > 0)
        partial = np.abs(left[0, 1]) / np.sqrt(np.where(free, left[0, 0] * left[1, 1], 1))
        score = np.arctanh(np.minimum(partial, 1 - DETERMINED)) * np.sqrt(max(freedom, 0))
        return np.where(free, 2 * special.ndtr(-score), np.nan)
