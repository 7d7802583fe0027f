"""The short way from an eager layer call to its kernel.

Generation and LoRA training are both bound by host time, and the dispatcher with the guard's checks costs more than
the kernel launch. So a weight is checked once, and again only when one of its tensors has moved.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from dynquant_hf.format import PackedWeight
from dynquant_hf.kernels import guard, ops, registry
from dynquant_hf.kernels.backend import Backend, BoundMatmul

_dispatch_modes = torch._C._len_torch_dispatch_stack
_tracing = torch._C._get_tracing_state
_transforming = torch._C._are_functorch_transforms_active

_Tensors = Iterable[Tensor | None]
_Source = Callable[[], tuple[PackedWeight, str]]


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

    def __call__(
        self, x: Tensor, bias: Tensor | None, exact: bool, tensors: _Tensors, source: _Source
    ) -> Tensor | None:
        """The product, or None where the operator must run, be it only to raise.

        `tensors` are the layer's parameters, and `source` gives its weight and its choice of backend.
        """
        if (backend := self._backend_for(x, tensors, source)) is None:
            return None
        if bias is not None:
            if bias.shape != (self.outputs,) or bias.device != self.device:
                return None
            bias = guard.contiguous(bias if bias.dtype is x.dtype else bias.to(x.dtype))
        if (x.requires_grad or (bias is not None and bias.requires_grad)) and torch.is_grad_enabled():
            return _Product.apply(guard.contiguous(x), bias, exact, (backend, source()[0]))
        if exact or self.run is None:
            return _product(backend, source()[0], guard.contiguous(x), bias, exact)
        return self.run(guard.contiguous(x), bias)

    def routed(self, x: Tensor, experts: Tensor, exact: bool, tensors: _Tensors, source: _Source) -> Tensor | None:
        """The same for a bank of experts, where no gradient is needed."""
        if (backend := self._backend_for(x, tensors, source)) is None or (x.requires_grad and torch.is_grad_enabled()):
            return None
        if type(experts) is not Tensor or experts.dtype != torch.int64 or experts.device != self.device:
            return None
        if x.dim() != 2 or experts.dim() != 2 or experts.shape[0] != x.shape[0] or not experts.shape[1]:
            return None
        return backend.expert_matmul(guard.contiguous(x), guard.contiguous(experts), source()[0], exact)

    def _backend_for(self, x: Tensor, tensors: _Tensors, source: _Source) -> Backend | None:
        """None unless `x` is an ordinary tensor that `guard.check_input` would pass, and no tracer is watching."""
        if type(x) is not Tensor or _dispatch_modes() or _tracing() or _transforming():
            return None
        if (key := _addresses(tensors)) != self.key:
            self._bind(*source())
            self.key = key
        shape = x.shape
        fits = shape and shape[-1] == self.features and 0 not in shape
        return self.backend if fits and x.dtype in guard.DTYPES and x.device == self.device else None

    def _bind(self, weight: PackedWeight, backend: str) -> None:
        self.key = self.backend = self.run = None
        self.device, self.features, self.outputs = weight.device, weight.layout.in_features, weight.layout.out_features
        if weight.device.type != "meta" and guard.addressable(weight) is weight:
            self.backend = registry.resolve(backend, weight.device)
            self.run = self.backend.bind(weight) if weight.layout.experts == 1 else None


def _product(backend: Backend, weight: PackedWeight, x: Tensor, bias: Tensor | None, exact: bool) -> Tensor:
    *leading, features = x.shape
    # Detached, so that it is no view, which autograd would forbid the caller to change in place.
    return backend.matmul(x.view(-1, features), weight, bias, exact).view(*leading, -1).detach()


class _Product(torch.autograd.Function):
    """The frozen tensors are not saved but referred to: activation checkpointing runs a hook for each saved one."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, exact: bool, checked: tuple[Backend, PackedWeight]) -> Tensor:
        ctx.checked = backend, weight = checked
        ctx.key = _addresses(weight.tensors().values())
        return _product(backend, weight, x, bias, exact)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (backend, weight), grad_x = ctx.checked, None
        *leading, outputs = grad.shape
        if ctx.needs_input_grad[0]:
            # FSDP gathers the weight afresh for this pass, and a second derivative needs the operator.
            moved = ctx.key != _addresses(weight.tensors().values())
            if moved or torch.is_grad_enabled() or _dispatch_modes() or not torch._C._has_storage(grad):
                grad_x = ops.matmul_transposed(grad, weight, backend.name)
            else:
                grad_x = backend.matmul_transposed(guard.contiguous(grad).view(-1, outputs), weight).view(*leading, -1)
        return grad_x, grad.reshape(-1, outputs).sum(0) if ctx.needs_input_grad[1] else None, None, None
