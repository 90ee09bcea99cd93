"""The answers for several diagrams, as one: each end comes from the diagram that reaches furthest."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, NoReturn

from pyrobound.diagrams.family import Family
from pyrobound.engines.arithmetic import is_point
from pyrobound.engines.intersection import TIE
from pyrobound.graphs.marked import MarkedGraph
from pyrobound.graphs.mixed import Graph
from pyrobound.inference.joining import Widest
from pyrobound.problem import Problem
from pyrobound.report.bounds import Refuted
from pyrobound.report.solved import Solved
from pyrobound.report.verification import Verification
from pyrobound.solution import ENDS, SIGNS, Contradiction, End, Interval, Solution, Status, witness_from

Pair = tuple[Problem, Solution]
Entry = Solved | Refuted | Contradiction

NO_SELECTION = "the rows were not selected by any effect of the query's variables or of their causes"


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ClassBounds(Solved):
    """The bounds under a MAG or a PAG. `diagrams` holds each distinct diagram's own, or the error that rules it out.

    A diagram is shown on the query's variables and their causes.

    >>> import pandas as pd, pyrobound as pb
    >>> data = pd.DataFrame({"x": [0, 0, 1, 1], "y": [0, 1, 0, 1], "n": [30, 20, 10, 40]})
    >>> result = pb.bound("pag { x o-o y }", data, pb.ace("x", "y"), counts="n")
    >>> result.diagram("upper"), len(result.diagrams)
    (Graph('x -> y; x <-> y'), 2)
    """

    graph: MarkedGraph  # type: ignore[assignment]
    diagrams: Mapping[Graph, Entry]
    _family: Family

    @property
    def _fitting(self) -> list[Solved]:
        return [each for each in self.diagrams.values() if isinstance(each, Solved)]

    def diagram(self, end: End) -> Graph:
        """The diagram that gives the "lower" or the "upper" bound."""
        if end not in ENDS:
            raise ValueError(f"There is no {end!r} bound. Ask for diagram('lower') or diagram('upper').")
        return _furthest([(each._problem, each._solution) for each in self._fitting], end)[0].reading.graph

    def by(self, *covariates: str, bins: Any = None) -> NoReturn:
        raise ValueError(
            "The covariates depend on the diagram. Call by() on one of this result's .diagrams, or give the query a "
            "given=."
        )

    def baselines(self, level: float = 0.95) -> Any:
        raise ValueError("The baselines need a single diagram. Call baselines() on one of this result's .diagrams.")

    def narrowing(self, candidates: Any = None) -> NoReturn:
        raise ValueError(
            "An assumption can change which diagrams fit. Use ladder, or call narrowing() on one of this result's "
            ".diagrams."
        )

    @functools.cached_property
    def slack(self) -> tuple[str, ...]:
        """The stated assumptions that bind in no diagram."""
        binding = {str(each) for at in self._fitting for each in at._problem.assumptions if str(each) not in at.slack}
        return tuple(str(each) for each in self._problem.assumptions if str(each) not in binding)

    def verify(self) -> Verification:
        """Verify the bounds of every diagram."""
        found = {each.graph: each.verify() for each in self._fitting}
        return Verification(
            Interval.hull(*(each.attained for each in found.values())),
            max(each.misfit for each in found.values()),
            Interval.hull(*(each.confirmed for each in found.values())),
            all(each.whole for each in found.values()),
            tuple(f"under {graph}, {fault}" for graph, each in found.items() for fault in each.faults),
        )


def class_bounds(family: Family, entries: Sequence[Entry]) -> ClassBounds:
    """From what each of the family's problems gave. It raises their error if none gave bounds."""
    diagrams = {problem.reading.graph: entry for problem, entry in zip(family.problems, entries, strict=True)}
    solved = [(each._problem, each._solution) for each in entries if isinstance(each, Solved)]
    if not solved:
        refuted = next((each for each in entries if isinstance(each, Refuted)), None)
        if refuted is None:
            raise Contradiction(*entries[0].args)  # type: ignore[union-attr]
        raise Refuted(refuted.constraint, functools.partial(_nearest, family, entries))
    left_out = [
        f"The diagram {graph} was left out. "
        + (f"The data contradict {entry.constraint}." if isinstance(entry, Refuted) else str(entry))
        for graph, entry in diagrams.items()
        if not isinstance(entry, Solved)
    ]
    plain = Solved.of(*unite(replace(family, notes=(*family.notes, *left_out)), solved))
    shared: dict[str, Any] = {field.name: getattr(plain, field.name) for field in fields(plain) if field.init}
    shared["graph"] = family.graph
    return ClassBounds(**shared, diagrams=diagrams, _family=family)


def _nearest(family: Family, entries: Sequence[Entry]) -> ClassBounds:
    nearest: list[Any] = [each.nearest if isinstance(each, Refuted) else each for each in entries]
    return class_bounds(family, nearest)


def unite(family: Family, solved: Sequence[Pair]) -> Pair:
    """The union of the diagrams' answers. Its problem is for reports, and cannot be solved in their place."""
    solutions = [solution for _, solution in solved]
    answer, inner, outer = (
        Interval.hull(*(getattr(each, name) for each in solutions)) for name in ("answer", "inner", "outer")
    )
    # One diagram's estimate can have an outer interval that passes another's sharp bounds by rounding alone.
    if math.isfinite(width := answer.upper - answer.lower) and answer.holds(outer, TIE * width):
        answer = outer
    ends, shown = ({end: _furthest(solved, end, first) for end in ENDS} for first in ("answer", "inner"))
    status = _status(family, solutions, list(ends.values()), answer, outer)
    problem, base = max(solved, key=lambda each: (not each[1].identified, each[1].answer.upper - each[1].answer.lower))

    def gathered(name: str, among: Sequence[Solution] = solutions) -> tuple[Any, ...]:
        return tuple(dict.fromkeys(text for each in among for text in getattr(each, name)))

    attaining = [solution for _, solution in ends.values()]
    solution = replace(
        base,
        answer=answer,
        inner=inner,
        outer=outer,
        status=status,
        stopped=next((each.stopped for each in solutions if each.stopped != "converged"), "converged"),
        witness=functools.partial(witness_from, {end: (shown[end][1], end) for end in ENDS}),
        identified=all(each.identified for each in solutions) and (len(solutions) == 1 or is_point(answer)),
        sampling=Widest([each.sampling for each in solutions]),
        recheck=functools.partial(_any_proves, solutions),
        solver_trusted=any(each.solver_trusted for each in solutions),
        relied_on=(*gathered("relied_on"), NO_SELECTION),
        ranges_used=gathered("ranges_used"),
        fits=gathered("fits", attaining),
        lacking=max(each.lacking for each in attaining),
        notes=(*_notes(family, solutions, ends), *family.notes, *gathered("notes", attaining)),
        rows={end: shown[end][1].rows[end] for end in ENDS if end in shown[end][1].rows},
        claimed={end: shown[end][1].claimed[end] for end in ENDS if end in shown[end][1].claimed},
        unused={name: why for name, why in base.unused.items() if all(name in each.unused for each in solutions)},
    )
    if status == "unconverged":
        solution = solution.cut_short(solution.stopped)
    # Each diagram does without the assumptions that say nothing of it.
    stated = {repr(each): each for member in family.problems for each in member.assumptions}
    reading = replace(problem.reading, graph=_Titled(problem.reading.graph, str(family.graph)))
    return replace(problem, reading=reading, assumptions=tuple(stated.values())), solution


def _furthest(solved: Sequence[Pair], end: End, first: str = "answer") -> Pair:
    return max(
        solved, key=lambda each: [SIGNS[end] * getattr(getattr(each[1], name), end) for name in (first, "inner")]
    )


def _any_proves(solutions: Sequence[Solution]) -> Interval:
    return Interval.hull(*(each.proves() for each in solutions))


def _status(
    family: Family, solutions: Sequence[Solution], attaining: Sequence[Pair], answer: Interval, outer: Interval
) -> Status:
    statuses = {each.status for each in solutions}
    if doubts := statuses & {"unchecked", "unconverged"}:
        return min(doubts)
    if answer != outer or any(each.status not in ("sharp", "certified") for _, each in attaining):
        return "estimated" if "estimated" in statuses and is_point(answer) else "searched"
    # Nothing that a problem leaves out could narrow a point, but a wider diagram's point need not be the class's.
    sharp = is_point(answer) or all(
        each.status == "sharp" and (problem.graph in family.whole or (family.listed and is_point(each.answer)))
        for problem, each in attaining
    )
    return "sharp" if sharp else "certified"


def _notes(family: Family, solutions: Sequence[Solution], ends: Mapping[End, Pair]) -> list[str]:
    lower, upper = (ends[end][0].reading.graph for end in ENDS)
    count = len(family.problems)
    notes = [
        f"The {family.graph.kind.upper()} comes to {count} distinct problem{'s' * (count > 1)}. "
        + (
            f"Both bounds are from the diagram {lower}."
            if lower == upper
            else f"The lower bound is from the diagram {lower}, and the upper from {upper}."
        )
    ]
    answers = sorted(each.answer for each in solutions)
    reached = itertools.accumulate((each.upper for each in answers), max)
    between = (Interval(top, each.lower) for top, each in zip(reached, answers[1:], strict=False))
    if gaps := [gap for gap in between if gap.lower < gap.upper and not is_point(gap)]:
        notes.append(f"The diagrams disagree, and none gives a value inside {' or '.join(map(str, gaps))}.")
    return notes


class _Titled(Graph):
    """One diagram, which a summary shows as the class that it stands for."""

    title: str

    def __init__(self, graph: Graph, title: str) -> None:
        super().__init__(graph.nodes, graph.edges, graph.bidirected, graph.hidden)
        object.__setattr__(self, "title", title)
        object.__setattr__(self, "covariate_groups", [])  # the class's other diagrams may not share them

    def __str__(self) -> str:
        return self.title
