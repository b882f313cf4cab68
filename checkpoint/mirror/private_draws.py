"""Keep storage libraries off Python's global random generator.

They draw from it for the jitter of their retries. On the uploader's thread that would shift the training's own stream,
so that a hiccup of the network changed the run's result.
"""

import contextlib
import random
import sys
import types
from collections.abc import Iterator
from typing import Any

_LIBRARIES = {"fsspec", "s3fs", "aiobotocore", "botocore", "aiohttp", "urllib3", "gcsfs", "google", "adlfs", "azure"}
_GLOBAL, _PRIVATE = random.seed.__self__, random.SystemRandom()  # type: ignore[attr-defined]


def _private(value: Any) -> Any:
    is_draw = type(value) in (types.MethodType, types.BuiltinMethodType) and value.__self__ is _GLOBAL
    return getattr(_PRIVATE, value.__name__) if is_draw else value


_STAND_IN = types.SimpleNamespace(**{name: _private(value) for name, value in vars(random).items()})


def divert_draws(*packages: str) -> None:
    """Give the imported modules of the usual libraries, and of `packages`, a generator of their own."""
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in {*_LIBRARIES, *packages} and type(module) is types.ModuleType:
            for key, value in list(vars(module).items()):
                if (stand_in := _STAND_IN if value is random else _private(value)) is not value:
                    setattr(module, key, stand_in)
                for member in list(vars(value).values()) if issubclass(type(value), type) else [value]:
                    # As in `def __init__(self, random=random.random)`.
                    defaults = member.__defaults__ if type(member) is types.FunctionType else None
                    if defaults and any(_private(each) is not each for each in defaults):
                        member.__defaults__ = tuple(map(_private, defaults))


@contextlib.contextmanager
def draws_undone() -> Iterator[None]:
    """For the training's own thread, while it imports a library: some draw even then."""
    state = random.getstate()
    try:
        yield
    finally:
        random.setstate(state)
