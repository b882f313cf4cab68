"""An optimizer's slots under the structural names of their parameters.

Paddle names slots after process-wide counters and creates them at the first step, so its own `state_dict` swaps
moments between layers that were built in another order, and cannot be loaded or checked before training.
"""

import collections
import contextlib
import functools
import inspect
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import paddle

from trainer.distributed.shares import is_updated_here, note_slots, storage_of
from trainer.errors import ConfigError
from trainer.state.attributes import Attributes, has_own_state_dict, load_into
from trainer.state.bytecode import any_calls
from trainer.state.describe import describe_value, shortened
from trainer.state.matching import Plan
from trainer.state.memory import attached, detached
from trainer.state.model import ModelState, is_parameter
from trainer.state.optimizer_setup import OptimizerSetup, attributes_of, groups_of

MASTER_WEIGHT = "master_weight"
Slots = dict[str, dict[str, paddle.Tensor]]


class OptimizerState:
    def __init__(
        self,
        optimizer: Any,
        model: ModelState | None,
        holders: Callable[[], Mapping[str, Any]] = dict,
        is_second: bool = False,
    ) -> None:
        """`optimizer` is not yet wrapped for several ranks; sharding later narrows its list of parameters.

        `holders()` names the callbacks and other objects of the user's, which may later give it something of theirs.
        Parameters outside the model go by position; those of a second optimizer, by their holder's name if they have
        one. Without a `model` their values are not saved.
        """
        self._chain, self._model, self._holders = chain_of(optimizer), model, holders
        self._is_second = is_second
        self._in_model = {} if model is None else model.parameters()
        inside = set(map(id, self._in_model.values()))
        listed = parameters_held_by(self._chain[-1]) or list(self._in_model.values())
        outside = [each for each in listed if id(each) not in inside]
        by_position, by_holder = {f"outside.{n}": each for n, each in enumerate(outside)}, _parameters_of(holders())
        self._known: dict[str, paddle.Tensor] = {}
        self._names: dict[int, str] = {}
        for named in (self._in_model, *((by_holder, by_position) if is_second else (by_position, by_holder))):
            for name, each in named.items():
                self._known[self._names.setdefault(id(each), name)] = each
        self._attributes = [Attributes(each, everything=model is None, parameters=self._known) for each in self._chain]
        # The parameters that it holds, those of the model first.
        self.parameters = {self._names[id(p)]: p for p in sorted(listed, key=lambda each: id(each) not in inside)}
        self._holder_names = {id(each): name for name, each in by_holder.items()}
        self._first_parameters = dict(self.parameters)
        self._trained_at_start = {name for name, each in self.parameters.items() if not each.stop_gradient}
        self.first_scheduler = own_scheduler(optimizer)
        self._setup = OptimizerSetup(self._chain[-1], self._known, holders)
        self._later_schedulers: list[tuple[Any, dict[str, Any], bool]] = []
        self._seen: tuple[list[int], Any] = (self._sizes(), None)
        self._settings = self._describe()
        counts = collections.Counter(parameter.name for parameter in self.parameters.values())
        if twins := [name for name, parameter in self.parameters.items() if counts[parameter.name] > 1]:
            raise ConfigError(
                f"{', '.join(twins[:4])} have the same Paddle name, so the optimizer would share moments between them. "
                "Build the whole model under one paddle.utils.unique_name.guard(), or none."
            )

    @property
    def updates_the_model(self) -> bool:
        """Or the criterion, as when a temperature is calibrated."""
        trained = {name: each for name, each in self.parameters.items() if not each.stop_gradient}
        holders = (self._holder_names.get(id(each), "") for each in trained.values())
        return bool(trained.keys() & self._in_model.keys()) or any("criterion" in each for each in holders)

    @property
    def is_clipped_by_arguments(self) -> bool:
        """Whether `max_grad_norm` has given a user's optimizer its clip."""
        return is_from_arguments(getattr(self._chain[-1], "_grad_clip", None))

    def left_out(self) -> list[str]:
        """The model's trainable parameters that the optimizer does not hold."""
        return [name for name, each in self._in_model.items() if not (each.stop_gradient or name in self.parameters)]

    def settings(self) -> dict[str, Any]:
        return self._settings

    def user_code_calls(self, name: str) -> bool:
        return any_calls(self._holders().values(), name)

    def before_step(self) -> None:
        """Takes in what callbacks have done to the optimizer. Call it before each step's first backward pass."""
        if self._needs_closure:
            raise ConfigError(
                f"{type(self._chain[0]).__name__}.step needs a closure, which the Trainer does not give. Choose "
                "another optimizer, or take the steps in a loop of your own and call save_checkpoint and resume."
            )
        sizes, rate = self._sizes(), getattr(self._chain[-1], "_learning_rate", None)
        if sizes != self._seen[0]:
            self._follow_parameters()
        if rate is not self._seen[1]:
            self._forget_rate()
            self._follow_scheduler()
        self._seen = sizes, rate

    def check_gradients(self) -> None:
        """After a run's first backward pass: an optimizer that was made before the model was edited is refused."""
        outside = (each for name, each in self.parameters.items() if name not in self._in_model)
        strays = [each for each in outside if not (each.stop_gradient or id(each) in self._holder_names)]
        missed = [name for name in self.left_out() if self._in_model[name]._grad_ivar() is not None]
        if missed and strays and all(each._grad_ivar() is None for each in strays):
            raise ConfigError(
                f"the optimizer lacks {', '.join(missed[:4])}, and holds parameters that the model does not use. "
                "Make the optimizer after the last change to the model."
            )

    def scheduler_to_step(self, given: Any) -> Any:
        """`given`, until a callback calls `set_lr_scheduler`. Then the new one, or None if a callback steps that."""
        current = self._follow_scheduler()
        for scheduler, _, is_theirs in self._later_schedulers:
            if scheduler is current and scheduler is not given:
                return None if is_theirs else scheduler
        return given

    def slots(self, also_for: Collection[str] = ()) -> Slots:
        """Live slots of the parameters that this rank updates, and of those named in `also_for`.

        A parameter that has always been frozen has none.
        """
        local = self._follow_parameters()
        local |= {name: self._known[name] for name in also_for if name in self._known and name not in self.parameters}
        local = {name: storage_of(each) for name, each in local.items() if is_updated_here(each)}
        is_spare = self._is_spare()
        slots: Slots = {
            name: {}
            for name, each in local.items()
            if name in also_for or (not is_spare and (name in self._trained_at_start or not each.stop_gradient))
        }
        for optimizer in self._chain:
            if isinstance(optimizer, paddle.optimizer.Optimizer):
                _create_slots(optimizer, [local[name] for name in slots])
                for name, parameter in local.items():
                    if found := _slots_of(optimizer, parameter):
                        note_slots(parameter, found)
                        slots.setdefault(name, {}).update(found)
        if self._model is not None:
            # Such as a criterion's. Nothing else may save them, so their value is one of their slots.
            for name in [name for name in local if name not in self._in_model]:
                slots.setdefault(name, {})["value"] = local[name]
        return slots

    def plan(self, plan: Plan, saved: Mapping[str, Mapping[str, Any]], new_parameters: Collection[str] = ()) -> None:
        """Parameters that were not trained yet when the state was saved start with fresh slots.

        Those are `new_parameters`, and any that a callback has thawed or added.
        """
        live = self.slots(also_for=saved)
        elsewhere = self.parameters.keys() - live.keys() | (self._model.elsewhere if self._model else set())
        needed = set() if self._is_spare() else self._trained_at_start - set(new_parameters)
        fresh = {name for name in live if name not in saved and name not in needed}
        plan.match(
            "optimizer",
            flatten({name: slots for name, slots in live.items() if name not in fresh}),
            flatten({name: slots for name, slots in saved.items() if name not in elsewhere}),
        )
        plan.actions.append(functools.partial(self._drop_slots, [self._known[name] for name in fresh]))

    def refresh_masters(self) -> None:
        """After new weights alone were loaded: the next update starts from the masters."""
        for optimizer in self._chain:
            for parameter in self.parameters.values():
                if (master := getattr(optimizer, "_master_weights", {}).get(parameter.name)) is not None:
                    paddle.assign(storage_of(parameter).detach().astype("float32"), master)

    def clear_gradients(self) -> None:
        # Zeroed gradients would keep moving a parameter that is no longer used, but not after a restart.
        for parameter in self.parameters.values():
            parameter.clear_gradient(False)

    def state_dict(self) -> dict[str, Any]:
        """All but the slots."""
        self._follow_parameters()
        state: dict[str, Any] = {"attributes": [each.state_dict() for each in self._attributes]}
        if setup := self._setup.state_dict():
            state["setup"] = setup
        if has_own_state_dict(optimizer := self._chain[0]):
            inherited = _inherited_state(optimizer)
            state["state_dict"] = detached({k: v for k, v in optimizer.state_dict().items() if k not in inherited})
        if isinstance(optimizer, paddle.optimizer.LBFGS):
            state["history"] = detached(dict(optimizer.state))
        return state

    @contextlib.contextmanager
    def set_up_again(self, from_start: bool) -> Iterator[None]:
        """For an event that a resume repeats, in which a callback may add a group that the optimizer has already."""
        optimizer, setup = self._chain[-1], self._setup.state_dict()
        if from_start:
            self._setup.load_state_dict({})
        else:
            optimizer._add_param_group = lambda group: None
        try:
            yield
        finally:
            vars(optimizer).pop("_add_param_group", None)
            self._setup.load_state_dict(setup)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for scheduler, first, _ in self._later_schedulers:
            Attributes(scheduler, inner=True, everything=True).load_state_dict(first)
        self._setup.load_state_dict(state.get("setup", {}))
        for attributes, values in zip(self._attributes, state["attributes"], strict=False):
            attributes.load_state_dict(values)
        optimizer = self._chain[0]
        if "state_dict" in state:
            load_into(optimizer, {**detached(_inherited_state(optimizer)), **state["state_dict"]})
            optimizer._accumulators_holder = {}
        if isinstance(optimizer, paddle.optimizer.LBFGS):
            optimizer.state = collections.defaultdict(dict, attached(state.get("history", {})))
        self._follow_parameters()
        self._forget_rate()

    @functools.cached_property
    def _needs_closure(self) -> bool:
        closure = inspect.signature(self._chain[0].step).parameters.get("closure")
        return closure is not None and closure.default is closure.empty

    def _is_spare(self) -> bool:
        """Whether this is the Trainer's, and others hold all its parameters. Its slots then wait for its first step."""
        others = [each for each in self._holders().values() if isinstance(each, paddle.optimizer.Optimizer)]
        if self._is_second or not others:
            return False
        held = {
            id(parameter) for each in others if each is not self._chain[0] for parameter in parameters_held_by(each)
        }
        return all(id(each) in held for each in self.parameters.values() if not each.stop_gradient)

    def _sizes(self) -> list[int]:
        return [len(group["params"]) for group in groups_of(self._chain[-1])]

    def _follow_parameters(self) -> dict[str, paddle.Tensor]:
        """Brings `parameters` up to date, and returns those that this rank updates."""
        try:
            held = {self._names[id(each)]: each for each in parameters_held_by(self._chain[-1])}
        except KeyError:
            raise ConfigError(
                "the optimizer has been given a parameter that was made during training, so a restart would lack it. "
                "Make it part of the model from the start, and add it to the optimizer when its time comes."
            ) from None
        for name in held.keys() - self.parameters.keys():
            # Nobody has cleared its gradient, which is the sum of all steps since this process began.
            held[name].clear_gradient(False)
        self.parameters = {**self._first_parameters, **held}
        return {name: each for name, each in self.parameters.items() if name in held}

    def _follow_scheduler(self) -> Any:
        current = own_scheduler(self._chain[-1])
        if all(current is not each for each in (None, self.first_scheduler, *(s[0] for s in self._later_schedulers))):
            first = Attributes(current, inner=True, everything=True).state_dict()
            self._later_schedulers.append((current, first, self.user_code_calls("step")))
        return current

    def _forget_rate(self) -> None:
        # Paddle keeps a fixed rate in a tensor, which only `set_lr` updates.
        for optimizer in self._chain:
            getattr(optimizer, "_learning_rate_map", {}).clear()

    def _drop_slots(self, parameters: list[paddle.Tensor]) -> None:
        for optimizer in self._chain:
            for parameter in parameters if isinstance(optimizer, paddle.optimizer.Optimizer) else ():
                master = optimizer._master_weights.pop(parameter.name, parameter)
                optimizer._already_create_accumulator.discard(parameter.name)
                for tensors in optimizer._accumulators.values():
                    tensors.pop(master.name, None)

    def _describe(self) -> dict[str, Any]:
        settings: dict[str, Any] = {}
        for optimizer, attributes in zip(self._chain, self._attributes, strict=True):
            settings = {**attributes.settings(), "class": type(optimizer).__name__, **settings}
            for part, title in (("_grad_clip", "clipping"), ("regularization", "regularizer")):
                if (value := getattr(optimizer, part, None)) is not None and not is_from_arguments(value):
                    settings[part] = getattr(value, "clip_norm", getattr(value, "_coeff", type(value).__name__))
                    settings[title] = describe_value(value)
        inner = self._chain[-1]
        if len(self._chain) > 1:
            settings["inner rate"] = self._attributes[-1].settings().get("_learning_rate")
        given = [each for each in getattr(inner, "_parameter_list", None) or [] if isinstance(each, dict)]
        for number, group in enumerate(given):
            settings[f"group {number}"] = {k: v for k, v in group.items() if isinstance(v, int | float)}
        for number, group in enumerate(groups_of(inner) if given else ()):
            settings[f"parameters of group {number}"] = _listing(self._names[id(each)] for each in group["params"])
            for key in ("grad_clip", "weight_decay"):
                if not isinstance(group.get(key), int | float) and not is_from_arguments(group.get(key)):
                    settings[f"{key} of group {number}"] = describe_value(group.get(key))
        settings["parameters left out"] = _listing(self.left_out())
        settings |= self._by_parameter(inner)
        return {name.lstrip("_"): value for name, value in settings.items() if value not in (None, "")}

    def _by_parameter(self, optimizer: Any) -> dict[str, str]:
        decays, skips, ratio = (
            getattr(optimizer, name, None)
            for name in ("_apply_decay_param_fun", "_exclude_from_weight_decay_fn", "_lr_ratio")
        )
        found = collections.defaultdict(list)
        for name, each in self.parameters.items():
            # A user's table may list only the parameters that are trained.
            with contextlib.suppress(LookupError):
                if (decays and not decays(each.name)) or (skips and skips(each)):
                    found["no decay for"].append(name)
                if ratio:
                    found[f"lr_ratio {ratio(each):.12g} for"].append(name)
        return {**{title: _listing(names) for title, names in found.items()}, **own_settings(self.parameters)}


def own_settings(parameters: Mapping[str, paddle.Tensor]) -> dict[str, str]:
    """The rates, regularizers and exemptions from clipping that a `ParamAttr` or a group has given to `parameters`."""
    found = collections.defaultdict(list)
    for name, each in parameters.items():
        rate, regularizer = (
            (getattr(each, "optimize_attr", None) or {}).get("learning_rate", 1),
            getattr(each, "regularizer", None),
        )
        if isinstance(rate, int | float) and rate != 1:
            found[f"rate times {rate:.12g} for"].append(name)
        if regularizer is not None and not is_from_arguments(regularizer):
            found[f"regularizer {type(regularizer).__name__}({getattr(regularizer, '_coeff', '')}) for"].append(name)
        if not getattr(each, "need_clip", True):
            found["no clipping for"].append(name)
    return {title: _listing(names) for title, names in found.items()}


def flatten(slots: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    return {f"{name}/{slot}": value for name, values in slots.items() for slot, value in values.items()}


def unflatten(tensors: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    slots: dict[str, dict[str, Any]] = {}
    for key, value in tensors.items():
        name, _, slot = key.rpartition("/")
        slots.setdefault(name, {})[slot] = value
    return slots


def chain_of(optimizer: Any) -> list[Any]:
    """The optimizer without fleet's wrappers, and those inside it: LookAhead keeps slots around another's."""
    while hasattr(optimizer, "_inner_opt"):
        optimizer = optimizer._inner_opt
    return [optimizer, *(chain_of(optimizer.inner_optimizer) if hasattr(optimizer, "inner_optimizer") else ())]


def parameters_held_by(optimizer: Any) -> list[paddle.Tensor]:
    return [each for group in groups_of(chain_of(optimizer)[-1]) for each in group["params"]]


def own_scheduler(optimizer: Any) -> Any:
    rate = getattr(chain_of(optimizer)[-1], "_learning_rate", None)
    return rate if isinstance(rate, paddle.optimizer.lr.LRScheduler) else None


def from_arguments(thing: Any) -> Any:
    """Marks a clip or regularizer that follows from the arguments, so that it is no setting of the optimizer."""
    thing.is_from_arguments = True
    return thing


def _parameters_of(holders: Mapping[str, Any]) -> dict[str, paddle.Tensor]:
    found: dict[str, Any] = {}
    for label, each in attributes_of(
        {name: each for name, each in holders.items() if not hasattr(each, "_param_groups")}
    ):
        found.update(each.named_parameters(label) if isinstance(each, paddle.nn.Layer) else [(label, each)])
    return {f"outside.{name}": found[name] for name in sorted(found) if is_parameter(found[name])}


def is_from_arguments(thing: Any) -> bool:
    return hasattr(thing, "is_from_arguments")


def _listing(names: Iterable[str]) -> str:
    listed = shortened(sorted(names), most=4)
    return listed if isinstance(listed, str) else ", ".join(listed)


def _create_slots(optimizer: paddle.optimizer.Optimizer, parameters: list[paddle.Tensor]) -> None:
    done = getattr(optimizer, "_already_create_accumulator", ())
    wanted = {id(each): each for each in parameters if each.name not in done}
    if not wanted:
        return
    block = paddle.base.framework.default_main_program().global_block()
    with paddle.no_grad():
        for group in groups_of(optimizer):
            # A group's own betas decide the first value of Adam's powers.
            if len(group) > 1 and (own := [wanted.pop(id(each)) for each in group["params"] if id(each) in wanted]):
                optimizer._create_accumulators(block, {**group, "params": own})
        if wanted:
            optimizer._create_accumulators(block, list(wanted.values()))


def _slots_of(optimizer: paddle.optimizer.Optimizer, parameter: paddle.Tensor) -> dict[str, paddle.Tensor]:
    master = optimizer._master_weights.get(name := parameter.name)
    key = name if master is None else master.name
    slots = {slot: tensors[key] for slot, tensors in optimizer._accumulators.items() if key in tensors}
    return slots if master is None else {**slots, MASTER_WEIGHT: master}


def _inherited_state(optimizer: Any) -> dict[str, Any]:
    return paddle.optimizer.Optimizer.state_dict(optimizer) if isinstance(optimizer, paddle.optimizer.Optimizer) else {}
