"""Stages as autograd nodes: one node for a stage, and one for the two stages of an MLP."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dynquant_hf.kernels.torch_private import has_storage, version_of
from dynquant_hf.train.stage import Masks, Stage, saving_in_place


class Mlp(NamedTuple):
    inner: Stage
    outer: Stage
    #: Work on so many tokens at a time, and compute what lies between the stages again. None keeps it.
    tokens: int | None = None
    #: Without them the output is NaN, so that a reader cannot go unnoticed.
    values: bool = True


def run_stage(stage: Stage, x: Tensor) -> tuple[Tensor, ...]:
    return _Stage.apply(stage, x, *stage.matrices)


def run_mlp(mlp: Mlp, x: Tensor) -> Tensor:
    return _Mlp.apply(mlp, x, *mlp.inner.matrices, *mlp.outer.matrices)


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


class NoAutocast:
    """torch's own context takes as long as several launches, and empties the cache of cast weights."""

    def __init__(self, x: Tensor) -> None:
        self.device = x.device.type

    def __enter__(self) -> None:
        self.was_enabled = torch.is_autocast_enabled(self.device)
        torch.set_autocast_enabled(self.device, False)

    def __exit__(self, *_: object) -> None:
        torch.set_autocast_enabled(self.device, self.was_enabled)


class _Stage(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, stage: Stage, x: Tensor, *matrices: Tensor) -> tuple[Tensor, ...]:
        rows = _flat(x)
        with NoAutocast(x):
            masks = stage.draw(rows)
            outputs = stage.forward([rows], stage.prepare(), masks)
        ctx.stage = stage
        _save(ctx, matrices, [x], masks)
        return tuple([_shaped(each, x) for each in outputs])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        stage, ((x,), masks), rows = ctx.stage, _saved(ctx), [_flat(each) for each in grads]

        def define(x: Tensor, *matrices: Tensor) -> list[Tensor]:
            return stage.define([_flat(x)], matrices, masks)

        with NoAutocast(x):
            if needs_definition(grads[0]):
                return None, *differentiate(define, [x, *stage.matrices], rows)
            (of_x,), of_matrices = stage.backward(rows, [_flat(x)], stage.prepare(), masks, ctx.needs_input_grad[1])
        return None, None if of_x is None else _shaped(of_x, x), *of_matrices


class _Mlp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, mlp: Mlp, x: Tensor, *matrices: Tensor) -> Tensor:
        (inner, outer, tokens, values), rows, ctx.mlp = mlp, _flat(x), mlp
        masks = inner.draw(rows), outer.draw(rows)
        between: Sequence[Tensor] = ()
        parts: list[Tensor] = []
        with NoAutocast(x):
            if tokens is None:
                between = inner.forward([rows], inner.prepare(), masks[0])
                (output,) = outer.forward(between, outer.prepare(), masks[1])
            elif values:
                first, second = inner.prepare(), outer.prepare()
                for (piece,), inner_masks, outer_masks in _pieces(tokens, [rows], *masks):
                    parts += outer.forward(inner.forward([piece], first, inner_masks), second, outer_masks)
                del first, second
                output = _joined(parts)
            else:
                nan = x.new_full((1, 1), torch.nan, dtype=outer.precision.layers)
                output = nan.expand(rows.shape[0], outer.layers[0].base.out_features)
        _save(ctx, matrices, [x], between, *masks)
        return _shaped(output, x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (inner, outer, tokens, _), ((x,), kept, *masks) = ctx.mlp, _saved(ctx)

        def define(x: Tensor, *matrices: Tensor) -> list[Tensor]:
            count = len(inner.matrices)
            return outer.define(inner.define([_flat(x)], matrices[:count], masks[0]), matrices[count:], masks[1])

        with NoAutocast(x):
            if needs_definition(grad):
                return None, *differentiate(define, [x, *inner.matrices, *outer.matrices], [_flat(grad)])
            to_x, first, second, totals = ctx.needs_input_grad[1], inner.prepare(), outer.prepare(), None
            parts: list[Tensor] = []
            for (piece, part), inner_masks, outer_masks in _pieces(tokens, [_flat(x), _flat(grad)], *masks):
                between = kept or inner.forward([piece], first, inner_masks)
                between, of_second = outer.backward([part], between, second, outer_masks, True, not kept)
                of_x, of_first = inner.backward(between, [piece], first, inner_masks, to_x)
                parts, found = [*parts, *of_x], [*of_first, *of_second]
                totals = found if totals is None else [a.float().add_(b) for a, b in zip(totals, found, strict=True)]
                del between
        return None, _shaped(_joined(parts), x) if to_x else None, *(totals or ())


def _pieces(tokens: int | None, tensors: list[Tensor], *masks: Masks) -> Iterator[Any]:
    """The same rows of `tensors`, and of each stage's masks."""
    groups, count = (tensors, *masks), tensors[0].shape[0]
    if tokens is None or count <= tokens:
        yield groups
        return
    for start in range(0, count, tokens):
        yield [[None if each is None else each[start : start + tokens] for each in group] for group in groups]


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _flat(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1])  # `vmap` in a backward pass has no rule for `flatten`


def _shaped(rows: Tensor, like: Tensor) -> Tensor:
    return rows.view(*like.shape[:-1], rows.shape[1])


def _save(ctx: Any, matrices: Sequence[Tensor], *groups: Sequence[Tensor | None]) -> None:
    """The adapters are not saved but referred to: checkpointing runs several hooks for each saved tensor."""
    ctx.matrices, ctx.versions = matrices, [version_of(each) for each in matrices]
    ctx.ends = list(accumulate(map(len, groups), initial=0))
    ctx.save_for_backward(*[tensor for group in groups for tensor in group])


def _saved(ctx: Any) -> list[Any]:
    if ctx.versions != [version_of(each) for each in ctx.matrices]:
        warnings.warn(
            "A LoRA adapter was written to between a forward pass and its backward pass, which uses its present "
            "values. If they differ, the gradients are wrong: call optimizer.step() after backward().",
            stacklevel=1,
        )
    tensors = ctx.saved_tensors
    return [tensors[start:stop] for start, stop in pairwise(ctx.ends)]
