"""Works around a fault of Paddle's CPU kernel: a layer norm with a frozen weight passes back a wrong gradient."""

import types

import paddle


def mend_frozen_norms(model: paddle.nn.Layer) -> None:
    """Holds for weights that are frozen later too. The forward pass keeps its bits."""
    for layer in model.sublayers(include_self=True):
        is_stock = type(layer).forward is paddle.nn.LayerNorm.forward and "forward" not in vars(layer)
        if is_stock and layer.weight is not None and layer.weight.place.is_cpu_place():
            layer.forward = types.MethodType(_forward, layer)


def _forward(layer: paddle.nn.LayerNorm, input: paddle.Tensor) -> paddle.Tensor:
    if input.stop_gradient or not layer.weight.stop_gradient:
        return type(layer).forward(layer, input)
    # The kernel is right when it is also asked for the weight's gradient, so a stand-in takes one.
    stand_in = layer.weight.detach()
    stand_in.stop_gradient = False
    return paddle.nn.functional.layer_norm(input, layer._normalized_shape, stand_in, layer.bias, layer._epsilon)
