"""transformers' loss of a causal language model, without a float32 copy of all the logits."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.loss.loss_utils import ForCausalLMLoss

from dynquant_hf.kernels import registry
from dynquant_hf.kernels.cuda import CudaBackend
from dynquant_hf.kernels.cuda.training import TrainingKernels, training_kernels
from dynquant_hf.kernels.guard import DTYPES
from dynquant_hf.kernels.torch_private import keeping_graph, lazy_clone
from dynquant_hf.nn import PackedModule
from dynquant_hf.train.nodes import differentiate, needs_definition
from dynquant_hf.train.padding import IGNORED

#: Without the CUDA kernels, about this many logits are in float32 at a time.
PIECE = 2**23


class _Native(NamedTuple):
    kernels: TrainingKernels
    losses: Tensor
    totals: Tensor


def causal_loss(
    logits: Tensor,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = IGNORED,
    shift_labels: Tensor | None = None,
    *,
    kernels: TrainingKernels | None = None,
    **kwargs: Any,
) -> Tensor:
    if type(logits) is not Tensor:  # such as logits that are sharded
        return ForCausalLMLoss(logits, labels, vocab_size, num_items_in_batch, ignore_index, shift_labels, **kwargs)
    if shift_labels is None:
        shift_labels = nn.functional.pad(labels[..., 1:], (0, 1), value=ignore_index)
    targets = shift_labels.flatten().to(logits.device).contiguous()
    rows, native = logits.reshape(-1, vocab_size).contiguous(), None
    if len(rows) != len(targets):
        raise ValueError(f"There are logits for {len(rows)} positions, but labels for {len(targets)}.")
    count = (targets != ignore_index).sum() if num_items_in_batch is None else num_items_in_batch
    if (
        kernels
        and rows.device == kernels.device
        and rows.dtype in DTYPES
        and targets.dtype == torch.int64
        and len(rows)
    ):
        # This comes before the clone, because taking an address would end the sharing.
        native = _Native(kernels, *kernels.loss(rows, targets, ignore_index))
    return _SummedLoss.apply(_own_copy(rows), targets, ignore_index, native) / (
        count.to(rows.device) if torch.is_tensor(count) else count
    )


def kernels_of(model: nn.Module) -> TrainingKernels | None:
    """Those that the model's first packed layer runs on, if any."""
    layer = next(each for each in model.modules() if isinstance(each, PackedModule))
    device = layer.codes.device
    runs = device.type == "cuda" and type(registry.resolve(layer.backend_choice, device)) is CudaBackend
    return training_kernels(device) if runs else None


def _own_copy(logits: Tensor) -> Tensor:
    """torch ends the sharing of a lazy clone with a copy on the default stream, which does not wait for another."""
    is_aside = logits.is_cuda and torch.cuda.current_stream(logits.device) != torch.cuda.default_stream(logits.device)
    return logits.clone() if is_aside else lazy_clone(logits)


def _summed(logits: Tensor, targets: Tensor, ignored: int) -> Tensor:
    return nn.functional.cross_entropy(logits.float(), targets, ignore_index=ignored, reduction="sum")


def _pieces(*tensors: Tensor) -> Any:
    return zip(*(each.split(max(1, PIECE // tensors[0].shape[1])) for each in tensors), strict=True)


class _SummedLoss(torch.autograd.Function):
    """The gradient overwrites the logits. They are a lazy clone, so a caller who still has them keeps theirs."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor, ignored: int, native: _Native | None) -> Tensor:
        ctx.save_for_backward(logits, targets)
        ctx.ignored, ctx.native = ignored, native
        if native is None:
            return torch.stack([_summed(rows, part, ignored) for rows, part in _pieces(logits, targets)]).sum()
        return native.losses.sum()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        logits, targets = ctx.saved_tensors
        if needs_definition(grad):
            return (
                *differentiate(lambda each: [_summed(each, targets, ctx.ignored)], [logits], [grad]),
                None,
                None,
                None,
            )
        out = torch.empty_like(logits) if keeping_graph() else logits.detach()
        if (native := ctx.native) is not None:
            native.kernels.loss_backward(logits, targets, ctx.ignored, native.totals, grad, out)
            return out, None, None, None
        counted = (targets != ctx.ignored)[:, None]
        weights = torch.where(counted, grad, 0)
        for piece, columns, weight, part in _pieces(logits, targets[:, None] * counted, weights, out):
            part.copy_(piece.softmax(1, dtype=torch.float32).mul_(weight).scatter_add_(1, columns, -weight))
        return out, None, None, None
