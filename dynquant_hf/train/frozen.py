"""The products of a frozen linear layer, packed or float, in the dtype of the activations."""

from typing import Any

from torch import Tensor, nn

from dynquant_hf.format import PackedWeight
from dynquant_hf.kernels import ops
from dynquant_hf.kernels.backend import Backend


def define(layer: Any, x: Tensor) -> Tensor:
    """`forward`, in operations that autograd knows."""
    if (weight := _float_weight(layer)) is None:
        return ops.matmul(x, layer.packed, layer.bias, layer.backend_choice, exact=True)
    return nn.functional.linear(x, weight.to(x.dtype), None if layer.bias is None else layer.bias.to(x.dtype))


def forward(layer: Any, x: Tensor) -> Tensor:
    if checked := _checked(layer, x):
        return ops.run_matmul(*checked, x, layer._parameters["bias"], True)
    return define(layer, x)


def backward(layer: Any, grad: Tensor) -> Tensor:
    if checked := _checked(layer, grad):
        return ops.run_matmul_transposed(*checked, grad)
    if (weight := _float_weight(layer)) is None:
        return ops.matmul_transposed(grad, layer.packed, layer.backend_choice)
    return grad @ weight.to(grad.dtype)


def _float_weight(layer: Any) -> Tensor | None:
    return layer.weight if type(layer) is nn.Linear else layer._buffers["dense"]


def _checked(layer: Any, x: Tensor) -> tuple[Backend, PackedWeight] | None:
    """What lets a product go past the operator, whose dispatch takes longer than a launch."""
    if _float_weight(layer) is not None:
        return None
    backend = layer.eager.backend_for(x, layer._parameters.values(), layer._kernel_arguments)
    return backend and (backend, layer.packed)
