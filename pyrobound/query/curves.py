"""Lists of queries that differ in one number, and so make a band."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from pyrobound.query.expressions import Apply, Expression, Var
from pyrobound.query.means import Mean, P, Query
from pyrobound.query.quantiles import Quantile


def distribution_function(
    expression: Expression, values: Iterable[Any], *, given: Expression | None = None
) -> list[Mean]:
    """The probability that the expression is at most each value. Its table plots as a band.

    >>> from pyrobound.query import Var
    >>> distribution_function(Var("y").do(x=1), [0, 2.5])
    [E[y(x=1) <= 0], E[y(x=1) <= 2.5]]
    """
    return [P(expression <= each, given) for each in _listed(expression, values)]


def survival_curve(expression: Expression, times: Iterable[Any], *, given: Expression | None = None) -> list[Mean]:
    """The probability that the expression is above each time. Its table plots as a band.

    >>> from pyrobound.query import Var
    >>> survival_curve(Var("t").do(x=1), [12, 24])
    [E[t(x=1) > 12], E[t(x=1) > 24]]
    """
    return [P(expression > each, given) for each in _listed(expression, times)]


def _listed(expression: Any, values: Any) -> Iterable[Any]:
    if not isinstance(expression, Expression) or isinstance(values, str) or not isinstance(values, Iterable):
        raise TypeError(
            f"A curve takes an expression and a list, such as Var('y').do(x=1) and [1, 2, 3], not {expression!r} and "
            f"{values!r}."
        )
    return values


def place_on_curve(query: Query) -> tuple[str, str, Any] | None:
    """The curve that the query may be a point of, the name of its axis, and the query's place on that."""
    if isinstance(query, Quantile):
        return f"Q{query.mean.bracketed}", "q", query.level
    if not isinstance(query, Mean):
        return None
    given = "" if query.given is None else f" given {query.given}"
    match query.expression:
        case Var(name, ((treatment, dose),)) if not isinstance(dose, Expression):
            return f"E[{name} | do({treatment})]{given}", treatment, dose
        case Apply("<=" | ">" as symbol, left, cut) if not isinstance(cut, Expression):
            return f"P({left} {symbol} t){given}", "t", cut
    return None
