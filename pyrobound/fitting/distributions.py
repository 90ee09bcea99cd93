"""The conditional distribution of one variable, and the table that gives it where the data fill one."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from pyrobound.data import Column, Data, Floats, Ints, Values
from pyrobound.fitting.sampler import InverseCDF
from pyrobound.nuisance.means import cell_of


class Distribution(ABC):
    """The distribution of a variable given others. Methods take the values of those others, and the number of units."""

    fitted = True  # whether it comes from a regression, and is not just read off the data
    misfit = 0.0  # what a critic finds in its held-out residuals, in standard deviations of the variable

    @abstractmethod
    def mean(self, given: Values, n: int) -> Floats: ...

    @abstractmethod
    def draw(self, given: Values, probability: Floats) -> Floats:
        """The quantiles at `probability`."""

    def shares(self, given: Values, n: int) -> Floats:
        """The probability of each level of a discrete variable."""
        raise TypeError("Only a discrete variable has shares.")

    def empty(self, given: Values, n: int) -> NDArray[np.bool_]:
        """Where a table has no rows."""
        return np.zeros(n, bool)


class Learned(Distribution):
    """A distribution from `data`. What it says of each row is learnt from the others, or from all alike."""

    data: Data
    column: Column

    @abstractmethod
    def residuals(self) -> Floats:
        """Each row's value less its mean."""

    @abstractmethod
    def own_shares(self) -> Floats:
        """Each row's probability of each level."""

    @abstractmethod
    def own_quantiles(self, levels: dict[str, float], probability: float) -> Floats:
        """Each row's quantile, with some inputs set to `levels`."""

    @abstractmethod
    def ranks(self) -> Floats:
        """The least and the most rank that each row's value has in its distribution."""


class TableDistribution(Learned):
    """The data's own rows, cell by cell. An empty cell borrows all the rows."""

    fitted = False

    def __init__(self, data: Data, variable: str, inputs: Sequence[str]) -> None:
        self.data, self.column, self.inputs = data, data.columns[variable], [data.columns[name] for name in inputs]
        self._spare = math.prod(len(column.levels) for column in self.inputs)
        order = np.argsort(data.values[variable], kind="stable")
        cell = np.append(self._code(data.values, len(data))[order], np.full(len(data), self._spare))
        self._values, weight = np.tile(data.values[variable][order], 2), np.tile(data.weight[order], 2)
        self._mass = np.bincount(cell, weight)
        self._cell, self._share = cell, weight / self._mass[cell]
        self._sampler = InverseCDF(cell, weight)

    def _code(self, given: Values, n: int) -> Ints:
        return cell_of(self.data, [column.name for column in self.inputs], given, n)

    def locate(self, given: Values, n: int) -> Ints:
        code = self._code(given, n)
        return np.where(self._mass[code] > 0, code, self._spare)

    def residuals(self) -> Floats:
        return self.data.values[self.column.name] - self.mean(self.data.values, len(self.data))

    def own_shares(self) -> Floats:
        return self.shares(self.data.values, len(self.data))

    def own_quantiles(self, levels: dict[str, float], probability: float, rows: Data | None = None) -> Floats:
        """With `rows`, for those in place of the table's own."""
        data = self.data if rows is None else rows
        given = {**data.values, **{name: np.full(len(data), at) for name, at in levels.items()}}
        return self.draw(given, np.full(len(data), probability))

    def ranks(self) -> Floats:
        data, cell = self.data, self.locate(self.data.values, len(self.data))
        return self._sampler.ranks(cell, data.values[self.column.name], self._values)

    def empty(self, given: Values, n: int) -> NDArray[np.bool_]:
        return self.locate(given, n) == self._spare

    def mean(self, given: Values, n: int) -> Floats:
        return np.bincount(self._cell, self._share * self._values)[self.locate(given, n)]

    def shares(self, given: Values, n: int) -> Floats:
        table = np.zeros((len(self._mass), len(self.column.levels)))
        np.add.at(table, (self._cell, self.column.index(self._values)), self._share)
        return table[self.locate(given, n)]

    def draw(self, given: Values, probability: Floats) -> Floats:
        return self._values[self._sampler.draw(self.locate(given, len(probability)), probability)]
