"""Lets FSDP2 shard packed tensors. Only packed modules are treated differently here.

torch 2.11 makes each shard a trainable Parameter before freezing it, which raises for integers, and it casts
integers to the dtype of a mixed-precision policy. torch 2.13 handles integer parameters itself.
"""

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
from dynquant_hf.patches.wrap import wrap


def install() -> None:
    if torch.__version__ < "2.13" and torch.distributed.is_available():
        from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam  # some builds of torch lack it

        wrap(FSDPParam, "_init_sharded_param", _making_frozen_parameters)
        wrap(FSDPParam, "to_sharded_post_forward", _making_frozen_parameters)
        wrap(FSDPParam, "init_dtype_attrs", _keeping_dtype)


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
