"""A mirror's checkpoints, from outside. What it holds is a stranger's until it has been checked."""

import contextlib
import functools
import io
import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

import xxhash

from checkpoint import commit, fs
from checkpoint.errors import CheckpointError, DamagedCheckpoint, NotACheckpoint
from checkpoint.listing import checkpoint_name, step_in_name
from checkpoint.manifest import MANIFEST, MAX_MANIFEST_BYTES, Manifest, is_inner_path, parse_manifest
from checkpoint.mirror.backend import BLOCK, Backend
from checkpoint.mirror.errors import MissingObject
from checkpoint.mirror.folder_backend import FolderBackend
from checkpoint.mirror.layout import JOB, RUN_FILES, SET_ASIDE, Job, Place
from checkpoint.mirror.private_draws import draws_undone
from checkpoint.mirror.redaction import redact
from checkpoint.mirror.workers import Transfer, patiently, read_ahead

__all__ = ["Contents", "RemoteCheckpoint", "RemoteRun", "find_checkpoint", "is_mirror", "redact"]

MAX_RUN_FILE_BYTES = 1 << 30
FILES_AT_ONCE = 4
_BLOCKS_AHEAD = 4
_CHECKPOINT_URL = re.compile(r"(.*?)(?:/(job-[^/]+/commit-[^/]+))?/(checkpoint-[0-9]+)/*(\?.*)?", re.DOTALL)


class RemoteCheckpoint:
    """A commit whose manifest has arrived. The manifest is read when it is first asked for."""

    def __init__(self, backend: Backend, place: Place, step: int, sizes: dict[str, int]) -> None:
        self.backend, self.place, self.step = backend, place, step
        # Of the commit's files, by their paths in its folder.
        self.sizes = sizes
        self.name = checkpoint_name(step)
        self.url = f"{backend.url}/{place.key}/{self.name}"

    @functools.cached_property
    def manifest(self) -> Manifest:
        where = f"{self.url}/{MANIFEST}"
        manifest = parse_manifest(self._read_whole(f"{self.name}/{MANIFEST}", MAX_MANIFEST_BYTES), where)
        if (manifest.step, manifest.sequence, manifest.resumable) != (self.step, self.place.sequence, True):
            raise DamagedCheckpoint(f"{where} belongs to another checkpoint")
        folders = {str(parent) for name in manifest.files for parent in Path(name).parents}
        if MANIFEST in manifest.files or folders & {MANIFEST, *manifest.files}:
            raise DamagedCheckpoint(f"{where} lists files that cannot stand in one folder")
        return manifest

    def check_listed(self, names: Iterable[str] | None = None) -> None:
        """Raise unless the files were listed with the sizes that were saved. Their content is not read."""
        for name in self.manifest.files if names is None else names:
            if name not in self.manifest.files:
                raise DamagedCheckpoint(f"{self.url}/{MANIFEST} does not list {name}")
            size, saved = self.sizes.get(f"{self.name}/{name}"), self.manifest.files[name].size
            if size != saved:
                problem = "is missing" if size is None else f"has {size:,} bytes instead of {saved:,}"
                raise DamagedCheckpoint(f"{self.url}/{name} {problem}")

    def open(self, name: str) -> BinaryIO:
        """One file, read in ranges as they are asked for. Its checksum is not verified."""
        if name != MANIFEST:
            self.check_listed([name])
        path = f"{self.name}/{name}"
        return io.BufferedReader(_Ranges(functools.partial(self._read, path), self.sizes[path]), 64 << 10)

    def download(self, folder: str | os.PathLike, watch: Callable[[int], None] | None = None) -> Path:
        """Make `folder`, which must be new or empty, a verified and synced copy. `watch` is told the bytes done."""
        folder = Path(os.path.abspath(folder))
        if os.path.lexists(folder) and not (folder.is_dir() and not any(folder.iterdir())):
            raise CheckpointError(f"{folder} is not empty, so {self.url} is not downloaded there")
        with staging_beside(folder) as staging:
            self.fetch(self.manifest.files, staging, watch)
            commit.seal(staging, self.manifest)
            commit.move_into_place(staging, folder, commit.discard)
        return folder

    def fetch(self, names: Iterable[str], folder: Path, watch: Callable[[int], None] | None = None) -> None:
        """Write these files into `folder`, verified and synced. The entries of `folder` are the caller's to sync."""
        names = list(names)
        self.check_listed(names)
        names.sort(key=lambda name: -self.manifest.files[name].size)
        parents = {(folder / name).parent for name in names}
        for parent in parents:
            fs.make_folder(parent)
        transfer = Transfer(self.url)

        def fetch_one(name: str) -> None:
            fs.write_file(folder / name, lambda: _written_early(self._verified_blocks(name, transfer), folder / name))

        transfer.each(fetch_one, names, FILES_AT_ONCE, watch)
        for parent in parents - {folder}:
            fs.sync(parent)

    def read_run_file(self, name: str) -> bytes | None:
        """metrics.jsonl, events.jsonl or progress.json, as it stood at this commit's upload or later."""
        return self._read_whole(name, MAX_RUN_FILE_BYTES) if name in RUN_FILES and name in self.sizes else None

    def _verified_blocks(self, name: str, transfer: Transfer) -> Iterator[bytes]:
        hasher = xxhash.xxh3_128()
        for block in self._blocks(f"{self.name}/{name}"):
            hasher.update(block)
            transfer.advance(len(block))
            yield block
        if hasher.hexdigest() != self.manifest.files[name].xxh3_128:
            raise DamagedCheckpoint(f"{self.url}/{name} does not match its checksum")

    def _read_whole(self, path: str, limit: int) -> bytes:
        if (size := self.sizes[path]) > limit:
            where = f"{self.backend.url}/{self.place.key}/{path}"
            raise DamagedCheckpoint(f"{where} has {size:,} bytes, and the limit for such a file is {limit:,}")
        return b"".join(self._blocks(path))

    def _blocks(self, path: str) -> Iterator[bytes]:
        size = self.sizes[path]
        starts = range(0, size, BLOCK)
        return read_ahead(lambda start: self._read(path, start, min(start + BLOCK, size)), starts, _BLOCKS_AHEAD)

    def _read(self, path: str, start: int, end: int) -> bytes:
        return patiently(lambda: self.backend.read(f"{self.place.key}/{path}", start, end))[: end - start]


@dataclass
class Contents:
    """One listing of a mirror. No manifest has been read for it."""

    jobs: list[Job] = field(default_factory=list)
    # Newest first.
    committed: list[RemoteCheckpoint] = field(default_factory=list)
    set_aside: list[RemoteCheckpoint] = field(default_factory=list)
    # The keys of uploads that have no manifest, dead or still under way.
    unfinished: dict[Place, list[str]] = field(default_factory=dict)
    # Each job's keys outside its commits.
    claims: dict[Job, list[str]] = field(default_factory=dict)


class RemoteRun:
    def __init__(self, url: str | os.PathLike) -> None:
        with draws_undone():
            self.backend = _open_backend(os.fspath(url))
        self.url = self.backend.url
        self._known: dict[Place, RemoteCheckpoint] = {}

    def checkpoints(self) -> list[RemoteCheckpoint]:
        """Those with a sound manifest, newest first. `scan().committed` has the others too."""
        return list(with_manifests(self.scan().committed))

    def read_run_file(self, name: str) -> bytes | None:
        """The newest metrics.jsonl, events.jsonl or progress.json."""
        contents = (each.read_run_file(name) for each in self.scan().committed)
        return next((content for content in contents if content is not None), None)

    def delete(self, checkpoint: RemoteCheckpoint) -> None:
        """The manifest goes first, so that no half-deleted checkpoint is ever found."""
        self.backend.remove([f"{checkpoint.place.key}/{checkpoint.name}/{MANIFEST}"])
        self.backend.remove([f"{checkpoint.place.key}/{path}" for path in checkpoint.sizes])

    def jobs(self) -> list[Job]:
        return sorted(filter(None, map(Job.of, self.backend.names(JOB))))

    def scan(self) -> Contents:
        contents, commits = Contents(), dict[Place, dict[str, int]]()
        for key, size in self.backend.sizes(JOB).items():
            if is_inner_path(key) and (job := Job.of(key)):
                claim = contents.claims.setdefault(job, [])
                if place := Place.of(key):
                    commits.setdefault(place, {})[key.split("/", 2)[2]] = size
                elif key.count("/") == 1:
                    claim.append(key)
        contents.jobs = sorted(contents.claims)
        for place in sorted(commits, key=lambda place: place.order, reverse=True):
            if checkpoint := self._checkpoint_at(place, commits[place]):
                (contents.set_aside if SET_ASIDE in checkpoint.sizes else contents.committed).append(checkpoint)
            else:
                contents.unfinished[place] = [f"{place.key}/{path}" for path in commits[place]]
        self._known = {each.place: each for each in contents.committed}
        return contents

    def _checkpoint_at(self, place: Place, sizes: dict[str, int]) -> RemoteCheckpoint | None:
        if (known := self._known.get(place)) and known.sizes == sizes:
            return known
        steps = (step_in_name(path.partition("/")[0]) for path in sizes)
        whole = (step for step in steps if step is not None and f"{checkpoint_name(step)}/{MANIFEST}" in sizes)
        return None if (step := next(whole, None)) is None else RemoteCheckpoint(self.backend, place, step, sizes)


def with_manifests(checkpoints: Iterable[RemoteCheckpoint]) -> Iterator[RemoteCheckpoint]:
    """Those whose manifest is sound, reading a few ahead."""

    def if_sound(checkpoint: RemoteCheckpoint) -> RemoteCheckpoint | None:
        with contextlib.suppress(DamagedCheckpoint, MissingObject):
            return checkpoint if checkpoint.manifest else None
        return None

    checkpoints = list(checkpoints)
    unread = [each for each in checkpoints if "manifest" not in vars(each)]
    results, waiting = read_ahead(if_sound, unread, _BLOCKS_AHEAD), set(unread)
    return (each for each in checkpoints if each not in waiting or next(results))


def is_mirror(path_or_url: str | os.PathLike) -> bool:
    """Whether this is a URL, a mirror's folder, or `<mirror>/checkpoint-N`. No store is contacted."""
    address = os.fspath(path_or_url)
    if "://" in address:
        return True
    path = Path(os.path.expanduser(address))
    if step_in_name(path.name) is not None and not os.path.lexists(path):
        path = path.parent
    try:
        return any(map(Job.of, os.listdir(path)))
    except OSError:
        return False


def find_checkpoint(url: str | os.PathLike) -> RemoteCheckpoint:
    """`<mirror>/checkpoint-N`, a checkpoint's own `url`, or, for the mirror itself, its newest checkpoint."""
    match = _CHECKPOINT_URL.fullmatch(os.fspath(url))
    root, place, name, query = match.groups() if match else (os.fspath(url), None, None, None)
    contents = RemoteRun(root + (query or "")).scan()
    for checkpoint in contents.committed + (contents.set_aside if place else []):
        if name in (None, checkpoint.name) and place in (None, checkpoint.place.key):
            return checkpoint
    steps = ", ".join(str(each.step) for each in contents.committed[:20])
    raise NotACheckpoint(f"there is no checkpoint at {redact(url)}" + (f"; the mirror has steps {steps}" * bool(steps)))


@contextlib.contextmanager
def staging_beside(target: Path) -> Iterator[Path]:
    """A private folder, named so that `Store.clear_debris` removes it after a kill."""
    staging = target.with_name(fs.unique_name(f"{commit.STAGING}mirror-"))
    try:
        fs.make_folder(staging)
        yield staging
    finally:
        with contextlib.suppress(OSError):
            fs.remove(staging)


def _written_early(blocks: Iterable[bytes], path: Path) -> Iterator[bytes]:
    """Send each block on to the disk while the next arrives, so that the sync at the end has little to wait for."""
    with fs.opened(path, os.O_RDONLY) as descriptor:
        offset = 0
        for block in blocks:
            yield block
            os.posix_fadvise(descriptor, offset, len(block), os.POSIX_FADV_DONTNEED)
            offset += len(block)


def _open_backend(url: str) -> Backend:
    scheme, separator, rest = url.partition("://")
    if not separator or scheme in ("file", "local"):
        return FolderBackend(rest or url)
    if scheme in ("s3", "s3a"):
        from checkpoint.mirror.s3_backend import S3Backend

        return S3Backend(url)
    from checkpoint.mirror.fsspec_backend import FsspecBackend

    return FsspecBackend(url)


class _Ranges(io.RawIOBase):
    """A seekable file over `read(start, end)`."""

    def __init__(self, read: Callable[[int, int], bytes], size: int) -> None:
        self._read, self._size, self._position = read, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._size)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        content = self._next(min(len(buffer), 4 * BLOCK))
        buffer[: len(content)] = content
        return len(content)

    def readall(self) -> bytes:
        return b"".join(iter(lambda: self._next(4 * BLOCK), b""))

    def _next(self, count: int) -> bytes:
        end = min(self._position + count, self._size)
        content = self._read(self._position, end) if end > self._position else b""
        self._position += len(content)
        return content
