"""The launches that differ for a trellis weight. csrc/cuda/trellis/api.h describes the native functions."""

import torch
from torch import Tensor

from dynquant_hf.format.layout import BLOCK
from dynquant_hf.kernels.cuda import shapes
from dynquant_hf.kernels.cuda.launch import Launcher
from dynquant_hf.kernels.guard import pointer


class TrellisLauncher(Launcher):
    """A trellis has a decode kernel of its own, and the tiled and the grouped kernel need x rotated."""

    __slots__ = ()

    def matmul(self, x: Tensor, bias: Tensor | None, exact: bool = False) -> Tensor:
        gpu, n, k = self.gpu, self.layout.out_features, self.layout.in_features
        m = x.numel() // k
        out = x.new_empty((*x.shape[:-1], n))
        if m <= shapes.trellis_rows(gpu) and not (exact and x.dtype is torch.float32):
            staged = shapes.stages_trellis(gpu, k, m)
            rounded = None if staged else x.new_empty(shapes.rounded_bytes(k, m), dtype=torch.uint8)
            tensors = x.data_ptr(), pointer(bias), out.data_ptr(), pointer(rounded)
            shape = shapes.trellis_shape(gpu, (n,), k, m)
            self.module.trellis_decode(self.weight, *tensors, m, 0, 1, *shape, *self._tail(x))
        elif m <= gpu.tiled_rows and x.dtype is not torch.float32:
            self._tiled(x, bias, out, m)
        else:
            self._dense(x, bias, out)
        return out

    def _decodes(self, pairs: int) -> bool:
        return super()._decodes(pairs) and shapes.stages_trellis(self.gpu, self.layout.in_features, 1)

    def _decode_routed(self, x: Tensor, experts: Tensor, out: Tensor) -> None:
        layout, pairs = self.layout, experts.numel()
        shape = shapes.trellis_shape(self.gpu, (layout.out_features,), layout.in_features, 1, pairs=pairs)
        arguments = x.data_ptr(), 0, out.data_ptr(), 0, pairs, experts.data_ptr(), experts.shape[1]
        self.module.trellis_decode(self.weight, *arguments, *shape, *self._tail(x))

    def _tiled_input(
        self, x: Tensor, m: int, experts: Tensor | None = None, order: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        out = x.new_empty((m, self.layout.blocks * BLOCK), dtype=torch.float16)
        factors = x.new_empty(m, dtype=torch.float32)
        routing = pointer(experts), pointer(order), 1 if experts is None else experts.shape[1]
        self.module.trellis_narrow(self.weight, *map(pointer, (x, out, factors)), m, *routing, *self._tail(x))
        return out, factors

    def _narrows_grouped(self, x: Tensor) -> bool:
        """The rotation can make a value 16 times as large, so float16 itself is scaled too."""
        return x.dtype is torch.float16 or self._lacks(x.dtype)

    def _grouped(self, x: Tensor, experts: Tensor, slots: int, transposed: bool) -> Tensor:
        if transposed:
            return self._rotate(super()._grouped(x, experts, slots, True), experts, 1, True)
        return super()._grouped(self._rotate(x, experts, slots, False), experts, 1, False)

    def _rotate(self, x: Tensor, experts: Tensor, slots: int, transposed: bool) -> Tensor:
        out = x.new_empty((*experts.shape, self.layout.in_features))
        routing = experts.data_ptr(), experts.numel(), slots
        self.module.trellis_rotate(self.weight, x.data_ptr(), out.data_ptr(), *routing, transposed, *self._tail(x))
        return out
