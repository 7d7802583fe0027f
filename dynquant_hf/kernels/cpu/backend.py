"""The backend over the compiled `_cpu` module. docs/cpu-kernels.md describes the kernels."""

import json
import os
import threading
from functools import cached_property
from types import ModuleType

import torch
from torch import Tensor

from dynquant_hf.format import Layout, PackedWeight, trellis
from dynquant_hf.kernels import guard, native
from dynquant_hf.kernels.backend import Backend, BoundMatmul, has_fast_bfloat16
from dynquant_hf.kernels.search import Search

ISA_VARIABLE = "DYNQUANT_CPU_ISA"

_CPU = torch.device("cpu")
_threads = torch.get_num_threads


def _may_round(layout: Layout) -> bool:
    """With only a few inputs or outputs, rounding errors do not average out, and there is little time to save."""
    return min(layout.out_features, layout.in_features) >= 16


class _Scratch(threading.local):
    """One slab for each thread, kept between calls.

    Were it freed, malloc would cut saved activations out of it and grow the heap by another for the next layer.
    """

    memory: Tensor | None = None

    def matrix(self, rows: int, columns: int, dtype: torch.dtype) -> Tensor:
        size = rows * columns * dtype.itemsize
        if self.memory is None or self.memory.nbytes < size:
            with torch.inference_mode(False):
                self.memory = torch.empty(size, dtype=torch.uint8, device=_CPU)
        return self.memory[:size].view(dtype).view(rows, columns)


_SCRATCH = _Scratch()


class CpuBackend(Backend):
    name = "cpu"
    priority = 100
    device_types = ("cpu",)

    def refusal(self, device: torch.device) -> str | None:
        module = native.load("_cpu")
        return module if isinstance(module, str) else None

    @cached_property
    def _module(self) -> ModuleType:
        module = native.load("_cpu")
        if isinstance(module, str):
            raise RuntimeError(f"The cpu backend cannot run: {module}.")
        return module

    @property
    def isas(self) -> list[str]:
        """The instruction sets that this processor runs, slowest first."""
        return self._module.PATHS.split()

    @property
    def isa(self) -> str:
        """The instruction set in use: the best one, unless DYNQUANT_CPU_ISA capped it at first use."""
        return self.isas[self._path]

    @cached_property
    def _path(self) -> int:
        built = json.loads(self._module.BUILD)["instruction_sets"]
        cap = os.environ.get(ISA_VARIABLE) or built[-1]
        if cap not in built:
            raise ValueError(f"{ISA_VARIABLE}={cap!r} is not supported here; unset it or use one of {built}.")
        return min(built.index(cap), len(self.isas) - 1)

    def takes(self, layout: Layout) -> bool:
        return layout.encoding == trellis.NAME or super().takes(layout)

    def dequantize(self, weight: PackedWeight, start: int, stop: int, dtype: torch.dtype) -> Tensor:
        out = torch.empty(stop - start, weight.layout.in_features, dtype=dtype, device=_CPU)
        return self._decode(weight, None, start, out)

    def gather(self, weight: PackedWeight, rows: Tensor, dtype: torch.dtype) -> Tensor:
        for row in map(int, rows.aminmax()):
            if not 0 <= row < weight.layout.rows:
                raise IndexError(f"The index {row} is out of range for a packed weight of {weight.layout.rows} rows.")
        out = torch.empty(len(rows), weight.layout.in_features, dtype=dtype, device=_CPU)
        return self._decode(weight, rows, 0, out)

    def matmul(self, x: Tensor, weight: PackedWeight, bias: Tensor | None, exact: bool) -> Tensor:
        run = None if exact else self.bind(weight)
        return super().matmul(x, weight, bias, exact) if run is None else run(x, bias)

    def expert_matmul(self, x: Tensor, experts: Tensor, weight: PackedWeight, exact: bool) -> Tensor:
        if exact or not _may_round(weight.layout):
            return super().expert_matmul(x, experts, weight, exact)
        tokens, slots = experts.shape
        out = x.new_empty(tokens, slots, weight.layout.out_features)
        routed = (x.data_ptr(), tokens, experts.data_ptr(), slots, out.data_ptr(), guard.DTYPES[x.dtype])
        self._module.expert_matmul(self._path, _threads(), guard.describe(weight), *routed)
        return out

    def bind(self, weight: PackedWeight) -> BoundMatmul | None:
        if not _may_round(weight.layout):
            return None
        kernel, path, described, dtypes = self._module.matmul, self._path, guard.describe(weight), guard.DTYPES
        n, k = weight.layout.out_features, weight.layout.in_features

        def run(x: Tensor, bias: Tensor | None) -> Tensor:
            *leading, _ = x.shape
            out, offsets = x.new_empty(*leading, n), 0 if bias is None else bias.data_ptr()
            kernel(path, _threads(), described, x.data_ptr(), x.numel() // k, offsets, out.data_ptr(), dtypes[x.dtype])
            return out

        return run

    def fit(
        self, weight: Tensor, importance: Tensor, row_scale: Tensor, layout: Layout, search: Search
    ) -> tuple[Tensor, Tensor, Tensor]:
        rows, k = len(weight), layout.in_features
        weight, importance, row_scale = guard.fit_inputs((weight, importance, row_scale), k, _CPU)
        starts = torch.tensor(search.starts, dtype=torch.float32, device=_CPU).view(len(search.starts), 2)
        layout = Layout(rows, k, layout.bits, layout.group_size, layout.encoding)
        packed, errors = PackedWeight.empty(layout, _CPU), weight.new_empty(rows, layout.groups_per_row)
        inputs = (weight.data_ptr(), importance.data_ptr(), 0 if len(importance) == 1 else k, row_scale.data_ptr())
        options = (starts.data_ptr(), len(starts), search.rounds, search.integer_centre)
        outputs = (packed.codes.data_ptr(), packed.groups.data_ptr(), errors.data_ptr())
        self._module.fit(self._path, _threads(), guard.describe(packed), *inputs, *options, *outputs)
        return packed.codes, packed.groups, errors

    def search_trellis(self, aim: Tensor, previous: Tensor, bits: int, keep: int) -> Tensor:
        aim, previous = guard.search_inputs(aim, previous, bits, keep, _CPU)
        out = previous.new_empty(len(aim), keep)
        arguments = (aim.data_ptr(), previous.data_ptr(), *aim.shape, bits, keep, out.data_ptr())
        self._module.search_trellis(self._path, _threads(), *arguments)
        return out

    def run_step(self, operations: Tensor, count: int, step: int) -> None:
        """Run a list of operations that `CpuStep` has checked and packed."""
        self._module.run_step(self._path, _threads(), operations.data_ptr(), count, step)

    def _rounded_transposed(self, grad: Tensor, weight: PackedWeight) -> Tensor:
        layout = weight.layout
        if layout.encoding == trellis.NAME or layout.has_perm or not _may_round(layout) or self._is_native(grad):
            return self.matmul_transposed(grad, weight)
        out = grad.new_empty(len(grad), layout.in_features)
        operands = (grad.data_ptr(), len(grad), out.data_ptr(), guard.DTYPES[grad.dtype])
        self._module.matmul_transposed(self._path, _threads(), guard.describe(weight), *operands)
        return out

    def _slab(self, weight: PackedWeight, start: int, stop: int, dtype: torch.dtype) -> Tensor:
        """Each slab overwrites the one before, so its memory is already mapped and cached."""
        slab = _SCRATCH.matrix(stop - start, weight.layout.in_features, dtype)
        return self._decode(weight, None, start, slab)

    def _operand(self, x: Tensor) -> Tensor:
        return x if self._is_native(x) else x.float()

    def _is_native(self, x: Tensor) -> bool:
        """Whether torch has a product in 16 bits for `x` that is quicker than one in float32."""
        return x.dtype == torch.bfloat16 and self.isa == "avx512" and has_fast_bfloat16(_CPU)

    def _decode(self, weight: PackedWeight, rows: Tensor | None, start: int, out: Tensor) -> Tensor:
        """Fill `out` with the given `rows`, or else with those from `start`."""
        target = (len(out), out.data_ptr(), guard.DTYPES[out.dtype])
        self._module.dequantize(self._path, _threads(), guard.describe(weight), guard.pointer(rows), start, *target)
        return out
