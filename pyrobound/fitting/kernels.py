"""A variable's equation as the data give it, and the distribution of what a chain of such equations produces."""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from pyrobound.data import Data, Floats, Ints, Values, stream
from pyrobound.fitting.distributions import Distribution
from pyrobound.fitting.overlap import KNOWN, LEAST_RATIO, UNKNOWN, Overlap
from pyrobound.fitting.regressions import Regression, fit_distribution
from pyrobound.graphs.mixed import unused_name
from pyrobound.nuisance.folds import CrossFitting

# The rows that one pass through a chain may grow to; stacks take a second or two for these.
MOST_ROWS = 300_000
# Evenly spaced quantiles converge fast, so more than this for one variable gain nothing.
MOST_QUANTILES = 2048


@dataclass(frozen=True, eq=False)
class Kernel:
    """One variable's distribution. `reads` maps each input column to the key under which its value is found."""

    variable: str
    reads: Mapping[str, str]
    distribution: Distribution
    levels: Floats  # empty unless the distribution has shares
    overlap: Overlap | None = None
    recorded: Distribution | None = None  # the probability that the value is not missing

    @property
    def distributions(self) -> list[Distribution]:
        return [self.distribution, self.recorded] if self.recorded else [self.distribution]

    def given(self, values: Values) -> Values:
        return {name: values[key] for name, key in self.reads.items()}

    def smoothness(self, data: Data) -> str:
        return smoothness(data, self.variable, self.reads) if self.overlap else ""

    def doubt(self, given: Values, n: int) -> Ints:
        graded = self.overlap.doubt(given, n) if self.overlap else np.full(n, KNOWN)
        return np.where(self.distribution.empty(given, n), UNKNOWN, graded)


def smoothness(data: Data, variable: str, inputs: Iterable[str]) -> str:
    """What a fit takes for granted, if anything."""
    numbers = sorted(name for name in inputs if not data.columns[name].discrete)
    return f"the distribution of {variable} is piecewise smooth in {', '.join(numbers)}" if numbers else ""


def fit_kernel(
    data: Data,
    variable: str,
    inputs: Iterable[str],
    settings: CrossFitting,
    *,
    moved: Iterable[str] = (),
    keys: Mapping[str, str] | None = None,
    mean_matters: bool = False,
) -> Kernel:
    """Fit `variable` given `inputs`. An intervention changes those in `moved`; `keys` renames any that are read."""
    names = data.ordered(inputs)
    options = (variable, names, tuple(name for name in names if name in set(moved)), settings, mean_matters)
    kernel = data.once(options, lambda: _fit(data, *options))
    return replace(kernel, reads={name: (keys or {}).get(name, name) for name in names})


def _fit(
    data: Data, variable: str, names: Sequence[str], changed: Sequence[str], settings: CrossFitting, mean_matters: bool
) -> Kernel:
    present, recorded = ~np.isnan(data.values[variable]), None
    if not present.all():
        flag = unused_name("recorded", data.columns)
        recorded = fit_distribution(data.with_column(flag, present.astype(float)), flag, names, settings, moved=changed)
        data = data.where(present)
    distribution = fit_distribution(data, variable, names, settings, moved=changed, mean_matters=mean_matters)
    overlap = Overlap(data, names, changed, distribution.fitted, settings)
    if isinstance(distribution, Regression):
        distribution.target(overlap.distributions, 1 / np.maximum(overlap.own_ratio, LEAST_RATIO))
    return Kernel(variable, {}, distribution, data.columns[variable].points, overlap, recorded)


@dataclass(frozen=True, eq=False)
class Branches:
    """Weighted continuations of some starting points. The weights of each start's branches sum to one."""

    values: Values
    start: Ints
    weight: Floats
    doubt: Ints  # the worst grade on the way
    exact: bool = True  # no variable was sampled
    parent: Ints | None = None  # each one's branch before the last variable
    probability: Floats | None = None  # the quantile at which that variable was drawn, if it was

    def split(self, variable: str, values: Floats, shares: Floats, probability: Floats | None) -> Branches:
        """Continue each branch with each of a row of values."""
        parent, choice = np.nonzero(shares)
        grown = {name: column[parent] for name, column in self.values.items()}
        grown[variable] = np.broadcast_to(values, shares.shape)[parent, choice]
        weight = self.weight[parent] * shares[parent, choice]
        probability = None if probability is None else probability[parent, choice.clip(max=probability.shape[1] - 1)]
        return Branches(grown, self.start[parent], weight, self.doubt[parent], self.exact, parent, probability)


def expand(kernels: Sequence[Kernel], values: Values, unit: Ints, seed: int, *, mean_last: bool = False) -> Branches:
    """Run a chain from each starting point. Starts with the same `unit` share their random numbers."""
    return collections.deque(unfold(kernels, values, unit, seed, mean_last), maxlen=1).pop()


def unfold(
    kernels: Sequence[Kernel], values: Values, unit: Ints, seed: int, mean_last: bool, most: int = MOST_ROWS
) -> Iterator[Branches]:
    """The starts, and then the branches after each variable.

    A discrete variable branches into all its levels while there is room, and any other into evenly spaced quantiles.
    A missing value is NaN. With `mean_last`, the last variable takes its mean.
    """
    rng, count = stream(seed, "quantiles"), len(unit)
    angles = (math.sqrt(k) for k in itertools.count(2) if all(k % factor for factor in range(2, k)))
    branches = Branches(values, np.arange(count), np.ones(count), np.full(count, KNOWN))
    yield branches
    for place, kernel in enumerate(kernels):
        given, n, probability = kernel.given(branches.values), len(branches.start), None
        doubt, exact = np.maximum(branches.doubt, kernel.doubt(given, n)), branches.exact
        drawing, room = kernels[place : len(kernels) - mean_last], max(most / n, 1)
        if not drawing:
            drawn, shares = kernel.distribution.mean(given, n)[:, None], np.ones((n, 1))
        elif 0 < len(kernel.levels) <= room:
            drawn, shares = kernel.levels[None], kernel.distribution.shares(given, n)
        else:
            reserved = min(math.prod(len(later.levels) or 1 for later in drawing[1:]), math.sqrt(room))
            width, exact = min(int(room / reserved), MOST_QUANTILES), False
            # Each variable turns by its own irrational angle from branch to branch, which spreads them evenly.
            turn = (np.arange(n) - np.searchsorted(branches.start, branches.start)) * next(angles)
            offset = (rng.random(unit.max() + 1)[unit[branches.start]] + turn) % 1
            probability = (np.arange(width) + offset[:, None]) / width
            drawn = kernel.distribution.draw(
                {name: column.repeat(width) for name, column in given.items()}, probability.ravel()
            )
            drawn, shares = drawn.reshape(n, width), np.full((n, width), 1 / width)
        if kernel.recorded:
            seen = kernel.recorded.mean(given, n)[:, None]
            drawn = np.pad(drawn, [(0, 0), (0, 1)], constant_values=np.nan)
            shares = np.hstack([shares * seen, np.where(seen < 1 - 1e-12, 1 - seen, 0)])
        branches = Branches(branches.values, branches.start, branches.weight, doubt, exact)
        branches = branches.split(kernel.variable, drawn, shares, probability)
        yield branches
