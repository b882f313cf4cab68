import random
import socket
import sys
import types

import pytest

from checkpoint.mirror.errors import MirrorUnreachable
from checkpoint.mirror.private_draws import divert_draws
from checkpoint.mirror.remote import RemoteRun
from tests.support.s3 import as_client_of

LIBRARY = """
import random
from random import uniform

class Backoff:
    def delay(self, draw=random.random):
        return draw() + uniform(0, 1) + random.randint(0, 1) + random.Random(0).random()
"""


def test_every_way_to_reach_the_global_generator_is_diverted(monkeypatch):
    library = types.ModuleType("somestore.retries")
    exec(LIBRARY, vars(library))
    monkeypatch.setitem(sys.modules, library.__name__, library)
    divert_draws("somestore")
    before = random.getstate()
    assert library.Backoff().delay() != library.Backoff().delay()
    assert random.getstate() == before


def test_the_retries_of_the_s3_client_leave_the_trainings_stream_alone():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        before = random.getstate()
        with as_client_of(f"http://127.0.0.1:{closed.getsockname()[1]}"), pytest.raises(MirrorUnreachable):
            RemoteRun("s3://runs/run").jobs()
    assert random.getstate() == before
