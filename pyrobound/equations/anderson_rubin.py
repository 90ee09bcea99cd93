"""Anderson and Rubin's (1949) statistic, with its covariance taken under the null.

In the symbols of `reduced_form`, with m_g(b) unit g's part in the moments G b,

    AR(b) = (G b)' (sum over g of m_g(b) m_g(b)')^(-1) (G b).

No instrument is fitted out of the m_g. So a unit that makes the moments large makes their covariance large too, and the
statistic keeps its level with few clusters, uneven weights and heavy tails. Its least value over b is Hansen's J at the
continuously updated estimate. At two-stage least squares J would be too large, wherever that estimate is biased.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

import numpy as np
import scipy
from scipy import linalg, special

from pyrobound.data import Floats
from pyrobound.equations.reduced_form import ReducedForm
from pyrobound.inference.leverage import Sandwich, pooled_share


def accepted_slopes(form: ReducedForm, level: float) -> list[tuple[float, float]]:
    """For one regressor, the intervals of slopes that the test accepts. Too few units reject none."""
    count, freedom = form.count, form.units_left if form.classical else form.units - form.count
    if freedom < 1 or (form.exact and form.units_left < 1):
        return [(-math.inf, math.inf)]
    if form.exact:
        slope, margin = form.slopes.item(), form.unseen(np.ones(1), np.array([1 - level]) / 2).item()
        return [(slope - margin, slope + margin)]
    if form.classical:
        covariances = [np.einsum("ca,aibj,db->cidj", form.noisy, form.covariance, form.noisy)]
        critical = count * special.fdtri(count, freedom, level)
    else:
        covariances = _covariances(form)
        # Hotelling's distribution, for a covariance that is not centred.
        critical = form.inflation * form.units * special.betaincinv(count / 2, freedom / 2, level)
    sizes, squares = np.linalg.norm(form.variables, axis=0), np.multiply.outer(*[form.coefficients.T] * 2)
    scaled = ((critical * each - squares) / np.outer(sizes, sizes)[:, None, :, None] for each in covariances)
    pieces: list[tuple[float, float]] = []
    for low, high in sorted(piece for each in scaled for piece in _semidefinite(each)):
        start, end = pieces.pop() if pieces and pieces[-1][1] >= low else (low, high)
        pieces.append((start, max(end, high)))
    return [(low, high) for low, high in (form.slopes + np.reshape(pieces, (-1, 2)) * sizes[0] / sizes[1]).tolist()]


def _covariances(form: ReducedForm) -> list[Floats]:
    """The moments' covariance under the null, and that moved towards the pooled one. A slope may pass under either."""
    sandwich = _under_null(form)
    scores = sandwich.scores(form.variables)
    robust, pooled = sandwich.covariance(scores), np.einsum("ab,ij->aibj", sandwich.pooled(scores), sandwich.working)
    squares = np.square(scores[:, 0]).sum(1)
    carrying = np.square(sandwich.repeats @ squares) / (sandwich.repeats @ np.square(squares)).clip(1e-300)
    return [robust, robust + pooled_share(carrying) * (pooled - robust)]


def _semidefinite(blocks: Floats) -> Iterator[tuple[float, float]]:
    """The intervals of t where this matrix quadratic in (1, -t) has no negative eigenvalue. Its roots are the ends."""
    blocks = blocks / (np.abs(blocks).max() or 1)
    constant, linear, square = blocks[0, :, 0], -blocks[0, :, 1] - blocks[1, :, 0], blocks[1, :, 1]
    zero, one = np.zeros_like(constant), np.eye(len(constant))
    roots = linalg.eigvals(np.block([[zero, one], [-constant, -linear]]), linalg.block_diag(one, square))
    ends = np.unique(roots[np.isfinite(roots) & (np.abs(roots.imag) < 1e-7)].real).tolist()
    for low, high in itertools.pairwise([-math.inf, *ends, math.inf]):
        inside = math.tan((math.atan(low) + math.atan(high)) / 2)
        if linalg.eigvalsh(constant + inside * linear + inside**2 * square)[0] >= -1e-14 * (1 + inside**2):
            yield low, high


def least_statistic(form: ReducedForm, enough: float = 0.0) -> float:
    """J, which is at most chi-squared on the spare instruments. The search stops at any value under `enough`."""
    if form.exact or not form.spare:
        return 0.0
    sandwich, sizes = _under_null(form), np.linalg.norm(form.variables, axis=0)
    variables, coefficients = form.variables / sizes, form.coefficients / sizes
    parts = sandwich.parts @ variables

    def statistic(b: Floats) -> tuple[float, Floats]:
        scores, moments = sandwich.scores(variables @ b[:, None]), coefficients @ b
        turned = linalg.pinvh(sandwich.covariance(scores)[0, :, 0]) @ moments
        each = sandwich.summing @ (parts * (sandwich.adjusted @ turned)[:, None])
        return float(moments @ turned), 2 * (turned @ coefficients - (sandwich.repeats * (each @ b)) @ each)

    # The statistic can have several minima. Two-stage least squares is the cheaper start, and LIML the better.
    if (least := statistic(np.eye(len(sizes))[0])[0]) < enough:
        return least
    for start in (form.liml[1] * sizes, np.eye(len(sizes))[0]):
        least = min(least, float(scipy.optimize.minimize(statistic, start / np.linalg.norm(start), jac=True).fun))
    return least


def _under_null(form: ReducedForm) -> Sandwich:
    return Sandwich.of(form.instruments, form.controls, form.weight, form.members)
