"""A tiny training job with dropout, batch norm, random masks and stateful parts, for tests of exactness.

As a program: python -m tests.support.toy '<JSON of options for make_trainer>'
"""

import json
import os
import random
import signal
import sys
from pathlib import Path

import numpy as np
import paddle
from paddle import nn

from trainer import Trainer, TrainerCallback, TrainingArguments, set_seed

FEATURES, CLASSES = 6, 3


class Net(nn.Layer):
    def __init__(self, width=8, dropout=0.2, norm=True, reverse=False):
        super().__init__()
        builders = {
            "first": lambda: nn.Linear(FEATURES, width),
            "left": lambda: nn.Linear(width, width),
            "right": lambda: nn.Linear(width, width),
            "head": lambda: nn.Linear(width, CLASSES),
        }
        for name in sorted(builders, reverse=reverse):
            setattr(self, name, builders[name]())
        # Over the features of each row, so that it also works on a batch of one.
        self.norm = nn.BatchNorm1D(1) if norm else None
        self.dropout = nn.Dropout(dropout)

    def forward(self, x, labels=None):
        hidden = self.first(x)
        if self.norm is not None:
            hidden = self.norm(hidden.unsqueeze(1)).squeeze(1)
        logits = self.head(self.right(self.dropout(self.left(hidden.tanh()))).tanh())
        return logits if labels is None else (nn.functional.cross_entropy(logits, labels), logits)


class Rows(paddle.io.Dataset):
    """With `noise`, each read draws from all three global generators."""

    def __init__(self, size=22, noise=0.1, seed=0):
        self.x = np.random.default_rng(seed).normal(size=(size, FEATURES)).astype("float32")
        self.noise = noise

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        x = self.x[index]
        if self.noise:
            x = x + np.float32(self.noise * (np.random.rand() + random.random() + float(paddle.rand([]))))
        return {"x": x, "labels": np.int64(self.x[index][:CLASSES].argmax())}


class Stream(paddle.io.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return (self.rows[index] for index in range(len(self.rows)))


class SeekableStream(Stream):
    position = 0

    def __iter__(self):
        while self.position < len(self.rows):
            self.position += 1
            yield self.rows[self.position - 1]
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def masking_collator(samples):
    x = np.stack([sample["x"] for sample in samples])
    return {"x": x * (np.random.rand(*x.shape) > 0.1), "labels": np.array([sample["labels"] for sample in samples])}


class Trace(TrainerCallback):
    """Appends one line for each step that this process takes, with a sum of its inputs, to `<output_dir>.trace`."""

    def on_step_begin(self, args, state, control, **kwargs):
        self.inputs = []

    def on_load_data_end(self, args, state, control, inputs, **kwargs):
        self.inputs = [*getattr(self, "inputs", []), *inputs["x"].numpy().sum(axis=1).tolist()]

    def on_step_end(self, args, state, control, **kwargs):
        row = {"step": state.global_step, "inputs": self.inputs, "draws": [random.random(), np.random.rand()]}
        with open(trace_path(args.output_dir, args.process_index), "a") as file:
            file.write(json.dumps({**row, "pid": os.getpid()}) + "\n")


class SignalAt(TrainerCallback):
    """Sends this process a signal in `event`, when `state.global_step` is `step`."""

    def __init__(self, step, name="SIGKILL", event="on_step_end", wait_for=None, rank=None):
        def send(args, state, control, **kwargs):
            if state.global_step == step and rank in (None, args.process_index):
                while wait_for is not None and not Path(args.output_dir, f"checkpoint-{wait_for}").exists():
                    signal.sigtimedwait([], 0.01)
                os.kill(os.getpid(), getattr(signal, name))

        setattr(self, event, send)


def trace_path(output_dir, rank=0):
    return Path(f"{output_dir}.trace{rank or ''}")


def make_trainer(
    output_dir,
    *,
    model=None,
    model_seed=0,
    spare_layer=False,
    data=None,
    stream=None,
    masks=True,
    kill=None,
    callbacks=(),
    trainer_class=Trainer,
    extra=None,
    **arguments,
):
    """`model` and `data` are options for Net and Rows, `kill` for SignalAt, and `extra` for the Trainer."""
    set_seed(model_seed)
    if spare_layer:
        nn.Linear(8, 8)
    options = {} if isinstance(model, nn.Layer) else dict(model or {})
    net = model if isinstance(model, nn.Layer) else options.pop("kind", Net)(**options)
    rows = data if isinstance(data, paddle.io.Dataset) else Rows(**(data or {}))
    defaults = {
        "max_steps": 20,
        "per_device_train_batch_size": 4,
        "learning_rate": 0.01,
        "warmup_steps": 4,
        "weight_decay": 0.01,
        "logging_steps": 1,
        "save_steps": 5,
    }
    parts = {
        "train_dataset": {None: lambda rows: rows, "replayed": Stream, "seekable": SeekableStream}[stream](rows),
        "eval_dataset": Rows(size=10, noise=0, seed=1),
        "data_collator": masking_collator if masks else None,
        "callbacks": [Trace(), *callbacks, *([SignalAt(**kill)] if kill else [])],
    }
    args = TrainingArguments(output_dir=str(output_dir), **{**defaults, **arguments})
    return trainer_class(model=net, args=args, **{**parts, **(extra or {})})


def main(options):
    make_trainer(**options).train()


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
