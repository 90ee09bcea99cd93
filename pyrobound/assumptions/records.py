"""What is known of how the rows were recorded."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from pyrobound.assumptions.restrictions import (
    About,
    Assumption,
    Ends,
    Restrictions,
    require_within,
)


@dataclass(frozen=True)
class Selected(Assumption):
    """Only this share of the population was recorded. `share` is a number, or the least and the most.

    If the model has a node that is 1 for the recorded rows, name it, and its edges say what selection depends on.
    Otherwise it may depend on anything.

    >>> print(Selected("answered", share=(0.6, 0.8)))
    only the rows with answered = 1 were recorded, which are 60% to 80% of the population
    """

    variable: str | None = None
    share: float | Ends = field(kw_only=True)

    def __post_init__(self) -> None:
        wanted = "a share above 0 and at most 1, or a pair of them with the least first"
        require_within(self, len(self.shares), 2, 2, wanted)
        require_within(self, self.shares[0], 1e-9, 1, wanted)
        require_within(self, self.shares[1], self.shares[0], 1, wanted)

    @property
    def shares(self) -> tuple[float, ...]:
        return tuple(self.share) if isinstance(self.share, tuple | list) else (self.share, self.share)

    def restrict(self, restrictions: Restrictions) -> Restrictions:
        if restrictions.selected not in (None, self):
            raise ValueError(f"{restrictions.selected!r} and {self!r} contradict one another. Drop one.")
        return replace(restrictions, selected=self)

    def __str__(self) -> str:
        shares = " to ".join(f"{100 * share:.4g}%" for share in dict.fromkeys(self.shares))
        rows = f"the rows with {self.variable} = 1" if self.variable else "some rows"
        return f"only {rows} were recorded, which are {shares} of the population"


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
