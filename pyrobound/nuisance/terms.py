"""Regression on a few terms that are chosen from curves in each number, and products of those (Friedman, 1991)."""

from __future__ import annotations

import copy
from dataclasses import dataclass

import numpy as np

from pyrobound.data import Floats, Ints
from pyrobound.deadline import check_deadline
from pyrobound.nuisance.lines import TrainingSet, gram_matrix

# Where a number's steps and hinges lie, as quantiles; and its bumps, whose widths are these shares of a step's gap.
STEPS, HINGES, BUMPS = np.arange(1, 12) / 12, np.arange(1, 6) / 6, np.arange(1, 18, 2) / 18
# Each round tries products with this many of the terms so far, and looks closely at this many candidates.
ROUNDS, PARENTS, CANDIDATES = 4, 8, 32
# A term must lower the sum of squares by this many variances. The best of a few hundred useless ones seldom does.
LEAST_GAIN = 18.0
# A fit has at most one term for this many rows, and a term at most this many factors.
ROWS_PER_TERM, MOST_FACTORS = 10, 3
# Newton steps after each round, and the shares of each that are tried.
NEWTON_STEPS, STEP_SIZES = 3, (1, 0.3, 0.1, 0.01)
# A step that lowers the deviance by less than this is the last: Newton's method then has only about its square to gain.
SETTLED = 0.1
# With fewer numbers than this, each is tried as a plain term whatever its score.
FEW_NUMBERS = 40

CONSTANT, LINE, SQUARE, LOGARITHM, STEP, HINGE, BUMP = range(7)


class Curves:
    """A constant, each number, and then curves in each number that has more than two values."""

    def __init__(self, numbers: Floats) -> None:
        kinds: list[tuple[int, int, float, float]] = [(CONSTANT, 0, 0, 0)]
        kinds += [(LINE, place, 0, 0) for place in range(len(numbers))]
        for place, values in enumerate(numbers):
            if not ((values > values.min()) & (values < values.max())).any():
                continue
            ordered = np.sort(values)
            steps, hinges, bumps = (np.unique(ordered[(at * len(values)).astype(int)]) for at in (STEPS, HINGES, BUMPS))
            widths = np.gradient(bumps) if len(bumps) > 2 else ()
            margin = 0.1 * (ordered[len(values) // 2] - ordered[0]) + 1e-3
            kinds += [(SQUARE, place, 0, 0), (LOGARITHM, place, ordered[0] - margin, margin)]
            kinds += [(STEP, place, at, 0) for at in steps[steps < ordered[-1]]]
            kinds += [(HINGE, place, at, 0) for at in hinges[hinges < ordered[-1]]]
            kinds += [(BUMP, place, at, width) for at, width in zip(bumps, widths, strict=False)]
        kind, column, self._place, self._width = np.array(kinds, np.float32).T
        self.kind, self.column, self.lines = kind.astype(int), np.where(kind, column, -1).astype(int), 1 + len(numbers)
        self._centre, self._spread = np.zeros(len(kinds), np.float32), np.ones(len(kinds), np.float32)

    def standardise(self, numbers: Floats) -> Floats:
        """Give each curve a mean of zero and a spread of one at these units, and return its values there."""
        table = self(numbers, np.arange(len(self)))
        self._centre = table.mean(1) * (self.kind > 0)
        table -= self._centre[:, None]
        spread = np.sqrt(np.einsum("ij,ij->i", table, table) / table.shape[1])
        self._spread = np.where(spread > 1e-6, spread, np.float32(1))
        table /= self._spread[:, None]
        return table

    def __len__(self) -> int:
        return len(self.kind)

    def moved(self, curve: int, place: float) -> Curves:
        """The same curves, with one of them in another place."""
        found = copy.copy(self)
        found._place = np.where(np.arange(len(self)) == curve, np.float32(place), self._place)
        return found

    def slope(self, curve: int) -> float:
        """How far a step rises."""
        return 1 / float(self._spread[curve])

    def __call__(self, numbers: Floats, wanted: Ints) -> Floats:
        found, kinds = np.empty((len(wanted), numbers.shape[1]), np.float32), self.kind[wanted]
        for kind in set(kinds.tolist()):
            at = wanted[kinds == kind]
            curve, width = numbers[self.column[at]], self._width[at, None]
            curve -= self._place[at, None]
            if kind == CONSTANT:
                curve[:] = 1
            elif kind == SQUARE:
                curve *= curve
            elif kind == LOGARITHM:
                np.log(np.maximum(curve, width, out=curve), out=curve)
            elif kind == STEP:
                curve = curve > 0
            elif kind == HINGE:
                np.maximum(curve, 0, out=curve)
            elif kind == BUMP:
                curve /= width
                np.minimum(np.square(curve, out=curve), 50, out=curve)
                np.exp(np.multiply(curve, -0.5, out=curve), out=curve)
            found[kinds == kind] = curve
        found -= self._centre[wanted, None]
        found /= self._spread[wanted, None]
        return found


@dataclass(frozen=True, eq=False)
class Terms:
    """An index that is a weighted sum of products of curves. It keeps within the values that it had in training."""

    curves: Curves
    factors: Ints  # by term; the curve 0 is the constant
    weights: Floats
    limits: tuple[float, float]

    def __call__(self, numbers: Floats) -> Floats:
        used, place = np.unique(self.factors, return_inverse=True)
        terms = self.curves(numbers, used)[place].prod(1)
        return (self.weights.astype(np.float32) @ terms).clip(*self.limits).astype(float)

    def uses(self, width: int) -> Floats:
        """Whether each number is in some term."""
        return np.isin(np.arange(width), self.curves.column[self.factors])

    def interactions(self, width: int) -> Floats:
        """The squared weights of the products that each number is in."""
        term, place = np.nonzero((self.factors > 0) & (self.factors[:, 1:2] > 0))
        return np.bincount(self.curves.column[self.factors[term, place]], self.weights[term] ** 2, width)


def fit_terms(training: TrainingSet, curves: Curves, table: Floats, forced: Ints) -> Terms:
    """`table` holds each curve at the training rows. The numbers in `forced` are terms, and parents, from the start."""
    factors = np.zeros((1 + len(forced), MOST_FACTORS), int)
    factors[1:, 0] = 1 + forced
    kept, squares = len(factors), np.square(table)
    terms = table[factors[:, 0]].astype(float)
    weights = _refit(training, terms, np.append(training.start, np.zeros(len(forced))))
    most = max(training.weight.sum() / ROWS_PER_TERM, kept + 1)
    for turn in range(ROUNDS):
        check_deadline()
        weight, residual, noise = training.working(weights @ terms)
        order = np.argsort(-np.abs(weights[kept:]) * terms[kept:].std(1))
        parents = factors[np.append(np.arange(kept), kept + order[:PARENTS])]
        # A product's factors may act alone, or with others.
        parents = np.vstack([parents, _alone(parents.ravel())])
        parents = _distinct(parents[parents[:, -1] == 0])
        tried = _candidates(table, squares, curves, parents, weight * residual, training.weight, turn == 0)
        pool = np.vstack([factors, tried])
        values = np.vstack([terms, table[tried].prod(1)])
        chosen = _stepwise(values, weight, weights @ terms + residual, noise, len(factors), kept, most, training.binary)
        if turn and np.array_equal(chosen[0], np.arange(len(factors))):
            break
        factors, terms = pool[chosen[0]], values[chosen[0]]
        earlier = np.append(weights, np.zeros(len(tried)))[chosen[0]]
        weights = _refit(training, terms, chosen[1], earlier) if training.binary else chosen[1]
        if len(steps := np.unique(factors[curves.kind[factors] == STEP])):
            for step in steps:
                curves = curves.moved(step, _best_cut(training, curves, table, factors, weights, weights @ terms, step))
                table[step] = curves(training.features.numbers, np.array([step]))[0]
                squares[step], holding = np.square(table[step]), (factors == step).any(1)
                terms[holding] = table[factors[holding]].prod(1)
            weights = _refit(training, terms, weights)
    index = weights @ terms
    return Terms(curves, factors, weights, (float(index.min()), float(index.max())))


def _best_cut(
    training: TrainingSet, curves: Curves, table: Floats, factors: Ints, weights: Floats, index: Floats, step: int
) -> float:
    """Where a step fits best. On a fixed grid, two fits would miss the same sliver, and leave its confounding in."""
    holding, values = (factors == step).any(1), training.features.numbers[curves.column[step]]
    rise = (
        weights[holding] @ table[np.where(factors[holding] == step, 0, factors[holding])].prod(1) * curves.slope(step)
    )
    below = index - rise * (table[step] > 0)
    order = np.argsort(values, kind="stable")
    gains = np.cumsum((training.loss(below + rise) - training.loss(below))[order])[:-1]
    best, values = int(np.where(np.diff(values[order]) > 0, gains, -np.inf).argmax()), values[order]
    return float(min((values[best] + values[best + 1]) / 2, np.nextafter(values[best + 1], values[best])))


def _candidates(
    table: Floats, squares: Floats, curves: Curves, parents: Ints, scores: Floats, rows: Floats, pairs: bool
) -> Ints:
    """The products of a parent and a curve with the highest score statistics. These allow for uneven noise."""
    found, statistics = [], []
    lines = _alone(np.arange(1, curves.lines))
    for each, count in [(parents, len(table)), *[(lines, curves.lines)] * pairs]:
        moved = table[each].prod(1) * scores.astype(np.float32)
        variance = (np.square(moved) / rows.astype(np.float32)) @ squares[:count].T
        statistic = np.square(moved @ table[:count].T) / (variance + 1e-20)
        same = (np.where(each > 0, curves.column[each], -2)[:, :, None] == curves.column[:count]).any(1)
        statistic[same] = 0
        # Each parent keeps a few curves in each number, so that near copies of one do not crowd the others out.
        best = np.flatnonzero(statistic > LEAST_GAIN / 3)
        best = best[np.argsort(-statistic.flat[best])[: 8 * CANDIDATES]]
        parent, curve = np.unravel_index(best, statistic.shape)
        key = parent * curves.lines + curves.column[curve] + 1
        order = np.argsort(key, kind="stable")
        place = np.empty(len(key), int)
        place[order] = np.arange(len(key)) - np.searchsorted(key[order], key[order])
        keep = place < np.where(each[parent, 0] > 0, 2, 8)
        found.append(np.column_stack([each[parent, :-1], curve])[keep])
        statistics.append(statistic[parent, curve][keep])
    best = np.argsort(-np.concatenate(statistics), kind="stable")[:CANDIDATES]
    products = -np.sort(-np.vstack(found)[best], axis=1)
    # With a product go its factors.
    alone = np.append(products, np.arange(curves.lines if pairs and curves.lines <= FEW_NUMBERS else 1))
    return _distinct(np.vstack([products, _alone(alone)]))


def _alone(curves: Ints) -> Ints:
    """Terms of one factor each."""
    return curves[:, None] * (np.arange(MOST_FACTORS) == 0)


def _distinct(factors: Ints) -> Ints:
    """Each term once, in order. On so few, `np.unique` takes several times as long."""
    return np.array(sorted(set(map(tuple, factors.tolist()))))


def _stepwise(
    values: Floats, weight: Floats, target: Floats, noise: float, start: int, kept: int, most: float, known: bool
) -> tuple[Ints, Floats]:
    """Efroymson's forward and backward selection, by sweeping. It begins with `start` terms and never drops `kept`."""
    swept = gram_matrix(np.vstack([values, target]), weight)
    sizes, inside, rows = swept.diagonal()[:-1].copy(), np.zeros(len(values), bool), weight.sum()
    swept[:-1, :-1] += np.diag(1e-8 * sizes + 1e-12 + 0.5 * known * (np.arange(len(sizes)) > 0))

    def sweep(at: int) -> None:
        pivot, column = swept[at, at], swept[at].copy()
        swept[:] -= np.outer(column, column / pivot)
        swept[at] = swept[:, at] = column / abs(pivot)
        swept[at, at], inside[at] = -1 / pivot, not inside[at]

    for at in range(start):
        sweep(at)
    for _ in range(2 * len(values)):
        noise = noise if known else max(swept[-1, -1], 0) / max(rows - inside.sum(), 1) + 1e-7
        pivots = swept.diagonal()[:-1]
        gains = swept[-1, :-1] ** 2 / np.abs(pivots) / noise
        losses = np.where(inside & (np.arange(len(gains)) >= kept), gains, np.inf)
        gains = np.where(~inside & (pivots > 1e-4 * sizes), gains, 0)
        if losses.min() < LEAST_GAIN / 2:
            sweep(int(losses.argmin()))
        elif gains.max() > LEAST_GAIN and inside.sum() < most:
            sweep(int(gains.argmax()))
        else:
            break
    return np.flatnonzero(inside), swept[-1, :-1][inside]


def _refit(training: TrainingSet, terms: Floats, *starts: Floats) -> Floats:
    """Newton's method from the best of these weights. With a rare outcome, a whole step can overshoot."""
    penalty = np.append(1e-9, np.full(len(terms) - 1, 0.5 if training.binary else 1e-6))

    def loss(weights: Floats) -> float:
        return float(training.loss(weights @ terms).sum() + penalty @ weights**2 / 2)

    weights, least = min(((each, loss(each)) for each in starts), key=lambda pair: pair[1])
    for _ in range(NEWTON_STEPS if training.binary else 1):
        weight, residual, _ = training.working(weights @ terms)
        gradient = terms @ (weight * residual) - penalty * weights
        step = np.linalg.solve(gram_matrix(terms, weight) + np.diag(penalty), gradient)
        for size in STEP_SIZES:
            if (found := loss(weights + size * step)) < least:
                weights, least = weights + size * step, found
                break
        if step @ gradient < SETTLED:
            break
    return weights
