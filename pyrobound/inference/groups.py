"""The error of residuals that were centred within groups, some of which may hold few independent units.

A unit with a share h of its group's weight hides that share of its own variance, so its residual is divided by the root
of 1 - h. The degrees of freedom are those that the variance would have if all residuals were alike. They depend on the
weights alone, so residuals that are small by chance cannot raise them (Bell and McCaffrey, 2002).
"""

from __future__ import annotations

import math

import numpy as np
from scipy import sparse

from pyrobound.data import Data, Floats, Ints
from pyrobound.inference.errors import InfluenceFunction

# A unit with more of its group's weight than this is alone there, and its residual says nothing of its variance.
ALONE = 0.99
# No interval is given once one such unit carries this share of the variance.
MOST_UNMEASURED = 0.5
# Past about this many events, their own spread measures their noise.
FEW_EVENTS = 4


def error_within(data: Data, group: Ints, weight: Floats, scores: Floats) -> InfluenceFunction:
    """Each row's score is its residual times `weight`, which is its part in the estimate.

    >>> import pandas as pd
    >>> from pyrobound.data.studies import Study, StudyColumns
    >>> data, _ = StudyColumns.of([Study(pd.DataFrame({"y": [1.0, 2.0, 6.0]}))], ["y"], {}, {}).read(0)
    >>> error = error_within(data, np.zeros(3, int), data.weight, data.weight * (data.values["y"] - 3))
    >>> round(error.spread**2, 4), round(error.freedom, 4)  # the sample variance over n, on n - 1 degrees of freedom
    (2.3333, 2.0)
    """
    units, used = data.units, np.flatnonzero(weight)
    if not len(used):
        return InfluenceFunction.of(data, scores)
    # A part is one row's share in one unit, and a piece is all the parts of one unit in one group.
    parts = sparse.coo_array(units.membership[:, data.origin[used]])
    row, groups = used[parts.col], int(group.max()) + 1
    pieces, piece = np.unique(parts.row.astype(np.int64) * groups + group[row], return_inverse=True)
    repeats, owner = units.repeats[pieces // groups], pieces % groups
    mass, totals = (np.bincount(piece, parts.data * each[row]) for each in (np.abs(weight), scores))
    leverage = mass / repeats / np.bincount(owner, mass)[owner]
    alone, design = leverage > ALONE, mass**2 / repeats
    by_group = np.bincount(owner, design)[np.unique(owner)]
    if alone.all() or design[alone].max(initial=0) > MOST_UNMEASURED * design.sum():
        return InfluenceFunction(variance=math.inf)

    scale = np.ones(len(data))
    scale[used] = np.bincount(parts.col, parts.data / np.sqrt(np.where(alone, 1, 1 - leverage))[piece])
    pooled = float((totals**2 / repeats)[~alone].sum() / (design * (1 - leverage))[~alone].sum())
    count = by_group**2 / np.bincount(owner, design**2 / repeats)[np.unique(owner)]
    return InfluenceFunction.of(data, scale * scores) + InfluenceFunction(
        variance=pooled * float(design[alone].sum()),
        design_variance=pooled * float(design.sum()),
        design_noise=pooled**2 * float((by_group**2 / np.maximum(count - 1, 1)).sum()),
    )


def one_more_row(data: Data, weight: Floats, scores: Floats, step: float) -> float:
    """How far one more row, of the kind that skews the residuals, would move a mean of `weight` times a residual.

    A rare event may by chance not be there at all. So while the residuals add up to few of a discrete outcome's
    `step`, such a row is worth that step.
    """
    used = np.flatnonzero(weight)
    if not len(used):
        return 0.0
    share, residuals = data.weight[used], scores[used] / weight[used]
    squares, typical = share @ residuals**2, share @ weight[used] ** 2 / (share @ np.abs(weight[used]))
    skew = abs(share @ residuals**3) / squares if squares else 0.0
    rare = step / (1 + squares * data.rows / step**2 / FEW_EVENTS) if step else 0.0
    return float(max(skew, rare) * typical / data.rows)
