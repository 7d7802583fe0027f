"""The products of a frozen linear layer, packed or float, in the dtype of the activations."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from dynquant_hf.blocks.trained import Linear
from dynquant_hf.format import PackedWeight
from dynquant_hf.kernels import ops
from dynquant_hf.kernels.backend import Backend
from dynquant_hf.kernels.cuda.launch import Launcher
from dynquant_hf.kernels.cuda.training import TrainingKernels, training_kernels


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


def dequantize(layer: Any, out: Tensor) -> None:
    """Writes the weight to `out [N, K]`, whose rows are aligned."""
    if launcher := _launcher(layer, out):
        launcher.dequantize(out)
    elif (weight := _float_weight(layer)) is None:
        out.copy_(ops.dequantize(layer.packed, out.dtype, layer.backend_choice))
    else:
        out.copy_(weight)


def kernels_for(layers: Sequence[Linear], x: Tensor) -> TrainingKernels | None:
    """Those of the device of `x`, if the `cuda` backend runs the packed ones of `layers` there."""
    packed = [each.base for each in layers if _float_weight(each.base) is None] if x.is_cuda else ()
    return training_kernels(x.device) if packed and all(_launcher(each, x) for each in packed) else None


def _launcher(layer: Any, x: Tensor) -> Launcher | None:
    if _float_weight(layer) is not None:
        return None
    eager = layer.eager
    if not eager.backend_for(x, layer._parameters.values(), layer._kernel_arguments) or eager.device != x.device:
        return None
    return owner if isinstance(owner := getattr(eager.run, "__self__", None), Launcher) else None


def _float_weight(layer: Any) -> Tensor | None:
    return layer.weight if type(layer) is nn.Linear else layer._buffers["dense"]


def _checked(layer: Any, x: Tensor) -> tuple[Backend, PackedWeight] | None:
    """What lets a product go past the operator, whose dispatch takes longer than a launch."""
    if _float_weight(layer) is not None:
        return None
    backend = layer.eager.backend_for(x, layer._parameters.values(), layer._kernel_arguments)
    return backend and (backend, layer.packed)
