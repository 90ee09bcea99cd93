"""What every engine takes: a graph, data, a query and assumptions."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from pyrobound.assumptions import ANY, Assumption, Mismeasured, Restrictions, restrictions_of
from pyrobound.data import Data, Sample
from pyrobound.graphs.mixed import Graph
from pyrobound.model import Reading
from pyrobound.nuisance.folds import CrossFitting
from pyrobound.query import Expression, Mean, Query, Var, summands
from pyrobound.query.expressions import factors, monomials
from pyrobound.query.spans import span
from pyrobound.solution import Interval

if TYPE_CHECKING:
    from pyrobound.nuisance.means import ConditionalMean  # it loads torch, which checking a graph does not need


@dataclass(frozen=True)
class Contrast:
    """A weighted sum of one outcome's means under two doses of one treatment. A weight may be zero."""

    treatment: str
    outcome: str
    doses: tuple[float, float]
    weights: tuple[float, float]
    constant: float


@dataclass(eq=False)
class Trials:
    """What the means that one root search bounds have in common."""

    dichotomised: str | None = None  # an outcome of which they see only whether it passes a threshold
    pilots: list[ConditionalMean] = field(default_factory=list)  # regressions of events, which nearby events borrow
    unreplayed: bool = False  # a programme has not replayed its witnesses, so the search must replay those it keeps
    level: float | None = None  # that of the quantile, if the search is for one
    distribution: Any = None  # the outcome's `MeanAndResidual`, if the closed form of `Sensitivity` has fitted it


@dataclass(frozen=True, eq=False)
class Problem:
    """`graph` is the latent projection of the graph that was read. `data` holds the rows of all the `samples`."""

    reading: Reading
    graph: Graph
    data: Data
    samples: tuple[Sample, ...]
    query: Query  # in the user's labels, for showing
    encoded: Query  # in numbers and codes
    assumptions: tuple[Assumption, ...]
    rangeless: frozenset[str]  # the variables that have no default range
    fitting: CrossFitting
    refuted: str = ""  # a declared range that the data leave; they have then been clipped to it
    device: str = "cpu"
    # The parts of one query, such as the trials of a ratio, share their programmes here.
    programmes: dict[Hashable, Any] = field(default_factory=dict, repr=False)
    subsample: str = ""  # the note on the rows, if a time limit left room for only some
    trials: Trials | None = None  # if this is one trial of a root search

    @property
    def seed(self) -> int:
        return self.fitting.seed

    @cached_property
    def restrictions(self) -> Restrictions:
        return restrictions_of(self.assumptions)

    @property
    def expression(self) -> Expression:
        """What an engine bounds the mean of. Conditions and ratios have been taken apart before it is asked."""
        assert isinstance(self.encoded, Mean)
        assert self.encoded.given is None
        return self.encoded.expression

    @property
    def limits(self) -> list[Expression]:
        """Expressions whose means are at most zero. Comparisons, too, have been taken apart by then."""
        return [mean.expression for excess in self.restrictions.excesses for mean in excess.means()]

    @property
    def proxies(self) -> frozenset[str]:
        """The records of mismeasured variables that are nodes of the stated graph. Their edges are not used."""
        named = (each.proxy for each in self.assumptions if isinstance(each, Mismeasured))
        return frozenset(self.reading.graph.nodes).intersection(named)

    @property
    def unreplayed(self) -> bool:
        return self.trials is not None and self.trials.unreplayed

    def in_trials(self) -> Problem:
        """The problem as a root search poses it. A search within another shares its trials."""
        return self if self.trials else replace(self, trials=Trials())

    def asking(self, expression: Expression) -> Problem:
        return replace(self, encoded=Mean(expression))

    def assuming(self, wanted: Callable[[Assumption], bool]) -> Problem:
        """The problem with only some of its assumptions."""
        kept = tuple(filter(wanted, self.assumptions))
        return self if len(kept) == len(self.assumptions) else replace(self, assumptions=kept)

    def without(self, assumption: Assumption) -> Problem:
        """The problem as if this had not been stated, so that a default range may come back."""
        rest = self.assuming(lambda each: each is not assumption)
        found = rest.restrictions
        return replace(rest, rangeless=self.rangeless & {*found.linear, *found.additive, *found.kept}, programmes={})

    def with_data(self, data: Data) -> Problem:
        """The same study, randomised as it was, with its rows reweighted or rewritten."""
        return replace(self, data=data, samples=(Sample(data, self.samples[0].randomized),), programmes={})

    def on(self, data: Data, graph: Graph) -> Problem:
        """The problem on one table that was only observed."""
        return replace(self, data=data, samples=(Sample(data),), graph=graph)

    @property
    def one_sample(self) -> bool:
        """Whether the data are one observed sample of the population, with no selection or errors in its records."""
        restrictions, several = self.restrictions, len(self.samples) > 1
        return not (several or self.samples[0].randomized or restrictions.selected or restrictions.error_rates)

    @property
    def plain(self) -> bool:
        """Whether the data are one observed sample of the population, in which only an outcome can be missing."""
        gaps = self.samples[0].data.incomplete.intersection(self.graph.observed)
        return self.one_sample and (not gaps or (self.contrast is not None and gaps == {self.outcome}))

    @cached_property
    def contrast(self) -> Contrast | None:
        """The query as a contrast, if it is one, however it was spelled."""
        if not isinstance(self.encoded, Mean) or self.encoded.given is not None:
            return None
        weights, names, constant = dict[float, float](), set(), 0.0
        for weight, part in summands(self.expression):
            if not isinstance(part, Expression):
                constant += weight
            elif isinstance(part, Var) and len(part.settings) == 1 and not isinstance(part.settings[0][1], Expression):
                ((treatment, dose),) = part.settings
                weights[dose] = weights.get(dose, 0.0) + weight
                names.add((treatment, part.name))
            else:
                return None
        if len(names) != 1 or len(weights) > 2 or not any(weights.values()):
            return None
        ((treatment, outcome),) = names
        if len(weights) == 1:
            values = self.data.values[treatment]
            others = np.flatnonzero(~np.isin(values, list(weights)) & ~np.isnan(values))
            if not len(others):
                return None
            weights[float(values[others[self.data.weight[others].argmax()]])] = 0.0
        if sum(weights.values()) and outcome not in self.graph.descendants(treatment):
            return None
        first, second = sorted(weights, key=lambda dose: -weights[dose])
        return Contrast(treatment, outcome, (first, second), (weights[first], weights[second]), constant)

    @property
    def effect(self) -> Contrast:
        if self.contrast is None:
            raise ValueError(
                f"This engine bounds average causal effects, and {self.query} is not one. Use engine='auto'."
            )
        return self.contrast

    @property
    def treatment(self) -> str:
        return self.effect.treatment

    @property
    def outcome(self) -> str:
        return self.effect.outcome

    @property
    def doses(self) -> tuple[float, float]:
        return self.effect.doses

    @cached_property
    def outcomes(self) -> tuple[str, ...]:
        """The variables whose values the query looks at."""
        return tuple(dict.fromkeys(each.name for each in self.encoded.variables()))

    @cached_property
    def treatments(self) -> frozenset[str]:
        """The variables that the query sets."""
        return frozenset(self.settings)

    @property
    def settings(self) -> dict[str, list[float]]:
        """The levels that the query sets each treatment to."""
        found = [setting for each in self.encoded.variables(nested=True) for setting in each.settings]
        return {name: [at for key, at in found if key == name and not isinstance(at, Expression)] for name, _ in found}

    @cached_property
    def relevant(self) -> frozenset[str]:
        """The query's variables and their causes."""
        return self.graph.ancestors(*self.encoded.named)

    @cached_property
    def involved(self) -> frozenset[str]:
        """Those, with the variables of the comparisons and their causes."""
        return self.relevant.union(*(self.graph.ancestors(*each.named) for each in self.restrictions.excesses))

    @cached_property
    def moved(self) -> frozenset[str]:
        """The variables whose equations the query runs at other inputs."""
        return self.relevant & self.graph.descendants(*self.graph.children(*self.treatments))

    @cached_property
    def changed(self) -> frozenset[str]:
        """Those, and the treatments."""
        return self.moved | self.treatments

    def is_exogenous(self, parent: str, variable: str) -> bool:
        """Whether `parent`, but for its edge into `variable`, would be an instrument given the other covariates."""
        graph, outcomes = self.graph, self.moved.intersection(self.outcomes)
        edges = [(parent, variable), *((name, child) for name in self.treatments for child in graph.children(name))]
        others = self.relevant - graph.descendants(*self.treatments) - {parent}
        return bool(outcomes) and graph.subgraph(graph.observed, without=edges).separated([parent], outcomes, others)

    @cached_property
    def spread(self) -> float:
        """A rough unit for a single mean: the size of its largest term, in which an event counts as one."""
        sizes = [
            abs(weight) * math.prod(self.data.columns[at.name].spread for at in factors(part) if isinstance(at, Var))
            for weight, part in monomials(self.expression)
            if isinstance(part, Expression)
        ]
        return max(sizes, default=0) or 1.0

    def range(self, name: str) -> Interval:
        """The declared range, or else the default one."""
        column = self.data.columns[name]
        default = (min(column.low, 0.0), math.inf) if name in self.restrictions.censored else (column.low, column.high)
        default = ANY if name in self.rangeless else default
        return Interval(*self.restrictions.ranges.get(name, default))

    def span(self, expression: Expression) -> Interval:
        """All that the ranges let an expression be."""
        return Interval(*map(float, span(expression, lambda each: self.range(each.name))))

    def finite_range(self, name: str) -> Interval:
        """The range, with a stand-in beyond the data for an end that is infinite."""
        column, (low, high) = self.data.columns[name], self.range(name)
        reach = column.high - column.low or 1.0
        return Interval(
            low if math.isfinite(low) else column.low - reach, high if math.isfinite(high) else column.high + reach
        )
