"""A linear programme on HiGHS that grows between solves."""

from __future__ import annotations

import time
from typing import Any

import highspy
import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from pyrobound.deadline import DEADLINE, OutOfTime

Vector = NDArray[Any]

# Cells of a table can have shares far below the solver's usual tolerance of 1e-7.
TOLERANCE = 1e-9


class Simplex:
    """Maximises over columns that are zero or more, subject to rows that each equal a total."""

    def __init__(self, interior: bool = False, dual_start: bool = False) -> None:
        """`interior` uses an interior point method, which starts afresh each time but suits many rows.

        With `dual_start` the first solve is by the dual method, which is several times as fast on transport problems.
        """
        self._highs = highspy.Highs()
        self._highs.silent()
        if interior:
            self._highs.setOptionValue("solver", "ipm")
            self._highs.setOptionValue("run_crossover", "choose")
            self._highs.setOptionValue("ipm_optimality_tolerance", TOLERANCE)
        else:
            # New columns and new objectives leave the last solution feasible, so the primal method carries on from it.
            self._highs.setOptionValue("presolve", "off")
            methods = highspy.simplex_constants
            method = methods.kSimplexStrategyChoose if dual_start else methods.kSimplexStrategyPrimal
            self._highs.setOptionValue("simplex_strategy", method)
        self._highs.setOptionValue("primal_feasibility_tolerance", TOLERANCE)
        self._highs.setOptionValue("dual_feasibility_tolerance", TOLERANCE)

    @property
    def rows(self) -> int:
        return self._highs.getNumRow()

    @property
    def basis(self) -> highspy.HighsBasis:
        return self._highs.getBasis()

    def start_from(self, basis: highspy.HighsBasis) -> None:
        """The basis of any programme of this size. HiGHS repairs it if it is singular in this one."""
        basis.alien = True
        self._highs.setBasis(basis)
        # Steepest edge weights take longer to set up than the few pivots that are left.
        devex = highspy.simplex_constants.kSimplexEdgeWeightStrategyDevex
        self._highs.setOptionValue("simplex_dual_edge_weight_strategy", devex)

    def add_rows(self, totals: Vector) -> None:
        self._highs.addRows(len(totals), totals, totals, 0, np.zeros(len(totals), int), np.zeros(0, int), np.zeros(0))

    def add_columns(
        self, objectives: Vector, matrix: sparse.csc_array, most: Vector | float = highspy.kHighsInf
    ) -> None:
        limits = np.zeros(len(objectives)), np.full(len(objectives), most)
        self._highs.addCols(
            len(objectives), -objectives, *limits, matrix.nnz, matrix.indptr[:-1], matrix.indices, matrix.data
        )

    def set_objectives(self, objectives: Vector) -> None:
        self._highs.changeColsCost(len(objectives), np.arange(len(objectives)), -objectives)

    def set_totals(self, totals: Vector) -> None:
        """Give the first rows new totals. That leaves the last duals feasible, so the dual method carries on."""
        self._highs.setOptionValue("simplex_strategy", highspy.simplex_constants.kSimplexStrategyChoose)
        self._highs.changeRowsBounds(len(totals), np.arange(len(totals)), totals, totals)  # type: ignore[attr-defined]

    def set_ceiling(self, row: int, most: float) -> None:
        """Let a row be anything up to `most`."""
        self._highs.changeRowBounds(row, -highspy.kHighsInf, most)

    def solve(self) -> tuple[Vector, Vector]:
        """The columns' values, and the rows' duals."""
        self._highs.setOptionValue("time_limit", self._highs.getRunTime() + max(DEADLINE.get() - time.time(), 0.0))
        self._highs.run()
        if self._highs.getModelStatus() == highspy.HighsModelStatus.kTimeLimit:
            raise OutOfTime
        if self._highs.getModelStatus() != highspy.HighsModelStatus.kOptimal:
            raise ArithmeticError(f"The linear programme ended as {self._highs.getModelStatus().name}.")
        solution = self._highs.getSolution()
        return np.maximum(solution.col_value, 0), -np.array(solution.row_dual)
