"""Readers, the token store, the order of samples and the loader."""
