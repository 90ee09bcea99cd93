"""`bound`, `check` and `discover`: what each runs, prints and exits with."""

from __future__ import annotations

import contextlib
import functools
import gc
import importlib
import json
import math
import os
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

import pyrobound as pb
from pyrobound.cli.options import ASSUMPTIONS, FILE, MODEL, NAME, SHARE, check_usage, output, repeated

# Python itself exits with 1 on a crash, and click with 2 on bad usage.
BAD_INPUT, CONTRADICTED, UNCONVERGED = 2, 3, 4
# What the library's advice is called here.
ADVICE = {
    r"\b(counts|weights|cluster)=('[^']*')": r"--\1 \2",
    r"\bhidden=\[('[^']*')\]": r"--hidden \1",
    r"\bconfounded=\[\(('[^']*'), ('[^']*')\)\]": r"--confounded \1 \2",
    r"\bconfounded=\[\]": "--unconfounded",
    r"\b(counts|weights|cluster|hidden|confounded)=(?=[\s.,)])": r"--\1",
    r"\b(kind|input)s=(?=[\s.,)])": r"--\1",
    r"as in ace\(treatment, outcome, treated, control\)": "with --treated and --control",
    r"Make a boolean column, such as data\[.*\] == (.*), or map .*": r"Pass --event \1, or give them an --order.",
    r"(?:assume=\[)?Range\(('[^']*'), (\w+), (\w+)\)\]?(?=\.$)": r"--range \1 \2 \3",
    r"(?<=:\s)(\s*)Monotone\(('[^']*'),\s+('[^']*')\)(?=\.$)": r"\1--monotone \2 \3",
    r"(?<=:\s)(\s*)Sensitivity\(('[^']*'),\s+gamma\)": r"\1--sensitivity \2 GAMMA",
    r"Linear\(('[^']*')\)(\s+or\s+)Additive\(\1\)": r"--linear \1\2--additive \1",
    r"\(declare a Range\)": "(declare a --range)",
    r"narrowing\(\) gives": "--narrowing gives",
}


@dataclass(frozen=True)
class Report:
    """What a command prints, as text or as JSON, and its exit code."""

    text: str
    fields: dict[str, Any]
    code: int = 0


def _plain(value: Any) -> Any:
    """A value that strict JSON can hold. An infinity becomes the text that `float` and `Number` both read."""
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return _plain(value._asdict()) if hasattr(value, "_asdict") else list(map(_plain, value))
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
    return value.item() if hasattr(value, "item") else value


def _in_options(text: str) -> str:
    for pattern, words in ADVICE.items():
        text = re.sub(pattern, words, text, flags=re.MULTILINE)
    return text


@functools.cache
def _preload(module: str) -> None:
    """Import a large module. The garbage collector would scan its objects many times, and again at exit, in vain."""
    gc.disable()
    try:
        importlib.import_module(module)
    finally:
        gc.freeze()
        gc.enable()


def _reported(work: Callable[[dict[str, Any]], Report]) -> Callable[..., None]:
    @functools.wraps(work)
    def command(**options: Any) -> None:
        check_usage(options)
        try:
            _check_outputs(options)
            _preload("pyrobound.cli.inputs")
            # Whatever the user's model prints must not get into the result.
            with contextlib.redirect_stdout(sys.stderr):
                report = work(options)
        except (ValueError, TypeError, OSError, ImportError) as error:
            message = _in_options(str(error))
            click.echo(f"Error: {message}", err=True)
            report = Report("", {"error": message}, BAD_INPUT)
        if options["as_json"] or report.text:
            click.echo(json.dumps(_plain(report.fields), indent=2) if options["as_json"] else report.text)
        sys.exit(report.code)

    return command


def _check_outputs(options: dict[str, Any]) -> None:
    """Refuse before the work what could not be written after it, and what would overwrite an input."""
    files = [options["data"], options.get("graph") or "", (options.get("model") or "").rpartition(":")[0]]
    taken = {Path(file).resolve() for file in files if os.path.isfile(file)}
    for flag, path in ((flag, options[flag]) for flag in ("plot", "table", "save") if options.get(flag)):
        if path.resolve() in taken:
            raise ValueError(f"--{flag} {path} would overwrite another of this command's files. Choose a new name.")
        if not path.parent.is_dir():
            raise ValueError(f"--{flag} {path} is in a folder that does not exist. Make it first.")
        taken.add(path.resolve())
    if options.get("table") and options["table"].suffix.lower() not in (".tex", ".md"):
        raise ValueError(f"--table {options['table']} must end in .tex for LaTeX, or in .md for Markdown.")
    if options.get("plot"):
        from matplotlib.backend_bases import FigureCanvasBase

        if options["plot"].suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
            raise ValueError(f"--plot {options['plot']} must end in an image format, such as .pdf, .png or .svg.")


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="pyrobound")
def main() -> None:
    """Bounds on causal effects under hidden confounding, from a CSV, Excel, Stata or Parquet file.

    \b
    Exit codes: 0 done; 2 bad input; 3 the data contradict the model;
    4 the search did not converge, so the bounds are wider than necessary.
    """


@main.command()
@click.option("--treatment", type=NAME, metavar="COLUMN", required=True, help="The treatment, or exposure.")
@click.option("--outcome", type=NAME, metavar="COLUMN", required=True, help="The outcome.")
@click.option("--treated", metavar="LEVEL", help="The treated level. Needed unless the treatment is 0/1 or yes/no.")
@click.option("--control", metavar="LEVEL", help="The control level. It goes with --treated.")
@click.option("--event", metavar="LEVEL", help="Compare the probability of this outcome, instead of the mean.")
@click.option("--quantile", type=SHARE, metavar="SHARE", help="Compare this quantile: 0.5 is the median.")
@click.option("--survival", type=float, metavar="TIME", help="Compare the probability of surviving past this time.")
@click.option("--restricted-mean", type=float, metavar="TIME", help="Compare the restricted mean up to this time.")
@click.option(
    "--query",
    type=click.Choice(["ace", "att", "pns", "pn", "ps"]),
    default="ace",
    show_default=True,
    help="The average effect, the effect on the treated, or a probability of necessity or sufficiency.",
)
@MODEL
@ASSUMPTIONS
@click.option("--confidence", type=SHARE, metavar="LEVEL", default=0.95, help="The confidence level. Default: 0.95.")
@output("--plot", "Draw the bounds and the usual estimates, as .pdf, .png or .svg.")
@output("--table", "Write the bounds and their confidence interval, as .tex or .md.")
@click.option("--narrowing", is_flag=True, help="Add the bounds under each usual further assumption.")
@output("--save", "Save the result, for pyrobound.load.")
@click.option(
    "--engine",
    type=click.Choice(["auto", "exact", "adversarial", "neural", "paper"]),
    default="auto",
    help="The solver. The default, auto, suits most problems.",
)
@click.option(
    "--time-limit",
    type=click.FloatRange(0, min_open=True),
    metavar="SECONDS",
    help="Stop after this long, with the best valid bounds so far.",
)
@click.option("--seed", type=click.IntRange(0), default=0, metavar="N", help="The same seed gives the same result.")
@FILE
@_reported
def bound(options: dict[str, Any]) -> Report:
    """Bound the effect of a treatment on an outcome.

    \b
    pyrobound bound trial.csv --graph 'offered -> took -> survived; took <-> survived' \\
        --treatment took --outcome survived --plot effect.pdf
    """
    from pyrobound.cli import inputs

    read, level = inputs.read_inputs(options), options["confidence"]
    query, settings = inputs.query(read, options), {name: options[name] for name in ("engine", "time_limit", "seed")}
    assume = inputs.assumptions(options)
    # Only now wait for torch, so that a mistake in the file or the options is reported sooner.
    _preload("pyrobound.api")
    from pyrobound.report.summary import LEVEL

    try:
        result = pb.bound(read.model, read.frame, query, assume=assume, **read.keywords, **settings)
    except pb.Refuted as refuted:
        said = {"query": str(query), "status": "refuted", "constraint": refuted.constraint, "reading": read.notes}
        return Report(f"The data contradict {refuted.constraint}.", said, CONTRADICTED)
    # The published procedure has no confidence interval.
    interval = None if result.status == "unchecked" else result.confidence(level)
    if options["save"]:
        result.save(options["save"])
    if path := options["table"]:
        write = result.to_latex if path.suffix.lower() == ".tex" else result.to_markdown
        path.write_text(write(level).rstrip() + "\n", "utf-8")
    if options["plot"]:
        from matplotlib import pyplot

        figure = result.plot(confidence=level).figure
        # Journals ask for TrueType fonts, and for this many dots to the inch in a line drawing.
        with pyplot.rc_context({"pdf.fonttype": 42, "ps.fonttype": 42}):
            figure.savefig(options["plot"], dpi=600)
        pyplot.close(figure)
    names = ["lower", "upper", "inner", "outer", "status", "proven", "identified", "stopped", "assumptions", "columns"]
    fields = {"query": str(query), **{name: getattr(result, name) for name in names}, "graph": str(result.graph)}
    fields |= {
        "confidence": interval and {"level": level, **interval._asdict()},
        "notes": result.notes,
        "reading": read.notes,
    }
    text = _in_options(result.summary())
    text += f"\n\nWith sampling error, at {100 * level:g}% confidence: {interval}" * (bool(interval) and level != LEVEL)
    if options["narrowing"]:
        table = result.narrowing()
        rows = table.to_frame()[["lower", "upper", "width", "status"]].reset_index(names="assumption")
        fields |= {"narrowing": rows.to_dict("records"), "unusable": dict(table.unusable)}
        text += f"\n\n{table!r}"
    return Report(text, fields, UNCONVERGED * (result.status == "unconverged"))


@main.command()
@MODEL
@click.option("--alpha", type=SHARE, default=0.05, metavar="LEVEL", help="The family-wise error rate. Default: 0.05.")
@FILE
@_reported
def check(options: dict[str, Any]) -> Report:
    """Test the data against a graph's independences, Verma constraints and instrumental inequalities."""
    from pyrobound.cli import inputs

    read = inputs.read_inputs(options)
    found = pb.check(read.model, read.frame, alpha=options["alpha"], **read.keywords)
    rows = found.to_frame().reset_index().to_dict("records")
    fields = {"graph": str(found.graph), "alpha": found.alpha, "violated": len(found.violated), "constraints": rows}
    return Report(repr(found), fields | {"reading": read.notes}, 0 if found else CONTRADICTED)


@main.command()
@repeated("--column", "COLUMN", "Use only these columns. By default every column is a variable.")
@repeated("--ignore", "COLUMN", "Leave out this column.")
@click.option("--method", type=click.Choice(["fci", "fci-plus", "modified-pc"]), default="fci", show_default=True)
@click.option(
    "--test",
    type=click.Choice(["auto", "gaussian", "discrete", "mixed"]),
    default="auto",
    help="The independence test. By default it is chosen to suit the data.",
)
@click.option(
    "--alpha", type=SHARE, default=0.01, metavar="LEVEL", help="Each test's significance level. Default: 0.01."
)
@click.option("--depth", type=click.IntRange(0), metavar="N", help="The largest size of a conditioning set.")
@repeated("--tier", "COLUMN N", "COLUMN causes nothing in a tier with a lower number.", NAME, int)
@repeated("--require", "A B", "A is a direct cause of B.")
@repeated("--forbid", "A B", "A does not cause B, even indirectly.")
@click.option("--selection/--no-selection", default=True, help="Allow for selection bias. This is the default.")
@FILE
@_reported
def discover(options: dict[str, Any]) -> Report:
    """Learn a partial ancestral graph (PAG), and print it as text that --graph takes."""
    from pyrobound import discovery
    from pyrobound.cli import inputs

    named = [*options["column"], *options["ignore"], *(name for name, _ in options["tier"])]
    named += [name for pair in (*options["require"], *options["forbid"]) for name in pair]
    table, rows = inputs.open_table(options, named), {name: options[name] for name in ("counts", "weights")}
    for flag in ("column", "ignore"):
        inputs.require_columns(table, flag, options[flag])
    names = [name for name in options["column"] or table.names if name not in options["ignore"]]
    if "" in names:
        raise ValueError("A column has no name, as when row numbers are saved. Name it, or pass --ignore ''.")
    used = list(dict.fromkeys([*names, *filter(None, rows.values())]))
    frame, notes = table.frame(used)[used], inputs.notes_on(table, used)
    tiers = [[name for name, own in options["tier"] if own == tier] for tier in sorted({n for _, n in options["tier"]})]
    settings = {name: options[name] for name in ("test", "alpha", "depth", "selection")}
    learn = getattr(discovery, options["method"].replace("-", "_"))
    graph = learn(frame, tiers=tiers, required=options["require"], forbidden=options["forbid"], **rows, **settings)
    return Report(str(graph), {"graph": str(graph), "nodes": graph.nodes, "edges": graph.edges, "reading": notes})
