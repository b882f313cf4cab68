"""Small parts that the loop calls at PaddleNLP's events."""

from trainer.callbacks.base import TrainerCallback, TrainerControl, TrainerState
from trainer.callbacks.early_stopping import EarlyStoppingCallback

__all__ = ["EarlyStoppingCallback", "TrainerCallback", "TrainerControl", "TrainerState"]
