"""pandas' data frames and series as arrays and lists. Nothing here imports pandas: who holds one has done that."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np


def is_frame(value: Any) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and type(value) in (pandas.DataFrame, pandas.Series)


def numeric_columns(frame: Any) -> list[np.ndarray]:
    return [each.to_numpy() for each in _columns(frame) if _kind(each) in "biuf"]


def parts_of(frame: Any) -> dict[str, Any]:
    return {
        "is_series": frame.ndim == 1,
        "index": (frame.index.name, _encode(frame.index)),
        "columns": {each.name: _encode(each) for each in _columns(frame)},
        "attrs": frame.attrs,
    }


def comes_back(frame: Any, parts: Mapping[str, Any]) -> bool:
    """Whether `from_parts` gives its equal, which for one with several levels or a time zone it may not."""
    testing = sys.modules["pandas"].testing
    check = testing.assert_series_equal if frame.ndim == 1 else testing.assert_frame_equal
    try:
        check(from_parts(parts, None, False), frame, check_exact=True)
    except (AssertionError, TypeError, ValueError):
        return False
    return True


def from_parts(parts: Mapping[str, Any], current: Any, in_place: bool) -> Any:
    pandas = sys.modules["pandas"]
    name, values = parts["index"]
    index = pandas.Index(_decode(*values), name=name, tupleize_cols=False)
    columns = {name: _decode(*values).set_axis(index).rename(name) for name, values in parts["columns"].items()}
    made = next(iter(columns.values())) if parts["is_series"] else pandas.DataFrame(columns, index)
    if in_place and type(current) is type(made):
        type(current).__init__(current, made)
        made = current
    made.attrs = parts["attrs"]
    return made


def _columns(frame: Any) -> list[Any]:
    return [frame] if frame.ndim == 1 else [each for _, each in frame.items()]


def _kind(column: Any) -> str:
    return column.dtype.kind if isinstance(column.dtype, np.dtype) else "O"


def _encode(column: Any) -> tuple[str, Any]:
    if (dtype := str(column.dtype)) == "category":
        return dtype, (column.array.codes, _encode(column.dtype.categories), column.dtype.ordered)
    if _kind(column) in "mM":
        return dtype, column.to_numpy().view(np.int64)
    return dtype, column.to_numpy() if _kind(column) in "biuf" else column.tolist()


def _decode(dtype: str, values: Any) -> Any:
    pandas = sys.modules["pandas"]
    if dtype == "category":
        codes, categories, ordered = values
        return pandas.Series(pandas.Categorical.from_codes(codes, pandas.Index(_decode(*categories)), ordered))
    return pandas.Series(values.view(dtype)) if isinstance(values, np.ndarray) else pandas.Series(values, dtype=dtype)
