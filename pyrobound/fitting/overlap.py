"""Where the data say something about a conditional law, and where a fit would only extrapolate."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from pyrobound.data import Data, Floats, Ints, Values
from pyrobound.fitting.nets import Net, classify

# The grades of doubt about a law at one point.
KNOWN, SCARCE, UNKNOWN = 0, 1, 2
# A point is scarce if the data hold its combination of values this much more rarely than chance would,
LEAST_RATIO = 0.01
# or if one of its values is this many standard deviations from any that was seen.
WIDEST_GAP = 0.25


class Overlap:
    """Grades the points at which an intervention asks for a law. It can change only the inputs in `moved`."""

    def __init__(self, data: Data, inputs: Sequence[str], moved: Iterable[str], smoothed: bool, seed: int) -> None:
        self._data, self._inputs = data, tuple(inputs)
        self._seen = {name: np.unique(data.values[name]) for name in data.ordered(moved)}
        self._net = self._fit(seed) if smoothed and self._seen and len(inputs) > 1 else None

    def _fit(self, seed: int) -> Net:
        """Tell real rows from ones whose moved inputs come from other rows. The odds are the ratio of densities."""
        data, rng = self._data, np.random.default_rng(seed)
        mixed = dict(data.values)
        for name in self._seen:
            mixed[name] = data.values[name][rng.choice(len(data), len(data), p=data.weight)]
        features = np.vstack([data.features(self._inputs, mixed), data.features(self._inputs)])
        return classify(features, np.repeat([0, 1], len(data)), 2, np.tile(data.halves, 2), data.size, seed)

    def inverse_ratio(self) -> Floats:
        """For each row, held out: its weight if the moved inputs were independent of the rest, over its real one."""
        if self._net is None:
            return np.ones(len(self._data))
        logits = self._net.held_out(self._data.features(self._inputs), self._data.halves)
        return np.exp(np.minimum(logits[:, 0] - logits[:, 1], -np.log(LEAST_RATIO)))

    def doubt(self, given: Values, n: int) -> Ints:
        scarce, unknown = np.zeros((2, n), bool)
        for name, seen in self._seen.items():
            column, values = self._data.columns[name], given[name]
            gap = np.abs(values - seen[np.searchsorted((seen[1:] + seen[:-1]) / 2, values)])
            unknown |= (gap > 1e-9 * column.spread) & (column.discrete | (values < seen[0]) | (values > seen[-1]))
            scarce |= gap > WIDEST_GAP * column.spread
        if self._net is not None:
            logits = self._net(self._data.features(self._inputs, given))
            scarce |= logits[:, 1] - logits[:, 0] < np.log(LEAST_RATIO)
        return np.where(unknown, UNKNOWN, np.where(scarce, SCARCE, KNOWN))
