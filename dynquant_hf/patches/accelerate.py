"""The patches of accelerate, where it prepares a model for FSDP2, for DeepSpeed or for mixed precision."""

from collections.abc import Callable
from contextlib import ExitStack
from contextvars import ContextVar
from typing import Any

import accelerate.accelerator
import accelerate.utils.operations
import torch

from dynquant_hf.nn.matrix import PackedMatrix
from dynquant_hf.nn.overriding import overriding
from dynquant_hf.patches import deepspeed
from dynquant_hf.patches.wrap import wrap

#: Whether the caller of the model in progress reads nothing but the loss.
only_loss_is_read = ContextVar("only_loss_is_read", default=False)


def install() -> None:
    wrap(accelerate.utils.operations, "convert_to_fp32", _sparing_logits)
    wrap(accelerate.accelerator, "fsdp2_prepare_model", _showing_ties)
    wrap(accelerate.accelerator.Accelerator, "_prepare_deepspeed", deepspeed.prepare)


def _sparing_logits(original: Callable[..., Any], tensor: Any) -> Any:
    """Under mixed precision accelerate copies every output to float32, and the logits can outweigh the model."""
    loss = tensor.get("loss") if not torch.compiler.is_compiling() and isinstance(tensor, dict) else None
    return tensor if getattr(loss, "dtype", None) == torch.float32 and only_loss_is_read.get() else original(tensor)


def _showing_ties(original: Callable[..., Any], accelerator: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    """accelerate shards an embedding and a head together only if `weight` is the same object in both."""
    views: dict[int, Any] = {}
    with ExitStack() as undo:
        for layer in model.modules():
            if isinstance(layer, PackedMatrix):
                undo.enter_context(overriding(layer, shared_view=views.setdefault(id(layer.codes), layer.weight)))
        return original(accelerator, model, *args, **kwargs)
