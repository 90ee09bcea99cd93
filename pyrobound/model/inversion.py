"""Solve g(x) = z for each row, where g is an elementwise function that can only be called.

Values that g takes on the data are looked up. For any other, g must be monotone, and the root is found by secant steps
that are kept inside a bracket by bisection. A step that leaves g's domain closes the bracket on that side.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

Floats = np.typing.NDArray[np.float64]

# A few roundings in single precision, in which models compute.
ROUNDING = 2.0**-21
# Of a root, in standard deviations of g on the data.
TOLERANCE = 1e-5
# A gap below this share of the values' spread is put down to rounding.
NEGLIGIBLE = 1e-3
# Secant steps reach the tolerance in fewer than this where g is smooth. Every other later step is a bisection.
SECANT_STEPS = 8
MOST_STEPS = 150


class NotInvertible(ValueError):
    """Its text completes a sentence about the function."""


def invert(g: Callable[[Floats], Floats], points: Floats, targets: Floats, *, whole: bool) -> tuple[Floats, int]:
    """The roots, and how many targets lie beyond g's range, and were given the nearest end of its domain.

    `points` are sorted values of x, as many as there are targets. With `whole`, only whole numbers are tried.

    >>> invert(np.log, np.array([1.0, 2.0]), np.array([-1.0, 3.0]), whole=False)[0].round(2).tolist()
    [0.37, 20.09]
    """
    xs, first = np.unique(points, return_index=True)
    zs = g(points)[first]
    xs, zs = xs[np.isfinite(zs)], zs[np.isfinite(zs)]
    if len(xs) < 2:
        raise NotInvertible("has too few finite values")
    order = np.argsort(zs, kind="stable")
    merged = (np.diff(zs[order]) == 0) & (np.abs(np.diff(xs[order])) > NEGLIGIBLE * np.ptp(xs))
    if merged.any():
        one, other = xs[order][merged.argmax() :][:2]
        raise NotInvertible(f"is the same at {one:.6g} and at {other:.6g}")
    nearest = order[np.searchsorted(zs[order], targets).clip(max=len(zs) - 1)]
    if np.array_equal(zs[nearest], targets):
        return xs[nearest], 0
    sign = np.sign(zs[-1] - zs[0])
    if (sign * np.diff(zs) < -ROUNDING * np.abs(zs[1:])).any():
        raise NotInvertible("is not monotone")
    with np.errstate(all="ignore"):
        roots, misses = _search(lambda x: sign * g(x), xs, np.maximum.accumulate(sign * zs), sign * targets, whole)
    return roots, int((misses > NEGLIGIBLE * zs.std() + ROUNDING * np.abs(targets)).sum())


def _search(
    g: Callable[[Floats], Floats], xs: Floats, zs: Floats, targets: Floats, whole: bool
) -> tuple[Floats, Floats]:
    """The nearest that an increasing g comes to each target, and by how much it misses."""
    place = np.searchsorted(zs, targets)
    padded_x, padded_z = (np.concatenate([[-np.inf], each, [np.inf]]) for each in (xs, zs))
    low, high, at_low, at_high = padded_x[place], padded_x[place + 1], padded_z[place], padded_z[place + 1]
    inner = place.clip(1, len(xs) - 1)
    before, at_before, last, at_last = xs[inner - 1], zs[inner - 1], xs[inner], zs[inner]
    tolerance, smallest = TOLERANCE * zs.std() + ROUNDING * np.abs(targets), np.abs(xs[xs != 0]).min()
    for step in range(MOST_STEPS):
        lower = targets - at_low < at_high - targets
        best, misses = np.where(lower, low, high), np.minimum(targets - at_low, at_high - targets)
        resolution = 1 if whole else ROUNDING * np.maximum(np.abs(best), smallest)
        unsolved = (misses > tolerance) & (high - low > resolution)
        if not unsolved.any():
            return best, misses
        secant = last + (targets - at_last) * (last - before) / (at_last - at_before)
        secant = secant.round() if whole else secant
        reach = np.ptp(xs) + np.abs(best - xs[0])
        safe = np.where(np.isinf(low), high - reach, np.where(np.isinf(high), low + reach, (low + high) / 2))
        usable = (low < secant) & (secant < high) & (step < SECANT_STEPS or step % 2 == 0)
        guess = np.where(unsolved, np.where(usable, secant, safe.round() if whole else safe), best)
        value = g(guess)
        inside = np.isfinite(value) & (at_low - tolerance <= value) & (value <= at_high + tolerance)
        value = np.where(inside, value, np.where(guess > best, np.inf, -np.inf))
        above, below = unsolved & (value >= targets), unsolved & (value < targets)
        high, at_high = np.where(above, [guess, value], [high, at_high])
        low, at_low = np.where(below, [guess, value], [low, at_low])
        moved = [last, at_last, guess, value]
        before, at_before, last, at_last = np.where(inside, moved, [before, at_before, last, at_last])
    raise NotInvertible(f"never reaches a value that the model draws, {abs(targets[unsolved][0]):.6g} in size")
