"""Penalised linear and logistic regression, with random effects for columns of many labels."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy import sparse, special

from pyrobound.data import Floats, Ints
from pyrobound.deadline import check_deadline
from pyrobound.nuisance.features import MOST_VALUES, Features

# Rounds of Newton's method, of backfitting, and of choosing the penalties. All three have about settled by then.
ROUNDS = 6
# Shrinking an effect leaves some of its confounding in, so a mean's penalties are this share of those that fit best.
UNDERSMOOTHING = 0.3
# Log odds stay within this, so that a perfect separation leaves them finite.
MOST_LOG_ODDS = 12.0
# One step moves them by no more than this on average. With a rare outcome, a longer one overshoots.
LONGEST_STEP = 1.0
# A slope differs between labels if its score is this many standard errors. So many slopes may.
LEAST_VARYING, MOST_VARYING = 4.0, 8
# Outliers count as no further out than this many standard deviations in the search for a bend.
FURTHEST = 3.0


@dataclass(frozen=True, eq=False)
class TrainingSet:
    """What a learner is fitted to. `weight` counts rows. A `target` that is not `binary` has a spread of about one."""

    features: Features
    target: Floats
    weight: Floats
    binary: bool

    def __getitem__(self, rows: Ints) -> TrainingSet:
        return TrainingSet(self.features[rows], self.target[rows], self.weight[rows], self.binary)

    @staticmethod
    def inverse_link(index: Floats, binary: bool) -> Floats:
        return special.expit(index.clip(-MOST_LOG_ODDS, MOST_LOG_ODDS)) if binary else index

    def mean(self, index: Floats) -> Floats:
        return self.inverse_link(index, self.binary)

    @property
    def start(self) -> float:
        """The index of the best constant. Half a row of each kind keeps it finite."""
        total, rows = float(self.weight @ self.target), float(self.weight.sum())
        return float(special.logit((total + 0.5) / (rows + 1))) if self.binary else total / rows

    def loss(self, index: Floats) -> Floats:
        """Each row's."""
        return self.weight * (
            np.logaddexp(0, index) - self.target * index if self.binary else (self.target - index) ** 2
        )

    def working(self, index: Floats) -> tuple[Floats, Floats, float]:
        """The weights and residuals of a Newton step from `index`, and the variance of a residual of weight one."""
        mean = self.mean(index)
        if self.binary:
            variance = np.maximum(mean * (1 - mean), 1e-4)
            return self.weight * variance, (self.target - mean) / variance, 1.0
        residual = self.target - mean
        return self.weight, residual, float(self.weight @ residual**2 / self.weight.sum()) + 1e-10


@dataclass(frozen=True, eq=False)
class Line:
    """An index that is linear in the numbers, plus an effect for each code. The last effect, of zero, is for -1."""

    intercept: float
    slopes: Floats
    effects: list[Floats]
    varying: dict[tuple[int, int], Floats]  # by column of codes and number: what each code adds to that slope

    def parts(self, features: Features) -> Floats:
        """That of the numbers, and then that of each column of codes."""
        coded = (effect[codes] for effect, codes in zip(self.effects, features.codes, strict=True))
        return np.array([self.slopes.astype(np.float32) @ features.numbers, *coded])

    def __call__(self, features: Features) -> Floats:
        varying = (each[features.codes[code]] * features.numbers[at] for (code, at), each in self.varying.items())
        return self.intercept + self.parts(features).sum(0, dtype=float) + sum(varying)


def gram_matrix(terms: Floats, weight: Floats) -> Floats:
    """The weighted sums of products. BLAS works out only half of a matrix times its own transpose."""
    rooted = terms * np.sqrt(weight)
    return rooted @ rooted.T


def fit_line(training: TrainingSet, free: Ints) -> Line:
    """Each penalty is that of empirical Bayes (MacKay, 1992). The numbers in `free` have next to none."""
    features, share = training.features, 1.0 if training.binary else UNDERSMOOTHING
    terms = np.vstack([np.ones(len(features)), features.numbers])
    held = np.append(False, ~np.isin(np.arange(len(terms) - 1), free))
    slopes, prior = np.append(training.start, np.zeros(len(terms) - 1)), 0.25
    effects = [np.zeros(MOST_VALUES + 1) for _ in features.codes]
    index, gram = slopes @ terms, None
    varying: dict[tuple[int, int], Floats] = {}
    for turn in range(ROUNDS):
        check_deadline()
        weight, residual, noise = training.working(index)
        gram = gram_matrix(terms, weight) if training.binary or gram is None else gram
        penalty = np.where(held, share * noise / prior, 1e-2 * noise + 1e-9)
        inverse = np.linalg.inv(gram + np.diag(penalty))
        step = inverse @ (terms @ (weight * residual) - penalty * slopes * (np.arange(len(slopes)) > 0))
        moved = step @ terms
        excess = max(np.sqrt(weight @ moved**2 / weight.sum()) / LONGEST_STEP, 1) if training.binary else 1
        slopes, moved = slopes + step / excess, moved / excess
        prior = max(slopes[held] @ slopes[held] / max((1 - penalty * inverse.diagonal())[held].sum(), 1e-3), 1e-6)
        for place, codes in enumerate(features.codes):
            before = effects[place][codes]
            effects[place] = _random_effects(codes, residual - moved + before, weight, noise * share, noise)
            moved += effects[place][codes] - before
        if turn == 1 and effects:
            varying = {
                pair: np.zeros(MOST_VALUES + 1) for pair in _varying_slopes(features, weight * (residual - moved))
            }
        for (code, at), before in varying.items():
            codes, number = features.codes[code], features.numbers[at]
            partial = np.divide(residual - moved, number, out=np.zeros(len(number)), where=number != 0) + before[codes]
            varying[code, at] = _random_effects(codes, partial, weight * number**2, noise * share, noise)
            moved += (varying[code, at] - before)[codes] * number
        index = index + moved
    return Line(float(slopes[0]), slopes[1:], effects, varying)


def _varying_slopes(features: Features, scores: Floats) -> list[tuple[int, int]]:
    """The columns of codes and the numbers whose slopes differ between the codes, by a score test."""
    found, products = dict[tuple[int, int], float](), np.multiply(features.numbers.T, scores[:, None], order="C")
    squares = np.square(products)
    powers = products, squares, np.square(squares)
    for code, codes in enumerate(features.codes):
        members = sparse.csc_array((np.ones(len(codes)), codes, np.arange(len(codes) + 1)))
        first, second, fourth = (members @ each for each in powers)
        excess, spread = first**2 - second, np.sqrt(2 * (second**2 - fourth).sum(0).clip(0)) + 1e-300
        found |= {(code, at): score for at, score in enumerate(excess.sum(0) / spread) if score > LEAST_VARYING}
    return sorted(found, key=lambda pair: -found[pair])[:MOST_VARYING]


def principal_bend(training: TrainingSet, line: Line, assigned: Ints) -> Floats:
    """The direction among the numbers in which the line's residuals bend most (Li, 1992)."""
    numbers, share = training.features.numbers.clip(-FURTHEST, FURTHEST), training.weight / training.weight.sum()
    centred = (numbers - (numbers @ share)[:, None]) * ~np.isin(np.arange(len(numbers)), assigned)[:, None]
    residual = (training.target - training.mean(line(training.features))).clip(-FURTHEST, FURTHEST)
    spreads, axes = np.linalg.eigh((centred * share) @ centred.T)
    whiten = axes[:, spreads > 1e-2] / np.sqrt(spreads[spreads > 1e-2])
    if not whiten.size:
        return np.zeros(len(numbers))
    bends, directions = np.linalg.eigh(
        whiten.T @ (centred * share * (residual - share @ residual)) @ centred.T @ whiten
    )
    direction = whiten @ directions[:, np.abs(bends).argmax()]
    return direction * np.sign(direction[np.abs(direction).argmax()])


def _random_effects(codes: Ints, residual: Floats, weight: Floats, shrinking: float, noise: float) -> Floats:
    """Each level's mean, shrunk by the spread between levels that DerSimonian and Laird's moments give."""
    mass, total = (np.bincount(codes, each, MOST_VALUES + 1) for each in (weight, weight * residual))
    total, seen = total - mass * total.sum() / mass.sum(), mass > 0
    excess = (total[seen] ** 2 / mass[seen]).sum() - noise * (seen.sum() - 1)
    between = max(excess, 0) / max(mass.sum() - mass @ mass / mass.sum(), 1e-9)
    return total * between / (mass * between + shrinking)
