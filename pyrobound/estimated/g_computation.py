"""G-computation (Robins, 1986): run the fitted equations forward from the data's rows.

    E f(V(a)) = E sum over v of  f(v) * product over j of p(v_j | what v_j's factor is given)

Here j runs over the variables that the intervention a changes, and the outer mean is over the rows. Each factor p
must be one that the intervention leaves alone (Tian and Pearl, 2002).
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pyrobound.compiler.calibration import Calibrated
from pyrobound.compiler.fitted import factor_kernel, row_model
from pyrobound.compiler.model import CausalModel, Part, draw_units, natural
from pyrobound.data import Floats, Ints
from pyrobound.estimated.adjustment import Adjustment
from pyrobound.fitting import held_out
from pyrobound.fitting.bias import too_faint_to_learn
from pyrobound.fitting.critic import FIT_UNITS, MOST_MISFIT, distance
from pyrobound.fitting.influence import ForwardRun
from pyrobound.fitting.kernels import Branches, Kernel, fit_kernel
from pyrobound.fitting.overlap import NEAR_VIOLATION, trusted_grade
from pyrobound.fitting.regressions import MeanAndResidual
from pyrobound.graphs.factors import Factor, causal_order, factorise, last_factor
from pyrobound.graphs.mixed import unused_name
from pyrobound.inference.errors import InfluenceFunction
from pyrobound.inference.noise import Around
from pyrobound.manski.outer import conclude, within_span
from pyrobound.nuisance.means import fills_table
from pyrobound.problem import Problem
from pyrobound.query import Var, evaluate, variables
from pyrobound.query.expressions import COMPARISONS, LOGIC, Apply, as_observed, bent, factors, monomials, product
from pyrobound.query.worlds import Copy, Worlds
from pyrobound.solution import SIGNS, End, Interval, Solution, Unsuitable, Work

Kernels = Mapping[str, Kernel]

# Stacks predict slowly. So many evenly spread branches, in all and for each start, add little to the rows' own noise.
FITTED_BRANCHES, BRANCHES_PER_START = 2**16, 8


@dataclass(frozen=True, eq=False)
class WeightedPart:
    weight: float
    part: Any
    worlds: Worlds
    moved: tuple[Copy, ...]  # the copies that need an equation, causes first
    sources: Mapping[Copy, Mapping[str, Copy]]  # what each of their factors is given
    function: Any = None  # of the last copy alone; it is fitted as an outcome, and `part` holds the other factors

    @property
    def whole(self) -> Any:
        return self.part if self.function is None else self.part * self.function

    def fitted(self, copy: Copy) -> str:
        """The name of what is fitted for this copy."""
        return (
            repr(as_observed(self.function)) if self.function is not None and copy is self.moved[-1] else copy.variable
        )

    def payoff(self, branches: Branches) -> Floats:
        paid = self.weight * evaluate(self.part, lambda each: branches.values[_key(self.worlds.of(each))])
        return paid if self.function is None else paid * branches.values[_key(self.moved[-1])]


class GComputation:
    """Raises `Unsuitable` unless each equation that the query runs can be read off the data, or is in `known`."""

    def __init__(self, problem: Problem, known: frozenset[str] = frozenset()) -> None:
        self.problem, self.known, self.factors = problem, known, dict[str, Factor]()
        self._runs: dict[WeightedPart, tuple[Kernels, tuple[ForwardRun, Ints]]] = {}  # under the last kernels
        self.order = causal_order(problem.graph, list(problem.data.columns))
        if not problem.plain or problem.data.incomplete & problem.relevant:
            raise Unsuitable("some rows are incomplete, mismeasured or unrecorded")
        self.terms = [self._term(weight, part) for weight, part in monomials(problem.expression)]

    def _term(self, weight: float, part: Any) -> WeightedPart:
        graph, worlds = self.problem.graph, Worlds(self.problem.graph, part)
        moved = [copy for copy in worlds.copies if copy.level is None and not copy.natural]
        moved.sort(key=lambda copy: self.order.index(copy.variable))
        names = frozenset(copy.variable for copy in moved)
        if len(names) < len(moved):
            raise Unsuitable("it needs the joint distribution of two potential outcomes of one variable")
        if any(not worlds.of(each).natural for copy in worlds.copies for each in variables(copy.level)):
            raise Unsuitable("a variable is set to a function of potential outcomes")
        seen = {copy.variable for copy in worlds.copies if copy.natural}
        if graph.descendants(*names) & seen:
            raise Unsuitable("it needs both the observed value and a potential outcome of one variable")
        term = WeightedPart(
            weight, part, worlds, tuple(moved), {copy: self._sources(copy, moved, worlds) for copy in moved}
        )
        if not moved or self.known or self._is_mean(term, last := moved[-1]):
            return term
        inside = [each for each in factors(part) if last in map(worlds.of, variables(each))]
        alone = all(worlds.of(each) is last for each in variables(product(inside)))
        if not alone or (
            fills_table(self.problem.data, list(self.factors[last.variable].given))
            and self.problem.data.discrete([last.variable])
        ):
            return term
        rest = [each for each in factors(part) if not any(each is other for other in inside)]
        return replace(term, part=product(rest), function=product(inside))

    def _sources(self, copy: Copy, moved: list[Copy], worlds: Worlds) -> dict[str, Copy]:
        """A factor is the same under an intervention if all its c-component's equations see one value of each input."""
        graph, name, place = self.problem.graph, copy.variable, moved.index(copy)
        earlier = self.problem.relevant - graph.descendants(*(each.variable for each in moved[place:]))
        factor, run = last_factor(graph.subgraph(earlier | {name}), name), {each.variable: each for each in moved}
        confounded = Unsuitable(f"the equation of {name} is confounded with what the query sets or reads")
        if name in self.known:
            shared = graph.descendants(*(other for each in graph.causes.values() if name in each for other in each))
            if graph.component(name) & run.keys() != {name} or any(
                at.natural and at.variable in shared for at in worlds.copies
            ):
                raise confounded
            self.factors[name] = factor
            return dict(copy.inputs)
        members = [run.get(member) or worlds.of(Var(member)) for member in sorted(factor.members)]
        pairs = {(each.variable, each) for member in members for each in (member, *member.inputs.values())}
        sources = dict(pairs | set(copy.inputs.items()))
        clash = len(sources) < len(pairs | set(copy.inputs.items())) or self.factors.setdefault(name, factor) != factor
        # Setting a member would cut this factor off from it in a witness.
        cut = (
            dict(each.settings)
            for each in self.problem.encoded.variables(nested=True)
            if name in graph.ancestors(each.name)
        )
        clash |= any(name not in held and factor.members & run.keys() & held.keys() for held in cut)
        if clash or any(each.natural and each.variable in graph.descendants(*run) for each in sources.values()):
            raise confounded
        return sources

    def _is_mean(self, term: WeightedPart, copy: Copy) -> bool:
        return copy is term.moved[-1] and copy.variable not in bent(term.part, {copy.variable})

    @property
    def tabular(self) -> bool:
        """Whether every equation is a table, so that nothing is fitted."""
        return all(fills_table(self.problem.data, list(each.given)) for each in self.factors.values())

    @property
    def samples(self) -> bool:
        """Whether some number is drawn at evenly spaced quantiles, which can all miss a rare event."""
        drawn = (copy for term in self.terms for copy in term.moved if not self._is_mean(term, copy))
        return not self.problem.data.discrete(copy.variable for copy in drawn)

    def fit(self) -> Generator[str, None, dict[str, Kernel]]:
        kernels = {}
        for term in self.terms:
            for copy in (each for each in term.moved if each.variable not in self.known):
                if term.fitted(copy) not in kernels:
                    yield f"fitting {term.fitted(copy)}"
                    function = term.function if copy is term.moved[-1] else None
                    kernels[term.fitted(copy)] = self._kernel(copy.variable, function)
        return kernels

    def _kernel(self, name: str, function: Any = None) -> Kernel:
        """The distribution of a variable, or the mean of a function of it."""
        problem, data, fitted = self.problem, self.problem.data, name
        uses = [(term, copy) for term in self.terms for copy in term.moved if copy.variable == name]
        changed = {other for term, copy in uses for other, source in term.sources[copy].items() if not source.natural}
        given = self.factors[name].given
        mean = all(self._is_mean(term, copy) and term.fitted(copy) == name for term, copy in uses)
        keys = {other: natural(other) for other in given - problem.graph.parents(name) - changed}
        if function is not None:
            fitted, values = unused_name(repr(as_observed(function)), data.columns), data.values[name]
            data, mean = (
                data.once(fitted, lambda: problem.data.with_column(fitted, evaluate(function, lambda _: values))),
                True,
            )
        return fit_kernel(data, fitted, given, problem.fitting, moved=changed, keys=keys, mean_matters=mean)

    def value(self, kernels: Kernels) -> tuple[float, Interval, bool]:
        """The fitted value, what it can be where the data do not vouch for the fit, and whether nothing was sampled."""
        value, ends, exact = zip(*(self._value(term, kernels) for term in self.terms), strict=True)
        return float(sum(value)), Interval(*np.sum(ends, axis=0).tolist()), all(exact)

    def _run(self, term: WeightedPart, kernels: Kernels) -> tuple[ForwardRun, Ints]:
        """The term's chain, from each distinct start among the rows; and each row's start."""
        if term not in self._runs or self._runs[term][0] is not kernels:
            self._runs[term] = kernels, self._start(term, kernels)
        return self._runs[term][1]

    def _start(self, term: WeightedPart, kernels: Kernels) -> tuple[ForwardRun, Ints]:
        data, worlds = self.problem.data, term.worlds
        chain = [
            replace(
                kernels[term.fitted(copy)],
                variable=_key(copy),
                reads={name: _key(source) for name, source in term.sources[copy].items()},
            )
            for copy in term.moved
        ]
        first, cell = data.cells(copy.variable for copy in worlds.copies if copy.natural)
        values = {_key(copy): data.values[copy.variable][first] for copy in worlds.copies if copy.natural}
        for copy in worlds.copies:
            if copy.level is not None:
                level = evaluate(copy.level, lambda each: values[_key(worlds.of(each))])
                values[_key(copy)] = np.broadcast_to(level, len(first))
        mean_last, weight = bool(chain) and self._is_mean(term, term.moved[-1]), np.bincount(cell, data.weight)
        run = ForwardRun(chain, values, np.arange(len(first)), weight[:, None], self.problem.seed, mean_last)
        if any(each.distribution.fitted for each in chain):
            run = replace(run, most=min(max(FITTED_BRANCHES, BRANCHES_PER_START * len(first)), run.most))
        return run, cell

    def _value(self, term: WeightedPart, kernels: Kernels) -> tuple[float, tuple[float, float], bool]:
        run, _ = self._run(term, kernels)
        branches = run.stages[-1]
        weight = branches.weight * run.weight[branches.start, 0]
        low, high = weight @ self._payoffs(term, trusted_grade(weight @ (branches.doubt == NEAR_VIOLATION)), branches)
        return float(np.sum(weight * term.payoff(branches))), (float(low), float(high)), branches.exact

    def _payoffs(self, term: WeightedPart, trusted: int, branches: Branches) -> Floats:
        """The least and the most that each branch pays, a column each."""
        ends = np.array(self.problem.span(term.weight * term.whole))
        return np.where(branches.doubt[:, None] > trusted, ends, np.reshape(term.payoff(branches), (-1, 1)))

    def errors(self, kernels: Kernels) -> list[InfluenceFunction]:
        found, confounders = [InfluenceFunction(), InfluenceFunction()], self._confounders(kernels)
        for term in self.terms:
            run, cell = self._run(term, kernels)
            branches = run.stages[-1]
            trusted = trusted_grade(
                branches.weight * run.weight[branches.start, 0] @ (branches.doubt == NEAR_VIOLATION)
            )

            def payoffs(branches: Branches, term: WeightedPart = term, trusted: int = trusted) -> Floats:
                # An end that is infinite needs no error.
                return np.nan_to_num(self._payoffs(term, trusted, branches), posinf=0, neginf=0)

            of_distributions = replace(run, weight=run.weight.repeat(2, axis=1)).thinned().errors(payoffs)
            if term.moved and all(map(_is_event, factors(term.whole))):
                # An event of a continuous outcome may by chance be in no row of its cell, as a rare level may.
                unseen = abs(term.weight) * of_distributions[0].leverage / self.problem.data.rows
                of_distributions = [each + InfluenceFunction(unseen=unseen) for each in of_distributions]
            leverage = self._reach(term, of_distributions[0].leverage)
            of_distributions = [replace(each, leverage=leverage) for each in of_distributions]
            for side, paid in enumerate(payoffs(branches).T):
                by_row = np.bincount(branches.start, branches.weight * paid)[cell]
                found[side] += of_distributions[side] + InfluenceFunction.of_mean(self.problem.data, by_row)
                faint = too_faint_to_learn(self.problem.data, confounders, of_distributions[side].spread)
                found[side] += InfluenceFunction(variance=faint**2)
        return found

    def _reach(self, term: WeightedPart, leverage: float) -> float:
        """A row is among the starts and in each equation, and in each place can be worth all that the term can pay."""
        data, held = self.problem.data, (at for at in term.worlds.copies if isinstance(at.level, float))
        # A curve is learnt at a continuous dose from the nearest rows, which may be as few as the root of them all.
        if not all(data.columns[each.variable].discrete for each in held):
            leverage = max(leverage, math.sqrt(data.rows))
        return (1 + leverage) * float(np.ptp(self.problem.span(term.weight * term.whole)))

    def _scores(self, sampling: Around, value: float | None) -> Floats:
        """See `Solution.scores`. A row's outcome is not told apart from its other values: each may be the worst."""
        data, found = self.problem.data, []
        mass = np.bincount(data.origin, data.weight, data.units.length)[data.origin]
        for sign, end, error in zip(SIGNS.values(), sampling.ends, sampling.errors, strict=True):
            own = error.scores.get(data.units, np.zeros(data.units.length))[data.origin] / mass
            found.append(end + (own if value is None else np.full(len(data), sign * error.leverage)))
        return np.array(found)

    def _confounders(self, kernels: Kernels) -> int:
        """How many covariates the learners search for confounding."""
        graph, treatments = self.problem.graph, self.problem.treatments
        covariates = {name for each in kernels.values() if each.distribution.fitted for name in each.reads}
        covariates = covariates.intersection(graph.observed) - graph.descendants(*treatments)
        return 0 if graph.separated(treatments, covariates) else len(covariates)

    def _lacking(self, kernels: Kernels) -> float:
        """The largest share of any term's units that lack overlap."""
        shares = []
        for run, _ in (self._run(term, kernels) for term in self.terms):
            branches = run.stages[-1]
            weight = branches.weight * run.weight[branches.start, 0]
            shares.append(float(weight @ (branches.doubt > trusted_grade(weight @ (branches.doubt == NEAR_VIOLATION)))))
        return max(shares)

    def _misfit(self, kernels: Kernels) -> float:
        """How far a witness is from the data, if the answer rests on the shape of a fitted distribution."""
        problem = self.problem
        drawn = {copy.variable for term in self.terms for copy in term.moved if not self._is_mean(term, copy)}
        if not any(isinstance(kernels[name].distribution, MeanAndResidual) for name in drawn):
            return 0.0
        values = draw_units(self.witness(kernels), FIT_UNITS, problem.seed)
        return distance(problem.data, {name: values[name] for name in problem.relevant - self.known}, problem.seed)

    def witness(self, kernels: Kernels, responses: Mapping[str, Part] | None = None) -> CausalModel:
        """Rows give all that the equations do not affect. `responses` take the place of kernels, and read the row."""
        problem, graph, responses = self.problem, self.problem.graph, responses or {}
        later = graph.descendants(*self.factors)
        order = sorted(self.order, key=later.__contains__)
        others = {each.variable: each for each in factorise(graph, order, later - set(self.factors))}
        drawn = [
            factor_kernel(problem, others[name]) if name in others else kernels.get(name) or self._kernel(name)
            for name in order
            if name in later and name not in responses
        ]
        # The last thing that a response reads is a site of its own.
        sites = [response.reads[-1] for response in responses.values()]
        return row_model(problem, problem.data, responses, sites=sites, kernels=drawn, order=order, site="context")

    def _either_witness(self, kernels: Kernels, end: End) -> CausalModel:
        return self.witness(kernels)

    def solution(self, kernels: Kernels) -> Solution:
        problem = self.problem
        value, answer, exact = self.value(kernels)
        gaps = answer.lower < answer.upper
        fitted = any(kernel.distribution.fitted for kernel in kernels.values())
        errors: Callable[[], list[InfluenceFunction]] = functools.partial(self.errors, kernels)
        witness: Callable[[End], CausalModel] = functools.partial(self._either_witness, kernels)
        ends, inner = answer, Interval(value, value)
        if fitted and not self.known:
            # The weighted residuals make the estimate doubly robust.
            found = errors()
            ends = Interval(*(end + each.shift for end, each in zip(answer, found, strict=True)))
            answer = within_span(problem, ends)
            errors = functools.partial(list, [replace(each, shift=0.0) for each in found])
            inner = Interval(*[float(np.clip(value + (found[0].shift + found[1].shift) / 2, *answer))] * 2)
            witness = Calibrated(witness, problem.encoded, inner, problem.seed)
        sampling = Around(ends, errors)
        solution = conclude(
            problem,
            answer,
            inner,
            fitted=fitted or not exact,
            point=not gaps,
            attained=not gaps,
            witness=witness,
            identified=True,
            sampling=sampling,
            scores=functools.partial(self._scores, sampling),
            relied_on=(each.smoothness(problem.data) for each in kernels.values()),
            fits=tuple(functools.partial(held_out.of_kernel, each) for each in kernels.values()),
            lacking=gaps and self._lacking(kernels),
        )
        misfit = self._misfit(kernels)
        return solution.widened(misfit, problem.spread) if misfit > MOST_MISFIT else solution


def solve(problem: Problem) -> Work:
    chain = GComputation(problem)
    with contextlib.suppress(Unsuitable):
        if not chain.tabular or chain.samples:
            return (yield from Adjustment(problem).solve(functools.partial(chain.witness, {})))
    return chain.solution((yield from chain.fit()))


def _is_event(part: Any) -> bool:
    """A factor of one counts, as it changes nothing."""
    return part.symbol in (*COMPARISONS, *LOGIC) if isinstance(part, Apply) else isinstance(part, float)


def _key(copy: Copy) -> str:
    return str(id(copy))
