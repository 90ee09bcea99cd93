"""A treatment rule that one half of the units choose, and whose gain the other half bound (Kallus and Zhou, 2021)."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any

import numpy as np

from pyrobound.data import Column, Data, Floats, Values, stream
from pyrobound.inference.errors import InfluenceFunction
from pyrobound.inference.joining import Added
from pyrobound.problem import Problem
from pyrobound.query import Expression, Mean, evaluate, summands, variables
from pyrobound.query.expressions import as_observed
from pyrobound.solution import ConditionalScores, Interval
from pyrobound.subgroups.cells import Answer, Bins, CellBounds
from pyrobound.subgroups.function import scores_or_groups
from pyrobound.subgroups.trees import Feature, Leaf, TreeSearch

# A deeper tree has over 32 rules, and is no longer one to read.
MOST_DEPTH = 5
# The best of thousands of leaves is often two standard errors up by luck. One leaves the baseline only with this many,
CAUTION = 3.0
# or, where subgroups are bounded by themselves, by their confidence limits at this level.
CAUTIOUS_LEVEL = 0.9
# An infinite loss counts as this many times the outcome's spread. More would cost the other rows' sums their digits.
WORST_LOSS = 1e5
# Each half needs this many independent units.
FEWEST_UNITS = 10


def _arms(problem: Problem) -> tuple[str, float, float] | None:
    """The treatment and two levels, if but for a constant the query is a mean at the first less that at the second."""
    mean = problem.encoded
    if not isinstance(mean, Mean) or mean.given is not None:
        return None
    terms = sorted(
        (each for each in summands(mean.expression) if isinstance(each[1], Expression)), key=lambda at: -at[0]
    )
    if len(terms) != 2 or terms[0][0] + terms[1][0] or len({repr(as_observed(part)) for _, part in terms}) > 1:
        return None
    worlds = [{repr(at.settings): at.settings for at in variables(part)} for _, part in terms]
    match [list(each.values()) for each in worlds]:
        case [[[(str(name), Real() as first)]], [[(other, Real() as second)]]] if name == other and first != second:
            return name, float(first), float(second)
    return None


@dataclass(frozen=True)
class Choice:
    """Between two levels of a treatment. The query times `sign` is what is gained by leaving the baseline."""

    column: Column
    baseline: float
    other: float
    sign: int

    @classmethod
    def of(cls, problem: Problem, baseline: Any, maximize: bool) -> Choice:
        if (arms := _arms(problem)) is None:
            raise ValueError(
                f"A policy chooses between two levels of one treatment, and {problem.query} is not the average effect "
                "of one against another. Bound a query such as ace(treatment, outcome)."
            )
        column, levels = problem.data.columns[arms[0]], arms[1:]
        labels = [column.levels[int(level)] if column.labelled else level for level in levels]
        if baseline is not None and baseline not in labels:
            raise ValueError(
                f"baseline={baseline!r} is not a level that the query compares. Give one of {labels[::-1]}."
            )
        if maximize not in (True, False):
            raise ValueError(f"maximize={maximize!r} is not True or False. Give False if a lower outcome is better.")
        place = 1 if baseline is None else labels.index(baseline)
        return cls(column, levels[place], levels[1 - place], (1 if place else -1) * (1 if maximize else -1))


@dataclass(frozen=True, eq=False)
class Rules:
    """The units in any of `leaves` leave the baseline."""

    features: Sequence[Feature]
    leaves: Sequence[Leaf]

    @classmethod
    def of(cls, features: Sequence[Feature], leaves: Sequence[Leaf]) -> Rules:
        """Without the conditions that every unit meets."""
        whole = [(0, len(each.thresholds)) for each in features]
        return cls(features, [{at: ranks for at, ranks in leaf.items() if ranks != whole[at]} for leaf in leaves])

    @property
    def columns(self) -> list[Column]:
        return [each.column for place, each in enumerate(self.features) if any(place in leaf for leaf in self.leaves)]

    def event(self, labels: bool = False) -> Any:
        """A number, if it holds for all units or for none."""
        if not self.leaves or not all(self.leaves):
            return float(bool(self.leaves))
        parts = (
            [event for place, ranks in leaf.items() for event in self.features[place].events(*ranks, labels)]
            for leaf in self.leaves
        )
        return functools.reduce(operator.or_, (functools.reduce(operator.and_, each) for each in parts))

    def holds(self, values: Values, rows: int) -> Floats:
        return np.broadcast_to(evaluate(self.event(), lambda each: values[each.name]), rows) > 0

    def describe(self) -> list[str]:
        return [
            " and ".join(self.features[place].describe(*ranks) for place, ranks in leaf.items()) for leaf in self.leaves
        ]


def learn(result: Answer, names: Sequence[str], bins: Bins, choice: Choice, depth: int) -> tuple[Rules, Answer]:
    """The rules, and the bounds on their gain."""
    problem = result._problem
    if not isinstance(depth, Integral) or not 0 <= depth <= MOST_DEPTH:
        raise ValueError(f"depth={depth!r} is not a whole number from 0 to {MOST_DEPTH}. Give one.")
    if len(problem.samples) > 1:
        raise ValueError("A policy is learnt from one table, and these data are several studies. Pass one of them.")
    if problem.data.size < 2 * FEWEST_UNITS:
        raise ValueError(
            f"A policy needs {2 * FEWEST_UNITS} independent rows or clusters, and these data have an effective sample "
            f"size of {problem.data.size:.0f}. Collect more."
        )
    choosing, judging = map(problem.with_data, problem.data.split(stream(problem.seed, "policy")))
    rules = _choose(result._report(choosing, result._solve(choosing)), names, bins, choice.sign, int(depth))
    return rules, _gain(result, judging, rules, choice.sign)


def _choose(result: Answer, names: Sequence[str], bins: Bins, sign: int, depth: int) -> Rules:
    problem, found, side = result._problem, scores_or_groups(result, names, bins), int(sign < 0)
    data = found.data if isinstance(found, ConditionalScores) else problem.data
    recorded = data.recorded(names)
    data, cuts = data.where(recorded), {}
    if isinstance(found, ConditionalScores):
        gains, caution = sign * found.values[side, recorded], CAUTION
    else:
        gains, caution = sign * CellBounds(result, found)(data.values, CAUTIOUS_LEVEL)[side], 0.0
        cuts = {each.column.name: each.cuts for each in found}
    worst = -WORST_LOSS * problem.spread
    gains = np.nan_to_num(gains, nan=worst, neginf=worst)
    features = [Feature.of(data, data.columns[name], gains, cuts.get(name)) for name in data.ordered(names)]
    return Rules.of(features, TreeSearch(data, features, gains, caution).leaves(depth))


def _gain(result: Answer, problem: Problem, rules: Rules, sign: int) -> Answer:
    data, event, effect = problem.data, rules.event(), sign * problem.expression
    shown = next(problem.query.means()).expression * rules.event(labels=True)
    problem = replace(problem, query=Mean(sign * shown))
    asked = problem.asking(effect * event)
    complete = problem.one_sample and data.incomplete.isdisjoint(each.name for each in rules.columns)
    share = float(data.weight @ (inside := rules.holds(data.values, len(data))))
    if not (complete and isinstance(event, Expression) and share):
        return result._report(asked, result._solve(asked))
    # The effect among the units that are moved has closed forms that its product with the rule has not.
    restated = Mean(share * effect, event)
    found = result._solve(replace(problem, encoded=restated))
    sampling = Added(found.sampling, functools.partial(_error_of_share, data, inside / share, found.answer))
    witnessed = restated if found.restated is None else found.restated
    return result._report(asked, replace(found, sampling=sampling, restated=witnessed, conditional=None))


def _error_of_share(data: Data, relative: Floats, answer: Interval) -> list[InfluenceFunction]:
    return [InfluenceFunction.of_mean(data, relative * np.nan_to_num(end, posinf=0, neginf=0)) for end in answer]
