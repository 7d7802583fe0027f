"""What every packed layer has: frozen integer Parameters, a layout and a backend."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from dynquant_hf.format import ENCODINGS, Layout, PackedWeight, trellis
from dynquant_hf.kernels import ops, registry
from dynquant_hf.nn.naming import naming
from dynquant_hf.nn.overriding import overriding


class PackedModule(nn.Module):
    """A layer's state is what its classes annotate. All of it is removed when the layer turns float again."""

    layout: Layout
    #: Under tensor parallelism this describes the rank's part, which is what the tensors hold during a call.
    local_layout: Layout | None
    #: The dtype of the float weight that this stands for. It follows `.to(dtype)`; the packed tensors do not.
    float_dtype: torch.dtype
    backend_choice: str = "auto"
    #: The relative error of the fit that made the weight, if known.
    fit_error: float | None = None
    #: A probe clears this while it runs, because its statistics are far coarser than rounded activations.
    exact_for_gradients: bool = True
    #: This is set while the model loads, when a write to the weight can only come from an initialiser.
    loading: bool = False
    #: The float weight `[experts, out, in]` that the layer computes with inside `computing_with`.
    original: Tensor | None = None

    def _hold(self, weight: PackedWeight, dtype: torch.dtype) -> None:
        """The tensors become parameters, because buffers are not offloaded, sharded or tied."""
        weight.check_shapes()
        for name in self.packed.held.keys() - weight.held.keys() if hasattr(self, "layout") else ():
            del self._parameters[name]  # the weight before had another encoding
        self.layout, self.local_layout, self.float_dtype = weight.layout, None, dtype
        for name, tensor in weight.held.items():
            if tensor is not None and not isinstance(tensor, nn.Parameter):
                tensor = nn.Parameter(tensor, requires_grad=False)
            self._parameters[name] = tensor

    @property
    def packed(self) -> PackedWeight:
        return packed_weight(self)

    @property
    def bits(self) -> int:
        return self.layout.bits

    @property
    def group_size(self) -> int:
        return self.layout.group_size

    @property
    def nbytes(self) -> int:
        """Bytes of all packed tensors; a bias is not counted."""
        return self.layout.nbytes

    @property
    def backend(self) -> str:
        """The name of the backend that runs this layer where it now is."""
        offloaded_to = getattr(getattr(self, "_hf_hook", None), "execution_device", None)
        device = offloaded_to if self.packed.codes.is_meta and offloaded_to is not None else self.packed.device
        return registry.resolve(self.backend_choice, torch.device(device), self.layout).name

    def dequantize(self) -> Tensor:
        """The weight in float32, `[out, in]`."""
        return self._decode(torch.float32)

    def computing_with(self, original: Tensor) -> AbstractContextManager[None]:
        """Inside this context the layer uses the float weight `[experts, out, in]`, which must be on its device."""
        shape = [self.layout.experts, self.layout.out_features, self.layout.in_features]
        if list(original.shape) != shape:
            raise ValueError(f"{self} needs a float weight of shape {shape}, not {list(original.shape)}.")
        return overriding(self, original=original)

    def _decode(self, dtype: torch.dtype) -> Tensor:
        if self.original is not None:
            return self.original.flatten(0, 1).to(dtype, copy=True)
        if self.packed.codes.is_meta:
            raise RuntimeError(
                f"The weight of {self} is offloaded, so it can be read only during the layer's own call. "
                "Load the model without CPU or disk offload."
            )
        return ops.dequantize(self.packed, dtype, self.backend_choice)

    def _kernel_arguments(self) -> tuple[PackedWeight, str]:
        return packed_weight(self), self.backend_choice

    def extra_repr(self) -> str:
        names = (
            "in_features",
            "out_features",
            "bits",
            "encoding" if self.layout.encoding == trellis.NAME else "group_size",
        )
        return ", ".join(f"{name}={getattr(self.layout, name)}" for name in names)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        self.float_dtype = fn(torch.empty(0, dtype=self.float_dtype)).dtype
        if fn(torch.empty(0, dtype=torch.int32)).dtype != torch.int32:
            raise TypeError("Module.type() would destroy packed weights; use .to(dtype), which leaves them alone.")
        return super()._apply(fn, recurse)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        """`copy_` would cast a tensor of another dtype, and nothing else would look at the values."""
        given = {name: state_dict[prefix + name] for name in self.layout.tensor_specs() if prefix + name in state_dict}
        if given and all(type(tensor) in (Tensor, nn.Parameter) and not tensor.is_meta for tensor in given.values()):
            with naming(f"Cannot load {prefix.rstrip('.') or type(self).__name__}"):
                if missing := self.layout.tensor_specs().keys() - given.keys():
                    raise ValueError(f"{sorted(missing)} must be loaded together with {sorted(given)}.")
                weight = PackedWeight(self.layout, **given)
                weight.check_shapes()
                weight.check_values()
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


# These are functions because a method would add guards that compiled code checks for every layer at every token.
def packed_weight(layer: PackedModule) -> PackedWeight:
    layout = layer.local_layout or layer.layout
    return PackedWeight(layout, *map(layer._parameters.get, ENCODINGS[layout.encoding].TENSOR_NAMES))


def needs_exact(layer: PackedModule, x: Tensor) -> bool:
    """Training never sees rounded activations, even in a pass without gradients such as DPO's reference."""
    return (layer.training or (x.requires_grad and torch.is_grad_enabled())) and layer.exact_for_gradients


def autocast_input(x: Tensor) -> Tensor:
    """Our operators are unknown to autocast, so layers cast for it."""
    device = x.device.type
    if device != "meta" and torch.is_autocast_enabled(device) and x.dtype != torch.float64:
        return x.to(torch.get_autocast_dtype(device))
    return x
