"""Suggestions for a name that was mistyped."""

import difflib
from collections.abc import Iterable


def suggestion(name: str, known: Iterable[str]) -> str:
    """`; did you mean X?` for the nearest known name, or nothing when none is near."""
    by_folded = {each.casefold(): each for each in known}
    nearest = difflib.get_close_matches(name.casefold()[:200], by_folded, n=1, cutoff=0.7)
    return f"; did you mean {by_folded[nearest[0]]}?" if nearest else ""
