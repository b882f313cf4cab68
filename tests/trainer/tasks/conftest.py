import pytest

from trainer.logs import setup_logging


@pytest.fixture
def messages(capsys):
    """Returns all that has been logged so far."""
    setup_logging()
    seen = []

    def read():
        seen.append(capsys.readouterr().err)
        return "".join(seen)

    return read
