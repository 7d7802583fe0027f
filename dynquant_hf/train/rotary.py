"""Rotary positions in one launch for queries and one for keys, inside the attention's own code."""

from collections.abc import Callable
from functools import cache, partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from dynquant_hf.kernels.cuda.training import TrainingKernels, readable
from dynquant_hf.kernels.guard import contiguous
from dynquant_hf.kernels.step import MULTIPLE
from dynquant_hf.train.nodes import differentiate, needs_definition

_NAME = "apply_rotary_pos_emb"
# These rename arguments for callers from other files, and choose the Hub's kernel for the function that we replace.
_IDLE_DECORATORS = ("transformers.utils.deprecation", "kernels.")


def attention_code(block: Any, kernels: TrainingKernels | None) -> Callable[..., Any]:
    """The `forward` function of the block's attention or, with kernels, a copy that calls them for its positions."""
    forward = type(block.self_attn).forward
    if kernels is None or type(block).__module__ != forward.__module__:
        return forward
    inner = _unwrapped(forward)
    calls_it = _NAME in inner.__code__.co_names and _NAME in inner.__globals__
    return _with_rotary(inner, inner.__globals__[_NAME], kernels) if calls_it else forward


def _unwrapped(forward: Any) -> Any:
    while hasattr(forward, "__wrapped__") and forward.__globals__["__name__"].startswith(_IDLE_DECORATORS):
        forward = forward.__wrapped__
    return forward


@cache
def _with_rotary(forward: Any, own: Callable[..., Any], kernels: TrainingKernels) -> Callable[..., Any]:
    names = _Names(forward.__globals__)
    names[_NAME] = partial(_rotate, own, kernels)
    copy = FunctionType(forward.__code__, names, forward.__name__, forward.__defaults__, forward.__closure__)
    copy.__kwdefaults__ = forward.__kwdefaults__
    return copy


class _Names(dict[str, Any]):
    """Globals that follow those of a module, so that a later patch of one is seen."""

    def __init__(self, module: dict[str, Any]) -> None:
        super().__init__(__builtins__=module["__builtins__"], __name__=module["__name__"])
        self.module = module

    def __missing__(self, name: str) -> Any:
        return self.module[name]


def _rotate(
    own: Callable[..., Any],
    kernels: TrainingKernels,
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    *more: Any,
    **named: Any,
) -> Any:
    if more or named or not _fit(q, k, cos, sin, kernels) or not _agrees(own, kernels, q.shape[3], cos.shape[2]):
        return own(q, k, cos, sin, *more, **named)
    return _Rotary.apply(own, kernels, q, k, contiguous(cos), contiguous(sin))


def _fit(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, kernels: TrainingKernels) -> bool:
    if (q.dim(), k.dim(), cos.dim()) != (4, 4, 3) or cos.requires_grad or sin.requires_grad:
        return False
    (batch, _, length, size), (count, angles, turned) = q.shape, cos.shape
    agree = k.shape == (batch, k.shape[1], length, size) and sin.shape == cos.shape and angles == length
    whole = turned <= size and not size % MULTIPLE and not turned % (2 * MULTIPLE)
    return agree and whole and count in (1, batch) and cos.device == sin.device == kernels.device


@cache
def _agrees(own: Callable[..., Any], kernels: TrainingKernels, size: int, turned: int) -> bool:
    """Whether the model's function pairs the values as the kernel does."""
    generator = torch.Generator().manual_seed(0)
    x, angles = (
        torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(kernels.device)
        for shape in ((1, 2, 3, size), (1, 3, turned // 2))
    )
    cos, sin = (each.repeat(1, 1, 2) for each in (angles.cos(), angles.sin()))
    found = kernels.rotate(x, cos, sin, False)
    return all(each.shape == x.shape and torch.allclose(each, found, atol=1e-4) for each in own(x, x.clone(), cos, sin))


class _Rotary(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, own: Any, kernels: TrainingKernels, q: Tensor, k: Tensor, *angles: Tensor) -> Any:
        (cos, sin), ctx.own, ctx.kernels, ctx.angles = angles, own, kernels, angles
        return kernels.rotate(readable(q), cos, sin, False), kernels.rotate(readable(k), cos, sin, False)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        if needs_definition(grads[0]):  # the function is linear, so any input serves
            inputs = [ctx.angles[0].new_zeros(each.shape, dtype=each.dtype, requires_grad=True) for each in grads]
            return None, None, *differentiate(lambda q, k: ctx.own(q, k, *ctx.angles), inputs, grads), None, None
        return None, None, *[ctx.kernels.rotate(readable(each), *ctx.angles, True) for each in grads], None, None
