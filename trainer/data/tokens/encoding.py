"""From documents to one stream of token ids, in constant memory."""

import re
from collections.abc import Iterable, Iterator
from typing import Protocol

import numpy as np

PIECE_CHARACTERS = 1 << 16
_BATCH_CHARACTERS = 1 << 18
_BATCH_PIECES = 1024
# Places where tokenizers end a token anyway, best first: before a lone space, and after a lone line break.
_CUTS = (re.compile(r".*\S(?= \S)", re.DOTALL), re.compile(r".*\S\n(?=\S)", re.DOTALL))


class Encoder(Protocol):
    @property
    def fingerprint(self) -> str:
        """Differs between any two encoders that may give different ids."""

    @property
    def vocab_size(self) -> int: ...

    @property
    def separator_id(self) -> int | None:
        """Put between documents."""

    def encode_batch(self, texts: list[str]) -> list[np.ndarray]:
        """The ids of each text, without special tokens."""


def encode_documents(documents: Iterable[Iterable[str]], encoder: Encoder) -> Iterator[np.ndarray]:
    """Each document comes as chunks of text; where the chunks end has no bearing on the ids."""
    batch: list[tuple[bool, str]] = []
    size, any_before = 0, False
    for document in documents:
        for index, piece in enumerate(_pieces(document)):
            batch.append((any_before and index == 0, piece))
            size, any_before = size + len(piece), True
            if size >= _BATCH_CHARACTERS or len(batch) >= _BATCH_PIECES:
                yield _encode(batch, encoder)
                batch, size = [], 0
    if batch:
        yield _encode(batch, encoder)


def _pieces(chunks: Iterable[str]) -> Iterator[str]:
    text = ""
    for chunk in chunks:
        text, start = text + chunk, 0
        while len(text) - start > PIECE_CHARACTERS:
            limit = start + PIECE_CHARACTERS
            matches = (cut.match(text, limit - PIECE_CHARACTERS // 8, limit) for cut in _CUTS)
            end = next((match.end() for match in matches if match), limit)
            yield text[start:end]
            start = end
        text = text[start:]
    if text:
        yield text


def _encode(batch: list[tuple[bool, str]], encoder: Encoder) -> np.ndarray:
    separator = np.array([] if encoder.separator_id is None else [encoder.separator_id], np.int64)
    parts = []
    for (follows_a_document, _), ids in zip(batch, encoder.encode_batch([text for _, text in batch]), strict=True):
        if follows_a_document:
            parts.append(separator)
        parts.append(np.asarray(ids, np.int64))
    return np.concatenate(parts)
