"""Lets FSDP2 shard packed tensors, and explains why FSDP1 cannot. Only packed modules are treated differently.

torch 2.11 makes each shard a trainable Parameter before freezing it, which raises for integers, and it casts
integers to the dtype of a mixed-precision policy. torch 2.13 handles integer parameters itself.
"""

import inspect
import sys
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from dynquant_hf.format import TENSOR_NAMES
from dynquant_hf.nn import PackedModule
from dynquant_hf.nn.overriding import overriding
from dynquant_hf.nn.surgery import packed_modules
from dynquant_hf.patches.wrap import wrap


def install() -> None:
    if not torch.distributed.is_available():  # some builds of torch lack it
        return
    from torch.distributed.fsdp import FullyShardedDataParallel
    from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam

    wrap(FullyShardedDataParallel, "__init__", _refusing_to_flatten)
    if torch.__version__ < "2.13":
        wrap(FSDPParam, "_init_sharded_param", _making_frozen_parameters)
        wrap(FSDPParam, "to_sharded_post_forward", _making_frozen_parameters)
        wrap(FSDPParam, "init_dtype_attrs", _keeping_dtype)


def _refusing_to_flatten(
    original: Callable[..., None], wrapper: Any, module: nn.Module, *args: Any, **kwargs: Any
) -> None:
    """FSDP1 would fail part of the way through the model, without saying which tensors it means or what to do."""
    if layers := packed_modules(module):
        call = inspect.signature(original).bind(wrapper, module, *args, **kwargs)
        ignored: list[Any] = [each for each in module.modules() if hasattr(each, "_fsdp_wrapped_module")]
        for option in ("ignored_modules", "ignored_states"):
            if call.arguments.get(option) is not None:
                call.arguments[option] = list(call.arguments[option])  # it may be a generator
                ignored += call.arguments[option]
        whole = {id(t) for each in ignored for t in (each.parameters() if isinstance(each, nn.Module) else [each])}
        for name, layer in layers.items():
            if id(layer.codes) not in whole:
                raise ValueError(
                    f"FSDP1 shards only float parameters, and {name or 'this layer'} is packed as integers. Use FSDP2: "
                    "fsdp_config={'version': 2} in TrainingArguments, fsdp_version=2 in accelerate, or torch's "
                    "fully_shard."
                )
        return original(*call.args, **call.kwargs)
    return original(wrapper, module, *args, **kwargs)


def _is_packed(shard: Any) -> bool:
    return isinstance(shard._module_info.module, PackedModule) and shard._module_info.param_name in TENSOR_NAMES


def _making_frozen_parameters(original: Callable[..., None], shard: Any, *args: Any, **kwargs: Any) -> None:
    frozen = SimpleNamespace(**vars(nn) | {"Parameter": partial(nn.Parameter, requires_grad=False)})
    with overriding(sys.modules[type(shard).__module__], nn=frozen if _is_packed(shard) else nn):
        original(shard, *args, **kwargs)


def _keeping_dtype(original: Callable[..., None], shard: Any, *args: Any, **kwargs: Any) -> None:
    original(shard, *args, **kwargs)
    if _is_packed(shard):
        shard.param_dtype = None
