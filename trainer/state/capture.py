"""Hold one step's tensors for the writer.

In host memory the writer reads them where they are, until `preserve` copies what it has not finished with. From an
accelerator they flow to host buffers on a side stream, and `preserve` waits for that.
"""

import functools
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import paddle

from checkpoint import fs
from checkpoint.snapshot import SnapshotTensor, StagingBuffer
from trainer.runtime import accelerator
from trainer.runtime.accelerator import Accelerator
from trainer.state.digest import digest
from trainer.state.memory import host_view, memory_of, to_array

# Less than this is hashed sooner than a thread is started.
_BYTES_A_THREAD = 16 << 20


class _Hashes:
    """Computed once, by whichever thread needs them first."""

    def __init__(self, arrays: dict[str, np.ndarray]) -> None:
        self._arrays, self._lock = arrays, threading.Lock()
        self._found: dict[str, str] | None = None

    def __call__(self) -> dict[str, str]:
        with self._lock:
            if self._found is None:
                arrays = list(self._arrays.values())
                threads = min(sum(each.nbytes for each in arrays) // _BYTES_A_THREAD, fs.MOST_THREADS)
                self._found = dict(zip(self._arrays, fs.in_parallel(digest, arrays, threads), strict=True))
            return self._found


class Capture:
    def __init__(self) -> None:
        self._buffer = StagingBuffer()
        self._live: list[SnapshotTensor] = []
        self._live_hashes: list[_Hashes] = []
        # With their layouts. Making them anew would be half of the time for which a save blocks the loop.
        self._earlier: dict[str, tuple[tuple, SnapshotTensor]] = {}
        self._host_buffers: dict[str, paddle.Tensor] = {}
        self._side_stream: paddle.device.Stream | None = None
        # The device memory that is being copied, which must not be freed meanwhile.
        self._sources: list[Any] = []
        # How long `preserve` has taken, since its owner last set this to 0.
        self.seconds = 0.0

    def hold(
        self, name: str, tensor: paddle.Tensor, *, must_be_finite: bool = False, volatile: bool = False
    ) -> SnapshotTensor:
        """A `volatile` tensor may change in the forward pass, so it is copied at once."""
        # A view keeps its memory alive, so no other tensor can have come to lie at that address.
        layout, known = (tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.strides), self._earlier.get(name)
        if known is not None and known[0] == layout and not volatile and known[1].renew():
            held = known[1]
        elif (found := host_view(tensor)) is not None and not volatile:
            _, held = self._earlier[name] = layout, SnapshotTensor(found, live=True)
        elif not (volatile or tensor.place.is_cpu_place()) and tensor.size and (device := accelerator.current()):
            view, copied = self._copy_from_device(name, tensor, device)
            wait = functools.partial(self._wait_for, copied)
            return SnapshotTensor(view, must_be_finite=must_be_finite, wait=wait)
        else:
            return SnapshotTensor(to_array(tensor) if found is None else found.copy(), must_be_finite=must_be_finite)
        held.must_be_finite = must_be_finite
        self._live.append(held)
        return held

    def hash(self, tensors: Mapping[str, paddle.Tensor]) -> Callable[[], dict[str, str]]:
        """Gives each tensor's hash as of now, on any thread. Host memory is not copied: `preserve` hashes it."""
        live, copies, events = {}, {}, []
        for name, tensor in tensors.items():
            if (view := host_view(tensor)) is not None:
                live[name] = view
            elif tensor.size and not tensor.place.is_cpu_place() and (device := accelerator.current()):
                copies[name], copied = self._copy_from_device(f"hash/{name}", tensor, device)
                events = [copied]
            else:
                copies[name] = to_array(tensor)
        self._live_hashes.append(of_live := _Hashes(live))

        def hashes() -> dict[str, str]:
            for event in events:
                self._wait_for(event)
            return of_live() | _Hashes(copies)()

        return hashes

    def preserve(self) -> None:
        """Call before anything can change the tensors. Afterwards the snapshot shares nothing with them."""
        began = time.perf_counter()
        if self._live:
            self._buffer.copy(self._live)
            self._live = []
        while self._live_hashes:
            self._live_hashes.pop()()
        self._finish_copies()
        self.seconds += time.perf_counter() - began

    def release(self) -> None:
        """The snapshot has been written, or given up."""
        self._live, self._live_hashes = [], []
        self._finish_copies()

    def _copy_from_device(self, name: str, tensor: paddle.Tensor, device: Accelerator) -> tuple[np.ndarray, Any]:
        """Host memory, and the event at which it will hold the tensor."""
        source, buffer = tensor.detach().contiguous(), self._host_buffers.get(name)
        if buffer is None or buffer.shape != source.shape or buffer.dtype != source.dtype:
            buffer = self._host_buffers[name] = device.host_buffer(source.shape, source.dtype)
        side = self._side_stream = self._side_stream or paddle.device.Stream()
        side.wait_stream(paddle.device.current_stream())
        self._sources.append(memory_of(source))
        with paddle.device.stream_guard(side):
            buffer.copy_(source, False)
        view = host_view(buffer)
        assert view is not None
        return view, side.record_event()

    def _wait_for(self, copied: Any) -> None:
        """A method, so that whoever may wait for a copy keeps its stream and its source alive."""
        accelerator.wait_for(copied)

    def _finish_copies(self) -> None:
        # The host waits, since `set_value` and the collectives write without regard to the main stream.
        if self._sources:
            accelerator.wait_for(self._side_stream)
            self._sources = []
