"""Bounds on causal effects under hidden confounding, from a Pyro model and data."""

from pyrobound import infer
from pyrobound.api import bound, compile, graph
from pyrobound.assumptions import Additive, Keep, Linear, Lipschitz, Mismeasured, Monotone, Range, Selected, Sensitivity
from pyrobound.data import Study
from pyrobound.graph.mixed import Graph
from pyrobound.query import E, P, Var
from pyrobound.query.shorthands import ace, att, cde, dose_response, late, nde, nie, path_effect, pn, pns, ps
from pyrobound.report.bounds import Bounds, Refuted
from pyrobound.report.table import BoundsTable
from pyrobound.solution import Interval
from pyrobound.tables import ladder, sweep

__all__ = [
    "Additive",
    "Bounds",
    "BoundsTable",
    "E",
    "Graph",
    "Interval",
    "Keep",
    "Linear",
    "Lipschitz",
    "Mismeasured",
    "Monotone",
    "P",
    "Range",
    "Refuted",
    "Selected",
    "Sensitivity",
    "Study",
    "Var",
    "ace",
    "att",
    "bound",
    "cde",
    "compile",
    "dose_response",
    "graph",
    "infer",
    "ladder",
    "late",
    "nde",
    "nie",
    "path_effect",
    "pn",
    "pns",
    "ps",
    "sweep",
]
