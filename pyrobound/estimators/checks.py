"""Test the data against the constraints of a graph."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import pandas as pd

from pyrobound.construction import Frames, Inputs, Source
from pyrobound.data import Kind
from pyrobound.encoding import resolve
from pyrobound.estimators.arguments import read_records, require_share
from pyrobound.estimators.dependence import independence, randomised
from pyrobound.estimators.inequalities import instrumental
from pyrobound.fitting.covariance_measure import Finding
from pyrobound.fitting.records import Inapplicable, Records
from pyrobound.graphs.mixed import Graph
from pyrobound.graphs.testable import Constraint, Inequality, Verma, constraints
from pyrobound.isolation import isolated

Verdict = Literal["violated", "not rejected", "not tested"]


@dataclass(frozen=True)
class Check:
    """One constraint, and what the data say of it. The numbers are NaN if it was not tested, and `note` says why."""

    constraint: Constraint
    verdict: Verdict
    size: float  # a partial correlation, or the excess over an inequality's limit of one
    p_value: float
    adjusted_p: float  # Holm's, which allows for the number of tests
    note: str
    study: int = 0  # its place in the list of studies


@dataclass(frozen=True, repr=False)
class Checks:
    """A row for each constraint. It is true if none is violated, which does not show that the graph is right."""

    graph: Graph
    rows: tuple[Check, ...]
    alpha: float

    @property
    def violated(self) -> tuple[Check, ...]:
        return tuple(row for row in self.rows if row.verdict == "violated")

    def __bool__(self) -> bool:
        return not self.violated

    def to_frame(self) -> pd.DataFrame:
        """The table, whose index is the constraint in words."""
        names = ["study"] * any(row.study for row in self.rows) + ["size", "p_value", "adjusted_p", "verdict", "note"]
        rows = [(row.constraint.kind, *(getattr(row, name) for name in names)) for row in self.rows]
        index = pd.Index([str(row.constraint) for row in self.rows], name="constraint")
        return pd.DataFrame(rows, index, ["kind", *names])

    def __repr__(self) -> str:
        if not self.rows:
            return "The graph has no independence, Verma constraint or instrumental inequality to test."
        tested = sum(row.verdict != "not tested" for row in self.rows)
        first = f"The data violate {len(self.violated)} of {tested} constraints at the {100 * self.alpha:g}% level."
        rest = f" {len(self.rows) - tested} more could not be tested." * (tested < len(self.rows))
        # Reasons are long and repeat, so they go below the table.
        notes = dict.fromkeys(row.note for row in self.rows if row.note)
        marks = {note: f"({place})" for place, note in enumerate(notes, 1)}
        table = self.to_frame().assign(note=[marks.get(row.note, "") for row in self.rows])
        shown = table.to_string(float_format="{:.3g}".format, na_rep="", index_names=False)
        return "\n".join([first + rest, shown, *(f"{mark} {note}" for note, mark in marks.items())])


def check(
    model: Any,
    data: Frames,
    *,
    alpha: float = 0.05,
    counts: str | None = None,
    weights: str | None = None,
    cluster: str | None = None,
    kinds: Mapping[str, Kind] | None = None,
    confounded: Iterable[Iterable[str]] | None = None,
    hidden: Iterable[str] = (),
    inputs: Inputs | None = None,
    model_kwargs: Mapping[str, Any] | None = None,
) -> Checks:
    """Test the data against the model's independences, Verma constraints and instrumental inequalities.

    `alpha` limits the probability that a right graph has any row marked as violated. Other arguments are those of
    `bound`.

    >>> cells = {"z": [0, 0, 1, 1], "x": [0, 1, 0, 1], "y": [0, 1, 1, 1], "n": [90, 10, 90, 10]}
    >>> [str(row.constraint) for row in check("z -> x -> y; x <-> y", pd.DataFrame(cells), counts="n").violated]
    ['z affects y only through x']
    """
    require_share("alpha", alpha)
    source = Source(model, data, counts, weights, cluster, kinds, confounded, hidden, inputs, model_kwargs)
    with isolated() if callable(model) else contextlib.nullcontext():
        reading = source.reading(source.studies)
    kinds, rows = {resolve(reading, name, "kinds="): kind for name, kind in (kinds or {}).items()}, []
    for place, study in enumerate(source.studies):
        assigned = frozenset(resolve(reading, name, "randomized=") for name in study.assigned)
        graph = reading.graph.project().intervened(assigned)
        absent = set(graph.observed) - set(map(str, study.frame.columns))
        graph = Graph(graph.nodes, graph.edges, hidden=[*graph.hidden, *absent])
        own = {name: kind for name, kind in kinds.items() if name not in absent}
        records = read_records(study.frame, {"model": graph.observed}, study.counts, study.weights, study.cluster, own)
        groups = reading.graph.covariate_groups
        for constraint in constraints(graph):
            if any(constraint.variables <= {*group} for group in groups):
                continue
            try:
                found = _test(records, constraint)
                rows.append(Check(constraint, "not rejected", found.size, found.p_value, math.nan, found.note, place))
            except Inapplicable as reason:
                rows.append(Check(constraint, "not tested", math.nan, math.nan, math.nan, str(reason), place))
    # Holm's steps.
    tested = sorted((row.p_value, place) for place, row in enumerate(rows) if row.verdict != "not tested")
    steps = np.maximum.accumulate(
        [min(probability * (len(tested) - rank), 1) for rank, (probability, _) in enumerate(tested)]
    )
    for (_, place), adjusted in zip(tested, steps.tolist(), strict=True):
        verdict: Verdict = "violated" if adjusted < alpha else "not rejected"
        rows[place] = replace(rows[place], adjusted_p=adjusted, verdict=verdict)
    return Checks(reading.graph, tuple(rows), alpha)


def _test(records: Records, constraint: Constraint) -> Finding:
    for name in sorted(constraint.variables):
        records.values(name)
    if isinstance(constraint, Inequality):
        return instrumental(records, constraint)
    if not isinstance(constraint, Verma):
        return independence(records, constraint.first, constraint.second, constraint.given)
    for factor in constraint.fixed:
        column = records.column(factor.variable)
        if not column.discrete:
            # Weights that are ratios of densities often have no finite variance.
            raise Inapplicable(f"{column.name!r} is {column.kind}, and reweighting needs it to be discrete.")
        records = randomised(records, column.name, records.cells([column.name]), sorted(factor.given))
    # Taking the fitted weights as known overstates the variance, so the test leans towards the graph.
    found = _test(records, constraint.independence)
    fitted = not all(records.data.discrete(factor.given) for factor in constraint.fixed)
    return replace(found, note="rests on a fitted propensity") if fitted else found
