"""A weight that is to be packed, and its place in the model."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor, nn
from transformers import PreTrainedModel

from dynquant_hf.format import PackedWeight
from dynquant_hf.nn.surgery import install


@dataclass(frozen=True)
class Target:
    name: str  # of the packed module
    key: str  # of the float parameter
    shape: tuple[int, int, int]  # experts, out, in
    transposed: bool
    is_vocabulary: bool = False
    tied: tuple[str, ...] = ()  # other modules that share the weight

    @property
    def numel(self) -> int:
        return self.shape[0] * self.shape[1] * self.shape[2]

    def arrange(self, stored: Tensor) -> Tensor:
        """The float parameter as `[experts, out, in]`."""
        experts, n, k = self.shape
        expected = ((experts,) if self.key == self.name else ()) + ((k, n) if self.transposed else (n, k))
        if stored.shape != expected or not stored.is_floating_point() or stored.element_size() < 2:
            also = "" if stored.shape == expected else " and pass ignore_mismatched_sizes=True"
            raise ValueError(
                f"the checkpoint holds {stored.dtype} {list(stored.shape)}, but the model needs {list(expected)} "
                f"in 16 bits or more. If that is intended, add {self.name!r} to modules_to_not_convert{also}."
            )
        return (stored.mT if self.transposed else stored).reshape(self.shape)

    def install(self, model: nn.Module, weight: PackedWeight) -> None:
        """Make its module, and those tied to it, hold `weight`."""
        shared = install(model, self.name, weight).packed
        for name in self.tied:
            install(model, name, shared)


def kept_in_float32(model: PreTrainedModel) -> Callable[[str], bool]:
    """Tells which tensors transformers upcasts in this model's dtype. Its patterns match anywhere in a name."""
    patterns = [re.compile(pattern.replace("*", ".*")) for pattern in model._get_dtype_plan(model.config.dtype)]
    return lambda key: any(pattern.search(key) for pattern in patterns)


def float_bytes(model: PreTrainedModel, targets: list[Target]) -> int:
    """What the skeleton's other tensors will take, tied ones counted once."""
    gone = {f"{name}.weight" for target in targets for name in (target.name, *target.tied)}
    gone |= {target.key for target in targets} | model.all_tied_weights_keys.keys()
    upcast = kept_in_float32(model)
    return sum(
        tensor.numel() * (4 if upcast(key) else tensor.element_size())
        for key, tensor in (*model.named_parameters(), *model.named_buffers())
        if key not in gone
    )
