"""The numbers that a sweep or a contour varies: what they are called, and where a covariate lies along them."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from pyrobound.assumptions import PartialR2, Sensitivity
from pyrobound.estimated.strengths import Calibration
from pyrobound.problem import Problem

SHARES = ("treatment", "outcome")
# The assumptions whose numbers have usual names, and the fields that one number may fill.
LIMITS: list[tuple[type[Sensitivity | PartialR2], tuple[str, ...]]] = [
    (Sensitivity, ("gamma",)),
    (PartialR2, SHARES),
    (PartialR2, ("treatment",)),
    (PartialR2, ("outcome",)),
]
# Of a whole calibration, only the strongest covariates are marked. More labels would hide the figure.
MOST_MARKED = 5

Marks = Mapping[str, Any] | Calibration


@dataclass(frozen=True)
class Parameter:
    title: str  # for an axis
    heading: str  # for a table
    fields: tuple[str, ...]  # those of an assumption that take this number
    variable: str = ""  # the one whose hidden causes it limits, if that is known

    @classmethod
    def of(cls, name: str, problems: Sequence[tuple[float, Problem]]) -> Parameter:
        """From the problem at each value. A saved table has none, and so only the name of the user's argument."""
        for kind, fields in LIMITS if len({value for value, _ in problems}) > 1 else ():
            limited = (_limited(problem, kind, fields, value) for value, problem in problems)
            if len(found := set.intersection(*limited)) == 1:
                (variable,), outcome = found, " and ".join(problems[0][1].outcomes)
                if kind is Sensitivity:
                    ratio = "odds" if problems[0][1].data.columns[variable].discrete else "density"
                    title = f"Γ, the largest {ratio} ratio of {variable} due to unmeasured confounding"
                    return cls(title, "Γ", fields, variable)
                names = " and with ".join(variable if field == "treatment" else outcome for field in fields)
                heading = f"Partial R² with {names}" if len(fields) == 1 else "Partial R²"
                return cls(f"Partial R² of unmeasured confounders with {names}", heading, fields, variable)
        return cls(name, name, SHARES if name == "partial_r2" else (name,))

    def place(self, mark: Any) -> float:
        """Where both shares move together, a covariate is at the larger of its two, which is the cautious side."""
        return max(getattr(mark, field) for field in self.fields)


def _limited(problem: Problem, kind: type[Sensitivity | PartialR2], fields: Sequence[str], value: float) -> set[str]:
    """The variables that have an assumption of this kind, with this value in these fields."""
    limits = (each for each in problem.assumptions if isinstance(each, kind))
    return {each.variable for each in limits if all(getattr(each, field) == value for field in fields)}


def place_marks(marks: Marks, parameters: Sequence[Parameter]) -> dict[str, tuple[float, ...]]:
    """Each mark's value of each parameter."""
    fields = [field for each in parameters for field in each.fields]
    if isinstance(marks, Calibration):
        return _strongest(marks, parameters, fields)

    def place(name: str, mark: Any) -> tuple[float, ...]:
        found = [each.place(mark) for each in parameters] if all(hasattr(mark, at) for at in fields) else mark
        found = [found] if isinstance(found, Real) else found
        if np.shape(found) != (len(parameters),) or not all(isinstance(at, Real) and math.isfinite(at) for at in found):
            wanted = "a pair" if len(parameters) > 1 else "a number"
            raise TypeError(f"marks= holds {mark!r} for {name!r}. Give {wanted}, or an assumption with {fields}.")
        return tuple(map(float, found))

    if not hasattr(marks, "items"):
        raise TypeError(f"marks={marks!r} has no names. Give a dict, or what pyrobound.calibrate returns.")
    return {str(name): place(name, mark) for name, mark in marks.items()}


def _strongest(found: Calibration, parameters: Sequence[Parameter], fields: list[str]) -> dict[str, tuple[float, ...]]:
    if not ({*fields} <= {*SHARES} or fields == ["gamma"]) or {at.variable for at in parameters} - {"", found.variable}:
        raise ValueError(
            f"This calibration gives the gamma or the partial R² of {found.variable!r}, and the figure varies "
            f"{[each.title for each in parameters]}. Give marks= a dict of values to mark."
        )
    if fields == ["gamma"]:
        marks: dict[str, Any] = {name: found.gamma(name) for name in found.groups}
        if any(map(math.isnan, marks.values())):
            raise ValueError(f"{found.variable!r} is continuous, so its covariates have no gamma. Sweep PartialR2.")
        strength = marks
    else:
        marks = {name: found.like(name) for name in found.groups}
        # The bias grows with this product.
        strength = {name: each.treatment * each.outcome for name, each in marks.items()}
    kept = sorted(marks, key=lambda name: -strength[name])[:MOST_MARKED]
    return place_marks({name: marks[name] for name in kept}, parameters)
