import contextlib
import logging

from trainer.logs import logger


@contextlib.contextmanager
def notices():
    """The warnings logged meanwhile. `caplog` misses them once the logger has stopped propagating."""
    messages = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: messages.append(record.getMessage())
    logger.addHandler(handler)
    try:
        yield messages
    finally:
        logger.removeHandler(handler)
