"""The decisions, against a stand-in for scontrol. tests/examples/test_slurm.py runs the real one."""

import os
import time

import pytest

from tests.support.runs import events_of, run_toy
from trainer.runtime import slurm
from trainer.runtime.stop import StopRequests

RUNNING = {"JobState": "RUNNING", "Reason": "None", "Requeue": "1", "BatchFlag": "1", "PreemptTime": "None"}


@pytest.fixture
def scontrol(tmp_path, monkeypatch):
    """Call it with the job's facts. It returns a function that lists the calls so far."""
    program, calls = tmp_path / "scontrol", tmp_path / "calls"
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("SLURM_JOB_ID", "41")

    def install(code=0, **facts):
        fields = " ".join(f"{name}={value}" for name, value in {**RUNNING, **facts}.items())
        answer = f"JobId=41 JobName=x JobState=RUNNING\n UserId=me(1)\n {fields}\n Comment=a JobState=RUNNING"
        program.write_text(f'#!/bin/sh\necho "$@" >> {calls}\necho "{answer}"\nexit {code}\n')
        program.chmod(0o755)
        calls.touch()
        return lambda: calls.read_text().splitlines()

    return install


@pytest.mark.parametrize(
    ("reason", "facts", "requeues"),
    [
        ("SIGUSR1", {}, True),
        ("max_runtime", {}, True),
        ("end of the Slurm job", {}, True),
        ("SIGTERM", {"PreemptTime": "1700000000"}, True),
        ("SIGTERM", {"JobState": "COMPLETING", "Reason": "TimeLimit"}, True),
        ("SIGTERM", {}, False),
        ("SIGTERM", {"JobState": "COMPLETING"}, False),
        ("SIGUSR1", {"JobState": "COMPLETING"}, False),
        ("SIGTERM", {"JobState": "COMPLETING", "PreemptTime": "1700000000"}, False),
        ("SIGTERM", {"code": 1}, False),
        ("STOP", {}, False),
        ("SIGINT", {}, False),
        ("SIGUSR1", {"BatchFlag": "0"}, False),
        ("SIGUSR1", {"Requeue": "0"}, False),
    ],
)
def test_when_a_job_requeues_itself(scontrol, reason, facts, requeues):
    calls = scontrol(**facts)
    assert slurm.requeue(reason, made_progress=True) == requeues
    assert ("requeue 41" in calls()) == requeues


def test_without_a_step_only_a_preemption_requeues(scontrol):
    scontrol()
    assert not slurm.requeue("SIGUSR1", made_progress=False)
    scontrol(PreemptTime="1700000000")
    assert slurm.requeue("SIGTERM", made_progress=False)


def test_an_array_task_never_names_the_whole_array(scontrol, monkeypatch):
    calls = scontrol()
    monkeypatch.setenv("SLURM_ARRAY_JOB_ID", "41")
    monkeypatch.setenv("SLURM_ARRAY_TASK_ID", "0")
    slurm.requeue("SIGUSR1", made_progress=True)
    assert calls() == ["show job 41_0", "requeue 41_0"]


def test_only_the_leader_requeues_and_a_late_stop_file_prevents_it(scontrol, tmp_path):
    calls = scontrol()
    requests = StopRequests(tmp_path, None)
    requests.stop_reason(made_progress=True)
    requests.preempted("SIGUSR1", is_leader=False)
    (tmp_path / "STOP").touch()
    requests.preempted("SIGUSR1", is_leader=True)
    assert calls() == []


def test_the_end_time_comes_from_the_environment_or_else_from_slurm(scontrol, monkeypatch):
    soon = int(time.time()) + 3600
    calls = scontrol(EndTime=soon)
    assert (slurm.end_time(may_ask=False), calls()) == (None, [])
    assert slurm.end_time(may_ask=True) == soon
    scontrol(EndTime=soon, TimeLimit="UNLIMITED")
    assert slurm.end_time(may_ask=True) is None
    monkeypatch.setenv("SLURM_JOB_END_TIME", str(soon + 1))
    assert (slurm.end_time(may_ask=True), len(calls())) == (soon + 1, 2)
    monkeypatch.setenv("SLURM_JOB_END_TIME", str(soon - 86400))
    assert slurm.end_time(may_ask=True) is None


def test_slow_steps_and_saves_bring_the_stop_forward(tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_END_TIME", str(int(time.time()) + 3600))
    with StopRequests(tmp_path, None) as requests:
        assert requests.stop_reason(True, margin=60) is None
        assert requests.stop_reason(False, margin=1800) is None
        assert requests.stop_reason(True, margin=1800) == "end of the Slurm job"


def test_a_run_stops_before_the_end_and_requeues(scontrol, tmp_path):
    calls = scontrol(EndTime=int(time.time()) + 10)
    run_toy(tmp_path / "run", expect=75)
    assert [each["reason"] for each in events_of(tmp_path / "run", "preempted")] == ["end of the Slurm job"]
    assert calls() == ["show job 41", "show job 41", "requeue 41"]


def test_a_missing_scontrol_costs_only_the_requeue(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("SLURM_JOB_ID", "41")
    ended = run_toy(tmp_path / "run", expect=75, kill={"step": 2, "name": "SIGUSR1"})
    assert "could not be requeued" in ended.log
