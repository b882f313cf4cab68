"""What training changes in users' objects comes back without being registered, and nothing else does."""

import collections
import copy
import dataclasses
import datetime
import enum
import functools
import itertools
import os
import pathlib
import random
import time
import types

import numpy as np
import paddle
import pytest
from paddle import nn

from checkpoint.reader import Checkpoint
from tests.support import plain
from tests.support.plain import Net, Points, assert_exact
from trainer import Trainer, TrainerCallback, TrainingArguments
from trainer.data.collate import stack_samples


class Phase(enum.Enum):
    EARLY, LATE = 1, 2


class Ramp:
    calls = 0

    def __call__(self):
        self.calls += 1
        return min(1.0, self.calls / 9)


class Stateful(Net):
    """Every kind of value that a layer may keep."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", paddle.zeros([3]), persistable=False)
        self.register_buffer("queue", paddle.zeros([100_000]), persistable=False)
        self.ramps, self.ticks, self.phase, self.previous = [Ramp()], itertools.count(), Phase.EARLY, None
        self.draws, self.recent = random.Random(1), collections.deque(maxlen=3)
        self.counts = collections.defaultdict(lambda: collections.defaultdict(int))

    def forward(self, x):
        if self.previous is None:
            self.previous, self.lazy = x.mean(), np.random.RandomState(2)
        tick = next(self.ticks)
        self.phase = Phase.LATE if tick == 2 else self.phase
        self.mean.lerp_(x.mean(axis=0), 0.5), self.recent.append(float(x.sum()))
        self.queue[tick] = x.sum()
        self.counts[tick % 2][tick % 3] += 1
        noise = self.draws.random() + self.lazy.rand() + sum(self.recent) + self.counts[tick % 2][tick % 3]
        output = super().forward(x - self.mean + self.previous + self.queue.sum() / 50)
        self.previous = x.mean()
        return output * self.ramps[0]() * self.phase.value + noise / 20


class Noisy(Points):
    def __init__(self):
        super().__init__()
        self.generator = np.random.default_rng(1)

    def __getitem__(self, index):
        x, y = self.items[index]
        return x + self.generator.standard_normal(3, np.float32), y


def jitter(samples, generator):
    x, y = stack_samples(samples)
    return x * np.float32(1 + generator.random()), y


class Annealed(nn.Layer):
    def __init__(self):
        super().__init__()
        self.weight_of_loss = 2.0

    def forward(self, output, y):
        self.weight_of_loss *= 0.9
        return self.weight_of_loss * ((output - y) ** 2).mean()


class Dropping(Net):
    def __init__(self):
        super().__init__()
        self.dropout = nn.Dropout(0.0)

    def forward(self, x):
        return super().forward(self.dropout(x))


class Steering(TrainerCallback):
    """Keeps what it saw as the run began, acts once, and sets a flag at each epoch that a step takes back."""

    def __init__(self):
        self.has_acted = self.is_first_of_epoch = False

    def on_train_begin(self, args, state, control, model, **kwargs):
        self.anchor, self.pull = model.head.weight.detach().clone(), np.random.rand() / 5
        self.weights, self.helper = list(model.parameters()), Ramp()

    def on_epoch_begin(self, *args, **kwargs):
        self.is_first_of_epoch = True

    def on_step_end(self, args, state, control, model, **kwargs):
        if not self.has_acted and state.global_step >= 2:
            self.has_acted = True
            model.dropout.p += 0.3
        if self.is_first_of_epoch:
            self.is_first_of_epoch = False
            self.weights[1].set_value(self.weights[1] + 1)
        model.head.weight.set_value(model.head.weight.lerp(self.anchor, self.pull * self.helper()))


class MeanTeacher(Trainer):
    def __init__(self, **parts):
        super().__init__(**parts)
        self.teacher, self.calls = Net(), 0

    def compute_loss(self, model, inputs, return_outputs=False):
        self.calls += 1
        self.args.share *= 0.9
        self.teacher.head.weight.set_value(self.teacher.head.weight.lerp(model.head.weight.detach(), 0.5))
        gap = ((model(inputs[0]) - self.teacher(inputs[0]).detach()) ** 2).mean()
        return super().compute_loss(model, inputs) + gap * self.args.share / self.calls


@dataclasses.dataclass
class WithShare(TrainingArguments):
    share: float = 1.0


JOBS = {
    "a layer": lambda: {"model": Stateful()},
    "a criterion": lambda: {"criterion": Annealed()},
    "a dataset under wrappers": lambda: {
        "train_dataset": paddle.io.ConcatDataset([paddle.io.Subset(Noisy(), range(30)), Points(10)])
    },
    "a collator's argument": lambda: {"data_collator": functools.partial(jitter, generator=np.random.default_rng(3))},
    "a callback": lambda: {"model": Dropping(), "callbacks": [Steering()]},
}


@pytest.mark.parametrize("job", JOBS)
def test_it_comes_back(tmp_path, job):
    assert_exact(tmp_path, JOBS[job])


def test_in_a_subclass_and_its_arguments(tmp_path):
    assert_exact(tmp_path, dict, kind=MeanTeacher, arguments=WithShare)


def test_an_evaluation_leaves_a_collators_generator_alone(tmp_path):
    def parts():
        return {**JOBS["a collator's argument"](), "eval_dataset": Points(8)}

    plain.run(tmp_path / "evaluated", parts, eval_steps=1)
    plain.run(tmp_path / "not", parts)
    files = (Checkpoint(tmp_path / name / "checkpoint-12").manifest.files for name in ("evaluated", "not"))
    assert len({each["model.safetensors"] for each in files}) == 1


def test_an_interrupted_evaluation_leaves_no_trace(tmp_path):
    def parts(*callbacks):
        return lambda: {"criterion": Annealed(), "eval_dataset": Points(8), "callbacks": callbacks}

    options = {"eval_steps": 4, "per_device_eval_batch_size": 2}
    plain.run(tmp_path / "straight", parts(), **options)
    plain.run(tmp_path / "run", parts(plain.toy.SignalAt(4, "SIGTERM", "on_prediction_step")), expect=75, **options)
    plain.run(tmp_path / "run", parts(), **options)
    assert plain.compare(tmp_path / "run", tmp_path / "straight") == []


class Logging(TrainerCallback):
    """A timer, a file that is opened at first use, and beside them state that matters."""

    def __init__(self, path):
        self.path, self.file, self.is_open, self.is_late = path, None, False, False
        self.seconds, self.history, self.seen = 0.0, [], []

    def on_step_begin(self, *args, **kwargs):
        self.began = time.monotonic()

    def on_step_end(self, args, state, control, model, **kwargs):
        if not self.is_open:
            self._open()
        print(state.global_step, file=self.file, flush=True)
        took = time.monotonic() - self.began
        self.seconds += took
        self.history.append({"step": state.global_step, "took": took})
        self.seen.append(state.global_step)
        self.is_late |= state.global_step == 2
        model.head.bias.set_value(model.head.bias + self.is_late * len(self.history) / 100)

    def _open(self):
        self.file, self.is_open = open(self.path, "a"), True  # noqa: SIM115


def test_timers_and_open_files_are_no_state(tmp_path):
    assert_exact(tmp_path, lambda: {"callbacks": [Logging(tmp_path / "steps")]})
    assert (tmp_path / "steps").read_text().split()[-9:] == ["7", *map(str, range(5, 13))]
    saved = Checkpoint(tmp_path / "run/checkpoint-12").state("attributes-0")["attributes"]["attributes"]
    assert saved["callback Logging"].keys() == {"is_late", "history"}


class Decoding(Points):
    def __init__(self):
        super().__init__()
        self.decoded, self.is_filled, self.table = {}, np.zeros(40, bool), np.zeros((40, 20_000), "float32")

    def __getitem__(self, index):
        if index not in self.decoded:
            self.decoded[index] = np.full(50_000, self.items[index][1], "float32")
        if not self.is_filled[index]:
            self.table[index], self.is_filled[index] = self.items[index][0][0], True
        return self.items[index][0] + self.table[index, 0], self.decoded[index][:1]


class Masked(Net):
    def __init__(self):
        super().__init__()
        self.length, self.mask = 0, None

    def forward(self, x):
        if self.length < 500:
            self.length, self.mask = 500, paddle.tril(paddle.ones([500, 500]))
        self.activations = paddle.tile(x, [1, 20_000])
        return super().forward(x @ self.mask[:3, :3])


def test_caches_do_not_swell_the_checkpoint(tmp_path):
    assert_exact(tmp_path, lambda: {"model": Masked(), "train_dataset": Decoding()})
    assert Checkpoint(tmp_path / "run/checkpoint-12").manifest.size < 30_000


def test_what_is_worked_out_from_the_runs_length_follows_a_longer_run(tmp_path):
    class Total(TrainerCallback):
        def on_train_begin(self, args, state, control, **kwargs):
            self.total = state.max_steps

        def on_train_end(self, *args, **kwargs):
            print("total", self.total)

    for steps in (8, 12):
        log = plain.run(tmp_path, lambda: {"callbacks": [Total()]}, max_steps=steps, lr_scheduler_type="constant")
        assert f"total {steps}" in log


def test_a_rollback_takes_it_back_too(tmp_path):
    plain.assert_rolls_back(tmp_path, lambda: {"model": Stateful(), "criterion": Annealed()})


def test_a_checkpoint_cannot_replace_a_method(tmp_path):
    trainer = plain.make_trainer(tmp_path)
    state = trainer.state_dict()
    state["attributes"] = {"attributes": {"model": {"forward": (False, 1), "_sub_layers": (False, 1)}}}
    trainer.load_state_dict(state)
    assert trainer.model(paddle.ones([1, 3])).shape == [1, 1]


def test_a_secret_that_a_callback_picks_up_is_not_saved(tmp_path, monkeypatch):
    monkeypatch.setenv("SERVICE_API_KEY", "s3cr3t-not-real")

    class Reporting(TrainerCallback):
        def on_train_begin(self, *args, **kwargs):
            self.password, self.pieces = "hunter2", {"header": ["Bearer " + os.environ["SERVICE_API_KEY"]]}

        def on_step_end(self, *args, **kwargs):
            assert self.password and self.pieces
            self.phase, self.passwords = "late", {"staging": "hunter2"}
            self.login = collections.namedtuple("Login", "user password")("me", "hunter2")
            assert self.passwords and self.login

    plain.make_trainer(tmp_path, lambda: {"callbacks": [Reporting()]}).train()
    saved = (tmp_path / "checkpoint-12/attributes-0.json").read_text()
    assert "late" in saved and "hunter2" not in saved and "not-real" not in saved


def test_a_large_buffer_that_only_a_callback_uses(tmp_path):
    def parts():
        net, callback = Net(), TrainerCallback()
        net.head.register_buffer("bank", paddle.zeros([100_000]), persistable=False)
        net.holder = types.SimpleNamespace(bank=np.zeros(100_000, "float32"))

        def on_step_end(*args, **kwargs):
            net.head.bank.add_(net.head.bias.detach())
            net.holder.bank += 1
            net.head.bias.set_value(net.head.bias + (net.head.bank.mean() + float(net.holder.bank[7])) / 100)

        callback.on_step_end = on_step_end
        return {"model": net, "callbacks": [callback]}

    assert_exact(tmp_path, parts)


def test_a_tensor_comes_back_once_paddlenlp_has_made_tensors_callable(tmp_path):
    class Drift(TrainerCallback):
        def __init__(self):
            self.total = paddle.zeros([1])

        def on_step_end(self, args, state, control, model, **kwargs):
            self.total = self.total + 1
            nudge(model, self.total)

    def parts():
        import paddlenlp.transformers  # noqa: F401

        assert callable(paddle.zeros([1]))
        return {"callbacks": [Drift()]}

    assert_exact(tmp_path, parts)


def nudge(model, amount):
    model.head.bias.set_value(model.head.bias + float(amount) / 100)


class Counted:
    __slots__ = ("count",)


class Meter(Counted):
    __slots__ = ("total",)

    def __init__(self):
        self.count = self.total = 0

    def add(self, value):
        self.count, self.total = self.count + 1, self.total + value
        return self.total + self.count


Record = collections.namedtuple("Record", "step score")


class Fields(dict):
    __getattr__, __setattr__ = dict.__getitem__, dict.__setitem__


class Lookup:
    def __init__(self):
        self.fields = {"scale": 2}

    def __getattr__(self, name):
        return self.fields[name]


class Helpers(TrainerCallback):
    """Objects that are made on the way, and containers that hold more than numbers."""

    def __init__(self):
        self.lazy, self.meters, self.slots = None, collections.defaultdict(Meter), Meter()
        self.records, self.fields, self.config = [], Fields(calls=0), Lookup()
        self.mixed, self.tag = {"calls": 0, "squash": np.tanh}, "phase/early"

    def on_step_end(self, args, state, control, model, **kwargs):
        step = state.global_step
        self.lazy = self.lazy or Meter()
        self.records.append(Record(step, step / 2))
        self.mixed["calls"] += 1
        self.fields.calls += self.config.scale
        self.tag = "phase/late" if step == 2 else self.tag
        meters = sum(each.add(step) for each in (self.lazy, self.meters["a"], self.slots))
        scores = sum(each.score for each in self.records)
        nudge(model, meters / 9 + scores + self.mixed["squash"](self.mixed["calls"] / 9) + self.fields.calls)
        nudge(model, len(self.tag))


class Copies(TrainerCallback):
    """Copies of the model, and a hook's object, that are made as the run begins or at first use."""

    def __init__(self):
        self.lazy = None

    def on_train_begin(self, args, state, control, model, **kwargs):
        self.early = copy.deepcopy(model)

    def on_epoch_begin(self, args, state, control, model, **kwargs):
        self.ramp = ramp = Ramp()
        model.head.register_forward_post_hook(lambda layer, inputs, output: output * ramp())

    def on_step_end(self, args, state, control, model, **kwargs):
        if self.lazy is None:
            self.lazy = copy.deepcopy(model)
        for average in (self.early, self.lazy):
            average.head.bias.set_value(average.head.bias.lerp(model.head.bias, 0.1))
            nudge(model, 50 * average.head.bias)


class Guarded(TrainerCallback):
    """What is no state itself is set only under conditions that are."""

    def __init__(self):
        self.calls, self.began, self.best, self.best_at, self.best_path = 0, None, 99, None, None
        self.epoch, self.is_ready, self.has_acted = -1, False, False

    def on_step_end(self, args, state, control, model, **kwargs):
        self.calls, self.now = self.calls + 1, time.time()
        if self.calls == 2:
            self.began = time.monotonic()
        if self.calls > 2:
            assert time.monotonic() >= self.began
        if abs(state.global_step - 3) < self.best:
            self.best, self.best_at = abs(state.global_step - 3), datetime.datetime.now()
            self.best_path = pathlib.Path(args.output_dir, "chosen")
        if not self.is_ready:
            self.path, self.is_ready = args.output_dir + ".log", True
        if self.epoch != int(state.epoch):
            self.epoch, self.file = int(state.epoch), open(self.path, "a")  # noqa: SIM115
        if not self.has_acted:
            self.has_acted = True
            nudge(model, 5)
            with open(self.path, "a") as file:
                file.write("acted")
        print(self.best_at.year, self.best_path.name, file=self.file, flush=True)
        nudge(model, self.calls + self.best)


class Banks(Net):
    """Large, and no caches."""

    def __init__(self):
        super().__init__()
        self.projection, self.feature_cache = None, np.zeros(50_000, "float32")

    def forward(self, x):
        if self.projection is None:
            self.projection = paddle.randn([50_000])
        self.feature_cache += float(x.mean())
        return super().forward(x) + self.projection[3] + float(self.feature_cache[3])


@pytest.mark.parametrize("kind", [Helpers, Copies, Guarded])
def test_in_a_callback(tmp_path, kind):
    assert_exact(tmp_path, lambda: {"callbacks": [kind()]})


def test_large_state_that_looks_like_a_cache(tmp_path):
    def parts():
        data = Points()
        data.config = Lookup()
        return {"model": Banks(), "train_dataset": data}

    assert_exact(tmp_path, parts)


def test_a_number_for_each_sample_is_saved_as_an_array(tmp_path):
    class Scores(TrainerCallback):
        def __init__(self):
            self.scores = collections.Counter()

        def on_step_end(self, args, state, control, model, **kwargs):
            self.scores.update(range(state.global_step * 1000))
            nudge(model, self.scores[7])

    assert_exact(tmp_path, lambda: {"callbacks": [Scores()]})
    assert (tmp_path / "run/checkpoint-12/attributes-0.json").stat().st_size < 2000


def test_how_often_a_script_reports_is_no_change(tmp_path):
    @dataclasses.dataclass
    class Reporting(TrainingArguments):
        plot_every: int = 1
        num_proc: int = 1
        exp_name: str = "first"

    def parts(cadence):
        net = Net()
        net.print_every = net.log_interval = cadence
        return {"model": net}

    plain.run(tmp_path, lambda: parts(1), kill_at=7, arguments=Reporting)
    log = plain.run(tmp_path, lambda: parts(2), arguments=Reporting, plot_every=2, num_proc=2, exp_name="second")
    assert "The resume is verified" in log
