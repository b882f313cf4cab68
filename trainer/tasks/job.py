"""What a task makes of a configuration."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from trainer.tasks.blueprint import Blueprint


@dataclass(frozen=True)
class Job:
    blueprint: Blueprint
    train: Any
    """None when only evaluating."""
    held_out: Any
    collate: Callable[[list], dict]
    compute_metrics: Callable[[Any], dict[str, float]] | None = None
    """Takes the likeliest class or token at each place, and the labels."""
    metric_names: tuple[str, ...] = ()
