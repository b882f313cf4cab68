"""Copy many arrays as fast as one large one.

glibc writes past the cache only in a single copy of tens or hundreds of megabytes, and a state's tensors are smaller.
`streaming_copy.c` does so at any size. It is built on installing where there is a C compiler; elsewhere NumPy copies.
"""

import bisect
import ctypes
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from checkpoint import fs

# What a thread takes at a time. Less is copied sooner than a thread is started and fed.
_PART = 16 << 20
_PAGE, _LARGE = 4096, 64 << 10


def room_for(sizes: Sequence[int]) -> int:
    """The bytes that `copy_in_parallel` needs for arrays of these sizes, or for some of them."""
    return sum(size + _PAGE if size >= _LARGE else size for size in sizes)


def copy_in_parallel(sources: Sequence[np.ndarray], memory: np.ndarray) -> list[np.ndarray]:
    """Copy `sources` into `memory`, on several cores, and return each one's copy. All are contiguous bytes."""
    copies = list(_places(sources, memory))
    starts, copy = list(itertools.accumulate(map(len, sources), initial=0)), streaming_copy() or np.copyto

    def copy_part(low: int) -> None:
        high = min(low + _PART, starts[-1])
        for index in range(bisect.bisect(starts, low) - 1, bisect.bisect_left(starts, high)):
            part = slice(max(0, low - starts[index]), high - starts[index])
            if len(sources[index]) < _LARGE:
                copies[index][part] = sources[index][part]
            else:
                copy(copies[index][part], sources[index][part])

    fs.in_parallel(copy_part, range(0, starts[-1], _PART))
    return copies


def _places(sources: Sequence[np.ndarray], memory: np.ndarray) -> Iterator[np.ndarray]:
    """A load waits for a recent store to the same offset in a page (4K aliasing), so the two lie half a page apart."""
    start, base = 0, memory.ctypes.data
    for source in sources:
        if len(source) >= _LARGE:
            start += (source.ctypes.data + _PAGE // 2 - base - start) % _PAGE
        yield memory[start : start + len(source)]
        start += len(source)


@functools.cache
def streaming_copy() -> Callable[[np.ndarray, np.ndarray], None] | None:
    """A function like `np.copyto` for contiguous bytes, or None if the library has not been built."""
    try:
        function = np.ctypeslib.load_library("_streaming_copy.abi3.so", __file__).streaming_copy
    except OSError:
        return None
    function.argtypes, function.restype = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t], None

    def copy(target: np.ndarray, source: np.ndarray) -> None:
        assert target.nbytes == source.nbytes and target.flags.c_contiguous and source.flags.c_contiguous
        function(target.ctypes.data, source.ctypes.data, source.nbytes)

    return copy
