"""Chooses how the bounds given some covariates are worked out: by regressing scores, or by solving again."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from pyrobound.data import Floats, Values
from pyrobound.graphs.adjustment import without_effects
from pyrobound.inference.noise import OUTWARD
from pyrobound.isolation import isolated
from pyrobound.manski.outer import row_bounds
from pyrobound.problem import Problem
from pyrobound.query import Mean
from pyrobound.solution import EVERYTHING, ConditionalScores, Interval, Unsuitable
from pyrobound.subgroups.cells import Answer, Bins, CellBounds, Grouping, groupings, occupied
from pyrobound.subgroups.regression import ScoreRegression
from pyrobound.subgroups.scores import arms_of, conditional_scores
from pyrobound.subgroups.support import Gaps, within_ranges

# So few subgroups are each solved even where there are scores, as they then agree with a query's `given=`.
FEW_SUBGROUPS = 8
# No more are solved than this: where each needs regressions, and where each is a table.
MOST_SUBGROUPS, MOST_TABLES = 50, 500


def covariates_of(problem: Problem, asked: Sequence[str]) -> tuple[str, ...]:
    """Those that were asked for, or else all that bear on the outcome other than through a treatment."""
    graph, later = problem.graph, problem.graph.descendants(*problem.treatments)
    for name in asked:
        if not isinstance(name, str):
            raise TypeError(f"by takes names of columns, as in by('age', 'sex'), and not {name!r}.")
        if name not in graph.observed:
            raise ValueError(
                f"{name!r} is not a measured variable of the graph. Add it, or name some of {list(graph.observed)}."
            )
        if name in later or name in problem.outcomes:
            raise ValueError(
                f"{name!r} is a treatment, an outcome or an effect of a treatment, so it is not a covariate. Put it in "
                "the query's given=."
            )
        if asked.count(name) > 1:
            raise ValueError(f"{name!r} is named twice. Name it once.")
    causes = without_effects(graph, problem.treatments).ancestors(*problem.outcomes) - later - {*problem.outcomes}
    if not (found := tuple(asked) or tuple(name for name in graph.observed if name in causes)):
        raise ValueError("The graph has no measured covariate that acts on the outcome. Add some, or name one in by().")
    return found


def _alike_for_all(problem: Problem) -> bool:
    """Whether the effect runs only through linear equations."""
    contrast = problem.contrast
    return bool(contrast and not sum(contrast.weights) and problem.moved <= problem.restrictions.linear)


def scores_or_groups(result: Answer, names: Sequence[str], bins: Bins) -> ConditionalScores | list[Grouping]:
    problem, groups = result._problem, groupings(result._problem.data, names, bins)
    if _alike_for_all(problem):
        return []
    count = len(occupied(problem.data, groups)) if groups else math.inf
    most = MOST_TABLES if result._solution.proven and problem.data.discrete(problem.relevant) else MOST_SUBGROUPS
    reason = "bins= asks for that"
    if bins is None and count > (most if most == MOST_TABLES else FEW_SUBGROUPS):
        try:
            return conditional_scores(problem, result._solution, names, result._solve)
        except Unsuitable as error:
            reason = str(error)
    if groups is None:
        raise Unsuitable(
            f"The bounds cannot be given at each value of {', '.join(names)}, because {reason}. Name one or two "
            "covariates and pass bins=4, which bounds each group of values by itself."
        )
    if count > most:
        raise Unsuitable(
            f"Each subgroup is bounded by itself, because {reason}. There are {count:,}, and the limit is {most}. "
            "Name fewer covariates, or use fewer bins."
        )
    return groups


def unit_limits(problem: Problem) -> Interval:
    """All that the ranges and the shapes allow a unit of which nothing is known."""
    if not isinstance(mean := problem.encoded, Mean):
        return EVERYTHING
    row = problem.data.taken(np.zeros(1, int), np.ones(1), 1)
    blank = replace(row, values={name: np.full(1, np.nan) for name in row.values}, floors={})
    ends = row_bounds(problem.asking(mean.expression), blank, {}).span(mean.expression)
    return Interval(*(float(np.ravel(end)[0]) for end in ends))


@dataclass(frozen=True, eq=False)
class BoundFunction:
    problem: Problem
    method: CellBounds | ScoreRegression
    limits: Interval  # those of a unit of which nothing is known
    gaps: Gaps | None = None  # where a regression would extrapolate

    @classmethod
    def of(cls, result: Answer, names: Sequence[str], bins: Bins) -> BoundFunction:
        with isolated(result._problem.device):
            problem, found = result._problem, scores_or_groups(result, names, bins)
            if isinstance(found, ConditionalScores):
                regression = ScoreRegression(found, names, arms_of(problem, found), problem.fitting)
                return cls(problem, regression, unit_limits(problem), Gaps(problem.data, names))
            return cls(problem, CellBounds(result, found), unit_limits(problem))

    def __call__(self, values: Values, level: float | None = None, simultaneous: bool = False) -> Floats:
        """By end and row. Where the data say nothing, these are the limits of any unit."""
        data, method, limits = self.problem.data, self.method, self.limits
        known = within_ranges(data, values, len(next(iter(values.values()))))
        if self.gaps:
            known[known] = ~self.gaps({name: each[known] for name, each in values.items()})
        if isinstance(method, CellBounds):
            # An effect that is the same for every unit needs no covariate.
            known |= not method.groups
            # A number between two levels belongs to neither.
            for column in (each.column for each in method.groups if each.cuts is None):
                known &= np.isclose(column.points[column.index(values[column.name])], values[column.name], 1e-6, 0)
        found = np.full((2, len(known)), np.nan)
        if known.any():
            found[:, known] = method({name: each[known] for name, each in values.items()}, level, simultaneous)
        found = np.where(np.isnan(found), OUTWARD * np.inf, found)
        if isinstance(method, ScoreRegression):
            return np.sort(found.clip(*limits), axis=0)
        return np.where(known & np.isfinite(found), found, found.clip(*limits))
