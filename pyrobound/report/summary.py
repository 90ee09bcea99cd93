"""A result in words."""

from __future__ import annotations

import html
import math
import sys
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from pyrobound.exports import plain_html
from pyrobound.fitting.independence import broken_independences
from pyrobound.fitting.overlap import overlap_note
from pyrobound.graphs.identify import hedge
from pyrobound.graphs.mixed import Graph, quoted
from pyrobound.problem import Problem
from pyrobound.report.advice import advise, candidates_for
from pyrobound.report.binding import default_ranges, droppable, sampled_ranges
from pyrobound.report.diagnostics import Diagnostics
from pyrobound.solution import End, Interval, Solution, Status

WIDTH = 100
LEVEL = 0.95
MOST_BROKEN_SHOWN, MOST_ARMS_SHOWN = 3, 4
# The least significant digits shown of a bound, and of its confidence interval's width.
DIGITS, WIDTH_DIGITS = 4, 3
# A width below this share of the bounds' size is a solver's rounding.
ROUNDING = 1e-9
# An arm's mean is far from normal if it is worth fewer units than this, or if its weights leave less than this share.
FEWEST_EFFECTIVE, LEAST_KEPT = 30, 0.1
NARROWING = "narrowing() gives the bounds under each of the usual assumptions."
NO_OVERLAP = "of the units lack overlap, so only the assumptions limit their unobserved outcomes."
IMPERFECT = "some values are missing, censored, mismeasured or selected"
APART = "the diagrams that the graph allows give different values"
MEANINGS: dict[Status, str] = {
    "sharp": "proven, and no narrower bounds follow from the data and the assumptions",
    "certified": "proven, though narrower bounds may follow from the data and the assumptions",
    "estimated": "the effect is identified, and this is its estimate from fitted regressions",
    "searched": "these bounds are estimated from fitted regressions, and are not proven",
    "unconverged": "these bounds are valid, but may be much wider than the sharp ones",
    "unchecked": "the procedure of Hu et al. as published, which carries no guarantee",
}


@dataclass(frozen=True)
class Summary:
    headline: str
    sections: Mapping[str, tuple[str, ...]]

    def text(self) -> str:
        lines, indent = [self.headline, ""], " " * 14
        for title, entries in self.sections.items():
            for place, entry in enumerate(entries):
                label = f"{'' if place else title:12}"
                lines += textwrap.wrap(
                    entry, WIDTH, initial_indent=label, subsequent_indent=indent, break_on_hyphens=False
                )
        return "\n".join(lines)

    def html(self) -> str:
        cell = 'style="text-align: left; vertical-align: top"'
        rows = (
            f"<tr><th {cell}>{html.escape(title)}</th><td {cell}>{'<br>'.join(map(html.escape, entries))}</td></tr>"
            for title, entries in self.sections.items()
        )
        return plain_html(f"<p><strong>{html.escape(self.headline)}</strong></p><table>{''.join(rows)}</table>")


def list_assumptions(problem: Problem, solution: Solution) -> tuple[str, ...]:
    """What the user assumed, then the defaults that the answer or the outer interval rests on."""
    return (*map(str, problem.assumptions), *_defaults(problem, solution, [*problem.outcomes, *solution.ranges_used]))


def _defaults(problem: Problem, solution: Solution, ranged: Sequence[str]) -> list[str]:
    found = []
    for name in default_ranges(problem, ranged):
        column, limits = problem.data.columns[name], problem.range(name)
        place = "among its levels" if column.discrete else f"in its observed range {limits}"
        found.append(f"{name} stays {place} under any intervention")
    return [f"{text} (a default)" for text in (*found, *solution.relied_on)]


def summarise(
    problem: Problem,
    solution: Solution,
    confidence: Interval | None,
    diagnostics: Diagnostics,
    narrows: bool,
    slack: Sequence[str] | None = None,
    extremes: Mapping[str, Sequence[End]] | None = None,
) -> Summary:
    """`narrows` says whether the result has `narrowing`. `slack` and `extremes` are from `binding`, if known."""
    graph, unmatched = problem.reading.graph, problem.reading.unmatched
    groups = [kept for each in graph.covariate_groups if len(kept := [*sorted({*each} - problem.treatments)]) > 1]
    # The programme says that units lack overlap only in its weights.
    lacking = solution.lacking or diagnostics.overlap["without overlap"].dropna().to_numpy().max(initial=0)
    cautions = [
        *(_unmatched(*each) for each in unmatched.items() if each[1]),
        *[f"The search did not finish ({solution.stopped})."] * (solution.status == "unconverged"),
        *[overlap_note(lacking) if solution.lacking else f"{lacking:.1%} {NO_OVERLAP}"] * bool(lacking),
        *_few_effective(diagnostics),
        *_extremes(problem, solution, extremes),
        *_dependent(problem, groups),
    ]
    tried = [] if slack is None else map(str, droppable(problem))
    marks = {text: " (does not bind)" if text in (slack or ()) else " (binds)" for text in tried}
    stated = [text + marks.get(text, "") for text in map(str, problem.assumptions)]
    ranged = [name for name in solution.ranges_used if (extremes or {}).get(name, True)]
    sampled = problem.subsample and solution.status != "unconverged"
    meaning = "estimated from a random subsample, and not proven" if sampled else MEANINGS[solution.status]
    sections = {
        "Caution": cautions,
        "Status": [f"{solution.status}: {meaning}"],
        "Identified": [_identification(problem, solution, lacking)],
        "Assumes": [*stated, *_defaults(problem, solution, ranged)],
        "Graph": [_grouped(graph, groups) if groups else str(graph)],
        "Hidden": [", ".join(name + " (no column has its name)" * (name in unmatched) for name in graph.hidden)],
        "Parameters": [", ".join(graph.parameters)],
        "Data": [f"equivalent to {problem.data.size:,.0f} independent observations", *_observed(problem, groups)],
        "Fits": _weights(diagnostics),
        "Notes": [each for each in solution.notes if each not in cautions],
        "To narrow": [
            *advise(problem, solution, ranged),
            NARROWING * (narrows and bool(candidates_for(problem, solution))),
        ],
    }
    kept_sections = {title: found for title, each in sections.items() if (found := tuple(filter(None, each)))}
    return Summary(_headline(str(problem.query), solution.answer, confidence), kept_sections)


def _headline(query: str, answer: Interval, confidence: Interval | None) -> str:
    """With no exponent for a sum of money, and with more digits where the interval is narrow for its size."""
    wide = confidence or answer
    size = max((abs(end) for end in (*answer, *wide) if math.isfinite(end)), default=0.0)
    digits = DIGITS if size < 1 else max(DIGITS, len(f"{size:.0f}"))
    if confidence and ROUNDING * size < (width := wide.upper - wide.lower) < math.inf:
        digits = max(digits, math.floor(math.log10(size)) - math.floor(math.log10(width)) + WIDTH_DIGITS)
    lower, upper, low, high = (f"{end:z.{min(digits, sys.float_info.dig)}g}" for end in (*answer, *wide))
    headline = f"{query} " + (f"is {lower}" if lower == upper else f"lies in [{lower}, {upper}]")
    return headline + (f", with a {LEVEL:.0%} confidence interval of [{low}, {high}]." if confidence else ".")


def _few_effective(diagnostics: Diagnostics) -> Iterator[str]:
    sizes = diagnostics.effective_sample_size
    few = sizes[sizes["after"] < (LEAST_KEPT * sizes["before"]).clip(FEWEST_EFFECTIVE)]
    for arm, before, after in few.nsmallest(1, "after").itertuples():
        yield (
            f"The effective sample size of {arm} is only {after:,.0f} after weighting, from {before:,.0f}. A few units "
            "dominate the estimate, and its confidence interval may be too narrow."
        )


def _extremes(problem: Problem, solution: Solution, moved: Mapping[str, Sequence[End]] | None) -> Iterator[str]:
    for name in sampled_ranges(problem, solution):
        if moved is None or moved[name]:
            ends = moved[name] if moved else ()
            subject = ("A bound may rest", f"The {''.join(ends)} bound rests", "Both bounds rest")[len(ends)]
            yield f"{subject} on the sample's minimum or maximum of {name}, {problem.range(name)} (declare a Range)."


def _dependent(problem: Problem, groups: Sequence[Sequence[str]]) -> list[str]:
    """No answer rests on the covariates of one group being independent."""
    if problem.restrictions.selected:
        return []
    sample = problem.samples[0]
    broken = broken_independences(problem.graph.intervened(sample.randomized), sample.data, groups)
    found = [
        f"The data suggest a dependence between {pair}, which the graph makes independent."
        for pair in broken[:MOST_BROKEN_SHOWN]
    ]
    more = len(broken) - len(found)
    return found + [f"The same holds of {more} more pair{'s' * (more > 1)}."] * bool(more)


def _observed(problem: Problem, groups: Sequence[Sequence[str]]) -> Iterator[str]:
    """How each column was read. Grouped covariates show only their kind."""
    columns, grouped = problem.data.columns, sorted(name for group in groups for name in group)
    yield from (f"{at}: {columns[at].describe()}" for at in problem.reading.graph.observed if at not in grouped)
    for kind in sorted({columns[name].kind for name in grouped}):
        yield f"{kind} covariates: {', '.join(name for name in grouped if columns[name].kind == kind)}"


def _weights(diagnostics: Diagnostics) -> Iterator[str]:
    sizes, balance = diagnostics.effective_sample_size, diagnostics.balance.abs().dropna()
    if len(sizes):
        smallest = sizes.nsmallest(MOST_ARMS_SHOWN, "after").itertuples()
        arms = "; ".join(f"{after:,.0f} of {before:,.0f} for {arm}" for arm, before, after in smallest)
        yield f"effective sample size {arms}" + "; larger for the other arms" * (len(sizes) > MOST_ARMS_SHOWN)
    if len(balance):
        before, after = (f"{each.max():.2f} ({each.idxmax()[1]})" for _, each in balance.items())
        yield f"largest {diagnostics._measure}: {before} before adjustment, {after} after"


def _unmatched(node: str, alike: Sequence[str]) -> str:
    return (
        f"{node!r} is taken as hidden only because no column has its name. If it is {' or '.join(map(repr, alike))}, "
        f"rename it. If it was not measured, pass hidden=[{node!r}]."
    )


def _grouped(graph: Graph, groups: Sequence[Sequence[str]]) -> str:
    """The graph in dagitty's syntax, with one statement for each group of covariates."""
    statements, grouped = [], {name for group in groups for name in group}
    for group in groups:
        sides = group, [head for tail, head in graph.edges if tail == group[0]]
        statements.append(" -> ".join(f"{{{' '.join(map(quoted, side))}}}" for side in sides))
    edges = [edge for edge in graph.edges if edge[0] not in grouped]
    return "; ".join([*statements, str(Graph({*graph.nodes} - grouped, edges, graph.bidirected, graph.hidden))])


def _identification(problem: Problem, solution: Solution, lacking: float) -> str:
    if solution.identified:
        return "yes, but only where there is overlap" if lacking else "yes"
    doubted, blocking = problem.data.incomplete or not problem.plain, None
    if len(problem.treatments) == 1:
        (treatment,) = problem.treatments
        blocking = hedge(problem.graph, treatment, [name for name in problem.outcomes if name != treatment])
    if blocking is None and problem.contrast is None:
        return "no identifying formula was found" + f", and {IMPERFECT}" * bool(doubted)
    if blocking is None:
        return f"no: the graph would identify it, but {IMPERFECT}" if doubted else f"no: {APART}"
    causes = problem.graph.causes
    names = [next(name for name in causes if children <= causes[name]) for children in blocking.causes]
    shown = [
        f"{name} ({' <-> '.join(sorted(children))})" if "<->" not in name else " <-> ".join(sorted(children))
        for name, children in zip(names, blocking.causes, strict=True)
    ]
    verdict = "no, because of the" if problem.contrast else "no identifying formula was found, and there is"
    return f"{verdict} unmeasured confounding {'; '.join(shown)}"
