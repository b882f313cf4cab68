"""What the tools add to `checkpoint.errors`."""

from checkpoint.errors import CheckpointError


class BadRequest(CheckpointError):
    """What was asked for cannot be done with these checkpoints. Nothing was changed."""


class Vanished(CheckpointError):
    """A live run pruned or replaced the checkpoint while it was being read. That is not damage."""
