"""The patches of accelerate, where it prepares a model for FSDP2 or for DeepSpeed."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import accelerate.accelerator

from dynquant_hf.nn.matrix import PackedMatrix
from dynquant_hf.nn.overriding import overriding
from dynquant_hf.patches import deepspeed
from dynquant_hf.patches.wrap import wrap


def install() -> None:
    wrap(accelerate.accelerator, "fsdp2_prepare_model", _showing_ties)
    wrap(accelerate.accelerator.Accelerator, "_prepare_deepspeed", deepspeed.prepare)


def _showing_ties(original: Callable[..., Any], accelerator: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    """accelerate shards an embedding and a head together only if `weight` is the same object in both."""
    views: dict[int, Any] = {}
    with ExitStack() as undo:
        for layer in model.modules():
            if isinstance(layer, PackedMatrix):
                undo.enter_context(overriding(layer, shared_view=views.setdefault(id(layer.codes), layer.weight)))
        return original(accelerator, model, *args, **kwargs)
