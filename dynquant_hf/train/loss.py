"""transformers' loss of a causal language model, without a float32 copy of all the logits."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.loss.loss_utils import ForCausalLMLoss

from dynquant_hf.kernels.torch_private import lazy_clone
from dynquant_hf.train.nodes import differentiate, needs_definition
from dynquant_hf.train.padding import IGNORED

#: About this many logits are in float32 at a time.
PIECE = 2**23


def causal_loss(
    logits: Tensor,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = IGNORED,
    shift_labels: Tensor | None = None,
    **kwargs: Any,
) -> Tensor:
    if type(logits) is not Tensor:  # such as logits that are sharded
        return ForCausalLMLoss(logits, labels, vocab_size, num_items_in_batch, ignore_index, shift_labels, **kwargs)
    if shift_labels is None:
        shift_labels = nn.functional.pad(labels[..., 1:], (0, 1), value=ignore_index)
    targets = shift_labels.flatten().to(logits.device)
    rows = lazy_clone(logits).reshape(-1, vocab_size)  # the caller may change the logits before the backward pass
    if len(rows) != len(targets):
        raise ValueError(f"There are logits for {len(rows)} positions, but labels for {len(targets)}.")
    count = (targets != ignore_index).sum() if num_items_in_batch is None else num_items_in_batch
    return _SummedLoss.apply(rows, targets, ignore_index) / (count.to(rows.device) if torch.is_tensor(count) else count)


def _summed(logits: Tensor, targets: Tensor, ignored: int) -> Tensor:
    return nn.functional.cross_entropy(logits.float(), targets, ignore_index=ignored, reduction="sum")


def _pieces(*tensors: Tensor) -> Any:
    return zip(*(each.split(max(1, PIECE // tensors[0].shape[1])) for each in tensors), strict=True)


class _SummedLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor, ignored: int) -> Tensor:
        ctx.save_for_backward(logits, targets)
        ctx.ignored = ignored
        return torch.stack([_summed(rows, part, ignored) for rows, part in _pieces(logits, targets)]).sum()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        logits, targets = ctx.saved_tensors
        if needs_definition(grad):
            return *differentiate(lambda each: [_summed(each, targets, ctx.ignored)], [logits], [grad]), None, None
        counted = (targets != ctx.ignored)[:, None]
        weights, out = torch.where(counted, grad, 0), torch.empty_like(logits)
        for piece, columns, weight, part in _pieces(logits, targets[:, None] * counted, weights, out):
            part.copy_(piece.softmax(1, dtype=torch.float32).mul_(weight).scatter_add_(1, columns, -weight))
        return out, None, None
