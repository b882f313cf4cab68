"""Users' objects that join every checkpoint."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from trainer.state.attributes import load_into
from trainer.state.memory import detached


def is_stateful(thing: Any) -> bool:
    can_load = hasattr(thing, "load_state_dict") or hasattr(thing, "set_state_dict")
    return can_load and callable(getattr(thing, "state_dict", None))


@contextlib.contextmanager
def left_as_found(*things: Any) -> Iterator[None]:
    """Those of `things` that have state get it back at the end."""
    objects = Objects(lambda: {str(number): each for number, each in enumerate(things) if is_stateful(each)})
    before = objects.state_dict()
    try:
        yield
    finally:
        objects.load_state_dict(before)


class Objects:
    def __init__(self, members: Callable[[], Mapping[str, Any]]) -> None:
        self.members = members

    def state_dict(self) -> dict[str, Any]:
        return {name: detached(member.state_dict()) for name, member in self.members().items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, member in self.members().items():
            if name in state:
                load_into(member, state[name])
