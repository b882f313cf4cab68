import math

import numpy as np
import pytest

from checkpoint.errors import DamagedCheckpoint
from checkpoint.tensors import BFLOAT16
from checkpoint.tools import contents
from checkpoint.tools.compare import compare, notes
from checkpoint.tools.locate import open_checkpoint
from tests.checkpoint.tools.builders import flip_last_byte, make_run, save, weights_at


def by_name(differences):
    return {(each.kind, each.name): each for each in differences}


def test_sharding_commit_numbers_and_circumstances_do_not_count(tmp_path):
    a = save(make_run(tmp_path / "a", [1, 2]), 3, info={"environment": {"threads": 1}})
    b = save(tmp_path / "b", 3, shard_bytes=30, info={"environment": {"threads": 2}})
    assert len(list(b.glob("model-*"))) == 3
    assert compare(a, b) == compare(tmp_path / "a", tmp_path / "b") == []
    assert list(map(str, notes(open_checkpoint(a), open_checkpoint(b)))) == ["note environment.threads: 1 -> 2"]


def test_tensors_are_measured_across_pieces_and_under_tied_names(tmp_path, monkeypatch):
    monkeypatch.setattr(contents, "_PIECE_VALUES", 5)
    ours, theirs = weights_at(1), weights_at(1)
    ours["embed.weight"][[0, 2, 5], [0, 1, 3]] = 1
    theirs["embed.weight"][[0, 2, 5], [0, 1, 3]] = [1.5, -1, 1.25]
    found = compare(save(tmp_path / "a", 1, ours), save(tmp_path / "b", 1, theirs))
    assert [(each.name, each.count, each.total, each.largest) for each in found] == [
        ("model/embed.weight", 3, 24, 2.0),
        ("model/head.weight", 3, 24, 2.0),
    ]


@pytest.mark.parametrize("dtype", ["float32", "float16", BFLOAT16])
def test_bits_are_compared_not_numbers(tmp_path, dtype):
    def saved(name, values):
        return save(tmp_path / name, 1, {"w": np.array(values, dtype), "other": np.array([ord(name) // 99])})

    a = saved("a", [math.nan, 0.0])
    assert [each.name for each in compare(a, saved("c", [math.nan, 0.0]))] == ["model/other"]
    assert [(each.count, each.largest) for each in compare(a, saved("b", [math.nan, -0.0]))] == [(1, 0.0)]
    assert math.isnan(by_name(compare(a, saved("d", [1.0, 5.0])))["tensor", "model/w"].largest)


def test_names_shapes_dtypes_and_groups(tmp_path):
    one = np.ones(2, "float32")
    a = save(tmp_path / "a", 1, {"gone": one, "shape": one, "dtype": one})
    b = save(tmp_path / "b", 1, {"shape": one.reshape(1, 2), "dtype": one.view("int32")}, ema={"shape": one})
    assert {each.name: each.detail for each in compare(a, b)} == {
        "model/gone": "only in A",
        "model/shape": "float32[2] -> float32[1, 2]",
        "model/dtype": "float32[2] -> int32[2]",
        "ema/shape": "only in B",
    }


def test_settings_state_and_files(tmp_path):
    a = save(tmp_path / "a", 1, settings={"seed": 1, "flag": 1}, files={"own.json": b"not json"})
    rng = {"numpy": np.array([0, 1, 2, 9], "uint32"), "python": list(range(1, 21))}
    files = {"config.json": b'{"model_type": "toy", "dtype": "float16"}', "own.json": b"NOT JSON", "extra/x": b""}
    b = save(tmp_path / "b", 1, settings={"seed": 2, "flag": True}, rng=rng, files=files)
    assert {key: each.detail for key, each in by_name(compare(a, b)).items()} == {
        ("setting", "seed"): "1 -> 2",
        ("setting", "flag"): "1 -> true",
        ("state", "rank-0.json: rng.python"): "20 of 20 items differ",
        ("state", "rank-0.safetensors: rng/numpy"): "1 of 4 values differ, by at most 6",
        ("file", "config.json: dtype"): '"float32" -> "float16"',
        ("file", "own.json"): "the bytes differ (8 and 8 of them)",
        ("file", "extra/x"): "only in B",
    }


@pytest.mark.parametrize("side", [0, 1])
def test_equal_manifests_do_not_hide_damage(tmp_path, side):
    pair = save(tmp_path / "a", 1), save(tmp_path / "b", 1)
    flip_last_byte(pair[side] / "optimizer.safetensors")
    with pytest.raises(DamagedCheckpoint, match="optimizer.safetensors"):
        compare(*pair)
