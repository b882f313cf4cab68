"""PaddleNLP's arguments that this trainer accepts without acting on them."""

from dataclasses import dataclass


@dataclass(kw_only=True)
class PaddleNLPKeys:
    def __post_init__(self) -> None:
        pass
