"""The arithmetic of a stage: a norm, a gate or nothing, whose result goes through a few adapted layers.

The backward pass computes that beginning again, so a stage saves only its inputs.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from dynquant_hf.blocks.trained import Adapter, Linear
from dynquant_hf.kernels.backend import has_fast_bfloat16
from dynquant_hf.kernels.step import GATES, Gate, Norm
from dynquant_hf.train import frozen

#: For each adapter, which of its inputs dropout keeps, as bool `[tokens, K]`; None if it keeps all.
Masks = Sequence[Tensor | None]
First = Norm | Gate | None


class Precision(NamedTuple):
    #: That of a layer's input and output.
    layers: torch.dtype
    adapters: torch.dtype

    @classmethod
    def of(cls, x: Tensor) -> "Precision":
        """Adapters are applied in 16 bits, unless the device is slow at that or no loss scale protects float16."""
        autocast = torch.is_autocast_enabled(x.device.type)
        dtype = torch.get_autocast_dtype(x.device.type) if autocast else x.dtype
        narrow = has_fast_bfloat16(x.device) if dtype == torch.bfloat16 else autocast
        return cls(dtype, dtype if narrow else torch.float32)


class Stage:
    """Inputs and outputs are `[tokens, features]`. Run every method with autocast off."""

    def __init__(self, first: First, layers: Sequence[Linear], precision: Precision) -> None:
        self.first, self.layers, self.precision = first, layers, precision
        #: Each adapter with the index of its layer.
        self.adapters = [(index, adapter) for index, layer in enumerate(layers) for adapter in layer.adapters]
        #: A and B of each adapter in turn. Every list of matrices or of their gradients has this order.
        self.matrices = [matrix for _, adapter in self.adapters for matrix in (adapter.a, adapter.b)]

    def draw(self, like: Tensor) -> Masks:
        return [
            like.new_empty((len(like), each.a.shape[1]), dtype=torch.bool).bernoulli_(1 - each.dropout)
            if each.dropout
            else None
            for _, each in self.adapters
        ]

    def define(self, inputs: Sequence[Tensor], matrices: Sequence[Tensor], masks: Masks) -> list[Tensor]:
        """The outputs in ordinary operations, which autograd can differentiate any number of times."""
        x = self._input(inputs)
        outputs = [frozen.define(layer.base, x) for layer in self.layers]
        for index, scale, a, b, mask in self._each([each.to(self.precision.adapters) for each in matrices], masks):
            outputs[index] = (outputs[index] + kept(x.to(a.dtype), mask) @ a.T @ b.T * scale).to(x.dtype)
        return outputs

    def prepare(self) -> Sequence[Tensor]:
        """The operands of `forward` and `backward`, which serve for any number of calls."""
        return [matrix.to(self.precision.adapters) for matrix in self.matrices]

    def forward(self, inputs: Sequence[Tensor], operands: Sequence[Tensor], masks: Masks) -> Sequence[Tensor]:
        x = self._input(inputs)
        outputs = [frozen.forward(layer.base, x) for layer in self.layers]
        x = x.to(self.precision.adapters) if self.adapters else x
        for index, scale, a, b, mask in self._each(operands, masks):
            _add_product(outputs[index], nn.functional.linear(kept(x, mask), a), b.T, scale)
        return outputs

    def backward(
        self,
        grads: Sequence[Tensor],
        inputs: Sequence[Tensor],
        operands: Sequence[Tensor],
        masks: Masks,
        to_inputs: bool,
        may_overwrite: bool = False,
    ) -> tuple[Sequence[Tensor | None], list[Tensor]]:
        """The gradients of the inputs and of the matrices. The former may take the memory of the inputs, if allowed."""
        with torch.enable_grad(), saving_in_place():
            inputs = [each.detach().requires_grad_(to_inputs) for each in inputs]
            first = self._input(inputs)
        total = None
        for layer, grad in zip(self.layers, grads, strict=True) if to_inputs else ():
            part = frozen.backward(layer.base, grad)
            total = part if total is None else total.add_(part)
        found = []
        for index, scale, a, b, mask in self._each(operands, masks):
            x, grad = kept(first.detach().to(a.dtype), mask), grads[index].to(a.dtype)
            back = _product(grad, b, scale)
            found += [back.T @ x, _product(grad.T, x @ a.T, scale)]
            if total is not None and mask is None:
                _add_product(total, back, a, 1.0)
            elif total is not None:
                total.addcmul_(back @ a, mask)
        if total is None:
            return [None] * len(inputs), found
        return [total] if first is inputs[0] else torch.autograd.grad(first, inputs, total), found

    def _input(self, inputs: Sequence[Tensor]) -> Tensor:
        x = inputs[0]
        if isinstance(self.first, Norm):
            x = normalise(self.first, x)
        elif self.first is not None:
            first, second = inputs if len(inputs) == 2 else x.chunk(2, -1)
            x = GATES[self.first](first) * second
        return x.to(self.precision.layers)

    def _each(self, matrices: Sequence[Tensor], masks: Masks) -> Iterator[tuple[int, float, Tensor, Tensor, Any]]:
        for (index, adapter), a, b, mask in zip(self.adapters, matrices[::2], matrices[1::2], masks, strict=True):
            yield index, scale_of(adapter), a, b, mask


def normalise(norm: Norm, x: Tensor) -> Tensor:
    if norm.weight.dtype == x.dtype and not norm.offset:
        return nn.functional.rms_norm(x, x.shape[-1:], norm.weight, norm.eps)
    return nn.functional.rms_norm(x.float(), x.shape[-1:], norm.weight.float() + norm.offset, norm.eps).to(x.dtype)


def saving_in_place() -> saved_tensors_hooks:
    """Hides a short-lived graph from outer hooks, which would offload its tensors or count them in a checkpoint."""
    return saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)


def scale_of(adapter: Adapter) -> float:
    return adapter.scale / (1 - adapter.dropout) if adapter.dropout < 1 else 0.0


def kept(x: Tensor, mask: Tensor | None) -> Tensor:
    return x if mask is None else x * mask


def _product(left: Tensor, right: Tensor, scale: float) -> Tensor:
    """The scale is applied before the sum is rounded, and takes no launch of its own."""
    return left.new_empty(len(left), right.shape[1]).addmm_(left, right, beta=0, alpha=scale)


def _add_product(total: Tensor, left: Tensor, right: Tensor, scale: float) -> None:
    if total.dtype == left.dtype:
        total.addmm_(left, right, alpha=scale)
    else:
        total.add_(left @ right, alpha=scale)
