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
    click.option("--counts", type=NAME, metavar="COLUMN", help="Whole-number frequencies."),
    click.option("--weights", type=NAME, metavar="COLUMN", help="Survey weights."),
    click.option("--encoding", default="utf-8", show_default=True, help="Of a text file, such as cp1252 or utf-16."),
    click.option("--separator", metavar="CHAR", help="By default a comma, semicolon, tab or bar, whichever fits."),
    click.option("--decimal", type=click.Choice([".", ","]), help="Needed where a number such as 1,234 is ambiguous."),
    click.option("--skip-rows", type=click.IntRange(0), default=0, metavar="N", help="Lines above the header."),
    click.option("--sheet", metavar="NAME", help="Of a workbook that has several."),
    repeated("--missing", "TEXT", "Marks a missing value, as do NA, N/A, NaN, NULL and a dot."),
    repeated("--not-missing", "TEXT", "Is a value, as NA may be among regions."),
    repeated("--labels", "COLUMN", "Holds unordered labels, whatever they look like."),
    repeated("--order", "COLUMN 'A<B<C'", "Holds labels in this order."),
    repeated("--decode", "COLUMN", "Read this Stata column by its value labels."),
    repeated("--codes", "COLUMN", "Read this Stata column's codes as numbers, whatever their labels say."),
    click.option("--json", "as_json", is_flag=True, help="Print one JSON object."),
    click.argument("data", type=click.Path(exists=True, dir_okay=False, path_type=Path)),
)

MODEL = together(
    click.option("--graph", type=NAME, metavar="TEXT|FILE", help="In dagitty's syntax: 'z -> x -> y; x <-> y'."),
    click.option("--model", metavar="FILE.py:NAME", help="A Pyro model, in place of --graph. The file is run."),
    repeated("--input", "ARGUMENT COLUMN", "Feeds the model's argument. Repeat an argument for a matrix."),
    repeated("--confounded", "A B", "These two share an unmeasured confounder."),
    click.option("--unconfounded", is_flag=True, help="The Pyro model is right to have no hidden common cause."),
    repeated("--hidden", "NODE", "Was not measured, though a column has that name or nearly."),
    repeated("--kind", "COLUMN KIND", "Read it as binary, categorical, ordinal, count or continuous."),
    click.option("--cluster", type=NAME, metavar="COLUMN", help="Cluster labels."),
)

ASSUMPTIONS = together(
    repeated("--range", "VAR LOW HIGH", "It stays within these limits, which may be inf.", NAME, float, float),
    repeated("--monotone", "VAR PARENT", "It never falls as the parent grows."),
    repeated("--decreasing", "VAR PARENT", "It never rises as the parent grows."),
    repeated("--lipschitz", "VAR PARENT L", "It moves by at most L per unit of the parent.", NAME, NAME, float),
    repeated("--concave", "VAR PARENT", "Each unit has diminishing returns to the parent."),
    repeated("--convex", "VAR PARENT", "Each unit has growing returns to the parent."),
    repeated("--monotone-selection", "VAR TREATMENT", "Units that took more would have a mean no lower, at any level."),
    repeated("--decreasing-selection", "VAR TREATMENT", "They would have a mean no higher."),
    repeated("--monotone-instrument", "VAR BY", "Units with more of BY would have a mean no lower, at any level."),
    repeated("--decreasing-instrument", "VAR BY", "They would have a mean no higher."),
    repeated("--linear", "VAR", "It is linear in its parents, plus a residual."),
    repeated("--polynomial", "VAR PARENTS DEGREE", "Each unit has its own. Give parents as a,b.", NAME, NAME, int),
    repeated("--additive", "VAR", "It is one function of its parents, plus a residual."),
    repeated("--sensitivity", "VAR GAMMA", "Confounders change its odds by at most this factor.", NAME, float),
    repeated(
        "--partial-r2", "VAR SHARE SHARE", "Confounders' partial R² with it, and with the outcome.", NAME, float, float
    ),
    click.option("--parallel-trends", type=NAME, metavar="COLUMNS", help="The outcome's earlier periods, as a,b,c."),
    click.option(
        "--relative", type=float, metavar="TIMES", help="The trends may part by this many largest earlier steps."
    ),
    click.option("--slack", type=float, metavar="AMOUNT", help="The trends may part by this much."),
    repeated("--keep", "VAR", "It follows its mechanism in the Pyro model."),
    repeated("--missing-at-random", "VAR GAMMA", "It changes its odds of being missing by at most this.", NAME, float),
    repeated("--censored", "VAR EVENT", "It is only a lower limit where the column EVENT is false."),
    repeated("--censored-at-random", "VAR EVENT", "And censoring is independent of it, given its observed causes."),
    repeated("--mismeasured", "VAR RATE", "It is wrong in at most this share of the rows.", NAME, float),
    click.option("--selected", type=float, metavar="SHARE", help="Only this share of the population was recorded."),
)
