"""Both ends of one programme: distributions that attain values, and bounds that no distribution passes."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Generator, Iterator, Mapping

import numpy as np

from pyrobound.data import Floats
from pyrobound.exact.branching import GAP, Branching, Effort
from pyrobound.exact.linear import LinearProgramme, Point, point_of
from pyrobound.exact.polynomial import Fit, Points, System
from pyrobound.exact.refining import refined
from pyrobound.exact.samples import District
from pyrobound.solution import ENDS, SIGNS, End, Interval, finish

# A misfit below this is the solvers' rounding.
ROUNDED = 1e-7
# A gap is closed only if it is also this share of the larger end, so that a rare outcome's bounds keep three digits.
RELATIVE_GAP = 1e-3
# Ends that are both zero close to this, which is the rounding in a certificate's sums.
LEAST_GAP = 1e-12
# A misfit is the least if the doubt in it could move only this share of the smallest cell.
UNSEEN_SHARE = 1e-2
# Passes over the blocks, each improving one at a time. They stall after a few.
MOST_PASSES = 8
# The nodes that SCIP searches in one step, between which it can be stopped.
NODES_PER_STEP = 20


class Solver:
    """`outer` is valid from the start, and `points` are there once `fit` has run.

    The query that is reported is this one plus `origin`.
    """

    def __init__(self, system: System, outer: Interval, scale: float, effort: Effort, origin: float = 0.0) -> None:
        self.system, self.scale, self._effort, self._origin = system, scale, effort, origin
        self._ceilings = {end: SIGNS[end] * value / scale for end, value in zip(ENDS, outer, strict=True)}
        self.points: dict[End, Points] = {}
        self.allowances: dict[District, float] = {}  # the misfit of some distribution, and so at least the least
        self.least_misfits: dict[District, float] = {}  # no distribution has less
        self.fit_duals: dict[District, Floats] = {}
        self.duals: dict[End, Floats] = {}  # the certificate of a linear programme
        self._unmet: set[District] = set()  # where no distribution was found that meets every row
        self._linear = len(system.blocks) == 1
        self._programme: LinearProgramme | None = None

    @property
    def inner(self) -> Interval:
        return Interval(*(float(self.system.query.at(self.points[end])[0]) for end in ENDS))

    @property
    def outer(self) -> Interval:
        return Interval(*(SIGNS[end] * self.scale * self._ceilings[end] for end in ENDS))

    @property
    def tolerance(self) -> float:
        """The gap that counts as closed, in spreads of the query. It is finer where the ends themselves are small."""
        size = max(abs(end + self._origin) for end in self.outer) / self.scale
        return min(GAP, RELATIVE_GAP * size + LEAST_GAP)

    @property
    def nearest(self) -> bool:
        """Whether no distribution has less misfit than the allowances."""
        return all(map(self._is_nearest, self._unmet))

    @property
    def witnessed(self) -> bool:
        """Whether both ends' distributions are as near to the data as any."""
        fits = itertools.product(self.system.fits, ENDS)
        return self.nearest and all(self._allows(district, self.points[end]) for district, end in fits)

    def fit(self) -> Generator[str]:
        """Find distributions as near to the data as can be. Their misfit is what the ends are then allowed."""
        points: dict[str, Point] = {}
        for fit in self.system.guesses:
            yield from self._approach(fit, points)
        for district, fit in self.system.fits.items():
            self._programme = programme = yield from self._approach(fit, points)
            self.fit_duals[district], self.least_misfits[district] = programme.duals, 0.0
            if fit.allows(points, 0.0):
                continue
            if len(fit.blocks) == 1:
                self.least_misfits[district] = programme.constraints.least_misfit(programme.block, programme.duals)
            if self.least_misfits[district] < ROUNDED:
                points |= min(points, refined(self.system, fit, points, 0.0), key=fit.misfit)
        self._settle(points)
        if self._linear:
            self._certify(ENDS[0], programme.duals)
        for district, fit in self.system.fits.items():
            if len(fit.blocks) > 1 and district in self._unmet and self._effort.allows(self.system):
                yield from self._branch_on_misfit(district, fit)

    def _branch_on_misfit(self, district: District, fit: Fit) -> Generator[str]:
        start = self.points[ENDS[0]]
        search = Branching.on_misfit(self.system, start, district)
        for _ in range(0, self._effort.nodes, NODES_PER_STEP):
            yield "matching the data"
            if search.advance(NODES_PER_STEP, GAP / 100):
                break
        found, least = {**start, **(search.points or {})}, max(-search.ceiling, 0.0)
        found = dict(refined(self.system, fit, found, least))
        if not fit.allows(found, 0.0):
            with contextlib.suppress(ArithmeticError):
                yield from self._approach(fit, found)
        self._settle(min(start, found, key=fit.misfit))
        # A distribution that passes SCIP's bound shows it to be wrong.
        self.least_misfits[district] = least if least <= self.allowances[district] else 0.0

    def _approach(self, fit: Fit, points: dict[str, Point]) -> Generator[str, None, LinearProgramme]:
        """Move each of a fit's blocks in turn as near to its rows as it can go."""
        for latent in {name for latent_split in fit.latent_splits for name in latent_split.unseen} - set(points):
            points[latent] = point_of(
                [self.system.blocks[latent].all_columns()], [np.append(1.0, fit.distributions[latent])]
            )
        least = np.inf
        for _ in range(MOST_PASSES if len(fit.blocks) > 1 else 1):
            for name in fit.blocks:
                programme = self._programme_of(name, fit, points)
                for _ in programme.fit(self._objective(ENDS[0], name, {})[0] if self._linear else None):
                    yield "matching the data"
                points |= {name: programme.point, **fit.noted(programme.spare)}
            before, least = least, fit.misfit(points)
            if least < ROUNDED or least > 0.99 * before:
                break
        return programme

    def improve(self) -> Generator[str]:
        """Push each block in turn towards each end."""
        blocks = [(name, district) for district, fit in self.system.fits.items() for name in fit.blocks]
        for end in ENDS:
            for _ in range(1 if self._linear else MOST_PASSES):
                before = self._value(end)
                if self._ceilings[end] - before < self.tolerance / 100:
                    break
                for name, district in blocks:
                    # With the other blocks held, rounding can leave no room at all. This block then stays as it is.
                    with contextlib.suppress(*[ArithmeticError] * (not self._linear)):
                        yield from self._push(end, name, district)
                if self._value(end) < before + self.tolerance:
                    break

    def branch(self) -> Generator[str]:
        """Close what gap is left, by turns, until the budget of nodes is spent."""
        if len(self.system.blocks) < 2 or not self._effort.allows(self.system):
            return
        ends, proven = [end for end in ENDS if not self._closed(end)], dict(self._ceilings)
        boxes = dict(self._boxes()) if ends else {}
        searches = {
            end: Branching.on_query(
                self.system, self.points[end], self.allowances, SIGNS[end] / self.scale, proven[end], boxes
            )
            for end in ends
        }
        for _ in range(0, self._effort.nodes, NODES_PER_STEP):
            for end, search in list(searches.items()):
                yield f"proving the {end} end"
                ended = search.advance(NODES_PER_STEP, self.tolerance / 10)
                if (found := search.points) and self._value(end, found) > self._value(end):
                    self._offer(end, found)
                # A distribution that passes SCIP's bound shows it to be wrong, and then nothing that it said is kept.
                wrong = self._value(end) > search.ceiling + self.tolerance
                self._ceilings[end] = max(proven[end] if wrong else search.ceiling, self._value(end))
                if ended or wrong or self._closed(end):
                    del searches[end]

    def _offer(self, end: End, points: Points) -> None:
        """Keep a solver's distributions as an end's, if they are better once they have been made to fit."""
        for district in self.system.fits:
            points = self._mended(district, points)
            if not self._allows(district, points):
                return
        if self._value(end, points) >= self._value(end):
            self.points[end] = points

    def _mended(self, district: District, points: Points) -> Points:
        if self._allows(district, points):
            return points
        return refined(self.system, self.system.fits[district], points, self._room(district))

    def _allows(self, district: District, points: Points) -> bool:
        return self.system.fits[district].allows(points, self._room(district))

    def _room(self, district: District) -> float:
        """The misfit that a witness may have. Rounding in a large cell must not be spent on a small one."""
        return self.allowances[district] if district in self._unmet else 0.0

    def _is_nearest(self, district: District) -> bool:
        fit, doubt = self.system.fits[district], self.allowances[district] - self.least_misfits[district]
        return doubt <= min(GAP, UNSEEN_SHARE * fit.finest * fit.weight.min())

    def _boxes(self) -> Iterator[tuple[str, Floats]]:
        """The least and the most of each block's entries, under the rows that speak of that block alone."""
        for group, fit in self.system.fits.items():
            for name in (latent_split.hub for latent_split in fit.latent_splits if not latent_split.unseen):
                block, shared = (
                    self.system.blocks[name],
                    [each for each in fit.polynomials.parts if {*each.entries} - {name}],
                )
                own = np.setdiff1d(np.arange(len(fit.target)), np.concatenate([[], *(each.row for each in shared)]))
                rows, box = fit.constraints(name, block, self.points[ENDS[0]]).among(own), np.zeros((2, block.size))
                programme = LinearProgramme(block, rows, self.points[ENDS[0]][name])
                with contextlib.suppress(ArithmeticError):
                    for side, entry in np.ndindex(box.shape):
                        sign, allowance = 2 * side - 1, self.allowances[group]
                        objective = sign * np.eye(1, block.size, entry)[0]
                        finish(programme.maximise(objective, allowance))
                        box[side, entry] = sign * rows.bound(block, objective, programme.duals, allowance)
                    yield name, box.clip(0, 1)

    def bound_from(self, end: End, duals: Floats) -> float:
        """What these duals prove of one end of a linear programme."""
        ((name, block),), ((district, fit),) = self.system.blocks.items(), self.system.fits.items()
        objective, constant = self._objective(end, name, {})
        constraints = self._programme.constraints if self._programme else fit.constraints(name, block, {})
        return constant + constraints.bound(block, objective, duals, self.allowances[district])

    def _push(self, end: End, name: str, district: District) -> Generator[str]:
        fit = self.system.fits[district]
        programme = (
            self._programme if self._linear and self._programme else self._programme_of(name, fit, self.points[end])
        )
        for _ in programme.maximise(self._objective(end, name, self.points[end])[0], self.allowances[district]):
            found = {**self.points[end], name: programme.point, **fit.noted(programme.spare)}
            if self._linear:
                self.points[end] = found
                self._certify(end, programme.duals)
            yield f"searching for the {end} bound"
        if self._linear:
            self.points[end] = self._mended(district, found)
        else:
            self._offer(end, found)

    def _certify(self, end: End, duals: Floats) -> None:
        if (bound := self.bound_from(end, duals)) <= self._ceilings[end]:
            self._ceilings[end], self.duals[end] = bound, duals

    def _objective(self, end: End, name: str, points: Points) -> tuple[Floats, float]:
        objective, constant = self.system.slopes(name, points)
        return objective * SIGNS[end] / self.scale, constant * SIGNS[end] / self.scale

    def _programme_of(self, name: str, fit: Fit, points: Points) -> LinearProgramme:
        block = self.system.blocks[name]
        return LinearProgramme(block, fit.constraints(name, block, points), points.get(name))

    def _settle(self, points: Mapping[str, Point]) -> None:
        self.allowances = {district: fit.misfit(points) for district, fit in self.system.fits.items()}
        self._unmet = {district for district, fit in self.system.fits.items() if not fit.allows(points, 0.0)}
        self.points = dict.fromkeys(ENDS, points)

    def _value(self, end: End, points: Points | None = None) -> float:
        return float(self.system.query.at(points or self.points[end])[0]) * SIGNS[end] / self.scale

    def _closed(self, end: End) -> bool:
        return self._ceilings[end] - self._value(end) <= self.tolerance / 10

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_programme": None}  # HiGHS cannot be pickled
