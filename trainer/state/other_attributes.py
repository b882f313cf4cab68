"""What a user's optimizer or scheduler keeps beside numbers: text, generators, containers of tensors, plain objects."""

import contextlib
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import paddle

from trainer.state import values
from trainer.state.bytecode import names_in, names_stored_in, own_methods
from trainer.state.decoder import Decoder
from trainer.state.encoder import Encoder
from trainer.state.exclusions import holds_a_secret, is_part_of_a_patch, is_path, is_timer
from trainer.state.initial import Initial
from trainer.state.references import References
from trainer.state.roles import is_plain_class, roles_in
from trainer.state.signatures import WholeSignature


class OtherAttributes:
    """As for `Attributes`, state is what has changed. What is too large to keep its first value always is."""

    def __init__(
        self,
        owners: Callable[[], list[tuple[str, Any]]],
        parameters: Mapping[str, paddle.Tensor],
        memory: dict[str, Any],
        everything: bool,
    ) -> None:
        """`owners` gives each with the prefix of its attributes' paths. `memory` outlasts this object."""
        self._owners, self._parameters, self._everything = owners, parameters, everything
        self._references = References(lambda: parameters)
        if "others" not in memory:
            is_foreign = values.address_test(self._parameters.values)
            signature = functools.partial(_signature, is_foreign)
            memory["others"] = {
                path: Initial(value, signature, is_foreign, self._references, _can_remake)
                for path, (_, _, value) in self._attributes().items()
            }
            memory["numeric"] = {path for path, each in memory["others"].items() if is_numeric(each.value)}
        self._initial: dict[str, Initial] = memory["others"]
        self._numeric: set[str] = memory["numeric"]

    def state_dict(self) -> dict[str, tuple[bool, Any]]:
        """For each: whether it is still the same object, and a copy of its value."""
        found, is_foreign = {}, values.address_test(self._parameters.values)
        for path, (owner, name, value) in self._attributes().items():
            first = self._initial.get(path)
            if is_numeric(value) and (first is None or path in self._numeric):
                continue
            is_known = first is not None and first.has_copy and not self._everything
            if first and is_known and not first.differs_from(value, functools.partial(_signature, is_foreign)):
                continue
            roles = roles_in(owner.__class__)
            if is_path(value) or is_timer(name, value, roles) or is_part_of_a_patch(name, value, roles, ()):
                continue
            encoder = Encoder(math.inf, False, is_foreign, _can_remake, self._references)
            encoder.given, encoder.parts = (first.given, first.parts) if first else ({}, ())
            with contextlib.suppress(values.NotPlain):
                if not holds_a_secret(name, encoded := encoder.encode(value)):
                    found[path] = first is not None and first.value is value, encoded
        return found

    def load_state_dict(self, state: Mapping[str, tuple[bool, Any]]) -> None:
        """What `state` lacks gets its first value back."""
        for path in self.state_dict().keys() - state.keys():
            owner, name, _ = self._attributes()[path]
            with contextlib.suppress(values.NotPlain):
                if path in self._initial:
                    vars(owner)[name] = self._initial[path].restored(self._references)
                else:
                    del vars(owner)[name]
        for prefix, owner in self._owners():
            for name in _names_of_user(owner.__class__):
                if prefix + name in state:
                    (is_same, saved), first = state[prefix + name], self._initial.get(prefix + name)
                    current = first.value if first and is_same else vars(owner).get(name)
                    with contextlib.suppress(values.NotPlain):
                        decoder = Decoder(self._references, first.parts if first else ())
                        vars(owner)[name] = decoder.decode(saved, current, is_same)

    def _attributes(self) -> dict[str, tuple[Any, str, Any]]:
        return {
            prefix + name: (owner, name, vars(owner)[name])
            for prefix, owner in self._owners()
            for name in _names_of_user(owner.__class__)
            if name in vars(owner)
        }


def is_numeric(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and all(
            isinstance(each, int | float) or (isinstance(each, tuple) and is_numeric(each)) for each in value
        )
    return value is None or isinstance(value, int | float | np.number | paddle.Tensor)


@functools.lru_cache(maxsize=64)
def _names_of_user(kind: Any) -> list[str]:
    """The attributes that the user's part of a class mentions, and that the libraries' part does not assign."""
    bases = {base: base.__module__.partition(".")[0] in ("paddle", "paddlenlp", "trainer") for base in kind.__mro__}
    names = {name for base in bases if not bases[base] for each in own_methods(base) for name in names_in(each)}
    for base in filter(bases.get, bases) if names else ():
        names = names.difference(*map(names_stored_in, own_methods(base)))
    return sorted(name for name in names if not name.startswith("__") and not callable(getattr(kind, name, None)))


def _can_remake(thing: Any) -> bool:
    return is_plain_class(thing.__class__)


def _signature(is_foreign: Callable[[int], bool], value: Any) -> int | None:
    return WholeSignature(math.inf, False, is_foreign, _can_remake).of([value])
