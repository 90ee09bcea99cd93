"""Nonparametric instrumental variables: the f in y = f(x, w) + e, where E[e | z, w] = 0 (Newey and Powell, 2003).

It is fitted by regularised two-stage least squares on curves and surfaces. What those miss in several covariates at
once is learnt by boosted trees and becomes one more covariate: the instrument's mean, its effect on x, the outcome's
mean, and the effect of x. Each bias is then a product of the errors in two of those.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import linalg, special

from pyrobound.data import Data, Floats, Values
from pyrobound.equations.design import PAIRED, Design, Variables, control_basis, is_table, smooth_design, table_design
from pyrobound.equations.linear import hansen
from pyrobound.equations.sieve import FEW_LEVELS, Expansion, Product, evaluate, width
from pyrobound.equations.tikhonov import Regularised, partialled, regularised
from pyrobound.fitting.critic import FALSE_ALARMS
from pyrobound.inference.errors import InfluenceFunction
from pyrobound.nuisance.folds import CrossFitting
from pyrobound.nuisance.means import ConditionalMean, fit_mean

# A learnt covariate is kept if it predicts what the terms so far leave, with a t statistic of this much.
LEAST_GAIN = 1.0
# Each step removes only part of a bias. What it leaves is taken as this share of how far it moves the slopes: for the
# surfaces, for a learnt mean, and for a learnt effect, whose target is far noisier.
LEFT_BY_SURFACES, LEFT_BY_MEANS, LEFT_BY_EFFECTS = 0.5, 0.2, 1.0
# Strata with fewer rows than this borrow from one another. If a larger one has no first stage, that is no accident.
ROWS_PER_STRATUM = 200
# Residuals below this many standard deviations of the outcome are the error of approximation, and are not tested.
EXACT = 1e-3


@dataclass(frozen=True, eq=False)
class StructuralFunction:
    """The part of f that varies with the explained parents, in the outcome's units."""

    data: Data
    products: Sequence[Product]
    learnt: Mapping[str, ConditionalMean]  # the modifiers that are functions of the parents
    coefficients: Floats
    bias: Floats  # its rows, with independent standard normal weights, sum to the coefficients' bias
    scores: Floats  # of each row along each of the axes in `moves`
    moves: Floats
    residuals: Floats
    penalty: float  # on the first curve's bends, or zero
    doubt: float  # the root mean square of the bias in the explained parents' own curves
    weak: bool  # whether the instruments move the explained parents too little for these errors to hold
    rejected: bool  # whether they predict the residual
    table: bool  # whether every cell has a free term

    def terms(self, given: Values) -> Floats:
        return evaluate(
            self.products,
            {**given, **{name: fit(given, len(given[fit.inputs[0]])) for name, fit in self.learnt.items()}},
        )

    def error(self, gradient: Floats) -> InfluenceFunction:
        """Of this sum of the coefficients."""
        return self.error_along(self.moves @ gradient, self.bias @ gradient)

    def error_along(self, noise: Floats, bias: Floats) -> InfluenceFunction:
        """Of a value that has these slopes along the rows of `moves`, and along those of `bias`."""
        return replace(InfluenceFunction.of(self.data, self.scores @ noise), variance=float(bias @ bias))


def fit_structural(
    data: Data, variables: Variables, settings: CrossFitting, penalty: float | None = None
) -> StructuralFunction:
    """A `penalty` fixes the smoothing, which the data choose otherwise."""
    if not variables.confounded:
        variables = replace(variables, instruments=variables.explained)
    if not is_table(data, variables):
        return _Fitting(data, variables, settings, penalty).run()
    design = table_design(data, variables, pooled=False)
    fit = _solve(data, variables, design, penalty)
    if fit.weak and data.rows < ROWS_PER_STRATUM * design.controls.shape[1]:
        design = table_design(data, variables, pooled=True)
        fit = _solve(data, variables, design, penalty)
    return _function(data, variables, design, fit, {}, table=not design.blocks)


class _Fitting:
    """The data and the roles, which grow as covariates are learnt."""

    def __init__(self, data: Data, variables: Variables, settings: CrossFitting, penalty: float | None) -> None:
        self.settings = settings
        self.data, self.variables, self.penalty, self.root = data, variables, penalty, np.sqrt(data.weight)
        names = {*variables.explained, *variables.instruments, *variables.controls}
        self.terms = {name: Expansion.of(data, name) for name in names}
        self.controls, self.modifiers = variables.controls, variables.modifiers
        self.learnt: dict[str, ConditionalMean] = {}

    def run(self) -> StructuralFunction:
        self._index_instruments()
        design, fit = self._fit(self.variables)
        lines, allowances = sum(self.terms[name].plain for name in self.variables.explained), []
        if len(self.modifiers) > 1:
            _, alike = self._fit(replace(self.variables, modifiers=()))
            if not alike.weak:
                allowances.append(LEFT_BY_SURFACES * (fit.coefficients[:lines] - alike.coefficients[:lines]))
        for learn, left in (
            (self._learn_leads, LEFT_BY_MEANS),
            (self._learn_outcome, LEFT_BY_MEANS),
            (self._learn_effects, LEFT_BY_EFFECTS),
        ):
            if len(self.controls) > 1 and learn(design, fit):
                before, (design, fit) = fit, self._fit(self.variables)
                allowances.append(left * (fit.coefficients[:lines] - before.coefficients[:lines]))
        rows = [np.pad(each, (0, len(fit.coefficients) - lines)) for each in allowances]
        fit = replace(fit, bias=np.vstack([fit.bias, *rows]))
        return _function(self.data, self.variables, design, fit, self.learnt, table=False)

    def _fit(self, variables: Variables) -> tuple[Design, Regularised]:
        design = smooth_design(self.data, variables, self.terms)
        return design, _solve(self.data, variables, design, self.penalty)

    def _add(self, name: str, values: Floats) -> None:
        self.data = self.data.with_column(name, values, "continuous")
        self.terms[name] = Expansion.of(self.data, name)

    def _index_instruments(self) -> None:
        """Several instruments trace a curve through their joint prediction, and not one at a time."""
        data, variables = self.data, self.variables
        each = [self.terms[name] for name in variables.instruments]
        if not variables.confounded or (len(each) == 1 and each[0].plain < FEW_LEVELS):
            return
        terms = evaluate([[one.first(PAIRED - 1)] for one in each], data.values)
        added = partialled(self.root[:, None] * terms, control_basis(data, variables.controls, self.terms))
        for name in variables.explained:
            # An indicator is no order, so a parent with labels has an index for each of its first few.
            for place, values in enumerate(self.terms[name].first(1)(data.values).T[:PAIRED]):
                index = f"\0index {place} of {name}"
                self._add(index, terms @ np.linalg.lstsq(added, self.root * values, 1e-6)[0])
                self.variables = replace(self.variables, indices=(*self.variables.indices, index))

    def _left(self, values: Floats) -> Floats:
        """What the controls so far leave of these values."""
        names = self.variables.controls
        basis = self.data.once(("controls", names), lambda: control_basis(self.data, names, self.terms))
        return partialled(self.root * values, basis) / self.root

    def _learn(self, target: Floats, left: Floats, inputs: Sequence[str]) -> bool:
        """Adds a covariate that predicts `target`, if it predicts `left` too."""
        mean = fit_mean(self.data, target, inputs, self.settings)
        predicted = mean.held_out()
        scores = self.data.weight * left * self._left(predicted)
        if scores.sum() <= max(LEAST_GAIN * InfluenceFunction.of(self.data, scores).spread, EXACT**2):
            return False
        known = self.variables
        name = f"\0learnt {len(known.learnt)}"  # no column's name holds a null character
        self._add(name, predicted)
        if {*inputs} <= {*self.modifiers}:
            self.learnt[name] = mean
        self.variables = replace(
            known,
            modifiers=(*self.modifiers, *self.learnt),
            controls=(*known.controls, name),
            learnt=(*known.learnt, name),
        )
        return True

    def _first_terms(self, names: Sequence[str]) -> Floats:
        return evaluate([[self.terms[name].first(1)] for name in names], self.data.values).T[: len(names)]

    def _learn_leads(self, design: Design, fit: Regularised) -> bool:
        kept = [self._learn(lead, self._left(lead), self.controls) for lead in self._first_terms(self.variables.leads)]
        return any(kept)

    def _learn_outcome(self, design: Design, fit: Regularised) -> bool:
        rest = _standard(self.data, self.variables) - evaluate(design.products, self.data.values) @ fit.coefficients
        return self._learn(rest, fit.residual / self.root, self.controls)

    def _learn_effects(self, design: Design, fit: Regularised) -> bool:
        """Where an effect is large, the first stage goes with the dose, or with the outcome less its curves."""
        if len(self.modifiers) < 2 or fit.weak:
            return False
        first_stage = fit.fitted[:, 0] / np.linalg.norm(fit.fitted[:, 0]) / self.root
        start = width(each for each in design.products if len(each) == 1)
        surfaces = self._left(evaluate(design.products, self.data.values)[:, start:] @ fit.coefficients[start:])
        residual = fit.residual / self.root
        kept = self._learn(first_stage * (residual + surfaces), first_stage * residual, self.modifiers)
        if self.variables.confounded:
            compliance = first_stage * self._left(self._first_terms(self.variables.explained)[0])
            kept |= self._learn(compliance, self._left(compliance), self.modifiers)
        return kept


def _standard(data: Data, variables: Variables) -> Floats:
    column = data.columns[variables.outcome]
    return (data.values[column.name] - column.centre) / column.spread


def _solve(data: Data, variables: Variables, design: Design, penalty: float | None) -> Regularised:
    root = np.sqrt(data.weight)
    outcome, terms = root * _standard(data, variables), root[:, None] * evaluate(design.products, data.values)
    return regularised(data, outcome, terms, design.blocks, design.instruments, design.controls, penalty)


def _function(
    data: Data,
    variables: Variables,
    design: Design,
    fit: Regularised,
    learnt: Mapping[str, ConditionalMean],
    table: bool,
) -> StructuralFunction:
    spread, moments = data.columns[variables.outcome].spread, design.instruments.shape[1]
    curves = np.sqrt(data.weight)[:, None] * evaluate([at for at in design.products if len(at) == 1], data.values)
    bias = fit.bias[:, : curves.shape[1]]
    tested = variables.confounded and moments > 0 and np.linalg.norm(fit.residual) > EXACT
    finer = np.repeat(fit.sizes[list(design.unfitted)], [each.width for each in design.unfitted.values()])
    return StructuralFunction(
        data=data,
        products=[*design.products, *([each] for each in design.unfitted.values())],
        learnt=learnt,
        coefficients=spread * np.pad(fit.coefficients, (0, len(finer))),
        bias=spread * linalg.block_diag(fit.bias, np.diag(finer)),
        scores=spread * fit.scores,
        residuals=spread * fit.residual / np.sqrt(data.weight),
        moves=np.pad(fit.moves, ((0, 0), (0, len(finer)))),
        penalty=float(fit.penalties[min(design.unfitted)]) if design.unfitted else 0.0,
        doubt=spread * float(np.sqrt(np.abs(np.sum(bias @ (curves.T @ curves) * bias)))),
        weak=fit.weak,
        rejected=bool(
            tested and hansen(design.instruments, fit.residual, data) > special.chdtri(moments, FALSE_ALARMS)
        ),
        table=table,
    )
