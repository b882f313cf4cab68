import math

import paddle
import pytest

from trainer.tasks.loss import cross_entropy


@pytest.mark.parametrize(
    ("labels", "loss"), [([0, 1, 2], math.log(4)), ([0, -100, -100], math.log(4)), ([-100] * 3, 0)]
)
def test_the_mean_is_over_labelled_places_only(labels, loss):
    assert float(cross_entropy((paddle.zeros([1, 3, 4]),), paddle.to_tensor([labels]))) == pytest.approx(loss)
