import numpy as np
import pytest

from checkpoint.journal import METRICS, append_row
from checkpoint.reader import Checkpoint
from tests.checkpoint.tools.builders import make_run, steps_in, weights_at
from tests.trainer.cli import invoking

pdtrain = invoking.pdtrain


def test_average_of_a_runs_last_checkpoints(pdtrain, tmp_path):
    run, out = make_run(tmp_path / "run", [1, 2, 3]), tmp_path / "out"
    assert pdtrain("average", run, "--last", 2, "-o", out)[:2] == (0, f"{out}\n")
    mean = (weights_at(2)["head.bias"] + weights_at(3)["head.bias"]) / 2
    np.testing.assert_array_equal(Checkpoint(out).tensors("model")["head.bias"].read(), mean)


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("export run out --ema", "ema_decay"),
        ("export run out --merge-lora", "no LoRA adapter"),
        ("export run out --merge_lora", "no LoRA adapter"),
        ("export run out --base x", "--merge_lora"),
        ("export run out --dtype int8", "bfloat16"),
        ("export run run", "Choose a new folder"),
        ("export run memory://out", "local path"),
        ("average run --last 3 -o out", "fewer than 3"),
        ("prune run", "--keep"),
        ("prune run --keep 0", "--keep"),
        ("prune run/checkpoint-1 --keep 1", "run folder"),
        ("plot run", "no loss"),
        ("plot run -o run/metrics.jsonl", ".png"),
    ],
)
def test_bad_requests_exit_2_and_change_nothing(pdtrain, tmp_path, monkeypatch, command, words):
    monkeypatch.chdir(make_run(tmp_path / "run", [1, 2]).parent)
    before = set(tmp_path.rglob("*"))
    outcome = pdtrain(*command.split())
    assert outcome.code == 2 and words in outcome.err
    assert set(tmp_path.rglob("*")) == before


@pytest.mark.parametrize("flag", ["--dry-run", "--dry_run"])
def test_prune_does_what_its_dry_run_said(pdtrain, tmp_path, flag):
    rule = ("prune", make_run(tmp_path, [1, 2, 3, 4, 5]), "--save_total_limit", 1, "--keep-every-steps", 2)
    assert [each["step"] for each in pdtrain(*rule, flag, "--json").json["pruned"]] == [1, 3]
    assert steps_in(tmp_path) == [1, 2, 3, 4, 5]
    assert "Deleted 2 checkpoints" in pdtrain(*rule).out
    assert steps_in(tmp_path) == [2, 4, 5]


def test_plot_passes_over_odd_rows_and_names(pdtrain, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = make_run(tmp_path / "$\\oops$ 训练", [1])
    rows = [
        {"step": 1, "loss": 2.0},
        {"step": 2, "loss": float("inf")},
        {"step": "x", "loss": 1},
        {"step": 3, "loss": []},
    ]
    for row in [*rows, {"step": 3, "eval_$\\oops$\x1b\ud800": 1}]:
        append_row(run / METRICS, row)
    outcome = pdtrain("plot", run)
    assert outcome.code == 0
    assert (tmp_path / outcome.out.strip()).read_bytes().startswith(b"\x89PNG")
