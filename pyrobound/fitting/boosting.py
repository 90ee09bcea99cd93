"""A conditional mean by cross-fitted boosted trees, for the rules and thresholds that curves and pairs miss."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pyrobound.data import Column, Data, Floats, Values, quantiles, stream

FOLDS = 4
# The prediction only becomes a term of a regression, which rescales it, so a few small trees do.
TREES, LEAVES, LEAF_ROWS, RATE = 30, 8, 20, 0.2
# A threshold is placed to within one part in this many, and is learnt from at most this many rows.
BINS, MOST_ROWS = 128, 20_000


@dataclass(frozen=True, eq=False)
class Boosted:
    """The mean of the folds' models."""

    columns: Sequence[Column]
    edges: Sequence[Floats]
    models: Sequence[Any]

    def features(self, given: Values) -> Floats:
        blocks = (
            np.searchsorted(edges, given[column.name]) if column.ordered else column.terms(given[column.name])
            for column, edges in zip(self.columns, self.edges, strict=True)
        )
        return np.column_stack(list(blocks)).astype(float)

    def __call__(self, given: Values) -> Floats:
        features = self.features(given)
        return np.mean([model.predict(features) for model in self.models], axis=0)


def cross_fit(data: Data, target: Floats, inputs: Sequence[str]) -> tuple[Boosted, Floats]:
    """The fit, and each row's prediction from the folds that hold none of its cluster."""
    # Imported here because an equation with no covariates should not wait for it.
    from sklearn.ensemble import HistGradientBoostingRegressor

    shares, rng = np.arange(1, BINS) / BINS, stream(0, "boosting")
    edges = [np.unique(quantiles(data.values[name], data.weight, shares)) for name in inputs]
    models: list[Any] = []
    boosted = Boosted([data.columns[name] for name in inputs], edges, models)
    unit = data.origin if data.units.members is None else data.units.members.argmax(0)[data.origin]
    fold = (rng.permutation(unit.max() + 1) % FOLDS)[unit]
    features, predicted = boosted.features(data.values), np.full(len(data), data.weight @ target)
    for held in (fold == each for each in np.unique(fold) if np.ptp(fold)):
        rows = rng.permutation(np.flatnonzero(~held))[:MOST_ROWS]
        model = HistGradientBoostingRegressor(
            learning_rate=RATE,
            max_iter=TREES,
            max_leaf_nodes=LEAVES,
            min_samples_leaf=max(1, round(LEAF_ROWS * min(len(data) / data.rows, 1))),
            early_stopping=False,
        )
        weight = data.weight[rows] * data.rows if np.ptp(data.weight) else None
        models.append(model.fit(features[rows], target[rows], sample_weight=weight))
        predicted[held] = model.predict(features[held])
    return boosted, predicted
