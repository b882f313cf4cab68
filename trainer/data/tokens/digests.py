"""Hashes of settings and of tokens, and JSON that carries its own checksum."""

import json
from typing import Any

import numpy as np
import xxhash


def digest_of(value: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True).encode())


def seal(value: Any) -> bytes:
    return json.dumps([digest_of(value), value]).encode()


def unseal(data: bytes) -> Any:
    """What was sealed, or None if any of it has changed."""
    try:
        digest, value = json.loads(data)
    except (ValueError, TypeError):
        return None
    return value if digest == digest_of(value) else None


class TokenHash:
    """The same for the same ids, however they are stored or cut into arrays."""

    def __init__(self) -> None:
        self._hash = xxhash.xxh3_128()

    def update(self, tokens: np.ndarray) -> None:
        self._hash.update(tokens.astype("<u4").tobytes())

    def hexdigest(self) -> str:
        return self._hash.hexdigest()
