"""What changes in users' objects and is no state: timers, paths, secrets, caches, and the flags that guard a file."""

import functools
import inspect
import os
import re
import types
from collections.abc import Collection, Iterable
from datetime import datetime
from typing import Any

import numpy as np

from checkpoint.redaction import is_secret, redact
from trainer.state import values
from trainer.state.roles import Guard, Roles

CACHE_NAME = re.compile(r"(^|_)(cache[ds]?|memo)(_|$)", re.IGNORECASE)


def is_path(value: Any) -> bool:
    """Unlike a tag such as `train/loss`."""
    if not isinstance(value, str) or "/" not in value:
        return isinstance(value, os.PathLike)
    return value.startswith(("/", "~")) or "://" in value or os.path.isdir(value.partition("/")[0])


def is_timer(name: str, value: Any, roles: Roles) -> bool:
    if isinstance(value, list | tuple) and name in roles.timers:
        return all(isinstance(each, float) for each in value[-1:])
    # Without the source, only seconds since 1970 can be told.
    is_date = not roles.has_source and isinstance(value, float) and 1.5e9 < value < 4e9
    return is_date or (isinstance(value, int | float | str | datetime) and name in roles.timers)


def guards_of(name: str, roles: Roles, changed: Collection[str]) -> list[Guard]:
    """Those that set `name` depending on other attributes, which have changed."""
    guards = [each for each in roles.guards if name in each.bound and not each.tested.isdisjoint(changed)]
    return [] if any(name in each.tested and each.is_first_use for each in guards) else guards


def is_only_a_cache(name: str, value: Any, first_copy: Any, roles: Roles) -> bool:
    # A list that began empty may be a pool that is refilled when it runs out.
    is_pool = isinstance(first_copy, list) and not first_copy
    is_filled_once = name in roles.recomputed and isinstance(value, dict | list | np.ndarray) and not is_pool
    return is_filled_once or bool(CACHE_NAME.search(name))


def holds_a_secret(name: str, value: Any) -> bool:
    if isinstance(value, str | bytes):
        text = os.fsdecode(value)
        # Only text of some length can be a key, and `redact` is too slow for every word of a vocabulary.
        return is_secret(name) or (len(text) >= 8 and not text.isalpha() and redact(text) != text)
    if isinstance(value, dict):
        inner = ((key, each) for key, each in value.items() if key not in values.TAGS)
        hides = is_secret(name)
        return any(holds_a_secret(key if isinstance(key, str) and not hides else name, each) for key, each in inner)
    return isinstance(value, values.CONTAINERS) and any(holds_a_secret(name, each) for each in value)


def setup_flags(roles: Roles, handles: set[str], candidates: set[str]) -> set[str]:
    """Those that say a file, a connection or a hook is there, which in a new process it is not."""
    if not roles.has_source:
        return candidates if handles else set()
    flags = set()
    for guard in roles.guards:
        if guard.bound & handles:
            flags |= guard.flags | (guard.keys - roles.counters)
        elif guard.opens:
            flags |= guard.flags & guard.assigned & candidates
    return flags


def filled_with(roles: Roles, caches: set[str], changed: Collection[str]) -> set[str]:
    """Those that describe one of the `caches`, such as its length, and must not come back without it."""
    if not caches:
        return set()
    guards = [guard for guard in roles.guards if guard.assigned & caches and guard.tested & guard.assigned]
    together = {name for guard in guards for name in guard.assigned & (roles.recomputed | guard.flags)}
    return together | {name for name in changed if CACHE_NAME.search(name)}


def is_part_of_a_patch(name: str, value: Any, own: Roles, others: Iterable[Roles]) -> bool:
    """A new process has no hook or patch yet, so it must not be told that it has one."""
    is_code = callable(value) and not isinstance(value, values.MUTABLE)
    named = [(f"self.{name}", own), *((name.rpartition(".")[2], each) for each in others)]
    return any(key in roles.markers or (is_code and key in roles.installed) for key, roles in named)


def closures_in(value: Any) -> str:
    """Describes the functions in `value` that carry variables of their process, alike in every process."""
    found = []
    for each in (value, *values.items_by_place(value).values()):
        if isinstance(each, functools.partial):
            numbers = [argument for argument in (*each.args, *each.keywords.values()) if type(argument) is int]
            found.append(f"{getattr(each.func, '__qualname__', '')}{numbers}")
        elif isinstance(each, types.MethodType) or (inspect.isfunction(each) and "<locals>" in each.__qualname__):
            found.append(getattr(each, "__qualname__", "method"))
    return ", ".join(sorted(set(found)))
