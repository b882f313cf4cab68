from pathlib import Path

import pytest

from trainer.data.files import expand, read_records


@pytest.fixture
def source(tmp_path, monkeypatch):
    """Writes text or bytes to a file in the working directory."""
    monkeypatch.chdir(tmp_path)

    def source(name, content):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
        return expand(name, "train_file")[0]

    return source


@pytest.fixture
def pairs(source):
    def pairs(name, content, columns=("text", "label")):
        records = read_records(source(name, content), columns)
        return [(record.get("text"), record.get("label")) for record in records]

    return pairs
