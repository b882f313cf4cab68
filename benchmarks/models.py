"""The models and data that are measured."""

from pathlib import Path
from typing import Any

import numpy as np
import paddle

from trainer import Trainer, TrainingArguments

GPT2_SMALL = {"vocab_size": 50257, "hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12}
# As in configs/quickstart.yaml.
QUICKSTART = {"vocab_size": 260, "hidden_size": 128, "num_hidden_layers": 3, "num_attention_heads": 4}


def gpt(sizes: dict[str, int], context: int = 1024) -> Any:
    from paddlenlp.transformers import GPTConfig, GPTForCausalLM

    no_dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    width = 4 * sizes["hidden_size"]
    return GPTForCausalLM(GPTConfig(**sizes, **no_dropout, intermediate_size=width, max_position_embeddings=context))


class Tokens(paddle.io.Dataset):
    def __init__(self, sizes: dict[str, int], length: int) -> None:
        self.ids = np.random.default_rng(0).integers(1, sizes["vocab_size"], size=(12_000, length + 1))

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        return {"input_ids": self.ids[index, :-1], "labels": self.ids[index, 1:]}


def gpt2_trainer(folder: Path, callbacks: list[Any], **options: Any) -> Trainer:
    args = TrainingArguments(str(folder), per_device_train_batch_size=1, save_total_limit=2, **options)
    return Trainer(gpt(GPT2_SMALL), args=args, train_dataset=Tokens(GPT2_SMALL, 128), callbacks=callbacks)


def blank_trainer(folder: Path, size: int, parameters: int) -> Trainer:
    """A state of `size` bytes: `parameters` equal weights, and AdamW's slots."""
    shape, one = [size // 12 // parameters // 256, 256], paddle.nn.initializer.Constant(1)
    model = paddle.nn.ParameterList(
        [paddle.create_parameter(shape, "float32", default_initializer=one) for _ in range(parameters)]
    )
    return Trainer(model, args=TrainingArguments(str(folder), max_steps=1))
