"""`pdtrain` in this process. Import the `pdtrain` fixture into a test module to use it."""

import json
import sys
from typing import NamedTuple

import pytest

from trainer.cli import main


class Outcome(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))


@pytest.fixture
def pdtrain(monkeypatch, capsys):
    def invoke(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["pdtrain", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        return Outcome(ended.value.code or 0, *capsys.readouterr())

    return invoke
