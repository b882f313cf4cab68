import subprocess
import sys

import pytest

from checkpoint.store import Store
from trainer.arguments import TrainingArguments
from trainer.engine.mirroring import Mirroring
from trainer.errors import ConfigError


def mirroring(root, url):
    return Mirroring(TrainingArguments(output_dir=str(root), mirror_dir=url), Store(root))


def test_without_a_mirror_nothing_happens(tmp_path):
    idle = mirroring(tmp_path, None)
    for call in (idle.restore, idle.start, idle.committed, lambda: idle.finish(None)):
        call()
    assert not idle.repair(tmp_path / "checkpoint-1") and not list(tmp_path.iterdir())


def test_importing_it_costs_neither_fsspec_nor_paddle():
    code = "import sys, trainer.engine.mirroring; print({'fsspec', 'paddle'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_a_missing_s3fs_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "s3fs", None)
    with pytest.raises(ConfigError, match=r"^mirror_dir: .*\.\[s3\]\"$"):
        mirroring(tmp_path, "s3://bucket/run")


@pytest.mark.parametrize("url", ["nosuch://me:hunter2@host/run", "s3://", "s3://bucket/run?secret=hunter2"])
def test_a_bad_url_is_refused_without_its_secrets(tmp_path, url):
    with pytest.raises(ConfigError, match="^mirror_dir: ") as caught:
        mirroring(tmp_path, url)
    assert "hunter2" not in str(caught.value)


def test_the_run_folder_cannot_be_its_own_mirror(tmp_path):
    with pytest.raises(ConfigError, match="same folder"):
        mirroring(tmp_path, f"file://{tmp_path}/.")
