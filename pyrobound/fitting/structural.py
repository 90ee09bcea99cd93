"""Nonparametric instrumental variables: the f in y = f(x, w) + e, where E[e | z, w] = 0 (Newey and Powell, 2003).

It is fitted by regularised two-stage least squares on curves and surfaces. What those miss in several covariates at
once is learnt by boosted trees and becomes one more covariate: in the instrument's mean, in the outcome's, and in the
effect of x.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from pyrobound.data import Data, Floats, Values
from pyrobound.fitting.boosting import Boosted, cross_fit
from pyrobound.fitting.critic import FALSE_ALARMS
from pyrobound.fitting.design import PAIRED, Design, Variables, control_basis, is_table, smooth_design, table_design
from pyrobound.fitting.linear import hansen
from pyrobound.fitting.sieve import FEW_LEVELS, Expansion, Product, evaluate, width
from pyrobound.fitting.tikhonov import Regularised, partialled, regularised
from pyrobound.uncertainty.errors import Error

# The name of the learnt effect modifier. No column's name holds a null character.
MODIFIER = "\0modifier"
# A learnt covariate is kept if it predicts what the terms so far leave, with a t statistic of this much.
LEAST_GAIN = 2.0
# Residuals below this many standard deviations of the outcome are the error of approximation, and are not tested.
EXACT = 1e-3


@dataclass(frozen=True, eq=False)
class StructuralFunction:
    """The part of f that varies with the explained parents, in the outcome's units."""

    data: Data
    products: Sequence[Product]
    modifier: Boosted | None
    coefficients: Floats
    bias: Floats  # its rows, with independent standard normal weights, sum to the coefficients' bias
    scores: Floats  # of each row along each of the axes in `moves`
    moves: Floats
    penalty: float  # on the first curve's bends, or zero
    doubt: float  # the root mean square of the bias in the explained parents' own curves
    weak: bool  # whether the instruments move the explained parents too little for these errors to hold
    rejected: bool  # whether they predict the residual
    table: bool  # whether every cell has a free term

    def terms(self, given: Values) -> Floats:
        return evaluate(self.products, {**given, MODIFIER: self.modifier(given)} if self.modifier else given)

    def error(self, gradient: Floats) -> Error:
        """Of this sum of the coefficients."""
        return self.error_along(self.moves @ gradient, self.bias @ gradient)

    def error_along(self, noise: Floats, bias: Floats) -> Error:
        """Of a value that has these slopes along the rows of `moves`, and along those of `bias`."""
        return replace(Error.of(self.data, self.scores @ noise), variance=float(bias @ bias))


def fit_structural(data: Data, variables: Variables, penalty: float | None = None) -> StructuralFunction:
    """A `penalty` fixes the smoothing, which the data choose otherwise."""
    if not variables.confounded:
        variables = replace(variables, instruments=variables.explained)
    if not is_table(data, variables):
        return _Fitting(data, variables, penalty).run()
    for pooled in (False, True):
        design = table_design(data, variables, pooled)
        fit = _solve(data, variables, design, penalty)
        if not fit.weak:
            break
    return _function(data, variables, design, fit, None, table=not design.blocks)


class _Fitting:
    """The data and the roles, which grow as covariates are learnt."""

    def __init__(self, data: Data, variables: Variables, penalty: float | None) -> None:
        self.data, self.variables, self.penalty, self.root = data, variables, penalty, np.sqrt(data.weight)
        names = {*variables.explained, *variables.instruments, *variables.controls}
        self.terms = {name: Expansion.of(data, name) for name in names}
        self.controls, self.modifiers = variables.controls, variables.modifiers

    def run(self) -> StructuralFunction:
        self._index_instruments()
        if len(self.controls) > 1:
            basis = control_basis(self.data, self.controls, self.terms)
            for lead in self.variables.leads:
                for values in self.terms[lead](self.data.values).T[:1]:
                    self._learn(f"\0mean of {lead}", values, partialled(self.root * values, basis), self.controls)
        design, fit = self._fit()
        column = self.data.columns[self.variables.outcome]
        outcome = (self.data.values[column.name] - column.centre) / column.spread
        if len(self.controls) > 1:
            rest = outcome - evaluate(design.products, self.data.values) @ fit.coefficients
            if self._learn("\0outcome", rest, fit.residual, self.controls):
                design, fit = self._fit()
        modifier = self._learn_modifier(design, fit) if len(self.modifiers) > 1 and not fit.weak else None
        if modifier:
            self.variables = replace(self.variables, modifiers=(*self.modifiers, MODIFIER))
            design, fit = self._fit()
        return _function(self.data, self.variables, design, fit, modifier, table=False)

    def _fit(self) -> tuple[Design, Regularised]:
        design = smooth_design(self.data, self.variables, self.terms)
        return design, _solve(self.data, self.variables, design, self.penalty)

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

    def _learn(self, name: str, target: Floats, left: Floats, inputs: Sequence[str]) -> Boosted | None:
        """Adds a control that predicts `target`, if it predicts `left` too, which is scaled as residuals are."""
        boosted, predicted = cross_fit(self.data, target, inputs)
        basis = control_basis(self.data, self.variables.controls, self.terms)
        gain = Error.of(self.data, scores := left * partialled(self.root * predicted, basis))
        if not scores.sum() > max(LEAST_GAIN * gain.spread, EXACT**2):
            return None
        self._add(name, predicted)
        self.variables = replace(self.variables, controls=(*self.variables.controls, name))
        return boosted

    def _learn_modifier(self, design: Design, fit: Regularised) -> Boosted | None:
        """The covariance of the first stage with what the curves alone leave is where the effect differs."""
        start = width(each for each in design.products if len(each) == 1)
        surfaces = evaluate(design.products, self.data.values)[:, start:] @ fit.coefficients[start:]
        left = fit.residual + partialled(self.root * surfaces, design.controls)
        first_stage = fit.fitted[:, 0] / self.root / np.linalg.norm(fit.fitted[:, 0])
        return self._learn(MODIFIER, first_stage * left / self.root, first_stage * fit.residual, self.modifiers)


def _solve(data: Data, variables: Variables, design: Design, penalty: float | None) -> Regularised:
    column, root = data.columns[variables.outcome], np.sqrt(data.weight)
    outcome = root * (data.values[column.name] - column.centre) / column.spread
    terms = root[:, None] * evaluate(design.products, data.values)
    return regularised(data, outcome, terms, design.blocks, design.instruments, design.controls, penalty)


def _function(
    data: Data, variables: Variables, design: Design, fit: Regularised, modifier: Boosted | None, table: bool
) -> StructuralFunction:
    spread, moments = data.columns[variables.outcome].spread, design.instruments.shape[1]
    curves = np.sqrt(data.weight)[:, None] * evaluate([at for at in design.products if len(at) == 1], data.values)
    bias = fit.bias[:, : curves.shape[1]]
    tested = variables.confounded and moments > 0 and np.linalg.norm(fit.residual) > EXACT
    return StructuralFunction(
        data=data,
        products=design.products,
        modifier=modifier,
        coefficients=spread * fit.coefficients,
        bias=spread * fit.bias,
        scores=spread * fit.scores,
        moves=fit.moves,
        penalty=float(fit.penalties[1]) if len(fit.penalties) > 1 else 0.0,
        doubt=spread * float(np.sqrt(np.abs(np.sum(bias @ (curves.T @ curves) * bias)))),
        weak=fit.weak,
        rejected=bool(
            tested and hansen(design.instruments, fit.residual, data) > special.chdtri(moments, FALSE_ALARMS)
        ),
        table=table,
    )
