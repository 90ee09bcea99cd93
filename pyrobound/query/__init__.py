"""Causal questions: means of expressions in potential outcomes, and arithmetic on those."""

from pyrobound.query.curves import distribution_function, survival_curve
from pyrobound.query.expressions import Along, Apply, Expression, Var, evaluate, maximum, minimum, summands, variables
from pyrobound.query.means import Combined, Comparison, E, Mean, P, Query
from pyrobound.query.quantiles import Quantile, quantile

__all__ = [
    "Along",
    "Apply",
    "Combined",
    "Comparison",
    "E",
    "Expression",
    "Mean",
    "P",
    "Quantile",
    "Query",
    "Var",
    "distribution_function",
    "evaluate",
    "maximum",
    "minimum",
    "quantile",
    "summands",
    "survival_curve",
    "variables",
]
