"""Describes single layers: projections with their adapters, norms and activations."""

import copy
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from dynquant_hf.format import PackedWeight, affine, trellis
from dynquant_hf.kernels import guard
from dynquant_hf.kernels.step import GATES, MULTIPLE, Gate, LowRank, Matrix, Norm, Unsupported
from dynquant_hf.nn import QuantExperts, QuantLinear

LORA = "peft.tuners.lora.layer"
_TENSOR_NAMES = {**dict.fromkeys(affine.NAMES, affine.TENSOR_NAMES), trellis.NAME: trellis.TENSOR_NAMES}
_known: dict[object, Any] = {}


def readable(tensor: Tensor) -> Tensor:
    """An alias, which keeps the memory alive even if the parameter is given other memory."""
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.dtype not in guard.DTYPES:
        raise Unsupported(f"it has a {type(tensor).__name__} of {tensor.dtype}")
    return guard.contiguous(tensor.detach())


def describe_matrix(layer: Any) -> Matrix:
    kind = type(layer)
    if (kind.__module__, kind.__name__) == (LORA, "Linear"):
        return _adapted(layer)
    weight: PackedWeight | Tensor
    if kind in (QuantLinear, QuantExperts) and layer._buffers.get("dense") is None:
        weight = _packed(layer)
    elif kind in (QuantLinear, nn.Linear):
        weight = readable(layer.weight if kind is nn.Linear else layer.dense)
    else:
        raise Unsupported(f"the fused step does not know the layer {kind.__module__}.{kind.__name__}")
    bias = layer._parameters.get("bias")
    matrix = Matrix(weight, None if bias is None else readable(bias))
    if matrix.shape[1] % MULTIPLE:
        raise Unsupported(f"a layer has {matrix.shape[1]} inputs, which is no multiple of {MULTIPLE}")
    return matrix


def _packed(layer: Any) -> PackedWeight:
    names = _TENSOR_NAMES.get(layer.layout.encoding)
    if names is None or layer.original is not None:
        raise Unsupported(f"the fused step has no kernel for the {layer.layout.encoding} encoding")
    tensors = [None if (tensor := layer._parameters[name]) is None else tensor.detach() for name in names]
    weight = PackedWeight(layer.layout, *tensors)
    return weight if layer.eager.has_checked(layer._parameters.values()) else guard.addressable(weight)


def active_adapters(layer: Any) -> list[str]:
    """The adapters that a PEFT layer adds to its base in a call."""
    if layer.disable_adapters and layer.merged:
        raise Unsupported("a merged adapter is disabled")
    held = () if layer.disable_adapters or layer.merged else layer._modules["lora_A"]._modules
    return [name for name in layer.active_adapters if name in held]


def router_weight(module: Any) -> tuple[nn.Module, Tensor | None]:
    """The router inside any adapters, and its weight with their updates added, as PEFT adds them."""
    if (type(module).__module__, type(module).__name__) != (LORA, "ParamWrapper"):
        return module, module._parameters.get("weight")
    router, weight = router_weight(module.base_layer)
    return router, weight if weight is None else sum(map(module.get_delta_weight, active_adapters(module)), weight)


def _adapted(layer: Any) -> Matrix:
    """Several active adapters become one, of the sum of their ranks."""
    parts = layer._modules
    base, downs, ups = describe_matrix(parts["base_layer"]), parts["lora_A"]._modules, parts["lora_B"]._modules
    bias, updates = base.bias, [base.update] if base.update else []
    for name in active_adapters(layer):
        down, up, scale = downs[name], ups[name], float(layer.scaling[name])
        if name in layer.lora_variant or {type(down), type(up)} != {nn.Linear}:
            raise Unsupported(f"the adapter {name!r} is a variant of LoRA, such as DoRA")
        updates.append(LowRank(readable(down._parameters["weight"]), readable(up._parameters["weight"]), scale))
        if (extra := up._parameters["bias"]) is not None:
            bias = extra.detach().float() * scale + (0 if bias is None else bias)
    if len(updates) > 1:
        a = torch.cat([each.a.float() * each.scale for each in updates])
        updates = [LowRank(a, torch.cat([each.b.float() for each in updates], dim=1), 1.0)]
    return Matrix(base.weight, bias, updates[0] if updates else None)


def describe_norm(module: Any) -> Norm:
    """An RMSNorm of any class, which is told by what it does to a test vector."""
    state = vars(module)
    eps = state.get("variance_epsilon", state.get("eps"))
    plain = isinstance(eps, float) and list(module._parameters) == ["weight"] and not module._buffers
    key = (type(module), type(module).forward, eps)
    if plain and key not in _known:
        _known[key] = _norm_offset(module, eps)
    if not plain or _known[key] is None:
        raise Unsupported(f"its {type(module).__name__} is not a plain RMSNorm")
    return Norm(readable(module._parameters["weight"]), eps, _known[key])


def _norm_offset(module: Any, eps: float) -> float | None:
    """The second row is small enough for `eps` to show."""
    weight, first, second = _noise(3 * module.weight.numel()).view(3, *module.weight.shape)
    trial, x = copy.copy(module), torch.stack([first + 1, second * eps**0.5])
    trial._parameters = {"weight": weight}
    if weight.dim() != 1:
        return None
    found = type(module).forward(trial, x)
    return next((each for each in (0.0, 1.0) if torch.allclose(found, Norm(weight, eps, each)(x), atol=1e-4)), None)


def describe_gate(module: Any) -> Gate:
    """An activation of any class, which is told by its values."""
    plain = not (module._parameters or module._buffers)
    key = (type(module).forward, *(each for each in vars(module).values() if isinstance(each, float | str)))
    if plain and key not in _known:
        x = 4 * _noise(64)
        found = type(module).forward(module, x.clone())
        _known[key] = next((name for name, gate in GATES.items() if torch.dist(found, gate(x)) < 1e-4), None)
    if not plain or _known[key] is None:
        raise Unsupported(f"the fused step does not know the activation {type(module).__name__}")
    return _known[key]


@cache
def _noise(size: int) -> Tensor:
    with torch.inference_mode(False):
        return torch.randn(size, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")
