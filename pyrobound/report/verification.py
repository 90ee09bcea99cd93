"""A second look at a result, which trusts neither the solver nor the search."""

from __future__ import annotations

import math
from dataclasses import dataclass

from pyrobound.compiler.model import draw_units, measure
from pyrobound.fitting.critic import MOST_MISFIT, distance
from pyrobound.problem import Problem
from pyrobound.solution import ENDS, Interval, Solution

# Fresh units for each witness's value, and for its fit.
UNITS, FIT_UNITS = 2**17, 2**15
# The search measured `inner` on units of its own, so the two may differ by the noise of both.
ERRORS = 6
# Relative to the size of the ends, differences below this are the solvers' tolerance.
TOLERANCE = 5e-5
# The same, relative to the outcome's spread, for ends that are all zero.
DUST = 1e-8


@dataclass(frozen=True)
class Verification:
    """The result of `verify()`. It is true if nothing is wrong, and otherwise `faults` says what is."""

    attained: Interval  # the witnesses' values, through `poutine.do` on fresh units
    misfit: float  # the worse witness's distance from the data, in standard deviations, beyond noise
    confirmed: Interval  # what the certificate proves when it is worked out afresh
    whole: bool  # whether that is all of `outer`; the rest stands on the polynomial solver's word
    faults: tuple[str, ...]

    def __bool__(self) -> bool:
        return not self.faults


def verify(problem: Problem, solution: Solution) -> Verification:
    faults, attained, misfit, seed, restrictions = [], [], 0.0, problem.seed + 1, problem.restrictions
    # A record may be wrong, and a mechanism that is held as it stands never claimed to fit its column.
    unchecked = {*restrictions.error_rates, *(name for name, search in restrictions.kept.items() if search == ())}
    confirmed = solution.proves()
    finite = [abs(end) for end in (*solution.inner, *solution.outer, *confirmed) if math.isfinite(end)]
    slack = TOLERANCE * max(finite, default=0) + DUST * max(
        problem.data.columns[name].spread for name in problem.outcomes
    )
    for end in ENDS:
        model, claimed = solution.witness(end), solution.claimed.get(end, getattr(solution.inner, end))
        value, error = measure(model, problem.encoded if solution.restated is None else solution.restated, seed, UNITS)
        attained.append(value)
        if value != claimed and not abs(value - claimed) <= ERRORS * error + slack:
            faults.append(f"the {end} witness gives {value:.5g}, not {claimed:.5g}")
        shown = {name: values for name, values in draw_units(model, FIT_UNITS, seed).items() if name not in unchecked}
        tables = (
            [solution.rows[end]]
            if solution.rows.get(end)
            else [each.data for each in problem.samples if not each.randomized]
        )
        gap = max((distance(rows, shown, seed) for rows in tables if not restrictions.selected), default=0.0)
        misfit = max(misfit, gap)
        if gap > MOST_MISFIT:
            faults.append(f"the {end} witness misses the data by {gap:.2f} standard deviations")
    if not solution.outer.holds(solution.inner, slack):
        faults.append(f"the witnesses attain {solution.inner}, outside the outer interval {solution.outer}")
    whole = solution.outer.holds(confirmed, slack)
    if not whole and not solution.solver_trusted:
        faults.append(f"the certificate proves only {confirmed}, not {solution.outer}")
    return Verification(Interval(*attained), misfit, confirmed, whole, tuple(faults))
