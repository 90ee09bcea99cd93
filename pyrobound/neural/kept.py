"""The search over kept mechanisms' parameters: fit them, then push the query each way as far as the fit allows."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import scipy
from scipy import linalg, special

from pyrobound.compiler.model import CausalModel
from pyrobound.data import Floats, stream
from pyrobound.estimated.g_computation import GComputation, Kernels
from pyrobound.fitting.critic import FALSE_ALARMS
from pyrobound.fitting.kernels import Kernel
from pyrobound.graphs.mixed import unused_name
from pyrobound.inference.errors import InfluenceFunction
from pyrobound.inference.joining import Sides, Widest
from pyrobound.inference.noise import Around
from pyrobound.manski.search import widest, widest_sampling
from pyrobound.neural.kept_distribution import ATOMS, STRETCHES, Evidence, KeptResponse
from pyrobound.problem import Problem
from pyrobound.solution import ENDS, SIGNS, End, Interval, Unsuitable, Work, finish

# Slopes are taken by differences, so each searched number costs a run of the model at each step.
MOST_SEARCHED = 16
# The step of a difference, in standard deviations of the mechanism's output.
NUDGE = 0.04
# Strides of the query, in standard deviations of its outcome: the least, the first, and one that nothing has stopped.
LEAST_STRIDE, FIRST_STRIDE, OPEN_ENDED = 0.01, 0.05, 10.0
# The ends may add this much to the best fit's sum of squared excesses.
SLACK = 2.0
# How much further they go with this much tells of their sampling error.
WIDE_SLACK = 12.0
MOST_STEPS, MOST_STRIDES, RESTARTS = 8, 30, 3

Function = Callable[[Floats], Floats]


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


def _descend(gaps: Function, frame: Frame, enough: float = 0.0) -> Floats:
    """Parameters at which the gaps' squares have about their least sum, or one below `enough`."""

    @functools.cache
    def at(*place: float) -> Floats:
        found = np.nan_to_num(gaps(frame(np.array(place))), nan=1e3, posinf=1e3, neginf=-1e3)
        return found * (found @ found >= enough)

    def slopes(place: Floats) -> Floats:
        # The gaps are counts of rows, so a smaller step would see only noise.
        here = at(*place)
        moved = [at(*place + step) if here.any() else here for step in NUDGE / 2 * np.eye(len(place))]
        return (np.stack(moved, axis=1) - here[:, None]) / (NUDGE / 2)

    options = {"xtol": 1e-2, "ftol": 3e-2, "max_nfev": MOST_STEPS}
    return frame(scipy.optimize.least_squares(lambda place: at(*place), 0 * frame.origin, slopes, **options).x)


@dataclass(frozen=True, eq=False)
class KeptFit:
    evidence: Evidence
    theta: Floats
    excesses: Floats

    @property
    def fails(self) -> bool:
        tests = max(len(self.excesses), 1) * ATOMS / STRETCHES
        return bool(self.excesses.max(initial=0) > -special.ndtri(FALSE_ALARMS / tests))


def _fit(evidence: Evidence, seed: int) -> Generator[str, None, KeptFit]:
    start, rng, found = evidence.mechanism.start, stream(seed, "restarts"), list[KeptFit]()
    if not len(start):
        return KeptFit(evidence, start, np.zeros(0))
    # The parameters that fit can then lie in far-apart regions, and a search that missed one would be too narrow.
    if evidence.confounded and not evidence.instrumented:
        raise Unsuitable("a confounded parent has no instrument, so no search of its parameters can be trusted")
    if evidence.confounded and evidence.data.columns[evidence.name].kind != "continuous":
        raise Unsuitable("the variable is both confounded and discrete, so no search of its parameters can be trusted")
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
    for _ in range(RESTARTS):
        yield f"fitting the parameters of {evidence.name}"
        for gaps in (evidence.rough_gaps, evidence.rough_gaps, evidence.excesses):
            start = _descend(gaps, Frame.around(evidence, start))
        found.append(KeptFit(evidence, start, evidence.excesses(start)))
        if not found[-1].fails:
            break
        start = Frame.around(evidence, found[0].theta)(rng.normal(size=len(start)))
    return min(found, key=lambda fit: fit.excesses @ fit.excesses)


@dataclass(frozen=True, eq=False)
class ParametricFamily:
    """The query and the fit, as functions of all the searched parameters in one vector."""

    chain: GComputation
    fitted: Kernels
    fits: Sequence[KeptFit]

    def parts(self, theta: Floats) -> list[tuple[Evidence, Floats]]:
        parts = np.split(theta, np.cumsum([len(fit.theta) for fit in self.fits])[:-1])
        return [(fit.evidence, part) for fit, part in zip(self.fits, parts, strict=True)]

    def kernels(self, theta: Floats) -> Kernels:
        kept = {
            each.name: Kernel(each.name, {name: name for name in each.parents}, each.distribution(part), np.zeros(0))
            for each, part in self.parts(theta)
        }
        return {**self.fitted, **kept}

    def excesses(self, theta: Floats) -> Floats:
        return np.concatenate([each.excesses(part) for each, part in self.parts(theta) if len(part)])

    def frame(self, theta: Floats) -> Frame:
        return Frame(
            theta, linalg.block_diag(*(Frame.around(*each).axes for each in self.parts(theta) if len(each[1])))
        )

    def push(self, theta: Floats, end: End, slack: float = SLACK) -> Generator[str, None, tuple[Floats, bool]]:
        """Ask for ever further values of the query, and refit to each. Also says whether the fit put a stop to that."""
        problem, rng = self.chain.problem, stream(self.chain.problem.seed, end)
        most = sum(fit.excesses @ fit.excesses for fit in self.fits) + slack

        def gain(at: Floats) -> float:
            return SIGNS[end] * self.chain.value(self.kernels(at))[0] / problem.spread

        def gaps(goal: float, stride: float, at: Floats) -> Floats:
            return np.append(self.excesses(at), 2 * slack * max(goal - gain(at), 0) / stride)

        best, stride, restarts = gain(theta), FIRST_STRIDE, RESTARTS * (len(theta) > 1)
        frame = self.frame(theta)
        for _ in range(MOST_STRIDES):
            yield f"searching for the {end} end"
            tried = _descend(functools.partial(gaps, best + stride, stride), frame, most - slack / 2)
            reached, excesses = gain(tried), self.excesses(tried)
            further = reached - best if excesses @ excesses <= most else 0
            if further > 0:
                theta, best = tried, reached
            frame, stride = self.frame(theta), stride * (2 if further > stride / 2 else 1 / 3)
            if stride < LEAST_STRIDE and restarts:
                # The way on may lie round a bend, or in another region.
                frame, stride, restarts = self.frame(frame(rng.normal(size=len(theta)))), LEAST_STRIDE * 2, restarts - 1
            if not LEAST_STRIDE <= stride <= OPEN_ENDED:
                break
        return theta, stride < LEAST_STRIDE

    def errors(self, thetas: Mapping[End, Floats], rested: Mapping[End, bool]) -> list[InfluenceFunction]:
        """An end's standard error is how far it goes on as the slack grows, for each standard error of misfit."""
        found = []
        for side, end in enumerate(ENDS):
            error, reached = self.chain.errors(self.kernels(thetas[end]))[side], 0.0
            if rested[end]:
                theta, stopped = finish(self.push(thetas[end], end, WIDE_SLACK))
                far, near = (self.chain.value(self.kernels(each))[0] for each in (theta, thetas[end]))
                reached = max(abs(far - near), LEAST_STRIDE * self.chain.problem.spread) if stopped else math.inf
            found.append(
                error + InfluenceFunction(variance=(reached / (math.sqrt(WIDE_SLACK) - math.sqrt(SLACK))) ** 2)
            )
        return found

    def witness(self, thetas: Mapping[End, Floats], end: End) -> CausalModel:
        data = self.chain.problem.data
        responses = {
            each.name: KeptResponse(each, part, data, unused_name(f"noise of {each.name}", data.columns))
            for each, part in self.parts(thetas[end])
            if each.confounded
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
            problem.data.fits[key] = yield from _fit(Evidence(problem, name), problem.seed)
        fits.append(problem.data.fits[key])
    family, best = ParametricFamily(chain, fitted, fits), np.concatenate([fit.theta for fit in fits])
    thetas, found = dict.fromkeys(ENDS, best), chain.solution(family.kernels(best))
    found = replace(found, witness=functools.partial(family.witness, thetas))
    if not len(best):
        return found
    failed, rested = [fit.evidence.name for fit in fits if fit.fails], {}
    for end in ENDS:
        thetas[end], rested[end] = yield from family.push(best, end)
    values = [chain.value(family.kernels(thetas[end])) for end in ENDS]
    inner = Interval(*(value for value, *_ in values))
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
