"""A real Slurm of one node on loopback. Import the `cluster` and `daemons` fixtures into a test module to use it."""

import getpass
import ipaddress
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from tests.support.s3 import free_ports
from tests.support.waiting import until
from trainer.runtime.process import die_with_parent

_CONFIG = """
ClusterName=test
SlurmctldHost={host}({address})
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthType=auth/munge
# A requeued job waits for its old credential to expire.
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
ReturnToService=2
KillWait=120
MessageTimeout=60
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0,sched_min_interval=0,bf_interval=1
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName={host} NodeAddr={address} CPUs=1
PartitionName=DEFAULT Nodes={host} MaxTime=INFINITE State=UP
PartitionName=abrupt PriorityTier=1 PreemptMode=REQUEUE Default=YES
PartitionName=graceful PriorityTier=1 PreemptMode=CANCEL GraceTime=300
PartitionName=urgent PriorityTier=2 PreemptMode=OFF
"""


class Cluster:
    """In `abrupt`, Slurm requeues a preempted job. In `graceful` it gives notice, and would then cancel it."""

    def __init__(self):
        # Not under pytest's folder: munged insists that everybody can reach its socket.
        self.folder = Path(tempfile.mkdtemp(prefix="slurm-"))
        self.folder.chmod(0o755)
        self.daemons = []
        kept = {name: value for name, value in os.environ.items() if not name.startswith(("SLURM", "SBATCH"))}
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"], "/usr/sbin"])
        self.environment = {**kept, "PATH": path, "SLURM_CONF": str(self.folder / "slurm.conf")}

    def start(self):
        assert shutil.which("slurmd", path=self.environment["PATH"]), "install slurm-wlm and munge"
        folder, host = self.folder, socket.gethostname()
        # The daemons listen on the address of the host's name.
        address = socket.gethostbyname(host)
        assert ipaddress.ip_address(address).is_loopback, f"{host} should name a loopback address in /etc/hosts"
        facts = {"host": host.partition(".")[0], "address": address, "user": getpass.getuser()}
        (folder / "slurm.conf").write_text(_CONFIG.format(folder=folder, ports=free_ports(2), **facts))
        (folder / "munge.key").write_bytes(os.urandom(128))
        (folder / "munge.key").chmod(0o600)
        files = {"socket": "socket", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
        self._daemon("munged", "--foreground", *(f"--{name}={folder}/munge.{end}" for name, end in files.items()))
        until((folder / "munge.socket").exists, self.logs, 60)
        self._daemon("slurmctld", "-D")
        self._daemon("slurmd", "-D")
        until(lambda: self.call("sinfo", "-h", "-o", "%t", check=False).startswith("idle"), self.logs, 60)

    def clear(self):
        self.call("scancel", "--user", getpass.getuser())
        until(lambda: not self.call("squeue", "-h"), self.logs)

    def stop(self):
        for daemon in reversed(self.daemons):
            daemon.kill()
            daemon.wait()
        shutil.rmtree(self.folder)

    def call(self, *command, check=True):
        ended = subprocess.run(
            list(map(str, command)), env=self.environment, stdin=subprocess.DEVNULL, capture_output=True, text=True
        )
        assert not (check and ended.returncode), ended.stderr
        time.sleep(0.1)
        return ended.stdout.strip()

    def submit(self, *words):
        return self.call("sbatch", "--parsable", f"--chdir={self.folder}", *words)

    def preempt(self):
        """Take the node, until the job that this returns is cancelled."""
        job = self.submit("--partition=urgent", "--wrap=sleep 600")
        until(lambda: self.facts(job)["JobState"] == "RUNNING", self.logs)
        return job

    def facts(self, job):
        return dict(re.findall(r"(\w+)=(\S*)", self.call("scontrol", "show", "job", job)))

    def wait_for_end(self, job):
        until(lambda: not self.call("squeue", "-h", "-j", job), self.logs)
        return self.facts(job)

    def logs(self):
        files = [*self.folder.glob("*.log"), *self.folder.glob("*.out")]
        return "\n".join(f"{path.name}:\n{path.read_text()[-3000:]}" for path in files)

    def _daemon(self, *command):
        parent = os.getpid()
        with (self.folder / f"{command[0]}.log").open("wb") as log:
            options = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log, "cwd": self.folder}
            self.daemons.append(
                subprocess.Popen(command, env=self.environment, preexec_fn=lambda: die_with_parent(parent), **options)
            )


@pytest.fixture(scope="module")
def daemons():
    started = Cluster()
    try:
        started.start()
        yield started
    finally:
        started.stop()


@pytest.fixture
def cluster(daemons):
    daemons.environment["PDTRAIN_CACHE"] = os.environ["PDTRAIN_CACHE"]
    yield daemons
    daemons.clear()
