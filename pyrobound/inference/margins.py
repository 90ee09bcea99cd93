"""Confidence intervals at every level, from cautious draws of the two ends."""

from __future__ import annotations

from dataclasses import dataclass
from numbers import Real
from typing import Literal

import numpy as np
import scipy
from scipy import special

from pyrobound.inference.noise import OUTWARD, Draws, Noise, Sampling

Cover = Literal["effect", "set"]

# With this many draws, a 95% margin is right to about half a percent, and a 99.9% one to about two.
DRAWS = 2**16
LOWEST_LEVEL, HIGHEST_LEVEL = 0.5, 0.9999
# The normal scores at which the draws' quantiles are kept.
SCORES = np.linspace(0, 4, 81)
# The bounds count as no wider than their estimated width less this many of its standard errors. Noise that makes a
# point look like an interval would otherwise lower the critical value (Stoye, 2009).
WIDTH_ERRORS = 2.0


@dataclass(frozen=True)
class Margins:
    """All that a confidence interval needs. It holds no row of the data. Each tuple runs over `SCORES`."""

    lower: tuple[float, ...]
    upper: tuple[float, ...]
    both: tuple[float, ...]  # the share of draws that pass neither
    width: float  # of the bounds, in standard errors of the noisier end

    @classmethod
    def of(cls, answer: tuple[float, float], sampling: Sampling, seed: int) -> Margins:
        draws = OUTWARD * sampling(Noise(DRAWS, seed, cautious=True))
        ordered = np.sort(draws, axis=1)
        places = np.ceil(special.ndtr(SCORES) * DRAWS).astype(int).clip(max=DRAWS - 1)
        reach = np.maximum(ordered[:, places], OUTWARD * np.array(answer)[:, None])
        passed = np.max([np.searchsorted(*each) for each in zip(reach, draws, strict=True)], axis=0)
        both = np.bincount(passed, minlength=len(SCORES)).cumsum()[: len(SCORES)] / DRAWS
        lower, upper = (OUTWARD * reach + 0.0).tolist()
        return cls(tuple(lower), tuple(upper), tuple(both.tolist()), _width(answer, draws))

    def interval(self, level: float, cover: Cover) -> tuple[float, float]:
        require_level(level)
        if cover not in ("effect", "set"):
            raise ValueError(f"cover={cover!r} is unknown. Choose 'effect', or 'set' for the whole identified set.")
        # Imbens and Manski's equation: an effect at one end can be missed at the other only if the two are close.
        score = scipy.optimize.brentq(
            lambda at: special.ndtr(at + self.width) - special.ndtr(-at) - level, -1, SCORES[-1]
        )
        if cover == "set":
            score = max(score, np.interp(level, self.both, SCORES))
        after = max(int(np.searchsorted(SCORES, score)), 1)
        share = max((score - SCORES[after - 1]) / SCORES[1], 0)

        def between(first: float, second: float) -> float:
            return first + share * (second - first) if np.isfinite(second) else second

        return float(between(*self.lower[after - 1 : after + 1])), float(between(*self.upper[after - 1 : after + 1]))


def require_level(level: float, option: str = "level") -> None:
    if not isinstance(level, Real) or not LOWEST_LEVEL <= level <= HIGHEST_LEVEL:
        raise ValueError(f"{option}={level!r} is not from {LOWEST_LEVEL} to {HIGHEST_LEVEL}. For 95%, give 0.95.")


def _width(answer: tuple[float, float], draws: Draws) -> float:
    def error(values: Draws) -> float:
        """A standard error, which a few infinite draws do not upset."""
        low, high = np.quantile(values, special.ndtr([-2, 2]), method="higher").tolist()
        return (high - low) / 4 if np.isfinite([low, high]).all() else np.inf

    if np.isinf(answer).any():
        return np.inf
    sure = answer[1] - answer[0] - WIDTH_ERRORS * error(draws.sum(0))
    return sure / max(*map(error, draws), 1e-300) if sure > 0 else 0.0
