"""The model's tensors under structural names, with no trace of a wrapper."""

import contextlib
import fnmatch
import functools
import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import numpy as np
import paddle
import xxhash
from paddle.distributed.fleet.meta_parallel import PipelineLayer
from paddle.distributed.fleet.meta_parallel.meta_parallel_base import MetaParallelBase

from checkpoint.tensors import bytes_of
from trainer.distributed.shares import share_of, storage_of
from trainer.errors import BadKey, ConfigError
from trainer.state.bytecode import names_used_by
from trainer.state.matching import Plan
from trainer.state.memory import Source, as_source, check_storable, host_view, own_part, read, to_array, to_tensor
from trainer.state.modes import TrainingModes

_WRAPPERS = (paddle.DataParallel, MetaParallelBase)
LAYER_INTERNALS = frozenset(vars(paddle.nn.Layer("layer")))
_IN_EVAL = "layers in eval mode"
_ARITHMETIC = re.compile(r"dropout|_act$|^activation|_eps|^rope_theta$|_heads$")


def unwrap(model: paddle.nn.Layer) -> paddle.nn.Layer:
    while isinstance(model, _WRAPPERS):
        model = model._layers
    return model


def named_layers(model: paddle.nn.Layer, path: str = "") -> Iterator[tuple[str, paddle.nn.Layer]]:
    """The model and every layer in it, parents first, under each of their paths. Wrappers are passed over."""
    model = unwrap(model)
    yield path, model
    for name, child in model._sub_layers.items():
        if child is not None:
            yield from named_layers(child, f"{path}.{name}" if path else name)


class ModelState:
    def __init__(self, model: paddle.nn.Layer) -> None:
        self.model = unwrap(model)
        # A LoRA model's checkpoints leave out the base weights.
        self.is_adapter = hasattr(self.model, "lora_config")
        self.modes = TrainingModes(functools.partial(named_layers, self.model), self.is_adapter)
        # Base weights that training has touched. They join the checkpoints, and their first values are kept.
        self._thawed: set[str] = set()
        self._first_values: dict[str, np.ndarray] = {}
        # Whether each buffer had a value at the start.
        self._first_buffers = {
            f"{path}.{key}".lstrip("."): each is not None
            for path, layer in named_layers(self.model)
            for key, each in layer._buffers.items()
        }
        # Once the model is divided: the names that only other pipeline stages have, and the aliases among those.
        self.is_divided = False
        self.elsewhere: set[str] = set()
        self.aliases_elsewhere: dict[str, str] = {}
        nested = self.model.named_sublayers(remove_duplicate=False)
        # Deepest first, so that removing one leaves the paths of the others as they are.
        self._wrappers = sorted((name for name, layer in nested if isinstance(layer, _WRAPPERS)), key=len, reverse=True)

    @contextlib.contextmanager
    def being_divided(self, gather: Callable[[Any], list[Any]]) -> Iterator[None]:
        """After this, on all ranks together, the tensors are those that this rank holds."""
        _, base = self.base_fingerprint, self._base.keys()
        yield
        self.is_divided, tensors = True, self.tensors()
        self._base = {name: each for name, each in tensors.items() if name in base}
        for names, aliases in gather([list(tensors), split_tied(tensors)[1]]):
            self.elsewhere |= set(names) - tensors.keys()
            self.aliases_elsewhere |= {name: home for name, home in aliases.items() if name not in tensors}

    def ensure_training(self) -> None:
        """Training mode, except for the parts that the user has put in eval mode."""
        self.modes.apply()

    def note_thawed(self) -> None:
        """Call before each update, so that an adapter's base weight is saved even if it is frozen again."""
        for name, tensor in self._base.items():
            if not tensor.stop_gradient and name not in self._thawed:
                self._keep_first_value(name)
                self._thawed.add(name)

    def tensors(self) -> dict[str, paddle.Tensor]:
        """Parameters and persistent buffers, live. A tied weight appears under each of its names."""
        found = self.model.state_dict()
        if self.is_divided:
            found = {key: storage_of(tensor) for key, tensor in found.items()}
        return {self._structural(key): tensor for key, tensor in found.items()} if self._wrappers else dict(found)

    def arrays(self) -> dict[str, np.ndarray]:
        """Copies. A tied weight's names share one, so that an edit under either name holds."""
        tensors = self.tensors()
        unique, aliases = split_tied(tensors)
        copies = {name: to_array(tensor) for name, tensor in unique.items()}
        return {name: copies[aliases.get(name, name)] for name in tensors}

    def saved_tensors(self) -> dict[str, paddle.Tensor]:
        self.note_thawed()
        return {name: each for name, each in self.tensors().items() if name not in self._base or name in self._thawed}

    def plan(self, plan: Plan, saved: Mapping[str, Any]) -> None:
        """`saved` may lack an adapter's base weights. Buffers take its shapes, and come and go with it."""
        live, saved = self.tensors(), {name: each for name, each in saved.items() if name not in self.elsewhere}
        thawed = self._base.keys() & saved.keys()
        if len(thawed) == len(self._base):
            parts = ((name, own_part(live[name], as_source(saved[name]))) for name in thawed)
            same = (name for name, part in parts if np.array_equal(read(part), to_array(live[name])))
            thawed -= set(same) - self._thawed
        for name in thawed:
            self._keep_first_value(name)
        saved = {**self._first_values, **saved}
        live = {name: each for name, each in live.items() if name in saved or name not in self._base}
        plan.actions.append(functools.partial(setattr, self, "_thawed", thawed))
        layers = dict(named_layers(self.model)) if live.keys() != saved.keys() else {}
        for name in live.keys() ^ saved.keys():
            path, _, key = str(name).rpartition(".")
            if path in layers and self._is_made_later(layers[path], name, key):
                value = to_tensor(read(as_source(saved.pop(name)))) if name in saved else None
                live.pop(name, None)
                plan.actions.append(functools.partial(self._set_buffer, layers[path], name, key, value))
        buffers = set(map(id, self.model.buffers()))
        plan.match("model", live, saved, resizable={name for name, each in live.items() if id(each) in buffers})

    def parameters(self) -> dict[str, paddle.Tensor]:
        """Each parameter once, under the first of its names in the alphabet, in an order that no build order sways."""
        named = self._named_parameters()
        first_names = {id(named[name]): name for name in sorted(named, reverse=True)}
        return {name: named[name] for name in sorted(first_names.values())}

    def config_settings(self) -> dict[str, Any]:
        """What a model's config says about its arithmetic. The rest shows in the shapes, or alters no result."""
        values = getattr(getattr(self.model, "config", None), "__dict__", {})
        return {name: value for name, value in values.items() if _ARITHMETIC.search(name)}

    def frozen_names(self) -> list[str]:
        return [name for name, parameter in self.parameters().items() if parameter.stop_gradient]

    def freeze(self, patterns: list[str]) -> None:
        named = list(self._named_parameters().items())
        for pattern in patterns:
            matches = [
                parameter
                for name, parameter in named
                if fnmatch.fnmatchcase(name, pattern) or fnmatch.fnmatchcase(name, pattern.rstrip(".") + ".*")
            ]
            if not matches:
                examples = ", ".join(name for name, _ in named[:3])
                raise BadKey("frozen_weights", f"{pattern!r} matches no parameter; their names are like {examples}")
            for parameter in matches:
                parameter.stop_gradient = True

    def load_derived(self, saved: Mapping[str, Source]) -> None:
        """Where a model's own `state_dict` computes values, filling those in has changed nothing: hand them over."""
        owned = {id(each) for each in (*self.model.parameters(), *self.model.buffers())}
        current = self.model.state_dict()
        if any(id(tensor) not in owned for tensor in current.values()) and not self.is_divided:
            for key in current:
                if (source := saved.get(self._structural(key))) is not None:
                    current[key] = to_tensor(read(source))
            self.model.set_state_dict(current)

    @functools.cached_property
    def base_fingerprint(self) -> str | None:
        """Identifies the weights that were frozen under an adapter at the start."""
        return _fingerprint({**self._base, **self._first_values}) if self.is_adapter else None

    def has_base(self, fingerprint: str, trained: Collection[str]) -> bool:
        """Whether that is the `base_fingerprint` of a run on this base that trained those weights from the start.

        The run may have been given the base in half precision.
        """
        tensors = self.tensors()
        own = {id(tensors[name]) for name in trained if name in tensors}
        base = {name: each for name, each in tensors.items() if id(each) not in own}
        return any(fingerprint == _fingerprint(base, dtype) for dtype in (None, "bfloat16", "float16"))

    @property
    def base_facts(self) -> dict[str, Any]:
        """For a manifest. A base that is a local folder must not be taken for a hub's model once it has moved."""
        self.note_thawed()
        thawed = {"base_thawed": sorted(self._thawed)} if self._thawed else {}
        return {"base_model": self.base_fingerprint, **self._base_folder, **thawed}

    @functools.cached_property
    def _base_folder(self) -> dict[str, str]:
        name = getattr(getattr(self.model, "lora_config", None), "base_model_name_or_path", None)
        return {"base_folder": os.path.abspath(name)} if name and os.path.isdir(name) else {}

    @functools.cached_property
    def _base(self) -> dict[str, paddle.Tensor]:
        tensors = self.tensors() if self.is_adapter else {}
        return {
            name: each
            for name, each in tensors.items()
            if each.stop_gradient and not is_volatile(each) and "lora_" not in name
        }

    def _is_made_later(self, layer: paddle.nn.Layer, name: str, key: str) -> bool:
        """Whether this is a buffer that the layer has only once it has run."""
        if name in self._first_buffers:
            return not self._first_buffers[name]
        kind: Any = type(layer)
        return key not in layer._parameters and "register_buffer" in names_used_by(kind)

    def _set_buffer(self, layer: paddle.nn.Layer, name: str, key: str, value: paddle.Tensor | None) -> None:
        if value is None and name not in self._first_buffers:
            layer._buffers.pop(key, None)
        else:
            vars(layer).pop(key, None)
            layer.register_buffer(key, value)

    def _keep_first_value(self, name: str) -> None:
        """For a rollback to a checkpoint that lacks this weight."""
        if name not in self._first_values:
            self._first_values[name] = to_array(self._base[name])

    def _named_parameters(self) -> dict[str, paddle.Tensor]:
        if isinstance(self.model, PipelineLayer):
            # Only there do PaddleNLP's give the names that the whole model has.
            return {name: each for name, each in self.model.state_dict().items() if is_parameter(each)}
        return {self._structural(key): each for key, each in self.model.named_parameters(remove_duplicate=False)}

    def _structural(self, key: str) -> str:
        for path in self._wrappers:
            if key.startswith(f"{path}._layers."):
                key = path + key[len(path) + len("._layers") :]
        return key


def _fingerprint(weights: Mapping[str, Any], dtype: str | None = None) -> str:
    hasher = xxhash.xxh3_128()
    for name in sorted(weights):
        view = host_view(weights[name]) if isinstance(weights[name], paddle.Tensor) else None
        array = read(as_source(weights[name])) if view is None else view
        hasher.update(name.encode())
        hasher.update(bytes_of(array.astype(dtype) if dtype and array.dtype == np.float32 else array).data)
    return hasher.hexdigest()


def is_volatile(tensor: paddle.Tensor) -> bool:
    """Whether the forward pass may change it: a buffer, or the running statistics that Paddle keeps as parameters."""
    if not is_parameter(tensor):
        return True
    return tensor.stop_gradient and len(share.placement.shape if (share := share_of(tensor)) else tensor.shape) == 1


def is_parameter(tensor: paddle.Tensor) -> bool:
    return isinstance(tensor, paddle.base.framework.EagerParamBase)


def split_tied(tensors: Mapping[str, paddle.Tensor]) -> tuple[dict[str, paddle.Tensor], dict[str, str]]:
    """Each tensor once, and for its other names the one that it is kept under."""
    first_names: dict[int, str] = {}
    homes = {name: first_names.setdefault(id(tensors[name]), name) for name in sorted(tensors)}
    aliases = {name: home for name, home in homes.items() if name != home}
    return {name: tensor for name, tensor in tensors.items() if name not in aliases}, aliases


class Trainability:
    """Which parameters a callback has frozen or thawed since the start, and which layers it has put in eval mode."""

    def __init__(self, model: ModelState) -> None:
        for name, tensor in model.tensors().items():
            check_storable(tensor, f"the model's {name}")
        self._parameters, self._modes = model.parameters(), model.modes
        self.frozen_at_start = set(model.frozen_names())
        if len(self.frozen_at_start) == len(self._parameters):
            raise ConfigError("the model has no parameter left to train; check frozen_weights")
        self._in_eval_at_start = self._modes.kept()

    def state_dict(self) -> dict[str, Any]:
        frozen, in_eval = self.frozen_at_start, self._modes.kept()
        state = {
            name: name in frozen for name, each in self._parameters.items() if each.stop_gradient != (name in frozen)
        }
        return state if in_eval == self._in_eval_at_start else {**state, _IN_EVAL: sorted(in_eval)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, parameter in self._parameters.items():
            parameter.stop_gradient = not state.get(name, name not in self.frozen_at_start)
        self._modes.restore(state.get(_IN_EVAL, self._in_eval_at_start))
