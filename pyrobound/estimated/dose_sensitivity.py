"""The marginal sensitivity model for a continuous dose.

If the density of X given its parents C and the potential outcomes is within a factor gamma of that given C, then by
Bayes' rule so is the density of Y(a) given C, against that of Y given X = a and C. So, for any cut k(X, C),

    E Y(a)  <=  E E[Y+ | X = a, C],        Y+ = k + gamma max(Y - k, 0) + min(Y - k, 0) / gamma,

with equality where k is Y's quantile at gamma / (1 + gamma). That is the dose response of Y+ with no hidden cause,
which g-computation estimates. A monotone function of Y, such as an event, takes that function of the same cut.
Where that cut has few values, k(a, C) serves for every X, so that Y+ is as smooth in the dose as Y is.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pyrobound.assumptions import Range
from pyrobound.compiler.calibration import Calibrated
from pyrobound.data import Floats, quantiles
from pyrobound.estimated.g_computation import GComputation
from pyrobound.estimated.sensitivity import Tilting, build_witness, is_direct
from pyrobound.fitting import held_out
from pyrobound.fitting.distributions import Learned
from pyrobound.fitting.kernels import Kernel
from pyrobound.fitting.overlap import LEAST_RATIO
from pyrobound.fitting.regressions import MeanAndResidual
from pyrobound.graphs.mixed import Graph, unused_name
from pyrobound.inference.errors import InfluenceFunction
from pyrobound.inference.joining import Added, Sides
from pyrobound.manski.outer import conclude
from pyrobound.problem import Problem
from pyrobound.query import Expression, Mean, Var, evaluate, summands, variables
from pyrobound.query.expressions import as_observed
from pyrobound.solution import ENDS, SIGNS, End, Interval, Solution, Unsuitable, Work

# Trees fit an event's curve by steps, and a step's height rests on a share of the rows that falls at this rate.
STEP_RATE = 1 / 3
FORM = (
    "with a continuous treatment the query must be a sum of means at fixed treatment levels, each of a monotone "
    "function of one outcome, and may condition only on the treatment's parents"
)


@dataclass(frozen=True, eq=False)
class DoseTerm:
    """A weight times the mean of a function of the outcome under one dose."""

    weight: float
    function: Expression
    outcome: Var
    rises: float  # the sign of the function's slope

    @property
    def dose(self) -> float:
        return float(self.outcome.settings[0][1])


def _terms(problem: Problem) -> tuple[list[DoseTerm], Any]:
    """The terms under a dose, and the sum of those that the rows show."""
    terms, rest = dict[str, DoseTerm](), 0.0
    for weight, part in summands(problem.expression):
        if not any(each.settings for each in variables(part)):
            rest = rest + weight * part
            continue
        outcome, *others = {repr(each): each for each in variables(part)}.values()
        if others or isinstance(outcome.settings[0][1], Expression):
            raise Unsuitable(FORM)
        steps = np.diff(_of(part, np.unique(problem.data.values[outcome.name])))
        term = terms.setdefault(repr(outcome), DoseTerm(0.0, part, outcome, -1.0 if (steps < 0).any() else 1.0))
        if repr(term.function) != repr(part) or (term.rises * steps < 0).any():
            raise Unsuitable(FORM)
        terms[repr(outcome)] = replace(term, weight=term.weight + weight)
    if len({each.outcome.name for each in terms.values()}) != 1:
        raise Unsuitable(FORM)
    return list(terms.values()), rest


def _of(function: Expression, values: Floats) -> Floats:
    found: Floats = evaluate(function, lambda _: values)
    return found


@dataclass(frozen=True, eq=False)
class DoseBounds(Tilting):
    """`problem` asks only for a mean of the outcome. The query is `terms` plus the mean of `rest`."""

    terms: Sequence[DoseTerm]
    rest: Any

    def signs(self, end: End) -> dict[float, float]:
        return {each.dose: 1 if SIGNS[end] * each.weight * each.rises > 0 else -1 for each in self.terms}

    def _jumps(self, term: DoseTerm) -> bool:
        """Whether a cut that followed each row's dose would jump. Learners would fit the noise at such an edge."""
        data, name = self.problem.data, self.problem.outcome
        return data.discrete([name]) or len(np.unique(_of(term.function, data.values[name]))) <= 2

    def _tilted(self, term: DoseTerm, sign: float) -> Floats:
        """By row: Y+ of the term's function, or with a negative sign its mirror image."""
        assert isinstance(self.kernel.distribution, Learned)
        problem = self.problem
        held = {problem.treatment: term.dose} if self._jumps(term) else {}
        cut = _of(term.function, self.kernel.distribution.own_quantiles(held, self.rank(sign * term.rises)))
        seen = _of(term.function, problem.data.values[problem.outcome])
        return seen + self.added(sign, seen, cut)

    def end(self, end: End) -> Solution:
        """G-computation, on a graph in which only the dose and its parents cause the tilted outcomes."""
        problem, inputs, overlap = self.problem, list(self.kernel.reads), self.kernel.overlap
        assert overlap is not None
        data, expression, ranges, names = problem.data, self.rest, dict[str, Range](), []
        for term in self.terms:
            sign = 1.0 if SIGNS[end] * term.weight > 0 else -1.0
            place = f" at {term.dose!r}" * self._jumps(term)
            name = unused_name(f"{as_observed(term.function)} tilted {sign:+g}{place}", problem.data.columns)
            if name not in ranges:
                data = data.with_column(name, self._tilted(term, sign), "continuous")
                low, high = problem.span(term.function)
                ranges[name] = Range(name, low, max(high, np.nextafter(low, np.inf)))
            expression = expression + term.weight * Var(name, term.outcome.settings)
            names.append(name)
        kernels = {}
        for name in ranges:
            # Overlap is a matter of the inputs alone, so every tilted outcome shares the outcome's.
            fitted = MeanAndResidual(data, name, inputs, problem.fitting, [problem.treatment], mean_matters=True)
            fitted.target(overlap.distributions, 1 / np.maximum(overlap.own_ratio, LEAST_RATIO))
            kernels[name] = Kernel(name, self.kernel.reads, fitted, np.zeros(0), overlap)
        seen, cause = (
            data.ordered([*inputs, *(at.name for at in variables(self.rest))]),
            unused_name("cause", data.columns),
        )
        edges = [*((parent, name) for parent in inputs for name in ranges), *((cause, name) for name in seen)]
        graph = Graph([*seen, *ranges, cause], edges, hidden=[cause]).project()
        restated = replace(problem.on(data, graph), encoded=Mean(expression), assumptions=tuple(ranges.values()))
        found, pairs = GComputation(restated).solution(kernels), zip(self.terms, names, strict=True)
        local = sum(self._local_variance(term, kernels[name]) for term, name in pairs if self._jumps(term))
        errors = [InfluenceFunction(variance=local)] * 2
        return replace(found, sampling=Added(found.sampling, functools.partial(list, errors)))

    def _local_variance(self, term: DoseTerm, kernel: Kernel) -> float:
        """That of the mean residual nearest the dose. G-computation's error is a smooth curve's, and leaves it out."""
        assert isinstance(kernel.distribution, Learned)
        assert kernel.overlap is not None
        data = self.problem.data
        apart = np.abs(data.values[self.problem.treatment] - term.dose)
        near = apart <= quantiles(apart, data.weight, np.array(data.size**-STEP_RATE))
        weight = data.weight * near / np.maximum(kernel.overlap.own_ratio, LEAST_RATIO)
        scores = term.weight * weight / weight.sum() * kernel.distribution.residuals()
        return InfluenceFunction.of(data, scores).spread ** 2


def _scores(gamma: float, lower: Solution, upper: Solution, value: float | None) -> Floats:
    """See `Solution.scores`. A tilted outcome can move gamma times as far as the outcome."""
    assert lower.scores
    assert upper.scores
    found, ends = (
        np.array([lower.scores(value)[0], upper.scores(value)[1]]),
        [[lower.answer.lower], [upper.answer.upper]],
    )
    return found if value is None or np.isinf(ends).any() else ends + gamma * (found - ends)


def solve(problem: Problem) -> Work:
    data, gammas = problem.data, problem.restrictions.gammas
    if len(problem.treatments) != 1 or data.discrete(problem.treatments) or not problem.treatments <= gammas.keys():
        raise Unsuitable("")
    if not problem.plain or data.incomplete & problem.relevant:
        raise Unsuitable("some rows are incomplete, mismeasured or unrecorded")
    (treatment,), (terms, rest) = problem.treatments, _terms(problem)
    plain = problem.asking(terms[0].outcome)
    if plain.contrast is None:
        raise Unsuitable("the treatment does not affect the outcome")
    yield f"fitting {plain.outcome}"
    inputs = [treatment, *problem.graph.parents(treatment)]
    fitted, found = DoseBounds(plain, gammas[treatment], inputs, terms, rest), []
    for end in ENDS:
        yield f"fitting the {end} end"
        found.append(fitted.end(end))
    lower, upper = found
    inner, gaps = Interval(lower.inner.lower, upper.inner.upper).hull(), lower.ranges_used or upper.ranges_used
    density = f"{treatment} is continuous, so gamma limits the ratio of its densities, and not its odds."
    solution = conclude(
        problem,
        Interval(lower.answer.lower, upper.answer.upper).hull(),
        inner,
        fitted=True,
        point=fitted.gamma == 1 and not gaps,
        attained=False,
        witness=Calibrated(functools.partial(build_witness, fitted), problem.encoded, inner, problem.seed),
        identified=fitted.gamma == 1,
        sampling=Sides(lower.sampling, upper.sampling),
        relied_on=[fitted.kernel.smoothness(data)],
        notes=tuple(dict.fromkeys([density, *lower.notes, *upper.notes])),
        ranges_used=(plain.outcome,) * bool(gaps),
        exhaustive=is_direct(plain),
        fits=(functools.partial(held_out.of_kernel, fitted.kernel),),
        scores=functools.partial(_scores, fitted.gamma, lower, upper),
    )
    return replace(solution, lacking=max(lower.lacking, upper.lacking))
