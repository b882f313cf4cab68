"""A real S3 server on loopback: SeaweedFS. Import the `s3` and `s3_server` fixtures into a test module to use it."""

import contextlib
import ctypes
import json
import os
import random
import shutil
import signal
import socket
import subprocess
import time
import uuid
from pathlib import Path
from unittest import mock

import pytest

KEY, SECRET = "loopback-test-key", "loopback/test+secret"
_TOOLS = Path(__file__).parents[2] / ".tools" / "seaweedfs" / "bin"
_PR_SET_PDEATHSIG = 1


def find_weed():
    weed = shutil.which("weed", path=f"{_TOOLS}{os.pathsep}{os.environ.get('PATH', '')}")
    assert weed, "SeaweedFS (weed) is missing; run .ci/install-seaweedfs"
    return weed


def free_ports(count):
    """Below the range for outgoing connections, so that they are still free when a killed server comes back."""
    ports = set()
    while len(ports) < count:
        port = random.SystemRandom().randrange(12000, 32000)
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            ports.add(port)
    return list(ports)


def client_environment(endpoint):
    """Explicit keys and endpoint. Nothing is looked up in the user's files or from a metadata service."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith(("AWS_", "FSSPEC_S3"))}
    return {name: value for name, value in kept.items() if not name.lower().endswith("_proxy")} | {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    }


def as_client_of(endpoint):
    """For this process and those that it starts."""
    return mock.patch.dict(os.environ, client_environment(endpoint), clear=True)


class S3Server:
    bucket = "runs"

    def __init__(self, folder):
        self.folder, self.process = Path(folder), None
        names = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
        self.ports = dict(zip(names, free_ports(len(names)), strict=True))
        self.endpoint = f"http://127.0.0.1:{self.ports['s3.port']}"
        identity = {"name": "test", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
        (self.folder / "s3.json").write_text(json.dumps({"identities": [identity]}))

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.kill()
            raise
        return self

    def __exit__(self, *_):
        self.kill()

    def start(self):
        """Start, or start again on the same ports and files, and wait until a write succeeds."""
        options = {
            **self.ports,
            "dir": ".",
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "master.telemetry": "false",
            "master.raftHashicorp": "true",
            "master.electionTimeout": "1s",
            "master.volumeSizeLimitMB": 4096,
            "volume.max": 64,
            "volume.minFreeSpace": "100MiB",
            "filer.localSocket": "filer.sock",
            "s3": "true",
            "s3.config": "s3.json",
            "s3.ip.bind": "127.0.0.1",
            "s3.localSocket": "s3.sock",
            "s3.port.iceberg": 0,
        }
        prctl = ctypes.CDLL(None).prctl
        with (self.folder / "weed.log").open("ab") as log:
            self.process = subprocess.Popen(
                [find_weed(), "-logtostderr", "server", *(f"-{name}={value}" for name, value in options.items())],
                cwd=self.folder,
                env={"HOME": str(self.folder)},
                stdout=log,
                stderr=log,
                preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),
            )
        self._wait_until_writable()

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()
            self.process = None
            # It makes these whatever it is told.
            for part in ("master", "volume", "filer", "s3"):
                Path(f"/tmp/seaweedfs-{part}-grpc-{self.ports[f'{part}.port.grpc']}.sock").unlink(missing_ok=True)

    def client(self):
        import s3fs

        with as_client_of(self.endpoint):
            client = s3fs.S3FileSystem(
                endpoint_url=self.endpoint, key=KEY, secret=SECRET, skip_instance_cache=True, use_listings_cache=False
            )
            client.connect()
        return client

    def new_url(self):
        return f"s3://{self.bucket}/{uuid.uuid4().hex[:8]}/run"

    def _wait_until_writable(self):
        client, deadline = self.client(), time.monotonic() + 120
        while True:
            try:
                socket.create_connection(("127.0.0.1", self.ports["s3.port"]), 1).close()
                if not client.exists(self.bucket):
                    client.mkdir(self.bucket)
                # The first write can slip in before the server holds up all others, for 15 s, to make its volumes.
                for _ in range(3):
                    client.pipe_file(f"{self.bucket}/ready", bytes(1 << 16))
                    time.sleep(0.1)
                return
            except Exception as error:
                alive = self.process.poll() is None and time.monotonic() < deadline
                assert alive, f"SeaweedFS did not start ({error}):\n{(self.folder / 'weed.log').read_text()[-2000:]}"
                time.sleep(0.1)


@pytest.fixture(scope="module")
def s3_server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("seaweedfs")
    with S3Server(folder) as server:
        yield server
    shutil.rmtree(folder)


@pytest.fixture
def s3(s3_server):
    """The running server, with the environment set for its clients. A test may kill it."""
    if s3_server.process is None:
        s3_server.start()
    with as_client_of(s3_server.endpoint):
        yield s3_server
