"""A result in words."""

from __future__ import annotations

import html
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from pyrobound.fitting.independence import broken_independences
from pyrobound.graphs.identify import hedge
from pyrobound.graphs.mixed import Graph, quoted
from pyrobound.problem import Problem
from pyrobound.report.advice import advise
from pyrobound.solution import Solution, Status

WIDTH = 100
MOST_BROKEN_SHOWN = 5
PROVEN = "yes, for the data's distribution, given what is assumed"
NOT_PROVEN = "no: only the outer interval is"
APART = "the diagrams that the graph allows give different values"
MEANINGS: dict[Status, str] = {
    "sharp": "the witnesses attain both ends, and no model of the graph goes beyond them",
    "certified": "no model of the graph goes beyond these ends, but they may not be attained",
    "estimated": "the effect is identified, and this is its estimate from fitted regressions",
    "searched": "these ends rest on fitted regressions",
    "unconverged": "the search did not settle or was stopped, so the answer is the outer interval",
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


def plain_html(body: str) -> str:
    """Notebooks read what lies between two dollar signs as a formula, unless the signs are in tags of their own."""
    return f'<div class="tex2jax_ignore mathjax_ignore">{body.replace("$", "<span>$</span>")}</div>'


def list_assumptions(problem: Problem, solution: Solution) -> tuple[str, ...]:
    """What the user assumed, then the defaults that the answer or the outer interval rests on."""
    defaults = []
    for name in _default_ranges(problem, [*problem.outcomes, *solution.ranges_used]):
        column, limits = problem.data.columns[name], problem.range(name)
        place = "among its levels" if column.discrete else f"in its observed range {limits}"
        defaults.append(f"{name} stays {place} under any intervention")
    return (*map(str, problem.assumptions), *(f"{text} (a default)" for text in (*defaults, *solution.relied_on)))


def summarise(problem: Problem, solution: Solution) -> Summary:
    graph, data, answer = problem.reading.graph, problem.data, solution.answer
    point = f"{answer.lower:.4g}" == f"{answer.upper:.4g}"
    first = f"{problem.query} " + (f"is {answer.lower:.4g}" if point else f"lies in {answer}")
    sampled = [name for name in _default_ranges(problem, solution.ranges_used) if not _closed(problem, name)]
    if sampled:
        first += f"; the ends rest on the sample's minimum and maximum of {', '.join(sampled)} (declare a Range)"
    sample, unmatched = problem.samples[0], problem.reading.unmatched
    broken = (
        []
        if problem.restrictions.selected
        else broken_independences(problem.graph.intervened(sample.randomized), sample.data)
    )
    groups = [kept for each in graph.covariate_groups if len(kept := [*sorted({*each} - problem.treatments)]) > 1]
    broken = [each for each in broken if not any({each.first, each.second} <= {*group} for group in groups)]
    more = [f"and {len(broken) - MOST_BROKEN_SHOWN} more"] if len(broken) > MOST_BROKEN_SHOWN else []
    sections = {
        "Caution": [_unmatched(*each) for each in unmatched.items() if each[1]],
        "Status": [f"{solution.status}: {MEANINGS[solution.status]}"],
        "Proven": [PROVEN if solution.proven else NOT_PROVEN],
        "Stopped": [solution.stopped],
        "Inner": [f"{solution.inner}, attained by the witnesses"],
        "Outer": [str(solution.outer)],
        "Identified": [_identification(problem, solution)],
        "Data": [f"worth {data.size:,.0f} independent rows; confidence() adds their sampling error"],
        "Graph": [_grouped(graph, groups) if groups else str(graph)],
        "Observed": [f"{name}: {data.columns[name].describe()}" for name in graph.observed],
        "Hidden": [", ".join(name + " (no column has its name)" * (name in unmatched) for name in graph.hidden)],
        "Parameters": [", ".join(graph.parameters)],
        "Assumes": list_assumptions(problem, solution),
        "Dependent": [*(f"{pair}, which the graph makes independent" for pair in broken[:MOST_BROKEN_SHOWN]), *more],
        "Notes": solution.notes,
        "To narrow": list(advise(problem, solution)),
    }
    return Summary(first, {title: found for title, each in sections.items() if (found := tuple(filter(None, each)))})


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


def _default_ranges(problem: Problem, names: Iterable[str]) -> list[str]:
    declared = {*problem.restrictions.ranges, *problem.restrictions.censored, *problem.rangeless}
    return [name for name in dict.fromkeys(names) if name not in declared]


def _closed(problem: Problem, name: str) -> bool:
    """Whether a column's levels are evidently all that it can take, and not just those that the sample holds."""
    column = problem.data.columns[name]
    return column.labelled or column.levels == (0, 1) or not column.ordered


def _identification(problem: Problem, solution: Solution) -> str:
    if solution.identified:
        return "yes"
    if problem.contrast is None:
        return "no point answer was found"
    blocking = hedge(problem.graph, problem.treatment, [problem.outcome])
    if blocking is None:
        doubted = problem.data.incomplete or not problem.plain
        return "no: " + ("the graph would give a point, but some values are missing or in doubt" if doubted else APART)
    causes = problem.graph.causes
    names = [next(name for name in causes if children <= causes[name]) for children in blocking.causes]
    shown = [
        f"{name} ({' <-> '.join(sorted(children))})" if "<->" not in name else " <-> ".join(sorted(children))
        for name, children in zip(names, blocking.causes, strict=True)
    ]
    return f"no: a point answer is blocked by the hidden confounding {'; '.join(shown)}"
