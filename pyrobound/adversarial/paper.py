"""The procedure of Hu, Wu, Zhang and Wu (2021), as published. Its answer carries no guarantee."""

from __future__ import annotations

import copy
from dataclasses import dataclass
from typing import NoReturn

import numpy as np
import torch

from pyrobound.adversarial.paper_game import SLACK, CriticSample, Game, Schedule, effect
from pyrobound.compiler.model import CausalModel
from pyrobound.compiler.neural import compile_neural
from pyrobound.graphs.identify import hedge
from pyrobound.manski.search import widest
from pyrobound.problem import Problem
from pyrobound.solution import ENDS, End, Interval, Progress, Solution

__all__ = ["PaperSearch", "Schedule"]

NO_GUARANTEE = (
    "This is the procedure of Hu et al. (2021), and its result carries no guarantee: the width depends on the "
    "networks, the slack and the length of training, and the interval can miss effects that the data allow."
)
# Enough evenly spread units that a witness's effect is known to about a thousandth of the outcome's spread.
WITNESS_UNITS = 2**15

_SIGNS: dict[End, float] = {"lower": 1.0, "upper": -1.0}
_DEFAULT_SCHEDULE = Schedule()


@dataclass(frozen=True)
class _Iterate:
    effect: float
    weights: dict[str, torch.Tensor]


class PaperSearch:
    """Trains one model for each end, in turns. An end is the mean of its feasible iterates, widened by their deviation.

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
        self.problem, self.schedule = problem, schedule
        sample, generator = CriticSample.of(problem), torch.Generator().manual_seed(problem.seed)
        self._games = {end: Game(problem, sample, self._compile(), _SIGNS[end], generator) for end in ENDS}
        self._units = self._games["lower"].model.draw_latents(schedule.units, problem.seed)
        self._rounds = dict.fromkeys(ENDS, 0)
        self._feasible: dict[End, list[_Iterate]] = {end: [] for end in ENDS}

    def step(self) -> Progress:
        """One round of training, for the unfinished end that has had fewer."""
        if unfinished := self._unfinished():
            with torch.enable_grad():
                self._play(min(unfinished, key=self._rounds.__getitem__))
        settling = max(self._rounds.values()) <= self.schedule.settling
        return Progress("settling" if settling else "collecting", self._answer(), done=not self._unfinished())

    def solution(self, stopped: str) -> Solution:
        """The answer so far. An end with no feasible iterate is that of the no-assumptions interval."""
        problem = self.problem
        models = {end: self._witness(end) for end in ENDS}
        units = models["lower"].draw_latents(WITNESS_UNITS, problem.seed)
        with torch.no_grad():
            effects = {end: float(effect(problem, model, units)) for end, model in models.items()}
        answer = self._answer().hull(*(Interval(effects[end], effects[end]) for end in ENDS if self._feasible[end]))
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
            ranges_used=() if all(self._feasible.values()) else (problem.outcome,),
            notes=(NO_GUARANTEE, *filter(None, map(self._shortfall, ENDS))),
        )

    def _compile(self) -> CausalModel:
        return compile_neural(self.problem.graph, self.problem.data, self.problem.restrictions, seed=self.problem.seed)

    def _unfinished(self) -> list[End]:
        schedule = self.schedule
        return [
            end for end in ENDS if len(self._feasible[end]) < schedule.iterates and self._rounds[end] < schedule.rounds
        ]

    def _play(self, end: End) -> None:
        game, schedule = self._games[end], self.schedule
        for _ in range(schedule.updates):
            game.update(schedule.batch)
        if self._rounds[end] >= schedule.settling and game.distance(self._units, schedule.batch) <= SLACK:
            with torch.no_grad():
                value = float(effect(self.problem, game.model, self._units))
            self._feasible[end].append(_Iterate(value, copy.deepcopy(game.model.state_dict())))
        self._rounds[end] += 1

    def _answer(self) -> Interval:
        ends = widest(self.problem)._asdict()
        for end, iterates in self._feasible.items():
            if effects := [iterate.effect for iterate in iterates]:
                ends[end] = float(np.mean(effects) - _SIGNS[end] * np.std(effects))
        return Interval(**ends).hull()

    def _witness(self, end: End) -> CausalModel:
        """A copy of the feasible iterate whose effect is nearest to their mean, or else of the model as it stands."""
        weights = self._games[end].model.state_dict()
        if iterates := self._feasible[end]:
            mean = np.mean([iterate.effect for iterate in iterates])
            weights = min(iterates, key=lambda iterate: abs(iterate.effect - mean)).weights
        model = self._compile()
        model.load_state_dict(weights)
        return model.requires_grad_(False)

    def _shortfall(self, end: End) -> str:
        found, wanted = len(self._feasible[end]), self.schedule.iterates
        if not found:
            return (
                f"The search for the {end} end found no feasible iterate, so that end is the one that needs no "
                "assumptions, and its witness need not fit the data."
            )
        return f"The {end} end rests on {found} of {wanted} feasible iterates." if found < wanted else ""


def _refuse_missing_outcomes(problem: Problem) -> None:
    missing = np.isnan(problem.data.values[problem.outcome])
    if missing.any():
        raise ValueError(
            f"The outcome {problem.outcome!r} is missing in {problem.data.weight[missing].sum():.2%} of the data, and "
            "engine='paper' needs complete rows. Use engine='auto', which widens the bounds for missing outcomes."
        )


def _no_sampling(noise: object) -> NoReturn:
    raise ValueError("engine='paper' carries no guarantee, so it has no sampling error to draw. Use engine='auto'.")
