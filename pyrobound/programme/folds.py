"""The rows in strata and groups, with the weights on which a dual is found and those on which it is scored."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pyrobound.data import Data, Floats, Ints, distinct
from pyrobound.programme.reduction import Reduction, arms_of

# Past this many, groups that merge rows hardly move the bounds.
MOST_COARSE_GROUPS = 80
# A group with fewer scored rows than this has no variance to speak of, and enters no constraint.
FEWEST_ROWS = 5


@dataclass(frozen=True, eq=False)
class Fold:
    """All the rows in strata. The dual is found on the weights `trained`, and gives a bound on the weights `scored`.

    Both sum to one, and give each group the same share. A group is a level of the instruments in a stratum, and under
    a limit on hidden confounding one level of the limited variable there.
    """

    stratum: Ints
    level: Ints
    group: Ints
    trained: Floats
    scored: Floats
    plain: Floats  # the scored rows' own weights
    comparable: NDArray[np.bool_]  # whether the row's level can be set beside the others
    limited: NDArray[np.bool_]  # whether its level of the limited variable can be set beside the rest
    block: Ints  # the strata of a block differ only in what the regressions predict
    centres: Floats | None = None  # those predictions, by stratum
    detail: Ints | None = None  # finer strata, within which a witness matches its rows to the controls


def groups_of(data: Data, reduction: Reduction, stratum: Ints, level: Ints) -> Ints:
    return distinct([stratum, level, arms_of(data, reduction)], len(data))[1]


def usable(data: Data, offered: Ints, group: Ints, weights: Floats, fewest: float) -> tuple[NDArray[np.bool_], ...]:
    """By row: whether its level has so many rows under each of the weights, and whether its group and the rest do."""
    whole, own = (np.array([np.bincount(label, each)[label] for each in weights]) for label in (offered, group))

    def filled(mass: Floats) -> NDArray[np.bool_]:
        return np.asarray(mass.min(0) * data.rows >= fewest * (1 - 1e-9))

    alone = np.bincount(offered)[offered] == np.bincount(group)[group]
    return filled(whole), filled(own) & (alone | filled(whole - own))


def halves_of(data: Data) -> Floats:
    """The weights of the two halves. A group that one lacks borrows the other's rows."""
    return data.halves + 1e-12 * data.weight


def shared_out(weight: Floats, group: Ints, like: Floats) -> Floats:
    """These weights within each group, and the group's share of `like`."""
    return weight * (np.bincount(group, like) / np.bincount(group, weight) / like.sum())[group]
