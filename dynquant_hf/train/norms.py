"""A norm that no stage follows, such as that of each head. It saves only its input."""

from typing import Any

import torch
from torch import Tensor

from dynquant_hf.kernels.cuda.training import TrainingKernels, readable
from dynquant_hf.kernels.step import MULTIPLE, Norm
from dynquant_hf.train.nodes import NoAutocast, differentiate, needs_definition
from dynquant_hf.train.stage import normalise


def lone_norm(norm: Norm, kernels: TrainingKernels | None, x: Tensor) -> Tensor:
    fits = kernels and norm.weight.shape == x.shape[-1:] and norm.weight.device == x.device == kernels.device
    return _Norm.apply(norm, kernels if fits and not x.shape[-1] % MULTIPLE else None, x)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, norm: Norm, kernels: TrainingKernels | None, x: Tensor) -> Tensor:
        ctx.norm, ctx.kernels = norm, kernels
        ctx.save_for_backward(x)
        if kernels is None:
            with NoAutocast(x):
                return normalise(norm, x)
        kernels.norm(norm, _rows(x), _rows(out := x.new_empty(x.shape)))
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x,) = ctx.saved_tensors
        if ctx.kernels is None or needs_definition(grad):
            with NoAutocast(x):
                return None, None, *differentiate(lambda each: [normalise(ctx.norm, each)], [x], [grad])
        own, out = grad.clone(memory_format=torch.contiguous_format), x.new_empty(x.shape)
        ctx.kernels.norm_backward(ctx.norm, _rows(x), _rows(own), _rows(out))
        return None, None, out


def _rows(x: Tensor) -> Tensor:
    return readable(x.reshape(-1, x.shape[-1]))
