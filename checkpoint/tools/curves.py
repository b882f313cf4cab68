"""A run's metrics as curves over steps."""

import math

from checkpoint.journal import METRICS
from checkpoint.tools import facts
from checkpoint.tools.runs import Run


def read_curves(run: Run) -> dict[str, dict[int, float]]:
    """Each metric's values in the order of steps. A null, which stands for NaN or infinity, is a gap in the curve."""
    curves: dict[str, dict[int, float]] = {}
    for row in run.rows(METRICS):
        step = facts.count(row, "step")
        for name, raw in row.items():
            value = facts.number(row, name)
            if step is not None and name != "step" and (value is not None or isinstance(raw, float | None)):
                curves.setdefault(name, {})[step] = math.nan if value is None else value
    return {name: dict(sorted(points.items())) for name, points in curves.items()}
