"""`Additive`: an equation that is any function of its parents plus an error term (Newey and Powell, 2003).

    y = f(parents) + e,    E[e | z, w] = E[e | w]

The graph gives the instruments z and the controls w, and `structural` fits f.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from pyrobound.data import Column, Data, Floats, Values
from pyrobound.equations.design import Variables
from pyrobound.equations.linear import NotIdentified, find_roles
from pyrobound.equations.structural import StructuralFunction, fit_structural
from pyrobound.graphs.mixed import Graph
from pyrobound.inference.errors import InfluenceFunction
from pyrobound.nuisance.folds import CrossFitting

# If smoothing may bias the curve by more than this many standard deviations of the variable, it is not identified.
MOST_DOUBT = 5.0
# A query asks for the function at a few settings of its parents, each of them many times.
REMEMBERED = 8


class _Evaluations:
    """The function at any parents, under each row of `coefficients`."""

    def __init__(self, function: StructuralFunction, coefficients: Floats) -> None:
        self._function, self._coefficients = function, coefficients
        self._known: deque[tuple[Values, Floats]] = deque(maxlen=REMEMBERED)

    def __call__(self, row: int, given: Values) -> Floats:
        for known, values in tuple(self._known):
            if all(np.array_equal(known[name], given[name], equal_nan=False) for name in given):
                return values[row]
        values = self._coefficients @ self._function.terms(given).T
        self._known.append(({name: np.array(at) for name, at in given.items()}, values))
        return values[row]


@dataclass(frozen=True, eq=False)
class Curve:
    """The part of the function that an intervention moves."""

    moved: Sequence[Column]
    function: StructuralFunction
    evaluate: Callable[[Values], Floats]
    contradiction: str = ""

    @property
    def residuals(self) -> Floats:
        return self.function.residuals

    def moved_part(self, given: Values) -> Floats:
        """NaN where a moved parent is at a value that the data do not reach."""
        unseen = np.zeros(len(given[self.moved[0].name]), bool)
        for column in self.moved:
            values = given[column.name]
            unseen |= (
                ~np.isin(values, column.points) if column.discrete else values != values.clip(column.low, column.high)
            )
        return np.where(unseen, np.nan, self.evaluate(given))

    def errors(self, values: Callable[[Curve], Floats]) -> list[InfluenceFunction]:
        """The noise and the bias that the fit brings to some values, which are given for any curve."""
        function, data = self.function, self.function.data
        # A step of one standard error sees past the jumps of a query that counts events.
        steps = np.sqrt(np.square(function.scores).sum(0) * min(len(data) / data.rows, 1)) + 1e-300
        nudges = np.vstack([np.zeros(len(function.coefficients)), function.moves * steps[:, None], function.bias])
        nudged = _Evaluations(function, function.coefficients + nudges)
        found = np.array([values(replace(self, evaluate=partial(nudged, row))) for row in range(len(nudges))])
        noise, bias = np.split(found[1:] - found[0], [len(steps)])
        return [function.error_along(one / steps, other) for one, other in zip(noise.T, bias.T, strict=True)]


def fit_curve(graph: Graph, data: Data, variable: str, moved: frozenset[str], settings: CrossFitting) -> Curve:
    variables = _variables(graph, data, variable, moved)
    slopes = [data.columns[name] for name in variables.explained if name in moved]
    if data.discrete(variables.instruments) and not all(column.discrete for column in slopes):
        raise NotIdentified("discrete instruments cannot identify a function of a continuous parent")
    function, contradiction = fit_structural(data, variables, settings), ""
    if function.weak or function.doubt > MOST_DOUBT * data.columns[variable].spread:
        raise NotIdentified("its instruments fail the rank condition")
    if function.rejected:
        if not function.table:
            raise NotIdentified("every function that could be fitted leaves a residual that its instruments predict")
        contradiction = (
            f"Additive({variable!r}): no function leaves a residual that {list(variables.instruments)} do not predict. "
            "Drop it, or add the missing edges"
        )
    return Curve(slopes, function, partial(_Evaluations(function, function.coefficients[None]), 0), contradiction)


def _variables(graph: Graph, data: Data, variable: str, moved: frozenset[str]) -> Variables:
    roles = find_roles(graph, data, variable, moved)
    instruments = [name for name in roles.valid if name not in roles.others]
    controls = {*roles.controls, *roles.others}
    # A confounded parent that is not moved is controlled for, unless that spoils an instrument. Then it needs its own.
    cut = graph.subgraph(graph.observed, without=[(parent, variable) for parent in graph.parents(variable)])
    if not cut.separated(instruments, [variable], controls):
        controls = {*roles.controls, *(name for name in roles.others if name in roles.valid)}
    return Variables(
        outcome=variable,
        explained=(*roles.slopes, *(name for name in roles.others if name not in controls)),
        instruments=tuple(instruments),
        modifiers=data.ordered(controls & graph.parents(variable)),
        controls=data.ordered(controls),
    )
