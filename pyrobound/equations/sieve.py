"""Terms for any function of one column, and their tensor products.

A number x is expanded in t(x), which lies halfway between x and its normal score, so that a logarithm of a skewed
column is as smooth as a line. The terms are x, its square, and the Karhunen-Loeve expansion of a Matern process in t
whose paths are as rough as a kink. They are centred, uncorrelated in the data, and in falling order of size.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import interpolate, sparse, special

from pyrobound.data import Data, Floats, Values, quantiles
from pyrobound.fitting.partition import hats

# An ordered column with more levels than this is a curve through them, since few instruments tell so many apart.
FEW_LEVELS = 6
# Normal scores are measured at these places and joined smoothly. More places would add the sample's own wiggles.
SCORES = np.linspace(-2.5, 2.5, 9)
# Terms are tabulated at this many points, and joined by lines.
GRID = 512
# The process is a sum of this many cosines. The finest has a half period of about a tenth of a standard deviation.
COSINES = 72
# These few stand for all the finer ones, which are never fitted. They matter where noise is slight.
FINER = np.array([79, 89, 101, 113, 127, 149, 173, 199])
# The cosines' sizes fall with this power of the frequency. At 1.5, smoothing leaves as much as it does at a kink.
DECAY = 1.5
# A value that holds this share of the rows, such as a dose of zero, may lie off the curve.
ATOM = 0.1
# Against a line of size one, the size of the square, of the other bends together, and of a jump at such a value.
BEND = 0.5


@dataclass(frozen=True, eq=False)
class Expansion:
    """Terms of one column. The first `plain` are its line or its indicators."""

    name: str
    grid: Floats
    table: Floats  # by point of the grid, and term
    plain: int
    process: Floats | None = None  # a table of the process, less its line alone; None for indicators
    finer: Floats | None = None  # and of the part of it that the cosines leave out

    @classmethod
    def by_level(cls, data: Data, name: str) -> Expansion:
        seen, place = np.unique(data.values[name], return_inverse=True)
        mass = np.bincount(place, data.weight)
        table = np.delete(np.eye(len(seen)) - mass, data.columns[name].rank[data.columns[name].index(seen)].argmin(), 1)
        return cls(name, seen, table, len(seen) - 1)

    @classmethod
    def of(cls, data: Data, name: str) -> Expansion:
        column, values = data.columns[name], data.values[name]
        if not np.ptp(values):
            return cls(name, values[:1], np.zeros((1, 0)), 0)
        if column.discrete and (len(column.levels) <= FEW_LEVELS or not column.ordered):
            return cls.by_level(data, name)
        grid, waves, finer = _process(values, data.weight, column.spread)
        located = _hats(values, grid)
        mass = located.T @ sparse.diags_array(data.weight) @ located

        def beyond(table: Floats, others: Floats) -> tuple[Floats, float]:
            """The principal components of what a regression leaves, over their total spread; and that spread."""
            table = table - others @ np.linalg.lstsq(others.T @ (mass @ others), others.T @ (mass @ table), 1e-12)[0]
            sizes, turns = np.linalg.eigh(table.T @ (mass @ table))
            # A column with two values has no bends at its rows, but it has them in between.
            spread = math.sqrt(sizes.sum()) if sizes.sum() > 1e-12 else 1.0
            return table @ turns[:, ::-1] / spread, spread

        line = (grid[:, None] - column.centre) / column.spread
        straight = np.hstack([np.ones_like(line), line])
        square, _ = beyond(line**2, straight)
        rest, _ = beyond(waves, np.hstack([straight, square]))
        process, spread = beyond(waves, straight)
        return cls(name, grid, np.hstack([line, BEND * square, BEND * rest]), 1, process, finer / spread)

    @property
    def width(self) -> int:
        return self.table.shape[1]

    @property
    def bends(self) -> tuple[Expansion, ...]:
        """The square, the process and its finer part. A curve is its line plus some of each. Indicators have none."""
        if self.process is None or self.finer is None:
            return ()
        return tuple(Expansion(self.name, self.grid, at, 0) for at in (self.table[:, 1:2], self.process, self.finer))

    def first(self, count: int) -> Expansion:
        """The smoothest terms. Indicators are all kept."""
        return replace(self, table=self.table[:, : max(count, self.plain)])

    def __call__(self, given: Values) -> Floats:
        return _hats(given[self.name], self.grid) @ self.table


Product = Sequence[Expansion]


def width(products: Iterable[Product]) -> int:
    return sum(math.prod(each.width for each in product) for product in products)


def saturated(factors: Sequence[Expansion], leading: int) -> list[Product]:
    """Every product of these that holds one of the first `leading`, from the shortest."""
    places = (itertools.combinations(range(len(factors)), order + 1) for order in range(len(factors)))
    return [[factors[at] for at in each] for each in itertools.chain(*places) if each[0] < leading]


def finest(products: Sequence[Product], room: float) -> list[Product]:
    """The products with as many terms of each factor as there is room for, and at least the plain ones."""
    for count in range(COSINES, 0, -1):
        widths = ([min(max(count, each.plain), each.width) for each in product] for product in products)
        if sum(map(math.prod, widths)) <= room:
            break
    return [[each.first(count) for each in product] for product in products]


def evaluate(products: Iterable[Product], given: Values) -> Floats:
    """The terms of these tensor products, side by side."""
    blocks = (functools.reduce(crossed, (each(given) for each in product)) for product in products)
    return np.hstack([np.zeros((len(next(iter(given.values()))), 0)), *blocks])


def crossed(first: Floats, second: Floats) -> Floats:
    """Each column of one times each column of the other."""
    return (first[:, :, None] * second[:, None, :]).reshape(len(first), first.shape[1] * second.shape[1])


def _hats(values: Floats, grid: Floats) -> sparse.csr_array:
    below, share = hats(values, grid)
    places = np.column_stack([below, np.minimum(below + 1, len(grid) - 1)])
    shares, starts = np.column_stack([1 - share, share]), 2 * np.arange(len(values) + 1)
    return sparse.csr_array((shares.ravel(), places.ravel(), starts), shape=(len(values), len(grid)))


def _process(values: Floats, weight: Floats, spread: float) -> tuple[Floats, Floats, Floats]:
    """A grid that is even in t; terms whose sum with standard normal weights is the process; and finer ones."""
    points, place = np.unique(values, return_inverse=True)
    mass = np.bincount(place, weight)
    knots = np.unique([points[0], *quantiles(values, weight, special.ndtr(SCORES)), points[-1]])
    scores = special.ndtri((mass.cumsum() - mass / 2).clip(1e-4, 1 - 1e-4))[np.searchsorted(points, knots)]
    low, middle, high = quantiles(values, weight, np.array([0.1, 0.5, 0.9]))
    reach = max(high - low, spread / 10)
    places = (scores + 2.5 * np.arcsinh((knots - middle) / reach)) / 2
    even = np.linspace(places[0], places[-1], GRID)
    grid = interpolate.PchipInterpolator(places, knots)(even)
    grid[[0, -1]] = points[[0, -1]]
    atoms = points[mass > ATOM]
    distinct = np.unique(np.append(grid, atoms))
    even = np.interp(distinct, grid, even)
    # Cosines are flat at both ends of their range, so that reaches a little past the data.
    step = np.pi / (np.ptp(places) + 2)
    orders = np.append(np.arange(1, COSINES + 1), FINER)
    variances = (1 + (step * orders) ** 2) ** -DECAY
    variances[COSINES:] = variances[COSINES - 1] * COSINES / (2 * DECAY - 1) / len(FINER)
    waves = np.sqrt(variances / variances.sum()) * np.cos(np.outer(even - places[0] + 1, step * orders))
    return distinct, np.column_stack([waves[:, :COSINES], BEND * (distinct[:, None] == atoms)]), waves[:, COSINES:]
