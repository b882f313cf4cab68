"""Keys that tell `pdtrain` which model and data to build."""

from dataclasses import dataclass
from typing import Any, Literal

from trainer.config.schema import Fraction, OnResume, Positive, key

FREE, REFUSED, DERIVED = OnResume.FREE, OnResume.REFUSED, OnResume.DERIVED


@dataclass(kw_only=True)
class TaskKeys:
    task: Literal["causal_lm", "masked_lm", "classification", "sft"] | None = key(None, "Model", REFUSED, "What to train.")
    model_config: dict[str, Any] | None = key(None, "Model", REFUSED, "A new model: `model_type` and its sizes.")
    model_name_or_path: str | None = key(None, "Model", FREE, "Warm start. A checkpoint in `output_dir` wins over it.")
    tokenizer_name_or_path: str | None = key(None, "Model", DERIVED, "`bytes`, a folder or a hub name.")
    lora: bool = key(False, "Model", REFUSED, "Train a LoRA adapter instead of the weights.")
    lora_rank: Positive = key(8, "Model", REFUSED, "Rank of the adapter.")

    train_file: str | list[str] | None = key(None, "Data", DERIVED, "A path, glob or list, or `builtin:python-docs`.")
    eval_file: str | list[str] | None = key(None, "Data", FREE, "Evaluation data, in the same forms.")
    eval_split: Fraction = key(0.0, "Data", REFUSED, "Hold out this share from the end of `train_file`.")
    max_seq_length: Positive = key(128, "Data", REFUSED, "Tokens in one sequence.")
    text_column: str | None = key(None, "Data", DERIVED, "The column that holds the text.")
    text_pair_column: str | None = key(None, "Data", DERIVED, "The second text of a pair.")
    label_column: str | None = key(None, "Data", DERIVED, "The column that holds the label.")
    prompt_column: str | None = key(None, "Data", DERIVED, "The column that holds the prompt.")
    response_column: str | None = key(None, "Data", DERIVED, "The column that holds the response.")
