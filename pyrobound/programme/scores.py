"""From duals to an end: its value on held-out rows, its influence function, and the test of the constraints."""

from __future__ import annotations

import math
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import special

from pyrobound.data import Data, Floats, Ints, distinct, stream
from pyrobound.fitting.bias import left_by_smoothing, too_faint_to_learn
from pyrobound.fitting.critic import FALSE_ALARMS
from pyrobound.inference.errors import InfluenceFunction
from pyrobound.inference.groups import error_within
from pyrobound.programme.building import Programme
from pyrobound.programme.folds import Fold
from pyrobound.programme.master import Master, Optimum
from pyrobound.solution import finish

# The cap on a dual, in spreads of the payoff. It is far above what any needs, so the data are matched if they can be.
PENALTY = 20.0
# A dual that is found on half of the rows has a lower cap, which keeps its noise on the other half small.
HALF_PENALTY = 1.0
# A dual at its cap has noise in proportion to it. These lower caps are tried, at a price of this many standard errors.
LOWER_PENALTIES, PRICE_OF_NOISE = (1 / 3, 1 / 10, 1 / 30, 1 / 100), 2.0
# Where constraints tie, one split of the rows is noisy. A programme with at most this many entries gets more.
SMALL_PROGRAMME, SPLITS = 2000, 6
# With fitted propensities, error in the fit alone can break the constraints by about this much.
FIT_SLACK = 0.02


@dataclass(frozen=True, eq=False)
class Scored:
    """One dual and its scores by row. Those in `typed` are weighted to the strata, and those in `observed` are not."""

    master: Master
    optimum: Optimum
    payoff: Floats  # by entry
    observed: Floats

    @cached_property
    def typed(self) -> Floats:
        return self.master.scores(self.payoff, self.optimum)

    @property
    def bound(self) -> float:
        return float(self.master.fold.scored @ self.typed + self.master.fold.plain @ self.observed)

    def _group_means(self, weight: Floats) -> Floats:
        """By row: the mean of `typed` in its group, under these weights."""
        group = self.master.fold.group
        return (np.bincount(group, weight * self.typed) / np.bincount(group, weight))[group]

    def cautious(self, data: Data) -> float:
        """What the training rows attain, plus a margin for the noise in their scores."""
        weight = self.master.fold.trained
        left = self.typed - self._group_means(weight)
        return self.optimum.value + PRICE_OF_NOISE * math.sqrt(np.sum((weight * left) ** 2 / data.weight) / data.rows)

    def by_row(self, worst: Floats | None = None) -> Floats:
        """A group's mean is the slope of the bound in its share, so these follow a row's own propensities too."""
        fold = self.master.fold
        typed, observed = (self.typed, self.observed) if worst is None else (worst, self.observed.max())
        weight = 1 if fold.centres is None else fold.scored / fold.plain
        means = self._group_means(fold.scored)
        return means + weight * (typed - means) + observed

    def centred(self) -> Floats:
        """`by_row`, with the stratum's mean for that of the row's level, whose share varies within the stratum."""
        fold = self.master.fold
        compared = distinct([fold.stratum, fold.comparable], len(fold.level))[1]
        offered = distinct([compared, fold.level], len(fold.level))[1]
        whole, own = (
            (np.bincount(at, fold.scored * self.typed) / np.bincount(at, fold.scored))[at] for at in (compared, offered)
        )
        return self.by_row() + fold.comparable * (whole - own)

    def error(self, programme: Programme) -> InfluenceFunction:
        """Rows move the means of their groups, and the groups' shares."""
        data, fold = programme.data, self.master.fold
        weight = fold.scored if programme.strata.fitted else data.weight
        weight = (weight + fold.trained) / 2 if programme.strata.fitted else weight
        means = self._group_means(weight)
        varies = (np.bincount(fold.group, np.abs(self.typed - means)) > 1e-12)[fold.group]
        within = error_within(data, fold.group, weight * varies, weight * (self.typed - means))
        return within + InfluenceFunction.of_mean(data, means + self.observed)


@dataclass(frozen=True, eq=False)
class Objective:
    """The greatest mean of a payoff with a spread of about one. `name` says which earlier solves it is like."""

    programme: Programme
    typed: Floats  # by entry
    observed: Floats  # by row
    name: str
    seed: int

    def score(self, master: Master, optimum: Optimum) -> Scored:
        rows = master.population.observed
        observed = self.observed - optimum.multipliers @ rows if len(rows) else self.observed
        return Scored(master, optimum, self.typed, observed)

    def on(self, fold: Fold, robust: bool = True) -> Generator[None, None, Scored]:
        master, whole = self.programme.master(fold), fold is self.programme.strata.whole
        penalty = (PENALTY if whole else HALF_PENALTY) if self.typed.any() else 1.0
        return self.score(master, (yield from master.solve(self.typed, penalty, self.name, robust and not whole)))

    def _for_other_rows(self, fold: Fold, broken: float) -> Generator[None, None, Scored]:
        """Where a table breaks the constraints, duals reach their cap. Under a skewed payoff that is far too high."""
        programme, found = self.programme, [(yield from self.on(fold))]
        master, capped = found[0].master, broken > FIT_SLACK * programme.strata.fitted
        for penalty in LOWER_PENALTIES if capped and not programme.types.exact else ():
            found.append(self.score(master, (yield from master.solve(self.typed, penalty, self.name, True))))
        return min(found, key=lambda each: each.cautious(programme.data)) if found[1:] else found[0]

    def solve(self) -> Generator[None, None, Maximum]:
        programme, primal, held_out = self.programme, [], []
        for master in programme.primal:
            primal.append((yield from self.on(master.fold, robust=False)))
        for place, fold in enumerate(programme.strata.folds if programme.cross_fitted else ()):
            # A table that was shrunk has little noise left, unless a constraint turns on its small cells.
            broken = primal[0 if programme.strata.whole else place].optimum.broken
            steady = programme.strata.fitted and programme.reduction.gamma is None and not broken
            held_out.append(primal[place] if steady else (yield from self._for_other_rows(fold, broken)))
        return Maximum(self, primal, held_out)


@dataclass(frozen=True, eq=False)
class Maximum:
    objective: Objective
    primal: Sequence[Scored]
    held_out: Sequence[Scored]

    @property
    def attained(self) -> float:
        observed = self.objective.observed
        return float(np.mean([each.optimum.value + each.master.fold.trained @ observed for each in self.primal]))

    @property
    def broken(self) -> float:
        return float(np.mean([each.optimum.broken for each in self.primal]))

    @property
    def bound(self) -> float:
        """A dual that is scored on its own rows has fitted their noise, so the held-out bound stands if it is wider."""
        own = [each.bound + each.optimum.paid for each in self.primal if self.objective.programme.strata.whole]
        return max([*own, *([_mean_bound(self.held_out)] if self.held_out else [])])

    def by_row(self, worst: bool, like: Ints | None = None) -> Floats:
        """Each row's score, uncentred. With `worst`, the most that a row of its kind could have: see `Master.worst`."""
        duals, typed = self.held_out or self.primal, self.objective.typed
        # A row is scored in one fold, which is either with equal probability.
        return np.mean(
            [each.by_row(each.master.worst(typed, each.optimum, like) if worst else None) for each in duals], axis=0
        )

    def held_out_rows(self) -> Floats:
        """Each row's score, from only the duals that were found without it."""
        weights = [each.master.fold.plain for each in self.duals]
        return np.average([each.centred() for each in self.duals], axis=0, weights=weights)

    def rechecked(self) -> float:
        """The bound, worked out afresh from the duals and the rows."""
        again = ([self.objective.score(at.master, at.optimum) for at in each] for each in (self.primal, self.held_out))
        return Maximum(self.objective, *again).bound

    @cached_property
    def duals(self) -> Sequence[Scored]:
        """Those whose errors are the end's. A table's own dual follows its noise, so these are found on halves."""
        programme = self.objective.programme
        if self.held_out or not programme.reduction.constrained:
            return self.held_out or self.primal
        folds, rng = list(programme.strata.folds), stream(self.objective.seed, "further halves")
        small = len(programme.entries.type) * (folds[0].group.max() + 1) <= SMALL_PROGRAMME
        if "folds" not in programme.found:
            programme.found["folds"] = [at for _ in range((SPLITS - 1) * small) for at in programme.strata.halved(rng)]
        return [finish(self.objective.on(fold)) for fold in (*folds, *programme.found["folds"])]

    def error(self, randomised: bool) -> InfluenceFunction:
        """`randomised` says that the graph has the controls bear on the outcomes alone."""
        programme, duals = self.objective.programme, self.duals
        each = [dual.error(programme) for dual in duals]
        error = sum(each, InfluenceFunction()) * (1 / len(each))
        # Two halves score each other's noise, which can double the variance of what their duals do not share.
        unshared = (1 + 4 / len(each)) * np.mean([(one + error * -1).spread ** 2 for one in each])
        error += InfluenceFunction(
            shift=max(_mean_bound(duals) - self.bound, 0),
            variance=float(unshared),
            unseen=_unseen(duals[0], self.objective),
        )
        if not programme.strata.fitted or randomised:
            return error
        removed = float(np.mean([_removed(dual) for dual in duals]))
        faint = too_faint_to_learn(programme.data, len(programme.reduction.instruments.controls), error.spread)
        return error + InfluenceFunction(
            shift=max(left_by_smoothing(removed, removed, error.spread), 0), variance=faint**2
        )


def _mean_bound(duals: Sequence[Scored]) -> float:
    return float(np.mean([each.bound for each in duals]))


def _unseen(dual: Scored, objective: Objective) -> float:
    """One more row of a table can be worth the whole spread of the payoff, over the rows of its group."""
    fold, programme = dual.master.fold, objective.programme
    of_events = len(np.unique(objective.typed)) <= 3  # one event pays two values, and a difference of two pays three
    if not ((programme.types.exact or of_events) and programme.types.outcomes):
        return 0.0
    share = np.bincount(fold.group, fold.scored)[fold.group] / np.bincount(fold.stratum, fold.scored)[fold.stratum]
    constrained = share[fold.comparable & (fold.scored > 1e-9 / len(share))]
    return float(1 / constrained.min(initial=1) / programme.data.rows)


def _removed(dual: Scored) -> float:
    """How far adjusting for the controls moved the bound, by what each cell is worth at each level in any stratum."""
    fold, cells = dual.master.fold, dual.master.entries.cells
    share = np.bincount(fold.group, fold.scored)[fold.group]
    arm = distinct([fold.level, fold.group - _first_group(fold)], len(share))[1]
    adjusted = fold.scored / share * np.bincount(fold.stratum, fold.scored)[fold.stratum] * fold.comparable
    within = dual.typed - (np.bincount(fold.group, fold.scored * dual.typed)[fold.group]) / share
    adjusted, plain = (each[cells.row] * cells.share + 1e-300 for each in (adjusted, fold.plain * fold.comparable))
    arm, gain = arm[cells.row], (within * share / np.bincount(fold.stratum, fold.scored)[fold.stratum])[cells.row]
    kind = distinct([arm, cells.cell], len(arm))[1]
    worth = (np.bincount(kind, adjusted * gain) / np.bincount(kind, adjusted))[kind]
    return float(worth @ (adjusted / np.bincount(arm, adjusted)[arm] - plain / np.bincount(arm, plain)[arm]))


def _first_group(fold: Fold) -> Floats:
    """For each row, the first group of its stratum and level."""
    first, place = distinct([fold.stratum, fold.level], len(fold.group))
    least = np.full(len(first), fold.group.max())
    np.minimum.at(least, place, fold.group)
    return least[place]


def contradicted(programme: Programme, seed: int) -> Generator[None, None, bool]:
    """Whether duals that sought only misfit find more than sampling noise explains.

    If the data fit, the bound on a payoff of zero is zero or more. A dual from all the rows is allowed for having
    picked the worst of many directions, by Scheffé's method. Those from halves are tested on the other halves.
    """
    strata, data = programme.strata, programme.data
    nothing = Objective(programme, np.zeros(len(programme.entries.type)), np.zeros(len(data)), "fit", seed)

    def variance(dual: Scored) -> float:
        # A small group may by chance show one value only, so one row at the far end is allowed for.
        error, dual_costs, fold = dual.error(programme), dual.optimum.dual_costs, dual.master.fold
        reach = np.ptp(dual_costs, axis=1)[dual.master.kind] if dual_costs.size else np.zeros(len(data))
        mass = np.bincount(fold.group, data.weight)[fold.group]
        return error.spread**2 + error.variance + float(data.weight @ (reach**2 / (mass * data.size + 1))) / data.size

    halves = []
    for fold in strata.folds:
        halves.append((yield from nothing.on(fold)))
    misfit = -_mean_bound(halves) - FIT_SLACK * strata.fitted
    if misfit > -special.ndtri(FALSE_ALARMS / 2) * math.sqrt(np.mean([variance(each) for each in halves])) + 1e-9:
        return True
    if not strata.whole:
        return False
    whole = yield from nothing.on(strata.whole)
    freedom = (
        len(whole.master.unit_kind) - strata.whole.group.max() - 1
        if programme.reduction.constrained
        else len(whole.optimum.multipliers)
    )
    return -whole.bound > math.sqrt(special.chdtri(max(freedom, 1), FALSE_ALARMS / 2) * variance(whole)) + 1e-9
