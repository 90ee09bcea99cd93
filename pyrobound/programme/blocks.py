"""A linear programme whose matrix is block diagonal, solved one block at a time.

Strata that no row on the population joins are such blocks. They have like tables, so one's optimal basis is a few
pivots from the next one's.
"""

from __future__ import annotations

import highspy
import numpy as np
from scipy import sparse

from pyrobound.data import Floats, Ints
from pyrobound.simplex import Simplex


class BlockSimplex:
    """It is built and solved as a `Simplex` is. `block` numbers the rows' blocks, and no column has rows in two."""

    def __init__(self, block: Ints) -> None:
        self._block, self._matrix = block, sparse.csc_array((len(block), 0))
        self._totals = self._objectives = self._most = np.zeros(0)
        self._bases: dict[int, highspy.HighsBasis] = {}

    def add_rows(self, totals: Floats) -> None:
        self._totals = np.append(self._totals, totals)

    def add_columns(self, objectives: Floats, matrix: sparse.csc_array, most: Floats | float = np.inf) -> None:
        shape = len(self._block), len(objectives)
        self._matrix = sparse.hstack(
            [self._matrix, sparse.csc_array((matrix.data, matrix.indices, matrix.indptr), shape)], format="csc"
        )
        self._objectives = np.append(self._objectives, objectives)
        self._most, self._bases = np.append(self._most, np.full(len(objectives), most)), {}

    def set_objectives(self, objectives: Floats) -> None:
        self._objectives = objectives

    def solve(self) -> tuple[Floats, Floats]:
        """A block starts from its own last basis, or else from that of the last block of its size."""
        matrix, latest = self._matrix, dict[tuple[int, int], highspy.HighsBasis]()
        owner, place = self._block[matrix.indices[matrix.indptr[:-1]]], np.zeros(len(self._block), int)
        values, duals = np.zeros(len(owner)), np.zeros(len(place))
        for block in np.unique(owner).tolist():
            rows, columns = np.flatnonzero(self._block == block), np.flatnonzero(owner == block)
            place[rows], part, shape = np.arange(len(rows)), matrix[:, columns], (len(rows), len(columns))
            solver, own = Simplex(dual_start=True), sparse.csc_array((part.data, place[part.indices], part.indptr))
            solver.add_rows(self._totals[rows])
            solver.add_columns(self._objectives[columns], own, self._most[columns])
            if basis := self._bases.get(block, latest.get(shape)):
                solver.start_from(basis)
            values[columns], duals[rows] = solver.solve()
            self._bases[block] = latest[shape] = solver.basis
        return values, duals
