"""Settings as people wrote them, before any schema has looked at them."""

from dataclasses import dataclass
from typing import Any


class Bare(str):
    """Text that was written without quotes, so that the key decides whether `007` is a number or a name."""


@dataclass(frozen=True)
class Setting:
    """`name` may be dotted. `where` is `run.yaml:7` or `--name`."""

    name: str
    value: Any
    where: str
    from_flag: bool = False


def complaint(where: str, key: str, problem: str) -> str:
    if where.replace("-", "_") == f"__{key}":
        return f"{where}: {problem}"
    return f"{where}: {key}: {problem}" if where else f"{key}: {problem}"
