"""Tokenized rows in memory, and their padding to the longest of a batch."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import xxhash

from trainer.logs import logger
from trainer.tasks.metrics import IGNORED

Example = dict[str, np.ndarray]


class Examples(Sequence):
    def __init__(self, rows: list[Example], label_names: Sequence[str] = ()) -> None:
        self.rows = rows
        self.label_names = list(label_names)
        self.lengths = np.array([len(row["input_ids"]) for row in rows])

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Example:  # type: ignore[override]
        return self.rows[index]

    @functools.cached_property
    def fingerprint(self) -> str:
        digest = xxhash.xxh3_128(repr(self.label_names).encode() + self.lengths.tobytes())
        for row in self.rows:
            for array in row.values():
                digest.update(array.tobytes())
        return digest.hexdigest()


@dataclass(frozen=True)
class Padder:
    pad_id: int
    attention_mask: bool = True
    """A causal model needs none, as no token sees the padding after it."""

    def __call__(self, rows: list[Example]) -> dict[str, np.ndarray]:
        lengths = np.array([len(row["input_ids"]) for row in rows])
        filled = np.arange(lengths.max()) < lengths[:, None]
        batch = {"attention_mask": filled.astype(np.int64)} if self.attention_mask else {}
        for name, first in rows[0].items():
            if first.ndim == 0:
                batch[name] = np.array([row[name] for row in rows], dtype=np.int64)
            else:
                filler = {"input_ids": self.pad_id, "labels": IGNORED}.get(name, 0)
                batch[name] = np.full(filled.shape, filler, dtype=np.int64)
                batch[name][filled] = np.concatenate([row[name] for row in rows])
        return batch


def report_truncated(places: list[str], total: int, limit: int) -> None:
    if places:
        logger.warning(
            "%s of %s rows were truncated to max_seq_length (%d tokens); the first is %s",
            *(f"{len(places):,}", f"{total:,}", limit, places[0]),
        )
