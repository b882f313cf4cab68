"""Where in its data PaddleNLP's run stood, by PaddleNLP's way of counting."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Position:
    epoch: int
    # Samples of this epoch that have been trained on.
    offset: int
    # Whether the epoch that PaddleNLP recorded is the one that a dataset of this size gives.
    fits_size: bool = True


def find_position(
    state: Mapping[str, Any], size: int | None, global_batch: int, accumulation: int, drop_last: bool
) -> Position:
    """`state` is its trainer_state.json, and the batch settings are those that it trained with."""
    if not state["global_step"]:
        return Position(0, 0)
    if size is None:
        # A stream's epoch is taken to last max_steps, so the fraction tells the steps since it began again.
        epoch = max(0, math.ceil(state["epoch"]) - 1)
        return Position(epoch, round((state["epoch"] - epoch) * state["max_steps"]) * global_batch)
    batches = max(1, (math.floor if drop_last else math.ceil)(size * accumulation / global_batch))
    # Micro-batches that do not fill a step make none.
    steps_per_epoch = max(1, batches // accumulation)
    epoch, before = divmod(state["global_step"] - 1, steps_per_epoch)
    fits = math.isclose(epoch + min(1, (before + 1) * accumulation / batches), state["epoch"], abs_tol=1e-9)
    if before + 1 == steps_per_epoch:
        return Position(epoch + 1, 0, fits)
    return Position(epoch, (before + 1) * global_batch, fits)
