"""Exports of real runs, opened by PaddleNLP itself."""

import numpy as np
import pytest

from checkpoint.reader import Checkpoint
from checkpoint.tools import derive
from tests.trainer.cli import invoking
from tests.trainer.tasks.tiny import arguments, logits, saved_model
from trainer.tasks.run import run_task

pdtrain = invoking.pdtrain


def opened(folder):
    from paddlenlp.transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(str(folder))


def stored(checkpoint, group):
    return {name: tensor.read() for name, tensor in Checkpoint(checkpoint).tensors(group).items()}


def assert_holds(model, wanted):
    live = model.state_dict()
    assert wanted
    for name, array in wanted.items():
        assert live[name].numpy().tobytes() == array.tobytes(), name


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    root = tmp_path_factory.mktemp("gpt")
    run_task(arguments("causal_lm", output_dir=root, save_steps=2, ema_decay=0.5))
    assert Checkpoint(root / "checkpoint-4").manifest.aliases
    return root


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("shard_bytes", [10_000, derive.SHARD_BYTES])
def test_from_pretrained_gets_every_weight_in_the_dtype(pdtrain, run, tmp_path, monkeypatch, dtype, shard_bytes):
    monkeypatch.setattr(derive, "SHARD_BYTES", shard_bytes)
    assert pdtrain("export", run, tmp_path, "--dtype", dtype).code == 0
    wanted = {name: array.astype(dtype) for name, array in stored(run / "checkpoint-4", "model").items()}
    assert_holds(opened(tmp_path), wanted)


def test_the_ema_and_the_mean(pdtrain, run, tmp_path):
    first, last = run / "checkpoint-2", run / "checkpoint-4"
    assert pdtrain("export", run, tmp_path / "ema", "--ema").code == 0
    assert_holds(opened(tmp_path / "ema"), stored(last, "ema"))
    assert pdtrain("average", first, last, "-o", tmp_path / "mean").code == 0
    early, late = stored(first, "model"), stored(last, "model")
    assert_holds(opened(tmp_path / "mean"), {name: (early[name] + late[name]) / 2 for name in late})


def test_lora_is_merged_from_the_live_or_the_averaged_adapter(pdtrain, tmp_path):
    base = saved_model(tmp_path / "base", "sft")
    keys = {"lora": True, "lora_rank": 2, "lora_alpha": 6, "ema_decay": 0.5}
    run_task(arguments("sft", output_dir=tmp_path / "run", model_name_or_path=tmp_path / "base", **keys))
    moved = (tmp_path / "base").rename(tmp_path / "moved")
    for group, flags in {"model": [], "ema": ["--ema"]}.items():
        assert pdtrain("export", tmp_path / "run", tmp_path / group, "--merge-lora", "--base", moved, *flags).code == 0
        adapter, merged = stored(tmp_path / "run/checkpoint-4", group), opened(tmp_path / group)
        layer = next(name for name in adapter if name.endswith("lora_A")).removesuffix("lora_A")
        weight = layer.removeprefix("model.") + "weight"
        change = (merged.state_dict()[weight] - base.state_dict()[weight]).numpy()
        np.testing.assert_allclose(change, 3 * adapter[f"{layer}lora_A"] @ adapter[f"{layer}lora_B"], atol=1e-7)
        assert not np.allclose(logits(merged), logits(base))
