import itertools

import numpy as np
import pytest

from checkpoint import copying


@pytest.mark.skipif(not copying.streaming_copy(), reason="installed without a C compiler")
def test_every_byte_arrives_and_no_other_is_touched_at_any_alignment():
    source = np.random.default_rng(0).integers(1, 256, 2000, np.uint8)
    for offset, size in itertools.product(range(65), [0, 1, 63, 64, 65, 511, 512, 513, 576, 1024, 1900]):
        target = np.zeros(2000, np.uint8)
        copying.streaming_copy()(target[offset : offset + size], source[3 : 3 + size])
        assert target.tobytes() == bytes(offset) + source[3 : 3 + size].tobytes() + bytes(2000 - offset - size)


@pytest.mark.parametrize("is_built", [True, False])
@pytest.mark.parametrize("sizes", [[], [0], [100], [0, 100, 0, 0, 200, 0], [7, 1000, 93, 1, 99, 250]])
def test_arrays_are_copied_wherever_the_threads_parts_end(monkeypatch, is_built, sizes):
    monkeypatch.setattr(copying, "_PART", 100)
    monkeypatch.setattr(copying, "_LARGE", 95)
    if not is_built:
        monkeypatch.setattr(copying, "streaming_copy", lambda: None)
    sources = [np.random.default_rng(size).integers(1, 256, size, np.uint8) for size in sizes]
    memory = np.zeros(copying.room_for(sizes), np.uint8)
    assert list(map(bytes, copying.copy_in_parallel(sources, memory))) == list(map(bytes, sources))
    assert np.count_nonzero(memory) == sum(sizes)


def test_a_large_copy_lies_half_a_page_from_its_source_and_the_room_suffices_at_any_address():
    size, pages = 64 << 10, np.ones(1 << 20, np.uint8)
    for offset in range(0, 4096, 61):
        sources = [pages[offset : offset + size], pages[:7], pages[1 : 1 + size]]
        first, _, last = copying.copy_in_parallel(sources, np.zeros(copying.room_for([size, 7, size]), np.uint8))
        for copy, source in ((first, sources[0]), (last, sources[2])):
            assert (copy.ctypes.data - source.ctypes.data) % 4096 == 2048 and copy.sum() == size
