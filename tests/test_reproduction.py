"""The paper's experiments, with the default engine."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import reproduce


def last_row(name):
    case = reproduce.EXPERIMENTS[name](np.random.default_rng(0))
    case = replace(case, truths=dict([*case.truths.items()][-1:]))
    return case, pd.DataFrame(reproduce.measure(case, paper=False))


@pytest.mark.parametrize("name", ["toy", "nonlinear", "linear"])
def test_a_simulations_truth_is_inside_the_confidence_interval(name):
    assert reproduce.held(last_row(name)[1], "confidence").all()


def test_on_adult_the_bounds_are_manskis_and_hold_the_reference():
    case, rows = last_row("adult")
    high, low, income = case.data.education == 16, case.data.education == 10, case.data.income
    seen = (income * high).mean() - (income * low).mean()
    assert [*rows.default_lower, *rows.default_upper] == pytest.approx([seen - (~low).mean(), seen + (~high).mean()])
    assert reproduce.held(rows, "default").all()


def test_the_neural_engine_holds_the_truth_of_the_first_figure():
    rows = pd.DataFrame(reproduce.measure(reproduce.toy(np.random.default_rng(0)), paper=False, neural=True))
    assert (reproduce.held(rows, "neural") & reproduce.held(rows, "inner") & rows.neural_verified).all()
    assert "its `inner`" in reproduce.markdown(rows)


def test_the_table_marks_an_interval_that_misses_the_truth():
    rows = last_row("toy")[1].assign(paper_lower=0.5, paper_upper=0.9)
    table = reproduce.markdown(rows)
    assert "**[0.500, 0.900]**" in table
    assert table.count("**") == 2
    assert len(reproduce.figure(rows).axes) == 1
