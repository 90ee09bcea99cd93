"""The distribution of some variables under an intervention, where the graph identifies it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from pyrobound.data import Data, Floats, Ints, Units, Values, stream
from pyrobound.fitting.influence import ForwardRun
from pyrobound.fitting.kernels import Branches, Kernel, fit_kernel
from pyrobound.fitting.overlap import NEAR_VIOLATION, trusted_grade
from pyrobound.graphs.factors import causal_order, factorise
from pyrobound.graphs.identify import descent, factors
from pyrobound.graphs.mixed import Graph
from pyrobound.inference.errors import InfluenceFunction
from pyrobound.nuisance.folds import CrossFitting

# A nested formula refits on rows simulated from the step before. If the data leave more than this share of those
# rows unknown, the refit would be biased, and the formula is not used.
MOST_UNKNOWN = 1e-3


class NoOverlap(Exception):
    """The data lack combinations of values that the formula needs."""


@dataclass(frozen=True, eq=False)
class Experiment:
    """What a trial at one dose would show: weighted rows, which are NaN where the data do not say."""

    values: Values
    weight: Floats


@dataclass(frozen=True, eq=False)
class Pass:
    """A chain that starts from the rows of some data, once for each of some doses. `cell` is each row's unit."""

    data: Data
    cell: Ints
    run: ForwardRun

    @classmethod
    def of(cls, data: Data, kernels: Sequence[Kernel], seed: int, doses: Mapping[str, Sequence[float]]) -> Pass:
        roots = {name for kernel in kernels for name in kernel.reads} - {*doses, *(each.variable for each in kernels)}
        first, cell = data.cells(roots)
        unit = np.tile(np.arange(len(first)), max(map(len, doses.values()), default=1))
        starts = {name: data.values[name][first][unit] for name in roots}
        starts |= {name: np.repeat(levels, len(first)) for name, levels in doses.items()}
        return cls(data, cell, ForwardRun(kernels, starts, unit, np.bincount(cell, data.weight)[unit, None], seed))

    def of_rows(self, branches: Branches, paid: Floats) -> InfluenceFunction:
        return InfluenceFunction.of_mean(
            self.data, np.bincount(self.run.unit[branches.start], branches.weight * paid)[self.cell]
        )

    def handed_back(self, error: InfluenceFunction, simulated: Units) -> InfluenceFunction:
        """An error in the rows that this pass simulated, as one in the rows and the distributions that it ran on."""
        if simulated not in error.scores:
            return error
        branches, scores = self.run.stages[-1], dict(error.scores)
        paid = scores.pop(simulated) / np.maximum(branches.weight * self.run.weight[branches.start, 0], 1e-300)
        return (
            replace(error, scores=scores) + self.of_rows(branches, paid) + self.run.errors(lambda _: paid[:, None])[0]
        )


@dataclass(frozen=True, eq=False)
class Formula:
    """An experiment for each dose, and every kernel that went into them."""

    experiments: tuple[Experiment, ...]
    kernels: tuple[Kernel, ...]
    exact: bool
    last: Pass
    seen: Callable[[Branches], tuple[Values, Ints]]  # the outcomes that branches show, and the place of their doses
    simulations: tuple[tuple[Pass, Units], ...]

    def error(self, gain: Callable[[int, Values], Floats]) -> InfluenceFunction:
        """The error of a sum of means over the experiments. `gain` takes an experiment's place and its rows."""

        def payoff(branches: Branches) -> Floats:
            (values, arm), paid = self.seen(branches), np.zeros((len(branches.start), 1))
            for place in np.unique(arm):
                paid[arm == place, 0] = gain(place, {name: column[arm == place] for name, column in values.items()})
            return paid

        branches = self.last.run.stages[-1]
        error = self.last.of_rows(branches, payoff(branches)[:, 0]) + self.last.run.thinned().errors(payoff)[0]
        for earlier, simulated in reversed(self.simulations):
            error = earlier.handed_back(error, simulated)
        return error


def apply_formula(
    graph: Graph, data: Data, treatment: str, doses: Sequence[float], outcomes: Sequence[str], settings: CrossFitting
) -> Formula:
    """Follow the ID algorithm, with a kernel for each conditional distribution in its answer."""
    groups, affected = factors(graph, treatment, outcomes), graph.descendants(treatment)
    # Whole c-factors upstream of everything else keep their joint distribution, so the data's own rows stand for them.
    fitted = [group for group in groups if group & affected]
    while later := [g for g in groups if g not in fitted and graph.parents(*g) & frozenset().union(*fitted)]:
        fitted += later
    order, used, exact = causal_order(graph, list(data.columns)), list[Kernel](), True
    final, simulations, seed = dict[str, Kernel](), [], settings.seed
    for group in sorted(fitted, key=lambda group: min(map(order.index, group))):
        chain, source, rows = descent(graph, group), graph, data
        for ancestors, component in zip(chain[1::2], chain[2::2], strict=True):
            part = source.subgraph(source.ancestors(*ancestors))
            moved = graph.descendants(treatment, *component) - component
            # Every member is fitted given these, so that no root is taken to be independent of the others.
            upstream = graph.parents(*component) - moved - component - frozenset().union(*fitted)
            kernels = [
                fit_kernel(rows, factor.variable, factor.given | upstream, settings, moved=moved)
                for factor in factorise(part, [node for node in order if node in part.observed], component)
            ]
            used += kernels
            if component != group:
                earlier = Pass.of(rows, kernels, seed, {})
                rows, sampled = _simulate(earlier)
                simulations.append((earlier, rows.units))
                source, exact = graph.with_inputs(component), exact and not sampled
        final |= {kernel.variable: kernel for kernel in kernels}

    last = Pass.of(data, [final[node] for node in order if node in final], seed, {treatment: doses})
    branches = last.run.stages[-1]
    weight = branches.weight * last.run.weight[branches.start, 0]
    near_violation = np.bincount(branches.start // (last.cell.max() + 1), weight * (branches.doubt == NEAR_VIOLATION))
    seen = functools.partial(_seen, treatment, doses, outcomes, trusted_grade(near_violation.max()))
    values, arm = seen(branches)
    experiments = [
        Experiment({name: column[arm == place] for name, column in values.items()}, weight[arm == place])
        for place in range(len(doses))
    ]
    return Formula(tuple(experiments), tuple(used), exact and branches.exact, last, seen, tuple(simulations))


def _seen(
    treatment: str, doses: Sequence[float], outcomes: Sequence[str], trusted: int, branches: Branches
) -> tuple[Values, Ints]:
    values = {name: np.where(branches.doubt > trusted, np.nan, branches.values[name]) for name in outcomes}
    return values, (branches.values[treatment][:, None] == doses).argmax(1)


def _simulate(earlier: Pass) -> tuple[Data, bool]:
    """Rows in which only these kernels' variables depend on anything, and whether any had to be sampled."""
    data, seed, branches = earlier.data, earlier.run.seed, earlier.run.stages[-1]
    weight = branches.weight * earlier.run.weight[branches.start, 0]
    known = branches.doubt <= trusted_grade(weight @ (branches.doubt == NEAR_VIOLATION))
    if weight @ ~known > MOST_UNKNOWN:
        raise NoOverlap
    columns = {name: data.columns[name] for name in data.ordered(branches.values)}
    first_half = stream(seed, "halves").integers(2, size=len(weight)).astype(float)
    units = Units(weight * data.size, data.units.rows_per_unit)
    simulated = Data(columns, branches.values, weight, first_half, data.size, units, np.arange(len(weight)))
    return simulated.where(known & (weight > 0)), not (branches.exact and known.all())
