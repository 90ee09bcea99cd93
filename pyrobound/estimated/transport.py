"""Many small problems of optimal transport, solved side by side by Sinkhorn's iterations (Cuturi, 2013).

    maximise  sum of q(i, j) c(i, j)  +  smoothing * entropy(q)    over couplings q with the two given margins

The duals u of one margin are then completed by v(j) = max over i of c(i, j) - u(i), so they bound c at any smoothing.
"""

from __future__ import annotations

import numpy as np

from pyrobound.data import Floats

# Sinkhorn's smoothing, in standard deviations of the payoff, from the first to the last, and the rounds at each. What
# smoothing is left widens a bound a little, and makes it less noisy.
SMOOTHINGS, ROUNDS = np.geomspace(1, 0.01, 20), 3
# A term below this is lost in a sum of single precision, and one that underflows is many times slower to work out.
LEAST_EXPONENT = -30.0


def couple(payoffs: Floats, first: Floats, second: Floats) -> tuple[Floats, Floats]:
    """Nearly the best joint distributions with these margins, and the duals of the first margin's points.

    >>> plans, _ = couple(np.eye(2)[None], np.array([[0.5, 0.5]]), np.array([[0.5, 0.5]]))
    >>> plans.round(2).tolist()
    [[[0.5, 0.0], [0.0, 0.5]]]
    """
    both = first[:, :, None] * second[:, None, :]
    # What either side alone decides is the same under every joint distribution.
    joint = payoffs - np.einsum("cij,cj->ci", payoffs, second)[:, :, None]
    joint = joint - np.einsum("cij,ci->cj", joint, first)[:, None, :]
    size = np.sqrt((both * joint**2).sum((1, 2)).mean()) or 1.0
    objective, rows, columns = (each.astype(np.float32) for each in (joint / size, first[:, :, None], second[:, None]))
    down = objective.max(2, keepdims=True)
    across = (objective - down).max(1, keepdims=True)
    for smoothing in SMOOTHINGS.tolist():
        # The duals so far are absorbed in the kernel, so the scalings stay near one (Schmitzer, 2019).
        kernel, right = np.exp(np.maximum((objective - down - across) / smoothing, LEAST_EXPONENT)), np.float32(1)
        for _ in range(ROUNDS):
            left = 1 / (kernel @ (columns * right).swapaxes(1, 2))
            right = 1 / ((rows * left).swapaxes(1, 2) @ kernel)
        down, across = down - smoothing * np.log(left), across - smoothing * np.log(right)
    return both * kernel * left * right, size * down[..., 0] + np.einsum("cij,cj->ci", payoffs, second)


def answering(payoffs: Floats, duals: Floats) -> Floats:
    """The least duals for the last axis that, with these for the one before, cover every payoff."""
    tables = np.broadcast_to(np.ascontiguousarray(payoffs), (len(duals), *payoffs.shape[-2:]))
    return np.array([(table - each[:, None]).max(0) for table, each in zip(tables, duals, strict=True)])
