import traceback

import pytest
from fsspec.implementations.memory import MemoryFileSystem

from checkpoint.errors import CheckpointError
from checkpoint.mirror.redaction import redact, scrub
from checkpoint.mirror.remote import RemoteRun


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("s3://key:se/c?r@et@bucket/run", "s3://bucket/run"),
        ("https://token@example.invalid/run?sig=abc", "https://example.invalid/run"),
        ("simplecache::sftp://me:a b@example.invalid:22/run", "simplecache::sftp://example.invalid:22/run"),
        ("s3://bucket/run@2", "s3://bucket/run@2"),
        ("/runs/what?/a:b@c", "/runs/what?/a:b@c"),
    ],
)
def test_redact(url, shown):
    assert redact(url) == shown


def test_scrub(monkeypatch):
    monkeypatch.setenv("AWS_SESSION_TOKEN", "from-the-environment")
    text = "got from-the-environment\nat ftp://me:pw@example.invalid/x?k=v, Signature=0a1b for AKIAABCDEFGHIJKLMNOP"
    assert scrub(text) == "got <hidden> at ftp://example.invalid/x Signature=<hidden> for <hidden>"


def test_a_librarys_error_loses_the_password_also_in_a_traceback(monkeypatch):
    password = "hunter" + "/2"

    def refuse(*_, **__):
        raise RuntimeError(f"bad password {password}")

    monkeypatch.setattr(MemoryFileSystem, "ls", refuse)
    url = f"memory://me:{password.replace('/', '%2F')}@host/run"
    with pytest.raises(CheckpointError, match="memory://host/run: bad password <hidden>") as caught:
        RemoteRun(url).checkpoints()
    assert "hunter" not in "".join(traceback.format_exception(caught.value))
