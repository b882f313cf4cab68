import subprocess
import sys

import pytest

from checkpoint.errors import FolderBusy
from checkpoint.store import Store
from checkpoint.tools import keeping
from checkpoint.tools.errors import BadRequest
from checkpoint.tools.locate import open_run
from tests.checkpoint.tools.builders import flip_last_byte, make_run, save, snapshot_at, steps_in

HOLD_LOCK = """
import pathlib, sys
from checkpoint.lock import FolderLock
FolderLock(pathlib.Path(sys.argv[1])).acquire()
print(flush=True)
sys.stdin.read()
"""


def prune(root, keep=None, every=None, dry_run=False):
    return {each.step: each.kept_as for each in keeping.prune(open_run(root), keep, every, dry_run=dry_run)}


def test_the_runs_own_rule_fills_in_what_is_not_given(tmp_path):
    make_run(tmp_path, range(1, 7), best_step=1, info={"options": {"save_total_limit": 2, "keep_every_steps": 3}})
    plan = {1: ["best"], 2: [], 3: ["milestone"], 4: [], 5: ["newest"], 6: ["newest", "milestone"]}
    assert prune(tmp_path, dry_run=True) == plan
    assert steps_in(tmp_path) == [1, 2, 3, 4, 5, 6]
    prune(tmp_path, keep=1)
    assert steps_in(tmp_path) == [1, 3, 6]
    prune(tmp_path, every=0, keep=1)
    assert steps_in(tmp_path) == [1, 6]


def test_no_rule_is_no_licence(tmp_path):
    with pytest.raises(BadRequest, match="--keep"):
        prune(make_run(tmp_path, [1, 2]))


@pytest.mark.parametrize(("damaged", "left"), [([4], [3, 4]), ([3, 4], [2, 3, 4]), ([1, 2, 3, 4], [1, 2, 3, 4])])
@pytest.mark.parametrize("file", ["optimizer.safetensors", "manifest.json"])
def test_the_last_sound_checkpoint_stays(tmp_path, damaged, left, file):
    make_run(tmp_path, [1, 2, 3, 4])
    for step in damaged:
        flip_last_byte(tmp_path / f"checkpoint-{step}" / file)
    prune(tmp_path, keep=1)
    assert steps_in(tmp_path) == left


def test_commits_left_behind_and_strangers_stay(tmp_path):
    store = Store(make_run(tmp_path, [1, 2, 7]))
    store.parent = 2
    store.save(snapshot_at(3))
    (tmp_path / "checkpoint-0").mkdir()
    (tmp_path / "checkpoint-0/notes.txt").touch()
    assert prune(tmp_path, keep=1) == {1: [], 2: [], 7: ["left behind"], 3: ["newest"]}
    assert steps_in(tmp_path) == [0, 3, 7]


def test_beside_a_live_run_only_the_dry_run_works(tmp_path):
    make_run(tmp_path, [1, 2])
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLD_LOCK, tmp_path], **pipes) as job:
        job.stdout.readline()
        assert prune(tmp_path, keep=1, dry_run=True) == {1: [], 2: ["newest"]}
        with pytest.raises(FolderBusy, match=f"process {job.pid}"):
            prune(tmp_path, keep=1)
    assert steps_in(tmp_path) == [1, 2]


def test_a_plan_that_went_stale_deletes_nothing(tmp_path, monkeypatch):
    make_run(tmp_path, [1, 2])
    monkeypatch.setattr(keeping, "_is_sound", lambda _: bool(save(tmp_path, 3, best_step=1)))
    with pytest.raises(FolderBusy, match="changed"):
        prune(tmp_path, keep=1)
    assert steps_in(tmp_path) == [1, 2, 3]
