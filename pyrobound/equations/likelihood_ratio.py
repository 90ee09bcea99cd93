"""Confidence limits for a sum of slopes that hold however weak, or many, the instruments are.

They invert Moreira's (2003) conditional likelihood-ratio test, with any other slopes at their restricted LIML values.
In the symbols of `reduced_form`, let b be the null, and D = G c for the c with Sigma(b, c) = 0: the first stage, purged
of the moments' noise. The statistic is written as Kleibergen (2005) does,

    LR = (K + J - s + sqrt((K + J - s)^2 + 4 K s)) / 2,

where K is the square of the moments along D, J that of the moments across it, and s the strength of D. Given s, K and J
are chi-squared, on one degree of freedom and on one for each spare instrument. With none spare this is Anderson and
Rubin's test. With strong instruments it is the t test. Unlike their set with spare instruments, it is never empty, and
does not shrink when the instruments disagree.

K and J are each divided by their own sandwich variance, and carried from Student's and Fisher's distributions to
chi-squared. Omega is never inverted, since few clusters estimate its inverse badly.
"""

from __future__ import annotations

import math

import numpy as np
from scipy import linalg, special

from pyrobound.data import Floats
from pyrobound.equations.reduced_form import RIDGE, ReducedForm
from pyrobound.inference.groups import MOST_UNMEASURED
from pyrobound.inference.leverage import pooled_share

# The nulls that are tried first, in standard errors from an estimate. The outermost stand for infinity.
OFFSETS = np.sinh(np.concatenate([np.arange(-15, -4, 1.0), np.arange(-4, 4, 0.2), np.arange(4, 15.1, 1.0)]))
# Degrees of freedom take a pass over the rows. Past this many rows times nulls, those of some nulls are interpolated.
MOST_PASSES = 2**21
# Gauss and Legendre's rule on this many points gives the conditional p-value to about four digits.
ANGLES, ANGLE_WEIGHTS = special.roots_legendre(48)


def confidence_limits(form: ReducedForm, gradient: Floats, critical: Floats, refinements: int = 1) -> Floats:
    """The least and the greatest accepted value of `gradient` times the slopes, less that of two-stage least squares.

    There is a column for each normal `critical` value: 1.96 gives the 95% limits. Too few units give infinite ones.
    """
    probe = form.probes @ gradient
    if _unmeasured(form, probe[None]).item():
        return np.outer([-math.inf, math.inf], np.ones(len(critical)))
    if form.exact:
        return np.outer([-1, 1], form.unseen(gradient, special.ndtr(-critical)))
    step, liml = math.sqrt(form.noise[0, 0] * probe @ probe), form.liml[1]
    centres = [0.0, -gradient @ liml[1:] / liml[0]] if form.spare and liml[0] else [0.0]
    nulls = np.unique(np.add.outer(centres, step * OFFSETS))
    scores = _normal_scores(form, gradient, nulls)
    for _ in range(refinements):
        limits = _outermost(nulls, scores, critical)
        if len(more := np.setdiff1d(limits[np.isfinite(limits)], nulls)):
            nulls, scores = np.append(nulls, more), np.append(scores, _normal_scores(form, gradient, more))
    return _outermost(nulls, scores, critical)


def _outermost(nulls: Floats, scores: Floats, critical: Floats) -> Floats:
    """On each side, where the score passes each critical value for the last time."""
    limits = []
    for sign in (-1, 1):
        order = np.argsort(sign * nulls)
        at, score = nulls[order], scores[order]
        floor = np.minimum.accumulate(score[::-1])[::-1]
        wanted = np.maximum(critical, floor[0])
        last = np.searchsorted(floor, wanted, side="right") - 1
        after = np.minimum(last + 1, len(at) - 1)
        share = (wanted - score[last]) / (score[after] - score[last]).clip(1e-300)
        limits.append(np.where(last == after, sign * math.inf, at[last] + share.clip(0, 1) * (at[after] - at[last])))
    return np.array(limits)


def _normal_scores(form: ReducedForm, gradient: Floats, nulls: Floats) -> Floats:
    """For each of these sorted nulls, the normal score that has the test's two-sided p-value."""
    spans = np.zeros((len(nulls), len(gradient) + 1, len(gradient)))
    spans[:, 0, 0], spans[:, 1:, 0] = 1, -np.outer(nulls, gradient) / (gradient @ gradient)
    spans[:, 1:, 1:] = linalg.null_space(gradient[None])
    roots, b = form.roots(spans)
    b /= np.sqrt(_quadratic(b, form.noise))[:, None]
    # K, J and s under equal variances. With other slopes, this s is a lower bound that keeps the level.
    least, second = form.liml[0][:2] * [form.spare > 0, 1]
    ratio = roots[:, 0].clip(least, second)
    strength = (least + (second - ratio)).clip(1e-300)
    along, across = (ratio - least) * (1 - least / strength), least * second / strength

    c = _purged(form, b, np.column_stack([nulls, np.tile(gradient, (len(nulls), 1))]))
    direction = c @ form.coefficients.T
    variance, freedom, skew = _calibration(form, b, direction)
    if form.spare:
        variance += _purging_variance(form, b, c)
    t, bend = np.sqrt(along / variance.clip(1e-300)), (-skew / 3).clip(1e-6)
    # Skewed scores give t a long tail on the other side. This undoes Wilson and Hilferty's cube there.
    p = 2 * special.stdtr(freedom, -np.minimum(t, (np.cbrt(1 + 3 * bend * t) - 1) / bend + bend))
    if form.spare:
        spare_p = special.fdtrc(_spare_freedom(form), freedom, across / _spare_variance(form, b, direction))
        across = np.minimum(across, special.chdtri(form.spare, spare_p.clip(1e-300)))
        p = _conditional_p(special.ndtri(p.clip(1e-300) / 2) ** 2, across, strength, form.spare)
    return np.where(_unmeasured(form, direction), 0, -special.ndtri(p.clip(1e-300, 1) / 2))


def _purged(form: ReducedForm, b: Floats, constraints: Floats) -> Floats:
    """For each null, the c whose G c is the unit vector in D that is orthogonal to the other slopes' first stages."""
    sizes, width = np.sqrt((form.signal + form.noise).diagonal()), b.shape[1]
    bordered = np.zeros((len(b), width + 1, width + 1))
    bordered[:, :-1, :-1] = form.signal / np.outer(sizes, sizes) + RIDGE * np.eye(width)
    bordered[:, -1, :-1] = bordered[:, :-1, -1] = _unit(b @ form.noise / sizes)
    c = np.linalg.solve(bordered, np.pad(constraints / sizes, ((0, 0), (0, 1)))[..., None])[:, :-1, 0] / sizes
    return c / np.linalg.norm(c @ form.coefficients.T, axis=1, keepdims=True).clip(1e-150)


def _unmeasured(form: ReducedForm, directions: Floats) -> Floats:
    """Whether the moments in each direction lie mostly in units that the fit leaves no residual."""
    if form.classical:
        return np.full(len(directions), form.units_left < 1)
    hidden, whole = (_quadratic(directions, each) for each in (form.sandwich.unmeasured, form.sandwich.working))
    return (hidden > MOST_UNMEASURED * whole) | (form.units < 2)


def _variance(form: ReducedForm, b: Floats, directions: Floats) -> Floats:
    mixes = _outer(b @ form.noisy, directions)
    return _quadratic(mixes, form.covariance.reshape(mixes.shape[1], -1))


def _calibration(form: ReducedForm, b: Floats, directions: Floats) -> tuple[Floats, Floats, Floats]:
    """The variance of each null's moments in its direction, its degrees of freedom, and the skew towards their sign."""
    variance, places = _variance(form, b, directions), np.arange(len(b))
    if form.classical:
        return variance, np.full(len(b), form.units_left), np.zeros(len(b))
    sandwich, signs = form.sandwich, np.sign(np.sum(b @ form.coefficients.T * directions, axis=1, keepdims=True))
    some = np.linspace(0, len(b) - 1, min(max(MOST_PASSES // len(sandwich.measured), 5), len(b))).round().astype(int)
    scores = form.scores.reshape(len(form.scores), -1) @ _outer(b @ form.noisy, signs * directions)[some].T
    scores /= np.sqrt(sandwich.repeats @ np.square(scores)).clip(1e-150)
    squares = np.square(scores)
    by_design, skew, kurtosis = (
        np.interp(places, some, each)
        for each in (
            sandwich.freedom(directions[some].T),
            sandwich.repeats @ (squares * scores),
            sandwich.repeats @ np.square(squares),
        )
    )
    by_kurtosis = 2 / (kurtosis - skew**2 - 1 / form.units).clip(1 / form.units**2)
    share = pooled_share(np.minimum(by_design, 1 / kurtosis.clip(1e-300)))
    pooled = _quadratic(b @ form.noisy, form.pooled) * _quadratic(directions, sandwich.working)
    return variance + share * (pooled - variance).clip(0), np.minimum(by_design, by_kurtosis).clip(1), skew


def _purging_variance(form: ReducedForm, b: Floats, c: Floats) -> Floats:
    """What K's variance gains because D is not quite independent of the moments.

    Unequal variances leave a covariance that Sigma does not purge, and few units leave Sigma itself uncertain.
    """
    pairs = _outer(c @ form.noisy, b @ form.noisy)
    traces = np.einsum("aibj,cjdi->abcd", form.covariance, form.covariance, optimize=True)
    uncertain = form.count**2 * _quadratic(c, form.noise) / max(form.units_left, 1)
    return np.maximum(_quadratic(pairs, traces.reshape(pairs.shape[1], -1)), uncertain * form.classical)


def _spare_variance(form: ReducedForm, b: Floats, directions: Floats) -> Floats:
    """The mean of J. Its moments lie across D within the span of G, or else outside that span."""
    basis = linalg.svd(form.coefficients, full_matrices=False)[0]
    outside = np.einsum("aibj,ij->ab", form.covariance, np.eye(form.count) - basis @ basis.T)
    moments = b @ form.coefficients.T
    across = _unit(moments - directions * np.sum(moments * directions, axis=1, keepdims=True))
    return (_quadratic(b @ form.noisy, outside) + _variance(form, b, across)).clip(1e-150)


def _spare_freedom(form: ReducedForm) -> float:
    """Satterthwaite's degrees of freedom for J, which are fewer where some moments are noisier than others."""
    b = form.liml[1]
    first_stage = form.coefficients @ linalg.null_space((form.noise @ b)[None])
    across, b = linalg.svd(first_stage)[0][:, len(form.slopes) :], b @ form.noisy
    covariance = across.T @ np.einsum("a,aibj,b->ij", b, form.covariance, b, optimize=True) @ across
    return max(float(np.trace(covariance) ** 2 / (np.square(covariance).sum() or 1)), 1.0)


def _conditional_p(along: Floats, across: Floats, strength: Floats, spare: int) -> Floats:
    """P(LR is greater | s), by the integral of Andrews, Moreira and Stock (2007)."""
    gap = along + across - strength
    root = np.sqrt(gap**2 + 4 * along * strength)
    # The second form keeps its digits when the instruments are strong.
    statistic = np.where(gap > 0, (gap + root) / 2, 2 * along * strength / (root + np.abs(gap)).clip(1e-300))
    statistic, angle = statistic.clip(1e-300)[:, None], (ANGLES + 1) * np.pi / 4
    weight = ANGLE_WEIGHTS * np.cos(angle) ** (spare - 1)
    needed = statistic / (np.sin(angle) ** 2 + np.cos(angle) ** 2 * statistic / (statistic + strength[:, None]))
    return special.chdtrc(spare + 1, needed) @ weight / weight.sum()


def _quadratic(vectors: Floats, matrix: Floats) -> Floats:
    return np.sum(vectors @ matrix * vectors, axis=1)


def _outer(first: Floats, second: Floats) -> Floats:
    return (first[:, :, None] * second[:, None, :]).reshape(len(first), -1)


def _unit(vectors: Floats) -> Floats:
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-300)
