"""Run one save at a time beside the training loop."""

import threading
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class Background(Generic[T]):
    """`work` on a thread of its own. However it ends, `result` tells."""

    def __init__(self, work: Callable[[], T]) -> None:
        self._error: BaseException | None = None
        self._thread = threading.Thread(target=self._run, args=(work,), name="checkpoint-writer")
        self._thread.start()

    @property
    def done(self) -> bool:
        return not self._thread.is_alive()

    def result(self) -> T:
        self._thread.join()
        if self._error is not None:
            raise self._error
        return self._value

    def _run(self, work: Callable[[], T]) -> None:
        try:
            self._value = work()
        except Exception as error:
            self._error = error
        except BaseException as error:
            # Raised as it is, a SystemExit from the writer would end the run as if all were well.
            self._error = RuntimeError(f"the checkpoint writer died: {error!r}")
