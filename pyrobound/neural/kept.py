"""`Keep`: the loop, with the user's mechanism in place of a response net. For each end, over its parameters θ:

    maximise    ± the query(θ)
    subject to  |excesses(θ)|^2  <=  its least value + SLACK

The excesses are those of `KeptCritic`, which holds whatever the other equations are. So networks for those only steer
the search, and the query's value at the θ that it finds comes from g-computation.

The search is local. An end where it has not converged is the outer one, and a fit that has not refutes nothing.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from scipy import special

from pyrobound.assumptions import Restrictions
from pyrobound.compiler.fitted import OwnNoise, uniform
from pyrobound.compiler.layout import plan_layout
from pyrobound.compiler.model import CausalModel, Mechanism, Part, Tensors
from pyrobound.compiler.neural import NeuralModel
from pyrobound.data import Floats, stream
from pyrobound.estimated.g_computation import GComputation, Kernels
from pyrobound.fitting.critic import FALSE_ALARMS
from pyrobound.fitting.kernels import Kernel
from pyrobound.graphs.mixed import unused_name
from pyrobound.inference.errors import InfluenceFunction
from pyrobound.inference.joining import Sides, Widest
from pyrobound.inference.noise import Around
from pyrobound.manski.outer import widest
from pyrobound.manski.search import widest_sampling
from pyrobound.neural.kept_critic import KeptCritic
from pyrobound.neural.kept_distribution import KeptResponse
from pyrobound.neural.kept_game import (
    FIRST_RADIUS,
    GamePoint,
    Linearisation,
    Searched,
    Steering,
    Surface,
    Walk,
    misfit,
    run,
)
from pyrobound.neural.start import START_UNITS, Start
from pyrobound.neural.units import PartialModel, closure, sample_rows
from pyrobound.problem import Problem
from pyrobound.solution import ENDS, SIGNS, End, Interval, Unsuitable, Work

# The ends may add this much to the best fit's sum of squared excesses.
SLACK = 2.0
# How much further they go with this much tells of their sampling error. It is about as far as a 99.9%
# confidence interval reaches, so that such an interval does not rest on the misfit being quadratic.
WIDE_SLACK = 24.0
# That distance is taken to be at least this many standard deviations, as the critic's roughness can hide as much.
LEAST_REACH = 0.02
# A local search misses the best fit a little, so refuting takes a level that is this many times stricter.
CAUTION = 32
# Up to this many pairs of starts are tried, while the best fit is rejected at the second number's level.
MOST_RESTARTS, DOUBTFUL = 5, 0.02
# Fits whose means are this close, as a share of their distance from the data, lie in one valley.
SAME_VALLEY = 0.05
# A poor fit is not trusted if another valley has no more than this many times its misfit: there may be many more.
RIVAL = 1.5
# An end is moved out by what its tangent still promises within this radius. If that is more than the second number
# of widths of the interval, the end has not converged.
LAST_RADIUS, MOST_LEFT = 0.5, 1.0
# The query is probed along this many of the axes that the fit holds least, up to this many unit steps away.
PROBED_AXES, FURTHEST_PROBE = 3, 3.0
# If it leaves its tangent there by this share of its range, an end can have several local optima. The search then also
# starts from the user's values, and from this share of the best fit's, at which little is saturated.
BENT, SHRUNK = 0.15, 0.1
# The critic is too rough to rank valleys whose misfits are this close, so each has the slack from its own floor.
TIED = 4.0


def _rejects(gaps: Floats, level: float = FALSE_ALARMS / CAUTION) -> bool:
    return bool(gaps.max(initial=0) > -special.ndtri(level / max(len(gaps), 1)))


@dataclass(frozen=True, eq=False)
class KeptFit:
    critic: KeptCritic
    theta: Floats
    others: Sequence[Floats] = ()  # where the other starts came to fit
    refuted: bool = False
    lost: bool = False  # whether it fits badly, and the search may be to blame


class Reached(NamedTuple):
    theta: Floats
    rested: bool  # whether the fit put a stop to this end
    left: float = 0.0  # how much further the query may go
    wide: Reached | None = None  # the same under WIDE_SLACK


def _descend(surface: Surface, starts: Sequence[Floats], enough: float = 0.0) -> Generator[str, None, list[Walk]]:
    """The loop with no query."""
    walks = [Walk(surface, surface.at(each), surface.tangent(each), most=enough) for each in starts]
    yield from run(walks, f"fitting the parameters of {', '.join(each.name for each in surface.critics)}")
    return walks


def _one_valley(critic: KeptCritic, walks: Sequence[Walk]) -> bool:
    first, *rest = (critic.outputs(torch.tensor(each.point.theta)).mean(1) for each in walks)
    distance = (first - torch.tensor(critic.few.values[critic.name]) / critic.column.spread).norm()
    return all((each - first).norm() < SAME_VALLEY * distance for each in rest)


def _refutes(critic: KeptCritic, rough: Sequence[Walk], fine: Sequence[Walk]) -> bool:
    """Whether a fit has converged on a misfit that its tangent cannot mend, with no sign of another valley."""
    rested = [each for each in rough if each.rested]
    return (
        2 * len(rested) > len(rough)
        and _one_valley(critic, rested)
        and any(
            _rejects(each.point.gaps + each.tangent.slopes @ each.step(each.point.gaps, FIRST_RADIUS))
            for each in fine
            if each.rested and each.tangent.frame.resolved
        )
    )


def _fit(critic: KeptCritic, seed: int) -> Generator[str, None, KeptFit]:
    start, rng = critic.mechanism.start, stream(seed, "restarts")
    if not len(start):
        return KeptFit(critic, start)
    # The parameters that fit can then lie in far-apart regions, and a search that missed one would be too narrow.
    if critic.confounded and not critic.instrumented:
        raise Unsuitable("a confounded parent has no strong instrument, so no search of its parameters can be trusted")
    if critic.confounded and critic.column.kind != "continuous":
        raise Unsuitable("the variable is both confounded and discrete, so no search of its parameters can be trusted")
    # The start can be saturated, and zero is not.
    first, *rest = (critic.outputs(torch.tensor(at)) for at in (start, start + rng.normal(size=len(start)), 0 * start))
    if all(torch.equal(first, each) for each in rest):
        raise ValueError(
            f"The parameters that Keep({critic.name!r}) searches do not move it. Use the values that pyro.param "
            "returns, or a PyroModule, and start them where they matter; or pass search=()."
        )
    theta, rough, fine = start, list[Walk](), list[Walk]()
    for turn in range(MOST_RESTARTS):
        # One start is scattered in the parameters' own units, and the other by shares of the best so far.
        shifts, shares = rng.normal(size=(2, len(start)))
        starts = [theta * np.exp(shares) if turn else start, start + (1 + turn) * shifts]
        rough += yield from _descend(Surface([critic], rough=True), starts)
        found = [each.point.theta for each in rough[-2:]][: 1 if _one_valley(critic, rough[-2:]) else 2]
        # Least squares on a few rows can saturate a discrete variable, whose critic is smooth enough to start on.
        fine += yield from _descend(Surface([critic]), found + starts * (critic.column.kind != "continuous"))
        best, *others = sorted(fine, key=lambda each: misfit(each.point.gaps))
        theta, _, gaps = best.point
        if not _rejects(gaps, DOUBTFUL):
            break
    close = [each.point.theta for each in others if misfit(each.point.gaps) < misfit(gaps) + WIDE_SLACK]
    rivals = [each for each in fine if misfit(each.point.gaps) <= RIVAL * misfit(gaps)]
    alone = _one_valley(critic, rivals)
    refuted = _rejects(gaps) and alone and _refutes(critic, rough, rivals)
    lost = not refuted and (_rejects(gaps) or (_rejects(gaps, DOUBTFUL) and not alone))
    return KeptFit(critic, theta, close, refuted, lost)


def _bent(surface: Surface, best: GamePoint, tangent: Linearisation, width: float) -> bool:
    """Whether the query is far from linear over the parameters that fit."""
    # Each constraint has two sides, of which one is broken.
    spreads, turns = np.linalg.eigh(tangent.slopes.T @ tangent.slopes / 2)
    steps = (turns / np.sqrt(spreads.clip(min=0) / WIDE_SLACK + FURTHEST_PROBE**-2)).T[:PROBED_AXES]
    found = [
        (best.theta + tangent.frame.axes @ step, best.value + tangent.gradient @ step) for step in (*steps, *-steps)
    ]
    return any(abs(surface.value(theta) - line) > BENT * width for theta, line in found)


def _furthest(walks: Sequence[Walk], end: End) -> Walk:
    return max((each for each in walks if each.sign == SIGNS[end]), key=lambda each: each.sign * each.point.value)


def _width(walks: Sequence[Walk]) -> float:
    return max(_furthest(walks, "upper").point.value - _furthest(walks, "lower").point.value, LEAST_REACH)


def _reached(walks: Sequence[Walk], end: End, spread: float) -> Reached:
    left = _furthest(walks, end).promise(LAST_RADIUS)
    rested = all(each.rested for each in walks if each.sign == SIGNS[end]) and left <= MOST_LEFT * _width(walks)
    return Reached(_furthest(walks, end).point.theta, rested, left * spread)


def _steering(problem: Problem, critics: Sequence[KeptCritic]) -> Generator[str, None, tuple[CausalModel, Tensors]]:
    """The compiled model with the kept mechanisms in it, and networks for what else the query runs."""
    problem = replace(problem, data=problem.data.filled, device="cpu")
    graph, kept = problem.graph, {each.name: each for each in critics}
    model = NeuralModel(plan_layout(graph, problem.data, Restrictions(), problem.settings), problem.data.columns)
    if trained := problem.data.ordered(closure(graph, problem.moved - set(kept))):
        for _ in Start(model, trained, [({}, sample_rows(problem, START_UNITS))], problem.seed).fit():
            yield "fitting the other equations"
    latents, mechanisms = list(model.requires_grad_(False).latents), []
    for each in model.order:
        if critic := kept.get(each.variable):
            latents.append(uniform(unused_name(f"noise of {critic.name}", graph.nodes), critic.mechanism.width))
            mechanisms.append(Mechanism(critic.name, OwnNoise(latents[-1].name), Searched(critic)))
        elif each.variable in trained:
            mechanisms.append(each)
    steered = PartialModel(problem, mechanisms, latents, problem.settings)
    return steered, steered.pool(problem)


@dataclass(frozen=True, eq=False)
class ParametricFamily:
    """The query and the fit, as functions of all the searched parameters in one vector."""

    chain: GComputation
    fitted: Kernels
    fits: Sequence[KeptFit]

    @property
    def best(self) -> Floats:
        return np.concatenate([fit.theta for fit in self.fits])

    def parts(self, theta: Floats) -> list[tuple[KeptCritic, Floats]]:
        parts = np.split(theta, np.cumsum([len(fit.theta) for fit in self.fits])[:-1])
        return [(fit.critic, part) for fit, part in zip(self.fits, parts, strict=True)]

    def kernels(self, theta: Floats) -> Kernels:
        kept = {
            each.name: Kernel(each.name, {name: name for name in each.parents}, each.distribution(part), np.zeros(0))
            for each, part in self.parts(theta)
        }
        return {**self.fitted, **kept}

    def push(self) -> Generator[str, None, dict[End, Reached]]:
        """From the best fit, and from outside as well if there can be other local optima."""
        problem, critics, stage = self.chain.problem, [fit.critic for fit in self.fits], "searching for the bounds"
        steering = Steering(problem.encoded, *(yield from _steering(problem, critics)), problem.spread)
        surface, rough = Surface(critics, steering=steering), Surface(critics, rough=True)
        best, tangent = surface.at(self.best), surface.tangent(self.best)
        floor = misfit(best.gaps)

        def onward(start: Walk, sign: float, slack: float, own: float = floor) -> Walk:
            return Walk(surface, start.point, start.tangent, sign, own + slack, slack, best.value)

        narrow = [onward(Walk(surface, best, tangent), SIGNS[end], SLACK) for end in ENDS]
        yield from run(narrow, stage)
        wide = [onward(each, each.sign, WIDE_SLACK) for each in narrow]
        yield from run(wide, stage)
        others = (
            np.concatenate([other if each is fit else each.theta for each in self.fits])
            for fit in self.fits
            for other in fit.others
        )
        lower, upper = (each.point.value for each in narrow)
        starts = [each for each in others if not lower <= surface.value(each) <= upper]
        if _bent(surface, best, tangent, _width(wide)):
            far = [np.concatenate([each.mechanism.start for each in critics]), SHRUNK * best.theta]
            far_walks = yield from _descend(rough, far, misfit(rough.at(best.theta).gaps) + WIDE_SLACK)
            starts += [each.point.theta for each in far_walks]
        for start in (yield from _descend(surface, starts, floor + WIDE_SLACK)):
            if misfit(start.point.gaps) <= floor + WIDE_SLACK:
                wide += [onward(start, SIGNS[end], WIDE_SLACK) for end in ENDS]
                yield from run(wide[-2:], stage)
        for end, first in zip(ENDS, wide, strict=False):
            if (last := _furthest(wide, end)).way > first.way + first.negligible:
                (start,) = yield from _descend(surface, [last.point.theta], floor + SLACK)
                if (own := misfit(start.point.gaps)) <= floor + SLACK + TIED:
                    narrow.append(onward(start, SIGNS[end], SLACK, floor if own <= floor + SLACK else own))
                    yield from run(narrow[-1:], stage)
        return {
            end: _reached(narrow, end, problem.spread)._replace(wide=_reached(wide, end, problem.spread))
            for end in ENDS
        }

    def value(self, theta: Floats) -> float:
        return self.chain.value(self.kernels(theta))[0]

    def beyond(self, end: Reached) -> float:
        """How much further an end goes under WIDE_SLACK."""
        if not (end.wide and end.wide.rested):
            return math.inf
        return abs(self.value(end.wide.theta) - self.value(end.theta)) + end.wide.left

    def allowance(self, end: Reached) -> float:
        """For a search that stopped short: at least what brings its way into proportion with that under WIDE_SLACK."""
        way, beyond = abs(self.value(end.theta) - self.value(self.best)), self.beyond(end)
        return max(end.left, (way + beyond) * math.sqrt(SLACK / WIDE_SLACK) - way if beyond < math.inf else 0)

    def errors(self, ends: Mapping[End, Reached]) -> list[InfluenceFunction]:
        """An end's standard error is how far it goes on as the slack grows, for each standard error of misfit."""
        found, least = [], LEAST_REACH * self.chain.problem.spread
        for side, end in enumerate(ENDS):
            error = self.chain.errors(self.kernels(ends[end].theta))[side]
            reached = max(self.beyond(ends[end]), least) if ends[end].rested else 0.0
            found.append(
                error + InfluenceFunction(variance=(reached / (math.sqrt(WIDE_SLACK) - math.sqrt(SLACK))) ** 2)
            )
        return found

    def witness(self, thetas: Mapping[End, Floats], end: End) -> CausalModel:
        data = self.chain.problem.data
        responses: dict[str, Part] = {
            at.name: KeptResponse(
                at.distribution(part), at.parents, data, unused_name(f"noise of {at.name}", data.columns)
            )
            for at, part in self.parts(thetas[end])
            if at.confounded
        }
        return self.chain.witness(self.kernels(thetas[end]), responses)


def solve(problem: Problem) -> Work:
    chain = GComputation(problem, frozenset(problem.restrictions.kept))
    names = problem.data.ordered(chain.known & set(chain.factors))
    if not names:
        raise Unsuitable("the query does not change what that mechanism reads")
    fitted, fits = (yield from chain.fit()), []
    for name in names:
        key = ("kept", name, problem.restrictions.kept[name], problem.graph)
        if key not in problem.data.fits:
            problem.data.fits[key] = yield from _fit(KeptCritic(problem, name), problem.seed)
        fits.append(problem.data.fits[key])
    family = ParametricFamily(chain, fitted, fits)
    best = family.best
    thetas, found = dict.fromkeys(ENDS, best), chain.solution(family.kernels(best))
    found = replace(found, witness=functools.partial(family.witness, thetas))
    if not len(best):
        return found
    failed = [fit.critic.name for fit in fits if fit.lost]
    refuted = [fit.critic.name for fit in fits if fit.refuted]
    reached = dict.fromkeys(ENDS, Reached(best, False)) if failed else (yield from family.push())
    thetas.update({end: reached[end].theta for end in ENDS})
    values = [chain.value(family.kernels(thetas[end])) for end in ENDS]
    inner = Interval(*(value for value, *_ in values))
    if inner.lower > inner.upper:
        inner, thetas["lower"], thetas["upper"] = inner.hull(), thetas["upper"], thetas["lower"]
    lower, upper = (family.allowance(reached[end]) if reached[end].rested else 0.0 for end in ENDS)
    answer = found.answer.hull(Interval(inner.lower - lower, inner.upper + upper), *(ends for _, ends, _ in values))
    outer = widest(problem).hull(answer)
    trusted = [reached[end].rested for end in ENDS]
    notes = [
        f"The search found no parameters of {name} that fit well, and may have missed some, so both bounds are the "
        "outer ones. Use better initial values, centre the columns, or change the mechanism."
        for name in failed
    ] + [
        f"The search found no {end} limit, so that bound is the outer one."
        for end in ENDS
        if not (failed or reached[end].rested)
    ]
    searched = Around(answer, functools.partial(family.errors, reached))
    sampling = Sides(*(searched if sure else widest_sampling(problem, outer) for sure in trusted))
    return replace(
        found,
        answer=Interval(*np.where(trusted, answer, outer).tolist()),
        inner=inner,
        outer=outer,
        status="searched" if any(trusted) and found.status != "unconverged" else "unconverged",
        identified=False,
        sampling=Widest([sampling, found.sampling]) if found.status == "unconverged" else sampling,
        recheck=functools.partial(widest, problem),
        notes=(*found.notes, *notes),
        refuted=f"Keep({refuted[0]!r}): no parameters were found that fit. Search more, or change it"
        if refuted
        else "",
    )
