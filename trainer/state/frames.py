"""pandas' data frames and series as arrays and lists. Nothing here imports pandas: who holds one has done that."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np


def is_frame(value: Any) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and type(value) in (pandas.DataFrame, pandas.Series)


def parts_of(frame: Any) -> dict[str, Any]:
    columns = [frame] if frame.ndim == 1 else [each for _, each in frame.items()]
    return {
        "is_series": frame.ndim == 1,
        "index_names": list(frame.index.names),
        "index": _values(frame.index),
        "columns": [(each.name, str(each.dtype), _values(each)) for each in columns],
    }


def from_parts(parts: Mapping[str, Any], current: Any, in_place: bool) -> Any:
    pandas = sys.modules["pandas"]
    index = pandas.Index(parts["index"]).set_names(parts["index_names"])
    # The name of a categorical dtype does not say which categories there are.
    known = {} if not is_frame(current) else {current.name: current.dtype} if current.ndim == 1 else current.dtypes
    columns = [
        pandas.Series(values, index, known[name] if str(known.get(name)) == dtype else dtype, name)
        for name, dtype, values in parts["columns"]
    ]
    made = columns[0] if parts["is_series"] else pandas.DataFrame({each.name: each.array for each in columns}, index)
    if in_place and type(current) is type(made):
        type(current).__init__(current, made)
        return current
    return made


def _values(column: Any) -> Any:
    is_numeric = isinstance(column.dtype, np.dtype) and column.dtype.kind in "biuf"
    return column.to_numpy() if is_numeric else column.tolist()
