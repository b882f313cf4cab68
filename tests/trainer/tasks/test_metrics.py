from types import SimpleNamespace

import numpy as np
import pytest

from trainer.tasks.metrics import accuracy, accuracy_and_f1


def test_macro_f1_is_over_the_classes_that_occur():
    prediction = SimpleNamespace(predictions=np.array([0, 0, 1, 5]), label_ids=np.array([0, 1, 1, 1]))
    assert accuracy_and_f1(prediction) == pytest.approx({"accuracy": 0.5, "macro_f1": (2 / 3 + 1 / 2 + 0) / 3})


def test_unlabelled_tokens_do_not_count():
    prediction = SimpleNamespace(predictions=np.array([[1, 2, -100, 4]]), label_ids=np.array([[1, 3, -100, -100]]))
    assert accuracy(prediction) == {"accuracy": 0.5}
