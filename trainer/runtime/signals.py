"""Keep the signals that ask for a stop from killing the process, before and after training as well."""

import atexit
import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType

SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
_OUTLAST_SECONDS = 5.0

# Takes the signal, and whether the terminal sent it, in which case the whole foreground group has it.
Listener = Callable[[signal.Signals, bool], None]
_listeners: list[Listener] = []


@contextlib.contextmanager
def received_by(listener: Listener) -> Iterator[None]:
    """Block the signals, and hand them to `listener` on a thread of its own. Enter this before any thread starts.

    A handler would not do: importing Paddle replaces the one for SIGTERM, and none runs during a long call into C.
    Child processes inherit the block, so one that enters this too misses nothing that was sent while it started.
    """
    is_over, ending, seen = False, threading.Lock(), set()

    def receive() -> None:
        while True:
            # Not sigtimedwait, which returns garbage after the process has been suspended for longer than its timeout.
            info = signal.sigwaitinfo(SIGNALS)
            with ending:
                if is_over:
                    return
            seen.add(info.si_signo)
            _listeners[-1](signal.Signals(info.si_signo), info.si_code > 0)

    signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    thread = threading.Thread(target=receive, name="signal-receiver", daemon=True)
    with diverted_to(listener):
        thread.start()
        try:
            yield
        finally:
            with ending:
                is_over = True
                if thread.is_alive():
                    signal.pthread_kill(thread.ident or 0, signal.SIGUSR1)
            thread.join()
            for number in seen | (signal.sigpending() & set(SIGNALS)):
                signal.signal(number, outlast(number, signal.getsignal(number)))
            ignore_at_exit()
            signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)


@contextlib.contextmanager
def diverted_to(listener: Listener) -> Iterator[None]:
    """Within this, what `received_by` receives goes to another listener."""
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


def ignore_at_exit() -> None:
    """The exit code is settled, and Python takes a while to unload Paddle."""
    atexit.unregister(_ignore)
    atexit.register(_ignore)


def outlast(number: int, handler: object) -> Callable[[int, FrameType | None], None]:
    """A handler that drops a sender's repeats for a few seconds, and then gives way to `handler`."""
    until = time.monotonic() + _OUTLAST_SECONDS

    def drop(_: int, frame: FrameType | None) -> None:
        if time.monotonic() > until:
            signal.signal(number, handler)  # type: ignore[arg-type]
            signal.raise_signal(number)

    drop.gives_way_to = handler  # type: ignore[attr-defined]
    return drop


def _ignore() -> None:
    for number in SIGNALS:
        signal.signal(number, signal.SIG_IGN)
