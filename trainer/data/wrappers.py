"""Tell datasets from other objects, and find those that a dataset wraps."""

import contextlib
import functools
import inspect
import io
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import paddle

from trainer.state.roles import is_installed

_NO_DATASETS = (str, bytes, list, tuple, set, Mapping, np.ndarray, paddle.Tensor, paddle.nn.Layer, io.IOBase, type)


def length_of(dataset: Any) -> int | None:
    try:
        return len(dataset)
    except (TypeError, ValueError, RuntimeError, NotImplementedError):
        return None


def is_instance(value: Any, classes: str) -> bool:
    """`isinstance` for the dotted names in `classes`, without importing their libraries."""
    names = (each.rpartition(".") for each in classes.split())
    return any(isinstance(value, getattr(sys.modules.get(module), name, ())) for module, _, name in names)


def is_users(value: Any) -> bool:
    """Whether `value` holds a program's own data and settings, unlike a library's client, bar or handle."""
    is_ours = any(base.__module__.startswith("trainer.") for base in type(value).__mro__)
    if is_ours or isinstance(value, paddle.nn.Layer):
        return False
    is_namespace = is_instance(value, "types.SimpleNamespace argparse.Namespace")
    return is_namespace or hasattr(type(value), "__dataclass_fields__") or not is_installed(type(value).__module__)


def is_dataset(value: Any) -> bool:
    if isinstance(value, paddle.io.Dataset | paddle.io.DataLoader):
        return True
    if is_instance(value, "datasets.Dataset datasets.IterableDataset datasets.iterable_dataset._BaseExamplesIterable"):
        return True
    can_be_read = hasattr(type(value), "__getitem__") or hasattr(type(value), "__iter__")
    return can_be_read and not isinstance(value, _NO_DATASETS) and is_users(value)


def is_stream(dataset: Any) -> bool:
    """Whether it is read by iterating, not by index."""
    if isinstance(dataset, paddle.io.IterableDataset):
        return True
    return hasattr(dataset, "__iter__") and not (hasattr(dataset, "__getitem__") and length_of(dataset) is not None)


def attributes_of(thing: Any) -> dict[str, Any]:
    """What an object holds; for a function, its defaults and the variables that it closes over."""
    if isinstance(thing, functools.partial):
        return {
            "function": thing.func,
            **{f"argument {n}": each for n, each in enumerate(thing.args)},
            **thing.keywords,
        }
    if isinstance(thing, types.MethodType):
        return {"function": thing.__func__, "self": thing.__self__}
    if isinstance(thing, types.FunctionType):
        parameters = inspect.signature(thing, follow_wrapped=False).parameters.values()
        found = {each.name: each.default for each in parameters if each.default is not each.empty}
        for name, cell in zip(thing.__code__.co_freevars, thing.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # The variable has no value yet.
                found[name] = cell.cell_contents
        return found
    kind: type = type(thing)
    slots = {name: getattr(thing, name, None) for name in _slots(kind)}
    return {**slots, **getattr(thing, "__dict__", {})}


def held_by(dataset: Any, stop_at: Callable[[Any], bool] = lambda _: False) -> Iterator[Any]:
    """`dataset` and the objects that it holds, at any depth and each once. It does not look into `stop_at`s."""
    found, seen = [dataset], {id(dataset)}
    for thing in found:
        yield thing
        if stop_at(thing) or is_instance(thing, "datasets.Dataset datasets.IterableDataset"):
            continue
        inner: Any = ()
        if isinstance(thing, list | tuple | dict):
            inner = thing.values() if isinstance(thing, dict) else thing
            # Anything else that long holds rows.
            inner = inner if len(thing) <= 16 or is_dataset(next(iter(inner))) else ()
        elif is_dataset(thing) or is_users(thing) or isinstance(thing, functools.partial | types.FunctionType):
            inner = attributes_of(thing).values()
        new = {id(each): each for each in inner if id(each) not in seen}
        seen.update(new)
        found += new.values()


def epoch_listeners(dataset: Any) -> list[Any]:
    """The outermost datasets that have `set_epoch`. Each passes it on itself."""

    def listens(thing: Any) -> bool:
        return (thing is dataset or is_dataset(thing)) and callable(getattr(thing, "set_epoch", None))

    return list(filter(listens, held_by(dataset, stop_at=listens)))


@functools.lru_cache(maxsize=512)
def _slots(kind: type) -> list[str]:
    members = (each for base in kind.__mro__ for each in vars(base).items())
    return [name for name, each in members if isinstance(each, types.MemberDescriptorType) and name[:2] != "__"]
