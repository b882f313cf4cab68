import numpy as np
import paddle

from trainer.state.capture import Capture


def written(held):
    out = np.empty(held.nbytes, np.uint8)
    held.copy_to(out, 0)
    held.release()
    return out.view(held.dtype).reshape(held.shape).tolist()


def test_each_save_has_its_own_steps_values_whatever_the_one_before_did():
    capture, tensor = Capture(), paddle.zeros([4])
    for step in range(3):
        held = capture.hold("x", tensor, must_be_finite=step == 1)
        if step == 1:
            held.narrow(1, 3)
        capture.preserve()
        tensor.add_(paddle.ones([4]))
        assert held.must_be_finite == (step == 1)
        assert written(held) == [step] * (2 if step == 1 else 4)
        capture.release()


def test_a_tensor_that_is_still_held_keeps_its_values_when_it_is_held_again():
    capture, tensor = Capture(), paddle.zeros([2])
    first = capture.hold("x", tensor)
    capture.preserve()
    second = capture.hold("x", tensor.add_(paddle.ones([2])))
    assert (written(first), written(second)) == ([0, 0], [1, 1])


def test_a_new_shape_in_the_same_memory_is_followed():
    capture, tensor = Capture(), paddle.arange(4.0)
    assert written(capture.hold("x", tensor)) == [0, 1, 2, 3]
    assert written(capture.hold("x", tensor.reshape_([2, 2]))) == [[0, 1], [2, 3]]
