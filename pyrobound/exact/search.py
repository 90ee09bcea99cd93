"""The exact engine's stages: reduce, solve with each c-component's causes merged, then with them kept apart."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Generator, Mapping

import numpy as np

from pyrobound.compiler.model import CausalModel
from pyrobound.exact.block import Shape, View
from pyrobound.exact.branching import GAP, QUICK, THOROUGH, Effort
from pyrobound.exact.gears import Gearing, gearings
from pyrobound.exact.noise import contradicts, redrawn_errors, within_noise
from pyrobound.exact.polynomial import Builder, Match, System, observed_matches
from pyrobound.exact.reduction import District, Reduction, copies_in, reduce
from pyrobound.exact.solving import ROUNDED, SIGNS, Solver
from pyrobound.exact.tables import Array, Unsuitable, product
from pyrobound.exact.witness import Solved, build_witness
from pyrobound.graph.mixed import unused_name
from pyrobound.problem import Problem
from pyrobound.solution import ENDS, End, Interval, Solution, Staged, projection_note


class ExactSearch(Staged):
    """Raises `Unsuitable` at once if the problem is not discrete, or is too large."""

    def __init__(self, problem: Problem, effort: Effort = THOROUGH) -> None:
        super().__init__()
        self.problem, self._effort, self._refuted, self._notes = problem, effort, "", list[str]()
        self.reduction = reduction = reduce(problem)
        system = None
        if not reduction.whole:
            # Variables that cause nothing in the query can still tell of its hidden causes.
            with contextlib.suppress(Unsuitable):
                wider = reduce(
                    problem, frozenset().union(*(problem.graph.component(min(key)) for key in reduction.unknown))
                )
                system, self.reduction = _merged_system(wider), wider
        system = system or _merged_system(reduction)
        self._tied = {key: self._witness_matches(key) for key in self.reduction.known[0] if not self._plain(key)}
        payoffs = [term.payoff.values for term in self.reduction.terms]
        self._trivial = Interval(float(sum(each.min() for each in payoffs)), float(sum(each.max() for each in payoffs)))
        self._merged = self._solver = Solver(
            system, self._trivial, self._trivial.upper - self._trivial.lower or 1.0, effort
        )

    @property
    def so_far(self) -> Interval:
        margin, (lower, upper) = self.reduction.margin, self._solver.outer if self.reduction.unknown else self._known()
        return Interval(lower - margin, upper + margin)

    @property
    def faithful(self) -> bool:
        """Whether the unknown districts have the hidden causes that the graph gives them, and no more."""
        fits = self._solver.system.fits
        return all(len(fit.blocks) >= len(self._causes(district)) for district, fit in fits.items())

    @property
    def has_witnesses(self) -> bool:
        return bool(self._solver.points)

    def _known(self) -> Interval:
        value = float(self._solver.system.query.at({})[0])
        return Interval(value, value)

    def _run(self) -> Generator[str]:
        merged = self._merged
        yield from merged.fit()
        for district, misfit in merged.allowances.items():
            if misfit > ROUNDED:
                errors = redrawn_errors(self.reduction, district, self.problem.seed)
                if contradicts(misfit, merged.fit_prices[district], errors, len(merged.allowances)):
                    self._refuted = self._describe(district)
        yield from merged.improve()
        yield from merged.branch()
        if self.faithful or self._refuted or not (system := self._geared_system()):
            return
        # Merging causes only adds models, so its bound still holds, unless the data must move further to fit.
        geared = Solver(system, merged.outer, merged.scale, self._effort)
        yield from geared.fit()
        for district, misfit in geared.allowances.items():
            errors = redrawn_errors(self.reduction, district, self.problem.seed)
            if misfit > GAP and not within_noise(misfit, system.fits[district], errors):
                self._notes.append(
                    f"No model was found that fits the data with the causes of {_listed(district)} apart."
                )
                return
        yield from geared.improve()
        self._solver = geared
        yield from geared.branch()

    def solution(self, stopped: str) -> Solution:
        if not self.has_witnesses:
            # Witnesses need laws that fit, so that much is done whatever the time.
            for _ in self._solver.fit():
                pass
        solver, reduction = self._solver, self.reduction
        inner = Interval(*(self._tidy(end) for end in solver.inner)).hull()
        outer = Interval(*(self._tidy(end) for end in self.so_far)).hull(inner)
        closed = max(inner.lower - outer.lower, outer.upper - inner.upper) <= 2 * GAP * solver.scale
        sharp = closed and (
            (self.faithful and reduction.whole and solver.nearest) or outer.upper - outer.lower <= GAP * solver.scale
        )
        notes = list(self._notes)
        if not (sharp or self.faithful):
            notes.append(
                "Each c-component was given one hidden cause, in the witnesses too. The sharp bounds may be narrower."
            )
        if not (sharp or reduction.whole):
            notes.append(
                "Some variables that share a hidden cause with the query's were not used, and might narrow the bounds."
            )
        if reduction.identified and reduction.unknown:
            notes.append("The intervention leads to cells that hold no data. Anything may happen there.")
        fits = solver.system.fits.items()
        moved = sum(
            fit.share @ fit.gaps(solver.points["lower"]) / 2 for key, fit in fits if solver.allowances[key] > GAP
        )
        notes += [projection_note(moved, bool(self._refuted))] if moved else []
        if self.done:
            stopped = "converged" if closed else "the budget of the polynomial programme was spent"
        return Solution(
            answer=outer,
            inner=outer if closed and np.allclose(inner, outer, rtol=0, atol=ROUNDED * solver.scale) else inner,
            outer=outer,
            status="sharp" if sharp else "certified",
            stopped=stopped,
            witness=_Witnesses(self.problem, reduction, solver, self._tied),
            identified=reduction.identified,
            recheck=_Recheck(self._merged, self._trivial if reduction.unknown else self._known(), reduction.margin),
            solver_trusted=len(solver.system.blocks) > 1,
            ranges_used=tuple(
                name
                for key in reduction.unknown
                for name in reduction.members(key)
                if name in self.problem.graph.descendants(*self.problem.treatments) - self.problem.treatments
            ),
            notes=tuple(notes),
            refuted=self._refuted,
        )

    def _tidy(self, value: float) -> float:
        """Clear the solvers' dust, and a negative zero."""
        return self._solver.scale * round(value / self._solver.scale, 14) + 0.0

    def _causes(self, district: District) -> dict[str, frozenset[str]]:
        return {name: children for name, children in self.reduction.tables.graph.causes.items() if children <= district}

    def _geared_system(self) -> System | None:
        reduction, graph = self.reduction, self.reduction.tables.graph
        sizes = {name: len(domain) for name, domain in reduction.tables.domains.items()}
        options = [
            [*gearings(_merged(reduction, key).parents, self._causes(key), sizes)]
            if self._causes(key)
            else [_merged(reduction, key)]
            for key in reduction.unknown
        ]
        matches = {key: observed_matches(reduction, key) for key in reduction.unknown}
        for chosen in itertools.islice(itertools.product(*options), len(graph.causes)):
            with contextlib.suppress(Unsuitable):
                system = Builder(reduction, dict(zip(reduction.unknown, chosen, strict=True))).build(matches)
                if system.width <= self._effort.apart:
                    return system
        return None

    def _plain(self, district: District) -> bool:
        """Whether the data's conditional tables, run as equations, give this district's part of the query."""
        graph, terms = self.reduction.tables.graph, self.reduction.terms
        inside = graph.children(*(self.problem.treatments & district)) & district
        return len(district) == 1 or (not inside and all(term.one_world for term in terms))

    def _witness_matches(self, district: District) -> list[Match]:
        """A witness must match the data, and also the identified arrays, which merged causes would not ensure."""
        reduction = self.reduction
        matches = observed_matches(reduction, district) + [
            Match(copies_in(term, district), product(known[district]), Array((), np.ones(())))
            for term, known in zip(reduction.terms, reduction.known, strict=True)
            if known[district]
        ]
        sizes = {name: len(domain) for name, domain in reduction.tables.domains.items()}
        Shape.choose(_merged(reduction, district).parents, sizes, [View(match.copies) for match in matches])
        return matches

    def _describe(self, district: District) -> str:
        graph = self.reduction.tables.graph
        inputs = graph.parents(*district) - district
        if not inputs:
            return f"the graph's constraints on {_listed(district)}. Add the missing edge"
        return (
            f"the instrument{'s' * (len(inputs) > 1)} {_listed(inputs)}: no hidden cause of {_listed(district)} "
            f"that is independent of {_listed(inputs)} fits the data by these edges. Add the missing edge"
        )


def _listed(names: frozenset[str]) -> str:
    return ", ".join(sorted(names))


def _merged(reduction: Reduction, district: District) -> Gearing:
    graph, members = reduction.tables.graph, reduction.members(district)
    own = [name for name, children in graph.causes.items() if children == district]
    hub = own[0] if own else unused_name(f"cause of {_listed(district)}", reduction.tables.data.columns)
    return Gearing(hub, {name: tuple(reduction.members(graph.parents(name))) for name in members}, {})


def _merged_system(reduction: Reduction) -> System:
    builder = Builder(reduction, {key: _merged(reduction, key) for key in reduction.unknown})
    return builder.build({key: observed_matches(reduction, key) for key in reduction.unknown})


class _Witnesses:
    """Builds a witness when it is asked for. Only then are identified districts given response types."""

    def __init__(
        self, problem: Problem, reduction: Reduction, solver: Solver, tied: Mapping[District, list[Match]]
    ) -> None:
        self.problem, self.reduction, self.system, self.points, self.tied = (
            problem,
            reduction,
            solver.system,
            dict(solver.points),
            tied,
        )

    def __call__(self, end: End) -> CausalModel:
        builder = Builder(self.reduction, {key: _merged(self.reduction, key) for key in self.tied})
        rest = Solver(builder.build(self.tied, with_query=False), Interval(0, 0), 1.0, QUICK)
        for _ in rest.fit():
            pass
        solved = [
            Solved(fit.gearing, system.blocks[fit.gearing.hub].shape, points)
            for system, points in ((self.system, self.points[end]), (rest.system, rest.points[end]))
            for fit in system.fits.values()
        ]
        return build_witness(self.problem, self.reduction, solved)


class _Recheck:
    """The interval that the linear programme's prices prove, worked out afresh against every response type."""

    def __init__(self, solver: Solver, fallback: Interval, margin: float) -> None:
        self.solver, self.fallback, self.margin = solver, fallback, margin

    def __call__(self) -> Interval:
        solver, ends = self.solver, self.fallback._asdict()
        for end, prices in solver.prices.items():
            ends[end] = SIGNS[end] * solver.scale * solver.bound_from(end, prices)
        return Interval(*(ends[end] + SIGNS[end] * self.margin for end in ENDS))
