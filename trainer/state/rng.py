"""The global random generators of Python, NumPy and Paddle."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import paddle
import xxhash
from paddle.base import core

from trainer.runtime.device import on_gpu


def set_seed(seed: int = 1234, topo: Any = None) -> None:
    """Seed Python, NumPy and Paddle. `topo` is accepted for PaddleNLP's scripts."""
    random.seed(seed)
    np.random.seed(seed)
    paddle.seed(seed)


def derive_seed(*parts: int | str) -> int:
    return xxhash.xxh3_64_intdigest("/".join(map(str, parts)).encode()) >> 1


def seed_from(*parts: int | str) -> None:
    seed = derive_seed(*parts)
    random.seed(seed)
    np.random.seed(seed & 0xFFFFFFFF)
    for generator in _paddle_generators().values():
        generator.manual_seed(seed)


@contextlib.contextmanager
def preserved() -> Iterator[None]:
    """Whatever is drawn or seeded within this leaves the generators as they were."""
    python, numpy = random.getstate(), np.random.get_state(legacy=False)
    states = [(generator, generator.get_state()) for generator in _paddle_generators().values()]
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        for generator, state in states:
            generator.set_state(state)


class RandomState:
    def state_dict(self) -> dict[str, Any]:
        version, words, gauss = random.getstate()
        return {
            "python": {"version": version, "words": np.array(words, np.uint32), "gauss": gauss},
            "numpy": np.random.get_state(legacy=False),
            "paddle": {name: _describe(generator) for name, generator in _paddle_generators().items()},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        python = state["python"]
        random.setstate((python["version"], tuple(python["words"].tolist()), python["gauss"]))
        np.random.set_state(state["numpy"])
        for name, generator in _paddle_generators().items():
            if name in state["paddle"]:
                saved = state["paddle"][name]
                restored = core.GeneratorState.__new__(core.GeneratorState)
                # The first value is the device's number, which may be another on this machine.
                restored.__setstate__(
                    (generator.get_state().__getstate__()[0], saved["seed"], saved["offset"], saved["engine"].tolist())
                )
                generator.set_state(restored)


def state_from_paddles(python: tuple, numpy: tuple, cpu: tuple) -> dict[str, Any]:
    """Our form of what the three libraries give for their generators. Nothing is changed."""
    with preserved():
        random.setstate(python)
        np.random.set_state(numpy)
        restored = core.GeneratorState.__new__(core.GeneratorState)
        restored.__setstate__(cpu)
        core.default_cpu_generator().set_state(restored)
        return RandomState().state_dict()


def _describe(generator: Any) -> dict[str, Any]:
    _, seed, offset, engine = generator.get_state().__getstate__()
    return {"seed": seed, "offset": offset, "engine": np.frombuffer(bytes(engine), np.uint8).copy()}


def _paddle_generators() -> dict[str, Any]:
    generators = {"cpu": core.default_cpu_generator()}
    if on_gpu():
        generators["gpu"] = core.default_cuda_generator(int(paddle.get_device().partition(":")[2]))
    return generators
