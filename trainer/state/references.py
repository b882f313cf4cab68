"""What a new process has too is saved by its name: weights, layers, the objects of the start, functions, classes.

A checkpoint is a stranger's file. So a name finds only what the program has defined, and never imports anything.
"""

import functools
import inspect
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import paddle

from trainer.state.roles import is_plain_class, is_users_module
from trainer.state.values import NotPlain, is_dense_tensor

_FUNCTIONAL = ("paddle.nn.functional.", "paddle.tensor.")


class References:
    """The things that `find` gives by name. It is called at the first need."""

    def __init__(self, find: Callable[[], Mapping[str, Any]] = dict) -> None:
        self._find = functools.cache(find)

    def __getitem__(self, name: str) -> Any:
        if name not in self._find():
            raise NotPlain
        return self._find()[name]

    def name_of(self, identity: int) -> str | None:
        return self._names.get(identity)

    def name_of_view(self, tensor: paddle.Tensor) -> str | None:
        """That of the tensor of which this is a `detach()`."""
        same = (name for name, each in self._by_address.get(tensor.data_ptr(), ()) if each.shape == tensor.shape)
        return next(same, None)

    @functools.cached_property
    def _names(self) -> dict[int, str]:
        return {id(each): name for name, each in reversed(list(self._find().items()))}

    @functools.cached_property
    def _by_address(self) -> dict[int, list[tuple[str, paddle.Tensor]]]:
        found: dict[int, list[tuple[str, paddle.Tensor]]] = {}
        for name, each in self._find().items():
            if is_dense_tensor(each):
                found.setdefault(each.data_ptr(), []).append((name, each))
        return found


def parts_of_model(model: paddle.nn.Layer) -> dict[str, Any]:
    """A layer's name has its class, since training may have put another in its place."""
    layers = {f"layer {path} {type(each).__name__}": each for path, each in model.named_sublayers()}
    return layers | {f"tensor {name}": each for name, each in (*model.named_parameters(), *model.named_buffers())}


def name_of_class(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def is_plain_layer(kind: type) -> bool:
    is_known = kind.__module__.startswith("paddle.nn.layer.") or is_users_module(kind.__module__)
    return is_known and issubclass(kind, paddle.nn.Layer)


@functools.lru_cache(maxsize=64)
def find_class(name: str) -> type:
    kinds: list[type] = [object]
    for kind in kinds:
        kinds += type.__subclasses__(kind)
    for kind in reversed(kinds):
        is_named = name.endswith(kind.__qualname__) and name_of_class(kind) == name
        if is_named and (is_plain_layer(kind) or is_plain_class(kind)):
            return kind
    raise NotPlain


def name_of_function(function: Any) -> list[Any]:
    """Its module, the path of itself or of the outermost function around it, and its place within that, or None."""
    if type(function) is not types.FunctionType:
        raise NotPlain
    module, (path, inner, _) = function.__module__ or "", function.__qualname__.partition(".<locals>")
    if inner:
        places = (number for number, each in enumerate(_codes_in(_find(module, path))) if each is function.__code__)
        if (place := next(places, None)) is not None:
            return [module, path, place, function.__name__]
    elif path == "<lambda>" and module in sys.modules:
        path = next((name for name, each in vars(sys.modules[module]).items() if each is function), path)
    if inner or _find(module, path) is not function:
        raise NotPlain
    return [module, path, None, function.__name__]


def find_function(name: list[Any], cells: list[Any], defaults: tuple | None) -> types.FunctionType:
    """One that was made inside another is made again, with `cells` as the variables that it closes over."""
    module, path, place, own_name = name
    function = _find(module, path)
    if place is None:
        return function
    codes = list(_codes_in(function))
    if place >= len(codes) or (codes[place].co_name, len(codes[place].co_freevars)) != (own_name, len(cells)):
        raise NotPlain
    closure = tuple(map(types.CellType, cells))
    made = types.FunctionType(codes[place], vars(sys.modules[module]), None, defaults, closure)
    made.__qualname__ = f"{path}.<locals>.{own_name}"
    return made


def _find(module: str, path: str) -> types.FunctionType:
    found: Any = sys.modules.get(module)
    for name in path.split("."):
        found = getattr(found, "__dict__", {}).get(name)
    found = found.__func__ if isinstance(found, staticmethod | classmethod) else found
    is_own = isinstance(found, types.FunctionType) and found.__module__ == module
    if not (is_own and (is_users_module(module) or module.startswith(_FUNCTIONAL))):
        raise NotPlain
    return found


def _codes_in(outer: Any) -> Iterator[types.CodeType]:
    code = outer if isinstance(outer, types.CodeType) else inspect.unwrap(outer).__code__
    for each in code.co_consts:
        if isinstance(each, types.CodeType):
            yield each
            yield from _codes_in(each)
