"""Numbered lines with look-ahead."""

from collections import deque
from collections.abc import Iterable, Iterator

from trainer.data.files.record import MAX_RECORD_CHARACTERS, too_long


class Lines:
    """`number` is the line that `peek(0)` returns. Only `\\n` ends a line: other separators belong to the text."""

    def __init__(self, name: str, chunks: Iterable[str]) -> None:
        self.name = name
        self.number = 1
        self._unread = self._split(chunks)
        self._ahead: deque[str] = deque()

    @property
    def where(self) -> str:
        return f"{self.name}:{self.number}"

    def peek(self, offset: int = 0) -> str | None:
        while len(self._ahead) <= offset:
            line = next(self._unread, None)
            if line is None:
                return None
            self._ahead.append(line)
        return self._ahead[offset]

    def skip(self, count: int = 1) -> None:
        self.peek(count - 1)
        for _ in range(count):
            self._ahead.popleft()
        self.number += count

    def _split(self, chunks: Iterable[str]) -> Iterator[str]:
        rest, number = "", 1
        for chunk in chunks:
            lines = chunk.split("\n")
            lines[0] = rest + lines[0]
            if len(lines[0]) > MAX_RECORD_CHARACTERS:
                raise too_long(f"{self.name}:{number}")
            rest = lines.pop()
            number += len(lines)
            # Files that were joined with `cat` keep their byte-order marks.
            yield from (line.removeprefix("\ufeff") for line in lines)
        if rest:
            yield rest
