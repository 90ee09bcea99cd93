"""Whether discrete instruments identify a function of a discrete treatment.

In y = f(x) + e with E[e | z] = 0, two functions fit alike if the matrix P(x | z) sends their difference to zero. So f
is identified exactly when that matrix has a rank as large as the number of levels of x.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import linalg

from pyrobound.data import Kind
from pyrobound.estimators.arguments import listed, read_records, require_share
from pyrobound.fitting.covariance_measure import association, p_value
from pyrobound.fitting.flexible import beyond
from pyrobound.fitting.partition import indicators, renumber
from pyrobound.fitting.records import Inapplicable, Records

# The test's work grows with the cube of the cells of the table of instruments by treatment.
MOST_CELLS = 1_000


@dataclass(frozen=True)
class RankCheck:
    """A test of the rank condition. With controls, the figures are those of the weakest stratum."""

    rank: int  # what the data show beyond noise; a sample's own matrix nearly always has full rank
    needed: int  # the treatment's levels
    p_value: float  # against a rank lower than that
    correlations: tuple[float, ...]  # canonical ones; errors in the function grow as one over the last

    @property
    def identified(self) -> bool:
        return self.rank == self.needed


def rank_check(
    data: pd.DataFrame,
    treatment: str,
    instruments: str | Sequence[str],
    controls: str | Sequence[str] = (),
    *,
    alpha: float = 0.05,
    counts: str | None = None,
    weights: str | None = None,
    cluster: str | None = None,
    kinds: Mapping[str, Kind] | None = None,
) -> RankCheck:
    """Test whether P(treatment | instruments) has full column rank, in every stratum of the controls.

    >>> data = pd.DataFrame({"z": [0, 0, 0, 1, 1, 1], "x": [0, 1, 2, 0, 1, 2], "n": [60, 30, 10, 10, 30, 60]})
    >>> found = rank_check(data, "x", "z", counts="n")
    >>> found.rank, found.needed, found.identified
    (2, 3, False)
    """
    require_share("alpha", alpha)
    roles = {"treatment": [treatment], "instruments": listed(instruments), "controls": listed(controls)}
    records = read_records(data, roles, counts, weights, cluster, kinds)
    for column in (column for column in records.data.columns.values() if not column.discrete):
        raise Inapplicable(f"{column.name!r} is {column.kind}, and the rank check is for discrete columns. Use series.")
    needed, stratum = records.cells([treatment]).max() + 1, records.cells(roles["controls"])
    if needed * (records.cells(roles["instruments"]).max() + 1) > MOST_CELLS:
        raise Inapplicable(f"The instruments and the treatment have over {MOST_CELLS:,} cells. Group some levels.")
    strata = (records.taken(np.flatnonzero(stratum == each)) for each in range(stratum.max() + 1))
    found = [_rank(each, treatment, roles["instruments"], int(needed), alpha) for each in strata]
    return min(found, key=lambda each: (each.rank, -each.p_value))


def _rank(records: Records, treatment: str, instruments: Sequence[str], needed: int, alpha: float) -> RankCheck:
    weight, constant = records.weight, np.ones((len(records.weight), 1))
    movers, doses = (
        beyond(indicators(renumber(records.cells(names))).toarray(), constant, weight)
        for names in (instruments, [treatment])
    )
    left, correlations, right = linalg.svd((movers.T * weight) @ doses)
    # The constant gives a rank of one. Each test asks whether anything is left beyond the strongest directions.
    probabilities = [
        p_value(*association(records, movers @ left[:, known:], doses @ right[known:].T))
        for known in range(len(correlations))
    ]
    probabilities = np.maximum.accumulate([0.0, *probabilities, *[1.0] * (needed - 1 - len(probabilities))]).tolist()
    shown = np.pad(correlations, (0, needed - 1 - len(correlations)))
    return RankCheck(
        sum(probability < alpha for probability in probabilities), needed, probabilities[-1], tuple(shown.tolist())
    )
