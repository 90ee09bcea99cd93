"""`engine="neural"`: networks that fit the data, pushed towards each end of an outer interval.

    minimise    |query(θ) - end|,  or with an infinite end, maximise the query that way
    subject to  the critic's distance <= what sampling noise explains

No model goes beyond a valid end except by misfit, so the networks are not asked to. They can stop short of it, so the
answer stays the outer interval, and `inner` is what they attain.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Generator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from pyrobound.compiler.layout import confounded_with, plan_layout
from pyrobound.compiler.model import Measured, Tensors, draw_units, measure, natural, replay
from pyrobound.compiler.neural import Gate, NeuralModel
from pyrobound.compiler.tabulated import worlds_of
from pyrobound.fitting.critic import FIT_UNITS, MOST_MISFIT, distance
from pyrobound.fitting.independence import dependent
from pyrobound.inference.joining import Moved
from pyrobound.neural.critic import MomentCritic
from pyrobound.neural.loop import Game, Iterate, Settings, Training, TrainingLoop, gradients
from pyrobound.neural.objective import query_value
from pyrobound.neural.start import START_UNITS, Start
from pyrobound.neural.units import PartialModel, batch_of, closure, sample_rows
from pyrobound.problem import Problem
from pyrobound.query import Mean, Query
from pyrobound.query.quantiles import has_quantile
from pyrobound.relaxations import kinds
from pyrobound.solution import ENDS, SIGNS, End, Interval, Solution, Staged

# The distance that is allowed beyond the data's own noise: a root sum of squares of 0.05 standard deviations.
TOLERANCE = 0.05**2
# The true model's distance is about its mean under that noise, and seldom this many times as much.
NOISE_ALLOWANCE = 1.5
# Steps aim at this share of the slack, since iterates that circle its edge would fail most checks.
AIM = 0.6
# In units of the query: where the pull towards an end fades, and from where the last steps can reach it.
NEAR, REACH = 0.01, 0.03
# A model that does not fit gives up when two rounds leave more than this share of its distance.
STALLED = 0.7
# The last steps along the query's gradient stop within this many of its standard errors, or after so many.
CLOSE, MOST_SECANTS = 0.3, 4
# They may multiply the distance by this much.
SPOILT = 1.5
SETTINGS = Settings(
    updates=20,
    rounds=15,
    slack=1.0,
    rate=0.01,
    decay=0.3,
    multiplier=0.3,
    multiplier_rate=0.02,
    multiplier_limits=(0.02, 10.0),
)
# A start that is already at its ends has only to fit a little better, and longer steps would shake it loose.
POLISHING_RATE = 0.002


class NeuralGame(Game):
    """Variables upstream of all that the query touches are fitted to the data alone, and here come from its rows."""

    def __init__(
        self, problem: Problem, query: Query, model: NeuralModel, trained: Sequence[str], goal: Interval
    ) -> None:
        super().__init__()
        data, self.query, self.goal, self.excesses = problem.data, query, goal, problem.restrictions.excesses
        mechanisms = [each for each in model.order if each.variable in trained]
        self.model = PartialModel(problem, mechanisms, model.latents, model.layout.doses)
        # The worlds of an intervention run only what it can change. In a list, so that no weight is held twice.
        moved = problem.graph.descendants(*problem.graph.children(*model.layout.doses))
        mechanisms = [each for each in mechanisms if each.variable in moved]
        self._intervened = [PartialModel(problem, mechanisms, model.latents, model.layout.doses)]
        read = {each.name for each in self.model.latents}
        self.gates = torch.nn.ModuleList(gate for gate in model.gates if gate.site in read)
        self.critic = MomentCritic(data, list(self.model.columns), trained, problem.seed)
        self.slack = TOLERANCE + NOISE_ALLOWANCE * self.critic.freedom / data.size
        self.unit, self._turn = _unit(problem, goal), 0
        self.pool = self.model.pool(problem)
        self.to(model.device)
        if not _is_point(problem, goal):
            # The data identify how a variable moves with unconfounded parents. If the query could pull on that, it
            # would bend a continuous response near the dose, where the critic sees few rows.
            fixed = {
                id(weight)
                for each, equation in zip(model.order, model.layout.equations, strict=True)
                if not data.discrete(parents := [axis.parent for axis in equation.axes])
                and confounded_with(problem.graph, each.variable).isdisjoint(parents)
                for name, weight in each.response_net.named_parameters()
                if name != "offsets"
            }
            self.identified = frozenset(name for name, weight in self.named_parameters() if id(weight) in fixed)

    def units(self, checking: bool) -> Tensors:
        self._turn += not checking
        return batch_of(self.pool, None if checking else self._turn)

    def forward(self, units: Tensors, side: torch.Tensor | None = None) -> tuple[torch.Tensor, torch.Tensor]:
        actual = replay(self.model, units)
        weight = _weight(self.gates, {**units, **actual, **{natural(name): at for name, at in actual.items()}})  # type: ignore[arg-type]
        (model,), queries = self._intervened, (self.query, *self.excesses)
        value, *excesses = (query_value(each, model, model.units(units, actual), weight, actual) for each in queries)
        # A comparison of queries is one more moment, which counts only when it is broken.
        broken = [(each / self.unit).relu().float().expand(2, 1) for each in excesses]
        return value, torch.cat([self.critic(actual, weight), *broken], 1)

    def distance(self, shown: torch.Tensor, checking: bool) -> torch.Tensor:
        return self.critic.distance(shown) / (self.slack if checking else AIM * self.slack)

    def gain(self, values: torch.Tensor) -> torch.Tensor:
        goal = values.new_tensor(self.goal)
        short = (((values - goal.nan_to_num(0, 0, 0)) / self.unit).square() + NEAR**2).sqrt()
        return torch.where(goal.isfinite(), -short, super().gain(values))


def _weight(gates: Sequence[Gate], values: Tensors) -> torch.Tensor:
    """One for each unit, with the gradient of its atoms' probability: the score-function estimator."""
    total: Any = 0
    for gate in gates:
        log_probs = gate.log_probs(values)
        atom = gate.pick(log_probs, values)
        total = total + (log_probs.gather(-1, atom[:, None])[:, 0] if gate.context else log_probs[atom])
    return (total - total.detach()).exp()


def _unit(problem: Problem, goal: Interval) -> float:
    """A rough scale for the query. Only a single mean has one of its own."""
    if isinstance(problem.encoded, Mean):
        return problem.asking(problem.encoded.expression).spread
    return max((abs(end) for end in goal if math.isfinite(end)), default=0.0) / 2 or 1.0


def _is_point(problem: Problem, answer: Interval) -> bool:
    return answer.upper - answer.lower <= NEAR * _unit(problem, answer)


def refusal(problem: Problem) -> str:
    """Why the networks cannot be models of this problem, if they cannot."""
    for each in problem.assumptions:
        if not kinds(each) <= {"ranges", "slopes", "linear", "additive", "polynomials", "excesses"}:
            return f"{each!r} cannot be built into them"
    if has_quantile(problem.encoded):
        return "they follow the gradient of a mean, which a quantile is not"
    if len(problem.samples) > 1 or problem.samples[0].randomized:
        return "they fit one observed sample, and not studies"
    if gaps := problem.data.ordered(problem.data.incomplete.intersection(problem.graph.observed)):
        return f"they need complete rows, and {gaps[0]!r} has missing values"
    return ""


class NeuralSearch(Staged):
    """`outer` finds the answer and the start. `query` is the problem's, or a restatement that has units to average."""

    def __init__(self, problem: Problem, outer: Staged, query: Query) -> None:
        super().__init__()
        graph, data = problem.graph, problem.data
        self.problem, self.query, self._outer = problem, query, outer
        roots = [name for name in data.ordered(graph.observed) if len(graph.parents(name) | graph.component(name)) == 1]
        tied = [name for name in roots if any(dependent(data, name, other) for other in roots if other != name)]
        settings = problem.settings
        for excess in problem.restrictions.excesses:
            for name, doses in replace(problem, encoded=excess).settings.items():
                settings[name] = [*settings.get(name, ()), *doses]
        self.layout = plan_layout(graph, data, problem.restrictions, settings, tied)
        self.trained = data.ordered(closure(graph, graph.descendants(*graph.children(*settings)) | {*problem.outcomes}))
        self._found: Solution | None = None
        self._models: dict[End, NeuralModel] = {}
        self._loop: TrainingLoop | None = None
        self._solution: Solution | None = None

    @property
    def so_far(self) -> Interval:
        return self._outer.so_far

    @property
    def attained(self) -> Interval | None:
        if self._loop is None:
            return None
        return Interval(*(self._best(end).value if self._loop.feasible(end) else math.nan for end in ENDS))

    def step(self) -> Training:
        found = super().step()
        return (self._loop.report if self._loop else Training)(found.stage, found.interval, found.done, found.attained)

    def _run(self) -> Generator[str]:
        found = self._found = yield from self._outer.completed()
        if found.refuted or found.unused:
            self._solution = found
            return
        for _ in self._start(found):
            yield "starting the networks"
        games = [NeuralGame(self.problem, self.query, self._models[end], self.trained, found.answer) for end in ENDS]
        loop = TrainingLoop(games[0], SETTINGS, [dict(game.named_parameters()) for game in games])
        loop.check()
        if all(abs(loop.iterates[end][0].value - getattr(found.answer, end)) <= REACH * loop.game.unit for end in ENDS):
            loop.settings = replace(SETTINGS, rate=POLISHING_RATE, decay=1.0)
        self._loop, self._games = loop, dict(zip(ENDS, games, strict=True))
        while loop.rounds < SETTINGS.rounds and not (loop.rounds and all(map(self._finished, ENDS))):
            yield "training the networks"
            loop.round()
        yield "measuring the networks"
        self._solution = self._trained(found)

    def _start(self, found: Solution) -> Generator[None]:
        problem, data = self.problem, self.problem.data
        model = NeuralModel(self.layout, data.columns, problem.seed).to(problem.device)
        seen = sample_rows(problem, 4 * START_UNITS)
        if upstream := [name for name in model.columns if name not in self.trained]:
            yield from Start(model, upstream, [({}, seen)], problem.seed).fit()
        models = {end: copy.deepcopy(model) for end in ENDS}
        for end, each in list(models.items()):
            worlds = self._worlds(found, end) or [({}, {name: at[::4] for name, at in seen.items()})]
            yield from Start(each, self.trained, worlds, problem.seed, self.query.named).fit()
            if _is_point(problem, found.answer):
                models["upper"] = copy.deepcopy(each)
                break
        self._models = models

    def _worlds(self, found: Solution, end: End) -> list[tuple[Mapping[str, Any], Tensors]]:
        """Units of the outer solution's witness in each of the query's worlds, if it speaks for the whole problem."""
        problem = self.problem
        if found.rows or problem.restrictions.polynomials:
            return []
        witness = found.witness(end)
        if not set(problem.graph.observed) <= set(witness.columns):
            return []
        return [
            (world.held, {name: torch.tensor(at, device=problem.device) for name, at in world.values.items()})
            for world in worlds_of(witness, [self.query], witness.draw_latents(START_UNITS, problem.seed))
        ]

    def _shortfall(self, end: End, value: float) -> float:
        assert self._found
        goal = getattr(self._found.answer, end)
        return abs(value - goal) if math.isfinite(goal) else -SIGNS[end] * value

    def _best(self, end: End) -> Iterate:
        """The feasible iterate that is nearest to the end, or else the one that fits best."""
        assert self._loop
        if feasible := self._loop.feasible(end):
            return min(feasible, key=lambda each: self._shortfall(end, each.value))
        return min(self._loop.iterates[end], key=lambda each: each.distance)

    def _finished(self, end: End) -> bool:
        """Whether it fits and is within reach of its end, or has stopped coming nearer to a fit."""
        assert self._loop
        assert self._found
        loop, answer = self._loop, self._found.answer
        if loop.feasible(end):
            reach = REACH * loop.game.unit * (2 if _is_point(self.problem, answer) else 1)
            return abs(self._best(end).value - getattr(answer, end)) <= reach
        distances = [each.distance for each in loop.iterates[end]]
        pressed = loop.multiplier[ENDS.index(end)] >= SETTINGS.multiplier_limits[1] / 2
        return bool(pressed) and min(distances) > STALLED * min(distances[:-2], default=math.inf)

    def _witness(self, end: End, answer: Interval) -> tuple[NeuralModel, float]:
        """The best iterate and its value. One that is about at its end, or past it, is moved onto it by secants."""
        game, model, start = self._games[end], self._models[end], self._best(end).weights
        game.load_state_dict(start, strict=False)
        with torch.enable_grad():
            slopes = dict(zip(start, gradients(game(game.units(True))[0], list(game.parameters())), strict=True))

        def measured(size: float) -> Measured:
            game.load_state_dict({name: start[name] + size * slopes[name] for name in start}, strict=False)
            return measure(model, self.query, self.problem.seed)

        (value, error), size, slope = measured(0.0), 0.0, float(sum(each.square().sum() for each in slopes.values()))
        past, tried = not answer.lower <= value <= answer.upper, {size: value}
        goal, longest = float(np.clip(value, *answer)) if past else getattr(answer, end), slope and slope**-0.5
        for _ in range(MOST_SECANTS if past or abs(value - goal) <= REACH * game.unit else 0):
            if not (slope > 0 and abs(value - goal) > CLOSE * error):
                break
            step = float(np.clip((goal - value) / slope, -longest, longest))
            moved = measured(size + step).value
            size, value, slope = size + step, moved, (moved - value) / step
            # Coming back from past an end needs no excuse. Going further must not cost the fit.
            if not past and game.distance(game(game.units(True))[1], True) > SPOILT * max(self._best(end).distance, 1):
                break
            tried[size] = value
        if (best := min(tried, key=lambda each: abs(tried[each] - goal))) != size:
            value = measured(best).value
        # Evenly spread units measure far more closely than this standard error.
        return copy.deepcopy(model).cpu(), goal if abs(value - goal) <= error else value

    def _trained(self, found: Solution) -> Solution:
        problem, notes = self.problem, list(found.notes)
        # One model serves both ends of a point, unless it must show them to be sharp.
        alone = _is_point(problem, found.answer) and found.status != "sharp"
        pairs = sorted((self._witness(end, found.answer) for end in ENDS[: 2 - alone]), key=lambda pair: pair[1])
        models, inner = {"lower": pairs[0][0], "upper": pairs[-1][0]}, Interval(pairs[0][1], pairs[-1][1])
        for end, (model, _) in zip(ENDS, pairs, strict=False):
            # These test functions are not the ones that it was trained against.
            if (gap := distance(problem.data, draw_units(model, FIT_UNITS, problem.seed), problem.seed)) > MOST_MISFIT:
                notes.append(
                    f"The {end} witness misses the data by {gap:.2f} standard deviations, so `inner` is in doubt."
                )
        answer = found.answer.hull(inner)
        if not (alone or inner.holds(answer)):
            notes.append(f"The networks attain {inner}. A search can stop short, so the answer is the outer interval.")
        attained = inner == found.answer and len(notes) == len(found.notes)
        return replace(
            found,
            answer=answer,
            inner=inner,
            outer=found.outer.hull(answer),
            status="certified" if found.status == "sharp" and not attained else found.status,
            witness=models.__getitem__,
            sampling=Moved(found.sampling, found.answer, answer),
            notes=tuple(notes),
            rows={},
            restated=self.query,
            claimed={},
            trained=True,
        )

    def solution(self, stopped: str) -> Solution:
        if self._solution:
            return self._solution
        if self._found and self._loop:
            return replace(self._trained(self._found), stopped=stopped)
        found = self._found or self._outer.solution(stopped)
        note = "The networks had not been trained, so the witnesses are not neural, and can hold rows of the data."
        found = found.cut_short(stopped) if self.problem.restrictions.polynomials else found
        return replace(found, stopped=stopped, notes=(*found.notes, note))
