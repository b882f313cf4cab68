"""Something small that changes when a value does, to find the attributes that training has changed."""

import collections
import enum
import itertools
import pickle
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import xxhash

from trainer.state import frames, values
from trainer.state.digest import digest
from trainer.state.memory import host_view
from trainer.state.model import is_parameter
from trainer.state.values import CONTAINERS, GENERATORS, SCALARS, TooLarge

_SAMPLED_NUMBERS, _SAMPLED_BYTES = 200_000, 16 << 20


def sampled(value: Any, depth: int = 0) -> Any:
    """From a sample of large containers and arrays, so that it takes no longer for more data."""
    if isinstance(value, SCALARS + (np.generic, enum.Enum)):
        return type(value), value if value == value else "nan"
    if isinstance(value, GENERATORS):
        return digest(values.generator_state(value))
    if values.is_dense_tensor(value):
        view = host_view(value)
        return (value.shape, repr(float(value.astype("float64").sum()))) if view is None else sampled(view)
    if _is_array(value):
        return _hash(value.flat[:: value.size // 4096 or 1] if value.nbytes > _SAMPLED_BYTES else value, value.shape)
    if frames.is_frame(value):
        return value.shape, [sampled(each) for each in frames.numeric_columns(value)]
    if not isinstance(value, CONTAINERS) or depth > 4:
        return None if (shared := values.shared_memory(value)) is None else sampled(shared)
    items: Any = value.values() if isinstance(value, dict) else value
    if len(value) <= _SAMPLED_NUMBERS and all(type(each) in (int, float, bool) for each in items):
        return len(value), hash(tuple(items)), hash(tuple(value)) if isinstance(value, dict) else 0
    stride = max(1, len(value) // (values.FEW_ITEMS >> 2 * min(depth, 2)))
    sample = items[::stride] if isinstance(items, list | tuple) else itertools.islice(items, 0, 4096, stride)
    return len(value), [sampled(each, depth + 1) for each in sample]


@dataclass
class WholeSignature:
    """From all of one value, within a limit like an `Encoder`'s. pickle only does the walking, since it is quick."""

    limit: float
    count_arrays: bool
    # Says of a tensor's address that it is saved elsewhere.
    is_foreign: Callable[[int], bool]
    # Says of an object that its attributes are part of the value.
    looks_inside: Callable[[Any], bool]
    _hasher: Any = field(default_factory=xxhash.xxh3_64)

    def of(self, value: Any) -> int | None:
        """None if `value` is past the limit, or holds itself."""
        try:
            self._spend(len(value) * values.ITEM_BYTES if isinstance(value, CONTAINERS) else 0)
            _Walker(self).dump(value)
        except (TooLarge, RecursionError, ValueError):
            return None
        return self._hasher.intdigest()

    def write(self, piece: bytes) -> None:
        self._spend(len(piece))
        self._hasher.update(piece)

    def summary(self, value: Any) -> Any:
        """For what is none of Python's own scalars and containers."""
        # It is these calls that take the time.
        self._spend(values.ARRAY_BYTES)
        if isinstance(value, np.generic | enum.Enum):
            return str(value)
        if values.is_dense_tensor(value):
            if self.is_foreign(value.data_ptr()):
                return id(value)
            # An update moves all of a weight, and a teacher's may be large.
            if is_parameter(value) or (view := host_view(value)) is None:
                return sampled(value)
            value = view
        if _is_array(value):
            self._spend(self.count_arrays * value.nbytes)
            return _hash(value, value.shape)
        if frames.is_frame(value) or (type(value) is np.ndarray and value.dtype.kind == "O"):
            self._spend(value.size * values.ITEM_BYTES)
            return frames.parts_of(value) if frames.is_frame(value) else value.tolist()
        if isinstance(value, dict | list | tuple | collections.deque):
            return list(dict.items(value) if isinstance(value, dict) else value)
        return values.attributes_of(value) if self.looks_inside(value) else sampled(value) or id(value)

    def _spend(self, size: int) -> None:
        self.limit -= size
        if self.limit < 0:
            raise TooLarge


class _Walker(pickle.Pickler):
    def __init__(self, signature: WholeSignature) -> None:
        super().__init__(signature, pickle.HIGHEST_PROTOCOL)
        # Without a memo, equal values give equal bytes whether or not they are one object.
        self.fast, self._summary = True, signature.summary

    def reducer_override(self, value: Any) -> Any:
        return NotImplemented if value is repr else (repr, (self._summary(value),))


def _is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) and not isinstance(value, np.memmap) and not value.dtype.hasobject


def _hash(array: np.ndarray, shape: tuple[int, ...]) -> tuple[tuple[int, ...], int]:
    return shape, xxhash.xxh3_64_intdigest(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
