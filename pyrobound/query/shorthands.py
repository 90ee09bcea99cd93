"""The usual questions by name. Each builds an expression and nothing else.

Each begins with the treatment, the outcome, and the treated and control levels. The levels may be left out only for a
0/1 or boolean treatment. A treatment may be a list of columns, with a list of values for each level. `given=` asks
about the units in an event.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pyrobound.query.expressions import Along, Expression, Var
from pyrobound.query.means import E, Mean

Names = str | Sequence[str]
Event = Expression | None


def _listed(names: Names) -> list[str]:
    return [Var(name).name for name in (names if isinstance(names, list | tuple) else [names])]  # type: ignore[arg-type]


def _settings(names: Names, level: Any) -> dict[str, Any]:
    if not isinstance(names, list | tuple):
        return dict.fromkeys(_listed(names), level)
    if isinstance(level, str) or not isinstance(level, Iterable) or len(levels := list(level)) != len(names):
        raise ValueError(f"The treatment {names} needs {len(names)} values for each level, and got {level!r}.")
    return dict(zip(_listed(names), levels, strict=True))


def _all(events: Iterable[Event]) -> Event:
    present = [event for event in events if event is not None]
    return functools.reduce(operator.and_, present) if present else None


@dataclass(frozen=True)
class _Arms:
    treated: dict[str, Any]
    control: dict[str, Any]
    binary: tuple[str, ...]

    @classmethod
    def of(cls, treatment: Names, treated: Any, control: Any) -> _Arms:
        if (treated is None) != (control is None):
            raise ValueError("Give both the treated and the control level, or neither for a 0/1 treatment.")
        if treated is None:
            names = _listed(treatment)
            return cls(dict.fromkeys(names, 1), dict.fromkeys(names, 0), tuple(names))
        return cls(_settings(treatment, treated), _settings(treatment, control), ())

    def of_variable(self, name: str) -> tuple[Var, Var]:
        return Var(name).do(self.treated), Var(name).do(self.control)

    def crossed(self, outcome: str, mediator: Names) -> Var:
        """The outcome under treatment, with the mediators as they would be under control."""
        return Var(outcome).do(self.treated).do({name: Var(name).do(self.control) for name in _listed(mediator)})

    def mean(self, expression: Expression, *conditions: Event, binary: Sequence[str] = ()) -> Mean:
        return replace(E(expression, _all(conditions)), binary=(*self.binary, *binary))


def _took(levels: Mapping[str, Any], **world: Any) -> Event:
    return _all(Var(name).do(world) == level for name, level in levels.items())


def ace(treatment: Names, outcome: str, treated: Any = None, control: Any = None, *, given: Event = None) -> Mean:
    """The average causal effect: the outcome's mean with everyone treated, minus that with everyone under control.

    >>> ace("educ", "wage", 16, 12)
    E[wage | do(educ=16)] - E[wage | do(educ=12)]
    """
    arms = _Arms.of(treatment, treated, control)
    return arms.mean(operator.sub(*arms.of_variable(outcome)), given)


def att(treatment: Names, outcome: str, treated: Any = None, control: Any = None, *, given: Event = None) -> Mean:
    """The average effect on the treated.

    >>> att("x", "y")
    E[y(x=1) - y(x=0) | x == 1]
    """
    arms = _Arms.of(treatment, treated, control)
    return arms.mean(operator.sub(*arms.of_variable(outcome)), _took(arms.treated), given)


def late(
    treatment: Names,
    outcome: str,
    treated: Any = None,
    control: Any = None,
    *,
    instrument: str,
    offers: tuple[Any, Any] | None = None,
    given: Event = None,
) -> Mean:
    """The local average treatment effect, among compliers: treated at the first of `offers`, and not at the second.

    `offers` may be left out for a 0/1 or boolean instrument.

    >>> late("x", "y", instrument="z")
    E[y(x=1) - y(x=0) | (x(z=1) == 1) & (x(z=0) == 0)]
    """
    arms, (first, second) = _Arms.of(treatment, treated, control), offers or (1, 0)
    compliers = _took(arms.treated, **{instrument: first}), _took(arms.control, **{instrument: second})
    return arms.mean(operator.sub(*arms.of_variable(outcome)), *compliers, given, binary=[instrument] * (not offers))


def cde(
    treatment: Names,
    outcome: str,
    treated: Any = None,
    control: Any = None,
    *,
    at: Mapping[str, Any],
    given: Event = None,
) -> Mean:
    """The controlled direct effect, with other variables held `at` these levels.

    >>> cde("x", "y", at={"m": 0})
    E[y | do(x=1, m=0)] - E[y | do(x=0, m=0)]
    """
    arms = _Arms.of(treatment, treated, control)
    first, second = arms.of_variable(outcome)
    return arms.mean(first.do(at) - second.do(at), given)


def nde(
    treatment: Names, outcome: str, treated: Any = None, control: Any = None, *, mediator: Names, given: Event = None
) -> Mean:
    """The natural direct effect. It and `nie` add up to `ace`.

    >>> nde("x", "y", mediator="m")
    E[y | do(x=1, m=m(x=0))] - E[y | do(x=0)]
    """
    arms = _Arms.of(treatment, treated, control)
    return arms.mean(arms.crossed(outcome, mediator) - Var(outcome).do(arms.control), given)


def nie(
    treatment: Names, outcome: str, treated: Any = None, control: Any = None, *, mediator: Names, given: Event = None
) -> Mean:
    """The natural indirect effect.

    >>> nie("x", "y", mediator="m")
    E[y | do(x=1)] - E[y | do(x=1, m=m(x=0))]
    """
    arms = _Arms.of(treatment, treated, control)
    return arms.mean(Var(outcome).do(arms.treated) - arms.crossed(outcome, mediator), given)


def path_effect(
    treatment: str,
    outcome: str,
    treated: Any = None,
    control: Any = None,
    *,
    paths: Iterable[Sequence[str]],
    given: Event = None,
) -> Mean:
    """The path-specific effect. Each path lists its variables, from the treatment to the outcome.

    >>> path_effect("x", "y", paths=[("x", "m", "y")])
    E[y with 1 along x -> m -> y, and else 0] - E[y | do(x=0)]
    """
    arms, routes = _Arms.of(Var(treatment).name, treated, control), tuple(tuple(_listed(path)) for path in paths)
    if not routes or any(path[:1] != (treatment,) or path[-1:] != (outcome,) for path in routes):
        raise ValueError(f"paths= lists paths from the treatment to the outcome, as in [{(treatment, outcome)}].")
    along = Along(routes, arms.treated[treatment], arms.control[treatment])
    return arms.mean(along - Var(outcome).do(arms.control), given)


def pns(treatment: Names, outcome: str, treated: Any = None, control: Any = None, *, given: Event = None) -> Mean:
    """The probability that treatment is necessary and sufficient for a 0/1 or boolean outcome.

    >>> pns("x", "y")
    E[(y(x=1) == 1) & (y(x=0) == 0)]
    """
    arms = _Arms.of(treatment, treated, control)
    first, second = arms.of_variable(outcome)
    return arms.mean((first == 1) & (second == 0), given, binary=[outcome])


def pn(treatment: Names, outcome: str, treated: Any = None, control: Any = None, *, given: Event = None) -> Mean:
    """The probability of necessity: that a treated unit with the outcome would not have had it under control.

    >>> pn("x", "y")
    E[y(x=0) == 0 | (x == 1) & (y == 1)]
    """
    arms, seen = _Arms.of(treatment, treated, control), Var(outcome)
    return arms.mean(seen.do(arms.control) == 0, _took(arms.treated), seen == 1, given, binary=[outcome])


def ps(treatment: Names, outcome: str, treated: Any = None, control: Any = None, *, given: Event = None) -> Mean:
    """The probability of sufficiency: that a control unit without the outcome would have had it under treatment.

    >>> ps("x", "y")
    E[y(x=1) == 1 | (x == 0) & (y == 0)]
    """
    arms, seen = _Arms.of(treatment, treated, control), Var(outcome)
    return arms.mean(seen.do(arms.treated) == 1, _took(arms.control), seen == 0, given, binary=[outcome])


def dose_response(treatment: Names, outcome: str, doses: Iterable[Any], *, given: Event = None) -> list[Mean]:
    """The mean potential outcome at each treatment level, as a list of queries.

    >>> dose_response("x", "y", [0, 2.5])
    [E[y | do(x=0)], E[y | do(x=2.5)]]
    """
    return [E(Var(outcome).do(_settings(treatment, dose)), given) for dose in doses]
