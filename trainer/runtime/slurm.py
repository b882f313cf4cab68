"""The Slurm job that this process belongs to: when it ends, and putting it back in the queue."""

import os
import re
import subprocess
import sys
import time

from trainer.logs import logger

_ANSWER_SECONDS = 15
# An end time further in the past than this was inherited from another job, such as through tmux.
_STALE_SECONDS = 600


def job_id() -> str | None:
    """One task of an array has the whole array's number as its own, so tasks go by both numbers."""
    array, task = os.environ.get("SLURM_ARRAY_JOB_ID"), os.environ.get("SLURM_ARRAY_TASK_ID")
    name = f"{array}_{task}" if array and task else os.environ.get("SLURM_JOB_ID", "")
    return name if re.fullmatch(r"[0-9]+(_[0-9]+)?", name) else None


def end_time(may_ask: bool) -> float | None:
    """In seconds since the epoch. Slurm 22.05, for one, does not put it in the environment."""
    text = os.environ.get("SLURM_JOB_END_TIME", "")
    if not text.isdecimal() and may_ask and (job := job_id()):
        facts = _describe(job)
        text = "" if facts.get("TimeLimit") == "UNLIMITED" else facts.get("EndTime", "")
    return float(text) if text.isdecimal() and float(text) > time.time() - _STALE_SECONDS else None


def requeue(reason: str, made_progress: bool) -> bool:
    """Put the job back in the queue if that is what its owner would want. Slurm then signals all of it."""
    if (job := job_id()) is None:
        return False
    if objection := _objection_here(reason) or _objection_of_slurm(_describe(job), reason, made_progress):
        logger.info("Slurm job %s does not requeue itself: %s.", job, objection)
        return False
    if _scontrol("requeue", job) is None:
        logger.error("Slurm job %s could not be requeued. Submit it again to resume.", job)
        return False
    logger.info("Slurm job %s is requeued.", job)
    return True


def _objection_here(reason: str) -> str | None:
    if reason in ("STOP", "SIGINT"):
        return f"it was stopped by {reason}"
    # A shell or a notebook inside a batch job would be ended along with it.
    if os.isatty(0) or "ipykernel" in sys.modules:
        return "it is interactive"
    return None


def _objection_of_slurm(facts: dict[str, str], reason: str, made_progress: bool) -> str | None:
    if facts.get("BatchFlag") == "0":
        return "it is interactive"
    if facts.get("Requeue") == "0":
        return "requeueing is off (sbatch --requeue turns it on)"
    timed_out = facts.get("Reason") == "TimeLimit"
    # scontrol would bring back even a job that was cancelled.
    if facts.get("JobState", "RUNNING") != "RUNNING" and not timed_out:
        return "Slurm has cancelled or requeued it already"
    if facts.get("PreemptTime", "None") != "None":
        return None
    if reason == "SIGTERM" and not timed_out:
        return "the SIGTERM was neither a preemption nor the time limit"
    return None if made_progress else "it took no step in the time it had, and would go round for ever"


def _describe(job: str) -> dict[str, str]:
    """Empty if Slurm does not answer."""
    # The job's name comes first and may hold anything; paths and comments come last.
    text = (_scontrol("show", "job", job) or "").rpartition("UserId=")[2]
    return dict(reversed(re.findall(r"(?<!\S)(\w+)=(\S*)", text)))


def _scontrol(*words: str) -> str | None:
    try:
        return subprocess.run(
            ["scontrol", *words],
            env={**os.environ, "SLURM_TIME_FORMAT": "%s"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_ANSWER_SECONDS,
            check=True,
        ).stdout
    except subprocess.CalledProcessError as error:
        # A requeue signals every process of the job, and that can reach scontrol before it has ended.
        if error.returncode < 0 and words[0] == "requeue":
            return ""
        logger.warning("scontrol %s failed: %s", " ".join(words), error.stderr.strip())
    except (OSError, subprocess.TimeoutExpired) as error:
        logger.warning("scontrol %s failed: %s", " ".join(words), error)
    return None
