"""Lets packed layers compute with their original weights for a while, so that one model serves as its own teacher."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from dynquant_hf.nn import QuantExperts
from dynquant_hf.nn.overriding import overriding
from dynquant_hf.nn.packed import autocast_input


def has_fast_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def quick_products(device: torch.device) -> AbstractContextManager[None]:
    """bfloat16 for a float32 model on a CPU that has it. Its rounding is small beside a packed weight's."""
    return torch.autocast("cpu", torch.bfloat16, enabled=device.type == "cpu" and has_fast_bfloat16(device))


@contextmanager
def holding(model: nn.Module, weights: dict[str, Tensor]) -> Iterator[None]:
    """Inside, each named packed layer uses its float `[E, N, K]`, which is on the layer's device."""
    with ExitStack() as undo:
        for name, weight in weights.items():
            layer = model.get_submodule(name)
            if isinstance(layer, QuantExperts):
                undo.enter_context(overriding(layer, forward=partial(_routed_product, weight)))
            else:
                layer.dense = weight[0].to(layer.float_dtype)  # type: ignore[arg-type]
                undo.callback(setattr, layer, "dense", None)
        yield


def _routed_product(weight: Tensor, x: Tensor, experts: Tensor) -> Tensor:
    x = autocast_input(x)
    out = x.new_zeros(*experts.shape, weight.shape[1])
    order = experts.flatten().argsort(stable=True)
    counts = torch.bincount(experts.flatten(), minlength=len(weight)).tolist()
    for matrix, slots in zip(weight, order.split(counts), strict=False):
        out.flatten(0, 1)[slots] = x[slots // experts.shape[1]] @ matrix.to(x.dtype).T
    return out
