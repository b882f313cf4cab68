import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from trainer.data.order import Order, permute


@given(st.integers(1, 5000), st.integers(0, 2**32))
def test_it_is_a_permutation(size, seed):
    assert sorted(permute(np.arange(size), size, seed)) == list(range(size))


def test_every_sample_is_as_likely_in_every_place():
    firsts = np.bincount([permute(np.arange(1), 10, seed)[0] for seed in range(2000)])
    assert firsts.min() > 150 and firsts.max() < 250
    assert abs(np.corrcoef(np.arange(5000), permute(np.arange(5000), 5000, 0))[0, 1]) < 0.05


def test_epochs_differ_and_a_position_can_be_asked_for_alone():
    whole = Order(9000, 1, True, 4).indices(2, 0, 9000)
    assert Order(9000, 1, True, 4).indices(2, 4090, 4100) == whole[4090:4100]
    assert Order(9000, 1, True, 4).indices(3, 0, 20) != whole[:20]


def test_grouping_by_length_keeps_every_sample_and_cuts_the_padding():
    lengths = np.random.default_rng(0).integers(1, 100, size=1003)
    order = Order(1003, 0, True, 8, lengths.__getitem__).indices(0, 0, 1003)
    assert sorted(order) == list(range(1003))
    assert sum(8 * lengths[order[start : start + 8]].max() for start in range(0, 1000, 8)) < 1.1 * lengths.sum()
