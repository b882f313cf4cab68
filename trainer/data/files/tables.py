"""CSV and TSV files."""

import re
from collections import Counter
from collections.abc import Iterator

from trainer.data.files.header import Header
from trainer.data.files.lines import Lines
from trainer.data.files.record import Record, listed
from trainer.data.files.rows import MAX_COLUMNS, Row, filled_width, split_plainly, split_row
from trainer.errors import ConfigError
from trainer.logs import logger


def read_table(lines: Lines, header: Header) -> Iterator[Record]:
    """Every row under the header. Only blank rows are passed over without a word."""
    quotes_everything = _skip_to_the_data(lines, header)
    names, width = header.names, len(header.names)
    may_have_joined_rows = False
    while lines.peek() is not None:
        row = _tsv_row(lines, width, quotes_everything) if header.separator == "\t" else _csv_row(lines, header)
        if not may_have_joined_rows and (may_have_joined_rows := _spans_whole_rows(lines, header, row)):
            logger.warning(
                "%s: quotes join %d lines into one row, though each looks like a row; check for a stray quote",
                lines.where,
                row.line_count,
            )
        # The spaces that begin a cell of several lines are likely to be indentation.
        cells = [cell if "\n" in cell else cell.strip() for cell in row.cells]
        filled = filled_width(cells)
        if cells[:filled] == names and width > 1:
            logger.warning("%s: skipped a repetition of the header", lines.where)
        elif filled > width or (filled and not width <= len(cells) <= header.cell_count):
            raise _wrong_width(lines, header, len(cells))
        elif filled:
            yield Record({name: cell for name, cell in zip(names, cells, strict=False) if name}, lines.where)
        lines.skip(row.line_count)


def _skip_to_the_data(lines: Lines, header: Header) -> bool:
    """Returns whether the header is in quotes, as it is from writers that quote every text."""
    if header.offset:
        above = [line for offset in range(header.offset) if (line := (lines.peek(offset) or "").strip(" \t,;|"))]
        lines.skip(header.offset)
        if above:
            logger.warning(
                "%s: this is the header; skipped %d line(s) above it: %.60r", lines.where, len(above), above[0]
            )
    if len(header.names) > MAX_COLUMNS:
        raise ConfigError(f"{lines.where}: the table has more columns than the limit of {MAX_COLUMNS:,}")
    if repeated := [name for name, count in Counter(header.names).items() if name and count > 1]:
        raise ConfigError(f"{lines.where}: the header has the column {listed(repeated)} twice; rename one")
    quoted = (lines.peek() or "").startswith('"')
    lines.skip(header.line_count)
    return quoted


def _csv_row(lines: Lines, header: Header) -> Row:
    row = split_row(lines, 0, header.separator)
    if len(header.names) == 1 and header.wanted and (row is None or filled_width(row.cells) > 1):
        # With a single column, a comma can only be part of the text.
        return Row([lines.peek() or ""])
    if row:
        return row
    row = split_plainly(lines, 0, header.separator)
    if all(cell.count('"') % 2 == 0 for cell in row.cells):
        return row
    raise ConfigError(
        f"{lines.where}: a quote opens a cell and does not close it. "
        'If the file is whole, put the cell in quotes and write each quote inside it as ""'
    )


def _tsv_row(lines: Lines, width: int, quotes_everything: bool) -> Row:
    """Some writers of TSV quote as in CSV and others never do, so quotes count only where a writer needed them."""
    plain = split_plainly(lines, 0, "\t")
    if not any(cell.startswith('"') for cell in plain.cells):
        return plain
    quoted = split_row(lines, 0, "\t")
    if quoted is None or not _fits(quoted, width):
        return plain
    last = quoted.line_count - 1
    if quotes_everything or not (_fits(plain, width) and _fits(split_plainly(lines, last, "\t"), width)):
        return quoted
    if last:
        if width == 1:
            return quoted
        logger.warning(
            "%s: took this quote and the one on line %d for text, since both lines are whole rows",
            lines.where,
            lines.number + last,
        )
        return plain
    # Excel also quotes for a comma.
    return Row([new if re.search('[",]', new) else old for new, old in zip(quoted.cells, plain.cells, strict=False)])


def _spans_whole_rows(lines: Lines, header: Header, row: Row) -> bool:
    width = len(header.names)
    spanned = (split_plainly(lines, offset, header.separator) for offset in range(row.line_count))
    # A lone quote in the first cell closes a text that ends with a line break.
    return row.line_count > 1 and width > 1 and all(_fits(each, width) and each.cells[0] != '"' for each in spanned)


def _fits(row: Row, width: int) -> bool:
    return filled_width(row.cells) <= width <= len(row.cells)


def _wrong_width(lines: Lines, header: Header, count: int) -> ConfigError:
    cause = (
        f"put a text that holds {header.separator!r} in quotes"
        if count > len(header.names)
        else "the row is cut short, or a text with a line break is not in quotes"
    )
    return ConfigError(
        f"{lines.where}: {count} cell(s) in {lines.peek()!r:.60} under a header of {len(header.names)} "
        f"({listed(header.names)}); {cause}"
    )
