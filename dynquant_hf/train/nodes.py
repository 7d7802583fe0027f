"""Stages as autograd nodes: one node for a stage, or one for an MLP that is worked in pieces."""

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from dynquant_hf.kernels.torch_private import has_storage
from dynquant_hf.train.stage import Masks, Stage, saving_in_place


def run_stage(stage: Stage, *inputs: Tensor, values: bool = True) -> tuple[Tensor, ...]:
    return _Stage.apply(stage, values, *inputs, *stage.matrices)


def run_in_pieces(inner: Stage, outer: Stage, x: Tensor, tokens: int, values: bool) -> Tensor:
    """Both stages on at most that many `tokens` at a time. Nothing between the two is kept."""
    return _Pieces.apply((inner, outer, tokens), values, x, *inner.matrices, *outer.matrices)


def needs_definition(grad: Tensor) -> bool:
    """Whether this backward pass is itself differentiated, or batched by `vmap`."""
    return torch.is_grad_enabled() or not has_storage(grad)


def differentiate(
    define: Callable[..., Sequence[Tensor]], tensors: Sequence[Tensor], grads: Sequence[Tensor]
) -> list[Tensor | None]:
    """Autograd's own gradients of `define(*tensors)`."""
    again = torch.is_grad_enabled()
    with torch.enable_grad(), saving_in_place():
        # Each gets an alias, or the gradient of one would include what reaches it through another.
        aliases = [each.view_as(each) for each in tensors]
        pairs = [pair for pair in zip(define(*aliases), grads, strict=True) if pair[0].requires_grad]
    wanted = [each for each in aliases if each.requires_grad]
    outputs, grads = zip(*pairs, strict=True)
    found = iter(torch.autograd.grad(outputs, wanted, grads, create_graph=again))
    return [next(found) if each.requires_grad else None for each in aliases]


class _Stage(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, stage: Stage, values: bool, *tensors: Tensor) -> tuple[Tensor, ...]:
        inputs = tensors[: len(tensors) - len(stage.matrices)]
        with no_autocast(inputs[0]):
            matrices, masks = stage.cast(stage.matrices), stage.draw(inputs[0])
            outputs, lows = stage.forward(inputs, matrices, masks, values)
        ctx.stage = stage
        _save(ctx, inputs, matrices, masks, lows)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        stage, (inputs, matrices, masks, lows) = ctx.stage, _saved(ctx)
        count = len(inputs)

        def define(*tensors: Tensor) -> list[Tensor]:
            return stage.define(tensors[:count], tensors[count:], masks)

        with no_autocast(grads[0]):
            if needs_definition(grads[0]):
                return None, None, *differentiate(define, [*inputs, *stage.matrices], grads)
            to_inputs = any(ctx.needs_input_grad[2 : 2 + count])
            of_inputs, of_matrices = stage.backward(grads, inputs, matrices, masks, lows, to_inputs)
        return None, None, *of_inputs, *of_matrices


class _Pieces(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: tuple[Stage, Stage, int], values: bool, x: Tensor, *_: Tensor) -> Tensor:
        inner, outer, tokens = ctx.plan = plan
        first, second, masks = inner.cast(inner.matrices), outer.cast(outer.matrices), (inner.draw(x), outer.draw(x))
        _save(ctx, [x], first, second, *masks)
        if not values:
            return outer.unknown(x)[0]
        parts = []
        with no_autocast(x):
            for rows, inner_masks, outer_masks in _pieces(len(x), tokens, *masks):
                parts += outer.forward(inner.forward([x[rows]], first, inner_masks)[0], second, outer_masks)[0]
        return torch.cat(parts)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (inner, outer, tokens), ((x,), first, second, *masks) = ctx.plan, _saved(ctx)

        def define(x: Tensor, *matrices: Tensor) -> list[Tensor]:
            return outer.define(inner.define([x], matrices[: len(first)], masks[0]), matrices[len(first) :], masks[1])

        with no_autocast(grad):
            if needs_definition(grad):
                return None, None, *differentiate(define, [x, *inner.matrices, *outer.matrices], [grad])
            to_x, parts = ctx.needs_input_grad[2], []
            totals = [torch.zeros_like(each, dtype=torch.float32) for each in (*first, *second)]
            for rows, inner_masks, outer_masks in _pieces(len(x), tokens, *masks):
                between, lows = inner.forward([x[rows]], first, inner_masks)
                between, of_second = outer.backward([grad[rows]], between, second, outer_masks, None, True)
                of_x, of_first = inner.backward(between, [x[rows]], first, inner_masks, lows, to_x)
                parts += of_x
                for total, part in zip(totals, (*of_first, *of_second), strict=True):
                    total += part
        return None, None, torch.cat(parts) if to_x else None, *totals


def _pieces(count: int, tokens: int, inner: Masks, outer: Masks) -> Iterator[tuple[slice, Masks, Masks]]:
    for rows in (slice(start, start + tokens) for start in range(0, count, tokens)):
        first, second = ([None if mask is None else mask[rows] for mask in masks] for masks in (inner, outer))
        yield rows, first, second


def no_autocast(x: Tensor) -> torch.autocast:
    return torch.autocast(x.device.type, enabled=False)


def _save(ctx: Any, *groups: Sequence[Tensor | None]) -> None:
    ctx.ends = list(accumulate(map(len, groups), initial=0))
    ctx.save_for_backward(*(tensor for group in groups for tensor in group))


def _saved(ctx: Any) -> list[Any]:
    tensors = ctx.saved_tensors
    return [tensors[start:stop] for start, stop in pairwise(ctx.ends)]
