"""Everything that a run saves, by structural name."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol

import paddle

from checkpoint import tree
from checkpoint.balance import choose_writers
from checkpoint.errors import DamagedCheckpoint
from checkpoint.reader import Checkpoint
from checkpoint.snapshot import Snapshot
from trainer.distributed.ranks import Ranks
from trainer.distributed.shares import share_of, storage_of
from trainer.errors import ConfigError, StateMismatch
from trainer.state import rng
from trainer.state.capture import Capture
from trainer.state.digest import digest
from trainer.state.ema import Ema
from trainer.state.matching import Plan
from trainer.state.memory import (
    detached,
    garbage_collection_paused,
    map_leaves,
    own_part,
    read,
    size_in_bytes,
    to_array,
)
from trainer.state.model import ModelState, is_volatile, split_tied
from trainer.state.objects import Objects
from trainer.state.optimizer import OptimizerState, flatten, unflatten
from trainer.state.pretrained import PretrainedFiles
from trainer.state.rank_files import state_of_rank
from trainer.state.slices import hold_parts, written_share
from trainer.state.tracking import CALLBACK, TrackedState

# The registered objects that reading a batch may change.
_DATA_OBJECTS = ("train_dataset", "data_collator", "sampler")
# Small enough for threads to share the work of writing and verifying evenly.
_OPTIMIZER_SHARD_BYTES = 256 << 20


class Part(Protocol):
    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any) -> None: ...


class RunState:
    """The model, the optimizer's slots and the averages are tensors. All else is a small `Part`."""

    def __init__(
        self,
        model: ModelState,
        optimizer: OptimizerState,
        ema: Ema | None,
        shared: dict[str, Part],
        *,
        registered: Objects,
        callbacks: Objects,
        attributes: TrackedState,
        data_attributes: TrackedState,
        files: PretrainedFiles,
        capture: Capture,
        ranks: Ranks,
    ) -> None:
        """`shared` parts are the same on every rank. "trainer", "due" and "data" have to be among them."""
        self.model, self.optimizer, self.ema = model, optimizer, ema
        self.registered, self.callbacks, self.attributes = registered, callbacks, attributes
        self._files, self._capture, self._ranks, self._shared = files, capture, ranks, shared
        self._tracked = {"attributes": attributes, "data_attributes": data_attributes}
        self._own: dict[str, Part] = {"registered": registered, "callbacks": callbacks, "rng": rng.RandomState()}
        # In the order of loading. The generators come last, in case an object draws while it loads.
        self._parts: dict[str, Part] = {**self._tracked, **shared, **self._own}
        self.loads = 0
        self._before_lookahead: dict[str, Any] = {}
        self._saved_data_attributes: dict[str, Any] = {}

    def version(self) -> tuple:
        """Equal at two moments if no step, event or load lies between them, and the same on every rank."""
        return self.loads, self._shared["trainer"].state_dict(), self._shared["due"].state_dict()

    def state_dict(self) -> dict[str, Any]:
        tensors: dict[str, Any] = {"optimizer": self.optimizer.slots()}
        if self.ema is not None:
            tensors["ema"] = self.ema.averages
        return {"model": self.model.arrays(), **map_leaves(to_array, tensors), **self._small_state()}

    def tensors(self) -> dict[str, Any]:
        """Live, as `group/name`."""
        groups = {"model": split_tied(self.model.saved_tensors())[0], "optimizer": flatten(self.optimizer.slots())}
        groups["ema"] = {} if self.ema is None else self.ema.averages
        return {f"{group}/{name}": each for group, tensors in groups.items() for name, each in tensors.items()}

    def trained_parameters(self) -> list[Any]:
        """Those of the model, then those of registered layers."""
        layers = [ModelState(each) for each in self.registered.members().values() if isinstance(each, paddle.nn.Layer)]
        parameters = (each for state in (self.model, *layers) for each in state.parameters().values())
        return [storage_of(each) for each in parameters if not each.stop_gradient]

    def has_other_optimizers(self) -> bool:
        return any(isinstance(each, paddle.optimizer.Optimizer) for each in self.registered.members().values())

    def has_weights_of(self, checkpoint: Checkpoint) -> bool:
        stored = checkpoint.tensors("model")
        trained = {name: storage_of(each) for name, each in self.model.parameters().items() if not each.stop_gradient}
        return all(
            name in stored and digest(read(own_part(each, stored[name]))) == digest(each)
            for name, each in trained.items()
        )

    def tensor_digest(self) -> list[str]:
        return [digest(each) for each in self.tensors().values()]

    def checkpoint_bytes(self) -> int:
        if self.model.is_divided:
            own = ((size_in_bytes(each), share_of(each)) for each in self.tensors().values())
            return sum(size // (share.replicas if share else 1) for size, share in own) * self._ranks.size
        copies = {"optimizer": self._ranks.size if self._ranks.sharded else 1}
        return sum(size_in_bytes(each) * copies.get(name.partition("/")[0], 1) for name, each in self.tensors().items())

    # Loading.

    def plan(self, state: Mapping[str, Any], strict: bool, new_parameters: set[str] | None = None) -> Plan:
        """Check `state` against the live tensors. A part that it lacks altogether is left as it is."""
        plan = Plan(strict)
        known = {"model", "optimizer", "ema", *self._parts}
        plan.compare_names("state", known & state.keys() | {"model"}, state)
        if "model" in state:
            self.model.plan(plan, state["model"])
        if "optimizer" in state:
            self.optimizer.plan(plan, state["optimizer"], new_parameters or ())
        if self.ema is not None and "ema" in state:
            self.ema.plan(plan, state["ema"])
        return plan

    def load(self, state: Mapping[str, Any], plan: Plan, source: str, *, is_rollback: bool = False) -> None:
        """Small parts first, since users' code can refuse them and they can be put back. Tensors cannot.

        What a callback has noted only since `state` was saved stays, unless the run is rolled back.
        """
        plan.raise_problems(source)
        self._capture.preserve()
        self.undo_lookahead()
        before = {}
        for name, part in self._parts.items():
            # A callback may have no state to give until its on_train_begin has run.
            with contextlib.suppress(AttributeError):
                before[name] = detached(part.state_dict())
        try:
            for name in self._tracked.keys() & state.keys():
                self._tracked[name].reset(state[name], lambda path, _: is_rollback or not path.startswith(CALLBACK))
            self._load_small(state, source)
        except BaseException:
            self._load_small(before, source)
            raise
        self.loads += 1
        plan.apply()
        self.model.load_derived(state.get("model", {}))
        if "optimizer" not in state:
            self.optimizer.refresh_masters()
        if self.ema is not None and "ema" not in state:
            self.ema.restart()

    def load_tensors(self, checkpoint: Checkpoint) -> None:
        """Once more, from a checkpoint that has been loaded."""
        self._capture.preserve()
        self.plan(self.read(checkpoint)[0], strict=True).apply()

    def read(self, checkpoint: Checkpoint) -> tuple[dict[str, Any], dict[str, Any]]:
        """This rank's state in a verified checkpoint, with its tensors still unread, and the recorded settings."""
        shared, (own, tracked, is_new_rank) = checkpoint.state(), state_of_rank(checkpoint, self._ranks.topology)
        try:
            state = {name: {**shared, **own}[name] for name in (*self._shared, *self._own)}
            state.update({name: dict(tracked.get(name, {})) for name in self._tracked})
            state["model"] = {**checkpoint.tensors("model"), **own.get("buffers", {})}
            settings = dict(shared["settings"])
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise DamagedCheckpoint(f"the state in {checkpoint.path} is incomplete: {error!r}") from None
        state["optimizer"] = unflatten(checkpoint.tensors("optimizer"))
        if "ema" in checkpoint.manifest.groups:
            state["ema"] = checkpoint.tensors("ema")
        if is_new_rank:
            with rng.preserved():
                rng.seed_rank(self._ranks.topology, settings.get("seed", 0), checkpoint.step)
                state["rng"] = self._own["rng"].state_dict()
        return state, settings

    @contextlib.contextmanager
    def unchanged(self, *, job_has_changed: bool = False) -> Iterator[None]:
        """Whatever happens to the small parts within this is undone; see also `TrackedState.without_setup`."""
        before = self._small_state()
        yield
        if job_has_changed:
            before["attributes"] = TrackedState.without_setup(before["attributes"])
        self._load_small(before, "the state")

    @contextlib.contextmanager
    def undone_on(self, error: type[BaseException]) -> Iterator[None]:
        """If `error` ends the block, users' layers and callbacks get the state back that they had before it."""
        before = {name: self._parts[name].state_dict() for name in ("attributes", "callbacks")}
        try:
            yield
        except error:
            self.attributes.reset(before["attributes"])
            self._load_small(before, "the state")
            raise

    def watch(self) -> None:
        """Take note of callbacks and layers that have joined since, before they can change."""
        self.attributes.watch()

    def note_opening(self, event: str) -> None:
        for part in self._tracked.values():
            part.note_opening(is_train_begin=event == "on_train_begin")

    # Reading a batch ahead must not show in what is saved.

    def begin_lookahead(self) -> None:
        """Call right after `add_to`. Until `end_lookahead`, the data's state is given as it is now."""
        members = {name: each for name, each in self.registered.members().items() if name in _DATA_OBJECTS}
        parts = {"data": self._parts["data"], "registered": Objects(members.copy)}
        self._before_lookahead = {name: detached(part.state_dict()) for name, part in parts.items()}
        self._before_lookahead["data_attributes"] = self._saved_data_attributes

    def end_lookahead(self) -> None:
        self._before_lookahead = {}

    def undo_lookahead(self) -> None:
        before, self._before_lookahead = self._before_lookahead, {}
        if before:
            self._tracked["data_attributes"].reset(before["data_attributes"])
            self._load_small(before, "the state")

    # Saving.

    def check_savable(self) -> None:
        """Better now than at the first save, hours later."""
        tree.encode(self._small_state(), {})

    @garbage_collection_paused()
    def add_to(self, snapshot: Snapshot, near: Path, settings: dict, shard_bytes: int, refresh: bool) -> None:
        """This rank's files of a checkpoint. The tensors stay live until the capture is told to preserve them."""
        ranks, capture = self._ranks, self._capture
        groups = {"optimizer": flatten(self.optimizer.slots())} | ({"ema": self.ema.averages} if self.ema else {})
        writers = self._choose_writers(groups) if ranks.size > 1 and not self.model.is_divided else {}
        with rng.as_training_left_them():
            small = self._gather_small()
        own = {name: small[name] for name in self._own}
        # To look for them again would hash the dataset's arrays again.
        self._saved_data_attributes = small["data_attributes"]
        if ranks.is_leader:
            shared = {name: small[name] for name in self._shared}
            snapshot.add_state("trainer_state", {"global_step": snapshot.step, "settings": settings, **shared})
        if not ranks.is_leader:
            own["buffers"] = {
                name: to_array(each)
                for name, each in self.model.tensors().items()
                if is_volatile(each) and written_share(each, ranks, volatile=True) is None
            }
        with rng.preserved():
            if self.model.is_divided:
                self._files.add_slices_to(snapshot, capture, near, refresh, ranks)
            else:
                self._files.add_to(snapshot, capture, near, refresh, ranks.rank, writers.get("model"))
        snapshot.add_state(f"rank-{ranks.rank}", own)
        if tracked := {name: small[name] for name in self._tracked if small[name]}:
            snapshot.add_state(f"attributes-{ranks.rank}", tracked)

        limit = min(shard_bytes, _OPTIMIZER_SHARD_BYTES)
        for group, tensors in groups.items():
            if self.model.is_divided:
                snapshot.add_slices(group, ranks.rank, hold_parts(capture, group, tensors, ranks), limit)
                continue
            held = {
                key: capture.hold(f"{group}/{key}", each, must_be_finite=True)
                for key, each in tensors.items()
                if group not in writers or writers[group][key] == ranks.rank
            }
            snapshot.add_group(group, group, held, limit, rank=ranks.rank if ranks.size > 1 else None)

    def _choose_writers(self, groups: Mapping[str, Mapping[str, Any]]) -> dict[str, dict[str, int]]:
        """Which rank writes each tensor, for the groups that every rank holds a replica of."""
        ranks, (model, leaders_bytes) = self._ranks, self._files.sizes()
        sizes = {group: {key: size_in_bytes(each) for key, each in held.items()} for group, held in groups.items()}
        sizes["model"] = model
        load = leaders_bytes * ranks.is_leader + (sum(sizes.pop("optimizer").values()) if ranks.sharded else 0)
        outline = digest(json.dumps([sizes, self.model.frozen_names()], sort_keys=True))
        loads, outlines = zip(*ranks.gather([load, outline]), strict=True)
        # Where replicas can differ, only the state of rank 0 counts.
        if ranks.may_drift or len(set(outlines)) > 1:
            return {group: dict.fromkeys(each, 0) for group, each in sizes.items()}
        return choose_writers(sizes, loads)

    def _gather_small(self) -> dict[str, Any]:
        # The generators come first, in case an object draws while it gives its state.
        state = {name: part.state_dict() for name, part in reversed(self._parts.items())}
        before = self._before_lookahead
        return {**state, **before, "registered": {**state["registered"], **before.get("registered", {})}}

    def _small_state(self) -> dict[str, Any]:
        return {name: detached(part) for name, part in self._gather_small().items()}

    def _load_small(self, state: Mapping[str, Any], source: str) -> None:
        for name, part in self._parts.items():
            try:
                if name in state:
                    part.load_state_dict(state[name])
            except ConfigError:
                raise
            except (KeyError, TypeError, ValueError, AttributeError) as error:
                raise StateMismatch(f"{source} does not fit, and nothing was loaded: {name}: {error!r}") from error
