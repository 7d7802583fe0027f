"""A packed bank as the float parameter that it replaced, for code that asks for its shape, dtype or device."""

from dataclasses import dataclass

from torch import Tensor

from dynquant_hf.nn.experts import QuantExperts
from dynquant_hf.nn.view import WeightView


def bank_view(bank: QuantExperts, transposed: bool) -> Tensor:
    """It has no storage, decodes when it is read, and raises when it is written to."""
    experts, n, k = bank.layout.experts, bank.layout.out_features, bank.layout.in_features
    shape = (experts, k, n) if transposed else (experts, n, k)
    return WeightView(_ReadOnly(bank, transposed), shape, bank.float_dtype, bank.packed.device)


@dataclass
class _ReadOnly:
    bank: QuantExperts
    transposed: bool
    loading: bool = False

    def read_weight(self) -> Tensor:
        weight = self.bank.decode_bank(self.bank.float_dtype)
        return weight.mT.contiguous() if self.transposed else weight

    def weight_to_change(self) -> Tensor:
        return self.read_weight()

    def write_weight(self, values: Tensor) -> None:
        raise RuntimeError(f"The weights of {self.bank} cannot be written to. Call model.dequantize() first.")
