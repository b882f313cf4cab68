"""Read what `paddle.save` wrote, without running any of it.

A name in a pickle is never imported: each allowed one maps to a stand-in here, and arrays are rebuilt from their bytes.
"""

import collections
import os
import pickle
from typing import Any

import numpy as np

from trainer.errors import ConfigError

NAME_TABLE = "StructuredToParameterName@@"
_SLICE_TABLE = "UnpackBigParamInfor@@"
_PLAIN = (type(None), bool, int, float, str, bytes, np.number, np.bool_)


def load_pickle(path: str | os.PathLike) -> Any:
    """Read-only NumPy arrays and plain values. A state dict's table of generated names stays, under `NAME_TABLE`."""
    return _load(path, _Unpickler)


def load_attributes(path: str | os.PathLike) -> dict[str, Any]:
    """The numbers, flags and strings among the attributes of a pickled object, whatever its class was."""
    attributes = _load(path, _AttributeUnpickler)
    if not isinstance(attributes, dict):
        raise ConfigError(f"{path} does not hold an object with attributes")
    return attributes


class _Refused(Exception):
    pass


class _StandIn:
    """Keeps what the pickle would have built an object from."""

    arguments: tuple = ()
    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Dtype(_StandIn):
    def resolve(self) -> np.dtype:
        dtype = np.dtype(self.state[1] + self.arguments[0])
        if dtype.kind not in "biufc":
            raise _Refused(f"an array of {dtype}")
        return dtype


class _Array(_StandIn):
    def resolve(self) -> np.ndarray:
        _, shape, dtype, is_fortran, data = self.state
        return _from_buffer(data, dtype, shape, "F" if is_fortran else "C").arguments[0]


class _Ready(_StandIn):
    pass


class _GeneratorState(_StandIn):
    pass


def _from_buffer(data: bytes, dtype: _Dtype, shape: tuple[int, ...], order: Any) -> _Ready:
    return _Ready(np.frombuffer(data, dtype.resolve()).reshape(shape, order=order))


def _dense_tensor(source: str, names: dict[str, Any]) -> Any:
    """Paddle pickles a DenseTensor as eval("data", {"data": array})."""
    if source != "data":
        raise _Refused("builtins.eval")
    return names["data"]


_ALLOWED: dict[str, Any] = {
    "builtins.bytes": lambda: b"",
    "builtins.eval": _dense_tensor,
    "builtins.tuple": tuple,
    "_codecs.encode": lambda text, _: text.encode("latin-1"),
    "collections.OrderedDict": collections.OrderedDict,
    "numpy.dtype": _Dtype,
    "numpy.ndarray": _Array,
    "numpy.core.multiarray._reconstruct": _Array,
    "numpy.core.multiarray.scalar": lambda dtype, data: np.frombuffer(data, dtype.resolve())[0],
    "numpy.core.numeric._frombuffer": _from_buffer,
    "paddle.base.libpaddle.GeneratorState": _GeneratorState,
}
_OTHER_SPELLINGS = {"__builtin__": "builtins", "numpy._core": "numpy.core", "paddle.fluid": "paddle.base"}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        for other, usual in _OTHER_SPELLINGS.items():
            module = module.replace(other, usual)
        if f"{module}.{name}" not in _ALLOWED:
            raise _Refused(f"{module}.{name}")
        return _ALLOWED[f"{module}.{name}"]

    def values(self) -> Any:
        loaded = _plain(self.load(), {})
        if isinstance(loaded, dict):
            # Protocols 2 and 3 cannot hold a large array in one piece.
            for name, cut in loaded.pop(_SLICE_TABLE, {}).items():
                loaded[name] = np.concatenate([loaded.pop(part) for part in cut["slices"]]).reshape(cut["OriginShape"])
        return loaded


class _AttributeUnpickler(_Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _StandIn

    def values(self) -> Any:
        found = {}
        for name, value in self.load().state.items():
            # An enum's member is pickled by its value or, in some Python versions, by its name.
            if isinstance(value, _StandIn) and value.arguments and isinstance(value.arguments[-1], str):
                value = value.arguments[-1].lower()
            if isinstance(value, _PLAIN):
                found[name] = value
        return found


def _load(path: str | os.PathLike, reader: type[_Unpickler]) -> Any:
    try:
        with open(path, "rb") as file:
            return reader(file).values()
    except _Refused as refused:
        raise ConfigError(
            f"{path} holds {refused!s:.200}, and only arrays and plain values are read from a pickle. "
            "If you trust the file, load it yourself and save it as safetensors."
        ) from None
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except Exception as error:  # A damaged pickle can raise almost anything.
        raise ConfigError(f"{path} is cut short, or was not written by paddle.save ({error!r:.200})") from None


def _plain(value: Any, done: dict[int, Any]) -> Any:
    """`done` keeps shared values shared, so that a small file cannot unfold into a huge one."""
    if isinstance(value, _PLAIN):
        return value
    if id(value) not in done:
        done[id(value)] = _converted(value, done)
    return done[id(value)]


def _converted(value: Any, done: dict[int, Any]) -> Any:
    if isinstance(value, _Array):
        return value.resolve()
    if isinstance(value, _Ready):
        return value.arguments[0]
    if isinstance(value, _GeneratorState):
        return _plain(value.state, done)
    if isinstance(value, dict):
        return {_plain(name, done): _plain(each, done) for name, each in value.items()}
    if not isinstance(value, list | tuple):
        raise _Refused(f"a {type(value).__name__}")
    items = [_plain(each, done) for each in value]
    # Outside a state dict, a tensor is saved as (name, array).
    if isinstance(value, tuple) and [type(each) for each in items] == [str, np.ndarray]:
        return items[1]
    return type(value)(items)
