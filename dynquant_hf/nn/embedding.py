"""The packed embedding table."""

import copy
from functools import cache
from typing import Any

from torch import Tensor, nn

from dynquant_hf.kernels import ops
from dynquant_hf.nn.matrix import PackedMatrix
from dynquant_hf.solve.fit import fit_alone


class QuantEmbedding(PackedMatrix, nn.Embedding):  # type: ignore[override]
    """An `nn.Embedding` whose table is quantized and frozen. Only the rows that are looked up are decoded.

    Make one with `QuantEmbedding.from_embedding(embedding, bits=4)`. It describes itself as `QuantLinear` does.
    """

    def __init__(self) -> None:
        raise TypeError("Make a QuantEmbedding with QuantEmbedding.from_embedding.")

    @classmethod
    def from_embedding(cls, embedding: nn.Embedding, bits: int = 4, group_size: int = 64) -> "QuantEmbedding":
        """Returns a quantized copy, with the options of `QuantLinear.from_linear`. A subclass keeps its behaviour."""
        if not isinstance(embedding, nn.Embedding):
            raise TypeError(f"from_embedding takes an nn.Embedding, not {type(embedding).__name__}.")
        if embedding.max_norm is not None:
            raise ValueError(f"max_norm={embedding.max_norm} rewrites the table as it runs; keep this one float.")
        weight = embedding.dequantize() if isinstance(embedding, QuantEmbedding) else embedding.weight.detach()
        fit = fit_alone(weight[None], bits, group_size)
        layer: Any = cls.take_over(copy.deepcopy(embedding, {id(embedding.weight): embedding.weight}), fit.weight)
        layer.fit_error = fit.error
        return layer

    @classmethod
    def _class_for(cls, float_class: type) -> type[PackedMatrix]:
        return _packed_class(float_class)

    def forward(self, input: Tensor) -> Tensor:
        if self.original is not None:
            return nn.functional.embedding(input, self.original[0]).to(self.float_dtype)
        if self.dense is not None:
            return nn.functional.embedding(input, self.read_weight())
        return ops.gather(self.packed, input, self.float_dtype, self.backend_choice)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _blank, (self.float_class,), self.__getstate__()


@cache
def _packed_class(float_class: type[nn.Module]) -> type[QuantEmbedding]:
    """For a subclass such as a scaled embedding, a class in which its `super().forward` is the packed lookup."""
    if float_class is nn.Embedding:
        return QuantEmbedding
    return type(f"Quant{float_class.__name__}", (float_class, QuantEmbedding), {"__module__": __name__})


def _blank(float_class: type) -> QuantEmbedding:
    return object.__new__(_packed_class(float_class))
