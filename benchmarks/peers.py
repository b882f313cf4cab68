"""PyTorch and Orbax on tensors of the same shapes. This runs in the peers' environment."""

import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import measure


def _arrays(shapes: list[list[int]]) -> dict[str, np.ndarray]:
    draw = np.random.default_rng(0).standard_normal
    return {f"{part}{n}": draw(shape, np.float32) for part in ("w", "m", "v") for n, shape in enumerate(shapes)}


def _figures(
    folder: Path, start: Callable[[], Any], wait: Callable[[Any], Any], load: Callable[[], Any]
) -> dict[str, float]:
    blocked, durable = [], []
    for _ in range(4):
        measure.clear(folder)
        handles: list[Any] = []
        blocked.append(measure.seconds(lambda: handles.append(start())))  # noqa: B023
        durable.append(blocked[-1] + measure.seconds(lambda: (wait(handles[0]), measure.sync_tree(folder))))  # noqa: B023
    medians = {"blocked": statistics.median(blocked[1:]), "durable": statistics.median(durable[1:])}
    return {**medians, "load": measure.median_seconds(load, repeats=3)}


def pytorch(shapes: list[list[int]]) -> dict[str, dict[str, float]]:
    import torch
    import torch.distributed.checkpoint as dcp

    state = {name: torch.from_numpy(array) for name, array in _arrays(shapes).items()}
    with measure.scratch() as folder:
        path = folder / "state"

        def load_mapped() -> None:
            for name, tensor in torch.load(path, mmap=True).items():
                state[name].copy_(tensor)

        return {
            "torch.save, mapped load": _figures(folder, lambda: torch.save(state, path), bool, load_mapped),
            "PyTorch DCP async_save": _figures(
                folder,
                lambda: dcp.async_save(state, checkpoint_id=path),
                lambda future: future.result(),
                lambda: dcp.load(state, checkpoint_id=path),
            ),
        }


def orbax(shapes: list[list[int]]) -> dict[str, dict[str, float]]:
    import jax
    import orbax.checkpoint as ocp

    state, saver = jax.device_put(_arrays(shapes)), ocp.StandardCheckpointer()
    with measure.scratch() as folder:
        path = folder / "state"
        figures = _figures(
            folder,
            lambda: saver.save(path, state),
            lambda _: saver.wait_until_finished(),
            lambda: jax.block_until_ready(saver.restore(path, state)),
        )
    return {"Orbax async": figures}
