"""The kinds of value that an attribute may hold as state, and the form that they have in a checkpoint."""

import collections
import contextlib
import ctypes
import datetime
import functools
import itertools
import random
import types
from collections.abc import Callable, Iterable
from multiprocessing.sharedctypes import SynchronizedBase
from typing import Any

import numpy as np
import paddle

SCALARS = (bool, int, float, str, bytes, type(None))
CONTAINERS = (list, tuple, set, frozenset, collections.deque, dict)
GENERATORS = (np.random.Generator, np.random.RandomState, random.Random, itertools.count)
FUNCTIONS = (types.FunctionType, types.MethodType, functools.partial)
# What can change in place, so that it matters who else holds it.
MUTABLE = (list, set, collections.deque, dict, np.ndarray, paddle.Tensor, *GENERATORS)
KIND = "__kind__"
# The keys that describe an encoded value, and are none of the user's.
TAGS = (KIND, "__factory__", "__class__", "__name__")
# A container with more items is long.
FEW_ITEMS = 64
# What an item and an array count for in a limit, beside their content.
ITEM_BYTES, ARRAY_BYTES = 16, 256


class NotPlain(Exception):
    """The value is, or holds, something that a checkpoint cannot, such as a file or a library's object."""


class TooLarge(Exception):
    """The value is past the limit that it was given."""


def kind_of(saved: Any) -> str | None:
    return saved.get(KIND) if isinstance(saved, dict) else None


def attributes_of(thing: Any) -> dict[str, Any]:
    found = dict(vars(thing)) if type(thing).__dictoffset__ else {}
    for name, slot in _slots_of(type(thing)):  # type: ignore[arg-type]
        with contextlib.suppress(AttributeError):  # It has no value yet.
            found[name] = slot.__get__(thing)
    return found


@functools.lru_cache(maxsize=512)
def _slots_of(kind: type) -> list[tuple[str, Any]]:
    members = (each for base in kind.__mro__ if "__slots__" in vars(base) for each in vars(base).items())
    return [(name, each) for name, each in members if isinstance(each, types.MemberDescriptorType)]


def items_by_place(value: Any, place: tuple = ()) -> dict[tuple, Any]:
    """What short lists, tuples and dicts hold besides numbers and text, by the keys that lead there."""
    found = {place: value} if place and not isinstance(value, SCALARS) else {}
    if isinstance(value, list | tuple | dict) and len(value) <= FEW_ITEMS and len(place) < 2:
        for key, each in value.items() if isinstance(value, dict) else enumerate(value):
            found |= items_by_place(each, (*place, key))
    return found


def mutable_parts(value: Any, depth: int = 3) -> list[Any]:
    """What can change in place within lists, tuples and dicts, in an order that every process finds."""
    found: list[Any] = []
    if depth and isinstance(value, list | tuple | dict):
        is_flat = isinstance(value, list) and len(value) > 8 and type(value[0]) is type(value[-1]) in SCALARS
        for each in () if is_flat else dict.values(value) if isinstance(value, dict) else value:
            if type(each) not in SCALARS:
                found += [each] * isinstance(each, MUTABLE) + mutable_parts(each, depth - 1)
    return found


def restarted_clock(reading: Any) -> dict[str, Any]:
    """Is decoded as a new reading of the same clock."""
    if isinstance(reading, datetime.datetime):
        return {KIND: "clock", "value": "zoned date" if reading.tzinfo else "date"}
    return {KIND: "clock", "value": "since 1970" if reading > 1e9 else "counter"}


def generator_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    if isinstance(generator, itertools.count):
        return [float(each) if "." in each else int(each) for each in repr(generator)[len("count(") : -1].split(",")]
    if isinstance(generator, random.SystemRandom):
        return None
    version, words, gauss = generator.getstate()
    return version, np.array(words, np.uint32), gauss


def shared_memory(value: Any) -> np.ndarray | None:
    """The live bytes of a `multiprocessing.Value` or `Array`."""
    # Not `isinstance`, which asks a proxy for its class.
    if issubclass(type(value), SynchronizedBase):
        value = value.get_obj()
    is_shared = issubclass(type(value), (ctypes._SimpleCData, ctypes.Array)) and hasattr(value, "_wrapper")
    return np.frombuffer(value, np.uint8) if is_shared else None


def is_dense_tensor(value: Any) -> bool:
    return isinstance(value, paddle.Tensor) and value.is_dense() and value._is_initialized()


def address_test(things: Callable[[], Iterable[Any]]) -> Callable[[int], bool]:
    """Says of an address whether a tensor among `things` lies there. They are listed at the first question."""
    addresses = functools.cache(lambda: {each.data_ptr() for each in things() if is_dense_tensor(each)})
    return lambda address: address in addresses()
