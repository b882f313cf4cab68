"""Save a run: the snapshot on the loop's thread, the write on another. One save is in flight at a time."""

import contextlib
import copy
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from checkpoint.background import Background
from checkpoint.errors import FolderBusy, NonFiniteState, SaveFailed
from checkpoint.snapshot import Snapshot
from trainer.callbacks import best
from trainer.callbacks.base import TrainerState
from trainer.callbacks.divergence import Diverged, SpikeWatch
from trainer.callbacks.handler import CallbackHandler
from trainer.callbacks.throughput import LostTime
from trainer.config.arguments import TrainingArguments
from trainer.distributed.ranks import Ranks
from trainer.engine.folder import RunFolder
from trainer.engine.save_clock import SaveClock
from trainer.engine.settings import Settings, as_json
from trainer.errors import ReplicasDiffer
from trainer.state import rng
from trainer.state.capture import Capture
from trainer.state.iterators import IteratorWatch
from trainer.state.pretrained import PretrainedFiles
from trainer.state.replicas import ReplicaCheck
from trainer.state.run_state import RunState


@dataclass
class _InFlight:
    writing: Background[float]
    state: TrainerState
    blocked_seconds: float


@dataclass(eq=False)
class Checkpointer:
    args: TrainingArguments
    settings: Settings
    run_state: RunState
    capture: Capture
    files: PretrainedFiles
    folder: RunFolder
    ranks: Ranks
    events: CallbackHandler
    spike_watch: SpikeWatch
    iterators: IteratorWatch
    replicas: ReplicaCheck

    def __post_init__(self) -> None:
        self.clock = SaveClock(None)
        self.last_seconds, self.lost = 0.0, LostTime()
        # Which run this is and how it began, for every manifest. None until the Trainer has found its run.
        self.origin: dict[str, Any] | None = None
        # Without users' code, only the update changes the weights, so the copy can wait for it.
        self.runs_users_code = True
        self._saved_version: tuple | None = None
        self._in_flight: _InFlight | None = None

    @property
    def is_current(self) -> bool:
        """Whether the folder has, or is about to have, a checkpoint of the state as it is now."""
        return self._saved_version == self.run_state.version()

    @property
    def is_in_flight(self) -> bool:
        """Whether a save has not been waited for yet. Unlike `is_busy`, this is the same on every rank."""
        return self._in_flight is not None

    @property
    def is_busy(self) -> bool:
        return self._in_flight is not None and not self._in_flight.writing.done

    def note_loaded(self) -> None:
        """The state has just come from a checkpoint in the folder."""
        self._saved_version = self.run_state.version()

    def save(self, *, blocking: bool, more_info: Callable[[], dict[str, Any]] = dict, by_caller: bool = False) -> None:
        """Save into the run folder. Without `blocking`, `wait` has to follow.

        `more_info` adds to the manifest. It may run users' code, so it is called once that cannot reach the snapshot.
        A caller may go on to change anything, so the checkpoint of one is never taken for current.
        """
        self.wait()
        began, is_written, is_described = time.perf_counter(), threading.Event(), threading.Event()
        self.clock.save_began()
        snapshot = self._snapshot(self.folder.store.root, refresh=by_caller)
        compare_replicas = self.replicas.begin(snapshot.step)
        if self.runs_users_code and not blocking:
            self.capture.preserve()
        blocked, self.capture.seconds = time.perf_counter() - began, 0.0

        def wait_for_info() -> None:
            is_written.set()
            is_described.wait()

        def write() -> float:
            try:
                if not blocking:
                    # The loop is held up until then, and the longer if it has to share the interpreter.
                    is_described.wait()
                compare_replicas()
                self.folder.commit(snapshot)
            finally:
                is_written.set()
            seconds = time.perf_counter() - began
            self.folder.record("save", step=snapshot.step, seconds=round(seconds, 4), blocked_seconds=round(blocked, 4))
            self.folder.prune()
            return seconds

        snapshot.on_written = wait_for_info
        self._in_flight = _InFlight(Background(write), copy.copy(self.events.state), blocked)
        self._saved_version = None if by_caller else self.run_state.version()
        try:
            if blocking:
                is_written.wait()
                self._in_flight.blocked_seconds = time.perf_counter() - began
            snapshot.info.update(more_info())
        except BaseException:
            # Such as a KeyboardInterrupt, after which the caller's code goes on beside the writer.
            self.capture.preserve()
            raise
        finally:
            is_described.set()
        if blocking:
            self.wait()

    def wait(self) -> None:
        """Return once the save in flight is durable, or raise what went wrong with it."""
        if self._in_flight is None:
            return
        flight, began = self._in_flight, time.perf_counter()
        step = flight.state.global_step
        try:
            self.last_seconds = flight.writing.result()
        except Exception as error:
            self._saved_version = None
            if isinstance(error, NonFiniteState):
                raise Diverged(str(error), step, step) from None
            if isinstance(error, SaveFailed | FolderBusy | ReplicasDiffer):
                raise
            raise SaveFailed(f"could not save step {step}: {error!r}. Earlier checkpoints are intact.") from error
        finally:
            if flight.writing.done:
                self._in_flight = None
                self._clean_up()
        cost = flight.blocked_seconds + time.perf_counter() - began
        self.clock.save_ended(cost, self.last_seconds)
        self.lost.saves += cost + self.capture.seconds
        with rng.preserved():
            self.events.fire("on_commit", flight.state)
            self.events.fire("on_save", flight.state)

    def compare_replicas(self) -> None:
        """As a save does. None may be in flight."""
        try:
            self.replicas.begin(self.events.state.global_step)()
        finally:
            self.capture.release()

    def save_elsewhere(self, path: Path) -> None:
        """A full checkpoint outside the run's numbering. It is durable when this returns."""
        self.wait()
        self.compare_replicas()
        try:
            self.folder.commit_elsewhere(self._snapshot(path.absolute().parent, refresh=True), path)
        finally:
            self._clean_up()

    @contextlib.contextmanager
    def holding_folder(self, keep: bool = False) -> Iterator[None]:
        """For one call from outside `train()`. With `keep`, the folder stays held if that call succeeds."""
        stays_open = self.folder.is_open
        self.folder.open()
        try:
            yield
            stays_open |= keep
        finally:
            if not stays_open:
                self.folder.close()

    def _snapshot(self, near: Path, refresh: bool) -> Snapshot:
        args, state, control = self.args, self.events.state, self.events.control
        step = state.global_step
        self.iterators.report()
        snapshot = Snapshot(
            step,
            best_step=state.best_step if args.metric_for_best_model else None,
            safe_step=self.spike_watch.safe_step(step) if args.max_rollbacks else None,
            info={
                **self.settings.circumstances(),
                **self.run_state.model.base_facts,
                **self.lost.for_manifest(),
                "origin": dict(self.origin or self.settings.new_origin()),
                "finished": control.should_training_stop and not (control.should_evaluate or state.in_epoch),
                "metrics": as_json(state.evaluation) if state.evaluated_step == step else {},
                "metric_name": best.metric_name(args) if args.metric_for_best_model else None,
            },
        )
        try:
            self.run_state.add_to(snapshot, near, self.settings.values, args.max_shard_size, refresh)
        except BaseException as error:
            self._clean_up()
            if isinstance(error, OSError):
                raise SaveFailed(f"could not save into {near}: {error}. Earlier checkpoints are intact.") from error
            raise
        return snapshot

    def _clean_up(self) -> None:
        self.capture.release()
        self.files.clean_up()
