"""One small job that runs on either trainer: fixed order, no dropout, equal label counts, whole steps in an epoch."""

import numpy as np
import paddle
import paddlenlp.trainer as theirs
from paddlenlp.peft import LoRAConfig, LoRAModel
from paddlenlp.transformers import BertConfig, BertForSequenceClassification, GPTConfig, GPTForCausalLM

import trainer as ours
from tests.support.toy import Net, Rows

ARGUMENTS = {
    "device": "cpu",
    "max_steps": 40,
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "learning_rate": 0.01,
    "warmup_steps": 6,
    "weight_decay": 0.1,
    "max_grad_norm": 0.5,
    # Attention's key bias has no true gradient, and with a smaller epsilon Adam blows its rounding noise up.
    "adam_epsilon": 1e-6,
    "logging_steps": 1,
    "save_steps": 10,
    "report_to": "none",
    "disable_tqdm": True,
}
SIZES = {"vocab_size": 20, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
SIZES.update(hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0, max_position_embeddings=16)


class Losses(theirs.TrainerCallback):
    def __init__(self):
        self.by_step = {}

    def on_log(self, args, state, control, logs=None, **kwargs):
        if "loss" in logs:
            self.by_step[logs["global_step"]] = logs["loss"]


def net(dropout=0.0, **options):
    return Net(dropout=dropout, **options), Rows(24, noise=0)


def gpt():
    """Its input and output embeddings are tied."""
    ids = np.random.default_rng(0).integers(1, 20, (24, 7))
    return GPTForCausalLM(GPTConfig(**SIZES)), [{"input_ids": row[:-1], "labels": row[1:]} for row in ids]


def bert():
    ids = np.random.default_rng(0).integers(1, 20, (24, 6))
    rows = [{"input_ids": row, "labels": int(row[1] % 2)} for row in ids]
    return BertForSequenceClassification(BertConfig(**SIZES)), rows


def lora():
    model, rows = bert()
    model = LoRAModel(model, LoRAConfig(target_modules=[".*q_proj.*", ".*v_proj.*"], r=2))
    model.mark_only_lora_as_trainable()
    return model, rows


def make(side, folder, job=net, mixin=object, extra=None, seed=0, **options):
    """`mixin` holds overrides, and `extra(model)` gives more arguments for the Trainer."""
    paddle.seed(seed)
    model, rows = job()
    members = {}
    if side is theirs:
        members["_get_train_sampler"] = lambda self: paddle.io.BatchSampler(
            self.train_dataset, batch_size=self.args.train_batch_size, drop_last=self.args.dataloader_drop_last
        )
    else:
        options = {"dataloader_shuffle": False, **options}
    cls = type("Ported", (side.Trainer,) if mixin is object else (mixin, side.Trainer), members)
    args = side.TrainingArguments(output_dir=str(folder), **{**ARGUMENTS, **options})
    trainer = cls(**{"model": model, "args": args, "train_dataset": rows, **(extra(model) if extra else {})})
    trainer.add_callback(losses := Losses())
    trainer.losses = losses.by_step
    return trainer


def trained(side, folder, *options, **named):
    trainer = make(side, folder, *options, **named)
    trainer.train()
    return trainer


def assert_close(trainer, reference, from_step=0):
    """Ours took exactly the steps after `from_step`, with PaddleNLP's losses, and ended with its weights."""
    expected = {step: loss for step, loss in reference.losses.items() if step > from_step}
    assert isinstance(trainer, ours.Trainer) and trainer.losses.keys() == expected.keys()
    np.testing.assert_allclose(list(trainer.losses.values()), list(expected.values()), rtol=0, atol=1e-5)
    weights = reference.model.state_dict()
    for name, tensor in trainer.model.state_dict().items():
        np.testing.assert_allclose(tensor.numpy(), weights[name].numpy(), rtol=0, atol=1e-5, err_msg=name)
