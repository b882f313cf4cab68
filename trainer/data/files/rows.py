"""Splitting a table's lines into cells.

The `csv` module cannot look ahead or back off, so one stray quote makes it swallow the rows that follow.
"""

import re
from dataclasses import dataclass

from trainer.data.files.lines import Lines
from trainer.data.files.record import MAX_RECORD_CHARACTERS

_OPENING = re.compile(r' *"')
# Bounded, since the regex engine keeps a stack entry for each repetition.
_QUOTED = re.compile(r'[^"]*(?:""[^"]*){0,1000}')
_CLOSING = re.compile(r'" *')
_MAX_LINES_IN_A_ROW = 50_000
MAX_COLUMNS = 1 << 14


@dataclass
class Row:
    cells: list[str]
    line_count: int = 1


def split_row(lines: Lines, offset: int, separator: str) -> Row | None:
    """The row that begins `offset` lines ahead, with quotes read as RFC 4180 has them. None if they do not pair."""
    text = lines.peek(offset) or ""
    if '"' not in text:
        return Row(text.split(separator))
    row, position, size = Row([]), 0, len(text)
    while position <= len(text):
        if len(row.cells) > MAX_COLUMNS:
            return None
        opening = _OPENING.match(text, position)
        if not opening:
            end = text.find(separator, position)
            end = len(text) if end < 0 else end
            row.cells.append(text[position:end])
            position = end + 1
            continue
        position, parts = opening.end(), []
        while True:
            end = _end_of(_QUOTED, text, position)
            while text.startswith('""', end):
                end = _end_of(_QUOTED, text, end)
            parts.append(text[position:end].replace('""', '"'))
            if end < len(text):
                break
            following = lines.peek(offset + row.line_count)
            if following is None or size > MAX_RECORD_CHARACTERS or row.line_count >= _MAX_LINES_IN_A_ROW:
                return None
            text, position, size = following, 0, size + len(following)
            row.line_count += 1
        end = _end_of(_CLOSING, text, end)
        if text[end : end + 1] not in ("", separator):
            return None
        row.cells.append("\n".join(parts))
        position = end + 1
    return row


def split_plainly(lines: Lines, offset: int, separator: str) -> Row:
    """The line `offset` lines ahead, with quotes as ordinary characters."""
    return Row((lines.peek(offset) or "").split(separator))


def filled_width(cells: list[str]) -> int:
    """The number of cells up to the last one that holds something."""
    width = len(cells)
    while width and not cells[width - 1].strip():
        width -= 1
    return width


def _end_of(pattern: re.Pattern[str], text: str, position: int) -> int:
    match = pattern.match(text, position)
    return match.end() if match else position
