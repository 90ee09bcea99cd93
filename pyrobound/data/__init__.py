"""Validated, frozen data: how each column is read, and the distinct rows with their weights."""

from pyrobound.data.columns import Column, Floats, Ints, Kind, quantiles
from pyrobound.data.sorting import distinct
from pyrobound.data.streams import stream
from pyrobound.data.studies import Sample, Study
from pyrobound.data.table import Data, Values, digest
from pyrobound.data.units import Units

__all__ = [
    "Column",
    "Data",
    "Floats",
    "Ints",
    "Kind",
    "Sample",
    "Study",
    "Units",
    "Values",
    "digest",
    "distinct",
    "quantiles",
    "stream",
]
