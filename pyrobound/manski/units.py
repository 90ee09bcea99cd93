"""What one row tells of its own unit's potential outcomes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from pyrobound.data import Data, Floats
from pyrobound.manski.curvature import Point
from pyrobound.manski.equations import Shared
from pyrobound.manski.rules import Rule
from pyrobound.query import Expression, Var
from pyrobound.query.spans import EVERYTHING, Span, meet, minus, plus, span
from pyrobound.query.worlds import Copy, Worlds

# A variable with no more levels than this is tried at each of them, and any other at the ends of its span.
MOST_TRIED = 8

Pins = Mapping[Copy, Floats]


class RowBounds:
    """A span of values for each copy and row. `pins` holds the copies whose values have been chosen."""

    def __init__(self, worlds: Worlds, data: Data, rules: Mapping[str, Rule], pins: Pins) -> None:
        self.worlds, self.data, self.rules, self.pins = worlds, data, rules, pins
        self._values: dict[Copy, Span] = {copy: (values, values) for copy, values in pins.items()}
        self._steps: dict[tuple[Copy, Copy], Span] = {}

    def span(self, expression: Expression) -> Span:
        of = self.worlds.of
        return span(expression, lambda each: self.value(of(each)), lambda one, other: self._gap(of(one), of(other)))

    def value(self, copy: Copy) -> Span:
        if copy not in self._values:
            self._values[copy] = self._value(copy)
        return self._values[copy]

    def change(self, end: Var, start: Var) -> Span:
        """One potential outcome less another of the same variable, by the shapes alone."""
        first, second = self.worlds.of(end), self.worlds.of(start)
        return (0.0, 0.0) if first is second else self._change(first, second)

    def anchors(self, name: str) -> list[Copy]:
        """The copies that limit a variable's others: its natural one, and then those that are pinned."""
        return list(dict.fromkeys([self.worlds.of(Var(name)), *(pin for pin in self.pins if pin.variable == name)]))

    def with_equation(self, name: str, equation: Shared) -> RowBounds:
        return RowBounds(
            self.worlds, self.data, {**self.rules, name: replace(self.rules[name], equation=equation)}, self.pins
        )

    def _value(self, copy: Copy) -> Span:
        name, rule = copy.variable, self.rules[copy.variable]
        if copy.level is not None:
            return self.span(copy.level)
        if copy.natural:
            values = self.data.values[name]
            if name not in self.data.incomplete:
                return values, values
            least = self.data.least(name, *rule.limits)
            return np.where(np.isnan(values), least, values), np.where(np.isnan(values), rule.limits[1], values)
        found = EVERYTHING
        for anchor in self.anchors(name):
            found = meet(found, plus(self.value(anchor), self._step(copy, anchor)))
        if rule.curvature and (points := self._points(copy)):
            found = meet(found, rule.curvature.allowed(points, self._dose(copy)))
        return rule.within(found)

    def _dose(self, copy: Copy) -> Floats:
        """The value of the parent that the copy's variable is curved in."""
        curvature = self.rules[copy.variable].curvature
        assert curvature
        return _known(self.value(copy.inputs[curvature.parent]))

    def _on_one_curve(self, first: Copy, second: Copy) -> bool:
        curvature = self.rules[first.variable].curvature
        differing = {name for name, copy in first.inputs.items() if copy is not second.inputs[name]}
        return curvature is not None and differing <= {curvature.parent}

    def _points(self, copy: Copy) -> list[Point]:
        anchors = (each for each in self.anchors(copy.variable) if self._on_one_curve(copy, each))
        return [(self._dose(each), _known(self.value(each))) for each in anchors]

    def _change(self, end: Copy, start: Copy) -> Span:
        if not (end.inputs and start.inputs):
            return EVERYTHING
        found, curvature = self._step(end, start), self.rules[end.variable].curvature
        if not (curvature and self._on_one_curve(end, start) and (points := self._points(end))):
            return found
        doses = self._dose(end), self._dose(start)
        return meet(found, (-curvature.greatest_rise(points, *doses[::-1]), curvature.greatest_rise(points, *doses)))

    def _step(self, end: Copy, start: Copy) -> Span:
        if (end, start) not in self._steps:
            gaps = {name: self._gap(copy, start.inputs[name]) for name, copy in end.inputs.items()}
            before, after = ({name: self.value(copy) for name, copy in at.inputs.items()} for at in (start, end))
            self._steps[end, start] = self.rules[end.variable].step(before, after, gaps)
        return self._steps[end, start]

    def _gap(self, end: Copy, start: Copy) -> Span:
        if end is start:
            return 0.0, 0.0
        apart = minus(self.value(end), self.value(start))
        return meet(apart, self._change(end, start)) if end.inputs and start.inputs else apart

    def pushed(self, expression: Expression) -> RowBounds:
        """Units with a value for every copy. Each in turn takes that which lets the expression rise most."""
        units = self
        for copy in sorted(self.worlds.copies, key=lambda copy: not copy.natural):
            low, high = units.value(copy)
            if copy.level is not None or low is high or np.array_equal(low, high):
                continue
            low, high, _ = np.broadcast_arrays(low, high, self.data.weight)
            levels = self.rules[copy.variable].levels[1:-1]
            tried = [high, low, *(np.clip(level, low, high) for level in levels if len(levels) < MOST_TRIED)]
            tried += [np.clip(each, low, high) for each in units._on_chords(copy)]
            best, most = high, np.full(len(high), -np.inf)
            for values in tried:
                room = units._pinned(copy, values).span(expression)[1]
                best, most = np.where(room > most, values, best), np.maximum(room, most)
            units = units._pinned(copy, best)
        return units

    def _on_chords(self, copy: Copy) -> Iterator[Floats]:
        """On a curve, a value can be best between its own ends, where it lets another go furthest."""
        for other in self.worlds.copies if self.rules[copy.variable].curvature else ():
            if other.variable == copy.variable and other.inputs and other not in (copy, *self.anchors(copy.variable)):
                for end in self.value(other):
                    yield from self._pinned(other, end).value(copy)

    def _pinned(self, copy: Copy, values: Floats) -> RowBounds:
        return RowBounds(self.worlds, self.data, self.rules, {**self.pins, copy: values})


def _known(found: Span) -> Floats:
    """The value where a span holds just one, and else NaN."""
    return np.where(found[0] == found[1], found[0], np.nan)
