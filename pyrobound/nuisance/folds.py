"""How the rows are split into folds, so that each is predicted by models that did not see it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyrobound.data import Data, Floats, Ints, distinct, stream

# Each model then learns from four fifths of the rows.
FOLDS = 5
# A model learns from no more rows than these, or than the second figure if it has one of the data's own halves. The
# product of two fits' errors is by then far below the noise.
MOST_TAUGHT, MOST_TAUGHT_IN_HALF = 100_000, 2**16
# Every fold and every repeat is a further fit of each learner.
MOST_FOLDS, MOST_REPEATS = 50, 100
# A column labels the clusters if this share of its values lie in one cluster each.
NESTED = 0.5
# A treatment varies within clusters if it does so in this share of them. A few may be slips of coding.
VARYING = 0.2


@dataclass(frozen=True, eq=False)
class Learners:
    """The user's own scikit-learn estimators. With no classifier, the regressor fits probabilities too."""

    regressor: Any
    classifier: Any = None

    @classmethod
    def read(cls, learners: Any) -> Learners:
        given = list(learners) if isinstance(learners, list | tuple) else [learners]
        usable = all(
            hasattr(each, "fit") and hasattr(each, "get_params") and not isinstance(each, type) for each in given
        )
        classifiers = [each for each in given if hasattr(each, "predict_proba")]
        regressors = [each for each in given if hasattr(each, "predict") and not hasattr(each, "predict_proba")]
        if usable:
            from sklearn.base import is_classifier  # the user has loaded it already

            usable = len(regressors) == 1 and len(classifiers) == len(given) - 1 <= 1
            usable = usable and not is_classifier(regressors[0])
        if not usable:
            raise TypeError(
                f"learners={learners!r} is not a scikit-learn regressor and a classifier with predict_proba. Pass one "
                "of each, as in learners=(RandomForestRegressor(), RandomForestClassifier())."
            )
        return cls(*regressors, *classifiers)


@dataclass(frozen=True)
class CrossFitting:
    """The user's choices. With no `repeats`, each fit is repeated for as long as its split matters."""

    seed: int = 0
    folds: int = FOLDS
    repeats: int | None = None
    learners: Learners | None = None
    halves: bool = False  # the folds are the data's own two halves

    def __post_init__(self) -> None:
        for name, least, most in (("folds", 2, MOST_FOLDS), ("repeats", 1, MOST_REPEATS)):
            value = getattr(self, name)
            whole = isinstance(value, Integral) and not isinstance(value, bool) and least <= int(value) <= most
            if not whole and (name, value) != ("repeats", None):
                raise ValueError(f"{name}={value!r} is not a whole number from {least} to {most}. Give one.")

    def suited_to(self, units: float) -> CrossFitting:
        """By default, the fewest folds that still give each model all the rows that it can learn from.

        >>> [CrossFitting().suited_to(units).folds for units in (2000, 140_000, 10**6)]
        [5, 4, 2]
        """
        enough = (folds for folds in range(2, FOLDS) if units * (folds - 1) / folds >= MOST_TAUGHT)
        return replace(self, folds=next(enough, FOLDS)) if self.folds == FOLDS else self

    @property
    def most_rows(self) -> int:
        """The training rows of all the folds together."""
        return 2 * MOST_TAUGHT_IN_HALF if self.halves else MOST_TAUGHT * self.folds // (self.folds - 1)


def deal(data: Data, settings: CrossFitting, repeat: int, by_row: bool) -> Floats:
    """By fold, the share of each row that lies there. Clusters stay whole, unless they are dealt `by_row`."""
    if settings.halves:
        return data.once("shares of the halves", lambda: np.array([data.first_half, 1 - data.first_half]))
    units, rng = data.units, stream(settings.seed, f"folds {repeat}")
    present = np.bincount(data.origin, minlength=units.length) > 0
    if by_row or units.members is None:
        repeats = np.bincount(data.origin, data.weight * data.rows, units.length) if by_row else units.repeats
        return _dealt(repeats, present, settings.folds, rng)[:, data.origin]
    return units.by_row(_dealt(units.repeats, units.members @ present > 0, settings.folds, rng))[:, data.origin]


def splits_clusters(data: Data, inputs: Sequence[str], assigned: Sequence[str]) -> bool:
    """Whether rows must be compared within their clusters, whose own effects no other cluster can show.

    That is so if an input labels the clusters, and the treatments or instruments in `assigned` vary within them.
    """
    if data.units.members is None or not assigned:
        return False
    parts = data.units.members[:, data.origin].tocoo()

    def spread(name: str) -> tuple[Ints, Ints]:
        """How many clusters each value lies in, and how many values each cluster has."""
        values = data.values[name][parts.col]
        first, _ = distinct([values, parts.row], parts.nnz)
        return np.unique(values[first], return_counts=True)[1], np.unique(parts.row[first], return_counts=True)[1]

    counts = (spread(name)[0] for name in inputs if name not in assigned)
    nested = any(2 * len(each) <= data.rows and np.mean(each == 1) > NESTED for each in counts)
    return nested and all(np.mean(spread(name)[1] > 1) > VARYING for name in assigned)


def _dealt(repeats: Floats, present: NDArray[np.bool_], folds: int, rng: np.random.Generator) -> Floats:
    """Single units are dealt evenly, and those that repeat at random."""
    whole, shares = np.maximum(repeats.round(), 1).astype(np.int64), np.zeros((folds, len(repeats)))
    shares[rng.permutation(int(present.sum())) % folds, np.flatnonzero(present)] = 1
    many = np.flatnonzero(present & (whole > 1))
    shares[:, many] = rng.multinomial(whole[many], np.full(folds, 1 / folds)).T / whole[many]
    return shares
