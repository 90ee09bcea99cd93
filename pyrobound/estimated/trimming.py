"""Lee's (2009) bounds with covariates, on the effect among units whose outcome is seen at either level of a treatment.

Selection S is monotone: S(0) ≤ S(1). Those units are then all who are seen at level 0, and an unknown share
P(S(0) | C) / P(S(1) | C) of those who are seen at level 1. For any cut q(C), their effect is at most

    E[ S(1) max(Y(1) - q, 0) - S(0) (Y(0) - q) ] / E[ S(0) ].

That is sharp where q leaves that share above it, so an error in the cut only widens it (Ji, Lei and Spector, 2023).
Both means are adjusted for C by doubly robust scores.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from scipy import special

from pyrobound.compiler.calibration import Calibrated, Movable
from pyrobound.compiler.fitted import flatten, row_model
from pyrobound.compiler.model import CausalModel, Part, Tensors
from pyrobound.data import Floats, Ints
from pyrobound.fitting import held_out
from pyrobound.fitting.critic import FALSE_ALARMS
from pyrobound.fitting.distributions import Learned
from pyrobound.fitting.kernels import Kernel, fit_kernel
from pyrobound.fitting.regressions import Levels
from pyrobound.fitting.scores import Adjusted, Propensity
from pyrobound.graphs.mixed import unused_name
from pyrobound.inference.errors import InfluenceFunction
from pyrobound.inference.noise import Around
from pyrobound.manski.outer import conclude, within_span
from pyrobound.nuisance.means import fills_table
from pyrobound.problem import Problem
from pyrobound.query import Apply, Expression, Mean, Var
from pyrobound.query.expressions import conjuncts
from pyrobound.relaxations import kinds
from pyrobound.solution import ENDS, SIGNS, End, Unsuitable, Work

# The cut keeps this share of the outcomes on either side. A further one would magnify the noise in selection.
OUTERMOST = 0.02
# The delta method needs a denominator that is this many standard errors from zero.
FEWEST_ERRORS = 8


@dataclass(frozen=True, eq=False)
class Trimming:
    """`problem` asks for the effect without its condition. `levels` are those at which fewer and more are seen."""

    problem: Problem
    selection: str
    levels: tuple[float, float]
    propensity: Propensity

    @classmethod
    def of(cls, asked: Problem) -> Trimming:
        """Raises `Unsuitable` unless the query is Lee's, and nothing else in the problem could narrow his bounds."""
        mean, data, graph = asked.encoded, asked.data, asked.graph
        assert isinstance(mean, Mean)
        problem, events = asked.asking(mean.expression), list(_seen(mean.given))
        contrast = problem.contrast
        if not (contrast and problem.plain and sum(contrast.weights) == 0 and len({at.name for at in events}) == 1):
            raise Unsuitable("")
        treatment, outcome, selection = contrast.treatment, contrast.outcome, events[0].name
        slopes, covariates = problem.restrictions.slopes, asked.relevant - {treatment, outcome, selection}
        least, most = slopes.get((selection, treatment), (-1, 1))
        suits = (
            {at.settings for at in events} == {((treatment, dose),) for dose in contrast.doses}
            and len(slopes) == 1
            and (least, most) in ((0, np.inf), (-np.inf, 0))
            and all(kinds(each) <= {"ranges", "slopes"} for each in problem.assumptions)
            and data.columns[selection].points.tolist() == [0, 1]
            and len(data.columns[treatment].points) == 2
            and np.array_equal(np.isnan(data.values[outcome]), data.values[selection] == 0)
            and graph.component(outcome) & asked.relevant == {outcome, selection}
            and graph.parents(selection) <= graph.parents(outcome)
            and not covariates & graph.descendants(treatment)
            and selection not in graph.descendants(outcome)
        )
        given = data.ordered(covariates & graph.parents(outcome))
        if not suits or fills_table(data, [treatment, *given]):
            raise Unsuitable("")
        fewer, more = sorted(contrast.doses, reverse=least < 0)
        randomised = graph.separated([treatment], given, ())
        return cls(problem, selection, (fewer, more), Propensity(data, treatment, given, problem.fitting, randomised))

    def _adjusted(self, values: Floats, weights: tuple[float, float]) -> Adjusted:
        return Adjusted(self.propensity, values, np.ones(len(values)), dict(zip(self.levels, weights, strict=True)))

    @functools.cached_property
    def always(self) -> Adjusted:
        """The share that is seen at either level."""
        return self._adjusted(self.problem.data.values[self.selection], (1, 0))

    @functools.cached_property
    def chances(self) -> Floats:
        """By level and row, that of being seen."""
        fewer, more = (self.always.fits[level][1].clip(OUTERMOST, 1) for level in self.levels)
        return np.array([np.minimum(fewer, more), more])

    @functools.cached_property
    def kernel(self) -> Kernel:
        problem, treatment = self.problem, self.problem.treatment
        seen = problem.data.where(problem.data.values[self.selection] == 1)
        inputs = [treatment, *self.propensity.covariates]
        return fit_kernel(seen, problem.outcome, inputs, problem.fitting, moved=[treatment])

    def regular(self) -> bool:
        """Whether there is overlap and a clear denominator, and selection does not move the wrong way."""
        always, (fewer, more) = self.always, (_error(self.always, level) for level in self.levels)
        if any(arm.unknown.any() for arm, _ in always.fits.values()):
            return False
        low, high = (
            always.data.weight @ arm.scores(always.outcome, always.outcome, at) for arm, at in always.fits.values()
        )
        falls = high - low < special.ndtri(FALSE_ALARMS) * (more + fewer * -1).spread
        return bool(low > FEWEST_ERRORS * fewer.spread and not falls)

    def end(self, side: int) -> tuple[float, InfluenceFunction]:
        """One end of the query, and its error."""
        problem, data, distribution = self.problem, self.problem.data, self.kernel.distribution
        assert isinstance(distribution, Learned)
        weight, sign, seen = self.weight, SIGNS[ENDS[side]] * np.sign(self.weight), data.values[self.selection] == 1
        kept = (self.chances[0] / self.chances[1])[seen].clip(OUTERMOST, 1 - OUTERMOST)
        rank = (1 - kept if sign > 0 else kept).reshape((-1, 1) if isinstance(distribution, Levels) else -1)
        gaps = np.zeros(len(data))
        gaps[seen] = data.values[problem.outcome][seen] - distribution.own_quantiles(
            {problem.treatment: self.levels[1]}, rank
        )
        trimmed = (data.values[problem.treatment] == self.levels[1]) & (sign * gaps < 0)
        top, share = self._adjusted(gaps * ~trimmed, (-1, 1)), float(data.weight @ self.always.scores)
        ratio = float(data.weight @ top.scores) / share
        error = _error(top, self.levels[1]) + _error(top, self.levels[0]) * -1 + top.allowances[int(sign > 0)]
        error += (_error(self.always, self.levels[0]) + self.always.allowances[int(sign * ratio < 0)]) * -ratio
        return weight * ratio + problem.effect.constant, error * (weight / share)

    @property
    def weight(self) -> float:
        """That which the query gives to the level at which more are seen."""
        return self.problem.effect.weights[self.problem.doses.index(self.levels[1])]

    def witness(self, end: End) -> CausalModel:
        problem, site = self.problem, unused_name("selection", self.problem.data.columns)
        responses = {self.selection: Seen(self, site), problem.outcome: Trimmed(self, site, end)}
        return row_model(problem, problem.data, responses, sites=[site])

    def ranks(self, row: Ints, values: Tensors, site: str) -> tuple[Floats, Floats]:
        """Each unit's level, and its rank among those who are seen there. One who is not has a rank above one."""
        (level,) = flatten(values, (self.problem.treatment,), torch.Size(row.shape)).values()
        noise = values[site].expand(*row.shape, 1).reshape(-1).numpy()
        return level, noise / self.chances[1 * (level == self.levels[1]), row.ravel()]


class Seen(Part):
    """Selection, by one uniform number at both levels, which makes it monotone."""

    def __init__(self, trimming: Trimming, site: str) -> None:
        super().__init__()
        self.trimming, self.reads = trimming, (trimming.problem.treatment, site)

    def forward(self, row: Ints, values: Tensors) -> torch.Tensor:
        return torch.as_tensor(1.0 * (self.trimming.ranks(row, values, self.reads[1])[1] < 1)).reshape(row.shape)


class Trimmed(Movable):
    """The outcome, which is most extreme in the units that are surest to be seen."""

    def __init__(self, trimming: Trimming, site: str, end: End, shift: float = 0.0) -> None:
        super().__init__()
        self.trimming, self.reads, self.end, self.shift = trimming, (trimming.problem.treatment, site), end, shift

    def moved(self, size: float) -> Part:
        return Trimmed(self.trimming, self.reads[1], self.end, self.shift + size)

    def forward(self, row: Ints, values: Tensors) -> torch.Tensor:
        trimming, data = self.trimming, self.trimming.problem.data
        level, rank = trimming.ranks(row, values, self.reads[1])
        score = special.ndtri((rank % 1).clip(1e-12)) + self.shift * (level == trimming.levels[1])
        rank = special.ndtr(-SIGNS[self.end] * np.sign(trimming.weight) * score).clip(0, 1 - 1e-12)
        given = {name: data.values[name][row.ravel()] for name in trimming.kernel.reads} | {self.reads[0]: level}
        return torch.as_tensor(trimming.kernel.distribution.draw(given, rank)).reshape(row.shape)


def _seen(given: Expression | None) -> Iterator[Var]:
    """The variables that a condition such as `s(0) & (s(1) == 1)` requires to be one."""
    for event in () if given is None else conjuncts(given):
        one = isinstance(event, Apply) and event.symbol == "==" and isinstance(event.right, float) and event.right == 1
        part = event.left if one else event  # type: ignore[attr-defined]
        if not isinstance(part, Var) or any(isinstance(level, Expression) for _, level in part.settings):
            raise Unsuitable("")
        yield part


def _error(adjusted: Adjusted, level: float) -> InfluenceFunction:
    return adjusted.error(level, adjusted.outcome, adjusted.fits[level][1])


def solve(problem: Problem) -> Work:
    trimming = Trimming.of(problem)
    yield f"fitting {trimming.selection}"
    if not trimming.regular():
        raise Unsuitable("")
    yield f"fitting {trimming.problem.outcome}"
    ends, errors = zip(*map(trimming.end, range(2)), strict=True)
    answer = within_span(trimming.problem, ends)
    return conclude(
        problem,
        answer,
        answer,
        fitted=True,
        point=False,
        attained=True,
        witness=Calibrated(trimming.witness, problem.encoded, answer, problem.seed),
        identified=False,
        sampling=Around(ends, functools.partial(list, errors)),
        relied_on=[trimming.kernel.smoothness(problem.data)],
        fits=(
            functools.partial(held_out.of_adjusted, trimming.selection, trimming.always),
            functools.partial(held_out.of_distribution, trimming.kernel.distribution),
        ),
    )
