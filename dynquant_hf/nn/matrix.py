"""A packed layer that stands in for a float one with a `weight`, and can turn back into it.

Layers change class in place, so hooks, aliases and adapters that refer to them stay valid.
"""

import inspect
import math
import warnings
from contextlib import suppress
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from dynquant_hf.format import PackedWeight, grid
from dynquant_hf.nn.packed import PackedModule
from dynquant_hf.nn.view import WeightView


class PackedMatrix(PackedModule):
    """Repacking would erase most of a small update, so a write to `weight` is kept as floats in `dense`.

    If later writes take it back to the packed values (unmerging an adapter), `dense` is dropped again. A write that
    only multiplies by a power of two, as RWKV's do, is exact in the row scales and leaves the layer packed.
    """

    float_class: type[nn.Module]
    #: This buffer holds the weight once it has been written to.
    dense: Tensor | None
    #: This is the nearest that `dense` has been to the packed values.
    drift: float = 0.0
    #: This is set while writes will not be undone, so that they need not start from the very values that were read.
    changes_for_good: bool = False
    #: `overriding` sets this for code that finds ties by identity. A write to it would reach only one of the layers.
    shared_view: Tensor | None = None

    def _hold(self, weight: PackedWeight, dtype: torch.dtype) -> None:
        self._parameters.pop("weight", None)
        self._buffers["dense"] = None
        self.drift = 0.0
        super()._hold(weight, dtype)

    @classmethod
    def take_over(cls, module: nn.Module, weight: PackedWeight) -> "PackedMatrix":
        """Make a float layer, or one of ours, hold `weight`. Its bias stays."""
        packed: Any = module
        if not isinstance(module, PackedMatrix):
            dtype, float_class = module.weight.dtype, type(module)
            _change_class(module, cls._class_for(float_class))
            packed.float_class, packed.float_dtype = float_class, dtype
        packed._hold(weight, packed.float_dtype)
        return packed

    @classmethod
    def _class_for(cls, float_class: type[nn.Module]) -> type["PackedMatrix"]:
        return cls

    @property
    def _is_hf_initialized(self) -> bool:
        """transformers must still initialise a bias that the checkpoint lacks, and a scaled embedding's buffer."""
        held = self.packed.held
        rest = [tensor for name, tensor in (self._parameters | self._buffers).items() if name not in held]
        return all(tensor is None or getattr(tensor, "_is_hf_initialized", False) for tensor in rest)

    @_is_hf_initialized.setter
    def _is_hf_initialized(self, value: bool) -> None:
        vars(self)["_is_hf_initialized"] = value  # for the float class that this may turn back into

    @property
    def weight(self) -> Tensor:
        if torch.compiler.is_compiling():
            return self.read_weight()
        if self.shared_view is not None:
            return self.shared_view
        shape = (self.layout.out_features, self.layout.in_features)
        return WeightView(self, shape, self.float_dtype, self.packed.device)

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "weight":
            super().__setattr__(name, value)
        elif not isinstance(value, WeightView):
            if not isinstance(value, Tensor):
                raise TypeError(f"The weight of {self} must be a tensor, not {type(value).__name__}.")
            self.become_float(value)
        elif isinstance(source := value.owner, PackedMatrix):
            if source.dense is not None:  # some PEFT methods assign a layer its own weight when they unload
                source.become_float()
                if source is not self:
                    self.become_float(source.weight)
            elif source is not self:  # tying
                self._hold(source.packed, self.float_dtype)

    def dequantize(self) -> Tensor:
        """The weight in float32, `[out, in]`."""
        return super().dequantize() if self.dense is None else self.dense.to(torch.float32, copy=True)

    def read_weight(self) -> Tensor:
        if self.loading and self.packed.codes.is_meta:  # an initialiser is looking at an offloaded layer
            return torch.empty(self.layout.rows, self.layout.in_features, dtype=self.float_dtype, device="meta")
        if self.original is not None:
            return self.original[0].to(self.float_dtype)
        return self._decode(self.float_dtype) if self.dense is None else self.dense

    def weight_to_change(self) -> Tensor:
        """Returns a copy. In float32 a sum is rounded only once, which keeps updates below half a step of bfloat16."""
        return self.dequantize() if self.changes_for_good else self.read_weight().clone()

    def write_weight(self, values: Tensor) -> None:
        packed = self._decode(self.float_dtype)
        if values.shape != packed.shape or values.device != packed.device:
            self.become_float(values)
            return
        drift = float(torch.dist(values.float(), packed.float()))
        if self.dense is None:
            if drift == 0 or self._rescale(packed, values):
                return
            _say_float()
            self.drift = drift
        else:
            rounding = max(torch.finfo(self.float_dtype).eps, 1e-6) * float(self.dense.float().norm())
            # Unmerging one of two adapters also comes closer, but no closer than the other had been.
            if drift <= min(rounding, self.drift / 2):
                self.dense, self.drift = None, 0.0
                return
        self.dense, self.drift = values.to(self.float_dtype), min(drift, self.drift)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        """A float weight, such as an embedding that is saved with an adapter, is a write like any other."""
        key = f"{prefix}weight"
        if key in state_dict and f"{prefix}codes" not in state_dict:
            self.load_float(key, state_dict[key])
            held = {prefix + name: tensor for name, tensor in self.packed.tensors().items()}
            held |= {} if self.dense is None else {f"{prefix}dense": self.dense}
            state_dict = {name: tensor for name, tensor in state_dict.items() if name != key} | held
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def load_float(self, key: str, stored: Tensor) -> None:
        """`stored` is the weight as the float class would save it."""
        shape = [self.layout.out_features, self.layout.in_features][:: -1 if self.float_class is Conv1D else 1]
        if list(stored.shape) != shape:
            raise ValueError(
                f"{key} has shape {list(stored.shape)}, but the layer needs {shape}. If tokens were added, call "
                "resize_token_embeddings first."
            )
        weight = stored.detach().T if self.float_class is Conv1D else stored.detach()
        self.write_weight(weight.to(self.packed.device, self.float_dtype, copy=True).contiguous())

    def _rescale(self, packed: Tensor, values: Tensor) -> bool:
        """Make the layer hold `values`, if they are its `packed` ones times a power of two."""
        factor = float(values.abs().max().double() / packed.abs().max().double())
        if self.original is not None or math.frexp(factor)[0] != 0.5 or not torch.equal(values, packed * factor):
            return False
        with torch.inference_mode(False):  # the layer may be trained later
            scales = self.packed.row_scale
            scales.data = grid.encode_bfloat16(grid.decode_bfloat16(scales) * factor)
        return True

    def become_float(self, weight: Tensor | None = None, dtype: torch.dtype | None = None) -> None:
        """Turn back into the float class, with `weight [out, in]` or else the present values."""
        if weight is None:
            dtype = dtype or self.float_dtype
            weight = self._decode(dtype) if self.dense is None else self.dense.to(dtype)
        if self.float_class is Conv1D:
            weight = nn.Parameter(weight.detach().T.contiguous(), weight.requires_grad)
        float_class = self.float_class
        ours = [each for each in type(self).__mro__ if issubclass(each, PackedModule)]
        for name in (*self.packed.held, *(name for each in ours for name in inspect.get_annotations(each))):
            with suppress(AttributeError):  # it was left at its default
                delattr(self, name)
        _change_class(self, float_class)
        self._parameters["weight"] = weight if isinstance(weight, nn.Parameter) else nn.Parameter(weight, False)


@cache  # once a process: Python's own record of warnings shown is wiped whenever a library changes a filter
def _say_float() -> None:
    warnings.warn(
        "Packed layers whose weights are changed, as by merging an adapter, now hold them as floats: nothing is "
        "lost, but they take full size. dynquant_hf.merge_lora merges an adapter into a packed model.",
        stacklevel=1,
    )


def _change_class(module: nn.Module, new_class: type[nn.Module]) -> None:
    module.__class__ = new_class
    if "_old_forward" in vars(module):  # accelerate's device hook keeps the method that it wrapped
        vars(module)["_old_forward"] = new_class.forward.__get__(module)
