"""What reading changes in a dataset or collator: put it back, or notice that it happens."""

import contextlib
import math
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import paddle

from trainer.data.wrappers import attributes_of, held_by, is_dataset, is_instance, is_stream, is_users
from trainer.state import signatures, values
from trainer.state.digest import digest
from trainer.state.objects import is_stateful, left_as_found
from trainer.state.tracking import TrackedState


def can_seek(stream: Any) -> bool:
    """The `state_dict` of a Hugging Face stream lacks its shuffle buffer, and a loaded one outlasts its epoch."""
    return is_stateful(stream) and not any(is_instance(each, "datasets.IterableDataset") for each in held_by(stream))


class DataState:
    """The declared and undeclared state of `things`, and of all that they hold, from now on.

    Streams are known by their attributes, since what a stream loads may not take effect until its next iteration.
    """

    def __init__(self, *things: Any, with_caches: bool = False) -> None:
        held = list(held_by(things))
        streams = {f"stream {n}": each for n, each in enumerate(filter(_is_stream_with_state, held))}
        roots = {"data": types.SimpleNamespace(things=things), **streams}
        others = list(filter(_belongs_to_training, held))
        self._tracked = TrackedState(
            roots.copy, others.copy, holds_data=True, ignored=dict.fromkeys(roots, ()), with_caches=with_caches
        )

    def get(self) -> dict[str, Any]:
        return self._tracked.state_dict()

    def set(self, state: Mapping[str, Any]) -> None:
        self._tracked.reset(state)
        self._tracked.load_state_dict(state)

    def update(self, state: Mapping[str, Any]) -> None:
        """Unlike `set`, it leaves alone what `state` lacks, and does not replace an object by its equal."""
        now = self.get().get("attributes", {})
        differing = {
            path: {name: new for name, new in changes.items() if digest(new) != digest(now.get(path, {}).get(name))}
            for path, changes in state.get("attributes", {}).items()
        }
        self._tracked.load_state_dict({**state, "attributes": differing})

    def small_part(self) -> dict[str, Any]:
        """The state without generators, buffers and the like."""
        state = self.get()
        small = {
            path: {name: entry for name, entry in changes.items() if _is_small(entry[1])}
            for path, changes in state.pop("attributes", {}).items()
        }
        return {**state, "attributes": {path: changes for path, changes in small.items() if changes}}

    @contextlib.contextmanager
    def preserved(self) -> Iterator[None]:
        before = self.get()
        try:
            yield
        finally:
            self.set(before)


# The stream whose changes were saved last, with its state and the names of what had changed.
_last_saved: list[tuple[Any, DataState, set[tuple[str, str]]]] = []


def note_saved(stream: Any, state: DataState) -> None:
    if changed := _changed_names(state):
        _last_saved[:] = [(stream, state, changed)]


def state_for_training(dataset: Any) -> DataState:
    """A second Trainer on a stream that has been read needs the first one's view of it, to find an epoch's start."""
    for stream, state, changed in _last_saved:
        # Any other change is the user's, and must stay.
        if stream is dataset and _changed_names(state) <= changed:
            return state
    return DataState(dataset, with_caches=True)


def _changed_names(state: DataState) -> set[tuple[str, str]]:
    return {(path, name) for path, changes in state.get().get("attributes", {}).items() for name in changes}


@contextlib.contextmanager
def data_preserved(dataset: Any, collator: Any = None) -> Iterator[None]:
    """What reading changes within the block is undone. Caches stay filled."""
    seekable = [dataset] if is_stream(dataset) and can_seek(dataset) else []
    with DataState(dataset, collator).preserved(), left_as_found(*seekable):
        yield


class ChangeWatch:
    """Notices new state in `things`, cheaply enough to be asked at every step."""

    def __init__(self, *things: Any) -> None:
        self._state = DataState(*things)
        self._before = self._state.get()
        self._owners = [each for each in held_by(things) if is_dataset(each) or is_users(each)]
        self._glance = self._take_a_glance()

    @property
    def has_declared_state(self) -> bool:
        return any(self._before.get("declared", {}).values())

    def has_changed(self, look_closely: bool = False) -> bool:
        """A change within a long list or array is found only by looking closely."""
        earlier, self._glance = self._glance, self._take_a_glance()
        return (look_closely or self._glance != earlier) and digest(self._state.get()) != digest(self._before)

    def _take_a_glance(self) -> list[Any]:
        return [_outline(value) for owner in self._owners for value in attributes_of(owner).values()]


def _outline(value: Any) -> Any:
    if isinstance(value, values.CONTAINERS) and len(value) > 16:
        # Such a dict is a cache more often than not, and would call for a close look at every step.
        return None if isinstance(value, dict) else (id(value), len(value))
    is_large = isinstance(value, np.ndarray | paddle.Tensor) and math.prod(value.shape) > 4096
    return id(value) if is_large else signatures.sampled(value)


def _is_small(value: Any) -> bool:
    if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim):
        return len(value) <= 64 and all(map(np.isscalar, value))
    return value is None or np.isscalar(value)


def _belongs_to_training(thing: Any) -> bool:
    """A model, an optimizer or a callback that a dataset or collator refers to."""
    has_weights = isinstance(thing, paddle.nn.Layer) and bool(thing.parameters())
    return has_weights or is_instance(thing, "paddle.optimizer.Optimizer trainer.TrainerCallback")


def _is_stream_with_state(thing: Any) -> bool:
    return is_stateful(thing) and is_stream(thing) and not is_instance(thing, "datasets.IterableDataset")
