import json

import pytest

from checkpoint.lock import FolderLock
from checkpoint.tools.locate import open_run
from checkpoint.tools.status import status_of
from tests.checkpoint.tools.builders import make_run, write_events


def start(time, step, previous=None):
    return time, "start", {"step": step, "max_steps": 100, "resumed": step > 0, "previous": previous or {}}


def progress(time, step, training_seconds):
    return {"time": time, "step": step, "seconds_per_step": 2.0, "training_seconds": training_seconds}


def status(root):
    return status_of(open_run(root))


def test_the_cost_of_kills_a_preemption_and_a_rollback(tmp_path):
    write_events(
        make_run(tmp_path, [100]),
        start(0, 0),
        (25, "save", {"step": 10}),
        start(50, 10, progress(40, 17, 34)),
        # Killed before its first step: what it found in progress.json is found again.
        start(60, 10, progress(40, 17, 34)),
        (100, "preempted", {"step": 30, "reason": "SIGTERM"}),
        start(200, 30, progress(100, 30, 40)),
        (250, "rollback", {"step": 55, "to_step": 50}),
        (400, "finished", {"step": 100}),
    )
    (tmp_path / "progress.json").write_text(json.dumps(progress(400, 100, 150)))
    found = status(tmp_path)
    assert (found.state, found.step, found.seconds_left) == ("finished", 100, 0)
    assert (found.restarts, found.kills, found.rollbacks, found.steps_redone) == (3, 2, 1, 7 + 5)
    assert (found.training_seconds, found.process_seconds, found.wall_seconds) == (224, 280, 400)
    assert found.training_share == 224 / 400


def test_only_the_lock_tells_running_from_killed(tmp_path):
    write_events(make_run(tmp_path, [10]), start(0, 0))
    (tmp_path / "progress.json").write_text(json.dumps(progress(30, 15, 30)))
    lock = FolderLock(tmp_path)
    lock.acquire()
    running = status(tmp_path)
    lock.release()
    killed = status(tmp_path)
    assert (running.state, running.step, running.seconds_left, running.kills) == ("running", 15, 2 * 85, 0)
    assert (killed.state, killed.checkpoint_step, killed.seconds_left, killed.kills) == ("killed", 10, 2 * 90, 1)


@pytest.mark.parametrize(("ending", "facts"), [("preempted", {"reason": "why"}), ("failed", {"error": "why"})])
def test_an_ending_stands_until_the_next_job_takes_the_lock(tmp_path, ending, facts):
    write_events(tmp_path, start(0, 0), (9, ending, {"step": 4, **facts}), (10, "mirrored", {"step": 4}))
    found = status(tmp_path)
    assert (found.state, found.detail, found.step) == (ending, "why", 4)
    lock = FolderLock(tmp_path)
    lock.acquire()
    assert status(tmp_path).state == "running"
    lock.release()


def test_a_save_counts_when_progress_lags_behind_it(tmp_path):
    write_events(tmp_path, start(0, 0), (0.9, "save", {"step": 20}), start(5, 10, progress(0.1, 1, 0.1)))
    assert status(tmp_path).steps_redone == 10


def test_starting_a_finished_run_again_changes_nothing(tmp_path):
    write_events(tmp_path, start(0, 0), (200, "finished", {"step": 100}))
    (tmp_path / "progress.json").write_text(json.dumps(progress(200, 100, 150)))
    before = status(tmp_path)
    write_events(tmp_path, start(9000, 100, progress(200, 100, 150)), (9001, "finished", {"step": 100}))
    (tmp_path / "progress.json").write_text(json.dumps(progress(9001, 100, 0)))
    assert status(tmp_path) == before


@pytest.mark.parametrize(("saved", "restarts"), [(True, 0), (False, 1)])
def test_an_overwritten_run_is_forgotten_but_a_kill_before_the_first_save_is_not(tmp_path, saved, restarts):
    first, second = ((time, "start", {"step": 0, "origin": {"run": run}}) for time, run in ((0, "a"), (9, "b")))
    write_events(tmp_path, first, *[(5, "save", {"step": 10})] * saved, second)
    assert status(tmp_path).restarts == restarts


def test_a_failure_before_the_start_leaves_the_last_process_as_it_was(tmp_path):
    failure = {"step": 30, "error": "no space"}
    write_events(tmp_path, start(0, 0), (100, "preempted", {"step": 30}), (500, "failed", failure))
    (tmp_path / "progress.json").write_text(json.dumps(progress(100, 30, 60)))
    found = status(tmp_path)
    assert (found.state, found.detail, found.training_seconds, found.process_seconds) == ("failed", "no space", 60, 100)
