"""The kernels between the products of a training step. csrc/cuda/train/api.h describes the native functions.

Every tensor may have any of the three float types. Unless a method says otherwise, it is `[tokens, size]`, and is
`readable`.
"""

import struct
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from dynquant_hf.kernels.cuda.backend import opened
from dynquant_hf.kernels.guard import ALIGNMENT, DTYPES
from dynquant_hf.kernels.step import MULTIPLE, Gate, Norm
from dynquant_hf.kernels.torch_private import raw_stream

MAX_ADAPTERS = 8
_ROWS, _ADAPTER, _NORM = (struct.Struct(each) for each in ("Qqi4x", "24s24s3if", "24s2f"))


class Placed(NamedTuple):
    """The adapter of the outputs from `first` of some joined layers. The rows of its matrices need no alignment."""

    a: Tensor  # [rank, K]
    b: Tensor  # [outputs, rank]
    scale: float
    first: int


def readable(x: Tensor) -> Tensor:
    """`x`, or a copy if its rows are not dense and aligned. Its last dimension must be a multiple of 8."""
    *strides, last = x.stride()
    if last == 1 and not any(each % MULTIPLE for each in strides) and not x.data_ptr() % ALIGNMENT and not x.is_neg():
        return x
    return x.new_empty(x.shape).copy_(x)


def _rows(x: Tensor) -> bytes:
    return _ROWS.pack(x.data_ptr(), x.stride(-2), DTYPES[x.dtype])


def _norm(norm: Norm) -> bytes:
    return _NORM.pack(_ROWS.pack(norm.weight.data_ptr(), 0, DTYPES[norm.weight.dtype]), norm.eps, norm.offset)


class TrainingKernels:
    def __init__(self, device: torch.device) -> None:
        self.module, self.device = opened(device)[0], device
        self.index = device.index

    def copy(self, x: Tensor, out: Tensor) -> None:
        self.module.train_copy(_rows(x), _rows(out), *x.shape, *self._tail())

    def gate(self, gate: Gate, x: Tensor, out: Tensor) -> None:
        """A row of `x` begins with the `size` values that are activated, and the `size` that multiply them."""
        self.module.train_gate(_rows(x), _rows(out), *out.shape, gate == "gelu_tanh", *self._tail())

    def gate_backward(self, gate: Gate, x: Tensor, grad: Tensor, out: Tensor) -> None:
        """Writes the gradient of `x` to `out`, which may be `x`, and replaces `grad` by the gate's result."""
        tensors = _rows(x), _rows(grad), _rows(out)
        self.module.train_gate_backward(*tensors, *grad.shape, gate == "gelu_tanh", *self._tail())

    def norm(self, norm: Norm, x: Tensor, out: Tensor) -> None:
        self.module.train_norm(_norm(norm), _rows(x), _rows(out), *x.shape, *self._tail())

    def norm_backward(self, norm: Norm, x: Tensor, grad: Tensor, out: Tensor) -> None:
        """Writes the gradient of `x` to `out`, and replaces `grad` by the norm's result."""
        self.module.train_norm_backward(_norm(norm), _rows(x), _rows(grad), _rows(out), *x.shape, *self._tail())

    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor, transposed: bool) -> Tensor:
        """For x `[batch, heads, length, size]`, and dense angles `[batch or 1, length, turned]`.

        The first and the second half of the `turned` values form the pairs. That is a multiple of 16.
        """
        (batch, heads, length, size), (count, _, turned) = x.shape, cos.shape
        out = x.new_empty_strided(x.shape, (length * heads * size, size, heads * size, 1))
        angles = (_ROWS.pack(each.data_ptr(), turned, DTYPES[each.dtype]) for each in (cos, sin))
        sizes = batch, length, heads, size, count * length, turned
        self.module.train_rotate(_rows(x), *x.stride()[:2], *angles, _rows(out), *sizes, transposed, *self._tail())
        return out

    def move_adapters(self, adapters: Sequence[Placed], downs: Tensor, ups: Tensor, collect: bool) -> None:
        """Stacks each A in `downs [room, K]` and puts each scaled B in `ups [N, room]`, with zeros elsewhere.

        With `collect` it is the transpose of that: the adapters are written.
        """
        table = b"".join(
            [_ADAPTER.pack(_rows(a), _rows(b), a.shape[0], first, b.shape[0], scale) for a, b, scale, first in adapters]
        ).ljust(MAX_ADAPTERS * _ADAPTER.size, b"\0")
        (n, room), k = ups.shape, downs.shape[1]
        self.module.train_move_adapters(table, _rows(downs), _rows(ups), n, k, room, collect, *self._tail())

    def loss(self, logits: Tensor, targets: Tensor, ignored: int) -> tuple[Tensor, Tensor]:
        """Each row's cross-entropy, and what `loss_backward` needs. Rows of logits need no alignment."""
        losses, totals = (logits.new_empty((logits.shape[0], *more), dtype=torch.float32) for more in ((), (2,)))
        pointers = targets.data_ptr(), losses.data_ptr(), totals.data_ptr()
        self.module.train_loss(_rows(logits), *pointers, *logits.shape, ignored, *self._tail())
        return losses, totals

    def loss_backward(
        self, logits: Tensor, targets: Tensor, ignored: int, totals: Tensor, grad: Tensor, out: Tensor
    ) -> None:
        """For one float32 `grad` of the losses' sum. `out` may be `logits`."""
        pointers = targets.data_ptr(), totals.data_ptr(), grad.data_ptr()
        self.module.train_loss_backward(_rows(logits), *pointers, _rows(out), *logits.shape, ignored, *self._tail())

    def _tail(self) -> tuple[int, int]:
        return self.index, raw_stream(self.index)


@cache
def training_kernels(device: torch.device) -> TrainingKernels:
    return TrainingKernels(device)
