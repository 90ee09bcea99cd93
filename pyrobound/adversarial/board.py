"""The data laid out for the game, and the bound that any critic proves on them."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from pyrobound.adversarial.design import MOST_GAINS, Design
from pyrobound.adversarial.game import Game, Layout
from pyrobound.adversarial.payoffs import Payoffs, tabulate
from pyrobound.adversarial.plan import Plan
from pyrobound.data import Floats, Ints, distinct, stream
from pyrobound.fitting.kernels import MOST_ROWS
from pyrobound.fitting.lottery import Lottery
from pyrobound.fitting.partition import partition
from pyrobound.problem import Contrast, Problem
from pyrobound.solution import End

# The rows of `Board.weight`: all the data, then each half.
WHOLE, FIRST_HALF, SECOND_HALF = range(3)
# The cells that contexts may be split into. More bring the witnesses closer to the ends; the ends stay valid.
MOST_CELLS = 240
# The price of leaving data unmatched, in spreads of the gain. It is far above anything a match can cost, so the data
# are matched wherever they can be.
PENALTY = 20.0
# A critic that is trained on half of the data pays less. Its prices stay small, and so does their noise on the rest.
HALF_PENALTY = 2.0
# Where an identified law and the rows disagree by noise, the rows give way.
EXPERIMENT_TRUST = 3.0


@dataclass(frozen=True, eq=False)
class Board:
    """Units are pieces of rows that agree in group, sighting and context. Cells are sets of units with like payoffs.

    An experiment is a further group whose share is zero: it constrains the types and adds nothing to the gain.
    """

    design: Design
    payoffs: Payoffs
    layout: Layout
    stratum_weight: Floats
    share: Floats  # each group's share of its stratum
    rows: Floats  # each group's effective number of rows
    cell: Ints  # by unit, as are the next three
    sighting: Ints
    context: Ints
    weight: Floats  # the share of its group
    piece_row: Ints  # by piece of the data, as are the next two
    piece_unit: Ints
    piece_weight: Floats
    thinned: bool  # some contexts stand for others
    contrast: Contrast
    rounded: bool  # groups agree on the grid, which falls short of agreeing

    @property
    def group(self) -> Ints:
        return self.layout.group[self.cell]

    @property
    def piece_cell(self) -> Ints:
        return self.cell[self.piece_unit]

    @cached_property
    def piece_share(self) -> Floats:
        """Each piece's share of its group."""
        group = self.group[self.piece_unit]
        return self.piece_weight / np.bincount(group, self.piece_weight)[group]

    def group_means(self, per_unit: Floats) -> Floats:
        return np.bincount(self.group, self.weight[WHOLE] * per_unit)

    def halved(self, first_half: Floats) -> Board:
        """The board with other halves, given by the share of each row in the first."""
        weight, share = self.weight.copy(), first_half[self.piece_row]
        for part, taken in ((FIRST_HALF, share), (SECOND_HALF, 1 - share)):
            by_unit = np.bincount(self.piece_unit, self.piece_weight * taken)
            weight[part, : len(by_unit)] = by_unit
        return replace(self, weight=_within_groups(weight, self.group))

    @cached_property
    def scale(self) -> float:
        """The spread of the payoffs, in which the game measures gains."""
        return float(np.ptp(self.payoffs.ends) * np.abs(self.contrast.weights).max()) or 1.0

    def _pay(self, end: End | None) -> Floats:
        """What each point adds to the gain, by context and dose. The lower end's gain is minus the effect."""
        least, most = (self.payoffs.ends - self.payoffs.ends.min()) / self.scale
        if end is None:
            return np.zeros_like(least)
        weights = np.array(self.contrast.weights)[:, None] * (1 if end == "upper" else -1)
        return np.maximum(weights * least, weights * most)

    def _gain(self, pay: Floats, group: Ints, sighting: Ints) -> Floats:
        types, pay = self.design.types, pay * self.share[group, None, None]
        return np.where(self.design.allowed[sighting], pay[:, 0, types[:, 0]] + pay[:, 1, types[:, 1]], -np.inf)

    def game(self, end: End | None, part: int = WHOLE) -> Game:
        """The game for one end on a part of the data. With no end, the generator seeks only to fit."""
        pay, groups = self._pay(end)[self.context], np.arange(len(self.share))

        def average(label: Ints) -> Floats:
            sums = np.zeros((label.max() + 1, *pay.shape[1:]))
            np.add.at(sums, label, pay * self.weight[WHOLE, :, None, None])
            return sums / np.bincount(label, self.weight[WHOLE])[:, None, None]

        sighting = np.zeros(len(self.layout.group), int)
        sighting[self.cell] = self.sighting
        gain = self._gain(average(self.cell), self.layout.group, sighting)
        spare = self._gain(average(self.group), groups, np.full(len(groups), -1))
        # A large group is known better than a small one, so it costs more to contradict.
        trust = np.where(self.share > 0, np.sqrt(self.share), EXPERIMENT_TRUST)
        if end is not None:
            trust = (
                trust
                / -np.maximum.reduceat(-trust, distinct([self.layout.stratum], len(trust))[0])[self.layout.stratum]
            )
        penalty = PENALTY * trust if part == WHOLE or end is None else np.full(len(groups), HALF_PENALTY)
        return Game(self.layout, gain, spare, np.bincount(self.cell, self.weight[part]), penalty)

    def charges(self, critic: Floats) -> Floats:
        """The critic's values, moved so that those of a stratum's groups cancel, type by type."""
        return critic - self.share[:, None] * self.layout.over_groups(critic)[self.layout.stratum]

    def best_responses(self, end: End | None, critic: Floats) -> Floats:
        """Each unit's gain from its best type, net of the critic's charge. Any critic makes their total a bound."""
        pay, group, critic = self._pay(end), self.group, self.charges(critic)
        blocks = np.array_split(np.arange(len(group)), 1 + len(group) * critic.shape[1] // MOST_GAINS)
        gains = (self._gain(pay[self.context[at]], group[at], self.sighting[at]) - critic[group[at]] for at in blocks)
        return np.concatenate([gain.max(1) for gain in gains])

    def total(self, per_unit: Floats, part: int = WHOLE) -> float:
        """The sum over groups of their means, averaged over the strata."""
        return float(self.stratum_weight[self.layout.stratum[self.group]] * self.weight[part] @ per_unit)

    def effect(self, end: End, gain: float) -> float:
        # Rounding clears the solver's dust, and adding zero clears a negative zero.
        origin = self.contrast.constant + sum(self.contrast.weights) * float(self.payoffs.ends.min())
        return origin + self.scale * round(gain if end == "upper" else -gain, 14) + 0.0

    def always_seen(self, arm: int) -> bool:
        """Whether, in every stratum, some group shows every unit's frontier in this arm."""
        hidden = np.bincount(self.group, self.sighting // len(self.design.grid) != arm) > 0
        return bool(self.layout.over_groups((~hidden).astype(int)).all())


def make_board(problem: Problem, plan: Plan, design: Design) -> Board:
    data, strata = plan.data, design.strata
    row, sighting, part = design.sightings(data.values, data.values[problem.treatment])
    group, weight = strata.group[row], part * (strata.tilt * np.vstack([data.weight, data.halves]))[:, row]
    kind = group * len(design.allowed) + sighting
    stand_in, thinned = _stand_ins(problem, plan, design, row, kind, weight[WHOLE])
    first, context = distinct([stand_in], len(row))
    mass = np.bincount(context, part * data.weight[row])
    payoffs = tabulate(problem, plan, design.grid, stand_in[first], mass)

    first, unit = distinct([kind, context], len(row))
    unit_weight: Floats = np.stack([np.bincount(unit, each) for each in weight])
    profile = payoffs.ends.mean(0)[context[first]]
    profile = (profile - profile.mean(2, keepdims=True)).reshape(len(first), -1)
    most_cells = min(MOST_CELLS, MOST_GAINS / len(design.types))
    cell = partition(profile, unit_weight[WHOLE], most_cells / (2 + 2 * bool(plan.formula)), start=kind[first])
    groups = group.max() + 1
    units = [(group[first], cell, sighting[first], context[first], unit_weight)]

    for arm, experiment in enumerate(plan.formula.experiments if plan.formula else ()):
        rows, seen, part = design.sightings(experiment.values, np.full(len(experiment.weight), design.arms[arm]))
        law = np.bincount(seen, part * experiment.weight[rows])
        (seen,), start = np.nonzero(law), units[-1][1].max() + 1
        zeros = np.zeros(len(seen), int)
        units.append((zeros + groups + arm, start + np.arange(len(seen)), seen, zeros, np.tile(law[seen], (3, 1))))
    unit_group, cell, sighting, context, unit_weight = (
        np.concatenate(each, axis=-1) for each in zip(*units, strict=True)
    )

    cell_group, group_stratum = np.zeros(cell.max() + 1, int), np.zeros(unit_group.max() + 1, int)
    cell_group[cell], group_stratum[strata.group] = unit_group, strata.stratum
    stratum_weight, group_weight = (
        np.bincount(strata.stratum, data.weight),
        np.bincount(strata.group, data.weight, len(group_stratum)),
    )
    return Board(
        design,
        payoffs,
        Layout(cell_group, group_stratum),
        stratum_weight,
        group_weight / stratum_weight[group_stratum],
        group_weight * data.size,
        cell,
        sighting,
        context,
        _within_groups(unit_weight, unit_group),
        row,
        unit,
        weight[WHOLE],
        thinned,
        problem.effect,
        len(group_stratum) > 1 and not design.grid.holds(data.values),
    )


def _within_groups(weight: Floats, group: Ints) -> Floats:
    """A group that one half lacks borrows the other's rows."""
    weight = weight + 1e-12 * weight[WHOLE]
    return weight / np.stack([np.bincount(group, each) for each in weight])[:, group]


def _stand_ins(
    problem: Problem, plan: Plan, design: Design, row: Ints, kind: Ints, weight: Floats
) -> tuple[Ints, bool]:
    """For each piece, the row whose context is evaluated for it, and whether that ever differs from its own.

    Where there are too many contexts, pieces of one kind with nearby contexts share that of one of them, drawn by
    weight. That keeps every mean, and adds less noise than a plain sample would.
    """
    data, names = plan.data, plan.data.ordered(plan.context(problem.treatment).values())
    first, context = data.cells(names)
    points = len(design.grid)
    most = MOST_ROWS / 2 / points / max(1, points / 40)
    if len(first) <= most:
        return first[context[row]], False
    cluster = partition(data.features(names)[row].astype(float), weight, most, start=kind)
    chance = stream(problem.seed, "stand-ins").random(cluster.max() + 1)
    return row[Lottery(cluster, weight).draw(np.arange(len(chance)), chance)][cluster], True
