"""The settings of a model, criterion, collator or other object of a user's, as JSON that a resume can compare.

A false difference stops an unattended job, so whatever may differ between two starts of one script is left out: clocks,
paths, devices, generated names, random values and state. What this misses is left to the check of repeated steps.
"""

import collections
import contextlib
import dis
import enum
import functools
import inspect
import json
import math
import re
import sys
import types
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import paddle
import xxhash

from checkpoint.redaction import is_secret, without_secrets
from trainer.choices import Choice
from trainer.state.bytecode import methods_of, names_in, names_used_by
from trainer.state.model import LAYER_INTERNALS, ModelState, is_parameter, named_layers

_DEEPEST, _MOST_LISTED, _MOST_READ = 5, 16, 100_000


def _words(words: str) -> re.Pattern[str]:
    return re.compile(rf"(^|_)({words.replace(' ', '|')})s?(_|$)", re.IGNORECASE)


_INCIDENTAL = _words(
    "^_*name$ path dir folder file filename url host hostname device place dtype pid uuid run job seed rank world "
    "worker thread timer clock timeout started created timestamp elapsed verbose debug logger writer progress "
    "print log_(every|interval|freq|frequency|step) cache cached recompute forward weight_attr "
    "bias_attr param_attr helper version generation_config gradient_checkpointing initializer max_position_embedding"
)
_CLASS_WEIGHTS = _words("weight alpha prior")
_CONFIG = _words("arg config cfg conf hparam opt option setting")
_UNREPEATABLE = re.compile(
    r"(datetime|time|perf_counter|monotonic|process_time)(_ns)?|now|today|rand(om|n|int|perm|range)?|default_rng|"
    r"normal|uniform|choice|permutation|urandom|secrets|uuid\d?|getpid|getcwd|get_ident|socket|platform|tempfile|"
    r"id|hash|next|unique_name|get_rank|get_world_size|get_device|cpu_count"
)
# A path or address, a device, one of Paddle's generated names, a date or an id.
_INCIDENTAL_TEXT = re.compile(r"^[^\s<]*[/\\]\S*$|^[/~]|^\S+\.[a-z]\w*$|^(cpu|[gxn]pu|cuda)\b|_\d+$|\d{4}|[\da-f]{8}")
# PaddleNLP marks the layers whose weights it has drawn, which a restart skips.
_LAYER_INTERNALS = LAYER_INTERNALS | {"_is_initialized"}
_memories: dict[int, dict[str, Any]] = {}


def describe_model(model: ModelState, after_training: bool = False) -> dict[str, Any]:
    """Each layer's class and settings by its path. `blocks.*.act` stands for all such layers that are not listed."""
    found, kept = (
        _layers(model.model, 0, functools.partial(_without_state, after_training=after_training)),
        model.modes.kept(),
    )
    parts = sorted(path for path in kept if path.rpartition(".")[0] not in kept)
    return {**found, "in eval mode": shortened(parts)} if parts else found


def describe(thing: Any, after_training: bool = False) -> dict[str, Any] | None:
    """The class or function name and the settings of `thing`. A call `after_training` notes what that has changed."""
    if thing is None:
        return None
    found = describe_value(thing)
    return _without_state(thing, found if isinstance(found, dict) else {"class": type(thing).__name__}, after_training)


def describe_value(value: Any, name: str = "", read: frozenset[str] | None = None, depth: int = 0) -> Any:
    """`value` as JSON, or None if it is no setting. `read` holds the names that its owners' code mentions."""
    if value is None or depth > _DEEPEST or _INCIDENTAL.search(name):
        return None
    if isinstance(value, Mapping) and is_secret(name):
        return None
    if isinstance(value, enum.Enum):
        # A choice that was copied from the arguments is a plain string in older checkpoints.
        return value.value if isinstance(value, Choice) else value.name
    if isinstance(value, str):
        if _INCIDENTAL_TEXT.search(value) or without_secrets(value, name) != value:
            return None
        return value if re.fullmatch(r"[\w-]{0,24}", value) else _digest(value)
    if isinstance(value, int | float | np.number | np.bool_):
        return _number(value)
    if isinstance(value, np.ndarray | paddle.Tensor):
        return _array(value, name)
    if isinstance(value, paddle.nn.Layer):
        layers = _layers(value, depth + 1, lambda layer, own: own)
        return {**layers.pop("model"), **layers}
    if isinstance(value, Mapping):
        keys = [key for key in value if not (read and _CONFIG.search(name)) or key in read]
        return shortened(_fields({key: value[key] for key in keys[:_MOST_READ]}, read, depth)) or None
    if isinstance(value, list | tuple | set | frozenset):
        if _CLASS_WEIGHTS.search(name) and value and all(isinstance(each, float) for each in value):
            return _array(np.array(list(value)), name)
        items = [describe_value(each, name, read, depth + 1) for each in value] if len(value) <= _MOST_READ else []
        items = [each for each in items if each is not None]
        return shortened(items if isinstance(value, list | tuple) else sorted(items, key=str)) or None
    if isinstance(value, functools.partial):
        function = describe_value(value.func, "", read, depth) or {}
        return {**function, **_fields({"arguments": value.args, **value.keywords}, read, depth)}
    if inspect.isroutine(value) or inspect.isclass(value):
        return _function(value, depth)
    return _object(value, read, depth)


def _layers(model: paddle.nn.Layer, depth: int, settle: Callable[[Any, Any], Any]) -> dict[str, Any]:
    alike: dict[str, dict[str, Any]] = collections.defaultdict(dict)
    for path, layer in named_layers(model):
        own = settle(layer, _object(layer, None, depth))
        if isinstance(layer, paddle.nn.LayerList | paddle.nn.Sequential):
            own = {**own, "length": len(layer)}
        alike[re.sub(r"(?<![^.])\d+(?![^.])", "*", path)][path or "model"] = own
    found = {}
    for pattern, layers in alike.items():
        texts = {path: json.dumps(layers[path], sort_keys=True) for path in sorted(layers)}
        usual, count = collections.Counter(texts.values()).most_common(1)[0]
        if count > 2:
            found[pattern] = json.loads(usual)
        found.update({path: own for path, own in layers.items() if count <= 2 or texts[path] != usual})
    return found


def _object(thing: Any, read: frozenset[str] | None, depth: int) -> dict[str, Any] | None:
    kind: Any = type(thing)
    values = dict(getattr(thing, "__dict__", {}))
    if hasattr(kind, "padding_side") or hasattr(kind, "convert_tokens_to_ids"):
        return _fields({name: getattr(thing, name, None) for name in ("padding_side", "truncation_side")}, None, depth)
    is_library = kind.__module__.partition(".")[0] in sys.stdlib_module_names and "Namespace" not in kind.__name__
    # The arguments and a pretrained model's config are compared by rules of their own.
    if is_library or {"Trainer", "TrainingArguments", "PretrainedConfig"} & {each.__name__ for each in kind.__mro__}:
        return None
    mentioned, unsteady = names_used_by(kind, strings=True), unsteady_attributes(kind)
    values.update({name: getattr(thing, name, None) for name in getattr(kind, "__slots__", ())})
    if isinstance(thing, paddle.nn.Layer):
        values = {name: each for name, each in {**values, **thing._buffers}.items() if name not in _LAYER_INTERNALS}
    elif read is not None:
        # A config that is handed around also holds what this object never reads, such as the length of the run.
        values = {name: each for name, each in values.items() if name in mentioned | read}
    if kind.__module__.startswith(("paddle.", "paddlenlp.")):
        # So that an option which a later Paddle adds is no change.
        for name, default in _defaults(kind.__init__).items():
            for key in (name, f"_{name}"):
                if type(values.get(key)) is type(default) and np.isscalar(default) and values[key] == default:
                    del values[key]
    values = {name: each for name, each in values.items() if name not in unsteady}
    if isinstance(thing, paddle.nn.Layer):
        # A checkpoint may give a buffer another shape, so a change of its first one has to show here.
        saved = thing._buffers.keys() - thing._non_persistable_buffer_names_set
        values |= {f"shape of {name}": getattr(thing._buffers[name], "shape", None) for name in saved}
    # A script may convert its batch norms when it has several ranks.
    title = "BatchNorm" if isinstance(thing, paddle.nn.layer.norm._BatchNormBase) else kind.__name__
    return {**_fields(values, mentioned | (read or frozenset()), depth), "class": title}


def _function(function: Any, depth: int) -> dict[str, Any]:
    found: dict[str, Any] = {"function": getattr(function, "__name__", type(function).__name__)}
    if isinstance(function, types.MethodType) and not depth:
        return {**(describe_value(function.__self__, depth=1) or {}), **found}
    if isinstance(function, types.FunctionType) and not (function.__module__ or "").startswith("paddle."):
        values = _defaults(function)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # The variable has no value yet.
                values[name] = cell.cell_contents
        return {**_fields(values, names_in(function.__code__, strings=True), depth), **found}
    return found


def _fields(values: Mapping[Any, Any], read: frozenset[str] | None, depth: int) -> dict[str, Any]:
    named = {str(key): each for key, each in values.items() if isinstance(key, str | int)}
    # A layer that is only referred to is described where it belongs.
    found = {
        name.lstrip("_"): describe_value(each, name, read, depth + 1)
        for name, each in sorted(named.items())
        if not isinstance(each, paddle.nn.Layer) or not each.parameters()
    }
    return {name: each for name, each in found.items() if each is not None}


def _number(value: Any) -> Any:
    """Nobody types ten digits: such a number is a time, an id or a random draw, unless it is a simple fraction."""
    if isinstance(value, bool | np.bool_):
        return bool(value)
    if isinstance(value, np.complexfloating) or not math.isfinite(value):
        return str(value)
    number = float(str(value))
    for simple in (number, number * 2520, number * number * 2520):
        if math.isclose(simple, float(f"{simple:.6g}"), rel_tol=1e-13) and not 1e9 < number < 1e10:
            return int(value) if isinstance(value, int | np.integer) else float(f"{number:.12g}")
    return None


def _array(value: Any, name: str) -> Any:
    """Only class weights: any other array may be a random initial value, or state."""
    is_tensor = isinstance(value, paddle.Tensor)
    if is_tensor and (is_parameter(value) or not value.is_dense() or not value._is_initialized()):
        return None
    size = math.prod(value.shape)
    if size > _MOST_READ or not (_CLASS_WEIGHTS.search(name) and value.ndim <= 1):
        return None
    array = value.astype("float64").numpy() if is_tensor else value
    return shortened([f"{each:.5g}" for each in array.ravel()]) if array.dtype.kind in "fiu" else None


def shortened(items: Any, most: int = _MOST_LISTED) -> Any:
    return items if len(items) <= most else f"{len(items)} items, {_digest(json.dumps(items, sort_keys=True))}"


def _digest(text: str) -> str:
    return f"hash {xxhash.xxh3_64_hexdigest(text.encode(errors='backslashreplace'))}"


def _defaults(function: Any) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters.values()
    return {each.name: each.default for each in parameters if each.default is not each.empty}


def _without_state(thing: Any, now: dict[str, Any], after_training: bool) -> dict[str, Any]:
    """As first seen, since a new process would find a counter at its first value, and with later edits by hand."""
    memory = memory_of(thing)
    first, trained = memory.setdefault("first", now), memory.pop("trained", None)
    if after_training:
        memory["trained"] = now
    elif trained is not None:
        # Counters and histories also move in an evaluation, so only fractions and words are taken for edits.
        pairs = {name: (trained.get(name), now.get(name)) for name in {**trained, **now}}
        edited = {name: pair[1] for name, pair in pairs.items() if pair[0] != pair[1] and any(map(_is_typed, pair))}
        first = memory["first"] = {name: each for name, each in {**first, **edited}.items() if each is not None}
    return first


def _is_typed(value: Any) -> bool:
    return isinstance(value, float) or (isinstance(value, str) and " " not in value)


def memory_of(thing: Any) -> dict[str, Any]:
    """Notes that last as long as `thing`, for a later Trainer in this process."""
    if id(thing) not in _memories:
        try:
            weakref.finalize(thing, _memories.pop, id(thing), None)
        except TypeError:
            return {}
    return _memories.setdefault(id(thing), {})


@functools.lru_cache(maxsize=512)
def unsteady_attributes(kind: type) -> frozenset[str]:
    """The attributes that a call sets, and those that come from a clock or a random draw."""
    found: set[str] = set()
    for name, code in methods_of(kind):
        if name in ("forward", "__call__"):
            found.update(each.argval for each in dis.get_instructions(code) if each.opname == "STORE_ATTR")
        elif name in ("__init__", "__post_init__"):
            found.update(_set_unrepeatably(code))
    return frozenset(found)


def _set_unrepeatably(code: types.CodeType) -> Iterator[str]:
    """The attributes and variables whose assignment mentions a clock, a draw or another such variable."""
    tainted: set[str] = set()
    is_tainted = has_stored = False
    for step in dis.get_instructions(code):
        if step.starts_line and has_stored:
            is_tainted = has_stored = False
        if step.opname.startswith("STORE_") or step.opname == "POP_TOP":
            has_stored = True
            if is_tainted and isinstance(step.argval, str):
                tainted.add(step.argval)
                yield step.argval
        elif step.opname.startswith("LOAD_") and step.opname != "LOAD_CONST":
            is_tainted |= step.argval in tainted or bool(_UNREPEATABLE.fullmatch(str(step.argval)))
