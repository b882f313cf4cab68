"""Clocks, memory and the machine's own limits."""

import contextlib
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

ROOT = Path(__file__).parent.parent
REPEATS = 5


def seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def median_seconds(work: Callable[[], object], before: Callable[[], object] = bool, repeats: int = REPEATS) -> float:
    """The first round only warms up."""
    return statistics.median([(before(), seconds(work))[1] for _ in range(repeats + 1)][1:])


def extra_memory(work: Callable[[], object]) -> int:
    """The peak of resident memory during `work`, above its level before."""
    Path("/proc/self/clear_refs").write_text("5")
    before = memory_status("VmRSS")
    work()
    return memory_status("VmHWM") - before


def memory_status(name: str) -> int:
    return int(re.findall(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


@contextlib.contextmanager
def scratch() -> Iterator[Path]:
    """On the project's disk, since /tmp may be memory."""
    (ROOT / "runs").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=ROOT / "runs", prefix="bench-") as folder:
        yield Path(folder)


def clear(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    os.sync()


def sync_tree(folder: Path) -> None:
    for path in [*folder.rglob("*"), folder]:
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)


def limits(size: int, repeats: int = REPEATS) -> dict[str, float]:
    """One thread moves `size` bytes: between buffers that exist, to a file with fsync, and from the page cache."""
    source, target = np.ones(size, np.uint8), np.ones(size, np.uint8)
    with scratch() as folder:

        def write() -> None:
            with open(folder / "raw", "wb") as file:
                file.write(source.data)
                os.fsync(file.fileno())

        def read() -> None:
            with open(folder / "raw", "rb") as file:
                file.readinto(target.data)

        return {
            "blocked": median_seconds(lambda: np.copyto(target, source), repeats=repeats),
            "durable": median_seconds(write, lambda: clear(folder), repeats),
            "load": median_seconds(read, repeats=repeats),
        }


def in_own_process(module: str, function: str, *arguments: Any, python: str = sys.executable) -> Any:
    """So that no measurement inherits another's memory or threads."""
    code = f"import json, sys; from benchmarks.{module} import {function} as measure; "
    code += "print('\\n' + json.dumps(measure(*json.loads(sys.argv[1]))))"
    ended = subprocess.run(
        [python, "-W", "ignore", "-c", code, json.dumps(arguments)], cwd=ROOT, capture_output=True, text=True
    )
    if ended.returncode:
        sys.exit(f"benchmarks.{module}.{function} failed:\n{ended.stderr[-3000:]}")
    return json.loads(ended.stdout.splitlines()[-1])
