import io

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from truth import read_data

import pyrobound as pb
from pyrobound.data.columns import read_column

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


def dictionary(codes, levels, ordered=False, index="int8"):
    return pa.DictionaryArray.from_arrays(pa.array(codes, index), levels, ordered=ordered)


@pytest.mark.parametrize(
    ("chunks", "kind", "levels", "cells"),
    [
        ([dictionary([0, 1, None], ["b", "a"])], "binary", ("a", "b"), ["b", "a", None]),
        ([dictionary([0, 2, 1], ["b", None, "a"])], "binary", ("a", "b"), ["b", "a", None]),
        ([dictionary([1, None], ["b", "a"], index="uint32")], "binary", ("a", "b"), ["a", None]),
        ([dictionary([0], ["c"]), dictionary([0, 1], ["b", "a"])], "categorical", ("a", "b", "c"), ["c", "b", "a"]),
        ([dictionary([2, 0], ["low", "mid", "high"], True)], "ordinal", ("low", "mid", "high"), ["high", "low"]),
        ([dictionary([0, 1, None], [True, False])], "binary", (False, True), [True, False, None]),
        ([dictionary([0, 1, 2, None], [30, 10, 20])], "categorical", (10, 20, 30), [30, 10, 20, None]),
    ],
)
def test_an_arrow_dictionary_is_read_as_a_categorical(chunks, kind, levels, cells):
    series = pd.Series(pd.arrays.ArrowExtensionArray(pa.chunked_array(chunks)))
    column, values = read_column("v", series, np.ones(len(cells)), len(cells), None, ())
    assert (column.kind, column.levels) == (kind, levels)
    assert [None if np.isnan(value) else levels[column.index(value)] for value in values] == cells


def test_a_frame_of_arrow_dictionaries_gives_manskis_bounds():
    cells = {"x": ["pill", "pill", "none", "none"], "y": [1, 0, 1, 0], "n": [40, 10, 20, 30]}
    encoded = pa.table({name: pa.array(values).dictionary_encode() for name, values in cells.items()})
    data = encoded.to_pandas(types_mapper=pd.ArrowDtype)
    result = pb.bound("x -> y; x <-> y", data, pb.ace("x", "y", "pill", "none"), counts="n")
    assert (result.lower, result.upper) == pytest.approx((-0.3, 0.7))


@pytest.mark.parametrize(
    ("labels", "used", "kind", "expected"),
    [
        (["No", "Yes", "Don't know", "Refused"], 3, None, "categorical"),
        (["Refused", "low", "high"], 3, None, "categorical"),
        (["No", "Yes", "Refused"], 3, "ordinal", "ordinal"),
        (["low", "mid", "high", "Refused"], 3, None, "ordinal"),
        (["No", "Not sure", "Yes"], 3, None, "ordinal"),
        (["Declined", "Same", "Improved"], 3, None, "ordinal"),
    ],
)
def test_no_answer_at_an_end_of_an_order_is_not_ranked_unasked(labels, used, kind, expected):
    series = pd.Series(pd.Categorical(labels[:used], labels, ordered=True))
    assert read_column("y", series, np.full(used, 1 / used), used, kind, ())[0].kind == expected
