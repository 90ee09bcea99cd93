"""Stata, Parquet and Excel files give the text file's values, or an error that names the cause."""

import json
import shlex
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from click.testing import CliRunner

from pyrobound.cli import main
from pyrobound.cli.cells import Spelling
from pyrobound.cli.files import FileLayout, read_grid
from pyrobound.cli.table import FileTable

WRITERS = {
    "csv": lambda frame, path: frame.to_csv(path, index=False),
    "xlsx": lambda frame, path: frame.to_excel(path, index=False),
    "dta": lambda frame, path: frame.to_stata(path, write_index=False),
    "parquet": lambda frame, path: frame.to_parquet(path),
}
DICTIONARY = pd.arrays.ArrowExtensionArray(pa.array(["Yes", "no ", "NA", None]).dictionary_encode())
# The cells, what the user says of them, their values, and the formats that can store them.
COLUMNS = {
    "single precision": (
        np.float32([0.1, 999.9, np.nan]),
        {"missing": ["999.9"]},
        [0.1, None, None],
        "csv dta parquet",
    ),
    "a decimal comma in the mark": ([0.5, 999.9], {"missing": ["999,9"]}, [0.5, None], "csv xlsx dta parquet"),
    "a code too long for single precision": (
        np.float32([1, 99999999]),
        {"missing": ["99999999"]},
        [1, None],
        "dta parquet",
    ),
    "once single precision": ([1, float(np.float32(999.9))], {"missing": ["999.9"]}, [1, None], "csv dta parquet"),
    "labels with a gap": ([1, -9, np.nan], {"missing": ["-9"], "labels": ["v"]}, ["1", None, None], "xlsx dta parquet"),
    "an order with a gap": (
        [1, -9, np.nan],
        {"missing": ["-9"], "orders": {"v": ["1"]}},
        ["1", None, None],
        "csv xlsx dta parquet",
    ),
    "nullable": (pd.array([1, -9, None], "Int64"), {"missing": ["-9"]}, [1, None, None], "csv xlsx dta parquet"),
    "nullable single precision": (
        pd.array([0.1, 9.9, None], "Float32"),
        {"missing": ["9.9"]},
        [0.1, None, None],
        "csv parquet",
    ),
    "decimals": ([Decimal("0.5"), Decimal("999.9"), None], {"missing": ["999.9"]}, [0.5, None, None], "csv parquet"),
    "booleans with a gap": ([True, None, False], {}, [True, None, False], "csv xlsx parquet"),
    "a code among words": (["Yes", -9.0, "No"], {"missing": ["-9"]}, [True, None, False], "csv xlsx"),
    "categories of numbers": (pd.Categorical(["1.5", "-9", "2"]), {"missing": ["-9"]}, [1.5, None, 2], "csv parquet"),
    "an Arrow dictionary": (DICTIONARY, {}, [True, False, None, None], "parquet"),
    "long identifiers": (
        pd.array([2**60 + 1, -9, None], "Int64"),
        {"missing": ["-9"], "labels": ["v"]},
        [str(2**60 + 1), None, None],
        "csv parquet",
    ),
}


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def column(path, **spelling):
    return FileTable(read_grid(path, FileLayout()), Spelling(**spelling)).column("v")


def cells(series):
    return [None if pd.isna(cell) else cell for cell in series]


@pytest.mark.parametrize(("name", "suffix"), [(name, each) for name in COLUMNS for each in COLUMNS[name][3].split()])
def test_each_format_gives_the_same_values(tmp_path, name, suffix):
    stored, spelling, expected, _ = COLUMNS[name]
    WRITERS[suffix](pd.DataFrame({"v": stored, "other": 1}), tmp_path / f"data.{suffix}")
    assert cells(column(tmp_path / f"data.{suffix}", **spelling)) == expected


def test_ordered_categories_keep_their_order_and_lose_a_gaps_label(tmp_path):
    order = ["small", "large", "Refused"]
    pd.DataFrame({"v": pd.Categorical(order[::-1], order, ordered=True)}).to_parquet("data.pq")
    found = column(tmp_path / "data.pq", missing=["refused"])
    assert (cells(found), found.dtype) == ([None, "large", "small"], pd.CategoricalDtype(order[:2], ordered=True))


@pytest.mark.parametrize("index", [pd.RangeIndex(5, 7, name="v"), pd.Index([5.0, 6.0], name="v")])
def test_a_named_index_is_a_column(tmp_path, index):
    pd.DataFrame({"other": 1}, index).to_parquet("data.pq")
    assert cells(column(tmp_path / "data.pq")) == [5, 6]


def test_stored_dates_are_refused(tmp_path):
    pd.DataFrame({"v": pd.to_datetime(["2020-01-01", "2021-01-01"])}).to_parquet("data.pq")
    with pytest.raises(ValueError, match="number of days"):
        column(tmp_path / "data.pq")


@pytest.mark.parametrize(("suffix", "cause"), {"sas7bdat": "SAS", "dta": "not a Stata", "pq": "not a Parquet"}.items())
def test_a_file_that_cannot_be_read_is_named_for_what_it_is(tmp_path, suffix, cause):
    (tmp_path / f"data.{suffix}").write_bytes(b"\x76\x02\x01")
    with pytest.raises(ValueError, match=cause):
        column(tmp_path / f"data.{suffix}")


def effect(y, labels, options=""):
    """Of x on y, where the first half of the rows are treated and nothing is hidden."""
    frame = pd.DataFrame({"x": np.repeat([1, 0], len(y) // 2), "Y": y})
    value_labels = {"x": {0: "placebo", 1: "drug"}, "Y": labels}
    pd.concat([frame] * 5).to_stata("data.dta", write_index=False, value_labels=value_labels)
    line = f"bound data.dta --graph 'x -> y' --treatment x --outcome y --json {options}"
    return json.loads(CliRunner().invoke(main, shlex.split(line), catch_exceptions=False).stdout)


@pytest.mark.parametrize(
    ("y", "labels", "fix"),
    [
        ([1, 2, 0, 1], {0: "No", 1: "Yes", 2: "Refused"}, "--missing Refused"),
        ([1, 98, 0, 1], {98: "keine Angabe"}, "--missing 'keine Angabe'"),
        ([1, -8, 0, 1], {0: "n", 1: "y", -8: "onbekend", -9: "onbekend"}, "--missing onbekend"),
    ],
)
def test_a_code_for_no_answer_is_never_averaged_unasked(y, labels, fix):
    assert fix in effect(y, labels)["error"]
    for options in (fix, f"--missing {y[1]}", f"--decode y --missing {y[1]}"):
        found = effect(y, labels, options)
        assert (found["lower"], found["upper"]) == pytest.approx((0, 0.5))
    assert effect(y, labels, "--codes y")["lower"] == pytest.approx(y[1] / 2)


def test_a_labelled_scale_is_read_by_its_codes_with_a_note():
    found = effect([9, 8, 7, 6, 5, 4, 3, -1, 0, 1, 2, 2], {-1: "worst", 9: "best"}, "--missing 99")
    assert found["lower"] == pytest.approx(32 / 6)
    assert "-1 = 'worst', 9 = 'best'" in found["reading"][2]
    assert found["reading"][-1] == "--missing '99' matches no cell that is used."


@pytest.mark.parametrize("labels", [{1: "Yes", 2: "No"}, {1: "1", 2: "0"}])
def test_labels_that_would_turn_the_sign_are_refused_until_a_reading_is_chosen(labels):
    y = [1, 1, 1, 2]
    assert "--decode 'y'" in effect(y, labels)["error"]
    found = [effect(y, labels, options)["lower"] for options in ("--decode y", f"--event {labels[1]}", "--codes y")]
    assert found == pytest.approx([0.5, 0.5, -0.5])


def test_a_level_is_named_by_its_label_or_its_code_unless_it_is_both():
    y, labels = [1, 1, 1, 2], {1: "low", 2: "high"}
    for options in ("--event high", "--event 2", "--event 2.0 --labels y", "--event high --order y low<high"):
        assert effect(y, labels, f"{options} --treated placebo --control Drug")["lower"] == pytest.approx(0.5)
    assert "--codes 'y'" in effect(y, {1: "0", 2: "1"}, "--event 1")["error"]


def test_a_stored_order_that_ends_in_no_answer_is_never_averaged_unasked():
    y = pd.Categorical(["Yes", "Refused", "No", "Yes"], ["No", "Yes", "Refused"], ordered=True)
    pd.concat([pd.DataFrame({"x": [1, 1, 0, 0], "y": y})] * 5).to_parquet("data.pq")
    line = "bound data.pq --graph 'x -> y' --treatment x --outcome y --json "
    unasked, gap, typed = (
        json.loads(CliRunner().invoke(main, shlex.split(line + options)).stdout)
        for options in ("", "--missing Refused", "--order y No<Yes<Refused")
    )
    assert "'Refused'" in unasked["error"]
    assert (gap["lower"], gap["upper"], typed["lower"]) == pytest.approx((0, 0.5, 1))
