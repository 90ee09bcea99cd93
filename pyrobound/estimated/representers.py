"""The scale of the bias that an omitted variable can leave in an adjusted mean.

For a query m(g) that is linear in the regression g of an outcome Y on the treatment and the covariates, the Riesz
representer is the weight a with m(f) = E[a f] for all f. The scale is the root of

    E[(Y - g)²] E[a²],    where E[a²] is estimated by the mean of 2 m(a) - a²

(Chernozhukov, Cinelli, Newey, Sharma and Syrgkanis, 2022). One dose of a continuous treatment has no representer with a
finite variance, so there it is that of the fitted curve, which averages over the doses nearby.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy import linalg

from pyrobound.data import Data, Floats
from pyrobound.estimated.adjustment import Adjustment
from pyrobound.fitting.influence import representer_terms
from pyrobound.fitting.overlap import Overlap
from pyrobound.nuisance.means import fit_mean
from pyrobound.problem import Problem
from pyrobound.query import Expression, Var, evaluate, variables
from pyrobound.query.expressions import as_observed, factors, monomials, product
from pyrobound.query.spans import span
from pyrobound.solution import Unsuitable

NOT_A_MEAN = "the query is not made of means under one level of the treatment at a time"


@dataclass(frozen=True, eq=False)
class Representer:
    """For one function Y of the outcomes. The arrays are by row: a, m(a) and g."""

    problem: Problem
    function: Expression
    own: Floats
    asked: Floats
    mean: Floats

    @cached_property
    def _squared_residuals(self) -> Floats:
        return (_at_rows(self.problem.data, self.function) - self.mean) ** 2

    @cached_property
    def _squares(self) -> Floats:
        """An error in a lowers the mean of 2 m(a) - a², and would narrow the bounds. So that of m(a) is its floor."""
        squares = 2 * self.asked - self.own**2
        return squares + max(self.problem.data.weight @ (self.asked - squares), 0)

    @property
    def unexplained(self) -> float:
        return float(self.problem.data.weight @ self._squared_residuals)

    @property
    def size(self) -> float:
        """E[a²]."""
        return float(self.problem.data.weight @ self._squares)

    @property
    def scale(self) -> float:
        return math.sqrt(self.unexplained * max(self.size, 0))

    def scores(self, value: float | None) -> Floats:
        """Their mean is the scale. See `Solution.scores`."""
        problem, squared = self.problem, self._squared_residuals

        def limits(each: Var) -> tuple[Any, Any]:
            if each.name not in problem.moved:
                return (problem.data.values[each.name],) * 2
            known = value is not None and not math.isnan(value) and problem.outcomes == (each.name,)
            return (value, value) if known else problem.range(each.name)

        if value is not None:
            squared = np.maximum(*((end - self.mean) ** 2 for end in span(self.function, limits)))
        if not self.scale:
            return np.where(squared * self.size > 0, math.inf, 0.0)
        return self.scale / 2 * (squared / self.unexplained + self._squares / self.size)


@dataclass(frozen=True, eq=False)
class OutcomeTerm:
    """A weight by row, times a function of the outcomes at a level, which is None if they are as observed."""

    weight: Floats
    function: Expression
    level: Any
    group: Floats  # the factors of the weight that read only covariates


def _at_rows(data: Data, expression: Any) -> Floats:
    return np.broadcast_to(evaluate(expression, lambda each: data.values[each.name]), len(data)).astype(float)


def _terms(problem: Problem) -> Iterator[OutcomeTerm]:
    for weight, part in monomials(problem.expression):
        moved = [each for each in variables(part) if each.name in problem.moved]
        if not moved:
            continue
        inside = [each for each in factors(part) if any(at.name in problem.moved for at in variables(each))]
        outside = [each for each in factors(part) if not any(each is other for other in inside)]
        level = moved[0].settings[0][1] if moved[0].settings else None
        mixed = len({repr(each.settings) for each in moved}) > 1 or any(at.settings for at in variables(level))
        read = {at.name for at in variables(product(inside))}
        if mixed or read & problem.treatments or any(at.name in problem.moved for at in variables(level)):
            raise Unsuitable(NOT_A_MEAN)
        factor = _at_rows(problem.data, as_observed(product(outside)))
        fixed = [each for each in outside if problem.treatments.isdisjoint(at.name for at in variables(each))]
        group = _at_rows(problem.data, as_observed(product(fixed)))
        yield OutcomeTerm(weight * factor, as_observed(product(inside)), level, group)


def representers(problem: Problem, covariates: Sequence[str]) -> list[Representer]:
    """One for each function that the query averages. In the problem's graph, the covariates block every back door."""
    data, (treatment,), terms = problem.data, problem.treatments, list(_terms(problem))
    inputs, found = data.ordered([treatment, *covariates]), []
    fixed = data.discrete([treatment]) and not any(isinstance(each.level, Expression) for each in terms)
    adjustment = Adjustment(problem) if fixed else None
    for key, function in {repr(each.function): each.function for each in terms if each.level is not None}.items():
        own = [each for each in terms if repr(each.function) == key]
        weights = _by_propensity(adjustment, own) if adjustment else _by_series(problem, inputs, own)
        mean = fit_mean(data, _at_rows(data, function), inputs, problem.fitting, [treatment]).held_out()
        found.append(Representer(problem, function, *weights, mean))
    return found


def _by_propensity(adjustment: Adjustment, terms: Sequence[OutcomeTerm]) -> tuple[Floats, Floats]:
    arms = [
        (level, summand.weights[level], arm)
        for summand, adjusted in adjustment.parts
        if repr(summand.function) == repr(terms[0].function)
        for level, (arm, _) in adjusted.fits.items()
    ]
    own, asked = np.zeros((2, len(adjustment.problem.data)))
    for level, weight, arm in arms:
        own += weight * arm.had * arm.representer
        asked += weight * arm.factor * ~arm.unknown * sum(w * at.representer for a, w, at in arms if a == level)
    seen = sum(each.weight for each in terms if each.level is None)
    return own + seen, asked + seen * (2 * own + seen)


def _groups(problem: Problem, terms: Sequence[OutcomeTerm]) -> Floats:
    """A constant, and the functions of covariates by which the query, and so its representer, picks rows or doses."""
    data, (treatment,) = problem.data, problem.treatments
    column, found = data.columns[treatment], [each.group for each in terms]
    doses = column.points if column.discrete else [column.centre]
    for each, dose in itertools.product((each for each in terms if isinstance(each.level, Expression)), doses):
        rule = _at_rows(replace(data, values={**data.values, treatment: np.full(len(data), dose)}), each.level)
        parts = rule == np.unique(rule)[1:, None] if column.discrete else [rule - rule.min()]
        found += [each.group * part for part in parts]
    varying = ((each - each.min()) / np.ptp(each) for each in found if np.ptp(each))
    return np.unique([np.ones(len(data)), *varying], axis=0).T


def _by_series(problem: Problem, inputs: tuple[str, ...], terms: Sequence[OutcomeTerm]) -> tuple[Floats, Floats]:
    data, (treatment,) = problem.data, problem.treatments
    overlap = Overlap(data, inputs, (treatment,), True, problem.fitting)
    own = representer_terms(data, overlap, inputs, data.values, overlap.own_ratio, len(data))
    asked = np.zeros_like(own)
    for each in terms:
        given = None if each.level is None else {**data.values, treatment: _at_rows(data, each.level)}
        there = own if given is None else representer_terms(data, overlap, inputs, given, None, len(data))
        asked += each.weight[:, None] * there
    groups = _groups(problem, terms)
    own, asked = ((each[:, :, None] * groups[:, None, :]).reshape(len(data), -1) for each in (own, asked))
    weights = linalg.pinvh((own.T * data.weight) @ own, rtol=1e-9) @ (data.weight @ asked)
    return own @ weights, asked @ weights
