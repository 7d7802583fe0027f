"""The backend for GPUs that our CUDA module does not serve: AMD, Intel, and NVIDIA without the module."""

import os
from functools import cache
from types import ModuleType

import torch
from torch import Tensor

from dynquant_hf.format import Layout, PackedWeight
from dynquant_hf.format.trellis import NAME as TRELLIS
from dynquant_hf.kernels import guard
from dynquant_hf.kernels.backend import Backend, BoundMatmul
from dynquant_hf.kernels.torch_private import storage_at
from dynquant_hf.kernels.triton import affine, launch, trellis

# The most vectors for `matvec`, which reads the weight once for each, and the most tokens for the fused `matmul`.
# Longer inputs go through a dense copy of the weight and torch's own product.
MATVEC_LIMIT = 3
MATMUL_LIMIT = 32
ROUTED_LIMIT = 512


class TritonBackend(Backend):
    name = "triton"
    priority = 50
    slab_weights, slab_multiple = 2**26, 16

    def __init__(self) -> None:
        # Triton's interpreter runs the same programs on the CPU, slowly, for tests.
        self.device_types = ("cuda", "xpu", "cpu") if os.environ.get("TRITON_INTERPRET") == "1" else ("cuda", "xpu")

    def refusal(self, device: torch.device) -> str | None:
        return _trial(device)

    def takes(self, layout: Layout) -> bool:
        return layout.encoding == TRELLIS or super().takes(layout)

    def dequantize(self, weight: PackedWeight, start: int, stop: int, dtype: torch.dtype) -> Tensor:
        return _dequantize(weight, None, start, stop - start, dtype)

    def gather(self, weight: PackedWeight, rows: Tensor, dtype: torch.dtype) -> Tensor:
        weight.row_scale.index_select(0, rows)  # torch's own range check, which does not wait for the device
        return _dequantize(weight, rows, 0, len(rows), dtype)

    def matmul(self, x: Tensor, weight: PackedWeight, bias: Tensor | None, exact: bool) -> Tensor:
        count, layout = len(x), weight.layout
        if count > (MATMUL_LIMIT if x.dtype != torch.float32 and _has_matrix_units(x.device) else MATVEC_LIMIT):
            product = self._product(x, weight, 0)
            return product if bias is None else product.add_(bias)
        out = x.new_empty(count, layout.out_features)
        if count <= MATVEC_LIMIT:
            _kernels(layout).matvec(weight, out, x, bias, None)
        else:
            _kernels(layout).matmul(weight, out, x, bias)
        return out

    def expert_matmul(self, x: Tensor, experts: Tensor, weight: PackedWeight, exact: bool) -> Tensor:
        if experts.numel() > ROUTED_LIMIT:
            return super().expert_matmul(x, experts, weight, exact)
        out = x.new_empty(*experts.shape, weight.layout.out_features)
        _kernels(weight.layout).matvec(weight, out, x, None, experts)
        return out

    def bind(self, weight: PackedWeight) -> BoundMatmul:
        weight = PackedWeight(weight.layout, **{name: _borrow(tensor) for name, tensor in weight.tensors().items()})
        n, k = weight.layout.out_features, weight.layout.in_features
        one_token = _kernels(weight.layout).one_token(weight)

        def run(x: Tensor, bias: Tensor | None) -> Tensor:
            if x.numel() != k:
                return self.matmul(x.view(-1, k), weight, bias, False).view(*x.shape[:-1], n)
            out = x.new_empty((*x.shape[:-1], n))
            one_token(out, x, bias)
            return out

        return run

    def search_trellis(self, aim: Tensor, previous: Tensor, bits: int, keep: int) -> Tensor:
        return trellis.search(*guard.search_inputs(aim, previous, bits, keep, aim.device), bits, keep)

    def _operand(self, x: Tensor) -> Tensor:
        return x


def _kernels(layout: Layout) -> ModuleType:
    """The two modules have the same functions."""
    return trellis if layout.encoding == TRELLIS else affine


@cache
def _trial(device: torch.device) -> str | None:
    """Run one small program. Triton also needs a C compiler and Python's headers, which only a launch shows."""
    try:
        launch.programs("programs")
    except (ImportError, AttributeError) as error:
        return f"Triton 3.6 or newer is needed ({error}); install the one that your torch build asks for"
    try:
        _dequantize(PackedWeight.empty(Layout(1, 32, 4, 32), device), None, 0, 1, torch.float32)
    except Exception as error:  # Triton's failures share no base class
        return f"Triton cannot run a program here ({error!r}); it needs a C compiler and Python's headers"
    return None


@cache
def _has_matrix_units(device: torch.device) -> bool:
    """Triton does not use those of NVIDIA GPUs before sm_80, where its `dot` spills most of its registers."""
    return device.type != "cuda" or torch.cuda.get_device_capability(device)[0] >= 8


def _borrow(tensor: Tensor) -> Tensor:
    """A tensor over the same memory that does not keep it alive."""
    storage = storage_at(tensor.data_ptr(), tensor.device, tensor.nbytes)
    return torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(storage, 0, tensor.shape, tensor.stride())


def _dequantize(weight: PackedWeight, rows: Tensor | None, start: int, count: int, dtype: torch.dtype) -> Tensor:
    out = torch.empty(count, weight.layout.in_features, dtype=dtype, device=weight.device)
    _kernels(weight.layout).dequantize(weight, out, rows, start)
    return out
