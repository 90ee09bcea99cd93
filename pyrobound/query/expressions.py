"""Numbers and events for each unit, in terms of its potential outcomes."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

COMPARISONS = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
# Events are held as zeros and ones, so the same arithmetic serves arrays and tensors.
LOGIC = {"&": operator.mul, "|": lambda first, second: first + second - first * second}
ARITHMETIC = {"+": operator.add, "-": operator.sub, "*": operator.mul}


def _clipped(side: str, first: Any, second: Any) -> Any:
    """Arrays and tensors both have `clip`, and it keeps a missing value missing."""
    first, second = (second, first) if isinstance(first, Real) else (first, second)
    return (np.float64(first) if isinstance(first, Real) else 1.0 * first).clip(**{side: second})


EXTREMES = {"minimum": functools.partial(_clipped, "max"), "maximum": functools.partial(_clipped, "min")}
OPERATORS: dict[str, Callable[[Any, Any], Any]] = {**COMPARISONS, **LOGIC, **ARITHMETIC, **EXTREMES}


def _operation(symbol: str, swapped: bool = False) -> Callable[[Expression, Any], Any]:
    def build(self: Expression, other: Any) -> Apply:
        return Apply(symbol, other, self) if swapped else Apply(symbol, self, other)

    return build


class Expression:
    """A number or an event, for each unit. Combine them with `+ - *`, comparisons, `&`, `|` and `~`."""

    __add__, __sub__, __mul__, __and__, __or__ = (_operation(symbol) for symbol in "+-*&|")
    __radd__, __rsub__, __rmul__ = (_operation(symbol, swapped=True) for symbol in "+-*")
    __eq__, __ne__, __lt__, __le__, __gt__, __ge__ = (_operation(symbol) for symbol in COMPARISONS)
    __array_ufunc__ = None  # so that a NumPy number on the left defers to these

    def __truediv__(self, number: float) -> Apply:
        if not isinstance(number, Real):
            raise TypeError("An expression can be divided only by a number.")
        return self * (1 / number)

    def __neg__(self) -> Apply:
        return -1 * self

    def __invert__(self) -> Apply:
        return Apply("==", Apply("&", self, self), 0)

    def __bool__(self) -> bool:
        raise TypeError(
            "An expression is neither true nor false. Write (a <= y) & (y <= b), with & | ~ for and, or, not."
        )


@dataclass(frozen=True, eq=False, repr=False)
class Var(Expression):
    """A variable of the model, or with `do` one of its potential outcomes.

    >>> y, m = Var("y"), Var("m")
    >>> y.do(x=1, m=m.do(x=0)) > y.do(x=0)
    (y(x=1, m=m(x=0)) > y(x=0))
    """

    name: str
    settings: tuple[tuple[str, Any], ...] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.name, str):
            raise TypeError(
                f"A variable is given by its name, as in Var('wage') or ace('educ', 'wage'), not {self.name!r}."
            )

    def do(self, settings: Mapping[str, Any] | None = None, /, **more: Any) -> Var:
        """The value when these variables are set, each to a level or to an expression."""
        merged = [*self.settings, *(settings or {}).items(), *more.items()]
        if len(dict(merged)) < len(merged):
            raise ValueError(f"A variable is set twice in {Var(self.name, tuple(merged))}. Set it once.")
        return Var(self.name, tuple(merged))

    @property
    def shown_settings(self) -> str:
        return ", ".join(f"{name}={_show(level)}" for name, level in self.settings)

    def __repr__(self) -> str:
        return f"{self.name}({self.shown_settings})" if self.settings else self.name


@dataclass(frozen=True, eq=False, repr=False)
class Apply(Expression):
    """An operator on two expressions or constants."""

    symbol: str
    left: Any
    right: Any

    def __repr__(self) -> str:
        match self:
            case Apply("==", Apply("&", event, again), int(0) | float(0.0)) if repr(event) == repr(again):
                return f"(~{event})"
        if self.symbol in EXTREMES:
            return f"{self.symbol}({_show(self.left)}, {_show(self.right)})"
        return f"({_show(self.left)} {self.symbol} {_show(self.right)})"


@dataclass(frozen=True, eq=False, repr=False)
class Along(Expression):
    """The outcome with the treatment at `treated` along these paths, and at `control` along the rest.

    The graph turns it into nested potential outcomes.
    """

    paths: tuple[tuple[str, ...], ...]
    treated: Any
    control: Any

    def __repr__(self) -> str:
        routes = ", ".join(" -> ".join(path) for path in self.paths)
        return f"({self.paths[0][-1]} with {_show(self.treated)} along {routes}, and else {_show(self.control)})"


def minimum(first: Expression | float, second: Expression | float) -> Apply:
    """The smaller of two values, for each unit. `E(minimum(time, horizon))` is a restricted mean.

    >>> minimum(Var("t").do(x=1), 60)
    minimum(t(x=1), 60)
    """
    return _extreme("minimum", first, second)


def maximum(first: Expression | float, second: Expression | float) -> Apply:
    """The greater of two values, for each unit.

    >>> maximum(Var("y").do(x=1) - Var("y").do(x=0), 0)
    maximum((y(x=1) - y(x=0)), 0)
    """
    return _extreme("maximum", first, second)


def _extreme(symbol: str, *sides: Any) -> Apply:
    if not all(isinstance(each, Expression | Real) for each in sides) or all(isinstance(at, Real) for at in sides):
        raise TypeError(
            f"{symbol} takes an expression, and a number or another expression, as in {symbol}(Var('t').do(x=1), 60). "
            f"It got {sides[0]!r} and {sides[1]!r}."
        )
    return Apply(symbol, *(sides[::-1] if isinstance(sides[0], Real) else sides))


def summands(expression: Any, weight: float = 1.0) -> Iterator[tuple[float, Any]]:
    """The expression as a weighted sum of parts that are not sums. A constant's part is 1."""
    if isinstance(expression, Real):
        yield weight * float(expression), 1.0
    elif isinstance(expression, Apply) and expression.symbol in "+-":
        yield from summands(expression.left, weight)
        yield from summands(expression.right, weight if expression.symbol == "+" else -weight)
    elif isinstance(expression, Apply) and expression.symbol == "*" and isinstance(expression.left, Real):
        yield from summands(expression.right, weight * float(expression.left))
    elif isinstance(expression, Apply) and expression.symbol == "*" and isinstance(expression.right, Real):
        yield from summands(expression.left, weight * float(expression.right))
    else:
        yield weight, expression


def monomials(expression: Any) -> Iterator[tuple[float, Any]]:
    """The summands, with products of sums multiplied out, so that each speaks of as few worlds as it can."""
    for weight, part in summands(expression):
        if not (isinstance(part, Apply) and part.symbol == "*"):
            yield weight, part
            continue
        for (first, left), (second, right) in itertools.product(monomials(part.left), monomials(part.right)):
            yield from summands(left * right, weight * first * second)


def factors(expression: Any) -> list[Any]:
    """The parts that `*` joins."""
    joined = isinstance(expression, Apply) and expression.symbol == "*"
    return [*factors(expression.left), *factors(expression.right)] if joined else [expression]


def product(parts: Sequence[Any]) -> Any:
    return math.prod(parts[1:], start=parts[0]) if parts else 1.0


def as_observed(expression: Any) -> Any:
    """The same function of the variables as they are, under no intervention."""
    if isinstance(expression, Apply):
        return Apply(expression.symbol, as_observed(expression.left), as_observed(expression.right))
    return Var(expression.name) if isinstance(expression, Var) else expression


def substitute(expression: Any, change: Callable[[Expression], Any]) -> Any:
    """The expression with each outermost part replaced for which `change` gives something other than None."""
    if isinstance(expression, Expression) and (changed := change(expression)) is not None:
        return changed
    if isinstance(expression, Apply):
        return Apply(expression.symbol, substitute(expression.left, change), substitute(expression.right, change))
    return expression


def variables(expression: Any, nested: bool = False) -> Iterator[Var]:
    """The potential outcomes in an expression. With `nested`, also those inside their settings."""
    if isinstance(expression, Apply):
        yield from variables(expression.left, nested)
        yield from variables(expression.right, nested)
    elif isinstance(expression, Var):
        yield expression
        for _, level in expression.settings if nested else ():
            yield from variables(level, nested)


def bent(expression: Any, among: Set[str]) -> set[str]:
    """Those of these variables that are compared with something, clipped, or multiplied by one another."""
    if not isinstance(expression, Apply):
        return set()
    left, right = ({each.name for each in variables(side)} & among for side in (expression.left, expression.right))
    if expression.symbol not in ARITHMETIC or (expression.symbol == "*" and left and right):
        return left | right
    return bent(expression.left, among) | bent(expression.right, among)


def conjuncts(event: Expression) -> list[Expression]:
    """The events that `&` joins."""
    joined = isinstance(event, Apply) and event.symbol == "&"
    return [*conjuncts(event.left), *conjuncts(event.right)] if joined else [event]  # type: ignore[attr-defined]


def evaluate(expression: Any, value_of: Callable[[Var], Any]) -> Any:
    """The expression's value, given that of each potential outcome as an array or a tensor."""
    if isinstance(expression, Var):
        return value_of(expression)
    if not isinstance(expression, Apply):
        return expression
    function = OPERATORS[expression.symbol]
    return 1.0 * function(evaluate(expression.left, value_of), evaluate(expression.right, value_of))


def evaluate_under(expression: Any, run: Callable[[dict[str, Any]], Mapping[str, Any]]) -> Any:
    """The same in a model. `run` gives every variable's values for the same units, under any intervention."""

    worlds: dict[str, Mapping[str, Any]] = {}

    def value_of(outcome: Var) -> Any:
        if (key := outcome.shown_settings) not in worlds:
            worlds[key] = run({name: evaluate(level, value_of) for name, level in outcome.settings})
        return worlds[key][outcome.name]

    return evaluate(expression, value_of)


def _show(value: Any) -> str:
    return repr(str(value)) if isinstance(value, str) else str(value)
