"""The short way from an eager layer call to its kernel.

Generation and LoRA training are both bound by host time, and the dispatcher with the guard's checks costs more than
the kernel launch. So a weight is checked once, and again only when one of its tensors has moved.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dynquant_hf.format import PackedWeight
from dynquant_hf.kernels import guard, ops, registry
from dynquant_hf.kernels.backend import Backend, BoundMatmul
from dynquant_hf.kernels.torch_private import dispatch_modes, has_storage, tracing, transforming

_Tensors = Iterable[Tensor | None]
_Source = Callable[[], tuple[PackedWeight, str]]
_EXACT_GRADIENTS = ContextVar("exact_gradients", default=True)


@contextmanager
def rounding_gradients() -> Iterator[None]:
    """A backward pass that runs inside, in this thread, may be as rough as one in bfloat16."""
    previous = _EXACT_GRADIENTS.set(False)
    try:
        yield
    finally:
        _EXACT_GRADIENTS.reset(previous)


def _addresses(tensors: _Tensors) -> list[tuple[int, int]]:
    return [(tensor.data_ptr(), tensor.nbytes) for tensor in tensors if tensor is not None]


class EagerMatmul:
    """One layer's checked weight. It keeps no tensor, and copies and pickles start unbound."""

    __slots__ = ("backend", "device", "features", "key", "outputs", "run")

    def __init__(self) -> None:
        self.key: list[tuple[int, int]] | None = None
        self.backend: Backend | None = None
        self.run: BoundMatmul | None = None
        self.device = torch.device("meta")
        self.features = self.outputs = 0

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return EagerMatmul, ()

    def has_checked(self, tensors: _Tensors) -> bool:
        """Whether the last call found that kernels can read these very tensors in place."""
        return self.backend is not None and _addresses(tensors) == self.key

    def __call__(
        self, x: Tensor, bias: Tensor | None, exact: bool, tensors: _Tensors, source: _Source
    ) -> Tensor | None:
        """The product, or None where the operator must run.

        `tensors` are the layer's parameters, and `source` gives its weight and its choice of backend.
        """
        if (backend := self.backend_for(x, tensors, source)) is None:
            return None
        if (x.requires_grad or (bias is not None and bias.requires_grad)) and torch.is_grad_enabled():
            return _Product.apply(x, bias, exact, (backend, source()[0]))
        if exact or self.run is None or not x.numel():
            return ops.run_matmul(backend, source()[0], x, bias, exact)
        x = guard.activation(x, self.features, self.device)
        return self.run(x, None if bias is None else guard.bias_for(x, bias, self.outputs))

    def routed(self, x: Tensor, experts: Tensor, exact: bool, tensors: _Tensors, source: _Source) -> Tensor | None:
        """The same for a bank of experts, where no gradient is needed."""
        backend = self.backend_for(x, tensors, source)
        if backend is None or type(experts) is not Tensor or (x.requires_grad and torch.is_grad_enabled()):
            return None
        return ops.run_expert_matmul(backend, source()[0], x, experts, exact)

    def backend_for(self, x: Tensor, tensors: _Tensors, source: _Source) -> Backend | None:
        """None unless `x` is an ordinary tensor, no tracer is watching, and kernels can read the weight in place."""
        if type(x) is not Tensor or dispatch_modes() or tracing() or transforming():
            return None
        if (key := _addresses(tensors)) != self.key:
            self._bind(*source())
            self.key = key
        return self.backend

    def _bind(self, weight: PackedWeight, backend: str) -> None:
        self.key = self.backend = self.run = None
        self.device, self.features, self.outputs = weight.device, weight.layout.in_features, weight.layout.out_features
        if weight.device.type != "meta" and guard.addressable(weight) is weight:
            self.backend = registry.resolve(backend, weight.device, weight.layout)
            self.run = self.backend.bind(weight) if weight.layout.experts == 1 else None


class _Product(torch.autograd.Function):
    """The frozen tensors are not saved but referred to: activation checkpointing runs a hook for each saved one."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, exact: bool, checked: tuple[Backend, PackedWeight]) -> Tensor:
        ctx.checked = backend, weight = checked
        ctx.key = _addresses(weight.held.values())
        return ops.run_matmul(backend, weight, x, bias, exact)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        backend, weight = ctx.checked
        # FSDP gathers the weight afresh for this pass, and a second derivative needs the operator.
        moved = ctx.key != _addresses(weight.held.values())
        if moved or torch.is_grad_enabled() or dispatch_modes() or not has_storage(grad):
            transposed = partial(ops.matmul_transposed, weight=weight, backend=backend.name)
        else:
            transposed = partial(ops.run_matmul_transposed, backend, weight, exact=_EXACT_GRADIENTS.get())
        return *ops.matmul_gradients(ctx, grad, transposed), None, None
