import shlex
from pathlib import Path

import pytest

from tests.trainer.notices import notices

FILE = "max_steps: 5\nrecompute: true\neval_file: dev.txt\nmodel_config: {model_type: gpt, hidden_size: 8}\n"


@pytest.mark.parametrize(
    ("flags", "name", "expected"),
    [
        ("--max_steps -1", "max_steps", -1),
        ("--max-steps=7", "max_steps", 7),
        ("--lora --seed 1", "lora", True),
        ("--recompute false", "recompute", False),
        ("--no-recompute", "recompute", False),
        ("--no_cuda", "no_cuda", True),
        ("--resume_from_checkpoint", "resume_from_checkpoint", True),
        ("--output_dir '2024 a=b: c,d'", "output_dir", "2024 a=b: c,d"),
        ("--output_dir=1e3", "output_dir", "1e3"),
        ("--sharding ''", "sharding", ""),
        ("--resume_from_checkpoint ''", "resume_from_checkpoint", None),
        ("--eval_file null", "eval_file", None),
        ("--train_file 'my *.txt'", "train_file", "my *.txt"),
        ("--train_file a b", "train_file", ["a", "b"]),
        ("--train_file a,b", "train_file", ["a", "b"]),
        ("--frozen_weights '[a, b]'", "frozen_weights", ["a", "b"]),
        ("--frozen_weights '[]'", "frozen_weights", []),
        ("--allow_changes seed --allow-changes data", "allow_changes", ["seed", "data"]),
        ("--model_config.hidden-size 64", "model_config", {"model_type": "gpt", "hidden_size": 64}),
        ("--model_config.a.b 1e-5 --model_config '{c: [1]}'", "model_config", {"c": [1], "a": {"b": 1e-5}}),
        ("""--model_config '{"model_type":"bert"}'""", "model_config", {"model_type": "bert"}),
    ],
)
def test_flags_override_the_file(load, flags, name, expected):
    assert getattr(load(FILE, *shlex.split(flags)), name) == expected


def test_a_comma_in_the_name_of_a_file_that_exists(load):
    Path("a,b.txt").touch()
    assert load(FILE, "--train_file", "a,b.txt").train_file == "a,b.txt"


def test_the_last_of_two_values_counts_with_a_notice(load):
    with notices() as messages:
        assert load(FILE, "--seed", "1", "--seed", "2").seed == 2
    assert messages == ["--seed is given more than once; the last value counts"]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("max_steps=3", "max_steps=3: unexpected here"),
        ("--seed 1 2", "--seed: takes one value"),
        ("--seed x", "--seed: should be a valid integer"),
        ("--model_config '{a: [}'", "--model_config: not valid YAML"),
        ("--model_confg.a 1", "--model_confg.a: unknown key; did you mean model_config?"),
    ],
)
def test_bad_flags(error_of, flags, expected):
    assert error_of(FILE, *shlex.split(flags)).startswith(expected)
