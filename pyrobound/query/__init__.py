"""Causal questions: means of expressions in potential outcomes, and arithmetic on those."""

from pyrobound.query.expressions import Along, Apply, Expression, Var, evaluate, maximum, minimum, summands, variables
from pyrobound.query.means import Combined, Comparison, E, Mean, P, Query

__all__ = [
    "Along",
    "Apply",
    "Combined",
    "Comparison",
    "E",
    "Expression",
    "Mean",
    "P",
    "Query",
    "Var",
    "evaluate",
    "maximum",
    "minimum",
    "summands",
    "variables",
]
