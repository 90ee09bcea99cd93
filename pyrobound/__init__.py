"""Bounds on causal effects under hidden confounding, from a Pyro model and data."""

from pyrobound import infer
from pyrobound.api import bound, compile, graph
from pyrobound.assumptions import Linear, Range
from pyrobound.graph.mixed import Graph
from pyrobound.query import E, P, Var, ace
from pyrobound.report.bounds import Bounds, Refuted
from pyrobound.solution import Interval

__all__ = [
    "Bounds",
    "E",
    "Graph",
    "Interval",
    "Linear",
    "P",
    "Range",
    "Refuted",
    "Var",
    "ace",
    "bound",
    "compile",
    "graph",
    "infer",
]
