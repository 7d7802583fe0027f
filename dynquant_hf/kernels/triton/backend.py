"""The backend for GPUs that our CUDA module does not serve: AMD, Intel, and NVIDIA without the module."""

import importlib
import os
import threading
from contextlib import AbstractContextManager
from functools import cache
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dynquant_hf.format import Layout, PackedWeight
from dynquant_hf.kernels import guard
from dynquant_hf.kernels.backend import Backend, BoundMatmul
from dynquant_hf.kernels.torch_private import storage_at

# The most vectors for `matvec`, which reads the weight once for each, and the most tokens for the fused `matmul`.
# Longer inputs go through a dense copy of the weight and torch's own product.
MATVEC_LIMIT = 3
MATMUL_LIMIT = 32
ROUTED_LIMIT = 512

_ONE = 0x3F800000
_interpreter = threading.Lock()


class Tile(NamedTuple):
    """One program's rows and blocks of 32 columns. Tuning them at run time would cost minutes and repeatability."""

    rows: int
    blocks: int
    warps: int
    stages: int = 1


def matvec_tile(layout: Layout) -> Tile:
    """More rows share the work on the input, and fewer make more programs. The limits were timed on an H100."""
    n, warps = layout.out_features, 4 if layout.blocks > 64 else 2 if layout.blocks > 32 else 1
    if n >= 8192:
        rows, warps = 8, min(warps, 2)
    elif n >= 4096:
        rows = 16 if layout.blocks <= 128 and layout.bits <= 4 else 8
    else:
        rows = 4 if n >= 2048 else 2
    return Tile(rows, 32 * warps, warps)


def matmul_tile(layout: Layout) -> Tile:
    return Tile(32, 4, 2, stages=3) if layout.out_features >= 8192 else Tile(16, 8, 2, stages=3)


def dequantize_tile(layout: Layout) -> Tile:
    return Tile(4, 32, 4)


class TritonBackend(Backend):
    name = "triton"
    priority = 50
    slab_weights, slab_multiple = 2**26, 16

    def __init__(self) -> None:
        # Triton's interpreter runs the same programs on the CPU, slowly, for tests.
        self.device_types = ("cuda", "xpu", "cpu") if os.environ.get("TRITON_INTERPRET") == "1" else ("cuda", "xpu")

    def refusal(self, device: torch.device) -> str | None:
        return _trial(device)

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
            _matvec(weight, out, x, bias, None, count, 1)
        else:
            tile, tokens = matmul_tile(layout), 16 if count <= 16 else 32
            programs = -(-layout.out_features // tile.rows) * -(-count // tokens)
            _launch("matmul", programs, (out, x, bias, count), weight, tile, TOKENS=tokens)
        return out

    def expert_matmul(self, x: Tensor, experts: Tensor, weight: PackedWeight, exact: bool) -> Tensor:
        if experts.numel() > ROUTED_LIMIT:
            return super().expert_matmul(x, experts, weight, exact)
        out = x.new_empty(*experts.shape, weight.layout.out_features)
        _matvec(weight, out, x, None, experts, experts.numel(), experts.shape[1])
        return out

    def bind(self, weight: PackedWeight) -> BoundMatmul:
        """A single token goes straight to its compiled program, past Triton's costly inspection of arguments."""
        weight = PackedWeight(weight.layout, **{name: _borrow(tensor) for name, tensor in weight.tensors().items()})
        layout, device, tile = weight.layout, weight.device, matvec_tile(weight.layout)
        n, k = layout.out_features, layout.in_features
        described = [value.data_ptr() if isinstance(value, Tensor) else value for value in _arguments(weight, tile)]
        launchers: dict[tuple[torch.dtype, bool], Any] = {}

        def run(x: Tensor, bias: Tensor | None) -> Tensor:
            if x.numel() != k:
                return self.matmul(x.view(-1, k), weight, bias, False).view(*x.shape[:-1], n)
            out, key = x.new_empty((*x.shape[:-1], n)), (x.dtype, bias is None)
            if key in launchers and torch.accelerator.current_device_index() == device.index:
                launchers[key](out.data_ptr(), x.data_ptr(), guard.pointer(bias) or None, None, 1, 1, *described)
            elif (compiled := _matvec(weight, out, x, bias, None, 1, 1)) is not None:
                launchers[key] = compiled[-(-n // tile.rows), 1, 1]
            return out

        return run

    def _operand(self, x: Tensor) -> Tensor:
        return x


@cache
def _programs() -> ModuleType:
    return importlib.import_module("dynquant_hf.kernels.triton.programs")


@cache
def _trial(device: torch.device) -> str | None:
    """Run one small program. Triton also needs a C compiler and Python's headers, which only a launch shows."""
    try:
        _programs()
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


def _arguments(weight: PackedWeight, tile: Tile) -> tuple[Any, ...]:
    """What every program takes after its own arguments."""
    layout = weight.layout
    sizes = (layout.out_features, layout.in_features, layout.experts, guard.GROUP_SHIFTS[layout.group_size])
    return (*weight.held.values(), *sizes, _ONE, layout.bits, layout.wide, tile.rows, tile.blocks)


def _launch(name: str, programs: int, own: tuple[Any, ...], weight: PackedWeight, tile: Tile, **constants: int) -> Any:
    """Returns the compiled program, or None from the interpreter, which also allows only one thread at a time."""
    device = weight.device
    scope: AbstractContextManager[Any]
    scope = _interpreter if device.type == "cpu" else torch.accelerator.device_index(device.index)
    with scope:
        program = getattr(_programs(), name)[(programs,)]
        return program(*own, *_arguments(weight, tile), **constants, num_warps=tile.warps, num_stages=tile.stages)


def _dequantize(weight: PackedWeight, rows: Tensor | None, start: int, count: int, dtype: torch.dtype) -> Tensor:
    layout, tile = weight.layout, dequantize_tile(weight.layout)
    out = torch.empty(count, layout.in_features, dtype=dtype, device=weight.device)
    programs = -(-count // tile.rows) * -(-layout.blocks // tile.blocks)
    _launch("dequantize", programs, (out, rows, start, count), weight, tile)
    return out


def _matvec(
    weight: PackedWeight, out: Tensor, x: Tensor, bias: Tensor | None, routes: Tensor | None, count: int, slots: int
) -> Any:
    tile = matvec_tile(weight.layout)
    programs = -(-weight.layout.out_features // tile.rows) * count
    return _launch("matvec", programs, (out, x, bias, routes, count, slots), weight, tile)
