"""`Linear`: an equation fitted by two-stage least squares, and tested by Hansen's (1982) J.

    y = b'x + g(w) + e,    E[z e] = 0

The graph gives the instruments z and the controls w. An unconfounded parent in x is its own instrument.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass, replace

import numpy as np
from scipy import linalg, special

from pyrobound.data import Column, Data, Floats, Values
from pyrobound.equations.anderson_rubin import least_statistic
from pyrobound.equations.reduced_form import ReducedForm
from pyrobound.equations.slope_errors import SlopeErrors
from pyrobound.fitting.bases import COLLINEAR, added_basis, basis, smooth_terms, span
from pyrobound.fitting.critic import FALSE_ALARMS
from pyrobound.fitting.distributions import Distribution
from pyrobound.graphs.mixed import Graph
from pyrobound.inference.errors import InfluenceFunction
from pyrobound.inference.leverage import Membership

# Staiger and Stock's rule of thumb for the first stage's F statistic, here in its weakest direction.
WEAK_INSTRUMENT = 10


@dataclass(frozen=True, eq=False)
class LinearEquation(Distribution):
    """A sum of slopes times the parents that an intervention moves, plus a remainder that it does not."""

    slopes: Sequence[tuple[Column, Floats]]
    remainder: str  # the input that holds the other parents' terms and the residual
    weakness: str  # what to say if the instruments are weak
    contradiction: str  # what the spare instruments reject, if anything
    sampling: SlopeErrors

    @property
    def residuals(self) -> Floats:
        form = self.sampling.form
        return self.sampling.outcome.spread * form.variables[:, 0] / np.sqrt(form.weight)

    @property
    def leverage(self) -> float:
        """The most that a row within the observed ranges adds to the first stage, over its share of the rows."""
        form, count = self.sampling.form, self.sampling.count
        pulls = np.abs(form.instruments @ form.probes[:, :count]).T / np.sqrt(form.weight)
        return float(pulls.max(1) @ (np.abs(form.variables[:, 1 : 1 + count]).T / np.sqrt(form.weight)).max(1))

    def errors(self, values: Callable[[LinearEquation], Floats]) -> list[InfluenceFunction]:
        """The errors that the slopes bring to some values, which are given for any slopes."""
        cuts = np.cumsum([len(slope) for _, slope in self.slopes])[:-1]

        def nudged(step: Floats) -> Floats:
            parts = zip(self.slopes, np.split(step, cuts), strict=True)
            return values(replace(self, slopes=[(column, slope + part) for (column, slope), part in parts]))

        return self.sampling.errors(nudged)

    def moved_part(self, given: Values) -> Floats:
        return np.sum([column.terms(given[column.name]) @ slope for column, slope in self.slopes], axis=0)

    def mean(self, given: Values, n: int) -> Floats:
        return self.moved_part(given) + given[self.remainder]

    def draw(self, given: Values, probability: Floats) -> Floats:
        return self.mean(given, len(probability))


class NotIdentified(Exception):
    """The graph, or the data, leave the slopes open."""


@dataclass(frozen=True)
class Roles:
    """Given `controls`, the residual is independent of `valid`. The other two split the remaining parents."""

    slopes: tuple[str, ...]  # those that an intervention moves
    others: tuple[str, ...]
    valid: tuple[str, ...]
    controls: tuple[str, ...]


def fit_equation(graph: Graph, data: Data, variable: str, moved: frozenset[str], remainder: str = "") -> LinearEquation:
    """The slopes of `variable` on its parents in `moved`."""
    roles = find_roles(graph, data, variable, moved)
    # A confounded parent that the instruments cannot move would use one of them up on noise, so it is taken as its own.
    moving, exogenous = set(roles.valid) - set(roles.others), set(roles.valid) & set(roles.others)
    givens = (roles.controls, {*roles.controls, *exogenous})
    apart = [k for k in set(roles.others) - exogenous if all(graph.separated([k], moving, each) for each in givens)]
    return two_stage(data, variable, replace(roles, valid=data.ordered([*roles.valid, *apart])), remainder)


def hansen(tested: Floats, residual: Floats, data: Data) -> float:
    """Hansen's J for these moments. Both arguments are scaled by the root of each row's weight."""
    scores, gap = tested * (residual / np.sqrt(data.weight))[:, None], tested.T @ residual
    return float(data.size * gap @ linalg.pinvh(scores.T @ scores) @ gap)


def find_roles(graph: Graph, data: Data, variable: str, moved: frozenset[str]) -> Roles:
    if np.isnan(data.values[variable]).any():
        raise NotIdentified("some of its values are missing")
    parents, earlier = graph.parents(variable), frozenset(graph.observed) - graph.descendants(variable)
    # With the arrows from its parents cut, the variable stands for its residual.
    cut = graph.subgraph(graph.observed, without=[(parent, variable) for parent in parents])
    tainted = frozenset(node for node in earlier if not cut.separated([node], [variable])) - moved
    for controls in (frozenset[str](), tainted & parents, tainted & graph.component(variable), tainted):
        valid = frozenset(node for node in earlier - controls if cut.separated([node], [variable], controls))
        slopes, others = data.ordered(parents & moved), data.ordered(parents - moved - controls)
        if _identified_in_general(graph, valid, slopes, others, controls):
            return Roles(slopes, others, data.ordered(valid), data.ordered(controls))
    raise NotIdentified("the graph has too few instruments for its slopes")


def _identified_in_general(
    graph: Graph, valid: frozenset[str], slopes: Sequence[str], others: Sequence[str], controls: frozenset[str]
) -> bool:
    """The rank condition in a linear model with random coefficients. In a sample, noise would always meet it."""
    rng, place = np.random.default_rng(0), {node: index for index, node in enumerate(graph.nodes)}
    direct = np.zeros((len(place), len(place)))
    for tail, head in graph.edges:
        direct[place[tail], place[head]] = rng.uniform(0.5, 1)
    loadings = np.linalg.inv(np.eye(len(place)) - direct)
    loadings /= np.linalg.norm(loadings, axis=0)
    given = linalg.orth(loadings[:, [place[node] for node in controls]])
    free = loadings - given @ (given.T @ loadings)
    moments = free[:, [place[node] for node in valid]].T @ free[:, [place[node] for node in (*slopes, *others)]]
    ranks = [(linalg.svdvals(part) > 1e-11).sum() for part in (moments, moments[:, len(slopes) :])]
    return bool(ranks[0] - ranks[1] == len(slopes))


def two_stage(data: Data, variable: str, roles: Roles, remainder: str) -> LinearEquation:
    slopes, others, valid, controls = astuple(roles)

    def terms(names: Sequence[str]) -> list[Floats]:
        return [data.columns[name].terms(data.values[name]) for name in names]

    root, smooth = np.sqrt(data.weight)[:, None], [smooth_terms(data, name) for name in controls]
    given = span([*terms([name for name in others if name in valid]), *smooth], data.weight)
    instruments = added_basis(span(terms([name for name in valid if name not in others]), data.weight), given)
    # The slopes of confounded parents are fitted too, in each direction that the instruments move.
    confounded = added_basis(span(terms([name for name in others if name not in valid]), data.weight), given)
    confounded = confounded @ basis(confounded.T @ instruments)
    wanted, column = root * np.hstack(terms(slopes)), data.columns[variable]
    explained, nuisance = instruments.T @ wanted, basis(instruments.T @ confounded)
    own = explained - nuisance @ (nuisance.T @ explained)
    if len(own) < nuisance.shape[1] + wanted.shape[1] or (least := linalg.svdvals(own).min()) < COLLINEAR:
        raise NotIdentified("in these data its instruments do not predict its parents")
    outcome = root * (data.values[variable][:, None] - column.centre) / column.spread
    form = ReducedForm.fit(
        np.hstack([outcome, wanted, confounded]),
        instruments,
        given,
        data.weight,
        Membership.of(data),
    )

    noise = float(np.square(form.residuals[:, 1 : 1 + wanted.shape[1]]).sum(0).max())
    strength = data.size * least**2 / (form.spare + wanted.shape[1]) / max(noise, 1e-300)
    weakness = (
        f"The instruments for the equation of {variable} are weak (F = {strength:.1f}), so its slopes have a large "
        "sampling error, which the bounds leave out."
    )
    parts = np.split(form.slopes * column.spread, np.cumsum([block.shape[1] for block in terms(slopes)]))
    return LinearEquation(
        slopes=[(data.columns[name], part) for name, part in zip(slopes, parts[:-1], strict=True)],
        remainder=remainder,
        weakness=weakness if strength < WEAK_INSTRUMENT else "",
        contradiction=_contradiction(form, variable, valid),
        sampling=SlopeErrors(data, column, form.for_outcome(column), wanted.shape[1]),
    )


def _contradiction(form: ReducedForm, variable: str, valid: Sequence[str]) -> str:
    if not form.spare or np.linalg.norm(form.variables[:, 0]) < COLLINEAR:
        return ""
    critical = special.chdtri(form.spare, FALSE_ALARMS)
    if (statistic := least_statistic(form, critical)) <= critical:
        return ""
    return (
        f"Linear({variable!r}): no slopes leave a residual that is uncorrelated with all of {list(valid)} "
        f"(Hansen's J is {statistic:.1f} on {form.spare} degrees of freedom). Drop it, or add the missing edges"
    )
