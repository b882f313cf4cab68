"""Put a saved value back into its owner. It may stand for an order, another attribute or a copy of the model."""

import contextlib
import copy
import functools
import operator
from collections.abc import Collection, Mapping
from typing import Any

import paddle

from trainer.state import values
from trainer.state.decoder import Decoder
from trainer.state.initial import Initial
from trainer.state.model import LAYER_INTERNALS
from trainer.state.owners import Owner
from trainer.state.references import References


def restore(
    owner: Owner, name: str, saved: Any, in_place: bool, initial: Initial | None, references: References
) -> None:
    """Raises `NotPlain` if `saved` names something that this program does not have."""
    thing, is_layer = owner.thing, isinstance(owner.thing, paddle.nn.Layer)
    current = thing._sub_layers[name] if is_child(thing, name) else owner.attributes.get(name)
    # A checkpoint is a stranger's file: it may set values, never replace a method or reach Paddle's internals.
    is_internal = name.rpartition(".")[2].startswith("__") or (is_layer and name in LAYER_INTERNALS)
    if is_internal or callable(getattr(type(thing), name, None)):
        return
    if isinstance(saved, dict) and "order" in saved:
        if initial and isinstance(current, list):
            initial.put_in_order(current, saved["order"])
    elif isinstance(saved, dict) and "same as" in saved:
        holder, *keys = saved["same as"]
        with contextlib.suppress(AttributeError, LookupError, TypeError):
            if isinstance(value := functools.reduce(operator.getitem, keys, getattr(thing, holder)), values.MUTABLE):
                set_attribute(thing, name, value)
    else:
        # A parameter cannot be replaced.
        in_place |= is_layer and name in thing._parameters
        value = Decoder(references, initial.parts if initial else ()).decode(saved, current, in_place)
        if value is not current or name not in owner.attributes:
            set_attribute(thing, name, value)


def turn_of(saved: Any) -> int:
    """Layers are made first, since others may refer to them, and an alias comes after what it stands for."""
    if not isinstance(saved, dict):
        return 1
    return 0 if "copy of the model" in saved or values.kind_of(saved) == "layer" else 1 + ("same as" in saved)


def is_child(thing: Any, name: str) -> bool:
    return isinstance(thing, paddle.nn.Layer) and name in thing._sub_layers


def aliases_among(
    attributes: Mapping[str, Any], kept: Mapping[str, tuple[bool, Any]], changed: Collection[str]
) -> dict[str, tuple[bool, Any]]:
    """Those of `kept` that are another attribute of their owner, or an item of one, with the keys that lead there."""
    rebound = [name for name, (is_same, _) in kept.items() if not is_same]
    wanted = {name: attributes[name] for name in rebound if isinstance(attributes[name], values.MUTABLE)}
    homes: dict[int, list[Any]] = {}
    for name in sorted(attributes.keys() - (set(changed) - kept.keys()), key=lambda each: (each in wanted, each)):
        holder = attributes[name]
        if wanted and isinstance(holder, values.MUTABLE + (tuple,)) and "." not in name:
            homes.setdefault(id(holder), [name])
            inner = values.items_by_place(holder).items()
            homes |= {id(each): [name, *keys] for keys, each in inner if all(type(key) in (int, str) for key in keys)}
    found = {name: homes.get(id(value), [name]) for name, value in wanted.items()}
    # One that lies within an alias would have to wait for it.
    sound = {name: home for name, home in found.items() if home[0] != name and found.get(home[0], home[:1]) == home[:1]}
    return {name: (False, {"same as": home}) for name, home in sound.items()}


def layers_of(layer: paddle.nn.Layer) -> list[paddle.nn.Layer]:
    return layer.sublayers(include_self=True)


def is_a_copy(value: Any, model: Owner | None) -> bool:
    def outline(thing: paddle.nn.Layer) -> list[Any]:
        layers = [
            (type(each), len(each._forward_pre_hooks), len(each._forward_post_hooks)) for each in layers_of(thing)
        ]
        return [layers, [(each.shape, each.dtype) for each in thing.parameters()]]

    return model is not None and type(value) is type(model.thing) and outline(value) == outline(model.thing)


def copy_model(model: paddle.nn.Layer, owner: Owner, name: str, modes: list[bool]) -> None:
    """Such as an average or a teacher that a callback makes at first use. Its weights are restored afterwards."""
    if (
        owner.attributes.get(name) is None
        and getattr(type(owner.thing), name, None) is None
        and not name.startswith("__")
    ):
        set_attribute(owner.thing, name, made := copy.deepcopy(model))
        for layer, is_training in zip(layers_of(made), modes, strict=False):
            layer.training = is_training


def set_attribute(thing: Any, name: str, value: Any) -> None:
    if isinstance(thing, paddle.nn.Layer):
        key, _, own_name = name.rpartition(".")
        if key and thing._parameters.get(key) is not None:
            vars(thing._parameters[key])[own_name] = value
        elif name not in thing._parameters:
            setattr(thing, name, value)
    else:
        # Past a frozen dataclass, and a `__setattr__` that does more than set.
        object.__setattr__(thing, name, value)
