"""Nested Python state as JSON plus arrays, and back with the same types. Decoding never runs code."""

import base64
import collections
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from checkpoint.errors import DamagedCheckpoint, SaveFailed
from checkpoint.tensors import DTYPE_CODES

MAX_DEPTH = 100
_TAG = "__type__"
_SEQUENCES: dict[str, type] = {"tuple": tuple, "set": set, "frozenset": frozenset}


class TensorArray(np.ndarray):
    """An array that stands for a framework's tensor, and should become one again."""


def encode(value: Any, arrays: dict[str, np.ndarray], path: str = "", depth: int = 0) -> Any:
    """`value` as plain JSON values. Arrays go into `arrays`, under names made from their paths."""

    def inner(child: Any, name: object) -> Any:
        return encode(child, arrays, f"{path}/{name}" if path else str(name), depth + 1)

    if depth > MAX_DEPTH:
        raise SaveFailed(f"cannot save {path:.100}: it is nested more than {MAX_DEPTH} levels deep")
    if isinstance(value, np.ndarray | np.generic) and value.dtype in DTYPE_CODES:
        while path in arrays:
            path += "'"
        arrays[path] = np.asarray(value)
        kind = "tensor" if isinstance(value, TensorArray) else "array" if isinstance(value, np.ndarray) else "scalar"
        return {_TAG: kind, "value": path}
    if isinstance(value, float) and not math.isfinite(value):
        return {_TAG: "float", "value": repr(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, bytes):
        return {_TAG: "bytes", "value": base64.b64encode(value).decode()}
    if isinstance(value, Mapping):
        if type(value) is not collections.Counter and all(type(name) is str and name != _TAG for name in value):
            return {name: inner(child, name) for name, child in value.items()}
        pairs = [[inner(name, "key"), inner(child, name)] for name, child in value.items()]
        return {_TAG: "counter" if type(value) is collections.Counter else "dict", "value": pairs}
    if isinstance(value, list | tuple | set | frozenset | collections.deque):
        ordered = sorted(value, key=repr) if isinstance(value, set | frozenset) else value
        items = [inner(child, index) for index, child in enumerate(ordered)]
        if isinstance(value, list):
            return items
        if isinstance(value, collections.deque):
            return {_TAG: "deque", "value": items, "maxlen": value.maxlen}
        return {_TAG: next(name for name, kind in _SEQUENCES.items() if isinstance(value, kind)), "value": items}
    raise SaveFailed(
        f"cannot save {path}, a {type(value).__name__}: checkpoints hold no pickles. "
        "Have state_dict() return numbers, text, bytes, arrays, tensors, and lists or dicts of those."
    )


def decode(document: Any, read_array: Callable[[str], np.ndarray], where: object) -> Any:
    def inner(value: Any) -> Any:
        if isinstance(value, list):
            return [inner(child) for child in value]
        if not isinstance(value, dict):
            return value
        if _TAG not in value:
            return {name: inner(child) for name, child in value.items()}
        kind, content = value[_TAG], value["value"]
        if kind in ("array", "tensor", "scalar"):
            array = read_array(content)
            return array.view(TensorArray) if kind == "tensor" else array[()] if kind == "scalar" else array
        if kind == "float":
            return float(content)
        if kind == "bytes":
            return base64.b64decode(content)
        if kind == "deque":
            return collections.deque(inner(content), value["maxlen"])
        if kind in ("dict", "counter"):
            pairs = dict(inner(content))
            return pairs if kind == "dict" else collections.Counter(pairs)
        return _SEQUENCES[kind](inner(content))

    try:
        return inner(document)
    except (KeyError, TypeError, ValueError, OverflowError, RecursionError) as error:
        raise DamagedCheckpoint(f"{where} holds a value that cannot be decoded: {error!r:.200}") from None
