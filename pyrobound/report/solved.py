"""A result that still has its problem and its data."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np

from pyrobound.compiler.model import CausalModel
from pyrobound.compiler.neural import NeuralModel
from pyrobound.compiler.tabulated import Population, tabulate, worlds_of
from pyrobound.data import Data
from pyrobound.estimated.rare import possible
from pyrobound.inference.joining import Within
from pyrobound.inference.margins import Margins
from pyrobound.inference.noise import Noise, Sampling
from pyrobound.isolation import isolated
from pyrobound.problem import Problem
from pyrobound.query import Query
from pyrobound.report import binding, plots
from pyrobound.report.bounds import Bounds, Refuted
from pyrobound.report.diagnostics import Diagnostics
from pyrobound.report.narrowing import Candidates, Narrowing, narrowing
from pyrobound.report.posterior import CHAINS, Posterior, as_tree, predictive_groups
from pyrobound.report.subgroups import SubgroupBounds
from pyrobound.report.summary import LEVEL, Summary, list_assumptions, summarise
from pyrobound.report.verification import Verification, verify
from pyrobound.solution import End, Interval, Progress, Solution
from pyrobound.subgroups.cells import Bins

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# A posterior's draws are held in memory, and a table's each take a solve.
MOST_DRAWS = 1_000_000
# The units of a witness that a plot shows.
PLOTTED_UNITS = 20_000


@dataclass(frozen=True, eq=False, repr=False)
class Solved(Bounds):
    _problem: Problem
    _solution: Solution
    _history: tuple[Progress, ...]
    _again: Callable[[Problem], Solution] | None  # solves another problem in the same way

    @classmethod
    def of(
        cls,
        problem: Problem,
        solution: Solution,
        history: Sequence[Progress] = (),
        again: Callable[[Problem], Solution] | None = None,
    ) -> Solved:
        return cls(
            str(problem.query),
            *solution.answer,
            solution.inner,
            solution.outer,
            solution.status,
            solution.proven,
            solution.stopped,
            solution.identified,
            problem.reading.graph,
            list_assumptions(problem, solution),
            {name: problem.data.columns[name].describe() for name in problem.graph.observed},
            solution.notes,
            problem,
            solution,
            tuple(history),
            again,
        )

    @classmethod
    def unless_refuted(
        cls,
        problem: Problem,
        solution: Solution,
        history: Sequence[Progress] = (),
        again: Callable[[Problem], Solution] | None = None,
    ) -> Solved:
        """The result, or a `Refuted` error that holds it as the nearest."""
        if contradicted := problem.refuted or solution.refuted:
            raise Refuted(contradicted, partial(cls.of, problem, solution, again=again))
        return cls.of(problem, solution, history, again)

    def _solve(self, problem: Problem) -> Solution:
        assert self._again
        return self._again(problem)

    def _report(self, problem: Problem, solution: Solution) -> Solved:
        """The result of another problem, or the error that `bound` would raise."""
        result = Solved.unless_refuted(problem, solution, again=self._again)
        solution.require_used()
        return result

    def by(self, *covariates: str, bins: Bins = None) -> SubgroupBounds:
        if self.status == "unchecked":
            raise ValueError("engine='paper' bounds only the average over all the units. Use engine='auto'.")
        return SubgroupBounds(self, covariates, bins)

    @cached_property
    def slack(self) -> tuple[str, ...]:
        return binding.slack(self._problem, self._solution, self._solve, self._tolerance)

    @cached_property
    def diagnostics(self) -> Diagnostics:
        return Diagnostics(self._problem, self._solution)

    def narrowing(self, candidates: Candidates | None = None) -> Narrowing:
        return narrowing(self, self._problem, self._solution, candidates, lambda at: self._report(at, self._solve(at)))

    @property
    def _interval(self) -> Interval | None:
        return None if self.status == "unchecked" else self.confidence(LEVEL)

    @property
    def _tolerance(self) -> float:
        return binding.tolerance(self._problem, self._solution, self._interval)

    @property
    def _posed(self) -> Problem:
        return self._problem

    @property
    def _sampling(self) -> Sampling:
        return Within(self._solution.sampling, possible(self._problem).hull(self._solution.answer))

    @cached_property
    def _margins(self) -> Margins:
        with isolated():
            return Margins.of(self._solution.answer, self._sampling, self._problem.seed)

    @cached_property
    def _summary(self) -> Summary:
        with isolated():
            return summarise(self._problem, self._solution, self._interval, self.diagnostics, bool(self._again))

    @cached_property
    def _full_summary(self) -> Summary:
        problem, solution, again = self._problem, self._solution, self._again
        if not (again and binding.is_quick(problem, solution)):
            return self._summary
        found = self.slack, binding.on_extremes(problem, solution, again, self._tolerance)
        with isolated():
            return summarise(problem, solution, self._interval, self.diagnostics, True, *found)

    @property
    def _asked(self) -> Query:
        """The query that the witnesses answer."""
        return self._problem.encoded if self._solution.restated is None else self._solution.restated

    def _rows(self, end: End) -> Data:
        """The rows that a witness reproduces."""
        return self._solution.rows.get(end) or self._problem.samples[0].data

    def _witness(self, end: End) -> CausalModel:
        with isolated():
            return self._solution.witness(end)

    def _stored(self, end: End) -> Population | NeuralModel:
        if isinstance(model := self.witness(end), NeuralModel):
            return model
        with isolated():
            return tabulate(model, [self._problem.encoded, self._asked], self._problem.seed)

    def posterior(self, draws: int = 1000) -> Posterior:
        if not isinstance(draws, Integral) or not CHAINS <= draws <= MOST_DRAWS:
            raise ValueError(f"draws={draws!r} is not a whole number from {CHAINS} to {MOST_DRAWS:,}. Give one.")
        with isolated():
            return Posterior(self.query, *self._sampling(Noise(draws, self._problem.seed, cautious=False)))

    def to_arviz(self, draws: int = 1000, witness: End | None = None) -> Any:
        with isolated():
            groups = (
                predictive_groups(self.witness(witness), self._rows(witness), self._problem.seed) if witness else {}
            )
        return as_tree(self.posterior(draws).variables(), groups)

    def verify(self) -> Verification:
        with isolated():
            return verify(self._problem, self._solution)

    def baselines(self, level: float = 0.95) -> Any:
        from pyrobound.estimators import baselines  # few results need these

        problem, contrast = self._problem, self._problem.contrast
        if contrast is None or contrast.weights != (1, -1) or contrast.constant or len(problem.samples) > 1:
            raise ValueError(f"The baselines estimate an average effect from one sample, and {self.query} is not one.")
        graph, levels = problem.graph.intervened(problem.samples[0].randomized), np.array(contrast.doses)
        treated, control = problem.data.columns[contrast.treatment].labels(levels)
        return baselines(graph, problem.data, contrast.treatment, contrast.outcome, treated, control, level=level)

    def plot_witness(self, end: End, variable: str | None = None, ax: Axes | None = None) -> Axes:
        model, data, name = self.witness(end), self._rows(end), variable or self._problem.outcomes[0]
        if name not in model.columns:
            raise ValueError(f"{name!r} is not a variable of the witness. Name one of {list(model.columns)}.")
        with isolated():
            worlds = worlds_of(model, [self._asked], model.draw_latents(PLOTTED_UNITS, self._problem.seed))
        shown = {f"{end} witness{world.title(model)}": world.values[name] for world in worlds if name not in world.held}
        return plots.draw_distributions(data.columns[name], data.values[name], data.weight, shown, ax)

    def plot_progress(self, ax: Axes | None = None) -> Axes:
        return plots.draw_progress([*self._history, Progress("done", self.outer, True, self.inner)], self.query, ax)
