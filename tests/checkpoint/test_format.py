"""Our files against the safetensors library, and our parsers against a stranger's files."""

import collections
import contextlib
import dataclasses
import errno
import json
import os

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from safetensors.numpy import load_file, save_file

from checkpoint import manifest, tensors, tree, writer
from checkpoint.commit import save_as
from checkpoint.errors import DamagedCheckpoint, NewerFormat, NonFiniteState
from checkpoint.reader import Checkpoint
from checkpoint.snapshot import Held, Snapshot

JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=6,
)
DTYPES = st.sampled_from([dtype for dtype in tensors.DTYPES.values() if dtype != tensors.BFLOAT16])
ARRAYS = arrays.arrays(DTYPES, arrays.array_shapes(min_dims=0, min_side=0, max_side=4))


def save(folder, model, state=None, **options):
    snapshot = Snapshot(3)
    snapshot.add_group("model", "model", {name: Held(array, **options) for name, array in model.items()}, 10**9)
    snapshot.add_state("trainer_state", state)
    return save_as(snapshot, folder)


@pytest.fixture
def saved(tmp_path):
    return save(tmp_path / "saved", {"weight": np.ones((2, 3), "float32")}, {"values": np.arange(3)})


def resealed(body):
    body = {name: value for name, value in body.items() if name != "checksum"}
    return json.dumps({**body, "checksum": manifest._checksum(body)}).encode()


@settings(max_examples=30)
@given(st.dictionaries(st.text("ab.é", min_size=1), ARRAYS, max_size=5))
def test_the_library_and_we_read_each_others_files(tmp_path_factory, model):
    def exactly(found):
        return {name: (array.dtype, array.shape, array.tobytes()) for name, array in found.items()}

    model = {name: array.T for name, array in model.items()}
    folder = save(tmp_path_factory.mktemp("both") / "ours", model)
    assert exactly(load_file(folder / "model.safetensors")) == exactly(model)
    save_file({name: array.copy(order="C") for name, array in model.items()}, folder / "theirs")
    assert exactly({name: each.read() for name, each in tensors.read_header(folder / "theirs").items()}) == exactly(
        model
    )


@pytest.mark.parametrize("direct_works", [True, False])
def test_a_file_of_many_blocks(tmp_path, monkeypatch, direct_works):
    real = os.write

    def refusing(descriptor, data):
        if writer.fs.fcntl.fcntl(descriptor, writer.fs.fcntl.F_GETFL) & os.O_DIRECT:
            raise OSError(errno.EINVAL, "Invalid argument")
        return real(descriptor, data[:1_000_001])

    if not direct_works:
        monkeypatch.setattr(os, "write", refusing)
    model = {"a": np.arange(3_000_001, dtype="float32"), "b": np.arange(7, dtype="int8"), "c": np.arange(5.0)}
    folder = save(tmp_path / "large", model, must_be_finite=True)
    np.testing.assert_equal(load_file(Checkpoint(folder).verify().path / "model.safetensors"), model)


@pytest.mark.parametrize("dtype", ["float32", "float16", tensors.BFLOAT16])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_one_value_that_is_not_finite_is_found(tmp_path, dtype, value):
    array = np.full(1_000_003, 60000, dtype)
    save(tmp_path / "good", {"weight": array}, must_be_finite=True)
    array[777_777] = value
    with pytest.raises(NonFiniteState, match="weight"):
        save(tmp_path / "bad", {"weight": array}, must_be_finite=True)
    assert os.listdir(tmp_path) == ["good"]


def test_state_comes_back_with_its_types(tmp_path):
    state = {
        "plain": [None, True, 2**80, 0.1, float("-inf"), "é\n", b"\0\xff"],
        "containers": ((1, 2), {3}, frozenset("a"), collections.deque([1], 4), collections.Counter("aab")),
        "keys": {1: "a", (2, 3): "b", "__type__": "tuple"},
        "a/b": np.float32(2),
        "a": {"b": np.arange(3)},
    }
    assert repr(Checkpoint(save(tmp_path / "state", {}, state)).state()) == repr(state)


def test_every_changed_byte_of_a_manifest_is_noticed(saved):
    content = (saved / "manifest.json").read_bytes()
    original = manifest.parse_manifest(content, "")
    for position in range(len(content)):
        changed = content[:position] + bytes([content[position] ^ 1]) + content[position + 1 :]
        with contextlib.suppress(DamagedCheckpoint):
            assert manifest.parse_manifest(changed, "") == original


@settings(max_examples=300)
@given(
    field=st.sampled_from([each.name for each in dataclasses.fields(manifest.Manifest)] + ["format_version"]),
    value=JSON,
)
def test_any_manifest_is_read_or_refused(saved, field, value):
    body = {**json.loads((saved / "manifest.json").read_text()), field: value}
    with contextlib.suppress(DamagedCheckpoint, NewerFormat):
        checkpoint = Checkpoint(saved, manifest.parse_manifest(resealed(body), "")).verify()
        assert set(checkpoint.tensors("model")) <= {"weight", *checkpoint.manifest.aliases}


@settings(max_examples=300)
@given(
    field=st.sampled_from(["dtype", "shape", "data_offsets"]),
    value=JSON | st.lists(st.integers(-1, 2**64)),
    raw=st.binary(),
)
def test_any_header_is_read_or_refused(field, value, raw):
    header = json.dumps({"w": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8], field: value}}).encode()
    for content in (len(header).to_bytes(8, "little") + header + bytes(8), raw, len(raw).to_bytes(8, "little") + raw):
        with contextlib.suppress(DamagedCheckpoint):
            found = tensors.parse_header("file", len(content), lambda at, count, c=content: c[at : at + count])
            assert all(each.offset + np.empty(each.shape, each.dtype).nbytes <= len(content) for each in found.values())


@settings(max_examples=300)
@given(
    st.sampled_from(["array", "float", "bytes", "deque", "dict", "counter", "set", "tuple", "eval"]) | JSON, JSON, JSON
)
def test_any_state_is_decoded_or_refused(kind, value, maxlen):
    with contextlib.suppress(DamagedCheckpoint):
        decoded = tree.decode({"__type__": kind, "value": value, "maxlen": maxlen}, {}.__getitem__, "")
        assert isinstance(decoded, float | bytes | collections.deque | dict | set | tuple)


@pytest.mark.parametrize("name", ["../outside", "/etc/passwd", "a/../../b", "", "a\0b", "\x1b[2J"])
def test_a_manifest_cannot_name_a_file_outside_its_folder(saved, name):
    body = json.loads((saved / "manifest.json").read_text())
    body["files"][name] = body["files"]["model.safetensors"]
    with pytest.raises(DamagedCheckpoint, match="invalid 'files'"):
        manifest.parse_manifest(resealed(body), "")


@pytest.mark.parametrize("name", ["model.safetensors", "manifest.json"])
@pytest.mark.parametrize("replace", [os.symlink, lambda _, path: os.mkfifo(path)], ids=["link", "pipe"])
def test_links_and_pipes_are_not_followed(saved, tmp_path, name, replace):
    replace((saved / name).rename(tmp_path / "outside"), saved / name)
    with pytest.raises(DamagedCheckpoint, match="not a plain file"):
        Checkpoint(saved).verify()


def test_sizes_past_the_limits_are_refused_unread(saved):
    with open(saved / "model.safetensors", "r+b") as file:
        file.write((1 << 35).to_bytes(8, "little"))
        file.truncate(1 << 36)
    with pytest.raises(DamagedCheckpoint, match="limit"):
        Checkpoint(saved).tensors("model")
    (saved / "trainer_state.json").write_text("[" * 100_000)
    with pytest.raises(DamagedCheckpoint, match="not valid JSON"):
        Checkpoint(saved).state()
    os.truncate(saved / "manifest.json", 1 << 36)
    with pytest.raises(DamagedCheckpoint, match="limit"):
        Checkpoint(saved)
