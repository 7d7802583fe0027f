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

# Every operator ends with these arguments.
_WEIGHT = "Tensor codes, Tensor groups, Tensor row_scale, Tensor? col_scale, Tensor? perm, str layout, str backend"
_WEIGHT_ARGUMENTS = 7

# Importing the package afresh (a notebook's autoreload) must not define the operators twice.
_DEFINED = hasattr(torch.ops.dynquant_hf, "matmul")
_OPS = torch.ops.dynquant_hf


def _flatten(weight: PackedWeight, backend: str) -> tuple[Any, ...]:
    tensors = (weight.codes, weight.groups, weight.row_scale, weight.col_scale, weight.perm)
    return (*tensors, weight.layout.signature, backend)


def _declare(name: str, arguments: str, run: Callable[..., Tensor], allocate: Callable[..., Tensor]) -> None:
    """`run(backend, weight, *arguments)` computes; `allocate(layout, codes, *arguments)` is the shape rule."""

    def fake(*args: Any) -> Tensor:
        return allocate(Layout.from_signature(args[-2]), args[-_WEIGHT_ARGUMENTS], *args[:-_WEIGHT_ARGUMENTS])

    def real(*args: Any) -> Tensor:
        *tensors, layout, backend = args[-_WEIGHT_ARGUMENTS:]
        weight = guard.addressable(PackedWeight(Layout.from_signature(layout), *tensors))
        return run(registry.resolve(backend, weight.device), weight, *args[:-_WEIGHT_ARGUMENTS])

    torch.library.define(f"dynquant_hf::{name}", f"({arguments}, {_WEIGHT}) -> Tensor")
    torch.library.impl(f"dynquant_hf::{name}", "CompositeExplicitAutograd", real)
    torch.library.register_fake(f"dynquant_hf::{name}", fake)


def _rows(x: Tensor, features: int, weight: PackedWeight) -> Tensor:
    guard.check_input(x, features, weight.device)
    return guard.contiguous(x).view(-1, features)


def _routing(experts: Tensor, shape: tuple[int, ...], weight: PackedWeight) -> Tensor:
    guard.check_indices("expert index", experts, weight.device)
    if experts.dim() != 2 or experts.shape[: len(shape)] != shape:
        raise ValueError(f"The expert index has shape {list(experts.shape)}; it needs one row for each token.")
    return guard.contiguous(experts.long())


def _shaped(out: Tensor, *shape: int) -> Tensor:
    """Not a view, which autograd would forbid the caller to change in place."""
    return torch.ops.aten._unsafe_view.default(out, shape)


def _dequantize(backend: Backend, weight: PackedWeight, dtype: torch.dtype) -> Tensor:
    guard.check_dtype(dtype)
    return backend.dequantize(weight, 0, weight.layout.rows, dtype)


def _gather(backend: Backend, weight: PackedWeight, rows: Tensor, dtype: torch.dtype) -> Tensor:
    guard.check_dtype(dtype)
    guard.check_indices("row index", rows, weight.device)
    shape = (*rows.shape, weight.layout.in_features)
    if not rows.numel():
        return rows.new_empty(shape, dtype=dtype)
    return _shaped(backend.gather(weight, guard.contiguous(rows.long()).view(-1), dtype), *shape)


def _matmul(backend: Backend, weight: PackedWeight, x: Tensor, bias: Tensor | None, exact: bool) -> Tensor:
    rows, n = _rows(x, weight.layout.in_features, weight), weight.layout.out_features
    if bias is not None:
        guard.check_bias(bias, n, weight.device)
        bias = guard.contiguous(bias.to(x.dtype))
    out = backend.matmul(rows, weight, bias, exact) if len(rows) else x.new_empty(0)
    return _shaped(out, *x.shape[:-1], n)


def _matmul_transposed(backend: Backend, weight: PackedWeight, grad: Tensor) -> Tensor:
    rows = _rows(grad, weight.layout.out_features, weight)
    out = backend.matmul_transposed(rows, weight) if len(rows) else grad.new_empty(0)
    return _shaped(out, *grad.shape[:-1], weight.layout.in_features)


def _expert_matmul(backend: Backend, weight: PackedWeight, x: Tensor, experts: Tensor, exact: bool) -> Tensor:
    rows = _rows(x, weight.layout.in_features, weight)
    experts = _routing(experts, (len(rows),), weight)
    if not experts.numel():
        return x.new_empty(*experts.shape, weight.layout.out_features)
    return _shaped(backend.expert_matmul(rows, experts, weight, exact), *experts.shape, weight.layout.out_features)


def _expert_matmul_transposed(backend: Backend, weight: PackedWeight, grad: Tensor, experts: Tensor) -> Tensor:
    n = weight.layout.out_features
    rows, experts = _rows(grad, n, weight), _routing(experts, grad.shape[:-1], weight)
    if not experts.numel():
        return grad.new_zeros(len(experts), weight.layout.in_features)
    return backend.expert_matmul_transposed(rows.view(*experts.shape, n), experts, weight)


def _differentiate(name: str, gradients: Callable[..., tuple[Tensor | None, ...]], routed: bool = False) -> None:
    """`gradients(ctx, grad, *saved)` gives those of the leading arguments. No input or dense weight is saved."""

    def setup(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[1 : 1 + routed], *inputs[-_WEIGHT_ARGUMENTS:-2])
        ctx.constants, ctx.count = inputs[-2:], len(inputs)

    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        leading = gradients(ctx, grad, *ctx.saved_tensors, *ctx.constants)
        return leading + (None,) * (ctx.count - len(leading))

    torch.library.register_autograd(f"dynquant_hf::{name}", backward, setup_context=setup)


def _matmul_gradients(ctx: Any, grad: Tensor, *weight: Any) -> tuple[Tensor | None, ...]:
    grad_x = _OPS.matmul_transposed(grad, *weight) if ctx.needs_input_grad[0] else None
    return grad_x, grad.reshape(-1, grad.shape[-1]).sum(0) if ctx.needs_input_grad[1] else None


def _register() -> None:
    _declare(
        "dequantize",
        "ScalarType dtype",
        _dequantize,
        lambda layout, codes, dtype: codes.new_empty(layout.rows, layout.in_features, dtype=dtype),
    )
    _declare(
        "gather",
        "Tensor rows, ScalarType dtype",
        _gather,
        lambda layout, codes, rows, dtype: codes.new_empty(*rows.shape, layout.in_features, dtype=dtype),
    )
    _declare(
        "matmul",
        "Tensor x, Tensor? bias, bool exact",
        _matmul,
        lambda layout, _, x, *rest: x.new_empty(*x.shape[:-1], layout.out_features),
    )
    _declare(
        "matmul_transposed",
        "Tensor grad",
        _matmul_transposed,
        lambda layout, _, grad: grad.new_empty(*grad.shape[:-1], layout.in_features),
    )
    _declare(
        "expert_matmul",
        "Tensor x, Tensor experts, bool exact",
        _expert_matmul,
        lambda layout, _, x, experts, exact: x.new_empty(*experts.shape, layout.out_features),
    )
    _declare(
        "expert_matmul_transposed",
        "Tensor grad, Tensor experts",
        _expert_matmul_transposed,
        lambda layout, _, grad, experts: grad.new_empty(experts.shape[0], layout.in_features),
    )
    _differentiate("matmul", _matmul_gradients)
    _differentiate("matmul_transposed", lambda _, grad, *weight: (_OPS.matmul(grad, None, True, *weight),))
    _differentiate("expert_matmul", lambda _, grad, *rest: (_OPS.expert_matmul_transposed(grad, *rest),), routed=True)
    _differentiate(
        "expert_matmul_transposed",
        lambda _, grad, experts, *weight: (_OPS.expert_matmul(grad, experts, True, *weight),),
        routed=True,
    )


if not _DEFINED:
    _register()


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
