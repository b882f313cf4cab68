"""Every example runs for a few steps."""

import json
import math
import runpy
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from checkpoint.tools.compare import compare
from tests.trainer.tasks.tiny import saved_model, write

EXAMPLES = Path(__file__).parent.parent / "examples"


@pytest.fixture
def example(tmp_path, monkeypatch, capsys):
    def run(name, *words):
        monkeypatch.setattr(
            sys, "argv", [name, *map(str, words), "--max_steps", "3", "--output_dir", str(tmp_path / "run")]
        )
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        assert math.isfinite(json.loads(capsys.readouterr().out)["eval_loss"])
        return tmp_path / "run"

    return run


def test_no_example_is_left_out():
    assert all(f'"{path.name}"' in Path(__file__).read_text() for path in EXAMPLES.glob("*.py"))


def test_pretrain_then_classify(example):
    run = example("pretrain_then_classify.py")
    assert json.loads((run / "classifier/checkpoint-3/config.json").read_text())["label2id"] == {"code": 0, "prose": 1}


def test_classification(example, tmp_path):
    saved_model(tmp_path / "model", "masked_lm", max_seq_length=128)
    rows = write(tmp_path / "a.csv", "text,label\ngood,yes\nbad,no\n")
    run = example("classification.py", rows, rows, "--model_name_or_path", tmp_path / "model")
    assert (run / "best/model.safetensors").exists()


def test_lora_instructions(example, tmp_path):
    saved_model(tmp_path / "model", "causal_lm", "llama", max_seq_length=512)
    run = example("lora_instructions.py", "--model_name_or_path", tmp_path / "model")
    assert (run / "merged/model.safetensors").exists()


def test_the_custom_loop_survives_a_kill(tmp_path):
    def command(name):
        return [sys.executable, EXAMPLES / "custom_loop.py", "--max_steps", "1500", "--output_dir", tmp_path / name]

    straight = json.loads(subprocess.check_output(command("straight")))
    with subprocess.Popen(command("killed")) as process:
        while process.poll() is None and not list(tmp_path.glob("killed/checkpoint-*")):
            time.sleep(0.005)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    resumed = json.loads(subprocess.check_output(command("killed")))
    assert 0 < resumed["resumed_at"] < 1500 and resumed["reach"] == straight["reach"] > 1
    assert compare(tmp_path / "straight/checkpoint-1500", tmp_path / "killed/checkpoint-1500") == []
