"""Metrics over predicted classes or tokens."""

from typing import Any

import numpy as np

IGNORED = -100


def _labelled(prediction: Any) -> tuple[np.ndarray, np.ndarray]:
    guesses, labels = np.ravel(prediction.predictions), np.ravel(prediction.label_ids)
    return guesses[labels != IGNORED], labels[labels != IGNORED]


def accuracy(prediction: Any) -> dict[str, float]:
    guesses, labels = _labelled(prediction)
    return {"accuracy": float(np.mean(guesses == labels))}


def accuracy_and_f1(prediction: Any) -> dict[str, float]:
    """Macro F1 is over the classes that occur among the labels or the guesses."""
    guesses, labels = _labelled(prediction)
    occurrences = np.bincount(np.concatenate([guesses, labels]))
    hits = np.bincount(labels[guesses == labels], minlength=len(occurrences))
    occurring = occurrences > 0
    return accuracy(prediction) | {"macro_f1": float(np.mean(2 * hits[occurring] / occurrences[occurring]))}
