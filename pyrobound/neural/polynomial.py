"""An outer bound under `Polynomial`, from a critic that is trained on half of the rows and scored on the rest.

A unit's outcome at doses x is θ'ψ(x), for monomials ψ and coefficients θ of its own. The query is E[θ'c], where c is
its weighted sum of ψ at the doses that it sets. Instruments z are independent of θ given controls w, so E[θ'λ] = 0 for
any critic λ(z, w) whose mean given w is zero. Hence

    E[θ'c]  <=  the mean over rows i of   max θ'(c - λ_i)   subject to   θ'ψ(x_i) = y_i,   low <= Aθ <= high

where the rows of A hold the range at some doses, and any limits on slopes. By duality that maximum is at most

    b y_i + sum_j max(a_j low_j, a_j high_j)      for any a and b with   A'a + b ψ(x_i) = c - λ_i.

So a poor critic or a poor `a` only widens the bound, and no grid is needed. Where the query moves the inputs through
their causes, θ'ψ(x) <= θ'ψ(p) + K(x) for a pivot p, with K(x) the most of θ'(ψ(x) - ψ(p)) within the limits. The mean
of K under the intervention is then one more query, which does not involve the outcome.

The family is that of Kilbertus, Kusner and Silva (2020) and Padh and others (2023). Of the instruments' independence,
this uses only that of the mean of θ.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from pyrobound.assumptions import Range, restrictions_of
from pyrobound.compiler.layout import exponents, polynomial_range, range_doses
from pyrobound.compiler.neural import polynomial_terms
from pyrobound.data import Floats, Values, stream
from pyrobound.fitting.bias import second_order_bias, too_faint_to_learn
from pyrobound.fitting.critic import FALSE_ALARMS
from pyrobound.graphs.mixed import Graph, unused_name
from pyrobound.inference.errors import InfluenceFunction
from pyrobound.inference.joining import Tightest
from pyrobound.inference.margins import DRAWS
from pyrobound.inference.noise import OUTWARD, Around, Draws, Noise, Sampling
from pyrobound.nuisance.means import fit_mean
from pyrobound.problem import Problem
from pyrobound.query import Var, evaluate
from pyrobound.query.expressions import factors, monomials
from pyrobound.relaxations import kinds, using
from pyrobound.solution import ENDS, SIGNS, End, Interval, Solution, Unsuitable, Work

# The critic's training: steps, rows in each, and the first rate, which falls to zero.
STEPS, BATCH, RATE = 150, 256, 0.05
# Rounds of reweighted least squares for each row's multipliers, while training and when scoring; and the size below
# which a multiplier's weight stops falling.
TRAINING_ROUNDS, SCORING_ROUNDS, SMOOTHING = 6, 30, 1e-3
# The instruments' features are also multiplied in pairs while there are no more than this.
MOST_CROSSED = 8
TINY = 1e-18
# Rows that are scored at once.
BLOCK = 2**13


@dataclass(frozen=True, eq=False)
class Polytope:
    """The θ for which each row of `limits` gives a number within 1 of its `middle`. The outcome's range is [-1, 1]."""

    limits: torch.Tensor
    middle: torch.Tensor

    def most(self, directions: torch.Tensor, terms: torch.Tensor, outcome: torch.Tensor, rounds: int) -> torch.Tensor:
        """An upper bound on θ'direction where θ'terms = outcome, for each row. Its gradient is about the best θ.

        Each round weights the limits into an ellipsoid, for which the multipliers have a closed form.
        """
        limits, size = self.limits, self.limits.shape[1]
        squares = (limits[:, :, None] * limits[:, None]).flatten(1)
        weights = directions.new_full((*directions.shape[:-1], len(limits)), 1 / len(limits))
        for turn in range(rounds):
            with torch.set_grad_enabled(torch.is_grad_enabled() and turn == rounds - 1):
                sides = torch.stack(torch.broadcast_tensors(directions, terms, weights * self.middle @ limits), -1)
                solved = torch.linalg.solve((weights @ squares).unflatten(-1, (size, size)), sides)
                towards, across, centre = solved.unbind(-1)
                along, leverage = (terms * towards).sum(-1), (terms * across).sum(-1).clamp(min=TINY)
                off, offset = centre @ limits.T - self.middle, outcome - (terms * centre).sum(-1)
                # The squared radius of the ellipsoid where the row's plane cuts it, and the direction's length there.
                room = (1 - (weights * off.square()).sum(-1) - offset.square() / leverage).clamp(min=1e-6)
                length = ((directions * towards).sum(-1) - along.square() / leverage).clamp(min=TINY)
                scale = (length / room).sqrt().detach()
                own = (along - scale * offset) / leverage
                multipliers = weights * ((towards - own[..., None] * across) @ limits.T + scale[..., None] * off)
            weights = multipliers.detach().abs() + SMOOTHING
            weights = weights / weights.sum(-1, keepdim=True)
        return own * outcome + multipliers @ self.middle + multipliers.abs().sum(-1)


class PolynomialBound:
    """Raises `Unsuitable` unless the query is a sum of the outcome's values. `solve` bounds other queries."""

    def __init__(self, problem: Problem, name: str, solve: Callable[[Problem], Work]) -> None:
        data, graph, restrictions = problem.data, problem.graph, problem.restrictions
        self.problem, self.name, self.solve = problem, name, solve
        self.inputs, degree = restrictions.polynomials[name]
        self.columns, self.powers = [data.columns[each] for each in self.inputs], exponents(len(self.inputs), degree)
        if data.incomplete & problem.relevant or not problem.plain:
            raise Unsuitable("some rows are incomplete, mismeasured or unrecorded")
        self.range = Interval(*polynomial_range(data.columns[name], restrictions))
        self.centre, self.half = sum(self.range) / 2, (self.range.upper - self.range.lower) / 2
        if not math.isfinite(self.half):
            raise Unsuitable(f"nothing limits a unit's coefficients unless {name} has a finite range")
        limits, middle = self._limits(range_doses(data, restrictions, name, problem.settings))
        if np.linalg.matrix_rank(limits) < len(self.powers):
            raise Unsuitable("its parents take too few values to limit a polynomial of that degree")
        self.polytope = Polytope(self._tensor(limits), self._tensor(middle))
        self.terms = self._tensor(self._terms(data.values))
        self.outcome = self._tensor((data.values[name] - self.centre) / self.half)
        self.known, self.direction = np.zeros(len(data)), np.zeros((len(data), len(self.powers)))
        self.bias = np.zeros(2)  # at each end, what rows with like controls show that the regressions have left
        self.remainders: list[tuple[End, Solution]] = []  # the means of K, each of which moves an end outward
        # θ is a function of the outcome's hidden causes and its other parents.
        cut = graph.subgraph(graph.observed, without=[(each, name) for each in self.inputs])
        before = data.ordered(problem.relevant - graph.descendants(*self.inputs))
        free = [each for each in before if cut.separated([each], [name], set(before) - {each})]
        self.controls = tuple(each for each in before if each not in free)
        self.instruments = tuple(free) if free and cut.separated(free, [name], self.controls) else ()
        if self.instruments and cut.separated(self.instruments, [name]):
            self.controls = ()

    def _tensor(self, values: Floats) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.float64, device=self.problem.device)

    def _terms(self, values: Values) -> Floats:
        columns = np.broadcast_arrays(*(values[name] for name in self.inputs))
        given = {name: torch.tensor(np.array(at, float)) for name, at in zip(self.inputs, columns, strict=True)}
        return polynomial_terms(self.columns, torch.tensor(self.powers), given).double().numpy()

    def _add(self, weight: float, part: Any) -> Generator[str]:
        """Enter one term of the query in `known` and `direction`."""
        data, graph = self.problem.data, self.problem.graph

        def observed(each: Var) -> Floats:
            if each.settings:
                raise Unsuitable(f"it bounds only sums of the values of {self.name}, and the query has {part}")
            return data.values[each.name]

        parts = factors(part)
        asked = [each for each in parts if isinstance(each, Var) and each.name == self.name and each.settings][:1]
        scale = weight * math.prod(evaluate(each, observed) for each in parts if not any(each is at for at in asked))
        self.known += scale * (self.centre if asked else 1.0)
        for outcome in asked:
            doses = {name: evaluate(level, observed) for name, level in outcome.settings}
            moved = graph.descendants(*doses) & graph.parents(self.name)
            for other in sorted(moved - set(self.inputs)):
                raise Unsuitable(f"the query also moves {other}, which is not among the polynomial's parents")
            at: Values = {name: doses.get(name, data.values[name]) for name in self.inputs}
            if mediators := data.ordered(moved - set(doses)):
                if np.ndim(scale) or any(map(np.ndim, doses.values())):
                    raise Unsuitable(
                        f"the query moves {mediators[0]}, and its treatment levels or weights vary by unit"
                    )
                at = yield from self._pivot(outcome, scale, at, mediators)
            self.direction += self.half * np.reshape(scale, (-1, 1)) * self._terms(at)

    def _pivot(self, outcome: Var, scale: float, at: Values, mediators: Sequence[str]) -> Generator[str, None, Values]:
        """The inputs with the mediators near their mean under the intervention. What is left joins `remainders`."""
        problem, data, pivot = self.problem, self.problem.data, dict(at)
        plain = using(problem)
        for name in mediators:
            found = yield from self.solve(plain.asking(replace(outcome, name=name)))
            pivot[name] = np.clip(found.answer, data.columns[name].low, data.columns[name].high).mean()
        name, gaps = unused_name("remainder", problem.graph.nodes), self._tensor(self._terms(at) - self._terms(pivot))
        read = [each for each in self.inputs if each not in dict(outcome.settings)]
        edges = [*problem.graph.edges, *((each, name) for each in read)]
        graph = Graph([*problem.graph.nodes, name], edges, hidden=[*problem.graph.hidden, *mediators, self.name])
        for end in ENDS:
            # A limit on a slope makes the two ends differ. Without one, the second finds its fits already made.
            blocks = (SIGNS[end] * np.sign(scale) * gaps).split(BLOCK)
            most = torch.cat([self.polytope.most(each, 0 * each, 0 * each[:, 0], SCORING_ROUNDS) for each in blocks])
            values = abs(scale) * self.half * most.cpu().numpy()
            rows = data.once((name, values.tobytes()), functools.partial(data.with_column, name, values, "continuous"))
            # The intervention can take the mediators anywhere in their ranges, where no row need have been.
            furthest = max(abs(scale) * self.half * self._furthest(pivot, read), values.max(), self.half * TINY)
            assumptions = (*plain.assumptions, Range(name, min(values.min(), 0.0), furthest))
            rest = replace(plain.on(rows, graph.project()), assumptions=assumptions, programmes={})
            self.remainders.append((end, (yield from self.solve(rest.asking(replace(outcome, name=name))))))
        return pivot

    def _furthest(self, pivot: Values, free: Sequence[str]) -> float:
        """At least the greatest K while these inputs keep their ranges: the sum of that for each monomial alone."""
        corner: dict[str, Any] = dict(pivot)
        for column in (each for each in self.columns if each.name in free):
            corner[column.name] = max(self.problem.range(column.name), key=lambda end: abs(end - column.centre))
        if not np.isfinite([corner[name] for name in free]).all():
            return math.inf
        moved = np.array(self.powers) @ np.isin(self.inputs, free) > 0
        reach = sum(np.abs(self._terms(each)).reshape(-1, len(moved)).max(0) for each in (corner, pivot))
        axes = self._tensor(np.vstack([np.eye(len(moved)), -np.eye(len(moved))]))
        most = self.polytope.most(axes, 0 * axes, 0 * axes[:, 0], SCORING_ROUNDS).view(2, -1).amax(0)
        return float(most.cpu().numpy() @ (moved * reach))

    def _limits(self, doses: Floats) -> tuple[Floats, Floats]:
        """The range at each dose; and a limit on a slope, as one on the change from there to either far dose."""
        at = dict(zip(self.inputs, doses.T, strict=True))
        limits, middle = [self._terms(at)], [np.zeros(len(doses))]
        for name in (each for each in self.inputs if (self.name, each) in self.problem.restrictions.slopes):
            for far in (at[name].min(), at[name].max()):
                gaps = at[name] - far
                changes = (limits[0] - self._terms(at | {name: 0 * gaps + far}))[gaps != 0]
                ends = np.sort(np.outer(gaps[gaps != 0], self.problem.restrictions.slopes[self.name, name]), axis=1)
                # The range need not hold at the far dose. It limits each change as a sum of the values where it does.
                most = np.abs(changes @ np.linalg.pinv(limits[0])).sum(1)
                low, high = np.clip(ends.T / self.half, -most, most)
                half = np.maximum((high - low) / 2, 1e-4)
                limits.append(changes / half[:, None])
                middle.append((low + high) / 2 / half)
        return np.vstack(limits), np.concatenate(middle)

    def _features(self) -> Floats:
        """Functions of the instruments that have mean zero given the controls, and unit variance."""
        data = self.problem.data
        if not self.instruments:
            return np.zeros((len(data), 1))
        found = data.features(self.instruments).astype(float)
        if self.controls:
            found = found - np.column_stack([self._expected(each) for each in found.T])
        elif found.shape[1] <= MOST_CROSSED:
            found = np.hstack([found, (np.tanh(found)[:, :, None] * np.tanh(found)[:, None]).reshape(len(data), -1)])
        found = found - data.weight @ found
        spreads, turns = np.linalg.eigh(found.T * data.weight @ found)
        strong = spreads > 1e-3 * spreads.max()
        return found @ (turns[:, strong] / np.sqrt(spreads[strong])) if strong.any() else 0 * found[:, :1]

    def scores(self) -> Generator[str, None, Floats]:
        """By end and row. Each half of the rows is scored by the critic of the other."""
        data, device = self.problem.data, self.problem.device
        for weight, part in monomials(self.problem.expression):
            yield from self._add(weight, part)
        features, direction = self._tensor(self._features()), self._tensor(self.direction)
        size = float(np.sqrt(data.weight @ np.square(self.direction).sum(1))) or 1.0
        goals = direction.new_tensor([SIGNS[end] for end in ENDS])[:, None, None] * direction / size
        found, slopes = np.zeros((2, len(data))), np.zeros((2, features.shape[1], len(data)))
        for trained, share in zip(data.halves, (1 - data.first_half, data.first_half), strict=True):
            yield "training the critic"
            critic = self._train(features, goals, trained if trained.any() else data.weight)
            rows = torch.tensor(np.flatnonzero(share), device=device)
            for block in rows.split(BLOCK) if len(rows) else ():
                with torch.enable_grad():
                    tilted = (goals[:, block] - features[block] @ critic).requires_grad_()
                    most = self.polytope.most(tilted, self.terms[block], self.outcome[block], SCORING_ROUNDS)
                    (best,) = torch.autograd.grad(most.sum(), tilted)
                at = block.cpu().numpy()
                found[:, at] += share[at] * most.detach().cpu().numpy()
                slopes[..., at] += share[at] * (critic @ best.mT).cpu().numpy()
        # An error in centring the features moves each score by the critic at its θ. This cancels its first order.
        for side, (place, feature) in itertools.product(range(2), enumerate(features.T.cpu().numpy())):
            found[side] += feature * (expected := self._expected(slopes[side, place]))
            if self.controls and self.instruments:
                self.bias[side] += size * abs(
                    second_order_bias(data, self.controls, feature, slopes[side, place] - expected)
                )
        return self.known + np.array([[-size], [size]]) * found

    def _expected(self, values: Floats) -> Floats:
        """Each row's mean given the controls."""
        data = self.problem.data
        if not (self.controls and self.instruments):
            return np.full(len(data), data.weight @ values)
        return fit_mean(data, values, self.controls, self.problem.fitting).held_out()

    def _train(self, features: torch.Tensor, goals: torch.Tensor, weight: Floats) -> torch.Tensor:
        critic = features.new_zeros(2, features.shape[1], goals.shape[-1]).requires_grad_()
        optimiser, rng = torch.optim.Adam([critic]), stream(self.problem.seed, "polynomial")
        draws = rng.choice(len(weight), (STEPS * bool(self.instruments), BATCH), p=weight / weight.sum())
        for step, rows in enumerate(torch.tensor(draws, device=features.device)):
            optimiser.param_groups[0]["lr"] = RATE * (1 - step / STEPS)
            optimiser.zero_grad()
            with torch.enable_grad():
                tilt = (features[rows] - features[rows].mean(0)) @ critic
                most = self.polytope.most(goals[:, rows] - tilt, self.terms[rows], self.outcome[rows], TRAINING_ROUNDS)
                most.mean(1).sum().backward()
            optimiser.step()
        return critic.detach()


@dataclass(frozen=True, eq=False)
class WithRemainders:
    """Draws of the scores' means, each moved outward by the upper ends of its remainders."""

    sampling: Sampling
    remainders: Sequence[tuple[End, Sampling]]

    def __call__(self, noise: Noise) -> Draws:
        draws = noise(self.sampling).copy()
        for end, each in self.remainders:
            draws[ENDS.index(end)] += SIGNS[end] * replace(noise, added=Noise.added)(each)[1]
        return draws


def narrowed(problem: Problem, name: str, found: Solution, solve: Callable[[Problem], Work]) -> Work:
    """`found` does without the polynomial. So do its witnesses, whose place the networks then take."""
    bound, data = PolynomialBound(problem, name, solve), problem.data
    scores = yield from bound.scores()
    means = (scores @ data.weight).tolist()
    errors, searched = (
        [InfluenceFunction.of_mean(data, each) for each in scores],
        len(bound.controls) * bool(bound.instruments),
    )
    errors = [
        replace(each, variance=too_faint_to_learn(data, searched, each.spread) ** 2, bias=bias)
        for each, bias in zip(errors, bound.bias, strict=True)
    ]
    remainders = [(end, each.sampling) for end, each in bound.remainders]
    sampling = WithRemainders(Around(means, functools.partial(list, errors)), remainders)
    outward = (sum(each.answer.upper for at, each in bound.remainders if at == end) for end in ENDS)
    own = Interval(*(mean + SIGNS[end] * more for end, mean, more in zip(ENDS, means, outward, strict=True)))
    default = f"at typical treatment levels, each unit's polynomial keeps {name} within {bound.range}"
    answer, both = (
        Interval(max(own.lower, found.answer.lower), min(own.upper, found.answer.upper)),
        Tightest([(own, sampling), (found.answer, found.sampling)]),
    )
    if answer.lower > answer.upper:
        # Valid ends cross only by noise. Their confidence limits then cross no longer.
        low, high = np.quantile(OUTWARD * both(Noise(DRAWS, problem.seed, True)), 1 - FALSE_ALARMS / 2, axis=1) * [
            -1,
            1,
        ]
        claim = f"Polynomial({name!r})" + f", if {default}" * (name not in problem.restrictions.ranges)
        reason = f"{claim}: no such polynomials fit these data. Raise the degree, widen the Range, or drop it"
        found = replace(found, refuted=reason) if low > high else found
        answer = Interval(*np.clip(answer.hull(), *found.answer).tolist())
    if answer == found.answer:
        return replace(found, status="certified" if found.status == "sharp" else found.status)
    used = {(name, each) for each in bound.inputs}
    ignored = [
        repr(each)
        for each in problem.assumptions
        if each.bears_on(problem) and not (kinds(each) == {"polynomials"} or used & {*restrictions_of([each]).slopes})
    ]
    note = f"The polynomial of {name} is bounded by a dual that was evaluated on held-out rows. That need not be sharp."
    return replace(
        found,
        answer=answer,
        inner=Interval(*np.clip(found.inner, *answer).tolist()),
        claimed={**dict(zip(ENDS, found.inner, strict=True)), **found.claimed},
        outer=found.outer.hull(answer),
        status="searched",
        identified=False,
        sampling=both,
        relied_on=found.relied_on + (default,) * (name not in problem.restrictions.ranges),
        ranges_used=tuple(dict.fromkeys([*found.ranges_used, name])),
        notes=(note + f" That bound does not use {', '.join(ignored)}." * bool(ignored),),
        exhaustive=False,
        scores=None,
        mixtures=None,
    )
