import numpy as np


class Bytes:
    """UTF-8 bytes as ids, counting what it is asked to encode."""

    def __init__(self, separator_id=256, vocab_size=257, fingerprint="bytes"):
        self.separator_id, self.vocab_size, self.fingerprint = separator_id, vocab_size, fingerprint
        self.calls = 0

    def encode_batch(self, texts):
        self.calls += 1
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]
