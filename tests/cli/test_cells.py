"""Files as people save them give the clean file's values, or an error that names the cause."""

import numpy as np
import pandas as pd
import pytest

from pyrobound.cli.cells import Spelling
from pyrobound.cli.files import FileLayout, read_grid
from pyrobound.cli.table import FileTable

CLEAN = "région,took,dose mg,n\nCôte,Yes,1.5,1200\nEst,No,-0.25,7\nEst,No,,30\n"
EXPECTED = pd.DataFrame(
    {
        "région": ["Côte", "Est", "Est"],
        "took": [True, False, False],
        "dose mg": [1.5, -0.25, np.nan],
        "n": [1200, 7, 30],
    }
)
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")


def opened(path, **options):
    layout = {name: options.pop(name) for name in FileLayout.__dataclass_fields__ if name in options}
    return FileTable(read_grid(path, FileLayout(**layout)), Spelling(**options))


def values(table):
    return table.frame(table.names).reset_index(drop=True)


@pytest.fixture
def saved(tmp_path):
    def save(content, **options):
        (tmp_path / "data.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
        return opened(tmp_path / "data.csv", **options)

    return save


SAME = {
    "clean": (CLEAN, {}),
    "decimal commas": (SEMICOLONS, {}),
    "tabs": (CLEAN.replace(",", "\t"), {}),
    "byte-order mark": (CLEAN.encode("utf-8-sig"), {}),
    "Windows": (CLEAN.replace("\n", "\r\n").encode("cp1252"), {"encoding": "cp1252"}),
    "Unicode text": (CLEAN.encode("utf-16"), {"encoding": "utf-16"}),
    "combining accents": (CLEAN.replace("é", "e\u0301").replace("ô", "o\u0302"), {}),
    "empty rows": ("\n" + CLEAN.replace("7\n", "7\n\n,,,\n") + "\n", {}),
    "a skipped title": ("Trial, 2024\n\n" + CLEAN, {"skip_rows": 2}),
    "title": ("Trial\n\n" + CLEAN, {}),
    "padded title": ("Trial,2024,,\n,,,\n" + CLEAN, {}),
    "a title as wide as the table": ("Trial, wave 1, France, final\n" + CLEAN, {"expected": ["took", "N"]}),
    "comments of any width": ("# a, b, c, d\n# took, n, 1, 2, 3\n" * 150 + SEMICOLONS, {"expected": ["took", "n"]}),
    "a comment as wide as the table": ("# a, b, c, d\n" + CLEAN, {}),
    "a title that fits another separator": ("Trial, 2024\n" + SEMICOLONS, {}),
    "Excel's separator line": ("\ufeffsep=:\r\n" + CLEAN.replace(",", ":"), {}),
    "a separator line and a title": ('"sep=;";;;\nTrial\n' + SEMICOLONS, {}),
    "a skipped separator line": ("sep=;\n" + SEMICOLONS, {"skip_rows": 1}),
    "stray spaces": (CLEAN.replace(",", " ,\xa0"), {}),
    "trailing separators": (CLEAN.replace("\n", ",\n"), {}),
    "Yes and yes": (CLEAN.replace("No,,", "no,,").replace("Yes", "YES"), {}),
    "NA": (CLEAN.replace(",,", ",NA,"), {}),
    "a coded gap": (CLEAN.replace(",,", ",-99.0,"), {"missing": ["-99"]}),
    "thousands": (CLEAN.replace("1200", '"1,200"'), {"decimal": "."}),
    "points for thousands": (SEMICOLONS.replace("1200", "1.200"), {"decimal": ","}),
}
REFUSED = {
    "Windows": (CLEAN.encode("cp1252"), "--encoding cp1252"),
    "Unicode text": ("a,b\n1,2\n".encode("utf-16-le"), "--encoding utf-16"),
    "a title over numbers": ("Trial\n\n1,2\n3,4\n", "--skip-rows 2"),
    "data above the header": ("1,2\n" + CLEAN, "Line 1 looks like data"),
    "totals": (CLEAN + "Total,,,1237\n", "Line 5 says 'Total'"),
    "footnote": (CLEAN + "Source: survey\n", "Line 5 has 1 fields"),
    "unquoted comma": (CLEAN.replace("1.5", "1,5"), "Line 2 has 5 fields"),
    "repeated header": (CLEAN + CLEAN, "Line 5 repeats the header"),
    "open quote": (CLEAN.replace(",7", ',"7'), "quote that is not closed"),
    "thousands": (CLEAN.replace("1200", '"1,200"'), "'1,200' at line 2, which may be 1200 or 1.2"),
    "points for thousands": (SEMICOLONS.replace("1200", "1.200"), "may be 1.2 or 1200"),
    "two decimal marks": (SEMICOLONS.replace("1,5", "1.5"), "not a plain number"),
    "a word among numbers": (CLEAN.replace(",30", ",thirty"), "'thirty' at line 4"),
    "currency": ("a,b\n$5,1\n$7,2\n", r"'\$5' at line 2"),
    "long units": ("a,b\n" + "".join(f"{k} minutes,1\n" for k in range(400)), "'0 minutes' at line 2"),
    "labels in two cases": (CLEAN.replace("Est,No,,", "est,No,,"), "'est' at line 4, and 'Est' elsewhere"),
    "a question mark": (CLEAN.replace("Côte", "?"), "looks like a missing value"),
    "two columns of one name": (CLEAN.replace("took", "n"), "several columns named 'n'"),
    "no rows": ("a,b\n", "no rows"),
}


@pytest.mark.parametrize("name", SAME)
def test_a_variant_reads_as_the_clean_file(saved, name):
    content, options = SAME[name]
    pd.testing.assert_frame_equal(values(saved(content, **options)), EXPECTED, check_dtype=False)


@pytest.mark.parametrize("name", REFUSED)
def test_a_doubtful_file_is_refused_with_its_cause(saved, name):
    content, message = REFUSED[name]
    with pytest.raises(ValueError, match=message):
        values(saved(content))


def test_empty_rows_gaps_and_likely_codes_get_notes(saved):
    table = saved(CLEAN.replace("7\n", "-99\n,,,\n"))
    values(table)
    assert table.grid.notes == ["Empty lines are skipped: 1, the first at line 4."]
    assert table.notes["dose mg"] == ["'dose mg' is missing in 1 rows, the first at line 5."]
    assert "holds -99" in table.notes["n"][0]


def test_what_is_skipped_above_the_header_is_noted_and_lines_keep_their_numbers(saved):
    table = saved("sep=,\nTrial\n# by Ann\n" + CLEAN)
    assert table.column("n").to_dict() == {5: 1200, 6: 7, 7: 30}
    assert table.grid.notes == [
        "Line 1 names the separator ',', and is skipped.",
        "The header is on line 4. Lines above it are skipped: 2, the first being 'Trial'.",
    ]


@pytest.mark.parametrize("header", ["#,x", "# of visits,x", "% share,x", "2019,x", ",x,y"])
@pytest.mark.parametrize("rows", [["1,2", "3,4"], ["yes,no", "yes,yes", "no,no"]])
def test_an_odd_header_costs_no_row(saved, header, rows):
    table = saved("\n".join([header, *("0," * (header.count(",") - 1) + row for row in rows)]))
    assert (table.names, len(table.grid.cells), table.grid.notes) == (header.split(","), len(rows), [])


@pytest.mark.parametrize("header", ["a,b", '"a","b"'])
def test_a_quote_left_open_in_a_comment_swallows_nothing(saved, header):
    table = saved(f'# Trial\n\n# wave 3, "draft\n{header}\n1,2\n3,4\n')
    assert values(table).to_dict("list") == {"a": [1, 3], "b": [2, 4]}


def test_a_header_that_looks_like_a_comment_may_hold_a_line_break(saved):
    assert saved('# of visits,"dose\n(mg)"\n1,2\n3,4\n').names == ["# of visits", "dose\n(mg)"]


def test_a_header_that_was_sorted_among_the_rows_is_refused(saved):
    with pytest.raises(ValueError, match=r"Line 1 looks like data.* on line 3"):
        saved("no,no\nno,yes\ntook,well\nyes,no\nyes,yes\n", expected=["took", "well"])


def test_a_workbooks_title_is_skipped(tmp_path):
    rows = [["Trial", "", ""], ["Exported", "1 May", ""], [""] * 3, ["a", "b", "c"], [1, 2, 3], [4, 5, 6]]
    pd.DataFrame(rows).to_excel(tmp_path / "data.xlsx", header=False, index=False)
    assert values(opened(tmp_path / "data.xlsx")).to_dict("list") == {"a": [1, 4], "b": [2, 5], "c": [3, 6]}


def test_a_fault_in_an_unused_column_stops_nothing(saved):
    assert saved(CLEAN.replace(",30", ",thirty")).frame(["took"], tried=True).took.tolist() == [True, False, False]


def test_labels_are_kept_as_they_are_on_request(saved):
    options = {"labels": ["gene"], "not_missing": ["NA"], "orders": {"size": ["S", "L"]}}
    frame = values(saved("gene,place,size\nAa,NA,L\naa,EU,S\n", **options))
    assert frame.to_numpy().tolist() == [["Aa", "NA", "L"], ["aa", "EU", "S"]]
    assert frame["size"].cat.codes.tolist() == [1, 0]


@pytest.mark.parametrize("suffix", ["xlsx", "parquet", "dta"])
def test_other_formats_read_alike(tmp_path, suffix):
    path, names = tmp_path / f"data.{suffix}", ["place", "took", "dose", "n"]
    frame = EXPECTED.assign(took=["Yes", "no", "No "]).set_axis(names, axis=1)
    {"xlsx": frame.to_excel, "parquet": frame.to_parquet, "dta": frame.to_stata}[suffix](path)
    found = opened(path).frame(names)[names].reset_index(drop=True)
    pd.testing.assert_frame_equal(found, EXPECTED.set_axis(names, axis=1), check_dtype=False)


def test_a_workbooks_stored_numbers_are_never_in_doubt_and_its_text_may_be(tmp_path):
    path = tmp_path / "data.xlsx"
    pd.DataFrame({"a": [1.234, "NA", 2], "b": ["1.234", 5, 6], "c": [1, 0, "two"]}).to_excel(path, index=False)
    assert opened(path, decimal=",").frame("ab").loc[2, ["a", "b"]].tolist() == [1.234, 1234]
    for name, message in {"b": "may be 1.234 or 1234", "c": "'two' at row 4"}.items():
        with pytest.raises(ValueError, match=message):
            opened(path).column(name)


def test_a_workbook_of_several_sheets_needs_one_named(tmp_path):
    with pd.ExcelWriter(tmp_path / "data.xlsx") as book:
        for name in ("2023", "2024"):
            pd.DataFrame({"a": [int(name)], "b": [0]}).to_excel(book, sheet_name=name, index=False)
    assert opened(tmp_path / "data.xlsx", sheet="2024").column("a").item() == 2024
    with pytest.raises(ValueError, match="--sheet"):
        opened(tmp_path / "data.xlsx")
