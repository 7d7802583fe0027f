"""The launches that make up each CUDA operation. csrc/cuda/api.h describes the native functions."""

from collections.abc import Callable, Iterator
from types import ModuleType

import torch
from torch import Tensor

from dynquant_hf.format import PackedWeight
from dynquant_hf.kernels import guard
from dynquant_hf.kernels.backend import slab_ranges
from dynquant_hf.kernels.cuda import shapes
from dynquant_hf.kernels.cuda.shapes import DECODE_ROWS, Gpu, ceil_div, decode_rows, decode_shape, tiled_shape
from dynquant_hf.kernels.guard import DTYPES, pointer
from dynquant_hf.kernels.torch_private import raw_stream

#: The most weights that are dense at a time: 128 MiB of 16-bit floats, and any layer of an 8B model in one piece.
SLAB_WEIGHTS = 2**26
# The decode kernel permutes x again in every block, which is cheaper than another launch only for so many values.
_PERMUTED_VALUES = 8192


class Launcher:
    """Runs the kernels for one weight. It holds the weight's addresses, not its tensors."""

    __slots__ = ("gpu", "layout", "module", "weight")

    def __init__(self, module: ModuleType, gpu: Gpu, weight: PackedWeight) -> None:
        self.module, self.gpu, self.layout, self.weight = module, gpu, weight.layout, guard.describe(weight)

    def dequantize(self, out: Tensor, start: int = 0, rows: Tensor | None = None, arranged: bool = False) -> Tensor:
        part = (pointer(rows), start, out.shape[0])
        self.module.dequantize(self.weight, *part, arranged, out.data_ptr(), out.stride(0), *self._tail(out))
        return out

    def matmul(self, x: Tensor, bias: Tensor | None, exact: bool = False) -> Tensor:
        """For x `[..., K]`. Every generated token comes through here, so the first branch calls little."""
        layout, gpu, dtype = self.layout, self.gpu, x.dtype
        n, k = layout.out_features, layout.in_features
        m = x.numel() // k
        out = x.new_empty((*x.shape[:-1], n))
        if (not exact and m <= DECODE_ROWS) if dtype is torch.float32 else (m == 1 or m <= decode_rows(gpu, n, k)):
            arranged = layout.has_perm and m * k > _PERMUTED_VALUES
            if arranged:
                x = self._arrange(x, m, k)
            self.module.decode(
                self.weight,
                x.data_ptr(),
                0 if bias is None else bias.data_ptr(),
                out.data_ptr(),
                m,
                0,
                1,
                *decode_shape(gpu, n, k),
                arranged,
                DTYPES[dtype],
                gpu.index,
                raw_stream(gpu.index),
            )
        elif m <= gpu.tiled_rows and dtype != torch.float32:
            self._tiled(x, bias, out, m)
        else:
            self._dense(x, bias, out)
        return out

    def matmul_transposed(self, grad: Tensor) -> Tensor:
        # The `out` forms here and in `_linear` are the ones that autocast leaves alone.
        shape = (grad.shape[0], self.layout.in_features)
        if self._lacks(grad.dtype):
            return _in_float16(self.matmul_transposed, grad, grad.new_empty(shape))
        if self.layout.numel <= SLAB_WEIGHTS:
            return torch.mm(grad, self._whole(grad, arranged=False), out=grad.new_empty(shape))
        total = grad.new_zeros(shape, dtype=torch.float32)
        for outputs, dense in self._slabs(grad, arranged=False):
            if grad.dtype == torch.float32:
                torch.addmm(total, grad[:, outputs], dense, out=total)
            else:
                torch.addmm(total, grad[:, outputs], dense, out_dtype=torch.float32, out=total)
        return total.to(grad.dtype)

    def expert_matmul(self, x: Tensor, experts: Tensor, exact: bool) -> Tensor:
        layout, gpu, pairs, slots = self.layout, self.gpu, experts.numel(), experts.shape[1]
        shape = (*experts.shape, layout.out_features)
        if self._decodes(pairs) and not (exact and x.dtype == torch.float32):
            self._decode_routed(x, experts, out := x.new_empty(shape))
        elif gpu.tiled_rows and x.dtype != torch.float32:
            tiling = shapes.routed_shape(gpu, pairs, layout.experts)
            table, order = self._route(experts, tiling.tokens)
            inputs, out = self._tiled_input(x, pairs, experts, order), x.new_empty(shape)
            arguments = (*map(pointer, inputs), 0, out.data_ptr(), 0, pairs, table.data_ptr(), order.data_ptr())
            self.module.tiled(self.weight, *arguments, len(table), *tiling, *self._tail(x))
        elif self._narrows_grouped(x):
            out = _in_float16(
                lambda narrow: self._grouped(narrow, experts, slots, False), x[:, None], x.new_empty(shape)
            )
        else:
            out = self._grouped(x, experts, slots, transposed=False)
        return out

    def expert_matmul_transposed(self, grad: Tensor, experts: Tensor) -> Tensor:
        if self._narrows_grouped(grad):
            parts = grad.new_empty((*experts.shape, self.layout.in_features))
            _in_float16(lambda narrow: self._grouped(narrow, experts, 1, True), grad, parts)
        else:
            parts = self._grouped(grad, experts, 1, transposed=True)
        return parts.squeeze(1) if experts.shape[1] == 1 else parts.sum(1, dtype=grad.dtype)

    def _tail(self, like: Tensor) -> tuple[int, int, int]:
        """The last arguments of most native functions."""
        return DTYPES[like.dtype], self.gpu.index, raw_stream(self.gpu.index)

    def _lacks(self, dtype: torch.dtype) -> bool:
        """Whether the tensor cores cannot multiply this 16-bit type."""
        return dtype is torch.bfloat16 and self.gpu.architecture < 80

    def _narrows_grouped(self, x: Tensor) -> bool:
        """Whether the grouped kernel needs x scaled into float16."""
        return self._lacks(x.dtype)

    def _decodes(self, pairs: int) -> bool:
        return shapes.decodes_pairs(pairs, self.layout.experts)

    def _decode_routed(self, x: Tensor, experts: Tensor, out: Tensor) -> None:
        shape = decode_shape(self.gpu, self.layout.out_features, self.layout.in_features, experts.numel())
        arguments = (x.data_ptr(), 0, out.data_ptr(), experts.numel(), experts.data_ptr(), experts.shape[1])
        self.module.decode(self.weight, *arguments, *shape, False, *self._tail(x))

    def _arrange(
        self, x: Tensor, m: int, stride: int, experts: Tensor | None = None, order: Tensor | None = None
    ) -> Tensor:
        out = x.new_empty((m, stride))
        routing = (pointer(experts), pointer(order), 1 if experts is None else experts.shape[1])
        self.module.arrange(self.weight, x.data_ptr(), out.data_ptr(), m, stride, *routing, *self._tail(x))
        return out

    def _tiled_input(
        self, x: Tensor, m: int, experts: Tensor | None = None, order: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """x as the tiled kernel reads it, and what each row was divided by, if anything."""
        layout, k = self.layout, self.layout.in_features
        if experts is not None or layout.has_col_scale or layout.has_perm or k % 8:
            x = self._arrange(x, m, ceil_div(k, 8) * 8, experts, order)
        return x, None

    def _tiled(self, x: Tensor, bias: Tensor | None, out: Tensor, m: int) -> None:
        n, inputs = self.layout.out_features, self._tiled_input(x, m)
        shape = tiled_shape(self.gpu, n, self.layout.in_features, m)
        partial = x.new_empty((shape.splits, m, n), dtype=torch.float32) if shape.splits > 1 else None
        tensors = map(pointer, (*inputs, bias, out, partial))
        self.module.tiled(self.weight, *tensors, m, 0, 0, ceil_div(m, shape.tokens), *shape, *self._tail(x))

    def _dense(self, x: Tensor, bias: Tensor | None, out: Tensor) -> None:
        if self._lacks(x.dtype):
            _in_float16(lambda narrow: self.matmul(narrow, None), x, out, bias)
            return
        x, out = x.view(-1, x.shape[-1]), out.view(-1, out.shape[-1])
        # Permuting the weight scatters small writes, which costs several times more than permuting x.
        arranged = self.layout.has_perm
        if arranged:
            x = self._arrange(x, *x.shape)
        if self.layout.numel <= SLAB_WEIGHTS:  # slicing would show in a training step's host time
            _linear(x, self._whole(x, arranged), bias, out)
            return
        for outputs, dense in self._slabs(x, arranged):
            _linear(x, dense, None if bias is None else bias[outputs], out[:, outputs])

    def _whole(self, like: Tensor, arranged: bool) -> Tensor:
        return self.dequantize(like.new_empty((self.layout.out_features, self.layout.in_features)), arranged=arranged)

    def _slabs(self, like: Tensor, arranged: bool) -> Iterator[tuple[slice, Tensor]]:
        """The dense matrix in equal parts, each with its range of outputs. They share one buffer."""
        ranges = slab_ranges(self.layout, SLAB_WEIGHTS, 16)
        buffer = like.new_empty((ranges[0].stop, self.layout.in_features))
        for outputs in ranges:
            yield outputs, self.dequantize(buffer[: outputs.stop - outputs.start], outputs.start, arranged=arranged)

    def _route(self, experts: Tensor, tokens: int) -> tuple[Tensor, Tensor]:
        """The table of tiles, sized for the worst routing, and the pairs sorted by expert."""
        pairs, bank = experts.numel(), self.layout.experts
        if pairs >= 2**30:
            raise ValueError(f"{pairs} routed tokens are too many for one call; split the batch.")
        table = experts.new_empty((min(pairs, pairs // tokens + bank + 1), 3), dtype=torch.int32)
        order = table.new_empty(pairs + bank + 1)
        outputs = (order.data_ptr(), table.data_ptr(), order.data_ptr() + 4 * pairs)
        index = self.gpu.index
        self.module.route(experts.data_ptr(), pairs, bank, tokens, len(table), *outputs, index, raw_stream(index))
        return table, order

    def _grouped(self, x: Tensor, experts: Tensor, slots: int, transposed: bool) -> Tensor:
        """`slots` neighbouring pairs share a row of x."""
        out = x.new_empty((*experts.shape, self.layout.in_features if transposed else self.layout.out_features))
        table, order = self._route(experts, shapes.GROUPED_PAIRS)
        tensors = map(pointer, (x, out, table, order))
        self.module.grouped(self.weight, *tensors, len(table), slots, transposed, *self._tail(x))
        return out


def _in_float16(product: Callable[[Tensor], Tensor], x: Tensor, out: Tensor, bias: Tensor | None = None) -> Tensor:
    """Each row of x is scaled to a largest value of 8, which leaves float16 room for its sums, and scaled back."""
    size = torch.linalg.vector_norm(x, torch.inf, -1, keepdim=True, dtype=torch.float32).clamp_min_(1e-36).div_(8)
    result = product(torch.div(x, size, out=torch.empty_like(x, dtype=torch.float16)))
    return torch.mul(result, size, out=out) if bias is None else torch.addcmul(bias, result, size, out=out)


def _linear(x: Tensor, dense: Tensor, bias: Tensor | None, out: Tensor) -> None:
    if bias is None:
        torch.mm(x, dense.T, out=out)
    else:
        torch.addmm(bias, x, dense.T, out=out)
