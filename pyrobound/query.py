"""Causal questions."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class AverageEffect:
    """The mean of `outcome` with `treatment` set to `treated`, less its mean with it set to `control`."""

    treatment: str
    outcome: str
    treated: Any = None
    control: Any = None

    def __post_init__(self) -> None:
        if not (isinstance(self.treatment, str) and isinstance(self.outcome, str)):
            raise TypeError("The treatment and the outcome are names, as in ace('took', 'survived').")
        if (self.treated is None) != (self.control is None):
            raise ValueError("Give both the treated and the control level, or neither for a 0/1 treatment.")

    def __bool__(self) -> bool:
        raise TypeError("A query is neither true nor false. Pass it to pyrobound.bound.")

    def __str__(self) -> str:
        arms = (1, 0) if self.treated is None else (self.treated, self.control)
        shown = (repr(str(arm)) if isinstance(arm, str) else arm for arm in arms)
        return " - ".join(f"E[{self.outcome} | do({self.treatment}={arm})]" for arm in shown)


def ace(treatment: str, outcome: str, treated: Any = None, control: Any = None) -> AverageEffect:
    """The average causal effect. The two levels may be left out only for a 0/1 or boolean treatment.

    >>> print(ace("educ", "wage", 16, 12))
    E[wage | do(educ=16)] - E[wage | do(educ=12)]
    """
    return AverageEffect(treatment, outcome, treated, control)
