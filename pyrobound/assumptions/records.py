"""Measurement error, missing values and censoring."""

from __future__ import annotations

import math
import sys
from dataclasses import dataclass, replace

from pyrobound.assumptions.restrictions import About, Restrictions, require_within


@dataclass(frozen=True)
class Mismeasured(About):
    """The variable is recorded wrongly in at most this share of the rows, which may be any rows.

    `proxy` is the column that records it, if that has another name. The variable then needs no column.

    >>> print(Mismeasured("smokes", 0.05, proxy="says_smokes"))
    smokes differs from its record says_smokes in at most 5% of the rows
    """

    rate: float
    proxy: str | None = None

    def __post_init__(self) -> None:
        require_within(self, self.rate, 0, 1, "a rate from 0 to 1")

    def restrict(self, restrictions: Restrictions) -> Restrictions:
        rate = float(min(self.rate, restrictions.error_rates.get(self.variable, 1)))
        return replace(restrictions, error_rates={**restrictions.error_rates, self.variable: rate})

    def __str__(self) -> str:
        record = f"its record {self.proxy}" if self.proxy else "its record"
        return f"{self.variable} differs from {record} in at most {100 * self.rate:.4g}% of the rows"


@dataclass(frozen=True)
class MissingAtRandom(About):
    """Given the other recorded variables, the variable changes the odds of its being missing by at most `gamma`.

    The factor is against the odds given those variables alone, as in `Sensitivity`. At one, it is missing at random.

    >>> import pandas as pd, pyrobound as pb
    >>> data = pd.DataFrame({"x": 1, "y": [0, 1, None], "n": [60, 20, 20]})
    >>> pb.bound("x -> y", data, pb.E(pb.Var("y")), assume=MissingAtRandom("y", gamma=2), counts="n").outer
    Interval(lower=0.22..., upper=0.3...)
    """

    gamma: float = 1

    def __post_init__(self) -> None:
        require_within(self, self.gamma, 1, sys.float_info.max, "a finite gamma of at least 1")

    def restrict(self, restrictions: Restrictions) -> Restrictions:
        gamma = float(min(self.gamma, restrictions.missing_odds.get(self.variable, math.inf)))
        return replace(restrictions, missing_odds={**restrictions.missing_odds, self.variable: gamma})

    def __str__(self) -> str:
        if self.gamma == 1:
            return f"{self.variable} is missing at random, given the other recorded variables"
        return (
            f"given the other recorded variables, {self.variable} changes the odds of its being missing by a factor "
            f"of at most {self.gamma:.4g}"
        )


@dataclass(frozen=True)
class Censored(About):
    """Where the column `event` is false, the variable is known only to exceed what was recorded.

    With `at_random`, the time of censoring is independent of the variable, given its observed causes.

    >>> import pandas as pd, pyrobound as pb
    >>> data = pd.DataFrame({"t": [1, 2, 3, 5], "died": [True, False, True, True]})
    >>> pb.bound("t", data, pb.P(pb.Var("t") > 4), assume=Censored("t", event="died"))
    Bounds(E[t > 4] in [0.25, 0.5], sharp)
    >>> pb.bound("t", data, pb.P(pb.Var("t") > 4), assume=Censored("t", event="died", at_random=True))
    Bounds(E[t > 4] in [0.375, 0.375], sharp)
    """

    event: str
    at_random: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.event, str) or self.event == self.variable or self.at_random not in (True, False):
            raise ValueError(
                f"{self!r} needs the name of another column, which is true where the event was seen, and True or "
                "False for at_random."
            )

    def restrict(self, restrictions: Restrictions) -> Restrictions:
        at_random = bool(self.at_random or restrictions.censored.get(self.variable))
        return replace(restrictions, censored={**restrictions.censored, self.variable: at_random})

    def __str__(self) -> str:
        why = "at random given its observed causes" if self.at_random else "for any reason"
        return f"{self.variable} is censored where {self.event} is false, {why}"
