"""Call a model on a batch, and find the loss and the logits in whatever it returns."""

from collections.abc import Mapping, Sequence
from typing import Any

import paddle

from trainer.errors import ConfigError


def call_model(model: paddle.nn.Layer, inputs: Any) -> Any:
    return model(**inputs) if isinstance(inputs, Mapping) else model(*inputs)


def find_loss(outputs: Any) -> paddle.Tensor | None:
    """The loss among a model's outputs: under "loss", first in a tuple, or the output itself."""
    if isinstance(outputs, Mapping):
        return outputs.get("loss")
    first = outputs[0] if isinstance(outputs, tuple | list) else outputs
    return first if isinstance(first, paddle.Tensor) and first.ndim <= 1 else None


def mean_loss(loss: paddle.Tensor | None) -> paddle.Tensor:
    if loss is None:
        raise ConfigError("the model returned no loss; put labels in the batch, or pass a criterion to the Trainer")
    return loss.mean() if loss.ndim else loss


def find_logits(outputs: Any, has_loss: bool, ignore_keys: Sequence[str]) -> Any:
    if isinstance(outputs, Mapping):
        rest = [value for name, value in outputs.items() if name != "loss" and name not in ignore_keys]
    else:
        rest = list(outputs if isinstance(outputs, tuple | list) else [outputs])[has_loss:]
    rest = [value for value in rest if value is not None]
    return rest[0] if len(rest) == 1 else tuple(rest) or None
