import itertools

import numpy as np
import pytest

import pyrobound as pb
from pyrobound.query import evaluate
from pyrobound.query.spans import span

A, B, C = map(pb.Var, "abc")


@pytest.mark.parametrize("seed", range(10))
def test_a_span_holds_every_corner_and_is_tight_with_one_common_factor(seed):
    rng = np.random.default_rng(seed)
    ends, (j, k, m) = dict(zip("abc", np.sort(rng.normal(size=(3, 2))), strict=True)), rng.normal(size=3).tolist()

    def both(expression):
        corners = (dict(zip(ends, each, strict=True)) for each in itertools.product(*ends.values()))
        values = [evaluate(expression, lambda each, at=at: at[each.name]) for at in corners]
        return span(expression, lambda each: tuple(ends[each.name])), (min(values), max(values))

    found, true = both(j * (A * B) + k * B)
    assert found == pytest.approx(true)
    found, true = both(j * (A * B) + k * B + m * (C * (A * B)) + C * B)
    assert found[0] <= true[0] + 1e-12
    assert found[1] >= true[1] - 1e-12
