"""The loop with the published settings of Hu, Wu, Zhang and Wu (2021). Its answer carries no guarantee.

The distance is a Wasserstein critic's, with clipped weights. An end is the mean of its feasible iterates, widened by
their standard deviation.
"""

from __future__ import annotations

import copy
from dataclasses import dataclass, fields, replace
from typing import NoReturn

import numpy as np
import torch

from pyrobound.adversarial.paper_model import HIDDEN_UNITS, paper_model
from pyrobound.compiler.model import CausalModel, Tensors, measure, replay, unit_values
from pyrobound.compiler.neural import Perceptron, normal
from pyrobound.compiler.neural_columns import encode, straight_through
from pyrobound.graphs.identify import hedge
from pyrobound.manski.outer import widest
from pyrobound.neural.loop import Game, Iterate, Settings, Training, TrainingLoop, one_end
from pyrobound.problem import Problem
from pyrobound.solution import ENDS, SIGNS, End, Interval, Solution

__all__ = ["PaperSearch", "Schedule"]

NO_GUARANTEE = (
    "This is the procedure of Hu et al. (2021), and its result carries no guarantee: the width depends on the "
    "networks, the slack and the length of training, and the interval can miss effects that the data allow."
)
PUBLISHED = Settings(
    updates=10,  # half of one of the authors' epochs, so that feasible iterates are found sooner
    rounds=400,  # about twice what the paper's nonlinear model needs
    slack=0.001,  # as in the paper
    optimiser=torch.optim.RMSprop,
    rate=1e-3,  # at the authors' 3e-4, the ends are still moving when the default schedule stops
    warm_up=False,
    multiplier=0.1,  # this and the next three are as in the authors' code
    multiplier_rate=5e-5,
    relative=False,
    query_share=0.1,
    # The clipped gradient is proportional to the multiplier, so training would stop at zero.
    multiplier_limits=(0.001, float("inf")),
)
# The authors' code pairs a clip of 0.02 with a slack of 0.00014. The distance grows as the cube of the clip, so this
# clip gives the paper's slack the same meaning.
WEIGHT_CLIP = 0.04
# With plain ReLUs and clipped weights, all of a critic's units can die, and then every model counts as feasible.
CRITIC_LEAK = 0.2
# A critic that is no faster than the model chases it in circles, most of all on discrete data.
CRITIC_RATE = 5e-3
# Updates of the critic alone before a check, so that a model cannot pass because its critic lags behind.
CATCH_UP = 10


@dataclass(frozen=True)
class Schedule:
    """How long each end is trained. A round is `updates` mini-batches, and then one check of the fit."""

    settling: int = 50  # rounds before any iterate counts, for the critic's loss to become stable
    iterates: int = 50  # feasible iterates that make an end, as in the paper
    rounds: int = PUBLISHED.rounds
    updates: int = PUBLISHED.updates
    batch: int = 512  # as in the authors' code
    units: int = 4096  # for a check; the authors' code uses 2000

    def __post_init__(self) -> None:
        for field in fields(self):
            value, least = getattr(self, field.name), 0 if field.name == "settling" else 1
            if not isinstance(value, int) or value < least:
                raise ValueError(f"The schedule has {field.name}={value!r}. Give a whole number, {least} or more.")


_DEFAULT_SCHEDULE = Schedule()


class PaperGame(Game):
    batched = False  # the decoder's rule for its gradient is slower under `vmap` than two runs are

    def __init__(self, problem: Problem, schedule: Schedule) -> None:
        super().__init__()
        data, self.generator = problem.data, torch.Generator().manual_seed(problem.seed)
        self.model, self.expression, self.batch = paper_model(problem), problem.expression, schedule.batch
        self.unit, self.checked = (
            data.columns[problem.outcome].spread,
            self.model.draw_latents(schedule.units, problem.seed),
        )
        self.rows = self._features({name: torch.tensor(column) for name, column in data.values.items()})
        self.weight = torch.tensor(data.weight)
        # In a list, so that they are not among the weights which the loop searches.
        sizes = [self.rows.shape[1], HIDDEN_UNITS, HIDDEN_UNITS, 1]
        self.critics = [Perceptron(sizes, self.generator, CRITIC_LEAK) for _ in ENDS]
        self.critic_weights = [weight for critic in self.critics for weight in critic.parameters()]
        self.ascent = torch.optim.RMSprop(self.critic_weights, CRITIC_RATE, maximize=True, foreach=True)
        self.cumulative = self.weight.cumsum(0)[:-1]
        self._clip()

    def _features(self, values: Tensors) -> torch.Tensor:
        return torch.cat([encode(column, values[name]) for name, column in self.model.columns.items()], dim=-1)

    def units(self, checking: bool) -> Tensors:
        if checking:
            return self.checked
        return {each.name: normal(self.generator, self.batch, each.size) for each in self.model.latents}

    def forward(self, units: Tensors, side: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return unit_values(self.model, units, self.expression).mean(), self._features(replay(self.model, units))

    def distance(self, shown: torch.Tensor, checking: bool) -> torch.Tensor:
        if not checking:
            real = self._draw()
            # The critic has just been fitted to this batch, so its figure from before that step is the fair one.
            return straight_through(self._ascend(real, shown.detach()), self._gaps(real, shown))
        for _ in range(CATCH_UP):
            self._ascend(self._draw(), shown[:, torch.randint(shown.shape[1], (self.batch,), generator=self.generator)])
        pairs = zip(self.critics, shown, strict=True)
        return torch.stack([self.weight.float() @ at(self.rows)[:, 0] - at(own).mean() for at, own in pairs]).abs()

    def _draw(self) -> torch.Tensor:
        places = torch.rand(self.batch, generator=self.generator, dtype=torch.float64)
        return self.rows[torch.searchsorted(self.cumulative, places)]

    def _gaps(self, real: torch.Tensor, shown: torch.Tensor) -> torch.Tensor:
        scores = (critic(torch.stack([real, own])) for critic, own in zip(self.critics, shown, strict=True))
        return torch.stack([(each[0] - each[1]).mean() for each in scores])

    def _ascend(self, real: torch.Tensor, shown: torch.Tensor) -> torch.Tensor:
        self.ascent.zero_grad()
        with torch.enable_grad():
            (gaps := self._gaps(real, shown)).sum().backward()
        self.ascent.step()
        self._clip()
        return gaps

    def _clip(self) -> None:
        for weight in self.critic_weights:
            weight.data.clamp_(-WEIGHT_CLIP, WEIGHT_CLIP)


class PaperSearch:
    """Each step is one round for both ends.

    >>> import pandas as pd
    >>> from pyrobound.construction import Source
    >>> from pyrobound.query.shorthands import ace
    >>> frame = pd.DataFrame({"x": [0, 0, 1, 1, 1], "y": [0, 1, 0, 1, 1]})
    >>> problem = Source("x -> y; x <-> y", frame, sharing="component").pose(ace("x", "y"))
    >>> search = PaperSearch(problem, Schedule(settling=0, rounds=2, updates=2))
    >>> while not search.step().done:
    ...     pass
    >>> search.solution("finished").status
    'unchecked'
    """

    def __init__(self, problem: Problem, schedule: Schedule = _DEFAULT_SCHEDULE) -> None:
        _refuse_missing_outcomes(problem)
        self.problem, self.schedule, self._game = problem, schedule, PaperGame(problem, schedule)
        counts = {name: getattr(schedule, name) for name in ("settling", "updates", "rounds")}
        self._loop = TrainingLoop(self._game, replace(PUBLISHED, **counts))

    def _feasible(self, end: End) -> list[Iterate]:
        return self._loop.feasible(end)[: self.schedule.iterates]

    @property
    def _done(self) -> bool:
        collected = all(len(self._feasible(end)) == self.schedule.iterates for end in ENDS)
        return collected or self._loop.rounds >= self.schedule.rounds

    def step(self) -> Training:
        if not self._done:
            self._loop.round()
        stage = "settling" if self._loop.rounds <= self.schedule.settling else "collecting"
        return self._loop.report(stage, self._answer(), self._done)

    def solution(self, stopped: str) -> Solution:
        """The answer so far. An end with no feasible iterate is that of the no-assumptions interval."""
        problem = self.problem
        models = {end: self._witness(end) for end in ENDS}
        effects = {end: measure(model, problem.encoded, problem.seed).value for end, model in models.items()}
        answer = self._answer().hull(*(Interval(effects[end], effects[end]) for end in ENDS if self._feasible(end)))
        # Nothing stops the two searches from crossing, above all when the effect is identified.
        least, most = sorted(ENDS, key=effects.__getitem__)
        return Solution(
            answer=answer,
            inner=Interval(effects[least], effects[most]),
            outer=widest(problem).hull(answer),
            status="unchecked",
            stopped=stopped,
            witness={"lower": models[least], "upper": models[most]}.__getitem__,
            identified=hedge(problem.graph, problem.treatment, [problem.outcome]) is None,
            sampling=_no_sampling,
            ranges_used=() if all(map(self._feasible, ENDS)) else (problem.outcome,),
            notes=(NO_GUARANTEE, *filter(None, map(self._shortfall, ENDS))),
        )

    def _answer(self) -> Interval:
        ends = widest(self.problem)._asdict()
        for end in ENDS:
            if effects := [iterate.value for iterate in self._feasible(end)]:
                ends[end] = float(np.mean(effects) + SIGNS[end] * np.std(effects))
        return Interval(**ends).hull()

    def _witness(self, end: End) -> CausalModel:
        """A copy of the feasible iterate whose effect is nearest to their mean, or else of the model as it stands."""
        weights = one_end(self._loop.weights, end)
        if iterates := self._feasible(end):
            mean = np.mean([iterate.value for iterate in iterates])
            weights = min(iterates, key=lambda iterate: abs(iterate.value - mean)).weights
        self._game.load_state_dict(weights)
        return copy.deepcopy(self._game.model).requires_grad_(False)

    def _shortfall(self, end: End) -> str:
        found, wanted = len(self._feasible(end)), self.schedule.iterates
        if not found:
            return (
                f"The search for the {end} bound found no feasible iterate, so it is the no-assumptions bound, and its "
                "witness need not fit the data."
            )
        return f"The {end} bound rests on {found} of {wanted} feasible iterates." if found < wanted else ""


def _refuse_missing_outcomes(problem: Problem) -> None:
    missing = np.isnan(problem.data.values[problem.outcome])
    if missing.any():
        raise ValueError(
            f"The outcome {problem.outcome!r} is missing in {problem.data.weight[missing].sum():.2%} of the data, and "
            "engine='paper' needs complete rows. Use engine='auto', which widens the bounds for missing outcomes."
        )


def _no_sampling(noise: object) -> NoReturn:
    raise ValueError("engine='paper' carries no guarantee, so it has no sampling error to draw. Use engine='auto'.")
