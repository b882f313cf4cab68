"""Writing text that a spreadsheet will not run."""

import re
import unicodedata

_NUMBER = re.compile(r"[+-]?[0-9]+(\.[0-9]+)?")


def write_csv_cell(text: str) -> str:
    """The value to hand to `csv.writer`: a text that would be taken for a formula gets a leading apostrophe."""
    first = unicodedata.normalize("NFKC", text.lstrip()[:1])
    is_formula = first.startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r", "\n"))
    return f"'{text}" if is_formula and not _NUMBER.fullmatch(text) else text
