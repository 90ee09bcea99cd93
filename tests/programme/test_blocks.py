"""Blocks that are solved apart give the optimum of the whole."""

import numpy as np
import pytest
from scipy import linalg, optimize, sparse

from pyrobound.programme.blocks import BlockSimplex


@pytest.mark.parametrize("seed", range(10))
def test_blocks_of_one_size_but_any_pattern_reach_the_optimum_and_its_dual(seed):
    rng, sizes = np.random.default_rng(seed), [6, 6, 4, 6, 6]
    # One block's basis is often singular in the next.
    parts = [np.vstack([np.ones(15), rng.integers(3, size=(size - 1, 15)) == 0]) for size in sizes]
    rows, columns = rng.permutation(sum(sizes)), rng.permutation(15 * len(sizes))
    matrix = sparse.csc_array(linalg.block_diag(*parts)[rows][:, columns])
    totals, solver = matrix @ rng.random(len(columns)), BlockSimplex(np.arange(len(sizes)).repeat(sizes)[rows])
    solver.add_rows(totals)
    solver.add_columns(np.zeros(len(columns)), matrix)
    for objectives in rng.normal(size=(2, len(columns))):
        solver.set_objectives(objectives)
        values, duals = solver.solve()
        best = -optimize.linprog(-objectives, A_eq=matrix, b_eq=totals).fun
        assert (objectives @ values, totals @ duals) == pytest.approx((best, best))
        np.testing.assert_allclose(matrix @ values, totals, atol=1e-8)
        assert (matrix.T @ duals >= objectives - 1e-8).all()
