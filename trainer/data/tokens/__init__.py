"""Pretraining data: text tokenized once, kept on disk, and served as windows of tokens."""

from trainer.data.tokens.corpus import Corpus, Windows
from trainer.data.tokens.encoding import Encoder
from trainer.data.tokens.opening import open_corpus

__all__ = ["Corpus", "Encoder", "Windows", "open_corpus"]
