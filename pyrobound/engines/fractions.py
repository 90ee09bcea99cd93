"""A ratio of two means, bounded jointly by bounding single means.

The ratio is at most t in every model exactly when the numerator less t times the denominator is at most zero in every
model. The greatest value of that is convex in t, so secants reach its root from below, and each gives a valid bound.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Generator
from dataclasses import dataclass, replace
from operator import attrgetter

import numpy as np

from pyrobound.data import Floats
from pyrobound.engines.arithmetic import Attained, assemble, combine, is_point, replayed
from pyrobound.engines.intersection import intersect
from pyrobound.estimated.rare import possible
from pyrobound.inference.joining import Within, tightest_end
from pyrobound.inference.noise import Draws, Noise
from pyrobound.problem import Problem
from pyrobound.query import Expression, Mean
from pyrobound.query.expressions import variables
from pyrobound.relaxations import kinds
from pyrobound.solution import ENDS, EVERYTHING, SIGNS, End, Interval, Solution, Work, finish

# A linear programme's secants end in a few steps. Where the solver leaves gaps, each is slow and gains little.
MOST_SECANTS, FEW_SECANTS = 12, 3
# Relative to the numerator's size, a value below the first is zero. Ends that are not sharp are sought to the second.
ZERO, ROUGHLY = 1e-9, 2e-3
# Two of the other end's trials start a secant if they are this far apart, relative to the ratio's size.
APART = 0.05
# Further trials lie about as far out as these shares of the draws reach.
REACHED = (0.955, 0.98, 0.9999)


Solver = Callable[[Problem, Expression], Work]


def never(problem: Problem) -> ValueError:
    return ValueError(
        f"A condition or a denominator of {problem.query} is zero in every model that fits the data and the "
        "assumptions, so the query has no value. Widen the condition."
    )


def payoffs(problem: Problem) -> Interval:
    """All that the query could be, whatever the data."""
    return problem.span(problem.encoded.expression) if isinstance(problem.encoded, Mean) else EVERYTHING


@dataclass(frozen=True, eq=False)
class Secants:
    """The trials for one end. Values are signed so that more is further out."""

    end: End
    bottoms: Solution
    size: float
    steps: list[tuple[float, Solution]]

    def heights(self, get: Callable[[Solution], Interval]) -> list[float]:
        return [SIGNS[self.end] * getattr(get(each), self.end) for _, each in self.steps]

    def bound(self, get: Callable[[Solution], Interval]) -> float:
        """What the trials prove, when each of them is read in this way."""
        (least, most), zero = get(self.bottoms), ZERO * self.size
        return min(
            guess
            + (
                height / most
                if height < -zero
                else 0
                if height <= zero
                else height / least
                if least > ZERO
                else math.inf
            )
            for (guess, _), height in zip(self.steps, self.heights(get), strict=True)
        )

    @property
    def sharp(self) -> bool:
        return all(each.status == "sharp" for _, each in self.steps)

    @property
    def slope(self) -> float:
        """About the denominator, in the model that gives the end."""
        (least, most), heights = self.bottoms.answer, self.heights(attrgetter("answer"))
        run = self.steps[-1][0] - self.steps[-2][0] if len(heights) > 1 else 0
        return float(np.clip((heights[-2] - heights[-1]) / run if run else 0, max(least, most / 8), most))

    def attained(self, problem: Problem, answer: Interval) -> Attained:
        # The step before the root is on the last straight piece. Its witness, unlike the root's, has a denominator.
        rooted = self.heights(attrgetter("answer"))[-1] <= ZERO * self.size and len(self.steps) > 2
        if rooted and self.sharp:
            return Attained(getattr(answer, self.end), self.steps[-2][1], self.end)
        (guess, last), least = self.steps[-1], self.bottoms.answer.lower
        if (
            last.status == "searched"
            and not problem.unreplayed
            and abs(height := self.heights(attrgetter("inner"))[-1]) < ROUGHLY * least * self.size / self.slope
        ):
            # This witness all but has the ratio that was tried, and a replay of fitted models is slow.
            return Attained(float(np.clip(SIGNS[self.end] * (guess + height / self.slope), *answer)), last, self.end)
        choices = [(each, self.end) for _, each in self.steps[: len(self.steps) - rooted][::-1]]
        return replayed(problem, answer, [*choices, (self.bottoms, "upper")])


def _seek(
    bound: Callable[[float], Work], tried: dict[float, Solution], bottoms: Solution, end: End, limit: float
) -> Generator[str, None, Secants]:
    """`bound(t)` bounds the numerator less t times the denominator, which is never negative.

    `tried` holds those bounds by t, from zero on. Each has both ends, so one end's trials start the other's secants.
    """
    sign, (least, most), tops = SIGNS[end], bottoms.answer, tried[0.0]
    size = max((abs(each) for each in tops.answer if math.isfinite(each)), default=0) or 1.0
    near = sign * getattr(tops.answer, ENDS[end == "lower"])
    inside = (t for t, each in tried.items() if t and ROUGHLY * size < sign * getattr(each.answer, end) < math.inf)
    starts = sorted(sign * t for t in inside)
    starts = starts[:1] + starts[-1:] if starts and starts[-1] - starts[0] > APART * size / most else starts[-1:]
    *earlier, guess = starts or [((near if math.isfinite(near) else 0) - size * ROUGHLY) / most]
    found = Secants(end, bottoms, size, [(each, tried[sign * each]) for each in earlier])
    for _ in range(MOST_SECANTS if tops.stopped == "converged" else FEW_SECANTS):
        if sign * guess not in tried:
            tried[sign * guess] = yield from bound(sign * guess)
        found.steps.append((guess, tried[sign * guess]))
        heights, left = found.heights(attrgetter("answer")), found.bound(attrgetter("answer")) - guess
        # Duals from other rows need not be convex in t, so a secant can pass the root. The next then comes back.
        passed = heights[-1] < -ROUGHLY * size and len(heights) > 1 and min(heights[:-1]) > 0
        if math.isinf(heights[-1]) or (heights[-1] <= ZERO * size and not passed):
            break
        if not (found.sharp or passed) and min(left, sign * limit - guess) <= ROUGHLY * size / most:
            break
        slope = (heights[-2] - heights[-1]) / (guess - found.steps[-2][0]) if len(heights) > 1 else 1.5 * most
        if slope <= ZERO * most:
            break
        guess += heights[-1] / max(slope, least)
    return found


def ratio(problem: Problem, solve: Solver, top: Expression, bottom: Expression, joint: bool) -> Work:
    """Without `joint`, the two means are only bounded apart."""
    problem = problem.in_trials()
    bound, bottoms = functools.partial(solve, problem), (yield from _denominator(problem, solve, bottom))
    unit = (
        1.0
        if isinstance(problem.encoded, Mean)
        else max(problem.data.columns[name].spread for name in problem.outcomes)
    )
    if max(map(abs, bottoms.answer)) <= ZERO * min(unit, 1):
        raise never(problem)
    if bottoms.answer.upper <= 0:
        return (yield from ratio(problem, solve, -top, -bottom, joint))
    tops = yield from bound(top)
    # Where the solver has left most of a mean's bounds unattained, it would do the same at every trial.
    loose = tops.stopped != "converged" and 2 * np.ptp(tops.inner) < np.ptp(tops.answer)
    signed = bottoms.answer.lower < -ZERO * bottoms.answer.upper or math.isinf(bottoms.answer.upper)
    joint = joint and not (loose or signed or is_point(bottoms.answer) or tops.refuted or bottoms.refuted)
    apart, limits = (
        combine(problem, "/", (Mean(top), tops), (Mean(bottom), bottoms), replay=not joint),
        payoffs(problem),
    )
    answer, outer = (
        intersect([each, limits]).hull(*[apart.inner] * (not joint)) for each in (apart.answer, apart.outer)
    )
    recheck, sampling = (
        functools.partial(proves_within, apart.proves, limits),
        Within(apart.sampling, possible(problem).hull(answer)),
    )
    apart = replace(apart, answer=answer, outer=outer, recheck=recheck, sampling=sampling)
    if not joint:
        return apart
    sought, trial, tried = [], functools.partial(_trial, bound, top, bottom), {0.0: tops}
    for end, limit in zip(ENDS, answer, strict=True):
        sought.append((yield from _seek(trial, tried, bottoms, end, limit)))
    read = functools.partial(_read, sought, apart)
    answer = read(attrgetter("answer"))
    parts, ends = [each.steps[-1][1] for each in sought], [each.attained(problem, answer) for each in sought]
    sampling = Within(Roots(sought, trial, answer, apart), possible(problem).hull(answer))
    found = assemble(parts, answer, read(attrgetter("outer")), ends, functools.partial(read, Solution.proves), sampling)
    zero = "The condition or the denominator may be zero. The bounds are over the models in which it is not."
    return replace(found, identified=apart.identified, notes=(*found.notes, *[zero] * (bottoms.answer.lower <= ZERO)))


def _denominator(problem: Problem, solve: Solver, bottom: Expression) -> Work:
    """Comparisons cannot narrow one that the rows show. The noise in their duals would only widen it."""
    if problem.limits and not any(each.settings for each in variables(bottom)):
        found = yield from solve(problem.assuming(lambda each: "excesses" not in kinds(each)), bottom)
        if is_point(found.answer):
            return found
    return (yield from solve(problem, bottom))


def _trial(bound: Callable[[Expression], Work], top: Expression, bottom: Expression, guess: float) -> Work:
    return bound(top - guess * bottom)


@dataclass(frozen=True, eq=False)
class Roots:
    """The sampling of a ratio: in each draw, the least value at which the trials' chords have come down to zero."""

    sought: list[Secants]
    trial: Callable[[float], Work]
    answer: Interval
    apart: Solution

    def __call__(self, noise: Noise) -> Draws:
        ends = zip(self.sought, self.answer, self.apart.answer, strict=True)
        return np.array([SIGNS[each.end] * self._root(each, at, apart, noise) for each, at, apart in ends])

    def _root(self, secants: Secants, found: float, apart: float, noise: Noise) -> Floats:
        sign, side, zero = SIGNS[secants.end], ENDS.index(secants.end), ZERO * secants.size
        (guess, solution), (least, most) = secants.steps[-1], noise(secants.bottoms.sampling)
        if math.isinf(found) or math.isinf(sum(solution.answer)):
            return sign * noise(self.apart.sampling)[side]
        trials = [(guess, sign * noise.end(solution.sampling, side))]
        # Chords lie above a convex curve, so they can only widen. Further trials keep them close where it matters.
        steps = np.quantile(np.abs(trials[0][1]), REACHED, method="higher") / secants.slope
        inward = [] if noise.cautious else [guess - steps[0]]
        for further in [*inward, *guess + steps] if 0 < steps[-1] < math.inf else ():
            trials.append((further, sign * noise.end(finish(self.trial(sign * further)).sampling, side)))
        trials.sort(key=lambda each: each[0])
        with np.errstate(divide="ignore", invalid="ignore"):
            (first, lowest), (last, beyond) = trials[0], trials[-1]
            root = np.where(least > ZERO, last + beyond / least, math.inf)
            for (near, above), (far, below) in reversed(list(itertools.pairwise(trials))):
                share = np.where(np.isfinite(above), above / (above - below), 1)
                root = np.where(below <= zero, near + (far - near) * share, root)
            root = np.where(lowest <= zero, first + np.minimum(lowest, 0) / np.maximum(most, ZERO), root)
        # Bounding the two means apart is valid too, and may have said more.
        return tightest_end([root, sign * noise(self.apart.sampling)[side]], noise) if found == apart else root


def _read(sought: list[Secants], apart: Solution, get: Callable[[Solution], Interval]) -> Interval:
    return intersect([Interval(*(SIGNS[each.end] * each.bound(get) + 0.0 for each in sought)), get(apart)]).hull()


def proves_within(proves: Callable[[], Interval], limits: Interval) -> Interval:
    return intersect([proves(), limits])
