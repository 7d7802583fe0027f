"""The norms and gates that stages begin with."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from dynquant_hf.kernels.step import GATES, Gate, Norm
from dynquant_hf.train.nodes import differentiate, no_autocast


def normalise(norm: Norm, x: Tensor) -> Tensor:
    """On a GPU this is one kernel each way, if the weight has the dtype of x and no offset."""
    if norm.weight.dtype == x.dtype and not norm.offset:
        return nn.functional.rms_norm(x, x.shape[-1:], norm.weight, norm.eps)
    return nn.functional.rms_norm(x.float(), x.shape[-1:], norm.weight.float() + norm.offset, norm.eps).to(x.dtype)


def gated(gate: Gate, *inner: Tensor) -> Tensor:
    first, second = inner if len(inner) == 2 else inner[0].chunk(2, -1)
    return GATES[gate](first) * second


def lone_norm(norm: Norm) -> Callable[[Tensor], Tensor]:
    """A norm that no stage follows, and that saves only its input."""
    return partial(_Repeated.apply, partial(normalise, norm))


class _Repeated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        ctx.function = function
        ctx.save_for_backward(x)
        with no_autocast(x):
            return function(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        with no_autocast(grad):
            return None, *differentiate(lambda x: [ctx.function(x)], ctx.saved_tensors, [grad])
