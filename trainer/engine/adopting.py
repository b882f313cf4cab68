"""Continue a checkpoint that PaddleNLP's Trainer wrote."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainer.errors import ConfigError

if TYPE_CHECKING:
    from trainer.engine.session import Session


def newest_whole(candidates: list[Path]) -> Path | None:
    """`candidates` have the highest step first."""
    return candidates[0] if candidates else None


def read_paddlenlp_state(path: Path, session: "Session") -> dict[str, Any]:
    """The checkpoint in the form of `Trainer.state_dict()`."""
    raise ConfigError(f"{path} was written by PaddleNLP's Trainer, which cannot be resumed")
