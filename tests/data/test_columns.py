import io

import numpy as np
import pandas as pd
import pytest
from truth import read_data

RNG = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        ([0, 1] * 50, "binary"),
        ([True, False] * 50, "binary"),
        (pd.array([True, False] * 50, dtype="boolean"), "binary"),
        (["no", "yes"] * 50, "binary"),
        (["red", "green", "blue", "red"] * 25, "categorical"),
        (pd.Categorical([3, 1, 2, 1] * 25), "categorical"),
        (pd.Categorical(["low", "high", "mid", "low"] * 25, ["low", "mid", "high"], ordered=True), "ordinal"),
        ([1, 2, 3, 4, 5] * 20, "ordinal"),
        (RNG.poisson(80, 100), "count"),
        (RNG.normal(size=100), "continuous"),
    ],
)
def test_each_kind_of_column_is_recognised(values, kind):
    assert read_data(pd.DataFrame({"v": values}), ["v"]).columns["v"].kind == kind


def test_the_user_can_say_how_to_read_a_column():
    frame = pd.DataFrame({"region": [1, 2, 3] * 5})
    assert not read_data(frame, ["region"], kinds={"region": "categorical"}).columns["region"].ordered


def test_declared_levels_count_though_no_row_has_them():
    frame = pd.DataFrame({"grade": pd.Categorical(["b"], ["a", "b", "c"], ordered=True), "flag": [True]})
    columns = read_data(frame, ["grade", "flag"]).columns
    assert columns["grade"].levels == ("a", "b", "c")
    assert columns["flag"].levels == (False, True)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('v\n"1,5"\n"2,5"\n', "numbers as text"),
        ("v\n1.5\n2.5\n?\n", "numbers as text, such as '\\?'"),
        ("v\nYes\nyes \nNo\n", "differ only in case or spaces"),
    ],
)
def test_an_ambiguous_file_gets_a_message_that_names_the_cause(text, message):
    with pytest.raises(ValueError, match=message):
        read_data(pd.read_csv(io.StringIO(text)), ["v"])


def test_dates_are_refused_with_the_fix():
    with pytest.raises(ValueError, match="number of days"):
        read_data(pd.DataFrame({"v": pd.to_datetime(["2020-01-01", "2021-01-01"])}), ["v"])
