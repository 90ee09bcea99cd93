"""A censored time, read as a missing value that has a lower limit."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np
import pandas as pd

from pyrobound.data.table import Data


def check_event(frame: pd.DataFrame, name: str, event: str) -> None:
    where = f"Censored({name!r}, event={event!r})"
    if list(frame.columns).count(event) != 1:
        raise ValueError(f"{where} needs one column named {event!r}. The columns are {list(frame.columns)}.")
    seen = frame[event][frame[name].notna()]
    if seen.isna().any():
        raise ValueError(
            f"{where} cannot tell whether {name} is exact in {seen.isna().sum()} rows, where {event} is missing. "
            f"Fill those in, or leave {name} missing there too."
        )
    if others := [value for value in seen.unique().tolist() if value not in (0, 1)]:
        raise ValueError(
            f"{where} needs a column of booleans, or of 0 and 1, and it holds {others[0]!r}. Make one that is true "
            f"where the event was seen, as in data[{event!r}] == {others[0]!r}."
        )


def with_floors(data: Data, events: Mapping[str, str], kept: Collection[str]) -> Data:
    """`events` names the event column of each time. Only the columns in `kept` remain."""
    values, floors = {name: each for name, each in data.values.items() if name in kept}, {}
    for name, event in events.items():
        if (column := data.columns[name]).labelled or not column.ordered:
            raise ValueError(f"A censored time must be a number, and {name!r} is {column.describe()}. Convert it.")
        censored, times = data.values[event] == 0, data.values[name]
        floors[name] = np.where(censored & ~np.isnan(times), times, -np.inf)
        values[name] = np.where(censored, np.nan, times)
    return replace(data, columns={name: data.columns[name] for name in values}, values=values, floors=floors)
