"""Each operation, declared once for torch: its schema, its shape rule and its input gradient.

The functions at the end are what layers call. Under `torch.compile` each becomes one opaque node.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dynquant_hf.format import Layout, PackedWeight
from dynquant_hf.kernels import guard, registry
from dynquant_hf.kernels.backend import Backend
from dynquant_hf.kernels.torch_private import unsafe_view

# Every operator ends with these arguments, whatever the encoding.
_WEIGHT = "Tensor[] tensors, str layout, str backend"

# Importing the package afresh (a notebook's autoreload) must not define the operators twice.
_DEFINED = hasattr(torch.ops.dynquant_hf, "matmul")
_OPS = torch.ops.dynquant_hf

_Run = Callable[..., Tensor]


def _flatten(weight: PackedWeight, backend: str) -> tuple[Any, ...]:
    return [tensor for tensor in weight.held.values() if tensor is not None], weight.layout.signature, backend


def _unflatten(tensors: list[Tensor], signature: str) -> PackedWeight:
    layout = Layout.from_signature(signature)
    return PackedWeight(layout, **dict(zip(layout.tensor_specs(), tensors, strict=True)))


def _operator(arguments: str, allocate: _Run) -> Callable[[_Run], _Run]:
    """Declares `run_NAME(backend, weight, *arguments)` as NAME, with the shape rule `allocate(weight, *arguments)`."""

    def fake(*args: Any) -> Tensor:
        return allocate(_unflatten(*args[-3:-1]), *args[:-3])

    def declare(run: _Run) -> _Run:
        def real(*args: Any) -> Tensor:
            weight = guard.addressable(_unflatten(*args[-3:-1]))
            return run(registry.resolve(args[-1], weight.device, weight.layout), weight, *args[:-3])

        if not _DEFINED:
            name = f"dynquant_hf::{run.__name__.removeprefix('run_')}"
            torch.library.define(name, f"({arguments}, {_WEIGHT}) -> Tensor")
            torch.library.impl(name, "CompositeExplicitAutograd", real)
            torch.library.register_fake(name, fake)
        return run

    return declare


def _routing(experts: Tensor, shape: tuple[int, ...], weight: PackedWeight) -> Tensor:
    if experts.dim() != 2 or experts.shape[: len(shape)] != shape:
        raise ValueError(f"The expert index has shape {list(experts.shape)}; it needs one row for each token.")
    return guard.indices("expert index", experts, weight.device)


@_operator("ScalarType dtype", lambda w, dtype: w.codes.new_empty(w.layout.rows, w.layout.in_features, dtype=dtype))
def run_dequantize(backend: Backend, weight: PackedWeight, dtype: torch.dtype) -> Tensor:
    guard.check_dtype(dtype)
    return backend.dequantize(weight, 0, weight.layout.rows, dtype)


@_operator("Tensor rows, ScalarType dtype", lambda w, i, to: i.new_empty(*i.shape, w.layout.in_features, dtype=to))
def run_gather(backend: Backend, weight: PackedWeight, rows: Tensor, dtype: torch.dtype) -> Tensor:
    guard.check_dtype(dtype)
    flat = guard.indices("row index", rows, weight.device).view(-1)
    out = backend.gather(weight, flat, dtype) if len(flat) else rows.new_empty(0, dtype=dtype)
    return unsafe_view(out, (*rows.shape, weight.layout.in_features))


@_operator("Tensor x, Tensor? bias, bool exact", lambda w, x, *_: x.new_empty(*x.shape[:-1], w.layout.out_features))
def run_matmul(backend: Backend, weight: PackedWeight, x: Tensor, bias: Tensor | None, exact: bool) -> Tensor:
    n, k = weight.layout.out_features, weight.layout.in_features
    rows = guard.activation(x, k, weight.device).view(-1, k)
    bias = None if bias is None else guard.bias_for(x, bias, n)
    return unsafe_view(backend.matmul(rows, weight, bias, exact) if x.numel() else x.new_empty(0), (*x.shape[:-1], n))


@_operator("Tensor grad", lambda w, grad: grad.new_empty(*grad.shape[:-1], w.layout.in_features))
def run_matmul_transposed(backend: Backend, weight: PackedWeight, grad: Tensor, exact: bool = True) -> Tensor:
    n, k = weight.layout.out_features, weight.layout.in_features
    rows = guard.activation(grad, n, weight.device).view(-1, n)
    multiply = backend.matmul_transposed if exact else backend._rounded_transposed
    out = multiply(rows, weight) if grad.numel() else grad.new_empty(0)
    return unsafe_view(out, (*grad.shape[:-1], k))


@_operator("Tensor x, Tensor experts, bool exact", lambda w, x, i, _: x.new_empty(*i.shape, w.layout.out_features))
def run_expert_matmul(backend: Backend, weight: PackedWeight, x: Tensor, experts: Tensor, exact: bool) -> Tensor:
    n, k = weight.layout.out_features, weight.layout.in_features
    rows = guard.activation(x, k, weight.device).view(-1, k)
    experts = _routing(experts, rows.shape[:1], weight)
    out = backend.expert_matmul(rows, experts, weight, exact) if experts.numel() else x.new_empty(0)
    return unsafe_view(out, (*experts.shape, n))


@_operator("Tensor grad, Tensor experts", lambda w, grad, i: grad.new_empty(i.shape[0], w.layout.in_features))
def run_expert_matmul_transposed(backend: Backend, weight: PackedWeight, grad: Tensor, experts: Tensor) -> Tensor:
    n = weight.layout.out_features
    grad, experts = guard.activation(grad, n, weight.device), _routing(experts, grad.shape[:-1], weight)
    if not experts.numel():
        return grad.new_zeros(len(experts), weight.layout.in_features)
    return backend.expert_matmul_transposed(grad.view(*experts.shape, n), experts, weight)


def matmul_gradients(ctx: Any, grad: Tensor, transposed: _Run) -> tuple[Tensor | None, ...]:
    """The gradients of `x` and `bias`, for the operator and the eager path. `transposed(grad)` is `grad @ W`."""
    grad_x = transposed(grad) if ctx.needs_input_grad[0] else None
    return grad_x, grad.reshape(-1, grad.shape[-1]).sum(0) if ctx.needs_input_grad[1] else None


def _differentiate(name: str, adjoint: str, *constants: Any, routed: bool = False) -> None:
    """The input gradient of `name` is the operator `adjoint`. Neither the input nor a float weight is saved."""

    def setup(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[1 : 1 + routed], *inputs[-3])
        ctx.own, ctx.names = len(inputs) - 3, inputs[-2:]

    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        saved = ctx.saved_tensors

        def transposed(grad: Tensor) -> Tensor:
            return getattr(_OPS, adjoint)(grad, *saved[:routed], *constants, list(saved[routed:]), *ctx.names)

        leading = matmul_gradients(ctx, grad, transposed) if name == "matmul" else (transposed(grad),)
        return *leading, *[None] * (ctx.own - len(leading)), [None] * len(saved[routed:]), None, None

    torch.library.register_autograd(f"dynquant_hf::{name}", backward, setup_context=setup)


if not _DEFINED:
    _differentiate("matmul", "matmul_transposed")
    _differentiate("matmul_transposed", "matmul", None, True)
    _differentiate("expert_matmul", "expert_matmul_transposed", routed=True)
    _differentiate("expert_matmul_transposed", "expert_matmul", True, routed=True)


def dequantize(weight: PackedWeight, dtype: torch.dtype = torch.float32, backend: str = "auto") -> Tensor:
    """The whole weight, `[experts * N, K]`."""
    return _OPS.dequantize.default(dtype, *_flatten(weight, backend))


def gather(weight: PackedWeight, rows: Tensor, dtype: torch.dtype, backend: str = "auto") -> Tensor:
    """The rows with the given indices, `[*rows.shape, K]`."""
    guard.check_device("row index", rows, weight.device)
    return _OPS.gather.default(rows, dtype, *_flatten(weight, backend))


def matmul(
    x: Tensor, weight: PackedWeight, bias: Tensor | None = None, backend: str = "auto", exact: bool = False
) -> Tensor:
    """`x @ W.T + bias` for x `[..., K]`. With `exact`, no backend rounds activations to integers."""
    guard.check_device("input", x, weight.device)
    if bias is not None:
        guard.check_device("bias", bias, weight.device)
    return _OPS.matmul.default(x, bias, exact, *_flatten(weight, backend))


def matmul_transposed(grad: Tensor, weight: PackedWeight, backend: str = "auto") -> Tensor:
    """`grad @ W` for grad `[..., N]`."""
    guard.check_device("gradient", grad, weight.device)
    return _OPS.matmul_transposed.default(grad, *_flatten(weight, backend))


def expert_matmul(
    x: Tensor, experts: Tensor, weight: PackedWeight, backend: str = "auto", exact: bool = False
) -> Tensor:
    """`out[t, s] = x[t] @ W[experts[t, s]].T`, for x `[T, K]` and experts `[T, S]`."""
    guard.check_device("input", x, weight.device)
    guard.check_device("expert index", experts, weight.device)
    return _OPS.expert_matmul.default(x, experts, exact, *_flatten(weight, backend))
