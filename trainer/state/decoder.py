"""Make a value again from what `Encoder` has made of it."""

import collections
import contextlib
import copy
import datetime
import enum
import functools
import itertools
import random
import time
import types
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import paddle

from checkpoint.tree import TensorArray
from trainer.state import frames, values
from trainer.state.encoder import FACTORIES
from trainer.state.memory import assign, misfit, to_tensor
from trainer.state.model import LAYER_INTERNALS
from trainer.state.references import References, find_class, find_function
from trainer.state.values import CONTAINERS, GENERATORS, KIND, NotPlain

_CLOCKS: dict[str, Callable[[], Any]] = {
    "date": datetime.datetime.now,
    "zoned date": functools.partial(datetime.datetime.now, datetime.timezone.utc),
    "since 1970": time.time,
    "counter": time.perf_counter,
}
_BIT_GENERATORS = ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")


@dataclass
class Decoder:
    """Raises `NotPlain` for a name that this program does not have."""

    references: References = field(default_factory=References)
    # As for the `Encoder`.
    parts: Sequence[Any] = ()

    def decode(self, saved: Any, current: Any = None, in_place: bool = False) -> Any:
        """The value that `saved` stands for. With `in_place` that is `current`, filled, wherever it can be."""
        if isinstance(saved, TensorArray):
            if in_place and isinstance(current, paddle.Tensor) and not misfit(current, saved):
                assign([(current, np.asarray(saved))])
                return current
            return to_tensor(np.array(saved))
        if isinstance(saved, np.ndarray):
            return _array(saved, current if in_place else None)
        if isinstance(saved, dict):
            return self._named(saved) if "__name__" in saved else self._tagged(saved, current, in_place)
        if not isinstance(saved, CONTAINERS):
            return saved
        earlier = itertools.chain(current if isinstance(current, list | tuple) else (), itertools.repeat(None))
        items = [self._item(each, was, in_place) for each, was in zip(saved, earlier, strict=False)]
        made = collections.deque(items, saved.maxlen) if isinstance(saved, collections.deque) else type(saved)(items)
        return _filled(current, made) if in_place else made

    def _item(self, saved: Any, current: Any, in_place: bool) -> Any:
        return self.decode(saved, current, in_place and isinstance(current, GENERATORS))

    def _named(self, saved: dict[str, Any]) -> Any:
        name, value = saved["__name__"], self.decode(saved["value"])
        match saved[KIND]:
            case "id":
                return id(self.references[name])
            case "detached":
                return self.references[name].detach()
            case "class":
                return find_class(name)
            case "function":
                return find_function(name, *value)
            case "method":
                return types.MethodType(find_function(name, [], None), value)
            case "partial":
                return functools.partial(value[0], *value[1], **dict(value[2]))
        return self.references[name]

    def _tagged(self, saved: dict[str, Any], current: Any, in_place: bool) -> Any:
        kind, value = saved[KIND], saved["value"]
        match kind:
            case "given":
                return current
            case "filled":
                first = self.parts[saved["number"]] if saved["number"] < len(self.parts) else None
                return self.decode(value, first, in_place=True)
            case "clock":
                return current or _CLOCKS[value]()
            case "log":
                return FACTORIES[value]() if current is None else current
            case "path":
                return Path(value)
            case "object":
                return self._object(saved, current, in_place)
            case "layer":
                return self._layer(saved, current)
            case "enum":
                return type(current)[value] if isinstance(current, enum.Enum) else saved.get("text", current)
            case "list":
                return self.decode(value.tolist(), current, in_place)
            case "set" | "frozenset":
                return _filled(current if in_place else None, FACTORIES[kind](self.decode(value)))
            case "count":
                return itertools.count(*value)
            case "Generator" | "RandomState" | "Random":
                return _generator(kind, value, current if in_place else None)
            case "leaf":
                tensor = self.decode(value, current, in_place)
                tensor.stop_gradient = False
                return tensor
            case "array":
                items = np.fromiter(self.decode(value), object).astype(saved["dtype"])
                return _array(items.reshape(saved["shape"]), current if in_place else None)
            case "frame":
                return frames.from_parts(self.decode(value), current, in_place)
            case "shared":
                if (memory := values.shared_memory(current)) is None or memory.shape != value.shape:
                    raise NotPlain
                np.copyto(memory, value)
                return current
        return self._dict(saved, current, in_place)

    def _dict(self, saved: dict[str, Any], current: Any, in_place: bool) -> Any:
        kind, value, factory = saved[KIND], saved["value"], saved["__factory__"]
        earlier = copy.copy(current) if isinstance(current, dict) else {}
        if isinstance(current, dict) and (in_place or type(current).__name__ == kind):
            filled = current if in_place else copy.copy(current)
        elif kind == "defaultdict":
            filled = collections.defaultdict()
            with contextlib.suppress(NotPlain):
                filled.default_factory = self._named(factory) if isinstance(factory, dict) else FACTORIES.get(factory)
        else:
            filled = {"Counter": collections.Counter, "OrderedDict": collections.OrderedDict}.get(kind, dict)()
        pairs = dict(zip(value[0].tolist(), value[1].tolist(), strict=True)) if isinstance(value, list) else {}
        for key, each in value.items() if isinstance(value, dict) else value if isinstance(value, tuple) else ():
            key = self.decode(key)
            was = earlier[key] if key in earlier or getattr(earlier, "default_factory", None) else None
            pairs[key] = self._item(each, was, in_place)
        filled.clear()
        filled.update(pairs)
        return filled

    def _object(self, saved: dict[str, Any], current: Any, in_place: bool) -> Any:
        thing: Any
        kind, items = find_class(saved["__class__"]), self.decode(saved["items"], current)
        if isinstance(items, tuple):
            thing = tuple.__new__(kind, items)
        elif in_place and type(current) is kind:
            thing = current
        else:
            base = next(each for each in (dict, list, types.SimpleNamespace, object) if issubclass(kind, each))
            thing = base.__new__(kind)
        if isinstance(items, list | dict):
            type(items).clear(thing)
            type(items).__init__(thing, items)
        for name, each in saved["value"].items():
            if not name.startswith("__"):
                object.__setattr__(thing, name, self.decode(each))
        return thing

    def _layer(self, saved: dict[str, Any], current: Any) -> paddle.nn.Layer:
        """`current` is kept if it is of that class, since an event that a resume repeats may have made it."""
        layer, kind = current, find_class(saved["__class__"])
        if not issubclass(kind, paddle.nn.Layer):
            raise NotPlain
        if type(layer) is not kind:
            paddle.nn.Layer.__init__(layer := object.__new__(kind))
        for name, each in saved["value"].items():
            if name == "training" or not (name in LAYER_INTERNALS or callable(getattr(kind, name, None))):
                vars(layer)[name] = self.decode(each)
        children = {name: self._layer(each, layer._sub_layers.get(name)) for name, each in saved["layers"].items()}
        layer._sub_layers.clear()
        layer._sub_layers.update(children)
        return layer


def _array(saved: np.ndarray, current: Any) -> np.ndarray:
    fits = isinstance(current, np.ndarray) and (current.shape, current.dtype) == (saved.shape, saved.dtype)
    if not (fits and current.flags.writeable):
        return saved.copy()
    np.copyto(current, saved)
    return current


def _filled(current: Any, made: Any) -> Any:
    """`current` with the items of `made`, if it can take them."""
    if not (isinstance(current, list | set | collections.deque) and type(current) is type(made)):
        return made
    current.clear()
    (current.update if isinstance(current, set) else current.extend)(made)
    return current


def _generator(kind: str, state: Any, current: Any) -> Any:
    if kind == "Random":
        current = current if isinstance(current, random.Random) else random.Random()
        current.setstate((state[0], tuple(state[1].tolist()), state[2]))
        return current
    if type(current).__name__ != kind:
        name = _BIT_GENERATORS[_BIT_GENERATORS.index(state["bit_generator"])]
        current = getattr(np.random, kind)(getattr(np.random, name)(0))
    if kind == "Generator":
        current.bit_generator.state = state
    else:
        current.set_state(state)
    return current
