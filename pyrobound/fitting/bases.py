"""Orthonormal bases for least squares."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from scipy import linalg

from pyrobound.data import Data, Floats, Values, quantiles
from pyrobound.fitting.partition import hats

# A control that is confounded itself may act in any smooth way, so it enters through this many hat functions.
CONTROL_KNOTS = 8
# Standardised terms count as collinear below this singular value.
COLLINEAR = 1e-7


def smooth_terms(data: Data, name: str, given: Values | None = None, count: int = CONTROL_KNOTS) -> Floats:
    """A basis for any function of a discrete column, or any smooth function of another, at the rows or `given`."""
    column, values = data.columns[name], data.values[name]
    knots = column.points if column.discrete else quantiles(values, data.weight, np.linspace(0, 1, count))
    knots = np.unique(knots)
    below, share = (part[:, None] for part in hats(values if given is None else given[name], knots))
    return (below == np.arange(len(knots))) * (1 - share) + (below + 1 == np.arange(len(knots))) * share


def span(blocks: Sequence[Floats], weight: Floats) -> Floats:
    """An orthonormal basis of a constant and these terms, with each row scaled by the root of its weight."""
    return linalg.orth(np.sqrt(weight)[:, None] * np.hstack([np.ones((len(weight), 1)), *blocks]), COLLINEAR)


def basis(terms: Floats) -> Floats:
    """An orthonormal basis of these unit-free terms, less any direction in which they are all but nil."""
    left, sizes, _ = np.linalg.svd(terms, full_matrices=False)
    return left[:, sizes > COLLINEAR]


def added_basis(terms: Floats, orthonormal: Floats) -> Floats:
    """An orthonormal basis of what unit-free terms add to another."""
    return basis(terms - orthonormal @ (orthonormal.T @ terms))
