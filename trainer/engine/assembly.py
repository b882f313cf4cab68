"""Make the engine's parts from what a Trainer was given. Each part gets the few things that it uses."""

import dataclasses
import functools
import math
import types
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import paddle

from trainer.callbacks.base import TrainerState
from trainer.callbacks.divergence import SpikeWatch
from trainer.callbacks.handler import CallbackHandler
from trainer.callbacks.progress import Progress
from trainer.config.arguments import TrainingArguments
from trainer.data.loader import DataLoader
from trainer.data.samplers import SampledReader
from trainer.data.steps import Batching, MapReader, Reader
from trainer.distributed.division import is_built_divided
from trainer.distributed.ranks import Ranks
from trainer.engine import upgrade
from trainer.engine.agreement import Agreement
from trainer.engine.best_model import BestModel
from trainer.engine.changes import check_ranks_agree
from trainer.engine.checkpointer import Checkpointer
from trainer.engine.folder import RunFolder
from trainer.engine.importing import Importer
from trainer.engine.invariant_module import name_obstacles
from trainer.engine.locator import Locator
from trainer.engine.lookahead import Lookahead
from trainer.engine.loop import Loop
from trainer.engine.openings import Openings
from trainer.engine.optimization import prepare_optimizer
from trainer.engine.own_optimizers import note_trainers, register_own_optimizers
from trainer.engine.recorder import Recorder, TaskFacts
from trainer.engine.restore import Restorer
from trainer.engine.resume_check import ResumeCheck
from trainer.engine.rollback import Rollback
from trainer.engine.runner import Runner
from trainer.engine.settings import Settings
from trainer.engine.train_module import TrainModule
from trainer.errors import BadKey
from trainer.logs import logger
from trainer.runtime.stop import StopRequests
from trainer.runtime.watchdog import Watchdog
from trainer.state.iterators import IteratorWatch
from trainer.state.model import Trainability
from trainer.state.objects import Objects, is_stateful
from trainer.state.optimizer import OptimizerState, own_settings
from trainer.state.pretrained import PretrainedFiles
from trainer.state.references import parts_of_model
from trainer.state.replicas import ReplicaCheck
from trainer.state.run_state import Part, RunState
from trainer.state.scaler import ScalerState
from trainer.state.scheduler import SchedulerState
from trainer.state.tracking import CALLBACK, TrackedState


@dataclass(frozen=True)
class UserObjects:
    """What a Trainer has at its first use."""

    wrapped_model: paddle.nn.Layer
    criterion: Any
    collator: Any
    train_dataset: Any
    eval_dataset: Any
    optimizer: Any
    # Whether the arguments alone describe the optimizer.
    optimizer_is_built_in: bool
    scheduler: Any
    registered: dict[str, Any]
    # A subclass of the Trainer, which may keep state in attributes, with the names that are not its own.
    subclass: tuple[Any, frozenset[str]]


@dataclass(frozen=True)
class LoopHooks:
    log: Callable[[dict[str, Any]], None]
    evaluate: Callable[[list[str] | None], dict[str, float]]
    scores_of: Callable[[Callable[[], dict[str, float]], Path], dict[str, float]]
    check_edits: Callable[[], None]


def batching_for(args: TrainingArguments, ranks: Ranks, training: bool, global_batch: int = 0) -> Batching:
    """`global_batch` is given where the number of ranks does not decide it."""
    place = ranks.topology
    common: dict[str, Any] = {"rank": place.data_rank, "ranks": place.data_size, "workers": args.dataloader_num_workers}
    if not training:
        return Batching(args.seed, args.per_device_eval_batch_size, place.data_size, **common)
    return Batching(
        args.seed,
        args.per_device_train_batch_size,
        global_batch // args.per_device_train_batch_size or args.gradient_accumulation_steps * place.data_size,
        invariant=place.invariant,
        shuffle=args.dataloader_shuffle,
        group_by_length=args.group_by_length,
        drop_last=args.dataloader_drop_last,
        **common,
    )


def build_loader(args: TrainingArguments, reader: Reader | None) -> tuple[DataLoader, int]:
    """The loader, and the number of steps in the run."""
    loader = DataLoader(reader)
    if args.max_steps <= 0 and reader is not None and loader.steps_per_epoch is None:
        raise BadKey("max_steps", "must be set, because train_dataset has no length")
    # Rounded first, since 0.1 * 30 is a little more than 3.
    by_epochs = math.ceil(round(args.num_train_epochs * (loader.steps_per_epoch or 0), 9))
    return loader, args.max_steps if args.max_steps > 0 else by_epochs


def build_run(
    args: TrainingArguments,
    users: UserObjects,
    hooks: LoopHooks,
    *,
    module: TrainModule,
    loader: DataLoader,
    trainability: Trainability,
    batch: dict[str, int],
    files: PretrainedFiles,
    task_facts: TaskFacts,
    events: CallbackHandler,
    progress: Progress,
    ranks: Ranks,
    stop_requests: StopRequests,
) -> Runner:
    state, model = events.state, module.model_state

    def holders() -> dict[str, Any]:
        callbacks = {CALLBACK + name: each for name, each in (events.named(True) | events.named(False)).items()}
        return {"trainer": users.subclass[0], "criterion": users.criterion, **users.registered, **callbacks}

    prepare_optimizer(args, users.optimizer, users.scheduler, holders().values())
    optimizer = OptimizerState(users.optimizer, model, holders)
    scheduler = None if users.scheduler is None else SchedulerState(users.scheduler)
    settings = Settings(
        args,
        model,
        criterion=users.criterion,
        collator=users.collator,
        train_dataset=users.train_dataset,
        order=loader.reader.order if isinstance(loader.reader, SampledReader) else None,
        eval_dataset=users.eval_dataset,
        optimizer=(own_settings(optimizer.parameters) or None)
        if users.optimizer_is_built_in
        else dict(optimizer.settings()),
        scheduler=users.scheduler,
        scheduler_state=scheduler,
        frozen=sorted(trainability.frozen_at_start),
        batch=batch,
        max_steps=state.max_steps,
        topology=ranks.topology,
    )
    if is_built_divided(model.model):
        settings.join_parts(ranks.gather)
    check_ranks_agree(ranks.gather({**settings.shared_by_ranks(), "steps": state.max_steps}))
    module.attach(users.wrapped_model, users.optimizer, optimizer, users.scheduler, scheduler)

    spike_watch = SpikeWatch(args.spike_patience)
    shared: dict[str, Part] = {
        "trainer": state,
        "due": events.control,
        "data": loader,
        "scheduler": scheduler or Objects(dict),
        "optimizer_extras": optimizer,
        "scaler": ScalerState(lambda: module.scaler),
        "trainable": trainability,
        "spike_watch": spike_watch,
    }
    run_state = _build_run_state(args, users, module, loader, shared, files, events, ranks)
    if ranks.topology.invariant:
        sampler = ["sampler"] * isinstance(loader.reader, SampledReader)
        name_obstacles(module.model, dict.fromkeys([*run_state.registered.members(), *sampler]))
    elif args.invariant:
        logger.warning("invariant does not cover a divided model. Only this layout resumes with the same bits.")
    folder = RunFolder(args, ranks)
    replicas, iterators = ReplicaCheck(model, module.capture, ranks, args.check_replicas), IteratorWatch(holders)
    module.before_update = replicas.before_update
    checkpointer = Checkpointer(
        args, settings, run_state, module.capture, files, folder, ranks, events, spike_watch, iterators, replicas
    )
    progress.lost = checkpointer.lost
    best = BestModel(args, run_state, folder, ranks, events)
    notes = upgrade.Upgrade(args, settings, model, users.optimizer, users.train_dataset).notes
    recorder = Recorder(args, settings, state, folder, task_facts)
    restorer = Restorer(args, settings, state, run_state, scheduler, folder, checkpointer, best, recorder, notes)
    importer = Importer(args, settings, state, loader, run_state, scheduler, folder, ranks)
    locator = Locator(args, settings, state, folder, ranks, restorer, importer, checkpointer, task_facts)
    rollback = Rollback(
        args, state, loader, spike_watch, optimizer, folder, ranks, restorer, checkpointer, events.callbacks
    )

    def new_loop(kind: type[Loop], ignore_keys: list[str] | None) -> Any:
        watchdog = Watchdog(args.hang_timeout)
        check = ResumeCheck(args, settings, loader, folder, ranks, watchdog.by_activity)
        evaluate = functools.partial(hooks.evaluate, ignore_keys)
        score = functools.partial(hooks.scores_of, evaluate)
        return kind(
            args=args,
            events=events,
            module=module,
            loader=loader,
            lookahead=Lookahead(loader, run_state),
            run_state=run_state,
            checkpointer=checkpointer,
            check=check,
            openings=Openings(
                args, events, loader, run_state, folder, ranks, checkpointer, restorer, check, best, score
            ),
            best=best,
            rollback=rollback,
            agreement=Agreement(ranks, state, events.control, stop_requests, progress, checkpointer),
            progress=progress,
            watchdog=watchdog,
            log=hooks.log,
            evaluate=evaluate,
            check_edits=hooks.check_edits,
        )

    @functools.cache
    def find_optimizers() -> None:
        layers = {name: each for name, each in users.registered.items() if isinstance(each, paddle.nn.Layer)}
        outside = {f"{name}.{key}": each for name, layer in layers.items() for key, each in layer.named_parameters()}
        register_own_optimizers(outside | model.parameters(), users.registered)

    note_trainers(users.optimizer)
    parts = (
        args,
        state,
        module,
        loader,
        run_state,
        folder,
        ranks,
        checkpointer,
        restorer,
        locator,
        best,
        stop_requests,
    )
    return Runner(*parts, hooks.check_edits, new_loop, settings.note_trained, find_optimizers)


def _build_run_state(
    args: TrainingArguments,
    users: UserObjects,
    module: TrainModule,
    loader: DataLoader,
    shared: dict[str, Part],
    files: PretrainedFiles,
    events: CallbackHandler,
    ranks: Ranks,
) -> RunState:
    model, optimizer, (subclass, inherited) = module.model, module.optimizer_state, users.subclass
    # A stream's state is part of its position.
    data = {"data_collator": users.collator}
    if isinstance(loader.reader, MapReader):
        data["train_dataset"] = users.train_dataset
    if isinstance(loader.reader, SampledReader):
        data["sampler"] = loader.reader.order.sampler

    def registered() -> dict[str, Any]:
        # Every Layer has the two methods, and most criteria have nothing to save.
        joining = {
            name: each
            for name, each in {"criterion": users.criterion, **data}.items()
            if is_stateful(each) and not (isinstance(each, paddle.nn.Layer) and not each.state_dict())
        }
        return {**joining, **users.registered}

    fixed = [
        users.optimizer,
        module.optimizer,
        users.scheduler,
        module.wrapped,
        users.train_dataset,
        users.eval_dataset,
    ]
    fixed += [*model.parameters(), *module.model_state.tensors().values(), *optimizer.parameters.values()]
    layers = model.sublayers(include_self=True)

    def saved_elsewhere() -> list[Any]:
        return [*fixed, module.scaler, *users.registered.values(), *events.callbacks]

    def roots() -> dict[str, Any]:
        callbacks = {CALLBACK + name: each for name, each in events.named(stateful=False).items()}
        layers = {
            f"registered {name}": each for name, each in users.registered.items() if isinstance(each, paddle.nn.Layer)
        }
        own = {"trainer": subclass, "args": args, "state": events.state}
        return {"model": model, "criterion": users.criterion, **own, **layers, **callbacks}

    def editors() -> list[Any]:
        return [subclass, model, users.criterion, *events.callbacks]

    def by_name() -> dict[str, Any]:
        named = {name: getattr(users, name) for name in ("optimizer", "scheduler", "train_dataset", "eval_dataset")}
        return parts_of_model(model) | {f"the {name}": each for name, each in named.items() if each is not None}

    def is_on_another_stage(path: str) -> bool:
        is_here = any(f"model.{name}.".startswith(path) for name, _ in model.named_sublayers())
        return ranks.topology.pipeline > 1 and path.startswith("model.") and not is_here

    data_roots = dict(data)
    if type(rows := data.get("train_dataset")) is list:
        # Only an object has attributes.
        data_roots["train_dataset"] = types.SimpleNamespace(samples=rows)
    data_attributes = TrackedState(
        data_roots.copy, lambda: [*saved_elsewhere(), *layers], holds_data=True, editors=editors
    )
    data_objects = [*data.values(), *data_attributes.objects()]
    ignored = {"trainer": inherited, "args": {each.name for each in dataclasses.fields(TrainingArguments)}}
    ignored["state"] = set(vars(TrainerState()))
    return RunState(
        module.model_state,
        optimizer,
        module.ema,
        shared,
        registered=Objects(registered, module.model_state),
        callbacks=Objects(lambda: events.named(stateful=True)),
        attributes=TrackedState(
            roots,
            lambda: [*saved_elsewhere(), *data_objects],
            ignored=ignored,
            is_elsewhere=is_on_another_stage,
            by_name=by_name,
            editors=editors,
        ),
        data_attributes=data_attributes,
        files=files,
        capture=module.capture,
        ranks=ranks,
    )
