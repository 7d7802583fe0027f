"""Lets FSDP2 shard packed tensors. Only packed modules are treated differently here.

torch 2.11 makes each shard a trainable Parameter before freezing it, which raises for integers, and it casts
integers to the dtype of a mixed-precision policy. torch 2.13 handles integer parameters itself.
"""

import sys
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import accelerate.accelerator
import torch
from torch import nn

from dynquant_hf.format import TENSOR_NAMES
from dynquant_hf.nn import PackedModule
from dynquant_hf.nn.matrix import PackedMatrix
from dynquant_hf.nn.surgery import packed_modules
from dynquant_hf.patches.peft import wrap


def install() -> None:
    wrap(accelerate.accelerator, "fsdp2_prepare_model", _showing_ties)
    if torch.__version__ < "2.13" and torch.distributed.is_available():
        from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam  # some builds of torch lack it

        wrap(FSDPParam, "_init_sharded_param", _making_frozen_parameters)
        wrap(FSDPParam, "to_sharded_post_forward", _making_frozen_parameters)
        wrap(FSDPParam, "init_dtype_attrs", _keeping_dtype)


def _showing_ties(original: Callable[..., Any], accelerator: Any, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """accelerate shards an embedding and a head together only if `weight` is the same object in both."""
    layers = [layer for layer in packed_modules(model).values() if isinstance(layer, PackedMatrix)]
    views: dict[int, Any] = {}
    try:
        for layer in layers:
            vars(layer)["shared_view"] = views.setdefault(id(layer.codes), layer.weight)
        return original(accelerator, model, *args, **kwargs)
    finally:
        for layer in layers:
            vars(layer).pop("shared_view", None)


def _is_packed(shard: Any) -> bool:
    return isinstance(shard._module_info.module, PackedModule) and shard._module_info.param_name in TENSOR_NAMES


def _making_frozen_parameters(original: Callable[..., None], shard: Any, *args: Any, **kwargs: Any) -> None:
    names = vars(sys.modules[type(shard).__module__])
    if _is_packed(shard):
        names["nn"] = SimpleNamespace(**vars(nn) | {"Parameter": partial(nn.Parameter, requires_grad=False)})
    try:
        original(shard, *args, **kwargs)
    finally:
        names["nn"] = nn


def _keeping_dtype(original: Callable[..., None], shard: Any, *args: Any, **kwargs: Any) -> None:
    original(shard, *args, **kwargs)
    if _is_packed(shard):
        shard.param_dtype = None
