"""A test of all the inequalities that an instrument puts on a table.

Binning the instrument or the outcome only drops constraints. Binning the treatment or what is given would add some.
"""

from __future__ import annotations

import functools
import itertools
import math

import numpy as np
import scipy  # `scipy.stats` is slow to load, and loads only if it is used
from scipy import sparse, special

from pyrobound.data import Floats
from pyrobound.estimators.dependence import randomised
from pyrobound.exact.block import Block, Columns, View
from pyrobound.exact.worlds import EquationCopy
from pyrobound.fitting.covariance_measure import Finding, groups
from pyrobound.fitting.records import Inapplicable, Records
from pyrobound.graphs.testable import Inequality

# Past this many columns in the programme for all strata together, Pearl's inequality stands in for it.
MOST_COLUMNS = 20_000
# A table with more cells than this has too few rows in each to show anything.
MOST_CELLS = 1_000_000
# Smaller p-values than this are not told apart, since each costs a programme.
LEAST_P = 1e-12
# Below the solver's own tolerance, an excess is rounding.
ROUNDING = 1e-7


def instrumental(records: Records, inequality: Inequality) -> Finding:
    """The size is how far the least total of shares that covers the table exceeds one, in the worst stratum."""
    for column in (records.column(name) for name in inequality.treatments):
        if not column.discrete:
            raise Inapplicable(f"{column.name!r} is {column.kind}, and the inequality needs it to be discrete.")
    level, given, notes = groups(records, inequality.instrument), inequality.given, []
    if not records.data.discrete(given):
        records, given = randomised(records, inequality.instrument, level, given), ()
        notes.append("rests on a fitted propensity")
    codes = (records.cells(given), level, records.cells(inequality.treatments), groups(records, inequality.outcome))
    shape = tuple(int(code.max()) + 1 for code in codes)
    if shape[1] < 2 or math.prod(shape) > MOST_CELLS:
        raise Inapplicable(f"{inequality.instrument!r} is constant." if shape[1] < 2 else "The table is too large.")
    shares = np.zeros(shape)
    np.add.at(shares, codes, records.weight)
    shares /= np.maximum(shares.sum((2, 3), keepdims=True), 1e-300)
    units = _units(records, codes[0] * shape[1] + level, shape[0] * shape[1]).reshape(shape[:2])

    # Pearl's inequalities for pairs of levels are tested most sharply. They are all there is with two levels of each.
    probability, whole = _pairs(shares, units), shape[0] * shape[1] * shape[2] * shape[3] ** shape[2] <= MOST_COLUMNS
    excess = functools.partial(_programme, _covering_types(shape)) if whole else _pearl
    size = max(excess(shares), 0)
    if shape[1:3] != (2, 2):
        notes += [] if whole else ["Pearl's inequality only"]

        def beyond_noise(log_probability: float) -> float:
            """The excess of lower confidence limits that all hold at once, but for this chance."""
            seen, each = shares * units[..., None, None], math.exp(log_probability) / shares.size
            limits = special.betaincinv(np.maximum(seen, 1e-9), units[..., None, None] - seen + 1, each)
            return excess(limits) - ROUNDING

        joint, least = 1.0, math.log(LEAST_P)
        if size > ROUNDING and beyond_noise(0) > 0:
            joint = math.exp(
                least if beyond_noise(least) > 0 else scipy.optimize.brentq(beyond_noise, least, 0, xtol=0.01)
            )
        probability = 2 * min(probability, joint)
    return Finding(min(probability, 1), size * (size > ROUNDING), "; ".join(notes))


def _units(records: Records, group: Floats, count: int) -> Floats:
    """Kish's effective size of each group, in which a cluster counts as one unit."""
    if records.cluster is None:
        squares = np.bincount(group, records.weight**2 / records.count, count)
    else:
        totals = sparse.csr_array((records.weight, (group, records.cluster)), (count, records.cluster.max() + 1))
        squares = totals.power(2).sum(1)
    return np.bincount(group, records.weight, count) ** 2 / np.maximum(squares, 1e-300)


def _pairs(shares: Floats, units: Floats) -> float:
    """P(x, y in B | z) cannot exceed 1 - P(x, y not in B | z'). Fisher's test of each, with Bonferroni's allowance."""
    sets = np.array(list(itertools.product([0, 1], repeat=shares.shape[3]))[1:-1]).reshape(-1, shares.shape[3])
    least, tests = 1.0, 0
    for one, other in itertools.combinations(range(shares.shape[1]), 2):
        first, second = np.broadcast_arrays(shares[:, one] @ sets.T, 1 - shares[:, other] @ (1 - sets).T)
        sizes = [np.broadcast_to(units[:, level, None, None].round(), first.shape) for level in (one, other)]
        present = (sizes[0] > 0) & (sizes[1] > 0)
        tests, over = tests + int(present.sum()), present & (first > second)
        rows, others = sizes[0][over], sizes[1][over]
        hits, other_hits = (first[over] * rows).round(), (second[over] * others).round()
        if over.any():
            least = scipy.stats.hypergeom.sf(hits - 1, rows + others, hits + other_hits, rows).min(initial=least)
    return float(least * tests) if tests else 1.0


def _pearl(shares: Floats) -> float:
    return float(shares.max(1).sum(-1).max() - 1)


def _covering_types(shape: tuple[int, ...]) -> Columns:
    """The response types of the treatment and the outcome in each stratum, with an entry for each cell of the table."""
    parents = {"treatment": ("stratum", "instrument"), "outcome": ("stratum", "treatment")}
    view = View(tuple(EquationCopy(name, name, {each: each for each in of}) for name, of in parents.items()))
    return Block(parents, dict(zip(view.axes.values(), shape, strict=True)), [view], []).all_columns()


def _programme(types: Columns, shares: Floats) -> float:
    """The least total weight of response types that can cover the shares at every level of the instrument, less one."""
    balanced = np.zeros(types.links.shape[0])
    solved = scipy.optimize.linprog(types.totals.sum(0), -types.entries, -shares.ravel(), types.links, balanced)
    return float((types.totals @ solved.x).max() - 1)
