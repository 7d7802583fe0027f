"""The packed linear layer."""

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from transformers.pytorch_utils import Conv1D

from dynquant_hf.format import TENSOR_NAMES, PackedWeight
from dynquant_hf.kernels import ops
from dynquant_hf.kernels.eager import EagerMatmul
from dynquant_hf.nn.matrix import PackedMatrix
from dynquant_hf.nn.packed import autocast_input
from dynquant_hf.solve.fit import fit_alone

_autocasting = torch._C._is_any_autocast_enabled


class QuantLinear(PackedMatrix, nn.Linear):  # type: ignore[override]
    """`nn.Linear` over a packed weight. It is a subclass so that stock PEFT adapts it."""

    eager: EagerMatmul

    def __init__(self, weight: PackedWeight, bias: Tensor | None = None, dtype: torch.dtype = torch.float32) -> None:
        nn.Module.__init__(self)
        self.float_class = nn.Linear
        self._hold(weight, dtype)
        self.register_parameter("bias", None if bias is None else nn.Parameter(bias.detach(), bias.requires_grad))

    @classmethod
    def from_linear(cls, linear: nn.Module, bits: int = 4, group_size: int = 64) -> "QuantLinear":
        """A packed copy of an `nn.Linear` or a `Conv1D`, fitted from its weights alone."""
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
        if self._buffers["dense"] is not None or self.original is not None:
            return nn.functional.linear(
                input, self.read_weight().to(input.dtype), None if bias is None else bias.to(input.dtype)
            )
        if is_compiling():
            # Each method or property used here would add guards that are checked for every layer at every token.
            weight = PackedWeight(self.local_layout or self.layout, *map(parameters.get, TENSOR_NAMES))  # type: ignore[arg-type]
            x, exact = autocast_input(input), torch.is_grad_enabled() and (input.requires_grad or self.training)
        else:
            x, exact = autocast_input(input) if _autocasting() else input, self._needs_exact(input)
            if (out := self.eager(x, bias, exact, parameters.values(), self._kernel_arguments)) is not None:
                return out
            weight = self.packed
        return ops.matmul(x, weight, None if bias is None else bias.to(x.dtype), self.backend_choice, exact)

    def reset_parameters(self) -> None:
        raise RuntimeError("A packed layer cannot be initialised afresh; dequantize the model first.")
