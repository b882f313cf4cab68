"""Running statistics that follow all of a step's micro-batches in order, whichever ranks have run them."""

from collections.abc import Sequence

import numpy as np
import paddle

from trainer.state.modes import BATCH_NORMS, STATISTICS


class BatchNorms:
    """For one step. Each micro-batch begins from the statistics that the step began with."""

    def __init__(self, layers: Sequence[paddle.nn.Layer]) -> None:
        self._tensors = [getattr(each, name) for each in layers for name in STATISTICS]
        self._momenta = [each._momentum for each in layers for _ in STATISTICS]
        self._first = [each.numpy() for each in self._tensors]

    def take_changes(self) -> list[np.ndarray]:
        """After a micro-batch: what it has added. That is undone."""
        changes = [each.numpy() - first for each, first in zip(self._tensors, self._first, strict=True)]
        self.apply([])
        return changes

    def apply(self, changes: Sequence[Sequence[np.ndarray]]) -> None:
        """As if one process had run the micro-batches of these `changes` in turn."""
        for number, (tensor, momentum, first) in enumerate(zip(self._tensors, self._momenta, self._first, strict=True)):
            total = np.zeros_like(first)
            for each in changes:
                total = total * first.dtype.type(momentum) + each[number]
            tensor.set_value(first + total)


def find_batch_norms(model: paddle.nn.Layer) -> list[paddle.nn.Layer]:
    return [each for each in model.sublayers(include_self=True) if isinstance(each, BATCH_NORMS)]
