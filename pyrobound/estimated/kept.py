"""The search over kept mechanisms' parameters: fit them, then push the query each way as far as the fit allows."""

from __future__ import annotations

import functools
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import linalg, optimize, special

from pyrobound.compiler.model import CausalModel
from pyrobound.data import Floats, stream
from pyrobound.estimated.chain import Chain, Kernels
from pyrobound.estimated.kept_law import Evidence, KeptResponse
from pyrobound.fitting.critic import FALSE_ALARMS
from pyrobound.fitting.kernels import Kernel
from pyrobound.graph.mixed import unused_name
from pyrobound.problem import Problem
from pyrobound.rowwise.search import widest
from pyrobound.solution import ENDS, SIGNS, End, Interval, Unsuitable, Work

# Slopes are taken by differences, so each searched number costs a run of the model at each step.
MOST_SEARCHED = 16
# Distances are in standard deviations of the mechanism's output: that of a difference, the least and the first step,
# and that past which the data evidently do not stop the search.
NUDGE, LEAST_STEP, FIRST_STEP, OPEN_ENDED = 0.04, 0.004, 0.1, 50.0
# The ends may break each constraint by this many standard errors more than the best fit does.
SLACK = 0.5
MOST_STEPS, RESTARTS = 60, 3

Function = Callable[[Floats], Floats]


def _slopes(function: Function, at: Floats, nudge: float = NUDGE) -> Floats:
    return np.stack([function(at + step) - function(at - step) for step in nudge / 2 * np.eye(len(at))], -1) / nudge


@dataclass(frozen=True, eq=False)
class Frame:
    """Coordinates for the parameters, in which a unit step moves the output by about a standard deviation."""

    origin: Floats
    axes: Floats

    def __call__(self, place: Floats) -> Floats:
        return self.origin + self.axes @ place

    @classmethod
    def around(cls, evidence: Evidence, origin: Floats) -> Frame:
        base, sizes = evidence.outputs(origin), np.full(len(origin), 1e-2)
        for _ in range(4):
            moves = np.stack([(evidence.outputs(origin + step) - base).ravel() for step in np.diag(sizes)], axis=1)
            moves, used = np.nan_to_num(moves, nan=1.0).clip(-1e3, 1e3) / np.sqrt(len(moves)), sizes
            lengths = np.linalg.norm(moves, axis=0)
            sizes = sizes * np.where(lengths > 0, np.clip(NUDGE / np.maximum(lengths, 1e-30), 1e-3, 1e2), 1)
        spreads, turns = np.linalg.eigh(moves.T @ moves)
        return cls(origin, used[:, None] * turns / np.sqrt(np.maximum(spreads, (NUDGE / 30) ** 2)))


@dataclass(frozen=True, eq=False)
class Fit:
    evidence: Evidence
    frame: Frame  # about the best fit
    excesses: Floats

    @property
    def fails(self) -> bool:
        return bool(self.excesses.max(initial=0) > -special.ndtri(FALSE_ALARMS / max(len(self.excesses), 1)))


def _fit(evidence: Evidence, seed: int) -> Generator[str, None, Fit]:
    start, rng, found = evidence.mechanism.start, stream(seed, "restarts"), []
    if not len(start):
        return Fit(evidence, Frame(start, np.zeros((0, 0))), np.zeros(0))
    if len(start) > MOST_SEARCHED:
        raise ValueError(
            f"Keep({evidence.name!r}) would search {len(start)} numbers, and the limit is {MOST_SEARCHED}. Name fewer "
            "in search=, or hold them all with search=()."
        )
    if np.array_equal(evidence.outputs(start), evidence.outputs(start + rng.normal(size=len(start)))):
        raise ValueError(
            f"The parameters that Keep({evidence.name!r}) searches do not move it. Use the values that pyro.param "
            "returns, or a PyroModule; or pass search=()."
        )

    def descend(gaps: Function, origin: Floats) -> Floats:
        frame = Frame.around(evidence, origin)

        def at(place: Floats) -> Floats:
            return np.nan_to_num(gaps(frame(place)), nan=1e3, posinf=1e3, neginf=-1e3)

        options = {"xtol": 1e-2, "ftol": 1e-2, "max_nfev": MOST_STEPS // 3}
        return frame(optimize.least_squares(at, 0 * origin, functools.partial(_slopes, at), **options).x)

    for _ in range(RESTARTS):
        yield f"fitting the parameters of {evidence.name}"
        best = descend(evidence.rough_gaps, descend(evidence.rough_gaps, start))
        best = descend(lambda theta: np.maximum(evidence.excesses(theta), 0), best)
        found.append(Fit(evidence, Frame.around(evidence, best), np.maximum(evidence.excesses(best), 0)))
        if not found[-1].fails:
            break
        start = found[0].frame(rng.normal(size=len(start)))
    return min(found, key=lambda fit: fit.excesses @ fit.excesses)


def _push(gain: Function, excess: Function, size: int) -> Generator[str, None, tuple[Floats, bool]]:
    """Linear programmes in a trust region. Gives the best place that fits, and whether the search came to rest."""
    place, reach, slopes = np.zeros(size), FIRST_STEP, None
    best, most = place, gain(place)
    now, over = most, excess(place)
    for _ in range(MOST_STEPS):
        yield "searching the parameters"
        rise, tilt = slopes = slopes or (_slopes(gain, place), _slopes(excess, place))
        # A curved edge of the fit is crossed by each step along it, so some excess is only priced, and not barred.
        price = np.linalg.norm(rise) * NUDGE
        limits = [*[(-reach, reach)] * size, (0, None)]
        step = optimize.linprog([*-rise, price], np.column_stack([tilt, -np.ones(len(tilt))]), -over, bounds=limits).x
        if reach < LEAST_STEP or not rise @ step[:-1] + price * (max(over.max(), 0) - step[-1]) > price / 100:
            return best, True
        tried, beyond = gain(place + step[:-1]), excess(place + step[:-1])
        if tried - price * max(beyond.max(), 0) > now - price * max(over.max(), 0):
            place, now, over, slopes, reach = place + step[:-1], tried, beyond, None, 2.5 * np.abs(step[:-1]).max()
            if now > most and over.max() <= SLACK:
                best, most = place, now
        else:
            reach = np.abs(step[:-1]).max() / 3
        if np.abs(best).max() > OPEN_ENDED:
            break
    return best, False


def solve(problem: Problem) -> Work:
    chain = Chain(problem, frozenset(problem.restrictions.kept))
    names = problem.data.ordered(chain.known & set(chain.factors))
    if not names:
        raise Unsuitable("the query does not change what that mechanism reads")
    fitted, fits = (yield from chain.fit()), []
    for name in names:
        key = ("kept", name, problem.restrictions.kept[name], problem.graph)
        if key not in problem.data.fits:
            problem.data.fits[key] = yield from _fit(Evidence(problem, name), problem.seed)
        fits.append(problem.data.fits[key])
    frame = Frame(np.concatenate([fit.frame.origin for fit in fits]), linalg.block_diag(*(f.frame.axes for f in fits)))

    def thetas(place: Floats) -> list[tuple[Fit, Floats]]:
        return list(zip(fits, np.split(frame(place), np.cumsum([len(fit.frame.origin) for fit in fits])), strict=False))

    def kernels(place: Floats) -> Kernels:
        return fitted | {fit.evidence.name: _kernel(fit.evidence, theta) for fit, theta in thetas(place)}

    def excess(place: Floats) -> Floats:
        gaps = [fit.evidence.excesses(theta) - fit.excesses - SLACK for fit, theta in thetas(place) if len(theta)]
        return np.concatenate(gaps)

    def gain(sign: float, place: Floats) -> Floats:
        return np.array(sign * chain.value(kernels(place))[0])

    size = len(frame.origin)
    central = chain.solution(kernels(np.zeros(size)))
    places, rested = dict.fromkeys(ENDS, np.zeros(size)), dict.fromkeys(ENDS, True)
    for end in ENDS if size else ():
        places[end], rested[end] = yield from _push(functools.partial(gain, SIGNS[end]), excess, size)
    values = [chain.value(kernels(places[end])) for end in ENDS]
    inner = Interval(*(value for value, *_ in values))
    answer = central.answer.hull(inner, *(ends for _, ends, _ in values))
    outer = widest(problem).hull(answer) if size else central.outer
    answer = Interval(*(found if rested[end] else limit for end, found, limit in zip(ENDS, answer, outer, strict=True)))
    notes = [f"The search found no {end} limit, so that end is the outer one." for end in ENDS if not rested[end]]
    failed = [f"Keep({fit.evidence.name!r})" for fit in fits if fit.fails]
    return replace(
        central,
        answer=answer,
        inner=inner,
        outer=outer,
        status="searched" if size and central.status != "unconverged" else central.status,
        witness=functools.partial(_witness, chain, {end: (kernels(at), thetas(at)) for end, at in places.items()}),
        identified=not size,
        recheck=functools.partial(widest, problem) if size else central.recheck,
        notes=(*central.notes, *notes),
        refuted=failed[0] + ": no parameters were found that fit. Search more of them, or change the mechanism"
        if failed
        else "",
    )


def _kernel(evidence: Evidence, theta: Floats) -> Kernel:
    return Kernel(evidence.name, {name: name for name in evidence.parents}, evidence.law(theta), np.zeros(0))


def _witness(chain: Chain, ends: Mapping[End, tuple[Kernels, Sequence[tuple[Fit, Floats]]]], end: End) -> CausalModel:
    data, (kernels, thetas) = chain.problem.data, ends[end]
    responses = {
        name: KeptResponse(fit.evidence, theta, data, unused_name(f"noise of {name}", data.columns))
        for fit, theta in thetas
        if fit.evidence.confounded and (name := fit.evidence.name)
    }
    return chain.witness(kernels, responses)
