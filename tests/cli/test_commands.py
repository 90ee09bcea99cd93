import json
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from truth import balke_pearl, manski, table

import pyrobound as pb
from pyrobound.cli import main
from pyrobound.graphs import parse

# Sommer and Zeger's vitamin A trial.
COUNTS = np.array([[[74, 11514], [0, 0]], [[34, 2385], [12, 9663]]])
TRIAL = "bound trial.csv --graph 'z -> x -> y; x <-> y' --treatment x --outcome y --counts n"
MODEL = """
import pyro, pyro.distributions as dist
print("loading")

def trial():
    u, z = pyro.sample("u", dist.Normal(0.0, 1.0)), pyro.sample("z", dist.Bernoulli(0.5))
    pyro.sample("y", dist.Bernoulli(logits=u + pyro.sample("x", dist.Bernoulli(logits=u + z))))

def regression(t, seen=None):
    slope = pyro.sample("slope", dist.Normal(0.0, 1.0))
    with pyro.plate("rows", len(t)):
        pyro.sample("obs", dist.Bernoulli(logits=slope * t), obs=seen)
"""


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table(COUNTS).to_csv("trial.csv", index=False)
    table([[[90, 0], [5, 5]], [[0, 90], [5, 5]]]).to_csv("broken.csv", index=False)
    Path("models.py").write_text(MODEL)


def run(line, code=0):
    result = CliRunner().invoke(main, shlex.split(line), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


def answer(line, code=0):
    return json.loads(run(f"{line} --json", code).stdout, parse_constant=pytest.fail)


def ends(line):
    found = answer(line)
    return found["lower"], found["upper"]


@pytest.mark.parametrize(
    ("words", "says", "spared"),
    [
        (["--help"], "--treatment", "numpy"),
        (["--treatment", "x"], "either --graph or --model", "numpy"),
        (["--treatment", "xx", "--graph", "x -> y"], "--treatment names 'xx'", "torch"),
    ],
)
def test_help_and_mistakes_do_not_wait_for_slow_imports(words, says, spared, tmp_path):
    (path := tmp_path / "tiny.csv").write_text("x,y\n0,1\n1,0\n")
    command = [sys.executable, "-X", "importtime", "-m", "pyrobound.cli", "bound", path, "--outcome", "y", *words]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(pb.__file__).parents[1])
    assert says in done.stdout + done.stderr
    assert spared not in {line.split("|")[-1].strip() for line in done.stderr.splitlines()}


class TestAnswers:
    def test_a_graph_a_file_of_one_and_a_pyro_model_give_balke_and_pearls_bounds(self):
        Path("graph.txt").write_text("dag {\n z -> x -> y\n x <-> y\n}", "utf-8-sig")
        for model in ("--graph 'u -> {x y}; z -> x -> y'", "--graph graph.txt", "--model models.py:trial"):
            line = f"bound trial.csv {model} --treatment x --outcome y --counts n"
            assert ends(line) == pytest.approx(balke_pearl(COUNTS))

    def test_the_confidence_interval_holds_the_bounds_and_grows_with_its_level(self):
        usual, wide = answer(TRIAL), answer(f"{TRIAL} --confidence 0.999")
        assert usual["confidence"]["level"] == 0.95
        assert wide["confidence"]["lower"] < usual["confidence"]["lower"] < usual["lower"]
        assert "with a 95% confidence interval" in run(TRIAL).stdout
        assert "at 99.9% confidence" in run(f"{TRIAL} --confidence 0.999").stdout

    def test_narrowing_adds_the_bounds_under_each_usual_assumption(self):
        found = answer(f"{TRIAL} --narrowing")
        own, narrowest, *_ = found["narrowing"]
        assert (own["lower"], own["upper"]) == (found["lower"], found["upper"])
        assert narrowest["width"] < own["width"]
        assert "--narrowing gives" in run(TRIAL).stdout

    def test_infinite_ends_are_valid_json(self):
        line = "bound trial.csv --graph 'x -> y; x <-> y' --treatment x --outcome y --counts n --range y -inf inf"
        assert ends(line) == ("-Infinity", "Infinity")

    def test_assumptions_reach_the_library(self):
        assume = [pb.Monotone("y", "x"), pb.Mismeasured("y", 0.01)]
        expected = pb.bound("z -> x -> y; x <-> y", table(COUNTS), pb.ace("x", "y"), counts="n", assume=assume)
        assert ends(f"{TRIAL} --monotone y x --mismeasured y 0.01") == pytest.approx((expected.lower, expected.upper))

    def test_a_regression_takes_its_inputs_and_its_confounding(self):
        line = "bound trial.csv --model models.py:regression --input t x --input seen y --treatment x --outcome y"
        rows = table(COUNTS).pipe(lambda cells: cells.loc[cells.index.repeat(cells.n)])
        assert ends(f"{line} --counts n --confounded x y") == pytest.approx(manski(rows.x, rows.y, 0, 1))

    def test_a_spreadsheets_file_with_odd_names_gives_the_same_bounds_and_a_figure(self):
        names = {"z": "offert à", "x": "$took$ it", "y": "<b>état</b>"}
        data = table(COUNTS).assign(z=["No"] * 4 + ["yes"] * 4, x=["none", "none", "pill", "pill"] * 2)
        data = data.assign(y=["died", "lived"] * 4).rename(columns=names)
        data.to_csv("odd.csv", sep=";", index=False, encoding="cp1252")
        line = (
            """bound odd.csv --graph '"offert à" -> "$took$ it" -> "<b>état</b>"; "$took$ it" <-> "<b>état</b>"' """
            "--treatment '$took$ it' --treated pill --control none --outcome '<b>état</b>' --event lived --counts n "
            "--encoding cp1252 --plot effect.svg"
        )
        assert ends(line) == pytest.approx(balke_pearl(COUNTS))
        assert "<b>" not in Path("effect.svg").read_text("utf-8")

    def test_a_table_is_written_in_the_markup_that_its_name_ends_in(self):
        run(f"{TRIAL} --table effect.tex --confidence 0.9")
        run(f"{TRIAL} --table effect.md")
        assert r"90{\%} CI" in Path("effect.tex").read_text("utf-8")
        row = Path("effect.md").read_text("utf-8").splitlines()[-1].split("|")
        assert json.loads(row[2]) == pytest.approx(balke_pearl(COUNTS), abs=0.001)

    def test_a_saved_result_loads(self):
        assert answer(f"{TRIAL} --save result.json")["lower"] == pb.load("result.json").lower

    def test_a_node_without_a_column_and_a_gap_are_noted(self):
        Path("gap.csv").write_text("x,y\n0,0\n0,0\n1,1\n1,NA\n")
        notes = run("bound gap.csv --graph 'age -> {x y}; x -> y' --treatment x --outcome y").stderr
        assert "'age' has no column" in notes
        assert "'y' is missing in 1 rows, the first at line 5" in notes


class TestHeaders:
    @pytest.mark.parametrize("model", ["--graph 'z -> x -> y; x <-> y'", "--model models.py:trial"])
    @pytest.mark.parametrize("header", ["Z,X,Y,N", "# z,x,y,n", "Trial, wave 1, Aceh, final\nZ,x,y,n"])
    def test_another_letter_case_gives_the_same_bounds_with_a_note(self, model, header):
        Path("other.csv").write_text(Path("trial.csv").read_text().replace("z,x,y,n", header))
        found = answer(f"bound other.csv {model} --treatment x --outcome y --counts n")
        assert (found["lower"], found["upper"]) == pytest.approx(balke_pearl(COUNTS))
        assert any("is read as 'z'" in note for note in found["reading"])

    def test_a_hidden_node_takes_no_column(self):
        found = answer(TRIAL.replace("z ->", "Z ->") + " --hidden Z")
        assert (set(found["columns"]), found["reading"]) == ({"x", "y"}, [])

    def test_a_name_that_fits_two_columns_is_refused(self):
        Path("two.csv").write_text("AGE,Age,x,y\n1,2,0,1\n2,1,1,0\n")
        assert "['AGE', 'Age']" in run("check two.csv --graph 'age -> x -> y'", 2).stderr


def test_data_that_contradict_the_model_exit_with_3():
    assert answer(TRIAL.replace("trial.csv", "broken.csv"), 3)["status"] == "refuted"
    found = answer("check broken.csv --graph 'z -> x -> y; x <-> y' --counts n", 3)
    assert [(row["kind"], row["verdict"]) for row in found["constraints"]] == [("inequality", "violated")]
    assert "violate 0 of 1" in run("check trial.csv --model models.py:trial --counts n").stdout


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (TRIAL.replace(" --counts n", ""), "Pass --counts 'n'"),
        (TRIAL.replace("--outcome y", "--outcome Y"), "--outcome names 'Y', which is not a column. Did you mean 'y'?"),
        (TRIAL.replace("z ->", "z_ ->"), "pass --hidden 'z_'"),
        (f"{TRIAL} --model models.py:trial", "either --graph or --model"),
        (f"{TRIAL} --treated 1", "both --treated and --control"),
        (f"{TRIAL} --treated yes --control no", "holds numbers"),
        (f"{TRIAL} --save trial.csv", "would overwrite"),
        (f"{TRIAL} --plot nowhere/effect.png", "does not exist"),
        (f"{TRIAL} --plot effect.doc", "image format"),
        (f"{TRIAL} --table effect.doc", "end in .tex"),
        (f"{TRIAL} --encoding windows", "is unknown"),
        (f"{TRIAL} --confidence 95", "not in the range"),
        ("check trial.csv --model models.py:other", "defines no 'other'"),
        ("check trial.csv --model models.py:regression --input t x --input seen y", "--unconfounded"),
        ("discover trial.csv --ignore w", "--ignore names 'w'"),
    ],
)
def test_bad_input_exits_with_2_and_names_the_fix(line, message):
    result = run(line, 2)
    assert message in result.stderr
    assert not result.stdout


def test_an_error_is_json_when_that_was_asked_for():
    assert "is unknown" in answer(f"{TRIAL} --encoding windows", 2)["error"]


def test_discover_prints_a_graph_that_can_be_read_back():
    a, b, c, d = np.random.default_rng(0).normal(size=(4, 2000))
    frame = pd.DataFrame({"id": range(2000), "a": a, "b $": b, "x": a + b + c, "y": a + b + c + d})
    frame.to_csv("four.csv", sep=";", decimal=",", index=False)
    assert parse(run("discover four.csv --ignore id").stdout) == parse('pag { a o-> x; "b $" o-> x; x -> y }')
    line = "discover four.csv --column x --column y --tier y 1 --tier x 2 --method fci-plus --no-selection"
    assert parse(answer(line)["graph"]) == parse("pag { y o-> x }")


def test_a_search_that_is_cut_short_has_its_own_exit_code_and_advice_is_in_options():
    text = run(f"{TRIAL} --engine adversarial --time-limit 1e-9", 4).stdout
    assert all(words in text for words in ("Let the search finish", "--monotone 'y' 'x'", "--sensitivity 'x' GAMMA"))


def test_the_published_procedure_is_reported_with_no_confidence_interval():
    found = answer(f"{TRIAL} --engine paper --time-limit 1e-9")
    assert (found["status"], found["confidence"]) == ("unchecked", None)


ACE, Y = pb.ace("x", "y"), [pb.Var("y").do(x=dose) for dose in (1, 0)]


@pytest.mark.parametrize(
    ("options", "query", "assume"),
    [
        ("--linear y --partial-r2 x 0.03 0.2", ACE, [pb.Linear("y"), pb.PartialR2("x", 0.03, 0.2)]),
        ("--monotone-selection y x", ACE, [pb.MonotoneSelection("y", "x")]),
        ("--decreasing-selection y x", ACE, [pb.MonotoneSelection("y", "x", False)]),
        ("--monotone-instrument y v", ACE, [pb.MonotoneInstrument("y", "v")]),
        ("--range x 0 2 --concave y x", ACE, [pb.Range("x", 0, 2), pb.Concave("y", "x")]),
        ("--range x 0 2 --convex y x", ACE, [pb.Range("x", 0, 2), pb.Convex("y", "x")]),
        (
            "--query att --parallel-trends 'a, b' --relative 2",
            pb.att("x", "y"),
            [pb.ParallelTrends("y", "x", ["a", "b"], 2)],
        ),
        ("--censored y died --survival 3", pb.P(Y[0] > 3) - pb.P(Y[1] > 3), [pb.Censored("y", "died")]),
        (
            "--censored-at-random y died --restricted-mean 3",
            pb.E(pb.minimum(Y[0], 3)) - pb.E(pb.minimum(Y[1], 3)),
            [pb.Censored("y", "died", at_random=True)],
        ),
        ("--missing-at-random y 2", ACE, [pb.MissingAtRandom("y", 2)]),
        (
            "--query att --quantile 0.25",
            pb.quantile(Y[0], 0.25, pb.Var("x") == 1) - pb.quantile(Y[1], 0.25, pb.Var("x") == 1),
            [],
        ),
    ],
)
def test_each_option_gives_what_the_library_does_and_is_saved(options, query, assume):
    rng = np.random.default_rng(0)
    (x, v, died), (a, b, noise) = rng.random((3, 300)) < [[0.5], [0.5], [0.8]], rng.exponential(size=(3, 300))
    data = pd.DataFrame({"x": 1 * x, "v": 1 * v, "a": a, "b": b, "y": 0.5 + x + v + noise, "died": died}).round(3)
    data["y"] = data.y.mask(("missing" in options) & ~died)
    data.to_csv("panel.csv", index=False)
    graph = "x -> y; u -> {x y" + " a b" * ("trends" in options) + " v" * ("instrument" in options) + "}"
    found = ends(f"bound panel.csv --graph '{graph}' --treatment x --outcome y {options} --save result.json")
    expected, saved = pb.bound(graph, data, query, assume=assume), pb.load("result.json")
    assert found == pytest.approx((expected.lower, expected.upper))
    assert (saved.lower, saved.upper, {*saved.assumptions}) == (*found, {*expected.assumptions})
    assert saved.confidence() == pytest.approx(expected.confidence())


def test_options_that_do_not_go_together_are_refused():
    assert "--parallel-trends" in run(f"{TRIAL} --slack 1", 2).stderr
    assert "Give one" in run(f"{TRIAL} --quantile 0.5 --survival 1", 2).stderr
    assert "'died'" in run(f"{TRIAL} --censored y died", 2).stderr
