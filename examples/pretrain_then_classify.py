"""Pretrain a small BERT on Python's language reference, then fine-tune it to tell code from prose. No download.

    python examples/pretrain_then_classify.py

Stop it at any point: the same command finds its place again, in either stage.
"""

import argparse
import json

from trainer import TrainingArguments
from trainer.tasks.run import build_trainer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--output_dir", default="runs/pretrain-then-classify")
parser.add_argument("--max_steps", type=int, default=400, help="in each stage")
options = parser.parse_args()

both_stages = {
    "max_seq_length": 80,
    "eval_split": 0.1,
    "max_steps": options.max_steps,
    "per_device_train_batch_size": 16,
    "per_device_eval_batch_size": 64,
    "warmup_ratio": 0.1,
    "logging_steps": 50,
    "save_steps": 100,
    "save_total_limit": 2,
}

pretraining = TrainingArguments(
    task="masked_lm",
    model_config={"model_type": "bert", "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4},
    train_file="builtin:python-docs",
    output_dir=f"{options.output_dir}/pretrained",
    learning_rate=2e-3,
    **both_stages,
)
build_trainer(pretraining).train()

fine_tuning = TrainingArguments(
    task="classification",
    model_name_or_path=pretraining.output_dir,  # its newest checkpoint, with the tokenizer
    train_file="builtin:python-code-or-prose",
    output_dir=f"{options.output_dir}/classifier",
    learning_rate=1e-3,
    group_by_length=True,
    **both_stages,
)
trainer = build_trainer(fine_tuning)
trainer.train()
print(json.dumps(trainer.evaluate()))
