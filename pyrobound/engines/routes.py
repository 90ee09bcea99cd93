"""Every way to bound one mean, in the order in which they are tried."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, replace

from pyrobound.engines import orders
from pyrobound.engines.arithmetic import is_point
from pyrobound.engines.intersection import Found, intersect, intersection_bounds
from pyrobound.engines.records import contaminated, damaged, filled_outcomes
from pyrobound.estimated import coupling, dose_sensitivity, g_computation, partial_r2, sensitivity
from pyrobound.estimated.adjustment import Adjustment
from pyrobound.estimated.rare import with_rare_values
from pyrobound.exact import coarse
from pyrobound.exact.branching import QUICK
from pyrobound.exact.reduction import TableReduction
from pyrobound.exact.search import ExactSearch
from pyrobound.manski import search as manski
from pyrobound.neural import kept
from pyrobound.nuisance.means import ROWS_PER_CELL, SMALL_TABLE, fills_table
from pyrobound.problem import Problem
from pyrobound.programme import ordered_means
from pyrobound.programme import solving as programme
from pyrobound.programme.fitted_strata import AMPLE_ROWS
from pyrobound.programme.strata import NOISY_GROUP
from pyrobound.relaxations import kinds, single_studies, using, without_slopes
from pyrobound.solution import EVERYTHING, Interval, Solution, Staged, Unsuitable, Work

NO_SOLVER = "no solver can use it with this query and these data"
# A fitted answer that is within this many rough standard errors of a point leaves other solvers nothing to gain.
NEAR_POINT = 0.25
SHAPES = ("slopes", "curvatures")

Start = Callable[[Problem], Staged | Work | Solution]


def exact_relaxation(problem: Problem) -> Problem:
    """Under a declared range a number can lie between its levels, which a limit on its slope would then rule out."""
    between = {name for name in problem.restrictions.ranges if not problem.data.columns[name].labelled}
    return without_slopes(using(problem, "slopes", "excesses"), lambda variable, _: variable in between)


@dataclass(frozen=True)
class Route:
    relaxation: Problem
    start: Start


def routes(problem: Problem, exact: bool) -> Iterator[Route]:
    """With `exact`, the polynomial solver is among them."""
    restrictions, studies = problem.restrictions, functools.cache(lambda: list(single_studies(problem)))
    discrete = problem.data.discrete(problem.relevant)
    first = [problem] if damaged(problem) else []
    limited = restrictions.gammas and (problem.relevant.intersection(restrictions.gammas) or restrictions.excesses)
    if restrictions.additive and not restrictions.linear:
        # Where covariates block every back door, each row's own function of its parents is one more regression.
        yield from (Route(using(each, "additive"), _adjusted) for each in studies())
    if restrictions.linear or restrictions.additive:
        yield from (Route(using(each, "linear", "additive", "slopes"), _with_equations) for each in first)
        yield from (Route(using(each, "linear", "additive", "slopes"), manski.solve) for each in studies())
    if restrictions.partial_r2:
        yield from (Route(each, _by_partial_r2) for each in partial_r2.relaxations(problem, first or studies()))
    if restrictions.kept:
        yield from (Route(using(each, "kept"), kept.solve) for each in studies())
    if restrictions.orders:
        yield from (Route(using(each, *SHAPES, "orders"), ordered_means.solve) for each in (*studies(), problem))
        compared = functools.partial(orders.solve, functools.partial(Routed, exact=exact))
        # The route above has joined curves to a linear query's orders. Here that would be slow, and gain little.
        shapes = ["slopes"] if (linear := ordered_means.suits(problem)) else SHAPES
        if limited or restrictions.excesses or _has_instrument(problem) or not linear:
            for each in (*studies(), problem):
                yield Route(using(each, *shapes, "orders", "excesses", "gammas"), compared)
    if restrictions.curvatures:
        yield from (Route(using(each, *SHAPES), manski.solve) for each in studies())
    for relaxation in (first or studies()) if limited else ():
        alone = not (restrictions.slopes or restrictions.excesses or _has_instrument(relaxation))
        # Beside other constraints, the closed form adds something only where few rows leave the duals noisy.
        if alone or relaxation.data.size < AMPLE_ROWS:
            yield Route(using(relaxation, "gammas"), _by_quantiles)
        yield Route(using(relaxation, "gammas"), _by_dose)
        yield Route(using(relaxation, "slopes", "excesses", "gammas"), _programme)
    if exact and discrete:
        yield Route(exact_relaxation(problem), functools.partial(_exact, filled=True))
    for study in studies():
        yield Route(using(study, "slopes"), manski.solve)
        yield Route(using(study), g_computation.solve)
        yield Route(using(study), coupling.solve)
    yield from (Route(using(each), start) for each in first for start in (_adjusted, _identified))
    if restrictions.curvatures:
        yield from (Route(using(each, *SHAPES, "excesses", "gammas"), _programme) for each in (*studies(), *first))
    for study in studies():
        yield Route(using(study, "slopes", "linear", "gammas"), programme.solve_downstream)
        yield Route(using(study, "slopes", "gammas"), programme.solve_downstream)
        yield Route(using(study, "slopes", "excesses"), _pooled)
        yield Route(using(study, "slopes", "excesses"), _programme)
        yield Route(using(study, "slopes", "gammas"), _programme)
        yield Route(using(study, "slopes"), _programme)
    yield from (Route(using(each, "slopes", "excesses"), _programme) for each in first)
    if exact:
        # Less to work with can still prove more, where the solver cannot finish the whole.
        for relaxation in (
            each
            for whole in (problem, *studies())
            for each in (exact_relaxation(whole), using(whole, "excesses"), using(whole))
        ):
            if discrete:
                yield Route(relaxation, _exact)
            elif (
                not (relaxation.contrast and relaxation.plain)
                or relaxation.restrictions.slopes
                or relaxation.restrictions.excesses
            ):
                yield from _coarse(relaxation)


def _has_instrument(problem: Problem) -> bool:
    parents = ((parent, name) for name in problem.treatments for parent in problem.graph.parents(name))
    return any(problem.is_exogenous(*edge) for edge in parents)


def _exact(problem: Problem, filled: bool = False) -> ExactSearch:
    """With `filled`, thin tables are left until the fitted distributions have been tried."""
    search = ExactSearch(problem, QUICK)
    if filled and not well_filled(search.reduction):
        raise Unsuitable("")
    return search


def well_filled(reduction: TableReduction) -> bool:
    """Thin tables have constraints that are mostly noise, and empty cells that regressions need not have."""
    tables, size = reduction.tables, reduction.tables.data.size
    for district in [*reduction.known[0], *reduction.unknown]:
        inputs, room = tables.graph.parents(*district) - district, max(SMALL_TABLE, size / ROWS_PER_CELL)
        *earlier, last = (len(tables.domains[name]) for name in reduction.members(district | inputs))
        if math.prod(earlier) > room:
            return False
        if len(district) > 1 and district in reduction.unknown and inputs:
            rows = tables.shares(inputs).values * size
            if math.prod(earlier) * last > room or ((rows > 0).sum() > 2 and rows[rows > 0].min() < NOISY_GROUP):
                return False
    return True


def _adjusted(problem: Problem) -> Work:
    def solve(whole: Problem) -> Work:
        chain, adjustment = g_computation.GComputation(whole), Adjustment(whole)
        # Even on a table, an adjustment's scores price damaged rows more finely than those of g-computation.
        priced = damaged(problem) and not (problem.plain and problem.contrast and _saturated(problem))
        return adjustment.solve(functools.partial(chain.witness, {})) if priced else g_computation.solve(whole)

    if damaged(problem) and fills_table(problem.data, list(problem.relevant)):
        raise Unsuitable("")
    return _any_records(functools.partial(filled_outcomes, solve), problem)


def _saturated(problem: Problem) -> bool:
    """Whether the graph says nothing of the outcome's distribution, so that its missing values can all be extreme."""
    return {*problem.graph.observed} - {problem.outcome} <= problem.graph.parents(problem.outcome)


def _identified(problem: Problem) -> Work:
    """The other closed forms, on damaged rows. A contrast that lacks only outcomes is left to the programme."""
    if problem.plain or fills_table(problem.data, list(problem.relevant)):
        raise Unsuitable("")
    try:
        found = yield from contaminated(g_computation.solve, problem, outcomes=True)
    except Unsuitable:
        found = yield from contaminated(coupling.solve, problem, outcomes=True)
    # With many damaged rows, the programme can be the narrower.
    return replace(found, exhaustive=False)


def _by_quantiles(problem: Problem) -> Work:
    return _any_records(functools.partial(filled_outcomes, sensitivity.solve), problem)


def _by_partial_r2(problem: Problem) -> Work:
    if not damaged(problem):
        return (yield from partial_r2.solve(problem))
    found = yield from contaminated(functools.partial(partial_r2.solve, damaged=problem), problem, outcomes=True)
    # With many damaged rows, the bounds without the shares can be the narrower.
    return replace(found, exhaustive=False)


def _by_dose(problem: Problem) -> Work:
    if problem.data.discrete(problem.treatments):
        raise Unsuitable("")
    solve = dose_sensitivity.solve
    return contaminated(solve, problem, outcomes=True) if damaged(problem) else solve(problem)


def _programme(problem: Problem) -> Work:
    return _any_records(programme.solve, problem)


def _pooled(problem: Problem) -> Work:
    return programme.solve(problem, pooled=True)


def _with_equations(problem: Problem) -> Work:
    def solve(whole: Problem) -> Work:
        yield "fitting the equations"
        found = manski.solve(whole, damaged=problem)
        if found.scores is None:
            raise Unsuitable(next(iter(found.unused.values()), ""))
        return found

    return contaminated(solve, problem, outcomes=True)


def _any_records(solve: Callable[[Problem], Work], problem: Problem) -> Work:
    return contaminated(solve, problem) if damaged(problem) else solve(problem)


def _coarse(problem: Problem) -> Iterator[Route]:
    try:
        yield Route(coarse.coarse_relaxation(problem), coarse.solve)
    except Unsuitable as reason:
        yield Route(problem, functools.partial(_refuse, reason))


def _refuse(reason: Unsuitable, problem: Problem) -> Solution:
    raise reason


def _attained(solution: Solution) -> bool:
    return solution.proven and solution.inner == solution.answer


class Routed(Staged):
    """Takes each route that suits the problem, until one leaves nothing to gain, and intersects their bounds."""

    def __init__(self, problem: Problem, exact: bool = True) -> None:
        super().__init__()
        self.problem, self._exact = problem, exact
        self._found: list[Found] = []
        self._running: tuple[Problem, Staged] | None = None
        self._reasons: dict[str, str] = {}  # why an assumption was not used

    @property
    def so_far(self) -> Interval:
        return intersect([EVERYTHING, *(each.solution.outer for each in self._found)]).hull()

    @property
    def attained(self) -> Interval | None:
        return self._running[1].attained if self._running else None

    def _run(self) -> Generator[str]:
        taken = set()
        for route in routes(self.problem, self._exact):
            relaxation, start = route.relaxation, route.start
            key = (
                getattr(start, "func", start),
                relaxation.graph,
                relaxation.samples,
                tuple(map(id, relaxation.assumptions)),
            )
            if key in taken or self._outdone(route):
                continue
            try:
                found = Found(relaxation, (yield from self._take(route)))
            except Unsuitable as reason:
                self._reasons = {
                    repr(each): str(reason) for each in relaxation.assumptions if str(reason)
                } | self._reasons
                continue
            taken.add(key)
            self._found.append(found)
            solution = found.solution
            if solution.refuted or self._settles(found):
                if solution.mixtures or (solution.scores and relaxation.restrictions.slopes):
                    # A dual that noise has led astray can do worse than none, and shapes limit a fit's interval.
                    alone = using(relaxation, "slopes")
                    self._found.append(Found(alone, manski.solve(alone)))
                return
        if not self._found:
            raise Unsuitable(
                f"No engine can bound {self.problem.query} on these data. With continuous variables, one study must "
                "hold all that the query names, and must not randomise any that it leaves to take its own value."
            )

    def _outdone(self, route: Route) -> bool:
        """Rounding the outcome, or fitting its equation again, adds nothing to an answer that is near sharp."""
        if route.start not in (coarse.solve, programme.solve_downstream, _identified):
            return False
        relaxation = route.relaxation
        # If the graph allows every witness however the gaps are filled, ends that witnesses attain cannot be narrowed.
        saturated = route.start is coarse.solve and manski.rows_saturate(relaxation.with_data(relaxation.data.filled))
        return any(
            (each.solution.exhaustive or (saturated and _attained(each.solution)))
            and each.relaxation.samples == relaxation.samples
            and (each.solution.identified or not each.ignored(relaxation))
            for each in self._found
        )

    def _settles(self, found: Found) -> bool:
        solution, restrictions = found.solution, found.relaxation.restrictions
        if ignored := found.ignored(self.problem):
            # Limits on slopes have been tried row by row before any estimate, and no programme narrows a point.
            if solution.identified and all(kinds(each) <= {"curvatures", "orders"} for each in ignored):
                return solution.status == "estimated" and len(self.problem.samples) == 1
            limits = {*SHAPES, "orders", "gammas"}
            tried = all(kinds(each) <= limits for each in ignored) and len(self.problem.samples) == 1
            return tried and solution.status == "estimated" and not (restrictions.additive or restrictions.linear)
        if solution.status == "searched" and (restrictions.additive or restrictions.kept):
            # With no range, the other routes have nothing to add to a finite answer.
            return math.isfinite(sum(solution.answer)) and not restrictions.ranges
        if solution.status in ("sharp", "estimated") and is_point(solution.answer):
            return True
        noise = self.problem.spread / math.sqrt(self.problem.data.size)
        if solution.status == "searched" and solution.answer.upper - solution.answer.lower <= NEAR_POINT * noise:
            return not found.partial(self.problem)
        return (solution.status in ("sharp", "estimated") or solution.exhaustive) and not found.partial(self.problem)

    def _take(self, route: Route) -> Work:
        work = route.start(route.relaxation)
        if isinstance(work, Staged):
            self._running = route.relaxation, work
            yield from work.stages()
            self._running = None
            return work.solution("")
        return work if isinstance(work, Solution) else (yield from work)

    def solution(self, stopped: str) -> Solution:
        problem, found = self.problem, list(self._found)
        if not self.done:
            if self._running:
                found.append(Found(self._running[0], self._running[1].solution(stopped)))
            relaxations = [using(each, "slopes") for each in single_studies(problem)]
            found += [Found(relaxation, manski.solve(relaxation)) for relaxation in relaxations]
            found = found or [Found(using(problem), _exact(using(problem)).solution(stopped))]
        solution = with_rare_values(problem, intersection_bounds(problem, found))
        if not self.done:
            # The solvers that would have used an assumption may not have had their turn.
            return replace(solution, unused={}).cut_short(stopped)
        reasons = self._reasons | {
            name: why for each in found[::-1] for name, why in each.solution.unused.items() if why
        }
        ignored = [each for each in problem.assumptions if all(each in at.ignored(problem) for at in found)]
        # Nothing could narrow a point, unless it was to come from a mechanism of the user's own.
        point = is_point(solution.answer) or solution.identified
        needed = (each for each in ignored if not point or "kept" in kinds(each))
        return replace(solution, unused={repr(each): reasons.get(repr(each), NO_SOLVER) for each in needed})
