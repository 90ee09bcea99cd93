"""The options that several commands share, and those that cannot go together."""

from __future__ import annotations

import unicodedata
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import click

Decorator = Callable[[Any], Any]


def _name(text: str) -> str:
    """A name as the file's header is read, so that an accent matches however it was typed."""
    return unicodedata.normalize("NFC", text).strip()


NAME = click.types.FuncParamType(_name)
SHARE = click.FloatRange(0, 1, min_open=True, max_open=True)


def together(*options: Decorator) -> Decorator:
    def decorate(command: Any) -> Any:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def repeated(flag: str, metavar: str, help: str, *types: Any) -> Decorator:
    """An option that may be given many times. By default each word of `metavar` is a name."""
    kinds = types or (NAME,) * len(metavar.split())
    return click.option(flag, metavar=metavar, help=help, multiple=True, type=kinds if len(kinds) > 1 else kinds[0])


def output(flag: str, help: str) -> Decorator:
    return click.option(flag, type=click.Path(dir_okay=False, writable=True, path_type=Path), help=help)


def check_usage(options: Mapping[str, Any]) -> None:
    """Refuse what the options alone show to be wrong, before any slow import."""

    def given(*names: str) -> list[str]:
        return [f"--{name.replace('_', '-')}" for name in names if options.get(name) is not None]

    if "graph" in options and len(given("graph", "model")) != 1:
        raise click.UsageError("Give either --graph or --model.")
    if options.get("confounded") and options["unconfounded"]:
        raise click.UsageError("--confounded and --unconfounded contradict one another. Drop one.")
    if len(given("treated", "control")) == 1:
        raise click.UsageError("Give both --treated and --control, or neither for a 0/1 or yes/no treatment.")
    if len(asked := given("event", "quantile", "survival", "restricted_mean")) > 1:
        raise click.UsageError(f"{' and '.join(asked)} ask different questions. Give one.")
    if asked and options["query"] not in ("ace", "att"):
        raise click.UsageError(f"{asked[0]} goes with --query ace or att. For another, make the outcome yes/no.")
    if (limits := given("relative", "slack")) and not given("parallel_trends"):
        raise click.UsageError(f"{limits[0]} is a limit for --parallel-trends. Name the earlier periods with that.")


FILE = together(
    click.option(
        "--counts", type=NAME, metavar="COLUMN", help="The column of frequencies, if a row stands for many units."
    ),
    click.option("--weights", type=NAME, metavar="COLUMN", help="The column of survey weights."),
    click.option("--encoding", default="utf-8", show_default=True, help="A text file's encoding, such as cp1252."),
    click.option("--separator", metavar="CHAR", help="The field separator. By default it is detected."),
    click.option("--decimal", type=click.Choice([".", ","]), help="The decimal mark, where 1,234 is ambiguous."),
    click.option(
        "--skip-rows", type=click.IntRange(0), default=0, metavar="N", help="Skip this many lines above the header."
    ),
    click.option("--sheet", metavar="NAME", help="The sheet to read, if a workbook has several."),
    repeated("--missing", "TEXT", "A code for missing values, besides NA, N/A, NaN, NULL and a dot."),
    repeated("--not-missing", "TEXT", "Read this code as a value, such as NA for North America."),
    repeated("--labels", "COLUMN", "Read this column as unordered labels, whatever they look like."),
    repeated("--order", "COLUMN 'A<B<C'", "Read this column as labels in this order."),
    repeated("--decode", "COLUMN", "Read this Stata column by its value labels."),
    repeated("--codes", "COLUMN", "Read this Stata column's codes as numbers, whatever their labels say."),
    click.option("--json", "as_json", is_flag=True, help="Print one JSON object."),
    click.argument("data", type=click.Path(exists=True, dir_okay=False, path_type=Path)),
)

MODEL = together(
    click.option(
        "--graph", type=NAME, metavar="TEXT|FILE", help="The causal graph, in dagitty's syntax: 'z -> x -> y; x <-> y'."
    ),
    click.option("--model", metavar="FILE.py:NAME", help="A Pyro model, in place of --graph. The file is run."),
    repeated(
        "--input", "ARGUMENT COLUMN", "Pass COLUMN as the Pyro model's ARGUMENT. Repeat an argument for a matrix."
    ),
    repeated("--confounded", "A B", "A and B share an unmeasured confounder."),
    click.option("--unconfounded", is_flag=True, help="Confirm that the Pyro model has no unmeasured confounder."),
    repeated("--hidden", "NODE", "NODE is unmeasured, although a column has the same or a similar name."),
    repeated("--kind", "COLUMN KIND", "Read COLUMN as binary, categorical, ordinal, count or continuous."),
    click.option("--cluster", type=NAME, metavar="COLUMN", help="The column of cluster labels."),
)

ASSUMPTIONS = together(
    repeated("--range", "VAR LOW HIGH", "VAR stays within these limits, which may be inf.", NAME, float, float),
    repeated("--monotone", "VAR PARENT", "No unit's VAR falls as PARENT increases."),
    repeated("--decreasing", "VAR PARENT", "No unit's VAR rises as PARENT increases."),
    repeated("--lipschitz", "VAR PARENT L", "VAR changes by at most L per unit of PARENT.", NAME, NAME, float),
    repeated("--concave", "VAR PARENT", "Each unit's VAR is concave in PARENT."),
    repeated("--convex", "VAR PARENT", "Each unit's VAR is convex in PARENT."),
    repeated(
        "--monotone-selection",
        "VAR TREATMENT",
        "Monotone treatment selection: mean potential outcomes do not fall with the treatment taken.",
    ),
    repeated(
        "--decreasing-selection", "VAR TREATMENT", "Mean potential outcomes do not rise with the treatment taken."
    ),
    repeated("--monotone-instrument", "VAR BY", "Monotone instrument: mean potential outcomes do not fall with BY."),
    repeated("--decreasing-instrument", "VAR BY", "Mean potential outcomes do not rise with BY."),
    repeated("--linear", "VAR", "VAR is linear in its parents, plus an error term."),
    repeated(
        "--polynomial",
        "VAR PARENTS DEGREE",
        "VAR is a polynomial with random coefficients. Give PARENTS as a,b.",
        NAME,
        NAME,
        int,
    ),
    repeated("--additive", "VAR", "VAR is a function of its parents, plus an error term."),
    repeated(
        "--sensitivity",
        "VAR GAMMA",
        "Unmeasured confounders change the odds of VAR by a factor of at most GAMMA.",
        NAME,
        float,
    ),
    repeated(
        "--partial-r2",
        "VAR SHARE SHARE",
        "The largest partial R² of unmeasured confounders with VAR, and with the outcome.",
        NAME,
        float,
        float,
    ),
    click.option(
        "--parallel-trends",
        type=NAME,
        metavar="COLUMNS",
        help="Difference in differences, with the outcome's earlier periods as a,b,c.",
    ),
    click.option(
        "--relative",
        type=float,
        metavar="TIMES",
        help="Parallel trends may be violated by this multiple of the largest earlier violation.",
    ),
    click.option("--slack", type=float, metavar="AMOUNT", help="Parallel trends may be violated by this amount."),
    repeated("--keep", "VAR", "VAR follows its mechanism in the Pyro model."),
    repeated(
        "--missing-at-random",
        "VAR GAMMA",
        "VAR changes its odds of being missing by a factor of at most GAMMA. Give 1 for missing at random.",
        NAME,
        float,
    ),
    repeated("--censored", "VAR EVENT", "VAR is right-censored where the column EVENT is false."),
    repeated(
        "--censored-at-random", "VAR EVENT", "The same, with censoring independent of VAR given its observed causes."
    ),
    repeated("--mismeasured", "VAR RATE", "VAR is wrong in at most this share of the rows.", NAME, float),
    click.option("--selected", type=float, metavar="SHARE", help="Only this share of the population was recorded."),
)
