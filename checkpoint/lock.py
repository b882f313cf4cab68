"""One live writer for each run folder.

This is a POSIX record lock, not the `flock` of the filelock library: the kernel drops it with its process, forked
workers do not inherit it, and others can ask whether it is held without taking it.
"""

import contextlib
import errno
import fcntl
import json
import logging
import os
import socket
import struct
import time
from pathlib import Path
from typing import Any

from checkpoint import fs
from checkpoint.errors import FolderBusy
from checkpoint.journal import read_rows

logger = logging.getLogger("checkpoint")

LOCK = ".lock"
HOLDER = ".holder.json"
# A killed process holds its lock until the kernel has taken its memory apart.
WAIT_SECONDS = 2.0
_FLOCK_STRUCT = "hhqqi4x"

# Closing any descriptor of a file drops the process's lock on it, so each is opened once: descriptor and users.
_held: dict[tuple[int, int], tuple[int, int]] = {}
os.register_at_fork(after_in_child=_held.clear)


class FolderLock:
    def __init__(self, root: Path) -> None:
        self.root = root
        self._identity: tuple[int, int] | None = None

    @property
    def held(self) -> bool:
        return self._identity is not None

    def acquire(self) -> bool:
        """Take the lock, or raise `FolderBusy`. Returns whether no other part of this process had it."""
        if self.held:
            return False
        fs.make_folder(self.root)
        identity = _identity(self.root)
        descriptor, users = _held[identity] if identity in _held else (self._take(), 0)
        self._identity = _identity(self.root)
        _held[self._identity] = descriptor, users + 1
        return not users

    def release(self) -> None:
        identity, self._identity = self._identity, None
        if identity in _held:
            descriptor, users = _held.pop(identity)
            if users > 1:
                _held[identity] = descriptor, users - 1
            else:
                os.close(descriptor)

    def _take(self) -> int:
        descriptor = os.open(self.root / LOCK, os.O_RDWR | os.O_CREAT, 0o666)
        deadline = time.monotonic() + WAIT_SECONDS
        while not self._try(descriptor):
            if time.monotonic() > deadline:
                os.close(descriptor)
                raise FolderBusy(
                    f"{self.root} is in use by {describe_holder(_recorded_holder(self.root))}. "
                    "Wait for that job or stop it, or choose another output_dir."
                )
            time.sleep(0.05)
        me = {"pid": os.getpid(), "host": socket.gethostname(), "since": time.time()}
        with contextlib.suppress(OSError):
            (self.root / HOLDER).write_text(json.dumps({**me, "slurm_job": os.environ.get("SLURM_JOB_ID")}))
        return descriptor

    def _try(self, descriptor: int) -> bool:
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                return False
            logger.warning("%s cannot be locked (%s); a second job would not be noticed", self.root, error.strerror)
        return True


def live_holder(root: Path) -> dict[str, Any] | None:
    """Who writes to `root` now, if anybody does."""
    if _identity(root) not in _held:
        try:
            with fs.opened(root / LOCK, os.O_RDONLY) as descriptor:
                answer = fcntl.fcntl(descriptor, fcntl.F_GETLK, struct.pack(_FLOCK_STRUCT, fcntl.F_WRLCK, 0, 0, 0, 0))
        except OSError:
            return None
        if struct.unpack(_FLOCK_STRUCT, answer)[0] == fcntl.F_UNLCK:
            return None
    return _recorded_holder(root)


def describe_holder(holder: dict[str, Any]) -> str:
    if not isinstance(holder.get("since"), float):
        return "another process"
    job = f", Slurm job {holder['slurm_job']}" if holder.get("slurm_job") else ""
    since = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(holder["since"]))
    return f"process {holder.get('pid')} on {holder.get('host')}{job}, since {since}"


def _recorded_holder(root: Path) -> dict[str, Any]:
    return next(iter(read_rows(root / HOLDER)), {})


def _identity(root: Path) -> tuple[int, int]:
    try:
        status = os.stat(root / LOCK)
    except OSError:
        return (0, 0)
    return status.st_dev, status.st_ino
