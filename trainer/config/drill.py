"""Under `pdtrain drill`, arguments point at a scratch folder."""

from typing import Any


def redirect_for_drill(args: Any) -> None:
    pass
