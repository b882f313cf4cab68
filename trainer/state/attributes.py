"""The state that an optimizer or a scheduler keeps in plain attributes."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import paddle

from trainer.state.describe import describe_value, memory_of
from trainer.state.memory import attached, detached
from trainer.state.other_attributes import OtherAttributes, is_numeric
from trainer.state.roles import roles_in

_INNER = (paddle.optimizer.lr.LRScheduler, paddle.optimizer.Optimizer)
_BOOKKEEPING = {"_need_refuse", "_fuse_buffer_version", "_var_name", "_dtype", "_numel_cache", "helper", "verbose"}
_INITIAL, _OTHERS = "initial values", "other attributes"


class Attributes:
    """Tells an object's state from its settings: state is what has changed since we first saw the object.

    Paddle's own `state_dict` leaves some of it out (the cycle of `CosineAnnealingWarmRestarts`, a rate from `set_lr`),
    and restoring every attribute would override in silence a setting that the user changed on purpose.
    """

    def __init__(
        self,
        owner: Any,
        *,
        always: tuple[str, ...] = (),
        inner: bool = False,
        everything: bool = False,
        parameters: Mapping[str, paddle.Tensor] | None = None,
    ) -> None:
        """`always` is state even if unchanged. With `inner`, nested schedulers count as part of the owner.

        `everything` is for an object whose beginning we may have missed: its settings count as state too. A user's
        optimizer may refer to `parameters` in its state.
        """
        self._owner, self._always, self._inner, self._everything = owner, always, inner, everything
        now = detached(self._values())
        # What an earlier Trainer in this process has advanced is state. What the user has set since is a setting.
        self._memory = {} if everything else memory_of(owner).setdefault("attributes", {})
        first, last = self._memory.get("initial", {}), self._memory.get("last", {})
        is_advanced = {name for name in now.keys() & first.keys() & last.keys() if _equal(now[name], last[name])}
        self._initial = self._memory["initial"] = {**now, **{name: first[name] for name in is_advanced}}
        self._others = OtherAttributes(self._users_owners, parameters or {}, self._memory, everything)

    def settings(self) -> dict[str, Any]:
        fixed = {name: value for name, value in self._initial.items() if name.rpartition(".")[2] not in self._always}
        started = {name for name in self._timers() if np.any(fixed.get(name, 0))}
        found = {
            name: np.asarray(fixed[name]).tolist() for name in fixed if fixed[name] is not None and name not in started
        }
        for prefix, owner in self._owners():
            words = {name: each for name, each in vars(owner).items() if isinstance(each, str) and name != "type"}
            found |= {prefix + name: text for name, each in words.items() if (text := describe_value(each, name))}
        return found

    def state_dict(self) -> dict[str, Any]:
        now = self._memory["last"] = detached(self._values())
        changed = {name for name, value in now.items() if not _equal(value, self._initial.get(name))}
        changed -= self._timers() | self._markers() | (others := self._others.state_dict()).keys()
        always = {name for name in now if self._everything or name.rpartition(".")[2] in self._always}
        state = {name: value for name, value in now.items() if name in changed or name in always}
        initial = {name: self._initial.get(name) for name in sorted(changed - always)}
        initial = {name: value for name, value in initial.items() if isinstance(value, int | float | list | tuple)}
        more = {_INITIAL: initial, _OTHERS: others}
        return state | {name: part for name, part in more.items() if part}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """An attribute whose initial value the user has changed since, such as a rate before `set_lr`, takes that."""
        then = {} if self._everything else state.get(_INITIAL, {})
        kept = {
            name: value
            for name, value in state.items()
            if name not in then or _equal(then[name], self._initial.get(name))
        }
        kept.pop(_INITIAL, None)
        self._others.load_state_dict(kept.pop(_OTHERS, {}))
        self._set({**{name: self._initial[name] for name in self.state_dict() if name in self._initial}, **kept})

    def reset(self, names: Iterable[str] | None = None) -> None:
        if names is None:
            self._others.load_state_dict({})
        self._set(
            {name: self._initial[name] for name in (self._initial if names is None else names) if name in self._initial}
        )

    def _set(self, values: Mapping[str, Any]) -> None:
        owners = dict(self._owners())
        for path, value in attached(values).items():
            name = path.rpartition(".")[2]
            owner = owners.get(path.removesuffix(name))
            # A checkpoint is a stranger's file: it may set numbers, never replace a method or an object.
            if owner is not None and is_numeric(value) and is_numeric(getattr(owner, name, None)):
                setattr(owner, name, value)
        self._memory["last"] = detached(self._values())

    def _owners(self) -> Iterable[tuple[str, Any]]:
        return inner_schedulers(self._owner) if self._inner else [("", self._owner)]

    def _users_owners(self) -> list[tuple[str, Any]]:
        return [(prefix, each) for prefix, each in self._owners() if not has_own_state_dict(each)]

    def _timers(self) -> set[str]:
        return {prefix + name for prefix, owner in self._owners() for name in roles_in(owner.__class__).timers}

    def _markers(self) -> set[str]:
        markers = ((prefix, name) for prefix, owner in self._owners() for name in roles_in(owner.__class__).markers)
        return {prefix + name.removeprefix("self.") for prefix, name in markers}

    def _values(self) -> dict[str, Any]:
        values = {
            prefix + name: each
            for prefix, owner in self._owners()
            for name, each in vars(owner).items()
            if name not in _BOOKKEEPING and is_numeric(each)
        }
        return dict(sorted(values.items(), key=lambda item: item[0].split(".")))


def inner_schedulers(scheduler: Any, prefix: str = "", around: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """The scheduler and those that it holds, also in lists, each with the prefix of its attributes' paths."""
    yield prefix, scheduler
    around = (*around, id(scheduler))
    for name, value in vars(scheduler).items():
        items = (
            {f"{name}.{n}": each for n, each in enumerate(value)} if isinstance(value, list | tuple) else {name: value}
        )
        for path, each in items.items():
            if isinstance(each, paddle.optimizer.lr.LRScheduler) and id(each) not in around:
                yield from inner_schedulers(each, f"{prefix}{path}.", around)


def _equal(first: Any, second: Any) -> bool:
    return first is second or np.array_equal(first, second)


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
