"""One step's state, ready to be written while training goes on."""

import functools
import json
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from checkpoint import tree
from checkpoint.copying import copy_in_parallel, room_for
from checkpoint.errors import SaveFailed
from checkpoint.manifest import SLICED_FORMAT
from checkpoint.placement import Placement, Share, part_to_write
from checkpoint.reader import MAX_STATE_BYTES
from checkpoint.regions import overlaps
from checkpoint.tensors import bytes_of


class SnapshotTensor:
    """A tensor that waits for the writer. A live one is still the model's memory, until `StagingBuffer` copies it."""

    __slots__ = (
        "_as_made",
        "_bytes",
        "_lock",
        "_wait",
        "dtype",
        "is_live",
        "must_be_finite",
        "nbytes",
        "placement",
        "shape",
    )

    def __init__(
        self,
        array: np.ndarray,
        *,
        live: bool = False,
        must_be_finite: bool = False,
        wait: Callable[[], object] | None = None,
    ) -> None:
        """`wait` blocks until `array` has been filled, for a copy from a device that is still under way."""
        self.dtype, self.shape, self.nbytes = array.dtype, array.shape, array.nbytes
        self.is_live, self.must_be_finite, self._wait = live, must_be_finite, wait
        self._bytes: np.ndarray | None = bytes_of(array if array.flags.c_contiguous else array.copy(order="C"))
        self._lock = threading.Lock()
        # For a slice: where it lies in the whole tensor.
        self.placement: Placement | None = None
        self._as_made = (self._bytes, self.shape, self.nbytes) if live else None

    def renew(self) -> bool:
        """Make one that began live, and has been released, as it was made. Says whether this is such a one."""
        if self._bytes is not None or self._as_made is None:
            return False
        self._bytes, self.shape, self.nbytes = self._as_made
        self.is_live, self.placement = True, None
        return True

    def copy_to(self, out: np.ndarray, start: int) -> None:
        if self._wait is not None:
            self._wait()
        with self._lock:
            assert self._bytes is not None
            np.copyto(out, self._bytes[start : start + len(out)])

    def narrow(self, start: int, stop: int) -> None:
        """Let go of all but that range of the elements, so that no more is ever copied."""
        width = self.dtype.itemsize
        with self._lock:
            assert self._bytes is not None
            self._bytes = self._bytes[start * width : stop * width]
            self.shape, self.nbytes = (stop - start,), (stop - start) * width

    def live_bytes(self) -> np.ndarray | None:
        return self._bytes if self.is_live else None

    def move_to(self, copy: np.ndarray) -> None:
        """Read from `copy` from now on. When this returns, no read of the live memory is under way."""
        with self._lock:
            self._bytes, self.is_live = None if self._bytes is None else copy, False

    def release(self) -> None:
        with self._lock:
            self._bytes, self.is_live = None, False


class _Unpadded(SnapshotTensor):
    """A local array with padding between its rows, which is left out piece by piece."""

    def __init__(self, padded: SnapshotTensor, placement: Placement) -> None:
        super().__init__(np.empty(0, padded.dtype), must_be_finite=padded.must_be_finite)
        self._padded, self._source, self._target = padded, placement, placement.unpadded()
        self.nbytes = self._target.size * padded.dtype.itemsize

    def copy_to(self, out: np.ndarray, start: int) -> None:
        width = self.dtype.itemsize
        wanted = start // width, (start + len(out)) // width
        low, high = self._source.padded_range(*wanted)
        window = np.empty((high - low) * width, np.uint8)
        self._padded.copy_to(window, low * width)
        for each in overlaps(self._source.narrowed(low, high), self._target.narrowed(*wanted)):
            np.copyto(each.target.of(out, width), each.source.of(window, width))

    def release(self) -> None:
        self._padded.release()


class StagingBuffer:
    """Memory for copies of live tensors, reused by every save: new pages would cost more than the copy does."""

    def __init__(self) -> None:
        self._memory = np.empty(0, np.uint8)

    def copy(self, tensors: Sequence[SnapshotTensor]) -> None:
        """Copy those that are not written yet, on several cores. The save before must have ended."""
        sources = [(each, source) for each in tensors if (source := each.live_bytes()) is not None]
        if not sources:
            return
        # Room for all, since a later save may need it. A page takes no memory until it is used.
        if len(self._memory) < (room := room_for([each.nbytes for each in tensors])):
            self._memory = np.empty(room, np.uint8)
        copies = copy_in_parallel([source for _, source in sources], self._memory)
        for (each, _), copy in zip(sources, copies, strict=True):
            each.move_to(copy)


@dataclass
class Snapshot:
    """The files that one process contributes to a checkpoint. See `Manifest` for the fields that go there."""

    step: int
    resumable: bool = True
    tensor_files: dict[str, dict[str, SnapshotTensor]] = field(default_factory=dict)
    # Content, or a finished file on the same file system that is moved in.
    files: dict[str, bytes | Path] = field(default_factory=dict)
    groups: dict[str, list[str]] = field(default_factory=dict)
    aliases: dict[str, str] = field(default_factory=dict)
    # Tensor files that an earlier checkpoint probably holds already.
    reusable: set[str] = field(default_factory=set)
    best_step: int | None = None
    safe_step: int | None = None
    info: dict[str, Any] = field(default_factory=dict)
    format_version: int = 1
    # Called on the writer's thread once the files are synced. Until it returns, `info` may still be added to.
    on_written: Callable[[], object] = bool

    def add_group(
        self,
        group: str,
        stem: str,
        tensors: Mapping[str, SnapshotTensor],
        shard_bytes: int,
        *,
        frozen: Mapping[str, SnapshotTensor] | None = None,
        index: bool = False,
        rank: int | None = None,
    ) -> None:
        """Add `stem.safetensors`, or shards and, with `index`, the list of them that `from_pretrained` reads.

        With `rank`, they are that rank's files of a group that several write, and there are none without tensors.
        """
        held = {**tensors, **(frozen or {})}
        sizes = {name: each.nbytes for name, each in held.items()}
        shards = shards_of(stem, sizes, shard_bytes, frozen or (), rank)
        self.tensor_files.update({file: {name: held[name] for name in names} for file, names in shards.items()})
        self.groups.setdefault(group, []).extend(shards)
        self.reusable.update(file for file, names in shards.items() if frozen and names[0] in frozen)
        if index and len(shards) > 1:
            self.add_index(stem, shards, sum(sizes.values()))

    def add_index(self, stem: str, shards: Mapping[str, Sequence[str]], size: int) -> None:
        homes = {name: file for file, names in shards.items() for name in names}
        listing = {"metadata": {"total_size": size}, "weight_map": homes}
        self.files[f"{stem}.safetensors.index.json"] = json.dumps(listing).encode()

    def add_slices(
        self,
        group: str,
        rank: int,
        tensors: Mapping[str, tuple[SnapshotTensor, Share]],
        shard_bytes: int,
        *,
        frozen: Mapping[str, tuple[SnapshotTensor, Share]] | None = None,
        stem: str | None = None,
    ) -> None:
        """Add this rank's part of each local array, in files named after `stem`, or else the group, and the rank.

        A tensor holds the local array, or only the range of it that `part_to_write` gives; one for which that is None
        may be left out. Each is narrowed to its part, in place.
        """
        changing, fixed = (
            {name: part for name, pair in each.items() if (part := _slice_of(name, *pair)) is not None}
            for each in (tensors, frozen or {})
        )
        self.format_version = SLICED_FORMAT
        self.add_group(group, stem or group, changing, shard_bytes, frozen=fixed, rank=rank)

    def add_state(self, stem: str, state: Any) -> None:
        """Add nested state as `stem.json` and, if it has arrays, `stem.safetensors`. Nothing stays shared."""
        arrays: dict[str, np.ndarray] = {}
        content = json.dumps(tree.encode(state, arrays), allow_nan=False).encode() + b"\n"
        if len(content) > MAX_STATE_BYTES:
            raise SaveFailed(f"{stem}.json would pass the limit of {MAX_STATE_BYTES:,} bytes; use arrays for bulk data")
        self.files[f"{stem}.json"] = content
        if arrays:
            self.tensor_files[f"{stem}.safetensors"] = {
                name: SnapshotTensor(array.copy()) for name, array in arrays.items()
            }

    def release(self) -> None:
        for tensors in self.tensor_files.values():
            for held in tensors.values():
                held.release()


def _slice_of(name: str, held: SnapshotTensor, share: Share) -> SnapshotTensor | None:
    if (part := part_to_write(name, share)) is None:
        held.release()
        return None
    padded, stored = _placements(share.placement, *part)
    if (size := held.nbytes // held.dtype.itemsize) != padded.size:
        if size != share.placement.size:
            raise SaveFailed(
                f"{name} has shape {list(held.shape)}, not the {list(share.placement.local_shape)} of its slice"
            )
        held.narrow(*part)
    held = held if stored.size == padded.size else _Unpadded(held, padded)
    held.shape, held.placement = stored.local_shape, stored
    return held


@functools.lru_cache(maxsize=1024)
def _placements(placement: Placement, start: int, stop: int) -> tuple[Placement, Placement]:
    """Those of a range of a local array: as it is held, and as it is stored."""
    held = placement.narrowed(start, stop)
    return held, held.unpadded() if held.size else Placement(held.shape, flat=(0, 0))


def shards_of(
    stem: str, sizes: Mapping[str, int], limit: int, frozen: Collection[str] = (), rank: int | None = None
) -> dict[str, list[str]]:
    """The files that `Snapshot.add_group` makes of tensors of these sizes, and the tensors in each."""
    shards = [*_filled(sizes.keys() - set(frozen), sizes, limit), *_filled(frozen, sizes, limit)]
    if rank is None:
        shards = shards or [[]]
    else:
        stem = f"{stem}-rank{rank}"
    if len(shards) == 1:
        return {f"{stem}.safetensors": shards[0]}
    return {f"{stem}-{number:05d}-of-{len(shards):05d}.safetensors": each for number, each in enumerate(shards, 1)}


def _filled(names: Collection[str], sizes: Mapping[str, int], limit: int) -> Iterator[list[str]]:
    shard: list[str] = []
    size = 0
    for name in sorted(names):
        if shard and size + sizes[name] > limit:
            yield shard
            shard, size = [], 0
        shard.append(name)
        size += sizes[name]
    if shard:
        yield shard
