"""What the user is willing to assume beyond the graph. Each assumption adds to one record of restrictions."""

from pyrobound.assumptions.confounding import Sensitivity
from pyrobound.assumptions.equations import Additive, Keep, Linear, Polynomial
from pyrobound.assumptions.partial_r2 import PartialR2
from pyrobound.assumptions.records import Censored, Mismeasured, MissingAtRandom
from pyrobound.assumptions.restrictions import (
    ANY,
    About,
    Assumption,
    Compared,
    Ends,
    MeanOrder,
    OfEquation,
    ParallelTrends,
    Range,
    Restrictions,
    Selected,
    VectorNamed,
    restrictions_of,
)
from pyrobound.assumptions.shapes import (
    Concave,
    Convex,
    Lipschitz,
    Monotone,
    MonotoneInstrument,
    MonotoneSelection,
    Sloped,
)

__all__ = [
    "ANY",
    "About",
    "Additive",
    "Assumption",
    "Censored",
    "Compared",
    "Concave",
    "Convex",
    "Ends",
    "Keep",
    "Linear",
    "Lipschitz",
    "MeanOrder",
    "Mismeasured",
    "MissingAtRandom",
    "Monotone",
    "MonotoneInstrument",
    "MonotoneSelection",
    "OfEquation",
    "ParallelTrends",
    "PartialR2",
    "Polynomial",
    "Range",
    "Restrictions",
    "Selected",
    "Sensitivity",
    "Sloped",
    "VectorNamed",
    "restrictions_of",
]
