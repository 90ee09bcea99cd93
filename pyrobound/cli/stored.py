"""Files whose columns have types: Stata and Parquet."""

from __future__ import annotations

import struct
from pathlib import Path

import pandas as pd

from pyrobound.cli.header import tidy

ValueLabels = dict[int, str]


def read_stata(path: Path) -> tuple[pd.DataFrame, dict[str, ValueLabels]]:
    """The columns as codes, since Stata itself computes with those, and the value labels of each that has some."""
    try:
        with pd.read_stata(path, convert_categoricals=False, iterator=True) as reader:
            cells, sets = reader.read(), reader.value_labels()
            # pandas has no public way to say which set a column uses, and refuses to apply one that repeats a label.
            used = dict(zip(cells.columns, reader._lbllist, strict=True))
    except (ValueError, KeyError, struct.error, StopIteration) as error:
        raise ValueError(f"{path.name} is not a Stata file that can be read ({error}). Save it again.") from None
    return cells, {
        tidy(name): {int(code): tidy(label) for code, label in sets[own].items()}
        for name, own in used.items()
        if own in sets
    }


def read_parquet(path: Path) -> pd.DataFrame:
    """Each column by its Arrow type. pandas cannot read back every type that it notes in the file."""
    from pyarrow import ArrowException, parquet

    try:
        table = parquet.read_table(path)
        cells = table.to_pandas(ignore_metadata=True, integer_object_nulls=True)
    except ArrowException as error:
        raise ValueError(f"{path.name} is not a Parquet file that can be read ({error}). Save it again.") from None
    for index in (table.schema.pandas_metadata or {}).get("index_columns", ()):
        if isinstance(index, str) and index.startswith("__index_level_"):
            del cells[index]
        elif isinstance(index, dict) and index["name"] and index["name"] not in cells:
            cells.insert(0, index["name"], range(index["start"], index["stop"], index["step"]))
    return cells
