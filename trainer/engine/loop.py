"""The training loop."""

import contextlib
import copy
import math
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from checkpoint.errors import CheckpointError
from trainer.callbacks import best, cadence
from trainer.callbacks.divergence import Diverged
from trainer.data.labels import count_tokens
from trainer.data.steps import Step
from trainer.engine.evaluation import Interrupted
from trainer.engine.rollback import roll_back
from trainer.engine.save_clock import SaveClock
from trainer.engine.session import Session
from trainer.errors import Preempted, TrainingError
from trainer.logs import logger
from trainer.runtime.ranks import Votes
from trainer.runtime.stop import REASONS
from trainer.runtime.watchdog import Watchdog
from trainer.state import rng

if TYPE_CHECKING:
    from trainer.trainer import Trainer


class Loop:
    """One call of `train()`."""

    def __init__(self, trainer: "Trainer", session: Session, ignore_keys: list[str] | None) -> None:
        self.trainer, self.session, self._ignore_keys = trainer, session, ignore_keys
        self.args, self.state, self.control = trainer.args, trainer.state, trainer.control
        self.events, self.feed, self.saver = session.events, session.feed, session.saver
        self._watchdog = Watchdog(self.args.hang_timeout)
        self._votes = Votes()
        self._evaluated_step: int | None = None
        self._may_interrupt = False

    def run(self, resume_from: Any) -> None:
        self.session.check_unchanged()
        with self._running(resume_from):
            while True:
                try:
                    self._train()
                    break
                except Diverged as problem:
                    roll_back(self.session, problem)
                    self._evaluated_step = None
                    self._repeat_openings("on_epoch_begin")
            if self.args.load_best_model_at_end:
                self.session.load_best_model()
            self.events.fire("on_train_end")

    def _train(self) -> None:
        # A checkpoint may have been taken before its step's evaluation was over.
        self._finish_step()
        while not self.control.should_training_stop:
            if not self.state.in_epoch:
                self.state.in_epoch, self.state.epoch_began_at = True, self.state.global_step
                self.events.fire("on_epoch_begin")
            began = time.perf_counter()
            if (step := self.feed.next_step()) is not None:
                self._take_step(step, began)
            self._finish_step()

    def _take_step(self, step: Step, began: float) -> None:
        state, watch = self.state, self.session.spike_watch
        self.events.fire("on_step_begin")
        watch.begin_step(state.global_step + 1, self.feed.span_of(step))
        outcome = self.trainer.updater.run(step.batches, self.session.run_state)
        if outcome.loss is not None and len(self.feed.skips) < self.args.max_rollbacks:
            watch.observe(state.global_step + 1, outcome.loss)
        self.feed.advance(step)
        self.trainer.count_step(outcome, step.end - step.start)
        state.epoch = self.feed.epochs_done
        tokens = sum(map(count_tokens, step.batches)) * self.session.ranks.size
        self.trainer.progress.step_done(outcome.loss or 0.0, time.perf_counter() - began, step.end - step.start, tokens)
        cadence.after_step(self.args, state, self.control)
        self.events.fire("on_step_end")

    def _finish_step(self) -> None:
        """All that lies between two steps. What is due stays in `control`, and so in a checkpoint, until it is done."""
        control = self.control
        self._watchdog.feed()
        with contextlib.suppress(Interrupted):
            self._log_and_evaluate()
            epoch_is_over = self.feed.epoch_is_over or control.should_epoch_stop
            if self.state.in_epoch and (epoch_is_over or control.should_training_stop):
                self._end_epoch(epoch_is_over)
                self._log_and_evaluate()
        is_over = control.should_training_stop and not control.should_evaluate
        votes = self._votes
        if not votes.writer_busy:
            self._wait_for_save()
        if is_over or votes.stop:
            self._save_and_wait()
        elif control.should_save or votes.save:
            self._save()
        if votes.stop and not is_over:
            raise Preempted(self.state.global_step, REASONS[votes.stop - 1])
        self._watchdog.feed()

    def _end_epoch(self, is_over: bool) -> None:
        self.state.in_epoch = self.control.should_epoch_stop = False
        if is_over:
            self.feed.next_epoch()
            self.state.epoch = self.feed.epochs_done
        self.saver.is_current = False
        cadence.after_epoch(self.args, self.control)
        self.control.should_training_stop |= self._is_out_of_data()
        self.events.fire("on_epoch_end")

    def _log_and_evaluate(self) -> None:
        state, control = self.state, self.control
        if control.should_log and state.steps_since_log:
            row = {"loss": state.loss_since_log / state.steps_since_log, "learning_rate": state.last_learning_rate}
            state.loss_since_log, state.steps_since_log, self.saver.is_current = 0.0, 0, False
            self.trainer.log({**row, "global_step": state.global_step, **self.feed.skipped_so_far()})
        control.should_log = False
        self._agree()
        if control.should_evaluate and self._evaluated_step != state.global_step:
            self._may_interrupt = True
            try:
                with rng.preserved():
                    metrics = self.trainer.evaluate(ignore_keys=self._ignore_keys)
            finally:
                self._may_interrupt = False
            self._note_evaluation(metrics)
            self._agree()
        control.should_evaluate = False

    def _note_evaluation(self, metrics: dict[str, float]) -> None:
        self._evaluated_step, self.saver.is_current = self.state.global_step, False
        self.session.evaluation = self.state.global_step, metrics
        self.control.should_evaluate = False
        if best.note_evaluation(self.args, self.state, metrics):
            self.session.note_best_checkpoint()
            self.control.should_save = True

    def settle(self) -> None:
        """A callback is about to save. The event that it is in must be over first, or a resume would miss the rest."""
        event, arguments = self.events.event
        if self.trainer.updater.in_progress or event in ("on_step_begin", "on_prediction_step"):
            raise TrainingError("a checkpoint holds a whole step; in this event, set control.should_save instead")
        self.events.finish_event()
        if event == "on_evaluate" and self._may_interrupt:
            self._note_evaluation(arguments["metrics"])

    def should_interrupt_evaluation(self) -> bool:
        self._watchdog.feed()
        if not self._may_interrupt:
            return False
        stop = self.session.ranks.agree(Votes(stop=self._stop_vote())).stop
        self._votes = self._votes._replace(stop=max(stop, self._votes.stop))
        return bool(stop)

    def _save(self) -> None:
        self._wait_for_save()
        self._votes = self._votes._replace(save=False)
        # With an evaluation still to come, the save that belongs after it stays due.
        self.control.should_save &= self.control.should_evaluate
        self.saver.start()
        if not self.args.async_save:
            self._wait_for_save()

    def _save_and_wait(self) -> None:
        self.saver.wait()
        while not self.saver.is_current:
            self._watchdog.feed()
            self._save()
            self.saver.wait()

    def _wait_for_save(self) -> None:
        if self.saver.is_in_flight:
            self.saver.wait()
            # Callbacks have had their say in on_save.
            self._agree()

    def _agree(self) -> None:
        """What any rank wants, all do: a signal, a file, the clock or a callback may have reached only that one."""
        flags = {name: bool(getattr(self.control, name)) for name in Votes._fields if name.startswith("should_")}
        requested = self.trainer.stop_requests.save_requested() or self._votes.save
        own = Votes(
            self._stop_vote(),
            requested or (self.trainer.progress.steps > 0 and self.saver.clock.is_due()),
            self.saver.is_busy,
            stopped_by=self.state.stopped_by or "",
            **flags,
        )
        self._votes = votes = self.session.ranks.agree(own)
        vars(self.control).update({name: getattr(votes, name) for name in flags})
        self.state.stopped_by = votes.stopped_by or None

    def _stop_vote(self) -> int:
        progress = self.trainer.progress
        reason = self.trainer.stop_requests.stop_reason(
            progress.steps > 0, progress.seconds_per_step + self.saver.last_seconds
        )
        return 0 if reason is None else 1 + REASONS.index(reason)

    def _is_out_of_data(self) -> bool:
        if self.feed.is_exhausted and self.state.global_step < self.state.max_steps:
            logger.warning("train_dataset has run out at step %d of %d.", self.state.global_step, self.state.max_steps)
            return True
        return self.args.max_steps <= 0 and self.feed.epoch >= math.ceil(self.args.num_train_epochs)

    @contextlib.contextmanager
    def _running(self, resume_from: Any) -> Iterator[None]:
        """Take the folder, find the place to go on from, and record how it all ends."""
        folder, requests = self.session.folder, self.trainer.stop_requests
        with requests, contextlib.ExitStack() as cleanup:
            folder.open()
            upload_seconds: list[float | None] = [0.0]
            cleanup.callback(lambda: folder.close(upload_seconds[0]))
            self.session.resumer.begin(resume_from)
            cleanup.callback(self.feed.close)
            try:
                self._open()
                with self.trainer.progress.shown(), self._watchdog:
                    yield
            except Preempted as stop:
                logger.info(
                    "Stopped at step %d (%s) and saved. Run the same command to resume.", stop.step, stop.reason
                )
                folder.record("preempted", step=stop.step, reason=stop.reason)
                folder.close(requests.seconds_left())
                requests.preempted(stop.reason, self.session.ranks.is_leader)
                self.session.ranks.leave_together()
                raise
            except BaseException as error:
                self._let_the_writer_finish()
                # Memory may hold half a step, so another train() in this process goes back to a checkpoint.
                self.session.resumer.memory_was_chosen(False)
                folder.record("failed", step=self.state.global_step, error=f"{type(error).__name__}: {error}"[:2000])
                upload_seconds[0] = requests.seconds_left()
                raise
            folder.record("finished", step=self.state.global_step)
            upload_seconds[0] = None

    def _open(self) -> None:
        session, state, folder = self.session, self.state, self.session.folder
        is_still_there = any(session.ranks.gather(self.events.has(state.stopped_by or "")))
        if state.stopped_by and (not is_still_there or "stopped_by" in self.args.allow_changes):
            logger.info("%s had ended this run, and no longer does.", state.stopped_by)
            state.stopped_by = None
        is_finished = state.global_step >= state.max_steps or bool(state.stopped_by) or self._is_out_of_data()
        if is_finished:
            how = f", ended by {state.stopped_by} (allow_changes stopped_by goes on)" if state.stopped_by else ""
            logger.info("The run is finished at step %d%s; there is nothing to train.", state.global_step, how)
        else:
            session.check_space()
        journal = folder.store.journal
        facts = {"max_steps": state.max_steps, "previous": journal.progress(), "origin": session.resumer.origin}
        folder.record("start", step=state.global_step, resumed=state.global_step > 0, **facts)
        self.saver.clock = SaveClock(
            self.args.save_interval, journal.events() if self.args.save_interval == "auto" else ()
        )
        session.rewind_metrics()
        folder.tidy()
        folder.start_mirror()
        session.run_state.optimizer.clear_gradients()
        self.control.should_training_stop, state.epoch = False, self.feed.epochs_done
        if state.global_step or state.in_epoch or session.resumer.loaded:
            self._repeat_openings("on_train_begin", "on_epoch_begin")
        else:
            self.events.fire("on_train_begin")
        self.control.should_training_stop |= is_finished
        session.run_state.check_savable()
        # A rollback needs somewhere to go.
        self.control.should_save |= (
            bool(self.args.max_rollbacks) and not state.global_step and not self.saver.is_current
        )

    def _repeat_openings(self, *events: str) -> None:
        """Callbacks set themselves up in these events. Their effect on the run's state is in the checkpoint already."""
        session, then = self.session, copy.copy(self.state)
        then.epoch, then.global_step = float(self.feed.epoch), then.epoch_began_at
        repeated = [event for event in events if event != "on_epoch_begin" or self.state.in_epoch]
        with session.run_state.unchanged():
            for event in repeated:
                self.events.fire(event, then if event == "on_epoch_begin" else None)
        if any(session.ranks.gather(any(map(self.events.is_heard_by_users, repeated)))) and session.resumer.loaded:
            session.load_tensors_again(session.resumer.loaded)

    def _let_the_writer_finish(self) -> None:
        try:
            self.saver.wait()
        except (CheckpointError, Diverged) as error:
            logger.error("%s", error)
