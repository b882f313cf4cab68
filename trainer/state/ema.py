"""An exponential moving average of the trained weights."""

import contextlib
from collections.abc import Iterator

import paddle

from trainer.state.model import ModelState, split_tied


class Ema:
    def __init__(self, model: ModelState, decay: float) -> None:
        self._decay = decay
        tensors, _ = split_tied(model.tensors())
        self._weights = {name: tensor for name, tensor in tensors.items() if not tensor.stop_gradient}
        self.averages: dict[str, paddle.Tensor] = {}
        self.restart()

    def restart(self) -> None:
        self.averages = {name: weight.detach().astype("float32").clone() for name, weight in self._weights.items()}

    def update(self) -> None:
        with paddle.no_grad():
            share = paddle.full([], 1 - self._decay, "float32")
            for name, weight in self._weights.items():
                self.averages[name].lerp_(weight.astype("float32"), share)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Within this the model holds the averages; afterwards, its own bits again."""
        own = {name: weight.detach().clone() for name, weight in self._weights.items()}
        try:
            self._fill(self.averages)
            yield
        finally:
            self._fill(own)

    def _fill(self, values: dict[str, paddle.Tensor]) -> None:
        with paddle.no_grad():
            for name, weight in self._weights.items():
                paddle.assign(values[name].astype(weight.dtype), weight)
