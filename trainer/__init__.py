"""Train PaddlePaddle models so that an interruption changes nothing."""

import importlib
from typing import TYPE_CHECKING, Any

from trainer.errors import ConfigError, Preempted, StateMismatch, TrainingError
from trainer.logs import silence_import_noise

if TYPE_CHECKING:
    from trainer.arguments import TrainingArguments
    from trainer.callbacks import EarlyStoppingCallback, TrainerCallback, TrainerControl, TrainerState
    from trainer.config.parser import PdArgumentParser
    from trainer.engine.results import EvalPrediction, PredictionOutput, TrainOutput
    from trainer.interop.names import IntervalStrategy, get_last_checkpoint, get_scheduler, speed_metrics
    from trainer.state.rng import set_seed
    from trainer.trainer import Trainer

__version__ = "0.1.0"
__all__ = [
    "ConfigError",
    "EarlyStoppingCallback",
    "EvalPrediction",
    "IntervalStrategy",
    "PdArgumentParser",
    "PredictionOutput",
    "Preempted",
    "StateMismatch",
    "TrainOutput",
    "Trainer",
    "TrainerCallback",
    "TrainerControl",
    "TrainerState",
    "TrainingArguments",
    "TrainingError",
    "get_last_checkpoint",
    "get_scheduler",
    "set_seed",
    "speed_metrics",
]

# Imported on first use, so that commands which need no model start without Paddle.
_HOMES = {
    "arguments": ["TrainingArguments"],
    "callbacks": ["EarlyStoppingCallback", "TrainerCallback", "TrainerControl", "TrainerState"],
    "config.parser": ["PdArgumentParser"],
    "engine.results": ["EvalPrediction", "PredictionOutput", "TrainOutput"],
    "interop.names": ["IntervalStrategy", "get_last_checkpoint", "get_scheduler", "speed_metrics"],
    "state.rng": ["set_seed"],
    "trainer": ["Trainer"],
}
PADDLE_MISSING = 'PaddlePaddle is not installed. Install an extra: pip install ".[cpu]" (or ".[gpu]", see the README).'

silence_import_noise()


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            try:
                return getattr(importlib.import_module(f"trainer.{home}"), name)
            except ModuleNotFoundError as error:
                if error.name == "paddle":
                    raise ModuleNotFoundError(PADDLE_MISSING, name="paddle") from None
                raise
    raise AttributeError(f"module 'trainer' has no attribute {name!r}")
