"""What the user is willing to assume beyond the graph. Each assumption adds to one record of restrictions."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral, Real
from typing import Any, Protocol, Self

from pyrobound.query import Comparison, Query

Ends = tuple[float, float]
ANY: Ends = (-math.inf, math.inf)


@dataclass(frozen=True)
class Restrictions:
    """All the assumptions together, in the form that the engines read."""

    ranges: Mapping[str, Ends] = field(default_factory=dict)
    linear: frozenset[str] = frozenset()
    additive: frozenset[str] = frozenset()
    slopes: Mapping[tuple[str, str], Ends] = field(default_factory=dict)  # the least and most, by variable and parent
    polynomials: Mapping[str, tuple[tuple[str, ...], int]] = field(default_factory=dict)  # the inputs and the degree
    gammas: Mapping[str, float] = field(default_factory=dict)
    kept: Mapping[str, tuple[str, ...] | None] = field(default_factory=dict)  # what is searched; None for all
    excesses: tuple[Query, ...] = ()  # none is above zero
    selected: Selected | None = None
    error_rates: Mapping[str, float] = field(default_factory=dict)


class VectorNamed(ValueError):
    """A name stands for several columns, where one was wanted."""

    columns: tuple[str, ...]


class Scope(Protocol):
    """What a query reaches. `Problem` documents these."""

    @property
    def moved(self) -> frozenset[str]: ...
    @property
    def changed(self) -> frozenset[str]: ...
    def is_exogenous(self, parent: str, variable: str) -> bool: ...


class Assumption(ABC):
    """A claim beyond the graph."""

    @abstractmethod
    def restrict(self, restrictions: Restrictions) -> Restrictions:
        """`restrictions`, with this assumption added."""

    def renamed(self, column_of: Callable[[str], str]) -> Self:
        return self

    def bears_on(self, query: Scope) -> bool:
        """Whether doing without it could widen the bounds."""
        return False


@dataclass(frozen=True)
class About(Assumption):
    """A claim about one variable."""

    variable: str

    def renamed(self, column_of: Callable[[str], str]) -> Self:
        return replace(self, variable=column_of(self.variable))


def _require(assumption: Assumption, value: Any, low: float, high: float, wanted: str) -> None:
    if not (isinstance(value, Real) and low <= float(value) <= high):
        raise ValueError(f"{assumption!r} needs {wanted}.")


@dataclass(frozen=True)
class Range(About):
    """The variable lies in this range under any intervention. Ends may be infinite.

    >>> print(Range("score", 0, 100))
    score lies in [0, 100] under any intervention
    """

    low: float = -math.inf
    high: float = math.inf

    def __post_init__(self) -> None:
        if not (isinstance(self.low, Real) and isinstance(self.high, Real)):
            raise TypeError(f"The ends of a Range are numbers, as in Range({self.variable!r}, 0, math.inf).")
        if not self.low < self.high:
            raise ValueError(f"{self!r} is empty or a single point. Give the low end first, then a higher one.")

    def restrict(self, restrictions: Restrictions) -> Restrictions:
        low, high = restrictions.ranges.get(self.variable, ANY)
        both = float(max(low, self.low)), float(min(high, self.high))
        if both[0] >= both[1]:
            raise ValueError(f"{Range(self.variable, low, high)!r} and {self!r} contradict one another. Drop one.")
        return replace(restrictions, ranges={**restrictions.ranges, self.variable: both})

    def __str__(self) -> str:
        return f"{self.variable} lies in [{self.low:.6g}, {self.high:.6g}] under any intervention"


@dataclass(frozen=True)
class OfEquation(About):
    """A claim about one variable's equation."""

    def bears_on(self, query: Scope) -> bool:
        return self.variable in query.moved


@dataclass(frozen=True)
class Linear(OfEquation):
    """The variable is linear in its observed parents, alike for every unit, plus a residual.

    With one instrument, both ends are then the two-stage least squares value.

    >>> print(Linear("wage"))
    wage is linear in its observed parents, alike for every unit, plus a residual
    """

    def restrict(self, restrictions: Restrictions) -> Restrictions:
        return replace(restrictions, linear=restrictions.linear | {self.variable})

    def __str__(self) -> str:
        return f"{self.variable} is linear in its observed parents, alike for every unit, plus a residual"


@dataclass(frozen=True)
class Additive(OfEquation):
    """The variable is one function of its observed parents, alike for every unit, plus a residual.

    >>> print(Additive("wage"))
    wage is one function of its observed parents, alike for every unit, plus a residual
    """

    def restrict(self, restrictions: Restrictions) -> Restrictions:
        return replace(restrictions, additive=restrictions.additive | {self.variable})

    def __str__(self) -> str:
        return f"{self.variable} is one function of its observed parents, alike for every unit, plus a residual"


@dataclass(frozen=True)
class Polynomial(OfEquation):
    """Each unit's variable is a polynomial in these parents, with coefficients of its own, while the others stay.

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
            raise ValueError(f"{self!r} needs a whole degree of 1 or more.")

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
class Sloped(About):
    """A limit on how any unit's variable moves with one of its parents, while the others stay."""

    parent: str

    @property
    @abstractmethod
    def slopes(self) -> Ends: ...

    def bears_on(self, query: Scope) -> bool:
        if self.parent in query.changed:
            return self.variable in query.moved
        return self.variable in query.changed and query.is_exogenous(self.parent, self.variable)

    def renamed(self, column_of: Callable[[str], str]) -> Self:
        return replace(super().renamed(column_of), parent=column_of(self.parent))

    def restrict(self, restrictions: Restrictions) -> Restrictions:
        edge = self.variable, self.parent
        (low, high), (least, most) = restrictions.slopes.get(edge, ANY), self.slopes
        return replace(restrictions, slopes={**restrictions.slopes, edge: (max(low, least), min(high, most))})


@dataclass(frozen=True)
class Monotone(Sloped):
    """No unit's variable falls as this parent grows; or, with `increasing=False`, rises.

    >>> print(Monotone("took", "offered"))
    no unit's took falls as offered grows
    """

    increasing: bool = True

    def __post_init__(self) -> None:
        if self.increasing not in (True, False):
            raise TypeError(f"{self!r} needs increasing=True or increasing=False.")

    @property
    def slopes(self) -> Ends:
        return (0.0, math.inf) if self.increasing else (-math.inf, 0.0)

    def __str__(self) -> str:
        return f"no unit's {self.variable} {'falls' if self.increasing else 'rises'} as {self.parent} grows"


@dataclass(frozen=True)
class Lipschitz(Sloped):
    """No unit's variable moves by more than `L` for each unit of this parent.

    >>> print(Lipschitz("pressure", "dose", 0.2))
    no unit's pressure moves by more than 0.2 per unit of dose
    """

    L: float

    def __post_init__(self) -> None:
        _require(self, self.L, 0, math.inf, "a slope of zero or more")

    @property
    def slopes(self) -> Ends:
        return -float(self.L), float(self.L)

    def __str__(self) -> str:
        return f"no unit's {self.variable} moves by more than {self.L:.6g} per unit of {self.parent}"


@dataclass(frozen=True)
class Sensitivity(About):
    """Tan's marginal sensitivity model, for a binary treatment.

    Its odds given its observed parents and the potential outcomes are within a factor `gamma` of its odds given those
    parents alone.

    >>> print(Sensitivity("smokes", gamma=2))
    the potential outcomes change the odds of smokes, given its observed parents, by a factor of at most 2
    """

    gamma: float

    def __post_init__(self) -> None:
        _require(self, self.gamma, 1, 1e12, "a finite gamma of 1 or more")

    def bears_on(self, query: Scope) -> bool:
        return self.variable in query.changed and bool(query.moved)

    def restrict(self, restrictions: Restrictions) -> Restrictions:
        gamma = float(min(self.gamma, restrictions.gammas.get(self.variable, math.inf)))
        return replace(restrictions, gammas={**restrictions.gammas, self.variable: gamma})

    def __str__(self) -> str:
        return (
            f"the potential outcomes change the odds of {self.variable}, given its observed parents, by a factor of at "
            f"most {self.gamma:.6g}"
        )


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


@dataclass(frozen=True, eq=False, repr=False)
class Compared(Assumption):
    """A comparison of queries. `excesses` are its own, in numbers and codes."""

    comparison: Comparison
    excesses: tuple[Query, ...]

    def bears_on(self, query: Scope) -> bool:
        return True

    def restrict(self, restrictions: Restrictions) -> Restrictions:
        return replace(restrictions, excesses=(*restrictions.excesses, *self.excesses))

    def __repr__(self) -> str:
        return repr(self.comparison)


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
        _require(self, len(self.shares), 2, 2, wanted)
        _require(self, self.shares[0], 1e-9, 1, wanted)
        _require(self, self.shares[1], self.shares[0], 1, wanted)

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
        _require(self, self.rate, 0, 1, "a rate from 0 to 1")

    def restrict(self, restrictions: Restrictions) -> Restrictions:
        rate = float(min(self.rate, restrictions.error_rates.get(self.variable, 1)))
        return replace(restrictions, error_rates={**restrictions.error_rates, self.variable: rate})

    def __str__(self) -> str:
        record = f"its record {self.proxy}" if self.proxy else "its record"
        return f"{self.variable} differs from {record} in at most {100 * self.rate:.4g}% of the rows"


def restrictions_of(assumptions: Sequence[Assumption]) -> Restrictions:
    restrictions = Restrictions()
    for assumption in assumptions:
        restrictions = assumption.restrict(restrictions)
    return restrictions
