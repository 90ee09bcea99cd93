"""What stands between the end of a game and an answer."""

from __future__ import annotations

import math

import numpy as np
from scipy import special

from pyrobound.adversarial.board import FIRST_HALF, SECOND_HALF, WHOLE, Board
from pyrobound.adversarial.plan import Plan
from pyrobound.data import Floats
from pyrobound.fitting.critic import FALSE_ALARMS
from pyrobound.problem import Problem
from pyrobound.solution import Interval

# With fitted propensities, error in the fit alone can leave about this share of the data unmatched.
FIT_SLACK = 0.02


def contradicted(board: Board, critics: dict[int, Floats], unmatched: float) -> bool:
    """Whether critics that sought only misfit found more than sampling noise explains.

    If the data fit, every critic's total is zero or more. One that was trained on all the rows is allowed for having
    picked the worst of many directions, by Scheffé's method. Those trained on halves are tested on the other halves.
    """
    if board.design.strata.fitted and unmatched < FIT_SLACK:
        return False
    group, scale = board.group, board.stratum_weight[board.layout.stratum]

    def score(part: int, tested_on: int) -> tuple[float, float]:
        values, weight = board.best_responses(None, critics[part]), board.weight[tested_on]
        rows = board.rows / (1 if tested_on == WHOLE else 2)
        spread = np.bincount(group, weight * (values - np.bincount(group, weight * values)[group]) ** 2)
        # A small group may by chance show one value only, so one row at the far end is allowed for.
        spread += np.ptp(board.charges(critics[part]), axis=1) ** 2 / (rows + 1)
        return board.total(values, tested_on), float(scale**2 @ (spread / rows))

    def errors_below_zero(total: float, variance: float) -> float:
        return -total / math.sqrt(max(variance, 1e-300))

    freedom = len(np.unique(group * len(board.design.allowed) + board.sighting)) - len(board.share)
    crossed = np.add(score(FIRST_HALF, SECOND_HALF), score(SECOND_HALF, FIRST_HALF))
    return bool(
        errors_below_zero(*score(WHOLE, WHOLE)) > math.sqrt(special.chdtri(max(freedom, 1), FALSE_ALARMS / 2))
        or errors_below_zero(*crossed) > -special.ndtri(FALSE_ALARMS / 2)
    )


def restore_infinities(problem: Problem, plan: Plan, board: Board, found: Interval) -> Interval:
    """The game plays with finite stand-ins. An end is infinite if any unit could reach an infinite value."""
    grid, payoffs, (low, high) = board.design.grid, board.payoffs, problem.range(problem.outcome)
    falls, rises = np.zeros((2, 2), bool)  # by dose
    for arm in range(2):
        if payoffs.unknown[:, arm].any():
            falls[arm], rises[arm] = low == -math.inf, high == math.inf
        if plan.affine and plan.frontier and not board.always_seen(arm):
            means = payoffs.known[0, arm].reshape([len(knots) for knots in grid.knots.values()])
            for axis, (below, above) in enumerate(grid.endless.values()):
                slope = (means.take(-1, axis) - means.take(0, axis)).mean()
                falls[arm] |= (slope > 0 and below) or (slope < 0 and above)
                rises[arm] |= (slope > 0 and above) or (slope < 0 and below)
    adds, takes = np.greater(problem.effect.weights, 0), np.less(problem.effect.weights, 0)
    return Interval(
        -math.inf if (falls & adds | rises & takes).any() else found.lower,
        math.inf if (rises & adds | falls & takes).any() else found.upper,
    )


def saturated(problem: Problem, plan: Plan, board: Board) -> bool:
    """Whether the graph allows the ends that the game finds. The test is sufficient, and not necessary."""
    head, treatment, frontier = plan.head, problem.treatment, frozenset(plan.frontier)
    if not frontier:
        return True
    instruments, context = board.design.strata.instruments, set(plan.context(treatment).values())
    read = frozenset.intersection(*(head.parents(name) for name in frontier))

    def visible(name: str) -> bool:
        """Whether the frontier's equations can work out this variable's natural value from what they read."""
        causes = [children for children in head.causes.values() if name in children]
        if name in read and name != treatment:
            return True
        return bool(causes) and all(frontier <= cause for cause in causes) and all(map(visible, head.parents(name)))

    # What shares a hidden cause with the head, but was left out of it, may tell something about that cause.
    left_out = problem.graph.component(treatment) - set(head.observed)
    everyone = any(left_out | frontier | {treatment} <= cause for cause in problem.graph.causes.values())
    if treatment not in read or (left_out and (instruments.moving or not everyone)):
        return False
    if not instruments.moving:
        # Seeing that the treatment is not the natural one, the equations may then give any value at all.
        return all(map(visible, {treatment, *context}))
    given = {*instruments.moving, *instruments.controls}
    return (
        set(head.observed) - given - set(instruments.idle) == frontier | {treatment}
        and given <= head.parents(treatment)
        and set(instruments.controls) <= read
        and any(frontier | {treatment} <= cause for cause in head.causes.values())
    )
