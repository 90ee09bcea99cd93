"""Newton's method, which takes a solver's distributions from its absolute tolerance to a relative one in every row.

For the rows F(z) = 0 in masses z >= 0, each step is the linear programme

    minimise |d|_1 + UNMET_COST |F(z) + F'(z) d|_1   subject to   z + d >= 0,

with each row divided by the size of its terms, and each column by its largest entry. So no step depends on how small a
cell is.
"""

from __future__ import annotations

import contextlib
from collections.abc import Mapping

import numpy as np
from scipy import sparse

from pyrobound.data import Floats
from pyrobound.exact.block import Columns
from pyrobound.exact.linear import SMALL_BLOCK, columns_near, point_of
from pyrobound.exact.polynomial import Fit, Points, System
from pyrobound.simplex import Simplex

# Near a solution each step doubles the digits, so more steps than this mean that none is near.
MOST_STEPS = 8
# A step may be this many times as long as the gap that it closes.
UNMET_COST = 1e4


def refined(system: System, fit: Fit, points: Points, allowance: float) -> Points:
    """Distributions close to these with at most this misfit, if the steps find any. The caller must check."""
    columns = {name: columns_near(system.blocks[name], points[name]) for name in fit.blocks}
    if sum(len(each.labels) for each in columns.values()) > 2 * SMALL_BLOCK:
        return points
    with contextlib.suppress(ArithmeticError):
        for _ in range(MOST_STEPS):
            # One more step once the rows are met leaves only rounding.
            met, points = fit.allows(points, allowance), _stepped(system, fit, columns, points, allowance)
            if met:
                break
    return points


def _stepped(system: System, fit: Fit, columns: Mapping[str, Columns], points: Points, allowance: float) -> Points:
    masses = [points[name].mass_on(each) for name, each in columns.items()]
    spare, gaps, rows = points[fit.ledger].entries, fit.gaps(points), len(fit.target)
    slopes = [
        fit.constraints(name, system.blocks[name], points).matrix @ each.entries for name, each in columns.items()
    ]
    distributions = sparse.block_diag(
        [sparse.vstack([each.totals, each.links]) for each in columns.values()], format="csr"
    )
    blocks = [
        [sparse.hstack(slopes), sparse.csr_array((rows, 0)) if fit.spare is None else fit.spare],
        [distributions, None],
    ]
    values, short = [*masses, spare], [-gaps, np.zeros(distributions.shape[0])]
    sizes = [fit.sizes(points), abs(distributions) @ np.concatenate(masses)]
    if allowance:
        # The gaps become slacks either way, and one more row holds their weighted sum and the room that is left.
        misfit, eye = fit.misfit(points), sparse.eye_array(rows)
        blocks = [
            [*blocks[0], sparse.hstack([-eye, eye, sparse.csr_array((rows, 1))])],
            [*blocks[1], None],
            [None, None, sparse.csr_array([[*fit.weight, *fit.weight, 1.0]])],
        ]
        values += [np.maximum(gaps, 0), np.maximum(-gaps, 0), np.array([max(allowance - misfit, 0)])]
        short = [0 * gaps, short[1], np.array([min(allowance - misfit, 0)])]
        sizes.append(np.array([misfit]))
    step = _shortest_step(sparse.block_array(blocks, format="csr"), *map(np.concatenate, (short, sizes, values)))
    moved = np.split(np.maximum(np.concatenate(values) + step, 0), np.cumsum([*map(len, values)]))
    found = {name: point_of([each], [mass]) for (name, each), mass in zip(columns.items(), moved, strict=False)}
    return {**points, **found, **fit.noted(moved[len(columns)])}


def _shortest_step(slopes: sparse.csr_array, short: Floats, sizes: Floats, values: Floats) -> Floats:
    """The step that makes up each row's shortfall and takes no value below zero."""
    if not short.any():
        return np.zeros(len(values))
    # Rows that are smaller than the worst gap are resolved in later steps, once it has shrunk.
    sizes = np.maximum(sizes, np.abs(short).max())
    slopes, short = sparse.diags_array(1 / sizes) @ slopes, short / sizes
    units, zoom = 1 / np.maximum(abs(slopes).max(0).toarray().ravel(), 1), np.abs(short).max()
    slopes, eye = slopes @ sparse.diags_array(units), sparse.eye_array(len(short))
    simplex = Simplex()
    simplex.add_rows(short / zoom)
    simplex.add_columns(-np.ones(len(values)), slopes.tocsc())
    simplex.add_columns(-np.ones(len(values)), -slopes.tocsc(), np.minimum(values / units / zoom, UNMET_COST))
    simplex.add_columns(np.full(2 * len(short), -UNMET_COST), sparse.hstack([eye, -eye], format="csc"))
    up, down, _ = np.split(simplex.solve()[0], [len(values), 2 * len(values)])
    return (up - down) * units * zoom
