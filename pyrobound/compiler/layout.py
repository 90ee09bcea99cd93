"""The architecture of a neural causal model: what each network reads, and what is built into it.

A layout holds no weights and no rows. With the columns and the weights, it is the whole model.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from pyrobound.assumptions import ANY, Ends, Restrictions
from pyrobound.data import Column, Data, Floats, quantiles
from pyrobound.graphs.mixed import Graph, unused_name
from pyrobound.solution import Unused

Family = Literal["free", "additive", "linear", "polynomial"]
Settings = Mapping[str, Sequence[float]]

# Atoms of a hidden cause, and of a variable that has none. Each has noise of its own, so few are needed.
SHARED_ATOMS, OWN_ATOMS = 64, 12
# A column with more levels than this gets knots at quantiles, as a continuous one does.
MOST_LEVELS, QUANTILES = 16, 8
# A table takes further parents while it has no more cells and axes than this. Each axis doubles a look-up's cost.
MOST_CELLS, MOST_AXES = 256, 4
# Parents with a shape must be axes, so they may go this far.
MOST_SHAPED_CELLS = 2**14
# How far either side of a dose the next knots lie, in standard deviations. Hardly any unit falls between them.
BESIDE = 0.002
# A default range is held at doses no further out than this share of the rows, in Mahalanobis distance.
USUAL = 0.99
# A polynomial's coefficients, and the doses at which its range is held.
MOST_TERMS, RANGE_DOSES = 35, 48
# Of a box with more nodes than this, so many are drawn. Leaving some out only widens the bounds.
MOST_NODES = 2**10


@dataclass(frozen=True)
class Axis:
    """A parent on which a response is piecewise linear, with the least and the most step from each knot to the next."""

    parent: str
    knots: tuple[float, ...]
    steps: tuple[Ends, ...] = ()  # empty if there is no shape


@dataclass(frozen=True)
class Cause:
    """A latent site that picks an atom. The atoms' probabilities may depend on parents that all its children have."""

    site: str
    atoms: int
    context: tuple[str, ...]
    tied: tuple[str, ...] = ()  # as in `Equation`


@dataclass(frozen=True)
class Equation:
    variable: str
    family: Family
    causes: tuple[str, ...]
    noise: str  # the variable's own latent site
    axes: tuple[Axis, ...]
    others: tuple[str, ...]  # parents that enter through a network which all atoms share
    tied: tuple[str, ...]  # earlier roots that go with this one. No intervention on them reaches it
    limits: Ends
    levels: tuple[float, ...]  # the only values allowed, if there are finitely many
    whole: bool
    slopes: tuple[Ends, ...] = ()  # of each of `others` under `Linear`, or of `inputs` at degree 1
    inputs: tuple[str, ...] = ()  # of a polynomial
    degree: int = 0
    doses: tuple[tuple[float, ...], ...] = ()  # at which a polynomial keeps within `range`
    range: Ends = ANY


@dataclass(frozen=True)
class Layout:
    causes: tuple[Cause, ...]
    equations: tuple[Equation, ...]  # causes first
    doses: dict[str, tuple[float, ...]]


def least_weights(layout: Layout) -> int:
    """No model of this layout has fewer weights."""
    atoms = {cause.site: cause.atoms for cause in layout.causes}
    return sum(map(abs, atoms.values())) + sum(
        math.prod(len(axis.knots) for axis in each.axes) * (atoms[each.causes[0]] if each.family == "free" else 1)
        for each in layout.equations
    )


def plan_layout(
    graph: Graph, data: Data, restrictions: Restrictions, settings: Settings | None = None, tied: Sequence[str] = ()
) -> Layout:
    """`settings` are a query's doses; with none, any variable may be set. `tied` are roots that are dependent."""
    check_shapes(graph, data, restrictions)
    changed = frozenset(graph.observed) if settings is None else graph.descendants(*settings)
    shared, own = dict(graph.causes), dict[str, str]()
    for name in graph.observed:
        own[name] = unused_name(f"{name}_noise", [*graph.nodes, *shared, *own.values()])
    alone = {own[name]: frozenset([name]) for name in graph.observed if len(graph.component(name)) == 1}
    causes = [
        Cause(site, SHARED_ATOMS if site in shared else OWN_ATOMS, data.ordered(context - changed))
        for site, children in (shared | alone).items()
        for context in [frozenset.intersection(*(_unrestricted(graph, restrictions, name) for name in children))]
    ]
    equations: list[Equation] = []
    for name in sorted(data.ordered(graph.observed), key=lambda name: len(graph.ancestors(name))):
        sites = [cause for cause in causes if name in (shared | alone)[cause.site]]
        context = {parent for cause in sites for parent in cause.context}
        parents = data.ordered(graph.parents(name))
        wanted = [each for each in parents if each in changed]
        wanted += [each for each in parents if data.columns[each].discrete and each not in {*changed, *context}]
        family = _family(name, restrictions)
        inputs, degree = restrictions.polynomials[name] if family == "polynomial" else ((), 0)
        tabled = family in ("free", "additive")
        axes = _axes(graph, data, restrictions, name, wanted, settings or {}) if tabled else ()
        others = tuple(each for each in parents if each not in {*inputs, *(axis.parent for axis in axes)})
        sloped = others if family == "linear" else inputs if degree == 1 else ()
        for parent in set(parents) - {*sloped, *(axis.parent for axis in axes)}:
            if (name, parent) in restrictions.slopes:
                raise Unused(
                    f"The networks cannot build both Polynomial and a limit on the slope in {parent!r} into {name!r}. "
                    "They can for a polynomial of degree 1 in that parent. Drop one."
                )
        column = data.columns[name]
        equations.append(
            Equation(
                name,
                family,
                tuple(cause.site for cause in sites),
                own[name],
                axes,
                others,
                tuple(each.variable for each in equations if {name, each.variable} <= set(tied)),
                *support(column, restrictions),
                tuple(restrictions.slopes.get((name, parent), ANY) for parent in sloped),
                inputs,
                degree,
                tuple(map(tuple, range_doses(data, restrictions, name, settings or {}).tolist())) if inputs else (),
                polynomial_range(column, restrictions) if inputs else ANY,
            )
        )
    ties = {each.noise: each.tied for each in equations}
    causes = [replace(cause, tied=ties.get(cause.site, ())) for cause in causes]
    return Layout(tuple(causes), tuple(equations), {name: tuple(at) for name, at in (settings or {}).items()})


def check_shapes(graph: Graph, data: Data, restrictions: Restrictions) -> None:
    powers = [(name, parent) for name, (inputs, _) in restrictions.polynomials.items() for parent in inputs]
    for name, parent in (*restrictions.slopes, *powers):
        if parent not in graph.parents(name):
            raise ValueError(
                f"An assumption gives {name!r} a shape in {parent!r}, which is not one of its parents "
                f"{sorted(graph.parents(name))}. The variable comes first, as in Polynomial('outcome', 'treatment')."
            )
        for column in (data.columns[each] for each in (name, parent) if not data.columns[each].ordered):
            raise ValueError(
                f"A shape restriction needs ordered values, and {column.name!r} is {column.describe()}. Map it to "
                "numbers."
            )


def _family(name: str, restrictions: Restrictions) -> Family:
    if name in restrictions.linear:
        return "linear"
    if name in restrictions.additive and name in restrictions.polynomials:
        raise Unused(f"The networks cannot build both Additive and Polynomial into {name!r}. Drop one.")
    return "additive" if name in restrictions.additive else "polynomial" if name in restrictions.polynomials else "free"


def _unrestricted(graph: Graph, restrictions: Restrictions, name: str) -> frozenset[str]:
    """The parents that may move the variable in any way at all."""
    if _family(name, restrictions) in ("linear", "additive"):
        return frozenset()
    shaped = {parent for variable, parent in restrictions.slopes if variable == name}
    return graph.parents(name) - shaped - set(restrictions.polynomials.get(name, ((), 0))[0])


def support(column: Column, restrictions: Restrictions) -> tuple[Ends, tuple[float, ...], bool]:
    """The limits of a variable's values, its levels if it has finitely many, and whether they are whole numbers.

    A variable with an equation is not rounded and has no default range, as either would break the equation.
    """
    declared, exact = restrictions.ranges.get(column.name), _family(column.name, restrictions) != "free"
    if (declared or exact) and not column.ordered:
        raise ValueError(
            f"{column.name!r} is {column.describe()}. Unordered labels have no range or slope. Drop that assumption, "
            "or map the labels to numbers."
        )
    low, high = declared or (ANY if exact else (column.low, column.high))
    if exact or column.kind == "continuous":
        return (low, high), (), False
    if column.kind == "count":
        return (float(np.ceil(max(low, 0))), float(np.floor(high))), (), True
    # The ends of a declared range are levels too, though the data may never reach them.
    points = column.points if column.labelled else np.union1d(column.points, [low, high])
    points = points[np.isfinite(points) & (low <= points) & (points <= high)]
    if not len(points):
        raise ValueError(
            f"{column.name!r} is {column.describe()}, and none is in [{low:g}, {high:g}]. Widen its Range."
        )
    return (float(points[0]), float(points[-1])), tuple(points.tolist()), False


def knots(data: Data, name: str, count: int = QUANTILES) -> Floats:
    """A column's levels, or else its ends and some quantiles. Those are rounded, so that none is a row's value."""
    column, seen = data.columns[name], ~np.isnan(data.values[name])
    if column.discrete and (len(column.points) <= MOST_LEVELS or not column.ordered):
        return column.points
    found = quantiles(data.values[name][seen], data.weight[seen], np.arange(1, count) / count)
    step = 2.0 ** np.floor(np.log2(column.spread / 32))
    return np.unique([column.low, *np.clip(np.round(found / step) * step, column.low, column.high), column.high])


def confounded_with(graph: Graph, name: str) -> frozenset[str]:
    """The variables that this one's hidden causes reach through others."""
    return graph.descendants(*{other for each in graph.causes.values() if name in each for other in each - {name}})


def _axes(
    graph: Graph, data: Data, restrictions: Restrictions, name: str, wanted: Iterable[str], settings: Settings
) -> tuple[Axis, ...]:
    shaped = [parent for parent in data.ordered(graph.parents(name)) if (name, parent) in restrictions.slopes]
    confounded = confounded_with(graph, name)
    axes, cells = list[Axis](), 1
    for parent in dict.fromkeys([*shaped, *wanted]):
        column, doses = data.columns[parent], np.array(settings.get(parent, ()))
        places = np.union1d(knots(data, parent), doses)
        if parent in confounded and not column.discrete and name not in restrictions.additive:
            # No row has exactly such a dose, so a response may do there what it does nowhere near.
            gap = 1.0 if column.kind == "count" else BESIDE * column.spread
            places = np.union1d(places, [doses - gap, doses + gap])
        if len(places) > 1 and (parent in shaped or (cells * len(places) <= MOST_CELLS and len(axes) < MOST_AXES)):
            steps = _steps(data, restrictions, name, parent, places) if parent in shaped else ()
            axes, cells = [*axes, Axis(parent, tuple(places.tolist()), steps)], cells * len(places)
    if cells > MOST_SHAPED_CELLS:
        raise ValueError(
            f"The shapes of {name!r} in {shaped} need a table of {cells:,} knots, and the limit is "
            f"{MOST_SHAPED_CELLS:,}. Drop the shape in a parent that the query does not change."
        )
    return tuple(axes)


def _steps(data: Data, restrictions: Restrictions, name: str, parent: str, places: Floats) -> tuple[Ends, ...]:
    steps = np.outer(np.diff(places), restrictions.slopes[name, parent])
    _, levels, whole = support(data.columns[name], restrictions)
    if whole or len(levels) > 1:
        # Rounding can lengthen a step to the next whole number of levels, and turns a gentle slope into jumps.
        gaps = np.ones(1) if whole else np.diff(levels)
        jumps = np.trunc(steps / gaps.max() * (1 + 1e-9)) * gaps.min()
        adjacent = data.columns[parent].discrete and np.array_equal(places, data.columns[parent].points)
        steps = np.where(np.isinf(steps) | adjacent, jumps, 0.0)
    return tuple(map(tuple, steps.tolist()))


def exponents(inputs: int, degree: int) -> Floats:
    """Each term's power of each input, with the constant first.

    >>> exponents(2, 2).tolist()
    [[0, 0], [1, 0], [0, 1], [2, 0], [1, 1], [0, 2]]
    """
    if (count := math.comb(inputs + degree, degree)) > MOST_TERMS:
        raise ValueError(
            f"A polynomial of degree {degree} in {inputs} parents has {count} terms, and the limit is {MOST_TERMS}. "
            "Lower the degree, or name fewer parents."
        )
    terms = itertools.combinations_with_replacement(range(inputs + 1), degree)
    return np.array([np.bincount(term, minlength=inputs + 1)[1:] for term in terms])


def polynomial_range(column: Column, restrictions: Restrictions) -> Ends:
    """The declared range; or by default, as far from the mean on either side as any row is.

    The observed range would be too tight. Confounding can hide one tail, as when the units whose response is steepest
    all take a dose of the same sign.
    """
    reach = max(column.high - column.centre, column.centre - column.low)
    return restrictions.ranges.get(column.name, (column.centre - reach, column.centre + reach))


def range_doses(data: Data, restrictions: Restrictions, name: str, settings: Settings) -> Floats:
    """Doses, one to a row, at which each unit's polynomial keeps within the variable's range.

    A declared range holds on the whole box of the inputs' ranges. A sample's least and greatest value say nothing of
    that box's corners, so the default range is held only at usual doses, and at the query's.
    """
    inputs, degree = restrictions.polynomials[name]
    columns, rows = [data.columns[each] for each in inputs], data.filled
    box = np.array([restrictions.ranges.get(each.name, (each.low, each.high)) for each in columns])
    low, high = np.where(np.isfinite(box), box, [(each.low, each.high) for each in columns]).T
    count = max(RANGE_DOSES, 4 * len(exponents(len(inputs), degree)))
    if name in restrictions.ranges:
        # Chebyshev's nodes, between which a polynomial strays least.
        side = 2 if degree == 1 else max(int(count ** (1 / len(inputs))), degree + 1)
        places = np.random.default_rng(0).choice(side ** len(inputs), min(side ** len(inputs), MOST_NODES), False)
        nodes = np.transpose(np.unravel_index(np.sort(places), [side] * len(inputs)))
        found = low + (high - low) * (1 - np.cos(np.pi * nodes / (side - 1))) / 2
    else:
        centre, spread = np.array([(each.centre, each.spread) for each in columns]).T
        scores = (np.column_stack([rows.values[each] for each in inputs]) - centre) / spread
        root = np.linalg.cholesky(scores.T * rows.weight @ scores + 1e-6 * np.eye(len(inputs)))
        radius = quantiles(np.linalg.norm(np.linalg.solve(root, scores.T), axis=0), rows.weight, np.array([USUAL]))
        rays = np.random.default_rng(0).normal(size=(count // 2, len(inputs)))
        # Most lie on the surface. Past degree 1, a polynomial can also peak inside.
        depth = np.where(np.arange(len(rays)) % 3 < 2, 1.0, np.linspace(0, 0.8, len(rays)))[:, None]
        rays *= radius * depth / np.linalg.norm(rays, axis=1, keepdims=True)
        found = np.clip(centre + spread * (np.vstack([rays, -rays]) @ root.T), low, high)
    for place, column in enumerate(columns):
        if column.discrete and column.name not in restrictions.ranges:
            found[:, place] = column.points[column.index(found[:, place])]
    asked = list(itertools.product(*(dict.fromkeys(settings.get(each, ())) for each in inputs)))
    return np.unique(np.vstack([found, *asked]), axis=0)
