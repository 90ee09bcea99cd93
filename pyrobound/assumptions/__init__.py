"""What the user is willing to assume beyond the graph. Each assumption adds to one record of restrictions."""

from pyrobound.assumptions.confounding import Sensitivity
from pyrobound.assumptions.equations import Additive, Keep, Linear, Polynomial
from pyrobound.assumptions.records import Censored, Mismeasured, MissingAtRandom, Selected
from pyrobound.assumptions.restrictions import (
    ANY,
    About,
    Assumption,
    Compared,
    Ends,
    OfEquation,
    Range,
    Restrictions,
    VectorNamed,
    restrictions_of,
)
from pyrobound.assumptions.shapes import Lipschitz, Monotone, Sloped

__all__ = [
    "ANY",
    "About",
    "Additive",
    "Assumption",
    "Censored",
    "Compared",
    "Ends",
    "Keep",
    "Linear",
    "Lipschitz",
    "Mismeasured",
    "MissingAtRandom",
    "Monotone",
    "OfEquation",
    "Polynomial",
    "Range",
    "Restrictions",
    "Selected",
    "Sensitivity",
    "Sloped",
    "VectorNamed",
    "restrictions_of",
]
