"""Walk from a model, a dataset or a callback to the objects that it holds, and so could keep state in."""

import enum
import functools
import types
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import paddle

from trainer.state import values
from trainer.state.bytecode import names_stored_in, own_methods
from trainer.state.initial import MOST_CHILDREN
from trainer.state.model import LAYER_INTERNALS
from trainer.state.objects import is_stateful
from trainer.state.roles import is_installed, is_users_module

# What Paddle keeps on a parameter, of which `OptimizerSetup` saves what users may change.
_PARAMETER_INTERNALS = frozenset({"optimize_attr", "regularizer", "need_clip", "is_distributed", "main_grad"})
_DATA_MODULES = ("paddle.io.", "paddle.vision.transforms", "paddlenlp.datasets.", "paddlenlp.data.")
_LEAVES = (*values.SCALARS, enum.Enum, *values.GENERATORS, np.ndarray, np.generic, paddle.Tensor)
_NOT_OWNERS = (type, types.ModuleType, types.FunctionType, types.MethodType, functools.partial, list, tuple, *_LEAVES)


@dataclass
class Owner:
    thing: Any
    attributes: dict[str, Any]


@dataclass
class Found:
    # By path: the objects whose attributes are tracked, those that have a `state_dict`, and all that were entered.
    owners: dict[str, Owner] = field(default_factory=dict)
    declared: dict[str, Any] = field(default_factory=dict)
    entered: dict[str, Any] = field(default_factory=dict)


def find_owners(
    given: Mapping[str, Any],
    excluded: Iterable[Any],
    ignored: Mapping[str, Collection[str]],
    holds_data: bool,
    first_paths: Mapping[int, str],
) -> Found:
    """`ignored` gives, for a root that is only partly the user's, the attributes that are not.

    An object in `first_paths`, by its id, keeps that path wherever it has moved. A layer's attributes include the
    layers that have been put into it since, and what users' code has set on its parameters, as `weight.mask`.
    """
    found = Found()
    roots = {name: each for name, each in given.items() if each is not None}
    seen = {id(each) for each in (*excluded, *roots.values())}
    stored_by_roots = frozenset[str]().union(*(_stored_by(each.__class__) for each in roots.values()))

    def enter(path: str, thing: Any, has_saved_weights: bool) -> None:
        is_first, path = id(thing) in first_paths, first_paths.get(id(thing), path)
        if path in found.entered and not is_first:
            return
        found.entered[path], attributes = thing, _attributes_of(thing, has_saved_weights)
        if path in ignored:
            attributes = {name: each for name, each in attributes.items() if name not in ignored[path]}
        children = {}
        if isinstance(thing, paddle.nn.Layer):
            if stored_by_roots or _stored_by(thing.__class__):
                attributes |= _on_parameters(thing, stored_by_roots | _stored_by(thing.__class__))
            for name, layer in thing._sub_layers.items():
                children[place := f"{path}.{name}"] = layer
                if is_first and first_paths.get(id(layer)) != place:
                    attributes[name] = layer
        if attributes or not is_library(type(thing)):
            found.owners[path] = Owner(thing, attributes)
        for place, layer in children.items():
            if layer is not None and id(layer) not in seen:
                seen.add(id(layer))
                enter(place, layer, has_saved_weights)
        if attributes:
            holders.append((path, thing, attributes))

    def look_into(path: str, value: Any, holder: Any, depth: int = 0) -> None:
        if isinstance(value, _LEAVES) or id(value) in seen or path.count(".") > 24:
            return
        if isinstance(value, types.MethodType):
            look_into(path, value.__self__, value.__self__, depth)
        elif isinstance(value, functools.partial):
            seen.add(id(value))
            enter(path, value, False)
        elif isinstance(value, list | tuple | dict):
            if len(value) <= MOST_CHILDREN and depth < 3:
                for key, each in value.items() if isinstance(value, dict) else enumerate(value):
                    if isinstance(key, str | int):
                        look_into(f"{path}.{key}", each, holder, depth + 1)
        elif _is_ours(value.__class__) or type(value).__module__.startswith("datasets."):
            return
        elif is_stateful(value) and not isinstance(value, paddle.nn.Layer):
            seen.add(id(value))
            found.declared[path] = value
        elif _belongs(value, holder, holds_data):
            seen.add(id(value))
            enter(path, value, False)

    holders: list[tuple[str, Any, dict[str, Any]]] = []
    for name, root in roots.items():
        is_layer = isinstance(root, paddle.nn.Layer)
        if name in ignored or is_layer:
            enter(name, root, is_layer)
        elif is_stateful(root) or isinstance(root, list | tuple) or type(root).__module__.startswith("trainer."):
            continue
        elif not isinstance(root, _NOT_OWNERS) and not type(root).__module__.startswith("datasets."):
            enter(name, root, False)
        else:
            seen.discard(id(root))
            look_into(name, root, root)
    # The list grows on the way. A layer is thus known by its place in the model, not by a reference to it.
    for path, thing, attributes in holders:
        for name, value in attributes.items():
            look_into(f"{path}.{name}", value, thing)
    return found


def _belongs(value: Any, holder: Any, holds_data: bool) -> bool:
    """Whether `value` is part of the user's program, unlike a library's writer, client or progress bar."""
    kind = type(value)
    if isinstance(value, _NOT_OWNERS) or not (hasattr(value, "__dict__") or hasattr(kind, "__slots__")):
        return False
    package = kind.__module__.partition(".")[0]
    return (
        isinstance(value, paddle.nn.Layer | paddle.io.Dataset | types.SimpleNamespace)
        or kind.__module__.startswith(_DATA_MODULES)
        or not is_installed(kind.__module__)
        or (package == type(holder).__module__.partition(".")[0] and not is_library(kind))
        # A transform or an augmentation, with a generator of its own.
        or (holds_data and callable(value) and not hasattr(kind, "convert_tokens_to_ids"))
    )


def _attributes_of(thing: Any, has_saved_weights: bool) -> dict[str, Any]:
    if isinstance(thing, functools.partial):
        held = {"func": thing.func, **thing.keywords, **{f"argument {n}": each for n, each in enumerate(thing.args)}}
        # They cannot be set, so only what changes in place can be restored.
        return {
            name: each for name, each in held.items() if not isinstance(each, (*values.SCALARS, types.FunctionType))
        }
    if not isinstance(thing, paddle.nn.Layer):
        return values.attributes_of(thing)
    takes_all = not is_library(type(thing))
    found = values.attributes_of(thing) if takes_all else vars(thing)
    names = sorted(found.keys() - LAYER_INTERNALS)
    found = {name: found[name] for name in names if takes_all or type(found[name]) in (bool, int, float)}
    # PaddleNLP's own are tables and masks that follow from the config.
    unsaved = () if type(thing).__module__.startswith("paddlenlp.") else thing._non_persistable_buffer_names_set
    if has_saved_weights and not unsaved:
        return found
    tensors = {**thing._buffers, **thing._parameters}
    return found | ({name: tensors[name] for name in unsaved if name in tensors} if has_saved_weights else tensors)


def _on_parameters(layer: paddle.nn.Layer, names: frozenset[str]) -> dict[str, Any]:
    held = ((key, vars(each)) for key, each in layer._parameters.items() if each is not None)
    return {f"{key}.{name}": own[name] for key, own in held for name in sorted(names.intersection(own))}


@functools.lru_cache(maxsize=512)
def _stored_by(kind: Any) -> frozenset[str]:
    """The attributes that users' code in a class assigns."""
    methods = (each for base in kind.__mro__ if is_users_module(base.__module__) for each in own_methods(base))
    return frozenset[str]().union(*map(names_stored_in, methods)) - _PARAMETER_INTERNALS


@functools.lru_cache(maxsize=512)
def _is_ours(kind: type) -> bool:
    """One of this package's classes, or a user's Trainer or arguments."""
    facades = {"Trainer", "TrainingArguments"} & {base.__name__ for base in kind.__mro__}
    return bool(facades) or kind.__module__.startswith("trainer.")


def is_library(kind: type) -> bool:
    return kind.__module__.startswith(("paddle.", "paddlenlp."))
