"""Pull the newest checkpoint into the page cache while a starting process is busy importing."""

import contextlib
import os
import threading
from pathlib import Path

from checkpoint import fs
from checkpoint.errors import CheckpointError
from checkpoint.listing import Lister

_BLOCK = 32 << 20


def prefetch_newest(root: Path) -> threading.Thread:
    thread = threading.Thread(target=_read_newest, args=(root,), name="checkpoint-prefetch", daemon=True)
    thread.start()
    return thread


def _read_newest(root: Path) -> None:
    # Whatever is wrong with the folder, the resume will find it and say so.
    with contextlib.suppress(OSError, CheckpointError), fs.opened(Path(os.devnull), os.O_WRONLY) as sink:
        for entry in Lister(root).scan().committed[:1]:
            # The state has to fit beside its own cached copy.
            if 2 * entry.manifest.size > fs.memory_bytes():
                return
            for name in entry.manifest.files:
                with fs.opened_plain_file(entry.path / name) as source:
                    while os.sendfile(sink, source, None, _BLOCK):
                        pass
