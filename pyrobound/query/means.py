"""Queries: means over units, and the sums, ratios and comparisons made of them."""

from __future__ import annotations

import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

from pyrobound.query.expressions import ARITHMETIC, EXTREMES, Along, Apply, Expression, Var, summands, variables

OPERATIONS: dict[str, Callable[[Any, Any], Any]] = {**ARITHMETIC, "/": operator.truediv}
Values = Callable[[Any], Any]  # of an expression


def _comparison(symbol: str) -> Callable[[Query, Any], Any]:
    def build(self: Query, other: Any) -> Any:
        return Comparison(self, symbol, other) if isinstance(other, Query | Real) else NotImplemented

    return build


class Query(ABC):
    """One number about the population. Queries add, subtract and divide, and comparing them makes an assumption."""

    __le__ = __lt__ = _comparison("<=")
    __ge__ = __gt__ = _comparison(">=")
    __eq__ = _comparison("==")
    __hash__ = object.__hash__
    __array_ufunc__ = None  # so that a NumPy number on the left defers to these

    @abstractmethod
    def means(self) -> Iterator[Mean]: ...

    @abstractmethod
    def with_means(self, change: Callable[[Mean], Query]) -> Query:
        """The same arithmetic on other means."""

    @abstractmethod
    def value(self, total: Values, units: Values | None = None) -> Any:
        """Its value, given each expression's mean over the units. A quantile also needs its value in each of them."""

    def excesses(self, other: Any) -> tuple[Query, Query]:
        """The first is at most zero if this query is at most the other, and the second if it is at least the other."""
        gap = self - other
        return gap, -gap

    def variables(self, nested: bool = False) -> list[Var]:
        return [each for mean in self.means() for part in mean.parts for each in variables(part, nested)]

    @property
    def named(self) -> frozenset[str]:
        """The variables that it reads or sets."""
        return frozenset(name for each in self.variables(nested=True) for name in (each.name, *dict(each.settings)))

    def _with(self, symbol: str, other: Any) -> Query:
        if not isinstance(other, Real) and (symbol == "*" or not isinstance(other, Query)):
            raise TypeError("Queries can be added, subtracted and divided, and combined with numbers.")
        return Combined(symbol, self, other)

    def __add__(self, other: Query | float) -> Query:
        return self._with("+", other)

    def __sub__(self, other: Query | float) -> Query:
        return self._with("-", other)

    def __mul__(self, number: float) -> Query:
        return self._with("*", number)

    def __truediv__(self, other: Query | float) -> Query:
        return self._with("/", other) if isinstance(other, Query) else self * (1 / other)

    def __rtruediv__(self, number: float) -> Query:
        return Combined("/", float(number), self)

    def __neg__(self) -> Query:
        return self * -1

    def __rsub__(self, number: float) -> Query:
        return -self + number

    __radd__, __rmul__ = __add__, __mul__

    def __bool__(self) -> bool:
        raise TypeError("A query is neither true nor false. Pass it to pyrobound.bound.")


@dataclass(frozen=True, eq=False, repr=False)
class Mean(Query):
    """The mean of an expression, over all units or over those in the event `given`."""

    expression: Expression
    given: Expression | None = None
    events: tuple[Expression, ...] = ()  # the parts that were passed to `P`, and so must be events
    binary: tuple[str, ...] = ()  # variables whose levels were left out, and so must be 0 and 1

    @property
    def numerator(self) -> Expression:
        """The query is the mean of this, over the probability of its condition."""
        return self.expression if self.given is None else self.expression * self.given

    @property
    def parts(self) -> list[Expression]:
        return [self.expression] if self.given is None else [self.expression, self.given]

    def means(self) -> Iterator[Mean]:
        yield self

    def with_means(self, change: Callable[[Mean], Query]) -> Query:
        return change(self)

    def value(self, total: Values, units: Values | None = None) -> Any:
        return total(self.expression) if self.given is None else total(self.numerator) / total(self.given)

    def _with(self, symbol: str, other: Any) -> Query:
        if isinstance(other, Real):
            return replace(self, expression=Apply(symbol, self.expression, other))
        if symbol in "+-" and isinstance(other, Mean) and repr(other.given) == repr(self.given):
            expression = Apply(symbol, self.expression, other.expression)
            return Mean(expression, self.given, (*self.events, *other.events), (*self.binary, *other.binary))
        return super()._with(symbol, other)

    @property
    def bracketed(self) -> str:
        return f"[{' | '.join(map(_bare, self.parts))}]"

    def __repr__(self) -> str:
        if self.given is not None:
            return f"E{self.bracketed}"
        text = ""
        for weight, part in summands(self.expression):
            if isinstance(part, Var) and part.settings:
                shown = f"E[{part.name} | do({part.shown_settings})]"
            else:
                shown = f"E[{_bare(part)}]" if isinstance(part, Expression) else ""
            size = "" if abs(weight) == 1 and shown else f"{abs(weight):g} "
            text += f" {'-' if weight < 0 else '+'} {size}{shown}".rstrip()
        return text.removeprefix(" + ").strip()


@dataclass(frozen=True, eq=False, repr=False)
class Combined(Query):
    """Arithmetic that no single mean can hold. Either side may be a number."""

    symbol: str
    left: Any
    right: Any

    def means(self) -> Iterator[Mean]:
        for side in (self.left, self.right):
            yield from side.means() if isinstance(side, Query) else ()

    def with_means(self, change: Callable[[Mean], Query]) -> Query:
        left, right = (side.with_means(change) if isinstance(side, Query) else side for side in (self.left, self.right))
        return left._with(self.symbol, right) if isinstance(left, Query) else Combined(self.symbol, left, right)

    def value(self, total: Values, units: Values | None = None) -> Any:
        sides = (side.value(total, units) if isinstance(side, Query) else side for side in (self.left, self.right))
        return OPERATIONS[self.symbol](*sides)

    def __repr__(self) -> str:
        def shown(side: Any) -> str:
            if not isinstance(side, Query):
                return f"{side:g}"
            summed = isinstance(side, Mean) and side.given is None and len(list(summands(side.expression))) > 1
            return f"({side})" if summed or isinstance(side, Combined) else repr(side)

        return f"{shown(self.left)} {self.symbol} {shown(self.right)}"


@dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """A claim about queries, for `assume=`. A strict comparison counts as a weak one."""

    left: Query
    symbol: str
    right: Any

    def __post_init__(self) -> None:
        if isinstance(self.right, Real) and not math.isfinite(self.right):
            raise ValueError(f"A query is compared with {self.right}. Give a finite number.")

    @property
    def excesses(self) -> tuple[Query, ...]:
        """The claim is that none of these is above zero."""
        above, below = self.left.excesses(self.right)
        return {"<=": (above,), ">=": (below,), "==": (above, below)}[self.symbol]

    def __bool__(self) -> bool:
        raise TypeError("A comparison of queries is neither true nor false. Write assume=[a <= q, q <= b].")

    def __repr__(self) -> str:
        return f"{self.left} {self.symbol} {self.right}"


def E(expression: Expression, given: Expression | None = None) -> Mean:
    """The mean of an expression, among the units in the event `given`.

    >>> E(Var("y").do(x=1, w=1))
    E[y | do(x=1, w=1)]
    >>> E(Var("y").do(x=0), given=Var("x") == 1)
    E[y(x=0) | x == 1]
    """
    for part in [expression] if given is None else [expression, given]:
        if not isinstance(part, Expression):
            raise TypeError(f"E and P take expressions, such as Var('y').do(x=1), not {part!r}.")
    return Mean(expression, given)


def P(event: Expression, given: Expression | None = None) -> Mean:
    """The probability of an event.

    >>> P(Var("y").do(x=1) > Var("y").do(x=0))
    E[y(x=1) > y(x=0)]
    """
    return replace(E(event, given), events=(event,))


def _bare(expression: Expression) -> str:
    bracketed = isinstance(expression, Along) or (isinstance(expression, Apply) and expression.symbol not in EXTREMES)
    return repr(expression)[1:-1] if bracketed else repr(expression)
