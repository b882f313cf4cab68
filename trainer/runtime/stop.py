"""Requests to save or stop: signals, deadlines, and the SAVE and STOP files."""

import os
import signal
import threading
import time
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any

SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
# Ranks vote with a position in this list. The later one wins, so that a person's wish beats a scheduler's.
REASONS = ("max_runtime", "end of the Slurm job", "SIGUSR1", "SIGTERM", "STOP", "SIGINT")
# Launchers repeat a signal within this time; a person who means it takes longer.
_DELIBERATE_SECONDS = 0.7

_command_started: float | None = None


def mark_command_start() -> None:
    """Count `max_runtime` from now rather than from the making of the Trainer."""
    global _command_started
    _command_started = time.monotonic()


class StopRequests:
    """A context in which signals only set a flag. Earlier handlers are still called, and are restored at the end."""

    def __init__(self, folder: Path, max_runtime: float | None, clock: Callable[[], float] = time.monotonic) -> None:
        self._folder, self._clock = folder, clock
        self._deadline = None if max_runtime is None else (_command_started or clock()) + max_runtime
        self._reason: str | None = None
        self._interrupted_at: float | None = None
        self._earlier: dict[int, Any] = {}

    def __enter__(self) -> "StopRequests":
        self._reason = self._interrupted_at = None
        if threading.current_thread() is threading.main_thread():
            self._earlier = {number: signal.signal(number, self._on_signal) for number in SIGNALS}
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._earlier.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        self._earlier = {}

    def stop_reason(self, made_progress: bool, margin: float = 0.0) -> str | None:
        """Why the run should stop at this boundary. `margin` is about what one more step and a save would take.

        A deadline waits for the first step, or a short limit would restart the run for ever.
        """
        if self._reason is None and self._take_file("STOP"):
            self._reason = "STOP"
        if self._reason is None and made_progress and self._deadline is not None and self._clock() >= self._deadline:
            self._reason = "max_runtime"
        return self._reason

    def save_requested(self) -> bool:
        return self._take_file("SAVE")

    def seconds_left(self) -> float:
        """How long the process can still expect to live, once it has been asked to stop."""
        return 20.0

    def preempted(self, reason: str, is_leader: bool) -> None:
        """The last thing before `Preempted` is raised, when everything is saved."""

    def _take_file(self, name: str) -> bool:
        try:
            os.unlink(f"{self._folder}/{name}")
        except OSError:
            return False
        return True

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and os.isatty(2):
            if self._interrupted_at is None:
                self._interrupted_at = self._clock()
                os.write(2, b"\nFinishing the step and saving. Ctrl-C again quits at once.\n")
            elif self._clock() - self._interrupted_at > _DELIBERATE_SECONDS:
                # Safe at any instant, like a kill. The escape code gives back the cursor that a bar has hidden.
                os.write(2, b"\x1b[?25h\n")
                os._exit(128 + signal.SIGINT)
        self._reason = max(self._reason or REASONS[0], signal.Signals(number).name, key=REASONS.index)
        earlier = self._earlier.get(number)
        if callable(earlier) and earlier is not signal.default_int_handler:
            earlier(number, frame)
