"""Copy an attribute's value into a form that `checkpoint.tree` can store."""

import collections
import dis
import enum
import functools
import random
import types
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import paddle

from checkpoint.tensors import DTYPE_CODES
from checkpoint.tree import TensorArray
from trainer.choices import Choice
from trainer.state import frames, values
from trainer.state.memory import size_in_bytes, to_array
from trainer.state.model import LAYER_INTERNALS, is_parameter
from trainer.state.references import References, is_plain_layer, name_of_class, name_of_function
from trainer.state.roles import is_plain_class
from trainer.state.values import ARRAY_BYTES, CONTAINERS, GENERATORS, ITEM_BYTES, KIND, SCALARS, NotPlain, TooLarge

# For what a dataset or collator holds. Elsewhere arrays have no limit, and this is that of everything else.
MOST_BYTES = 16 << 20
FACTORIES = {each.__name__: each for each in (*SCALARS[:-1], *CONTAINERS, collections.Counter, collections.OrderedDict)}


@dataclass
class Encoder:
    """Makes copies of at most `limit` bytes in all."""

    limit: float
    count_arrays: bool
    # Says of a tensor's address that it is saved elsewhere.
    is_foreign: Callable[[int], bool] = lambda _: False
    # Says of an object that it is saved as its class's name and its attributes.
    can_remake: Callable[[Any], bool] = lambda _: False
    references: References = field(default_factory=References)
    # `items_by_place` and `mutable_parts` of the first value: what a new process has too.
    given: Mapping[tuple, Any] = field(default_factory=dict)
    parts: Sequence[Any] = ()
    # The ids of the objects that are to be made again.
    objects: set[int] = field(default_factory=set)
    # Whether anything has been saved by its name.
    has_names: bool = False

    def encode(self, value: Any, place: tuple = ()) -> Any:
        try:
            encoded = self._encode(value, place)
        except NotPlain:
            if self.given.get(place) is not value:
                raise
            return {KIND: "given", "value": None}
        # Others may hold it too, so it is filled and not replaced.
        if isinstance(value, values.MUTABLE) and id(value) in self._numbers and values.kind_of(encoded) != "reference":
            return {KIND: "filled", "number": self._numbers[id(value)], "value": encoded}
        return encoded

    def encode_layer(self, layer: paddle.nn.Layer, place: tuple = ()) -> dict[str, Any]:
        """One without weights, buffers and hooks, such as an activation, which training has put into a model."""
        holds = layer._parameters, layer._buffers, layer._forward_pre_hooks, layer._forward_post_hooks
        if not is_plain_layer(type(layer)) or any(holds) or id(layer) in self.objects:
            raise NotPlain
        self.objects.add(id(layer))
        own = {name: each for name, each in vars(layer).items() if name == "training" or name not in LAYER_INTERNALS}
        return {
            KIND: "layer",
            "__class__": name_of_class(type(layer)),
            "value": {name: self.encode(each, (*place, name)) for name, each in own.items()},
            "layers": {name: self.encode_layer(each, (*place, name)) for name, each in layer.named_children()},
        }

    def named(self, kind: str, name: Any, content: Any = None) -> dict[str, Any]:
        self.has_names = True
        return {KIND: kind, "__name__": name, "value": content}

    @functools.cached_property
    def _numbers(self) -> dict[int, int]:
        return {id(each): number for number, each in enumerate(self.parts)}

    def _spend(self, size: int) -> None:
        self.limit -= size
        if self.limit < 0:
            raise TooLarge

    def _encode(self, value: Any, place: tuple) -> Any:
        self._spend(ITEM_BYTES + (len(value) if isinstance(value, str | bytes) else 0))
        kind = type(value)
        if kind in SCALARS or (isinstance(value, np.generic) and value.dtype in DTYPE_CODES):
            return value
        if kind in (np.str_, np.bytes_):
            return value.item()
        if isinstance(value, enum.Enum):
            return {KIND: "enum", "value": value.name} | ({"text": value.value} if isinstance(value, Choice) else {})
        if isinstance(value, Path) and not place:
            return {KIND: "path", "value": str(value)}
        if isinstance(value, GENERATORS) and not isinstance(value, random.SystemRandom):
            name = next(each.__name__ for each in GENERATORS if isinstance(value, each))
            return {KIND: name, "value": values.generator_state(value)}
        if values.is_dense_tensor(value):
            return self._tensor(value)
        if kind is np.ndarray and value.dtype in DTYPE_CODES:
            self._spend(ARRAY_BYTES + self.count_arrays * value.nbytes)
            return value.copy()
        if len(place) > 20:
            raise NotPlain
        if kind in CONTAINERS or (isinstance(value, dict) and kind.__module__ == "collections"):
            return self._dict(value, place) if isinstance(value, dict) else self._sequence(value, place)
        if (kind is np.ndarray and value.dtype.kind in "OUS") or frames.is_frame(value):
            return self._table(value, place)
        if (shared := values.shared_memory(value)) is not None:
            return {KIND: "shared", "value": self._encode(shared, place)}
        if known := self.references.name_of(id(value)):
            return self.named("reference", known)
        if kind in values.FUNCTIONS:
            return self._function(value, place)
        return self._object(value, place)

    def _tensor(self, tensor: paddle.Tensor) -> Any:
        if self.is_foreign(tensor.data_ptr()):
            if name := self.references.name_of(id(tensor)):
                return self.named("reference", name)
            if name := self.references.name_of_view(tensor):
                return self.named("detached", name)
            raise NotPlain
        self._spend(ARRAY_BYTES + self.count_arrays * size_in_bytes(tensor))
        if (array := to_array(tensor)).dtype not in DTYPE_CODES:
            raise NotPlain
        takes_gradients = tensor.is_leaf and not (tensor.stop_gradient or is_parameter(tensor))
        return {KIND: "leaf", "value": array.view(TensorArray)} if takes_gradients else array.view(TensorArray)

    def _sequence(self, value: Any, place: tuple) -> Any:
        kind = type(value)
        if kind is list and _fits_an_array(value):
            return {KIND: "list", "value": self._encode(np.array(value), place)}
        if len(value) * ITEM_BYTES > self.limit:
            raise TooLarge
        if kind in (set, frozenset) and not all(map(_is_plain_key, value)):
            return {KIND: kind.__name__, "value": sorted((self._key(each, place) for each in value), key=repr)}
        items = [self.encode(each, (*place, number)) for number, each in enumerate(value)]
        return collections.deque(items, value.maxlen) if kind is collections.deque else kind(items)

    def _dict(self, value: Any, place: tuple) -> dict[str, Any]:
        pairs: Any
        if not all(map(_is_plain_key, value)):
            pairs = tuple((self._key(key, place), self.encode(each, (*place, key))) for key, each in value.items())
        elif _fits_an_array(value) and _fits_an_array(value.values()):
            pairs = [self._encode(np.array(list(each)), place) for each in (value, value.values())]
        else:
            pairs = {self._encode(key, place): self.encode(each, (*place, key)) for key, each in value.items()}
        factory = self._factory(getattr(value, "default_factory", None), place)
        return {KIND: type(value).__name__, "__factory__": factory, "value": pairs}

    def _key(self, key: Any, place: tuple) -> Any:
        """Beside plain ones, a weight or a layer can be a key, and so can its `id`."""
        if _is_plain_key(key):
            return self._encode(key, place)
        if type(key) is tuple:
            return tuple(self._key(each, place) for each in key)
        if name := self.references.name_of(key if type(key) is int else id(key)):
            return self.named("id" if type(key) is int else "reference", name)
        raise NotPlain

    def _factory(self, factory: Any, place: tuple) -> Any:
        """Where it has no name, a `defaultdict` keeps the one that it has in the new process."""
        if factory is None or FACTORIES.get(getattr(factory, "__name__", "")) is factory:
            return factory and factory.__name__
        if isinstance(factory, type):
            return (
                {KIND: "class", "__name__": name_of_class(factory), "value": None} if is_plain_class(factory) else None
            )
        try:
            return self._function(factory, place)
        except NotPlain:
            return None

    def _table(self, value: Any, place: tuple) -> dict[str, Any]:
        if value.size * ITEM_BYTES > self.limit:
            raise TooLarge
        if frames.is_frame(value):
            if not frames.comes_back(value, parts := frames.parts_of(value)):
                raise NotPlain
            return {KIND: "frame", "value": self._encode(parts, place)}
        items = self._encode(value.ravel().tolist(), place)
        return {KIND: "array", "dtype": value.dtype.str, "shape": value.shape, "value": items}

    def _function(self, function: Any, place: tuple) -> dict[str, Any]:
        if type(function) is functools.partial:
            keywords = {name: self._variable(each, place) for name, each in function.keywords.items()}
            arguments = [self._variable(each, place) for each in function.args]
            parts = [self._encode(function.func, (*place, "func")), arguments, list(keywords.items())]
            self.objects.add(id(function))
            return self.named("partial", None, parts)
        if type(function) is types.MethodType:
            return self.named("method", name_of_function(function.__func__), self._key(function.__self__, place))
        if (name := name_of_function(function))[2] is None:
            return self.named("function", name, ([], None))
        try:
            cells = [each.cell_contents for each in function.__closure__ or ()]
        except ValueError:  # A variable has no value yet.
            raise NotPlain from None
        assigns = any(each.opname == "STORE_DEREF" for each in dis.get_instructions(function))
        if function.__kwdefaults__ or assigns:
            raise NotPlain
        defaults = tuple(self._variable(each, place) for each in function.__defaults__ or ())
        return self.named("function", name, ([self._variable(each, place) for each in cells], defaults or None))

    def _variable(self, value: Any, place: tuple) -> Any:
        """What a function carries. A list would be cut off from its other holders, and text may be a secret."""
        if isinstance(value, str | bytes):
            raise NotPlain
        return tuple(self._variable(each, place) for each in value) if type(value) is tuple else self._key(value, place)

    def _object(self, value: Any, place: tuple) -> dict[str, Any]:
        # One that is met twice would come back as two.
        if not self.can_remake(value) or (id(value) in self.objects and not isinstance(value, tuple)):
            raise NotPlain
        self.objects.add(id(value))
        items = next((base(value) for base in (tuple, list, dict) if isinstance(value, base)), None)
        attributes = {name: self.encode(each, (*place, name)) for name, each in values.attributes_of(value).items()}
        kind = name_of_class(type(value))
        return {KIND: "object", "__class__": kind, "value": attributes, "items": self._encode(items, place)}


def _fits_an_array(items: Any) -> bool:
    if len(items) <= values.FEW_ITEMS:
        return False
    kinds = set(map(type, items))
    return kinds in ({float}, {bool}) or (kinds == {int} and min(items) >= -(1 << 63) and max(items) < 1 << 63)


def _is_plain_key(key: Any) -> bool:
    if type(key) is tuple:
        return all(map(_is_plain_key, key))
    if type(key) is int:
        # One that could be an address is an `id`, which means nothing to another process.
        return not 1 << 40 <= key < 1 << 48 or key % 8 > 0
    return type(key) in SCALARS or isinstance(key, np.generic)
