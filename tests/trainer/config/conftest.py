from pathlib import Path

import pytest

from trainer.config.load import load_arguments
from trainer.errors import ConfigError


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Loads text or bytes as `run.yaml` in the working directory."""
    monkeypatch.chdir(tmp_path)

    def load(content, *flags):
        Path("run.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
        return load_arguments(Path("run.yaml"), flags)

    return load


@pytest.fixture
def error_of(load):
    def error_of(content, *flags):
        with pytest.raises(ConfigError) as caught:
            load(content, *flags)
        return str(caught.value)

    return error_of
