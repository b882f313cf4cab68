"""Fine-tune a pretrained encoder on a table of texts and labels, and keep the best epoch.

    python examples/classification.py train.csv test.csv

The columns are found by their usual names, such as `text` and `label`.
"""

import argparse
import json

from trainer import EarlyStoppingCallback, TrainingArguments
from trainer.tasks.run import build_trainer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("train_file")
parser.add_argument("eval_file")
parser.add_argument("--model_name_or_path", default="sentence-transformers/all-MiniLM-L6-v2")
parser.add_argument("--output_dir", default="runs/classification")
parser.add_argument("--max_steps", type=int, default=-1)

args = TrainingArguments(
    **vars(parser.parse_args()),
    task="classification",
    num_train_epochs=5,
    per_device_train_batch_size=32,
    group_by_length=True,
    learning_rate=2e-4,
    warmup_ratio=0.06,
    logging_steps=25,
    evaluation_strategy="epoch",
    metric_for_best_model="macro_f1",
    load_best_model_at_end=True,
    save_steps=100,
    save_total_limit=2,
)
trainer = build_trainer(args)
# Its count of bad epochs is part of every checkpoint, so a restart does not renew its patience.
trainer.add_callback(EarlyStoppingCallback(early_stopping_patience=2))
trainer.train()
trainer.save_model(f"{args.output_dir}/best")  # then: pdtrain predict runs/classification/best --text "..."
print(json.dumps(trainer.evaluate()))
