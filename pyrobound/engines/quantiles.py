"""A quantile, bounded by inverting the bounds on its distribution function (Manski, 1994).

With F(t) = P(Y <= t | given) between L(t) and U(t) in every model,

    lower end = the least t with U(t) >= q,        upper end = the least t with L(t) >= q.

Each trial bounds F at one t, as a mean like any other, and so speaks for both ends. Its sampling error is inverted in
the same way (Woodruff, 1952), which needs no density.
"""

from __future__ import annotations

import copy
import functools
import itertools
import math
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter

import numpy as np
from scipy import special

from pyrobound.compiler.calibration import Calibrated
from pyrobound.data import Floats
from pyrobound.encoding import as_threshold
from pyrobound.engines.arithmetic import Attained, assemble, combine, is_point, replayed
from pyrobound.engines.events import as_outcome
from pyrobound.engines.fractions import proves_within
from pyrobound.engines.horizon import outlived
from pyrobound.engines.intersection import intersect
from pyrobound.estimated.sensitivity import is_direct
from pyrobound.inference.joining import Within
from pyrobound.inference.noise import Draws, Noise
from pyrobound.manski.outer import row_units
from pyrobound.problem import Problem, Trials
from pyrobound.query import Apply, Combined, Mean, Query, Var, evaluate, variables
from pyrobound.query.quantiles import REACHED, Quantile
from pyrobound.relaxations import using
from pyrobound.solution import ENDS, SIGNS, End, Interval, Solution, Work, finish

Reading = Callable[[Solution], Interval]
Solver = Callable[[Problem], Work]
Bracket = tuple[float, float]

# An end that is not sharp is sought until F is within this many of its rough standard errors of the level.
CLOSE_ERRORS = 0.25
# Halving a million values takes twenty trials, and secants may waste every other one.
MOST_TRIALS = 48
# The first few trials are all secants. After that every other one halves the bracket, in case F is far from straight.
FREE_SECANTS = 4
# In spreads of the values: how far below a value "just below" is, and the narrowest bracket between two values.
JUST, NARROWEST = 1e-9, 1e-6
# Where the range is infinite, trials go these many observed ranges beyond the data before an end is infinite too.
REACHES = np.array([1.0, 10.0, 1000.0])
# For sampling error, F is also found as far out as these shares of its draws reach, and as far in as the second does.
REACHED_BY, PILOT_DRAWS = (0.965, 0.995, 1.0), 2**13
# Those trials may miss by this share of the nearest one's reach.
ROUGHLY = 0.4
# The outermost is sought again if its own noise reaches further, up to this many times in all.
OUTERMOST_TRIES = 3
# Noise does not cross bounds on F that are this far apart, over the root of the units: ten rough standard errors.
APART = 5.0


class DistributionBounds:
    """The trials so far. F is zero just below the least value that the ranges allow, and one at the greatest."""

    def __init__(self, problem: Problem, solve: Solver) -> None:
        assert isinstance(problem.encoded, Quantile)
        self.problem, self.query, self.solve = problem, problem.encoded, solve
        self.trials: dict[float, Solution] = {}
        data, expression = problem.data, self.query.mean.expression
        self.limits = low, high = Interval(*(end + 0.0 for end in problem.span(expression)))
        # F can jump only at what some row allows, unless a fitted equation moves the rows.
        allowed = row_units(problem.asking(expression)).span(expression)
        seen = evaluate(expression, lambda each: data.values[each.name])
        values = np.array([np.broadcast_to(each, len(data)) for each in (*allowed, seen)])
        inside, weight = (low < values) & (values < high), np.broadcast_to(data.weight, values.shape)
        least, most = np.clip([values[inside].min(initial=high), values[inside].max(initial=low)], low, high)
        named = [data.columns[each.name] for each in variables(expression)]
        self.spread = float(np.std(values[inside]) if least < most else 0) or max(each.spread for each in named)
        least, most = np.sort(np.nan_to_num([least, most], posinf=0, neginf=0))
        reach = REACHES * max(most - least, *(each.high - each.low for each in named), self.spread)
        rest = np.clip([low, high, *least - reach, *most + reach], low, high)
        self.knots, place = np.unique(np.append(values[inside], rest) + 0.0, return_inverse=True)
        mass = np.bincount(place, np.append(weight[inside], np.full(len(rest), data.weight.min())))
        self.ranks = mass.cumsum() / mass.sum()
        self.just = float(max(JUST * self.spread, 8 * np.spacing(max(abs(least), abs(most)))))
        self.discrete = all(each.discrete for each in named)

    def asking(self, cut: float) -> Problem:
        """Arithmetic can round a value up, so the cut for anything but a plain variable is a hair higher."""
        expression, given = self.query.mean.expression, self.query.mean.given
        event = Apply("<=", expression, cut if isinstance(expression, Var) else cut + self.just / 2)
        return outlived(replace(self.problem, encoded=Mean(as_threshold(event, self.problem.data), given)))

    def heights(self, end: End, get: Reading = attrgetter("answer")) -> dict[float, float]:
        """The bound on F that gives this end, at each cut in rising order."""
        found = {cut: get(self.trials[cut])[end == "lower"] for cut in sorted(self.trials)}
        return {self.limits.lower - self.just: 0.0, **found, self.limits.upper: 1.0}

    def bracket(self, end: End, level: float, get: Reading = attrgetter("answer")) -> Bracket:
        """Neighbouring cuts between which F reaches the level. Noise can make several, and this is the outermost."""
        pairs = itertools.pairwise(self.heights(end, get).items())
        crossing = [(left, right) for (left, low), (right, high) in pairs if low < level - REACHED <= high]
        return crossing[0 if end == "lower" else -1]

    def closed(self, left: float, right: float) -> bool:
        return right - left <= 1.5 * self.just

    def _points(self, *cuts: float) -> bool:
        """Whether both bounds on F are the same, so that one root serves both ends."""
        found = [self.trials[cut] for cut in cuts if cut in self.trials]
        return all(each.status == "estimated" and is_point(each.answer) for each in found) and bool(found)

    def read(self, get: Reading) -> Interval:
        """What the trials show, when each of them is read in this way."""
        (left, right), (_, upper) = (self.bracket(end, self.query.level, get) for end in ENDS)
        return Interval(right if self.closed(left, right) else max(left, self.limits.lower), upper).hull()

    def answer(self) -> Interval:
        found, bracket = self.read(attrgetter("answer")), self.bracket("lower", self.query.level)
        return Interval(found.upper, found.upper) if self._points(*bracket) and bracket[1] == found.upper else found

    def seek(self, end: End, level: float, tolerance: float, exact: bool = False) -> Generator[str, None, list[float]]:
        """Cuts on either side of the level, or one at which F is within `tolerance` outside it.

        With `exact`, sharp bounds on F are followed to the very value at which they jump.
        """
        for turn in range(MOST_TRIALS):
            (left, right), heights = self.bracket(end, level), self.heights(end)
            tried = [self.trials[cut] for cut in (left, right) if cut in self.trials]
            room = 0.0 if exact and (self.discrete or all(each.status == "sharp" for each in tried)) else tolerance
            sign = 1.0 if exact and self._points(left, right) else SIGNS[end]
            outer = right if sign > 0 else left
            if outer in self.trials and abs(heights[outer] - level) < room:
                return [outer]
            halve = turn >= FREE_SECANTS and turn % 2 == 0
            cut = self._next(left, right, room, None if halve else self._secant(heights, level + sign * room / 2))
            if cut is None:
                break
            self.trials[cut] = yield from self.solve(self.asking(cut))
        return list(self.bracket(end, level))

    def _rank(self, cut: float) -> float:
        return float(self.ranks[place - 1]) if (place := np.searchsorted(self.knots, cut, "right")) else 0.0

    def _secant(self, heights: dict[float, float], level: float) -> tuple[float, float] | None:
        """The rank and the value at which a line through the two nearest heights has this level."""
        near, *others = sorted(heights, key=lambda cut: (abs(heights[cut] - level), cut not in self.trials))
        if (far := next((cut for cut in others if abs(heights[cut] - heights[near]) > REACHED), None)) is None:
            return None
        share = float((level - heights[near]) / (heights[far] - heights[near]))
        return self._rank(near) + share * (self._rank(far) - self._rank(near)), near + share * (far - near)

    def _next(self, left: float, right: float, room: float, secant: tuple[float, float] | None) -> float | None:
        """A knot within the bracket; or else the value just below its top; or else any value within it."""
        first, last = np.searchsorted(self.knots, left, "right"), np.searchsorted(self.knots, right)
        low, high = self._rank(left), self._rank(right)
        if self.closed(left, right) or (high - low < room / 2 and right - left < room * self.spread):
            return None
        if first < last:
            rank = secant[0] if secant and low < secant[0] < high else (low + high) / 2
            return float(self.knots[np.clip(np.searchsorted(self.ranks, rank), first, last - 1)])
        if math.isinf(right - left):
            return None
        if self.knots[last] == right:
            return right - self.just
        if right - left <= NARROWEST * self.spread:
            return None
        return secant[1] if secant and left < secant[1] < right else (left + right) / 2


def solve(problem: Problem, solver: Solver, of_events: Solver, replay: bool = True) -> Work:
    """Both bound one mean, with or without a condition. `of_events` may make an event an outcome with two values.

    Without `replay`, the values of a programme's witnesses are only guessed.
    """
    assert isinstance(problem.encoded, Quantile)
    trials = Trials(dichotomised=_dichotomised(problem), level=(level := problem.encoded.level))
    curve, mean = DistributionBounds(replace(problem, trials=trials), solver), None
    middle = float(curve.knots[len(curve.knots) // 2])
    if as_outcome(curve.asking(middle)) and _in_closed_form(problem):
        # Two values show no quantile, so the witnesses are those of the mean. The trials reuse its fits.
        curve.solve, mean = of_events, (yield from solver(replace(curve.problem, encoded=curve.query.mean)))
    tolerance = CLOSE_ERRORS * math.sqrt(level * (1 - level) / problem.data.size)
    for end in (*ENDS, "lower"):  # the trials for the upper end may have moved the lower one's bracket
        yield from curve.seek(end, level, tolerance, exact=True)
    if not curve.trials:
        curve.trials[middle - curve.just] = yield from solver(curve.asking(middle - curve.just))
    if replay and trials.unreplayed and trials.dichotomised and mean is None:
        # A programme on two bins shows no quantile either.
        mean = yield from solver(replace(problem, encoded=curve.query.mean).in_trials())
    answer, cuts = curve.answer(), dict.fromkeys(cut for end in ENDS for cut in curve.bracket(end, level))
    parts = [curve.trials[cut] for cut in cuts if cut in curve.trials] or list(curve.trials.values())
    outer, proves = curve.read(attrgetter("outer")), functools.partial(curve.read, Solution.proves)
    ends = [_attained(curve, answer, end, mean, replay) for end in ENDS]
    found = assemble(parts, answer, outer, ends, proves, Inverted(curve, answer))
    fitted = found.status in ("estimated", "searched")
    return replace(
        found,
        witness=Calibrated(found.witness, problem.encoded, found.inner, problem.seed) if fitted else found.witness,
        notes=mean.notes if mean else found.notes,
        refuted=next((each.refuted for each in curve.trials.values() if each.refuted), ""),
    )


def paired(problem: Problem, symbol: str, sides: Sequence[tuple[Query, Solution]], both: Solution | None) -> Solution:
    """Arithmetic on two quantiles. `both` answers the same with means, whose witnesses tend to push both quantiles."""
    if not (both and all(at.inner == at.answer for _, at in sides) and _extreme_at_every_cut(problem, both)):
        return _within_shapes(problem, combine(problem, symbol, *sides, both=both))
    found = combine(problem, symbol, *sides, replay=False)
    witness = Calibrated(both.witness, problem.encoded, found.answer, problem.seed)
    return replace(found, inner=found.answer, witness=witness)


def _extreme_at_every_cut(problem: Problem, both: Solution) -> bool:
    """Whether the query is an effect on a quantile, and `Sensitivity` has a fitted closed form that attains it."""
    match problem.encoded:
        case Combined("-", Quantile(Mean(Var() as first, None)), Quantile(Mean(Var() as second, None))):
            effect = problem.asking(first - second)
        case _:
            return False
    if not (effect.contrast and effect.contrast.weights == (1, -1) and using(problem, "gammas") is problem):
        return False
    direct = effect.treatment in problem.restrictions.gammas and problem.plain and is_direct(effect)
    whole = len(problem.data.columns[effect.treatment].levels) == 2 and not (both.lacking or problem.data.incomplete)
    return direct and whole and both.status == "searched" and not problem.data.discrete([effect.outcome])


def _within_shapes(problem: Problem, found: Solution) -> Solution:
    """Limits on every unit's effect hold for the effect on a quantile too. Bounding its two sides apart loses them."""
    match problem.encoded:
        case Combined("-", Quantile(Mean(Var() as first, given), level), Quantile(Mean(Var() as second, other), same)):
            if (first.name, repr(given), level) != (second.name, repr(other), same):
                return found
        case _:
            return found
    least, most = row_units(problem.asking(first - second)).change(first, second)
    limits = Interval(float(np.min(least)), float(np.max(most))).hull(found.inner)
    answer, outer = (intersect([each, limits]) for each in (found.answer, found.outer))
    recheck = functools.partial(proves_within, found.proves, limits)
    return replace(found, answer=answer, outer=outer, recheck=recheck, sampling=Within(found.sampling, limits))


def _attained(curve: DistributionBounds, answer: Interval, end: End, mean: Solution | None, replay: bool) -> Attained:
    """A model whose F has reached the level at a cut has its quantile there or below, and any other has it above."""
    other, value = ENDS[end == "lower"], getattr(answer, end)
    left, right = curve.bracket(end, curve.query.level)
    inside = min(
        curve.trials,
        key=lambda cut: abs(cut - (right if end == "lower" else left)) if math.isfinite(value) else -SIGNS[end] * cut,
    )
    trial = curve.trials[inside]
    source = (trial, other) if mean is None else (mean, end)
    exact = trial.status == "sharp" and curve.closed(left, right)
    fitted = trial.status in ("estimated", "searched") and trial.inner.holds(trial.answer, REACHED)
    fitted = not replay if curve.problem.unreplayed else fitted
    if math.isfinite(value) and (exact or fitted):
        return Attained(value, *source)
    # Noise can take the mean's witness past an end that the programme found on bins.
    return replayed(curve.problem, answer, [source, (trial, other)] if mean and curve.problem.unreplayed else [source])


def _dichotomised(problem: Problem) -> str | None:
    """A continuous outcome whose distribution nothing ties across cuts. Two bins then give a trial its sharp bounds."""
    (mean,) = problem.encoded.means()
    if not isinstance(mean.expression, Var) or using(problem, "slopes", "gammas") is not problem:
        return None
    name, read = mean.expression.name, {each.name for each in variables(mean.given, nested=True)}
    shaped = any(name in pair for pair in problem.restrictions.slopes)
    return None if shaped or name in read or problem.data.discrete([name]) else name


def _in_closed_form(problem: Problem) -> bool:
    """Whether `Sensitivity` bounds the mean in closed form. Each of those witnesses is extreme at every cut."""
    graph, (mean,), (treatment,) = problem.graph, problem.encoded.means(), problem.treatments
    whole = mean.given is None or len(problem.data.columns[treatment].levels) == 2
    contrast = problem.asking(mean.expression).contrast
    return whole and contrast is not None and graph.parents(treatment) <= graph.parents(contrast.outcome)


@dataclass(frozen=True, eq=False)
class Inverted:
    """The sampling of a quantile: in each draw, where the chords through some trials reach the level."""

    curve: DistributionBounds
    answer: Interval

    def __call__(self, noise: Noise) -> Draws:
        draws = np.array([self._root(end, noise) for end in ENDS])
        return draws if noise.cautious else np.sort(draws, axis=0)

    @functools.cached_property
    def _cuts(self) -> dict[End, list[float]]:
        """Trials that span the noise in F. They are chosen once, so that no result depends on what was asked before."""
        noise = Noise(PILOT_DRAWS, self.curve.problem.seed, cautious=True)
        return {end: self._spanning(end, noise) for end in ENDS}

    def _spanning(self, end: End, noise: Noise) -> list[float]:
        curve, level, sign = self._copy, self.curve.query.level, SIGNS[end]

        def reaches(cuts: Iterable[float]) -> Floats:
            """How far the draws of F at these cuts fall short of their estimates."""
            heights, tried = curve.heights(end), (cut for cut in cuts if cut in curve.trials)
            short = [np.zeros(noise.count), *(sign * (heights[cut] - self._draws(cut, end, noise)) for cut in tried)]
            return np.quantile(np.max(short, axis=0), REACHED_BY, method="higher").clip(1 / curve.problem.data.size, 1)

        def seek(step: float, room: float) -> list[float]:
            """Cuts at which F is from `step` to `step + room` beyond the level."""
            return finish(curve.seek(end, float(np.clip(level + sign * step, 2 * REACHED, 1)), room))

        cuts = list(self.curve.bracket(end, level))
        near, middle, far = reaches(cuts)
        room = ROUGHLY * near
        cuts += [*seek(near - room / 2, room), *seek(middle - room, 2 * room), *seek(-middle - room, 2 * room)]
        # A draw that no trial stops goes to the end of the range, and the trials further out may be noisier.
        for _ in range(OUTERMOST_TRIES):
            cuts += (last := seek(far, 2 * room))
            if (further := reaches(last)[-1]) <= far + room:
                break
            far = further
        return sorted({*cuts} & {*curve.trials})

    @functools.cached_property
    def _copy(self) -> DistributionBounds:
        """Further trials must leave those of the answer as they are."""
        curve = copy.copy(self.curve)
        curve.trials = dict(curve.trials)
        return curve

    def _draws(self, cut: float, end: End, noise: Noise) -> Floats:
        """Where data and assumptions conflict, the bounds on F cross. Sorting gives each end its margin still."""
        trial, side = self._copy.trials[cut], int(end == "lower")
        if np.ptp(trial.answer) * math.sqrt(self.curve.problem.data.size) > APART:
            return noise.end(trial.sampling, side).clip(0, 1)
        return np.sort(noise(trial.sampling), axis=0)[side].clip(0, 1)

    def _one_more_row(self, heights: Floats, noise: Noise) -> Floats:
        """Draws of the weight of a row beyond all the others, among as many rows as would give F this noise."""
        means, variances, size = heights.mean(1), heights.var(1), self.curve.problem.data.size
        noisy = variances > REACHED**2
        rows = np.median((means * (1 - means))[noisy] / variances[noisy]) if noisy.any() else size
        return 1 - special.ndtr(noise.normal()) ** (1 / np.clip(rows, 1, size))

    def _beyond(self, end: End) -> float:
        """The furthest that such a row can lie. A default range that the bounds did without does not limit it."""
        problem, used = self.curve.problem, {name for at in self.curve.trials.values() for name in at.ranges_used}
        free = {name for name in problem.outcomes if name not in used and not problem.data.discrete([name])}
        return getattr(replace(problem, rangeless=problem.rangeless | free).span(self.curve.query.mean.expression), end)

    def _root(self, end: End, noise: Noise) -> Floats:
        curve, level = self._copy, self.curve.query.level - REACHED
        (low, high), cuts = curve.limits, self._cuts[end]
        heights = np.array([np.zeros(noise.count), *(self._draws(at, end, noise) for at in cuts), np.ones(noise.count)])
        if noise.cautious and not curve.discrete:
            # This makes it the interval between order statistics. A discrete F has had its further row already.
            heights += self._one_more_row(heights, noise) * ((end == "lower") - heights)
        steps = list(itertools.pairwise(zip([low - curve.just, *cuts, high], heights, strict=True)))
        root = np.zeros(noise.count)
        for (left, under), (right, over) in steps[:: int(SIGNS[end])]:
            crossing = (under < level) & (level <= over)
            if curve.closed(left, right):
                root[crossing] = right
            elif left in cuts and right in cuts:
                root[crossing] = left + (right - left) * (level - under[crossing]) / (over - under)[crossing]
            else:
                root[crossing] = right if end == "upper" else max(left, low)
        return np.where(heights[0] >= level if end == "lower" else heights[-1] < level, self._beyond(end), root)
