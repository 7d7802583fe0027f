"""The launches that differ for a trellis weight. csrc/cuda/trellis/api.h describes the native functions."""

import torch
from torch import Tensor

from dynquant_hf.kernels.cuda import shapes
from dynquant_hf.kernels.cuda.launch import Launcher, in_float16
from dynquant_hf.kernels.guard import pointer


class TrellisLauncher(Launcher):
    """A trellis has a decode kernel of its own and no tiled one, and the grouped kernel needs x rotated."""

    __slots__ = ()

    def matmul(self, x: Tensor, bias: Tensor | None, exact: bool = False) -> Tensor:
        n, k = self.layout.out_features, self.layout.in_features
        m = x.numel() // k
        out = x.new_empty((*x.shape[:-1], n))
        if m <= shapes.TRELLIS_ROWS and not (exact and x.dtype is torch.float32):
            staged = shapes.stages_trellis(self.gpu, k, m)
            rounded = None if staged else x.new_empty(shapes.rounded_bytes(k, m), dtype=torch.uint8)
            tensors = x.data_ptr(), pointer(bias), out.data_ptr(), pointer(rounded)
            shape = shapes.trellis_shape(self.gpu, (n,), k, m)
            self.module.trellis_decode(self.weight, *tensors, m, 0, 1, *shape, *self._tail(x))
        else:
            self._dense(x, bias, out)
        return out

    def expert_matmul(self, x: Tensor, experts: Tensor, exact: bool) -> Tensor:
        layout, pairs = self.layout, experts.numel()
        n, k = layout.out_features, layout.in_features
        out = x.new_empty((*experts.shape, n))
        decodes = shapes.decodes_trellis_pairs(self.gpu, k, pairs, layout.experts)
        if decodes and not (exact and x.dtype is torch.float32):
            routing = pairs, experts.data_ptr(), experts.shape[1]
            shape = shapes.trellis_shape(self.gpu, (n,), k, 1, pairs=pairs)
            tensors = x.data_ptr(), 0, out.data_ptr(), 0
            self.module.trellis_decode(self.weight, *tensors, *routing, *shape, *self._tail(x))
            return out

        def product(tokens: Tensor, result: Tensor) -> Tensor:
            rotated = self._rotate(tokens, experts, experts.shape[1], transposed=False)
            return self._grouped(rotated, result, experts, 1, transposed=False)

        if not self._narrows_routed(x.dtype):
            return product(x, out)
        return in_float16(lambda narrow: product(narrow, narrow.new_empty(out.shape)), x[:, None], out)

    def _narrows_routed(self, dtype: torch.dtype) -> bool:
        """The rotation can make a value 16 times as large, so float16 itself is scaled too."""
        return dtype is torch.float16 or self._lacks(dtype)

    def _routed_transposed(self, grad: Tensor, experts: Tensor) -> Tensor:
        return self._rotate(super()._routed_transposed(grad, experts), experts, 1, transposed=True)

    def _rotate(self, x: Tensor, experts: Tensor, slots: int, transposed: bool) -> Tensor:
        out = x.new_empty((*experts.shape, self.layout.in_features))
        routing = experts.data_ptr(), experts.numel(), slots
        self.module.trellis_rotate(self.weight, x.data_ptr(), out.data_ptr(), *routing, transposed, *self._tail(x))
        return out
