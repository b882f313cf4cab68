"""Pair live tensors with saved values by name, and say exactly what does not fit."""

import difflib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import paddle

from trainer.errors import StateMismatch
from trainer.logs import logger
from trainer.state.memory import Source, as_source, misfit

_MOST_NAMED = 12


@dataclass
class Plan:
    """What a load would do. Making one changes nothing."""

    strict: bool = True
    pairs: list[tuple[paddle.Tensor, Source]] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    def match(self, part: str, live: Mapping[str, paddle.Tensor], saved: Mapping[str, Any]) -> None:
        self.compare_names(part, live, saved)
        for name, tensor in live.items():
            if name in saved:
                source = as_source(saved[name])
                if problem := misfit(tensor, source):
                    self.problems.append(f"{part}: {name} {problem}")
                self.pairs.append((tensor, source))

    def compare_names(self, part: str, live: Collection[str], saved: Collection[str]) -> None:
        missing = [name for name in live if name not in saved]
        unexpected = [str(name) for name in saved if name not in live]
        found = [f"{part}: the saved state lacks {_some(missing)}"] if missing else []
        if unexpected:
            near = difflib.get_close_matches(unexpected[0], missing[:1000], n=1)
            found.append(
                f"{part}: nothing here takes {_some(unexpected)}" + (f" (renamed to {near[0]}?)" if near else "")
            )
        if self.strict:
            self.problems += found
        else:
            for problem in found:
                logger.warning(problem)

    def raise_problems(self, source: str) -> None:
        if self.problems:
            raise StateMismatch(
                f"{source} does not fit, and nothing was loaded:\n  {_some(self.problems, chr(10) + '  ')}"
            )


def _some(items: list[str], separator: str = ", ") -> str:
    more = [f"and {len(items) - _MOST_NAMED} more"] if len(items) > _MOST_NAMED else []
    return separator.join(items[:_MOST_NAMED] + more)
