"""A stage on the CUDA kernels. Its layers and their adapters become one matrix, and one product does all their work:

    [ W  s·B ]    forward:   [ x  x·Aᵀ ] · [ W  s·B ]ᵀ
    [ A      ]    backward:  [ g  g·s·B ] · [ W ; A ]

W stacks the layers' weights, and A their adapters. The extra rows and columns are the *room*. No update is added to
a weight, so none is lost to rounding.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate

import torch
from torch import Tensor, nn

from dynquant_hf.blocks.trained import Linear
from dynquant_hf.kernels.cuda.training import MAX_ADAPTERS, Placed, TrainingKernels, readable
from dynquant_hf.kernels.guard import DTYPES, check_device
from dynquant_hf.kernels.step import MULTIPLE, Norm
from dynquant_hf.train import frozen
from dynquant_hf.train.stage import First, Masks, Precision, Stage, kept, scale_of

#: The most weights of a stage, which are all dense at once: 512 MiB of 16-bit floats.
MOST_WEIGHTS = 2**28
# The room is a multiple of this, which starts each row on a cache line.
_ROOM = 64


def can_join(first: First, layers: Sequence[Linear], precision: Precision, kernels: TrainingKernels) -> bool:
    device, k, n, count = kernels.device, layers[0].base.in_features, 0, 0
    if isinstance(first, Norm) and (first.weight.device != device or first.weight.shape != (k,)):
        return False
    for layer in layers:
        outputs = layer.base.out_features
        if outputs % MULTIPLE or layer.base.in_features != k:
            return False
        for adapter in layer.adapters:
            a, b = adapter.a, adapter.b
            if (a.shape[1], *b.shape) != (k, outputs, a.shape[0]) or not (
                _is_plain(a, device) and _is_plain(b, device)
            ):
                return False
        n, count = n + outputs, count + len(layer.adapters)
    return (
        precision.layers == precision.adapters and not k % MULTIPLE and n * k <= MOST_WEIGHTS and count <= MAX_ADAPTERS
    )


def _is_plain(matrix: Tensor, device: torch.device) -> bool:
    is_dense = type(matrix) in (nn.Parameter, Tensor) and matrix.stride(1) == 1
    return is_dense and matrix.device == device and matrix.dtype in DTYPES


class JoinedStage(Stage):
    """A stage that `feeds` a gate gives one output with room, and takes its gradient in that form."""

    def __init__(
        self, first: First, layers: Sequence[Linear], precision: Precision, kernels: TrainingKernels, feeds: bool
    ) -> None:
        super().__init__(first, layers, precision)
        self.kernels, self.feeds, self.widths = kernels, feeds, [layer.base.out_features for layer in layers]
        *starts, self.n = accumulate(self.widths, initial=0)
        self.k, self.room = layers[0].base.in_features, -(-max(1, sum(each.ranks for each in layers)) // _ROOM) * _ROOM
        self.placed = [Placed(each.a, each.b, scale_of(each), starts[index]) for index, each in self.adapters]
        self.has_dropout = any(each.dropout for _, each in self.adapters)

    def prepare(self) -> Sequence[Tensor]:
        """The whole matrix, its A and its B."""
        n, k, room = self.n, self.k, self.room
        whole, stride, start = self._empty(n + room, k + room), (k + room, 1), 0
        for layer, width in zip(self.layers, self.widths, strict=True):
            frozen.dequantize(layer.base, whole.as_strided((width, k), stride, start))
            start += width * stride[0]
        downs, ups = whole.as_strided((room, k), stride, start), whole.as_strided((n, room), stride, k)
        self.kernels.move_adapters(self.placed, downs, ups, collect=False)
        return whole, downs, ups

    def forward(self, inputs: Sequence[Tensor], operands: Sequence[Tensor], masks: Masks) -> Sequence[Tensor]:
        (whole, downs, _), n, k, room, tokens = operands, self.n, self.k, self.room, inputs[0].shape[0]
        wide = self._empty(tokens, k + room)
        x, low = wide.split_with_sizes((k, room), 1)
        self._begin(inputs[0], x)
        self._lower(x, downs, masks, low)
        output = self._empty(tokens, n + room * self.feeds)
        weight, out = whole.as_strided((k + room, n), (1, k + room)), output.narrow(1, 0, n) if self.feeds else output
        if (bias := self._bias()) is None:
            torch.mm(wide, weight, out=out)
        else:
            torch.addmm(bias, wide, weight, out=out)
        return [output] if self.feeds or len(self.widths) == 1 else output.split_with_sizes(self.widths, 1)

    def backward(
        self,
        grads: Sequence[Tensor],
        inputs: Sequence[Tensor],
        operands: Sequence[Tensor],
        masks: Masks,
        to_inputs: bool,
        may_overwrite: bool = False,
    ) -> tuple[Sequence[Tensor | None], list[Tensor]]:
        (whole, downs, ups), n, k, room, kernels = operands, self.n, self.k, self.room, self.kernels
        source, tokens, of_input = readable(inputs[0]), inputs[0].shape[0], None
        wide = grads[0] if self.feeds else self._empty(tokens, n + room)
        grad, back = wide.split_with_sizes((n, room), 1)
        if not self.feeds:
            parts = grad.split_with_sizes(self.widths, 1) if len(grads) > 1 else [grad]
            for each, part in zip(grads, parts, strict=True):
                kernels.copy(readable(each), part)
        torch.mm(grad, ups, out=back)
        if not to_inputs:
            self._begin(source, x := self._empty(tokens, k))
        elif self.has_dropout:
            x = torch.mm(grad, whole[:n, :k])
            for ranks, mask in self._ranks(masks):
                x += kept(back[:, ranks] @ downs[ranks], mask)
        else:
            x = torch.mm(wide, whole.narrow(1, 0, k))
        if to_inputs and self.first is None:
            of_input, x = x, source if source.dtype is x.dtype else source.to(x.dtype)
        elif to_inputs:  # these kernels put the layers' input in the place of its gradient
            of_input = source if may_overwrite else source.new_empty(source.shape)
            reverse = kernels.norm_backward if isinstance(self.first, Norm) else kernels.gate_backward
            reverse(self.first, source, x, of_input)  # type: ignore[arg-type]
        return [of_input], self._of_matrices(x, grad, back, downs, masks) if self.placed else []

    def _of_matrices(self, x: Tensor, grad: Tensor, back: Tensor, downs: Tensor, masks: Masks) -> list[Tensor]:
        if self.has_dropout:
            of_downs, low = self._empty(self.room, self.k), self._empty(*back.shape).zero_()
            for ranks, mask in self._ranks(masks):
                own = kept(x, mask)
                torch.mm(own, downs[ranks].T, out=low[:, ranks])
                torch.mm(back[:, ranks].T, own, out=of_downs[ranks])
        else:
            of_downs, low = torch.mm(back.t(), x), torch.mm(x, downs.t())
        found = [torch.empty_like(matrix) for matrix in self.matrices]
        places = [Placed(a, b, *own[2:]) for a, b, own in zip(found[::2], found[1::2], self.placed, strict=True)]
        self.kernels.move_adapters(places, of_downs, torch.mm(grad.t(), low), collect=True)
        return found

    def _begin(self, source: Tensor, x: Tensor) -> None:
        if isinstance(self.first, str):
            self.kernels.gate(self.first, source, x)
            return
        check_device("input", source, self.kernels.device)
        if source.shape != x.shape:
            raise ValueError(f"The input has shape {list(source.shape)}, but its last dimension must be {self.k}.")
        if self.first is None:
            self.kernels.copy(readable(source), x)
        else:
            self.kernels.norm(self.first, readable(source), x)

    def _lower(self, x: Tensor, downs: Tensor, masks: Masks, low: Tensor) -> None:
        if self.placed and not self.has_dropout:
            torch.mm(x, downs.t(), out=low)
            return
        low.zero_()
        for ranks, mask in self._ranks(masks):
            torch.mm(kept(x, mask), downs[ranks].T, out=low[:, ranks])

    def _ranks(self, masks: Masks) -> Iterator[tuple[slice, Tensor | None]]:
        """Each adapter's part of the room."""
        for each, mask, stop in zip(self.placed, masks, accumulate(len(each.a) for each in self.placed), strict=True):
            yield slice(stop - len(each.a), stop), mask

    def _bias(self) -> Tensor | None:
        biases = [layer.base._parameters["bias"] for layer in self.layers]
        if all(each is None for each in biases):
            return None
        parts = [self._empty(n).zero_() if each is None else each for each, n in zip(biases, self.widths, strict=True)]
        return torch.cat(parts).to(self.precision.layers)

    def _empty(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=self.precision.layers, device=self.kernels.device)
