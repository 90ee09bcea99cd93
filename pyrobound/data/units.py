"""The independent draws that a table's rows were made from."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy import sparse

from pyrobound.data.columns import Floats, Ints


@dataclass(frozen=True, eq=False)
class Units:
    """A unit is a cluster, or else a distinct row, which stands for `repeats` equal and independent rows.

    `members` gives the share of each distinct row that lies in each unit, if there are clusters. Where the rows'
    weights were estimated, `influence` turns scores under those weights into scores that include their error.
    """

    repeats: Floats
    rows_per_unit: float  # one, if there are no clusters
    members: sparse.csr_array | None = None
    influence: Callable[[Floats], Floats] | None = None
    unweighted: Units | None = None  # the same units before that, whose noise all reweightings of them share
    records: pd.Series | None = None  # under the user's index, each record's distinct row, or -1 if it has no weight

    @classmethod
    def of(cls, row: Ints, weight: Floats, count: Floats, cluster: Ints, size: float) -> Units:
        """From each record's distinct row, weight, frequency and cluster, which is -1 if it has none."""
        mass, squares = np.bincount(row, weight), np.bincount(row, weight**2 / count)
        if cluster.max() < 0:
            return cls(mass**2 / squares, 1.0)
        unit = np.unique(np.where(cluster < 0, -1 - row, cluster), return_inverse=True)[1]
        repeats = np.bincount(unit, weight) ** 2 / np.bincount(unit, weight**2 / count)
        repeats[unit[cluster >= 0]] = 1
        members = sparse.csr_array((weight / mass[row], (unit, row)))
        # Clusters are put in an order that depends on their rows alone, and not on their labels.
        order = np.argsort((members @ np.sqrt(np.arange(len(mass)) + np.pi)).round(9), kind="stable")
        return cls(repeats[order], float(mass.sum() ** 2 / squares.sum() / size), members[order])

    @property
    def length(self) -> int:
        """The number of distinct rows."""
        return len(self.repeats) if self.members is None else self.members.shape[1]

    @property
    def membership(self) -> sparse.csr_array:
        """The share of each distinct row that lies in each unit, with or without clusters."""
        return sparse.eye_array(self.length, format="csr") if self.members is None else self.members

    def totals(self, amounts: Floats) -> Floats:
        """Scores by distinct row, summed by unit."""
        amounts = amounts if self.influence is None else self.influence(amounts)
        return amounts if self.members is None else self.members @ amounts

    def by_row(self, values: Floats) -> Floats:
        """Values by unit, averaged over the units that each distinct row lies in."""
        return values if self.members is None else values @ self.members

    def part(self, kept: Floats) -> tuple[Units, Floats]:
        """The units with only these shares of their repeats, and the share of each distinct row that they hold."""
        shares = self.by_row(kept)
        if self.members is None:
            return replace(self, repeats=np.where(kept > 0, self.repeats * kept, 1)), shares
        members = sparse.diags_array(kept) @ self.members @ sparse.diags_array(1 / np.where(shares > 0, shares, 1))
        inside = np.flatnonzero(kept)
        return replace(self, repeats=(self.repeats * kept)[inside], members=sparse.csr_array(members)[inside]), shares

    def half(self, rng: np.random.Generator) -> Floats:
        """The share of each unit's repeats that lies in a random half of them all."""
        whole = np.maximum(self.repeats.round(), 1).astype(np.int64)
        return rng.binomial(whole, 0.5) / whole

    def halve(self, rng: np.random.Generator) -> Floats:
        """The share of each distinct row that lies in a random half of the units."""
        return np.minimum(self.by_row(self.half(rng)), 1)

    def redraw(self, rng: np.random.Generator, draws: int) -> Floats:
        """Rubin's Bayesian bootstrap: a factor for the weight of each distinct row, one draw to a row."""
        return self.by_row(rng.gamma(self.repeats, size=(draws, len(self.repeats))) / self.repeats)
