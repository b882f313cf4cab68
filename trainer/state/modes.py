"""Which layers stay in eval mode while the model trains.

A part that the user put in eval mode stays in it. A model that was only left in eval mode, which shows in trainable
layers that are in it, trains in training mode; its frozen batch norms keep their statistics.
"""

from collections.abc import Callable, Collection, Iterable

import paddle

BATCH_NORMS = (paddle.nn.layer.norm._BatchNormBase, paddle.nn.BatchNorm)
# Paddle keeps a batch norm's as parameters.
STATISTICS = ("_mean", "_variance")
Layers = dict[str, paddle.nn.Layer]


class TrainingModes:
    def __init__(self, layers: Callable[[], Iterable[tuple[str, paddle.nn.Layer]]], is_adapter: bool) -> None:
        """`layers()` gives the model, under the empty path, and all its layers, parents first."""
        self._list_layers, self._is_adapter = layers, is_adapter
        self._kept: set[str] | None = None
        # How the last `apply` left things.
        self._layers: list[paddle.nn.Layer] = []
        self._modes: list[bool] = []
        self._frozen: list[paddle.Tensor] = []

    def apply(self) -> None:
        """Put all other layers in training mode."""
        if self._is_as_left():
            return
        self._kept, layers = self.kept(), dict(self._list_layers())
        layers[""].train()
        for path in self._kept:
            layers[path].training = False
        self._layers = list(layers.values())
        self._modes = [layer.training for layer in self._layers]
        own = (each for path in self._kept for each in layers[path]._parameters.values())
        self._frozen = [each for each in own if each is not None and each.stop_gradient]

    def kept(self) -> set[str]:
        """The paths of the layers that the next step will run in eval mode."""
        if self._kept is not None and self._is_as_left():
            return self._kept
        layers = dict(self._list_layers())
        frozen, trained = _holders(layers, frozen=True), _holders(layers, frozen=False)
        frozen -= trained
        in_eval = {path for path, layer in layers.items() if not layer.training}
        if self._kept is not None:
            # Code that calls eval() or train() on the whole model, to generate a sample say, means no part of it.
            before = self._kept & layers.keys()
            in_eval = before if len(in_eval) == len(layers) else in_eval | _within(before & frozen, before)
        norms = {path for path in in_eval if isinstance(layers[path], BATCH_NORMS)}
        if not (in_eval - norms) & trained:
            return in_eval
        parents = {_parent(path) for path in layers.keys() - in_eval}
        parts = {
            path
            for path in in_eval & frozen
            if _parent(path) not in in_eval or (_parent(path) in parents and not self._is_adapter)
        }
        # One without a scale has nothing to freeze, and counts as frozen only with the layer around it.
        norms = {path for path in norms if (_parent(path) if layers[path].weight is None else path) in frozen}
        return norms | _within(parts, in_eval)

    def restore(self, kept: Collection[str]) -> None:
        layers = dict(self._list_layers())
        if any(layer.training for layer in layers.values()):
            for path, layer in layers.items():
                layer.training = path not in kept
        self._kept, self._layers = layers.keys() & set(kept), []

    def _is_as_left(self) -> bool:
        # Far cheaper than `train()`, which is 2% of a small model's step.
        modes = [layer.training for layer in self._layers]
        return bool(modes) and modes == self._modes and all(each.stop_gradient for each in self._frozen)


def _parent(path: str) -> str:
    return path.rpartition(".")[0]


def _holders(layers: Layers, frozen: bool) -> set[str]:
    """The layers that have such a parameter, at any depth."""
    found: set[str] = set()
    for path, layer in reversed(layers.items()):
        if path in found or any(p is not None and p.stop_gradient == frozen for p in layer._parameters.values()):
            found |= {path, _parent(path)}
    return found


def _within(parts: set[str], paths: set[str]) -> set[str]:
    """Those of `paths` that are one of `parts` or lie in one."""
    found = set(parts)
    for path in sorted(paths, key=len):
        if _parent(path) in found:
            found.add(path)
    return found
