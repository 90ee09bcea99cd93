"""`Keep`: the loop, with the user's mechanism in place of a response net. For each end, over its parameters θ:

    maximise    ± the query(θ)
    subject to  |excesses(θ)|^2  <=  its least value + SLACK

The excesses are those of `KeptCritic`, which holds whatever the other equations are. So networks for those only steer
the search, and the query's value at the θ that it finds comes from g-computation.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass, replace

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
from pyrobound.neural.kept_game import KeptGame, Searched, Steering
from pyrobound.neural.loop import Loop, Settings
from pyrobound.neural.start import START_UNITS, Start
from pyrobound.neural.units import PartialModel, closure, sample_rows
from pyrobound.problem import Problem
from pyrobound.solution import ENDS, SIGNS, End, Interval, Unsuitable, Work, finish

# The ends may add this much to the best fit's sum of squared excesses.
SLACK = 2.0
# How much further they go with this much tells of their sampling error.
WIDE_SLACK = 12.0
# A pass is one run of the loop, from the best so far. A fit stops when a pass takes off less than this share.
MOST_PASSES, STALLED = 8, 0.1
# An end has settled when a pass adds less than that share of its way, or than this in standard deviations.
LEAST_GAIN = 0.002
# Steps this short, in standard errors, are lost in the critic's roughness.
LEAST_RATE = 0.05
# One that has gone this many standard deviations has no limit.
OPEN_ENDED = 10.0
# A local search misses the best fit a little, so refuting takes a level that is this many times stricter.
CAUTION = 32
# Each rate is the length of a step in a `Frame`. The short memory suits so few steps.
PUSHING = Settings(
    updates=10,
    rounds=3,
    slack=1.0,
    optimiser=functools.partial(torch.optim.Adam, betas=(0.6, 0.9)),
    rate=0.25,
    decay=0.2,
    warm_up=False,
    multiplier=0.5,
    multiplier_rate=0.05,
    multiplier_limits=(0.01, 100.0),
)
FITTING = replace(PUSHING, slack=0.0, decay=0.1, multiplier_limits=(0.5, 0.5))


@dataclass(frozen=True, eq=False)
class KeptFit:
    critic: KeptCritic
    theta: Floats
    excesses: Floats

    @property
    def fails(self) -> bool:
        return bool(self.excesses.max(initial=0) > -special.ndtri(FALSE_ALARMS / CAUTION / max(len(self.excesses), 1)))


def _run(
    game: KeptGame, rate: float, settings: Settings, stage: str, apart: Floats | float = 0.0
) -> Generator[str, None, Loop]:
    """One pass. The second model starts so many steps `apart` from its origin."""
    # Adam moves each coordinate by about the rate.
    rate, origin = rate / math.sqrt(len(game.place)), game.place.detach()
    loop = Loop(game, replace(settings, rate=rate), [{"place": origin}, {"place": origin + rate * torch.tensor(apart)}])
    loop.check()
    while loop.rounds < settings.rounds:
        yield stage
        loop.round()
    return loop


def _to_boundary(loop: Loop) -> None:
    """Iterates circle the boundary. Check where it should cross the line from the first through the last."""
    for _ in range(2):
        first, last = (torch.tensor([loop.iterates[end][at].distance for end in ENDS]) for at in (0, -1))
        share = (0.9 - first).clamp(min=0.1) / (last - first).clamp(min=1e-3)
        loop.weights["place"].data *= share.sqrt().clamp(max=1.5)[:, None]
        loop.check()


def _descend(critic: KeptCritic, theta: Floats, rough: bool, rng: np.random.Generator) -> Generator[str, None, Floats]:
    """The loop with no query. Its second model starts elsewhere, in case the first is in the wrong valley."""
    rate, stage = FITTING.rate * (1 if rough else 2), f"fitting the parameters of {critic.name}"
    for _ in range(MOST_PASSES):
        game = KeptGame([critic], [theta, theta], rough)
        loop = yield from _run(game, rate, FITTING, stage, 4 * rng.normal(size=len(theta)))
        best = min((each for end in ENDS for each in loop.iterates[end]), key=lambda each: each.distance)
        theta, moved = game.frames[0](best.weights["place"].numpy()), float(best.weights["place"].norm())
        if not best.distance < (1 - STALLED) * loop.iterates["lower"][0].distance or moved < 2 * rate:
            break
        rate *= 2 if moved > 6 * rate else 1
    return theta


def _fit(critic: KeptCritic, seed: int) -> Generator[str, None, KeptFit]:
    theta, rng = critic.mechanism.start, stream(seed, "restarts")
    if not len(theta):
        return KeptFit(critic, theta, np.zeros(0))
    # The parameters that fit can then lie in far-apart regions, and a search that missed one would be too narrow.
    if critic.confounded and not critic.instrumented:
        raise Unsuitable(
            "a confounded parent has no instrument that clearly moves it, so no search of its parameters can be trusted"
        )
    if critic.confounded and critic.column.kind != "continuous":
        raise Unsuitable("the variable is both confounded and discrete, so no search of its parameters can be trusted")
    if torch.equal(*(critic.outputs(torch.tensor(each)) for each in (theta, theta + rng.normal(size=len(theta))))):
        raise ValueError(
            f"The parameters that Keep({critic.name!r}) searches do not move it. Use the values that pyro.param "
            "returns, or a PyroModule; or pass search=()."
        )
    for rough in (True, False):
        theta = yield from _descend(critic, theta, rough, rng)
    return KeptFit(critic, theta, critic.gaps(torch.tensor(theta), critic.binding(theta)).detach().relu().numpy())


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

    def push(self, starts: Sequence[Floats], slack: float) -> Generator[str, None, dict[End, tuple[Floats, bool]]]:
        """Each end's parameters, and whether the fit put a stop to it."""
        problem, critics = self.chain.problem, [fit.critic for fit in self.fits]
        floor = sum(float(fit.excesses @ fit.excesses) for fit in self.fits)
        steering = Steering(problem.encoded, *(yield from _steering(problem, critics)), floor, slack)
        thetas, rested = dict(zip(ENDS, starts, strict=True)), dict.fromkeys(ENDS, False)
        rate, gone = PUSHING.rate * math.sqrt(slack), dict.fromkeys(ENDS, 0.0)
        for turn in range(MOST_PASSES):
            game = KeptGame(critics, list(thetas.values()), steering=steering)
            loop, strides = (yield from _run(game, rate, PUSHING, "searching for the ends")), []
            _to_boundary(loop)
            for end, frame in zip(ENDS, game.frames, strict=True):
                first = loop.iterates[end][0]
                best = max([first, *loop.feasible(end)], key=lambda each: SIGNS[end] * each.value)
                gain = abs(best.value - first.value) / problem.spread
                thetas[end], gone[end] = frame(best.weights["place"].numpy()), gone[end] + gain
                strides.append(float(best.weights["place"].norm()))
                # A pass whose steps were too long to stay feasible says nothing of where the end is.
                tried = turn and (loop.feasible(end, since=1) or rate < LEAST_RATE)
                rested[end] = bool(tried) and gain <= max(STALLED * gone[end], LEAST_GAIN) and gone[end] < OPEN_ENDED
            if all(rested[end] or gone[end] >= OPEN_ENDED for end in ENDS):
                break
            rate *= 2 if max(strides) > 8 * rate else 1 if max(strides) > 2 * rate else 0.5
        return {end: (thetas[end], rested[end]) for end in ENDS}

    def errors(self, thetas: Mapping[End, Floats], rested: Mapping[End, bool]) -> list[InfluenceFunction]:
        """An end's standard error is how far it goes on as the slack grows, for each standard error of misfit."""
        found, wide = [], finish(self.push(list(thetas.values()), WIDE_SLACK))
        for side, end in enumerate(ENDS):
            error, reached = self.chain.errors(self.kernels(thetas[end]))[side], 0.0
            if rested[end]:
                far, near = (self.chain.value(self.kernels(each))[0] for each in (wide[end][0], thetas[end]))
                reached = max(abs(far - near), 5 * LEAST_GAIN * self.chain.problem.spread) if wide[end][1] else math.inf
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
    failed, rested = [fit.critic.name for fit in fits if fit.fails], {}
    for end, (theta, stopped) in (yield from family.push([best, best], SLACK)).items():
        thetas[end], rested[end] = theta, stopped
    values = [chain.value(family.kernels(thetas[end])) for end in ENDS]
    inner = Interval(*(value for value, *_ in values))
    if inner.lower > inner.upper:
        inner, thetas["lower"], thetas["upper"] = inner.hull(), thetas["upper"], thetas["lower"]
    answer = found.answer.hull(inner, *(ends for _, ends, _ in values))
    outer = widest(problem).hull(answer)
    notes = [f"The search found no {end} limit, so that end is the outer one." for end in ENDS if not rested[end]]
    trusted = list(rested.values())
    searched = Around(answer, functools.partial(family.errors, thetas, rested))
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
        refuted=f"Keep({failed[0]!r}): no parameters were found that fit. Search more, or change it" if failed else "",
    )
