"""The state that an optimizer or a scheduler keeps in plain attributes."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import paddle

from trainer.state.memory import attached, detached

_INNER = (paddle.optimizer.lr.LRScheduler, paddle.optimizer.Optimizer)
_BOOKKEEPING = {"_need_refuse", "_fuse_buffer_version", "_var_name", "_dtype", "helper", "verbose"}


class Attributes:
    """Tells an object's state from its settings: state is what has changed since we first saw the object.

    Paddle's own `state_dict` leaves some of it out (the cycle of `CosineAnnealingWarmRestarts`, a rate from `set_lr`),
    and restoring every attribute would override in silence a setting that the user changed on purpose.
    """

    def __init__(self, owner: Any, *, always: tuple[str, ...] = (), inner: bool = False) -> None:
        """`always` is state even if unchanged. With `inner`, nested schedulers count as part of the owner."""
        self._owner, self._always, self._inner = owner, always, inner
        self._initial = detached(self._values(owner))

    def settings(self) -> dict[str, Any]:
        fixed = {name: value for name, value in self._initial.items() if not self._is_always_state(name)}
        return {name: np.asarray(value).tolist() for name, value in fixed.items() if value is not None}

    def state_dict(self) -> dict[str, Any]:
        return {
            name: value
            for name, value in detached(self._values(self._owner)).items()
            if self._is_always_state(name) or not np.array_equal(value, self._initial.get(name))
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        changed = {name: self._initial[name] for name in self.state_dict() if name in self._initial}
        for path, value in attached({**changed, **state}).items():
            *parents, name = path.split(".")
            owner = self._owner
            for parent in parents:
                owner = getattr(owner, "__dict__", {}).get(parent)
            # A checkpoint is a stranger's file: it may set numbers, never replace a method or an object.
            is_reachable = owner is self._owner or isinstance(owner, _INNER)
            if is_reachable and _is_plain(value) and _is_plain(getattr(owner, name, None)):
                setattr(owner, name, value)

    def _is_always_state(self, path: str) -> bool:
        return path.rpartition(".")[2] in self._always

    def _values(self, owner: Any, prefix: str = "") -> dict[str, Any]:
        values = {}
        for name, value in sorted(vars(owner).items()):
            if self._inner and isinstance(value, paddle.optimizer.lr.LRScheduler):
                values.update(self._values(value, f"{prefix}{name}."))
            elif name not in _BOOKKEEPING and _is_plain(value):
                values[prefix + name] = value
        return values


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and all(
            isinstance(each, int | float) or (isinstance(each, tuple) and _is_plain(each)) for each in value
        )
    return value is None or isinstance(value, int | float | np.number | paddle.Tensor)


def has_own_state_dict(owner: Any) -> bool:
    """Whether a user's class, rather than Paddle, says what `state_dict` holds."""
    return _overrides(owner, "state_dict") or _overrides(owner, "state_keys")


def load_into(owner: Any, state: Any) -> None:
    """Paddle calls the method `set_state_dict`; everybody else, `load_state_dict`."""
    is_paddles = isinstance(owner, (paddle.nn.Layer, *_INNER)) and not _overrides(owner, "load_state_dict")
    method = "set_state_dict" if is_paddles or not hasattr(owner, "load_state_dict") else "load_state_dict"
    getattr(owner, method)(attached(state))


def _overrides(owner: Any, name: str) -> bool:
    return not getattr(getattr(type(owner), name, None), "__module__", "paddle.").startswith("paddle.")
