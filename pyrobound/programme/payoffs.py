"""What an expression pays for each row and response type."""

from __future__ import annotations

import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pyrobound.assumptions import Restrictions
from pyrobound.compiler.model import CausalModel, Latent, Mechanism, Part
from pyrobound.data import Floats, Ints
from pyrobound.inference.errors import InfluenceFunction
from pyrobound.manski.units import RowBounds
from pyrobound.programme.types import Types
from pyrobound.query import Expression, Var, variables
from pyrobound.query.expressions import monomials, substitute
from pyrobound.query.spans import EVERYTHING, Span, meet, minus, span
from pyrobound.solution import End, Solution, Unsuitable


class Payoff(ABC):
    """The payoff is `observed`, by row, plus a part that depends on the type and on the row's `features`.

    The defaults are those of a payoff that the types give by themselves, with no equation that the data identify.
    """

    observed: Span
    features: Sequence[Floats]
    linear: bool  # only the outcomes' means matter to it
    fitted = False  # it rests on a fitted model, or on sampling
    identified = False
    gaps = False  # the data leave some outcomes open that the graph would not
    faithful = True  # the equations of a witness can give all that it pays
    testable = True  # a misfit would be the constraints' fault, and not that of a fit
    replayed_units = 2**14  # on which its witnesses are measured
    contradiction = ""
    context_names: Sequence[str] = ()
    notes: Sequence[str] = ()
    relied_on: Sequence[str] = ()

    @abstractmethod
    def __call__(self, rows: Ints, types: Ints, finite: bool = True) -> Span:
        """The least and the most that each of these pairs can pay. With `finite`, infinite values have stand-ins."""

    def mechanisms(self, hypernetwork: Part, end: End) -> list[tuple[Latent | None, Mechanism]]:
        """Those of its equations in a witness."""
        return []

    def errors(self, maxima: Mapping[End, Any], scale: float) -> list[InfluenceFunction]:
        """What those add to the error of each end."""
        return [InfluenceFunction()] * 2

    def why_unused(self, added: Restrictions) -> list[str]:
        """Why it does without the equations that an assumption adds, if it does."""
        return []

    def checked(self, solution: Solution, witness: Callable[[End], CausalModel]) -> Solution:
        return solution


@dataclass(frozen=True, eq=False)
class SplitExpression:
    """An expression, split into the terms that the rows give and the rest, in which each such part is a variable."""

    observed: Any
    rest: Any
    parts: dict[str, Expression]

    @classmethod
    def of(cls, expression: Any, outcomes: Sequence[Var], units: RowBounds) -> SplitExpression:
        typed, parts = {units.worlds.of(each): each for each in outcomes}, {}

        def reads_type(part: Any) -> bool:
            return any(units.worlds.of(each) in typed for each in variables(part))

        def named(part: Expression) -> Expression | None:
            if reads_type(part):
                return typed[units.worlds.of(part)] if isinstance(part, Var) else None
            parts[repr(part)] = part
            return part if isinstance(part, Var) else Var(repr(part))

        terms = [(reads_type(part), weight * part) for weight, part in monomials(expression)]
        observed, rest = (sum((term for kind, term in terms if kind == wanted), 0.0) for wanted in (False, True))
        return cls(observed, substitute(rest, named), dict(sorted(parts.items())))


class ExpressionPayoff(Payoff):
    def __init__(self, terms: SplitExpression, types: Types, units: RowBounds) -> None:
        def by_row(found: Span) -> Span:
            ends = [np.broadcast_to(end, len(units.data)) for end in found[: 1 if found[0] is found[1] else 2]]
            return ends[0], ends[-1]

        self._rest, self._types, self.linear = terms.rest, types, not any(at.edges for at in types.grids.values())
        self._places = {repr(each): place for place, each in enumerate(types.outcomes)}
        self.observed = by_row(units.span(terms.observed))
        self._parts = {key: by_row(units.span(part)) for key, part in terms.parts.items()}
        if not all(np.isfinite(each).all() for each in (self.observed, *self._parts.values())):
            raise Unsuitable("some rows leave a term of the query without a limit")
        # Two values in one bin are told apart only by what the shapes say of their difference.
        binned = {repr(at): at for at in variables(terms.rest) if at.name in types.grids and types.grids[at.name].edges}
        pairs = [pair for pair in itertools.permutations(binned.values(), 2) if pair[0].name == pair[1].name]
        self._changes = {repr(pair): by_row(units.change(*pair)) for pair in pairs}
        found = (*self._parts.values(), *self._changes.values())
        self.features = [end for each in found for end in each[: 1 if each[0] is each[1] else 2]]

    def __call__(self, rows: Ints, types: Ints, finite: bool = True) -> Span:
        def at_rows(found: Span) -> Span:
            return (found[0][rows],) * 2 if found[0] is found[1] else (found[0][rows], found[1][rows])

        @functools.cache
        def lookup(key: str) -> Span:
            if (place := self._places.get(key)) is None:
                return at_rows(self._parts[key])
            return self._types.grids[self._types.outcomes[place].name].span(self._types.levels[place, types], finite)

        def gap(first: Var, second: Var) -> Span:
            apart, change = minus(lookup(repr(first)), lookup(repr(second))), self._changes.get(repr((first, second)))
            return meet(at_rows(change) if change else EVERYTHING, apart)

        with np.errstate(invalid="ignore"):
            low, high = span(self._rest, lambda each: lookup(repr(each)), gap)
        return np.broadcast_to(low, len(rows)), np.broadcast_to(high, len(rows))
