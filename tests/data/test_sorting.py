"""Orders and distinct rows agree with NumPy's."""

import numpy as np
import pytest

from pyrobound.data.sorting import distinct, rising


@pytest.mark.parametrize("seed", range(5))
def test_the_order_is_the_stable_one_though_values_differ_only_in_their_last_bits(seed):
    rng = np.random.default_rng(seed)
    close = rng.choice([-1.0, 1.0], 3000) + rng.integers(50, size=3000) * 2.0**-52
    odd = rng.choice([0.0, -0.0, np.nan, -np.nan, np.inf, -np.inf, 5e-324, 1e308], 500)
    values = rng.permutation(np.concatenate([close, odd, rng.normal(size=2000)]))
    order, new = rising(values)
    assert order.tolist() == np.argsort(values, kind="stable").tolist()
    np.testing.assert_array_equal(values[order[new]], np.unique(values))


@pytest.mark.parametrize("seed", range(20))
def test_distinct_rows_are_numpys_for_columns_of_any_kind(seed):
    rng, rows = np.random.default_rng(seed), [1, 7, 300, 5000][seed % 4]
    kinds = [
        rng.random(rows) < 0.5,
        rng.integers(100, size=rows).astype(np.int8),
        rng.choice([0, rows], rows),
        rng.integers(-2, 2, rows),
        rng.normal(size=rows).round(1),
        np.sort(rng.normal(size=rows)),
    ]
    columns = [kinds[at] for at in rng.integers(len(kinds), size=4)]
    _, first, group = np.unique(np.transpose(columns), return_index=True, return_inverse=True, axis=0)
    assert [each.tolist() for each in distinct(columns, rows)] == [first.tolist(), group.tolist()]
