import pytest
from truth import table

import pyrobound as pb


def test_the_published_e_value_is_the_strength_that_explains_the_ratio_away():
    strength = pb.e_value(10.73)
    assert strength == pytest.approx(20.95, abs=0.005)
    assert strength**2 / (2 * strength - 1) == pytest.approx(10.73)
    assert pb.e_value(1 / 10.73) == pytest.approx(strength) == pb.e_value(21.46, threshold=2)


def test_of_a_result_or_an_interval_the_nearer_end_counts():
    y = pb.Var("y")
    found = pb.bound("x -> y", table([[300, 200], [100, 400]], "xy"), pb.E(y.do(x=0)) / pb.E(y.do(x=1)), counts="n")
    assert pb.e_value(found) == pytest.approx(2 + 2**0.5)
    assert pb.e_value(found.confidence()) == pb.e_value(found.confidence().upper)


@pytest.mark.parametrize("ratio", [-0.2, (2, 1), "2", None, float("nan"), (1, 2, 3)])
def test_it_needs_a_risk_ratio(ratio):
    with pytest.raises(ValueError, match="not a risk ratio"):
        pb.e_value(ratio)


def test_the_result_for_a_difference_is_refused():
    found = pb.bound("x -> y", table([[80, 20], [30, 70]], "xy"), pb.ace("x", "y"), counts="n")
    with pytest.raises(ValueError, match="is not a risk ratio"):
        pb.e_value(found)
