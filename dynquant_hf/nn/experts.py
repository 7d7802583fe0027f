"""A packed bank of experts, and the forward pass that transformers runs around it."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from dynquant_hf.format import PackedWeight
from dynquant_hf.kernels import ops
from dynquant_hf.kernels.backend import routes
from dynquant_hf.kernels.eager import EagerMatmul
from dynquant_hf.nn.packed import PackedModule, autocast_input, needs_exact
from dynquant_hf.nn.routed import Update, routed_update, tile
from dynquant_hf.solve.fit import fit_alone

IMPLEMENTATION = "dynquant_hf"
_NOT_A_TENSOR = f"Packed experts run only with model.set_experts_implementation({IMPLEMENTATION!r})."


class QuantExperts(PackedModule):
    """A quantized bank of experts, which replaces a fused 3-D parameter such as `gate_up_proj` in a model.

    Make one with `QuantExperts.from_weights(weights, bits=4)`, and call it with inputs and their experts' indices.
    """

    _is_hf_initialized = True  # the parent's `_init_weights` takes this module for its parameter
    #: Adapters that PEFT has merged. They are applied beside the packed weights, because repacking would erase them.
    merged: tuple[Update, ...] = ()

    def __init__(self, weight: PackedWeight, dtype: torch.dtype = torch.float32) -> None:
        """Wraps a bank that is already packed. `dtype` is that of the float weights which it stands for."""
        super().__init__()
        self._hold(weight, dtype)
        self.eager = EagerMatmul()

    @classmethod
    def from_weights(cls, weights: Tensor, bits: int = 4, group_size: int = 64) -> "QuantExperts":
        """Returns a quantized copy of `weights [experts, out, in]`, with the options of `QuantLinear.from_linear`."""
        if weights.dim() != 3:
            raise ValueError(f"from_weights takes a tensor [experts, out, in], not {list(weights.shape)}.")
        fit = fit_alone(weights.detach(), bits, group_size)
        bank = cls(fit.weight, weights.dtype)
        bank.fit_error = fit.error
        return bank

    def forward(self, x: Tensor, experts: Tensor) -> Tensor:
        """x `[tokens, in]` through each of its `experts [tokens, slots]`, giving `[tokens, slots, out]`."""
        x, exact = autocast_input(x), needs_exact(self, x)
        if self.original is not None:
            return _routed_product(x, experts, self.original)
        out = None
        if not torch.compiler.is_compiling():
            out = self.eager.routed(x, experts, exact, self._parameters.values(), self._kernel_arguments)
        if out is None:
            out = ops.expert_matmul(x, experts, self.packed, self.backend_choice, exact)
        for update in self.merged if experts.numel() else ():
            out = out + routed_update(x, tile(experts, self.layout.experts), update).view_as(out)
        return out

    def dequantize(self) -> Tensor:
        """The weights in float32, `[experts, out, in]`."""
        return self.decode_bank(torch.float32)

    def decode_bank(self, dtype: torch.dtype) -> Tensor:
        merged = self.merged if self.original is None else ()
        weights = self._decode(torch.float32 if merged else dtype).unflatten(0, (self.layout.experts, -1))
        for update in merged:
            update.add_to(weights)
        return weights.to(dtype)

    def __getitem__(self, index: Any) -> Tensor:
        raise TypeError(_NOT_A_TENSOR)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if not hasattr(Tensor, name):
                raise
        raise AttributeError(f"{type(self).__name__} is not a tensor, and has no {name}. {_NOT_A_TENSOR}")

    def extra_repr(self) -> str:
        return f"experts={self.layout.experts}, {super().extra_repr()}"


def _routed_product(x: Tensor, experts: Tensor, weight: Tensor) -> Tensor:
    out = x.new_zeros(*experts.shape, weight.shape[1])
    for expert, tokens, slots in routes(experts, len(weight)):
        out[tokens, slots] = x[tokens] @ weight[expert].to(x.dtype).T
    return out


def bank_names(module: nn.Module) -> tuple[str, ...]:
    """The attributes that hold a module's banks, if it runs through transformers' experts registry."""
    if not all(hasattr(module, flag) for flag in ("has_gate", "has_bias", "is_transposed", "_apply_gate")):
        return ()
    names = ("gate_up_proj" if module.has_gate else "up_proj", "down_proj")
    banks = [getattr(module, name, None) for name in names]
    known = all(isinstance(bank, QuantExperts) or (isinstance(bank, Tensor) and bank.dim() == 3) for bank in banks)
    return names if known else ()


def _experts_forward(
    self: Any,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    updates: Mapping[str, tuple[Update, ...]] | None = None,
) -> Tensor:
    """`updates` are those of adapters, by the names of their banks."""
    if not isinstance(getattr(self, "down_proj", None), QuantExperts):  # a layer that was left float
        return ALL_EXPERTS_FUNCTIONS["grouped_mm"](self, hidden_states, top_k_index, top_k_weights)
    updates = updates or {}
    is_adapted = top_k_index.numel() and any(len(each) for each in updates.values())
    tiles = tile(top_k_index, self.down_proj.layout.experts) if is_adapted else None

    def project(name: str, x: Tensor, experts: Tensor) -> Tensor:
        out = getattr(self, name)(x, experts).flatten(0, 1)
        if tiles is not None:
            for update in updates.get(name, ()):
                out = out + routed_update(x.to(out.dtype), tiles, update)
        return out + getattr(self, f"{name}_bias")[experts.flatten()].to(out.dtype) if self.has_bias else out

    if self.has_gate:
        inner = self._apply_gate(project("gate_up_proj", hidden_states, top_k_index))
    else:
        inner = self.act_fn(project("up_proj", hidden_states, top_k_index))
    out = project("down_proj", inner, top_k_index.reshape(-1, 1))
    if getattr(self, "has_post_expert_norm", False):
        out = self._apply_post_expert_norm(out, top_k_index.flatten())
    return (out.unflatten(0, top_k_index.shape) * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)


ALL_EXPERTS_FUNCTIONS.register(IMPLEMENTATION, _experts_forward)
