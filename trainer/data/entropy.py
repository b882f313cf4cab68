"""Tell data that no two runs see alike from data whose state was lost."""

import contextlib
import functools
import gc
import inspect
import itertools
import random
import re
import sys
import types
from collections.abc import Iterator

import numpy as np

from trainer.data.loader import DataLoader
from trainer.data.steps import Step
from trainer.data.workers import in_workers
from trainer.state.digest import digest
from trainer.state.roles import is_users_module
from trainer.state.values import shared_memory


def draws_fresh_entropy(loader: DataLoader, step: Step) -> bool:
    """Whether two forked processes, which begin with the same state, read different batches at the place of `step`."""
    # A worker freezes its objects, which hides them from this search.
    unseeded, pythons = list(_unseeded_generators()), list(_unseeded_randoms())
    shared = [memory for each in gc.get_objects() if (memory := shared_memory(each)) is not None]
    before = digest(shared)

    def read(_: int) -> Iterator[str]:
        assert loader.reader is not None
        for each in unseeded:
            each.state = type(each)().state
        for generator in pythons:
            generator.seed()
        with contextlib.closing(loader.reader.steps(loader.epoch, step.start)) as steps:
            yield digest([each.batches for each in itertools.islice(steps, 2)], with_text=False)

    try:
        with contextlib.closing(in_workers(read, 2)) as digests:
            # Two that count in shared memory do not begin with the same state.
            return len(set(digests)) > 1 and digest(shared) == before
    except Exception:
        # Data that cannot be read in a fork gives no reason to doubt the difference.
        return False


def _unseeded_generators() -> Iterator[np.random.BitGenerator]:
    """One that took its 128 bits from the system before the fork would agree with its twin, unless it is redrawn."""
    for each in gc.get_objects():
        if issubclass(type(each), np.random.BitGenerator):
            entropy = getattr(each.seed_seq, "entropy", None)
            if isinstance(entropy, int) and entropy >> 96:
                yield each


def _unseeded_randoms() -> Iterator[random.Random]:
    """Python's do not say how they were seeded. These are the variables that users' source gives a `Random()`."""
    names_in = functools.cache(_unseeded_names)
    for each in gc.get_objects():
        if type(each) is types.FunctionType and is_users_module(each.__module__ or "builtins"):
            variables = dict(each.__globals__) if names_in(each.__module__) else {}
            with contextlib.suppress(ValueError):  # A variable has no value yet.
                variables |= inspect.getclosurevars(each).nonlocals if variables else {}
            yield from (
                found for name in names_in(each.__module__) if type(found := variables.get(name)) is random.Random
            )


def _unseeded_names(module: str) -> set[str]:
    try:
        source = inspect.getsource(sys.modules[module])
    except (KeyError, OSError, TypeError):
        return set()
    return set(re.findall(r"(\w+) *= *(?:random\.)?Random\(\)", source)) - set(re.findall(r"(\w+)\.seed\(", source))
