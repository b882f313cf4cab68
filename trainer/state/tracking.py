"""State that nobody has declared: the attributes of users' objects that have changed since they were first seen."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import is_dataclass
from datetime import datetime
from typing import Any

import paddle

from checkpoint import tree
from checkpoint.errors import SaveFailed
from checkpoint.redaction import is_secret
from trainer.logs import logger
from trainer.state import frames, values
from trainer.state.bytecode import any_calls
from trainer.state.encoder import MOST_BYTES, Encoder
from trainer.state.exclusions import (
    CACHE_NAME,
    closures_in,
    filled_with,
    guards_of,
    holds_a_secret,
    is_only_a_cache,
    is_part_of_a_patch,
    is_path,
    is_timer,
    setup_flags,
)
from trainer.state.initial import Initial
from trainer.state.objects import Objects
from trainer.state.owners import Found, Owner, find_owners, is_library
from trainer.state.references import References, find_class
from trainer.state.restoring import (
    aliases_among,
    copy_model,
    is_a_copy,
    is_child,
    layers_of,
    restore,
    set_attribute,
    turn_of,
)
from trainer.state.roles import Roles, is_plain_class, is_users_module, roles_in
from trainer.state.signatures import WholeSignature

# The roots that are callbacks begin with this.
CALLBACK = "callback "
# A cache that is smaller than this is saved like any other state, in case it is more than a cache.
CACHE_BYTES = 64 << 10
# Noted for an attribute whose objects an opening event makes. A hook may refer to them, so they are filled in place.
_MAKES_OBJECTS = "objects"
# Begins the note of one whose closures `on_train_begin` makes. Those of a new process are left as they are.
_MAKES_CLOSURES = "closures: "
# What no code is seen to edit is compared whole only up to this, since every save pays for it.
_UNEDITED_BYTES = 2 << 20


class TrackedState:
    """Finds, saves and restores changed attributes of `roots` and of the objects that they hold.

    What `Encoder` can copy is state. Timers, paths, secrets, open files with the flags that guard them, large caches
    and a callback's own log are not. An object with a `state_dict` speaks for itself: a root is left to whoever
    registers it, and a nested one is asked.
    """

    def __init__(
        self,
        roots: Callable[[], Mapping[str, Any]],
        saved_elsewhere: Callable[[], Iterable[Any]] = tuple,
        *,
        holds_data: bool = False,
        ignored: Mapping[str, Collection[str]] | None = None,
        with_caches: bool = True,
        is_elsewhere: Callable[[str], bool] = lambda path: False,
        by_name: Callable[[], Mapping[str, Any]] = dict,
        editors: Callable[[], Iterable[Any]] = tuple,
    ) -> None:
        """`ignored` gives, for a root that is only partly the user's, the attributes that are not.

        `is_elsewhere` knows the paths, with a closing dot, of objects that only another rank has. `by_name` gives
        what an attribute may refer to, beside the objects that are found at the start. The code of `editors`, such
        as callbacks, may change the roots from outside.
        """
        self._is_elsewhere, self._by_name, self._editors = is_elsewhere, by_name, editors
        self._roots, self._saved_elsewhere = roots, saved_elsewhere
        self._holds_data, self._ignored, self._with_caches = holds_data, ignored or {}, with_caches
        self._initial: dict[str, dict[str, Initial]] = {}
        self._seen_roots: set[str] = set()
        self._first_objects: dict[str, Any] = {}
        self._first_paths: dict[int, str] = {}
        # Loaded state whose owner does not exist yet, as `on_train_begin` may make it.
        self._waiting: dict[str, dict[str, Any]] = {}
        # What had changed after an opening event, which a resume repeats; with the numbers after `on_train_begin`.
        self._at_openings: dict[str, dict[str, Any]] = {}
        # The attributes that are still to get their closures, since a resume has not repeated that event yet.
        self._not_made_yet: set[tuple[str, str]] = set()
        self._reported: set[tuple[str, str]] = set()
        self.watch()

    def watch(self) -> None:
        """Take note of roots that are new, as they are now."""
        if new := self._roots().keys() - self._seen_roots:
            firsts = {path: each for path, each in self._walk().entered.items() if path.partition(".")[0] in new}
            self._first_objects |= firsts
            self._first_paths |= {id(each): path for path, each in firsts.items()}
            is_foreign, references = values.address_test(self._saved_elsewhere), self._references()
            for path, owner in self._walk().owners.items():
                if path in firsts:
                    self._initial[path] = {}
                    for name, value in owner.attributes.items():
                        signature = functools.partial(self._first_signature, is_foreign, owner.thing, name)
                        self._initial[path][name] = Initial(value, signature, is_foreign, references)
            self._seen_roots |= new

    def objects(self) -> list[Any]:
        found = self._walk()
        return [*(owner.thing for owner in found.owners.values()), *found.declared.values()]

    def state_dict(self) -> dict[str, Any]:
        """Empty if nothing has changed. It shares no memory with the objects."""
        found = self._walk()
        changed = self._all_changes(found.owners)
        changed |= {path: changes for path, changes in self._waiting.items() if path not in found.owners}
        state = {"attributes": changed, "declared": _declared_state(found.declared), "at_openings": self._at_openings}
        return {name: part for name, part in state.items() if part}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Attributes that `state` lacks are left as they are; see `reset`."""
        self.watch()
        found = self._walk()
        saved, self._at_openings = state.get("attributes", {}), dict(state.get("at_openings", {}))
        find_class.cache_clear()  # A notebook may have defined a class anew.
        entries = [(path, name, *entry) for path, changes in saved.items() for name, entry in changes.items()]
        for path, name, in_place, value in sorted(entries, key=lambda entry: turn_of(entry[3])):
            if path not in found.entered or name in self._ignored.get(path, ()):
                continue
            owner = found.owners.get(path) or Owner(found.entered[path], {})
            if isinstance(value, dict) and "copy of the model" in value:
                copy_model(found.entered["model"], owner, name, value["copy of the model"])
            else:
                # Others may refer to an object that the repeated event has made.
                in_place |= values.kind_of(value) == "object" and name in self._at_openings.get(path, {})
                with contextlib.suppress(values.NotPlain):
                    restore(owner, name, value, in_place, self._initial.get(path, {}).get(name), self._references())
            found = found if turn_of(value) else self._walk()
        self._not_made_yet = {
            (path, name)
            for path, notes in self._at_openings.items()
            for name, note in notes.items()
            if str(note).startswith(_MAKES_CLOSURES) and name not in saved.get(path, {}) and path in found.owners
            if note != _MAKES_CLOSURES + closures_in(found.owners[path].attributes.get(name))
        }
        waiting = (path for path in saved if path not in found.entered and not self._is_elsewhere(f"{path}."))
        self._waiting = {path: saved[path] for path in waiting}
        Objects(lambda: found.declared).load_state_dict(state.get("declared", {}))

    def reset(self, keep: Mapping[str, Any], only: Callable[[str, Any], bool] = lambda path, value: True) -> None:
        """Undo the changes that the state `keep` does not have, where `only(owner's path, value)` holds."""
        owners, kept = self._walk().owners, keep.get("attributes", {})
        for path, changes in self._all_changes(owners).items():
            thing = owners[path].thing
            for name in changes.keys() - kept.get(path, {}).keys():
                initial = self._initial.get(path, {}).get(name)
                if not only(path, owners[path].attributes[name]):
                    continue
                if initial is not None:
                    with contextlib.suppress(values.NotPlain):
                        set_attribute(thing, name, initial.restored(self._references()))
                elif (layer := self._first_layer(path, thing, name)) is not None:
                    set_attribute(thing, name, layer)
                elif hasattr(type(thing), name):
                    delattr(thing, name)

    @contextlib.contextmanager
    def preserved(self, only: Callable[[str, Any], bool] = lambda path, value: True) -> Iterator[None]:
        """Whatever happens to this state within the block is undone. `only` is as for `reset`."""
        before = self.state_dict()
        try:
            yield
        finally:
            self.reset(before, only)
            self.load_state_dict(before)

    def note_opening(self, is_train_begin: bool) -> None:
        """Call after an event that a resume repeats. What it has set is saved even if it gets its first value back."""
        noted = {path: dict(names) for path, names in self._at_openings.items()}
        owners = self._walk().owners
        for path, owner in owners.items() if is_train_begin else ():
            for name, value in owner.attributes.items():
                first = self._initial.get(path, {}).get(name)
                if (closures := closures_in(value)) and not (first and first.closures == closures):
                    noted.setdefault(path, {})[name] = _MAKES_CLOSURES + closures
        self._at_openings = {path: dict(names) for path, names in noted.items()}
        new = [f"{path}." for path in owners.keys() - self._initial.keys()]
        for path, changes in self._all_changes(owners).items():
            for name, (_, value) in changes.items():
                note = value if is_train_begin and type(value) in (int, float) else None
                if is_train_begin and any(each.startswith(f"{path}.{name}.") for each in new):
                    note = _MAKES_OBJECTS
                noted.setdefault(path, {}).setdefault(name, note)
        self._at_openings = noted

    @staticmethod
    def without_setup(state: Mapping[str, Any]) -> dict[str, Any]:
        """`state` less the numbers that have stood still since `on_train_begin`, which a changed job works out anew."""
        first = state.get("at_openings", {})
        kept = {
            path: {
                name: entry
                for name, entry in changes.items()
                if type(entry[1]) not in (int, float) or first.get(path, {}).get(name) != entry[1]
            }
            for path, changes in state.get("attributes", {}).items()
        }
        return {**state, "attributes": kept}

    def _all_changes(self, owners: Mapping[str, Owner]) -> dict[str, dict[str, tuple[bool, Any]]]:
        found, saved_whole = {}, set[int]()
        is_foreign, references = values.address_test(self._saved_elsewhere), self._references()
        for path, owner in owners.items():
            if id(owner.thing) not in saved_whole:
                found[path] = self._changes(path, owners, is_foreign, references, saved_whole)
        return {path: changes for path, changes in found.items() if changes}

    def _walk(self) -> Found:
        return find_owners(self._roots(), self._saved_elsewhere(), self._ignored, self._holds_data, self._first_paths)

    def _references(self) -> References:
        return References(lambda: {**self._first_objects, **self._by_name()})

    def _first_signature(self, is_foreign: Callable[[int], bool], thing: Any, name: str, value: Any) -> int | None:
        found = self._signature(is_foreign, value, _UNEDITED_BYTES)
        others = (each for each in self._editors() if each is not thing)
        if found is None and (name in roles_in(thing.__class__).written or any_calls(others, name)):
            return self._signature(is_foreign, value)
        return found

    def _signature(self, is_foreign: Callable[[int], bool], value: Any, limit: int = MOST_BYTES) -> int | None:
        def looks_inside(thing: Any) -> bool:
            return id(thing) not in self._first_paths and is_plain_class(thing.__class__)

        return WholeSignature(limit, self._holds_data, is_foreign, looks_inside).of(value)

    def _first_layer(self, path: str, thing: Any, name: str) -> paddle.nn.Layer | None:
        """The one that was in that place of a layer at the start."""
        return self._first_objects.get(f"{path}.{name}") if is_child(thing, name) else None

    def _changes(
        self,
        path: str,
        owners: Mapping[str, Owner],
        is_foreign: Callable[[int], bool],
        references: References,
        saved_whole: set[int],
    ) -> dict[str, tuple[bool, Any]]:
        """Each changed attribute that is state: whether it is still the same object, and a copy of its value.

        The ids of the objects within those values are added to `saved_whole`.
        """
        owner, initial, at_openings = owners[path], self._initial.get(path, {}), self._at_openings.get(path, {})
        signature = functools.partial(self._signature, is_foreign)
        changed = {
            name: value
            for name, value in owner.attributes.items()
            if (first := initial.get(name)) is None or name in at_openings or first.differs_from(value, signature)
        }
        if not changed:
            return {}
        roles, found = roles_in(owner.thing.__class__), dict[str, tuple[bool, Any]]()
        editors = (each.__class__ for each in self._editors() if is_users_module(type(each).__module__))
        others = [roles, *map(roles_in, editors)]
        handles, dropped, named, objects = set(), set(), set(), {}
        for name, value in changed.items():
            first, is_same = initial.get(name), name in initial and initial[name].value is value
            if not self._with_caches and is_only_a_cache(name, value, first and first.copy, roles):
                continue
            if is_part_of_a_patch(name, value, roles, others):
                handles.add(name)
                continue
            if isinstance(value, values.CONTAINERS) and self._is_unread(path, owner.thing, name, roles):
                # What a log holds does not matter, but one that training has made has to be there.
                is_made = (first is None or first.value is None) and name not in at_openings
                if is_made and name in roles.added_to and type(value) in (list, dict, set):
                    found[name] = False, {values.KIND: "log", "value": type(value).__name__}
                continue
            # Once what these ask about has come back, nothing would set the attribute again.
            guards = [] if name in at_openings else guards_of(name, roles, changed)
            if is_path(value) and (not guards or name in roles.timers or any(each.is_first_use for each in guards)):
                handles |= {name} if any(each.is_first_use for each in guards) else set()
                continue
            if is_timer(name, value, roles):
                if guards and isinstance(value, float | datetime) and (first is None or first.value is None):
                    found[name] = False, values.restarted_clock(value)
                continue
            if self._is_restored_by_its_attributes(f"{path}.{name}", value, owners):
                continue
            was = self._first_layer(path, owner.thing, name) if first is None else first.value
            if self._is_made_again(path, owner.thing, name, value, was):
                handles.add(name)
                continue
            is_cache = self._may_be_cache(name, owner.thing, roles)
            encoder = Encoder(CACHE_BYTES if is_cache else MOST_BYTES, is_cache or self._holds_data, is_foreign)
            encoder.references = references
            encoder.given, encoder.parts = (first.given, first.parts) if first else ({}, ())
            if at_openings.get(name) != _MAKES_OBJECTS:
                encoder.can_remake = self._can_remake
            try:
                if first and is_same and (order := first.order_of(value, signature)) is not None:
                    found[name] = True, {"order": order}
                elif f"{path}.{name}" in owners and is_a_copy(value, owners.get("model")):
                    found[name] = False, {"copy of the model": [each.training for each in layers_of(value)]}
                elif is_child(owner.thing, name) and value is not None:
                    home = self._first_paths.get(id(value))
                    found[name] = False, encoder.named("reference", home) if home else encoder.encode_layer(value)
                else:
                    found[name] = is_same, encoder.encode(value)
                objects[name] = encoder.objects
                named |= {name} if encoder.has_names else set()
            except values.NotPlain:
                handles.add(name)
                has_code = (callable(was) and value is not was) or any(map(callable, encoder.given.values()))
                if has_code or frames.is_frame(was):
                    self._report(path, name, "has become what a checkpoint cannot hold")
            except values.TooLarge:
                dropped.add(name)
                if not (is_cache and CACHE_NAME.search(name)):
                    self._report(path, name, "is taken for a cache" if is_cache else f"is over {MOST_BYTES >> 20} MiB")
        handles |= {name for name, (_, value) in found.items() if holds_a_secret(name, value)}
        flags = {name for name, value in changed.items() if isinstance(value, bool) or objects.get(name)} | named
        left_out = handles | setup_flags(roles, handles, flags) | filled_with(roles, dropped, changed)
        if roles.timers:
            # Such as the step at which the clock was started.
            steps = {name for name, value in changed.items() if "step" in name and type(value) is int}
            left_out |= {
                name for name in steps if at_openings.get(name) == changed[name] and name not in roles.counters
            }
        saved_whole.update(*(ids for name, ids in objects.items() if name not in left_out))
        kept = {name: found[name] for name in sorted(found) if name not in left_out}
        return kept | aliases_among(owner.attributes, kept, changed)

    def _is_made_again(self, path: str, thing: Any, name: str, value: Any, was: Any) -> bool:
        """Functions that `on_train_begin` has made, and those made on first use, which may be hooks."""
        note = self._at_openings.get(path, {}).get(name)
        if isinstance(note, str) and (
            note == _MAKES_CLOSURES + closures_in(value) or (path, name) in self._not_made_yet
        ):
            return True
        is_new = isinstance(value, values.FUNCTIONS) and not callable(was)
        is_lazy = is_new and any(name in each.bound for each in roles_in(thing.__class__).guards)
        return is_lazy or (is_new and isinstance(thing, functools.partial))

    def _is_unread(self, path: str, thing: Any, name: str, roles: Roles) -> bool:
        if path.startswith(CALLBACK):
            return name in roles.logs
        # The arguments and the Trainer's state are there for others to read.
        return path in self._ignored and name not in roles.read and not is_dataclass(thing)

    def _is_restored_by_its_attributes(self, path: str, value: Any, owners: Mapping[str, Owner]) -> bool:
        """Whether a new process has an object of that class at `path`, which is as good as `value`."""
        is_there = path in self._initial and path in owners and owners[path].thing is value
        is_alike = type(self._first_objects.get(path)) is type(value)
        return is_there and is_alike and not isinstance(value, (*values.FUNCTIONS, paddle.nn.Sequential))

    def _can_remake(self, thing: Any) -> bool:
        """A plain object that training has made. One that holds a path may have made a file there."""
        is_new = id(thing) not in self._first_paths and is_plain_class(thing.__class__)
        if not is_new or any(map(is_secret, getattr(type(thing), "_fields", ()))):
            return False
        return not any(map(is_path, values.attributes_of(thing).values()))

    def _may_be_cache(self, name: str, thing: Any, roles: Roles) -> bool:
        is_layer = isinstance(thing, paddle.nn.Layer)
        if is_layer and (name in thing._parameters or name in roles.counters | (roles.drawn & roles.read)):
            return False
        if CACHE_NAME.search(name):
            return True
        if not roles.has_source or is_library(type(thing)):
            return self._holds_data
        # What a callback fills once, such as a copy of the weights, cannot be made again later.
        is_scratch = name in roles.written and name not in roles.read
        return is_scratch or (name in roles.recomputed and (is_layer or self._holds_data))

    def _report(self, path: str, name: str, why: str) -> None:
        if (path, name) not in self._reported:
            self._reported.add((path, name))
            way_out = "If it decides the result, give its owner state_dict and load_state_dict"
            logger.info("%s.%s %s, and is not saved. %s.", path, name, why, way_out)


def _declared_state(declared: Mapping[str, Any]) -> dict[str, Any]:
    found = {}
    for path, thing in declared.items():
        # Nobody asked for this object to be saved, so one that cannot be is no error.
        with contextlib.suppress(SaveFailed, AttributeError, TypeError, NotImplementedError):
            state = Objects({path: thing}.copy).state_dict()
            tree.encode(state, {})
            found.update(state)
    return found
