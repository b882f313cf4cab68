"""A job of 12 steps with no state of its own, for tests that plant some."""

import numpy as np
import paddle
from paddle import nn

from checkpoint.reader import Checkpoint
from checkpoint.tools.compare import compare
from tests.support import toy
from tests.support.runs import KILLED, events_of, in_process
from trainer import Trainer, TrainingArguments, set_seed


class Net(nn.Layer):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(3, 6), nn.Linear(6, 1)

    def forward(self, x):
        return self.head(self.body(x).tanh())


class Points(paddle.io.Dataset):
    def __init__(self, size=40, shift=0.0):
        x = np.random.default_rng(0).normal(size=(size, 3)).astype("float32")
        self.items = [(row, row.sum(keepdims=True) + np.float32(shift)) for row in x]

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        return self.items[index]


def make_trainer(folder, parts=dict, kill_at=None, kind=Trainer, arguments=TrainingArguments, **options):
    """`parts()` gives what to hand to the Trainer instead of the defaults. It is called after seeding."""
    set_seed(0)
    defaults = {"max_steps": 12, "save_steps": 4, "per_device_train_batch_size": 4, "learning_rate": 0.01}
    given = parts()
    given = {"criterion": nn.MSELoss(), "train_dataset": Points(), **given, "model": given.get("model") or Net()}
    killer = [toy.SignalAt(kill_at, wait_for=(kill_at - 1) // 4 * 4 or None)] if kill_at else []
    args = arguments(output_dir=str(folder), **{**defaults, "logging_steps": 1, **options})
    return kind(args=args, **{**given, "callbacks": [*given.get("callbacks", ()), *killer]})


def run(folder, parts=dict, expect=0, **options):
    """Trains in a new process, and returns what it said."""
    code = KILLED if options.get("kill_at") else expect
    return in_process(lambda: make_trainer(folder, parts, **options).train(), expect=code).log


def assert_exact(tmp_path, parts, **options):
    """Killed in step 7 and resumed from step 4, the job ends with the bits of a straight run."""
    run(tmp_path / "straight", parts, **options)
    run(tmp_path / "run", parts, kill_at=7, **options)
    log = run(tmp_path / "run", parts, **options)
    assert [event["step"] for event in events_of(tmp_path / "run", "resume")] == [4]
    assert [event["step"] for event in events_of(tmp_path / "run", "resume_verified")] == [7], log
    assert compare(tmp_path / "run/checkpoint-12", tmp_path / "straight/checkpoint-12") == []
    return log


def assert_rolls_back(tmp_path, parts):
    """After a NaN in step 7 and a rollback to step 4, the job ends with the weights of a run without that batch."""

    def with_data(poisoned):
        data = Points(60)
        if poisoned:
            data.items[25] = data.items[25][0] * np.nan, data.items[25][1]
        else:
            del data.items[24:28]
        return {**parts(), "train_dataset": data}

    options = {"dataloader_shuffle": False, "max_rollbacks": 1}
    run(tmp_path / "clean", lambda: with_data(False), **options)
    run(tmp_path / "run", lambda: with_data(True), **options)
    assert [event["to_step"] for event in events_of(tmp_path / "run", "rollback")] == [4]
    files = (Checkpoint(tmp_path / name / "checkpoint-12").manifest.files for name in ("clean", "run"))
    assert len({each["model.safetensors"] for each in files}) == 1
