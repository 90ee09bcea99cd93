"""Claims about the form of one variable's equation."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Self

from pyrobound.assumptions.restrictions import (
    OfEquation,
    Restrictions,
    Scope,
    VectorNamed,
)


@dataclass(frozen=True)
class Linear(OfEquation):
    """The variable is linear in its observed parents, with the same slopes for every unit, plus an error term.

    With one instrument, both bounds are then the two-stage least squares estimate.

    >>> print(Linear("wage"))
    wage is linear in its observed parents, with the same slopes for every unit, plus an error term
    """

    def restrict(self, restrictions: Restrictions) -> Restrictions:
        return replace(restrictions, linear=restrictions.linear | {self.variable})

    def __str__(self) -> str:
        return (
            f"{self.variable} is linear in its observed parents, with the same slopes for every unit, plus an error "
            "term"
        )


@dataclass(frozen=True)
class Additive(OfEquation):
    """The variable is a function of its observed parents, the same for every unit, plus an error term.

    >>> print(Additive("wage"))
    wage is a function of its observed parents, the same for every unit, plus an error term
    """

    def restrict(self, restrictions: Restrictions) -> Restrictions:
        return replace(restrictions, additive=restrictions.additive | {self.variable})

    def __str__(self) -> str:
        return f"{self.variable} is a function of its observed parents, the same for every unit, plus an error term"


@dataclass(frozen=True)
class Polynomial(OfEquation):
    """Each unit's variable is a polynomial in these parents, with its own coefficients, at fixed other parents.

    `parents` is a name, a list of names, or a vector of the Pyro model. `degree` is the total degree.

    >>> print(Polynomial("crop", ["water", "nitrogen"], degree=2))
    each unit's crop is a polynomial of degree 2 in water, nitrogen
    """

    parents: str | Sequence[str]
    degree: int = 1

    def __post_init__(self) -> None:
        if not isinstance(self.parents, str):
            object.__setattr__(self, "parents", tuple(self.parents) if isinstance(self.parents, Iterable) else ())
        if not self.inputs or not all(isinstance(name, str) for name in self.inputs):
            raise TypeError(f"A Polynomial needs its parents' names, as in Polynomial({self.variable!r}, 'dose').")
        if not (isinstance(self.degree, Integral) and self.degree >= 1):
            raise ValueError(f"{self!r} needs an integer degree of 1 or more.")

    @property
    def inputs(self) -> tuple[str, ...]:
        return (self.parents,) if isinstance(self.parents, str) else tuple(dict.fromkeys(self.parents))

    def bears_on(self, query: Scope) -> bool:
        return super().bears_on(query) and not query.changed.isdisjoint(self.inputs)

    def renamed(self, column_of: Callable[[str], str]) -> Self:
        columns = list[str]()
        for name in self.inputs:
            try:
                columns.append(column_of(name))
            except VectorNamed as vector:
                columns += vector.columns
        return replace(super().renamed(column_of), parents=columns[0] if len(columns) == 1 else columns)

    def restrict(self, restrictions: Restrictions) -> Restrictions:
        claim = tuple(sorted(self.inputs)), int(self.degree)
        if restrictions.polynomials.get(self.variable, claim) != claim:
            raise ValueError(f"{self!r} is a second Polynomial for {self.variable!r}. Name all its parents in one.")
        return replace(restrictions, polynomials={**restrictions.polynomials, self.variable: claim})

    def __str__(self) -> str:
        return f"each unit's {self.variable} is a polynomial of degree {self.degree} in {', '.join(self.inputs)}"


@dataclass(frozen=True)
class Keep(OfEquation):
    """The variable follows its mechanism in the Pyro model, and its hidden parents follow their distributions there.

    `search` names the params and global sites that are searched, by default all of the variable's. Priors are ignored.

    >>> print(Keep("decision", search=()))
    decision follows its mechanism in the model, as it stands
    """

    search: Sequence[str] | None = None

    def restrict(self, restrictions: Restrictions) -> Restrictions:
        if restrictions.kept.get(self.variable, self._names) != self._names:
            raise ValueError(f"{self!r} contradicts another Keep({self.variable!r}) on what is searched. Drop one.")
        return replace(restrictions, kept={**restrictions.kept, self.variable: self._names})

    @property
    def _names(self) -> tuple[str, ...] | None:
        return None if self.search is None else (self.search,) if isinstance(self.search, str) else tuple(self.search)

    def __str__(self) -> str:
        free = "its parameters" if self._names is None else ", ".join(self._names)
        return f"{self.variable} follows its mechanism in the model, " + (
            f"for some {free}" if free else "as it stands"
        )
