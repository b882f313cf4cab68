"""Any `paddle.nn.Layer`, in a loop of your own, with state of your own in every checkpoint.

    python examples/custom_loop.py

It fits a sine wave, and widens the range of its inputs whenever the loss is low. Kill it and start it again:
it ends with the same bits, because everything that steers the loop is saved.
"""

import argparse
import json

import numpy as np
import paddle

from trainer import Trainer, TrainingArguments, set_seed


class Regressor(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.hidden = paddle.nn.Linear(1, 64)
        self.out = paddle.nn.Linear(64, 1)

    def forward(self, x, labels):
        return paddle.nn.functional.mse_loss(self.out(paddle.tanh(self.hidden(x))), labels)


class Curriculum:
    """The source of batches. `state_dict` and `load_state_dict` are all that a checkpoint asks of it."""

    def __init__(self, seed):
        self.reach = 1.0
        self.random = np.random.default_rng(seed)

    def batch(self):
        x = self.random.uniform(-self.reach, self.reach, (64, 1)).astype("float32")
        return {"x": x, "labels": np.sin(x)}

    def observe(self, loss):
        if loss < 0.01:
            self.reach = min(self.reach * 1.02, 2 * np.pi)

    def state_dict(self):
        return {"reach": self.reach, "random": self.random.bit_generator.state}

    def load_state_dict(self, state):
        self.reach, self.random.bit_generator.state = state["reach"], state["random"]


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--output_dir", default="runs/custom-loop")
parser.add_argument("--max_steps", type=int, default=5000)
args = TrainingArguments(**vars(parser.parse_args()), learning_rate=1e-2, save_total_limit=2)

set_seed(args.seed)
curriculum = Curriculum(args.seed)
trainer = Trainer(model=Regressor(), args=args)
trainer.register_state("curriculum", curriculum)

done = trainer.resume() or 0
for step in range(done + 1, args.max_steps + 1):
    curriculum.observe(trainer.train_step(curriculum.batch()))
    if step % 250 == 0 or step == args.max_steps:
        trainer.save_checkpoint()

print(json.dumps({"resumed_at": done, "reach": curriculum.reach, "eval_loss": trainer.eval_step(curriculum.batch())}))
