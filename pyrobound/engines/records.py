"""A few incomplete, mismeasured or unrecorded rows, as a widening of the bounds from the other rows.

An end is the mean of the rows' scores. Adding a share e of rows moves it by at most e times the greatest score
that such a row can have, because a bound is concave in the added mass (Horowitz and Manski, 1995). That holds whatever
the solver, so no assumption is lost to such a row.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from pyrobound.data import Data, Floats, distinct, quantiles
from pyrobound.data.nuisances import marked
from pyrobound.engines.arithmetic import is_point
from pyrobound.engines.intersection import weakest
from pyrobound.inference.errors import InfluenceFunction
from pyrobound.inference.joining import Added, Moved, Sides
from pyrobound.inference.noise import OUTWARD
from pyrobound.manski.outer import row_units, widest
from pyrobound.problem import Problem
from pyrobound.relaxations import RECORDS, hide, kinds
from pyrobound.solution import (
    ENDS,
    EVERYTHING,
    Conditional,
    ConditionalScores,
    End,
    Interval,
    Scores,
    Solution,
    Unsuitable,
    Work,
    conditional_ends,
    missing_note,
    witness_from,
)

Solver = Callable[[Problem], Work]

# The damaged rows' outcomes are tried at no more values than this.
MOST_TRIED = 33
# They are matched to complete rows on their treatment and its binary causes, up to this many in all.
MOST_MATCHED = 4
# With a larger share of damaged rows, their cost is beyond that of taking each row by itself.
MOST_DAMAGED = 0.5
# Up to this share over the root of the rows, damage is far inside sampling error, and cannot explain a refutation.
NEGLIGIBLE_DAMAGE = 0.1


def _doubtful(problem: Problem) -> frozenset[str]:
    return problem.data.incomplete.union(problem.restrictions.error_rates).intersection(problem.graph.observed)


def damaged(problem: Problem) -> bool:
    one_sample = len(problem.samples) == 1 and not problem.samples[0].randomized
    return one_sample and bool(_doubtful(problem) & problem.involved or problem.restrictions.selected)


def filled_outcomes(solve: Solver, problem: Problem) -> Work:
    """For a solver whose ends rise with each outcome that the query adds, so that a missing one is at an extreme."""
    if problem.contrast is None or problem.outcome not in problem.data.incomplete or not problem.plain:
        return (yield from solve(problem))
    data, name, limits = problem.data, problem.outcome, problem.finite_range(problem.outcome)
    if limits != problem.range(name) and name not in data.floors:
        raise Unsuitable(f"{name} has missing values, and its range is infinite")
    missing = np.isnan(data.values[name])
    weights = (data.values[problem.treatment][:, None] == problem.doses) @ np.array(problem.effect.weights)
    adds = weights > 0

    def filled(side: int) -> Data:
        extremes = data.least(name, *limits), limits.upper
        values = np.where(missing, np.where(adds, extremes[side], extremes[1 - side]), data.values[name])
        found = data.with_column(name, values, None if data.discrete([name]) else "continuous")
        return replace(found, columns=data.columns) if np.isin(limits, data.columns[name].points).all() else found

    ends = []
    for side in range(2):
        rows = data.once(("filled", name, limits, adds.tobytes(), side), functools.partial(filled, side))
        found = yield from solve(problem.on(rows, problem.graph))
        # A censored time with no upper limit had a stand-in, and the end that it pushes has no limit either.
        reach = np.where(adds, problem.range(name)[side], problem.range(name)[1 - side])
        ends.append(_unbounded(found) if np.isinf(reach[missing & (weights != 0)]).any() else found)
    lower, upper = ends
    both = joined_ends(problem, lower, upper)
    proven = both.status in ("sharp", "certified")
    return replace(
        both,
        outer=both.answer if proven else widest(problem).hull(both.answer),
        status=both.status if proven else "searched",
        recheck=None if proven else functools.partial(widest, problem),
        ranges_used=(name,),
        fits=(*marked(lower.fits, "lower end"), *marked(upper.fits, "upper end")),
        notes=tuple(dict.fromkeys([*both.notes, missing_note(data, name)])),
        scores=lower.scores and upper.scores and functools.partial(_sides, lower.scores, upper.scores),
        conditional=conditional_ends(lower.conditional, upper.conditional),
    )


def joined_ends(problem: Problem, lower: Solution, upper: Solution) -> Solution:
    """The lower end of one solution, and the upper end of another."""
    answer, inner, outer = (
        Interval(getattr(lower, part).lower, getattr(upper, part).upper).hull() for part in ("answer", "inner", "outer")
    )
    sides: list[tuple[Solution, End]] = [(lower, "lower"), (upper, "upper")]
    crossed = lower.inner.lower > upper.inner.upper
    sources = dict(zip(ENDS, sides[::-1] if crossed else sides, strict=True))
    return replace(
        upper,
        answer=answer.hull(inner),
        inner=inner,
        outer=outer.hull(answer, inner),
        status=weakest(lower, upper, point=is_point(answer)),
        witness=functools.partial(witness_from, sources),
        identified=False,
        conditional=None,
        sampling=Sides(lower.sampling, upper.sampling),
        recheck=functools.partial(_sides_prove, lower, upper),
        solver_trusted=lower.solver_trusted or upper.solver_trusted,
        refuted=lower.refuted or upper.refuted,
        rows={end: each.rows[side] for end, (each, side) in sources.items() if side in each.rows},
        claimed={end: each.claimed[side] for end, (each, side) in sources.items() if side in each.claimed},
        restated=upper.restated if repr(lower.restated) == repr(upper.restated) else problem.encoded,
        unused={**lower.unused, **upper.unused},
        **{
            name: tuple(dict.fromkeys([*getattr(lower, name), *getattr(upper, name)]))
            for name in ("notes", "relied_on", "ranges_used", "fits")
        },  # type: ignore[arg-type]
    )


def _sides_prove(lower: Solution, upper: Solution) -> Interval:
    return Interval(lower.proves().lower, upper.proves().upper).hull()


def _unbounded(found: Solution) -> Solution:
    status = "certified" if found.status == "sharp" else found.status
    sampling = Moved(found.sampling, found.answer, EVERYTHING)
    return replace(found, answer=EVERYTHING, status=status, sampling=sampling, scores=None, conditional=None)


def _sides(lower: Scores, upper: Scores, value: float | None) -> Floats:
    return np.array([lower(value)[0], upper(value)[1]])


def contaminated(solve: Solver, problem: Problem, outcomes: bool = False) -> Work:
    """With `outcomes`, a row that lacks only an outcome counts as damaged too. Otherwise the solver takes it."""
    damage = Damage.of(problem, outcomes)
    if damage.share > MOST_DAMAGED:
        raise Unsuitable(f"{damage.share:.0%} of the rows are incomplete, mismeasured or unrecorded")
    found = yield from solve(damage.complete)
    if not damage.share:
        return found
    if found.scores is None:
        raise Unsuitable("some rows are incomplete, mismeasured or unrecorded")
    ends = np.nan_to_num(OUTWARD[:, 0] * found.answer, posinf=0)
    rows, rest = damage.costs(found.scores, ends)
    answer = Interval(*(found.answer + OUTWARD[:, 0] * np.maximum(rows @ problem.data.weight + rest, 0)).tolist())
    errors = [InfluenceFunction.of_mean(problem.data, each) for each in OUTWARD * rows]
    within = Interval(*np.clip(answer, *problem.span(problem.expression).hull(found.answer)).tolist())
    note = (
        f"{damage.share:.2%} of the rows are incomplete, mismeasured or unrecorded. Each bound allows for the most "
        "that such rows could move it. The witnesses describe the complete rows as they were recorded."
    )
    explained = bool(found.refuted) and damage.share > NEGLIGIBLE_DAMAGE / math.sqrt(problem.data.size)
    note += " Those rows contradict the model, which the missing or wrong values may explain." * explained
    conditional = None
    # Wrong and unrecorded rows could all lie in any one subgroup.
    if found.conditional and not damage.rates and damage.recorded == 1:
        furthest = OUTWARD * (rows + ends[:, None])
        conditional = functools.partial(_with_lost_rows, found.conditional, problem.data, damage.lost, furthest)
    return replace(
        found,
        refuted="" if explained else found.refuted,
        answer=within,
        outer=widest(problem).hull(within),
        status="unconverged" if found.status == "unconverged" else "searched",
        identified=False,
        sampling=Moved(Added(found.sampling, functools.partial(list, errors)), found.answer, answer),
        recheck=functools.partial(widest, problem),
        ranges_used=tuple(dict.fromkeys([*found.ranges_used, *damage.responses])),
        notes=(*found.notes, note),
        rows=dict.fromkeys(ENDS, damage.complete.data),
        scores=None,
        conditional=conditional,
        mixtures=None,
    )


def _with_lost_rows(complete: Conditional, data: Data, lost: Floats, furthest: Floats) -> ConditionalScores:
    found, values, lacking = complete(), furthest.copy(), lost.copy()
    values[:, ~lost], lacking[~lost] = found.values, found.lacking
    return ConditionalScores(data, found.given, values, lacking)


@dataclass(frozen=True, eq=False)
class Damage:
    """Scores and costs are signed so that more is further out, with a line for each end."""

    problem: Problem
    complete: Problem  # on the other rows, as if their records were right
    responses: tuple[str, ...]
    lost: Floats  # the rows that are missing values
    rates: Mapping[str, float]  # of error
    recorded: float  # the least share of the population

    @classmethod
    def of(cls, problem: Problem, outcomes: bool) -> Damage:
        data, graph, restrictions = problem.data, problem.graph, problem.restrictions
        flags = {restrictions.selected.variable or ""} & set(graph.observed) if restrictions.selected else set()
        if flags & problem.encoded.named:
            raise Unsuitable("")
        relaxation = hide(problem, _doubtful(problem) - problem.involved | flags)
        relaxation = relaxation.assuming(lambda each: not kinds(each) & RECORDS)
        asked = (at for query in (problem.encoded, *restrictions.excesses) for at in query.variables() if at.settings)
        responses = data.ordered(each.name for each in asked)
        gaps = data.ordered(
            data.incomplete.intersection(relaxation.graph.observed).difference(() if outcomes else responses)
        )
        lost: Floats = np.isnan([np.zeros(len(data)), *(data.values[name] for name in gaps)]).sum(0) > 0
        if lost.all():
            raise Unsuitable("every row is missing a value")
        whole = data.once(("complete", *gaps), lambda: data.where(~lost)) if gaps else data
        rates = {name: rate for name, rate in restrictions.error_rates.items() if name in relaxation.graph.observed}
        recorded = restrictions.selected.shares[0] if restrictions.selected else 1.0
        return cls(problem, relaxation.on(whole, relaxation.graph), responses, lost, rates, recorded)

    @property
    def share(self) -> float:
        return 1 - self.recorded * (1 - float(self.problem.data.weight @ self.lost)) + sum(self.rates.values())

    def costs(self, scores: Scores, ends: Floats) -> tuple[Floats, Floats]:
        """What each row that is missing values adds to each end, and what errors and unrecorded units add."""
        problem, weight = self.problem, self.complete.data.weight
        anything, own = OUTWARD * scores(math.nan), OUTWARD * scores(None)
        # A row may be alone at its covariates, and is then worth all that it allows by itself.
        alone = [np.broadcast_to(end, len(self.lost))[self.lost] for end in row_units(problem).span(problem.expression)]
        rows, rest = np.zeros((2, len(self.lost))), np.zeros(2)
        rows[:, self.lost] = np.maximum(self._furthest(scores), _finite(OUTWARD * alone)) - ends[:, None]
        unknown = np.maximum(anything.max(1), _finite(OUTWARD[:, 0] * problem.span(problem.expression)))
        if self.recorded < 1:
            rest += (1 - self.recorded) * (unknown - ends)
        for name, rate in self.rates.items():
            # Taking a row away can cost as much as turning its outcome from one extreme to the other.
            replaced = np.broadcast_to((anything.sum(0).max() + unknown - own.min(1))[:, None], own.shape)
            rest += [_top(each, weight, rate) for each in (anything - own if name in self.responses else replaced)]
        return self.recorded * rows, np.where(np.isnan(rest), math.inf, rest)

    def _furthest(self, scores: Scores) -> Floats:
        """For each lost row, the furthest score of any complete row like it, if that had its outcome."""
        problem, data, lost, whole = self.problem, self.problem.data, self.lost, self.complete.data
        outcome = data.values[self.responses[0]][lost] if len(self.responses) == 1 else np.full(lost.sum(), math.nan)
        knots = np.unique(outcome[~np.isnan(outcome)])
        if len(knots) > MOST_TRIED:
            knots = quantiles(knots, np.ones(len(knots)), np.linspace(0, 1, MOST_TRIED))
        around = np.array([np.searchsorted(knots, outcome, "right") - 1, np.searchsorted(knots, outcome)])
        tried = OUTWARD * np.array([scores(each) for each in [*knots.tolist(), math.nan]])

        def among(alike: Floats) -> Floats:
            return tried[..., alike].max(2)[np.where(np.isnan(outcome), -1, around)].max(0).T

        found, parents = among(np.ones(len(whole), bool)), problem.graph.parents(*problem.treatments)
        names = [*problem.treatments, *(name for name in parents if len(data.columns[name].levels) == 2)]
        names = [name for name in data.ordered(names) if data.discrete([name])][:MOST_MATCHED]
        first, pattern = distinct([data.values[name][lost] for name in names], len(outcome))
        for place, row in enumerate(np.flatnonzero(lost)[first[: len(outcome)]]):
            differs = [np.abs(whole.values[name] - data.values[name][row]) > 0 for name in names]
            if (alike := ~np.any([np.zeros(len(whole), bool), *differs], axis=0)).any():
                found = np.where(pattern == place, among(alike), found)
        return found


def _finite(values: Floats) -> Floats:
    """Under a shared equation no range holds, and a missing value keeps to the observed one instead."""
    return np.where(np.isinf(values), -math.inf, values)


def _top(gains: Floats, weight: Floats, share: float) -> float:
    """The total of the greatest gains, in so many of the rows."""
    order = np.argsort(-gains, kind="stable")
    taken = np.diff(np.minimum(weight[order].cumsum(), share), prepend=0)
    return float(taken[taken > 0] @ gains[order][taken > 0])
