"""A quantile as a query."""

from __future__ import annotations

import bisect
import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from numbers import Real
from typing import Any

from pyrobound.query.expressions import Expression
from pyrobound.query.means import Combined, E, Mean, P, Query, Values

# A probability this little short of a level has reached it. Sums of weights are rounded by less.
REACHED = 1e-9


@dataclass(frozen=True, eq=False, repr=False)
class Quantile(Query):
    """The least t at which P(expression <= t | given) reaches `level`. `mean` holds the expression and the event."""

    mean: Mean
    level: float

    def means(self) -> Iterator[Mean]:
        yield self.mean

    def with_means(self, change: Callable[[Mean], Query]) -> Query:
        return change(self.mean).with_means(functools.partial(Quantile, level=self.level))

    def value(self, total: Values, units: Values | None = None) -> Any:
        """Its slope in the units' weights is that of the distribution function, over the density."""
        assert units is not None
        values, given = units(self.mean.expression), 1.0 if self.mean.given is None else units(self.mean.given)
        inside = given + 0.0 * (values > 0)
        if not (size := total(inside)) > 0:
            return size * math.nan
        ordered = values[inside > 0].unique()

        def below(cut: Any) -> Any:
            return total(inside * (values <= cut)) / size

        def root(level: float) -> Any:
            places = range(len(ordered) - 1)
            return ordered[bisect.bisect_left(places, level, key=lambda at: below(ordered[at]).item())]

        step, found = float(inside.sum()) ** -0.5, root(self.level - REACHED)
        sparsity, share = (root(self.level + step) - root(self.level - step)) / (2 * step), below(found)
        return found - sparsity * (share - share.item())

    def excesses(self, other: Any) -> tuple[Query, Query]:
        if not isinstance(other, Real):
            return super().excesses(other)
        expression, given = self.mean.expression, self.mean.given
        return self.level - P(expression <= other, given), P(expression < other, given) - self.level

    def __repr__(self) -> str:
        return f"Q{self.level:g}{self.mean.bracketed}"


def has_quantile(query: Any) -> bool:
    if isinstance(query, Combined):
        return has_quantile(query.left) or has_quantile(query.right)
    return isinstance(query, Quantile)


def with_means_for_quantiles(query: Any) -> Any:
    """The same arithmetic, with each quantile replaced by the mean."""
    if not isinstance(query, Combined):
        return query.mean if isinstance(query, Quantile) else query
    sides = map(with_means_for_quantiles, (query.left, query.right))
    return Combined(query.symbol, *sides).with_means(lambda mean: mean)


def quantile(expression: Expression, q: float, given: Expression | None = None) -> Quantile:
    """The q-quantile among the units in the event `given`: the smallest value at which the CDF reaches `q`.

    Quantiles subtract, so this is the effect on the median among the treated:

    >>> from pyrobound.query import Var
    >>> x, y = Var("x"), Var("y")
    >>> quantile(y.do(x=1), 0.5, given=x == 1) - quantile(y.do(x=0), 0.5, given=x == 1)
    Q0.5[y(x=1) | x == 1] - Q0.5[y(x=0) | x == 1]
    """
    if not isinstance(expression, Expression):
        raise TypeError(f"quantile takes an expression, such as Var('y').do(x=1), not {expression!r}.")
    if not (isinstance(q, Real) and 0 < float(q) < 1):
        raise ValueError(f"q={q!r} is not a probability strictly between 0 and 1. For the median, give 0.5.")
    return Quantile(E(expression, given), float(q))
