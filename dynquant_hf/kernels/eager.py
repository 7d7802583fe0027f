"""The short way from an eager layer call to its kernel.

Token-by-token generation is bound by host time, and the dispatcher with the guard's checks costs more than the
kernel launch. So a weight is checked once, and again only when one of its tensors has moved.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from dynquant_hf.format import PackedWeight
from dynquant_hf.kernels import guard, registry
from dynquant_hf.kernels.backend import BoundMatmul

_dispatch_modes = torch._C._len_torch_dispatch_stack
_tracing = torch._C._get_tracing_state
_autocasting = torch._C._is_any_autocast_enabled


class EagerMatmul:
    """One layer's bound kernel. Copies and pickles start unbound."""

    __slots__ = ("device", "features", "key", "outputs", "run")

    def __init__(self) -> None:
        self.key: list[Any] | None = None
        self.run: BoundMatmul | None = None
        self.device = torch.device("meta")
        self.features = self.outputs = 0

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return EagerMatmul, ()

    def __call__(
        self,
        x: Tensor,
        bias: Tensor | None,
        tensors: Iterable[Tensor | None],
        source: Callable[[], tuple[PackedWeight, str]],
    ) -> Tensor | None:
        """The product without gradient, or None where the operator must run, be it only to raise."""
        if type(x) is not Tensor or _dispatch_modes() or _tracing() or _autocasting():
            return None
        key = [(tensor.data_ptr(), tensor.nbytes) for tensor in tensors if tensor is not None]
        if key != self.key:
            self._bind(*source())
            self.key = key
        run, shape, dtype = self.run, x.shape, x.dtype
        if run is None or not shape or shape[-1] != self.features or 0 in shape:
            return None
        if dtype not in guard.DTYPES or x.device != self.device:
            return None
        if bias is not None:
            if bias.dtype != dtype or bias.shape != (self.outputs,) or bias.device != self.device:
                return None
            bias = guard.dense(bias)
        return run(guard.dense(x), bias)

    def _bind(self, weight: PackedWeight, backend: str) -> None:
        self.key = self.run = None
        self.device, self.features, self.outputs = weight.device, weight.layout.in_features, weight.layout.out_features
        if weight.device.type != "meta" and guard.addressable(weight) is weight:
            self.run = registry.resolve(backend, weight.device).bind(weight)
