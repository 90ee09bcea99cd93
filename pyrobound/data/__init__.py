"""Validated, frozen data: how each column is read, and the distinct rows with their weights."""

from pyrobound.data.columns import Column, Floats, Ints, Kind
from pyrobound.data.streams import stream
from pyrobound.data.table import Data, Values, distinct, read_data

__all__ = ["Column", "Data", "Floats", "Ints", "Kind", "Values", "distinct", "read_data", "stream"]
