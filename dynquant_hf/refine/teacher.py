"""Lets packed layers compute with their original weights for a while, so that one model serves as its own teacher."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn


@contextmanager
def holding(model: nn.Module, weights: dict[str, Tensor]) -> Iterator[None]:
    """Inside, each named packed layer uses its float `[E, N, K]`, which is on the layer's device."""
    with ExitStack() as undo:
        for name, weight in weights.items():
            layer: Any = model.get_submodule(name)
            undo.enter_context(layer.computing_with(weight))
        yield
