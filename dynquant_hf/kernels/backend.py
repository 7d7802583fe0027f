"""What a backend provides. The base class is the reference: plain torch, on any device.

Arguments have passed `guard`: weights are addressable, inputs are contiguous, non-empty and on the weight's
device, a bias has the input's dtype, and indices are int64. A backend overrides whatever it can do faster.
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from dynquant_hf.format import Layout, PackedWeight, affine
from dynquant_hf.kernels.search import Search, search_grids
from dynquant_hf.kernels.torch_private import has_avx512_bfloat16
from dynquant_hf.kernels.viterbi import search_streams

BoundMatmul = Callable[[Tensor, Tensor | None], Tensor]


class Backend:
    name = "reference"
    #: Among the backends that can run on a device, "auto" takes the highest.
    priority = 0
    #: The `torch.device.type`s that this backend is for; None for all.
    device_types: tuple[str, ...] | None = None
    #: The most weights that a product decodes at a time.
    slab_weights = 2**22
    #: A slab's rows are a multiple of this number, for matrix products that need aligned outputs.
    slab_multiple = 1

    def refusal(self, device: torch.device) -> str | None:
        """Why this backend cannot run on a device of one of its types, with the cure; None if it can."""
        return None

    def takes(self, layout: Layout) -> bool:
        """Whether it runs this layout. The reference takes all layouts, and a subclass by default the affine ones."""
        return type(self) is Backend or layout.encoding in affine.NAMES

    def dequantize(self, weight: PackedWeight, start: int, stop: int, dtype: torch.dtype) -> Tensor:
        """Rows `start` to `stop`, as `[stop - start, K]`."""
        return self.gather(weight, torch.arange(start, stop, device=weight.device), dtype)

    def gather(self, weight: PackedWeight, rows: Tensor, dtype: torch.dtype) -> Tensor:
        """The rows with the given indices `[R]`, as `[R, K]`. An index out of range is an error."""
        step = max(1, self.slab_weights // weight.layout.in_features)
        return torch.cat([weight.decode(part).to(dtype) for part in rows.split(step)])

    def matmul(self, x: Tensor, weight: PackedWeight, bias: Tensor | None, exact: bool) -> Tensor:
        """`x @ W.T + bias` for x `[M, K]`. Only if not `exact` may activations be rounded to integers."""
        product = self._product(x, weight, 0)
        return (product if bias is None else product + bias).to(x.dtype)

    def matmul_transposed(self, grad: Tensor, weight: PackedWeight) -> Tensor:
        """`grad @ W` for grad `[M, N]`: the input gradient of `matmul`."""
        return self._product_transposed(grad, weight, 0).to(grad.dtype)

    def expert_matmul(self, x: Tensor, experts: Tensor, weight: PackedWeight, exact: bool) -> Tensor:
        """`out[t, s] = x[t] @ W[experts[t, s]].T`, for x `[T, K]` and experts `[T, S]`.

        An index outside the bank gives a row of zeros.
        """
        out = x.new_zeros(*experts.shape, weight.layout.out_features)
        for expert, tokens, slots in routes(experts, weight.layout.experts):
            out[tokens, slots] = self._product(x[tokens], weight, expert).to(x.dtype)
        return out

    def expert_matmul_transposed(self, grad: Tensor, experts: Tensor, weight: PackedWeight) -> Tensor:
        """The input gradient `[T, K]` of `expert_matmul`, for grad `[T, S, N]`."""
        parts = grad.new_zeros(*experts.shape, weight.layout.in_features)
        for expert, tokens, slots in routes(experts, weight.layout.experts):
            parts[tokens, slots] = self._product_transposed(grad[tokens, slots], weight, expert).to(grad.dtype)
        return parts.sum(1)

    def bind(self, weight: PackedWeight) -> BoundMatmul | None:
        """Optionally, an inexact `matmul` of `(x [..., K], bias)` with the least work per call.

        It is dropped when a tensor moves, and must hold addresses only: a reference would keep offloaded
        weights in memory.
        """
        return None

    def fit(
        self, weight: Tensor, importance: Tensor, row_scale: Tensor, layout: Layout, search: Search
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Quantize finite float32 `weight [R, K]` to the width, groups and encoding of `layout`.

        `importance`, positive float32 `[1, K]` or `[R, K]`, weighs the squared errors; `row_scale` is float32
        `[R]`. Returns the stored codes, the stored groups and each group's weighted error, float32 `[R, G]`.
        """
        return search_grids(weight, importance, row_scale, layout, search)

    def search_trellis(self, aim: Tensor, previous: Tensor, bits: int, keep: int) -> Tensor:
        """Continue each row's stream with the levels that are nearest to finite float32 `aim [R, W]`, by Viterbi.

        `previous` is int32 `[R]`, the window before the first. Returns the first `keep` windows, int32 `[R, keep]`;
        the other columns only look ahead. W is at most `viterbi.MAX_COLUMNS`, and no aim exceeds 4096 in size.
        """
        return search_streams(aim, previous, bits, keep)

    def _rounded_transposed(self, grad: Tensor, weight: PackedWeight) -> Tensor:
        """`matmul_transposed` for a probe. It may be as rough as a product in bfloat16."""
        return self.matmul_transposed(grad, weight)

    def _operand(self, x: Tensor) -> Tensor:
        """`x` in the dtype in which it is multiplied with decoded weights."""
        return x.float()

    def _slab(self, weight: PackedWeight, start: int, stop: int, dtype: torch.dtype) -> Tensor:
        """Like `dequantize`, but the result may be overwritten by the next call."""
        return self.dequantize(weight, start, stop, dtype)

    def _slabs(self, weight: PackedWeight, expert: int, dtype: torch.dtype) -> Iterator[tuple[slice, Tensor]]:
        first = expert * weight.layout.out_features
        for outputs in slab_ranges(weight.layout, self.slab_weights, self.slab_multiple):
            yield outputs, self._slab(weight, first + outputs.start, first + outputs.stop, dtype)

    # In both products, `out=` also keeps autocast from changing the precision.
    def _product(self, x: Tensor, weight: PackedWeight, expert: int) -> Tensor:
        x = self._operand(x)
        out = x.new_empty(len(x), weight.layout.out_features)
        for outputs, slab in self._slabs(weight, expert, x.dtype):
            torch.mm(x, slab.T, out=out[:, outputs])
        return out

    def _product_transposed(self, grad: Tensor, weight: PackedWeight, expert: int) -> Tensor:
        grad = self._operand(grad)
        out = part = grad.new_empty(len(grad), weight.layout.in_features)
        for outputs, slab in self._slabs(weight, expert, grad.dtype):
            if outputs.start == 0:
                torch.mm(grad[:, outputs], slab, out=out)
            elif grad.dtype == torch.float32:
                out.addmm_(grad[:, outputs], slab)
            else:  # a running sum in 16 bits would be rounded once for each slab
                out = out.float()
                out += torch.mm(grad[:, outputs], slab, out=part)
        return out


def slab_ranges(layout: Layout, weights: int, multiple: int) -> list[slice]:
    """Cuts the outputs into equal ranges of at most about that many weights. Only the last can be shorter."""
    n, count = layout.out_features, -(-layout.out_features * layout.in_features // weights)
    step = -(-n // (count * multiple)) * multiple
    return [slice(start, min(n, start + step)) for start in range(0, n, step)]


def routes(experts: Tensor, count: int) -> Iterator[tuple[int, Tensor, Tensor]]:
    """Each of `count` experts that is in use, with the tokens and slots that name it."""
    for expert in experts.unique().tolist():
        if 0 <= expert < count:
            tokens, slots = torch.where(experts == expert)
            yield expert, tokens, slots


def has_fast_bfloat16(device: torch.device) -> bool:
    """Without instructions for it, torch multiplies bfloat16 several times more slowly than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return device.type == "cpu" and has_avx512_bfloat16()
