"""The sampling error of the game's ends: that of the rows at fixed critics, and that of every law that was fitted."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from pyrobound.adversarial.board import FIRST_HALF, SECOND_HALF, WHOLE, Board
from pyrobound.adversarial.ends import Certificate, Ends, settle
from pyrobound.adversarial.game import Mixture
from pyrobound.adversarial.payoffs import starts
from pyrobound.adversarial.plan import Plan
from pyrobound.data import Floats, Values, distinct, stream
from pyrobound.fitting.bias import left_by_smoothing, too_faint_to_learn
from pyrobound.fitting.influence import Run
from pyrobound.fitting.kernels import Branches
from pyrobound.fitting.linear import Equation
from pyrobound.problem import Problem
from pyrobound.solution import ENDS, SIGNS, End, Interval, finish
from pyrobound.uncertainty.errors import Error
from pyrobound.uncertainty.groups import error_within
from pyrobound.uncertainty.joining import tightest_end
from pyrobound.uncertainty.noise import OUTWARD, Draws, Noise

# Where constraints tie, one split of the rows is noisy. A game of at most this many gains is played on more.
SMALL_GAME, SPLITS = 2000, 6


@dataclass(frozen=True, eq=False)
class GameSampling:
    problem: Problem
    plan: Plan
    board: Board
    ends: Ends
    answer: Interval

    def __call__(self, noise: Noise) -> Draws:
        rivals = np.array([noise.around(self.answer, each) for each in self._errors[: None if noise.cautious else 1]])
        return OUTWARD * [tightest_end(list(each), noise) for each in (OUTWARD * rivals).swapaxes(0, 1)]

    @functools.cached_property
    def _errors(self) -> list[list[Error]]:
        """Those of each end under trained critics, and under none, which is the better if the instrument is useless."""
        problem, plan, board = self.problem, self.plan, self.board
        laws = [_laws(board, self.ends.mixtures[end]) for end in ENDS]
        masses = np.array([_masses(board, law) for law in laws]).T
        tails, found = _of_tail(problem, plan, board, masses) if plan.tail else [Error()] * 2, []
        for end, law, tail in zip(ENDS, laws, tails, strict=True):
            shared, certificate = tail + _of_contexts(problem, plan, board, end, law), self.ends.certificates[end]
            idle = np.zeros_like(certificate.critic)
            rivals = [_trained(problem, plan, board, certificate)] if len(board.share) > 1 else []
            rivals.append(([idle], board.total(board.best_responses(end, idle))))
            proven = certificate.bound(board)
            errors = (self._under(end, critics) + Error(shift=max(bound - proven, 0)) for critics, bound in rivals)
            found.append([error * (SIGNS[end] * board.scale) + shared for error in errors])
        return [list(each) for each in zip(*found, strict=True)]

    def _under(self, end: End, critics: list[Floats]) -> Error:
        """The error of the gain that these critics prove on average."""
        plan, board = self.plan, self.board
        gains = [board.best_responses(end, critic) for critic in critics]
        each = [_of_rows(plan, board, gain) for gain in gains]
        error = sum(each, Error()) * (1 / len(each))
        # Two halves score each other's noise, which can double the variance of what their critics do not share.
        unshared = (1 + 4 / len(each)) * np.mean([(one + error * -1).spread ** 2 for one in each])
        error += Error(variance=float(unshared), unseen=_unseen(self.problem, plan, board))
        if board.design.strata.fitted and np.any(critics):
            error += _left_by_weights(self.problem, plan, board, np.mean(gains, axis=0), error.spread)
        if plan.formula and np.any(critics):
            error += plan.formula.error(functools.partial(_charged, board, board.charges(np.mean(critics, axis=0))))
        return error


def _trained(problem: Problem, plan: Plan, board: Board, certificate: Certificate) -> tuple[list[Floats], float]:
    """Critics that were trained on halves of the rows, and their bound on the other halves."""
    end, pairs = certificate.end, ((FIRST_HALF, SECOND_HALF), (SECOND_HALF, FIRST_HALF))
    tried = [(board, part, critic) for part, critic in certificate.held_out.items()] or [
        (split, scored, finish(settle(split.game(end, trained), "")))
        for split in _splits(problem, plan, board)
        for trained, scored in pairs
    ]
    scores = [split.total(split.best_responses(end, critic), part) for split, part, critic in tried]
    return [critic for *_, critic in tried], float(np.mean(scores))


def _splits(problem: Problem, plan: Plan, board: Board) -> Iterator[Board]:
    yield board
    data, rng = plan.data, stream(problem.seed, "further halves")
    for _ in range(SPLITS - 1 if len(board.cell) * len(board.design.types) <= SMALL_GAME else 0):
        yield board.halved(data.halved(rng).first_half)


def _of_rows(plan: Plan, board: Board, values: Floats) -> Error:
    """From each unit's gain. Rows move the means of their groups, and the weights of their strata."""
    group, stratum, unit = board.group, board.layout.stratum, board.piece_unit
    means = board.group_means(values)
    within = board.stratum_weight[stratum[group]] * (values - means[group])
    varies = np.bincount(group, np.abs(within)) > 1e-12
    reach = (board.stratum_weight[stratum] * varies)[group]
    between = Error.of_mean(plan.data, board.layout.over_groups(means)[board.design.strata.stratum])
    rows, strata = len(plan.data), board.design.strata
    weight, scores = (np.bincount(board.piece_row, board.piece_share * each[unit], rows) for each in (reach, within))
    return error_within(plan.data, strata.group, weight, scores) + between


def _left_by_weights(problem: Problem, plan: Plan, board: Board, values: Floats, spread: float) -> Error:
    """The confounding of the instrument by its controls that fitted weights may have left in the gain."""
    strata, unit, row = board.design.strata, board.piece_unit, board.piece_row
    if problem.graph.separated(strata.instruments.moving, strata.instruments.controls, ()):
        return Error()
    group, level = board.group[unit], strata.level[row]
    plain, adjusted = (
        board.piece_weight / strata.tilt[row],
        board.piece_share * board.stratum_weight[strata.stratum[row]],
    )
    # What a sighting is worth at each level, in any stratum, shows how far adjusting for the controls moved the gain.
    within = values[unit] - board.group_means(values)[group]
    _, kind = distinct([level, board.sighting[unit]], len(row))
    worth = (np.bincount(kind, adjusted * within) / np.bincount(kind, adjusted))[kind]
    removed = float(worth @ (adjusted / np.bincount(level, adjusted)[level] - plain / np.bincount(level, plain)[level]))
    faint = too_faint_to_learn(plan.data, len(strata.instruments.controls), spread)
    return Error(shift=max(left_by_smoothing(removed, removed, spread), 0), variance=faint**2)


def _unseen(problem: Problem, plan: Plan, board: Board) -> float:
    """One more row can be worth the whole spread of the gain, over the rows of its group."""
    if not (plan.frontier and problem.data.discrete(plan.frontier)):
        return 0.0
    return float(1 / board.share[board.share > 0].min() / plan.data.rows)


def _charged(board: Board, charges: Floats, arm: int, values: Values) -> Floats:
    """The gain of each row of an experiment at the critic's prices. Experiments are the last two groups."""
    design, count = board.design, len(next(iter(values.values())))
    rows, seen, part = design.sightings(values, np.full(count, design.arms[arm]))
    best = np.where(design.allowed, -charges[arm - 2], -np.inf).max(1)
    return np.bincount(rows, part * best[seen], count)


def _laws(board: Board, mixture: Mixture) -> Floats:
    """By cell, the law of the frontier's point at each dose."""
    cells, types = len(board.layout.group), board.design.types[mixture.type[mixture.dealt_atom]]
    law = np.zeros((cells + len(board.share), 2, len(board.design.grid)))
    for dose in range(2):
        np.add.at(law[:, dose], (mixture.dealt_cell, types[:, dose]), mixture.dealt_mass)
    return law[:cells] / np.maximum(law[:cells].sum(2, keepdims=True), 1e-300)


def _unit_weights(board: Board) -> Floats:
    return (board.stratum_weight[board.layout.stratum] * board.share)[board.group] * board.weight[WHOLE]


def _masses(board: Board, law: Floats) -> Floats:
    """The part in the answer of each context, dose and point."""
    members = sparse.csr_array((_unit_weights(board), (board.context, board.cell)))
    return (members @ (law * np.array(board.contrast.weights)[:, None]).reshape(len(law), -1)).ravel()


def _of_contexts(problem: Problem, plan: Plan, board: Board, end: End, law: Floats) -> Error:
    """The noise in the shares of groups whose contexts differ, and that of contexts that stand for others."""
    names, weights = plan.context(problem.treatment).values(), np.array(board.contrast.weights)[:, None]
    if not names:
        return Error()
    pays = SIGNS[end] * (SIGNS[end] * weights * board.payoffs.ends).max(0)
    paid, strata = np.einsum("udp,udp->u", law[board.cell], pays[board.context]), board.design.strata
    by_group = board.group_means(paid)
    by_stratum = board.layout.over_groups(board.share * by_group)
    error = Error.of_mean(plan.data, by_group[strata.group] - by_stratum[strata.stratum])
    if not board.thinned:
        return error
    # Each stand-in is drawn from a cluster, which is about as wide as an even grid's boxes would be.
    weight, narrowing = _unit_weights(board), min(2 * len(pays) ** (-2 / len(names)), 1)
    spread = weight @ np.square(paid - weight @ paid)
    return error + Error(variance=float(narrowing * spread * np.square(np.bincount(board.context, weight)).sum()))


def _of_tail(problem: Problem, plan: Plan, board: Board, masses: Floats) -> list[Error]:
    payoffs, (first, _) = board.payoffs, problem.doses

    def run(plan: Plan) -> Run:
        values, context = starts(problem, plan, board.design.grid, payoffs.rows)
        return Run(plan.tail, values, context, masses, problem.seed, mean_last=True).thinned()

    def payoff(branches: Branches) -> Floats:
        outcome, dose = branches.values[problem.outcome], branches.values[problem.treatment] != first
        # At a dose that the query subtracts, the lower end takes the top of the range.
        fills = np.array([payoffs.fill[:: 1 if weight > 0 else -1] for weight in board.contrast.weights])[1 * dose]
        return np.where(((branches.doubt > payoffs.trusted) | np.isnan(outcome))[:, None], fills, outcome[:, None])

    def under(old: Equation, new: Equation, step: float = 0.0) -> Floats:
        values = plan.data.values
        rest = values[old.remainder] + old.moved_part(values) - new.moved_part(values) + step
        tail = tuple(replace(each, law=new) if each.law is old else each for each in plan.tail)
        data = replace(plan.data, values={**values, old.remainder: rest})
        return run(replace(plan, tail=tail, data=data)).means(payoff)

    parts = [run(plan).errors(payoff)]
    for equation in plan.equations:
        parts.append(equation.errors(functools.partial(under, equation)))
        if plan.affine:
            mean = Error.of_mean(plan.data, plan.data.values[equation.remainder])
            parts.append([mean * slope for slope in under(equation, equation, 1.0) - under(equation, equation)])
    return [sum(each, Error()) for each in zip(*parts, strict=True)]
