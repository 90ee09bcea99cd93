import numpy as np
import pytest
from refutation import EDGES, refuted
from truth import INSTRUMENT, table

import pyrobound as pb


@pytest.mark.parametrize("edge", EDGES)
@pytest.mark.parametrize("rows", [200, 20_000])
def test_a_valid_instrument_on_the_edge_of_its_inequalities_is_not_refuted(edge, rows):
    rng = np.random.default_rng(0)
    assert not any(refuted(EDGES[edge], rows, rng) for _ in range(40))


def test_a_violation_in_one_stratum_of_many_is_found():
    counts = np.full((12, 2, 2, 2), 250)
    counts[5] = [[[800, 50], [100, 50]], [[50, 700], [100, 150]]]
    with pytest.raises(pb.Refuted):
        pb.bound(f"{INSTRUMENT}; c -> {{z x y}}", table(counts, "czxy"), pb.ace("x", "y"), counts="n")
