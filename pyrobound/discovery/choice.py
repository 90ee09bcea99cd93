"""The test that a name stands for, or that suits the data."""

from __future__ import annotations

from typing import Literal

import numpy as np
import pandas as pd
from scipy import special

from pyrobound.discovery.columns import CodedColumns
from pyrobound.discovery.discrete import Discrete
from pyrobound.discovery.gaussian import Gaussian
from pyrobound.discovery.independence import IndependenceTest
from pyrobound.discovery.mixed import Mixed

TestName = Literal["auto", "gaussian", "discrete", "mixed"]

# Numbers with more values than this make tables too thin to test, once a few are given.
MOST_TABLED_LEVELS = 5
# The level at which data are sent to the slower test. Sample moments have heavy tails, so normal data fail more often.
NOT_NORMAL = 1e-7


def choose_test(
    data: pd.DataFrame | IndependenceTest,
    test: TestName = "auto",
    counts: str | None = None,
    weights: str | None = None,
) -> IndependenceTest:
    if isinstance(data, IndependenceTest):
        if (test, counts, weights) != ("auto", None, None):
            raise ValueError(
                "A test already has its data, so test=, counts= and weights= do not apply. Leave them out."
            )
        return data
    kinds = {"auto": _suited, "gaussian": Gaussian, "discrete": Discrete, "mixed": Mixed}
    if not isinstance(test, str) or test not in kinds:
        raise ValueError(
            f"test={test!r} is unknown. Choose from {', '.join(map(repr, kinds))}, or pass a test in place of the data."
        )
    return kinds[test](CodedColumns.read(data, counts, weights))  # type: ignore[operator]


def _suited(columns: CodedColumns) -> IndependenceTest:
    levels = np.array([len(pd.unique(values)) for values in columns.values])
    if (np.array(columns.labelled) | (levels <= MOST_TABLED_LEVELS)).all():
        return Discrete(columns)
    if any(columns.labelled) or levels.min() <= MOST_TABLED_LEVELS or not _normal(columns):
        return Mixed(columns)
    return Gaussian(columns)


def _normal(columns: CodedColumns) -> bool:
    """Whether every column has a normal's skew and kurtosis, and no column's square bears on another column."""
    share = columns.weight / columns.size
    centred = columns.values - (columns.values @ share)[:, None]
    standard = centred / np.sqrt(np.square(centred) @ share)[:, None]
    square = np.square(standard)
    correlation = (standard * share) @ standard.T
    # The diagonal is the skew. Under normality E[a^2 b] has this variance.
    skews = np.square((square * share) @ standard.T) / (2 + 4 * np.square(correlation))
    worst = columns.size * max(skews.max(), np.square(np.square(square) @ share - 3).max() / 24)
    return bool(worst < special.chdtri(1, NOT_NORMAL / skews.size))
