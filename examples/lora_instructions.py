"""Tune a chat model on instructions through a LoRA adapter, then merge it into a plain model.

    python examples/lora_instructions.py chats.jsonl

Each row has `prompt` and `response`, or a list of `messages`. Without a file, it learns Python's docstrings.
"""

import argparse
import json
from pathlib import Path

from trainer import TrainingArguments
from trainer.tasks.lora import export_merged
from trainer.tasks.run import build_trainer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("train_file", nargs="?", default="builtin:python-questions")
parser.add_argument("--model_name_or_path", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--output_dir", default="runs/lora-instructions")
parser.add_argument("--max_steps", type=int, default=-1)

args = TrainingArguments(
    **vars(parser.parse_args()),
    task="sft",
    lora=True,
    lora_rank=8,
    eval_split=0.1,
    max_seq_length=512,
    per_device_train_batch_size=4,
    per_device_eval_batch_size=2,
    group_by_length=True,
    learning_rate=5e-4,
    logging_steps=5,
    save_steps=20,
    save_total_limit=2,
)
trainer = build_trainer(args)
trainer.train()
print(json.dumps(trainer.evaluate()))

# A checkpoint holds only the adapter. The merged folder stands alone:
#   pdtrain generate runs/lora-instructions/merged --prompt "What does list.pop do?"
run = Path(args.output_dir)
export_merged(run / f"checkpoint-{trainer.state.global_step}", run / "merged")
