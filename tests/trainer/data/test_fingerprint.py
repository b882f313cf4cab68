import numpy as np
import paddle
import pytest

from tests.support import toy
from trainer.data.fingerprint import fingerprint


def holding(content):
    rows = toy.Rows()
    rows.content = content
    return rows


DATASETS = {
    "list": lambda value: [{"input_ids": [1, 2, value], "text": "a"}, {"input_ids": [3], "text": "b"}],
    "arrays in attributes": lambda value: toy.Rows(seed=value),
    "tensors": lambda value: paddle.io.TensorDataset([paddle.full([5, 2], value), paddle.zeros([5])]),
    "subset": lambda value: paddle.io.Subset(toy.Rows(), [0, value]),
    "tokens in an attribute": lambda value: holding([value] * 50),
    "text in an attribute": lambda value: holding(str(value) * 600),
    "stream": lambda value: toy.Stream(toy.Rows(seed=value)),
    "array": lambda value: np.full((3, 2), value),
}


@pytest.mark.parametrize("kind", DATASETS)
def test_it_follows_the_content(kind):
    build = DATASETS[kind]
    assert fingerprint(build(1)) == fingerprint(build(1)) != fingerprint(build(2))


def test_a_log_of_reads_is_no_content():
    rows = toy.Rows()
    rows.reads = []
    before = fingerprint(rows)
    rows.reads += range(len(rows))
    assert fingerprint(rows) == before
