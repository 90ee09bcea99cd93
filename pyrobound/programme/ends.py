"""From the solutions for both ends to an answer: replay the witnesses, and say what it rests on."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from pyrobound.assumptions import Restrictions
from pyrobound.compiler.fitted import fit_bystanders, kernel_mechanism
from pyrobound.compiler.model import CausalModel, measure
from pyrobound.data import Floats, Ints
from pyrobound.fitting.kernels import Kernel, smoothness
from pyrobound.inference.errors import InfluenceFunction
from pyrobound.inference.noise import OUTWARD, Around
from pyrobound.manski.outer import conclude
from pyrobound.problem import Problem
from pyrobound.programme.building import Programme
from pyrobound.programme.constraints import chain_order
from pyrobound.programme.payoffs import Payoff
from pyrobound.programme.reduction import further_outcomes, saturated
from pyrobound.programme.scores import Maximum
from pyrobound.programme.witness import head
from pyrobound.relaxations import kinds
from pyrobound.solution import (
    ENDS,
    SIGNS,
    ConditionalScores,
    End,
    Interval,
    Mixtures,
    Solution,
    missing_note,
    projection_note,
)

# In spreads of the payoff, a gap or a share of the mass below this is the solver's rounding.
ROUNDED = 1e-6
# Noise can take a fitted table's solution this many rough standard errors past the held-out bound.
TABLE_NOISE = 2.0
UNLISTED = (
    "a shape in a parent that the query does not change is used only for the confounded treatment's instruments, or "
    "for a confounded outcome and a parent that nothing confounds, with at most three levels"
)
UNLIMITED = (
    "it must name the one confounded treatment, whose parents no intervention changes, or else one confounded "
    "instrument that acts on the outcome only through the treatment"
)
RELAXED = (
    "The linear programme lets one unmeasured confounder affect all the variables whose equations are not identified, "
    "and lets the treatment act on each of its effects directly. The witnesses do the same. The graph assumes more, "
    "so its sharp bounds may be narrower."
)
CURVED = (
    "Where a unit's rows at different levels of the instruments lie on no one concave or convex curve, its witness "
    "follows the row at its own level. The sharp bounds may be narrower."
)


@dataclass(frozen=True, eq=False)
class Ends:
    """Each maximum is of the payoff over `scale`, with the sign that makes its end the greatest."""

    problem: Problem
    programme: Programme
    payoff: Payoff
    maxima: Mapping[End, Maximum]
    scale: float

    @property
    def broken(self) -> float:
        """The mass that must break the constraints, since no distribution of types fits the data exactly."""
        most = max(each.broken for each in self.maxima.values())
        return most * (most > ROUNDED)

    def _interval(self, values: list[float]) -> Interval:
        """In the query's units. Rounding clears the solver's dust, and adding zero clears a negative zero."""
        return Interval(*(SIGNS[end] * self.scale * round(at, 13) + 0.0 for end, at in zip(ENDS, values, strict=True)))

    def _unbounded(self, found: Interval) -> Interval:
        """An end is infinite if its solution gives any mass to the stand-in for an infinite payoff."""
        ends = list(found)
        for side, (end, maximum) in enumerate(self.maxima.items()):
            for master, optimum in ((each.master, each.optimum) for each in maximum.primal):
                paid = self.payoff(master.rows_of(optimum.unit), optimum.type, finite=False)[side]
                if not (SIGNS[end] * paid < math.inf).all():
                    ends[side] = SIGNS[end] * math.inf
        return Interval(*ends)

    def recheck(self) -> Interval:
        return self._unbounded(self._interval([each.rechecked() for each in self.maxima.values()]))

    def bare_witness(self, end: End) -> CausalModel:
        """Without the variables that the query cannot see."""
        return self._model(end, 0.0, [])

    def _witness(self, end: End, mixed: float) -> CausalModel:
        return self._model(end, mixed, self._bystanders)

    def _model(self, end: End, mixed: float, bystanders: Sequence[Kernel]) -> CausalModel:
        problem, other = self.problem, ENDS[end == "lower"]
        solved = [*self.maxima[end].primal, *self.maxima[other].primal]
        network, latents, mechanisms = head(problem, self.programme, solved, mixed)
        later = [*self.payoff.mechanisms(network, end), *(kernel_mechanism(problem, each) for each in bystanders)]
        latents += [latent for latent, _ in later if latent]
        return CausalModel(problem.data.columns, latents, [*mechanisms, *(each for _, each in later)], problem.settings)

    @functools.cached_property
    def _bystanders(self) -> list[Kernel]:
        return fit_bystanders(self.problem, [*self.problem.outcomes, *self.programme.reduction.graph.observed])

    @property
    def _exact(self) -> bool:
        """Whether nothing was merged, left out or rounded in a way that could move an end."""
        programme, types = self.programme, self.programme.types
        whole = all(not at.merged and (at.fold.comparable & at.fold.limited).all() for at in programme.primal)
        # A comparison can hold a unit on a shape's edge, where its place inside a bin matters.
        edged = self.problem.restrictions.slopes and self.problem.restrictions.excesses
        means_only = self.payoff.linear and not programme.reduction.constrained and not edged
        listed = replace(programme.reduction, outcomes=types.outcomes)
        if self.problem.restrictions.curvatures:
            return False  # a type's values are each within a row's reach, but may not lie on one curve
        if listed.constrained and (
            further_outcomes(self.problem, listed) or not programme.data.discrete(listed.treatments)
        ):
            return False
        return whole and not programme.strata.merged and (types.exact or means_only)

    def _bounds(self) -> Interval:
        """The duals' bounds, kept from falling far inside what their own tables attain.

        A held-out dual's noise grows with the payoff's range and the largest weights, and a table's hardly does.
        """
        problem = self.problem
        noise = TABLE_NOISE * problem.spread / math.sqrt(problem.data.size) / self.scale
        bounds = self._interval([each.bound for each in self.maxima.values()])
        if not self.programme.strata.whole:
            guarded = self._interval([max(each.bound, each.attained - noise) for each in self.maxima.values()])
            bounds = bounds.hull(guarded)
        return Interval(*np.clip(bounds, *problem.span(problem.expression)))

    def _inner(self, faithful: bool) -> Interval:
        """The value in each witness, through `poutine.do`, unless it is the programme's by construction."""
        problem, values = self.problem, list(self._interval([each.attained for each in self.maxima.values()]))
        for side, end in enumerate(() if faithful else ENDS):
            found, error = measure(self.bare_witness(end), problem.encoded, problem.seed, self.payoff.replayed_units)
            if not abs(found - values[side]) <= error + 1e-9 * self.scale:
                values[side] = found
        return Interval(*values).hull()

    def _errors(self) -> list[InfluenceFunction]:
        reduction = self.programme.reduction
        randomised = self.problem.graph.separated(reduction.assigned, reduction.instruments.controls)
        found = [each.error(randomised) * (SIGNS[end] * self.scale) for end, each in self.maxima.items()]
        return [
            first + second for first, second in zip(found, self.payoff.errors(self.maxima, self.scale), strict=True)
        ]

    def _scores(self, value: float | None) -> Floats:
        """A row with a given outcome has the observed cell of a row with its treatment and an outcome either side."""
        data, reduction = self.programme.data, self.programme.reduction

        def found(like: Ints | None) -> Floats:
            return OUTWARD * self.scale * [each.by_row(value is not None, like) for each in self.maxima.values()]

        names, scores = data.ordered(reduction.treatments), found(None)
        if value is None or math.isnan(value) or len(reduction.responses) != 1 or not data.discrete(names):
            return scores
        gaps, arm = data.values[reduction.responses[0]] - value, data.cells(names)[1]
        for inside in (arm == each for each in np.unique(arm)):
            sides = [np.flatnonzero(inside & side) for side in (gaps <= 0, gaps >= 0)]
            if all(map(len, sides)):
                scores = np.where(inside, found(np.array([at[np.abs(gaps[at]).argmin()] for at in sides])), scores)
        return scores

    def _conditional(self) -> ConditionalScores:
        programme = self.programme
        values = OUTWARD * self.scale * [each.held_out_rows() for each in self.maxima.values()]
        # The duals know only the stand-in for an infinite payoff.
        values += np.array(self._unbounded(Interval(0, 0)))[:, None]
        compared = [each.comparable & each.limited for each in programme.strata.folds]
        given = frozenset(programme.reduction.instruments.controls)
        return ConditionalScores(programme.data, given, values, ~np.all(compared, axis=0))

    def _why_unused(self, added: Restrictions) -> Iterator[str]:
        """For each of an assumption's restrictions that the programme does without."""
        programme, reduction = self.programme, self.programme.reduction
        if added.gammas and {*added.gammas} != {reduction.limited}:
            yield UNLIMITED
        yield from self.payoff.why_unused(added)
        for (variable, parent), slopes in added.slopes.items():
            used = variable in reduction.graph.observed
            if variable != reduction.treatment and parent not in self.problem.changed:
                yield from [UNLISTED] * (not used or parent not in reduction.treatments)
                continue
            if variable == reduction.treatment and parent in reduction.instruments.moving:
                order = chain_order(programme.data, reduction, programme.strata.folds[0].level, parent)
                one_way = parent in dict(reduction.no_defiers) and 0 in slopes
                used = (one_way and order is not None) or parent in reduction.treatments
            yield from [""] * (not used)

    def solution(self, refuted: bool) -> Solution:
        problem, programme, payoff = self.problem, self.programme, self.payoff
        reduction, strata = programme.reduction, programme.strata
        fitted, point = strata.fitted or payoff.fitted, payoff.identified and not payoff.gaps
        allowed = reduction.complete and saturated(problem, reduction, payoff.context_names)
        provable = allowed and self._exact and not fitted
        faithful = not reduction.outcomes or (provable and not self.broken)
        if problem.trials and not (faithful or provable or payoff.fitted or payoff.identified):
            # The duals give the bounds whatever a replay shows, and a root search keeps few of its trials' witnesses.
            faithful = problem.trials.unreplayed = True
        inner = self._inner(faithful and payoff.faithful)
        bounds, reaching = self._bounds(), Mixtures(self._witness, inner)
        mixable = not payoff.gaps and inner.lower < inner.upper
        if mixable and not strata.whole:
            # A witness that noise has taken past a bound is mixed with the other.
            inner = Interval(*np.clip(bounds.hull(), *inner).tolist())
        answer = self._unbounded(bounds.hull(inner))
        attained = inner.holds(answer, ROUNDED * self.scale) and (point or (self._exact and allowed))
        smooth = [smoothness(problem.data, name, reduction.instruments.controls) for name in reduction.assigned]
        return conclude(
            problem,
            answer,
            answer if attained and not fitted else inner,
            fitted=fitted,
            point=point,
            attained=attained,
            witness=functools.partial(reaching, inner),
            mixtures=reaching if mixable else None,
            identified=payoff.identified,
            sampling=Around(answer, self._errors),
            recheck=self.recheck,
            relied_on=[*smooth * strata.fitted, *payoff.relied_on],
            ranges_used=self._ranges_used(),
            notes=(*payoff.notes, *self._notes(refuted), *[RELAXED] * (not allowed and not payoff.identified)),
            refuted=self._refutation() if refuted else payoff.contradiction,
            why_unused=self._why_unused,
            scores=self._scores,
            conditional=None if payoff.fitted or payoff.context_names else self._conditional,
            fits=strata.fits,
            # Some assumptions can lead the duals astray, or coarsen the types, and are then worth doing without too.
            exhaustive=allowed
            and not problem.restrictions.curvatures
            and not (reduction.instruments.moving and (reduction.gamma or (problem.limits and not payoff.linear))),
        )

    def _ranges_used(self) -> tuple[str, ...]:
        """A limit on hidden confounding keeps unseen outcomes among the seen ones."""
        problem, programme = self.problem, self.programme
        limited = programme.reduction.treatments - {*programme.reduction.instruments.moving} == {
            programme.reduction.limited
        }
        limited &= all(each.limited.all() for each in programme.strata.folds)
        free = not (self.payoff.identified or (limited and not problem.data.incomplete))
        return tuple(dict.fromkeys([*programme.reduction.responses * free, *problem.outcomes * self.payoff.gaps]))

    def _notes(self, refuted: bool) -> list[str]:
        data = self.problem.data
        notes = [missing_note(data, name) for name in self.problem.outcomes if name in data.incomplete]
        moved = refuted or (self.broken and not self.programme.cross_fitted)
        notes += [CURVED] * bool(self.problem.restrictions.curvatures and self.programme.reduction.instruments.moving)
        return notes + [projection_note(self.broken / 2, refuted)] * bool(moved)

    def _refutation(self) -> str:
        reduction = self.programme.reduction
        moving, controls = reduction.instruments.moving, reduction.instruments.controls
        claims = [repr(each) for each in self.problem.assumptions if kinds(each) != {"ranges"}]
        given, responses = f", given {', '.join(controls)}" * bool(controls), ", ".join(reduction.responses)
        if claims:
            unconfounded = f", with {', '.join(moving)} unconfounded{given}" * bool(moving)
            return f"{' and '.join(claims)}{unconfounded}. Relax one of these"
        return (
            f"the instrument {', '.join(moving)}: it cannot both be unconfounded with {responses} and act only through "
            f"{reduction.treatment}{given}. Add the missing edge"
        )
