"""Undeclared state that is more than a value: a few edits in much data, references, and code that training replaces."""

import collections
import dataclasses
import functools
import multiprocessing
import os
import time

import numpy as np
import paddle
import pandas as pd
import pytest
from paddle import nn
from paddle.vision import transforms

from tests.promise.test_undeclared_state import Meter, Ramp, nudge
from tests.support import plain
from tests.support.plain import Net, Points, assert_exact
from trainer import TrainerCallback


class AtStep(TrainerCallback):
    """Acts once, before the checkpoint that is resumed from, unless it is told another step."""

    def __init__(self, act, step=2):
        self.act, self.step = act, step

    def on_step_end(self, args, state, control, model, **kwargs):
        if state.global_step == self.step:
            self.act(model)


@dataclasses.dataclass
class Example:
    label: float = 0.0


class Labelled(Points):
    """Every sample depends on one item in the depths of each kind of table."""

    def __init__(self):
        super().__init__()
        self.rows, self.examples = [{"n": n, "label": 0} for n in range(999)], [Example() for _ in range(999)]
        self.frame = pd.DataFrame({"label": 0, "tag": pd.Categorical(["a"] * 9, ["b", "a"]), "text": "x"})
        self.frame["day"], self.frame.attrs["scale"] = pd.date_range("2020", periods=9), 2
        self.names, self.shared = np.array(["x"] * 999, object), multiprocessing.Value("i", 0)

    def relabel(self, model):
        self.rows[301]["label"] = self.examples[301].label = self.shared.value = 1
        self.rows.reverse()
        self.frame.loc[3, ["label", "text"]], self.names[301] = (1, "long"), "long"

    def __getitem__(self, index):
        cell = self.frame.iloc[3]
        labels = self.rows[-302]["label"], self.examples[301].label, cell.label, self.shared.value
        shift = sum(labels) + len(cell.text + self.names[301]) + self.frame.tag.cat.codes[0] + cell.day.day
        shift /= self.frame.attrs["scale"]
        return self.items[index][0], self.items[index][1] + np.float32(shift)


class Banks(nn.MSELoss):
    def __init__(self):
        super().__init__()
        self.targets, self.bank = {n: np.zeros(1) for n in range(5000)}, np.zeros(5_000_000, "float32")

    def forward(self, output, y):
        self.targets[4501] += 0.1
        self.bank[7] += 0.1
        return super().forward(output + float(self.targets[4501][0] + self.bank[7]), y)


def few_edits():
    data = Labelled()
    return {"train_dataset": data, "criterion": Banks(), "callbacks": [AtStep(data.relabel)]}


def edits_in_a_plain_list():
    """Its rows are views, and have to stay so."""
    x = np.random.default_rng(0).normal(size=(300, 3)).astype("float32")
    shrinking = [AtStep(lambda _: np.multiply(x, 0.5, out=x), step) for step in (2, 6)]
    return {"train_dataset": [(row, row.sum(keepdims=True)) for row in x], "callbacks": shrinking}


class Averages(TrainerCallback):
    """Each way to keep something for every weight."""

    def __init__(self):
        self.by_id, self.by_weight, self.model, self.done = {}, {}, None, set()

    def on_train_begin(self, args, state, control, model, **kwargs):
        self.pairs = [(each, each.detach(), each.detach().clone()) for each in model.parameters()]

    def on_step_end(self, args, state, control, model, **kwargs):
        if self.model is None:
            self.model, self.anchor = model, model.head.bias.detach().clone()
        for weight, view, average in self.pairs:
            average.set_value(average.lerp(view, 0.1))
            self.by_id[id(weight)] = self.by_id.get(id(weight), 0) + float(weight.sum())
            self.by_weight[weight] = self.by_weight.get(weight, 0) + average.sum()
            nudge(self.model, self.by_id[id(weight)] + self.by_weight[weight] + self.anchor + (weight in self.done))
            self.done.add(weight)


class Intricate(TrainerCallback):
    def __init__(self):
        self.groups = {"first": [0]}
        self.first, self.latest, self.tables, self.push = self.groups["first"], None, {}, None
        self.best, self.total, self.counts = (0.0, 0.0), 0.0, collections.Counter()

    def on_step_end(self, args, state, control, model, **kwargs):
        step, weight = state.global_step, model.body.weight
        if step == 1:
            self.latest = self.groups["later"] = []
            self.log = []
            self.tables = {
                "counters": collections.defaultdict(collections.Counter),
                "meters": collections.defaultdict(Meter),
                "ones": collections.defaultdict(lambda: 1.0),
            }
            self.push = paddle.to_tensor(1.0, stop_gradient=False)
            weight.mask = (weight > 0).astype("float32")
        self.log.append(step), self.first.append(step), self.latest.append(step), self.counts.update(np.array(["cat"]))
        self.tables["counters"][step]["n"] += self.tables["meters"][step].add(self.tables["ones"][step])
        state.seen = [*getattr(state, "seen", []), step]
        row = {"step": step, "at": time.time()}
        self.total += row["step"]
        self.best = (self.best[0] + 1, time.time() * 0)
        weight.set_value(weight * weight.mask)
        nudge(model, sum(map(len, [*self.groups.values(), state.seen])) + self.total + self.best[0])
        nudge(model, self.counts["cat"] + self.push.stop_gradient)


def halved(x):
    return x / 2


def scaled(x, by):
    return x * by


class Swappable(Net):
    def __init__(self):
        super().__init__()
        self.block, self.last = nn.Sequential(nn.Tanh(), nn.Identity()), nn.Identity()
        self.first, self.second, self.third = paddle.abs, paddle.abs, functools.partial(scaled, by=1)
        self.method, self.ramp, self.other_ramp = self.same, Ramp(), Ramp()
        self.early_function, self.early_layer = halved, nn.Tanh()

    def same(self, x):
        return x

    def negated(self, x):
        return -x

    def forward(self, x):
        for each in (self.early_function, self.early_layer):
            x = x if each is None else each(x)
        hidden = self.third(self.second(self.first(self.block(self.body(x)))))
        return self.head(self.last(self.method(hidden))) * self.ramp()

    def swap(self, model):
        factor = 1.5
        self.block[0], self.last = nn.LeakyReLU(0.3), nn.Sequential(nn.Dropout(0.2), nn.Tanh())
        self.first, self.second, self.third = halved, lambda x: x * factor, functools.partial(scaled, by=3)
        self.method, self.ramp = self.negated, self.other_ramp
        self.early_function = self.early_layer = None


def replaced_code(step=2):
    net = Swappable()
    return {"model": net, "callbacks": [AtStep(net.swap, step)]}


class Images(Points):
    def __init__(self):
        super().__init__()
        self.transform = transforms.Compose([transforms.Transpose((0, 1, 2))])

    def harden(self, model):
        self.transform = transforms.Compose([transforms.Normalize([1.0], [2.0]), transforms.Transpose((2, 1, 0))])

    def __getitem__(self, index):
        return self.transform(self.items[index][0].reshape(1, 3, 1)).ravel(), self.items[index][1]


def replaced_transforms():
    data = Images()
    return {"train_dataset": data, "callbacks": [AtStep(data.harden)]}


class Gate(nn.Layer):
    def __init__(self, inner):
        super().__init__()
        self.inner, self.share = inner, 1.0

    def forward(self, x):
        return self.inner(x) * self.share


class Gating(TrainerCallback):
    """Wraps a layer as the run begins, which a resume repeats, and holds on to the wrapper."""

    def on_train_begin(self, args, state, control, model, **kwargs):
        model.last = Gate(model.last)
        self.gates = [model.last]

    def on_step_end(self, *args, **kwargs):
        self.gates[0].share *= 0.9


class Patching(TrainerCallback):
    """Each way to note that a hook or a patch is there, which in a new process it is not."""

    def __init__(self):
        self.seen, self.handle = set(), None

    def on_train_begin(self, args, state, control, model, **kwargs):
        process, scale = os.getpid(), paddle.to_tensor(0.5)
        self.is_this_process, model.first = lambda: os.getpid() == process, lambda x: x * scale
        model.third = functools.partial(scaled, by=2)

    def on_step_begin(self, args, state, control, model, **kwargs):
        assert self.is_this_process()
        for layer in (model.body, model.head):
            if not getattr(layer.weight, "is_hooked", False):
                layer.weight.register_hook(paddle.sign)
                layer.weight.is_hooked = True
            if not hasattr(layer, "original"):
                layer.original = layer.forward
                layer.forward = lambda x, layer=layer: layer.original(x) + 1
            if layer in self.seen:
                continue
            self.seen.add(layer)
            layer.register_forward_post_hook(lambda _, inputs, output: output * 0.9)
        if self.handle is None:
            self.handle, model.last = (
                model.head.bias.register_hook(paddle.sign),
                Gate(nn.Sequential(model.last, nn.Tanh())),
            )


class Lookahead(paddle.optimizer.SGD):
    def __init__(self, rate, parameters):
        super().__init__(rate, parameters=parameters)
        self.slow, self.momenta = [each.detach().clone() for each in parameters], None
        self.generator, self.started, self.seconds = np.random.default_rng(0), time.time(), 0.0

    @paddle.no_grad()
    def step(self):
        began, self.momenta = time.perf_counter(), self.momenta or {}
        super().step()
        for each, slow in zip(self._parameter_list, self.slow, strict=True):
            self.momenta[each] = self.momenta.get(each, 0) / 2 + each.grad
            slow.set_value(slow.lerp(each, 0.5))
            each.set_value(slow - self.momenta[each] * self.generator.random() / 100)
        self.seconds += time.perf_counter() - began


class Phases(paddle.optimizer.lr.LRScheduler):
    def __init__(self):
        self.phase, self.rates, self.ramp, self.made_at = "up", [], Ramp(), time.time()
        super().__init__(0.01)
        self.rates = []

    def get_lr(self):
        self.phase = "down" if self.last_epoch == 2 else self.phase
        self.rates.append(self.base_lr * self.ramp())
        return sum(self.rates) / len(self.phase)


def own_optimizer():
    net, scheduler = Net(), Phases()
    return {"model": net, "optimizers": (Lookahead(scheduler, net.parameters()), scheduler)}


JOBS = {
    "a few edits in much data": few_edits,
    "edits in a plain list": edits_in_a_plain_list,
    "something for every weight": lambda: {"callbacks": [Averages()]},
    "aliases, factories, and values beside a clock": lambda: {"callbacks": [Intricate()]},
    "replaced layers and functions": replaced_code,
    "replaced transforms": replaced_transforms,
    "a layer that is wrapped at the start": lambda: {"model": Swappable(), "callbacks": [Gating()]},
    "hooks and patches": lambda: {"model": Swappable(), "callbacks": [Patching()]},
    "an optimizer and a scheduler": own_optimizer,
}


@pytest.mark.slow
@pytest.mark.parametrize("job", JOBS)
def test_it_comes_back(tmp_path, job):
    assert "is not saved" not in assert_exact(tmp_path, JOBS[job])


@pytest.mark.slow
@pytest.mark.parametrize("job", [functools.partial(replaced_code, step=6), own_optimizer], ids=["code", "optimizer"])
def test_a_rollback_takes_it_back(tmp_path, job):
    plain.assert_rolls_back(tmp_path, job)


def test_a_replacement_that_cannot_be_saved_is_named_once(tmp_path):
    def parts():
        net, factors = Swappable(), [2]
        return {"model": net, "callbacks": [AtStep(lambda _: setattr(net, "first", lambda x: x * factors[0]))]}

    assert plain.run(tmp_path, parts).count("model.first has become what a checkpoint cannot hold") == 1


def test_no_secret_is_saved_with_a_function_or_a_frame(tmp_path):
    def parts():
        net, password = Swappable(), "hunter2"
        net.users = pd.DataFrame({"password": [password], "logins": [0]})

        def act(_):
            net.first, net.third = lambda x: x + len(password), functools.partial(lambda key, x: x, password)
            net.users["logins"], net.second = 1, halved

        return {"model": net, "callbacks": [AtStep(act)]}

    plain.make_trainer(tmp_path, parts).train()
    saved = (tmp_path / "checkpoint-12/attributes-0.json").read_text()
    assert "halved" in saved and "hunter2" not in saved


@pytest.mark.parametrize("name", [["os", "getenv"], [__name__, "dataclasses.replace"], ["trainer.logs", "logger"]])
def test_a_checkpoint_can_name_only_the_programs_own_functions(tmp_path, name):
    trainer = plain.make_trainer(tmp_path, lambda: {"model": Swappable()})
    state = trainer.state_dict()
    for module, path, expected in ([*name, paddle.abs], [__name__, "halved", halved]):
        saved = {"__kind__": "function", "__name__": [module, path, None, path], "value": ([], None)}
        trainer.load_state_dict({**state, "attributes": {"attributes": {"model": {"first": (False, saved)}}}})
        assert trainer.model.first is expected
