"""The backend over the compiled `_cuda` module."""

import json
from array import array
from dataclasses import replace
from functools import cache
from itertools import chain
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from dynquant_hf.format import Layout, PackedWeight, trellis
from dynquant_hf.kernels import guard, native
from dynquant_hf.kernels.backend import Backend, BoundMatmul
from dynquant_hf.kernels.cuda.launch import Launcher
from dynquant_hf.kernels.cuda.shapes import Gpu
from dynquant_hf.kernels.cuda.trellis import TrellisLauncher
from dynquant_hf.kernels.search import Search
from dynquant_hf.kernels.torch_private import raw_stream

_MAX_STARTS = 64  # csrc/cuda/fit.cu
_OLDEST = 75
_CURE = "run `dynquant install-cuda`"


class CudaBackend(Backend):
    name = "cuda"
    priority = 100
    device_types = ("cuda",)

    def refusal(self, device: torch.device) -> str | None:
        if torch.version.hip:
            return "this torch is built for ROCm, and the CUDA kernels need an NVIDIA GPU; AMD's use the triton backend"
        if not torch.cuda.is_available():
            return "torch finds no GPU; install a CUDA build of torch and an NVIDIA driver"
        found = _open(torch.cuda.current_device() if device.index is None else device.index)
        return found if isinstance(found, str) else None

    def takes(self, layout: Layout) -> bool:
        return layout.encoding == trellis.NAME or super().takes(layout)

    def dequantize(self, weight: PackedWeight, start: int, stop: int, dtype: torch.dtype) -> Tensor:
        if not 0 <= start < stop <= weight.layout.rows:
            raise IndexError(f"Rows {start} to {stop} are not a range within the {weight.layout.rows} of the weight.")
        out = weight.codes.new_empty((stop - start, weight.layout.in_features), dtype=dtype)
        return _launcher(weight).dequantize(out, start)

    def gather(self, weight: PackedWeight, rows: Tensor, dtype: torch.dtype) -> Tensor:
        out = rows.new_empty((len(rows), weight.layout.in_features), dtype=dtype)
        return _launcher(weight).dequantize(out, rows=rows)

    def matmul(self, x: Tensor, weight: PackedWeight, bias: Tensor | None, exact: bool) -> Tensor:
        return _launcher(weight).matmul(x, bias, exact)

    def matmul_transposed(self, grad: Tensor, weight: PackedWeight) -> Tensor:
        return _launcher(weight).matmul_transposed(grad)

    def expert_matmul(self, x: Tensor, experts: Tensor, weight: PackedWeight, exact: bool) -> Tensor:
        return _launcher(weight).expert_matmul(x, experts, exact)

    def expert_matmul_transposed(self, grad: Tensor, experts: Tensor, weight: PackedWeight) -> Tensor:
        return _launcher(weight).expert_matmul_transposed(grad, experts)

    def bind(self, weight: PackedWeight) -> BoundMatmul:
        return _launcher(weight).matmul

    def fit(
        self, weight: Tensor, importance: Tensor, row_scale: Tensor, layout: Layout, search: Search
    ) -> tuple[Tensor, Tensor, Tensor]:
        rows, columns = weight.shape
        weight, importance, row_scale = guard.fit_inputs((weight, importance, row_scale), columns, weight.device)
        if len(search.starts) > _MAX_STARTS:  # they travel as kernel arguments, which spares a copy to the device
            return super().fit(weight, importance, row_scale, layout, search)
        layout = replace(layout, out_features=rows, in_features=columns, experts=1)
        specs = layout.tensor_specs()
        codes, groups = (weight.new_empty(specs[name][0], dtype=specs[name][1]) for name in ("codes", "groups"))
        error = weight.new_empty((rows, layout.groups_per_row))
        starts = array("f", chain.from_iterable(search.starts))
        module, gpu = opened(weight.device)
        described = guard.describe(PackedWeight(layout, codes, groups, row_scale))
        inputs = (weight.data_ptr(), importance.data_ptr(), len(importance), row_scale.data_ptr())
        options = (starts.buffer_info()[0], len(starts) // 2, search.rounds, search.integer_centre)
        module.fit(described, *inputs, error.data_ptr(), *options, gpu.index, raw_stream(gpu.index))
        return codes, groups, error

    def search_trellis(self, aim: Tensor, previous: Tensor, bits: int, keep: int) -> Tensor:
        aim, previous = guard.search_inputs(aim, previous, bits, keep, aim.device)
        windows = previous.new_empty((len(aim), keep))
        module, gpu = opened(aim.device)
        tensors = aim.data_ptr(), previous.data_ptr(), windows.data_ptr()
        module.trellis_search(*tensors, *aim.shape, keep, bits, gpu.index, raw_stream(gpu.index))
        return windows


def _launcher(weight: PackedWeight) -> Launcher:
    kind = TrellisLauncher if weight.layout.encoding == trellis.NAME else Launcher
    return kind(*opened(weight.device), weight)


def opened(device: torch.device) -> tuple[ModuleType, Gpu]:
    found = _open(device.index)
    if isinstance(found, str):
        raise RuntimeError(f"The cuda backend cannot run on {device}: {found}.")
    return found


@cache
def _open(index: int) -> tuple[ModuleType, Gpu] | str:
    """The module and the facts about a device, or why the module cannot run there."""
    properties: Any = torch.cuda.get_device_properties(index)
    capability = 10 * properties.major + properties.minor
    if capability < _OLDEST:
        return f"the kernels need sm_{_OLDEST} or newer, and the {properties.name} is sm_{capability}"
    module = native.load("_cuda")
    if isinstance(module, str):
        return f"{module}; {_CURE}"
    facts = array("i", (0, 0, 0))
    try:
        module.probe(facts.buffer_info()[0], index)
    except RuntimeError as error:
        return _explain(error, json.loads(module.BUILD)["architectures"], capability, driver=facts[1], toolkit=facts[2])
    return module, Gpu(index, facts[0], properties.multi_processor_count, properties.shared_memory_per_block_optin)


def _explain(error: RuntimeError, built: list[str], capability: int, driver: int, toolkit: int) -> str:
    """Why no kernel loads. CUDA numbers its versions as 1000 * major + 10 * minor."""
    numbers = {name: int(name.split("_")[1].rstrip("af")) for name in built}
    usable = [name for name, number in numbers.items() if number <= capability]
    binary = any(name.startswith("sm_") and numbers[name] // 10 == capability // 10 for name in usable)
    if not binary and not any(name.startswith("compute_") for name in usable):
        return (
            f"the kernels were built for {', '.join(built)}, but this GPU is sm_{capability}; "
            f"{_CURE}, or reinstall dynquant-hf with DYNQUANT_CUDA_ARCHS={capability}"
        )
    # Machine code runs under any driver of its major version; PTX needs one at least as new as its toolkit.
    if driver // 1000 < toolkit // 1000 or (not binary and driver < toolkit):
        needed, present = (f"{version // 1000}.{version % 1000 // 10}" for version in (toolkit, driver))
        return (
            f"the kernels were built with CUDA {needed}, but the driver supports only CUDA {present}; "
            f"update the driver, or {_CURE}, which builds them with a compiler that suits this one"
        )
    return f"the kernels do not load ({error}); {_CURE}"
