"""The fp16 loss scale."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np


class ScalerState:
    def __init__(self, scaler: Callable[[], Any]) -> None:
        """`scaler()` is the GradScaler in use, or None."""
        self._scaler = scaler

    def state_dict(self) -> dict[str, Any]:
        state = {} if self._scaler() is None else self._scaler().state_dict()
        return {**state, "scale": float(np.ravel(state["scale"])[0])} if state else {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state and self._scaler() is not None:
            self._scaler().load_state_dict({**state, "scale": np.array([state["scale"]], np.float32)})


def found_overflow(scaler: Any) -> bool:
    """Whether the scaler's last `step` skipped the update."""
    return bool(scaler._cache_found_inf)
