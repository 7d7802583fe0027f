"""Lets packed layers compute with their original weights for a while, so that one model serves as its own teacher."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn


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
            layer: Any = model.get_submodule(name)
            undo.enter_context(layer.computing_with(weight))
        yield
