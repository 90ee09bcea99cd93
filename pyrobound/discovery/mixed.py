"""A test for nonlinear dependence, among columns of any kinds."""

from __future__ import annotations

import contextlib

import numpy as np
import pandas as pd

from pyrobound.data import Floats, Ints, distinct
from pyrobound.discovery.columns import CodedColumns
from pyrobound.discovery.independence import IndependenceTest
from pyrobound.fitting.covariance_measure import Conditioning
from pyrobound.fitting.records import Inapplicable

# A regression needs this many rows for each term, and a statistic for each product, or the test declines to answer.
ROWS_PER_TERM = 5
# Tests times rows, in one round of a search. This many take several minutes.
MOST_WORK = 10**9


class Mixed(IndependenceTest):
    """Regresses features of both variables on splines and products of those given, and tests the residuals' covariance.

    It is the generalised covariance measure (Shah and Peters, 2020), which `pyrobound.check` uses too.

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
        self._records = columns.records()
        self.most_tests = min(self.most_tests, MOST_WORK // len(self._records.weight))

    def compute(self, questions: Ints) -> Floats:
        found, names = np.full(len(questions), np.nan), np.array(self.names, object)[questions]
        first, group = distinct(list(questions.T[2:]), len(questions))
        for place, given in enumerate(names[first, 2:].tolist()):
            members = np.flatnonzero(group == place)
            with contextlib.suppress(Inapplicable):
                conditioning = Conditioning.on(self._records, given, ROWS_PER_TERM)
                if conditioning.basis.shape[1] * ROWS_PER_TERM <= self._records.units:
                    found[members] = [_p_value(conditioning, *pair) for pair in names[members, :2]]
        return found


def _p_value(conditioning: Conditioning, first: str, second: str) -> float:
    try:
        return conditioning.test(first, second, ROWS_PER_TERM).p_value
    except Inapplicable:
        return np.nan
