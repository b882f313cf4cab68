"""What decides a run's result and is not state, as a checkpoint records it."""

import contextlib
import dataclasses
import json
import os
import re
import uuid
from collections.abc import Callable, Mapping
from typing import Any

import paddle

from checkpoint.redaction import without_secrets
from trainer.config.arguments import TrainingArguments
from trainer.config.schema import OnResume
from trainer.data.fingerprint import fingerprint, matches, note_changes_as_state
from trainer.data.samplers import SamplerOrder
from trainer.distributed.topology import Topology
from trainer.engine.changes import differences
from trainer.engine.optimization import Schedule
from trainer.runtime.device import describe_environment, describe_libraries
from trainer.state import base_model
from trainer.state.describe import describe, describe_model, describe_value
from trainer.state.digest import digest
from trainer.state.model import ModelState
from trainer.state.scheduler import SchedulerState

# The keys that a manifest lists. The others are locations, which may hold secrets, and flags that apply once.
RECORDED = (OnResume.FREE, OnResume.DERIVED, OnResume.REFUSED)
# A change in one of these shows in the layers too, and is named only once.
_LAYER_SETTINGS = ("dropout", "model_settings", "model_config", "model_name_or_path", "lora", "recompute")
_OF_THE_MODEL = ("model_layers", "optimizer", "frozen_weights", "dropout", "base_model")
_LISTS_PARAMETERS = re.compile(r" for$|^parameters ")
_SAMPLE_SETTINGS = (
    *("data", "data_collator", "seed", "global_batch_size", "dataloader_shuffle", "dataloader_drop_last"),
    *("group_by_length", "task", "eval_split", "max_seq_length", "mlm_probability", "label_names", "sampler"),
    "document_masking",
)
# Fields of a subclass that only say what a script does around the training.
_AROUND_TRAINING = re.compile(
    r"^do_|(^|_)(log(s|ging)?|eval|predict|test|save|resume|restarts?|print|report|wandb|project|tags?|notes?|port|gpus?"
    r"|tqdm|export|overwrite|retries|attempt|plot|ckpt|tensorboard|visualdl|num_proc|exp(eriment)?_(name|id))(_|$)"
)
# These words say nothing in an object's attribute, but do in an argument.
_DECISIVE = re.compile(r"(^|_)(lora_rank|seed|dtype)$|^rank$")


class Settings:
    """Taken once, before anything is loaded or trained."""

    def __init__(
        self,
        args: TrainingArguments,
        model: ModelState,
        *,
        criterion: Any,
        collator: Any,
        train_dataset: Any,
        order: SamplerOrder | None,
        eval_dataset: Any,
        optimizer: dict[str, Any] | None,
        scheduler: Any,
        scheduler_state: SchedulerState | None,
        frozen: list[str],
        batch: dict[str, int],
        max_steps: int,
        topology: Topology,
    ) -> None:
        """`optimizer` has the settings of one that the arguments do not describe."""
        self._args, self._dataset, self._topology = args, train_dataset, topology
        self._options: tuple[str, dict[str, Any]] = "", {}
        self.batch, self.source = batch, base_model.identify(model.model)
        self._is_constant = isinstance(scheduler, Schedule) and scheduler.shape == "constant"
        self.wsd = scheduler if type(scheduler) is Schedule and scheduler.shape == "wsd" else None
        found = {
            **_own_fields(args),
            **keys_of(args, OnResume.REFUSED),
            "global_batch_size": batch["global"],
            "data": fingerprint(train_dataset),
            "eval_data": _eval_data(args, eval_dataset),
            "frozen_weights": frozen,
            "dropout": sorted({each.p for each in model.model.sublayers() if isinstance(each, paddle.nn.Dropout)}),
            "model_settings": model.config_settings(),
            "model_layers": describe_model(model),
            "criterion": _describe_users(criterion),
            "data_collator": None if train_dataset is None else _describe_users(collator) or {},
            "base_model": model.base_fingerprint,
            "max_steps": None,
            "optimizer": optimizer,
            "lr_scheduler": None,
        }
        if train_dataset is not None:
            found["sampler"] = order.settings() if order else {}
        if type(scheduler) is Schedule:
            by_ratio = scheduler.warmup if not args.warmup_steps else 0
            length = {"decay ends at": scheduler.horizon, "warmup": by_ratio}
            length |= {"cooldown": scheduler.cooldown} if self.wsd else {}
            found["max_steps"] = length if max_steps else None
        elif scheduler_state is not None:
            found["lr_scheduler"] = scheduler_state.settings()
        # The rate goes under the name that users know, whoever made the optimizer.
        for owner, name in (("optimizer", "learning_rate"), ("lr_scheduler", "base_lr")):
            if name in (found[owner] or {}):
                found["learning_rate"] = found[owner].pop(name)
        self.values = as_json(found)
        described = (criterion, collator, order and order.sampler)
        self._model, self._described = model, [each for each in described if _describe_users(each)]
        self._datasets = [train_dataset, eval_dataset] if found["eval_data"] else [train_dataset]

    def join_parts(self, gather: Callable[[Any], list[Any]]) -> None:
        """A model that is built of fleet's layers shows each rank only a part, and looks different in each layout."""
        parts, values = gather({name: self.values[name] for name in _OF_THE_MODEL}), self.values
        for name in ("model_layers", "optimizer"):
            values[name] = {key: each for part in reversed(parts) for key, each in (part[name] or {}).items()} or None
        for name in ("frozen_weights", "dropout"):
            values[name] = sorted({each for part in parts for each in part[name]})
        values["base_model"] = values["base_model"] and digest(
            [part["base_model"] for part in parts[: self._topology.model_size]]
        )
        values["built_for"] = [self._topology.tensor, self._topology.pipeline]

    def note_trained(self) -> None:
        """Call after training, so that a later Trainer on these objects does not take their state for a change."""
        describe_model(self._model, after_training=True)
        for each in self._described:
            describe(each, after_training=True)
        for dataset in self._datasets:
            note_changes_as_state(dataset)

    def changes_since(self, recorded: Mapping[str, Any]) -> dict[str, str]:
        now = self._as_recorded(recorded)
        if is_from_first_release(recorded):
            # It had none of these keys, so setting one is a change.
            recorded = {"document_masking": False, "z_loss": 0.0, **recorded}
            recorded = {**recorded, "model_config": without_secrets(recorded.get("model_config"))}
            if recorded.get("data") not in (None, now["data"]) and matches(recorded["data"], self._dataset):
                now["data"] = recorded["data"]
            if self.source and not self.source.get("script"):
                # It dropped fields of a base model's config. The base and `model_config` are compared themselves.
                now.update({name: recorded[name] for name in ("dropout", "model_settings") if name in recorded})
        then = recorded.get("optimizer") or {}
        if self._args.fp16_opt_level == "O2" and now["optimizer"] and "multi_precision" in then:
            # Whether there are master weights then follows from the device.
            now["optimizer"] = {**now["optimizer"], "multi_precision": then["multi_precision"]}
        if recorded.get("built_for") != now.get("built_for"):
            plain = {key: each for key, each in (now["optimizer"] or {}).items() if not _LISTS_PARAMETERS.search(key)}
            listings = {key: each for key, each in then.items() if _LISTS_PARAMETERS.search(key)}
            now |= {name: recorded.get(name) for name in (*_OF_THE_MODEL, "criterion", "built_for")}
            now["optimizer"] = plain | listings or None
        changes = differences(recorded, now)
        if any(name.startswith(_LAYER_SETTINGS) for name in changes):
            changes.pop("model_layers", None)
        return changes

    def of_the_scheduler(self, recorded: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """Those of a user's scheduler, then and now."""
        then, now = (
            {**each["lr_scheduler"], "base_lr": each.get("learning_rate")} if each.get("lr_scheduler") else {}
            for each in (recorded, self._as_recorded(recorded))
        )
        return then, now

    def shared_by_ranks(self) -> dict[str, Any]:
        """A user's own objects and fields may depend on the rank."""
        own = {"model_layers", "criterion", "data_collator", "sampler", *_own_fields(self._args)}
        return {name: value for name, value in self.values.items() if name not in own}

    def of_the_samples(self) -> dict[str, Any]:
        """Those that may decide what is in a step's batch."""
        names = {*_SAMPLE_SETTINGS, *_own_fields(self._args)}
        return {name: value for name, value in self.values.items() if name in names}

    def environment(self) -> dict[str, Any]:
        split = {"world_size": self._topology.size, "micro_batch": self._args.per_device_train_batch_size}
        return {**describe_environment(), **describe_libraries(), **split, **self._topology.degrees()}

    def circumstances(self) -> dict[str, Any]:
        """For a manifest. No resume is refused for any of it."""
        working_folder = None
        with contextlib.suppress(OSError):
            working_folder = os.getcwd()
        # The search for secrets would hold up every save.
        text = repr([getattr(self._args, each.name) for each in dataclasses.fields(TrainingArguments)])
        if text != self._options[0]:
            self._options = text, keys_of(self._args, *RECORDED)
        return {
            "options": dict(self._options[1]),
            "working_folder": working_folder,
            "environment": self.environment(),
            "batch": self.batch,
            "has_mirror": bool(self._args.mirror_dir),
        }

    def new_origin(self) -> dict[str, Any]:
        return {"run": uuid.uuid4().hex, "overwrite": False, "resumed_from": None, "model": self.source}

    def _as_recorded(self, recorded: Mapping[str, Any]) -> dict[str, Any]:
        """The first release recorded less about optimizers and schedulers, and no warmup for a constant rate."""
        now = dict(self.values)
        for name in ("optimizer", "lr_scheduler", "max_steps") if is_from_first_release(recorded) else ():
            if isinstance(then := recorded.get(name), dict) and now[name]:
                now[name] = {key: value for key, value in now[name].items() if key in then}
                now[name].update({"warmup": 0} if self._is_constant and then.get("warmup") == 0 else {})
            elif name == "optimizer" and "class" not in (now[name] or {}):
                now[name] = None
            elif name == "lr_scheduler" and (recorded.get("optimizer") or {}).get("class") == "LookAhead":
                # It overlooked the scheduler of the optimizer inside.
                now.update(lr_scheduler=then, learning_rate=recorded.get("learning_rate"))
        return now


def is_from_first_release(recorded: Mapping[str, Any]) -> bool:
    return "model_layers" not in recorded


def keys_of(args: TrainingArguments, *kinds: OnResume) -> dict[str, Any]:
    fields = dataclasses.fields(TrainingArguments)
    names = [each.name for each in fields if each.metadata.get("on_resume") in kinds]
    return as_json(without_secrets({name: getattr(args, name) for name in names}))


def as_json(values: Mapping[str, Any]) -> dict[str, Any]:
    return json.loads(json.dumps(values, default=str, sort_keys=True))


def _own_fields(args: TrainingArguments) -> dict[str, Any]:
    """The fields that a subclass adds, less paths, secrets and whatever else may differ between two starts."""
    ours = {each.name for each in dataclasses.fields(TrainingArguments)}
    found = {}
    for name in {
        each.name for each in dataclasses.fields(args) if each.init and "outside_training" not in each.metadata
    } - ours:
        judged_as = "" if _DECISIVE.search(name) else name
        if not _AROUND_TRAINING.search(name) and describe_value(0, judged_as) is not None:
            found[name] = describe_value(getattr(args, name), judged_as)
    return found


def _eval_data(args: TrainingArguments, dataset: Any) -> str | None:
    if dataset is None or args.evaluation_strategy == "no":
        return None
    samples = args.max_evaluate_steps * args.per_device_eval_batch_size
    return f"{fingerprint(dataset)}{f', the first {samples}' if samples > 0 else ''}"


def _describe_users(thing: Any) -> dict[str, Any] | None:
    """What is ours follows from keys, which are compared under their own names, or else states its `settings`."""
    code = getattr(thing, "func", thing)
    return (
        getattr(thing, "settings", None)
        if str(getattr(code, "__module__", "")).startswith("trainer.")
        else describe(thing)
    )
