"""Notice a write to a tensor just before it happens.

Between a snapshot and the next update the writer reads live memory, and users' code runs: callbacks, and the model's
forward pass. Paddle's ways to change a tensor in place all pass through a method of `Tensor` or a function of `_C_ops`,
so for that time these are wrapped, and a tensor that is about to change is copied first.
"""

import bisect
import functools
from collections.abc import Callable
from typing import Any

import paddle
from paddle import _C_ops, _legacy_C_ops

# Beside the in-place methods, whose names end in an underscore: those that write, or hand out the memory.
_OTHER_METHODS = ("set_value", "__setitem__", "get_tensor", "value", "data_ptr", "__dlpack__", "_share_buffer_to")
# These only read their later arguments, as when a callback averages the weights into tensors of its own.
_WRITE_FIRST_ONLY = {"add_", "subtract_", "multiply_", "divide_", "lerp_", "scale_"}

_address_of = paddle.Tensor.data_ptr
_active: list["WriteGuard"] = []


class WriteGuard:
    def __init__(self, regions: list[tuple[int, int, Callable[[], None]]]) -> None:
        """Each region is an address, a size, and what to call before anything in it is written."""
        self._regions = sorted(regions, key=lambda region: region[0])
        self._starts = [region[0] for region in self._regions]
        if not _active:
            for owner, name, _, wrapped in _entry_points():
                setattr(owner, name, wrapped)
        _active.append(self)

    def lift(self) -> None:
        _active.remove(self)
        if not _active:
            for owner, name, original, _ in _entry_points():
                setattr(owner, name, original)

    def before_write(self, address: int) -> None:
        index = bisect.bisect_right(self._starts, address) - 1
        if index >= 0:
            start, size, protect = self._regions[index]
            if address < start + size:
                protect()


def _announce(value: Any) -> None:
    if isinstance(value, list | tuple):
        for each in value:
            _announce(each)
    elif isinstance(value, paddle.Tensor) and value.is_dense() and value._is_initialized():
        for guard in _active:
            guard.before_write(_address_of(value) or 0)


def _announcing(function: Callable, first_only: bool) -> Callable:
    @functools.wraps(function)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        _announce(args[:1] if first_only and args else (*args, *kwargs.values()))
        return function(*args, **kwargs)

    return wrapped


@functools.cache
def _entry_points() -> list[tuple[Any, str, Callable, Callable]]:
    points = []
    for owner in (paddle.Tensor, _C_ops, _legacy_C_ops):
        is_method = owner is paddle.Tensor
        for name, function in list(vars(owner).items()):
            in_place = name.endswith("_") and not name.endswith("__")
            if callable(function) and (in_place or (is_method and name in _OTHER_METHODS)):
                points.append((owner, name, function, _announcing(function, is_method or name in _WRITE_FIRST_ONLY)))
    return points
