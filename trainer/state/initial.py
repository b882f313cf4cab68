"""An attribute as it was first seen: to tell whether it has changed, and to put it back."""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np

from trainer.state import frames, signatures, values
from trainer.state.decoder import Decoder
from trainer.state.encoder import Encoder
from trainer.state.exclusions import closures_in
from trainer.state.references import References

# A longer container holds data: it is not searched for objects, and a shuffle of it is saved as an order.
MOST_CHILDREN = 256
_KEPT_BYTES = 1 << 20
_MISSING: Any = object()
# Gives None for a value that is too large to be compared whole.
Signature = Callable[[Any], int | None]


class Initial:
    def __init__(
        self,
        value: Any,
        signature: Signature,
        is_foreign: Callable[[int], bool],
        references: References,
        can_remake: Callable[[Any], bool] = lambda _: False,
    ) -> None:
        self.value, self.given = value, values.items_by_place(value)
        self.closures = closures_in(value)
        has_parts = isinstance(value, values.CONTAINERS + values.MUTABLE) or frames.is_frame(value) or can_remake(value)
        self._whole = signature(value) if has_parts else None
        self.parts = [] if self._whole is None else values.mutable_parts(value)
        self._sampled = signatures.sampled(value) if self._whole is None else None
        self._length = len(value) if isinstance(value, values.CONTAINERS) else None
        # To put it back, if it is small; or for a long list its items, so that a shuffle can be saved as an order.
        self.copy: Any = _MISSING
        self._items: list[Any] | None = None
        if type(value) is list and len(value) > MOST_CHILDREN:
            self._items = list(value)
        else:
            with contextlib.suppress(values.NotPlain, values.TooLarge):
                self.copy = Encoder(
                    _KEPT_BYTES, True, is_foreign, can_remake, references, self.given, self.parts
                ).encode(value)

    @property
    def has_copy(self) -> bool:
        return self.copy is not _MISSING

    def differs_from(self, value: Any, signature: Signature) -> bool:
        if value is self.value and type(value) in values.SCALARS:
            return False
        if isinstance(value, values.CONTAINERS) and len(value) != self._length:
            return True
        if self._whole is not None:
            return signature(value) != self._whole
        now = signatures.sampled(value)
        return now != self._sampled or (now is None and value is not self.value)

    def restored(self, references: References) -> Any:
        """The first object with its first content. Raises `NotPlain` if that has not been kept."""
        if self._items is not None:
            self.value[:] = self._items
            return self.value
        if callable(self.value) and not isinstance(self.value, values.MUTABLE):
            return self.value
        if not self.has_copy:
            raise values.NotPlain
        return Decoder(references, self.parts).decode(self.copy, self.value, in_place=True)

    def order_of(self, value: list[Any], signature: Signature) -> np.ndarray | None:
        """Where each item of `value` stood at first, if it is those items, unchanged, in another order."""
        if self._items is None or len(value) != len(self._items):
            return None
        places = {id(each): place for place, each in enumerate(self._items)}
        order = [places.get(id(each), -1) for each in value]
        if -1 in order or (self._whole is not None and signature(self._items) != self._whole):
            return None
        return np.array(order, np.int64)

    def put_in_order(self, value: list[Any], order: np.ndarray) -> None:
        if self._items is not None and len(self._items) == len(order):
            value[:] = [self._items[index] for index in order.tolist()]
