from . import discovery, estimators, graphs, infer
from .api import bound, compile, graph
from .assumptions import (
    Additive,
    Censored,
    Concave,
    Convex,
    Keep,
    Linear,
    Lipschitz,
    Mismeasured,
    MissingAtRandom,
    Monotone,
    MonotoneInstrument,
    MonotoneSelection,
    ParallelTrends,
    PartialR2,
    Polynomial,
    Range,
    Selected,
    Sensitivity,
)
from .auditing import audit
from .data import Study
from .diagrams.sufficiency import interventionally_sufficient
from .estimators import check
from .graphs.mixed import Graph
from .query import E, P, Var, distribution_function, maximum, minimum, quantile, survival_curve
from .query.shorthands import ace, att, cde, dose_response, late, nde, nie, path_effect, pn, pns, ps
from .report.bounds import Bounds, Refuted
from .report.drawing import draw
from .report.e_values import e_value
from .report.loading import load
from .report.table import BoundsTable
from .solution import Interval, Unused
from .tables import calibrate, contour, ladder, robustness, sweep

__all__ = [
    "Additive",
    "Bounds",
    "BoundsTable",
    "Censored",
    "Concave",
    "Convex",
    "E",
    "Graph",
    "Interval",
    "Keep",
    "Linear",
    "Lipschitz",
    "Mismeasured",
    "MissingAtRandom",
    "Monotone",
    "MonotoneInstrument",
    "MonotoneSelection",
    "P",
    "ParallelTrends",
    "PartialR2",
    "Polynomial",
    "Range",
    "Refuted",
    "Selected",
    "Sensitivity",
    "Study",
    "Unused",
    "Var",
    "ace",
    "att",
    "audit",
    "bound",
    "calibrate",
    "cde",
    "check",
    "compile",
    "contour",
    "discovery",
    "distribution_function",
    "dose_response",
    "draw",
    "e_value",
    "estimators",
    "graph",
    "graphs",
    "infer",
    "interventionally_sufficient",
    "ladder",
    "late",
    "load",
    "maximum",
    "minimum",
    "nde",
    "nie",
    "path_effect",
    "pn",
    "pns",
    "ps",
    "quantile",
    "robustness",
    "survival_curve",
    "sweep",
]
