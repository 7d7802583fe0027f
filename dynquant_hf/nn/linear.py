"""The packed linear layer."""

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from transformers.pytorch_utils import Conv1D

from dynquant_hf.format import PackedWeight
from dynquant_hf.kernels import ops
from dynquant_hf.kernels.eager import EagerMatmul
from dynquant_hf.kernels.torch_private import autocasting
from dynquant_hf.nn.matrix import PackedMatrix
from dynquant_hf.nn.packed import autocast_input, needs_exact, packed_weight
from dynquant_hf.solve.fit import fit_alone

_CAST_WEIGHTS = 2**23


class QuantLinear(PackedMatrix, nn.Linear):  # type: ignore[override]
    """An `nn.Linear` whose weight is quantized and frozen. PEFT adapts it, and gradients reach its input and bias.

    Make one with `QuantLinear.from_linear(linear, bits=4)`. `bits`, `group_size`, `nbytes`, `fit_error` and `backend`
    describe it, and `dequantize()` returns its weight as floats.
    """

    eager: EagerMatmul

    def __init__(self, weight: PackedWeight, bias: Tensor | None = None, dtype: torch.dtype = torch.float32) -> None:
        """Wraps a weight that is already packed. `dtype` is that of the float weight which it stands for."""
        nn.Module.__init__(self)
        self.float_class = nn.Linear
        self._hold(weight, dtype)
        self.register_parameter("bias", None if bias is None else nn.Parameter(bias.detach(), bias.requires_grad))

    @classmethod
    def from_linear(cls, linear: nn.Module, bits: int = 4, group_size: int = 64) -> "QuantLinear":
        """Returns a quantized copy of an `nn.Linear` or a `Conv1D`, fitted without calibration data.

        `bits` is 2, 3, 4, 5, 6 or 8. `group_size` weights share a scale: 32, 64, 128, or -1 for a whole row.
        """
        if not isinstance(linear, nn.Linear | Conv1D):
            raise TypeError(f"from_linear takes an nn.Linear or a Conv1D, not {type(linear).__name__}.")
        weight = linear.dequantize() if isinstance(linear, QuantLinear) else linear.weight.detach()
        fit = fit_alone((weight.T if isinstance(linear, Conv1D) else weight)[None], bits, group_size)
        layer = cls(fit.weight, None if linear.bias is None else linear.bias.clone(), linear.weight.dtype)
        layer.fit_error = fit.error
        return layer.train(linear.training)

    def _hold(self, weight: PackedWeight, dtype: torch.dtype) -> None:
        if weight.layout.experts != 1:
            raise ValueError(f"a linear layer holds one matrix, not experts={weight.layout.experts}.")
        super()._hold(weight, dtype)
        self.in_features, self.out_features = weight.layout.in_features, weight.layout.out_features
        self.eager = EagerMatmul()

    def forward(self, input: Tensor) -> Tensor:
        # The dictionaries are read directly: nn.Module's attribute lookup is slow enough to show in tokens per second.
        parameters = self._parameters
        bias = parameters["bias"]
        if self.original is not None:
            return _float_product(autocast_input(input), self.original[0], bias)
        if self._buffers["dense"] is not None:
            return nn.functional.linear(
                input, self.read_weight().to(input.dtype), None if bias is None else bias.to(input.dtype)
            )
        compiling, exact = is_compiling(), needs_exact(self, input)
        x = autocast_input(input) if compiling or autocasting() else input
        out = None if compiling else self.eager(x, bias, exact, parameters.values(), self._kernel_arguments)
        if out is not None:
            return out
        return ops.matmul(x, packed_weight(self), bias, self.backend_choice, exact)

    def reset_parameters(self) -> None:
        raise RuntimeError("A packed layer cannot be initialised afresh; dequantize the model first.")


def _float_product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """A weight of another dtype is cast a slab at a time: a whole head in float32 can outweigh the packed model."""
    rows = len(weight) if weight.dtype == x.dtype else max(1, _CAST_WEIGHTS // weight.shape[1])
    parts = [nn.functional.linear(x, slab.to(x.dtype)) for slab in weight.split(rows)]
    out = parts[0] if len(parts) == 1 else torch.cat(parts, -1)
    return out if bias is None else out + bias.to(out.dtype)
